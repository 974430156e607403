"""Reductions, scans and sorting. These are MetaTensor's methods too."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from ..core.checks import require
from ..core.dtypes import as_dtype
from ..symbolic import Size
from . import shaping
from .adapter import ADAPTER, call, tensor_from
from .aliases import Axes, Axis, DTypeLike
from .operators import Op
from .shaping import size_list

if TYPE_CHECKING:
    from .tensor import MetaTensor


class Chosen(NamedTuple):
    """Elements that were picked along an axis, and their positions there."""

    values: MetaTensor
    indices: MetaTensor


def axes(dim: Axes | None) -> list[Axis] | None:
    return None if dim is None else size_list([dim])


def reduction(name: str, doc: str) -> Callable[..., MetaTensor]:
    """A method such as `sum`, which reduces some axes or all. It takes NumPy's `axis` and `keepdims` too."""

    def reduce(
        input: MetaTensor,
        dim: Axes | None = None,
        keepdim: bool = False,
        *,
        dtype: DTypeLike | None = None,
        axis: Axes | None = None,
        keepdims: bool = False,
    ) -> MetaTensor:
        options = {} if dtype is None else {"dtype": as_dtype(dtype)}
        return tensor_from(name, input, axes(axis if dim is None else dim), keepdim or keepdims, **options)

    reduce.__doc__ = doc
    return reduce


def dispersion(name: str, doc: str) -> Callable[..., MetaTensor]:
    """A method such as `var`, which takes Bessel's correction as `unbiased` or as `correction`."""

    def reduce(
        input: MetaTensor,
        dim: Axes | bool | None = None,
        unbiased: bool = True,
        keepdim: bool = False,
        *,
        correction: float | None = None,
    ) -> MetaTensor:
        if isinstance(dim, bool):
            unbiased = dim
            dim = None
        if correction is None:
            correction = int(unbiased)
        return tensor_from(name, input, axes(dim), correction=correction, keepdim=keepdim)

    reduce.__doc__ = doc
    return reduce


def extremum(name: str, pairwise: str | None = None, *, doc: str) -> Callable[..., Any]:
    """A method such as `max`. Given a second tensor in place of an axis, it calls the operator `pairwise`."""

    def reduce(input: MetaTensor, dim: Axis | MetaTensor | None = None, keepdim: bool = False) -> MetaTensor | Chosen:
        if pairwise and isinstance(dim, ADAPTER.tensor_type):
            return tensor_from(pairwise, input, dim)
        return tensor_from(name, input) if dim is None else Chosen(*call(f"{name}.dim", input, dim, keepdim))

    reduce.__doc__ = doc
    return reduce


def arg_extremum(name: str, doc: str) -> Callable[..., MetaTensor]:
    """A method such as `argmax`, which reduces one axis or the flattened tensor."""

    def reduce(input: MetaTensor, dim: Axis | None = None, keepdim: bool = False) -> MetaTensor:
        return tensor_from(name, input, dim, keepdim)

    reduce.__doc__ = doc
    return reduce


def scan(name: str, doc: str) -> Callable[..., MetaTensor]:
    """A method such as `cumsum`, which accumulates along one axis."""

    def accumulate(input: MetaTensor, dim: Axis, *, dtype: DTypeLike | None = None) -> MetaTensor:
        return tensor_from(name, input, dim, **({} if dtype is None else {"dtype": as_dtype(dtype)}))

    accumulate.__doc__ = doc
    return accumulate


def softmax(input: MetaTensor, dim: Axis = -1, dtype: DTypeLike | None = None) -> MetaTensor:
    """`exp(x)` scaled to sum to 1 along `dim`, after a cast to `dtype`.

    Unlike in PyTorch, the default axis is the last.
    """
    return tensor_from("_softmax", input if dtype is None else input.to(dtype), dim, False)


def log_softmax(input: MetaTensor, dim: Axis = -1, dtype: DTypeLike | None = None) -> MetaTensor:
    """The logarithm of `softmax`, without underflow. Unlike in PyTorch, the default axis is the last."""
    return tensor_from("_log_softmax", input if dtype is None else input.to(dtype), dim, False)


