"""FlashAttention 3, imported as `flash_attn_interface` or `flash_attn_3`. Its parameters have another order."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

from ..attention import NO_WINDOW, FlashCall, attend, packed_lengths
from ..launches import stand_in_for
from .flash_attn import with_cache, with_options


def _options(
    lengths: tuple[Any, Any] | None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = NO_WINDOW,
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    # The builds of vLLM and of the hub have these two.
    s_aux: Tensor | None = None,
    return_softmax_lse: bool = False,
) -> tuple[FlashCall, bool]:
    """Read the parameters with which each function ends. Return also whether the log-sum-exps are wanted."""
    stand_in_for("FlashAttention 3")
    window = (attention_chunk - 1, 0) if attention_chunk else window_size
    return FlashCall(3, causal=causal, window=window, lengths=lengths), return_attn_probs or return_softmax_lse


def flash_attn_func(q: Tensor, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> Any:
    call, wants_sums = _options(None, *args, **kwargs)
    results = attend(call, q, k, v)
    return results if wants_sums else results[0]


def flash_attn_qkvpacked_func(qkv: Tensor, *args: Any, num_heads_q: int | None = None, **kwargs: Any) -> Any:
    """The three have an axis of their own, or with `num_heads_q` their heads follow one another."""

    def unpack(packed: Tensor) -> Sequence[Tensor]:
        if packed.ndim == 5 or num_heads_q is None:
            return packed.unbind(2)
        shared = (packed.shape[2] - num_heads_q) // 2
        return packed.split_with_sizes([num_heads_q, shared, shared], 2)

    call, wants_sums = _options(None, *args[:2], **kwargs)
    results = attend(call, qkv, unpack=unpack)
    return results if wants_sums else results[0]


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: Any,
    max_seqlen_k: Any,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    lengths = packed_lengths(q, k, (cu_seqlens_q, cu_seqlens_k), (max_seqlen_q, max_seqlen_k))
    call, wants_sums = _options(lengths, *args, **kwargs)
    result, sums = attend(call, q.unsqueeze(0), k.unsqueeze(0), v.unsqueeze(0))
    return (result.squeeze(0), sums[0]) if wants_sums else result.squeeze(0)


EXPORTS = {
    "__version__": "3.0.0",
    "flash_attn_func": with_options(flash_attn_func, _options),
    "flash_attn_varlen_func": with_options(flash_attn_varlen_func, _options),
    "flash_attn_qkvpacked_func": flash_attn_qkvpacked_func,
    "flash_attn_with_kvcache": partial(with_cache, 3),
    "get_scheduler_metadata": lambda *_, **__: None,
}
