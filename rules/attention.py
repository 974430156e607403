"""Fused attention kernels. PyTorch's composite chooses among them, or falls back on matrix products."""

from __future__ import annotations

from typing import Any

from metatensor.core import dtypes
from metatensor.core.checks import known, require, scratch
from metatensor.core.devices import CPU
from metatensor.core.dtypes import FLOATS, HALVES, DType, float32, int64
from metatensor.core.layout import Layout, Shape, contiguous, dense_strides
from metatensor.core.operands import (
    axes,
    require_argument,
    require_dtype,
    require_expandable,
    require_kind,
    require_shape,
    same_device,
    same_dtype,
)
from metatensor.core.operators import rule
from metatensor.core.promotion import accumulation_type
from metatensor.core.strides import copied_unless_contiguous, fresh, like, packed
from metatensor.symbolic import Size, ceildiv, maximum, minimum, where

from .views import transpose

Maybe = Layout | None


def _attended(query: Layout, key: Layout, value: Layout, mask: Maybe) -> Shape:
    batch, heads, length, width = axes(query, 4, "the query")
    _, shared, others, _ = axes(key, 4, "the key")
    require_shape(key, (batch, shared, others, width), "the key")
    require_shape(value, (batch, shared, others, axes(value, 4, "the value")[3]), "the value")
    require(heads % shared == 0, "{} query heads do not share {} key heads evenly", heads, shared)
    require_dtype(same_dtype(query, key, value), FLOATS)
    same_device(query, key, value, mask)
    if mask is not None:
        require_kind(mask, {float32, query.dtype}, "the mask")
        require_expandable(mask.shape, (batch, heads, length, others), "the mask")
    return batch, heads, length, value.shape[3]


def _heads_inside(model: Layout, shape: Shape, dtype: DType | None = None) -> Layout:
    """Laid out as (batch, position, head, ...), so that merging the heads needs no copy."""
    return Layout(shape, dense_strides(shape, (0, 2, 1, 3)[: len(shape)]), dtype or model.dtype, model.device)


def _block_buffers(query: Layout, key: Layout, copies: int, row_extras: Size) -> None:
    """One thread holds the scores of one block of queries and keys."""
    length = query.shape[2]
    rows = minimum(length, where(length >= 768, 256, where(length >= 192, 64, 32)))
    scores = rows * minimum(key.shape[2], 512)
    narrow = query.dtype.itemsize if query.dtype in HALVES else 0
    scratch(accumulation_type(query.dtype).itemsize * (copies * scores + rows * row_extras) + narrow * copies * scores)


@rule("_scaled_dot_product_flash_attention_for_cpu")
def cpu_attention(
    query: Layout,
    key: Layout,
    value: Layout,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Maybe = None,
    scale: float | None = None,
) -> tuple[Layout, Layout]:
    shape = _attended(query, key, value, attn_mask)
    require_argument(dropout_p == 0, "this kernel has no dropout")
    require(shape[3] == query.shape[3], "this kernel needs values as wide as the queries")
    _block_buffers(query, key, 1, 2 + shape[3])
    return like(query), _heads_inside(query, shape[:3], accumulation_type(query.dtype))


@rule("_scaled_dot_product_flash_attention_for_cpu_backward")
def cpu_attention_backward(
    grad_out: Layout, query: Layout, key: Layout, value: Layout, *_: Any, **__: Any
) -> tuple[Layout, ...]:
    _block_buffers(query, key, 2, 0)
    copied_unless_contiguous(transpose(grad_out, 1, 2))
    return tuple(_heads_inside(each, each.shape) for each in (query, key, value))


@rule("_scaled_dot_product_flash_attention")
def flash_attention(query: Layout, key: Layout, value: Layout, *_: Any, scale: float | None = None) -> tuple[Any, ...]:
    shape = _attended(query, key, value, None)
    seeds = fresh(query, [2], dtypes.uint64), fresh(query, (), dtypes.uint64)
    return (
        like(query),
        fresh(query, shape[:3], float32),
        None,
        None,
        shape[2],
        key.shape[2],
        *seeds,
        fresh(query, [0]),
    )


