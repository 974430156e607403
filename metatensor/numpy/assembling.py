"""Functions that NumPy itself composes of simpler ones: building from parts, sets, and fitting."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from ..core.checks import require
from ..runtime.errors import ArgumentValueError, UnsupportedOpError
from ..symbolic import Expr, Size, maximum
from ..tensor.aliases import ShapeLike
from ..tensor.tensor import MetaTensor
from .array import FUNCTIONS, Array, ArrayLike
from .conversion import as_array, check_in_run, common_type, implements, normalize_axis, weak_number
from .shaping import at_least, concatenate


def _range_of(part: slice) -> Any:
    """The points that a slice stands for in a grid. An imaginary step is a count of points."""
    start = 0 if part.start is None else part.start
    if isinstance(part.step, complex):
        return FUNCTIONS["linspace"](start, part.stop, int(abs(part.step)))
    return FUNCTIONS["arange"](start, part.stop, 1 if part.step is None else part.step)


def _grid(key: slice | tuple[slice, ...], is_open: bool) -> Any:
    if isinstance(key, slice):
        return _range_of(key)
    ranges = list(map(_range_of, key))
    lines = FUNCTIONS["meshgrid"](
        *[points.astype(common_type(*ranges)) for points in ranges], sparse=is_open, indexing="ij"
    )
    return lines if is_open else np.stack(lines)


def _joined(key: Any, as_columns: bool) -> MetaTensor:
    items = key if isinstance(key, tuple) else [key]
    require(not isinstance(items[0], str), "directives in text cannot be traced", error=UnsupportedOpError)
    items = [_range_of(item) if isinstance(item, slice) else item for item in items]
    dtype = common_type(*items)
    parts = [as_array(at_least(1, as_array(item, dtype if weak_number(item) is not None else None))) for item in items]
    columns = [part[:, None] if as_columns and part.ndim == 1 else part for part in parts]
    return concatenate(columns, -1 if as_columns else 0, dtype=dtype)


# What `np.mgrid[...]` and its kin give.
implements("mgrid", scalars=False)(partial(_grid, is_open=False))
implements("ogrid", scalars=False)(partial(_grid, is_open=True))
implements("r_", scalars=False)(partial(_joined, as_columns=False))
implements("c_", scalars=False)(partial(_joined, as_columns=True))


@implements("block", scalars=False)
def block(arrays: Sequence[ArrayLike]) -> Any:
    def depth(item: ArrayLike) -> int:
        return 1 + depth(item[0]) if isinstance(item, list) else 0

    def rank(item: ArrayLike) -> int:
        return max(map(rank, item)) if isinstance(item, list) else as_array(item).ndim

    def join(item: ArrayLike) -> Any:
        if isinstance(item, list):
            return concatenate(list(map(join, item)), -depth(item))
        return as_array(item)[(None,) * (ndim - rank(item))]

    ndim = max(depth(arrays), rank(arrays))
    return join(arrays)


@implements("insert")
def insert(arr: ArrayLike, obj: ArrayLike, values: ArrayLike, axis: int | None = None) -> MetaTensor:
    require(isinstance(obj, int | np.integer | Expr), "only one position can be traced", error=UnsupportedOpError)
    array = as_array(arr).ravel() if axis is None else as_array(arr)
    along = normalize_axis(axis or 0, array.ndim)
    rows, added = np.moveaxis(array, along, 0), as_array(values, array.dtype)
    require((obj >= -rows.shape[0]) & (obj <= rows.shape[0]), "there is no position {} among {}", obj, rows.shape[0])
    added = added[(None,) * (array.ndim - added.ndim)]
    added = np.broadcast_to(added, (added.shape[0], *rows.shape[1:]))
    return concatenate([np.moveaxis(part, 0, along) for part in (rows[:obj], added, rows[obj:])], along)


@implements("resize")
def resize(a: Array, new_shape: ShapeLike) -> Any:
    flat, result = as_array(a).ravel(), FUNCTIONS["zeros"](new_shape, a.dtype)
    return flat[FUNCTIONS["arange"](result.size) % flat.size].reshape(result.shape) if flat.size else result


@implements("apply_along_axis")
def apply_along_axis(func1d: Callable[..., Any], axis: int, arr: Any, *args: Any, **kwargs: Any) -> Any:
    """Call `func1d` once for each line along `axis`, which pins the other sizes."""
    along = normalize_axis(axis, arr.ndim)
    lines = np.moveaxis(arr, along, -1)
    results = np.stack([as_array(func1d(line, *args, **kwargs)) for line in lines.reshape(-1, lines.shape[-1])])
    added = range(results.ndim - 1)
    results = results.reshape(*lines.shape[:-1], *results.shape[1:])
    return np.moveaxis(results, [arr.ndim - 1 + at for at in added], [along + at for at in added])


@implements("piecewise", scalars=False)
def piecewise(x: ArrayLike, condlist: Sequence[ArrayLike], funclist: Any) -> Any:
    conditions = [as_array(condition, bool) for condition in (condlist if isinstance(condlist, list) else [condlist])]
    if len(funclist) == len(conditions) + 1:
        conditions.append(~np.stack(conditions).any(0))
    result = np.zeros_like(x := as_array(x))
    for condition, piece in zip(conditions, funclist, strict=True):
        result[condition] = piece(x[condition]) if callable(piece) else piece
    return result


@implements("lexsort")
def lexsort(keys: Sequence[ArrayLike]) -> Any:
    first, *others = map(as_array, keys)
    order = np.argsort(first, stable=True)
    for key in others:
        order = np.take_along_axis(order, np.argsort(np.take_along_axis(key, order, -1), stable=True), -1)
    return order


def _distinct_members(left: ArrayLike, right: Any, invert: bool) -> Any:
    distinct = np.unique(as_array(left))
    return distinct[np.isin(distinct, right, invert=invert)]


implements("union1d")(lambda ar1, ar2: np.unique(as_array(concatenate([ar1, ar2], None))))
implements("setdiff1d")(lambda ar1, ar2: _distinct_members(ar1, ar2, invert=True))
implements("intersect1d")(lambda ar1, ar2: _distinct_members(ar1, ar2, invert=False).astype(common_type(ar1, ar2)))
implements("setxor1d")(
    lambda ar1, ar2: np.union1d(_distinct_members(ar1, ar2, invert=True), _distinct_members(ar2, ar1, invert=True))
)
implements("ediff1d")(lambda ary: ary.ravel()[1:] - ary.ravel()[:-1])


@implements("unwrap")
def unwrap(p: Any, discont: float | None = None, axis: int = -1, *, period: float = 2 * math.pi) -> Any:
    require(discont is None, "unwrap cannot be traced with discont", error=UnsupportedOpError)
    require(isinstance(period, float), "only a period that is a float can be traced", error=UnsupportedOpError)
    phases = np.moveaxis(p, axis, -1).astype(common_type(p, period))
    steps = np.diff(phases)
    turns = np.sign(steps) * np.ceil(abs(steps) / period - 0.5)
    phases[..., 1:] -= turns.cumsum(-1) * period
    return np.moveaxis(phases, -1, axis)


@implements("polyfit")
def polyfit(x: ArrayLike, y: ArrayLike, deg: int) -> Any:
    powers = np.vander(as_array(x, float), deg + 1)
    # Columns of one length keep the system well conditioned.
    lengths = np.linalg.norm(powers, axis=0)
    return ((np.linalg.pinv(powers / lengths) @ as_array(y)).T / lengths).T


def _sum_of_polynomials(sign: int, a1: ArrayLike, a2: ArrayLike) -> Any:
    left, right = as_array(at_least(1, a1)), as_array(at_least(1, a2))
    length = maximum(left.shape[0], right.shape[0])
    left, right = (np.pad(operand, (length - operand.shape[0], 0)) for operand in (left, right))
    return left + right if sign > 0 else left - right


implements("polyadd")(partial(_sum_of_polynomials, 1))
implements("polysub")(partial(_sum_of_polynomials, -1))


@implements("polyder")
def polyder(p: ArrayLike, m: int = 1) -> Any:
    coefficients = as_array(p)
    for _ in range(m):
        coefficients = coefficients[:-1] * FUNCTIONS["arange"](coefficients.shape[0] - 1, 0, -1)
    return coefficients


@implements("ix_", scalars=False)
def ix_(*args: ArrayLike) -> Any:
    lines = list(map(as_array, args))
    require(all(line.ndim == 1 for line in lines), "each index must be 1-D", error=ArgumentValueError)
    lines = [line.nonzero()[0] if line.dtype == bool else line for line in lines]
    return FUNCTIONS["meshgrid"](*lines, copy=False, sparse=True, indexing="ij")


@implements("ravel_multi_index")
def ravel_multi_index(multi_index: Sequence[ArrayLike], dims: Sequence[Size]) -> Any:
    flat: Any = 0
    for positions, size in zip(multi_index, dims, strict=True):
        index = as_array(positions).astype(np.int64, casting="same_kind")
        check_in_run((index >= 0) & (index < size), "an index lies outside an array of this shape")
        flat = flat * size + index
    return flat


@implements("rollaxis", scalars=False)
def rollaxis(a: Any, axis: int, start: int = 0) -> Any:
    source, before = normalize_axis(axis, a.ndim), start + a.ndim if start < 0 else start
    return np.moveaxis(a, source, normalize_axis(before - 1 if source < before else before, a.ndim))


@implements("apply_over_axes", scalars=False)
def apply_over_axes(func: Callable[[Any, int], Any], a: Any, axes: int | Sequence[int]) -> Any:
    for axis in [normalize_axis(axis, a.ndim) for axis in (axes if isinstance(axes, Sequence) else [axes])]:
        result = func(a, axis)
        a = result if result.ndim == a.ndim else np.expand_dims(result, axis)
    return a


@implements("real_if_close", scalars=False)
def real_if_close(a: Any, tol: float = 100) -> Any:
    if a.dtype.kind != "c":
        return a
    return a.real if (abs(a.imag) < (tol * np.finfo(a.dtype).eps if tol > 1 else tol)).all() else a


@implements("place")
def place(arr: Any, mask: ArrayLike, vals: ArrayLike) -> None:
    chosen = as_array(mask, bool).reshape(arr.shape)
    arr[chosen] = resize(as_array(vals), arr[chosen].shape)


@implements("diag_indices_from")
def diag_indices_from(arr: Array) -> Any:
    require(arr.ndim >= 2, "the array needs 2 axes at least", error=ArgumentValueError)
    for size in arr.shape:
        require(size == arr.shape[0], "the sizes must be equal, not {} and {}", arr.shape[0], size)
    return FUNCTIONS["diag_indices"](arr.shape[0], arr.ndim)


def _triangle_indices_from(name: str, arr: Array, k: int = 0) -> Any:
    require(arr.ndim == 2, "the array must be 2-D", error=ArgumentValueError)
    return FUNCTIONS[name](arr.shape[0], k, arr.shape[1])


implements("diag_indices")(lambda n, ndim=2: (FUNCTIONS["arange"](n),) * ndim)
implements("tril_indices_from")(partial(_triangle_indices_from, "tril_indices"))
implements("triu_indices_from")(partial(_triangle_indices_from, "triu_indices"))
