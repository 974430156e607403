"""What holds while tasks run: freed memory is kept, and BLAS has one thread, since Dask has a task on each core."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache

from threadpoolctl import ThreadpoolController

from .heap import freed_memory_kept
from .numpy.registry import scipy_linalg
from .numpy.threads import on_one_thread


@cache
def _libraries() -> ThreadpoolController:
    # SciPy brings a BLAS of its own, and only libraries that are loaded can be found.
    scipy_linalg()
    return ThreadpoolController().select(user_api="blas")


class _ProcessLimit:
    """The first task to start sets what is for the whole process, and the last to end undoes it."""

    def __init__(self) -> None:
        self._lock, self._tasks, self._undo = threading.Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._tasks:
                self._undo.enter_context(freed_memory_kept())
                # Only the thread that set OpenBLAS's limit may lift it, and those two tasks may be on different ones.
                keeper, limit = self._undo.enter_context(ThreadPoolExecutor(1)), ExitStack()
                keeper.submit(lambda: limit.enter_context(_libraries().limit(limits=1))).result()
                self._undo.callback(keeper.submit, limit.close)
            self._tasks += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._tasks -= 1
            if not self._tasks:
                self._undo.close()


_PROCESS_LIMIT = _ProcessLimit()


@contextmanager
def task_settings() -> Iterator[None]:
    """Limit BLAS and our kernels to one thread for a task. BLAS's limit is the process's, or on OpenMP the thread's."""
    with _PROCESS_LIMIT, _libraries().limit(limits=1), on_one_thread():
        yield
