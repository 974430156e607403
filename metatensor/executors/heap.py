"""Letting a chunk reuse the memory that it has freed.

Dask starts its workers with `MALLOC_TRIM_THRESHOLD_`, so glibc hands every freed array back to the system at once. Each
result of each operator then faults its pages in anew, which costs a transformer about a quarter of its time. The
thresholds are the whole process's, so only a process that Dask started for a worker has them changed.
"""

from __future__ import annotations

import ctypes
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager

# The parameters of `mallopt`, with the default and the most that glibc allows for the second.
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
_DEFAULT_BYTES, _MOST_BYTES = 128 << 10, 32 << 20


@contextmanager
def freed_memory_kept() -> Iterator[None]:
    """Keep freed memory within the block. Afterwards it goes back to the system, and the thresholds are as before."""
    threshold = os.environ.get("MALLOC_TRIM_THRESHOLD_", "")
    has_dasks_settings = threshold.isdigit() and "MALLOC_MMAP_THRESHOLD_" not in os.environ
    if not (has_dasks_settings and _is_worker_process() and platform.libc_ver()[0] == "glibc"):
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_MMAP_THRESHOLD, _MOST_BYTES)
    libc.mallopt(_TRIM_THRESHOLD, 2 * _MOST_BYTES)
    try:
        yield
    finally:
        libc.mallopt(_MMAP_THRESHOLD, _DEFAULT_BYTES)
        libc.mallopt(_TRIM_THRESHOLD, int(threshold))
        libc.malloc_trim(0)


def _is_worker_process() -> bool:
    """Whether a nanny of Dask's started this process. The variable does not tell: a nanny sets it in its parent too."""
    try:
        return sys.modules["distributed"].get_worker().nanny is not None
    except (KeyError, ValueError):
        return False
