"""Matrix products with sparse operands."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ... import torch_private
from ...core.checks import require
from ...graph.sparse import COO, CSR, SparseArray
from ...runtime.errors import ArgumentError, UnsupportedDTypeError
from ..engine.overrides import composite
from ..engine.symbols import term_of
from .arithmetic import Operand, add
from .entries import (
    as_coo,
    at_entries_of,
    by_rule,
    counted,
    in_layout,
    nbytes_of,
    require_layout,
    require_shape,
    with_values,
)
from .tensor import not_modelled, operator, scratch

_BLAS_DTYPES = (torch.float32, torch.float64, torch.complex64, torch.complex128)
_REDUCTIONS = {"sum": "sum", "mean": "mean", "amax": "amax", "max": "amax", "amin": "amin", "min": "amin"}


def _require_matrices(left: Operand, right: Operand, is_any_dtype: bool = False) -> None:
    shapes = [[term_of(size) for size in operand.shape] for operand in (left, right)]
    sparse = [operand for operand in (left, right) if isinstance(operand, SparseArray)]
    if any(matrix.layout != COO and len(matrix.shape) > 2 for matrix in sparse):
        not_modelled("a product of batches of compressed matrices")
    require(len(shapes[0]) == len(shapes[1]) == 2, "both operands must be matrices, but have shapes {} and {}", *shapes)
    require(shapes[0][1] == shapes[1][0], "inner sizes differ: {} and {}", shapes[0][1], shapes[1][0])
    for operand in sparse:
        require(operand.values.ndim == 1, "the entries of a sparse matrix must be single numbers")
        if operand.dtype in _BLAS_DTYPES or is_any_dtype:
            continue
        if operand.values.is_cuda:
            not_modelled(f"a sparse product in {operand.dtype} on a GPU")
        is_taken = operand.layout == COO and operand.dtype is not torch.bool
        require(is_taken, "there is no {} product in {}", operand.layout, operand.dtype, error=UnsupportedDTypeError)


def _declare_conversion(sparse: SparseArray, is_transposed: bool) -> None:
    """Declare a product's scratch: eager transposes COO by a copy, and gives BLAS CSR with 32-bit indices."""
    if sparse.layout == COO:
        nbytes = nbytes_of(sparse.indices, sparse.values) if is_transposed else 0
    elif (sparse.layout == CSR) != is_transposed:
        nbytes = 4 * (sparse.nnz + sparse.offsets.numel()) if sparse.indices.dtype is torch.int64 else 0
    else:
        nbytes = 48 * sparse.nnz + nbytes_of(sparse.values)
    scratch(sparse.values, nbytes)


def _times_dense(sparse: SparseArray, dense: Tensor, is_transposed: bool = False) -> Tensor:
    _declare_conversion(sparse, is_transposed)
    entries = as_coo(sparse)
    rows, columns = entries.indices.unbind()[:: -1 if is_transposed else 1]
    product: Tensor = by_rule("sparse_matmul", rows, columns, entries.values, dense, sparse.shape[int(is_transposed)])
    return product


@operator("mm")
def _mm_from_zeros(left: Operand, right: Operand) -> Any:
    """Multiply, with scratch for the zeros to which eager adds a dense product."""
    product = _mm(left, right)
    if isinstance(product, Tensor):
        scratch(product, nbytes_of(product))
    return product


@operator("_sparse_sparse_matmul")
def _mm(left: Operand, right: Operand) -> Any:
    _require_matrices(left, right)
    if isinstance(right, Tensor):
        return _times_dense(left, right)
    if isinstance(left, Tensor):
        product = _times_dense(right, left.T, is_transposed=True).T
        return product if right.layout == COO else product.contiguous()
    return _sparse_times_sparse(left, right)


def _sparse_times_sparse(left: SparseArray, right: SparseArray) -> SparseArray:
    if (left.layout == COO) != (right.layout == COO):
        not_modelled("a product of a COO matrix and a compressed one")
    own, other, shape = as_coo(left), as_coo(right), (left.shape[0], right.shape[1])
    parts = own.indices, own.values, other.indices, other.values
    indices, values = counted(lambda count: by_rule("sparse_sparse_matmul", *parts, *shape, count))
    return in_layout(SparseArray(COO, shape, indices, values), left.layout)


@operator("addmm", "_sparse_addmm")
def _addmm(input: Operand, left: Operand, right: Operand, *, beta: float = 1, alpha: float = 1) -> Any:
    kinds = [operand.layout if isinstance(operand, SparseArray) else None for operand in (input, left, right)]
    if kinds == [CSR] * 3:
        product = _mm(left, right)
        return add(with_values(input, input.values * beta), product, alpha=alpha)
    if kinds[0] or all(kinds[1:]) or kinds[2] == COO:
        not_modelled("addmm of these layouts")
    return _scaled_sum(_mm(left, right), input, beta, alpha)


def _scaled_sum(product: Tensor, input: Tensor, beta: float, alpha: float) -> Tensor:
    """Compute `alpha * product + beta * input` in the product's own memory."""
    addend = input.expand(product.shape)
    product = product if alpha == 1 else product.mul_(alpha)
    return product if beta == 0 else product.add_(addend, alpha=beta)


