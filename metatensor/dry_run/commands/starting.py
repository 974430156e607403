"""Running a request's program as `__main__`: a script, a module, an installed command, a notebook or `-c`."""

from __future__ import annotations

import linecache
import os
import runpy
import sys
from collections.abc import Sequence
from importlib.metadata import EntryPoint
from types import ModuleType

from ...runtime.locations import SourceLocation
from ...workloads.model import TargetError
from ..request import LOCAL_RANK
from ..skipping.instrumentation import compile_with_probes
from ..unseen import Unseen
from ..world import World
from .handover import Launchers
from .notebooks import Notebook
from .parsing import is_launcher

# Tells `runtime.locations` that frames above this module are not the script's.
_IS_TRACE_BOUNDARY = True


def start(world: World, arguments: Sequence[str]) -> None:
    """Run the program with these arguments, to its end."""
    request, local_rank = world.request, os.environ.get("LOCAL_RANK", "0")
    sys.argv = [request.script, *[argument.replace(LOCAL_RANK, local_rank) for argument in arguments]]
    if request.launched_by is not None:
        world.unseen.append(Unseen(f"what {request.launched_by} does after its launch", SourceLocation()))
    Launchers(request, world.isolation.scratch.handovers, lambda: bool(world.models.batches)).install()
    if not is_launcher(request):
        _run_program(world)
        return
    try:
        _run_program(world)
    except Exception as error:
        raise TargetError(f"{os.path.basename(request.script)} refused the command: {error}") from None
    except SystemExit as exiting:
        if exiting.code:
            raise
    raise TargetError(f"{os.path.basename(request.script)} started no script")


def _run_program(world: World) -> None:
    request = world.request
    if request.entry_point is not None:
        sys.exit(EntryPoint("", request.entry_point, "console_scripts").load()())
    elif request.code is not None:
        _run_code(request.code, request.script)
    elif request.is_module:
        runpy.run_module(request.script, run_name="__main__", alter_sys=True)
    elif request.script.endswith(".ipynb"):
        _run_notebook(world)
    else:
        runpy.run_path(os.path.abspath(request.script), run_name="__main__")


def _run_code(code: str, name: str) -> None:
    linecache.cache[name] = len(code), None, [f"{line}\n" for line in code.splitlines()], name
    main = sys.modules["__main__"] = ModuleType("__main__")
    exec(compile_with_probes(code.encode(), name), vars(main))


def _run_notebook(world: World) -> None:
    notebook = Notebook(world.request.script)
    if notebook.skipped:
        lines = [place.with_source() for place in notebook.skipped]
        world.warnings.append("\n  ".join(["These lines are IPython's own, and were skipped:", *lines]))
    world.unseen += [Unseen("a program that the notebook starts", place) for place in notebook.programs]
    main = sys.modules["__main__"] = ModuleType("__main__")
    notebook.run(main, compile_with_probes)
