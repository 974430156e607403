"""`torch.cuda`'s functions that would start a driver, as they act on the modelled card.

Traces and dry runs share them. `card_memory.py` has those for memory, and `streams.py` those for streams.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ...core.cards import Card, chosen_card
from ...core.memory_annotations import CUBLAS, CUDNN
from ...hardware.cards import current_card
from ...runtime.locations import Origin, origin_of_frame
from ...runtime.patching import Patch, caller_of_patch
from ...symbolic import UndecidedError
from ...torch_private import AUTOCAST_UNAVAILABLE, EXCHANGE_DEVICE, GROUP_TENSORS, MAYBE_EXCHANGE_DEVICE
from ..engine.trace_state import trace_state

_AMPERE = 8, 0
# Functions that do nothing here but start CUDA, and those that read a real card's sensors.
_STARTING = ("init", "synchronize", "ipc_collect", "set_sync_debug_mode")
_SENSORS = ("utilization", "memory_usage", "temperature", "power_draw", "clock_rate")
# What the driver's properties have beside those below. A card's description has none of them.
_UNKNOWN_PROPERTIES = (
    *("L2_cache_size", "clock_rate", "memory_clock_rate", "memory_bus_width", "max_threads_per_multi_processor"),
    *("shared_memory_per_multiprocessor", "shared_memory_per_block_optin", "multi_processor_count"),
    "regs_per_multiprocessor",
)


@dataclass(frozen=True, repr=False)
class DeviceProperties:
    """What `torch.cuda.get_device_properties` returns for a modelled card."""

    card: Card
    is_integrated = 0
    is_multi_gpu_board = 0
    pci_bus_id = pci_device_id = pci_domain_id = 0
    warp_size = 32
    max_threads_per_block = 1024
    shared_memory_per_block = 48 << 10
    uuid = "00000000-0000-0000-0000-000000000000"

    @property
    def name(self) -> str:
        return self.card.product

    @property
    def gcnArchName(self) -> str:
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
    """Whether the caller is the user's own code, or a mesh that picks its card. Libraries might keep the answer."""
    caller = caller_of_patch()
    is_own = origin_of_frame(caller) is Origin.USER or caller.f_globals is vars(torch.distributed.device_mesh)
    return is_own and (trace_state().has_gpu or chosen_card() is not None)


def _is_available(original: Callable[[], bool]) -> bool:
    machine = trace_state().machine
    return (original() or _is_shown_the_gpu()) if machine is None else machine.gpu_count() > 0


def _device_count(original: Callable[[], int]) -> int:
    machine = trace_state().machine
    return (original() or int(_is_shown_the_gpu())) if machine is None else machine.gpu_count()


def started_card() -> Card:
    """The card, for a function that starts CUDA on a real machine."""
    if (machine := trace_state().machine) is not None:
        machine.start_cuda()
    return current_card()


def allowed_tf32() -> tuple[str, ...]:
    """The libraries that may compute in TF32. All of PyTorch's ways to allow it show in these two settings."""
    if not hasattr(torch.backends.cudnn, "conv"):
        # Before 2.9 there is one flag for each library.
        flags = {CUBLAS: torch.backends.cuda.matmul.allow_tf32, CUDNN: torch.backends.cudnn.allow_tf32}
        return tuple(library for library, is_allowed in flags.items() if is_allowed)
    settings: dict[str, Any] = {CUBLAS: torch.backends.cuda.matmul, CUDNN: torch.backends.cudnn.conv}
    return tuple(library for library, setting in settings.items() if setting.fp32_precision == "tf32")


def _is_bf16_supported(original: object, including_emulation: bool = True) -> bool:
    """Whether the card has bfloat16. Those before Ampere lack the arithmetic, but can hold such tensors."""
    return started_card().capability >= _AMPERE or including_emulation


def _can_access_peer(original: object, device: Any, peer_device: Any) -> bool:
    """Whether two cards reach each other, which they are taken to if they have a link such as NVLink."""
    own, peer = (name if isinstance(name, int) else torch.device(name).index or 0 for name in (device, peer_device))
    return started_card().link_bandwidth is not None and own != peer


def _of_card(answer: Callable[[Card], object]) -> Callable[..., Any]:
    return lambda original, *_, **__: answer(started_card())


def _always(answer: object) -> Callable[..., Any]:
    return lambda original, *_, **__: answer


def _current_device(original: Callable[[], int]) -> int:
    """A whole script chooses its GPU. A trace is on the first, unless a real one is in use."""
    if (machine := trace_state().machine) is None and torch.cuda.is_initialized():
        return original()
    started_card()
    return 0 if machine is None else machine.current_gpu


def _exchange_device(original: Callable[[int], int], index: int) -> int:
    """Choose a GPU, unless `index` is negative. Return the one that was chosen before."""
    before = _current_device(lambda: original(index))
    if (machine := trace_state().machine) is not None and index >= 0:
        machine.current_gpu = index
    return before


def _set_device(original: object, device: torch.device | str | int) -> None:
    started_card()
    index = device if isinstance(device, int) else torch.device(device).index
    if (machine := trace_state().machine) is not None and index is not None and index >= 0:
        machine.current_gpu = index


def _architectures(original: object) -> list[str]:
    major, minor = current_card().capability
    return [f"sm_{major}{minor}"]


def _group_tensors(original: Callable[..., Any], /, *args: Any) -> dict[tuple[torch.device, torch.dtype], Any]:
    """Name each group by its tensors' device. C++ sees the modelled card as the meta device."""
    return {(group[0][0][0].device, dtype): group for (_, dtype), group in original(*args).items()}


PATCHES = [
    Patch(*GROUP_TENSORS, _group_tensors),
    Patch(torch.cuda, "is_available", _is_available),
    Patch(*AUTOCAST_UNAVAILABLE, _always(False)),
    Patch(torch.cuda, "device_count", _device_count),
    Patch(torch.cuda, "is_bf16_supported", _is_bf16_supported),
    Patch(torch.cuda, "is_tf32_supported", _of_card(lambda card: card.capability >= _AMPERE)),
    Patch(torch.cuda, "get_device_properties", _of_card(DeviceProperties)),
    Patch(torch.cuda, "get_device_name", _of_card(lambda card: card.product)),
    Patch(torch.cuda, "get_device_capability", _of_card(lambda card: card.capability)),
    Patch(torch.cuda, "get_arch_list", _architectures),
    Patch(torch.cuda, "can_device_access_peer", _can_access_peer),
    Patch(torch.cuda, "current_device", _current_device),
    Patch(torch.cuda, "set_device", _set_device),
    *[Patch(torch.cuda, name, _of_card(lambda card: None)) for name in _STARTING],
    *[Patch(torch.cuda, name, _always(0)) for name in _SENSORS],
    *[Patch(torch.cuda.nvtx, name, _always(0)) for name in ("range_push", "range_pop", "mark")],
    Patch(*EXCHANGE_DEVICE, _exchange_device),
    Patch(*MAYBE_EXCHANGE_DEVICE, _exchange_device),
]
