"""Reductions, scans and statistics."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np

from ..core.checks import require
from ..core.dtypes import WIDE_UNSIGNED, DType
from ..core.operands import require_shape, with_size
from ..runtime.errors import ArgumentTypeError, ArgumentValueError
from ..symbolic import product
from ..tensor import decompositions
from ..tensor.adapter import call, tensor_from
from ..tensor.tensor import MetaTensor
from .array import FUNCTIONS, Array, ArrayLike
from .conversion import (
    Axes,
    as_array,
    as_tensor,
    check_in_run,
    common_type,
    implements,
    normalize_axes,
    normalize_axis,
    wrap_result,
)
from .dtypes import DTypeLike, from_numpy_dtype
from .shaping import at_least, concatenate
from .ufunc_methods import reduce
from .ufuncs import buffered_cast, order_key


def _reduced(name: str, tensor: MetaTensor, axis: Axes | None, keepdims: bool, **options: object) -> MetaTensor:
    """Reduce by the operator `name`.

    An empty list of axes means all to ATen and none to NumPy, so a new axis of size 1 stands in.
    """
    axes = normalize_axes(None if not tensor.ndim and axis in (0, -1) else axis, tensor.ndim)
    if not axes:
        return tensor_from(name, tensor.unsqueeze(0), [0], False, **options)
    return tensor_from(name, tensor, axes, bool(keepdims), **options)


def _sum_dtype(tensor: MetaTensor, dtype: DTypeLike) -> np.dtype[Any]:
    return np.dtype(dtype) if dtype is not None else np.zeros(0, tensor.dtype.name).sum().dtype


def _inexact(item: ArrayLike) -> MetaTensor:
    tensor = as_tensor(item)
    return tensor if tensor.dtype.is_inexact else buffered_cast(tensor, float)


def _signed(dtype: DTypeLike) -> DType:
    return from_numpy_dtype(np.int64 if from_numpy_dtype(dtype) in WIDE_UNSIGNED else dtype)


def _total(
    name: str,
    neutral: int,
    combine: np.ufunc,
    a: Any,
    axis: Axes | None = None,
    dtype: DTypeLike = None,
    *,
    keepdims: bool = False,
    initial: ArrayLike | None = None,
    where: Any = True,
) -> MetaTensor:
    tensor = as_tensor(a if where is True else FUNCTIONS["where"](where, a, as_array(neutral, a.dtype)))
    dtype = _sum_dtype(tensor, dtype)
    result = _reduced(name, tensor, axis, keepdims, dtype=_signed(dtype)).to(from_numpy_dtype(dtype))
    return result if initial is None else combine(wrap_result(result), as_array(initial, dtype))


def _extreme(
    name: str,
    combine: np.ufunc,
    a: ArrayLike,
    axis: Axes | None = None,
    *,
    keepdims: bool = False,
    initial: ArrayLike | None = None,
    where: ArrayLike = True,
) -> MetaTensor:
    tensor = as_tensor(a)
    if tensor.dtype.is_complex or initial is not None or where is not True:
        return reduce(combine, tensor, axis, None, keepdims, initial, where)
    if tensor.ndim:
        for dim in normalize_axes(axis, tensor.ndim):
            reason = "axis {} is empty, so there is nothing to choose from"
            require(tensor.shape[dim] > 0, reason, dim, error=ArgumentValueError)
    result = _reduced(name, order_key(tensor) if tensor.dtype in WIDE_UNSIGNED else tensor, axis, keepdims)
    # The key of a uint64 is its own inverse.
    return (order_key(result.to(tensor.dtype)) if tensor.dtype == "uint64" else result).to(tensor.dtype)


def _position(name: str, a: ArrayLike, axis: int | None = None, *, keepdims: bool = False) -> MetaTensor:
    tensor = as_tensor(a)
    along = None if axis is None else normalize_axis(axis, max(tensor.ndim, 1))
    require(
        (tensor.numel() if along is None or not tensor.ndim else tensor.shape[along]) > 0,
        "there is nothing to choose from",
    )
    if tensor.dtype.is_complex:
        chosen = reduce(np.maximum if name == "argmax" else np.minimum, tensor, along, keepdims=True)
        return _position("argmax", (tensor == chosen) | tensor.isnan(), axis, keepdims=keepdims)
    return tensor_from(name, order_key(tensor), along, keepdims)


def _scan(name: str, a: ArrayLike, axis: int | None = None, dtype: DTypeLike = None) -> MetaTensor:
    tensor = as_tensor(a).flatten() if axis is None else at_least(1, a)
    dtype = _sum_dtype(tensor, dtype)
    return tensor_from(name, tensor, normalize_axis(axis or 0, tensor.ndim), dtype=_signed(dtype)).to(
        from_numpy_dtype(dtype)
    )


def _cumulative(
    name: str, neutral: int, x: Array, axis: int | None = None, dtype: DTypeLike = None, include_initial: bool = False
) -> Any:
    require(axis is not None or x.ndim < 2, "an array with several axes needs `axis`")
    result = _scan(name, x, axis, dtype)
    along = normalize_axis(axis or 0, result.ndim)
    if not include_initial:
        return result
    return concatenate([result.new_full(with_size(result.shape, along, 1), neutral), result], along)


def _without_nan(function: str, filler: float, a: ArrayLike, *args: object, **kwargs: object) -> Any:
    """Call a NumPy function with `filler` in place of each NaN."""
    tensor = as_tensor(a)
    return FUNCTIONS[function](
        as_array(tensor.masked_fill(tensor.isnan(), filler) if tensor.dtype.is_inexact else tensor), *args, **kwargs
    )


def _nan_extreme(
    function: str,
    filler: float,
    a: ArrayLike,
    axis: Axes | None = None,
    *,
    keepdims: bool = False,
    initial: ArrayLike | None = None,
    where: ArrayLike = True,
) -> Any:
    if as_tensor(a).dtype.is_complex or initial is not None or where is not True:
        return reduce(getattr(np, f"f{function}"), a, axis, None, keepdims, initial, where)
    result = as_tensor(_without_nan(function, filler, a, axis, keepdims=keepdims))
    if not result.dtype.is_inexact:
        return result
    return result.masked_fill(_reduced("all.dims", as_tensor(a).isnan(), axis, keepdims), math.nan)


def _nan_position(
    function: str, filler: float, a: ArrayLike, axis: int | None = None, *, keepdims: bool = False
) -> Any:
    check_in_run(~np.isnan(as_array(a)).all(axis), "there is nothing but NaN to choose from")
    return _without_nan(function, filler, a, axis, keepdims=keepdims)


def _running_extreme(name: str, a: Array, axis: int) -> Any:
    values, _ = call(name, as_tensor(a), normalize_axis(axis, a.ndim))
    return values


def _truth(
    name: str, a: ArrayLike, axis: Axes | None = None, *, keepdims: bool = False, where: ArrayLike = True
) -> MetaTensor:
    if where is not True:
        return reduce(np.logical_and if name == "all.dims" else np.logical_or, a, axis, bool, keepdims, where=where)
    return _reduced(name, as_tensor(a), axis, keepdims).bool()


for _name, _operator, _neutral, _ufunc in (
    ("sum", "sum.dim_IntList", 0, np.add),
    ("prod", "prod.dim_int", 1, np.multiply),
):
    implements(_name)(partial(_total, _operator, _neutral, _ufunc))
    implements(f"cum{_name}")(partial(_scan, f"cum{_name}"))
    implements(f"cumulative_{_name}")(partial(_cumulative, f"cum{_name}", _neutral))
    implements(f"nan{_name}")(partial(_without_nan, _name, _neutral))
    implements(f"nancum{_name}")(partial(_without_nan, f"cum{_name}", _neutral))
for _name, _choice, _worst in ("max", np.maximum, -math.inf), ("min", np.minimum, math.inf):
    implements(_name, f"a{_name}")(partial(_extreme, f"a{_name}", _choice))
    implements(f"arg{_name}")(partial(_position, f"arg{_name}"))
    implements(f"nan{_name}")(partial(_nan_extreme, _name, _worst))
    implements(f"nanarg{_name}")(partial(_nan_position, f"arg{_name}", _worst))
    implements(f"cum{_name}")(partial(_running_extreme, f"cum{_name}"))
implements("all")(partial(_truth, "all.dims"))
implements("any")(partial(_truth, "any.dims"))
implements("logsumexp")(lambda a, axis, keepdims=False: _reduced("logsumexp", _inexact(a), axis, keepdims))
implements("logcumsumexp")(lambda a, axis: _inexact(a).logcumsumexp(axis))
implements("ptp")(
    lambda a, axis=None, *, keepdims=False: a.max(axis, keepdims=keepdims) - a.min(axis, keepdims=keepdims)
)
implements("count_nonzero")(lambda a, axis=None, *, keepdims=False: as_array(a, bool).sum(axis, keepdims=keepdims))
implements("trace")(lambda a, offset=0, axis1=0, axis2=1, dtype=None: a.diagonal(offset, axis1, axis2).sum(-1, dtype))
implements("linalg.trace")(lambda x, offset=0, dtype=None: x.diagonal(offset, -2, -1).sum(-1, dtype))


def _counted(values: Any, skips_nan: bool, where: ArrayLike) -> Any:
    """A mask of the elements that a statistic takes in, or True for all."""
    mask: Any = True if where is True else np.broadcast_to(as_array(where, bool), values.shape)
    if not skips_nan or values.dtype.kind not in "fc":
        return mask
    return ~np.isnan(values) if mask is True else ~np.isnan(values) & mask


def _mean(
    skips_nan: bool,
    a: ArrayLike,
    axis: Axes | None = None,
    dtype: DTypeLike = None,
    *,
    keepdims: bool = False,
    where: ArrayLike = True,
) -> MetaTensor:
    tensor = _inexact(a if dtype is None else buffered_cast(a, dtype))
    counted = _counted(as_array(a), skips_nan, where)
    if counted is True:
        normalize_axes(axis, tensor.ndim)
        return as_tensor(_reduced("mean.dim", tensor, axis, keepdims), dtype)
    total = as_array(tensor).sum(axis, keepdims=keepdims, where=counted)
    return as_tensor(total / counted.sum(axis, keepdims=keepdims), total.dtype if dtype is None else dtype)


mean = implements("mean")(partial(_mean, False))
implements("nanmean")(partial(_mean, True))


def _dispersion(
    skips_nan: bool,
    takes_root: bool,
    a: ArrayLike,
    axis: Axes | None = None,
    dtype: DTypeLike = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
    where: ArrayLike = True,
    mean: ArrayLike | None = None,
    correction: float | None = None,
) -> MetaTensor:
    skips_nan = skips_nan and as_tensor(a).dtype.is_inexact
    values = as_array(_inexact(a if dtype is None else buffered_cast(a, dtype)))
    counted = _counted(values, skips_nan, where)
    gaps = as_tensor(
        values - wrap_result(_mean(False, values, axis, keepdims=True, where=counted) if mean is None else mean)
    )
    squares = as_array(gaps.abs().square() if gaps.dtype.is_complex else gaps.mul_(gaps))
    if counted is True:
        counts = product(values.shape[dim] for dim in normalize_axes(axis, values.ndim))
    else:
        counts = counted.sum(axis, keepdims=keepdims)
    freedom = np.maximum(as_array(counts) - (ddof if correction is None else correction), 0)
    if skips_nan:
        freedom = np.where(freedom > 0, freedom, np.nan)
    variance = (squares.sum(axis, keepdims=keepdims, where=counted) / freedom).astype(squares.dtype, copy=False)
    return as_tensor(np.sqrt(variance) if takes_root else variance)


for _name in "var", "std", "nanvar", "nanstd":
    implements(_name)(partial(_dispersion, "nan" in _name, "std" in _name))


@implements("average")
def average(
    a: Any, axis: Any = None, weights: ArrayLike | None = None, returned: bool = False, *, keepdims: bool = False
) -> Any:
    if returned:
        result = as_array(average(a, axis, weights, keepdims=keepdims))
        shares = np.ones_like(as_array(a)) if weights is None else as_array(weights)
        total = shares.sum(axis, keepdims=keepdims) if shares.ndim == np.ndim(a) else shares.sum()
        return as_tensor(result), as_tensor(np.full_like(result, total))
    if weights is None:
        return mean(a, axis, keepdims=keepdims)
    values, shares = as_array(a), as_array(weights)
    if shares.ndim == values.ndim:
        require_shape(as_tensor(shares)._layout, values.shape, "the weights")
    else:
        require(axis is not None, "weights of another shape than the array's need `axis`", error=ArgumentTypeError)
        along = normalize_axis(axis, values.ndim)
        require_shape(as_tensor(shares)._layout, [values.shape[along]], "the weights")
        shares = shares.reshape([-1 if at == along else 1 for at in range(values.ndim)])
    values, total = as_array(_inexact(values)), shares.sum(axis, keepdims=keepdims)
    check_in_run(total != 0, "the weights of an average sum to 0")
    return (values * shares).sum(axis, keepdims=keepdims) / total


@implements("cov")
def cov(m: Any, y: Any = None, rowvar: bool = True, bias: bool = False, ddof: int | None = None) -> MetaTensor:
    given = [as_tensor(array) for array in (m, y) if array is not None]
    parts = [at_least(2, array) if rowvar or array.ndim < 2 else array.T for array in given]
    require(all(part.ndim == 2 for part in parts), "the observations may have 2 axes at most")
    rows = as_array(concatenate(parts, dtype=common_type(*parts, np.float64(0))))
    rows -= rows.mean(1, keepdims=True)
    if ddof is None:
        ddof = 0 if bias else 1
    return as_tensor(rows @ rows.T.conj() / (rows.shape[1] - ddof)).squeeze()


@implements("corrcoef")
def corrcoef(x: ArrayLike, y: ArrayLike | None = None, rowvar: bool = True) -> MetaTensor:
    coefficients = decompositions.correlation(cov(x, y, rowvar))
    # Rounding can leave a coefficient just outside its range.
    parts = tensor_from("view_as_real", coefficients) if coefficients.dtype.is_complex else coefficients
    parts.clamp_(-1, 1)
    return coefficients
