"""`nn.TransformerEncoder` in inference, without the nested tensors in which eager leaves its padding out."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...runtime.patching import Patch


def _encode(
    original: Callable[..., Tensor],
    encoder: Any,
    src: Tensor,
    mask: Tensor | None = None,
    src_key_padding_mask: Tensor | None = None,
    is_causal: bool | None = None,
) -> Any:
    """Where eager nests the batch, the layers' result has zeros at the padded positions."""
    first, padding = encoder.layers[0], src_key_padding_mask
    has_gradient = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (src, *first.parameters()))
    may_nest = getattr(encoder, "use_nested_tensor", False) and torch.backends.mha.get_fastpath_enabled()
    is_inference = not (first.training or has_gradient or torch.is_autocast_enabled())
    if not (may_nest and is_inference and mask is None and padding is not None and src.ndim == 3 and padding.ndim == 2):
        return original(encoder, src, mask, padding, is_causal)
    padded = padding.bool()
    at_end = torch.arange(padded.shape[1], device=padded.device) >= (~padded).sum(1, keepdim=True)
    if getattr(encoder, "mask_check", True) and not (padded == at_end).all():
        return original(encoder, src, mask, padding, is_causal)
    # Eager never reads the padding, which may hold NaNs.
    output = src.masked_fill(at_end[..., None], 0)
    for layer in encoder.layers:
        output = layer(output, src_mask=None, is_causal=bool(is_causal), src_key_padding_mask=at_end)
    output = output.masked_fill(at_end[..., None], 0)
    return output if encoder.norm is None else encoder.norm(output)


PATCHES = [Patch(torch.nn.TransformerEncoder, "forward", _encode)]
