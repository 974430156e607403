"""When each buffer of a program is born and freed, as eager PyTorch would have it."""

from __future__ import annotations

from collections.abc import Container, Mapping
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
    MemoryAnnotations,
)
from ...core.operators import Returns
from ...core.tape import Call, Node, Storage, Value
from ...graph.graph import Graph, Role
from ...hardware.storages import OVERSIZED, oversized_storage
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
_SCATTERS = ("scatter_add", "scatter.src", "index_put", "index_add", "index_copy")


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

    @property
    def is_scratch(self) -> bool:
        return self.layout is None and self.node is not None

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
        self.input_storages = {each.value.storage for each in graph.inputs}
        # The buffers so far, and those that a later call has ended before their storage was freed.
        self.found, self.cut_short = list(self.by_storage.values()), list[Buffer]()

    def follow(self, steps: range, scratch: Mapping[Call, Size], fused: Container[int]) -> None:
        """Add the results and scratch of the next calls. Those at the steps in `fused` have no scratch."""
        graph, end, alive, found = self._graph, self._end, self.by_storage, self.found
        memory, input_storages = graph.memory, self.input_storages
        # Scratch is modelled for PyTorch's kernels, and NumPy has others.
        has_scratch = memory.library != "numpy"
        for step in steps:
            node = graph.nodes[step]
            call = node.call
            if call.operator.name == "_resize_storage" and (old := alive.get(storage := node.inputs[0].storage)):
                alive[storage] = replace(old, nbytes=call.argument("nbytes"), born=step + 1, node=node)
                self._cut_short(old, step + 1)
                found.append(alive[storage])
            if has_scratch and step not in fused and (type(scratch[call]) is not int or scratch[call]):
                device = next((each.layout.device for each in (*node.outputs, *node.inputs)), CPU)
                found.append(Buffer(scratch[call], device, TEMPORARIES, step, step + 1, None, node=node))
            if call.operator.returns in (Returns.VIEW, Returns.NUMBER):
                continue
            for position, value in enumerate(node.outputs):
                storage = value.storage
                if storage in alive or storage in input_storages or _is_spared(graph, step, value):
                    continue
                label = memory.labels.get(storage)
                if label is None:
                    # Outside any module and past the forward pass, it is autograd's or the optimizer's.
                    label = _TEMPORARY if node.scope is None and memory.follows_backward(step) else _ACTIVATION
                elif label.kind == NO_MEMORY:
                    continue
                freed = end if storage.freed is None else min(max(storage.freed, step + 1), end)
                if label.kind == KV_CACHE and memory.is_in_backward(freed - 1):
                    # It outlived its cache because autograd saved it.
                    label = _ACTIVATION
                layout = value.layout
                buffer = Buffer(storage.nbytes, layout.device, label.kind, step, freed, layout, label.name, node)
                if call.operator.name in OVERSIZED and (nbytes := oversized_storage(call, position)) is not None:
                    buffer.nbytes = nbytes
                alive[storage] = buffer
                found.append(buffer)
                first = alive.get(node.inputs[0].storage) if node.inputs else None
                if first is not None and first.freed <= _deadline_for_in_place(node, first, step, memory):
                    self._cut_short(first, step)

    def is_undecided(self, step: int) -> bool:
        """Whether calls that are yet to come decide if eager does this one in place."""
        node = self._graph.nodes[step]
        first = self.by_storage.get(node.inputs[0].storage) if node.inputs and node.outputs else None
        if first is None or first.freed < self._end:
            return False
        return len(self._graph.nodes) <= _deadline_for_in_place(node, first, step, self._graph.memory)

    def _cut_short(self, buffer: Buffer, step: int) -> None:
        buffer.freed = step
        self.cut_short.append(buffer)


@collector_paused()
def buffers_of(graph: Graph, scratch: Mapping[Call, Size]) -> list[Buffer]:
    """All the memory that the graph takes: inputs and weights, results, scratch, and what is only modelled."""
    memory, end = graph.memory, max(len(graph.nodes), 1)
    finder = BufferFinder(graph, end)
    finder.follow(range(len(graph.nodes)), scratch, {step for span in memory.fused for step in range(*span)})
    found, alive, input_storages = finder.found, finder.by_storage, finder.input_storages
    if memory.setup_end:
        # A parameter that the setup left whole has a label, and one that it sharded has none.
        sharded = {alive[each] for each in input_storages if each in alive and each not in memory.labels}
        found = _without_setup([each for each in found if each not in sharded or each.kind != PARAMETERS], memory)
    modelled = [
        Buffer(each.nbytes, each.device, each.kind, 0, end, None, each.name) for each in memory.modelled_buffers
    ]
    return found + modelled


