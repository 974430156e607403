"""The buffers of one device, arranged once so that each further set of sizes is quick to work out."""

from __future__ import annotations

from functools import cached_property

from ...graph.graph import Graph
from ...hardware.allocator import Allocation, Allocator, Schedule
from ...hardware.cards import card_of
from ...hardware.overheads import cublas_workspace_bytes, cublas_workspaces
from ...symbolic import Substitution
from .lifetimes import Buffer


class DeviceBuffers:
    """A large model has tens of thousands of buffers, but only a few dozen distinct sizes."""

    def __init__(self, graph: Graph, device: str, buffers: list[Buffer]) -> None:
        self._graph, self._device, self.buffers = graph, device, buffers
        # By identity, since comparing sizes gives conditions.
        self._sizes = list({id(buffer.nbytes): buffer.nbytes for buffer in buffers}.values())
        positions = {id(size): position for position, size in enumerate(self._sizes)}
        self._size_positions = [positions[id(buffer.nbytes)] for buffer in buffers]

    def nbytes(self, at_sizes: Substitution) -> list[int]:
        """Of each buffer."""
        numbers = list(map(at_sizes, self._sizes))
        return [numbers[position] for position in self._size_positions]

    @cached_property
    def workspaces(self) -> list[Allocation]:
        """cuBLAS's."""
        return cublas_workspaces(self._graph, self._device) if self._device.startswith("cuda") else []

    @cached_property
    def schedule(self) -> Schedule:
        """Of the buffers, and then of the workspaces."""
        graph = self._graph
        requests = [Allocation(0, buffer.born, buffer.freed, buffer.stream) for buffer in self.buffers]
        calls = [(graph.step_after[call.after], call) for call in graph.memory.allocator_calls]
        return Schedule(requests + self.workspaces, calls)

    def replay(self, at_sizes: Substitution, allocator: Allocator) -> None:
        """Have a new allocator serve them all."""
        # The workspaces may come from the cache of traces, and their size follows this process's variables.
        workspaces = [cublas_workspace_bytes(card_of(self._graph))] * len(self.workspaces)
        self.schedule.replay(self.nbytes(at_sizes) + workspaces, allocator)
