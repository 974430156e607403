"""Attention on a modelled GPU: the kernels that are enabled, and the calls that ATen makes for the one it takes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend

from ... import torch_private
from ...core.strides import fresh, is_empty
from ...hardware.attention import (
    Attention,
    AttentionKernel,
    Choice,
    attention_kernel,
    default_order,
    flash_padding,
    kernel_takes,
    mask_padding,
)
from ...hardware.cards import current_card
from ...runtime.patching import Patch, unpatched
from ...tracing.dispatch import current
from ..engine.conversion import is_on_modelled_gpu, traced_layout
from ..engine.fake_tensor import ADAPTER
from ..engine.modelled_device import FUSED_KERNELS
from ..engine.symbols import to_torch
from ..engine.trace_state import trace_state

aten = torch.ops.aten
_BACKENDS = {
    AttentionKernel.FLASH: SDPBackend.FLASH_ATTENTION.value,
    AttentionKernel.EFFICIENT: SDPBackend.EFFICIENT_ATTENTION.value,
    AttentionKernel.CUDNN: SDPBackend.CUDNN_ATTENTION.value,
    AttentionKernel.MATH: SDPBackend.MATH.value,
}
_KERNELS = {backend: kernel for kernel, backend in _BACKENDS.items()}
# The order that PyTorch starts with. On some cards it puts cuDNN first at the first call.
_INITIAL_ORDER = [AttentionKernel.FLASH, AttentionKernel.EFFICIENT, AttentionKernel.MATH, AttentionKernel.CUDNN]


def _get_priorities(original: Callable[[], list[int]]) -> list[int]:
    """The order that was set during this trace or around it, or else the card's own."""
    if (chosen := trace_state().attention_priorities) is not None:
        return list(chosen)
    priorities = original()
    if [_KERNELS[code] for code in priorities if code in _KERNELS] != _INITIAL_ORDER:
        return priorities
    return [*map(_BACKENDS.__getitem__, default_order(current_card())), SDPBackend.OVERRIDEABLE.value]


def _set_priorities(original: Callable[[list[int]], None], priorities: list[int]) -> None:
    """Set the order of attention kernels for this trace only. The process must not learn a modelled card's."""
    trace_state().attention_priorities = list(priorities)


def _enabled_kernels() -> list[AttentionKernel]:
    """The attention kernels that are enabled, in the order in which they are tried."""
    is_enabled = {
        AttentionKernel.FLASH: torch.backends.cuda.flash_sdp_enabled(),
        AttentionKernel.EFFICIENT: torch.backends.cuda.mem_efficient_sdp_enabled(),
        AttentionKernel.CUDNN: torch.backends.cuda.cudnn_sdp_enabled() and not ADAPTER.is_deterministic(),
        AttentionKernel.MATH: torch.backends.cuda.math_sdp_enabled(),
    }
    priorities = _get_priorities(unpatched(*torch_private.GET_ATTENTION_PRIORITIES))
    return [_KERNELS[code] for code in priorities if code in _KERNELS and is_enabled[_KERNELS[code]]]


def _choose(call: Attention) -> Choice:
    return attention_kernel(call, current_card(), _enabled_kernels())


def _call_of(
    operands: Sequence[Tensor], mask: Tensor | None, dropout_p: float, is_causal: bool, enable_gqa: bool
) -> Attention:
    query, key, value = map(traced_layout, operands)
    return Attention(
        query,
        key,
        value,
        None if mask is None else traced_layout(mask),
        dropout_p,
        is_causal,
        enable_gqa,
        needs_gradients=torch.is_grad_enabled() and any(operand.requires_grad for operand in operands),
        learns_mask=mask is not None and mask.requires_grad,
    )


def _can_use(kernel: AttentionKernel, original: Callable[..., bool], params: Any, debug: bool = False) -> bool:
    """Whether the modelled card's kernel takes this call. `params` is an `SDPAParams`, which has no type stubs."""
    if not is_on_modelled_gpu(params.query):
        return original(params, debug)
    operands = params.query, params.key, params.value
    call = _call_of(operands, params.attn_mask, params.dropout, params.is_causal, params.enable_gqa)
    if kernel not in _enabled_kernels() or any(map(is_empty, call.operands)):
        return False
    return kernel_takes(kernel, call, current_card())


def _has_flash_attention(original: Callable[[], bool]) -> bool:
    """Whether flash attention is built in: true with a modelled GPU, since every CUDA build for Linux has it."""
    return trace_state().has_gpu or original()


def fused_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    """The result of a fused kernel, or None where CUDA takes the call apart as the CPU does."""
    operands = query, key, value
    call = _call_of(operands, mask, dropout_p, is_causal, enable_gqa)
    if any(map(is_empty, call.operands)):
        return None
    choice = _choose(call)
    current().memory.assume(choice.sentence())
    if choice.kernel is AttentionKernel.MATH:
        return None
    if not call.gets_batch_axis:
        return _with_kernel(choice.kernel, call, operands, mask, scale)
    return _with_kernel(choice.kernel, call, [operand.unsqueeze(0) for operand in operands], mask, scale).squeeze(0)


