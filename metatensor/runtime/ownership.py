"""Which variables a function reads, and whether other threads run the user's code."""

from __future__ import annotations

import dis
import sys
import threading
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType, FrameType, FunctionType

from .locations import Origin, origin_of_file

_ADDING_METHODS = frozenset(["add", "append", "appendleft", "extend", "update"])


def with_inner_code(code: CodeType) -> Iterator[CodeType]:
    """The code, and that of the functions and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from with_inner_code(constant)


def globals_assigned(code: CodeType) -> list[str]:
    """The globals that the code assigns to, which need not exist yet."""
    # Disassembling is slow, and few functions have such an instruction. Every second byte is an operation.
    parts = [part for part in with_inner_code(code) if dis.opmap["STORE_GLOBAL"] in part.co_code[::2]]
    return [each.argval for part in parts for each in dis.get_instructions(part) if each.opname == "STORE_GLOBAL"]


def adds_by_own_code(kind: type) -> bool:
    """Whether a class has its own `update`, `append` or the like. Unlike a container's, that may read what it holds."""
    return any(
        type(getattr(kind, name, None)) is FunctionType for name in (*_ADDING_METHODS, "__setitem__", "__iadd__")
    )


@lru_cache(256)
def names_read(code: CodeType) -> frozenset[str]:
    """The variables whose contents can affect what the code does.

    `seen.append(x)`, `seen[key] = x` and `calls += 1` load a variable only to add to it. Such a load begins at the
    same place in the source as the store or the method does.
    """
    names: set[str] = set()
    for part in with_inner_code(code):
        loads, additions = [], set()
        for each in dis.get_instructions(part):
            start = each.positions and (each.positions.lineno, each.positions.col_offset)
            is_attribute = each.opname in ("LOAD_ATTR", "LOAD_METHOD")
            if each.opname.startswith("STORE") or (is_attribute and each.argval in _ADDING_METHODS):
                additions.add(start)
            elif is_attribute or each.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF"):
                loads.append((each.argval, start))
        names.update(name for name, start in loads if start not in additions)
    return frozenset(names)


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
        """False if each is still in the very call of Python's library that it was in, such as a `join`."""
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


def _works_for_user(frame: FrameType | None) -> bool:
    """Notebooks and progress bars have threads of their own, which touch no model."""
    while frame is not None:
        if origin_of_file(frame.f_code.co_filename) in (Origin.USER, Origin.TRACER):
            return True
        frame = frame.f_back
    return False
