"""Calls that refuse some values, where the values follow from sizes and constants, as in `bincount(arange(n) - 1)`."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass

from ...core.dataflow import Slice, read_storages, slice_of
from ...core.operators import Returns
from ...core.tape import Node
from ...executors.folding import refusal_of
from ...graph.graph import Graph, cached_per_graph
from ...runtime.errors import ArgumentError


@dataclass(frozen=True)
class ValueCheck:
    """A call, and the part of the graph that ends with it."""

    node: Node
    part: Slice


@cached_per_graph
def value_checks(graph: Graph) -> list[ValueCheck]:
    """Layers that repeat one count once."""
    inputs = {given.value.storage for given in graph.user_inputs}
    found: dict[Hashable, ValueCheck] = {}
    for node in graph.nodes:
        operator = node.call.operator
        may_refuse = operator.checks_values or (node.call.binds and operator.returns is not Returns.NUMBER)
        if may_refuse and not node.is_in_own_try and all(storage.known for storage in read_storages(node)):
            before = slice_of(read_storages(node), node.serial)
            if inputs.isdisjoint(before.sources):
                found.setdefault(
                    (operator, before.structure), ValueCheck(node, Slice([*before.nodes, node], before.sources))
                )
    return list(found.values())


def refused_values(graph: Graph, sizes: Mapping[str, int], most_bytes: int | None = None) -> ArgumentError | None:
    """The error of the first such call that fails at these sizes."""
    for check in value_checks(graph):
        if check.part.symbol_names <= sizes.keys() and (reason := refusal_of(check.part, sizes, most_bytes)):
            error = ArgumentError(reason)
            error.operator, error.place = check.node.call.operator.stem, check.node.place
            return error
    return None
