"""Where regions begin and end: at what `torch.compile` has wrapped, and wherever Dynamo would break its graph."""

from __future__ import annotations

import re
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ... import torch_private
from ...core.trees import leaves
from ...runtime import log
from ...runtime.frames import set_variable
from ...runtime.liveness import dead_variables
from ...runtime.locations import Origin, origin_of_frame
from ...tracing.dispatch import Recorder
from ..engine.fake_tensor import FakeTensor
from ..engine.trace_state import trace_state
from .capture import Capture
from .replacement import finish
from .settings import Settings

Function = Callable[..., Any]
# Dynamo leaves these to eager code: they give Python a value, have sizes that values decide, or run autograd.
_BREAKS = frozenset(
    [
        *("item", "tolist", "numpy", "__bool__", "__int__", "__float__", "__index__", "equal", "allclose"),
        *("is_nonzero", "nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount"),
        *("backward", "grad"),
    ]
)
_IN_PLACE_OPERATORS = frozenset(f"__{name}__" for name in ("iadd", "isub", "imul", "itruediv", "setitem"))
_MODELS_CODE = (Origin.USER, Origin.INSTALLED)
# The start of a module's path, up to its position in the outermost list.
_BLOCK = re.compile(r"(.*?\.)??\d+(?=\.|$)")
# An attribute of an error from code that was told that it is being compiled, and so may have counted on Dynamo.
TOLD_OF_COMPILING = "metatensor_told_of_compiling"


class BreakInCheckpoint(BaseException):
    """Dynamo takes a checkpoint whole or not at all. The model's own handlers must not catch this."""