@rule("_scaled_dot_product_flash_attention_backward")
def flash_attention_backward(
    grad_out: Layout, query: Layout, key: Layout, value: Layout, *_: Any, **__: Any
) -> tuple[Layout, ...]:
    batch, heads, length, width = query.shape
    # FlashAttention-2 sums the queries' gradient in float32, over rows padded to 128.
    scratch(4 * batch * heads * ceildiv(length, 128) * 128 * (ceildiv(width, 32) * 32 + 1))
    if not known(heads == key.shape[1]):
        scratch(2 * batch * heads * key.shape[2] * width * key.dtype.itemsize)
    return like(query), like(key), like(value)


@rule("_scaled_dot_product_efficient_attention")
def efficient_attention(
    query: Layout, key: Layout, value: Layout, bias: Maybe, keeps_sums: bool, *_: Any, scale: float | None = None
) -> tuple[Layout, ...]:
    shape = _attended(query, key, value, bias)
    sums = fresh(query, (*shape[:2], ceildiv(shape[2], 32) * 32 if keeps_sums else 0), float32)
    seed = contiguous((), int64, CPU)
    return _heads_inside(query, shape), sums, seed, seed


@rule("_scaled_dot_product_efficient_attention_backward")
def efficient_attention_backward(
    grad_out: Layout, query: Layout, key: Layout, value: Layout, bias: Maybe, *options: Any, **_: Any
) -> tuple[Maybe, ...]:
    scratch(4 * query.numel)
    gradients = [_heads_inside(each, each.shape) for each in (query, key, value)]
    return *gradients, packed(bias) if bias is not None and options[5][3] else None


def _scores(query: Layout, key: Layout, width: int, heads: int) -> Shape:
    batch, length, features = axes(query, 3, "the query")
    require(features == width, "the input has {} features, the layer expects {}", features, width)
    require_shape(key, query.shape, "the key and the value")
    require(width % heads == 0, "{} features do not split into {} heads", width, heads)
    return batch, heads, length, length


def _require_affine(weight: Layout, bias: Layout, outputs: Size, inputs: Size, what: str) -> None:
    require_shape(weight, (outputs, inputs), f"the weight of the {what}")
    require_shape(bias, (outputs,), f"the bias of the {what}")


@rule("_native_multi_head_attention")
def multi_head_attention(
    query: Layout,
    key: Layout,
    value: Layout,
    width: int,
    heads: int,
    qkv_weight: Layout,
    qkv_bias: Layout,
    proj_weight: Layout,
    proj_bias: Layout,
    mask: Maybe = None,
    need_weights: bool = True,
    averages: bool = True,
    mask_type: int | None = None,
) -> tuple[Layout, Maybe]:
    _scores(query, value, width, heads)
    scores = fresh(query, _scores(query, key, width, heads), same_dtype(query, key, value, qkv_weight, proj_weight))
    same_device(query, key, value, qkv_weight, mask)
    _require_affine(qkv_weight, qkv_bias, 3 * width, width, "input projection")
    _require_affine(proj_weight, proj_bias, width, width, "output projection")
    scratch(3 * query.nbytes, 0 if need_weights and not averages else scores)
    weights = fresh(query, (scores.shape[0], *scores.shape[2:])) if averages else scores
    return packed(query), weights if need_weights else None


@rule("_transformer_encoder_layer_fwd")
def encoder_layer(src: Layout, width: int, heads: int, qkv_weight: Layout, *rest: Any) -> Layout:
    scores = fresh(src, _scores(src, src, width, heads), same_dtype(src, qkv_weight))
    same_device(src, qkv_weight)
    norm_first, hidden, is_masked = rest[4], rest[10].shape[0], len(rest) > 14 and rest[14] is not None
    _require_affine(qkv_weight, rest[0], 3 * width, width, "input projection")
    _require_affine(rest[1], rest[2], width, width, "output projection")
    _require_affine(rest[10], rest[11], hidden, width, "first linear layer")
    _require_affine(rest[12], rest[13], width, hidden, "second linear layer")
    for each in rest[6:10]:
        require_shape(each, (width,), "a norm's weight or bias")
    attending = (
        maximum(5 * src.nbytes, 2 * src.nbytes + scores.nbytes * (2 if is_masked else 1)) + norm_first * src.nbytes
    )
    feeding = src.nbytes * (1 + norm_first) + src.nbytes // width * hidden
    scratch(maximum(attending, feeding))
    return packed(src)
