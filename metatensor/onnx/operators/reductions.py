"""Operators that combine, rank or accumulate the elements along axes."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from ...core.checks import known, require
from ...core.dtypes import WIDE_UNSIGNED, DType, bool_, float64, int64
from ...core.operands import axes_of, axis_of
from ...executors.arrays import numpy_dtype
from ...symbolic import any_of, product
from ...tensor.adapter import call, tensor_from
from ...tensor.creation import arange, full
from .. import folding
from ..elements import Elements, as_tensor
from .casts import widened
from .indexing import positions_along
from .registry import Int, Ints, Number, Shaped, Tensor, op, supported
from .shaping import narrow, padded

Reduction = Callable[[Tensor, list[int], bool], Tensor]


def _inexact(x: Tensor) -> Tensor:
    return widened(x) if x.dtype.is_inexact else x.to(float64)


def extreme_of(dtype: DType, largest: bool) -> Any:
    """The largest or the smallest value of a dtype."""
    if not dtype.is_integer:
        return largest if dtype is bool_ else math.inf if largest else -math.inf
    limits = np.iinfo(numpy_dtype(dtype))
    return int(limits.max if largest else limits.min)


def _extremum(name: str, x: Tensor, axes: list[int], keepdims: bool) -> Tensor:
    if known(any_of(x.shape[axis] == 0 for axis in axes)):
        return full(x.sum(axes, keepdims).shape, extreme_of(x.dtype, largest=name == "amin"), dtype=x.dtype)
    supported(x.dtype != "uint64", "uint64")
    return tensor_from(name, x.to(int64) if x.dtype in WIDE_UNSIGNED else x, axes, keepdims)


def _product(x: Tensor, axes: list[int], keepdims: bool) -> Tensor:
    for axis in sorted(axes, reverse=True):
        x = x.prod(axis, keepdims)
    return x


def _same(x: Tensor) -> Tensor:
    return x


# Each reduction as three steps: a function of each element, the way to combine those, and a function of the result.
_REDUCTIONS: dict[str, tuple[Callable[[Tensor], Tensor], Reduction, Callable[[Tensor], Tensor]]] = {
    "ReduceSum": (_same, Tensor.sum, _same),
    "ReduceMean": (_inexact, Tensor.mean, _same),
    "ReduceProd": (_same, _product, _same),
    "ReduceMax": (_same, partial(_extremum, "amax"), _same),
    "ReduceMin": (_same, partial(_extremum, "amin"), _same),
    "ReduceL1": (Tensor.abs, Tensor.sum, _same),
    "ReduceL2": (lambda x: _inexact(x).square(), Tensor.sum, Tensor.sqrt),
    "ReduceSumSquare": (Tensor.square, Tensor.sum, _same),
    "ReduceLogSum": (_inexact, Tensor.sum, Tensor.log),
    "ReduceLogSumExp": (_inexact, Tensor.logsumexp, _same),
}
_FOLDS = {
    "ReduceSum": folding.add,
    "ReduceProd": folding.multiply,
    "ReduceMax": folding.greatest,
    "ReduceMin": folding.least,
}


def reduced(name: str, data: Shaped, axes: Ints = (), *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Shaped:
    chosen = axes_of(axes, data.ndim) if axes or noop_with_empty_axes else list(range(data.ndim))
    is_sizes = data.dtype is int64 and data.ndim == len(chosen) == 1
    if name in _FOLDS and is_sizes and isinstance(data, Elements) and data.numel():
        return Elements.of([reduce(_FOLDS[name], data.items)], [1] * keepdims)
    before, combine, after = _REDUCTIONS[name]
    terms = before(as_tensor(data))
    return after(combine(terms, chosen, bool(keepdims)) if chosen else terms).to(data.dtype)


for _name in _REDUCTIONS:
    op(_name)(partial(reduced, _name))


def _arg_extremum(name: str, data: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
    if not select_last_index:
        return tensor_from(name, data, axis, bool(keepdims))
    return data.shape[axis_of(axis, data.ndim)] - 1 - tensor_from(name, data.flip(axis), axis, bool(keepdims))


op("ArgMax")(partial(_arg_extremum, "argmax"))
op("ArgMin")(partial(_arg_extremum, "argmin"))


def _accumulated(name: str, neutral: int, x: Tensor, axis: Int, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    axis = axis_of(axis, x.ndim)
    terms = x.flip(axis) if reverse else x
    if exclusive:
        terms = narrow(padded(terms, {axis: (1, 0)}, neutral), axis, 0, x.shape[axis])
    totals = tensor_from(name, terms, axis).to(x.dtype)
    return totals.flip(axis) if reverse else totals


op("CumSum")(partial(_accumulated, "cumsum", 0))
op("CumProd")(partial(_accumulated, "cumprod", 1))


@op("LogCumSumExp")
def log_cum_sum_exp(x: Tensor, *, axis: int = 0) -> Tensor:
    return widened(x).logcumsumexp(axis).to(x.dtype)


def _hardmax(x: Tensor, axis: int) -> Tensor:
    return as_tensor((positions_along(x, axis_of(axis, x.ndim)) == x.argmax(axis, True)).to(x.dtype))


def _log_softmax(x: Tensor, axis: int) -> Tensor:
    """The largest term of the sum is 1. With it left to `log1p`, a logarithm close to 0 keeps its digits."""
    shifted = widened(x) - _extremum("amax", x, [axis_of(axis, x.ndim)], True)
    is_largest = shifted == 0
    others = shifted.exp().masked_fill(is_largest, 0).sum(axis, True) + (is_largest.sum(axis, True) - 1)
    return as_tensor((shifted - others.log1p()).to(x.dtype))


def _along_axis(function: Callable[[Tensor, int], Tensor], x: Tensor, *, axis: int = -1) -> Tensor:
    return function(x, axis)


def _from_axis_on(function: Callable[[Tensor, int], Tensor], x: Tensor, *, axis: int = 1) -> Tensor:
    """Before opset 13, all the axes from `axis` on count as one."""
    axis = axis_of(axis, x.ndim)
    if axis == x.ndim - 1:
        return function(x, axis)
    return function(x.reshape(*x.shape[:axis], product(x.shape[axis:])), axis).reshape(x.shape)


for _name, _function in ("Softmax", Tensor.softmax), ("LogSoftmax", _log_softmax), ("Hardmax", _hardmax):
    op(_name, since=13)(partial(_along_axis, _function))
    op(_name)(partial(_from_axis_on, _function))


@op("TopK")
def top_k(x: Tensor, k: Number, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> tuple[Tensor, Tensor]:
    axis = axis_of(axis, x.ndim)
    require((k >= 0) & (k <= x.shape[axis]), "an axis of {} has no top {}", x.shape[axis], k)
    # Of equal elements the first must win, which only a stable sort promises.
    values, indices = x.sort(axis, descending=bool(largest), stable=True)
    return narrow(values, axis, 0, k).clone(), narrow(indices, axis, 0, k).clone()


@op("Unique")
def unique(x: Tensor, *, axis: int | None = None, sorted: int = 1) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    if axis is None:
        x, axis = x.reshape(x.numel()), 0
        values, inverse, counts = call("_unique2", x, True, True, True)
    else:
        values, inverse, counts = call("unique_dim", x, axis, True, True, True)
    positions = arange(inverse.shape[0])
    first = tensor_from("scatter_reduce.two", counts, 0, inverse, positions, "amin", include_self=False)
    if sorted:
        return values, first, inverse, counts
    order = first.argsort()
    return values.index_select(axis, order), first[order], order.argsort()[inverse], counts[order]
