"""Views: another layout over the same storage."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

from metatensor.core.axis_flows import (
    ELEMENTWISE,
    RESHAPED,
    across_dim,
    all_but_last,
    axis_flow,
    labels_except,
    reducing,
)
from metatensor.core.checks import branch, known, require
from metatensor.core.dtypes import DType
from metatensor.core.forms import copy_form
from metatensor.core.layout import Layout, contiguous
from metatensor.core.operands import axes_of, axis_of, note_stretched, valid_shape
from metatensor.core.operators import Returns
from metatensor.core.registry import operator, register, rule
from metatensor.core.reshaping import infer_shape, view_strides
from metatensor.core.traits import AxisFlow
from metatensor.runtime.errors import ArgumentError, DTypeError, OutOfRangeError, ShapeError
from metatensor.symbolic import Size, all_of, any_of, ceildiv, maximum, minimum, symbols_of, total, where
from metatensor.symbolic.scope import current

# What PyTorch passes for a slice with no end.
_NO_END = 2**63 - 1


def _picked(a: Layout, axes: Sequence[int], offset: Size | None = None) -> Layout:
    return a.viewed([a.shape[axis] for axis in axes], [a.strides[axis] for axis in axes], offset)


def _with_axis(a: Layout, axis: int, size: Size, stride: Size, offset: Size) -> Layout:
    shape, strides = list(a.shape), list(a.strides)
    shape[axis], strides[axis] = size, stride
    return a.viewed(shape, strides, offset)


@rule("alias", view=True, copy=True, axes=ELEMENTWISE)
@rule("detach", view=True, inplace=True, copy=True, axes=ELEMENTWISE)
@rule("lift_fresh", "lift", view=True, axes=ELEMENTWISE)
def alias(input: Layout) -> Layout:
    return input


@rule("_fw_primal", view=True, copy=True, axes=ELEMENTWISE)
def primal_of_dual(input: Layout, level: int) -> Layout:
    """Return the input. Autograd keeps the tangent beside the tensor, so both halves of a dual are plain tensors."""
    return input


@rule("_make_dual", view=True, copy=True)
def make_dual(primal: Layout, tangent: Layout, level: int) -> Layout:
    return primal


@rule("_test_autograd_multiple_dispatch_view", view=True, copy=True, axes=RESHAPED)
def flat_view(input: Layout) -> Layout:
    return view(input, [-1])


@rule("view", "_unsafe_view", view=True, axes=RESHAPED)
def view(input: Layout, size: Sequence[Size]) -> Layout:
    shape = infer_shape(size, input)
    strides = view_strides(input, shape)
    if strides is None:
        raise ShapeError(
            f"shape {list(shape)} cannot be laid over strides {list(input.strides)} without a copy; use reshape"
        )
    return input.viewed(shape, strides)


@rule("view_copy", "_reshape_copy", axes=RESHAPED)
def view_copy(input: Layout, size: Sequence[Size]) -> Layout:
    return contiguous(infer_shape(size, input), input.dtype, input.device)


@rule("_reshape_alias", view=True, copy=True, axes=RESHAPED)
def reshape_alias(input: Layout, size: Sequence[Size], stride: Sequence[Size]) -> Layout:
    return input.viewed(size, stride)


def _strided_axes(
    input: Layout, result: Layout, stride: Sequence[Size], storage_offset: Size | None
) -> AxisFlow | None:
    """The axis flow of an `as_strided` that changes only strides of size-1 axes, as after pooling. Else None."""
    if result.ndim != input.ndim or storage_offset is not None:
        return None
    axes = zip(input.shape, result.shape, input.strides, stride)
    is_same = all_of((size == new_size) & any_of([size == 1, old == new]) for size, new_size, old, new in axes)
    return axis_flow("...", input="...", sizes=("size", "stride")) if is_same is True else None


@rule("as_strided", may_overlap=True, view=True, inplace=True, copy=True, unchecked_layout=True, axes=_strided_axes)
def as_strided(
    input: Layout, size: Sequence[Size], stride: Sequence[Size], storage_offset: Size | None = None
) -> Layout:
    require(len(size) == len(stride), "{} sizes do not go with {} strides", len(size), len(stride))
    for step in (*stride, 0 if storage_offset is None else storage_offset):
        require(step >= 0, "strides and the offset cannot be negative, but one is {}", step, error=ArgumentError)
    return input.viewed(valid_shape(size), stride, storage_offset)


@rule("expand", may_overlap=True, view=True, copy=True, axes=axis_flow("...", input="...", sizes=("size",)))
def expand(input: Layout, size: Sequence[Size], *, implicit: bool = False) -> Layout:
    added = len(size) - input.ndim
    require(added >= 0, "{} sizes are too few for a tensor with {} axes", len(size), input.ndim)
    shape, strides = list(size), [0] * added + list(input.strides)
    for axis in reversed(range(len(size))):
        wanted = size[axis]
        if axis < added:
            require(wanted >= 0, "a new axis needs a size, not {}", wanted)
            next_step = shape[axis + 1] * strides[axis + 1] if axis + 1 < len(size) else 1
            strides[axis] = next_step if input.ndim and known(wanted == 1) else 0
            continue
        own = input.shape[axis - added]
        if wanted == -1 or known(wanted == own):
            shape[axis] = own
            continue
        require(wanted >= 0, "{} is no size", wanted)
        reason = "axis {} has size {}, and only size 1 can expand to {}"
        require(any_of([own == 1, own == wanted]), reason, axis, own, wanted)
        if not current().records:
            strides[axis] = where(own == 1, 0, strides[axis])
        elif known(own == 1) or not branch(own == wanted, prefer=True):
            strides[axis] = 0
            note_stretched(own)
    return input.viewed(shape, strides)


def _permuted_axes(input: Layout, dims: Sequence[int]) -> AxisFlow:
    return AxisFlow({"input": range(input.ndim)}, [[axis_of(dim, input.ndim) for dim in dims]])


@rule("permute", view=True, copy=True, axes=_permuted_axes)
def permute(input: Layout, dims: Sequence[int]) -> Layout:
    require(len(dims) == input.ndim, "{} is no order of {} axes", list(dims), input.ndim)
    return _picked(input, axes_of(dims, input.ndim))


def _swapped_axes(input: Layout, dim0: int, dim1: int) -> AxisFlow:
    first, second = axis_of(dim0, input.ndim), axis_of(dim1, input.ndim)
    return _permuted_axes(input, [{first: second, second: first}.get(axis, axis) for axis in range(input.ndim)])


@rule("transpose.int", view=True, copy=True, axes=_swapped_axes)
def transpose(input: Layout, dim0: int, dim1: int) -> Layout:
    first, second = axis_of(dim0, input.ndim), axis_of(dim1, input.ndim)
    return _picked(input, [{first: second, second: first}.get(axis, axis) for axis in range(input.ndim)])


@rule("t", view=True, inplace=True, copy=True, axes=lambda input: _swapped_axes(input, 0, -1))
def t(input: Layout) -> Layout:
    require(input.ndim <= 2, "the input may have 2 axes at most, not {}", input.ndim)
    return transpose(input, 0, -1)


@rule("select.int", view=True, copy=True, axes=reducing(None))
def select(input: Layout, dim: int, index: Size) -> Layout:
    require(input.ndim > 0, "a 0-d tensor cannot be indexed", error=OutOfRangeError)
    axis = axis_of(dim, input.ndim)
    size = input.shape[axis]
    reason = "index {} is out of range for axis {} of size {}"
    require((index >= -size) & (index < size), reason, index, axis, size, error=OutOfRangeError)
    position = index if known(index >= 0) else where(index < 0, index + size, index)
    others = [other for other in range(input.ndim) if other != axis]
    return _picked(input, others, input.offset + position * input.strides[axis])


def _slice_end(position: Size, size: Size) -> Size:
    is_from_data = any(symbol.from_data for symbol in symbols_of(position))
    if is_from_data and not known(position >= 0) and not known(position < 0):
        # A slice fits its tensor whatever the value is, so one formula serves and no side has to be guessed.
        return where(position < 0, maximum(position + size, 0), minimum(position, size))
    return maximum(position + size, 0) if position < 0 else minimum(position, size)


def _sliced_axes(input: Layout, dim: int, start: Size | None, step: Size) -> AxisFlow:
    if (step == 1) is not True:
        return across_dim(input, dim)
    axis = axis_of(dim, input.ndim)
    cuts = {axis: [] if start is None else [start]}
    return AxisFlow({"input": range(input.ndim)}, [range(input.ndim)], sizes=("start", "end"), cuts=cuts)


@rule("slice.Tensor", view=True, copy=True, axes=_sliced_axes)
def slice_(input: Layout, dim: int = 0, start: Size | None = None, end: Size | None = None, step: Size = 1) -> Layout:
    require(input.ndim > 0, "a 0-d tensor cannot be sliced", error=OutOfRangeError)
    axis = axis_of(dim, input.ndim)
    require(step > 0, "the step must be positive, not {}", step, error=ArgumentError)
    size, stride = input.shape[axis], input.strides[axis]
    first = 0 if start is None else _slice_end(start, size)
    last = size if end is None or known(end >= _NO_END) else _slice_end(end, size)
    length = ceildiv(maximum(last - first, 0), step)
    return _with_axis(input, axis, length, stride * step, input.offset + first * stride)


def _split_axes(input: Layout, dim: int, result: Sequence[Layout]) -> AxisFlow:
    axis = axis_of(dim, input.ndim)
    cuts = {axis: list(accumulate(piece.shape[axis] for piece in result[:-1]))}
    return AxisFlow({"input": range(input.ndim)}, [range(input.ndim)], sizes=("split_size", "split_sizes"), cuts=cuts)


@rule("split_with_sizes", "unsafe_split_with_sizes", view=True, axes=_split_axes)
def split_with_sizes(input: Layout, split_sizes: Sequence[Size], dim: int = 0) -> list[Layout]:
    require(input.ndim > 0, "a 0-d tensor cannot be split")
    axis = axis_of(dim, input.ndim)
    size, stride = input.shape[axis], input.strides[axis]
    valid_shape(split_sizes)
    require(total(split_sizes) == size, "the parts {} must add up to {}", list(split_sizes), size)
    parts, offset = [], input.offset
    for length in split_sizes:
        parts.append(_with_axis(input, axis, length, stride, offset))
        offset += length * stride
    return parts


@rule("split.Tensor", view=True, copy=True, axes=_split_axes)
@rule("unsafe_split.Tensor", view=True, axes=_split_axes)
def split(input: Layout, split_size: Size, dim: int = 0) -> list[Layout]:
    require(input.ndim > 0, "a 0-d tensor cannot be split")
    size = input.shape[axis_of(dim, input.ndim)]
    require(split_size >= 0, "the size of a part cannot be negative: {}", split_size, error=ArgumentError)
    require(any_of([split_size > 0, size == 0]), "parts of size 0 cannot make up {}", size, error=ArgumentError)
    count = 1 if split_size == 0 else int(maximum(ceildiv(size, split_size), 1))
    return split_with_sizes(input, [*[split_size] * (count - 1), size - split_size * (count - 1)], dim)


@rule("unbind.int", view=True, copy=True, axes=reducing(None))
def unbind(input: Layout, dim: int = 0) -> list[Layout]:
    require(input.ndim > 0, "a 0-d tensor cannot be unbound", error=OutOfRangeError)
    return [select(input, dim, index) for index in range(input.shape[axis_of(dim, input.ndim)])]


@rule("squeeze.dims", view=True, inplace=True, copy=True, axes=RESHAPED)
def squeeze_axes(input: Layout, dim: Sequence[int]) -> Layout:
    axes = axes_of(dim, input.ndim)
    return _picked(input, [axis for axis, size in enumerate(input.shape) if axis not in axes or size != 1])


@rule("squeeze.dim", view=True, inplace=True, copy=True, axes=RESHAPED)
def squeeze_axis(input: Layout, dim: int) -> Layout:
    return squeeze_axes(input, [dim])


@rule("squeeze", view=True, inplace=True, copy=True, axes=RESHAPED)
def squeeze(input: Layout) -> Layout:
    return squeeze_axes(input, range(input.ndim))


@rule("unsqueeze", view=True, inplace=True, copy=True, axes=RESHAPED)
def unsqueeze(input: Layout, dim: int) -> Layout:
    axis = axis_of(dim, input.ndim + 1)
    stride = input.shape[axis] * input.strides[axis] if axis < input.ndim else 1
    shape, strides = input.shape, input.strides
    return input.viewed([*shape[:axis], 1, *shape[axis:]], [*strides[:axis], stride, *strides[axis:]])


def _diagonal_axes(input: Layout, dim1: int, dim2: int) -> AxisFlow:
    kept = labels_except(input.ndim, axes_of((dim1, dim2), input.ndim))
    return AxisFlow({"input": kept}, [[*[label for label in kept if label is not None], None]])


@rule("diagonal", view=True, copy=True, axes=_diagonal_axes)
def diagonal(input: Layout, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Layout:
    rows, columns = axis_of(dim1, input.ndim), axis_of(dim2, input.ndim)
    require(rows != columns, "a diagonal needs two different axes, not {} and {}", dim1, dim2, error=ArgumentError)
    down, right = maximum(-offset, 0), maximum(offset, 0)
    length = maximum(minimum(input.shape[rows] - down, input.shape[columns] - right), 0)
    start = where(length > 0, down * input.strides[rows] + right * input.strides[columns], 0)
    rest = _picked(input, [axis for axis in range(input.ndim) if axis not in (rows, columns)])
    step = input.strides[rows] + input.strides[columns]
    return input.viewed([*rest.shape, length], [*rest.strides, step], input.offset + start)


def _unfolded_axes(input: Layout, dimension: int) -> AxisFlow:
    kept = labels_except(input.ndim, [axis_of(dimension, input.ndim)])
    return AxisFlow({"input": kept}, [[*kept, None]])


@rule("unfold", may_overlap=True, view=True, copy=True, axes=_unfolded_axes)
def unfold(input: Layout, dimension: int, size: Size, step: Size) -> Layout:
    axis = axis_of(dimension, input.ndim)
    length, stride = (input.shape[axis], input.strides[axis]) if input.ndim else (1, 1)
    require(size >= 0, "a window cannot have size {}", size, error=ArgumentError)
    require(size <= length, "a window of {} does not fit in axis {} of size {}", size, axis, length)
    require(step > 0, "the step must be positive, not {}", step, error=ArgumentError)
    windows = _with_axis(input, axis, (length - size) // step + 1, stride * step, input.offset) if input.ndim else input
    return input.viewed([*windows.shape, size], [*windows.strides, stride])


def _reinterpreted_axes(input: Layout, dtype: DType) -> AxisFlow:
    return ELEMENTWISE if dtype.itemsize == input.dtype.itemsize else all_but_last(1)


@rule("view.dtype", view=True, copy=True, axes=_reinterpreted_axes)
def view_dtype(input: Layout, dtype: DType) -> Layout:
    """The same bytes as another dtype. If its elements have another size, the last axis changes length."""
    old, new = input.dtype.itemsize, dtype.itemsize
    require(not (input.conj or input.neg), "resolve a conjugate or negative view first", error=DTypeError)
    if old == new:
        return input.replace(dtype=dtype)
    require(input.ndim > 0, "a 0-d tensor cannot change its element size")
    require(input.strides[-1] == 1, "the last stride must be 1 to change the element size, not {}", input.strides[-1])

    def rescaled(count: Size) -> Size:
        require(count * old % new == 0, "{} elements of {} are no whole number of {}", count, input.dtype, dtype)
        return count * old // new

    length, offset = rescaled(input.shape[-1]), rescaled(input.offset)
    return Layout([*input.shape[:-1], length], [*map(rescaled, input.strides[:-1]), 1], dtype, input.device, offset)


@rule("view_as_real", view=True, copy=True, axes=axis_flow("..._", input="..."))
def view_as_real(input: Layout) -> Layout:
    require(input.dtype.is_complex, "the input must be complex, not {}", input.dtype, error=DTypeError)
    require(not input.conj, "resolve a conjugate view first", error=DTypeError)
    strides = [*[2 * stride for stride in input.strides], 1]
    return input.replace(shape=[*input.shape, 2], strides=strides, dtype=input.dtype.to_real(), offset=2 * input.offset)


@rule("view_as_complex", view=True, copy=True, axes=axis_flow("...", input="..._"))
def view_as_complex(input: Layout) -> Layout:
    is_float = input.dtype in ("float16", "float32", "float64")
    require(is_float, "the input must be float16, float32 or float64, not {}", input.dtype, error=DTypeError)
    require(input.ndim > 0, "a 0-d tensor has no real and imaginary part")
    require(input.shape[-1] == 2, "the last axis must have size 2, not {}", input.shape[-1])
    require(input.strides[-1] == 1, "the last stride must be 1, not {}", input.strides[-1])
    for size, step in [*zip(input.shape[:-1], input.strides), (2, input.offset)]:
        require(any_of([size == 1, step % 2 == 0]), "strides and the offset must be even, but one is {}", step)
    strides = [stride // 2 for stride in input.strides[:-1]]
    return input.replace(
        shape=input.shape[:-1], strides=strides, dtype=input.dtype.to_complex(), offset=input.offset // 2
    )


@rule("_conj", view=True, copy=True, axes=ELEMENTWISE)
def conj(input: Layout) -> Layout:
    return input.replace(conj=not input.conj)


@rule("_neg_view", view=True, copy=True, axes=ELEMENTWISE)
def neg_view(input: Layout) -> Layout:
    return input.replace(neg=not input.neg)


rule("transpose_", returns=Returns.SELF, axes=_swapped_axes)(transpose)
register(copy_form(operator("split_with_sizes")))


@rule("reversed_view", view=True, axes=across_dim)
def reversed_view(input: Layout, dim: int) -> Layout:
    """NumPy's `x[::-1]`. ATen has no negative strides."""
    axis = axis_of(dim, input.ndim)
    size, stride = input.shape[axis], input.strides[axis]
    return _with_axis(input, axis, size, -stride, input.offset + maximum(size - 1, 0) * stride)
