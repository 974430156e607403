"""Changing shapes, joining, splitting and padding."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from ..core.checks import require
from ..core.operands import broadcast_shapes, valid_shape, with_size
from ..runtime.errors import ArgumentTypeError, UnsupportedOpError
from ..symbolic import Expr, Size, maximum
from ..tensor import creation, decompositions, shaping
from ..tensor.adapter import call
from ..tensor.aliases import ShapeLike
from ..tensor.tensor import MetaTensor
from ..tracing.dispatch import current
from .array import FUNCTIONS, Array, ArrayLike
from .conversion import Axes, as_array, as_tensor, common_type, implements, normalize_axes, normalize_axis
from .creating import sizes_of
from .dtypes import DTypeLike, from_numpy_dtype
from .indexing import as_number, sliced
from .ordering import checked_order, in_order, is_by_columns, note_reading_order
from .ufuncs import buffered_cast

shapes = partial(implements, scalars=False)
implements("shape")(lambda a: as_tensor(a).shape)
implements("ndim")(lambda a: as_tensor(a).ndim)
implements("size")(lambda a, axis=None: as_tensor(a).numel() if axis is None else as_tensor(a).shape[axis])
implements("iscomplexobj")(lambda x: as_tensor(x).dtype.is_complex)
implements("isrealobj")(lambda x: not as_tensor(x).dtype.is_complex)
implements("result_type")(
    lambda *items: np.result_type(*[item.dtype if isinstance(item, Array) else item for item in items])
)
implements("can_cast")(lambda from_, to, casting="safe": np.can_cast(from_.dtype, to, casting))


@implements("may_share_memory", "shares_memory")
def shares_memory(a: object, b: object, max_work: int | None = None) -> bool:
    """Whether two arrays overlap. Two inputs do not, and of one array's views only identical ones are modelled."""
    if not isinstance(a, Array) or not isinstance(b, Array):
        return False
    first, second = (current().own(operand._handle).value for operand in (a, b))
    if first.storage is not second.storage:
        return False
    require(first.layout is second.layout, "the overlap of two views cannot be traced", error=UnsupportedOpError)
    return bool(a.size > 0)


@shapes("reshape")
def reshape(a: ArrayLike, shape: ShapeLike, order: str = "C", *, copy: bool | None = None) -> MetaTensor:
    tensor, sizes = as_tensor(a).clone() if copy else as_tensor(a), sizes_of(shape)
    reshaped = MetaTensor.view if copy is False else MetaTensor.reshape
    order = checked_order(order, allowed="CFA")
    note_reading_order(tensor, order)
    by_columns = is_by_columns(as_tensor(a), order)
    return reshaped(tensor.T, sizes[::-1]).T if by_columns else reshaped(tensor, sizes)


shapes("ravel")(lambda a, order="C": in_order(as_tensor(a), order).ravel())


@shapes("ndarray.view")
def view(a: Array, dtype: DTypeLike = None) -> MetaTensor:
    """View the bytes as another dtype. Of the subclasses that `dtype` may name, only `ndarray` is modelled."""
    return as_tensor(a).view(from_numpy_dtype(a.dtype if dtype is None or dtype is np.ndarray else dtype))


@shapes("transpose", "permute_dims")
def transpose(a: ArrayLike, axes: Sequence[int] | None = None) -> MetaTensor:
    tensor = as_tensor(a)
    return tensor.T if axes is None else tensor.permute(normalize_axes(list(axes), tensor.ndim))


@shapes("swapaxes")
def swapaxes(a: ArrayLike, axis1: int, axis2: int) -> MetaTensor:
    tensor = as_tensor(a)
    return tensor.transpose(normalize_axis(axis1, tensor.ndim), normalize_axis(axis2, tensor.ndim))


shapes("matrix_transpose", "linalg.matrix_transpose")(lambda x: swapaxes(x, -1, -2))
shapes("moveaxis")(
    lambda a, source, destination: as_tensor(a).movedim(
        normalize_axes(source, as_tensor(a).ndim), normalize_axes(destination, as_tensor(a).ndim)
    )
)


