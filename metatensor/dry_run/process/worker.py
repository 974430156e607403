"""The script's process: it enters its guard, and runs the script once, or with `--fit` in several forks."""

from __future__ import annotations

import ast
import gc
import importlib.util
import os
import sys
from collections.abc import Collection
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from ...core.cards import choosing
from ...runtime.locations import is_own_file
from ...symbolic import UndecidedError
from ...symbolic.limits import limits
from .. import guards
from ..isolation import Isolation
from ..messages import BAD_WRITES, CLOCK, NEEDS_COPIES, NO_GUARD, Render, read_answer, write_answer
from ..request import PLACEHOLDER, Answer, ScriptRequest, Search
from ..scratch import Scratch
from .search import largest_that_fits

if TYPE_CHECKING:
    from ..findings.result import ScriptResult
    from ..run import ScriptRun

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
    deliver = partial(_deliver, render, scratch.answer)
    with limits(**request.limits._asdict()), choosing(request.card) if request.card else nullcontext():
        try:
            from ..run import ScriptRun

            run = ScriptRun(request, isolation, lambda is_running: os.write(clock, CLOCK.pack(is_running, os.getpid())))
        except Exception as error:
            deliver(error)
        sys.path.insert(0, os.getcwd() if request.is_module else os.path.dirname(os.path.realpath(request.script)))
        if not request.fit:
            run.execute(request.arguments, deliver)
        _import_libraries(request)
        _leave(scratch.answer, largest_that_fits(partial(_try, run, request, isolation, render)))


def _deliver(render: Render, file: Path, result: ScriptResult | Exception) -> NoReturn:
    _leave(file, render(result))


def _leave(file: Path, answer: Answer | Search) -> NoReturn:
    """End the process at once. Its `atexit` functions could save, upload or wait."""
    with suppress(OSError):
        write_answer(file, answer)
    for stream in sys.stdout, sys.stderr:
        with suppress(Exception):
            stream.flush()
    os._exit(0 if file.exists() else 1)


def _import_libraries(request: ScriptRequest) -> None:
    """Carry out the script's first imports of installed packages, so that all runs share them."""
    # The script meets any of these errors again, at its own line.
    with suppress(Exception):
        spec = importlib.util.find_spec(request.script) if request.is_module else None
        file = request.script if spec is None else str(spec.origin)
        for statement in ast.parse(Path(file).read_bytes()).body:
            match statement:
                case ast.Import(names):
                    for each in names:
                        _import_if_installed(each.name, [])
                case ast.ImportFrom(str(module), names, 0):
                    _import_if_installed(module, [each.name for each in names])
                case ast.Expr(ast.Constant()):
                    pass
                case _:
                    # It may set a variable that later imports read.
                    break
    # This imports Dynamo, as the first optimizer would in every run.
    import torch

    torch.compiler.disable(lambda: None)


def _import_if_installed(module: str, names: list[str]) -> None:
    spec = importlib.util.find_spec(module.partition(".")[0])
    if spec is not None and spec.origin is not None and not is_own_file(spec.origin):
        __import__(module, fromlist=names)


def _try(run: ScriptRun, request: ScriptRequest, isolation: Isolation, render: Render, value: int) -> Answer:
    """One run of `--fit`, in a fork that has the imports."""
    scratch = isolation.scratch
    file = scratch.answer.with_name(f"answer{value}")
    print(f"dry-run: trying {value}", file=sys.stderr)
    scratch.withheld.clear()
    if (child := os.fork()) == 0:
        isolation.files.start_afresh()
        arguments = [argument.replace(PLACEHOLDER, str(value)) for argument in request.arguments]
        run.execute(arguments, partial(_deliver, render, file))
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if status == NEEDS_COPIES or (status in BAD_WRITES and isolation.large_files.has_spared_any):
        os._exit(NEEDS_COPIES)
    try:
        answer = read_answer(request, scratch, file, status)
    except UndecidedError as error:
        return render(error)
    assert isinstance(answer, Answer)
    return answer
