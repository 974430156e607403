"""Composites that split, gather and multiply."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ... import torch_private
from ...core.checks import choose, require
from ...core.cutting import chunk_lengths, section_starts
from ...core.operands import axis_of, broadcast_shapes, require_expandable
from ...core.registry import operator
from ...symbolic import Size, any_of
from ...tensor import decompositions
from ...tracing.dispatch import current
from ..engine.fake_tensor import ADAPTER, FakeTensor
from ..engine.overrides import composite, computed_into, overload_named
from ..engine.symbols import term_of, to_torch

aten = torch.ops.aten
Integer: TypeAlias = int | torch.SymInt
_MAX_POINTS_WITHOUT_PRODUCT = 25
_ALWAYS_USE_PRODUCT = 1


def _call(name: str, *args: object) -> Tensor:
    result: Tensor = overload_named(name)(*args)
    return result


def _symbolic_shape(tensor: Tensor) -> list[Size]:
    return [term_of(size) for size in tensor.shape]


def _size_along(tensor: Tensor, dim: int) -> Size:
    """The size of an axis. One that does not exist is refused as an operator would refuse it."""
    return _symbolic_shape(tensor)[axis_of(dim, tensor.ndim)]


@composite("unsafe_chunk")
def unsafe_chunk(input: Tensor, chunks: int, dim: int = 0) -> Any:
    if input.ndim and chunks > 0 and isinstance(size := _size_along(input, dim), int) and size:
        return aten.unsafe_split(input, -(-size // chunks), dim)
    return chunk(input, chunks, dim, aten.unsafe_split_with_sizes)


@composite("chunk")
def chunk(
    input: Tensor, chunks: int, dim: int = 0, split: Callable[..., Sequence[Tensor]] = aten.split_with_sizes
) -> Any:
    if not input.ndim or chunks <= 0 or isinstance(size := _size_along(input, dim), int):
        return NotImplemented
    return split(input, [to_torch(length) for length in chunk_lengths(size, chunks)], dim)


@composite("tensor_split.sections")
def split_into_sections(input: Tensor, sections: int, dim: int = 0) -> Any:
    if not input.ndim or sections <= 0:
        return NotImplemented
    starts = section_starts(_size_along(input, dim), sections)
    return aten.tensor_split.indices(input, [to_torch(start) for start in starts], dim)


@composite("tensor_split.tensor_indices_or_sections", always=True)
def split_by_tensor(input: Tensor, cuts: Tensor, dim: int = 0) -> Any:
    require(cuts.dtype == torch.int64 and cuts.ndim <= 1, "tensor_split: the cuts must be an int64 number or vector")
    if cuts.ndim:
        return aten.tensor_split.indices(input, cuts.tolist(), dim)
    return aten.tensor_split.sections(input, int(cuts), dim)


@composite("kron")
def kron(left: Tensor, right: Tensor) -> Tensor:
    return decompositions.kron(left, right)


@composite("take_along_dim")
def take_along_dim(input: Tensor, indices: Tensor, dim: int | None = None) -> Any:
    if dim is None:
        return input.view(-1).gather(0, indices.view(-1))
    if input.ndim != indices.ndim or indices.dtype != torch.int64 or not input.ndim:
        return NotImplemented
    axis = axis_of(dim, input.ndim)
    shape = decompositions.take_along_shape(_symbolic_shape(input), _symbolic_shape(indices), axis)
    source, index = (operand.expand([to_torch(size) for size in shape]) for operand in (input, indices))
    return source.gather(axis, index % input.shape[axis])


@composite("linalg_multi_dot")
def multi_dot(tensors: list[Tensor]) -> Any:
    """Multiply a chain of matrices from left to right, since the cheapest order depends on the sizes."""
    ranks = [tensor.ndim for tensor in tensors]
    is_valid = len(ranks) >= 2 and {ranks[0], ranks[-1]} <= {1, 2} and set(ranks[1:-1]) <= {2}
    return reduce(torch.matmul, tensors) if is_valid else NotImplemented


@composite("cov")
def cov(input: Tensor, *, correction: int = 1, fweights: Tensor | None = None, aweights: Tensor | None = None) -> Any:
    if input.ndim > 2 or input.dtype == torch.bool:
        return NotImplemented
    rows = input if input.ndim == 2 else input.reshape(1, -1)
    given = [weights for weights in (fweights, aweights) if weights is not None]
    for vector in given:
        require(
            vector.ndim <= 1 and term_of(vector.numel() == rows.shape[1]),
            "cov: there must be one weight for each observation",
        )
    weights: Any = math.prod(given)
    total = weights.sum() if given else rows.new_full((), rows.shape[1], dtype=torch.int64)
    centred = rows - ((rows * weights).sum(1) / total)[:, None]
    freedom = total - correction * (1 if aweights is None else (weights * aweights).sum() / total)
    return (centred @ (centred * weights).T.conj() / freedom.clamp_min(0)).squeeze()


@composite("corrcoef")
def corrcoef(input: Tensor) -> Any:
    if input.ndim > 2 or input.is_complex():
        return NotImplemented
    covariance = torch.cov(input)
    coefficients = decompositions.correlation(covariance)
    return coefficients.clamp(-1, 1) if coefficients.ndim else coefficients


@composite("linalg_matrix_norm")
def matrix_norm(
    input: Tensor, ord: float, dim: Sequence[int] = (-2, -1), keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Any:
    if (
        input.ndim < 2
        or len(dim) != 2
        or any(isinstance(size, int) and not size for size in input.shape)
        or abs(ord) not in (1, 2, math.inf)
        or (dim[0] - dim[1]) % input.ndim == 0
    ):
        return NotImplemented
    return decompositions.matrix_norm(
        input,
        ord,
        dim,
        keepdim,
        singular_values=torch.linalg.svdvals,
        absolute_sums=lambda each, axis: torch.linalg.vector_norm(each, 1, axis),
        dtype=dtype,
    )


@composite("one_hot", always=True)
def one_hot(input: Tensor, num_classes: Integer = -1) -> Any:
    if input.dtype != torch.int64:
        return NotImplemented
    return decompositions.one_hot(input, num_classes, in_place=True)


@composite("fill_diagonal_")
def fill_diagonal(input: Tensor, fill_value: float, wrap: bool = False) -> Any:
    if input.ndim != 2 or wrap:
        return NotImplemented
    input.diagonal().fill_(fill_value)
    return input


@composite("_has_compatible_shallow_copy_type", always=True)
def has_compatible_type(left: Tensor, right: Tensor) -> Any:
    """Call any two fake tensors compatible, so that `Module.to` keeps parameters' identities and ties on a GPU."""
    return True if isinstance(left, FakeTensor) and isinstance(right, FakeTensor) else NotImplemented


