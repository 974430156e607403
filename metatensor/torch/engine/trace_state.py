"""What the PyTorch front end keeps for the length of one trace or `fake_mode` block."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch

from ...core.devices import Device
from ...core.layout import Layout
from ...core.tape import Call, Handle, Storage
from ...hardware.allocator import Allocator
from ...tracing.dispatch import Recorder, current
from .generators import OwnGenerators
from .shared_memory import SharedMemory


class TraceObserver(Protocol):
    """Hears of what the traced function does besides calling operators on its arguments."""

    def on_real_tensor(self, real: torch.Tensor) -> None:
        """An operator met a real tensor, such as one that the function closes over."""

    def on_parameter(self, parameter: torch.Tensor) -> None:
        """A fake parameter was made, or was given a new storage."""

    def on_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        """An optimizer is about to take a step."""

    def on_backward_end(self) -> None:
        """A backward pass has ended."""


class Machine(Protocol):
    """The machine that a whole script sees, whose sizes are all plain numbers."""

    gpu_count: Callable[[], int]
    # The index of the GPU that "cuda" stands for.
    current_gpu: int

    def has_started_cuda(self) -> bool:
        """Whether the script has started the driver, or has put a tensor on a card."""

    def require_gpu(self, device: Device) -> None:
        """Raise `DeviceError` if the machine has no such GPU."""

    def start_cuda(self) -> None:
        """The script does something that starts the driver."""

    def add_to_first_settings(self, text: str) -> bool:
        """Take settings for the allocator, unless CUDA has started. Return whether they were taken."""

    def allocator(self) -> Allocator:
        """The first card's, after all calls so far."""


class CachedCast(NamedTuple):
    """A weight in autocast's dtype. The weight is kept so that its `id` stays its own."""

    weight: torch.Tensor
    cast: torch.Tensor


@dataclass(slots=True)
class TraceState:
    """The front end's share of a recorder's state."""

    observer: TraceObserver | None = None
    # Only a dry run has one.
    machine: Machine | None = None
    # Whether an input or a weight is on a modelled GPU.
    has_gpu: bool = False
    # The fake storage for each real storage met so far, by PyTorch's identity of it, so that real views stay views.
    real_storages: dict[int, Handle] = field(default_factory=dict)
    # Makes those fake tensors instead, where real tensors come and go during the trace, as a script's batches do.
    fake_of: Callable[[torch.Tensor], torch.Tensor] | None = None
    # The tensors whose memory is a NumPy array's too.
    shared: list[SharedMemory] = field(default_factory=list)
    generators: OwnGenerators = field(default_factory=OwnGenerators)
    # CUDA's autocast casts each weight once for a block. By the weight's `id`.
    autocast_cache: dict[int, CachedCast] = field(default_factory=dict)
    # The order of attention's kernels, as values of `SDPBackend`, once `sdpa_kernel` has set one.
    attention_priorities: list[int] | None = None
    # The present size in bytes of each storage that was resized, as FSDP does to free gathered weights.
    resized: dict[Storage, int] = field(default_factory=dict)
    # The names of the process groups that have sent from a GPU.
    communicators: set[str] = field(default_factory=set)
    # Hears of each `CollectiveCall`.
    on_collective: Callable[[Any], None] | None = None
    # How DTensor chose to shard each distinct call.
    shardings: dict[object, object] = field(default_factory=dict)
    # How to repeat each distinct call of a linear layer.
    shortcuts: dict[object, object] = field(default_factory=dict)
    # Each TorchScript function that was called, with its `Interpreted` form, by its `id`.
    interpreted: dict[int, tuple[object, Any]] = field(default_factory=dict)
    # What TorchScript code has stored in objects that the trace must not change, by object and name.
    script_attributes: dict[tuple[object, str], object] = field(default_factory=dict)
    # The positions on the tape at which each optimizer's steps ended, by its `id`.
    step_ends: dict[int, list[int]] = field(default_factory=dict)
    # The `Regions` of each thread that has run compiled code, by its identifier.
    regions: dict[int, Any] = field(default_factory=dict)
    # The distinct calls of Inductor's schedules, and the storages that CUDA graphs have allocated.
    compiled_calls: dict[object, Call] = field(default_factory=dict)
    graph_pool: set[Storage] = field(default_factory=set)
    # The means of the tables in block masks of `flex_attention`, or None where data decides them.
    mask_means: dict[tuple[Storage, Layout], float | None] = field(default_factory=dict)


def trace_state(recorder: Recorder | None = None) -> TraceState:
    """The state that goes with a recorder, by default the current one. It is made on first use."""
    recorder = recorder or current()
    state = recorder.frontend_state
    if not isinstance(state, TraceState):
        state = recorder.frontend_state = TraceState()
    return state


def end_step(optimizer: torch.optim.Optimizer) -> None:
    """Note that an optimizer has taken a step. The steady step lies between the last two of the slowest optimizer."""
    recorder = current()
    if recorder.tape is None:
        return
    step_ends = trace_state(recorder).step_ends
    own = step_ends.setdefault(id(optimizer), [])
    if own and not any(node.context.in_backward for node in recorder.tape[own[-1] :]):
        # No backward pass lies between: a subclass's `step` has called that of its base.
        own.pop()
    own.append(len(recorder.tape))
    recorder.set_steady_step(*latest_step(recorder))


def latest_step(recorder: Recorder) -> tuple[int, int]:
    """Where on the tape the last whole step of the slowest optimizer begins and ends."""
    periods = [(ends[-2], ends[-1]) for ends in trace_state(recorder).step_ends.values() if len(ends) > 1]
    return max(periods, key=lambda period: period[1] - period[0], default=(0, 0))


def cross_backward(recorder: Recorder) -> None:
    """Note that a backward pass has begun or ended."""
    recorder.cross_backward()
    observer = trace_state(recorder).observer
    if observer is not None and not recorder.in_backward:
        observer.on_backward_end()