@shapes("expand_dims")
def expand_dims(a: ArrayLike, axis: Axes) -> MetaTensor:
    tensor = as_tensor(a)
    return reduce(
        MetaTensor.unsqueeze,
        sorted(normalize_axes(axis, tensor.ndim + (len(axis) if isinstance(axis, Sequence) else 1))),
        tensor,
    )


@shapes("squeeze")
def squeeze(a: ArrayLike, axis: Axes | None = None) -> MetaTensor:
    tensor = as_tensor(a)
    axes = normalize_axes(axis, tensor.ndim)
    if axis is not None:
        for dim in axes:
            require(tensor.shape[dim] == 1, "axis {} has size {} and cannot be squeezed", dim, tensor.shape[dim])
    return tensor.squeeze(axes)


shapes("broadcast_to")(lambda array, shape: as_tensor(array).expand(valid_shape(sizes_of(shape))))
shapes("broadcast_shapes")(lambda *args: tuple(broadcast_shapes(*map(sizes_of, args))))
shapes("broadcast_arrays")(lambda *args: tuple(shaping.broadcast_tensors(*map(as_tensor, args))))


def at_least(rank: int, item: ArrayLike) -> MetaTensor:
    """A view with `rank` axes or more, added where `np.atleast_3d` and its kin add them."""
    tensor = as_tensor(item)
    while tensor.ndim < rank:
        tensor = tensor.unsqueeze(2 if tensor.ndim == 2 else 0)
    return tensor


def _each_at_least(rank: int, *arys: ArrayLike) -> MetaTensor | tuple[MetaTensor, ...]:
    return tuple(at_least(rank, array) for array in arys) if len(arys) > 1 else at_least(rank, arys[0])


for _rank in 1, 2, 3:
    shapes(f"atleast_{_rank}d")(partial(_each_at_least, _rank))


@shapes("concatenate", "concat")
def concatenate(arrays: Sequence[ArrayLike], axis: int | None = 0, *, dtype: DTypeLike = None) -> MetaTensor:
    parts = [as_tensor(array).flatten() if axis is None else as_tensor(array) for array in arrays]
    require(
        len({part.ndim for part in parts}) == 1 and parts[0].ndim > 0,
        "the arrays must have the same number of axes, above 0",
    )
    dtype = common_type(*parts) if dtype is None else dtype
    return shaping.cat([buffered_cast(part, dtype) for part in parts], normalize_axis(axis or 0, parts[0].ndim))


@shapes("stack")
def stack(arrays: Sequence[ArrayLike], axis: int = 0, *, dtype: DTypeLike = None) -> MetaTensor:
    parts = list(map(as_tensor, arrays))
    return concatenate([expand_dims(part, axis) for part in parts], axis, dtype=dtype)


shapes("vstack")(lambda tup: concatenate([at_least(2, array) for array in tup]))
shapes("hstack")(lambda tup: concatenate([at_least(1, array) for array in tup], 1 if as_tensor(tup[0]).ndim > 1 else 0))
shapes("dstack")(lambda tup: concatenate([at_least(3, array) for array in tup], 2))
shapes("column_stack")(
    lambda tup: concatenate([array if array.ndim > 1 else at_least(2, array).T for array in map(as_tensor, tup)], 1)
)
shapes("append")(lambda arr, values, axis=None: concatenate([arr, values], axis))
shapes("unstack")(lambda x, axis=0: tuple(np.moveaxis(x, axis, 0)))


@shapes("array_split")
def array_split(ary: ArrayLike, indices_or_sections: ShapeLike, axis: int = 0) -> list[MetaTensor]:
    tensor, cuts = as_tensor(ary), indices_or_sections
    sections = int(cuts) if isinstance(cuts, int | np.integer | Expr) else sizes_of(cuts)
    return list(tensor.tensor_split(sections, normalize_axis(axis, tensor.ndim)))


