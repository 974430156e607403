"""Starting the worker, and talking to it."""

from __future__ import annotations

import atexit
import os
import pickle
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from ...runtime.children import WorkerProcess
from ...runtime.errors import RunError
from .machine import Machine, note_fresh_machine

T = TypeVar("T")
# Only CUDA's default allocator counts requested bytes.
_ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_NO_CUDA_MEMORY_CACHING")


class WorkerEndedError(RunError):
    """The worker crashed, was killed, or had waited long enough."""


class _Process(WorkerProcess):
    """A worker that has the settings of `machine`."""

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        environment = {name: value for name, value in os.environ.items() if name not in _ALLOCATOR_VARIABLES}
        # `multiprocessing` would run the user's script again, and a fork cannot use OpenMP or CUDA.
        with tempfile.TemporaryFile() as messages:
            super().__init__(f"{__package__}.worker", environment | {"KINETO_LOG_LEVEL": "6"}, messages)
            try:
                self.ask(note_fresh_machine)
                self.ask(machine.adopt)
            except WorkerEndedError:
                messages.seek(0)
                *_, cause = ["it gave no reason", *messages.read().decode(errors="replace").strip().splitlines()]
                raise RunError(f"cannot start the process that measures: {cause}") from None

    def ask(self, request: Callable[[], T]) -> T:
        message = pickle.dumps(request)
        try:
            answer: T = pickle.load(self.send(message))
        except BaseException as error:
            # After Ctrl-C too, or the next request would get this one's answer.
            self.end()
            if isinstance(error, OSError | EOFError | pickle.UnpicklingError):
                raise WorkerEndedError("the process that measures crashed or ran out of memory") from None
            raise
        return answer


_lock = threading.RLock()
_process: _Process | None = None


def ask_worker(machine: Machine, request: Callable[[], T]) -> T:
    """Call a function in a process that is set up as `machine` says. One call runs at a time."""
    global _process
    with _lock:
        if _process is not None and _process.is_ours and _process.machine == machine:
            # It may have ended for want of work, or from damage that an earlier call did. A new one settles that.
            with suppress(WorkerEndedError):
                if _process.is_alive:
                    return _process.ask(request)
        end_worker()
        _process = _Process(machine)
        return _process.ask(request)


@atexit.register
def end_worker() -> None:
    """End the worker now, if there is one."""
    global _process
    with _lock:
        if _process is not None and _process.is_ours:
            _process.end()
        _process = None
