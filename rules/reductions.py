"""Reductions and scans."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from metatensor.core import dtypes
from metatensor.core.axis_flows import across, across_dim, reducing
from metatensor.core.checks import require
from metatensor.core.dtypes import FLOATS, INEXACT, NUMBERS, ORDERED, REALS, STANDARD, DType, bool_, int64, uint8
from metatensor.core.layout import Layout, contiguous
from metatensor.core.operands import (
    axes,
    axes_of,
    axis_of,
    require_argument,
    require_dtype,
    require_kind,
    same_device,
    same_dtype,
    size_at,
    with_size,
)
from metatensor.core.operators import Family, Returns
from metatensor.core.promotion import Scalar, promote_types, to_inexact
from metatensor.core.registry import rule
from metatensor.core.strides import fresh, like, packed
from metatensor.core.traits import AxisFlow, Combine
from metatensor.runtime.errors import ArgumentError, DTypeError, OutOfRangeError, ShapeError
from metatensor.symbolic import maximum, minimum
from metatensor.values import transfers

from .pointwise import pointwise

Dims = Sequence[int] | int | None


def reduced_axes(input: Layout, dim: Dims) -> list[int]:
    """The axes that `dim` names. None, or an empty list, stands for every axis."""
    listed = [dim] if isinstance(dim, int) else dim
    return axes_of(listed, input.ndim) if listed else list(range(input.ndim))


def reduced(input: Layout, dim: Dims, keepdim: bool, dtype: DType | None = None) -> Layout:
    """A new contiguous tensor without the axes `dim`, or with size 1 on them."""
    require(input.ndim <= 64, "a reduction takes 64 axes at most, not {}", input.ndim)
    gone = reduced_axes(input, dim)
    shape = [1 if axis in gone else size for axis, size in enumerate(input.shape) if keepdim or axis not in gone]
    return fresh(input, shape, dtype)


def require_elements(input: Layout, dim: Dims) -> None:
    """Refuse an empty axis, for reductions such as `max` that have no result over nothing."""
    error = OutOfRangeError if isinstance(dim, int) or dim else ShapeError
    for axis in reduced_axes(input, dim):
        require(size_at(input, axis) > 0, "axis {} is empty, so there is nothing to choose from", axis, error=error)


def _summed_dtype(input: Layout, dtype: DType | None) -> DType:
    """The dtype of a sum: `dtype` if it is given, and else int64 for integers and bools."""
    return dtype or (input.dtype if input.dtype.is_inexact else int64)


@rule("sum", "sum.dim_IntList", out=True, casts=True, axes=reducing(Combine.SUM), values=transfers.summed)
@rule("prod", "prod.dim_int", out=True, casts=True, axes=reducing(Combine.PRODUCT), values=transfers.multiplied_along)
def sum_(input: Layout, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None) -> Layout:
    return reduced(input, dim, keepdim, require_dtype(_summed_dtype(input, dtype), STANDARD))


@rule("nansum", out=True, casts=True, axes=reducing(Combine.SUM))
def nansum(input: Layout, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None) -> Layout:
    require_dtype(input.dtype, ORDERED)
    return sum_(input, dim, keepdim, dtype=dtype)


@rule("mean", "mean.dim", out=True, casts=True, axes=reducing(Combine.MEAN))
def mean(input: Layout, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None) -> Layout:
    dtype = dtype or input.dtype
    require(dtype.is_inexact, "a mean needs a float or complex dtype, not {}", dtype, error=DTypeError)
    return reduced(input, dim, keepdim, dtype)


@rule("all", "all.dim", "all.dims", "_is_all_true", out=True, axes=reducing(Combine.MIN), values=transfers.all_true)
@rule("any", "any.dim", "any.dims", "_is_any_true", out=True, axes=reducing(Combine.MAX), values=transfers.any_true)
def all_(input: Layout, dim: Dims = None, keepdim: bool = False) -> Layout:
    dtype = uint8 if input.dtype is uint8 else bool_
    return like(input, dtype) if dim in ([], ()) else reduced(input, dim, keepdim, dtype)


@rule("max", axes=reducing(Combine.MAX), values=transfers.Extremum(maximum))
@rule("min", axes=reducing(Combine.MIN), values=transfers.Extremum(minimum))
def overall_extremum(input: Layout) -> Layout:
    return extremum(input)


@rule("amax", out=True, axes=reducing(Combine.MAX), values=transfers.Extremum(maximum))
@rule("amin", out=True, axes=reducing(Combine.MIN), values=transfers.Extremum(minimum))
def extremum(input: Layout, dim: Dims = None, keepdim: bool = False) -> Layout:
    require_elements(input, dim)
    return reduced(input, dim, keepdim, require_dtype(input.dtype, ORDERED))


@rule("aminmax", out=True, axes=reducing(Combine.MIN, Combine.MAX))
def aminmax(input: Layout, *, dim: int | None = None, keepdim: bool = False) -> tuple[Layout, Layout]:
    result = extremum(input, dim, keepdim)
    return result, result


@rule("max.dim", out=True, axes=reducing(Combine.MAX, None), values=transfers.selected_with_index)
@rule("min.dim", out=True, axes=reducing(Combine.MIN, None), values=transfers.selected_with_index)
@rule("mode", out=True, axes=reducing(None), values=transfers.selected_with_index)
def extremum_and_index(input: Layout, dim: int = -1, keepdim: bool = False) -> tuple[Layout, Layout]:
    result = extremum(input, dim, keepdim)
    return result, packed(result, int64)


@rule("argmax", "argmin", out=True, axes=reducing(None), values=transfers.index_along)
def argmax(input: Layout, dim: int | None = None, keepdim: bool = False) -> Layout:
    require_dtype(input.dtype, REALS)
    require(dim is not None or input.numel > 0, "an empty tensor has no extreme element", error=OutOfRangeError)
    return packed(extremum(input, dim, keepdim), int64)


@rule("median", "nanmedian")
def median(input: Layout) -> Layout:
    return fresh(input, (), require_dtype(input.dtype, REALS))


@rule("median.dim", "nanmedian.dim", out=True, axes=reducing(None), values=transfers.selected_with_index)
def median_and_index(input: Layout, dim: int, keepdim: bool = False) -> tuple[Layout, Layout]:
    require_dtype(input.dtype, REALS)
    return extremum_and_index(input, dim, keepdim)


@rule("count_nonzero", "count_nonzero.dim_IntList", axes=reducing(Combine.SUM), values=transfers.count)
def count_nonzero(input: Layout, dim: Dims = None) -> Layout:
    return reduced(input, dim, False, int64)


@rule("hash_tensor", out=True, axes=reducing(None))
def hash_tensor(input: Layout, dim: Dims = None, *, keepdim: bool = False, mode: int = 0) -> Layout:
    return packed(extremum(input, dim, keepdim), dtypes.uint64)


@rule("logsumexp", out=True, casts=True, axes=reducing(Combine.LOG_SUM_EXP))
def logsumexp(input: Layout, dim: Dims, keepdim: bool = False) -> Layout:
    return reduced(input, dim, keepdim, to_inexact(input.dtype))


@rule("var.correction", "std.correction", out=True, casts=True, axes=reducing(None))
def var(input: Layout, dim: Dims = None, *, correction: Scalar | None = None, keepdim: bool = False) -> Layout:
    require_kind(input, INEXACT, "the input")
    return reduced(input, dim, keepdim, input.dtype.to_real())


@rule("var_mean.correction", "std_mean.correction", axes=reducing(None, Combine.MEAN))
def var_mean(input: Layout, dim: Dims = None, **options: Any) -> tuple[Layout, Layout]:
    spread = var(input, dim, **options)
    return spread, packed(spread, input.dtype)


def _norm_axes(input: Layout, ord: Any, dim: Dims, keepdim: bool) -> AxisFlow:
    by_order = {
        0: Combine.SUM,
        1: Combine.SUM,
        2: Combine.EUCLIDEAN_NORM,
        math.inf: Combine.MAX,
        -math.inf: Combine.MIN,
    }
    return reducing(by_order.get(2 if ord is None else ord))(input, dim, keepdim)


@rule("linalg_vector_norm", out=True, foreach_parameters=("input", "ord", "dtype"), axes=_norm_axes)
@rule("linalg__powsum", out=True, foreach_parameters=("input", "ord", "dtype"), axes=reducing(Combine.SUM))
@rule(
    "norm.Scalar", "norm.ScalarOpt_dim", "norm.ScalarOpt_dtype", "norm.ScalarOpt_dim_dtype", out=True, axes=_norm_axes
)
def vector_norm(
    input: Layout, ord: Any = 2, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Layout:
    require_kind(input, INEXACT | {dtypes.complex32}, "the input")
    require_argument(not isinstance(ord, complex), "the order cannot be complex")
    if dtype is not None:
        widens = dtype.category == input.dtype.category and promote_types(input.dtype, dtype) is dtype
        require(widens, "a norm of {} cannot be computed in {}", input.dtype, dtype, error=DTypeError)
    if ord is not None and (ord < 0 or ord == math.inf):
        for axis in reduced_axes(input, dim):
            require(size_at(input, axis) > 0, "the norm of order {} needs elements on axis {}", ord, axis)
    return reduced(input, dim, keepdim, (dtype or input.dtype).to_real())


def _renorm_axes(input: Layout, dim: int) -> AxisFlow:
    return across(input.ndim, [axis for axis in range(input.ndim) if axis != axis_of(dim, input.ndim)])


@rule("renorm", inplace=True, out=True, axes=_renorm_axes)
def renorm(input: Layout, p: Any, dim: int, maxnorm: Any) -> Layout:
    require_argument(not isinstance(p, complex) and p > 0, "p must be a positive real number, not {}", p)
    require_argument(not isinstance(maxnorm, complex) and maxnorm >= 0, "maxnorm cannot be {}", maxnorm)
    require(input.ndim > 1, "the input needs 2 axes at least, not {}", input.ndim)
    axis_of(dim, input.ndim)
    require_kind(input, INEXACT, "the input")
    return packed(input)


@rule("trace")
def trace(input: Layout) -> Layout:
    axes(input, 2, "the input")
    require_dtype(input.dtype, NUMBERS)
    return fresh(input, (), _summed_dtype(input, None))


@rule("allclose", returns=Returns.NUMBER)
def allclose(input: Layout, other: Layout, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Layout:
    same_dtype(input, other)
    require_argument(rtol >= 0 and atol >= 0, "tolerances cannot be negative")
    return fresh(pointwise(input, other, supported=STANDARD), (), bool_)


@rule("equal", returns=Returns.NUMBER)
def equal(input: Layout, other: Layout) -> Layout:
    return contiguous((), bool_, same_device(input, other))


@rule("cumprod", inplace=True, out=True, casts=True, axes=across_dim)
@rule(
    "cumsum",
    family=Family.RUNNING_SUM,
    inplace=True,
    out=True,
    casts=True,
    axes=across_dim,
    values=transfers.running_sum,
)
def cumsum(input: Layout, dim: int, *, dtype: DType | None = None) -> Layout:
    axis_of(dim, input.ndim)
    return packed(input, require_dtype(_summed_dtype(input, dtype), NUMBERS if input.shape else STANDARD))


@rule("logcumsumexp", out=True, axes=across_dim)
def logcumsumexp(input: Layout, dim: int) -> Layout:
    require_dtype(input.dtype, INEXACT)
    return cumsum(input, dim)


@rule("cummax", "cummin", out=True, axes=across_dim, values=transfers.selected_with_index)
def cummax(input: Layout, dim: int) -> tuple[Layout, Layout]:
    axis_of(dim, input.ndim)
    return packed(input, require_dtype(input.dtype, ORDERED)), packed(input, int64)


@rule("segment_reduce")
def segment_reduce(
    data: Layout, reduce: str, *, lengths: Layout | None = None, offsets: Layout | None = None, axis: int = 0, **_: Any
) -> Layout:
    bounds = lengths if offsets is None else offsets
    if bounds is None:
        raise ArgumentError("lengths or offsets must be given")
    axis = axis_of(axis, data.ndim)
    require(axis == bounds.ndim - 1, "the segments must lie along the last axis of their lengths")
    count = bounds.shape[-1] if offsets is None else bounds.shape[-1] - 1
    return fresh(data, with_size(data.shape, axis, count), require_dtype(data.dtype, FLOATS))


@rule("_segment_reduce_backward")
def segment_reduce_backward(grad: Layout, output: Layout, data: Layout, reduce: str, **_: Any) -> Layout:
    return packed(data, grad.dtype)
