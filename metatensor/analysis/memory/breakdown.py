"""What a peak consists of."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from ...core.memory_annotations import KINDS, Overhead
from ...graph.graph import Graph
from ...hardware.allocator import Allocator, AllocatorPeaks
from ...hardware.overheads import allocator_for, bytes_beside_allocator, cublas_overhead, overheads_beside_allocator
from ...runtime.locations import SourceLocation
from ...symbolic import Size, Substitution
from .caches import TokenBytes, token_bytes
from .device_buffers import DeviceBuffers
from .estimate import Peak
from .lifetimes import Buffer


class LiveTensor(NamedTuple):
    """A tensor, or a kernel's scratch, that is alive at the peak."""

    nbytes: int
    kind: str
    description: str
    place: SourceLocation


_Sized = tuple[Buffer, int]


class _OutOfMemory(Exception):
    """Ends a replay at the first request that the card cannot serve."""


def _stop_replay(nbytes: int) -> None:
    raise _OutOfMemory


class MemoryAtSizes:
    """`peak` is the most bytes that live tensors take at once on `device`. The rest is worked out on first use.

    With several GPUs, `device` is the fullest. Where values decide some sizes, `peak_range` has the least and the most,
    and all else is for the most.
    """

    def __init__(self, peak: Peak) -> None:
        self._graph, self._buffers, self._at_sizes = peak.path.graph, peak.path.buffers, Substitution(peak.sizes)
        self._devices, self.device = peak.path.devices, peak.path.fullest_device(peak.sizes)
        self.peak_range, self.peak = (peak.least, peak.most), peak.most
        self.sizes = {name: peak.sizes[name] for name in self._graph.size_names}
        self._path, self._why_eager = peak.path, peak.why_eager
        self._allocators: dict[tuple[str, bool], Allocator] = {}

    @property
    def is_compiled(self) -> bool:
        """Whether Inductor's schedules are behind the figures, for all the compiled code or for a part."""
        return self._graph.memory.compiled_regions > 0

    @property
    def left_eager(self) -> str | None:
        """If code under `torch.compile` is sized as eager code, a clause that says so and why. Otherwise None."""
        reason = self._why_eager or self._graph.memory.left_eager
        if reason is None:
            return None
        return f"the figure is {'in part ' if self.is_compiled else ''}eager's, because {reason}"

    @cached_property
    def timeline(self) -> list[int]:
        """The live bytes during each operator."""
        return self.timeline_on(self.device)

    def timeline_on(self, device: str) -> list[int]:
        """The live bytes on one device, such as "cpu" or "cuda:0", during each operator."""
        return self._live_bytes(self._on(device))

    @cached_property
    def timeline_by_kind(self) -> dict[str, list[int]]:
        """`timeline` for each kind of memory."""
        own = list(self._on(self.device))
        return {kind: self._live_bytes((each, nbytes) for each, nbytes in own if each.kind == kind) for kind in KINDS}

    @cached_property
    def step(self) -> int:
        """The position of the operator during which the peak occurs."""
        return self.timeline.index(max(self.timeline))

    @property
    def place(self) -> SourceLocation:
        """The line at which the peak occurs."""
        return self._graph.nodes[self.step].place if self._graph.nodes else SourceLocation()

    @cached_property
    def by_kind(self) -> dict[str, int]:
        """The bytes at the peak that are parameters, activations, gradients and so on."""
        return {kind: sum(nbytes for each, nbytes in self._at_peak if each.kind == kind) for kind in KINDS}

    @property
    def cache_bytes_per_token(self) -> int | None:
        """What a token adds to the KV cache while no sliding window is full. None if there is no cache."""
        return None if self._token_bytes is None else self._token_bytes.added

    @property
    def mean_cache_bytes_per_token(self) -> int | None:
        """What the KV cache holds for each token at these sizes, with its windows. None if there is no cache."""
        return None if self._token_bytes is None else self._token_bytes.mean

    @cached_property
    def _token_bytes(self) -> TokenBytes | None:
        return token_bytes(self._graph, self._buffers, self._at_sizes)

    @cached_property
    def by_device(self) -> dict[str, int]:
        """Each device's own peak."""
        devices = [device for device in self._path.by_device if device != "meta" or self.device == "meta"]
        return {str(device): max(self.timeline_on(device)) for device in devices}

    @cached_property
    def by_module(self) -> dict[str, int]:
        """The bytes at the peak that each module holds, its submodules included."""
        totals: Counter[str] = Counter()
        for buffer, nbytes in self._at_peak:
            if module := buffer.module:
                for path in accumulate(module.split("."), "{}.{}".format):
                    totals[path] += nbytes
        return dict(totals)

    def largest_tensors(self, count: int = 10) -> list[LiveTensor]:
        """The largest of those that are alive at the peak."""
        largest = sorted(self._at_peak, key=lambda sized: -sized[1])[:count]
        return [LiveTensor(nbytes, each.kind, self._describe(each), each.place) for each, nbytes in largest]

    def allocator(self, expandable_segments: bool = False) -> AllocatorPeaks:
        """What CUDA's caching allocator would hand out and reserve on the card, cuBLAS's workspaces included.

        It has the settings of `PYTORCH_ALLOC_CONF`, and `expandable_segments` turns that one on besides.
        """
        allocator = self._allocator_on(self.device, expandable_segments)
        return AllocatorPeaks(allocator.most_allocated, allocator.most_reserved)

    def new_allocator(self, device: str, expandable_segments: bool) -> Allocator:
        """A device's allocator as it is at the start."""
        allocator = allocator_for(self._graph) if device.startswith("cuda") else Allocator()
        if expandable_segments:
            allocator.configure(replace(allocator.settings, expandable_segments=True))
        return allocator

    def _allocator_on(self, device: str, expandable_segments: bool, stops_when_full: bool = False) -> Allocator:
        if (device, expandable_segments) not in self._allocators:
            allocator = self.new_allocator(device, expandable_segments)
            if stops_when_full:
                allocator.on_full = _stop_replay
            self._path.on_device(device).replay(self._at_sizes, allocator)
            self._allocators[device, expandable_segments] = allocator
        return self._allocators[device, expandable_segments]

    @cached_property
    def overheads(self) -> list[Overhead]:
        """Memory on a GPU that no tensor accounts for. The CPU has none.

        The first is cuBLAS's workspaces, which `allocator` counts too. The others lie outside the allocator.
        """
        if not self.device.startswith("cuda"):
            return []
        workspaces = self._path.on_device(self.device).workspaces
        return [cublas_overhead(self._graph, workspaces), *overheads_beside_allocator(self._graph)]

    def total(self, expandable_segments: bool = False) -> int:
        """What nvidia-smi would show for the fullest GPU: reserved bytes and what lies outside the allocator.

        It is more than the card has only if memory runs out. For the CPU, it is the peak.
        """
        if not self.overheads:
            return self.peak
        # The GPU with the most live bytes need not be the one that reserves the most.
        reserved = max(self._allocator_on(device, expandable_segments).most_reserved for device in self._devices)
        return reserved + bytes_beside_allocator(self._graph)

    @property
    def capacity(self) -> int:
        """The most that `total` may be: the card's memory, a server's share, or what a memory fraction leaves."""
        if self.overheads and self._sets_a_fraction:
            limit = self._allocator_on(self.device, expandable_segments=False).binding_limit
        else:
            limit = allocator_for(self._graph).limit
        return int(limit) + bytes_beside_allocator(self._graph)

    @property
    def _sets_a_fraction(self) -> bool:
        return any(call.fraction is not None for call in self._graph.memory.allocator_calls)

    def fits_on_card(self, expandable_segments: bool = False) -> bool:
        """Whether every request is served on the card of the trace, once the allocator has freed its cached blocks."""
        if self.overheads and not self._sets_a_fraction:
            # Most tries of a search fail, and long before the end of the step.
            try:
                for device in self._devices:
                    self._allocator_on(device, expandable_segments, stops_when_full=True)
            except _OutOfMemory:
                return False
        return self.total(expandable_segments) <= self.capacity

    @cached_property
    def executor_peak(self) -> int | None:
        """What `Program.run` plans to allocate, beside the inputs and weights. None for a loop too long to trace."""
        from ...executors.planning import plan_for

        if self._graph.repeats:
            return None
        return plan_for(self._graph).peak(self._at_sizes.values)

    @cached_property
    def _at_peak(self) -> list[_Sized]:
        step = self.step
        return [(buffer, nbytes) for buffer, nbytes in self._on(self.device) if buffer.born <= step < buffer.freed]

    @property
    def graph(self) -> Graph:
        return self._graph

    @property
    def device_buffers(self) -> DeviceBuffers:
        return self._path.on_device(self.device)

    def sized_buffers(self) -> Iterable[_Sized]:
        """The buffers of `device`, each with its bytes."""
        return self._on(self.device)

    def evaluate(self, size: Size) -> int:
        """The value of a formula at these sizes."""
        return int(self._at_sizes(size))

    def _on(self, device: str) -> Iterable[_Sized]:
        own = self._path.on_device(device)
        return zip(own.buffers, own.nbytes(self._at_sizes))

    def _live_bytes(self, buffers: Iterable[_Sized]) -> list[int]:
        changes = [0] * (max(len(self._graph.nodes), 1) + 1)
        for buffer, nbytes in buffers:
            changes[buffer.born] += nbytes
            changes[buffer.freed] -= nbytes
        return list(accumulate(changes[:-1]))

    def _describe(self, buffer: Buffer) -> str:
        maker = buffer.name or (buffer.node.operator if buffer.node else "")
        if buffer.layout is None:
            return f"scratch of {maker}"
        dtype_and_shape = repr(buffer.layout.map_sizes(self._at_sizes)).partition("@")[0]
        return f"{dtype_and_shape} of {maker}"
