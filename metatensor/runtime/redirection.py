"""Pointing a function's calls of `len`, `int`, `float`, `isinstance` and `type` at shims, for the length of a trace.

CPython makes the first three return plain numbers, and the last two tell the truth about fake tensors. But a
global that is about to be called is loaded by an instruction of its own, which can be changed to load a shim. So
`dtype=int` and the second argument of `isinstance(x, int)` stay as they are.
"""

from __future__ import annotations

import builtins
import dis
import gc
import sys
import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from itertools import pairwise
from types import CodeType, FunctionType
from typing import Any

from ..symbolic import Cond, Expr, Real, reals, where
from .bytecode_hooks import Hooks
from .variables import with_inner_code

CONVERSIONS = frozenset(["len", "int", "float"])
TYPE_TESTS = frozenset(["isinstance", "type"])
REDIRECTED = CONVERSIONS | TYPE_TESTS
# The releases whose bytecode is known. On others, nothing is redirected, and what needs it stays undecided.
IS_SUPPORTED = sys.implementation.name == "cpython" and (3, 11) <= sys.version_info[:2] <= (3, 14)


class Shims:
    """What the builtins should say about one front end's tensors and numbers. Each gives None for any other value."""

    def length(self, item: object) -> object | None:
        """`len(item)`, perhaps symbolic."""
        return None

    def number(self, item: object, kind: type[int] | type[float]) -> object | None:
        """`int(item)` or `float(item)`, perhaps symbolic."""
        if isinstance(item, Cond):
            item = where(item, 1, 0)
        elif not isinstance(item, Expr | Real):
            return None
        number: object = reals.rounded("trunc", item) if kind is int else reals.apply("float", item)
        return number

    def eager_type(self, item: object) -> type | None:
        """The class that the value would have in eager code."""
        if isinstance(item, Expr):
            return int
        if isinstance(item, Real):
            return float
        return bool if isinstance(item, Cond) else None


active_shims: ContextVar[Shims] = ContextVar("metatensor_shims", default=Shims())  # noqa: B039


def _len(item: Any, /) -> object:
    found = active_shims.get().length(item)
    return len(item) if found is None else found


def _conversion(kind: type[int] | type[float]) -> Callable[..., object]:
    def convert(*args: Any, **kwargs: Any) -> object:
        found = active_shims.get().number(args[0], kind) if len(args) == 1 and not kwargs else None
        return kind(*args, **kwargs) if found is None else found

    vars(convert)["replaces"] = kind
    return convert


def _isinstance(item: object, classes: Any, /) -> bool:
    if isinstance(item, classes):
        return True
    eager = active_shims.get().eager_type(item)
    return eager is not None and issubclass(eager, classes)


def _type(*args: Any, **kwargs: Any) -> type:
    if len(args) == 1:
        return active_shims.get().eager_type(args[0]) or type(args[0])
    if len(args) == 3:
        # A new class belongs to the module that makes it.
        name, bases, namespace = args
        args = name, bases, {"__module__": sys._getframe(1).f_globals.get("__name__"), **namespace}
    made: type = type(*args, **kwargs)
    return made


_SHIMS: dict[str, Callable[..., object]] = {
    "len": _len,
    "int": _conversion(int),
    "float": _conversion(float),
    "isinstance": _isinstance,
    "type": _type,
}


@lru_cache(4096)
def _builtin_calls(code: CodeType) -> dict[range, str]:
    """For each call of one of the builtins, the bytes that load it."""
    found = {}
    instructions = list(dis.get_instructions(code))
    start = 0
    for instruction, following in pairwise(instructions):
        # The low bit of the argument says that a call follows. It is set for `int.from_bytes(*args)` too.
        is_called = instruction.opname == "LOAD_GLOBAL" and (instruction.arg or 0) & 1
        if is_called and instruction.argval in _SHIMS and following.opname not in ("LOAD_ATTR", "LOAD_METHOD"):
            found[range(start, following.offset)] = instruction.argval
        if instruction.opname != "EXTENDED_ARG":
            start = following.offset
    return found


def calls_any(code: CodeType, names: frozenset[str]) -> bool:
    """Whether the code, or a function inside it, calls one of these builtins."""
    codes = [each for each in with_inner_code(code) if not names.isdisjoint(each.co_names)]
    return IS_SUPPORTED and any(not names.isdisjoint(_builtin_calls(each).values()) for each in codes)


def _redirected(code: CodeType, namespace: Mapping[str, object]) -> CodeType:
    """Instructions keep their offsets, so lines and exception handlers stay right."""
    constants = [_redirected(each, namespace) if isinstance(each, CodeType) else each for each in code.co_consts]
    instructions = bytearray(code.co_code)
    for span, name in _builtin_calls(code).items():
        if namespace.get(name, vars(builtins)[name]) is vars(builtins)[name]:
            instructions[span.start : span.stop] = _load_constant(len(constants), len(span))
            constants.append(_SHIMS[name])
    return code.replace(co_code=bytes(instructions), co_consts=tuple(constants))


def _load_constant(index: int, length: int) -> bytes:
    """Instructions of this many bytes that put a constant on the stack, ready to be called."""
    opcodes = dis.opmap
    load = [opcodes["EXTENDED_ARG"], index >> 8, opcodes["LOAD_CONST"], index & 0xFF]
    null = [opcodes["PUSH_NULL"], 0]
    steps = load + null if sys.version_info >= (3, 13) else null + load
    return bytes(steps + [opcodes["NOP"], 0] * ((length - len(steps)) // 2))


def functions_running(codes: Collection[CodeType]) -> list[FunctionType]:
    """The functions that have one of these as their code. A frame does not say, so the heap is searched."""
    wanted = set(map(id, codes))
    found = gc.get_referrers(*codes) if codes else []
    return [each for each in found if isinstance(each, FunctionType) and id(each.__code__) in wanted]


_lock = threading.RLock()
_originals: dict[FunctionType, CodeType] = {}
_users: Counter[FunctionType] = Counter()
_hooked: dict[FunctionType, list[Hooks]] = {}


@contextmanager
def redirected(
    functions: Iterable[FunctionType], hooks: Mapping[FunctionType, Iterable[Hooks]] | None = None
) -> Iterator[None]:
    """The last trace that needs a function puts its code back. Meanwhile other threads get the builtins' answers."""
    taken: list[FunctionType] = []
    try:
        with _lock:
            for function in functions:
                _originals.setdefault(function, function.__code__)
                _users[function] += 1
                taken.append(function)
                if _users[function] == 1:
                    function.__code__ = _redirected(function.__code__, function.__globals__)
                for each in hooks.get(function, ()) if hooks else ():
                    if each not in _hooked.setdefault(function, []):
                        _hooked[function].append(each)
                        function.__code__ = each.added_to(function.__code__)
        yield
    finally:
        with _lock:
            for function in taken:
                _users[function] -= 1
                if not _users[function]:
                    del _users[function]
                    _hooked.pop(function, None)
                    function.__code__ = _originals.pop(function)
