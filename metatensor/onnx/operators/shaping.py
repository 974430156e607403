"""Operators that read a shape, or lay the same elements out in another way."""

from __future__ import annotations

from itertools import accumulate

import numpy as np

from ...core.checks import branch, known, require
from ...core.operands import axes_of, axis_of, broadcast_shapes, require_argument, valid_shape, with_size
from ...symbolic import Size, ceildiv, maximum, minimum, product
from ...tensor.adapter import call, tensor_from
from ...tensor.creation import arange
from ...tensor.shaping import cat
from ..elements import MOST_ELEMENTS, Elements, as_tensor
from .registry import Ints, Item, Number, Numbers, Shaped, Tensor, op, supported

# Exporters write the largest int32 or int64 for the open end of a slice.
_OPEN_END = 2**31 - 1


@op("Identity", folds=True)
def identity(x: Item) -> Item:
    return x


@op("Shape")
def shape(x: Shaped, *, start: int = 0, end: int | None = None) -> Elements:
    return Elements.of(x.shape[start:end])


@op("Size")
def size(x: Shaped) -> Elements:
    return Elements.of([x.numel()], ())


@op("Reshape", folds=True)
def reshape(data: Shaped, shape: Numbers, *, allowzero: int = 0) -> Shaped:
    sizes = list(shape)
    for axis, size in enumerate(sizes):
        # A 0 stands for the input's size on the same axis.
        if allowzero or known(size != 0) or (axis < data.ndim and known(size == data.shape[axis])):
            continue
        if axis >= data.ndim or _is_lost_at_zero(data, sizes, axis):
            require(size != 0, "a 0 at axis {} of {} would stand for the input's size there", axis, list(shape))
        elif branch(size == 0, prefer=False):
            sizes[axis] = data.shape[axis]
    return data.reshape(sizes)


def _is_lost_at_zero(data: Shaped, sizes: Numbers, axis: int) -> bool:
    """Whether a size of 0 means that the input is empty, while the shape that it then stands for is not."""
    stands_for = with_size(sizes, axis, data.shape[axis])
    return known(data.numel() == product(sizes)) and all(known(size >= 1) for size in stands_for)


@op("Flatten")
def flatten(x: Shaped, *, axis: int = 1) -> Shaped:
    split = x.ndim if axis == x.ndim else axis_of(axis, x.ndim)
    return x.reshape([product(x.shape[:split]), product(x.shape[split:])])


@op("Squeeze", folds=True)
def squeeze(data: Shaped, axes: Ints = ()) -> Shaped:
    dropped = axes_of(axes, data.ndim) if axes else [axis for axis, size in enumerate(data.shape) if size == 1]
    for axis in dropped:
        require(data.shape[axis] == 1, "axis {} has size {}, and only size 1 can be dropped", axis, data.shape[axis])
    if isinstance(data, Elements):
        return data.reshape([size for axis, size in enumerate(data.shape) if axis not in dropped])
    return tensor_from("squeeze.dims", data, dropped)


@op("Unsqueeze", folds=True)
def unsqueeze(data: Shaped, axes: Ints) -> Shaped:
    for axis in sorted(axes_of(axes, data.ndim + len(axes))):
        data = data.unsqueeze(axis)
    return data


@op("Transpose")
def transpose(data: Shaped, *, perm: Ints | None = None) -> Shaped:
    order = list(range(data.ndim))[::-1] if perm is None else list(perm)
    require(sorted(order) == list(range(data.ndim)), "{} is no order of {} axes", order, data.ndim)
    return data.permute(order)


@op("Expand")
def expand(x: Shaped, shape: Numbers) -> Shaped:
    whole = broadcast_shapes(x.shape, valid_shape(shape))
    is_same = len(whole) == x.ndim and all(known(wanted == own) for wanted, own in zip(whole, x.shape))
    return x if is_same else x.expand(whole)


@op("Tile")
def tile(x: Tensor, repeats: Numbers) -> Tensor:
    require(len(repeats) == x.ndim, "{} counts do not go with {} axes", len(repeats), x.ndim)
    return x.repeat(repeats) if repeats else x


