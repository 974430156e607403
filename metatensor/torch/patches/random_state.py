"""PyTorch's global generators during a trace. Saving, restoring and seeding them become calls that a run repeats.

That is how checkpointing gives a recomputed dropout the mask that it had in the forward pass. The real generators are
left alone.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ...runtime.patching import Patch
from ...tracing.dispatch import current
from ..engine.fake_tensor import ADAPTER
from ..engine.generators import CPU, record, saved_state

_GPU = torch.device("cuda", 0)


def _is_tracing() -> bool:
    return current().tape is not None


class _DefaultGenerator:
    """Takes the place of the generator that `torch.random`'s functions use, under whatever name they were imported."""

    def __init__(self, real: torch.Generator) -> None:
        self._real = real

    def get_state(self) -> torch.Tensor:
        return saved_state(ADAPTER) if _is_tracing() else self._real.get_state()

    def set_state(self, state: torch.Tensor) -> torch.Generator:
        if not _is_tracing():
            return self._real.set_state(state)
        record(ADAPTER, "_set_random_state", state, CPU)
        return self._real

    def manual_seed(self, seed: int) -> torch.Generator:
        if not _is_tracing():
            return self._real.manual_seed(seed)
        record(ADAPTER, "_manual_seed", seed, CPU)
        return self._real

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)


def _get_gpu_state(original: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> torch.Tensor | None:
    if _is_tracing():
        return saved_state(ADAPTER)
    return original(*args, **kwargs) if torch.cuda.is_initialized() else None


def _set_gpu_state(original: Callable[..., None], new_state: torch.Tensor, *args: Any, **kwargs: Any) -> None:
    if _is_tracing():
        record(ADAPTER, "_set_random_state", new_state, _GPU)
    elif torch.cuda.is_initialized():
        original(new_state, *args, **kwargs)


def _seed_gpu(original: Callable[[int], None], seed: int) -> None:
    if _is_tracing():
        record(ADAPTER, "_manual_seed", seed, _GPU)
    else:
        original(seed)


PATCHES = [
    Patch.made_by(torch.random, "default_generator", _DefaultGenerator),
    Patch(torch.cuda, "get_rng_state", _get_gpu_state),
    Patch(torch.cuda, "set_rng_state", _set_gpu_state),
    Patch(torch.cuda, "manual_seed", _seed_gpu),
    Patch(torch.cuda, "manual_seed_all", _seed_gpu),
]
