"""The times of a step's products with quantised weights, where those differ from the dense products in the trace."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache

from ...core.memory_annotations import PackedOperand
from ...core.tape import Call, Node, Storage
from ...core.trees import layouts_in
from ...graph.graph import Graph
from ...hardware.cards import card_of
from ...hardware.packed_products import packed_product_time
from ...hardware.timing import CallTime, has_rates
from .flops import flops


def packed_times(graph: Graph, nodes: Sequence[Node], calls: Mapping[Call, Call]) -> dict[Node, CallTime]:
    """The time of each node that a fused kernel replaces. `calls` has each call with plain numbers for its sizes."""
    operands, card = graph.memory.packed_operands, card_of(graph)
    if not operands or not has_rates(card):
        return {}

    @cache
    def time_of(call: Call, position: int, operand: PackedOperand) -> CallTime | None:
        """None if the library's kernel is not the fused one for so many rows."""
        plain = calls[call]
        weight, count = layouts_in((plain.args, plain.kwargs))[position], int(flops(plain))
        if operand.most_rows is not None and count > 2 * operand.most_rows * int(weight.numel):
            return None
        return packed_product_time(plain, count, weight, operand, card)

    times: dict[Node, CallTime] = {}
    unpackings: dict[Storage, Node] = {}
    for node in nodes:
        for position, value in enumerate(node.inputs):
            if value.storage not in operands or value.device.type != "cuda":
                continue
            if node.call.operator.uninitialized and not node.outputs:
                unpackings[value.storage] = node
            elif node.call.operator.flops and (time := time_of(node.call, position, operands[value.storage])):
                times[node] = time
                if value.storage in unpackings:
                    times[unpackings[value.storage]] = CallTime(0.0)
    return times
