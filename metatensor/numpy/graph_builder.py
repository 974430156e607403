"""Tracing NumPy code."""

from __future__ import annotations

import traceback
from collections.abc import Callable
from typing import Any

import numpy as np

from ..executors.folding import CONSTANT_FOLDER
from ..runtime.errors import UnsupportedOpError
from ..runtime.locations import USER, classify
from ..symbolic.errors import refusals
from ..tensor.adapter import wrap
from ..tensor.graph_builder import MetaGraphBuilder
from ..tensor.shims import MetaShims
from ..tracing.adapter import TensorAdapter
from ..tracing.frontend import Frontend, unmarked
from .array import Array
from .blame import gap_behind
from .conversion import as_array
from .errors import RealArrayWriteError
from .loops import NumpyLoops
from .patches import creators_replaced
from .random import seeds_followed
from .real_arrays import READING, WRITING, Meetings, hooks_active


class _NumpyAdapter(TensorAdapter):
    """The adapter for inputs and results. An `Array` reaches dispatch as the MetaTensor inside it."""

    tensor_type = Array

    def __init__(self) -> None:
        self.wrap = lambda handle: Array(wrap(handle))
        self.folder = CONSTANT_FOLDER


class NumpyShims(MetaShims):
    def length(self, item: object) -> object | None:
        return super().length(item._tensor) if isinstance(item, Array) else None

    def number(self, item: object, kind: type[int] | type[float]) -> object | None:
        return super().number(item._tensor if isinstance(item, Array) and not item.shape else item, kind)

    def eager_type(self, item: object) -> type | None:
        if not isinstance(item, Array):
            return super().eager_type(item)
        return item.dtype.type if item._is_scalar else np.ndarray


class NumpyGraphBuilder(MetaGraphBuilder):
    adapter = _NumpyAdapter()
    shims = NumpyShims()
    loop_support = NumpyLoops
    is_default = False

    def call(self, callee: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> Any:
        self.recorder.memory.library = "numpy"
        namespace, meetings = getattr(unmarked(callee), "__globals__", {}), Meetings()
        with creators_replaced(namespace), seeds_followed(), hooks_active(meetings):
            try:
                result = callee(*args, **kwargs)
                meetings.require_unchanged(self.tape)
            except Exception as error:
                self._ask_for_hooks(meetings, [error])
                if (gap := gap_behind(error)) is None:
                    raise
                raise gap from error
        self._ask_for_hooks(meetings, [])
        return result

    def _ask_for_hooks(self, meetings: Meetings, errors: list[Exception]) -> None:
        """Request hooks for the code behind an error or a pin, since a real array may have been given a look-alike."""
        errors = [
            *errors,
            *[refusal for refusal in refusals.get() or [] if not isinstance(refusal, UnsupportedOpError)],
        ]
        frames = [frame for error in errors for frame, _ in traceback.walk_tb(error.__traceback__)]
        codes = [frame.f_code for frame in frames if classify(frame) == USER]
        codes += self.assumptions.pinning_code.values()
        if errors:
            codes += meetings.namespace_users.values()
        if codes:
            self.wanted_hooks[READING] = codes
        if meetings.has_write or any(isinstance(error, RealArrayWriteError) for error in errors):
            self.wanted_hooks[WRITING] = codes

    def export(self, item: Any) -> Any:
        return super().export(as_array(item) if isinstance(item, np.ndarray) else item)


FRONTEND = Frontend("numpy", NumpyGraphBuilder)


def function(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Mark a function as NumPy code, so that it is traced with look-alikes of `ndarray`."""
    return FRONTEND.mark(fn)
