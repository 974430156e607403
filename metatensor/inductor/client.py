"""Getting a region's schedule: from memory, from the disk, or else from the process in which Inductor runs."""

from __future__ import annotations

import atexit
import json
import os
import re
import sys
import tempfile
import threading
import zlib
from functools import cache
from pathlib import Path

import torch

from ..runtime import log
from ..runtime.children import WorkerProcess
from ..runtime.disk_cache import digest
from ..runtime.progress import report
from .messages import NUMBER, SCHEDULES, Event, Region, Schedule

_KEPT_IN_MEMORY = 256
# Halves and whole numbers may simplify a kernel, as an exponent does. Other floats, such as a learning rate, do not.
_INCIDENTAL = re.compile(rf'"{NUMBER}": [^}}]+|-?\b\d+(?:\.(?![05]\b)\d+(?:e[-+]\d+)?|e-\d+)')
# These would have Inductor write logs and graphs into the user's folders.
_DEBUG_VARIABLES = ("TORCH_COMPILE_DEBUG", "TORCH_TRACE", "TORCH_LOGS", "TORCH_LOGS_OUT")


class NoScheduleError(Exception):
    """A region cannot be scheduled. The message says why, and can follow "because"."""


class _Worker(WorkerProcess):
    """Inductor's process, which writes only in a temporary folder of its own."""

    def __init__(self) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="metatensor-inductor-", ignore_cleanup_errors=True)
        environment = {name: value for name, value in os.environ.items() if name not in _DEBUG_VARIABLES}
        environment |= dict.fromkeys(("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TMPDIR"), self._folder.name)
        # The order of sets must not change a schedule, and a card that is there is not the one that is modelled.
        environment |= {"PYTHONHASHSEED": "0", "CUDA_VISIBLE_DEVICES": "", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
        super().__init__(f"{__package__}.worker", environment, folder=self._folder.name)

    def end(self) -> None:
        super().end()
        self._folder.cleanup()


_lock = threading.RLock()
_worker: _Worker | None = None
# The schedule or the reason for none, by key.
_answers: dict[bytes, Schedule | str] = {}


def schedule_of(region: Region) -> Schedule:
    """What Inductor's code for the region does. Raises `NoScheduleError` if Inductor fails."""
    request = json.dumps(region)
    key = digest(_versions() + _INCIDENTAL.sub("?", request))
    with _lock:
        if key not in _answers:
            if len(_answers) >= _KEPT_IN_MEMORY:
                del _answers[next(iter(_answers))]
            _answers[key] = _answer(key, request, len(region.forward) + len(region.backward))
        answer = _answers[key]
    if isinstance(answer, str):
        raise NoScheduleError(answer)
    return answer


@cache
def _versions() -> str:
    """All that decides a schedule beside its region."""
    sources = [digest(file.read_bytes()) for file in sorted(Path(__file__).parent.glob("*.py"))]
    names = [name for name in os.environ if name.startswith("TORCHINDUCTOR_") and not name.endswith("_DIR")]
    variables = sorted((name, os.environ[name]) for name in names)
    return repr((torch.__version__, torch.version.git_version, sys.version, sources, variables))


def _answer(key: bytes, request: str, operator_count: int) -> Schedule | str:
    stored = SCHEDULES.fetch([key]).get(key)
    if stored is None:
        report(f"Inductor schedules a region of {operator_count:,} operators")
    line = _ask(request) if stored is None else zlib.decompress(stored)
    answer = json.loads(line)
    if "error" in answer:
        log.debug(__name__, "Inductor failed: %s", answer["traceback"])
        return f"Inductor failed on a region ({answer['error'][:200]})"
    if stored is None:
        SCHEDULES.store({key: zlib.compress(line)})
    found = Schedule(*answer["schedule"])
    forward, backward = ([Event(*row) for row in rows] for rows in (found.forward, found.backward))
    return found._replace(forward=forward, backward=backward)


def _ask(request: str) -> bytes:
    global _worker
    line = b""
    try:
        if _worker is None or not _worker.is_ours:
            _worker = _Worker()
        line = _worker.send(f"{request}\n".encode()).readline()
    except OSError as error:
        log.debug(__name__, "cannot reach Inductor's process: %r", error)
    finally:
        # After Ctrl-C too, or the next request would get this one's answer.
        if not line.endswith(b"\n"):
            end_worker()
    if not line.endswith(b"\n"):
        raise NoScheduleError("the process for Inductor did not start, crashed or ran out of memory")
    return line


@atexit.register
def end_worker() -> None:
    """End the worker now, if there is one."""
    global _worker
    with _lock:
        if _worker is not None and _worker.is_ours:
            _worker.end()
        _worker = None
