"""Between the rows of a jagged tensor, which lie one sequence after another, and a padded batch."""

from __future__ import annotations

from collections.abc import Sequence

from metatensor.core.checks import require, value_dependent_size
from metatensor.core.layout import Layout
from metatensor.core.operands import axes, same_device, valid_shape
from metatensor.core.registry import rule
from metatensor.core.strides import fresh
from metatensor.runtime.errors import NotSupportedError
from metatensor.symbolic import Size


def _batch_of(tensor: Layout, offsets: Sequence[Layout]) -> Size:
    require(len(offsets) == 1, "only one axis can be ragged, not {}", len(offsets), error=NotSupportedError)
    same_device(tensor, offsets[0])
    (count,) = axes(offsets[0], 1, "the offsets")
    require(count >= 1, "the last offset is missing")
    return count - 1


@rule("_jagged_to_padded_dense_forward")
def to_padded(
    values: Layout, offsets: Sequence[Layout], max_lengths: Sequence[Size], padding_value: float = 0.0
) -> Layout:
    return fresh(values, valid_shape((_batch_of(values, offsets), *max_lengths, *values.shape[1:])))


@rule("_padded_dense_to_jagged_forward")
def to_jagged(dense: Layout, offsets: Sequence[Layout], total_L: Size | None = None) -> Layout:
    batch = _batch_of(dense, offsets)
    require(dense.ndim >= 2, "a padded batch needs two axes, not {}", dense.ndim)
    require(dense.shape[0] == batch, "{} padded sequences do not go with offsets for {}", dense.shape[0], batch)
    rows = value_dependent_size(batch * dense.shape[1]) if total_L is None else total_L
    return fresh(dense, (rows, *dense.shape[2:]))