@op("Concat", folds=True)
def concat(*parts: Shaped, axis: int) -> Shaped:
    ranks = {part.ndim for part in parts}
    require(len(ranks) == 1 and 0 not in ranks, "the parts need the same axes, and have {}", sorted(ranks))
    axis = axis_of(axis, parts[0].ndim)
    arrays = [part.array for part in parts if isinstance(part, Elements)]
    are_known = len(arrays) == len(parts) and sum(array.size for array in arrays) <= MOST_ELEMENTS
    if are_known and len({with_size(array.shape, axis, 0) for array in arrays}) == 1:
        return Elements(np.concatenate(arrays, axis), parts[0].dtype)
    return parts[0] if len(parts) == 1 else cat(list(map(as_tensor, parts)), axis)


def parts_of(x: Shaped, sizes: Numbers, axis: int) -> list[Shaped]:
    """Consecutive parts of these sizes, which must make up the axis."""
    is_plain = all(type(size) is int and size >= 0 for size in sizes)
    if isinstance(x, Elements) and is_plain and sum(sizes) == x.shape[axis]:
        return [Elements(part, x.dtype) for part in np.split(x.array, list(accumulate(sizes[:-1])), axis)]
    parts: list[Shaped] = call("split_with_sizes", as_tensor(x), list(sizes), axis)
    return parts


def narrow(x: Tensor, axis: int, start: Size, length: Size) -> Tensor:
    """The part of an axis that must lie inside it. Unlike a slice's, its formula has no `min`."""
    return as_tensor(parts_of(x, [start, length, x.shape[axis] - start - length], axis)[1])


