"""Convolutions, and the folding of patches into columns."""

from __future__ import annotations

from collections.abc import Sequence

from metatensor.core.axis_flows import axis_flow
from metatensor.core.checks import branch, known, require
from metatensor.core.devices import CPU
from metatensor.core.dtypes import BOOLS, FLOATS, INEXACT, REALS, int64
from metatensor.core.kernels import convolution_format, onednn_condition
from metatensor.core.layout import Layout, Shape
from metatensor.core.operands import (
    axes,
    per_axis,
    require_argument,
    require_dtype,
    require_filled_samples,
    require_rank,
    require_shape,
    same_device,
    same_dtype,
)
from metatensor.core.operators import Family
from metatensor.core.registry import rule
from metatensor.core.strides import CHANNELS_LAST, fresh, is_contiguous, suggest_format
from metatensor.core.traits import AxisFlow
from metatensor.symbolic import Size, all_of, any_of, product


def window_count(size: Size, kernel: Size, stride: Size, padding: Size, dilation: Size) -> Size:
    """How many positions a kernel takes along one axis."""
    reach, padded = dilation * (kernel - 1) + 1, size + 2 * padding
    require(padded >= reach, "a kernel of {} does not fit in a padded input of {}", reach, padded)
    return (padded - reach) // stride + 1


def _covered_size(count: Size, kernel: Size, stride: Size, padding: Size, dilation: Size) -> Size:
    """The inverse of `window_count`: the smallest size that has `count` windows."""
    return (count - 1) * stride - 2 * padding + dilation * (kernel - 1) + 1


def require_window(kernel: Shape, stride: Shape, padding: Shape, dilation: Shape) -> None:
    """Refuse a window whose kernel, stride or dilation is not positive, or whose padding is negative."""
    for name, values in ("kernel size", kernel), ("stride", stride), ("dilation", dilation):
        require_argument(all_of(amount > 0 for amount in values), "the {} must be positive, not {}", name, list(values))
    require_argument(all_of(amount >= 0 for amount in padding), "padding cannot be negative: {}", list(padding))


def _flops(input: Layout, weight: Layout, transposed: bool, result: Layout) -> Size:
    """A convolution's FLOPs: the whole weight at each position of the output, or of the input if transposed."""
    batch, _, *positions = input.shape if transposed else result.shape
    return 2 * product([batch, *positions, weight.numel])


def _backward_flops(
    grad_output: Layout, input: Layout, weight: Layout, transposed: bool, output_mask: Sequence[bool]
) -> Size:
    """The FLOPs of the gradients. Those of the input and the weight each cost as much as the forward pass."""
    return sum(output_mask[:2]) * _flops(input, weight, transposed, grad_output)


def _convolved_axes(input: Layout) -> AxisFlow:
    samples = "b".ljust(input.ndim, "_")
    return axis_flow(samples, input=samples)


@rule("convolution", "_convolution", family=Family.CONVOLUTION, out=True, flops=_flops, axes=_convolved_axes)
def convolution(
    input: Layout,
    weight: Layout,
    bias: Layout | None,
    stride: Sequence[Size],
    padding: Sequence[Size],
    dilation: Sequence[Size],
    transposed: bool,
    output_padding: Sequence[Size],
    groups: Size,
    *_: bool,
) -> Layout:
    count = weight.ndim - 2
    require(count > 0, "the weight needs 3 axes at least, but has shape {}", list(weight.shape))
    require_argument(groups > 0, "the number of groups must be positive, not {}", groups)
    stride, padding = per_axis(stride, count, "stride"), per_axis(padding, count, "padding")
    dilation, extra = per_axis(dilation, count, "dilation"), per_axis(output_padding, count, "output_padding")
    require_window(weight.shape[2:], stride, (*padding, *extra), dilation)
    batch, channels, *sizes = axes(input, weight.ndim, "the input")
    filters, per_group, *kernel = weight.shape
    require(
        all_of([filters >= groups, filters % groups == 0]), "{} filters do not split into {} groups", filters, groups
    )
    expected, made = (filters, per_group * groups) if transposed else (per_group * groups, filters)
    require(channels == expected, "the input has {} channels, the weight expects {}", channels, expected)
    if bias is not None:
        require_shape(bias, [made], "the bias")
    is_void = any_of([batch == 0, channels == 0])
    require(any_of([is_void, all_of(size > 0 for size in sizes)]), "a spatial axis is empty in {}", sizes)
    windows = list(zip(sizes, kernel, stride, padding, dilation))
    if transposed:
        spatial = [_covered_size(*window) + more for window, more in zip(windows, extra)]
        for size, more, step, spread in zip(spatial, extra, stride, dilation):
            require_argument(any_of([more < step, more < spread]), "output_padding must be below stride or dilation")
            if not known(size > 0):
                # oneDNN can make an empty output, and ATen's own kernels cannot.
                allows_empty = any_of([is_void, onednn_condition(input, weight, stride, dilation, extra, groups)])
                require(any_of([size > 0, all_of([size == 0, allows_empty])]), "the output would have size {}", size)
    else:
        spatial = [window_count(*window) for window in windows]
    same_device(input, weight, bias)
    dtype = require_dtype(same_dtype(input, weight, bias), REALS if input.device == CPU else FLOATS)
    if transposed or any(not known(step == 1) for step in dilation):
        require_dtype(dtype, FLOATS | {int64})
    memory_format = convolution_format(input, weight, stride, dilation, extra, groups)
    shape = (batch, 0 if branch(channels == 0, prefer=False) else made, *spatial)
    if count == 1 and _is_row_channels_last(input, weight):
        return _channels_last_row(input, shape)
    return fresh(input, shape, memory_format=memory_format)