def _with_kernel(
    chosen: AttentionKernel, call: Attention, operands: Sequence[Tensor], mask: Tensor | None, scale: float | None
) -> Tensor:
    query, key, _ = operands
    if chosen is AttentionKernel.FLASH:
        return _flash_attention(operands, call.dropout_p, call.is_causal, scale)
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, query.new_zeros(()), -torch.inf)
    kernel = torch_private.cudnn_attention
    if chosen is AttentionKernel.EFFICIENT:
        kernel = torch_private.efficient_attention
        if mask is not None:
            mask = _aligned(mask).expand(*query.shape[:3], key.shape[2])
    # Only the backward pass reads each row's log-sum-exp.
    result: Tensor = kernel(*operands, mask, call.needs_gradients, call.dropout_p, call.is_causal, scale=scale)[0]
    return result


def _flash_attention(operands: Sequence[Tensor], dropout_p: float, is_causal: bool, scale: float | None) -> Tensor:
    query, _, _ = operands
    width, padding = query.shape[-1], flash_padding(traced_layout(query))
    if padding is not None:
        operands = [aten.constant_pad_nd(operand, [0, to_torch(padding)]) for operand in operands]
    if scale is None:
        # The kernel's own default would count the padding.
        scale = width**-0.5
    result: Tensor = torch_private.flash_attention(*operands, dropout_p, is_causal, scale=scale)[0]
    return result if padding is None else result[..., :width]


def _aligned(mask: Tensor) -> Tensor:
    padding = mask_padding(traced_layout(mask))
    if padding is None:
        return mask
    padded: Tensor = aten.constant_pad_nd(mask, [0, to_torch(padding)])
    return padded[..., : mask.shape[-1]]


def _fuses_self_attention(input: Tensor, width: int, heads: int, mask: Tensor | None) -> bool:
    """Whether a fast path calls a fused kernel. Otherwise it is one operator, which holds the scores."""
    if not is_on_modelled_gpu(input) or mask is not None or input.ndim != 3 or width % (8 * heads):
        return False
    layout = traced_layout(input)
    by_head = fresh(layout, (layout.shape[0], heads, layout.shape[1], width // heads))
    return not is_empty(layout) and _choose(Attention(by_head, by_head, by_head)).kernel is not AttentionKernel.MATH


def _self_attention(input: Tensor, heads: int, projections: Sequence[Tensor]) -> Tensor:
    qkv_weight, qkv_bias, out_weight, out_bias = projections
    projected = functional.linear(input, qkv_weight, qkv_bias).chunk(3, -1)
    query, key, value = (part.unflatten(-1, (heads, -1)).transpose(1, 2) for part in projected)
    attended = functional.scaled_dot_product_attention(query, key, value)
    return functional.linear(attended.transpose(1, 2).flatten(2), out_weight, out_bias)


def _multi_head_attention(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Run `nn.MultiheadAttention`'s fast path by a fused kernel where CUDA would. All arguments come by position."""
    if not kwargs and len(args) == 13:
        query, key, value, width, heads, *projections, mask, need_weights, _averages, _mask_type = args
        if query is key is value and not need_weights and _fuses_self_attention(query, width, heads, mask):
            return _self_attention(query, heads, projections), None
    return original(*args, **kwargs)


def _encoder_layer(original: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """Run `nn.TransformerEncoderLayer`'s fast path, and free what ATen's does. All arguments come by position."""
    if kwargs or len(args) != 20:
        return original(*args, **kwargs)
    src, width, heads, *projections, use_gelu, norm_first, eps = args[:10]
    weight_1, bias_1, weight_2, bias_2, up_weight, up_bias, down_weight, down_bias, mask, _mask_type = args[10:]
    if not _fuses_self_attention(src, width, heads, mask):
        return original(*args)

    def norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return functional.layer_norm(x, [width], weight, bias, eps)

    def feed_forward(x: Tensor) -> Tensor:
        hidden = functional.linear(x, up_weight, up_bias)
        # cuBLASLt applies the activation as it writes the product.
        hidden = aten.gelu_(hidden) if use_gelu else hidden.relu_()
        return functional.linear(hidden, down_weight, down_bias)

    if norm_first:
        x = _self_attention(norm(src, weight_1, bias_1), heads, projections).add_(src)
        return feed_forward(norm(x, weight_2, bias_2)).add_(x)
    x = norm(_self_attention(src, heads, projections).add_(src), weight_1, bias_1)
    return norm(feed_forward(x).add_(x), weight_2, bias_2)


PATCHES = [
    Patch(*torch_private.GET_ATTENTION_PRIORITIES, _get_priorities),
    Patch(*torch_private.SET_ATTENTION_PRIORITIES, _set_priorities),
    Patch(*torch_private.CAN_USE_FLASH_ATTENTION, partial(_can_use, AttentionKernel.FLASH)),
    Patch(*torch_private.CAN_USE_EFFICIENT_ATTENTION, partial(_can_use, AttentionKernel.EFFICIENT)),
    Patch(*torch_private.CAN_USE_CUDNN_ATTENTION, partial(_can_use, AttentionKernel.CUDNN)),
    Patch(*torch_private.HAS_FLASH_ATTENTION, _has_flash_attention),
    Patch(*torch_private.MULTI_HEAD_ATTENTION, _multi_head_attention),
    Patch(*torch_private.ENCODER_LAYER, _encoder_layer),
]
FUSED_KERNELS["scaled_dot_product_attention"] = fused_attention
