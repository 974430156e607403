"""Attention."""

from __future__ import annotations

import math

from ...core.checks import known
from ...core.dtypes import HALVES, float32
from ...hardware.attention import Attention, AttentionKernel, attention_kernel, flash_padding, mask_padding
from ...hardware.cards import current_card
from ...tracing.dispatch import current
from .. import creation
from ..adapter import call, tensor_from
from ..arithmetic import where
from ..tensor import MetaTensor
from .activations import dropout


def scaled_dot_product_attention(
    query: MetaTensor,
    key: MetaTensor,
    value: MetaTensor,
    attn_mask: MetaTensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> MetaTensor:
    """`softmax(query @ key.mT * scale + attn_mask) @ value`, where a bool mask is true for what may be attended to.

    It is one fused operator for 4-D operands that differ only in length and have no dropout. Otherwise the matrix of
    scores is stored, and counts as memory. On a GPU, the kernel is the one that PyTorch takes on that card.
    """
    if query.device.type == "cuda":
        return _on_gpu(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    attn_mask = _additive(attn_mask, query)
    if enable_gqa:
        key, value = _for_each_head(query, key, value)
    shapes = {(*operand.shape[:-2], operand.shape[-1]) for operand in (query, key, value)}
    if query.ndim == 4 and len(shapes) == 1 and not dropout_p:
        fused: MetaTensor = call(
            "_scaled_dot_product_flash_attention_for_cpu",
            query,
            key,
            value,
            0.0,
            is_causal,
            attn_mask=attn_mask,
            scale=scale,
        )[0]
        return fused
    return _by_products(query, key, value, attn_mask, dropout_p, is_causal, scale)


def _additive(mask: MetaTensor | None, query: MetaTensor) -> MetaTensor | None:
    if mask is None or mask.dtype != "bool":
        return mask
    additive: MetaTensor = where(mask, creation.zeros((), dtype=query.dtype), -math.inf)
    return additive


def _for_each_head(query: MetaTensor, *shared: MetaTensor) -> list[MetaTensor]:
    """Keys and values of which each group of query heads shares one, repeated for all of the group."""
    heads = query.shape[-3]
    return [kv if known(kv.shape[-3] == heads) else kv.repeat_interleave(heads // kv.shape[-3], -3) for kv in shared]


def _by_products(
    query: MetaTensor,
    key: MetaTensor,
    value: MetaTensor,
    attn_mask: MetaTensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
) -> MetaTensor:
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        scores = scores.masked_fill(
            creation.ones(scores.shape[-2:], dtype="bool", device=query.device).triu(1), -math.inf
        )
    weights = tensor_from("_safe_softmax", scores if attn_mask is None else scores + attn_mask, -1)
    return dropout(weights, dropout_p) @ value


def _on_gpu(
    query: MetaTensor,
    key: MetaTensor,
    value: MetaTensor,
    mask: MetaTensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> MetaTensor:
    operands = [query, key, value]
    layouts = query._layout, key._layout, value._layout, None if mask is None else mask._layout
    attention = Attention(*layouts, dropout_p, is_causal, enable_gqa)
    choice = attention_kernel(attention, current_card())
    if attention.gets_batch_axis and choice.kernel is not AttentionKernel.MATH:
        query, key, value = (operand.unsqueeze(0) for operand in operands)
        mask = None if mask is None else mask[(None,) * (4 - mask.ndim)]
        return _on_gpu(query, key, value, mask, dropout_p, is_causal, scale, enable_gqa).squeeze(0)
    if current().decider.records:
        current().memory.assume(choice.sentence())
    mask = _additive(mask, query)
    if choice.kernel is AttentionKernel.MATH:
        wide = [operand.to(dtype=float32) if operand.dtype in HALVES else operand for operand in operands]
        if enable_gqa:
            wide[1:] = _for_each_head(*wide)
        return _by_products(wide[0], wide[1], wide[2], mask, dropout_p, is_causal, scale).to(dtype=query.dtype)
    if choice.kernel is AttentionKernel.FLASH:
        width, padding = query.shape[-1], flash_padding(query._layout)
        if padding is not None:
            operands = [tensor_from("constant_pad_nd", operand, [0, padding]) for operand in operands]
            scale = width**-0.5 if scale is None else scale
        results = call("_scaled_dot_product_flash_attention", *operands, dropout_p, is_causal, scale=scale)
        result: MetaTensor = results[0]
        return result if padding is None else result.narrow(-1, 0, width)
    name = "_scaled_dot_product_cudnn_attention"
    if choice.kernel is AttentionKernel.EFFICIENT:
        name = "_scaled_dot_product_efficient_attention"
        if mask is not None:
            mask = _aligned(mask.to(dtype=query.dtype) if mask.dtype == float32 else mask)
    if mask is not None:
        mask = mask.expand(*query.shape[:3], key.shape[2])
    attended: MetaTensor = call(name, *operands, mask, False, dropout_p, is_causal, scale=scale)[0]
    return attended


def _aligned(mask: MetaTensor) -> MetaTensor:
    padding = mask_padding(mask._layout)
    return mask if padding is None else tensor_from("constant_pad_nd", mask, [0, padding]).narrow(-1, 0, mask.shape[-1])
