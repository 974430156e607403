"""When each buffer of a program is born and freed, as eager PyTorch would have it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from ...core.devices import CPU, Device
from ...core.layout import Layout
from ...core.memory_annotations import (
    ACTIVATIONS,
    BUFFERS,
    INPUTS,
    KV_CACHE,
    NO_MEMORY,
    PARAMETERS,
    STATE,
    TEMPORARIES,
    Label,
)
from ...core.operators import Returns
from ...core.tape import Call, Node, Storage
from ...graph.graph import Graph, Role
from ...hardware.storages import in_place_deadline, oversized_storage, spares_indices
from ...runtime.collector import collector_paused
from ...runtime.locations import SourceLocation
from ...symbolic import Size

_KIND_OF_ROLE = {
    Role.PARAMETER: PARAMETERS,
    Role.BUFFER: BUFFERS,
    Role.CONSTANT: BUFFERS,
    Role.INPUT: INPUTS,
    Role.STATE: STATE,
}
_ACTIVATION, _TEMPORARY = Label(ACTIVATIONS, ""), Label(TEMPORARIES, "")


@dataclass(eq=False, slots=True)
class Buffer:
    """A stretch of memory that is alive during the calls from `born` up to, but not including, `freed`."""

    nbytes: Size
    device: Device
    kind: str
    born: int
    freed: int
    # None for a kernel's scratch.
    layout: Layout | None
    name: str = ""
    node: Node | None = None
    # Whether it stands for the copies that the skipped rounds of a loop keep.
    is_lumped: bool = False

    @property
    def is_scratch(self) -> bool:
        return self.layout is None and self.node is not None

    @property
    def stream(self) -> int:
        """The stream that was current when it was allocated."""
        return 0 if self.node is None else self.node.context.stream_on(self.device)

    @property
    def place(self) -> SourceLocation:
        return SourceLocation() if self.node is None else self.node.place

    @property
    def module(self) -> str:
        """The path of the module that holds it."""
        if self.name or self.node is None or self.node.scope is None:
            return "" if self.kind == INPUTS else self.name.rpartition(".")[0]
        return self.node.scope.path


class BufferFinder:
    """Goes through a graph's calls in order. The graph may still be growing, as that of a dry run is."""

    def __init__(self, graph: Graph, end: int) -> None:
        """`end` is the step at which what stays alive is taken to be freed."""
        self._graph, self._end = graph, end
        self.by_storage = _input_buffers(graph, end)
        self.input_storages = {given.value.storage for given in graph.inputs}
        # The buffers so far, and those that a later call has ended before their storage was freed.
        self.found, self.cut_short = list(self.by_storage.values()), list[Buffer]()
        # The step before which each storage is freed, as far as `note_frees` has seen.
        self.freed_at: dict[Storage, int] = {}
        self._steps_noted = 0

    def note_frees(self) -> list[Storage]:
        """Extend `freed_at` to the end of the graph, and return the storages that were added."""
        nodes, freed_at, added = self._graph.nodes, self.freed_at, []
        # The node that was the last may have gained some.
        start, self._steps_noted = max(self._steps_noted - 1, 0), len(nodes)
        for step in range(start, self._steps_noted):
            for storage in nodes[step].frees:
                if storage not in freed_at:
                    freed_at[storage] = step + 1
                    added.append(storage)
        return added

    def follow(self, steps: range, scratch: Mapping[Call, Size]) -> None:
        """Add the buffers for the scratch and the results of the next calls."""
        nodes, alive = self._graph.nodes, self.by_storage
        # Scratch is modelled for PyTorch's kernels, and NumPy has others.
        has_scratch = self._graph.memory.library is None
        for step in steps:
            node = nodes[step]
            call = node.call
            if call.operator.resizes_storage and (old := alive.get(storage := node.inputs[0].storage)):
                alive[storage] = replace(old, nbytes=call.argument("nbytes"), born=step + 1, node=node)
                self._cut_short(old, step + 1)
                self.found.append(alive[storage])
            if has_scratch and not node.context.is_fused and (type(scratch[call]) is not int or scratch[call]):
                device = next((value.layout.device for value in (*node.outputs, *node.inputs)), CPU)
                self.found.append(Buffer(scratch[call], device, TEMPORARIES, step, step + 1, None, node=node))
            if call.operator.returns not in (Returns.VIEW, Returns.NUMBER):
                self._add_results(node, step)

    def _add_results(self, node: Node, step: int) -> None:
        """Add a buffer for each storage that the call makes, and end the one that eager writes into instead."""
        alive, call = self.by_storage, node.call
        for position, value in enumerate(node.outputs):
            storage, layout = value.storage, value.layout
            if storage in alive or storage in self.input_storages:
                continue
            freed = self.freed_at.get(storage, self._end)
            label = self._label(storage, node, freed)
            if label.kind == NO_MEMORY or (position == 1 and spares_indices(self._graph.nodes, step, freed)):
                continue
            buffer = Buffer(storage.nbytes, layout.device, label.kind, step, freed, layout, label.name, node)
            if (nbytes := oversized_storage(call, position)) is not None:
                buffer.nbytes = nbytes
            alive[storage] = buffer
            self.found.append(buffer)
            first = alive.get(node.inputs[0].storage) if node.inputs else None
            if first is not None and first.freed <= _deadline_for_in_place(node, first, step):
                self._cut_short(first, step)

    def _label(self, storage: Storage, maker: Node, freed: int) -> Label:
        """What a result is for: as the front end said, or else by where it was made."""
        nodes, label = self._graph.nodes, self._graph.memory.labels.get(storage)
        if label is None:
            # Outside any module and past the forward pass, it is autograd's or the optimizer's.
            return _TEMPORARY if maker.scope is None and maker.context.phase else _ACTIVATION
        # An entry outlives its cache if autograd has saved it.
        is_saved = label.kind == KV_CACHE and nodes[min(freed, len(nodes)) - 1].context.in_backward
        return _ACTIVATION if is_saved else label

    def is_undecided(self, step: int) -> bool:
        """Whether calls that are yet to come decide if eager does this one in place."""
        node = self._graph.nodes[step]
        first = self.by_storage.get(node.inputs[0].storage) if node.inputs and node.outputs else None
        if first is None or first.freed < self._end:
            return False
        return len(self._graph.nodes) <= _deadline_for_in_place(node, first, step)

    def _cut_short(self, buffer: Buffer, step: int) -> None:
        buffer.freed = step
        self.cut_short.append(buffer)


