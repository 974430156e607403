"""`torch.cuda`'s and `torch.accelerator`'s functions for memory, as they act on the modelled allocator."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable

import torch

from ...core.memory_annotations import AllocatorCall
from ...hardware.allocator import Allocator
from ...hardware.allocator_settings import AllocatorSettings, settings_of
from ...runtime.patching import Patch, instead
from ...torch_private import SET_ALLOCATOR_SETTINGS
from ...tracing.dispatch import current
from ..engine.trace_state import trace_state
from .runtime import started_card


def _allocator() -> Allocator:
    """The allocator that runs along with a script, or for a trace, whose sizes may be symbols, one with settings."""
    if (machine := trace_state().machine) is not None:
        return machine.allocator()
    allocator = Allocator(settings_of(None))
    for call in current().memory.allocator_calls:
        allocator.apply(call)
    return allocator


def _allocator_for_figures() -> Allocator:
    if trace_state().machine is None and current().tape is not None and trace_state().has_gpu:
        current().memory.assume("torch.cuda's figures for memory report the whole card as free.")
    return _allocator()


def _tell(fraction: float | None = None, settings: str | None = None) -> None:
    """Put a call of the allocator beside the tape."""
    recorder = current()
    if recorder.tape is not None:
        recorder.memory.allocator_calls.append(AllocatorCall(recorder.last_node, fraction, settings))


def _free_and_total(*_: object, **__: object) -> tuple[int, int]:
    total, allocator = started_card().usable_bytes, _allocator_for_figures()
    return int(max(min(allocator.room, total) - allocator.reserved, 0)), total


def _statistics(*_: object, **__: object) -> dict[str, int]:
    """The allocator's statistics, which `memory_allocated` and its kin read. What is not modelled is 0."""
    allocator, counts = _allocator_for_figures(), defaultdict[str, int](int)
    for name in "allocated", "active", "requested":
        counts[f"{name}_bytes.all.current"] = allocator.allocated
        counts[f"{name}_bytes.all.peak"] = allocator.most_allocated
    counts["reserved_bytes.all.current"] = allocator.reserved
    counts["reserved_bytes.all.peak"] = allocator.most_reserved
    counts["num_alloc_retries"] = allocator.retries
    return counts


def _summary(*_: object, **__: object) -> str:
    return "\n".join(f"{name}: {count:,} (modelled)" for name, count in _statistics().items())


def _set_fraction(fraction: float, device: object = None) -> None:
    started_card()
    if not isinstance(fraction, float):
        raise TypeError(f"a memory fraction must be a float, not {fraction!r}")
    if not 0 <= fraction <= 1:
        raise ValueError(f"a memory fraction must lie from 0 to 1, not {fraction}")
    _tell(fraction=fraction)


def _get_fraction(device: object = None) -> float:
    started_card()
    return _allocator().settings.fraction


def _set_settings(original: object, text: str) -> None:
    _allocator().settings.updated(text)
    machine = trace_state().machine
    if machine is None or not machine.add_to_first_settings(text):
        _tell(settings=text)


_FUNCTIONS: dict[str, Callable[..., object]] = {
    "memory_stats": _statistics,
    "memory_summary": _summary,
    "mem_get_info": _free_and_total,
    "get_memory_info": _free_and_total,
    "empty_cache": lambda: _tell(),
    "reset_peak_memory_stats": lambda *_, **__: _allocator().reset_peaks(),
    "reset_accumulated_memory_stats": lambda *_, **__: None,
    "set_per_process_memory_fraction": _set_fraction,
    "get_per_process_memory_fraction": _get_fraction,
    "get_allocator_backend": lambda: AllocatorSettings.backend,
    "memory_snapshot": lambda *_, **__: [],
}


# There is one card's worth of figures, whichever card is named.
PATCHES = [
    Patch(*SET_ALLOCATOR_SETTINGS, _set_settings),
    *[
        Patch(owner, name, replacement)
        for name, replacement in zip(_FUNCTIONS, map(instead, _FUNCTIONS.values()))
        for owner in (
            torch.cuda,
            torch.cuda.memory,
            torch.accelerator,
            getattr(torch.accelerator, "memory", torch.accelerator),
        )
        if name in vars(owner)
    ],
]
