"""Calls that refuse some values, where the values follow from sizes and constants, as in `bincount(arange(n) - 1)`."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass

from ...core.dataflow import Slice, read_storages, slice_of
from ...core.tape import Node, Value
from ...executors.folding import refusal_of
from ...graph.graph import Graph, cached_per_graph
from ...runtime.errors import ArgumentError
from ...values import transfers
from ...values.ranges import truth
from .index_ranges import IndexRanges

_DIVISIONS = (transfers.divided, transfers.remainder)
_REFUSE_NEGATIVES = (transfers.bin_counts, transfers.repeated_positions)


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
        if may_refuse(node) and not node.is_in_own_try and all(storage.known for storage in read_storages(node)):
            before = slice_of(read_storages(node), node.serial)
            if inputs.isdisjoint(before.sources):
                check = ValueCheck(node, Slice([*before.nodes, node], before.sources))
                found.setdefault((node.call.operator, before.structure), check)
    return list(found.values())


def may_refuse(node: Node) -> bool:
    """Whether the call is an assertion, takes counts or bins, or divides by a tensor of integers."""
    operator = node.call.operator
    if operator.values in _DIVISIONS:
        # A GPU divides by zero without an error.
        result, divisor = node.outputs[0].layout, node.arguments.get("other")
        return isinstance(divisor, Value) and result.dtype.is_integer and result.device.type == "cpu"
    return operator.checks_values or operator.values in _REFUSE_NEGATIVES


def unproved_checks(graph: Graph) -> Iterator[ValueCheck]:
    """The checks for which the bounds of the operand do not show that they pass at every size."""
    ranges = IndexRanges(graph)
    for check in value_checks(graph):
        node, transfer = check.node, check.node.call.operator.values
        found = ranges.of(node.arguments["other"] if transfer in _DIVISIONS else node.inputs[0], node)
        passes = found.is_at_least(0) if transfer in _REFUSE_NEGATIVES else truth(found).is_at_least(1)
        if not passes:
            yield check


def refused_values(graph: Graph, sizes: Mapping[str, int], most_bytes: int | None = None) -> ArgumentError | None:
    """The error of the first such call that fails at these sizes."""
    for check in value_checks(graph):
        if check.part.symbol_names <= sizes.keys() and (reason := refusal_of(check.part, sizes, most_bytes)):
            error = ArgumentError(reason)
            error.operator, error.place = check.node.call.operator.stem, check.node.place
            return error
    return None
