"""Loops over the rows of look-alikes, in a trace with general rounds."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

from ..core.tape import Handle
from ..symbolic import Size
from ..tensor.loops import JOINS, MetaLoops
from ..tracing.loops.support import Join
from .array import Array

_ROWS = Join(lambda *_, ndmin=0, **__: None if ndmin else 0, stacks=True)


class NumpyLoops(MetaLoops):
    def tensor_state(self, item: Any) -> Sequence[object] | None:
        return (item._is_scalar,) if isinstance(item, Array) else None

    def join_for(self, callee: Any) -> Join | None:
        while type(callee) is FunctionType and hasattr(callee, "__wrapped__"):
            callee = callee.__wrapped__
        if getattr(type(callee), "__module__", None) not in ("numpy", "builtins") or callee is type:
            return None
        if getattr(callee, "__module__", None) != "numpy":
            return None
        name = getattr(callee, "__name__", "")
        if name == "concatenate":
            return Join(lambda first, axis=0, *_, **__: axis)
        return _ROWS if name in ("array", "asarray") else JOINS.get(name)

    def shim_for(self, callee: Any) -> Callable[..., Any] | None:
        return None

    def stretched(self, tensor: Any, axis: int, extra: Size) -> Any:
        return Array(super().stretched(tensor._tensor, axis, extra))

    def rebind(self, tensor: Any, handle: Handle) -> None:
        tensor._tensor._handle = handle
