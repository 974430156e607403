"""Reading and writing at indices or under masks."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from .accumulation import accumulator_dtype, add_at
from .pointwise import cast
from .registry import Array, kernel, widened, working_dtype

_COMBINE = {
    "sum": np.add,
    "add": np.add,
    "mean": np.add,
    "prod": np.multiply,
    "multiply": np.multiply,
    "amax": np.maximum,
    "max": np.maximum,
    "amin": np.minimum,
    "min": np.minimum,
}


def from_zero(index: Array) -> Array:
    """Return the indices, or refuse a negative one as eager does. NumPy would count it from the end."""
    if index.size and index.min() < 0:
        raise IndexError(f"index {index.min()} is negative")
    return index


def _key(indices: Sequence[Array | None]) -> tuple[Any, ...]:
    return tuple(
        slice(None) if index is None else index != 0 if index.dtype == np.uint8 else index for index in indices
    )


kernel("index.Tensor", "_unsafe_index.Tensor")(lambda out, x, indices: np.asarray(x[_key(indices)]))
kernel("take")(lambda out, x, index: x.ravel()[index])
kernel("masked_select")(lambda out, x, mask: np.extract(*np.broadcast_arrays(mask, x)))


@kernel("index_select")
def index_select(out: Array, x: Array, dim: int, index: Array) -> Array:
    x, positions = np.atleast_1d(x), from_zero(index).ravel()
    # NumPy does not look at the indices where an earlier axis is empty, but eager does.
    if not x.size and positions.size and positions.max() >= x.shape[dim]:
        raise IndexError(f"index {positions.max()} is out of range for an axis of size {x.shape[dim]}")
    return x.take(positions, dim).reshape(out.shape)


def _start_from(out: Array, x: Array) -> Array:
    """Copy `x` into `out`, unless the call is in place, and return `out` with at least one axis."""
    if out is not x:
        out[...] = x
    return np.atleast_1d(out)


@kernel("index_put", "_unsafe_index_put", "_index_put_impl", in_place=True)
def index_put(
    out: Array, x: Array, indices: Sequence[Array | None], values: Array, accumulate: bool = False, *_: bool
) -> None:
    _start_from(out, x)
    while values.ndim and len(values) == 1:
        values = values[0, ...]
    if accumulate:
        add_at(out, _key(indices), values)
    else:
        out[_key(indices)] = values


def _clamped(x: Array, indices: Sequence[Array | None]) -> tuple[Any, ...]:
    return _key([None if index is None else np.clip(index, -size, size - 1) for index, size in zip(indices, x.shape)])


@kernel("_unsafe_masked_index")
def masked_index(out: Array, x: Array, mask: Array, indices: Sequence[Array | None], fill: Any) -> Array:
    return np.where(mask, x[_clamped(x, indices)], cast(fill, x.dtype)) if x.size else fill


@kernel("_unsafe_masked_index_put_accumulate")
def masked_accumulate(out: Array, x: Array, mask: Array, indices: Sequence[Array | None], values: Array) -> None:
    add_at(_start_from(out, x), _clamped(x, indices), np.where(mask, values, cast(0, x.dtype)))


def _slices(x: Array, dim: int, index: Array) -> tuple[Any, ...]:
    return (*[slice(None)] * (dim % max(x.ndim, 1)), index.ravel())


def _elements(dim: int, index: Array) -> tuple[Any, ...]:
    key: list[Any] = list(np.indices(index.shape, sparse=True))
    key[dim] = from_zero(index)
    return tuple(key)


def _combine(out: Array, x: Array, key: Any, source: Array, reduce: str, include_self: bool = True) -> Array:
    combine = _COMBINE[reduce]
    dtype = accumulator_dtype(x.dtype) if combine in (np.add, np.multiply) else working_dtype(x.dtype)
    result, source = np.atleast_1d(x).astype(dtype), cast(cast(source, working_dtype(x.dtype)), dtype)
    if not include_self:
        # Any of the candidates is neutral to a minimum or a maximum.
        result[key] = {"sum": 0, "mean": 0, "prod": 1}.get(reduce, source)
    combine.at(result, key, source)
    if reduce == "mean":
        counts = np.full(result.shape, int(include_self))
        np.add.at(counts, key, 1)
        result = (np.floor_divide if result.dtype.kind in "iu" else np.divide)(result, np.maximum(counts, 1))
    return result.reshape(out.shape)


@kernel("index_add")
def index_add(out: Array, x: Array, dim: int, index: Array, source: Array, alpha: Any = 1) -> Array:
    return _combine(
        out, x, _slices(x, dim, from_zero(index)), widened(source) * cast(alpha, working_dtype(x.dtype)), "sum"
    )


@kernel("index_reduce")
def index_reduce(
    out: Array, x: Array, dim: int, index: Array, source: Array, reduce: str, include_self: bool = True
) -> Array:
    return _combine(out, x, _slices(x, dim, from_zero(index)), source, reduce, include_self)


@kernel("index_copy", in_place=True)
def index_copy(out: Array, x: Array, dim: int, index: Array, source: Array) -> None:
    index_fill(out, x, dim, from_zero(index), source)


@kernel("index_fill.int_Scalar", "index_fill.int_Tensor", in_place=True)
def index_fill(out: Array, x: Array, dim: int, index: Array, source: Any) -> None:
    _start_from(out, x)[_slices(x, dim, index)] = cast(source, out.dtype)


@kernel("gather")
def gather(out: Array, x: Array, dim: int, index: Array, sparse_grad: bool = False) -> Array:
    return np.atleast_1d(x)[_elements(dim, np.atleast_1d(index))].reshape(out.shape)


@kernel("scatter.src", "scatter.value", "scatter.reduce", "scatter.value_reduce", "scatter_reduce.two")
def scatter(
    out: Array, x: Array, dim: int, index: Array, source: Any, reduce: str | None = None, include_self: bool = True
) -> Array:
    if not index.size:
        return x
    index = np.atleast_1d(index)
    if isinstance(source, np.ndarray):
        source = np.atleast_1d(source)[tuple(map(slice, index.shape))]
    if reduce is not None:
        return _combine(out, x, _elements(dim, index), source, reduce, include_self)
    _start_from(out, x)[_elements(dim, index)] = cast(source, out.dtype)
    return out


kernel("scatter_add")(partial(scatter, reduce="sum"))


@kernel("put")
def put(out: Array, x: Array, index: Array, source: Array, accumulate: bool = False) -> Array:
    flat = x.flatten()
    index_put(flat, flat, [index.ravel()], source.ravel(), accumulate)
    return flat.reshape(out.shape)


@kernel("masked_scatter")
def masked_scatter(out: Array, x: Array, mask: Array, source: Array) -> None:
    mask = np.broadcast_to(mask, out.shape)
    out[...] = x
    out[mask] = source.ravel()[: np.count_nonzero(mask)]


@kernel("masked_scatter_backward")
def masked_scatter_backward(out: Array, grad: Array, mask: Array, sizes: Any) -> Array:
    taken = grad[np.broadcast_to(mask, grad.shape)]
    return np.pad(taken, (0, out.size - taken.size)).reshape(out.shape)
