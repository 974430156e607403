"""Fused attention kernels. PyTorch's composite chooses among them, or falls back on matrix products."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from metatensor.core import dtypes
from metatensor.core.axis_flows import axis_flow
from metatensor.core.checks import known, require
from metatensor.core.devices import CPU
from metatensor.core.dtypes import FLOATS, DType, float32, int64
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
from metatensor.core.operators import Family
from metatensor.core.promotion import accumulation_type
from metatensor.core.registry import rule
from metatensor.core.strides import fresh, like, memory_order, packed
from metatensor.core.traits import AxisFlow
from metatensor.core.trees import layouts_in
from metatensor.symbolic import Size, ceildiv, product

Maybe = Layout | None
_BATCH_AND_HEADS = axis_flow("bh__", "bh_", others="bh__")


def _attended(query: Layout, key: Layout, value: Layout, mask: Maybe) -> Shape:
    """Check the operands, and give the result's shape."""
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
    """A new layout that lies as (batch, position, head, ...), so that merging the heads needs no copy."""
    return Layout(shape, dense_strides(shape, (0, 2, 1, 3)[: len(shape)]), dtype or model.dtype, model.device)


def _forward_flops(query: Layout, key: Layout, value: Layout) -> Size:
    """The FLOPs of attention's two products: the scores, and the values weighted by them."""
    return 2 * product([*query.shape[:3], key.shape[2], query.shape[3] + value.shape[3]])


def _backward_flops(query: Layout, key: Layout, value: Layout) -> Size:
    """The FLOPs of the scores once more, and of two products for the gradients of each forward one."""
    return 2 * product([*query.shape[:3], key.shape[2], 3 * query.shape[3] + 2 * value.shape[3]])


def _cpu_attention_axes(is_causal: bool) -> AxisFlow:
    """Attention's axis flow. Queries do not see each other, but under a causal mask each one's position counts."""
    return _BATCH_AND_HEADS if is_causal else axis_flow("bhq_", "bhq", query="bhq_", attn_mask="bhq_", others="bh__")


@rule("_scaled_dot_product_flash_attention_for_cpu", flops=_forward_flops, axes=_cpu_attention_axes)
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
    """The result, and each query's log-sum-exp of scores for the backward pass."""
    shape = _attended(query, key, value, attn_mask)
    require_argument(dropout_p == 0, "this kernel has no dropout")
    require(shape[3] == query.shape[3], "this kernel needs values as wide as the queries")
    return like(query), _heads_inside(query, shape[:3], accumulation_type(query.dtype))


@rule("_scaled_dot_product_flash_attention_for_cpu_backward", flops=_backward_flops)
def cpu_attention_backward(
    grad_out: Layout, query: Layout, key: Layout, value: Layout, *_: Any, **__: Any
) -> tuple[Layout, ...]:
    return tuple(_heads_inside(operand, operand.shape) for operand in (query, key, value))


@rule("_scaled_dot_product_flash_attention", family=Family.ATTENTION, flops=_forward_flops, axes=_BATCH_AND_HEADS)
def flash_attention(
    query: Layout, key: Layout, value: Layout, dropout_p: float = 0.0, *_: Any, scale: float | None = None
) -> tuple[Any, ...]:
    """The result and the log-sum-exps, then what ATen returns for packed sequences, dropout and debugging."""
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


@rule(
    "_scaled_dot_product_flash_attention_backward",
    "_scaled_dot_product_cudnn_attention_backward",
    family=Family.ATTENTION,
    flops=_backward_flops,
)
def flash_attention_backward(
    grad_out: Layout, query: Layout, key: Layout, value: Layout, output: Layout, *_: Any, **__: Any
) -> tuple[Layout, ...]:
    return like(query), like(key), like(value)


@rule("_scaled_dot_product_efficient_attention", family=Family.ATTENTION, flops=_forward_flops, axes=_BATCH_AND_HEADS)
def efficient_attention(
    query: Layout, key: Layout, value: Layout, bias: Maybe, keeps_sums: bool, *_: Any, scale: float | None = None
) -> tuple[Layout, ...]:
    """The result, the log-sum-exps in rows padded to 32, and dropout's seed and offset."""
    shape = _attended(query, key, value, bias)
    if bias is not None:
        require_kind(bias, {query.dtype}, "the mask of the memory-efficient kernel")
    sums = fresh(query, (*shape[:2], ceildiv(shape[2], 32) * 32 if keeps_sums else 0), float32)
    seed = contiguous((), int64, CPU)
    return _heads_inside(query, shape), sums, seed, seed


