"""Constant folding: computing a small part of a trace while it is being recorded."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ..core.dataflow import Slice, written_storages
from ..core.tape import Storage, Value
from ..runtime import log
from ..runtime.errors import RefusedValuesError, RunError
from ..symbolic import Substitution, bounds
from .discovery import find_executor
from .interpreter import Interpreter, can_run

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
            if _is_too_costly(part, sizes, most_bytes):
                return None
            interpreter = _run(part, sizes)
            if numbers is not None:
                numbers.update({storage: data for storage, data in interpreter.buffers.items() if len(data) <= 8})
            return [interpreter.read(value) for value in values]
        except (RunError, ArithmeticError, ValueError):
            return None

    def storage_bytes(self, part: Slice, storage: Storage) -> NDArray[np.uint8]:
        if part.symbol_names - {each.name for node in part.nodes for each in node.call.binds}:
            raise RunError("a constant of the program was computed from symbolic sizes outside the trace")
        data: NDArray[np.uint8] = _run(part, {}).buffers[storage]
        return data


CONSTANT_FOLDER = NumpyFolder()


def refusal_of(part: Slice, sizes: Mapping[str, int], most_bytes: int | None = None) -> str | None:
    """Why a kernel refuses the values that it gets in this part, if one does."""
    try:
        if not _is_too_costly(part, sizes, most_bytes):
            _run(part, sizes)
    except RunError as error:
        return str(error.__cause__) if isinstance(error.__cause__, RefusedValuesError) else None
    return None


def _is_too_costly(part: Slice, sizes: Mapping[str, int | float], most_bytes: int | None) -> bool:
    at_sizes = Substitution(sizes)
    storages = {storage for node in part.nodes for storage in written_storages(node)}
    needed, limit = sum(bounds(at_sizes(storage.nbytes))[0] for storage in storages), most_bytes or MAX_BYTES
    if needed > limit:
        log.debug(__name__, "a value stays unknown: it takes %s bytes, and the limit is %s", needed, limit)
    return needed > limit


def _run(part: Slice, sizes: Mapping[str, int | float]) -> Interpreter:
    executor = find_executor("numpy")
    for node in part.nodes:
        if not can_run(executor, node.call.operator):
            raise RunError(f"the numpy executor has no kernel for {node.call.operator.name}")
    rebound = {each.name for node in part.nodes for each in node.call.binds}
    interpreter = Interpreter(executor, {name: value for name, value in sizes.items() if name not in rebound})
    written = {storage for node in part.nodes for storage in written_storages(node)}
    for storage in part.sources:
        interpreter.load(storage, private=storage in written)
    with executor.running(seed=0):
        for node in part.nodes:
            interpreter.step(node)
    return interpreter
