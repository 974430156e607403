"""Element-wise operators on sparse tensors."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from ...core.checks import known, require
from ...graph.sparse import COO, SparseArray
from ...runtime.errors import ArgumentError, DTypeError, NotSupportedError
from ..engine.overrides import overload_named
from ..engine.symbols import term_of
from .entries import (
    add_into,
    as_coo,
    at_entries_of,
    by_rule,
    coalesced,
    counted,
    elements_at,
    in_layout,
    require_layout,
    require_shape,
    sparse_axes,
    with_values,
)
from .tensor import not_modelled, operator

# A sparse tensor, a dense one or a number.
Operand = Any
_KEEP_ZERO = """abs angle asin asinh atan atanh ceil conj_physical _conj_physical deg2rad erf erfinv expm1
    floor frac isinf isnan isneginf isposinf log1p nan_to_num neg rad2deg relu round sgn sign signbit sin sinh sqrt tan
    tanh trunc"""
# Entries at one position need not be added up first for these.
_ADDITIVE = ("neg", "conj_physical", "_conj_physical")


def _on_values(name: str, input: SparseArray, *args: Any) -> SparseArray:
    input = input if name in _ADDITIVE else coalesced(input)
    return with_values(input, overload_named(name)(input.values, *args))


def _on_own_values(name: str, input: SparseArray, *args: Any) -> SparseArray:
    if name not in _ADDITIVE and not input.is_coalesced:
        require(term_of(input.nnz) < 2, "{}_ needs a coalesced tensor", name, error=ArgumentError)
    overload_named(f"{name}_")(input.values, *args)
    return input


for _name in _KEEP_ZERO.split():
    operator(_name)(partial(_on_values, _name))
    operator(f"{_name}_")(partial(_on_own_values, _name))


@operator("pow.Tensor_Scalar")
def _pow(input: SparseArray, exponent: float) -> SparseArray:
    require_layout(input, COO)
    require(term_of(exponent != 0), "a power of 0 would fill a sparse tensor with ones", error=ArgumentError)
    return _on_values("pow.Tensor_Scalar", input, exponent)


@operator("threshold_backward")
def _relu_gradient(grad: Operand, input: Operand, threshold: float) -> SparseArray:
    if not (isinstance(grad, SparseArray) and isinstance(input, SparseArray) and input.layout == grad.layout):
        not_modelled("threshold_backward of tensors in two layouts")
    grad = coalesced(grad)
    entries = as_coo(grad)
    return at_entries_of(grad, entries.values * (elements_at(input, entries.indices) > threshold))


def _is_number(operand: Operand) -> bool:
    return not isinstance(operand, SparseArray) and not getattr(operand, "ndim", 0)


def _stored_in(target: SparseArray, result: SparseArray) -> SparseArray:
    """The result of an in-place operator, in the dtype of its target."""
    reason = "the result is {} and cannot be stored as {}"
    require(torch.can_cast(result.dtype, target.dtype), reason, result.dtype, target.dtype, error=DTypeError)
    return replace(result, values=result.values.to(target.dtype))


# ---- Products and quotients


@operator("mul.Tensor", "mul.Scalar")
def _mul(input: Operand, other: Operand) -> SparseArray:
    if not isinstance(input, SparseArray):
        input, other = other, input
    if _is_number(other):
        return with_values(input, input.values * other)
    if isinstance(other, SparseArray):
        return _sparse_times_sparse(input, other)
    if input.layout != COO:
        require_shape(other.shape, input.shape)
    shape = torch.broadcast_tensors(input.values.new_empty(()).expand(input.shape), other)[0].shape
    if len(shape) != len(input.shape) or any(own != full for own, full in zip(input.shape, shape)):
        not_modelled("a product that broadcasts its sparse operand")
    entries = as_coo(input)
    return at_entries_of(input, entries.values * elements_at(other.expand(shape), entries.indices))


def _sparse_times_sparse(input: SparseArray, other: SparseArray) -> SparseArray:
    """Multiply two sparse tensors. If both are coalesced, common entries stay; else all of one that is not."""
    if input.layout != other.layout:
        not_modelled("a product of tensors in two sparse layouts")
    if not input.shape or not other.shape:
        not_modelled("a product with a sparse tensor that has no axes")
    require_shape(input.shape, other.shape)
    if not other.is_coalesced and (input.is_coalesced or known(term_of(input.nnz <= other.nnz))):
        input, other = other, input
    own = as_coo(input)
    if input.is_coalesced or known(term_of(other.nnz == 0)):
        kept = _common(own, other)
        own = replace(own, indices=own.indices[:, kept], values=own.values[kept])
    return in_layout(with_values(own, own.values * elements_at(other, own.indices)), input.layout)


def _common(own: SparseArray, other: SparseArray) -> Tensor:
    """Which of the first tensor's entries the second has too."""
    other = as_coo(other)
    marks = replace(other, values=other.indices.new_ones(other.nnz))
    return elements_at(marks, own.indices).nonzero().squeeze(1)


@operator("mul_.Tensor", "mul_.Scalar")
def _mul_in_place(input: Operand, other: Operand) -> SparseArray:
    if not isinstance(input, SparseArray):
        not_modelled("multiplying a dense tensor by a sparse one in place")
    if not _is_number(other):
        return _stored_in(input, _mul(input, other))
    input.values.mul_(other)
    return replace(input, is_coalesced=input.layout != COO)


