"""Sharing a kernel's work among the cores. NumPy releases the interpreter's lock inside each of its loops."""

from __future__ import annotations

import math
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from functools import cache
from itertools import product
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from concurrent.futures import Future, ThreadPoolExecutor

T = TypeVar("T")
# So many elements of a few operands fit a core's own cache, and take far longer than Python needs to start on them.
BLOCK_ELEMENTS = 1 << 17
# With more threads, they would mostly wait for the interpreter's lock.
_MOST_THREADS = 4

_is_alone = ContextVar("metatensor_one_thread", default=False)


@cache
def _thread_count() -> int:
    """The threads to use, as for BLAS: the cores that the process may use, unless OMP_NUM_THREADS says fewer."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return max(min(cores, int(asked) if asked.isdecimal() else cores, _MOST_THREADS), 1)


@cache
def _pool() -> ThreadPoolExecutor:
    # This import fails once the main thread has ended.
    from concurrent.futures import ThreadPoolExecutor

    return ThreadPoolExecutor(_MOST_THREADS - 1, "metatensor")


if hasattr(os, "register_at_fork"):
    # A child has the pool but not its threads.
    os.register_at_fork(after_in_child=_pool.cache_clear)


@contextmanager
def on_one_thread() -> Iterator[None]:
    """Keep kernels on the calling thread within the block, for a caller that keeps every core busy itself."""
    token = _is_alone.set(True)
    try:
        yield
    finally:
        _is_alone.reset(token)


def share(tasks: Sequence[T], work: Callable[[Iterator[T]], None]) -> None:
    """Call `work` on each thread, with one iterator from which all of them take the tasks."""
    waiting = iter(tasks)
    count = 1 if _is_alone.get() else min(_thread_count(), len(tasks))
    if count < 2:
        work(waiting)
        return
    with on_one_thread():
        helpers: list[Future[None]] = []
        try:
            with _unless_shutting_down():
                helpers.extend(_pool().submit(copy_context().run, work, waiting) for _ in range(count - 1))
            work(waiting)
        finally:
            # After an error or a Ctrl-C, the others find no more tasks.
            deque(waiting, maxlen=0)
            errors = [helper.exception() for helper in helpers if not helper.cancel()]
    if error := next(filter(None, errors), None):
        raise error


@contextmanager
def _unless_shutting_down() -> Iterator[None]:
    """Ignore a pool's refusal of work once the main thread has ended. The caller then does all of it."""
    try:
        yield
    except RuntimeError as error:
        if "shutdown" not in str(error):
            raise


def for_each(tasks: Sequence[T], function: Callable[[T], object]) -> None:
    """Call `function` with each task, in any order and on any thread."""

    def work(waiting: Iterator[T]) -> None:
        for task in waiting:
            function(task)

    share(tasks, work)


def row_blocks(shape: Sequence[int], leading: int, most_elements: int = BLOCK_ELEMENTS) -> list[tuple[slice, ...]]:
    """Indices that cut the first `leading` axes so that each part has `most_elements` at most, if that can be."""
    cut = next((axis for axis in range(leading) if math.prod(shape[axis + 1 :]) <= most_elements), leading - 1)
    stretches = pieces(shape[cut], 1, max(most_elements // max(math.prod(shape[cut + 1 :]), 1), 1))
    outers = [[slice(at, at + 1) for at in position] for position in product(*map(range, shape[:cut]))]
    inner = [slice(0, size) for size in shape[cut + 1 : leading]]
    return [(*outer, stretch, *inner) for outer in outers for stretch in stretches]


def pieces(length: int, elements_each: int, most_elements: int = BLOCK_ELEMENTS) -> list[slice]:
    """An axis in stretches of about equal length, of which each has about `most_elements`, or else one entry."""
    count = min(max(-(-length * elements_each // most_elements), 1), length)
    return [slice(length * index // count, length * (index + 1) // count) for index in range(count)]
