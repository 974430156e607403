"""Having macOS's sandbox refuse writes and connections. It is the one behind `sandbox-exec`."""

from __future__ import annotations

import ctypes
import json
from pathlib import Path

from .libc import call

# Where rules overlap, the last one counts. POSIX semaphores and shared memory are no files on macOS.
_PROFILE = """
(version 1)
(allow default)
(deny file-write* network-outbound)
(allow file-write* (subpath {folder}))
(allow network-outbound (remote unix-socket (subpath {folder})))
(allow file-write-data (regex #"^/dev/(null|zero|tty.*|ptmx|fd/.*|dtracehelper)$"))
"""


def allow_writes_only_in(folder: Path) -> None:
    """Restrict this process and all that it starts."""
    profile = _PROFILE.format(folder=json.dumps(str(folder), ensure_ascii=False))
    call("sandbox_init", profile.encode(), 0, ctypes.byref(ctypes.c_char_p()))
