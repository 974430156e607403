"""Reductions and scans."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from .accumulation import accumulator_dtype, averaged, summed, term_count
from .pointwise import cast, logaddexp
from .registry import Array, along, kernel, numpy_dtype, widened

Axes = tuple[int, ...] | None


def axes_of(x: Array, dim: Any) -> Axes:
    listed = [dim] if isinstance(dim, int) else dim
    return tuple(axis % x.ndim for axis in listed) if listed and x.ndim else None


def _as_result(x: Array, out: Array) -> Array:
    """Cast the input to the result's dtype, as eager does before it accumulates."""
    return widened(cast(x.real if x.dtype.kind == "c" and out.dtype.kind in "iuf" else x, out.dtype))


def _row(names: str, reduce_over: Callable[[Array, Axes], Array], casts: bool = False) -> None:
    def compute(out: Array, x: Array, dim: Any = None, keepdim: bool = False, **_: Any) -> Array:
        return np.reshape(reduce_over(_as_result(x, out) if casts else widened(x), axes_of(x, dim)), out.shape)

    kernel(*names.split())(compute)


def logsumexp(x: Array, axes: Axes) -> Array:
    shift = np.max(x.real, axes, keepdims=True, initial=-np.inf)
    shift = np.where(np.isfinite(shift), shift, 0)
    return np.log(summed(np.exp(x - shift), axes, keepdims=True)) + shift


def _mean(x: Array, axes: Axes) -> Array:
    return summed(x, axes) / np.asarray(term_count(x, axes), x.dtype)


_row("sum sum.dim_IntList", summed, casts=True)
_row("nansum", lambda x, axes: summed(np.where(x != x, x.dtype.type(0), x), axes))
_row("prod prod.dim_int", lambda x, axes: np.prod(x, axes, accumulator_dtype(x.dtype, term_count(x, axes))), casts=True)
_row("mean mean.dim", _mean, casts=True)
_row("logsumexp", logsumexp, casts=True)
_row("amax max", np.max)
_row("amin min", np.min)
_row("count_nonzero count_nonzero.dim_IntList", np.count_nonzero)
_row("argmax", lambda x, axes: np.argmax(x, axes[0] if axes else None))
_row("argmin", lambda x, axes: np.argmin(x, axes[0] if axes else None))


def _truth(test: Callable[..., Array], out: Array, x: Array, dim: Any = None, keepdim: bool = False) -> Array:
    return np.reshape(test(widened(x) != 0, () if dim == [] else axes_of(x, dim)), out.shape)


kernel("all", "all.dim", "all.dims", "_is_all_true")(partial(_truth, np.all))
kernel("any", "any.dim", "any.dims", "_is_any_true")(partial(_truth, np.any))
kernel("trace")(lambda out, x: np.trace(_as_result(x, out)))
kernel("equal")(lambda out, left, right: np.array_equal(widened(left), widened(right)))
kernel("allclose")(lambda out, left, right, *options: np.allclose(widened(left), widened(right), *options))


@kernel("aminmax")
def aminmax(out: Any, x: Array, dim: int | None = None, keepdim: bool = False) -> Any:
    return [np.reshape(pick(widened(x), axes_of(x, dim)), out[0].shape) for pick in (np.min, np.max)]


def chosen(choose: Callable[[Array], Array], out: Any, x: Array, dim: int = -1, keepdim: bool = False) -> Any:
    """The element that `choose` points at along the last axis, and its index."""
    rows = np.moveaxis(np.atleast_1d(widened(x)), dim, -1)
    index = np.asarray(choose(rows))[..., None]
    return np.take_along_axis(rows, index, -1).reshape(out[0].shape), index.reshape(out[0].shape)


def _median(rows: Array, skips_nan: bool) -> Array:
    missing = np.isnan(rows)
    middle = np.maximum(rows.shape[-1] - missing.sum(-1, keepdims=True) - 1, 0) // 2
    index = np.take_along_axis(np.argsort(rows, -1, kind="stable"), middle, -1)[..., 0]
    return index if skips_nan else np.where(missing.any(-1), missing.argmax(-1), index)


def _mode(rows: Array) -> Array:
    order = np.argsort(rows, -1, kind="stable")
    ranked, positions = np.take_along_axis(rows, order, -1), np.arange(rows.shape[-1])
    starts = np.maximum.accumulate(np.where(ranked != np.roll(ranked, 1, -1), positions, 0), -1)
    return np.take_along_axis(order, (positions - starts).argmax(-1, keepdims=True), -1)[..., 0]


def _overall_median(skips_nan: bool, out: Array, x: Array) -> Array:
    flat = widened(x).ravel()
    return flat[_median(flat, skips_nan)] if flat.size else np.nan


