"""Calling the C library for what `os` lacks."""

from __future__ import annotations

import ctypes
import os

_libc = ctypes.CDLL(None, use_errno=True)


def call(function: str, *arguments: object, what: str = "") -> int:
    """Call a function that returns -1 on failure, and raise `OSError` for that, which names `what` was tried."""
    # A plain `int` would be passed in 32 bits, and leave the rest of a variadic argument undefined.
    passed = [ctypes.c_long(argument) if isinstance(argument, int) else argument for argument in arguments]
    result: int = getattr(_libc, function)(*passed)
    if result == -1:
        number = ctypes.get_errno()
        raise OSError(number, f"{what or function}: {os.strerror(number)}")
    return result
