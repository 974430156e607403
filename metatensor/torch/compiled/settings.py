"""What a call of `torch.compile` asks for, and what the modelled card is to Inductor."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

import torch

from ... import torch_private
from ...core.cards import Card
from ...core.memory_annotations import CUBLAS, MemoryAnnotations
from ...hardware.occupancy import multiprocessors, threads_per_multiprocessor
from ..cuda.runtime import allowed_tf32

# These run the operators that eager code runs.
_EAGER_BACKENDS = ("eager", "eager_noexcept", "eager_debug")


class Settings(NamedTuple):
    """The backend's name, and for Inductor the options that `mode` and `options` come to."""

    backend: str
    options: dict[str, Any]

    @classmethod
    def of(cls, callback: object) -> Settings:
        """Read them from what Dynamo would call for each frame."""
        backend = torch_private.backend_of(callback)
        name = getattr(backend, "compiler_name", None) or getattr(backend, "__name__", type(backend).__name__)
        return cls(name, dict(getattr(backend, "config", {})) if name == "inductor" else {})

    @property
    def is_eager(self) -> bool:
        return self.backend in _EAGER_BACKENDS

    @property
    def why_eager(self) -> str | None:
        """Why code that is compiled so cannot be scheduled, if it cannot."""
        if self.backend != "inductor":
            return f"of the backends of torch.compile only Inductor is modelled, and not {self.backend}"
        if not torch_private.CAN_SCHEDULE:
            return f"scheduling compiled code needs PyTorch 2.13 or later, not {torch.__version__}"
        return None

    def by_module(self) -> dict[str, dict[str, Any]]:
        """These options, with the plain ones that the user has changed in the compiler's modules of settings."""
        found = {}
        for name in torch_private.COMPILER_SETTINGS:
            changed = torch_private.changed_settings(sys.modules[name]) if name in sys.modules else {}
            changed |= self.options if name == torch_private.COMPILER_SETTINGS[0] else {}
            found[name] = {key: value for key, value in changed.items() if isinstance(value, int | float | str)}
        return found

    @property
    def has_cuda_graphs(self) -> bool:
        return self._is_on("triton.cudagraphs")

    def _is_on(self, option: str) -> bool:
        return bool(self.by_module()[torch_private.COMPILER_SETTINGS[0]].get(option))

    def state_assumptions(self, memory: MemoryAnnotations, on_card: bool) -> None:
        """Add what a schedule with these settings assumes."""
        release = ".".join(map(str, torch_private.RELEASE))
        memory.assume(
            f"Compiled code is as Inductor {release} schedules it for fixed sizes, once it has been compiled."
        )
        if on_card and self.has_cuda_graphs:
            memory.assume("CUDA graphs allocate in a pool of their own, and copy their inputs there.")
        if on_card and self._is_on("max_autotune"):
            memory.assume(
                "Products and convolutions are those of cuBLAS and cuDNN, though autotuning may choose others."
            )


def properties_of(card: Card) -> dict[str, Any]:
    """What Inductor reads of `torch.cuda.get_device_properties`, and whether products may use TF32."""
    return {
        "name": card.product,
        "gcnArchName": card.product,
        "major": card.capability[0],
        "minor": card.capability[1],
        "total_memory": card.usable_bytes,
        "multi_processor_count": multiprocessors(card),
        "max_threads_per_multi_processor": threads_per_multiprocessor(card),
        "allows_tf32": CUBLAS in allowed_tf32(),
        # CUDA fixes these for all the cards that Triton supports.
        "regs_per_multiprocessor": 65536,
        "max_threads_per_block": 1024,
        "warp_size": 32,
        # An A100's. It only decides which reductions are fused.
        "L2_cache_size": 40 << 20,
    }