def _divided(divide: Callable[..., Tensor], input: Operand, other: Operand, **rounding: str | None) -> SparseArray:
    reason = "only a sparse tensor can be divided here, and only by one number"
    require(isinstance(input, SparseArray) and _is_number(other), reason, error=NotSupportedError)
    require_layout(input, COO)
    if rounding.get("rounding_mode") is not None:
        input = coalesced(input)
    values = divide(input.values, other, **rounding)
    return input if values is input.values else with_values(input, values)


operator("div.Tensor", "div.Scalar", "div.Tensor_mode")(partial(_divided, Tensor.div))
operator("div_.Tensor", "div_.Scalar", "div_.Tensor_mode")(partial(_divided, Tensor.div_))

# ---- Sums


def _scaled(values: Tensor, alpha: float) -> Tensor:
    return values if isinstance(alpha, int | float) and alpha == 1 else values * alpha


@operator("add.Tensor")
def add(input: Operand, other: Operand, *, alpha: float = 1) -> SparseArray | Tensor:
    """Add two tensors of which one at least is sparse. The sum is dense if either operand is."""
    if isinstance(input, SparseArray) and isinstance(other, SparseArray):
        return _sparse_plus_sparse(input, other, alpha)
    if isinstance(input, SparseArray):
        reason = "a dense operand must come first in a sum with a sparse one"
        require(input.layout != COO, reason, error=NotSupportedError)
        if not isinstance(other, Tensor):
            not_modelled("adding a number to a compressed tensor")
        input, other, alpha = _scaled(other, alpha), input, 1
    dtype = torch.promote_types(input.dtype, other.dtype)
    return _add_in_place(input.to(dtype, memory_format=torch.contiguous_format, copy=True), other, alpha=alpha)  # type: ignore[no-any-return]


def _sparse_plus_sparse(input: SparseArray, other: SparseArray, alpha: float) -> SparseArray:
    if input.layout != other.layout:
        not_modelled("a sum of tensors in two sparse layouts")
    require_shape(input.shape, other.shape)
    own, added = as_coo(input), as_coo(other)
    if sparse_axes(own) != sparse_axes(added):
        not_modelled("a sum of tensors with different numbers of sparse axes")
    dtype = torch.promote_types(own.dtype, added.dtype)
    parts = own.indices, own.values.to(dtype), added.indices, _scaled(added.values.to(dtype), alpha)
    # A GPU joins the two lists of COO entries, as the CPU does if their values have gaps.
    merges = not own.values.is_cuda and own.values.is_contiguous() and added.values.is_contiguous()
    if merges or input.layout != COO:
        indices, values = counted(lambda count: by_rule("sparse_merge", *parts, count))
    else:
        indices, values = torch.cat(parts[::2], 1), torch.cat(parts[1::2])
    is_coalesced = (merges or input.layout != COO) and own.is_coalesced and added.is_coalesced
    return in_layout(SparseArray(COO, input.shape, indices, values, None, is_coalesced), input.layout)


@operator("add_.Tensor")
def _add_in_place(input: Operand, other: Operand, *, alpha: float = 1) -> Any:
    if isinstance(input, SparseArray):
        reason = "a dense operand cannot be added to a sparse tensor in place"
        require(isinstance(other, SparseArray), reason, error=NotSupportedError)
        return _stored_in(input, _sparse_plus_sparse(input, other, alpha))
    require_shape(input.shape, other.shape)
    reason = "the result is {} and cannot be stored as {}"
    require(torch.can_cast(other.dtype, input.dtype), reason, other.dtype, input.dtype, error=DTypeError)
    entries = as_coo(other)
    return add_into(input, entries, _scaled(entries.values, alpha))


def _subtracted(adding: Callable[..., Any], input: Operand, other: Operand, *, alpha: float = 1) -> Any:
    for operand in input, other:
        if isinstance(operand, SparseArray):
            require_layout(operand, COO)
    return adding(input, other, alpha=-alpha)


operator("sub.Tensor")(partial(_subtracted, add))
operator("sub_.Tensor")(partial(_subtracted, _add_in_place))

# ---- Masks


@operator("sparse_mask")
def _masked(input: Operand, mask: SparseArray) -> SparseArray:
    require(isinstance(mask, SparseArray), "the mask must be sparse", error=NotSupportedError)
    if input is mask:
        return cast(SparseArray, replace(mask))
    require_shape(input.shape, mask.shape)
    entries = as_coo(mask)
    if isinstance(input, SparseArray) and input.layout != COO and mask.layout != COO:
        # Of two compressed tensors, eager keeps only the common entries.
        entries = replace(entries, indices=entries.indices[:, _common(entries, input)])
        return in_layout(replace(entries, values=elements_at(input, entries.indices)), mask.layout)
    return at_entries_of(mask, elements_at(input, entries.indices))


@operator("_sparse_mask_projection")
def _projected(input: SparseArray, mask: SparseArray, accumulate_matches: bool = False) -> SparseArray:
    """The tensor's own entries, with zeros where the mask has none."""
    require_shape(input.shape, mask.shape)
    matches = elements_at(replace(mask, values=torch.ones_like(mask.values, dtype=input.dtype)), input.indices)
    return with_values(input, input.values * (matches if accumulate_matches else matches != 0))
