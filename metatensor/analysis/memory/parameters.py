"""A graph's parameters: those that the model came with, and those that it made or reached while it ran."""

from __future__ import annotations

from typing import NamedTuple

from ...core.memory_annotations import PARAMETERS
from ...core.operators import Family, Returns
from ...core.tape import Storage, Value
from ...graph.graph import Graph, Role
from ...symbolic import Size, total


class Parameter(NamedTuple):
    """A tied weight is one of these with several names."""

    names: list[str]
    numel: Size
    nbytes: Size
    is_trainable: bool | None


def parameter_count(graph: Graph) -> Size:
    """Tied weights count once, and quantised ones as many as they were before they were packed."""
    return total(each.numel for each in parameters_of(graph))


def parameters_of(graph: Graph) -> list[Parameter]:
    """Each once, however often it was tied, converted or given new data."""
    given = [each for each in graph.inputs if each.role is Role.PARAMETER]
    logical = graph.memory.logical_counts
    distinct: dict[tuple[Storage, Size], Parameter] = {}
    for each in given:
        place = each.value.storage, each.value.layout.offset
        earlier_names = distinct[place].names if place in distinct else []
        count = logical.get(each.value.storage, each.value.layout.numel)
        distinct[place] = Parameter([*earlier_names, *each.names], count, each.value.layout.nbytes, each.is_trainable)
    found = list(distinct.values())
    if graph.setup_end:
        # What is labelled there are this rank's shards of the same parameters.
        return found
    names, storages = {name for each in given for name in each.names}, {each.value.storage for each in given}
    for value in _labelled(graph):
        name = graph.memory.labels[value.storage].name
        if value.storage not in storages and not (name and name in names):
            names.add(name)
            count = logical.get(value.storage, value.storage.nbytes // value.dtype.itemsize)
            found.append(Parameter([name], count, value.storage.nbytes, value.dtype.is_inexact))
    return found


def _labelled(graph: Graph) -> list[Value]:
    """The tensors that are labelled as parameters, without those that were only a step in building the model."""
    labelled = {storage for storage, label in graph.memory.labels.items() if label.kind == PARAMETERS}
    if not labelled:
        return []
    values = {each.value.storage: each.value for each in graph.inputs if each.value.storage in labelled}
    used, converted = set(values), set()
    for node in graph.nodes:
        made = [each for each in node.outputs if each.storage in labelled]
        for each in made:
            # safetensors reads a weight as bytes, and then views it in its own dtype.
            if values.setdefault(each.storage, each).dtype == "uint8":
                values[each.storage] = each
        if made and node.call.operator.family is Family.CONVERSION:
            converted.add(node.inputs[0].storage)
        elif not made and node.call.operator.returns is not Returns.VIEW:
            used.update(each.storage for each in node.inputs)
    # One that is freed unused was replaced, as by tying.
    replaced = {storage for node in graph.nodes[:-1] for storage in node.frees} - used
    left_out = replaced | converted
    return [value for storage, value in values.items() if storage not in left_out and value.device != "meta"]
