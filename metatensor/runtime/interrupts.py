"""Making sure that Ctrl-C reaches the caller, and that it leaves nothing half undone.

Python raises `KeyboardInterrupt` wherever it happens to be. In a finalizer it is then dropped, C++ may turn it into
another error, and in an `__enter__` or `__exit__` it leaves a mode or a patch on. So for the length of a call, the
signal handlers are wrapped: an interrupt is noted, put off while such code runs, and raised again if it gets lost.
"""

from __future__ import annotations

import signal
import sys
import threading
import weakref
from collections.abc import Callable
from functools import wraps
from types import FrameType
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

# Programs also raise KeyboardInterrupt from handlers of their own, to stop on a timer or on request.
_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGALRM") if hasattr(signal, name)]
_CLEANUP_FUNCTIONS = frozenset(["__enter__", "__exit__", "__del__"])
_FINALIZER_FILES = weakref.__file__, weakref.WeakSet.__init__.__code__.co_filename


def is_cleaning_up(frame: FrameType | None, caller: FrameType) -> bool:
    """Whether a finalizer, an `__enter__` or an `__exit__` is running in `frame`, or between that and `caller`."""
    while frame is not None and frame is not caller:
        if frame.f_code.co_name in _CLEANUP_FUNCTIONS or frame.f_code.co_filename in _FINALIZER_FILES:
            return True
        frame = frame.f_back
    return False


class _Guard:
    """The signal handler for one call."""

    def __init__(self, caller: FrameType) -> None:
        self.interrupt: KeyboardInterrupt | None = None
        self.is_active = True
        self._caller = caller
        self._handlers: dict[int, Callable[[int, FrameType | None], Any]] = {}
        self._profiler = sys.getprofile()

    def install(self) -> None:
        for number in _SIGNALS:
            if callable(handler := signal.getsignal(number)):
                self._handlers[number] = handler
                signal.signal(number, self)

    def remove(self) -> None:
        self._stop_waiting()
        for number, handler in self._handlers.items():
            if signal.getsignal(number) is self:
                signal.signal(number, handler)
        del self._caller

    def __call__(self, number: int, frame: FrameType | None) -> None:
        try:
            self._handlers[number](number, frame)
        except KeyboardInterrupt as interrupt:
            # A second one does not wait, since the clean-up itself may be what hangs.
            is_first, self.interrupt = self.interrupt is None, interrupt
            if not is_first:
                raise
            if self.is_active:
                if not is_cleaning_up(frame, self._caller):
                    raise
                sys.setprofile(self._raise_when_safe)

    def _raise_when_safe(self, frame: FrameType, event: str, _: object) -> None:
        if self.interrupt and self.is_active and event == "call" and not is_cleaning_up(frame, self._caller):
            self._stop_waiting()
            raise self.interrupt

    def _stop_waiting(self) -> None:
        if sys.getprofile() == self._raise_when_safe:
            sys.setprofile(self._profiler if callable(self._profiler) else None)


_guards: list[_Guard] = []


def interruptible(function: Callable[P, T]) -> Callable[P, T]:
    """Wrap a function so that Ctrl-C during a call always ends it with `KeyboardInterrupt`."""

    @wraps(function)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> T:
        if threading.current_thread() is not threading.main_thread():
            return function(*args, **kwargs)
        if _guards:
            try:
                return function(*args, **kwargs)
            finally:
                _raise_if_interrupted(_guards[0])
        guard = _Guard(sys._getframe())
        try:
            _guards.append(guard)
            guard.install()
            return function(*args, **kwargs)
        finally:
            guard.is_active = False
            _guards.clear()
            guard.remove()
            _raise_if_interrupted(guard)

    return guarded


def _raise_if_interrupted(guard: _Guard) -> None:
    if guard.interrupt is not None and guard.interrupt is not sys.exception():
        raise guard.interrupt from None