class _Breaks(TorchFunctionMode):
    """Sees calls above autograd, where a region can still end before them."""

    def __init__(self, regions: Regions) -> None:
        super().__init__()
        self._regions = regions

    def __torch_function__(self, function: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        regions, kwargs = self._regions, kwargs or {}
        regions.break_if_due()
        capture = regions.capture
        if capture is None or regions.is_in_call:
            return function(*args, **kwargs)
        name = getattr(function, "__name__", "")
        if _breaks_graph(name, args, kwargs, capture):
            with regions.paused():
                return function(*args, **kwargs)
        regions.is_in_call = True
        try:
            # Dynamo takes this one apart before autograd sees it, so that its backward pass is that of indexing.
            with torch_private.python_dispatcher() if name == "interpolate" else nullcontext():
                result = function(*args, **kwargs)
            capture.note_subclasses((args, kwargs), result)
        finally:
            regions.is_in_call = False
        return result


def _breaks_graph(name: str, args: Any, kwargs: dict[str, Any], capture: Capture) -> bool:
    if name in _BREAKS:
        return name in ("backward", "grad") or any(isinstance(leaf, FakeTensor) for leaf in leaves(args))
    if name == "__getitem__":
        return any(isinstance(part, Tensor) and part.dtype == torch.bool for part in leaves(args[1]))
    if name == "where":
        return len(args) + len(kwargs) == 1
    if name == "repeat_interleave":
        return isinstance(kwargs.get("repeats", args[:2][-1]), Tensor) and kwargs.get("output_size") is None
    # Dynamo would go on. Here the input's earlier history would be lost, and the compiled function needs it.
    is_in_place = name in _IN_PLACE_OPERATORS or kwargs.get("inplace") or (name.endswith("_") and name[0] != "_")
    return bool(is_in_place and args and torch.is_grad_enabled() and capture.is_from_outside(args[0]))


@dataclass
class _Scope:
    """A call of a compiled function, or with no settings of one that is not to be compiled."""

    # The wrapper's frame, or another object by which its end is known.
    frame: object
    settings: Settings | None
    undo: ExitStack = field(default_factory=ExitStack)
    handled: BaseException | None = field(default_factory=sys.exception)


class Regions:
    """The compiled functions that one trace is inside of, and the region that is open."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.scopes: list[_Scope] = []
        self.capture: Capture | None = None
        # Whether PyTorch is carrying out a call of the region's, and how many checkpoints are open in the region.
        self.is_in_call, self.open_checkpoints = False, 0
        # The frames that were running at the last break. A frame itself would keep its variables after it returns.
        self._broken_frames: set[tuple[int, CodeType]] = set()
        # The block of the model that made the last call.
        self._block: str | None = None
        self.has_told_of_compiling = False

    @property
    def can_break(self) -> bool:
        return self.capture is not None and not self.is_in_call and self.capture.can_end

    def enter(self, frame: object, settings: Settings | None) -> None:
        """A function begins. One that is compiled inside a region is part of that."""
        if self.is_in_call or (not self.can_break if settings is None else self.capture is not None):
            return
        if settings is None and self.open_checkpoints:
            raise BreakInCheckpoint
        scope, resumed = _Scope(frame, settings), self.scopes[-1].settings if self.capture else None
        if self.capture is not None:
            _drop_dead_tensors(self.capture, outermost=self.scopes[-1].frame)
        self.scopes.append(scope)
        if resumed is not None:
            log.debug(__name__, "a graph break %s", self._recorder.place().with_preposition())
            scope.undo.callback(self._resume, resumed)
            try:
                self._close()
            except BaseException:
                self.scopes.pop()
                raise
        if settings is not None:
            scope.undo.push(lambda *_: self._close(None if sys.exception() is scope.handled else sys.exception()))
            scope.undo.enter_context(_Breaks(self))
            self._open(settings)

    def leave(self, frame: object) -> None:
        """A function ends, if it is the innermost one that made a difference."""
        if self.scopes and self.scopes[-1].frame is frame:
            try:
                self.scopes.pop().undo.close()
            except BaseException as error:
                # A checkpoint ends its second pass by raising. ExitStack's frame and that error would hold each
                # other, and with them all that the region has saved.
                traceback.clear_frames(error.__traceback__)
                raise

    @contextmanager
    def paused(self) -> Iterator[None]:
        """A graph break: the block runs eagerly, between two regions."""
        key = object()
        self.enter(key, None)
        try:
            yield
        finally:
            self.leave(key)

    def break_if_due(self, at_checkpoint: bool = False) -> None:
        """Break the graph before the next call, if Dynamo would have by now."""
        if self.capture is None or self.is_in_call or self.open_checkpoints:
            return
        # Dynamo resumes a function only up to its end. So a break inside one is a break in each of its callers too.
        has_returned = bool(self._broken_frames) and not self._broken_frames <= _running_frames()
        if has_returned or self._fills_bucket(self.capture, at_checkpoint):
            earlier = self._broken_frames
            with self.paused():
                pass
            self._broken_frames &= earlier

    def _fills_bucket(self, capture: Capture, at_checkpoint: bool) -> bool:
        """Under DDP, a graph is split where its weights fill a bucket. Here that waits for the end of a block."""
        scope, earlier = self._recorder.scope, self._block
        self._block = found[0] if scope is not None and (found := _BLOCK.match(scope.path)) else None
        if earlier == self._block and not at_checkpoint:
            return False
        return capture.weight_bytes >= torch_private.bucket_bytes_of_running_ddp()

    def _open(self, settings: Settings) -> None:
        self.capture, self._broken_frames = Capture(self._recorder, settings), set()

    def _resume(self, settings: Settings) -> None:
        self._open(settings)
        if not torch_private.resumes_in_callers():
            self._broken_frames = _running_frames()

    def _close(self, error: BaseException | None = None) -> None:
        capture, self.capture = self.capture, None
        if capture is None:
            return
        # A custom function's backward pass may call compiled code, which belongs to this region.
        self.is_in_call = True
        try:
            capture.stop()
            if error is None:
                finish(capture)
            elif self.has_told_of_compiling:
                vars(error)[TOLD_OF_COMPILING] = True
        finally:
            capture.release()
            self.is_in_call = False


def _drop_dead_tensors(capture: Capture, outermost: object) -> None:
    """At a break, Dynamo keeps only the variables that are read again. The others would become outputs."""
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        if frame is outermost:
            return
        if origin_of_frame(frame) in _MODELS_CODE:
            for name in [name for name, value in dead_variables(frame).items() if capture.has_made(value)]:
                set_variable(frame, name, None)


def _running_frames() -> set[tuple[int, CodeType]]:
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]
    return {(id(frame), frame.f_code) for frame in frames if origin_of_frame(frame) in _MODELS_CODE}


def open_regions() -> Regions | None:
    """Those of the present trace, if this thread is in a compiled function that is being scheduled."""
    regions: Regions | None = trace_state().regions.get(threading.get_ident())
    return regions if regions is not None and regions.scopes else None


def is_capturing() -> bool:
    """Whether the calls that are made now become part of a region."""
    return (regions := open_regions()) is not None and regions.capture is not None
