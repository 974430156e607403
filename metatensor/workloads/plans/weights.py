"""What a plan needs to know of a model's weights."""

from __future__ import annotations

from typing import NamedTuple

from ...api.memory import Memory
from ...api.program import graph_of
from ...core.cards import Card
from ...core.dtypes import float32
from ...graph.graph import Role


class WeightTotals(NamedTuple):
    """The totals of the whole model's weights, before any sharding."""

    parameters: int
    nbytes: int
    # Whether most of their bytes are float32, and whether none is quantised.
    are_float32: bool
    are_dense: bool


def weights_of(memory: Memory) -> WeightTotals:
    layouts = [given.value.layout for given in graph_of(memory.program).inputs if given.role is Role.PARAMETER]
    nbytes = sum(int(layout.nbytes) for layout in layouts)
    are_dense = all(layout.dtype.is_inexact and layout.dtype.itemsize > 1 for layout in layouts)
    in_float32 = sum(int(layout.nbytes) for layout in layouts if layout.dtype is float32)
    return WeightTotals(int(memory.parameter_count), nbytes, 2 * in_float32 > nbytes, are_dense)


def half_dtype(card: Card) -> str:
    """The 16-bit dtype to use on a card. Before Ampere, bfloat16 is emulated and slow."""
    return "bfloat16" if card.capability >= (8, 0) else "float16"
