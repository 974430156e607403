"""Sorting, searching, selecting and counting."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..core.checks import require
from ..runtime.errors import ArgumentTypeError, UnsupportedOpError
from ..symbolic import Size, product
from ..tensor import creation, shaping
from ..tensor.adapter import call, tensor_from
from ..tensor.layers.arguments import option_index
from ..tensor.tensor import MetaTensor
from .array import FUNCTIONS, Array, ArrayLike
from .conversion import (
    as_array,
    as_tensor,
    check_in_run,
    common_type,
    exclude_from_memory,
    implements,
    normalize_axis,
    promote_tensors,
)
from .creating import sizes_of
from .indexing import as_number
from .shaping import at_least
from .ufuncs import buffered_cast, order_key


def _along(a: ArrayLike, axis: int | None) -> tuple[MetaTensor, int]:
    tensor = as_tensor(a)
    return (tensor.flatten(), 0) if axis is None else (tensor, normalize_axis(axis, tensor.ndim))


def _sorted(a: ArrayLike, axis: int | None, *, as_indices: bool = False) -> MetaTensor:
    tensor, along = _along(a, axis)
    if tensor.dtype.is_complex:
        real, imaginary = tensor.real.movedim(along, -1), tensor.imag.movedim(along, -1)
        order = as_tensor(FUNCTIONS["lexsort"]([imaginary, real, imaginary.isnan(), real.isnan()])).movedim(-1, along)
        return order if as_indices else tensor.gather(along, order)
    values, indices = tensor.sort(along)
    # NumPy makes only the one that is asked for.
    exclude_from_memory(values if as_indices else indices)
    return indices if as_indices else values


implements("sort")(lambda a, axis=-1, kind=None, *, stable=None: _sorted(a, axis))
implements("argsort")(lambda a, axis=-1, kind=None, *, stable=None: _sorted(at_least(1, a), axis, as_indices=True))


def _partitioned(a: ArrayLike, kth: Any, axis: int | None = -1, *, as_indices: bool = False) -> MetaTensor:
    """Partition an array by sorting it, since a sorted array is partitioned at every position."""
    tensor, along = _along(a, axis)
    size = tensor.shape[along]
    if not isinstance(kth, Array):
        for position in sizes_of(kth):
            exists = (position >= -size) & (position < size) | (tensor.numel() == 0)
            require(exists, "there is no position {} among {}", position, size)
    return _sorted(tensor, along, as_indices=as_indices)


implements("partition")(_partitioned)
implements("argpartition")(partial(_partitioned, as_indices=True))


def _comparable(*items: ArrayLike) -> list[MetaTensor]:
    return [order_key(key) for key in promote_tensors(*items, weak=False)]


@implements("searchsorted")
def searchsorted(a: ArrayLike, v: ArrayLike, side: str = "left", sorter: ArrayLike | None = None) -> MetaTensor:
    ordered, wanted = _comparable(a, v)
    require(ordered.ndim == 1, "the sorted array must be 1-D")
    return tensor_from(
        "searchsorted.Tensor",
        ordered,
        wanted,
        side=side,
        sorter=None if sorter is None else as_tensor(sorter, np.int64),
    )


@implements("digitize")
def digitize(x: ArrayLike, bins: Any, right: bool = False) -> Any:
    edges, side = as_array(bins), "left" if right else "right"
    is_monotonic = (edges[1:] >= edges[:-1]).all() | (edges[1:] <= edges[:-1]).all()
    check_in_run(is_monotonic, "the bins must rise or fall throughout")
    return edges.shape[0] - searchsorted(edges[::-1], x, side) if edges[0] > edges[-1] else searchsorted(edges, x, side)


@implements("nonzero")
def nonzero(a: Array) -> Any:
    require(a.ndim > 0, "a 0-d array has no indices")
    return as_tensor(a).nonzero(as_tuple=True)


implements("argwhere")(lambda a: as_tensor(a).nonzero())
implements("flatnonzero")(lambda a: as_tensor(a).flatten().nonzero()[:, 0])
implements("isin", scalars=False)(
    lambda element, test_elements, assume_unique=False, invert=False: call(
        "isin.Tensor_Tensor", *_comparable(element, test_elements), invert=invert
    )
)


@implements("where", scalars=False)
def where(condition: Any, x: Any = None, y: Any = None) -> Any:
    if x is None and y is None:
        return nonzero(condition)
    dtype = common_type(x, y)
    return call("where.self", buffered_cast(condition, bool), buffered_cast(x, dtype), buffered_cast(y, dtype))


@implements("select", scalars=False)
def select(condlist: Sequence[ArrayLike], choicelist: Sequence[ArrayLike], default: ArrayLike = 0) -> MetaTensor:
    *choices, result = promote_tensors(*choicelist, default)
    for condition, choice in zip(condlist[::-1], choices[::-1], strict=True):
        require(as_tensor(condition).dtype == "bool", "a condition must be of bools", error=ArgumentTypeError)
        result = where(condition, choice, result)
    return result


@implements("take")
def take(a: ArrayLike, indices: ArrayLike, axis: int | None = None, *, mode: str = "raise") -> Any:
    tensor, along = _along(at_least(1, a), axis)
    option_index("mode", mode, ("raise", "wrap", "clip"))
    at = as_array(indices, np.int64)
    if mode == "wrap":
        at = at % tensor.shape[along]
    elif mode == "clip":
        at = at.clip(0, tensor.shape[along] - 1)
    return as_array(tensor)[(*[slice(None)] * along, at)]


def _key_along(arr: ArrayLike, indices: ArrayLike, axis: int | None) -> tuple[Any, tuple[Any, ...]]:
    tensor, along = _along(arr, axis)
    require(as_tensor(indices).ndim == tensor.ndim, "the indices must have as many axes as the array")
    counters = [
        creation.arange(size).view([-1 if at == own else 1 for at in range(tensor.ndim)])
        for own, size in enumerate(tensor.shape)
    ]
    return as_array(tensor), (*counters[:along], indices, *counters[along + 1 :])


implements("take_along_axis")(lambda arr, indices, axis=-1: operator.getitem(*_key_along(arr, indices, axis)))
implements("put_along_axis")(
    lambda arr, indices, values, axis: operator.setitem(*_key_along(arr, indices, axis), values)
)
implements("compress")(lambda condition, a, axis=None: take(a, nonzero(as_array(condition))[0], axis))
implements("extract")(lambda condition, arr: take(arr, nonzero(as_array(condition).ravel())[0]))
implements("putmask")(lambda a, mask, values: np.copyto(a, np.resize(as_array(values), a.shape), where=mask))
implements("put")(lambda a, ind, v: a.put(ind, v))


@implements("choose")
def choose(a: ArrayLike, choices: Sequence[ArrayLike]) -> Any:
    index, *options = shaping.broadcast_tensors(as_tensor(a, np.int64), *promote_tensors(*choices))
    return shaping.stack(options).gather(0, index[None])[0]


@implements("unique")
def unique(
    ar: ArrayLike,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    *,
    equal_nan: bool = True,
) -> Any:
    tensor = as_tensor(ar)
    along = None if axis is None else normalize_axis(axis, tensor.ndim)
    if along is None or tensor.ndim == 1:
        values, inverse, counts = call("_numpy_unique", tensor, equal_nan)
    else:
        values, inverse, counts = tensor.unique(return_inverse=True, return_counts=True, dim=along)
    flat = inverse.flatten()
    wanted = [values]
    if return_index:
        wanted.append(counts.scatter_reduce(0, flat, creation.arange(flat.shape[0]), "amin", include_self=False))
    if return_inverse:
        wanted.append(inverse)
    if return_counts:
        wanted.append(counts)
    return tuple(wanted) if len(wanted) > 1 else values


class UniqueAll(NamedTuple):
    values: Any
    indices: Any
    inverse_indices: Any
    counts: Any


class UniqueCounts(NamedTuple):
    values: Any
    counts: Any


class UniqueInverse(NamedTuple):
    values: Any
    inverse_indices: Any


implements("unique_values")(lambda x: unique(x, equal_nan=False))
implements("unique_all")(
    lambda x: UniqueAll(*unique(x, return_index=True, return_inverse=True, return_counts=True, equal_nan=False))
)
implements("unique_counts")(lambda x: UniqueCounts(*unique(x, return_counts=True, equal_nan=False)))
implements("unique_inverse")(lambda x: UniqueInverse(*unique(x, return_inverse=True, equal_nan=False)))


@implements("bincount")
def bincount(x: ArrayLike, weights: ArrayLike | None = None, minlength: Size = 0) -> MetaTensor:
    require(not as_tensor(x).dtype.is_inexact, "only integers can be counted", error=ArgumentTypeError)
    return tensor_from(
        "bincount", buffered_cast(x, np.int64), None if weights is None else as_tensor(weights, float), minlength
    )


def _even_edges(values: Any, count: Size, ends: Sequence[ArrayLike] | None) -> Any:
    """The edges of equal bins, computed in the dtype of the ends and only then rounded to that of the values."""
    require(count >= 1, "a histogram needs one bin at least, not {}", count)
    if ends is None:
        ends = (values.min(), values.max()) if values.size > 0 else (0, 1)
    dtype = common_type(*ends, values, 1.0)
    low, high = (as_array(end, common_type(*ends, 1.0)) for end in ends)
    check_in_run(np.isfinite(low) & np.isfinite(high) & (low <= high), "a histogram needs a finite, rising range")
    margin = as_array(low == high, low.dtype) / 2
    return FUNCTIONS["linspace"](low - margin, high + margin, count + 1, dtype=dtype)


@implements("histogram")
def histogram(a: ArrayLike, bins: Any = 10, range: Any = None, density: bool | None = None, weights: Any = None) -> Any:
    values = as_array(a).ravel()
    require(not isinstance(bins, str), "bins that are chosen by a method cannot be traced", error=UnsupportedOpError)
    if not np.ndim(bins):
        bins = _even_edges(values, as_number(bins), range)
    edges = as_array(bins)
    counts = call(
        "histogram.bins_tensor",
        as_tensor(values, float),
        as_tensor(edges, float),
        weight=None if weights is None else as_tensor(weights, float).flatten(),
        density=bool(density),
    )[0]
    if not density:
        counts = as_tensor(counts, int if weights is None else as_array(weights).dtype)
    return counts, edges


@implements("unravel_index")
def unravel_index(indices: ArrayLike, shape: Sequence[Size]) -> Any:
    flat = as_array(indices, np.int64)
    check_in_run((flat >= 0) & (flat < product(shape)), "an index lies outside an array of this shape")
    return tuple(flat // product(shape[axis + 1 :]) % size for axis, size in enumerate(shape))