@shapes("split")
def split(ary: Array, indices_or_sections: ShapeLike, axis: int = 0) -> list[MetaTensor]:
    if isinstance(count := indices_or_sections, int | np.integer | Expr) and count > 0:
        size = ary.shape[normalize_axis(axis, ary.ndim)]
        require(size % count == 0, "{} elements do not split into {} equal parts", size, count)
    return array_split(ary, indices_or_sections, axis)


def _split_along(ary: Array, indices_or_sections: ShapeLike, min_rank: int, axis: int) -> list[MetaTensor]:
    require(ary.ndim >= min_rank, "the array needs {} axes at least", min_rank)
    return split(ary, indices_or_sections, min(axis, ary.ndim - 1))


shapes("hsplit")(lambda ary, indices_or_sections: _split_along(ary, indices_or_sections, min_rank=1, axis=1))
shapes("vsplit")(lambda ary, indices_or_sections: _split_along(ary, indices_or_sections, min_rank=2, axis=0))
shapes("dsplit")(lambda ary, indices_or_sections: _split_along(ary, indices_or_sections, min_rank=3, axis=2))
shapes("tile")(lambda A, reps: as_tensor(A).tile(sizes_of(reps)))


@shapes("repeat")
def repeat(a: ArrayLike, repeats: Any, axis: int | None = None) -> MetaTensor:
    tensor = at_least(1, a)
    counts = as_number(repeats) if np.ndim(repeats) == 0 else as_tensor(repeats, np.int64)
    require(isinstance(counts, MetaTensor) or counts >= 0, "the number of repeats cannot be negative")
    return tensor.repeat_interleave(counts, None if axis is None else normalize_axis(axis, tensor.ndim))


@shapes("flip")
def flip(m: ArrayLike, axis: Axes | None = None) -> MetaTensor:
    tensor = as_tensor(m)
    return reduce(
        partial(call, "reversed_view"), normalize_axes(axis, tensor.ndim), tensor if tensor.ndim else tensor.clone()
    )


shapes("flipud")(lambda m: flip(m, 0))
shapes("fliplr")(lambda m: flip(m, 1))


@shapes("rot90")
def rot90(m: ArrayLike, k: int = 1, axes: Axes = (0, 1)) -> MetaTensor:
    tensor = as_tensor(m)
    first, second = normalize_axes(axes, tensor.ndim)
    flipped = flip(tensor, decompositions.rot90_flips(k, (first, second)))
    return flipped.transpose(first, second) if k % 2 else flipped


@shapes("roll")
def roll(a: ArrayLike, shift: ShapeLike, axis: Axes | None = None) -> MetaTensor:
    tensor, shifts = as_tensor(a), sizes_of(shift)
    axes = [] if axis is None else [normalize_axis(dim, tensor.ndim) for dim in sizes_of(axis)]
    return tensor.roll(shifts * len(axes) if len(shifts) == 1 and axes else shifts, axes)


