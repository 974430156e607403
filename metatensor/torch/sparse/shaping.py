"""Operators that move the entries of sparse tensors."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ...core.checks import require
from ...core.operands import axes_of, axis_of
from ...graph.sparse import COO, CSC, CSR, SparseArray
from ...runtime.errors import ArgumentError, NotSupportedError
from .entries import Sizes, positions_along, require_layout, require_shape, sparse_axes
from .tensor import not_modelled, operator


def rows_of(indices: Tensor, axes: Sequence[int]) -> Tensor:
    """A copy of the indices along some sparse axes."""
    return torch.stack([indices[axis] for axis in axes]) if axes else indices[:0]


@operator("permute")
def _permute(input: SparseArray, dims: Sequence[int]) -> SparseArray:
    require_layout(input, COO)
    require(len(dims) == len(input.shape), "{} is no order of {} axes", list(dims), len(input.shape))
    order, count = axes_of(dims, len(dims)), sparse_axes(input)
    reason = "a sparse axis cannot change places with a dense one"
    require(all(axis < count for axis in order[:count]), reason, error=NotSupportedError)
    values = input.values.permute(0, *[axis - count + 1 for axis in order[count:]])
    is_coalesced = input.is_coalesced and list(order[:count]) == list(range(count))
    shape = tuple(input.shape[axis] for axis in order)
    return SparseArray(COO, shape, rows_of(input.indices, order[:count]), values, None, is_coalesced)


@operator("transpose.int")
def _transpose(input: SparseArray, dim0: int, dim1: int) -> SparseArray:
    first, second = sorted(axis_of(axis, len(input.shape)) for axis in (dim0, dim1))
    order = [{first: second, second: first}.get(axis, axis) for axis in range(len(input.shape))]
    if first == second:
        return replace(input)
    if input.layout == COO:
        if second >= sparse_axes(input):
            not_modelled("transposing a dense axis of a sparse tensor")
        return replace(_permute(input, order), values=input.values.clone())
    if (first + 2, second + 1) != (sparse_axes(input),) * 2:
        not_modelled("transposing other axes of a compressed tensor than its rows and columns")
    return replace(input, layout=CSC if input.layout == CSR else CSR, shape=tuple(input.shape[axis] for axis in order))


@operator("t")
def _t(input: SparseArray) -> SparseArray:
    require(len(input.shape) <= 2, "the input may have 2 axes at most, not {}", len(input.shape))
    return _transpose(input, 0, -1)


@operator("unsqueeze")
def unsqueeze(input: SparseArray, dim: int) -> SparseArray:
    """Add an axis of size 1. It is sparse, unless it follows a dense one."""
    if input.layout != COO:
        not_modelled("unsqueeze of a compressed tensor")
    axis, count, indices = axis_of(dim, len(input.shape) + 1), sparse_axes(input), input.indices
    shape = (*input.shape[:axis], 1, *input.shape[axis:])
    if axis > count:
        return SparseArray(COO, shape, indices, input.values.unsqueeze(axis - count + 1), None, False)
    indices = torch.cat([indices[:axis], indices.new_zeros(1, input.nnz), indices[axis:]])
    return SparseArray(COO, shape, indices, input.values, None, False)


@operator("cat")
def _cat(tensors: Sequence[SparseArray], dim: int = 0) -> SparseArray:
    first = tensors[0]
    if not all(isinstance(tensor, SparseArray) and tensor.layout == COO for tensor in tensors):
        not_modelled("cat of other sparse tensors than COO ones")
    axis, count = axis_of(dim, len(first.shape)), sparse_axes(first)
    require(
        all(sparse_axes(tensor) == count for tensor in tensors), "all need {} sparse axes", count, error=ArgumentError
    )
    if axis >= count:
        not_modelled("cat along a dense axis of sparse tensors")
    indices, length, start = torch.cat([tensor.indices for tensor in tensors], 1), 0, 0
    for tensor in tensors:
        require_shape(tensor.shape[:axis] + tensor.shape[axis + 1 :], first.shape[:axis] + first.shape[axis + 1 :])
        indices[axis].narrow(0, start, tensor.nnz).add_(length)
        length, start = length + tensor.shape[axis], start + tensor.nnz
    shape = (*first.shape[:axis], length, *first.shape[axis + 1 :])
    return SparseArray(COO, shape, indices, torch.cat([tensor.values for tensor in tensors]), None, False)


@operator("stack")
def _stack(tensors: Sequence[SparseArray], dim: int = 0) -> SparseArray:
    return _cat([unsqueeze(tensor, dim) for tensor in tensors], dim)


@operator("select.int")
def _select(input: SparseArray, dim: int, index: int) -> SparseArray | Tensor:
    if input.layout != COO:
        not_modelled("select of a compressed tensor")
    # A dense stand-in refuses an index that is out of range, as eager does.
    shape = tuple(input.values.new_empty(()).expand(input.shape).select(dim, index).shape)
    axis, count = axis_of(dim, len(input.shape)), sparse_axes(input)
    if axis >= count:
        return replace(input, shape=shape, values=input.values.select(axis - count + 1, index), is_coalesced=False)
    kept = (input.indices[axis] == index % input.shape[axis]).nonzero().squeeze(1)
    if count == 1:
        return input.values[kept].sum(0).to(input.dtype)  # type: ignore[no-any-return]
    indices = rows_of(input.indices, [other for other in range(count) if other != axis])[:, kept]
    return SparseArray(COO, shape, indices, input.values[kept], None, False)


@operator("_sparse_broadcast_to")
def _broadcast(input: SparseArray, size: Sizes) -> SparseArray:
    shape = tuple(input.values.new_empty(()).expand(input.shape).expand(size).shape)
    while len(input.shape) < len(shape):
        input = unsqueeze(input, 0)
    count, indices, values = sparse_axes(input), input.indices, input.values
    for axis in range(count):
        if input.shape[axis] != shape[axis]:
            along = positions_along(shape[axis], indices).repeat(indices.shape[1])
            indices, values = indices.repeat_interleave(shape[axis], 1), values.repeat_interleave(shape[axis], 0)
            indices[axis] = along
    return SparseArray(COO, shape, indices, values.expand(indices.shape[1], *shape[count:]), None, False)
