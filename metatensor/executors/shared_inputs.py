"""Inputs that share memory. A trace takes its inputs to be apart, but a write to one must show in the others."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

from ..core.dataflow import written_storages
from ..core.tape import Node, Storage
from ..graph.graph import Graph, GraphInput
from ..runtime.errors import RunError
from .arrays import is_ndarray, is_torch_tensor, to_numpy
from .interpreter import Interpreter


@dataclass(frozen=True)
class Extent:
    """Where an array's elements lie, in bytes. `space` is a device or a mapped file."""

    space: Hashable
    first: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int

    @property
    def start(self) -> int:
        return self.first + sum((size - 1) * min(step, 0) for size, step in zip(self.shape, self.strides))

    @property
    def end(self) -> int:
        return (
            self.first + self.itemsize + sum((size - 1) * max(step, 0) for size, step in zip(self.shape, self.strides))
        )


def _extent_of(array: Any) -> Extent | None:
    from .mapped_files import mapped_file

    if 0 in array.shape:
        return None
    if is_torch_tensor(array):
        strides = tuple(step * array.itemsize for step in array.stride())
        return Extent(str(array.device), array.data_ptr(), tuple(array.shape), strides, array.itemsize)
    if not is_ndarray(array):
        return None
    if (file := mapped_file(array)) is not None:
        return Extent(file.identity.inode, file.offset, array.shape, array.strides, array.itemsize)
    return Extent("cpu", array.ctypes.data, array.shape, array.strides, array.itemsize)


def written_in(graph: Graph) -> set[Storage]:
    """The storages that any call of the graph writes to."""
    return {storage for node in graph.nodes for storage in written_storages(node)}


def sharing_groups(supplied: Mapping[GraphInput, Any], written: Collection[Storage]) -> list[dict[GraphInput, Extent]]:
    """The groups of inputs whose stretches of memory overlap, as far as the program writes to one of them."""
    if not any(given.value.storage in written for given in supplied):
        return []
    extents = [(given, extent) for given, array in supplied.items() if (extent := _extent_of(array)) is not None]
    groups: list[dict[GraphInput, Extent]] = []
    space, end = None, 0
    for given, extent in sorted(extents, key=lambda pair: (str(pair[1].space), pair[1].start)):
        if extent.space != space or extent.start >= end:
            groups.append({})
            space, end = extent.space, extent.end
        groups[-1][given] = extent
        end = max(end, extent.end)
    storages = [{given.value.storage for given in group} for group in groups]
    return [group for group, own in zip(groups, storages) if len(own) > 1 and not own.isdisjoint(written)]


class SharedInputs:
    """A group of inputs that each have a buffer of their own, and a copy of their memory that passes writes on."""

    def __init__(self, group: Mapping[GraphInput, Extent], supplied: Mapping[GraphInput, Any]) -> None:
        import numpy

        start = min(extent.start for extent in group.values())
        memory = numpy.empty(max(extent.end for extent in group.values()) - start, numpy.uint8)
        self.views: dict[GraphInput, Any] = {}
        for given, extent in group.items():
            array = to_numpy(supplied[given])
            self.views[given] = numpy.ndarray(extent.shape, array.dtype, memory, extent.first - start, extent.strides)
            self.views[given][...] = array

    def overlapping(self, given: GraphInput) -> list[GraphInput]:
        """The other inputs that have an element in common with this one."""
        import numpy

        others = [other for other in self.views if other.value.storage is not given.value.storage]
        return [other for other in others if numpy.shares_memory(self.views[given], self.views[other])]

    def pass_on(self, node: Node, interpreter: Interpreter) -> None:
        """Show what a call wrote to one input in the others."""
        storages = written_storages(node)
        written = [given for given in self.views if given.value.storage in storages and self.overlapping(given)]
        for given in written:
            self.views[given][...] = to_numpy(interpreter.read(given.value))
            for other in self.overlapping(given):
                if other in written:
                    message = f"one call writes to {given.name} and {other.name}, which share memory; copy one first"
                    raise RunError(f"{message}\n  {node.place.with_source()}".rstrip())
                interpreter.store(other.value, interpreter.executor.as_array(self.views[other]), private=True)
