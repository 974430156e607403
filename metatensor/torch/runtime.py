"""`torch.cuda`'s functions that would start a driver, as they act on one modelled GPU with one stream."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch

from ..core.dispatch import current

# Ampere, as for the choice of attention kernel.
_CAPABILITY = 8, 0


def _is_available(original: Callable[[], bool]) -> bool:
    """True in the user's own files if the model is on a GPU. A library might keep the answer for good."""
    is_library = "-packages" in sys._getframe(2).f_code.co_filename
    return original() or (not is_library and current().has_gpu)


def _always(answer: Any) -> Callable[..., Any]:
    return lambda original, *_, **__: answer


def _unless_started(answer: Any) -> Callable[..., Any]:
    """The answer, unless a real GPU is in use."""
    return lambda original, *args, **kwargs: original(*args, **kwargs) if torch.cuda.is_initialized() else answer


REPLACEMENTS: list[tuple[Any, str, Callable[..., Any]]] = [
    (torch.cuda, "is_available", _is_available),
    (torch.cuda, "is_bf16_supported", _always(True)),
    (torch.cuda, "get_device_capability", _always(_CAPABILITY)),
    (torch.cuda, "synchronize", _always(None)),
    (torch.cuda, "get_rng_state", _unless_started(None)),
    (torch.cuda, "set_rng_state", _unless_started(None)),
    *[
        (torch.cuda, name, _unless_started(0))
        for name in ("current_device", "_exchange_device", "_maybe_exchange_device")
    ],
]