def norm(
    input: MetaTensor,
    p: float | str | None = 2,
    dim: Axes | None = None,
    keepdim: bool = False,
    dtype: DTypeLike | None = None,
) -> MetaTensor:
    """The `p`-norm of the elements along `dim`, or of all.

    "fro" is the 2-norm, and "nuc" the sum of the singular values.
    """
    if p == "nuc":
        from .linalg import matrix_norm

        require(bool(dim) or input.ndim == 2, "norm: the nuclear norm needs a matrix or two axes")
        return matrix_norm(input.to(dtype=dtype), p, dim or (0, 1), keepdim)
    order = 2 if p in ("fro", None) else p
    return tensor_from("linalg_vector_norm", input, order, axes(dim), keepdim, dtype=dtype and as_dtype(dtype))


def sort(input: MetaTensor, dim: Axis = -1, descending: bool = False, stable: bool = False) -> Chosen:
    """The sorted `values` along `dim`, and the `indices` that they had."""
    if stable:
        return Chosen(*call("sort.stable", input, stable=True, dim=dim, descending=descending))
    return Chosen(*call("sort", input, dim, descending))


def argsort(input: MetaTensor, dim: Axis = -1, descending: bool = False, stable: bool = False) -> MetaTensor:
    """The indices that sort the tensor along `dim`."""
    return sort(input, dim, descending, stable).indices


def topk(input: MetaTensor, k: Size, dim: Axis = -1, largest: bool = True, sorted: bool = True) -> Chosen:
    """The `values` and `indices` of the `k` largest elements along `dim`, or of the smallest."""
    return Chosen(*call("topk", input, k, dim, largest, sorted))


def with_indices(name: str, doc: str) -> Callable[..., Chosen]:
    """A method such as `kthvalue`, which has its operator's arguments and returns values and indices."""
    op = Op(name)

    def choose(input: MetaTensor, *args: object, **kwargs: object) -> Chosen:
        return Chosen(*op(input, *args, **kwargs))

    choose.__doc__ = doc
    return choose


def mode(input: MetaTensor, dim: Axis = -1, keepdim: bool = False) -> Chosen:
    """The most frequent `values` along `dim`, and `indices` at which they occur."""
    return Chosen(*call("mode", input, dim, keepdim))


def nanmean(input: MetaTensor, dim: Axes | None = None, keepdim: bool = False) -> MetaTensor:
    """The mean of the elements that are not NaN, along `dim` or over all."""
    return input.nansum(dim, keepdim) / (~input.isnan()).sum(dim, keepdim)


def quantile(input: MetaTensor, q: float, dim: int | None = None, keepdim: bool = False) -> MetaTensor:
    """The `q`-quantile along `dim` or over all, interpolated linearly. Unlike in PyTorch, `q` is one number."""
    require(0 <= q <= 1, "quantile: q must be from 0 to 1, not {}", q)
    axis = dim or 0
    ranked = sort(input.flatten() if dim is None else input, axis).values
    at = tensor_from("full", [1], ranked.size(axis) - 1, dtype=as_dtype("float64"), device=input.device) * q
    low, high = (ranked.index_select(axis, index.long()) for index in (at.floor(), at.ceil()))
    result: MetaTensor = low.lerp(high, at.frac().to(input.dtype))
    result = result.masked_fill(ranked.isnan().any(axis, keepdim=True), math.nan)
    if not keepdim:
        return shaping.squeeze(result, axis)
    return shaping.view(result, [1] * input.ndim) if dim is None else result


def count_nonzero(input: MetaTensor, dim: Axes | None = None) -> MetaTensor:
    """How many elements are not zero, along `dim` or in all."""
    return tensor_from("count_nonzero.dim_IntList", input, axes(dim) or [])


def nonzero(input: MetaTensor, *, as_tuple: bool = False) -> Any:
    """The indices of the nonzero elements: one row for each, or with `as_tuple` one vector for each axis.

    Their number depends on the values, so it is a new symbolic size.
    """
    return call("nonzero", input).unbind(1) if as_tuple else call("nonzero", input)


def unique(
    input: MetaTensor,
    sorted: bool = True,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: int | None = None,
) -> Any:
    """The distinct elements, or slices along `dim`.

    Their number depends on the values, so it is a new symbolic size. If the inverse indices or the counts are asked
    for, the result is a tuple.
    """
    flags = sorted, return_inverse, return_counts
    values, inverse, counts = call("_unique2", input, *flags) if dim is None else call("unique_dim", input, dim, *flags)
    results = [values]
    if return_inverse:
        results.append(inverse)
    if return_counts:
        results.append(counts)
    return tuple(results) if len(results) > 1 else values
