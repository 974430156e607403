"""xFormers' `memory_efficient_attention`. It chooses between the two kernels of which PyTorch has copies."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ....hardware.cards import current_card
from ....runtime.errors import DeviceError
from ....symbolic import UndecidedError
from ....tracing.dispatch import current
from ...engine.conversion import is_on_modelled_gpu
from ..attention import NO_WINDOW, FlashCall, attend
from ..launches import stand_in_for


class AttentionBias:
    """A mask that no tensor holds."""

    is_causal = False
    window = NO_WINDOW
    # The lengths of packed sequences of queries, and of keys.
    lengths: tuple[Sequence[int], Sequence[int]] | None = None

    def to(self, *_: object, **__: object) -> AttentionBias:
        return self


class LowerTriangularMask(AttentionBias):
    is_causal = True

    def __init__(self, *_: object, **__: object) -> None:
        pass


@dataclass
class BlockDiagonalMask(AttentionBias):
    lengths: tuple[Sequence[int], Sequence[int]]
    is_causal: bool = False
    window: tuple[int, int] = NO_WINDOW
    batch_sizes: Sequence[int] | None = None

    @classmethod
    def from_seqlens(cls, q_seqlen: Sequence[int], kv_seqlen: Sequence[int] | None = None, **_: object) -> Any:
        return cls((q_seqlen, kv_seqlen or q_seqlen), is_causal=issubclass(cls, BlockDiagonalCausalMask))

    @classmethod
    def from_tensor_list(cls, tensors: Sequence[Tensor]) -> tuple[Any, Tensor]:
        mask = cls.from_seqlens([tensor.shape[1] for tensor in tensors for _ in range(tensor.shape[0])])
        mask.batch_sizes = [tensor.shape[0] for tensor in tensors]
        return mask, torch.cat([tensor.flatten(0, 1).unsqueeze(0) for tensor in tensors], 1)

    def split(self, tensor: Tensor) -> list[Tensor]:
        counts = self.batch_sizes or [1] * len(self.lengths[0])
        shapes = [(count, self.lengths[0][end - 1]) for count, end in zip(counts, accumulate(counts))]
        parts = tensor.split_with_sizes([count * length for count, length in shapes], 1)
        return [part.reshape(*shape, *tensor.shape[2:]) for part, shape in zip(parts, shapes)]

    def make_causal(self) -> BlockDiagonalMask:
        return replace(self, is_causal=True)

    def make_local_attention(self, window_size: int) -> BlockDiagonalMask:
        return replace(self, is_causal=True, window=(window_size - 1, 0))

    make_causal_from_bottomright = make_causal
    make_local_attention_from_bottomright = make_local_attention


class BlockDiagonalCausalMask(BlockDiagonalMask):
    pass


def memory_efficient_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Any = None,
    p: float = 0.0,
    scale: float | None = None,
    **_: object,
) -> Tensor:
    """Attention of (batch, position, head, feature), without the heads, or with groups of them before."""
    stand_in_for("xFormers")
    if not is_on_modelled_gpu(query):
        raise DeviceError("xFormers' attention runs only on a GPU; add --gpu CARD or --device cuda")
    if not (attn_bias is None or isinstance(attn_bias, Tensor | AttentionBias)):
        raise UndecidedError(f"xFormers' {type(attn_bias).__name__} is not modelled")
    operands = [_with_one_axis_of_heads(operand) for operand in (query, key, value)]
    mask = attn_bias if isinstance(attn_bias, AttentionBias) else AttentionBias()
    width = query.shape[-1]
    fits_flash = query.element_size() == 2 and width <= 256 and width == value.shape[-1]
    if fits_flash and current_card().capability >= (8, 0) and not isinstance(attn_bias, Tensor):
        lengths = mask.lengths and (max(mask.lengths[0]), max(mask.lengths[1]))
        result, _sums = attend(FlashCall(2, p, scale, mask.is_causal, mask.window, lengths=lengths), *operands)
    else:
        result = _by_efficient_kernel(operands, attn_bias if isinstance(attn_bias, Tensor) else None, mask, p, scale)
    return result.reshape(*query.shape[:-1], value.shape[-1])


def _with_one_axis_of_heads(operand: Tensor) -> Tensor:
    if operand.ndim < 5:
        return operand if operand.ndim == 4 else operand.unsqueeze(2)
    # Keys that a group shares come expanded.
    return operand[:, :, :, 0] if operand.stride(3) == 0 else operand.flatten(2, 3)


def _by_efficient_kernel(
    operands: Sequence[Tensor], bias: Tensor | None, mask: AttentionBias, p: float, scale: float | None
) -> Tensor:
    if mask.lengths is not None:
        current().memory.lacks_values = "xFormers' packed sequences are modelled for memory only"
    query, key, value = (operand.transpose(1, 2) for operand in operands)
    if (repeats := query.shape[1] // key.shape[1]) > 1:
        key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
    bias = bias.unsqueeze(1) if bias is not None and bias.ndim == 3 else bias
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        result = torch.nn.functional.scaled_dot_product_attention(
            query, key, value, bias, p, mask.is_causal, scale=scale
        )
    return result.transpose(1, 2)


def _index_select_cat(sources: Sequence[Tensor], indices: Sequence[Tensor]) -> Tensor:
    return torch.cat([source[index].flatten() for source, index in zip(sources, indices)])


EXPORTS = {
    "__version__": "0.0.32",
    "memory_efficient_attention": memory_efficient_attention,
    "memory_efficient_attention_forward": torch.no_grad()(memory_efficient_attention),
    "unbind": torch.unbind,
    "index_select_cat": _index_select_cat,
    **{
        mask.__name__: mask for mask in (AttentionBias, LowerTriangularMask, BlockDiagonalMask, BlockDiagonalCausalMask)
    },
    "LowerTriangularFromBottomRightMask": LowerTriangularMask,
}
