"""What DeepSpeed reads of the gradients, which are made up: none overflows, and all ranks find the same norm."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ....runtime.patching import replace
from ....tracing.dispatch import current
from ...hooks import when_imported
from ...tensors.blank import blank_tensor

_Function = Callable[..., Any]


def install(is_in_step: Callable[[], bool]) -> None:
    def all_reduce(original: _Function, backend: object, /, tensor: torch.Tensor, *args: Any, **options: Any) -> Any:
        if is_in_step() and tensor.numel() == 1:
            _make_uneventful(tensor.detach())
        return original(backend, tensor, *args, **options)

    when_imported("deepspeed.comm.torch", lambda module: replace(module.TorchBackend, "all_reduce", all_reduce))
    when_imported("deepspeed.runtime.zero.stage_1_and_2", _patch_zero)


def _make_uneventful(number: torch.Tensor) -> None:
    """Set a flag of overflow or a norm. If the ranks' differed, no difference in their collectives could be a fault."""
    if number.dtype is torch.uint8:
        number.zero_()
    elif number.is_floating_point():
        with current().fused():
            number.copy_(blank_tensor(number.shape, number.dtype, number.device))


def _patch_zero(module: Any) -> None:
    # With offloading, each rank asks this of each gradient, and no collective follows.
    replace(module.DeepSpeedZeroOptimizer, "_has_inf_or_nan", _no_overflow)


def _no_overflow(original: _Function, /, *args: Any, **options: Any) -> object:
    """The check runs for the memory that it takes."""
    found = original(*args, **options)
    return found.zero_() if isinstance(found, torch.Tensor) else False
