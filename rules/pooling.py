"""Pooling and unpooling."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

from metatensor.core.axis_flows import all_but_last
from metatensor.core.checks import require
from metatensor.core.devices import CPU
from metatensor.core.dtypes import FLOATS, FULL_FLOATS, REALS, DType, int64
from metatensor.core.layout import Layout, Shape
from metatensor.core.operands import (
    axes,
    per_axis,
    require_argument,
    require_dtype,
    require_filled_samples,
    require_kind,
    require_rank,
    require_shape,
    same_dtype,
    valid_shape,
)
from metatensor.core.registry import rule
from metatensor.core.strides import fresh, like, suggest_format
from metatensor.symbolic import Size, all_of, ceildiv, minimum, product

from .convolution import require_window

Layouts = tuple[Layout, Layout]


def _spatial(input: Layout, count: int) -> Shape:
    require_rank(input, (count + 1, count + 2))
    require_filled_samples(input, input.shape[-count - 1 :])
    return input.shape[-count:]


def _pooled(input: Layout, sizes: Sequence[Size], supported: Collection[DType], keeps_format: bool = True) -> Layout:
    count = len(sizes)
    memory_format = suggest_format(input) if keeps_format and input.ndim == count + 2 else None
    return fresh(input, (*input.shape[:-count], *sizes), require_dtype(input.dtype, supported), memory_format)


def _with_indices(result: Layout) -> Layouts:
    return result, like(result, int64)


def pooled_sizes(
    count: int,
    input: Layout,
    kernel: Sequence[Size],
    stride: Sequence[Size],
    padding: Sequence[Size],
    dilation: Sequence[Size],
    ceil_mode: bool,
) -> list[Size]:
    """The result's sizes on the last `count` axes."""
    kernel, padding = per_axis(kernel, count, "kernel_size"), per_axis(padding, count, "padding")
    stride, dilation = per_axis(stride or kernel, count, "stride"), per_axis(dilation, count, "dilation")
    require_window(kernel, stride, padding, dilation)
    sizes = []
    for size, width, step, pad, spread in zip(_spatial(input, count), kernel, stride, padding, dilation):
        require_argument(pad <= width // 2, "padding {} is more than half the kernel size {}", pad, width)
        reach = spread * (width - 1) + 1
        room = size + 2 * pad - reach + (step - 1 if ceil_mode else 0)
        require(room >= 0, "a window of {} does not fit in a padded input of {}", reach, size + 2 * pad)
        windows = room // step + 1
        if ceil_mode:
            # The last window must start before the padding on the right.
            windows = minimum(windows, ceildiv(size + pad, step))
        sizes.append(windows)
    return sizes


def _register(count: int) -> None:
    """Register the operators that pool over `count` axes."""
    is_2d = count == 2

    @rule(f"max_pool{count}d_with_indices", out=True, axes=all_but_last(count))
    def max_pool(
        input: Layout,
        kernel: Shape,
        stride: Shape = (),
        padding: Shape = (0,),
        dilation: Shape = (1,),
        ceil_mode: bool = False,
    ) -> Layouts:
        return _with_indices(
            _pooled(input, pooled_sizes(count, input, kernel, stride, padding, dilation, ceil_mode), REALS)
        )

    @rule(f"avg_pool{count}d", out=True, axes=all_but_last(count))
    def avg_pool(
        input: Layout,
        kernel: Shape,
        stride: Shape = (),
        padding: Shape = (0,),
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor: int | None = None,
    ) -> Layout:
        require_argument(divisor != 0, "the divisor cannot be 0")
        sizes = pooled_sizes(count, input, kernel, stride, padding, (1,), ceil_mode)
        if not is_2d:
            for size, width in zip(input.shape[-3:], per_axis(kernel, 3, "kernel_size")):
                require(size >= width, "a window of {} does not fit in an input of {}", width, size)
        floats = FLOATS if is_2d or input.device != CPU else FULL_FLOATS
        return _pooled(input, sizes, floats | {int64}, keeps_format=is_2d)

    @rule(f"_adaptive_avg_pool{count}d", out=True, axes=all_but_last(count))
    def adaptive_avg_pool(input: Layout, output_size: Shape) -> Layout:
        require_rank(input, (count + 1, count + 2))
        require(all_of(size > 0 for size in input.shape[-count:]), "a spatial axis is empty in {}", list(input.shape))
        require_argument(len(output_size) == count, "output_size needs {} numbers, not {}", count, len(output_size))
        return _pooled(input, valid_shape(output_size), FLOATS, keeps_format=is_2d)

    @rule(f"adaptive_max_pool{count}d", out=True, axes=all_but_last(count))
    def adaptive_max_pool(input: Layout, output_size: Shape) -> Layouts:
        require_filled_samples(input, input.shape[1:])
        return _with_indices(adaptive_avg_pool(input, output_size))

    @rule(f"fractional_max_pool{count}d", out=True)
    def fractional_max_pool(input: Layout, kernel: Shape, output_size: Shape, samples: Layout) -> Layouts:
        require_argument(len(kernel) == len(output_size) == count, "kernel and output need {} numbers each", count)
        for size, width, wanted in zip(_spatial(input, count), kernel, output_size):
            require_argument(width > 0, "the kernel size must be positive, not {}", width)
            needed = wanted + width - 1 if is_2d else wanted + width
            require(needed <= size, "{} windows of {} do not fit in {}", wanted, width, size)
        same_dtype(input, samples)
        batch = axes(samples, 3, "the random samples")[0]
        require_shape(samples, (batch, input.shape[-count - 1], count), "the random samples")
        require(batch >= product(input.shape[: -count - 1]), "the random samples cover only {} of the batch", batch)
        return _with_indices(_pooled(input, valid_shape(output_size), FLOATS, keeps_format=False))

    @rule(f"max_unpool{count}d", out=True, axes=all_but_last(count))
    def max_unpool(
        input: Layout, indices: Layout, output_size: Shape, stride: Shape = (), padding: Shape = ()
    ) -> Layout:
        _spatial(input, count)
        require_kind(indices, [int64], "the indices")
        require_shape(indices, input.shape, "the indices")
        require_argument(len(output_size) == count, "output_size needs {} numbers, not {}", count, len(output_size))
        require_argument(all_of(step > 0 for step in stride), "the stride must be positive, not {}", stride)
        return _pooled(input, valid_shape(output_size), FLOATS, keeps_format=is_2d)

    def backward(keeps_format: bool, grad_output: Layout, input: Layout, *_: Any) -> Layout:
        same_dtype(grad_output, input)
        return _pooled(input, input.shape[-count:], FLOATS, keeps_format)

    for stem in "avg_pool{}d", "_adaptive_avg_pool{}d", "adaptive_max_pool{}d":
        rule(f"{stem.format(count)}_backward")(partial(backward, is_2d))
    rule(f"max_pool{count}d_with_indices_backward", out=True)(partial(backward, True))
    rule(f"fractional_max_pool{count}d_backward")(partial(backward, False))


_register(2)
_register(3)
