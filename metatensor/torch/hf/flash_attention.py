"""transformers' `flash_attention_2` without the flash-attn package.

PyTorch's flash kernel is a copy of that package's and allocates the same, so it stands in for the package's two
functions. transformers' own code around them runs as ever: it makes no matrix of masks, and takes padding out.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ... import torch_private, transformers_private
from ...hardware.cards import current_card
from ...runtime.errors import DeviceError, DTypeError, ShapeError
from ...runtime.patching import Patch
from ...symbolic import UndecidedError
from ...tracing.dispatch import current
from ..engine.conversion import is_on_modelled_gpu

LIBRARY = "transformers.modeling_utils"
NAME = "flash_attention_2"
_UTILITIES = "transformers.modeling_flash_attention_utils"
_NO_WINDOW = (-1, -1)
_WIDEST_HEAD = 256


def patches() -> list[Patch]:
    """Patch the check that the package is installed, and its import."""
    model_class = sys.modules[LIBRARY].PreTrainedModel
    if transformers_private.is_before(4, 54):
        return [Patch(model_class, transformers_private.ENABLE_FLASH, _refuse)]
    check = Patch(model_class, transformers_private.CHECK_ATTENTION, _accept)
    if transformers_private.is_before(4, 56):
        return [check]
    return [check, Patch(sys.modules[_UTILITIES], "lazy_import_flash_attention", _functions)]


def _refuse(*_: object, **__: object) -> None:
    version = transformers_private.version()
    raise UndecidedError(f"{NAME} is modelled from transformers 4.56 on, and this is {version}; sdpa is modelled")


def _accept(
    original: Callable[..., str], model: Any, attn_implementation: str | None, *args: Any, **kwargs: Any
) -> str:
    if attn_implementation != NAME or not getattr(model, transformers_private.SUPPORTS_FLASH):
        return original(model, attn_implementation, *args, **kwargs)
    if transformers_private.is_before(4, 56):
        _refuse()
    usable = getattr(model, transformers_private.USABLE_FLASH_KERNELS, None) or [NAME]
    if NAME not in usable:
        raise ValueError(f"{type(model).__name__} cannot use {NAME}, and {', '.join(usable)} is not modelled")
    return NAME


def _functions(original: Callable[..., Any], implementation: str | None, *args: Any, **kwargs: Any) -> Any:
    """What transformers imports: the kernels, its helpers for padding, and what translates its keywords."""
    # Older models name no implementation, and mean the one that was imported last.
    if implementation not in (NAME, None):
        return original(implementation, *args, **kwargs)
    library = sys.modules[_UTILITIES]
    padding = getattr(library, transformers_private.PAD), getattr(library, transformers_private.UNPAD)
    keywords = getattr(library, transformers_private.TRANSLATE_KEYWORDS)(_packed)
    if hasattr(library, transformers_private.CACHED_FLASH_KERNEL):
        return (_batched, _packed, None, *padding), (keywords, dict)
    return (_batched, _packed, *padding), keywords


def _batched(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = _NO_WINDOW,
    softcap: float = 0.0,
    deterministic: bool = False,
) -> Tensor:
    """`flash_attn_func`, of (batch, position, head, feature)."""
    # Its causal mask ends at the last key, so one query sees all keys.
    causal = bool(causal) and bool(q.shape[1] > 1)
    is_plain = window_size == _NO_WINDOW and not softcap and (not causal or bool(q.shape[1] == k.shape[1]))
    return _attend(q, k, v, dropout_p, softmax_scale, causal, is_plain)


def _packed(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = _NO_WINDOW,
    softcap: float = 0.0,
    deterministic: bool = False,
) -> Tensor:
    """`flash_attn_varlen_func`, of (position, head, feature). It allocates as for one long sequence."""
    return _attend(q[None], k[None], v[None], dropout_p, softmax_scale, bool(causal), is_plain=False).squeeze(0)


def _attend(
    q: Tensor, k: Tensor, v: Tensor, dropout: float, scale: float | None, causal: bool, is_plain: bool
) -> Tensor:
    _require_kernel(q, k, v)
    current().memory.assume(f"{NAME} is modelled by PyTorch's own copy of that kernel, without the flash-attn package.")
    if not is_plain:
        current().memory.lacks_values = (
            f"the windows, caps and packed sequences of {NAME} are modelled for memory only; trace it with sdpa"
        )
    width = q.shape[-1]
    operands = [each if each.stride(-1) == 1 else each.contiguous() for each in (q, k, v)]
    if width % 8:
        operands = [torch.nn.functional.pad(each, (0, -width % 8)) for each in operands]
    by_head = [each.transpose(1, 2) for each in operands]
    scale = width**-0.5 if scale is None else scale
    result: Tensor = torch_private.flash_attention(*by_head, dropout, causal, scale=scale)[0].transpose(1, 2)
    return result[..., :width] if width % 8 else result


def _require_kernel(q: Tensor, k: Tensor, v: Tensor) -> None:
    card = current_card()
    if not is_on_modelled_gpu(q):
        raise DeviceError(f"{NAME} runs only on a GPU; add --gpu CARD or --device cuda")
    if card.capability < (8, 0):
        major, minor = card.capability
        raise DeviceError(f"{NAME} needs Ampere (compute capability 8.0) or later, but {card.name} has {major}.{minor}")
    dtypes = sorted({str(each.dtype).removeprefix("torch.") for each in (q, k, v)})
    if dtypes not in (["float16"], ["bfloat16"]):
        raise DTypeError(
            f"{NAME} takes float16 or bfloat16, not {' and '.join(dtypes)}; choose one with --dtype or --autocast"
        )
    if q.shape[-1] > _WIDEST_HEAD:
        raise ShapeError(f"{NAME} takes heads of up to {_WIDEST_HEAD} features, not {q.shape[-1]}")
