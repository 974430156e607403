"""The attention operators of onnxruntime's domain `com.microsoft`. Heads are `[batch, heads, length, size]` here."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from ...core.checks import known, require
from ...core.dtypes import int64
from ...core.operands import axes, require_expandable, require_shape
from ...symbolic import Size, maximum
from ...tensor.arithmetic import where
from ...tensor.creation import arange
from ...tensor.shaping import cat, stack
from ..elements import as_tensor
from .casts import widened
from .indexing import positions_along, tensor_scatter
from .quantization import matmul_integer_to_float
from .registry import MICROSOFT, Ints, Number, Tensor, op, supported
from .shaping import padded

_MASKED = -10000.0


def _heads(x: Tensor, count: Size) -> Tensor:
    batch, length, width = axes(x._layout, 3, "a query, key or value")
    require(width % count == 0, "{} features do not split into {} heads", width, count)
    return x.reshape(batch, length, count, width // count).transpose(1, 2)


def _scores(query: Tensor, key: Tensor, scale: float) -> Tensor:
    """Several heads of the query may share one of the key."""
    require_shape(key._layout, [query.shape[0], *key.shape[1:3], query.shape[3]], "the key")
    grouped = widened(query).unflatten(1, (key.shape[1], -1)) @ widened(key).mT.unsqueeze(2)
    return grouped.flatten(1, 2) * (scale or 1 / query.shape[3] ** 0.5)


def _mixed(weights: Tensor, value: Tensor) -> Tensor:
    """The weighted sums of the values, with the heads side by side."""
    require_shape(value._layout, [weights.shape[0], value.shape[1], weights.shape[3], value.shape[3]], "the value")
    grouped = weights.to(value.dtype).unflatten(1, (value.shape[1], -1)) @ value.unsqueeze(2)
    return grouped.flatten(1, 2).transpose(1, 2).flatten(2)


def _with_bias(scores: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None:
        return scores
    require_expandable(bias.shape, scores.shape, "the attention bias")
    return scores + bias


def _attended_keys(mask: Tensor, batch: Size, queries: Size, keys: Size) -> Tensor:
    """Which keys a mask keeps. It has each sequence's end, its end and start, or a flag for each key or pair."""
    if mask.ndim == 1:
        positions = arange(keys)
        if mask.shape[0] == batch:
            return positions < mask.reshape(batch, 1, 1, 1)
        supported(known(mask.shape[0] == 2 * batch), "a mask of cumulative lengths")
        ends, starts = mask.reshape(2, batch, 1, 1, 1).unbind()
        return (positions < ends) & (positions >= starts)
    supported(mask.ndim < 4, "a mask of 4 axes")
    require_shape(mask._layout, [batch, keys] if mask.ndim == 2 else [batch, queries, keys], "the mask")
    return mask.reshape(batch, 1, 1 if mask.ndim == 2 else queries, keys) > 0


def _attend(
    heads: list[Tensor],
    past: list[Tensor],
    mask: Tensor | None,
    bias: Tensor | None,
    *,
    mask_filter_value: float = _MASKED,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Tensor, Tensor, Tensor]:
    """The result, and the keys and values with the past ones before them."""
    query, key, value = heads
    if past:
        key, value = cat([past[0], key], 2), cat([past[1], value], 2)
    scores = _with_bias(_scores(query, key, scale), bias)
    batch, _, queries, keys = scores.shape
    if mask is not None:
        scores = where(_attended_keys(mask, batch, queries, keys), scores, scores + mask_filter_value)
    if unidirectional:
        earlier = past[0].shape[2] if past else 0
        scores = scores.masked_fill(arange(keys) > arange(queries).unsqueeze(1) + earlier, -math.inf)
    return _mixed(scores.softmax(-1), value), key, value


def _self_attention(
    projected: Tensor,
    mask: Tensor | None,
    past: Tensor | None,
    bias: Tensor | None,
    *,
    num_heads: int,
    outputs: int,
    qkv_hidden_sizes: Ints = (),
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
    **options: Any,
) -> tuple[Tensor, ...]:
    supported(not do_rotary and not past_present_share_buffer, "do_rotary or a shared buffer")
    parts = projected.split(list(qkv_hidden_sizes) or [projected.shape[-1] // 3] * 3, -1)
    heads = [_heads(part, num_heads) for part in parts]
    result, *present = _attend(heads, [] if past is None else [past[0], past[1]], mask, bias, **options)
    return (result,) if outputs == 1 else (result, stack(present))


@op("Attention", domain=MICROSOFT)
def attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    attention_bias: Tensor | None = None,
    *,
    outputs: int,
    **options: Any,
) -> tuple[Tensor, ...]:
    projected = x @ weights if bias is None else x @ weights + bias
    return _self_attention(projected, mask, past, attention_bias, outputs=outputs, **options)


@op("QAttention", domain=MICROSOFT)
def quantized_attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    mask: Tensor | None = None,
    x_zero_point: Tensor | None = None,
    weight_zero_point: Tensor | None = None,
    past: Tensor | None = None,
    *,
    outputs: int,
    **options: Any,
) -> tuple[Tensor, ...]:
    projected = matmul_integer_to_float(x, weights, x_scale, weight_scale, x_zero_point, weight_zero_point, bias)
    return _self_attention(projected, mask, past, None, outputs=outputs, **options)