@rule("_scaled_dot_product_efficient_attention_backward", family=Family.ATTENTION, flops=_backward_flops)
def efficient_attention_backward(
    grad_out: Layout,
    query: Layout,
    key: Layout,
    value: Layout,
    bias: Maybe,
    output: Layout,
    logsumexp: Layout,
    philox_seed: Layout,
    philox_offset: Layout,
    dropout_p: float,
    grad_input_mask: Sequence[bool],
    is_causal: bool = False,
    **_: Any,
) -> tuple[Maybe, ...]:
    *_others, wants_bias = grad_input_mask
    gradients = [_heads_inside(operand, operand.shape) for operand in (query, key, value)]
    if bias is None or not wants_bias:
        return *gradients, None
    in_aligned_rows = fresh(bias, (*bias.shape[:-1], ceildiv(bias.shape[-1], 16) * 16))
    return *gradients, in_aligned_rows.viewed(bias.shape, in_aligned_rows.strides)


@rule("_scaled_dot_product_cudnn_attention", family=Family.ATTENTION, flops=_forward_flops, axes=_BATCH_AND_HEADS)
def cudnn_attention(
    query: Layout, key: Layout, value: Layout, bias: Maybe, keeps_sums: bool, *_: Any, scale: float | None = None
) -> tuple[Any, ...]:
    """The result with its axes in the query's order, the log-sum-exps, and then as for flash attention."""
    shape = _attended(query, key, value, bias)
    strides = dense_strides(shape, memory_order(query.shape, [query.strides]))
    output = like(query) if known(shape[3] == query.shape[3]) else Layout(shape, strides, query.dtype, query.device)
    sums = fresh(query, (*shape[:3], 1 if keeps_sums else 0), float32)
    seed = fresh(query, (), int64)
    return output, sums, None, None, shape[2], key.shape[2], seed, seed, None


def _scores(query: Layout, key: Layout, width: int, heads: int) -> Shape:
    batch, length, features = axes(query, 3, "the query")
    require(features == width, "the input has {} features, the layer expects {}", features, width)
    require_shape(key, query.shape, "the key and the value")
    require(width % heads == 0, "{} features do not split into {} heads", width, heads)
    return batch, heads, length, length


def _require_affine(weight: Layout, bias: Layout, outputs: Size, inputs: Size, what: str) -> None:
    require_shape(weight, (outputs, inputs), f"the weight of the {what}")
    require_shape(bias, (outputs,), f"the bias of the {what}")


def _multi_head_flops(query: Layout) -> Size:
    """The FLOPs of four projections, the scores and the weighted values."""
    batch, length, width = query.shape
    return 2 * product([batch, length, 4 * width * width + 2 * length * width])


def _encoder_layer_flops(src: Layout, ffn_weight_1: Layout, ffn_weight_2: Layout) -> Size:
    batch, length, _ = src.shape
    return _multi_head_flops(src) + 2 * product([batch, length, ffn_weight_1.numel + ffn_weight_2.numel])


def _fused_layer_axes(mask: Maybe, mask_type: int | None, result: Any) -> AxisFlow:
    """A fused layer's axis flow. A mask of type 0 serves every sample, and the others have one entry for each."""
    masks = ""
    if mask is not None and (mask.ndim == 4 or (mask.ndim == 2 and mask_type != 0)):
        masks = "b".ljust(mask.ndim, "_")
    results = ["b".ljust(out.ndim, "_") for out in layouts_in(result)]
    return axis_flow(*results, query="b__", key="b__", value="b__", src="b__", mask=masks)


@rule("_native_multi_head_attention", family=Family.PRODUCT, flops=_multi_head_flops, axes=_fused_layer_axes)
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
    weights = fresh(query, (scores.shape[0], *scores.shape[2:])) if averages else scores
    return packed(query), weights if need_weights else None


@rule("_transformer_encoder_layer_fwd", family=Family.PRODUCT, flops=_encoder_layer_flops, axes=_fused_layer_axes)
def encoder_layer(
    src: Layout,
    width: int,
    heads: int,
    qkv_weight: Layout,
    qkv_bias: Layout,
    proj_weight: Layout,
    proj_bias: Layout,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    norm_weight_1: Layout,
    norm_bias_1: Layout,
    norm_weight_2: Layout,
    norm_bias_2: Layout,
    ffn_weight_1: Layout,
    ffn_bias_1: Layout,
    ffn_weight_2: Layout,
    ffn_bias_2: Layout,
    mask: Maybe = None,
    mask_type: int | None = None,
) -> Layout:
    """All of `nn.TransformerEncoderLayer`, as its fast path for inference runs it."""
    _scores(src, src, width, heads)
    same_dtype(src, qkv_weight)
    same_device(src, qkv_weight)
    hidden = ffn_weight_1.shape[0]
    _require_affine(qkv_weight, qkv_bias, 3 * width, width, "input projection")
    _require_affine(proj_weight, proj_bias, width, width, "output projection")
    _require_affine(ffn_weight_1, ffn_bias_1, hidden, width, "first linear layer")
    _require_affine(ffn_weight_2, ffn_bias_2, width, hidden, "second linear layer")
    for parameter in norm_weight_1, norm_bias_1, norm_weight_2, norm_bias_2:
        require_shape(parameter, (width,), "a norm's weight or bias")
    return packed(src)
