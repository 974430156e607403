"""What PyTorch's C++ asks about the strides of a tensor with symbolic sizes."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

import torch
from torch import Tensor

from ...core import strides
from ...core.checks import choose
from ...core.layout import Layout
from ...core.tape import TracedTensor, has_handle
from ...symbolic import Size, all_of
from ...tensor.shaping import format_name
from ...tracing.dispatch import current
from .symbols import term_of, to_torch

# Printing a memory format takes longer than the rest of an answer.
_format_name = cache(format_name)


def _choice(question: Callable[[Layout, str | None], bool]) -> Callable[..., bool]:
    """Answers as a layout choice, once for each trace."""

    def answer(tensor: TracedTensor, memory_format: torch.memory_format | None = None) -> bool:
        return current().once(question, tensor._handle.value.layout, _format_name(memory_format))

    return answer


def _strides(tensor: TracedTensor) -> list[int | torch.SymInt]:
    return list(_strides_of(tensor._handle.value.layout))


@lru_cache(256)
def _strides_of(layout: Layout) -> tuple[int | torch.SymInt, ...]:
    return tuple(map(to_torch, layout.strides))


def _is_set_to(left: object, right: object) -> bool:
    if not (has_handle(left) and has_handle(right)):
        return False
    first, second = left._handle.value, right._handle.value
    return first.storage is second.storage and first.layout is second.layout


def _is_same_size(left: Tensor, right: Tensor) -> bool:
    return left.ndim == right.ndim and bool(all_of(term_of(a == b) for a, b in zip(left.shape, right.shape)))


def _storage_numel(tensor: TracedTensor) -> Size:
    value = tensor._handle.value
    return value.storage.nbytes // value.dtype.itemsize


def _zeros_laid_out_as(tangent: Tensor, primal: Any, self_num_batch_dims: int = 0) -> Any:
    zeros = primal.new_zeros([*tangent.shape[:self_num_batch_dims], to_torch(_storage_numel(primal))])
    return zeros.as_strided(
        [*zeros.shape[:-1], *primal.shape], [*zeros.stride()[:-1], *primal.stride()], primal.storage_offset()
    )


_is_contiguous = _choice(strides.is_contiguous)
_is_dense = _choice(lambda layout, _: strides.is_dense(layout))

# By operator. These are answered without a rule, and leave nothing on the tape.
QUERIES: dict[str, Callable[..., Any]] = {
    "is_contiguous": _is_contiguous,
    "is_contiguous.memory_format": _is_contiguous,
    "sym_is_contiguous": _is_contiguous,
    "is_strides_like_format": _choice(lambda layout, wanted: strides.suggest_format(layout) == wanted),
    "is_non_overlapping_and_dense": _is_dense,
    "sym_is_non_overlapping_and_dense": _is_dense,
    "sym_stride": _strides,
    "is_same_size": _is_same_size,
    "is_set_to": _is_set_to,
    # Forward-mode differentiation asks, and makes a copy of the tangent if not.
    "_has_same_storage_numel": lambda left, right: choose(_storage_numel(left) == _storage_numel(right), False),
    "_new_zeros_with_same_feature_meta": _zeros_laid_out_as,
    "is_pinned": lambda tensor, device=None: False,
    # Keeps nn.TransformerEncoder off nested tensors; `patches/encoder.py` gives their result.
    "_nested_tensor_from_mask_left_aligned": lambda tensor, mask: False,
    "size": lambda tensor: [int(size) for size in tensor._handle.value.layout.shape],
    "stride": lambda tensor: [int(stride) for stride in tensor._handle.value.layout.strides],
}
