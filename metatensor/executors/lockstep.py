"""Running a trace on real inputs while it is recorded, so that it reads the true values and guesses at none.

Without this, a run would need a new trace for each branch on values that it meets, such as each round of a `while`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ..core.tape import Node, Storage
from ..graph.graph import GraphInput, Role
from ..runtime.errors import RunError
from .replay import Replay

if TYPE_CHECKING:
    from numpy.typing import NDArray


class Lockstep(Replay):
    """Follows one trace on the NumPy executor. It computes nothing until the trace asks for a value."""

    def __init__(self, arrays: Mapping[str, Any], inputs: Sequence[GraphInput], tape: Sequence[Node]) -> None:
        """`arrays` has the user's inputs by name. `inputs` and `tape` are the trace's own lists, which still grow."""
        super().__init__({})
        self._arrays, self._inputs, self._tape = arrays, inputs, tape
        self._steps_done = 0
        self._has_given_up = False

    def latest_results(self) -> list[NDArray[Any]] | None:
        """The outputs of the last call on the tape, or None once the run might come to other values."""
        nodes = self._tape[self._steps_done :]
        self._has_given_up = self._has_given_up or any(node.call.operator.random for node in nodes)
        if self._has_given_up:
            return None
        try:
            self.run(nodes, until=self._release_freed)
        except RunError:
            self._has_given_up = True
            return None
        return [self.read(value) for value in self._tape[-1].outputs]

    def _release_freed(self, node: Node) -> None:
        """Count a call as done, and drop the buffers that the traced code had let go before it."""
        for storage in self.owned.intersection(self._tape[self._steps_done - 1].frees):
            self.owned.remove(storage)
            self.release(storage, None)
        self._steps_done += 1

    def fetch(self, storage: Storage) -> None:
        given = next((given for given in self._inputs if given.value.storage is storage), None)
        if given is not None and given.role is Role.INPUT and given.name in self._arrays:
            self.store(given.value, self.executor.as_array(self._arrays[given.name]))
        elif storage.source is None:
            raise RunError("there is no data for a tensor")
        else:
            super().fetch(storage)
