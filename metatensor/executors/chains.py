"""Finding chains: pointwise calls in a row over one shape, which can be carried out a block of elements at a time.

Each block then stays in the cache from the first call to the last, and a result that only the chain reads is never
stored whole.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from ..core.checks import known
from ..core.dataflow import written_storages
from ..core.dtypes import DType
from ..core.layout import Layout
from ..core.operators import Returns
from ..core.strides import is_dense
from ..core.tape import Node, Storage, Value
from ..core.trees import leaves
from ..symbolic import Substitution, Term
from .interpreter import kernel_for, may_write_directly
from .numpy.executor import NumpyExecutor, load_kernels
from .numpy.registry import POINTWISE
from .numpy.threads import BLOCK_ELEMENTS

_BATCH_NORMS = ("native_batch_norm", "_native_batch_norm_legit", "_native_batch_norm_legit_no_training")
_EXECUTOR = NumpyExecutor()


@dataclass(eq=False)
class Chain:
    """All that it writes has the shape and the strides of `layout`."""

    layout: Layout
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

    @property
    def register_bytes(self) -> int:
        """The bytes of the registers that one thread needs."""
        values = [node.outputs[0] for node in self.nodes if node.outputs[0].storage in self.registers]
        return BLOCK_ELEMENTS * sum({self.registers[value.storage]: value.dtype.itemsize for value in values}.values())

    def take(self, node: Node, at_sizes: Substitution) -> bool:
        """Add the call, unless one block would then read what another writes."""
        target = node.outputs[0]
        across = {value.storage for value in node.inputs if not self._is_in_step(value, at_sizes)}
        if not self._is_in_step(target, at_sizes) or target.storage in self._read_across or target.storage in across:
            return False
        written = [value for value in node.inputs if value.storage in self._written]
        if any(value.storage in across or value.dtype is not self._written[value.storage] for value in written):
            return False
        self.nodes.append(node)
        self._written[target.storage] = target.dtype
        self._read_across |= across
        return True

    def _is_in_step(self, value: Value, at_sizes: Substitution) -> bool:
        own = value.layout.map_sizes(at_sizes)
        if own.shape != self.layout.shape or not known(own.nbytes == at_sizes(value.storage.nbytes)):
            return False
        return all(size == 1 or a == b for size, a, b in zip(own.shape, own.strides, self.layout.strides))

    def assign_registers(self, last_readers: Mapping[Storage, Node], kept: Collection[Storage]) -> None:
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
    nodes: Sequence[Node], at_sizes: Substitution, given: Collection[Storage], results: Collection[Storage]
) -> list[Node | Chain]:
    """The calls, with those on large tensors joined. The caller's arrays may overlap, so no chain writes to `given`."""
    load_kernels()
    steps: list[Node | Chain] = []
    can_join = {call: _can_join(node, at_sizes) for call, node in {node.call: node for node in nodes}.items()}
    for node in nodes:
        if not can_join[node.call] or not _writes_plainly(node, given):
            steps.append(node)
        elif not (steps and isinstance(steps[-1], Chain) and steps[-1].take(node, at_sizes)):
            chain = Chain(node.outputs[0].layout.map_sizes(at_sizes))
            steps.append(chain if chain.take(node, at_sizes) else node)
    last_readers = {value.storage: node for node in nodes for value in (*node.outputs, *node.inputs)}
    for step in steps:
        if isinstance(step, Chain):
            step.assign_registers(last_readers, results)
    return steps


def is_batch_norm_in_evaluation(node: Node) -> bool:
    """Whether a call is a batch norm with fixed statistics, which only scales and shifts each channel."""
    return node.operator in _BATCH_NORMS and not node.call.arguments.get("training")


def _can_join(node: Node, at_sizes: Substitution) -> bool:
    call, operator = node.call, node.call.operator
    is_in_place = operator.returns is Returns.SELF and operator.base is not None
    name = operator.base.name if is_in_place and operator.base else operator.name
    if call.binds or not (name in POINTWISE or is_batch_norm_in_evaluation(node)):
        return False
    parts = leaves((call.args, call.kwargs, call.result))
    if any(
        size.name not in at_sizes.values for part in parts if isinstance(part, Layout | Term) for size in part.symbols
    ):
        return False
    result, *others = [layout.map_sizes(at_sizes) for layout in call.layouts]
    operands = [value.layout.map_sizes(at_sizes) for value in node.inputs]
    if any(each.conj or each.neg or each.numel == 0 or each.ndim > result.ndim for each in (result, *operands)):
        return False
    is_large = int(result.numel) > BLOCK_ELEMENTS
    return is_large and is_dense(result) and all(layout.numel == 0 for layout in others)


def _writes_plainly(node: Node, given: Collection[Storage]) -> bool:
    if node.call.operator.returns is Returns.NEW:
        return True
    kernel = kernel_for(_EXECUTOR, node.call.operator)
    assert kernel is not None
    return may_write_directly(kernel, node) and not any(storage in given for storage in written_storages(node))
