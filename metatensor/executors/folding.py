"""Constant folding: computing a small part of a trace while it is being recorded."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ..core.dataflow import Slice
from ..core.tape import Storage, Value
from ..runtime.errors import RefusedValuesError, RunError
from .replay import Replay, least_bytes

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

# The most that the calls behind one value may allocate in all. Beyond it the value counts as unknown.
MAX_BYTES = 256 << 20


class NumpyFolder:
    """The `ConstantFolder` that runs on the NumPy executor."""

    def compute(
        self,
        part: Slice,
        values: Sequence[Value],
        sizes: Mapping[str, int | float],
        *,
        numbers: dict[Storage, NDArray[np.uint8]] | None = None,
        most_bytes: int | None = None,
    ) -> list[NDArray[Any]] | None:
        try:
            if least_bytes(part.nodes, sizes) > (most_bytes or MAX_BYTES):
                return None
            replay = _run(part, sizes)
            if numbers is not None:
                numbers.update({storage: data for storage, data in replay.buffers.items() if len(data) <= 8})
            return [replay.read(value) for value in values]
        except (RunError, ArithmeticError, ValueError):
            return None

    def storage_bytes(self, part: Slice, storage: Storage) -> NDArray[np.uint8]:
        if part.symbol_names - {symbol.name for node in part.nodes for symbol in node.call.binds}:
            raise RunError("a constant of the program was computed from symbolic sizes outside the trace")
        data: NDArray[np.uint8] = _run(part, {}).buffers[storage]
        return data


CONSTANT_FOLDER = NumpyFolder()


def refusal_of(part: Slice, sizes: Mapping[str, int], most_bytes: int | None = None) -> str | None:
    """Why a kernel refuses the values that it gets in this part, if one does."""
    try:
        if least_bytes(part.nodes, sizes) <= (most_bytes or MAX_BYTES):
            _run(part, sizes)
    except RunError as error:
        return str(error.__cause__) if isinstance(error.__cause__, RefusedValuesError) else None
    return None


def _run(part: Slice, sizes: Mapping[str, int | float]) -> Replay:
    rebound = {symbol.name for node in part.nodes for symbol in node.call.binds}
    replay = Replay({name: value for name, value in sizes.items() if name not in rebound})
    for storage in part.sources:
        replay.fetch(storage)
    replay.run(part.nodes)
    return replay
