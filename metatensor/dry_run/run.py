"""One dry run, in the script's own process: running the script, and ending at a limit, an error or its end."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Callable, Sequence
from functools import partial
from types import FrameType
from typing import NoReturn

from .. import torch_private
from ..symbolic.limits import LimitError
from ..workloads.model import TargetError
from .adding_up import result_of
from .answers import Ending
from .commands.starting import start
from .findings.faults import error_behind, own_lines
from .findings.result import ScriptResult
from .isolation import Isolation
from .messages import NEEDS_COPIES
from .ranks.history import Turn
from .request import ScriptRequest
from .unseen import own_place
from .world import World

# Tells `runtime.locations` that frames above this module are not the script's.
_IS_TRACE_BOUNDARY = True
# Takes the result, or what went wrong in adding up, and ends the process.
Deliver = Callable[[ScriptResult | Exception], NoReturn]


class ScriptRun:
    """From its construction on, this process is a script's world. `execute` may follow in a fork of it."""

    def __init__(self, request: ScriptRequest, isolation: Isolation, set_clock: Callable[[bool], object]) -> None:
        """`set_clock` tells the supervisor whether the script's time is running."""
        self._request, self._isolation, self._set_clock = request, isolation, set_clock
        self._finishing, self._is_adding_up = threading.RLock(), False
        self._world = World(request, isolation, self._stop, self._reach_limit, partial(self._finish, Ending.FINISHED))

    def execute(self, arguments: Sequence[str], deliver: Deliver, turn: Turn) -> NoReturn:
        """Run the script as `__main__`. The process ends where the run does, so no `finally` of the script's runs."""
        request, self._deliver, self._process = self._request, deliver, os.getpid()
        signal.signal(signal.SIGXCPU, self._out_of_time)
        self._world.skipper.start()
        self._world.ranks.become(turn)
        self._set_clock(True)
        try:
            try:
                start(self._world, arguments)
            except SystemExit as exiting:
                if exiting.code:
                    self._finish(Ending.ERROR, error_behind(exiting))
        except LimitError:
            self._reach_limit(f"it made {request.limits.operators:,.0f} calls, and --limit operators=N allows more")
        except Exception as error:
            # Python's own words say why there is no such module.
            is_absent = request.is_module and type(error) is ImportError and not own_lines(error)
            self._finish(Ending.ERROR, TargetError(str(error)) if is_absent else error)
        self._finish(Ending.FINISHED)

    def _stop(self) -> None:
        self._finish(Ending.STEADY if self._request.steps is None else Ending.STEPS)

    def _out_of_time(self, number: int, frame: FrameType | None) -> None:
        if self._is_adding_up:
            return
        place = own_place(frame)
        where = f" and was at {place}" if place.file else ""
        self._reach_limit(f"it took {self._request.limits.seconds:g} seconds{where}, and --limit seconds=N allows more")

    def _reach_limit(self, reason: str) -> NoReturn:
        self._world.refusals[:] = [error for error in self._world.refusals if not isinstance(error, LimitError)]
        self._world.warnings.insert(0, f"The run was cut off, so later memory is not counted: {reason}.")
        self._finish(Ending.LIMIT)

    def _finish(self, ending: Ending, raised: Exception | None = None) -> NoReturn:
        if os.getpid() != self._process:
            # A fork of the script's own has come to its end.
            os._exit(0)
        if raised is not None and self._isolation.needs_copies(raised):
            os._exit(NEEDS_COPIES)
        with self._finishing:
            self._is_adding_up = True
            self._set_clock(False)
            result: ScriptResult | Exception
            try:
                if ending is not Ending.LIMIT:
                    self._world.models.name_all()
                with torch_private.no_modes():
                    result = self._world.outside.run(result_of, self._world, ending, raised)
            except Exception as error:
                result = error
            with torch_private.no_modes():
                self._world.outside.run(self._deliver, result)
            raise AssertionError("delivering ends the process")
