"""Fused attention."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np

from .accumulation import matmul, summed
from .activations import gelu
from .normalization import layer_norm
from .registry import Array, generator, kernel, widened

Maybe: TypeAlias = Array | None


def _shared(x: Array, heads: int) -> Array:
    return widened(x) if x.shape[1] == heads else np.repeat(widened(x), heads // x.shape[1], 1)


def _scale(query: Array, scale: float | None) -> float:
    return query.shape[-1] ** -0.5 if scale is None else scale


def _weights(query: Array, key: Array, mask: Maybe, is_causal: bool, scale: float | None) -> tuple[Array, Array]:
    """The attention weights, and the logarithm of what they were divided by."""
    scores = (widened(query) * _scale(query, scale)) @ _shared(key, query.shape[1]).mT
    if mask is not None:
        scores += widened(mask)
    if is_causal:
        scores += np.triu(np.full(scores.shape[-2:], -np.inf, scores.dtype), 1)
    shift = scores.max(-1, keepdims=True, initial=-np.inf)
    shift[shift == -np.inf] = 0
    scores -= shift
    sums = summed(np.exp(scores, out=scores), -1, keepdims=True)
    # A row that is masked throughout attends to nothing.
    sums[sums == 0] = 1
    scores /= sums
    return scores, (np.log(sums) + shift)[..., 0]


def _attend(
    out: Any,
    query: Array,
    key: Array,
    value: Array,
    mask: Maybe,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
) -> None:
    masks = [None] * len(query) if mask is None else np.broadcast_to(mask, (*query.shape[:3], key.shape[2]))
    # One sample at a time, to keep the scores small.
    for sample, own_mask in enumerate(masks):
        at = np.s_[sample : sample + 1]
        weights, sums = _weights(query[at], key[at], own_mask, is_causal, scale)
        if dropout_p:
            is_kept = generator.get().random(weights.shape) >= dropout_p
            weights = np.where(is_kept, weights / (1 - dropout_p), 0) if dropout_p < 1 else np.zeros_like(weights)
        out[0][at] = matmul(weights, _shared(value[at], query.shape[1]))
        if out[1].size:
            out[1][at, :, : query.shape[2]] = sums


def _gradients(
    grad: Array,
    query: Array,
    key: Array,
    value: Array,
    mask: Maybe,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
) -> Any:
    if dropout_p:
        raise ValueError("the gradient of dropout inside a GPU's attention kernel cannot be run; trace for the CPU")
    grad, heads = widened(grad), query.shape[1]
    weights, _ = _weights(query, key, mask, is_causal, scale)
    by_score = weights * (grad @ _shared(value, heads).mT)
    by_score -= weights * summed(by_score, -1, keepdims=True)
    scaled = by_score * _scale(query, scale)
    per_head = matmul(scaled.mT, widened(query)), matmul(weights.mT, grad)
    shared = [gradient.reshape(*key.shape[:2], -1, *gradient.shape[2:]).sum(2) for gradient in per_head]
    return matmul(scaled, _shared(key, heads)), *shared, by_score


@kernel("_scaled_dot_product_flash_attention_for_cpu", "_scaled_dot_product_flash_attention")
def flash_attention(
    out: Any,
    query: Array,
    key: Array,
    value: Array,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *_: bool,
    attn_mask: Maybe = None,
    scale: float | None = None,
) -> None:
    _attend(out, query, key, value, attn_mask, dropout_p, is_causal, scale)


@kernel("_scaled_dot_product_efficient_attention")
def efficient_attention(
    out: Any,
    query: Array,
    key: Array,
    value: Array,
    bias: Maybe,
    _: bool,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
) -> None:
    _attend(out, query, key, value, bias, dropout_p, is_causal, scale)


@kernel("_scaled_dot_product_cudnn_attention")
def cudnn_attention(
    out: Any,
    query: Array,
    key: Array,
    value: Array,
    bias: Maybe,
    keeps_sums: bool,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *_: bool,
    scale: float | None = None,
) -> None:
    sums = out[1][..., 0] if keeps_sums else out[1]
    _attend((out[0], sums), query, key, value, bias, dropout_p, is_causal, scale)


@kernel("_scaled_dot_product_flash_attention_for_cpu_backward")
def cpu_attention_backward(
    out: Any,
    grad: Array,
    query: Array,
    key: Array,
    value: Array,
    *rest: Any,
    attn_mask: Maybe = None,
    scale: float | None = None,
) -> Any:
    return _gradients(grad, query, key, value, attn_mask, rest[2], rest[3], scale)[:3]


@kernel("_scaled_dot_product_flash_attention_backward")
def flash_attention_backward(
    out: Any, grad: Array, query: Array, key: Array, value: Array, *rest: Any, scale: float | None = None
) -> Any:
    return _gradients(grad, query, key, value, None, rest[6], rest[7], scale)[:3]


@kernel("_scaled_dot_product_efficient_attention_backward")
def efficient_attention_backward(
    out: Any, grad: Array, query: Array, key: Array, value: Array, bias: Maybe, *rest: Any, scale: float | None = None
) -> Any:
    return _gradients(grad, query, key, value, bias, rest[4], len(rest) > 6 and rest[6], scale)


@kernel("_scaled_dot_product_cudnn_attention_backward")
def cudnn_attention_backward(
    out: Any, grad: Array, query: Array, key: Array, value: Array, *rest: Any, scale: float | None = None
) -> Any:
    _output, _sums, _seed, _offset, bias, *_, dropout_p, is_causal = rest
    return _gradients(grad, query, key, value, bias, dropout_p, is_causal, scale)[:3]


def _linear(x: Array, weight: Array, bias: Array) -> Array:
    return widened(x) @ widened(weight).T + widened(bias)


@kernel("_native_multi_head_attention")
def multi_head_attention(
    out: Any,
    query: Array,
    key: Array,
    value: Array,
    width: int,
    heads: int,
    qkv_weight: Array,
    qkv_bias: Array,
    proj_weight: Array,
    proj_bias: Array,
    mask: Maybe = None,
    need_weights: bool = True,
    averages: bool = True,
    mask_type: int | None = None,
) -> Any:
    projected = map(_linear, (query, key, value), np.split(qkv_weight, 3), np.split(qkv_bias, 3))
    queries, keys, values = (part.reshape(*query.shape[:2], heads, -1).swapaxes(1, 2) for part in projected)
    if mask is not None:
        is_for_padding = mask.ndim == 2 and mask_type != 0
        mask = np.where(mask[:, None, None] if is_for_padding else mask, -np.inf, 0)
    weights, _ = _weights(queries, keys, mask, False, None)
    merged = (weights @ values).swapaxes(1, 2).reshape(query.shape)
    return _linear(merged, proj_weight, proj_bias), weights.mean(1) if averages else weights


@kernel("_transformer_encoder_layer_fwd")
def encoder_layer(out: Array, x: Array, width: int, heads: int, *rest: Any) -> Array:
    projections, (use_gelu, norm_first, eps), norms, layers = rest[:4], rest[4:7], rest[7:11], rest[11:15]
    mask, mask_type = (*rest[15:], None, None)[:2]

    def attend(x: Array) -> Array:
        return multi_head_attention(None, x, x, x, width, heads, *projections, mask=mask, mask_type=mask_type)[0]  # type: ignore[misc]

    def feed(x: Array) -> Array:
        hidden = _linear(x, *layers[:2])
        return _linear(gelu(hidden) if use_gelu else np.maximum(hidden, 0), *layers[2:])

    for block, (weight, bias) in (attend, norms[:2]), (feed, norms[2:]):
        normed = layer_norm([None], x if norm_first else x + block(x), [width], weight, bias, eps)[0]
        x = x + block(normed) if norm_first else normed
    return x
