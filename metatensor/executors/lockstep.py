"""Running a trace on real inputs while it is recorded, so that it reads the true values and guesses at none.

Without this, a run would need a new trace for each branch on values that it meets, such as each round of a `while`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ..core.dataflow import read_storages, written_storages
from ..core.tape import Node, Storage
from ..graph.graph import GraphInput, Role
from ..runtime.errors import RunError
from .discovery import find_executor
from .interpreter import Interpreter, can_run

if TYPE_CHECKING:
    from numpy.typing import NDArray


class Lockstep:
    """Follows one trace on the NumPy executor. It computes nothing until the trace asks for a value."""

    def __init__(self, arrays: Mapping[str, Any], inputs: Sequence[GraphInput], tape: Sequence[Node]) -> None:
        """`arrays` has the user's inputs by name. `inputs` and `tape` are the trace's own lists, which still grow."""
        self._arrays, self._inputs, self._tape = arrays, inputs, tape
        self._interpreter = Interpreter(find_executor("numpy"), {})
        self._steps_done = 0
        self._has_given_up = False
        # The storages whose buffers are not the caller's or the model's, and so may be written and dropped.
        self._own: set[Storage] = set()

    def latest_results(self) -> list[NDArray[Any]] | None:
        """The outputs of the last call on the tape, or None once the run might come to other values."""
        if self._has_given_up:
            return None
        try:
            with self._interpreter.executor.running(seed=0):
                for node in self._tape[self._steps_done :]:
                    self._step(node)
        except RunError:
            self._has_given_up = True
            return None
        return [self._interpreter.read(each) for each in self._tape[-1].outputs]

    def _step(self, node: Node) -> None:
        interpreter, operator = self._interpreter, node.call.operator
        if operator.random or not can_run(interpreter.executor, operator):
            raise RunError(f"{operator.name} cannot be computed ahead of the run")
        for storage in self._own.intersection(self._tape[self._steps_done - 1].frees):
            self._own.remove(storage)
            interpreter.release(storage, None)
        written = written_storages(node)
        for storage in {*read_storages(node), *written} - self._own - interpreter.buffers.keys():
            if any(each.storage is storage for each in node.inputs):
                self._load(storage)
        for storage in set(written) - self._own:
            if storage in interpreter.buffers:
                interpreter.buffers[storage] = interpreter.buffers[storage].copy()
            self._own.add(storage)
        # `ones_like(x)` gets a blank buffer for `x`, which a later call must not take for its contents.
        unread = {each.storage for each in node.inputs} - interpreter.buffers.keys() - self._own
        interpreter.step(node)
        for storage in unread:
            interpreter.release(storage, None)
        self._steps_done += 1

    def _load(self, storage: Storage) -> None:
        given = next((each for each in self._inputs if each.value.storage is storage), None)
        if given is not None and given.role is Role.INPUT and given.name in self._arrays:
            self._interpreter.store(given.value, self._interpreter.executor.as_array(self._arrays[given.name]))
        elif storage.source is not None:
            self._interpreter.load(storage, private=False)
        else:
            raise RunError("there is no data for a tensor")
