"""Padding. Amounts come in pairs from the last axis backwards, and negative ones crop."""

from __future__ import annotations

from collections.abc import Sequence

from metatensor.core.axis_flows import across, all_but_last
from metatensor.core.checks import known, require
from metatensor.core.devices import CPU
from metatensor.core.dtypes import NUMBERS
from metatensor.core.layout import Layout
from metatensor.core.operands import (
    require_argument,
    require_dtype,
    require_filled_samples,
    require_rank,
    require_shape,
    valid_shape,
)
from metatensor.core.promotion import Scalar, require_fits
from metatensor.core.registry import rule
from metatensor.core.strides import fresh, like, suggest_format
from metatensor.core.traits import AxisFlow
from metatensor.symbolic import Size, any_of, minimum
from metatensor.values import transfers


def _padded_shape(input: Layout, pad: Sequence[Size]) -> list[Size]:
    require_argument(
        len(pad) % 2 == 0 and len(pad) <= 2 * input.ndim, "{} amounts cannot pad {} axes", len(pad), input.ndim
    )
    shape = list(input.shape)
    for back, (before, after) in enumerate(zip(pad[::2], pad[1::2]), 1):
        shape[-back] += before + after
    return shape


def _padded_axes(input: Layout, pad: Sequence[Size]) -> AxisFlow:
    return across(input.ndim, sorted({-1 - at // 2 for at, amount in enumerate(pad) if (amount == 0) is not True}))


@rule("constant_pad_nd", axes=_padded_axes, values=transfers.padded_at_ends)
def constant_pad(input: Layout, pad: Sequence[Size], value: Scalar = 0) -> Layout:
    shape = _padded_shape(input, pad)
    for size, before, after in zip(reversed(input.shape), pad[::2], pad[1::2]):
        require(size + minimum(before, 0) + minimum(after, 0) >= 0, "cannot crop more than the {} elements", size)
    if all(known(amount <= 0) for amount in pad):
        return like(input.viewed(shape, input.strides))
    require_fits(value, input.dtype)
    return fresh(input, shape, memory_format=suggest_format(input))


def _register(kind: str, count: int) -> None:
    def laid_out(input: Layout, shape: Sequence[Size]) -> Layout:
        keeps_format = input.device == CPU and (input.ndim == count + 2 or count == 3)
        return fresh(input, shape, require_dtype(input.dtype, NUMBERS), suggest_format(input) if keeps_format else None)

    @rule(f"{kind}_pad{count}d", out=True, axes=all_but_last(count))
    def pad(input: Layout, padding: Sequence[Size]) -> Layout:
        require_argument(len(padding) == 2 * count, "padding needs {} numbers, not {}", 2 * count, len(padding))
        require_rank(input, (count + 1, count + 2))
        require_filled_samples(input, input.shape[-count - 1 :])
        if kind == "reflection":
            for position, amount in enumerate(padding):
                size = input.shape[-1 - position // 2]
                require(amount < size, "a reflection of {} needs more than the {} elements there are", amount, size)
        shape = valid_shape(_padded_shape(input, padding))
        require(any_of(size >= 1 for size in shape[-count:]), "nothing is left of the input")
        return laid_out(input, shape)

    @rule(f"{kind}_pad{count}d_backward")
    def backward(grad_output: Layout, input: Layout, padding: Sequence[Size]) -> Layout:
        require_shape(grad_output, _padded_shape(input, padding), "the gradient")
        return laid_out(input, input.shape)


for _kind in "reflection", "replication":
    for _count in 1, 2, 3:
        _register(_kind, _count)
