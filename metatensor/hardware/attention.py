"""Which kernel a card takes for `scaled_dot_product_attention`, after ATen's transformers/cuda/sdp_utils.cpp.

The choice decides memory: the fused kernels never hold the matrix of scores, and plain products do. The limits are
those of the installed PyTorch as PyPI builds it, and cuDNN's are those of its release 9.20.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import NamedTuple

from ..core.cards import Card
from ..core.checks import branch, choose, require
from ..core.dtypes import HALVES, bfloat16, float32
from ..core.layout import Layout
from ..runtime.errors import ArgumentError
from ..symbolic import Size, Truth, all_of, any_of
from ..symbolic.scope import current
from . import releases

_AMPERE, _NEWEST = (8, 0), (12, 1)
# From this release on, every fused kernel takes grouped heads, one head of keys for all queries, and no batch axis.
_LENIENT_RELEASE = 2, 14
_WIDTH_MULTIPLE = 8
_MASK_ALIGNMENT = 8
_ALIGNMENT_BYTES = 16
_CUDNN_MAX_BATCH = 65535
_NO_KERNEL = "no attention kernel that is enabled takes these operands on the {}: {}"
# How the assumption about the chosen kernel starts.
KERNEL_CHOICE = "Attention uses"


class AttentionKernel(Enum):
    """The kernels, with the names that messages give them."""

    FLASH = "flash attention"
    EFFICIENT = "the memory-efficient kernel"
    CUDNN = "cuDNN's kernel"
    MATH = "the math kernel"


@dataclass(frozen=True)
class Attention:
    """One call. The fused kernels take operands of shape (batch, heads, length, width)."""

    query: Layout
    key: Layout
    value: Layout
    mask: Layout | None = None
    dropout_p: float = 0.0
    is_causal: bool = False
    enable_gqa: bool = False
    # Whether a backward pass may follow, and whether it needs the mask's gradient.
    needs_gradients: bool = False
    learns_mask: bool = False

    @property
    def operands(self) -> tuple[Layout, Layout, Layout]:
        return self.query, self.key, self.value

    @property
    def gets_batch_axis(self) -> bool:
        """Whether a fused kernel runs on the operands with a new first axis, which its result then loses."""
        return all(operand.ndim == 3 for operand in self.operands) and _is_lenient()

    def batched(self) -> Attention:
        """The call as the fused kernels see it."""
        if not self.gets_batch_axis:
            return self
        query, key, value = map(_with_four_axes, self.operands)
        return replace(self, query=query, key=key, value=value, mask=self.mask and _with_four_axes(self.mask))


def _is_lenient() -> bool:
    return releases.torch_release() >= _LENIENT_RELEASE


def _with_four_axes(layout: Layout) -> Layout:
    added = [1] * (4 - layout.ndim)
    return layout.viewed([*added, *layout.shape], [*added, *layout.strides])


class Choice(NamedTuple):
    """A kernel, and why each one that was tried before it was passed over."""

    kernel: AttentionKernel
    obstacles: dict[AttentionKernel, str]

    def sentence(self) -> str:
        """The choice as an assumption."""
        text = f"{KERNEL_CHOICE} {self.kernel.value}"
        if self.kernel is AttentionKernel.MATH:
            text += ", which holds every score in at least float32"
        # cuDNN's kernel takes the memory that flash attention does, so its absence needs no explaining.
        reasons = [f"{each.value} {why}" for each, why in self.obstacles.items() if each is not AttentionKernel.CUDNN]
        return f"{text}: {', and '.join(reasons)}." if reasons else f"{text}."


class _Need(NamedTuple):
    """What a kernel needs of a call, and what to say of the kernel if it is not so."""

    condition: Truth
    obstacle: str
    # Whether it is met at most sizes. That two lengths are equal is not.
    is_usual: bool = True
    # A head's width is seldom symbolic, so `check` can afford to trace both sides.
    is_on_width: bool = False

    def is_met(self) -> bool:
        if self.is_on_width and current().records:
            return branch(self.condition, prefer=True)
        return choose(self.condition, self.is_usual)


def default_order(card: Card) -> list[AttentionKernel]:
    """The order in which kernels are tried. cuDNN's may be first on Hopper and Blackwell's data centre cards."""
    release = releases.torch_release()
    # 2.10 asks for a later cuDNN than the one that it comes with.
    prefers_cudnn = card.capability[0] in (9, 10) and release >= (2, 9) and release != (2, 10)
    order = [AttentionKernel.FLASH, AttentionKernel.EFFICIENT, AttentionKernel.MATH]
    return [AttentionKernel.CUDNN, *order] if prefers_cudnn else [*order, AttentionKernel.CUDNN]


def attention_kernel(call: Attention, card: Card, order: Sequence[AttentionKernel] | None = None) -> Choice:
    """The first kernel of `order`, the enabled ones, that takes the call. It is an error if none does.

    What depends on a batch or a length is a layout choice, so memory is right at each size and no path is added.
    """
    call, order = call.batched(), default_order(card) if order is None else order
    if AttentionKernel.MATH not in order:
        return Choice(_without_fallback(call, card, order), {})
    obstacles: dict[AttentionKernel, str] = {}
    for kernel in order[: order.index(AttentionKernel.MATH)]:
        unmet = next((need for need in _NEEDS[kernel](call, card) if not need.is_met()), None)
        if unmet is None:
            return Choice(kernel, obstacles)
        obstacles[kernel] = unmet.obstacle
    return Choice(AttentionKernel.MATH, obstacles)


def kernel_takes(kernel: AttentionKernel, call: Attention, card: Card) -> bool:
    """Whether a fused kernel takes the call. The model's code goes by the answer, so it is a branch on the sizes."""
    return branch(all_of(need.condition for need in _NEEDS[kernel](call.batched(), card)), prefer=True)


