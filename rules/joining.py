"""Joining, repeating and rearranging tensors, and writing one into a copy of another."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from metatensor.core.axis_flows import across, across_dim, all_but_last, labels_except
from metatensor.core.checks import branch, known, require
from metatensor.core.devices import CPU
from metatensor.core.dtypes import default_dtype
from metatensor.core.layout import Layout, Shape, contiguous
from metatensor.core.operands import (
    axes_of,
    axis_of,
    require_argument,
    require_rank,
    require_shape,
    same_device,
    same_dtype,
    valid_shape,
    with_size,
)
from metatensor.core.operators import Family, Rule
from metatensor.core.promotion import result_type
from metatensor.core.registry import rule
from metatensor.core.strides import fresh, is_empty, like, packed, suggest_format
from metatensor.core.traits import AxisFlow
from metatensor.runtime.errors import ArgumentValueError, OutOfRangeError
from metatensor.symbolic import Size, all_of, ceildiv, product, total
from metatensor.values import transfers

from . import views


def _is_skipped(tensor: Layout) -> bool:
    """Whether `cat` passes over a tensor: a 1-D one without elements goes with any shape."""
    return tensor.ndim == 1 and known(tensor.shape[0] == 0)


def _joined_axes(dim: int, result: Layout) -> AxisFlow:
    return AxisFlow({"tensors": range(result.ndim)}, [range(result.ndim)], cuts={axis_of(dim, result.ndim): []})


@rule(
    "cat",
    family=Family.CONCATENATION,
    out=True,
    casts=True,
    needs_separate_target=True,
    axes=_joined_axes,
    values=transfers.concatenated,
)
def cat(tensors: Sequence[Layout], dim: int = 0) -> Layout:
    require(len(tensors) > 0, "there is nothing to join", error=ArgumentValueError)
    for position, tensor in enumerate(tensors):
        require(tensor.ndim > 0, "tensor {} is 0-d and has no axis to join along", position)
    dtype, device = result_type(*tensors), same_device(*tensors)
    parts = [tensor for tensor in tensors if not _is_skipped(tensor)]
    if any(part.ndim > 1 for part in parts):
        # Beside tensors of more axes, only an empty vector will do, and values may leave one empty.
        selections = [part for part in parts if part.ndim == 1 and any(one.from_data for one in part.symbols)]
        for flat in selections:
            require(flat.shape[0] == 0, "a vector of {} elements cannot be joined to tensors of more axes", flat.numel)
        parts = [part for part in parts if part not in selections]
    if not parts:
        return contiguous([0], dtype, device)
    axis, first = axis_of(dim, parts[0].ndim), parts[0].shape
    reason = "shapes {} and {} must agree on every axis but {}"
    for part in parts[1:]:
        require(part.ndim == len(first), reason, list(first), list(part.shape), axis)
        for size, wanted in zip(with_size(part.shape, axis, 0), with_size(first, axis, 0)):
            require(size == wanted, reason, list(first), list(part.shape), axis)
    formats = {suggest_format(tensor) for tensor in tensors}
    shape = with_size(first, axis, total(part.shape[axis] for part in parts))
    return fresh(parts[0], shape, dtype, formats.pop() if len(formats) == 1 else None)


def _stacked_axes(dim: int, result: Layout) -> AxisFlow:
    stacked = labels_except(result.ndim, [axis_of(dim, result.ndim)])
    return AxisFlow({"tensors": [label for label in stacked if label is not None]}, [stacked])


@rule("stack", out=True, casts=True, axes=_stacked_axes, values=transfers.stacked)
def stack(tensors: Sequence[Layout], dim: int = 0) -> Layout:
    require_argument(len(tensors) > 0, "there is nothing to stack")
    for position, tensor in enumerate(tensors):
        require_shape(tensor, tensors[0].shape, f"tensor {position}")
    shape, axis = tensors[0].shape, axis_of(dim, tensors[0].ndim + 1)
    if axis == len(shape) or is_empty(tensors[0]):
        return cat([views.unsqueeze(tensor, axis) for tensor in tensors], axis)
    return views.view(cat(tensors, axis), (*shape[:axis], len(tensors), *shape[axis:]))


@rule("_chunk_cat", out=True, casts=True)
def chunk_cat(tensors: Sequence[Layout], dim: int, num_chunks: int) -> Layout:
    require_argument(num_chunks >= 1, "the number of chunks must be positive, not {}", num_chunks)
    require_argument(len(tensors) > 0, "there is nothing to join")
    if len({tensor.ndim for tensor in tensors}) == 1:
        dim = axis_of(dim, tensors[0].ndim)
    leading = tensors[0].shape[:dim]
    for tensor in tensors:
        require(0 <= dim < tensor.ndim, "a tensor of {} axes has no axis {}", tensor.ndim, dim)
        require(tensor.numel > 0, "an empty tensor cannot be cut into chunks")
        require_shape(tensor, (*leading, *tensor.shape[dim:]), "a tensor")
    width = total(ceildiv(tensor.shape[dim], num_chunks) * product(tensor.shape[dim + 1 :]) for tensor in tensors)
    return contiguous((*leading, num_chunks, width), same_dtype(*tensors), same_device(*tensors))


@rule("block_diag")
def block_diag(tensors: Sequence[Layout]) -> Layout:
    if not tensors:
        return contiguous((1, 0), default_dtype(), CPU)
    for tensor in tensors:
        require_rank(tensor, (0, 1, 2), "a block")
    blocks = [(1, 1, *tensor.shape)[-2:] for tensor in tensors]
    dtype = result_type(*[fresh(tensor, [1]) for tensor in tensors])
    return contiguous(map(total, zip(*blocks)), dtype, same_device(*tensors))


def _repeated_axes(repeats: Sequence[Size]) -> AxisFlow:
    """The axis flow of `repeat`. A plain count joins copies of an axis; where a size counts, the copies are alike."""
    joined: dict[int, list[Size]] = {axis: [] for axis, times in enumerate(repeats) if isinstance(times, int)}
    own = [axis if axis in joined else None for axis in range(len(repeats))]
    return AxisFlow({"input": own}, [range(len(repeats))], sizes=("repeats",), cuts=joined)


@rule("repeat", family=Family.GATHER, axes=_repeated_axes, values=transfers.rearranged)
def repeat(input: Layout, repeats: Sequence[Size]) -> Layout:
    added = len(repeats) - input.ndim
    require(added >= 0, "{} repeats are too few for {} axes", len(repeats), input.ndim)
    return fresh(input, [size * times for size, times in zip((1,) * added + input.shape, valid_shape(repeats))])


@rule("flip", axes=lambda input, dims: across(input.ndim, dims), values=transfers.flipped)
def flip(input: Layout, dims: Sequence[int]) -> Layout:
    axes_of(dims, input.ndim)
    return like(input)


@rule("roll", axes=lambda input, dims: across(input.ndim, dims) if dims else None, values=transfers.rearranged)
def roll(input: Layout, shifts: Sequence[Size], dims: Sequence[int] = ()) -> Layout:
    require_argument(len(shifts) == max(len(dims), 1), "{} shifts do not go with {} axes", len(shifts), len(dims))
    if known(input.numel == 0):
        return like(input)
    for dim in dims:
        require(input.ndim > 0, "a 0-d tensor has no axis {}", dim, error=OutOfRangeError)
        axis_of(dim, input.ndim)
    return fresh(input, input.shape, memory_format=suggest_format(input) if dims else None)


@rule("rot90", axes=lambda input, dims: across(input.ndim, dims))
def rot90(input: Layout, k: int = 1, dims: Sequence[int] = (0, 1)) -> Layout:
    require_argument(len(dims) == 2 and input.ndim >= 2, "a rotation needs two axes")
    require_argument(all(-input.ndim <= dim < input.ndim for dim in dims), "the axes {} do not exist", list(dims))
    first, second = axes_of(dims, input.ndim)
    if k % 2:
        return views.transpose(like(input), first, second)
    return like(input) if k % 4 else packed(input)


@rule("tril", "triu", inplace=True, out=True, axes=all_but_last(2), values=transfers.padded)
def triangle(input: Layout, diagonal: Size = 0) -> Layout:
    require(input.ndim >= 2, "the input needs 2 axes at least, not {}", input.ndim)
    return packed(input)


def _embedded_axes(dim1: int, dim2: int, result: Layout) -> AxisFlow:
    embedded = labels_except(result.ndim, axes_of((dim1, dim2), result.ndim))
    return AxisFlow({"input": [*[label for label in embedded if label is not None], None]}, [embedded])


@rule("diag_embed", axes=_embedded_axes)
def diag_embed(input: Layout, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Layout:
    require(input.ndim > 0, "a 0-d tensor is no diagonal", error=OutOfRangeError)
    shape = list(input.shape[:-1])
    for axis in sorted(axes_of((dim1, dim2), input.ndim + 1)):
        shape.insert(axis, input.shape[-1] + abs(offset))
    return fresh(input, shape)


@rule("narrow_copy", out=True, axes=across_dim)
def narrow_copy(input: Layout, dim: int, start: Size, length: Size) -> Layout:
    require(input.ndim > 0, "a 0-d tensor cannot be narrowed")
    axis = axis_of(dim, input.ndim)
    size = input.shape[axis]
    require(
        all_of([start >= -size, start <= size]), "start {} lies outside size {}", start, size, error=OutOfRangeError
    )
    first = start + size if start < 0 else start
    require(all_of([length >= 0, first + length <= size]), "{} elements from {} exceed size {}", length, start, size)
    return fresh(input, with_size(input.shape, axis, length))


def _scatter_form(name: str, view: Rule) -> None:
    """Register `name_scatter`: a copy of the input in which `src` replaces that view of it."""

    @rule(f"{name}_scatter")
    def scatter(input: Layout, src: Layout, *args: Any, **kwargs: Any) -> Layout:
        require_shape(src, view(input, *args, **kwargs).shape, "the source")
        same_device(input, src)
        if any(known(step == 0) for step in input.strides):
            return packed(input)
        return input.replace(conj=False, neg=False)


_scatter_form("slice", views.slice_)
_scatter_form("select", views.select)
_scatter_form("diagonal", views.diagonal)


@rule("as_strided_scatter")
def as_strided_scatter(input: Layout, src: Layout, *args: Any) -> Layout:
    view = views.as_strided(input, *args)
    require(view.storage_bytes <= input.storage_bytes, "the view reaches past the input's storage")
    require_shape(src, view.shape, "the source")
    return input.replace(conj=False, neg=False)


@rule("slice_backward", "select_backward", "diagonal_backward", "unfold_backward")
def view_backward(grad_output: Layout, input_sizes: Sequence[Size], *_: Any) -> Layout:
    return fresh(grad_output, input_sizes)


def _shuffled(input: Layout, shape: Sequence[Size]) -> Layout:
    keeps_format = input.device == CPU and not known(input.numel == 0)
    return fresh(input, shape, memory_format=suggest_format(input) if keeps_format else None)


def _image_axes(input: Layout, factor: int) -> Shape:
    require(input.ndim >= 3, "the input needs 3 axes at least, not {}", input.ndim)
    require_argument(factor > 0, "the factor must be positive, not {}", factor)
    return input.shape[-3:]


@rule("pixel_shuffle", axes=all_but_last(3))
def pixel_shuffle(input: Layout, factor: int) -> Layout:
    channels, height, width = _image_axes(input, factor)
    require(channels % factor**2 == 0, "{} channels are no multiple of {}", channels, factor**2)
    return _shuffled(input, (*input.shape[:-3], channels // factor**2, height * factor, width * factor))


@rule("pixel_unshuffle", axes=all_but_last(3))
def pixel_unshuffle(input: Layout, factor: int) -> Layout:
    channels, height, width = _image_axes(input, factor)
    for size in height, width:
        require(size % factor == 0, "{} pixels are no multiple of {}", size, factor)
    if input.device == CPU and branch(input.numel == 0, prefer=False):
        # The CPU's kernel hands back a copy of an empty input, in the input's shape.
        return like(input)
    return _shuffled(input, (*input.shape[:-3], channels * factor**2, height // factor, width // factor))


@rule("channel_shuffle", "native_channel_shuffle", axes=lambda input: across(input.ndim, [1]))
def channel_shuffle(input: Layout, groups: int) -> Layout:
    _image_axes(input, groups)
    require(input.shape[1] % groups == 0, "{} channels do not split into {} groups", input.shape[1], groups)
    return _shuffled(input, input.shape)
