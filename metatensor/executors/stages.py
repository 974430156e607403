"""Running a part of a graph: on one chunk of the rows, or on what the chunks' reductions add up to."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeGuard

import numpy as np

from ..core.operators import Returns
from ..core.tape import Node, Storage, Value
from ..graph.graph import Graph
from .interpreter import Interpreter, require_kernels
from .numpy.executor import NumpyExecutor
from .numpy.registry import Array, numpy_dtype, working_dtype
from .planning import plan_for
from .running import check_conditions, load_constants
from .steps import steps_of

_EXECUTOR = NumpyExecutor()


class RandomStream(NamedTuple):
    """The random numbers of one call: its position in the whole graph, and whether each chunk draws its own."""

    position: int
    is_per_chunk: bool


@dataclass(frozen=True, eq=False)
class Stage:
    """A graph whose result is a list of tensors. Its inputs are those that it reads."""

    graph: Graph
    streams: Mapping[Node, RandomStream]

    def require_kernels(self) -> None:
        require_kernels(_EXECUTOR, (node.call.operator for node in self.graph.nodes))

    def run(
        self,
        arrays: Mapping[Value, Array],
        sizes: Mapping[str, Any],
        seed: int,
        chunk: int = 0,
        parts: Sequence[Value] = (),
    ) -> tuple[list[Array], dict[str, Any]]:
        """The results, and the sizes with the numbers that were read. The arrays are never written to.

        `parts` are the results that add up over the chunks. Halves among them come in float32, to be rounded only once.
        """
        graph = self.graph
        halves = {
            value.storage for value in parts if working_dtype(numpy_dtype(value.dtype)) != numpy_dtype(value.dtype)
        }
        unrounded: dict[Value, Array] = {}
        interpreter = Interpreter(_EXECUTOR, sizes)
        plan = plan_for(graph)
        if not any(node.call.binds for node in plan.nodes):
            interpreter.memo = plan.memo_at(sizes)
        with _EXECUTOR.running(seed):
            for given in graph.inputs:
                if given.value in arrays:
                    interpreter.store(given.value, arrays[given.value], private=given.value.storage in plan.written)
            load_constants(graph, interpreter, plan)
            pending = check_conditions(graph.conditions, interpreter)
            for step, function, releases in zip(plan.steps, steps_of(plan, interpreter), plan.releases):
                with self._stream_of(step, seed, chunk):
                    if halves and _makes_one_of(step, halves):
                        unrounded |= _unrounded(step, interpreter)
                    else:
                        function(interpreter)
                if isinstance(step, Node) and step.call.binds:
                    pending = check_conditions(pending, interpreter)
                for storage, heir in releases:
                    interpreter.release(storage, heir)
            borrowed = {given.value.storage for given in graph.inputs}
            results = [
                unrounded[value] if value in unrounded else _owned(interpreter, value, borrowed)
                for value in graph.result
            ]
            return results, interpreter.sizes

    def _stream_of(self, step: object, seed: int, chunk: int) -> AbstractContextManager[object]:
        if not isinstance(step, Node) or step not in self.streams:
            return nullcontext()
        position, is_per_chunk = self.streams[step]
        sequence = np.random.SeedSequence(seed, spawn_key=(position, chunk if is_per_chunk else 0))
        return _EXECUTOR.running(int.from_bytes(sequence.generate_state(4).tobytes(), "little"))


def _makes_one_of(step: object, storages: set[Storage]) -> TypeGuard[Node]:
    if not isinstance(step, Node) or step.call.operator.returns is not Returns.NEW or step.call.operator.base:
        return False
    return any(value.storage in storages for value in step.outputs)


def _unrounded(node: Node, interpreter: Interpreter) -> dict[Value, Array]:
    """Carry out a call with results in the dtype that its kernel computes in."""
    results = {
        value: np.empty(interpreter.raw(value).shape, working_dtype(numpy_dtype(value.dtype))) for value in node.outputs
    }
    interpreter.step(node, list(results.values()))
    return results


def _owned(interpreter: Interpreter, value: Value, borrowed: set[Storage]) -> Array:
    """A result's array, copied if it is the caller's memory or part of a larger buffer, as `hidden[:, 0]` is."""
    array = interpreter.read(value)
    is_whole = value.storage not in borrowed and array.nbytes == interpreter.evaluate(value.storage.nbytes)
    return array if is_whole else array.copy()
