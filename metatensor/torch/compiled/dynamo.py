"""Taking Dynamo's place: hearing of its wrappers' calls, and acting as code under it expects."""

from __future__ import annotations

import builtins
import inspect
import logging
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ... import torch_private
from ...core.memory_annotations import SIZED_AS_EAGER
from ...runtime.locations import Origin, module_of, origin_of_frame
from ...runtime.patching import Patch, caller_of_patch
from ...tracing.dispatch import current
from ..engine.conversion import is_on_modelled_gpu
from ..engine.overrides import decomposition
from ..engine.trace_state import trace_state
from .boundaries import Function, Regions, is_capturing, open_regions
from .settings import Settings

# A method of the class, in Python or in C as the release has it.
_APPLY = inspect.getattr_static(torch.autograd.Function, "apply")
# Each of a logger's own methods asks the first. transformers adds the others, which do nothing the second time.
_LOGGER_METHODS = ("isEnabledFor", "warning_once", "info_once")
# Takes the place of Dynamo's callback, so that the wrapper goes through all its steps.
_NO_CALLBACK = object()
# Each is called before a compiled function begins. The patcher builds on this module, so it is handed in.
BEFORE_REGIONS: list[Callable[[], None]] = []


def _begin_compiled(frame: object, callback: object) -> None:
    """Note that a frame is about to call what Dynamo would compile with this callback."""
    recorder, settings = current(), Settings.of(callback)
    memory, state = recorder.memory, trace_state(recorder)
    if settings.is_eager or recorder.tape is None or torch_private.dynamo_wrappers().config.disable:
        return
    if not memory.schedules_regions:
        memory.assume(SIZED_AS_EAGER)
    elif (reason := settings.why_eager) is not None:
        memory.left_eager = memory.left_eager or reason
    elif recorder.has_draft and open_regions() is None:
        memory.left_eager = memory.left_eager or "two threads run compiled code at once"
    else:
        for prepare in BEFORE_REGIONS:
            prepare()
        state.regions.setdefault(threading.get_ident(), Regions(recorder)).enter(frame, settings)


def _end_compiled(frame: object) -> None:
    """Note that the call which a frame has made has ended."""
    if (regions := open_regions()) is not None:
        regions.leave(frame)


@contextmanager
def compiled_call(frame: FrameType, callback: object) -> Iterator[None]:
    """A block of a frame's that Dynamo would compile with this callback, though its wrapper does not run."""
    if callback:
        _begin_compiled(frame, callback)
    try:
        yield
    finally:
        _end_compiled(frame)


def _callback(original: Function, callback: object) -> object:
    """Both `torch.compile`'s wrapper and that of `torch.compiler.disable` ask this before they call their function."""
    frame = caller_of_patch()
    if torch_private.is_compile_wrapper(frame) and callback:
        if frame.f_back is None or not torch_private.compiles_for_itself(frame.f_back):
            _begin_compiled(frame, callback)
    elif callback is None and (regions := open_regions()) is not None:
        regions.enter(frame, None)
    return _NO_CALLBACK if open_regions() else original(callback)


def _set_callback(original: Function, callback: object) -> object:
    """Both wrappers call this again once their function has ended."""
    if callback is None:
        _end_compiled(caller_of_patch())
    return original(None if callback is _NO_CALLBACK else callback)


def _start_callback(original: Function, callback: object) -> object:
    return original(None if callback is _NO_CALLBACK else callback)


def boundary_patches() -> list[Patch]:
    """The patches by which a trace hears of compiled functions. Dynamo must have been imported."""
    dynamo = torch_private.dynamo_wrappers()
    patches = [Patch(dynamo, torch_private.CHOOSE_CALLBACK, _callback)]
    if torch_private.CAN_SCHEDULE:
        patches += [Patch(dynamo, torch_private.START_CALLBACK, _start_callback)]
        patches += [Patch(dynamo, torch_private.SET_CALLBACK, _set_callback)]
    return patches


def _as_break(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    if (regions := open_regions()) is None:
        return original(*args, **kwargs)
    with regions.paused():
        return original(*args, **kwargs)


def _logging(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Any call of a logger's is a break, whatever its level. Ours and PyTorch's are no part of the compiled code."""
    frame = caller_of_patch()
    while module_of(frame) == "logging" and frame.f_back is not None:
        frame = frame.f_back
    is_the_codes = is_capturing() and origin_of_frame(frame) in (Origin.USER, Origin.INSTALLED)
    return _as_break(original, *args, **kwargs) if is_the_codes else original(*args, **kwargs)


def _is_compiling(original: Callable[[], bool]) -> bool:
    if (regions := open_regions()) is None or regions.capture is None:
        return original()
    regions.has_told_of_compiling = True
    return True


def _noting_subclasses(_: object) -> Any:
    """Make the `apply` of custom functions. One may make a subclass, as `DTensor.from_local` does, unseen by modes."""

    def apply(kind: type, /, *args: Any, **kwargs: Any) -> Any:
        result = _APPLY.__get__(None, kind)(*args, **kwargs)
        if (regions := open_regions()) is not None and regions.capture is not None:
            regions.capture.note_subclasses(args, result)
        return result

    return classmethod(apply)


def _dropout(input: Tensor, p: float, train: bool) -> Any:
    """Compiled code draws a mask of bools on the CPU too."""
    if is_capturing() and train and 0 < p < 1:
        return torch.native_dropout(input, p, train)[0]
    return decomposition("dropout", torch.ops.aten.dropout.default)(input, p, train)


def _before_step(optimizer: torch.optim.Optimizer, add: Callable[[list[Patch]], None]) -> None:
    """Dynamo makes an optimizer's state eagerly, and has it count its steps on the card."""
    if not is_capturing():
        return
    for group in optimizer.param_groups:
        if "capturable" in group and all(map(is_on_modelled_gpu, group["params"])):
            group["capturable"] = True
    if hasattr(optimizer, torch_private.MAKE_OPTIMIZER_STATE):
        add([Patch(type(optimizer), torch_private.MAKE_OPTIMIZER_STATE, _as_break)])


def act_as_dynamo(undo: ExitStack, add: Callable[[list[Patch]], None]) -> None:
    """Make the changes that code in a region would notice under Dynamo. `add` applies patches."""
    add([Patch(torch.compiler, name, _is_compiling) for name in ("is_compiling", "is_dynamo_compiling")])
    add([Patch(builtins, "print", _as_break), Patch(*torch_private.graph_break_location(), _as_break)])
    add([Patch(logging.Logger, name, _logging) for name in _LOGGER_METHODS if hasattr(logging.Logger, name)])
    add([Patch.made_by(torch.autograd.Function, "apply", _noting_subclasses)])
    undo.callback(register_optimizer_step_pre_hook(lambda optimizer, *_: _before_step(optimizer, add)).remove)
    library = torch.library.Library("aten", "IMPL")
    undo.callback(torch_private.destroy_library, library)
    with warnings.catch_warnings():
        # PyTorch warns when a kernel is covered.
        warnings.simplefilter("ignore")
        torch_private.register_kernel(library, "dropout", "AutogradCPU", _dropout)