def _is_row_channels_last(input: Layout, weight: Layout) -> bool:
    """Whether a 1-D convolution comes out as channels-last. Eager runs it as over an image of one row.

    It makes the input contiguous first, but that leaves the strides of one that is a single position long.
    """

    def as_image(row: Layout) -> Layout:
        (first, channels, length), (outer, per_channel, step) = row.shape, row.strides
        return Layout((first, channels, 1, length), (outer, per_channel, length * step, step), row.dtype, row.device)

    if known(weight.strides[1] == 1) and suggest_format(as_image(weight)) == CHANNELS_LAST:
        return True
    return known(input.strides[1] == 1) and is_contiguous(input) and suggest_format(as_image(input)) == CHANNELS_LAST


def _channels_last_row(model: Layout, shape: Shape) -> Layout:
    _, channels, length = shape
    return Layout(shape, (channels * length, 1, channels), model.dtype, model.device)


@rule("convolution_backward", family=Family.CONVOLUTION, flops=_backward_flops)
def convolution_backward(
    grad_output: Layout,
    input: Layout,
    weight: Layout,
    bias_sizes: Sequence[Size] | None,
    stride: Sequence[Size],
    padding: Sequence[Size],
    dilation: Sequence[Size],
    transposed: bool,
    output_padding: Sequence[Size],
    groups: Size,
    output_mask: Sequence[bool],
) -> tuple[Layout | None, ...]:
    memory_format = convolution_format(input, weight, stride, dilation, output_padding, groups)
    gradients = [fresh(operand, operand.shape, memory_format=memory_format) for operand in (input, weight)]
    if input.ndim == 3 and _is_row_channels_last(input, weight):
        gradients = [_channels_last_row(operand, operand.shape) for operand in (input, weight)]
    # An input without channels gives an output without any, though the bias has some.
    has_no_channels = known(input.shape[1] == 0)
    gradients.append(fresh(weight, bias_sizes if bias_sizes and has_no_channels else [grad_output.shape[1]]))
    return tuple(gradient if wanted else None for gradient, wanted in zip(gradients, output_mask))


@rule("slow_conv_transpose2d", out=True)
def slow_conv_transpose2d(
    input: Layout,
    weight: Layout,
    kernel_size: Sequence[Size],
    bias: Layout | None = None,
    stride: Sequence[Size] = (1,),
    padding: Sequence[Size] = (0,),
    output_padding: Sequence[Size] = (0,),
    dilation: Sequence[Size] = (1,),
) -> Layout:
    require_rank(input, (3, 4))
    require_shape(weight, (*weight.shape[:2], *kernel_size), "the weight")
    batched = input if input.ndim == 4 else fresh(input, (1, *input.shape))
    result = convolution(batched, weight, bias, stride, padding, dilation, True, output_padding, 1)
    return result if input.ndim == 4 else fresh(result, result.shape[1:])


def _patch_count(sizes: Sequence[Size], kernel: Shape, dilation: Shape, padding: Shape, stride: Shape) -> Size:
    require_argument(
        {len(option) for option in (sizes, kernel, dilation, padding, stride)} == {2}, "patches have 2 axes"
    )
    require_window(kernel, stride, padding, dilation)
    return product(window_count(*window) for window in zip(sizes, kernel, stride, padding, dilation))


@rule("im2col", out=True, axes=axis_flow("...__", input="...___"))
def im2col(input: Layout, kernel: Shape, dilation: Shape, padding: Shape, stride: Shape) -> Layout:
    require_rank(input, (3, 4))
    require_filled_samples(input, input.shape[-3:])
    patches = _patch_count(input.shape[-2:], kernel, dilation, padding, stride)
    shape = (*input.shape[:-3], input.shape[-3] * product(kernel), patches)
    return fresh(input, shape, require_dtype(input.dtype, INEXACT | BOOLS))


@rule("col2im", out=True, axes=axis_flow("...___", input="...__"))
def col2im(input: Layout, output_size: Shape, kernel: Shape, dilation: Shape, padding: Shape, stride: Shape) -> Layout:
    require_rank(input, (2, 3))
    patches, (rows, given) = _patch_count(output_size, kernel, dilation, padding, stride), input.shape[-2:]
    require(all_of([rows > 0, rows % product(kernel) == 0]), "{} rows are no multiple of the kernel's size", rows)
    require(given == patches, "the input has {} patches, the output needs {}", given, patches)
    shape = (*input.shape[:-2], rows // product(kernel), *output_size)
    return fresh(input, shape, require_dtype(input.dtype, INEXACT | BOOLS))