@op("MultiHeadAttention", domain=MICROSOFT)
def multi_head_attention(
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    *,
    num_heads: int,
    **options: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    # Packed forms are `[batch, length, heads, 2 or 3, size]`.
    parts = [
        part
        for given in (query, key, value)
        if given is not None
        for part in ([packed.flatten(2) for packed in given.unbind(3)] if given.ndim == 5 else [given])
    ]
    require(len(parts) == 3, "a query, a key and a value are needed")
    widths = [part.shape[2] if part.ndim == 3 else num_heads * part.shape[3] for part in parts]
    biases: Sequence[Any] = [0] * 3 if bias is None else bias.split(widths)
    # Keys and values that come as heads have their bias already.
    heads = [part if part.ndim == 4 else _heads(part + own, num_heads) for part, own in zip(parts, biases)]
    past = [] if past_key is None else [past_key, as_tensor(past_value)]
    return _attend(heads, past, mask, attention_bias, **options)


def _rotated(x: Tensor, positions: Tensor, cosines: Tensor, sines: Tensor, interleaved: int) -> Tensor:
    """Heads with pairs of their first features turned by the angles of `positions`, which are `[batch, length]`."""
    half = cosines.shape[1]
    require(2 * half <= x.shape[3], "{} angles are too many for a head of {}", half, x.shape[3])
    cos, sin = (table[positions].unsqueeze(1) for table in (cosines, sines))
    first, second = (
        (x[..., : 2 * half : 2], x[..., 1 : 2 * half : 2]) if interleaved else (x[..., :half], x[..., half : 2 * half])
    )
    turned = stack([first * cos - second * sin, first * sin + second * cos], -1 if interleaved else -2).flatten(-2)
    return turned if known(2 * half == x.shape[3]) else cat([turned, x[..., 2 * half :]], -1)


@op("RotaryEmbedding", domain=MICROSOFT)
def rotary_embedding(
    x: Tensor,
    positions: Tensor,
    cosines: Tensor,
    sines: Tensor,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
    is_packed_batching: int = 0,
) -> Tensor:
    supported(scale == 1 and not is_packed_batching, "a scale or a packed batch")
    heads = x if x.ndim == 4 else _heads(x, num_heads or x.shape[2] // (2 * cosines.shape[1]))
    batch, _, length, _ = heads.shape
    require(length <= cosines.shape[0], "{} tokens are more than the {} positions", length, cosines.shape[0])
    if positions.ndim < 2:
        positions = positions.reshape(1, 1) + arange(length)
    else:
        require_shape(positions._layout, [batch, length], "the positions")
    if rotary_embedding_dim:
        cosines, sines = (table[:, : rotary_embedding_dim // 2] for table in (cosines, sines))
    turned = _rotated(heads, positions, cosines, sines, interleaved)
    return turned if x.ndim == 4 else turned.transpose(1, 2).flatten(2)


@op("GroupQueryAttention", domain=MICROSOFT)
def group_query_attention(
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    last_positions: Tensor | None = None,
    total: Number = 0,
    cosines: Tensor | None = None,
    sines: Tensor | None = None,
    position_ids: Tensor | None = None,
    attention_bias: Tensor | None = None,
    sinks: Tensor | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    local_window_size: int = -1,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    smooth_softmax: int = 0,
    softcap: float = 0.0,
) -> tuple[Tensor, Tensor, Tensor]:
    """The new keys and values are written after each sequence's own past, in a cache of at least `total`."""
    if key is None:
        heads = _heads(query, num_heads + 2 * kv_num_heads).split([num_heads, kv_num_heads, kv_num_heads], 1)
    else:
        heads = _heads(query, num_heads), _heads(key, kv_num_heads), _heads(as_tensor(value), kv_num_heads)
    query, key, value = heads
    batch, _, length, _ = query.shape
    require(length <= total, "{} new tokens are more than the total of {}", length, total)
    ends = as_tensor(last_positions).reshape(batch, 1).to(int64) + 1
    starts = (ends - length).clamp_min(0)
    positions = starts + arange(length)
    if do_rotary:
        tables = as_tensor(cosines), as_tensor(sines)
        require(total <= tables[0].shape[0], "{} tokens are more than the {} positions", total, tables[0].shape[0])
        angles = positions if position_ids is None else position_ids
        query, key = (_rotated(part, angles, *tables, rotary_interleaved) for part in (query, key))
    key, value = (_cached(past, new, starts, total) for past, new in ((past_key, key), (past_value, value)))
    scores = _scores(query, key, scale)
    if softcap:
        scores = (scores / softcap).tanh() * softcap
    if attention_bias is not None:
        scores = _with_bias(scores, padded(attention_bias, {3: (0, key.shape[2] - attention_bias.shape[3])}))
    keys, own = arange(key.shape[2]), positions.reshape(batch, 1, length, 1)
    is_hidden = keys >= ends.reshape(batch, 1, 1, 1)
    if causal:
        is_hidden = is_hidden | (keys > own)
    if local_window_size > 0:
        is_hidden = is_hidden | (keys <= own - local_window_size)
    scores = scores.masked_fill(is_hidden, -math.inf)
    if sinks is None and smooth_softmax != 1:
        return _mixed(scores.softmax(-1), value), key, value
    sink = scores.new_zeros(()) if sinks is None else widened(sinks).reshape(-1, 1, 1)
    weights = cat([sink.expand(*scores.shape[:3], 1), scores], -1).softmax(-1)[..., 1:]
    return _mixed(weights, value), key, value


def _cached(past: Tensor | None, new: Tensor, starts: Tensor, total: Size) -> Tensor:
    past = new[:, :, :0] if past is None else past
    cache = padded(past, {2: (0, maximum(total - past.shape[2], 0))})
    is_stale = positions_along(cache, 2) >= starts.reshape(-1, 1, 1, 1)
    return tensor_scatter(cache.masked_fill(is_stale, 0), new, starts, axis=2)
