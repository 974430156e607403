"""Memory that a tensor shares with a NumPy array, by `torch.from_numpy` or `Tensor.numpy`.

A trace sees what happens to the tensor, but not to the array. So each pair is watched, and the trace is undecided if a
write to one side could have been seen from the other.
"""

from __future__ import annotations

import hashlib
import weakref
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...core.dataflow import read_storages
from ...core.tape import Node, Storage
from ...runtime.locations import SourceLocation
from ...symbolic import UndecidedError


def _digest(memory: NDArray[np.uint8]) -> bytes:
    return hashlib.sha256(memory.data).digest()


@dataclass(eq=False)
class SharedMemory:
    """The bytes that NumPy sees, and the storage that the trace sees in their place."""

    memory: NDArray[np.uint8]
    storage: Storage
    place: SourceLocation
    # The lengths of the tape when the two met, and when the array went away if that is known.
    start: int
    end: int | None = None
    _original: bytes = field(init=False)

    def __post_init__(self) -> None:
        self._original = _digest(self.memory)

    def require_unchanged(self, tape: Sequence[Node], outliving: Collection[Storage]) -> None:
        """Refuse a trace in which one side has missed a write to the other. The caller sees `outliving`."""
        if _digest(self.memory) != self._original and (
            self.storage in outliving or any(self.storage in read_storages(node) for node in tape[self.start :])
        ):
            self._refuse("the array")
        for node in tape[self.start : self.end]:
            if any(node.inputs[index].storage is self.storage for index in node.call.written):
                self._refuse("the tensor")

    def _refuse(self, side: str) -> None:
        reason = (
            f"a tensor and a NumPy array share memory, and {side} is then written to, which a trace cannot follow; "
            "copy one of them"
        )
        raise UndecidedError(reason, place=self.place)


def lend(contents: NDArray[Any], storage: Storage, place: SourceLocation) -> tuple[NDArray[Any], SharedMemory]:
    """An array with a tensor's contents, and the watch on it, which does not keep it alive."""
    tape = storage.tape or []
    memory = bytearray(contents.tobytes())
    array = np.ndarray(contents.shape, contents.dtype, memory)
    shared = SharedMemory(np.frombuffer(memory, np.uint8), storage, place, start=len(tape))
    weakref.finalize(array, lambda: setattr(shared, "end", len(tape)))
    return array, shared