@collector_paused()
def buffers_of(graph: Graph, scratch: Mapping[Call, Size]) -> list[Buffer]:
    """All the memory that the graph takes: inputs and weights, results, scratch, and what is only modelled."""
    memory, end = graph.memory, max(len(graph.nodes), 1)
    finder = BufferFinder(graph, end)
    finder.note_frees()
    finder.follow(range(len(graph.nodes)), scratch)
    found = finder.found
    if graph.setup_end:
        # A parameter that the setup left whole has a label, and one that it sharded has none.
        sharded = {finder.by_storage.get(storage) for storage in finder.input_storages - memory.labels.keys()}
        found = [buffer for buffer in found if buffer not in sharded or buffer.kind != PARAMETERS]
        found = _without_setup(found, graph.setup_end)
    modelled = [
        Buffer(nbytes, device, kind, 0, end, None, name) for name, kind, nbytes, device in memory.modelled_buffers
    ]
    return found + modelled


def limiting_devices(graph: Graph, buffers: list[Buffer]) -> list[str]:
    """The devices whose peaks count. GPUs are what runs out, and each of them must hold its own share.

    The meta device holds nothing, so it counts only for a function whose inputs are there.
    """
    devices = dict.fromkeys(str(buffer.device) for buffer in buffers)
    if gpus := [device for device in devices if device not in ("cpu", "meta")]:
        return gpus
    return ["meta" if any(given.value.device == "meta" for given in graph.user_inputs) else "cpu"]


def _input_buffers(graph: Graph, end: int) -> dict[Storage, Buffer]:
    buffers: dict[Storage, Buffer] = {}
    for given in graph.inputs:
        storage, layout = given.value.storage, given.value.layout
        if not storage.is_literal and storage not in buffers:
            label = graph.memory.labels.get(storage)
            kind = _KIND_OF_ROLE[given.role] if label is None else label.kind
            buffers[storage] = Buffer(storage.nbytes, layout.device, kind, 0, end, layout, given.name)
    return buffers


def _without_setup(buffers: list[Buffer], setup_end: int) -> list[Buffer]:
    """Drop what the setup allocated, apart from the shards that it left. Those count from the start."""
    kept = []
    for buffer in buffers:
        staying_kinds = (INPUTS, BUFFERS, PARAMETERS) if buffer.node is None else (PARAMETERS,)
        if buffer.born >= setup_end:
            kept.append(buffer)
        elif buffer.freed > setup_end and buffer.kind in staying_kinds:
            kept.append(replace(buffer, born=0))
    return kept


def _deadline_for_in_place(node: Node, first: Buffer, step: int) -> int:
    """Return the step by which a call's first operand must be freed for eager to have written into it, or -1."""
    return -1 if first.node is None or first.freed <= step else in_place_deadline(node, step, first.node, first.nbytes)
