"""Operators for kernels that are not PyTorch's. They compute no values, so they are not among the registered ones."""

from __future__ import annotations

from ..core.checks import require
from ..core.dtypes import float32
from ..core.layout import Layout
from ..core.operands import axes, require_shape, same_device, same_dtype
from ..core.operators import Family, Operator
from ..core.strides import fresh
from ..symbolic import Size, product


def _launch(written: list[Layout], read: list[Layout], flops: Size = 0) -> None:
    """A kernel that fills tensors which its caller has made. One that it reads and writes is in both lists."""


def _attention(
    query: Layout, key: Layout, value: Layout, keys_seen: Size, hidden: Size, longest: Size, version: int
) -> tuple[Layout, Layout]:
    """FlashAttention of (batch, position, head, feature): the result, and each query's log-sum-exp.

    A query sees up to `keys_seen` keys of a sequence of `longest`. The first `hidden` queries of a sequence see fewer,
    under a causal mask. `version` is FlashAttention's, 2 or 3.
    """
    batch, length, heads, width = axes(query, 4, "the query")
    pages, others, shared, _ = axes(key, 4, "the key")
    require_shape(key, (pages, others, shared, width), "the key")
    require_shape(value, (pages, others, shared, axes(value, 4, "the value")[3]), "the value")
    require(heads % shared == 0, "{} query heads do not share {} key heads evenly", heads, shared)
    same_dtype(query, key, value)
    same_device(query, key, value)
    return fresh(query, (batch, length, heads, value.shape[3])), fresh(query, (batch, heads, length), float32)


def _attention_backward(
    written: list[Layout],
    read: list[Layout],
    query: Layout,
    value: Layout,
    keys_seen: Size,
    hidden: Size,
    longest: Size,
    version: int,
) -> None:
    """It fills the gradients and its own scratch, which the caller has made."""


def _forward_flops(query: Layout, value: Layout, keys_seen: Size) -> Size:
    return 2 * product([*query.shape[:3], keys_seen, query.shape[3] + value.shape[3]])


def _backward_flops(query: Layout, value: Layout, keys_seen: Size) -> Size:
    return 2 * product([*query.shape[:3], keys_seen, 3 * query.shape[3] + 2 * value.shape[3]])


# They count as random so that no value is ever computed from what the tensors held before.
LAUNCH = Operator("triton::launch", _launch, mutates=("written",), random=True, flops=lambda flops: flops)
FLASH = Operator("flash_attn::forward", _attention, random=True, flops=_forward_flops, family=Family.ATTENTION)
FLASH_BACKWARD = Operator(
    "flash_attn::backward",
    _attention_backward,
    mutates=("written",),
    random=True,
    flops=_backward_flops,
    family=Family.ATTENTION,
)
FUSED_KERNELS = (LAUNCH, FLASH, FLASH_BACKWARD)
