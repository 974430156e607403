"""The script's process: it enters its guard, and runs the script in a fork for each rank and each try."""

from __future__ import annotations

import ast
import gc
import importlib.util
import os
import sys
from collections.abc import Collection
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import NoReturn

from ...core.cards import choosing
from ...runtime.locations import is_own_file
from ...symbolic.limits import limits
from .. import guards
from ..isolation import Isolation
from ..messages import CLOCK, NO_GUARD, Render
from ..request import ScriptRequest
from ..scratch import Scratch
from .forks import Forks, leave
from .search import largest_that_fits

# A tape is many small objects that all stay, which Python's collector would look through again and again.
_OBJECTS_BETWEEN_COLLECTIONS = 50_000


def main(
    request: ScriptRequest,
    render: Render,
    scratch: Scratch,
    guard: guards.Guard | None,
    written: Collection[str],
    clock: int,
) -> NoReturn:
    """`written` has the large files that need a private copy, and `clock` is a pipe to the supervisor."""
    try:
        enforced, mounts = (None, None) if guard is None else guards.enter(guard, scratch)
    except OSError as error:
        scratch.guard_failures.add(f"{guard and guard.value}: {error.strerror or error}")
        os._exit(NO_GUARD)
    isolation = Isolation(scratch, enforced, mounts, written)
    isolation.install()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    with limits(**request.limits._asdict()), choosing(request.card) if request.card else nullcontext():
        try:
            from ..run import ScriptRun

            run = ScriptRun(request, isolation, lambda is_running: os.write(clock, CLOCK.pack(is_running, os.getpid())))
        except Exception as error:
            leave(scratch.answer, render(error))
        sys.path.insert(0, os.getcwd() if request.is_module else os.path.dirname(os.path.realpath(request.script)))
        if (folders := request.variables.get("PYTHONPATH")) is not None:
            os.environ["PYTHONPATH"] = folders
            sys.path[1:1] = map(os.path.abspath, folders.split(os.pathsep))
        if request.fit or (request.world_size or 1) > 1:
            _import_libraries(request)
        forks = Forks(run, request, isolation, render)
        leave(scratch.answer, largest_that_fits(forks.try_value) if request.fit else forks.run_ranks(request.arguments))


def _import_libraries(request: ScriptRequest) -> None:
    """Carry out the script's first imports of installed packages, so that all runs share them."""
    # The script meets any of these errors again, at its own line.
    with suppress(Exception):
        spec = importlib.util.find_spec(request.script) if request.is_module else None
        file = request.script if spec is None else str(spec.origin)
        for statement in ast.parse(Path(file).read_bytes()).body:
            match statement:
                case ast.Import(names):
                    are_installed = all(_import_if_installed(alias.name, []) for alias in names)
                case ast.ImportFrom(str(module), names, 0):
                    are_installed = _import_if_installed(module, [alias.name for alias in names])
                case ast.Expr(ast.Constant()):
                    continue
                case _:
                    # It may set a variable that later imports read.
                    break
            # So may a module of the user's. Only the many runs of `--fit` are worth that risk.
            if not are_installed and not request.fit:
                break
    # This imports Dynamo, as the first optimizer would in every run.
    import torch

    torch.compiler.disable(lambda: None)


def _import_if_installed(module: str, names: list[str]) -> bool:
    spec = importlib.util.find_spec(module.partition(".")[0])
    if spec is None or spec.origin is None or (spec.has_location and is_own_file(spec.origin)):
        return False
    __import__(module, fromlist=names)
    return True
