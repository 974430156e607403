"""Whether other threads run the user's code during a trace."""

from __future__ import annotations

import sys
import threading
from types import FrameType

from .locations import Origin, frames_outward, origin_of_file

# The thread of each trace that is running.
_tracing: dict[object, int] = {}
_lock = threading.RLock()


class OtherThreads:
    """Watches the other threads that are in the user's code, or in a trace, for the length of one trace."""

    def __init__(self) -> None:
        # The innermost frame of each, if they all wait. None if any is at work.
        self._waiting = _waiting_frames()
        self.exist = self._waiting != {}

    def start(self) -> None:
        with _lock:
            _tracing[self] = threading.get_ident()

    def stop(self) -> None:
        self._waiting = None
        with _lock:
            del _tracing[self]

    def may_have_run(self) -> bool:
        """Whether any has moved on from the call of Python's library that it waited in, such as a `join`."""
        return self._waiting is None or self._waiting != _waiting_frames()


def _waiting_frames() -> dict[int, FrameType] | None:
    own = threading.get_ident()
    with _lock:
        # To hold a frame of another trace, however briefly, would lengthen the lives of its tensors.
        if any(thread != own for thread in _tracing.values()):
            return None
        frames = sys._current_frames()
        del frames[own]
        frames = {thread: frame for thread, frame in frames.items() if _works_for_user(frame)}
    origins = {origin_of_file(frame.f_code.co_filename) for frame in frames.values()}
    return frames if origins <= {Origin.PYTHON} else None


def _works_for_user(frame: FrameType) -> bool:
    """Whether a thread is in the user's code or ours. Those of notebooks and progress bars touch no model."""
    return not {Origin.USER, Origin.TRACER}.isdisjoint(
        [origin_of_file(caller.f_code.co_filename) for caller in frames_outward(frame)]
    )
