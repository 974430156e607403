"""`torch.cuda`'s functions that would start a driver, as they act on the modelled card."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ..core.cards import Card, chosen_card
from ..core.dispatch import current
from ..core.locations import Origin, origin_of_frame
from ..hardware.cards import current_card
from ..symbolic import UndecidedError
from ..torch_private import EXCHANGE_DEVICE, MAYBE_EXCHANGE_DEVICE
from .overrides import Replacement
from .trace_state import trace_state

# What the driver's properties have beside those below. A card's description has none of them.
_UNKNOWN_PROPERTIES = (
    *("L2_cache_size", "clock_rate", "memory_clock_rate", "memory_bus_width", "max_threads_per_multi_processor"),
    *("shared_memory_per_multiprocessor", "shared_memory_per_block_optin", "multi_processor_count"),
)


@dataclass(frozen=True, repr=False)
class DeviceProperties:
    """What `torch.cuda.get_device_properties` returns for a modelled card."""

    card: Card
    is_integrated = 0
    is_multi_gpu_board = 0
    warp_size = 32
    shared_memory_per_block = 48 << 10
    uuid = "00000000-0000-0000-0000-000000000000"

    @property
    def name(self) -> str:
        return self.card.product

    @property
    def major(self) -> int:
        return self.card.capability[0]

    @property
    def minor(self) -> int:
        return self.card.capability[1]

    @property
    def total_memory(self) -> int:
        return self.card.usable_bytes

    def __getattr__(self, name: str) -> Any:
        if name == "multi_processor_count" and self.card.multiprocessors is not None:
            return self.card.multiprocessors
        if name in _UNKNOWN_PROPERTIES:
            raise UndecidedError(f"this code asks for the GPU's {name}, which is not known for {self.card.name}")
        raise AttributeError(f"a GPU's properties have no attribute {name!r}")

    def __repr__(self) -> str:
        return (
            f"DeviceProperties(name={self.name!r}, major={self.major}, minor={self.minor}, "
            f"total_memory={self.total_memory >> 20}MB)"
        )


def _is_shown_the_gpu() -> bool:
    """Only the user's own files are, since a library might keep the answer for good."""
    # Above this frame are the replacement, and the function that stands in the original's place.
    is_own = origin_of_frame(sys._getframe(3)) is Origin.USER
    return is_own and (trace_state().has_gpu or chosen_card() is not None)


def _is_available(original: Callable[[], bool]) -> bool:
    return original() or _is_shown_the_gpu()


def _device_count(original: Callable[[], int]) -> int:
    return original() or int(_is_shown_the_gpu())


def _is_bf16_supported(original: object, including_emulation: bool = True) -> bool:
    """Cards before Ampere have no bfloat16 arithmetic, but can hold such tensors."""
    return including_emulation or current_card().capability >= (8, 0)


def _mem_get_info(original: object, device: object = None) -> tuple[int, int]:
    """Free and total bytes. A trace's sizes may be symbols, so what it holds by now has no number."""
    total = current_card().usable_bytes
    if current().tape is not None:
        current().memory.assume("torch.cuda.mem_get_info reports the whole card as free")
    return total, total


def _always(answer: object) -> Callable[..., Any]:
    return lambda original, *_, **__: answer


def _unless_started(answer: object) -> Callable[..., Any]:
    """The answer, unless a real GPU is in use."""
    return lambda original, *args, **kwargs: original(*args, **kwargs) if torch.cuda.is_initialized() else answer


REPLACEMENTS = [
    Replacement(torch.cuda, "is_available", _is_available),
    Replacement(torch.cuda, "device_count", _device_count),
    Replacement(torch.cuda, "is_bf16_supported", _is_bf16_supported),
    Replacement(torch.cuda, "get_device_properties", lambda original, *_, **__: DeviceProperties(current_card())),
    Replacement(torch.cuda, "get_device_name", lambda original, *_, **__: current_card().product),
    Replacement(torch.cuda, "get_device_capability", lambda original, *_, **__: current_card().capability),
    Replacement(torch.cuda, "mem_get_info", _mem_get_info),
    Replacement(torch.cuda, "synchronize", _always(None)),
    Replacement(torch.cuda, "current_device", _unless_started(0)),
    Replacement(*EXCHANGE_DEVICE, _unless_started(0)),
    Replacement(*MAYBE_EXCHANGE_DEVICE, _unless_started(0)),
]
