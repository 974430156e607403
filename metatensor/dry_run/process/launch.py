"""Starting the script's process, and leaving nothing of it behind."""

from __future__ import annotations

import importlib.util
import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

from ...symbolic import SpecError
from ...workloads.model import TargetError
from ..messages import NO_GUARD, Render, read_answer
from ..request import PLACEHOLDER, Answer, ScriptRequest, Search
from ..scratch import Scratch
from .environment import environment_for

_STANDARD_ERROR = 2


def dry_run(request: ScriptRequest, render: Render) -> Answer | Search:
    """Run the script, or with `fit` run it for several values. What it prints goes to standard error."""
    _require_valid(request)
    scratch = Scratch(Path(tempfile.mkdtemp(prefix="dry-run-")).resolve())
    try:
        scratch.create()
        scratch.request.write_bytes(pickle.dumps((request, render)))
        status = _run_supervisor(request, scratch)
        if status == NO_GUARD:
            reasons = "; ".join(scratch.guard_failures.entries()) or f"there is none for {sys.platform}"
            raise SpecError(
                f"the script was not run, since this system has no guard that would keep it from changing files "
                f"({reasons}). --unguarded runs it all the same: compiled code and other programs can then change "
                "real files and use the network"
            )
        return read_answer(request, scratch, scratch.answer, status)
    finally:
        scratch.remove()


def _require_valid(request: ScriptRequest) -> None:
    if os.name != "posix":
        raise SpecError("dry-run needs Linux or macOS; on Windows, use WSL")
    if importlib.util.find_spec("torch") is None:
        raise TargetError("dry-run needs torch; install this package beside the script's own libraries")
    if not request.is_module and not os.path.isfile(request.script):
        raise TargetError(f"there is no script {request.script}; for a module, write -m {request.script}")
    if request.fit and not any(PLACEHOLDER in each for each in request.arguments):
        raise SpecError("--fit needs {} among the script's arguments, as in: train.py --batch-size {}")
    if request.fit and not request.must_fit_card and request.budget is None:
        raise SpecError("--fit needs --budget or --gpu")


def _run_supervisor(request: ScriptRequest, scratch: Scratch) -> int:
    """It has a session of its own, so that Ctrl-C comes here, and the script's own handlers do not run."""
    # When this pipe closes, even because we are killed, the supervisor ends the script and cleans up.
    watched, held = os.pipe()
    supervisor = subprocess.Popen(
        [sys.executable, "-B", "-P", "-m", f"{__package__}.supervisor", str(scratch.root), str(watched)],
        env=environment_for(request, scratch),
        stdout=_STANDARD_ERROR,
        pass_fds=[watched],
        start_new_session=True,
    )
    try:
        return supervisor.wait()
    finally:
        os.close(held)
        supervisor.wait()
        os.close(watched)