def _without_fallback(call: Attention, card: Card, order: Sequence[AttentionKernel]) -> AttentionKernel:
    """Here sizes decide whether the call works at all: each kernel is a branch, and the last a requirement."""
    possible, reasons = {}, []
    for kernel in order:
        needs = list(_NEEDS[kernel](call, card))
        if unmet := [need for need in needs if current().decide(need.condition) is False]:
            reasons.append(f"{kernel.value} {unmet[0].obstacle}")
        else:
            possible[kernel] = needs
    require(bool(possible), _NO_KERNEL, card.product, "; ".join(reasons) or "all are off", error=ArgumentError)
    *earlier, last = possible
    for kernel in earlier:
        if branch(all_of(need.condition for need in possible[kernel]), prefer=True):
            return kernel
    for need in possible[last]:
        require(need.condition, _NO_KERNEL, card.product, f"{last.value} {need.obstacle}", error=ArgumentError)
    return last


def _common_needs(call: Attention, shares_heads: bool, takes_unit_width: bool) -> Iterator[_Need]:
    """Of operands with four axes."""
    query, key, value = call.operands
    yield _Need(query.dtype == key.dtype == value.dtype, "needs operands of one dtype")
    same_batch = all_of(operand.shape[0] == query.shape[0] for operand in (key, value))
    yield _Need(same_batch, "does not broadcast the batch", is_usual=False)
    if not (call.enable_gqa and shares_heads):
        same_heads = all_of(operand.shape[1] == query.shape[1] for operand in (key, value))
        if _is_lenient():
            same_heads = any_of([same_heads, all_of(operand.shape[1] == 1 for operand in (key, value))])
        yield _Need(same_heads, "takes no grouped heads" if call.enable_gqa else "does not broadcast heads", False)
    else:
        yield _Need(key.shape[1] == value.shape[1], "needs as many heads of keys as of values", is_usual=False)
    is_packed = all_of(operand.strides[-1] == 1 for operand in call.operands)
    is_packed = any_of([is_packed, takes_unit_width and query.shape[-1] == 1])
    yield _Need(is_packed, "needs stride 1 in the operands' last axis", is_usual=False)
    if call.mask is not None:
        is_packed = call.mask.ndim > 0 and call.mask.strides[-1] == 1
        yield _Need(is_packed, "needs stride 1 in the mask's last axis", is_usual=False)


def _has_four_axes(call: Attention) -> bool:
    return all(operand.ndim == 4 for operand in call.operands)


def _flash_needs(call: Attention, card: Card) -> Iterator[_Need]:
    query, key, value = call.operands
    yield _Need(_AMPERE <= card.capability <= _NEWEST, "needs compute capability 8.0 to 12.1")
    yield _Need(query.dtype in HALVES, f"takes no {query.dtype}")
    yield _Need(call.mask is None, "takes no mask")
    yield _Need(_has_four_axes(call), "needs operands with four axes")
    if not _has_four_axes(call):
        return
    yield from _common_needs(call, shares_heads=True, takes_unit_width=True)
    width = query.shape[-1]
    yield _Need(width == value.shape[-1], "needs values as wide as the queries", is_usual=False)
    yield _Need(width <= 256, "takes heads of at most 256", is_on_width=True)
    has_little_shared_memory = (8, 6) <= card.capability <= (8, 9) or card.capability >= (12, 0)
    if call.needs_gradients and has_little_shared_memory:
        fits = any_of([width <= 192, not call.dropout_p and width > 224])
        yield _Need(fits, "has no backward pass for heads of this width on this card", is_on_width=True)
    if call.is_causal:
        # Its causal mask lies in the other corner, which is the same only for a square of scores.
        yield _Need(query.shape[2] == key.shape[2], "is causal only for as many keys as queries", is_usual=False)


