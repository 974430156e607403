"""The short way through `Program.run` for arrays of shapes that it has run before, as in a loop over batches."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .running import PreparedRun

Repeat = Callable[[Sequence[Any]], Any]
_KEPT = 8


def shapes_of_arrays(arrays: Sequence[Any], by_name: Mapping[str, Any]) -> Hashable | None:
    """A key with all that the checks before a run look at. None unless each argument is a plain dense array."""
    key: list[object] = list(by_name)
    for array in (*arrays, *by_name.values()):
        if not _is_plain(array):
            return None
        key += array.shape, array.dtype
    return tuple(key)


def _is_plain(array: Any) -> bool:
    numpy, torch = sys.modules.get("numpy"), sys.modules.get("torch")
    if numpy is not None and type(array) is numpy.ndarray:
        return True
    return torch is not None and type(array) is torch.Tensor and array.layout is torch.strided and not array.is_nested


class Repeats:
    """Runs with the NumPy executor whose path the shapes alone chose."""

    def __init__(self) -> None:
        self._kept: dict[Hashable, Repeat] = {}

    def find(self, shapes: Hashable | None) -> Repeat | None:
        """The run that was kept for these shapes: a function of the arrays, with those given by name last."""
        return self._kept.get(shapes)

    def keep(self, shapes: Hashable, names: Sequence[str], prepared: PreparedRun) -> None:
        import numpy

        if prepared.graph.memory.holds_one_draw:
            return
        # Making a generator takes as long as all of a small run, so a run that needs one goes the long way.
        if prepared.graph.binders or any(op.random or op.sets_random_state for op in prepared.plan.operators):
            return
        by_name = {given.name: given for given in prepared.graph.user_inputs}
        inputs = [given for name, given in by_name.items() if name not in names] + [by_name[name] for name in names]

        def repeat(arrays: Sequence[Any]) -> Any:
            with numpy.errstate(all="ignore"):
                return prepared.run(dict(zip(inputs, arrays)))

        if len(self._kept) >= _KEPT:
            self._kept.clear()
        self._kept[shapes] = repeat
