"""Limits on building a model, so that a slip in a number ends with a message and not when memory is gone."""

from __future__ import annotations

import _thread
import re
import signal
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import TypeVar

from ..runtime.interrupts import is_cleaning_up
from ..runtime.locations import is_own_file
from ..symbolic.limits import LimitError, current_limits, require_at_most

T = TypeVar("T")

_COUNTS_LAYERS = re.compile(r"(n|num)_(\w+_)?layers?|(en|de)coder_layers|layers_per_block|depths?")
_TICK_SECONDS = 0.1
# Programs hardly use SIGURG, and it is ignored if it arrives late. Windows lacks it.
_SIGNAL = getattr(signal, "SIGURG", signal.SIGTERM)


def require_buildable(settings: object, key: str = "") -> None:
    """Refuse at once a config that asks for absurdly many layers or labels. Others meet the limits as they build."""
    if isinstance(settings, dict):
        for name, value in settings.items():
            require_buildable(value, name)
    elif isinstance(settings, list):
        for value in settings:
            require_buildable(value, key)
    elif isinstance(settings, int) and key == "num_labels":
        require_at_most("labels", settings, f"the config's {key}")
    elif isinstance(settings, int) and _COUNTS_LAYERS.fullmatch(key):
        require_at_most("layers", settings, f"the config's {key}")


def build_within_limits(build: Callable[[], T]) -> T:
    """Call `build`, and stop it with `LimitError` once it passes the limit `seconds` or `objects`.

    The time that libraries take to import does not count. Only the main thread can be stopped.
    """
    if threading.current_thread() is not threading.main_thread():
        return build()
    watch = _Watch(sys._getframe())
    try:
        with watch:
            return build()
    except BaseException:
        # C++, or the model's own code, may have turned the interruption into another error.
        if watch.error is None:
            raise
    raise watch.error


class _Interruption(BaseException):
    """Not an `Exception`, which the model's code might catch."""


class _Watch(threading.Thread):
    """Looks at the main thread at each tick, and signals it once it is past a limit. That also ends a `sleep`."""

    def __init__(self, caller: FrameType) -> None:
        super().__init__(name="metatensor's limits on building", daemon=True)
        self.error: LimitError | None = None
        self._caller, self._limits, self._done = caller, current_limits(), threading.Event()
        self._main = threading.get_ident()

    def __enter__(self) -> None:
        self._handler = signal.signal(_SIGNAL, self._interrupt)
        self.start()

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self.join()
        signal.signal(_SIGNAL, self._handler or signal.SIG_DFL)
        del self._caller

    def run(self) -> None:
        most, seconds, last_tick, objects = self._limits, 0.0, time.monotonic(), sys.getallocatedblocks()
        while not self._done.wait(_TICK_SECONDS):
            now = time.monotonic()
            if not _is_importing_a_library(sys._current_frames().get(self._main), self._caller):
                seconds += now - last_tick
            last_tick = now
            if seconds > most.seconds:
                self.error = LimitError.of(f"building the model took more than {most.seconds:g} seconds", "seconds")
            elif sys.getallocatedblocks() - objects > most.objects:
                self.error = LimitError.of(f"building the model made more than {most.objects:,} objects", "objects")
            # At every tick, since an interruption can be put off or get lost.
            if self.error is not None and hasattr(signal, "pthread_kill"):
                signal.pthread_kill(self._main, _SIGNAL)
            elif self.error is not None:
                _thread.interrupt_main(_SIGNAL)

    def _interrupt(self, number: int, frame: FrameType | None) -> None:
        if self.error is None or self._done.is_set():
            return
        # Neither a patch nor a library may be left half made.
        if not is_cleaning_up(frame, self._caller) and not _is_importing_a_library(frame, self._caller):
            raise _Interruption


def _is_importing_a_library(frame: FrameType | None, caller: FrameType) -> bool:
    """Whether the body of a module that is not the user's is running in `frame`, or between that and `caller`."""
    while frame is not None and frame is not caller:
        if frame.f_code.co_name == "<module>" and not is_own_file(frame.f_code.co_filename):
            return True
        frame = frame.f_back
    return False