def _efficient_needs(call: Attention, card: Card) -> Iterator[_Need]:
    query, _, value = call.operands
    yield _Need((5, 0) <= card.capability <= _NEWEST, "needs compute capability 5.0 to 12.1")
    yield _Need(query.dtype in HALVES or query.dtype == float32, f"takes no {query.dtype}")
    yield _Need(query.dtype != bfloat16 or card.capability >= _AMPERE, "takes no bfloat16 before Ampere")
    yield _Need(_has_four_axes(call), "needs operands with four axes")
    if not _has_four_axes(call):
        return
    yield from _common_needs(call, shares_heads=_is_lenient(), takes_unit_width=False)
    uses_tensor_cores = card.capability >= _AMPERE or (card.capability >= (7, 0) and query.dtype in HALVES)
    multiple = max(_ALIGNMENT_BYTES // query.dtype.itemsize, 1) if uses_tensor_cores else 1
    is_aligned = all_of(operand.shape[-1] % multiple == 0 for operand in (query, value))
    yield _Need(is_aligned, f"needs heads whose width is a multiple of {multiple}", is_on_width=True)
    if card.capability >= _AMPERE:
        starts_aligned = all_of(operand.offset % multiple == 0 for operand in call.operands)
        yield _Need(starts_aligned, f"needs operands that start at a multiple of {_ALIGNMENT_BYTES} bytes")


def _cudnn_needs(call: Attention, card: Card) -> Iterator[_Need]:
    query, key, value = call.operands
    yield _Need(_AMPERE <= card.capability <= _NEWEST, "needs compute capability 8.0 to 12.1")
    yield _Need(query.dtype in HALVES, f"takes no {query.dtype}")
    yield _Need(float(call.dropout_p * 16).is_integer(), "needs a dropout that is a multiple of 1/16")
    yield _Need(call.mask is None or call.mask.ndim in (2, 4), "needs a mask with two or four axes")
    yield _Need(not call.learns_mask, "gives the mask no gradient")
    yield _Need(_has_four_axes(call), "needs operands with four axes")
    if not _has_four_axes(call):
        return
    yield from _common_needs(call, shares_heads=True, takes_unit_width=True)
    widths = query.shape[-1], value.shape[-1]
    limit = 256 if card.capability == (9, 0) else 128
    is_latent = card.capability[0] == 10 and all_of([widths[0] == 192, widths[1] == 128])
    is_narrow = any_of([all_of(width <= limit for width in widths), is_latent])
    yield _Need(is_narrow, f"takes heads of at most {limit}", is_on_width=True)
    is_aligned = all_of(width % _WIDTH_MULTIPLE == 0 for width in widths)
    yield _Need(is_aligned, f"needs heads whose width is a multiple of {_WIDTH_MULTIPLE}", is_on_width=True)
    is_small = all_of(size <= _CUDNN_MAX_BATCH for size in query.shape[:2])
    yield _Need(is_small, f"takes a batch of at most {_CUDNN_MAX_BATCH}")
    yield _Need(key.shape[2] != 1, "needs more than one key")
    if call.dropout_p:
        yield _Need(query.shape[2] != 1, "needs more than one query for dropout")


_NEEDS: dict[AttentionKernel, Callable[[Attention, Card], Iterator[_Need]]] = {
    AttentionKernel.FLASH: _flash_needs,
    AttentionKernel.EFFICIENT: _efficient_needs,
    AttentionKernel.CUDNN: _cudnn_needs,
}


def flash_padding(query: Layout) -> Size | None:
    """The zeros that are added to each head of the operands before flash attention, or None if it needs none."""
    width = query.shape[-1]
    if _Need(width % _WIDTH_MULTIPLE == 0, "", is_usual=False, is_on_width=True).is_met():
        return None
    return -width % _WIDTH_MULTIPLE


def mask_padding(mask: Layout) -> Size | None:
    """The columns that are added to a copy of the mask, so that the memory-efficient kernel finds its rows aligned.

    None if they are aligned as they lie.
    """
    if choose(all_of(stride % _MASK_ALIGNMENT == 0 for stride in mask.strides[:-1]), False):
        return None
    return _MASK_ALIGNMENT - mask.shape[-1] % _MASK_ALIGNMENT