@composite("_sparse_mm")
def _sparse_mm(left: Tensor, right: Tensor) -> Any:
    """Compute `torch.sparse.mm` with free sizes. PyTorch's own needs plain ones for the zeros that it adds to."""
    if left.is_sparse and right.is_sparse:
        return torch_private.sparse_sparse_matmul(left, right)
    if right.layout is not torch.strided:
        return torch.mm(left, right)
    return torch.sparse.addmm(right.new_zeros(left.shape[-2], right.shape[-1]), left, right, beta=0)


@operator("mv")
def _mv(matrix: Operand, vector: Operand) -> Tensor:
    if not isinstance(vector, Tensor):
        not_modelled("a product with a sparse vector")
    require(vector.ndim == 1, "the vector must have one axis, not {}", vector.ndim)
    return _mm(matrix, vector[:, None]).squeeze(1)  # type: ignore[no-any-return]


@operator("bmm")
def _bmm(left: Operand, right: Operand) -> Tensor:
    if not isinstance(right, Tensor) or left.layout != COO:
        not_modelled("bmm of these layouts")
    require(len(left.shape) == right.ndim == 3, "both operands must have three axes")
    count, height, inner = left.shape
    require_shape(right.shape[:2], (count, inner))
    # As one matrix with the batch's along its diagonal.
    batch, rows, columns = left.indices.unbind()
    indices = torch.stack([batch * height + rows, batch * inner + columns])
    blocks = SparseArray(COO, (count * height, count * inner), indices, left.values)
    product: Tensor = _mm(blocks, right.flatten(0, 1))
    return product.view(count, height, right.shape[2])


def _sampled(entries: SparseArray, left: Tensor, right: Tensor) -> Tensor:
    """The elements of `left @ right` at the entries' positions."""
    *batch, rows, columns = entries.indices.unbind()
    return (left[(*batch, rows)] * right.mT[(*batch, columns)]).sum(-1)


@operator("sparse_sampled_addmm")
def _sampled_addmm(input: Operand, left: Tensor, right: Tensor, *, beta: float = 1, alpha: float = 1) -> SparseArray:
    require_layout(input, CSR)
    if not len(input.shape) == left.ndim == right.ndim:
        not_modelled("sampled_addmm of a matrix and a batch")
    require_shape(right.shape[:-1], (*left.shape[:-2], left.shape[-1]))
    require_shape(input.shape, (*left.shape[:-1], right.shape[-1]))
    require(input.dtype is left.dtype is right.dtype, "the three operands must have one dtype", error=ArgumentError)
    entries = as_coo(input)
    values = _scaled_sum(_sampled(entries, left, right), entries.values, beta, alpha)
    return at_entries_of(input, values)


@operator("_sparse_mm_reduce_impl")
def _reduced(left: SparseArray, right: Tensor, reduce: str) -> tuple[Tensor, Tensor]:
    """Multiply with a reduction. The second result stands for the extremes' places, which backward finds again."""
    require_layout(left, CSR)
    require(reduce in _REDUCTIONS, "there is no reduction named {!r}", reduce, error=ArgumentError)
    if left.values.is_cuda:
        not_modelled("a sparse product with `reduce` on a GPU")
    _require_matrices(left, right, is_any_dtype=True)
    rows, columns = as_coo(left).indices.unbind()
    result = _reduce_rows(left, rows, left.values[:, None] * right[columns], _REDUCTIONS[reduce])
    return result, left.indices.new_empty(0)


def _reduce_rows(left: SparseArray, rows: Tensor, terms: Tensor, reduce: str) -> Tensor:
    zeros = terms.new_zeros(left.shape[0], terms.shape[1])
    return zeros.scatter_reduce_(0, rows[:, None].expand_as(terms), terms, reduce, include_self=False)


@operator("_sparse_mm_reduce_impl_backward")
def _reduced_gradients(
    left: SparseArray, grad: Tensor, right: Tensor, reduce: str, _: Tensor, wanted: list[bool]
) -> tuple[SparseArray | None, Tensor | None]:
    rows, columns = as_coo(left).indices.unbind()
    shares = _shares(left, rows, left.values[:, None] * right[columns], _REDUCTIONS[reduce]) * grad[rows]
    of_left = with_values(left, (shares * right[columns]).sum(1)) if wanted[0] else None
    of_right = torch.zeros_like(right).index_add_(0, columns, shares * left.values[:, None]) if wanted[1] else None
    return of_left, of_right


def _shares(left: SparseArray, rows: Tensor, terms: Tensor, reduce: str) -> Tensor | int:
    """How much each term counts for in its row. Of equal extremes, only the first does."""
    if reduce == "sum":
        return 1
    if reduce == "mean":
        return left.offsets.diff()[rows, None].to(terms.dtype).reciprocal()  # type: ignore[no-any-return]
    order = torch.ops.aten.arange(left.nnz, device=rows.device)[:, None]
    candidates = torch.where(terms == _reduce_rows(left, rows, terms, reduce)[rows], order, left.nnz)
    return order == _reduce_rows(left, rows, candidates, "amin")[rows]  # type: ignore[no-any-return]
