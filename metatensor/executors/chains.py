"""Finding chains: pointwise calls in a row over one shape, which can be carried out a block of elements at a time.

Each block then stays in the cache from the first call to the last, and a result that only the chain reads is never
stored whole.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from ..core.dataflow import written_storages
from ..core.dtypes import DType
from ..core.layout import Layout
from ..core.operators import Returns
from ..core.tape import Node, Storage, Value
from ..symbolic import Substitution
from .fusion import Fusion, base_name, is_batch_norm_in_evaluation
from .interpreter import depends_on_data, kernel_for, may_write_directly
from .memory_order import fills_storage, has_same_shape, memory_order
from .numpy.executor import NumpyExecutor, load_kernels
from .numpy.registry import POINTWISE
from .numpy.threads import BLOCK_ELEMENTS

_EXECUTOR = NumpyExecutor()


@dataclass(eq=False)
class Chain:
    """All that it writes has the shape of `layout`, and lies densely with its axes in `order`, from the outermost."""

    layout: Layout
    order: Sequence[int]
    nodes: list[Node] = field(default_factory=list)
    # Results that nothing outside the chain reads, by the number of the block of scratch that holds each.
    registers: dict[Storage, int] = field(default_factory=dict)
    _written: dict[Storage, DType] = field(default_factory=dict)
    # Those that some call reads at other positions than it writes, such as transposed or broadcast.
    _read_across: set[Storage] = field(default_factory=set)

    @property
    def inputs(self) -> list[Value]:
        return [value for node in self.nodes for value in node.inputs if value.storage not in self.registers]

    @property
    def outputs(self) -> list[Value]:
        return [node.outputs[0] for node in self.nodes if node.outputs[0].storage not in self.registers]

    def register_bytes(self, at_sizes: Substitution) -> int:
        """The bytes of the registers that one thread needs."""
        values = [node.outputs[0] for node in self.nodes if node.outputs[0].storage in self.registers]
        count = at_sizes(self.layout.numel)
        length = min(count, BLOCK_ELEMENTS) if isinstance(count, int) else BLOCK_ELEMENTS
        return length * sum({self.registers[value.storage]: value.dtype.itemsize for value in values}.values())

    def take(self, node: Node) -> bool:
        """Add the call, unless one block would then read what another writes."""
        target = node.outputs[0]
        across = {value.storage for value in node.inputs if not self._is_in_step(value)}
        if not self._is_in_step(target) or target.storage in self._read_across or target.storage in across:
            return False
        written = [value for value in node.inputs if value.storage in self._written]
        if any(value.storage in across or value.dtype is not self._written[value.storage] for value in written):
            return False
        self.nodes.append(node)
        self._written[target.storage] = target.dtype
        self._read_across |= across
        return True

    def _is_in_step(self, value: Value) -> bool:
        layout = value.layout
        return has_same_shape(layout, self.layout) and memory_order(layout) == self.order and fills_storage(value)

    def assign_registers(self, last_readers: Mapping[Storage, Node | Fusion], kept: Collection[Storage]) -> None:
        """Give each intermediate result a register, and reuse it once that result has been read for the last time."""
        members, free = set(self.nodes), dict[object, list[int]]()
        count = 0
        for node in self.nodes:
            target = node.outputs[0]
            is_new = node.call.operator.returns is Returns.NEW
            if is_new and target.storage not in kept and last_readers[target.storage] in members:
                if not free.get(target.dtype):
                    free[target.dtype], count = [count], count + 1
                self.registers[target.storage] = free[target.dtype].pop()
            for storage, dtype in {value.storage: value.dtype for value in node.inputs}.items():
                if storage in self.registers and last_readers[storage] is node:
                    free[dtype].append(self.registers[storage])


def with_chains(
    nodes: Sequence[Node | Fusion], given: Collection[Storage], results: Collection[Storage]
) -> list[Node | Chain | Fusion]:
    """The calls, with pointwise ones joined. The caller's arrays may overlap, so no chain writes to `given`."""
    load_kernels()
    steps: list[Node | Chain | Fusion] = []
    can_join = {call: _can_join(node) for call, node in {n.call: n for n in nodes if isinstance(n, Node)}.items()}
    for node in nodes:
        if isinstance(node, Fusion) or not can_join[node.call] or not _writes_plainly(node, given):
            steps.append(node)
        elif not (steps and isinstance(steps[-1], Chain) and steps[-1].take(node)):
            layout = node.outputs[0].layout
            order = memory_order(layout)
            steps.append(chain if order is not None and (chain := Chain(layout, order)).take(node) else node)
    last_readers = {value.storage: node for node in nodes for value in (*node.outputs, *node.inputs)}
    for step in steps:
        if isinstance(step, Chain):
            step.assign_registers(last_readers, results)
    return steps


def _can_join(node: Node) -> bool:
    call = node.call
    if call.binds or not (base_name(node) in POINTWISE or is_batch_norm_in_evaluation(node)):
        return False
    result, *others = call.layouts
    layouts = [result, *[value.layout for value in node.inputs]]
    if depends_on_data(node) or any(layout.conj or layout.neg or layout.ndim > result.ndim for layout in layouts):
        return False
    may_be_large = not isinstance(result.numel, int) or result.numel > BLOCK_ELEMENTS
    return may_be_large and all((layout.numel == 0) is True for layout in others)


def _writes_plainly(node: Node, given: Collection[Storage]) -> bool:
    if node.call.operator.returns is Returns.NEW:
        return True
    kernel = kernel_for(_EXECUTOR, node.call.operator)
    assert kernel is not None
    return may_write_directly(kernel, node) and not any(storage in given for storage in written_storages(node))
