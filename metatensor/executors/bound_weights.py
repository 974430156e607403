"""Weights that are the same in every run: they are laid out once, and what follows from them alone is computed once."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

from ..core.dataflow import Slice, read_storages, written_storages
from ..core.layout import Layout
from ..core.operators import Returns
from ..core.tape import Node, Storage, Value
from ..graph.graph import Graph, GraphInput, Role
from ..runtime.errors import RunError
from .checkpoints import first_few
from .discovery import numpy_executor_class
from .interpreter import Interpreter
from .planning import ExecutionPlan, live_nodes, make_plan
from .protocol import Executor
from .weights import Checkpoint

# A folded result is held for good, so it may only be this much larger than twice its operands.
_SPARE_BYTES = 1 << 20
# What tells a weight in every path of a program: its name, how many before it have that name, and its layout. Modules
# in a dict whose keys are no strings give their weights the same names.
WeightKey = tuple[str, int, Layout]


@dataclass(frozen=True)
class BoundGraph:
    """One path's plan, with the buffers that it starts from."""

    plan: ExecutionPlan
    # No run writes to these.
    buffers: dict[Storage, Any]
    # The weights that a run writes to, of which each run gets a copy.
    written: dict[Value, Any]

    def load(self, interpreter: Interpreter) -> None:
        interpreter.buffers.update(self.buffers)
        for value, array in self.written.items():
            interpreter.store(value, array, private=True)


class OwnWeights:
    """A copy of the parameters and buffers that a program holds itself. It stands where a `Checkpoint` would."""

    def __init__(self, graphs: Iterable[Graph]) -> None:
        executor = numpy_executor_class()()
        self._arrays: dict[WeightKey, Any] = {}
        for given, key in [pair for graph in graphs for pair in _keys_of(graph).items()]:
            source, layout = given.value.storage.source, given.value.layout
            if given.role in (Role.PARAMETER, Role.BUFFER) and source is not None and key not in self._arrays:
                array = executor.flipped(executor.view(source.read(), layout), layout.conj, layout.neg)
                self._arrays[key] = array.copy("K")

    def match(self, graph: Graph, needed: Collection[Storage]) -> dict[GraphInput, Any]:
        """The array for each needed parameter and buffer."""
        keys = {given: key for given, key in _keys_of(graph).items() if given.value.storage in needed}
        empty = [given.name for given in keys if given.role is Role.PARAMETER and given.value.storage.source is None]
        if empty:
            raise RunError(f"the program has no data for {first_few(empty)}; give bind the weights")
        return {given: self._arrays[key] for given, key in keys.items() if key in self._arrays}


class BoundWeights:
    """A checkpoint whose arrays do not change, for one executor and any path of a program."""

    def __init__(
        self,
        checkpoint: Checkpoint | OwnWeights,
        executor: Executor,
        paths: Collection[Graph],
        has_fixed_constants: bool,
    ) -> None:
        """With `has_fixed_constants`, the data that the graphs hold themselves does not change either."""
        self.executor, self._checkpoint, self._has_fixed_constants = executor, checkpoint, has_fixed_constants
        self._paths = paths
        self._graphs: dict[tuple[Graph, bool], BoundGraph] = {}
        # The paths of a program share the buffer of a weight.
        self._buffers: dict[WeightKey, Any] = {}
        self._lock = threading.RLock()

    def serves(self, executor: Executor) -> bool:
        """Whether runs on that executor can use these buffers."""
        return executor is self.executor or type(executor) is type(self.executor) is numpy_executor_class()

    def prepare(self, graph: Graph) -> None:
        """Do now what the first run of a graph would."""
        self.bound_to(graph, type(self.executor) is numpy_executor_class())

    def bound_to(self, graph: Graph, for_numpy: bool) -> BoundGraph:
        """A graph's plan and buffers. Only a plan `for_numpy` has calls folded and fused."""
        with self._lock:
            found = self._graphs.get((graph, for_numpy)) or self._bind(graph, for_numpy)
            # Any other graph was traced for the inputs of one run.
            if graph in self._paths:
                self._graphs[graph, for_numpy] = found
            return found

    def _bind(self, graph: Graph, for_numpy: bool) -> BoundGraph:
        nodes = live_nodes(graph)
        results = {value.storage for value in graph.output_values.values()}
        writes = Counter(storage for node in nodes for storage in written_storages(node))
        read = results.union(*map(read_storages, nodes))
        interpreter, keys, written = Interpreter(self.executor, {}), _keys_of(graph), {}
        with self.executor.running(0):
            for given, array in self._checkpoint.match(graph, read | writes.keys()).items():
                if given.value.storage in writes:
                    written[given.value] = self.executor.as_array(array)
                else:
                    self._lay_out(given.value, keys[given], array, interpreter)
            if for_numpy:
                self._load_fixed_constants(graph, read - writes.keys(), interpreter)
                nodes = [node for node in nodes if not _fold(node, interpreter, writes, results)]
            plan = make_plan(graph, nodes, for_numpy, interpreter.buffers)
        buffers = {storage: buffer for storage, buffer in interpreter.buffers.items() if storage in plan.read}
        return BoundGraph(plan, buffers, written)

    def _lay_out(self, value: Value, key: WeightKey, array: Any, interpreter: Interpreter) -> None:
        is_whole = (value.layout.nbytes == value.storage.nbytes) is True and value.storage not in interpreter.buffers
        if is_whole and key in self._buffers:
            interpreter.buffers[value.storage] = self._buffers[key]
            return
        interpreter.store(value, self.executor.as_array(array))
        if is_whole:
            self._buffers[key] = interpreter.buffers[value.storage]

    def _load_fixed_constants(self, graph: Graph, needed: Collection[Storage], interpreter: Interpreter) -> None:
        for given in graph.inputs:
            storage = given.value.storage
            is_fixed = given.role is not Role.INPUT and (self._has_fixed_constants or storage.is_literal)
            if is_fixed and storage.source is not None and storage in needed and storage not in interpreter.buffers:
                interpreter.load(storage, private=False)


def _fold(node: Node, interpreter: Interpreter, writes: Counter[Storage], results: Collection[Storage]) -> bool:
    """Carry out a call now if its results are the same in every run. True if it was."""
    call, operator = node.call, node.call.operator
    if operator.returns is not Returns.NEW or not node.outputs or call.written or call.binds:
        return False
    if operator.random or operator.sets_random_state or operator.uninitialized:
        return False
    if not all(value.storage in interpreter.buffers for value in node.inputs) or Slice([node], []).symbol_names:
        return False
    if any(writes[value.storage] > 1 or value.storage in results for value in node.outputs):
        return False
    taken, made = (sum(int(value.storage.nbytes) for value in values) for values in (node.inputs, node.outputs))
    if made > 2 * taken + _SPARE_BYTES:
        return False
    try:
        interpreter.step(node)
    except RunError:
        # A run may leave this path before it comes to the call.
        for value in node.outputs:
            interpreter.release(value.storage, None)
        return False
    return True


def _keys_of(graph: Graph) -> dict[GraphInput, WeightKey]:
    counts: Counter[str] = Counter()
    keys = {}
    for given in graph.inputs:
        keys[given] = given.name, counts[given.name], given.value.layout
        counts[given.name] += 1
    return keys
