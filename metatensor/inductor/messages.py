"""What the two processes tell each other. All of it is JSON, in which these tuples are lists."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..runtime.disk_cache import DiskCache

# The answers, by their requests and by the versions of all that made them.
SCHEDULES = DiskCache("schedules", most_bytes=32 << 20)
# An argument that JSON lacks is a dict with one of these keys. TORCH names a dtype, a layout or a memory format.
TENSOR, TORCH, DEVICE, COMPLEX = "tensor", "torch", "device", "complex"
# An operand whose value decides nothing of the schedule, such as the count that a loss is divided by.
NUMBER = "number"
# What checkpointing says of a call's results.
RECOMPUTE, SAVE = "PREFER_RECOMPUTE", "MUST_SAVE"
# The kinds of events.
ALLOCATE, FUSED, LIBRARY, OPAQUE, FREE = "allocate", "fused", "library", "opaque", "free"


class Tensor(NamedTuple):
    """A layout. In a schedule it lies over the buffer with this number."""

    shape: Sequence[int]
    strides: Sequence[int]
    offset: int
    dtype: str
    buffer: int = -1


class Operation(NamedTuple):
    """One call in a region. Its tensors are numbered, and an argument that is one is `{TENSOR: number}`.

    A call that Inductor cannot look into has no name. Its `args` are the tensors that it only reads, those that it
    writes to, and the layouts of its results.
    """

    name: str | None
    args: Sequence[Any]
    kwargs: dict[str, Any]
    results: Sequence[int]
    # Which checkpoint it lies in, and RECOMPUTE or SAVE.
    checkpoint: tuple[int, str] | None


class Region(NamedTuple):
    """Straight-line code with its backward pass, and what to compile it for."""

    # The layouts of the tensors that it finds, by their numbers, and which of those are weights.
    inputs: Sequence[tuple[int, Tensor]]
    weights: Sequence[int]
    forward: Sequence[Operation]
    outputs: Sequence[int]
    # For each output, the number of the gradient that it gets, if it gets one.
    tangents: Sequence[int | None]
    backward: Sequence[Operation]
    gradients: Sequence[tuple[int, Tensor]]
    # What `torch.cuda.get_device_properties` gives, or None for the CPU.
    card: dict[str, Any] | None
    # Settings that differ from the defaults, by the name of their module.
    settings: dict[str, dict[str, Any]]


class Event(NamedTuple):
    """One thing that the compiled code does."""

    kind: str
    # The position of the operation that it is for, where those of the backward pass follow the forward ones.
    origin: int
    # ALLOCATE and FREE: the buffer's number. FUSED: pairs of a buffer's number and the bytes that are moved.
    # LIBRARY: ATen's operator, args and kwargs. OPAQUE: the tensors that are read, and those that are written to.
    details: Any
    results: Sequence[Tensor] = ()


class Schedule(NamedTuple):
    """What the compiled code does in each pass. The first buffers are the inputs', in order."""

    buffer_bytes: Sequence[int]
    forward: Sequence[Event]
    outputs: Sequence[Tensor]
    # The buffers that the forward pass keeps for the backward one.
    saved: Sequence[int]
    # The buffers of the gradients that outputs get.
    tangents: Sequence[int]
    backward: Sequence[Event]
    gradients: Sequence[Tensor]
