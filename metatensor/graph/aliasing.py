"""Copies that eager spares at some sizes, where a later write makes the difference show in the values."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import pairwise

from ..core.dataflow import read_storages
from ..core.operators import Family
from ..core.reshaping import reshape_strides, special_view_condition
from ..core.strides import PRESERVE, is_contiguous
from ..core.tape import Node, Storage, Value
from ..symbolic import Cond, Substitution
from .graph import Graph, cached_per_graph

# Among a graph's assumptions, it says that other strides of an input would put a write into a copy.
WRITES_TO_CONTIGUOUS = "The inputs are taken to be contiguous as traced, so a write after `contiguous` reaches them."
_RESHAPES = ("view", "_unsafe_view", "_reshape_alias")


def spared_copy_that_shows(graph: Graph, sizes: Mapping[str, int]) -> Node | None:
    """A copy whose two sides share memory in eager at these sizes, if one is written and the other read later."""
    copies, at_sizes = _written_copies(graph), Substitution(sizes)
    if not copies or not any(at_sizes(choice) is False for choice in graph.layout_choices):
        return None
    sharers: dict[Storage, dict[Storage, Node]] = {}
    stale: dict[Storage, Node] = {}
    for step, node in enumerate(graph.nodes):
        for storage in read_storages(node):
            if storage in stale:
                return stale[storage]
        if step in copies and _is_spared(graph, step, sizes):
            source, copy = node.inputs[0].storage, node.outputs[0].storage
            sharers[copy] = sharers.setdefault(source, {source: node})
            sharers[copy][copy] = node
        for written in [node.inputs[index].storage for index in node.call.written]:
            stale |= {other: cause for other, cause in sharers.get(written, {}).items() if other is not written}
    kept = [*[given.value for given in graph.inputs], *graph.output_values.values()]
    return next((stale[value.storage] for value in kept if value.storage in stale), None)


def writes_to_copies(graph: Graph) -> bool:
    """Whether `spared_copy_that_shows` can find anything."""
    return bool(_written_copies(graph))


def special_view_conditions(graph: Graph) -> list[Cond]:
    """For each `reshape` that copies, the sizes above 1 at which eager gives a view instead."""
    reshapes = {
        (clone.inputs[0].layout, view.outputs[0].layout.shape): None
        for clone, view in pairwise(graph.nodes)
        if view.call.operator.name == "_unsafe_view"
        and clone.call.operator.family is Family.CLONE
        and view.inputs[0].storage is clone.outputs[0].storage
    }
    found = dict.fromkeys(special_view_condition(layout, shape) for layout, shape in reshapes if layout.symbols)
    return [test for test in found if isinstance(test, Cond) and not any(one.from_data for one in test.symbols)]


@cached_per_graph
def stride_dependent_inputs(graph: Graph) -> set[Storage]:
    """The inputs whose strides show in the values: by `as_strided`, or by whether a write goes to a view or a copy."""
    inputs = {given.value.storage for given in graph.user_inputs}
    found = {graph.nodes[step].inputs[0].storage for step in _written_copies(graph)}
    # The views that may be copies at other strides, and those of them that a write has happened since.
    reshaped: set[Value] = set()
    stale: set[Value] = set()
    for node in graph.nodes:
        name, sources = node.call.operator.name, [value for value in node.inputs if value.storage in inputs]
        found.update(value.storage for value in sources if value in stale or name == "as_strided")
        if sources and (name in _RESHAPES or not reshaped.isdisjoint(sources)):
            reshaped.update(value for value in node.outputs if value.storage is sources[0].storage)
        for written in [node.inputs[index] for index in node.call.written]:
            stale.update(value for value in reshaped if value.storage is written.storage)
            if written in reshaped or WRITES_TO_CONTIGUOUS in graph.memory.assumptions:
                found.add(written.storage)
    return inputs & (found | {value.storage for value in graph.output_values.values() if value in stale})


@cached_per_graph
def _written_copies(graph: Graph) -> set[int]:
    """The steps that may come from `contiguous` or `reshape`, if the graph writes to a side of any."""
    copies = {
        step: {node.inputs[0].storage, node.outputs[0].storage}
        for step, node in enumerate(graph.nodes)
        if node.call.operator.family is Family.CLONE and node.call.kwargs.get("memory_format") not in (None, PRESERVE)
    }
    written = {node.inputs[index].storage for node in graph.nodes for index in node.call.written}
    return set(copies) if any(map(written.intersection, copies.values())) else set()


def _is_spared(graph: Graph, step: int, sizes: Mapping[str, int]) -> bool:
    node, following = graph.nodes[step], graph.nodes[step + 1 : step + 2]
    general, memory_format = node.inputs[0].layout, node.call.kwargs["memory_format"]
    source = general.map_sizes(Substitution(sizes))
    if source.symbols or not general.symbols or is_contiguous(general, memory_format):
        return False
    return is_contiguous(source, memory_format) or any(
        view.call.operator.name in ("view", "_unsafe_view")
        and view.inputs[0].storage is node.outputs[0].storage
        and not (viewed := view.outputs[0].layout.map_sizes(Substitution(sizes))).symbols
        and reshape_strides(source, viewed.shape) is not None
        for view in following
    )
