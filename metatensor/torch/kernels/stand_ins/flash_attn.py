"""The package flash-attn: FlashAttention 2, and its padding, rotary embeddings, norms and cross-entropy.

Names and the order of parameters are those of release 2.8.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ....symbolic import UndecidedError
from ..attention import NO_WINDOW, FlashCall, attend, packed_lengths
from ..launches import launch, stand_in_for
from ..layers import Norm, gated, reduced, rotated, row_losses

_PACKAGE = "flash-attn"


def _options(
    lengths: tuple[Any, Any] | None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = NO_WINDOW,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> tuple[FlashCall, bool]:
    """Read the parameters with which each function ends. Return also whether the log-sum-exps are wanted."""
    stand_in_for(_PACKAGE)
    changes = bool(softcap) or alibi_slopes is not None
    call = FlashCall(2, dropout_p, softmax_scale, causal, window_size, deterministic, changes, lengths)
    return call, return_attn_probs


def _batched(tensors: Sequence[Tensor], unpack: dict[str, Any], /, *args: Any, **kwargs: Any) -> Any:
    call, wants_sums = _options(None, *args, **kwargs)
    result, sums = attend(call, *tensors, **unpack)
    return (result, sums, result.new_empty(0)) if wants_sums else result


def _varlen(tensors: Sequence[Tensor], unpack: dict[str, Any], lengths: Any, /, *args: Any, **kwargs: Any) -> Any:
    call, wants_sums = _options(lengths, *args, **kwargs)
    # Keys in pages have an axis in the place of the batch already.
    is_paged = kwargs.get("block_table") is not None
    tensors = [tensor if is_paged and index else tensor.unsqueeze(0) for index, tensor in enumerate(tensors)]
    result, sums = attend(call, *tensors, **unpack)
    return (result.squeeze(0), sums[0], result.new_empty(0)) if wants_sums else result.squeeze(0)


_QKV_PACKED = {"unpack": lambda qkv: qkv.unbind(2)}
_KV_PACKED = {"unpack": lambda q, kv: (q, *kv.unbind(2))}


def flash_attn_func(q: Tensor, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> Any:
    return _batched((q, k, v), {}, *args, **kwargs)


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Any:
    return _batched((q, kv), _KV_PACKED, *args, **kwargs)


def flash_attn_qkvpacked_func(qkv: Tensor, *args: Any, **kwargs: Any) -> Any:
    return _batched((qkv,), _QKV_PACKED, *args, **kwargs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: Any,
    max_seqlen_k: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    lengths = packed_lengths(q, k.flatten(0, -3), (cu_seqlens_q, cu_seqlens_k), (max_seqlen_q, max_seqlen_k))
    return _varlen((q, k, v), {}, lengths, *args, **kwargs)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: Any,
    max_seqlen_k: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    lengths = packed_lengths(q, kv, (cu_seqlens_q, cu_seqlens_k), (max_seqlen_q, max_seqlen_k))
    return _varlen((q, kv), _KV_PACKED, lengths, *args, **kwargs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: Any, *args: Any, **kwargs: Any
) -> Any:
    lengths = packed_lengths(qkv, qkv, [cu_seqlens] * 2, [max_seqlen] * 2)
    return _varlen((qkv,), _QKV_PACKED, lengths, *args, **kwargs)


def with_options(function: Any, options: Callable[..., Any]) -> Any:
    """Show the parameters of `options` but the first in place of `*args`. Code reads them to learn what it may pass."""
    own = [*inspect.signature(function).parameters.values()][:-2]
    function.__signature__ = inspect.Signature([*own, *[*inspect.signature(options).parameters.values()][1:]])
    return function


def with_cache(
    version: int,
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    *_: object,
    cache_seqlens: Any = None,
    causal: bool = False,
    window_size: Sequence[int] = NO_WINDOW,
    return_softmax_lse: bool = False,
    **others: Any,
) -> Any:
    """`flash_attn_with_kvcache`. Unless a number says how full the cache is, its time is that of a full one."""
    stand_in_for(_PACKAGE)
    queries = q if q.ndim == 4 else q.unsqueeze(1)
    table = next((others[name] for name in ("block_table", "page_table") if others.get(name) is not None), None)
    keys = k_cache.shape[1] * (1 if table is None else table.shape[1])
    if k is not None and v is not None:
        launch([k_cache[:, :1], v_cache[:, :1]], [k, v])
    if isinstance(cache_seqlens, int):
        keys = cache_seqlens + (0 if k is None else k.shape[1])
    with torch.no_grad():
        call = FlashCall(version, causal=causal, window=window_size, lengths=(queries.shape[1], keys))
        result, sums = attend(call, queries, k_cache, v_cache)
    result = result if q.ndim == 4 else result.squeeze(1)
    return (result, sums) if return_softmax_lse else result


# ---- bert_padding. The package has these in plain PyTorch.


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    return input.index_select(0, indices)


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    return values.new_zeros(first_axis_dim, *values.shape[1:]).index_put_((indices,), values)


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    return index_put_first_axis(hidden_states, indices, batch * seqlen).view(batch, seqlen, *hidden_states.shape[1:])


def _unpadded(hidden_states: Tensor, kept: Tensor, lengths: Tensor) -> tuple[Any, ...]:
    stand_in_for(_PACKAGE)
    indices = kept.flatten().nonzero().flatten()
    offsets = nn.functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
    return index_first_axis(hidden_states.flatten(0, 1), indices), indices, offsets, lengths.max().item()


def unpad_input(hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None) -> tuple[Any, ...]:
    kept = attention_mask if unused_mask is None else attention_mask + unused_mask
    used = attention_mask.sum(-1, dtype=torch.int32)
    return *_unpadded(hidden_states, kept, kept.sum(-1, dtype=torch.int32)), used


def unpad_input_for_concatenated_sequences(hidden_states: Tensor, attention_mask_in_length: Tensor) -> tuple[Any, ...]:
    lengths = attention_mask_in_length
    kept = torch.arange(lengths.shape[-1], device=lengths.device) < lengths.sum(-1, keepdim=True)
    return _unpadded(hidden_states, kept, lengths[lengths != 0])


# ---- Rotary embeddings


def apply_rotary_emb(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, inplace: bool = False, *_: object, **__: object
) -> Tensor:
    stand_in_for(_PACKAGE)
    if 2 * cos.shape[-1] > x.shape[-1]:
        raise ValueError("the rotary embedding is wider than a head")
    return rotated(x, cos, sin, inplace)


def apply_rotary(x: Tensor, cos: Tensor, sin: Tensor, *_: object, inplace: bool = False, **__: object) -> Tensor:
    return apply_rotary_emb(x, cos, sin, inplace=inplace)


def _rotate_packed(packed: Tensor, cos: Tensor, sin: Tensor, *_: object, **__: object) -> Tensor:
    return apply_rotary_emb(packed, cos, sin, inplace=True)


class RotaryEmbedding(nn.Module):
    """It keeps tables for the longest sequence so far. Here they are made for each call."""

    def __init__(self, dim: int, base: float = 10000.0, interleaved: bool = False, *_: object, **others: Any) -> None:
        super().__init__()
        self.dim, self.base, self.interleaved = dim, base, interleaved
        self.register_buffer("inv_freq", torch.ones(dim // 2, device=others.get("device")), persistent=False)

    def forward(
        self, qkv: Tensor, kv: Tensor | None = None, seqlen_offset: Any = 0, max_seqlen: Any = None, **_: object
    ) -> Any:
        length = max_seqlen or qkv.shape[1] + (0 if isinstance(seqlen_offset, Tensor) else seqlen_offset)
        cos, sin = qkv.new_empty(2, length, self.dim // 2)
        first = _rotate_packed(qkv, cos, sin)
        return first if kv is None else (first, _rotate_packed(kv, cos, sin))


# ---- Norms and activations


def layer_norm_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None = None,
    x1: Tensor | None = None,
    weight1: Tensor | None = None,
    bias1: Tensor | None = None,
    eps: float = 1e-6,
    dropout_p: float = 0.0,
    rowscale: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    zero_centered_weight: bool = False,
    is_rms_norm: bool = False,
    return_dropout_mask: bool = False,
    out_dtype: torch.dtype | None = None,
    **_: object,
) -> Any:
    stand_in_for(_PACKAGE)
    if x1 is not None or weight1 is not None or return_dropout_mask:
        raise UndecidedError("flash-attn's norms are not modelled with a parallel branch or a returned mask")
    sum_dtype = torch.float32 if residual_in_fp32 else x.dtype
    keeps_sum = residual is not None or sum_dtype != x.dtype or dropout_p > 0 or rowscale is not None
    sum_dtype = sum_dtype if residual is None else residual.dtype
    norm = Norm(is_rms_norm, output_dtype=out_dtype, sum_dtype=sum_dtype if keeps_sum else None)
    output, total = norm(x, weight, bias, residual)
    return (output, x if total is None else total) if prenorm else output


def dropout_add_layer_norm(
    x0: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    dropout_p: float,
    epsilon: float,
    **kw: Any,
) -> Any:
    return layer_norm_fn(x0, weight, bias, residual, dropout_p=dropout_p, **kw)


class RMSNorm(nn.Module):
    def __init__(self, hidden_size: int, eps: float = 1e-5, dropout_p: float = 0.0, **others: Any) -> None:
        super().__init__()
        self.eps, self.dropout_p, self.bias = eps, dropout_p, None
        self.weight = nn.Parameter(torch.ones(hidden_size, device=others.get("device"), dtype=others.get("dtype")))

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)

    def forward(
        self, x: Tensor, residual: Tensor | None = None, prenorm: bool = False, residual_in_fp32: bool = False
    ) -> Any:
        options: dict[str, Any] = {"prenorm": prenorm, "residual_in_fp32": residual_in_fp32, "is_rms_norm": True}
        return layer_norm_fn(x, self.weight, None, residual, dropout_p=self.dropout_p * self.training, **options)


def swiglu(x: Tensor, y: Tensor) -> Tensor:
    stand_in_for(_PACKAGE)
    return gated(x, y)


# ---- Cross-entropy


def cross_entropy_loss(
    logits: Tensor, labels: Tensor, *_: object, inplace_backward: bool = False, **__: object
) -> tuple[Tensor, Tensor]:
    """Return each row's loss, and its share of the penalty on large logits."""
    stand_in_for(_PACKAGE)
    losses = row_losses(logits, labels, inplace_backward)
    return losses, losses.detach().clone()


