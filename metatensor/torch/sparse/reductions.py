"""Sums and softmaxes over the entries of sparse tensors."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ...core.checks import require
from ...core.operands import axes_of, axis_of
from ...graph.sparse import COO, CSR, SparseArray
from ...runtime.errors import NotSupportedError, UnsupportedDTypeError
from .entries import (
    as_coo,
    by_rule,
    coalesced,
    elements_at,
    in_layout,
    nbytes_of,
    require_layout,
    sparse_axes,
    with_values,
)
from .shaping import rows_of, unsqueeze
from .tensor import not_modelled, operator, scratch

operator("sum")(lambda input, *, dtype=None: input.values.sum(dtype=dtype))
operator("any")(lambda input: input.values.any())


@operator("_sparse_sum.dim")
def _sum_over(input: SparseArray, dim: Sequence[int]) -> SparseArray | Tensor:
    """Sum a COO tensor over some axes. The result is dense if no sparse axis is left."""
    require_layout(input, COO)
    axes, count = axes_of(dim, len(input.shape)), sparse_axes(input)
    kept, dense = (
        [axis for axis in range(count) if axis not in axes],
        [axis - count + 1 for axis in axes if axis >= count],
    )
    if not kept:
        return input.values.sum([0, *dense])  # type: ignore[no-any-return]
    shape = tuple(size for axis, size in enumerate(input.shape) if axis not in axes)
    values = input.values.sum(dense) if dense else input.values.clone()
    indices = rows_of(input.indices, kept)
    scratch(values, nbytes_of(indices, values))
    return coalesced(SparseArray(COO, shape, indices, values, None, False))


@operator("sum.dim_IntList")
def _sum(
    input: SparseArray, dim: Sequence[int] | None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> SparseArray | Tensor:
    if not input.shape:
        not_modelled("a sum over a sparse tensor with no axes")
    is_exact = not (input.dtype.is_floating_point or input.dtype.is_complex)
    input = replace(input, values=input.values.to(dtype or (torch.int64 if is_exact else input.dtype)))
    axes, layout = sorted(axes_of(dim or range(len(input.shape)), len(input.shape))), input.layout
    if layout != COO:
        require_layout(input, CSR)
        require(keepdim, "a sum over axes of a CSR tensor needs keepdim=True", error=NotSupportedError)
        if len(input.shape) != 2:
            not_modelled("a sum over a CSR tensor that is no plain matrix")
        return in_layout(_collapsed(as_coo(input), axes), CSR)
    result = _sum_over(input, axes)
    if keepdim:
        for axis in axes:
            result = result.unsqueeze(axis) if isinstance(result, Tensor) else unsqueeze(result, axis)
    if isinstance(result, Tensor):
        return result.to(input.dtype)
    return replace(result, values=result.values.to(input.dtype))


def _collapsed(input: SparseArray, axes: Sequence[int]) -> SparseArray:
    rows = [torch.zeros_like(row) if axis in axes else row for axis, row in enumerate(input.indices.unbind())]
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(input.shape))
    return SparseArray(COO, shape, torch.stack(rows), input.values, None, False)


@operator("_sparse_sum_backward")
def _sum_gradient(grad: SparseArray | Tensor, input: SparseArray, dim: Sequence[int]) -> SparseArray:
    input = coalesced(input)
    axes, count = axes_of(dim, len(input.shape)), sparse_axes(input)
    values = elements_at(grad, rows_of(input.indices, [axis for axis in range(count) if axis not in axes]))
    for axis in sorted(axis - count + 1 for axis in axes if axis >= count):
        values = values.unsqueeze(axis)
    values = values.expand_as(input.values).contiguous()
    return with_values(input, values)


def _along(input: SparseArray, dim: int, values: Tensor, reduce: str) -> Tensor:
    """The sum or the largest of the values that lie in a line with each, where only entries count."""
    axis, count = axis_of(dim, len(input.shape)), sparse_axes(input)
    if axis >= count:
        return getattr(values, reduce)(axis - count + 1, keepdim=True)  # type: ignore[no-any-return]
    lines = by_rule("sparse_groups", rows_of(input.indices, [other for other in range(count) if other != axis]))
    spread = lines.view(lines.shape[0], *[1] * (values.ndim - 1)).expand_as(values)
    return torch.zeros_like(values).scatter_reduce_(0, spread, values, reduce, include_self=False)[lines]


def _softmax(is_log: bool, input: SparseArray, dim: int, half_to_float: bool) -> SparseArray:
    is_taken = input.dtype in (torch.float32, torch.float64)
    require(is_taken, "there is no sparse softmax in {}", input.dtype, error=UnsupportedDTypeError)
    input = coalesced(input)
    values = input.values - _along(input, dim, input.values, "amax")
    values = values - _along(input, dim, values.exp(), "sum").log()
    values = values if is_log else values.exp()
    return with_values(input, values)


def _softmax_gradient(
    is_log: bool, grad: SparseArray, output: SparseArray, dim: int, input: SparseArray
) -> SparseArray:
    values = elements_at(grad, output.indices)
    if is_log:
        values = values - output.values.exp() * _along(output, dim, values, "sum")
    else:
        values = output.values * (values - _along(output, dim, values * output.values, "sum"))
    return with_values(output, values)


operator("_sparse_softmax")(partial(_softmax, False))
operator("_sparse_log_softmax")(partial(_softmax, True))
operator("_sparse_softmax_backward_data")(partial(_softmax_gradient, False))
operator("_sparse_log_softmax_backward_data")(partial(_softmax_gradient, True))
