"""How the processes of a dry run tell each other of its progress and its answer."""

from __future__ import annotations

import os
import pickle
import signal
import struct
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from ..symbolic import UndecidedError
from .answers import ScriptAnswer, Search
from .request import ScriptRequest
from .scratch import Scratch

if TYPE_CHECKING:
    from .findings.result import ScriptResult

# Turns a result into its report. It is called in the script's process, so it must be picklable.
Render = Callable[["ScriptResult | Exception"], ScriptAnswer]
# The statuses with which the script's process asks for another try.
NO_GUARD, NEEDS_COPIES = 201, 202
# A write to memory that is mapped read-only ends it so.
BAD_WRITES = (-signal.SIGSEGV, -signal.SIGBUS) if os.name == "posix" else ()
# What it tells the supervisor: whether the script's time is running from now on, and its process.
CLOCK = struct.Struct("?q")


def write_answer(file: Path, answer: ScriptAnswer | Search) -> None:
    """Write it whole or not at all, as the disk may be full."""
    unfinished = file.with_suffix(".unfinished")
    unfinished.write_bytes(pickle.dumps(answer))
    os.replace(unfinished, file)


def read_answer(request: ScriptRequest, scratch: Scratch, file: Path, status: int) -> ScriptAnswer | Search:
    """What a process of ours left in `file` before it ended with `status`."""
    if file.exists():
        answer: ScriptAnswer | Search = pickle.loads(file.read_bytes())
        return answer
    if scratch.killed.entries():
        raise UndecidedError(
            f"the script was killed, since it did not stop after {request.limits.seconds:g} seconds; "
            "--limit seconds=N allows more"
        )
    how = f"was ended by {signal.Signals(-status).name}" if status < 0 else f"ended with status {status}"
    raise UndecidedError(f"the script's process {how} before there was an answer")