class CrossEntropyLoss(nn.Module):
    def __init__(self, ignore_index: int = -100, reduction: str = "mean", *_: object, **others: Any) -> None:
        super().__init__()
        self.ignore_index, self.reduction = ignore_index, reduction
        self.inplace_backward, self.return_z_loss = others.get("inplace_backward"), others.get("return_z_loss")

    def forward(self, input: Tensor, target: Tensor, precomputed_lse: Tensor | None = None) -> Any:
        by_row = cross_entropy_loss(input, target, inplace_backward=bool(self.inplace_backward))
        loss, penalty = (reduced(losses, target, self.reduction, self.ignore_index) for losses in by_row)
        return (loss, penalty) if self.return_z_loss else loss


_ATTENTION: list[Callable[..., Any]] = [
    *(flash_attn_func, flash_attn_kvpacked_func, flash_attn_qkvpacked_func),
    *(flash_attn_varlen_func, flash_attn_varlen_kvpacked_func, flash_attn_varlen_qkvpacked_func),
]
_OTHERS: list[Callable[..., Any]] = [
    *(index_first_axis, index_put_first_axis, pad_input, unpad_input, unpad_input_for_concatenated_sequences),
    *(apply_rotary_emb, apply_rotary, RotaryEmbedding, layer_norm_fn, dropout_add_layer_norm, RMSNorm, swiglu),
    *(cross_entropy_loss, CrossEntropyLoss),
]
EXPORTS = {
    "__version__": "2.8.3",
    **{function.__name__: with_options(function, _options) for function in _ATTENTION},
    **{member.__name__: member for member in _OTHERS},
    "flash_attn_with_kvcache": partial(with_cache, 2),
    "apply_rotary_emb_func": apply_rotary_emb,
    **dict.fromkeys(["apply_rotary_emb_qkv_", "apply_rotary_emb_kv_"], _rotate_packed),
    "rms_norm_fn": partial(layer_norm_fn, is_rms_norm=True),
    "dropout_add_rms_norm": partial(dropout_add_layer_norm, is_rms_norm=True),
}