if torch_private.RELEASE < (2, 13):

    @composite("matmul")
    def matmul(left: Tensor, right: Tensor) -> Any:
        """With batch axes, the C++ of these releases asks for plain sizes."""
        has_batch = min(left.ndim, right.ndim) > 0 and max(left.ndim, right.ndim) > 2
        return torch_private.python_matmul(left, right) if has_batch else NotImplemented


# PyTorch's asks whether two tensors share a storage, which its C++ cannot see for ours.
composite("matmul.out", always=True)(partial(computed_into, torch.matmul))


@composite("diff")
def diff(input: Tensor, n: int = 1, dim: int = -1, prepend: Tensor | None = None, append: Tensor | None = None) -> Any:
    if not input.ndim or n < 1:
        return NotImplemented
    parts = [part for part in (prepend, input, append) if part is not None]
    for part in parts:
        require(part.ndim == input.ndim, "diff: what is added must have as many axes as the input")
    result = torch.cat(parts, dim) if len(parts) > 1 else input
    bool_operator = "logical_xor" if result.dtype == torch.bool else None
    for _ in range(n):
        result = decompositions.diff(_call, result, dim, bool_operator=bool_operator)
    return result


# For a subclass, PyTorch's leave `out` unfilled.
composite(
    "linalg_matrix_rank.atol_rtol_float_out",
    "linalg_matrix_rank.atol_rtol_tensor_out",
    "linalg_matrix_rank.out",
    "linalg_matrix_rank.out_tol_tensor",
    always=True,
)(partial(computed_into, torch.ops.aten.linalg_matrix_rank))


@composite("set_.source_Tensor_storage_offset", always=True)
def set_to_part(*args: object) -> Any:
    """Point a tensor at part of another's storage. PyTorch's own would hand on the wrapper's empty storage."""
    return current().dispatch(operator("set_.source_Tensor_storage_offset"), args, None, ADAPTER)


@composite("is_nonzero")
def is_nonzero(input: Tensor) -> bool:
    count = input.numel()
    require(term_of(count == 1), "a tensor is true or false only if it has one element, and this has {}", count)
    return bool(input.reshape(()))


@composite("pad_sequence")
def pad_sequence(sequences: list[Tensor], batch_first: bool = False, value: float = 0.0, side: str = "right") -> Any:
    if side not in ("left", "right") or not all(sequence.ndim for sequence in sequences):
        return NotImplemented
    longest = reduce(torch.sym_max, [sequence.shape[0] for sequence in sequences])
    outer = (len(sequences), longest) if batch_first else (longest, len(sequences))
    padded = sequences[0].new_full((*outer, *sequences[0].shape[1:]), value)
    for position, sequence in enumerate(sequences):
        start = longest - sequence.shape[0] if side == "left" else 0
        padded.select(0 if batch_first else 1, position).narrow(0, start, sequence.shape[0]).copy_(sequence)
    return padded


@composite("_scaled_dot_product_attention_math", always=True)
def check_attention_mask(
    query: Tensor, key: Tensor, _: Tensor, mask: Tensor | None = None, *__: Any, **options: Any
) -> Any:
    """Refuse a mask that would enlarge the scores. Eager adds it in place, which PyTorch does not for a subclass."""
    if mask is not None and query.ndim > 1 and key.ndim > 1:
        query_shape, key_shape = _symbolic_shape(query), _symbolic_shape(key)
        if options.get("enable_gqa") and min(len(query_shape), len(key_shape)) > 2:
            key_shape[-3] = 1
        scores = (*broadcast_shapes(query_shape[:-2], key_shape[:-2]), query_shape[-2], key_shape[-2])
        require_expandable(_symbolic_shape(mask), scores, "the mask")
    return NotImplemented


@composite("cdist")
def cdist(left: Tensor, right: Tensor, p: float = 2.0, mode: int | None = None) -> Any:
    """Compute distances by matrix products, as eager does for more than 25 points, which is the general case."""
    if p != 2 or mode or min(left.ndim, right.ndim) < 2:
        return NotImplemented
    is_large = any_of([term_of(operand.shape[-2] > _MAX_POINTS_WITHOUT_PRODUCT) for operand in (left, right)])
    return aten.cdist(left, right, p, _ALWAYS_USE_PRODUCT) if choose(is_large, True) else NotImplemented