@shapes("diagonal")
def diagonal(a: Array, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Any:
    return as_tensor(a).diagonal(offset, *normalize_axes((axis1, axis2), a.ndim))


shapes("linalg.diagonal")(lambda x, offset=0: diagonal(x, offset, -2, -1))
shapes("diag")(lambda v, k=0: diagonal(v, k) if v.ndim == 2 else as_tensor(v).diag(k))
shapes("diagflat")(lambda v, k=0: as_tensor(v).flatten().diag(k))


def _triangle(name: str, m: Array, k: int = 0) -> Any:
    require(m.ndim > 0, "a 0-d array has no triangle", error=ArgumentTypeError)
    return call(name, as_tensor(m) if m.ndim > 1 else as_tensor(m).expand(m.shape * 2), k)


shapes("tril")(partial(_triangle, "tril"))
shapes("triu")(partial(_triangle, "triu"))


@shapes("fill_diagonal")
def fill_diagonal(a: Array, val: Any) -> None:
    require(a.ndim == 2, "only a matrix's diagonal can be filled in a trace", error=UnsupportedOpError)
    if np.ndim(val) and as_array(val).size == 0:
        return
    line = diagonal(a)
    # Too few values are repeated, and too many are cut off.
    line.copy_(as_tensor(FUNCTIONS["resize"](as_array(val), line.shape) if np.ndim(val) else val))


@shapes("sliding_window_view")
def sliding_window_view(
    x: ArrayLike, window_shape: ShapeLike, axis: Axes | None = None, *, writeable: bool = False
) -> MetaTensor:
    tensor, sizes = as_tensor(x), sizes_of(window_shape)
    axes = normalize_axes(axis, tensor.ndim)
    require(len(axes) == len(sizes), "{} window sizes do not go with {} axes", len(sizes), len(axes))
    for along, size in zip(axes, sizes):
        tensor = tensor.unfold(along, size, 1)
    return tensor


@shapes("lib.stride_tricks.as_strided")
def as_strided(
    x: Array, shape: Sequence[Size] | None = None, strides: Sequence[Size] | None = None, writeable: bool = True
) -> Any:
    steps = [step // x.itemsize for step in (x.strides if strides is None else strides)]
    return x._tensor.as_strided(sizes_of(x.shape if shape is None else shape), steps)


def _pairs(amounts: Any, ndim: int) -> list[list[Any]]:
    """A (before, after) pair for each axis, from one number, one pair or a list of pairs."""
    rows = amounts.tolist() if hasattr(amounts, "tolist") else amounts
    rows = rows if isinstance(rows, Sequence) else [rows]
    pairs = [list(row) * (2 // len(row)) for row in (rows if isinstance(rows[0], Sequence) else [rows])]
    require(len(pairs) in (1, ndim) and all(pairs), "the amounts do not suit {} axes", ndim)
    return pairs * (ndim // len(pairs))


@shapes("pad")
def pad(array: ArrayLike, pad_width: Any, mode: str = "constant", constant_values: Any = 0) -> MetaTensor:
    tensor = as_tensor(array)
    widths = _pairs(pad_width, tensor.ndim)
    valid_shape(amount for pair in widths for amount in pair)
    if mode == "constant" and isinstance(constant_values, int | float | complex):
        return call(  # type: ignore[no-any-return]
            "constant_pad_nd", tensor, [amount for pair in widths[::-1] for amount in pair], constant_values
        )
    if mode not in ("constant", "edge", "wrap", "reflect", "symmetric"):
        raise UnsupportedOpError(f"np.pad cannot be traced in the mode {mode!r}")
    for axis, ((before, after), fills) in enumerate(zip(widths, _pairs(constant_values, tensor.ndim))):
        size = tensor.shape[axis]
        if mode == "constant":
            ends = [
                tensor.new_full(with_size(tensor.shape, axis, amount), fill)
                for amount, fill in zip((before, after), fills)
            ]
            tensor = shaping.cat([ends[0], tensor, ends[1]], axis)
            continue
        # For each position of the padded axis, the position that it copies.
        at = creation.arange(-before, size + after)
        period = {"reflect": maximum(2 * size - 2, 1), "symmetric": 2 * size}.get(mode, size)
        at = at.clamp(0, size - 1) if mode == "edge" else at % period
        if mode in ("edge", "wrap"):
            tensor = tensor.index_select(axis, at)
        else:
            mirror = period if mode == "reflect" else period - 1
            tensor = tensor.index_select(axis, at.minimum(mirror - at))
    return tensor


@shapes("delete")
def delete(arr: Any, obj: ArrayLike, axis: int | None = None) -> Any:
    tensor, along = (as_tensor(arr).flatten(), 0) if axis is None else (as_tensor(arr), normalize_axis(axis, arr.ndim))
    if isinstance(obj, int):
        tensor.select(along, obj)
        return shaping.cat(
            [sliced(tensor, along, part) for part in (slice(obj), slice(obj + 1 or tensor.shape[along], None))], along
        )
    kept = FUNCTIONS["ones"](tensor.shape[along], bool)
    kept[obj] = False
    return FUNCTIONS["compress"](kept, tensor, along)
