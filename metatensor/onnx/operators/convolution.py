"""Convolutions, and the folding of columns into images."""

from __future__ import annotations

from typing import Any

from ...core.checks import known, require
from ...core.operands import axes, require_shape
from ...symbolic import maximum, product
from ...tensor.adapter import tensor_from
from ...tensor.creation import arange
from ...tensor.shaping import stack
from ..elements import as_tensor
from .registry import Ints, Numbers, Tensor, op, supported
from .shaping import padded
from .windows import Window, shared_out, windows_over


def _convolve(
    x: Tensor, w: Tensor, bias: Tensor | None, windows: list[Window], pads: Numbers, group: int, extra: Ints | None
) -> Tensor:
    """`extra` is the output's padding if the convolution is transposed."""
    strides, dilations = [window.stride for window in windows], [window.dilation for window in windows]
    return tensor_from(
        "convolution", x, w, bias, strides, list(pads), dilations, extra is not None, extra or [0], group
    )


@op("Conv")
def conv(
    x: Tensor, w: Tensor, bias: Tensor | None = None, *, group: int = 1, kernel_shape: Ints = (), **window: Any
) -> Tensor:
    windows = windows_over(x.shape[2:], w.shape[2:], **window)
    if all(isinstance(window.before, int) and known(window.before == window.after) for window in windows):
        return _convolve(x, w, bias, windows, [window.before for window in windows], group, None)
    x = padded(x, {axis: (window.before, window.after) for axis, window in enumerate(windows, 2)})
    return _convolve(x, w, bias, windows, [0], group, None)


@op("ConvTranspose")
def conv_transpose(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    group: int = 1,
    kernel_shape: Ints = (),
    output_padding: Ints = (),
    output_shape: Ints = (),
    auto_pad: str = "NOTSET",
    **window: Any,
) -> Tensor:
    windows = windows_over(x.shape[2:], w.shape[2:], **window)
    extra = list(output_padding) or [0] * len(windows)
    is_explicit = not output_shape and not auto_pad.startswith("SAME")
    full = [(along.size - 1) * along.stride + along.reach + more for along, more in zip(windows, extra)]
    if is_explicit:
        for size, along in zip(full, windows):
            require(size > along.before + along.after, "the padding leaves nothing of an output of {}", size)
    if is_explicit and all(window.before == window.after for window in windows):
        return _convolve(x, w, bias, windows, [window.before for window in windows], group, extra)
    cuts = {}
    for axis, (along, more) in enumerate(zip(windows, extra)):
        before, after = along.before, along.after
        if not is_explicit:
            wanted = output_shape[axis - len(windows)] if output_shape else along.size * along.stride
            surplus = full[axis] - wanted
            is_disputed = not output_shape and not known(surplus >= 0)
            supported(not is_disputed, "SAME with a stride beyond the kernel, on which runtimes and ONNX differ,")
            before, _ = shared_out(maximum(surplus, 0), auto_pad)
            after = surplus - before
        cuts[axis + 2] = -before, more - after
    result = padded(_convolve(x, w, None, windows, [0], group, [0]), cuts)
    return result if bias is None else result + bias.reshape(-1, *[1] * len(windows))


def window_positions(windows: list[Window], ceil_mode: int = 0, column_major: bool = False) -> Tensor:
    """For each position of a window and each element in it, that element's place in the flat image, or -1 outside.

    The result has the positions' axes, and then one axis for the window's elements.
    """
    sizes = [window.size for window in windows]
    places = arange(product(sizes))
    places = places.reshape(sizes[::-1]).permute(range(len(sizes))[::-1]) if column_major else places.reshape(sizes)
    for axis, window in enumerate(windows):
        places = window.slide(places, axis, -1, ceil_mode)
    return places.flatten(len(sizes))


@op("Col2Im")
def col2im(columns: Tensor, image_shape: Numbers, block_shape: Numbers, **window: Any) -> Tensor:
    batch, rows, _ = axes(columns._layout, 3, "the input")
    places = window_positions(windows_over(image_shape, block_shape, **window)).flatten(0, -2).t()
    block, count = places.shape
    require(rows % block == 0, "{} rows are no multiple of the block's {} elements", rows, block)
    require_shape(columns._layout, [batch, rows, count], "the input")
    # What falls on the padding is added up in a first column, which is then dropped.
    image = columns.new_zeros(batch, rows // block, product(image_shape) + 1)
    image = image.index_add(2, places.flatten() + 1, columns.reshape(batch, rows // block, block * count))
    return as_tensor(image[..., 1:].reshape(batch, rows // block, *image_shape))


@op("DeformConv")
def deform_conv(
    x: Tensor,
    w: Tensor,
    offset: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    group: int = 1,
    offset_group: int = 1,
    kernel_shape: Ints = (),
    **window: Any,
) -> Tensor:
    supported(x.ndim == 4, "an input that is no 2-D image")
    windows = down, across = windows_over(x.shape[2:], w.shape[2:], **window)
    batch, taps, sides = x.shape[0], down.kernel * across.kernel, (down.count(), across.count())
    require_shape(offset._layout, [batch, offset_group * taps * 2, *sides], "the offset")
    # The sampler takes coordinates from -1 to 1, and in float32 whole pixels would not come back whole.
    shifts = offset.double().reshape(batch * offset_group, down.kernel, across.kernel, 2, *sides)
    coordinates = []
    for axis, along in enumerate(windows):
        starts = (arange(sides[axis]) * along.stride - along.before).reshape(-1, *[1] * (1 - axis))
        within = (arange(along.kernel) * along.dilation).reshape(-1, *[1] * (3 - axis))
        coordinates.append((2 * (shifts.select(3, axis) + starts + within) + 1) / along.size - 1)
    grid = stack(coordinates[::-1], -1).reshape(batch * offset_group, taps, product(sides), 2)
    sampled = tensor_from(
        "grid_sampler_2d", x.double().reshape(batch * offset_group, -1, *x.shape[2:]), grid, 0, 0, False
    ).to(x.dtype)
    if mask is not None:
        sampled = sampled * mask.reshape(batch * offset_group, 1, taps, product(sides))
    filters = w.reshape(group, w.shape[0] // group, -1)
    result = (filters @ sampled.reshape(batch, group, -1, product(sides))).reshape(batch, w.shape[0], *sides)
    return result if bias is None else result + bias.reshape(-1, 1, 1)