kernel("max.dim")(partial(chosen, lambda rows: rows.argmax(-1)))
kernel("min.dim")(partial(chosen, lambda rows: rows.argmin(-1)))
kernel("mode")(partial(chosen, _mode))
for _name, _skips_nan in ("median", False), ("nanmedian", True):
    kernel(f"{_name}.dim")(partial(chosen, partial(_median, skips_nan=_skips_nan)))
    kernel(_name)(partial(_overall_median, _skips_nan))


def _spread(root: bool, out: Any, x: Array, dim: Any = None, correction: Any = None, keepdim: bool = False) -> Any:
    # In double precision, as in eager: the deviations may be tiny beside the mean, and their squares may overflow.
    deviations, axes = np.array(x, accumulator_dtype(x.dtype)), axes_of(x, dim)
    mean = averaged(deviations, axes, keepdims=True)
    deviations -= mean
    squares = np.abs(deviations) ** 2 if deviations.dtype.kind == "c" else np.square(deviations, out=deviations)
    spread = summed(squares, axes) / max(term_count(x, axes) - (1 if correction is None else correction), 0)
    spread = np.sqrt(spread) if root else spread
    return (
        [np.reshape(result, out[0].shape) for result in (spread, mean)]
        if isinstance(out, tuple)
        else np.reshape(spread, out.shape)
    )


kernel("var.correction", "var_mean.correction")(partial(_spread, False))
kernel("std.correction", "std_mean.correction")(partial(_spread, True))


def norm(x: Array, order: float, axes: Any, keepdims: bool = False) -> Array:
    sizes = np.abs(widened(x))
    if math.isinf(order):
        return sizes.max(axes, keepdims=keepdims, initial=0) if order > 0 else sizes.min(axes, keepdims=keepdims)
    return (
        np.sum(sizes != 0, axes, keepdims=keepdims)
        if order == 0
        else summed(sizes**order, axes, keepdims) ** (1 / order)
    )


@kernel("linalg_vector_norm", "norm.Scalar", "norm.ScalarOpt_dim", "norm.ScalarOpt_dtype", "norm.ScalarOpt_dim_dtype")
def vector_norm(
    out: Array, x: Array, order: Any = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Array:
    x = x if dtype is None else cast(x, numpy_dtype(dtype))
    return np.reshape(norm(x, 2 if order is None else order, axes_of(x, dim)), out.shape)


@kernel("linalg__powsum")
def sum_of_powers(
    out: Array, x: Array, order: Any = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Array:
    return np.reshape(summed(np.abs(widened(x)) ** order, axes_of(x, dim)), out.shape)


@kernel("renorm")
def renorm(out: Array, x: Array, p: float, dim: int, maxnorm: float) -> Array:
    sizes = norm(x, p, tuple(axis for axis in range(x.ndim) if axis != dim % x.ndim), keepdims=True)
    return x * np.where(sizes > maxnorm, maxnorm / (sizes + 1e-7), 1)


def _scan(accumulate: Callable[..., Array], out: Array, x: Array, dim: int, **_: Any) -> Array:
    x = np.atleast_1d(_as_result(x, out))
    return accumulate(x.astype(accumulator_dtype(x.dtype, x.shape[dim]), copy=False), dim).reshape(out.shape)


def _log_cumsum(x: Array, dim: int) -> Array:
    if x.dtype.kind != "c":
        return np.logaddexp.accumulate(x, dim)
    return np.stack(list(itertools.accumulate(np.moveaxis(x, dim, 0), logaddexp)), dim)


def _running(extremum: np.ufunc, out: Any, x: Array, dim: int) -> Any:
    x = np.atleast_1d(widened(x))
    best = extremum.accumulate(x, dim)
    index = np.maximum.accumulate(np.where((x == best) | (x != x), along(dim, x.ndim, np.arange(x.shape[dim])), 0), dim)
    return best.reshape(out[0].shape), index.reshape(out[0].shape)


kernel("cumsum")(partial(_scan, np.cumsum))
kernel("cumprod")(partial(_scan, np.cumprod))
kernel("logcumsumexp")(partial(_scan, _log_cumsum))
kernel("cummax")(partial(_running, np.maximum))
kernel("cummin")(partial(_running, np.minimum))


@kernel("hash_tensor")
def hash_tensor(out: Array, x: Array, dim: Any = None, *, keepdim: bool = False, mode: int = 0) -> Array:
    """The exclusive or of the elements' bits, once they are 64 wide."""
    bits = x.astype(np.int64 if x.dtype.kind in "biu" else np.float64).view(np.uint64)
    axes = tuple(np.atleast_1d(dim).tolist()) if x.ndim and dim not in (None, [], ()) else None
    return np.bitwise_xor.reduce(bits, axes).reshape(out.shape)
