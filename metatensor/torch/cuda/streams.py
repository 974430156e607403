"""CUDA's streams and events for a modelled GPU.

A trace runs each operator to its end before the next, in the order of the calls. So there is never anything to wait
for. A stream is an identity that code can hold, compare and make current, and the allocator keeps pools for each.
"""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from weakref import WeakKeyDictionary

import torch

from ...runtime.errors import ArgumentError
from ...runtime.patching import Patch, instead
from ...tracing.dispatch import Recorder, current
from ..engine.trace_state import trace_state

DeviceLike = torch.device | str | int | None
# The number of CUDA among c10's device types.
_CUDA = 1
_CudaStream, _CudaEvent, _AnyStream, _AnyEvent = torch.cuda.Stream, torch.cuda.Event, torch.Stream, torch.Event
_identities = itertools.count(1)
# For each trace, the streams that were made current, by the index of their GPU.
_current: WeakKeyDictionary[Recorder, dict[int, Stream]] = WeakKeyDictionary()
# For each trace, a number for each stream's identity, so that equal traces give equal graphs.
_numbers: WeakKeyDictionary[Recorder, dict[int, int]] = WeakKeyDictionary()


def _index_of(device: DeviceLike) -> int:
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return torch.cuda.current_device() if index is None else index


class Stream(torch.Stream):
    """A stream of a modelled GPU. PyTorch's base class holds its identity, so operators take it as an argument."""

    priority = 0

    def __new__(cls, device: DeviceLike = None, priority: int = 0, **identity: int) -> Stream:
        identity = identity or {"stream_id": next(_identities), "device_index": _index_of(device), "device_type": _CUDA}
        made: Stream = _AnyStream.__new__(cls, **identity)
        made.priority, made._covered = priority, []
        return made

    def __init__(self, *_: object, **__: object) -> None:
        # The streams that were current where this one was entered.
        self._covered: list[Stream]

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Pass for CUDA's stream in `isinstance`. This class cannot derive from that one, which starts a driver."""
        return _CudaStream

    @property
    def cuda_stream(self) -> int:
        return self.stream_id

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass

    def wait_event(self, event: object) -> None:
        pass

    def wait_stream(self, stream: object) -> None:
        pass

    def is_capturing(self) -> bool:
        return False

    def record_event(self, event: Any = None) -> Any:
        event = event or Event()
        event.record(self)
        return event

    def __enter__(self) -> Stream:
        self._covered.append(current_stream(self.device_index))
        set_stream(self)
        return self

    def __exit__(self, *_: object) -> None:
        set_stream(self._covered.pop())


class Event:
    """An event of a modelled GPU. It has happened as soon as it is recorded."""

    def __init__(self, enable_timing: bool = False, *_: object, **__: object) -> None:
        self.enable_timing = enable_timing
        self.device: torch.device | None = None
        self._recorded_at: float | None = None

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Pass for CUDA's event in `isinstance`, as `Stream` does for its class."""
        return _CudaEvent

    def record(self, stream: Stream | None = None) -> None:
        self.device, self._recorded_at = (stream or current_stream()).device, time.perf_counter()

    def wait(self, stream: object = None) -> None:
        pass

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass

    def elapsed_time(self, end_event: Event) -> float:
        """The milliseconds that tracing took, which is what the host's clocks give in a trace too."""
        if not (self.enable_timing and end_event.enable_timing):
            raise ArgumentError("the time between two events needs enable_timing=True on both")
        if self._recorded_at is None or end_event._recorded_at is None:
            raise ArgumentError("the time between two events is known only once both were recorded")
        current().memory.assume("times between CUDA events are those of the trace, not of a GPU")
        return (end_event._recorded_at - self._recorded_at) * 1000


def default_stream(device: DeviceLike = None) -> Stream:
    """The stream that a GPU starts with."""
    return Stream(stream_id=0, device_index=_index_of(device), device_type=_CUDA)


def current_stream(device: DeviceLike = None) -> Stream:
    """The stream that this trace last made current on a GPU."""
    return _current.get(current(), {}).get(_index_of(device)) or default_stream(device)


def is_on_side_stream() -> bool:
    """Whether work that is issued now could run beside that of the default stream."""
    return current_stream() != default_stream()


def set_stream(stream: Stream | None) -> None:
    """Make a stream the current one of its GPU."""
    if stream is None:
        return
    recorder = current()
    _current.setdefault(recorder, {})[stream.device_index] = stream
    if recorder.tape is not None:
        numbers = _numbers.setdefault(recorder, {0: 0})
        number = numbers.setdefault(stream.stream_id, len(numbers))
        recorder.context = recorder.context.with_stream(f"cuda:{stream.device_index}", number)


def _using(stream: Stream | None) -> AbstractContextManager[object]:
    return nullcontext() if stream is None else stream


def _means_a_gpu(device: DeviceLike) -> bool:
    """Whether a device argument means a GPU. Without a type, it means the accelerator that the model is on."""
    if device is None or isinstance(device, int):
        return trace_state().has_gpu or torch.cuda.is_available()
    return torch.device(device).type == "cuda"


def _for_any_device(real: type, modelled: type, make: Callable[..., object]) -> type:
    """What takes the place of `torch.Stream` or `torch.Event`, which are written in C and cannot be patched."""

    class Either(type):
        def __call__(cls, /, *args: Any, **kwargs: Any) -> object:
            if cls is not replacement:
                return super().__call__(*args, **kwargs)
            device = args[0] if args else kwargs.get("device")
            if current().decider.records and "stream_id" not in kwargs and len(args) < 3 and _means_a_gpu(device):
                return make(*args, **kwargs)
            return real(*args, **kwargs)

        def __subclasscheck__(cls, subclass: type) -> bool:
            return issubclass(subclass, (real, modelled)) if cls is replacement else super().__subclasscheck__(subclass)

        def __instancecheck__(cls, instance: object) -> bool:
            return issubclass(type(instance), cls)

    replacement = Either(real.__name__, (real,), {"__module__": real.__module__})
    return replacement


PATCHES = [
    Patch.fixed(torch, "Stream", _for_any_device(_AnyStream, Stream, Stream)),
    Patch.fixed(torch, "Event", _for_any_device(_AnyEvent, Event, lambda device=None, **options: Event(**options))),
    Patch(_CudaStream, "__new__", lambda original, cls, *args, **kwargs: Stream(*args, **kwargs)),
    Patch(_CudaEvent, "__new__", lambda original, cls, *args, **kwargs: Event(*args, **kwargs)),
    Patch(torch.cuda, "current_stream", instead(current_stream)),
    Patch(torch.cuda, "default_stream", instead(default_stream)),
    Patch(torch.cuda, "set_stream", instead(set_stream)),
    Patch(torch.cuda, "stream", instead(_using)),
    Patch(torch.cuda, "is_current_stream_capturing", lambda original: False),
    Patch(torch.accelerator, "current_stream", instead(current_stream)),
    Patch(torch.accelerator, "set_stream", instead(set_stream)),
]