@op("Split")
def split(x: Shaped, split: Numbers = (), *, axis: int = 0, num_outputs: int = 0, outputs: int) -> tuple[Shaped, ...]:
    axis = axis_of(axis, x.ndim)
    whole = x.shape[axis]
    if not split and num_outputs:
        size = ceildiv(whole, num_outputs)
        split = [*[size] * (num_outputs - 1), whole - size * (num_outputs - 1)]
    elif not split:
        require(whole % outputs == 0, "an axis of {} does not split into {} equal parts", whole, outputs)
        split = [whole // outputs] * outputs
    require(len(split) == outputs, "{} parts do not go with {} outputs", len(split), outputs)
    return tuple(parts_of(x, split, axis))


@op("Slice")
def slice_(data: Shaped, starts: Numbers, ends: Numbers, axes: Ints | None = None, steps: Ints | None = None) -> Shaped:
    axes = range(len(starts)) if axes is None else axes_of(axes, data.ndim)
    steps = [1] * len(starts) if steps is None else steps
    require_argument(
        len(starts) == len(ends) == len(axes) == len(steps), "starts, ends, axes and steps differ in length"
    )
    for start, end, axis, step in zip(starts, ends, axes, steps):
        require_argument(step != 0, "a step cannot be 0")
        data = _slice_axis(data, axis_of(axis, data.ndim), start, end, step)
    return data


def _slice_axis(x: Shaped, axis: int, start: Size, end: Size, step: int) -> Shaped:
    size = x.shape[axis]
    if step < 0:
        # Count from the far end of the flipped axis.
        last = 0 if known(start >= _OPEN_END) else size - 1 - maximum(start + size if start < 0 else start, 0)
        first = size if known(end <= -_OPEN_END) else size - 1 - (end + size if end < 0 else end)
        flipped = Elements(np.flip(x.array, axis), x.dtype) if isinstance(x, Elements) else x.flip(axis)
        return _slice_axis(flipped, axis, maximum(last, 0), maximum(first, 0), -step)
    if isinstance(x, Elements) and type(start) is int and type(end) is int:
        return Elements(x.array[(slice(None),) * axis + (slice(start, end, step),)], x.dtype)
    x = as_tensor(x)
    start, end = 0 if known(start <= -_OPEN_END) else start, size if known(end >= _OPEN_END) else end
    if step == 1 and known(start >= 0) and known(start <= end) and known(end <= size):
        if known(end - start == size):
            return x
        # Only what the trace has assumed shows that the end lies inside the axis.
        if minimum(end, size) is not end and not isinstance(minimum(end, size), int):
            return narrow(x, axis, start, end - start)
    return tensor_from("slice.Tensor", x, axis, start, None if end is size else end, step)


@op("Pad")
def pad(data: Tensor, pads: Numbers, value: Number = 0, axes: Ints | None = None, *, mode: str = "constant") -> Tensor:
    axes = range(data.ndim) if axes is None else axes_of(axes, data.ndim)
    require_argument(len(pads) == 2 * len(axes), "{} axes need {} pads, not {}", len(axes), 2 * len(axes), len(pads))
    amounts = dict(zip(axes, zip(pads, pads[len(axes) :])))
    cuts = {axis: (minimum(before, 0), minimum(after, 0)) for axis, (before, after) in amounts.items()}
    if mode == "constant":
        if all(known(data.shape[axis] + before + after >= 0) for axis, (before, after) in cuts.items()):
            return padded(data, amounts, value)
        # A cut may reach into what is added at the other end.
        added = {axis: (maximum(before, 0), maximum(after, 0)) for axis, (before, after) in amounts.items()}
        return padded(padded(data, added, value), cuts)
    data = padded(data, cuts)
    for axis, (before, after) in amounts.items():
        if not known(before <= 0) or not known(after <= 0):
            data = _extended(data, axis, maximum(before, 0), maximum(after, 0), mode)
    return data


def padded(x: Tensor, amounts: dict[int, tuple[Size, Size]], value: Number = 0) -> Tensor:
    """The tensor with so many times a value before and after some axes. A negative amount cuts elements off."""
    flat = [amount for axis in reversed(range(x.ndim)) for amount in amounts.get(axis, (0, 0))]
    while flat and known(flat[-1] == 0) and known(flat[-2] == 0):
        del flat[-2:]
    return tensor_from("constant_pad_nd", x, flat, value) if flat else x


def _extended(x: Tensor, axis: int, before: Size, after: Size, mode: str) -> Tensor:
    supported(mode in ("edge", "reflect", "wrap"), f"the mode {mode!r}")
    size = x.shape[axis]
    require(size > 0, "an empty axis has nothing to pad with")
    if mode == "reflect":
        require(maximum(before, after) < size, "an axis of {} cannot be reflected by {}", size, maximum(before, after))
        return cat(
            [narrow(x, axis, 1, before).flip(axis), x, narrow(x, axis, size - 1 - after, after).flip(axis)], axis
        )
    positions = arange(-before, size + after)
    return as_tensor(x.index_select(axis, positions % size if mode == "wrap" else positions.clamp(0, size - 1)))


@op("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    batch, channels, height, width = _image_shape(x)
    require(channels % blocksize**2 == 0, "{} channels make no blocks of {} by {}", channels, blocksize, blocksize)
    depth = channels // blocksize**2
    if mode == "DCR":
        blocks = x.reshape(batch, blocksize, blocksize, depth, height, width).permute(0, 3, 4, 1, 5, 2)
    else:
        blocks = x.reshape(batch, depth, blocksize, blocksize, height, width).permute(0, 1, 4, 2, 5, 3)
    return blocks.reshape(batch, depth, height * blocksize, width * blocksize)


@op("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    batch, channels, *sides = _image_shape(x)
    for side in sides:
        require(side % blocksize == 0, "a side of {} does not split into blocks of {}", side, blocksize)
    height, width = (side // blocksize for side in sides)
    blocks = x.reshape(batch, channels, height, blocksize, width, blocksize)
    blocks = blocks.permute(0, 3, 5, 1, 2, 4) if mode == "DCR" else blocks.permute(0, 1, 3, 5, 2, 4)
    return blocks.reshape(batch, channels * blocksize**2, height, width)


def _image_shape(x: Tensor) -> tuple[Size, ...]:
    require(x.ndim == 4, "the input must be 4-D, but has shape {}", list(x.shape))
    return x.shape


@op("Trilu")
def trilu(x: Tensor, k: Number = 0, *, upper: int = 1) -> Tensor:
    return tensor_from("triu" if upper else "tril", x, k)
