"""Reading and setting a running function's variables without changing when they are freed."""

from __future__ import annotations

import inspect
import sys
from types import FrameType

# The frame, our variable, and the argument of `getrefcount`.
_OWN_REFERENCES = 3


def variables_of(frame: FrameType) -> dict[str, object]:
    """Return a frame's variables.

    Before Python 3.13, `f_locals` leaves a copy in the frame, which would keep the last step's tensors alive.
    """
    snapshot = frame.f_locals
    variables = dict(snapshot)
    is_copy = frame.f_code.co_flags & inspect.CO_OPTIMIZED and isinstance(snapshot, dict)
    # The function itself may hold that copy, from `locals()`.
    if is_copy and sys.getrefcount(snapshot) <= _OWN_REFERENCES:
        snapshot.clear()
    return variables


def set_variable(frame: FrameType, name: str, value: object) -> None:
    """Assign to a variable of a running function."""
    variables = frame.f_locals
    variables[name] = value
    if sys.version_info < (3, 13):
        import ctypes

        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
        del variables
        variables_of(frame)
