"""Triton where it is not installed, and its driver where there is none. Kernels are defined, and never compiled."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial, update_wrapper
from types import SimpleNamespace
from typing import Any

import torch

from ....core.trees import leaves
from ....hardware.cards import current_card
from ....hardware.occupancy import multiprocessors
from ....runtime.patching import Patch
from ....tracing.dispatch import current
from ....values import transfers
from ...engine.fake_tensor import FakeTensor
from ..launches import launch

_FILLS = (transfers.filled, transfers.ones)
# The KiB of shared memory that one block can have, from CUDA's programming guide. Other capabilities have 99.
_SHARED_KIB = {(7, 0): 96, (7, 5): 64, (8, 0): 163, (9, 0): 227, (10, 0): 227, (10, 3): 227}


def record_launch(*args: Any, **kwargs: Any) -> None:
    """Put a launch with these arguments on the tape. A kernel allocates nothing: it fills its caller's tensors."""
    memory = current().memory
    memory.assume(
        "Triton kernels were not run or checked. Each is taken to fill the tensors that it is given, "
        "in the time that it takes to go over them once."
    )
    memory.lacks_values = "it launches a Triton kernel"
    # A descriptor of tiles has its tensor as its `base`.
    given = [leaf if isinstance(leaf, torch.Tensor) else getattr(leaf, "base", None) for leaf in leaves((args, kwargs))]
    tensors = [tensor for tensor in given if isinstance(tensor, FakeTensor)]
    if tensors:
        written = [tensor for tensor in tensors if _may_be_written(tensor)]
        launch(written, [tensor for tensor in tensors if not _may_be_written(tensor)])


def _may_be_written(tensor: FakeTensor) -> bool:
    """Whether a kernel may fill it. Weights are only read, as are integers with a meaning, such as labels."""
    if tensor.is_floating_point():
        return not isinstance(tensor, torch.nn.Parameter)
    storage = tensor._handle.value.storage
    is_blank = storage.known is None
    return is_blank or any(node.call.operator.values in _FILLS for node in storage.history[-1:])


def next_power_of_2(n: Any) -> Any:
    """The least power of two that is at least `n`. For a free size it is a formula, so that no size is pinned."""
    if not isinstance(n, torch.SymInt):
        return 1 << (int(n) - 1).bit_length() if n > 0 else 0
    return 1 + sum(torch.sym_min((n - 1) // 2**power, 1) * 2**power for power in range(40))


class _Driver:
    """What code asks of `triton.runtime.driver.active`."""

    @property
    def utils(self) -> _Driver:
        return self

    def get_current_target(self) -> Any:
        major, minor = current_card().capability
        return SimpleNamespace(backend="cuda", arch=10 * major + minor, warp_size=32)

    def get_current_device(self) -> int:
        return 0

    def get_active_torch_device(self) -> torch.device:
        return torch.device("cuda", 0)

    def get_device_interface(self) -> Any:
        return torch.cuda

    def get_benchmarker(self) -> None:
        """Before Triton 3.3, `autotune` asks for this as a kernel is defined."""

    def get_device_properties(self, device: object = None) -> dict[str, int]:
        card = current_card()
        shared = _SHARED_KIB.get(card.capability, 99) << 10
        return dict(multiprocessor_count=multiprocessors(card), max_shared_mem=shared, max_num_regs=65536, warpSize=32)


def driver_patches() -> list[Patch]:
    """Give the installed Triton a driver for the modelled card."""
    config = getattr(sys.modules.get("triton.runtime"), "driver", None)
    return [] if config is None else [Patch.fixed(type(config), "active", property(lambda config: _Driver()))]


class JITFunction:
    """A kernel. `kernel[grid](...)` records a launch."""

    def __init__(self, function: Callable[..., Any]) -> None:
        update_wrapper(self, function, updated=())  # type: ignore[arg-type]
        self.fn = function

    def __getitem__(self, grid: object) -> Callable[..., None]:
        return self.run

    def run(self, *args: Any, **kwargs: Any) -> None:
        current().memory.assume("Triton is not installed here, and a model of its launches stands in for it.")
        record_launch(*args, **kwargs)


def jit(function: Callable[..., Any] | None = None, **_: object) -> Any:
    return JITFunction if function is None else JITFunction(function)


def _unchanged(*_: object, **__: object) -> Callable[[Any], Any]:
    """Make a decorator that only chooses a kernel's constants, which decide no tensor."""
    return lambda kernel: kernel


class Config(SimpleNamespace):
    def __init__(self, kwargs: dict[str, Any], num_warps: int = 4, num_stages: int = 3, **others: object) -> None:
        super().__init__(kwargs=kwargs, num_warps=num_warps, num_stages=num_stages, **others)


class TensorDescriptor:
    def __init__(self, base: torch.Tensor, *_: object, **__: object) -> None:
        self.base = base

    @classmethod
    def from_tensor(cls, tensor: torch.Tensor, *_: object, **__: object) -> TensorDescriptor:
        return cls(tensor)


class constexpr(int):
    """An annotation, or a constant that the host's code computes with too."""

    def __new__(cls, value: Any) -> Any:
        return super().__new__(cls, value) if isinstance(value, int) else value

    @property
    def value(self) -> int:
        return int(self)


EXPORTS = {
    "__version__": "3.5.0",
    "jit": jit,
    "JITFunction": JITFunction,
    "Autotuner": JITFunction,
    **dict.fromkeys(["autotune", "heuristics", "set_allocator", "perf_report", "Benchmark"], _unchanged),
    "constexpr_function": partial,
    "Config": Config,
    "TensorDescriptor": TensorDescriptor,
    "constexpr": constexpr,
    "cdiv": lambda dividend, divisor: (dividend + divisor - 1) // divisor,
    "next_power_of_2": next_power_of_2,
    "active": _Driver(),
    "OutOfResources": type("OutOfResources", (Exception,), {}),
}
