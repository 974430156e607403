"""Sharing a list of tasks with other processes, so that a plan's traces use more than one core.

The workers are new interpreters, since a fork would inherit PyTorch's threads and the Hub's connections. They only
save time: whatever one of them fails to deliver, the calling process does itself.
"""

from __future__ import annotations

import gc
import multiprocessing
import os
import pickle
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING, TypeVar

from ...runtime import log
from ...symbolic.limits import current_limits, limits

if TYPE_CHECKING:
    from multiprocessing.connection import Connection
    from multiprocessing.sharedctypes import SynchronizedArray

T = TypeVar("T")


def usable_cores() -> int:
    """How many cores this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def run_all(tasks: Sequence[Callable[[], T]], processes: int) -> list[T]:
    """Return each task's result, from up to that many processes. The tasks and their results must be picklable.

    This process takes tasks from the start of the list, and the workers from its end.
    """
    results: dict[int, T] = {}
    with ExitStack() as stack:
        taken, readers = None, []
        # A system may lack shared memory, or allow no more processes.
        with suppress(OSError, ImportError):
            for _ in range(min(processes, len(tasks)) - 1):
                taken = taken or multiprocessing.get_context("spawn").Array("b", len(tasks))
                readers.append(stack.enter_context(_worker(tasks, taken)))
        for index, task in enumerate(tasks):
            if taken is None or _take(taken, index):
                results[index] = task()
        for reader in readers:
            if len(results) < len(tasks):
                with suppress(EOFError, OSError):
                    results |= reader.recv()
    return [results[index] if index in results else task() for index, task in enumerate(tasks)]


def _take(taken: SynchronizedArray[int], index: int) -> bool:
    """Mark a task as taken. False if it already was."""
    with taken.get_lock():
        was_free, taken[index] = not taken[index], True
    return was_free


@contextmanager
def _worker(tasks: Sequence[Callable[[], object]], taken: SynchronizedArray[int]) -> Iterator[Connection]:
    """A block in which a worker runs. Yields the connection on which its results arrive, by their tasks' indices."""
    context = multiprocessing.get_context("spawn")
    reader, writer = context.Pipe(duplex=False)
    settings = current_limits()._asdict(), gc.get_threshold()
    process = context.Process(target=_work, args=(pickle.dumps(tasks), taken, writer, *settings))
    with reader:
        with writer:
            process.start()
        try:
            yield reader
        finally:
            process.kill()
            process.join()


def _work(
    pickled: bytes,
    taken: SynchronizedArray[int],
    writer: Connection,
    own_limits: dict[str, float],
    thresholds: tuple[int, int, int],
) -> None:
    # Ctrl-C is for the caller, which then ends its workers. What a model prints must not mix with the answer.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    sys.stdout = sys.stderr
    gc.set_threshold(*thresholds)
    results, caller = {}, multiprocessing.parent_process()
    try:
        with limits(**own_limits):
            for index, task in reversed(list(enumerate(pickle.loads(pickled)))):
                if caller is not None and caller.is_alive() and _take(taken, index):
                    results[index] = task()
    except Exception as error:
        log.debug(__name__, "a task failed in a worker, and is left to the caller: %r", error)
    with suppress(OSError):
        writer.send(results)