def limiting_devices(graph: Graph, buffers: list[Buffer]) -> list[str]:
    """The devices whose peaks count. GPUs are what runs out, and each of them must hold its own share.

    The meta device holds nothing, so it counts only for a function whose inputs are there.
    """
    devices = dict.fromkeys(str(each.device) for each in buffers)
    if gpus := [each for each in devices if each not in ("cpu", "meta")]:
        return gpus
    return ["meta" if any(each.value.device == "meta" for each in graph.user_inputs) else "cpu"]


def _input_buffers(graph: Graph, end: int) -> dict[Storage, Buffer]:
    buffers: dict[Storage, Buffer] = {}
    for each in graph.inputs:
        storage, layout = each.value.storage, each.value.layout
        if not storage.is_literal and storage not in buffers:
            label = graph.memory.labels.get(storage)
            kind = _KIND_OF_ROLE[each.role] if label is None else label.kind
            buffers[storage] = Buffer(storage.nbytes, layout.device, kind, 0, end, layout, each.name)
    return buffers


def _without_setup(buffers: list[Buffer], memory: MemoryAnnotations) -> list[Buffer]:
    """The setup only sharded the model. Its shards stay, and the whole parameters never exist on one rank."""
    kept = []
    for buffer in buffers:
        is_from_setup = buffer.born < memory.setup_end
        staying_kinds = (INPUTS, BUFFERS, PARAMETERS) if buffer.node is None else (PARAMETERS,)
        if buffer.freed > memory.setup_end and (not is_from_setup or buffer.kind in staying_kinds):
            born = 0 if is_from_setup else buffer.born
            # Only files of the first format have a counted device.
            kept.append(replace(buffer, born=born, device=memory.counted_device or buffer.device))
    return kept


def _deadline_for_in_place(node: Node, first: Buffer, step: int, memory: MemoryAnnotations) -> int:
    """The step by which a call's first operand must be freed for eager to have written into it, or -1 if none.

    PyTorch goes out of place for tensor subclasses in a few composites and in autograd. Only these patterns are put
    right, since eager itself goes out of place in others, as for a tied embedding.
    """
    name, maker, layout = node.call.operator.name, first.node, node.inputs[0].layout
    if (
        maker is None
        or (name != "add.Tensor" and name not in _SCATTERS)
        or layout.dtype is not node.outputs[0].layout.dtype
    ):
        return -1
    made_by, in_backward = maker.operator, memory.is_in_backward(step)
    if name in _SCATTERS:
        return step + 2 if in_backward and made_by in ("new_zeros", "zeros") else -1
    if first.freed <= step or len(node.inputs) < 2 or node.inputs[1].storage is node.inputs[0].storage:
        return -1
    if in_backward and node.scope is None:
        # Gradients add up in place unless the first is a view, whose base holds the storage too.
        fits = node.inputs[0] in maker.outputs and (layout.nbytes == first.nbytes) is True
    else:
        # One Python call that multiplies and then adds: `linear` with a bias, or attention with a mask.
        is_composite = made_by in ("mm", "bmm") and maker.has_site_of(node)
        fits = is_composite and (layout.nbytes == node.outputs[0].layout.nbytes) is True
    return step + 1 if fits else -1


def _is_spared(graph: Graph, step: int, value: Value) -> bool:
    """Without gradients, the CPU's `max_pool1d` has a kernel that finds no indices."""
    node = graph.nodes[step]
    if node.call.operator.name != "max_pool2d_with_indices" or value is not node.outputs[1] or not step:
        return False
    before = graph.nodes[step - 1]
    is_1d = before.call.operator.name == "unsqueeze" and before.has_site_of(node)
    is_dropped = value.storage.freed is not None and value.storage.freed <= step + 3
    return is_1d and is_dropped and value.layout.device == CPU
