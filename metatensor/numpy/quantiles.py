"""Medians, quantiles and percentiles, and their forms that skip NaN."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from ..core.checks import require
from ..runtime.errors import UnsupportedOpError
from ..symbolic import Size, product
from ..tensor.tensor import MetaTensor
from .array import FUNCTIONS, ArrayLike
from .conversion import Axes, as_array, as_tensor, check_in_run, common_type, implements, normalize_axes
from .ufuncs import buffered_cast

# The methods that pick an element, by how they round its position.
_PICKING = {"lower": np.floor, "higher": np.ceil, "nearest": np.rint}


def _ranked(a: ArrayLike, axis: Axes | None, keepdims: bool, keeps_dtype: bool = False) -> tuple[Any, list[Size]]:
    """The values to reduce, sorted along a new first axis with any NaN last, and the shape of one result."""
    tensor = as_tensor(a)
    if not keeps_dtype and not tensor.dtype.is_inexact:
        tensor = buffered_cast(tensor, float)
    axes = normalize_axes(axis, tensor.ndim)
    rest = [size for at, size in enumerate(tensor.shape) if at not in axes]
    count = product(tensor.shape[at] for at in axes)
    ranked = as_array(tensor.movedim(axes, list(range(len(axes)))).reshape(count, *rest).sort(0).values)
    return ranked, [1 if at in axes else size for at, size in enumerate(tensor.shape)] if keepdims else rest


def _padded(ranked: Any) -> Any:
    """Append a NaN to sorted values, which is what a statistic of no numbers picks."""
    return np.concatenate([ranked, FUNCTIONS["full"]((1, *ranked.shape[1:]), np.nan, ranked.dtype)])


def _picked(ranked: Any, positions: Any) -> Any:
    return np.take_along_axis(ranked, positions.astype(int), 0)


def _quantile(
    skips_nan: bool,
    whole: int,
    a: ArrayLike,
    q: Any,
    axis: Axes | None = None,
    *,
    overwrite_input: bool = False,
    method: str = "linear",
    keepdims: bool = False,
) -> MetaTensor:
    """Compute a quantile or a percentile. `whole` is the `q` of the largest element."""
    is_known = method in ("linear", "midpoint", *_PICKING)
    require(is_known, "quantiles cannot be traced with the method {!r}", method, error=UnsupportedOpError)
    ranked, shape = _ranked(a, axis, keepdims, keeps_dtype=method in _PICKING)
    fractions = as_array(q, float) / whole
    check_in_run((fractions >= 0) & (fractions <= 1), "a quantile must be from 0 to 1, and a percentile from 0 to 100")
    last = ranked.shape[0] - 1
    if skips_nan and ranked.dtype.kind == "f":
        ranked, last = _padded(ranked), np.maximum((~np.isnan(ranked)).sum(0, keepdims=True) - 1, 0)
    at = fractions.reshape(-1, *[1] * (ranked.ndim - 1)) * last
    if method in _PICKING:
        result = _picked(ranked, _PICKING[method](at))
    else:
        low, high = _picked(ranked, np.floor(at)), _picked(ranked, np.minimum(np.floor(at) + 1, last))
        share = at % 1 if method == "linear" else np.ceil(at % 1) / 2
        share = share.astype(common_type(ranked, q if whole == 1 or np.ndim(q) == 0 else as_array(q) / whole))
        # From the nearer neighbour, which is exact at both ends.
        result = np.where(share < 0.5, low + (high - low) * share, high - (high - low) * (1 - share))
    if not skips_nan and ranked.dtype.kind == "f":
        result = np.where(np.isnan(ranked[-1]), np.nan, result)
    return as_tensor(result).reshape([*fractions.shape, *shape])


implements("quantile")(partial(_quantile, False, 1))
implements("percentile")(partial(_quantile, False, 100))
implements("nanquantile")(partial(_quantile, True, 1))
implements("nanpercentile")(partial(_quantile, True, 100))


@implements("median")
def median(
    a: ArrayLike, axis: Axes | None = None, *, overwrite_input: bool = False, keepdims: bool = False
) -> MetaTensor:
    """The mean of the middle one or two, which unlike interpolation keeps an infinity, and is NaN of nothing."""
    ranked, shape = _ranked(a, axis, keepdims)
    count = ranked.shape[0]
    middle = ranked[(count - 1) // 2 : count // 2 + 1].mean(0)
    return as_tensor(np.where(np.isnan(ranked[-1:]).any(0), np.nan, middle)).reshape(shape)


@implements("nanmedian")
def nanmedian(
    a: ArrayLike, axis: Axes | None = None, *, overwrite_input: bool = False, keepdims: bool = False
) -> MetaTensor:
    ranked, shape = _ranked(a, axis, keepdims)
    ranked, counts = _padded(ranked), (~np.isnan(ranked)).sum(0, keepdims=True)
    middle = _picked(ranked, np.concatenate([(counts - 1) // 2, counts // 2]))
    return as_tensor(middle.mean(0)).reshape(shape)
