"""Starting the script's process, and leaving nothing of it behind."""

from __future__ import annotations

import importlib.util
import os
import pickle
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from ...inductor.messages import SCHEDULES
from ...runtime import log
from ...symbolic import SpecError, UndecidedError
from ...workloads.model import TargetError
from ..answers import ScriptAnswer, Search
from ..commands.parsing import is_launcher, with_command
from ..messages import NO_GUARD, Render, read_answer
from ..request import PLACEHOLDER, Handover, ScriptRequest
from ..scratch import Scratch
from .environment import environment_for

_STANDARD_ERROR = 2
_MOST_HANDOVERS = 6


def dry_run(request: ScriptRequest, render: Render) -> ScriptAnswer | Search:
    """Run the script, or with `fit` run it for several values. What it prints goes to standard error."""
    for _ in range(_MOST_HANDOVERS):
        _require_valid(request)
        found = _run_program(_as_one_process(request) if is_launcher(request) else request, render)
        if not isinstance(found, Handover):
            return found
        request = _taken_over(request, found)
        log.debug(__name__, "starting again with %s, and ranks: %s", request.script, request.world_size)
    raise UndecidedError(f"{request.script} starts one launcher after another")


def _as_one_process(request: ScriptRequest) -> ScriptRequest:
    """A launcher runs once, and may count the GPUs to know how many ranks to start."""
    return replace(request, fit=False, world_size=None, gpus=request.world_size or request.gpus)


def _taken_over(request: ScriptRequest, handover: Handover) -> ScriptRequest:
    """Return the request for what a program was about to start."""
    following = replace(request, gpus=handover.gpus, variables={**request.variables, **handover.variables})
    if handover.ranks_of_node is not None:
        following = following.with_ranks(handover.ranks_of_node, handover.nodes)
    if handover.command is None:
        return following
    if not is_launcher(request):
        following = replace(following, launched_by=os.path.basename(request.script))
    words = list(handover.command)
    # Launchers pass their last arguments on as they are, so those get their placeholders back.
    for from_end, (filled, written) in enumerate(zip(handover.arguments[::-1], request.arguments[::-1]), 1):
        if from_end > len(words) or words[-from_end] != filled:
            break
        words[-from_end] = written
    return with_command(following, words)


def _run_program(request: ScriptRequest, render: Render) -> ScriptAnswer | Search | Handover:
    scratch = Scratch(Path(tempfile.mkdtemp(prefix="dry-run-")).resolve())
    try:
        scratch.create()
        scratch.request.write_bytes(pickle.dumps((request, render)))
        with SCHEDULES.lent_to(scratch.cache):
            status = _run_supervisor(request, scratch)
        if status == NO_GUARD:
            reasons = "; ".join(scratch.guard_failures.entries()) or f"there is none for {sys.platform}"
            raise SpecError(
                f"the script was not run, since this system has no guard that would keep it from changing files "
                f"({reasons}). --unguarded runs it all the same: compiled code and other programs can then change "
                "real files and use the network"
            )
        if handovers := scratch.handovers.entries():
            return Handover(*handovers[0])
        return read_answer(request, scratch, scratch.answer, status)
    finally:
        scratch.remove()


def _require_valid(request: ScriptRequest) -> None:
    if os.name != "posix":
        raise SpecError("dry-run needs Linux or macOS; on Windows, use WSL")
    if importlib.util.find_spec("torch") is None:
        raise TargetError("dry-run needs torch; install this package beside the script's own libraries")
    if request.fit and not any(PLACEHOLDER in argument for argument in request.arguments):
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
