"""Compilers and exporters. Inductor's schedules stand for compiled code, TorchScript is eager, nothing is exported."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ...runtime.locations import is_own_file
from ...runtime.patching import answer_with, caller_of_patch, replace
from ..hooks import when_imported
from ..tensors.recorder import ScriptRecorder

_Function = Callable[..., Any]


def install(recorder: ScriptRecorder) -> None:
    recorder.memory.schedules_regions = True
    # It imports what only a build for CUDA has.
    answer_with(torch.compiler, "cudagraph_mark_step_begin", None)
    for name in "script", "trace", "trace_module":
        replace(torch.jit, name, partial(_script, recorder))
    for name in "freeze", "optimize_for_inference":
        replace(torch.jit, name, lambda original, module, *_, **__: module)
    replace(torch.jit, "load", _load)
    replace(torch.jit, "save", lambda original, module, f, *_, **__: _write_nothing(f))
    replace(torch.profiler.profile, "export_chrome_trace", lambda original, profile, path, **_: _write_nothing(path))
    when_imported("torch.onnx", lambda module: replace(module, "export", partial(_export, recorder)))
    when_imported("torch.utils.tensorboard.writer", lambda module: answer_with(module.SummaryWriter, "add_graph", None))


def _is_the_scripts(compiled: object) -> bool:
    """Libraries also compile functions as they are imported, which may never be called."""
    is_model = isinstance(getattr(compiled, "__self__", compiled), torch.nn.Module)
    return is_model or is_own_file(caller_of_patch().f_code.co_filename)


def _script(recorder: ScriptRecorder, original: _Function, /, *args: Any, **kwargs: Any) -> Any:
    """The code as it is. A module can be saved, as a scripted one can."""
    code = (*args, *kwargs.values())[0]
    if _is_the_scripts(code):
        recorder.memory.assume("TorchScript runs eagerly here, and what it refuses is not found.")
    if not isinstance(code, torch.nn.Module):
        return code
    scripted = copy.copy(code)
    vars(scripted)["save"] = _write_nothing
    return scripted


def _load(original: _Function, /, *args: Any, **kwargs: Any) -> Any:
    """In any trace, this gives an ordinary module. Here it can be saved again too."""
    module: torch.nn.Module = original(*args, **kwargs)
    vars(module)["save"] = _write_nothing
    return module


def _export(
    recorder: ScriptRecorder, original: _Function, /, model: Any, args: Any = (), f: Any = None, **_: Any
) -> None:
    recorder.memory.assume("The export to ONNX was skipped.")
    _write_nothing(f)


def _write_nothing(f: Any, **_: object) -> None:
    """The file is listed among those that a real run would write."""
    if isinstance(f, str | os.PathLike):
        open(f, "wb").close()
