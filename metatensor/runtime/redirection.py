"""Pointing a function's calls of `len`, `int`, `float`, `isinstance` and `type` at shims, for the length of a trace.

CPython makes the first three return plain numbers, and the last two tell the truth about fake tensors. But a global
that is about to be called is loaded by an instruction of its own, which `bytecode_hooks` can change to load a shim. So
`dtype=int` and the second argument of `isinstance(x, int)` stay as they are.
"""

from __future__ import annotations

import builtins
import sys
import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any
from weakref import WeakValueDictionary

from ..symbolic import Cond, Expr, Real, reals, where
from .bytecode_hooks import Hooks, globals_called
from .errors import own_work
from .heap import Heap
from .variables import with_inner_code

CONVERSIONS = frozenset(["len", "int", "float"])
TYPE_TESTS = frozenset(["isinstance", "type"])
REDIRECTED = CONVERSIONS | TYPE_TESTS
# The releases whose bytecode is known. On others, nothing is redirected, and what needs it stays undecided.
IS_SUPPORTED = sys.implementation.name == "cpython" and (3, 11) <= sys.version_info[:2] <= (3, 14)


class Shims:
    """What the builtins should say about one front end's tensors and numbers. None stands for any other value."""

    def to_term(self, item: object) -> object:
        """Return the formula of a symbolic number, and any other value as it is."""
        return item

    def from_term(self, term: object) -> object:
        """Return a formula or a plain number as the model should see it."""
        return term

    def length(self, item: object) -> object | None:
        """Return `len(item)`, perhaps symbolic."""
        return None

    def number(self, item: object, kind: type[int] | type[float]) -> object | None:
        """Return `int(item)` or `float(item)`, perhaps symbolic."""
        if isinstance(item, Cond):
            item = where(item, 1, 0)
        elif not isinstance(item, Expr | Real):
            return None
        number: object = reals.rounded("trunc", item) if kind is int else reals.apply("float", item)
        return number

    def slice_bound(self, item: object) -> object:
        """Return the number that a 0-d tensor of integers holds, perhaps symbolic, and any other value as it is."""
        layout = getattr(getattr(getattr(item, "_handle", None), "value", None), "layout", None)
        is_integer = layout is not None and not layout.ndim and layout.dtype.name in ("int32", "int64")
        return item.item() if is_integer else item  # type: ignore[attr-defined]

    def eager_type(self, item: object) -> type | None:
        """Return the class that the value would have in eager code."""
        if isinstance(item, Expr):
            return int
        if isinstance(item, Real):
            return float
        return bool if isinstance(item, Cond) else None


active_shims: ContextVar[Shims] = ContextVar("metatensor_shims", default=Shims())  # noqa: B039


def _len(item: Any, /) -> object:
    if (own := getattr(type(item), "symbolic_length", None)) is not None:
        return own(item)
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
def _builtins_called(code: CodeType) -> frozenset[str]:
    """Return the names that have shims and that the code, or a function inside it, calls."""
    parts = [part for part in with_inner_code(code) if not REDIRECTED.isdisjoint(part.co_names)]
    return REDIRECTED.intersection(name for part in parts for name in globals_called(part))


def calls_any(code: CodeType, names: frozenset[str]) -> bool:
    """Whether the code, or a function inside it, calls one of these builtins."""
    # Names are quicker to look through than instructions.
    has_name = any(not names.isdisjoint(part.co_names) for part in with_inner_code(code))
    return IS_SUPPORTED and has_name and not names.isdisjoint(_builtins_called(code))


def _shim_hooks(code: CodeType, namespace: Mapping[str, object]) -> list[Hooks]:
    """Make the hooks that send the code's calls of builtins to shims. A global of the same name is left alone."""
    real = vars(builtins)
    names = sorted(name for name in _builtins_called(code) if namespace.get(name, real[name]) is real[name])
    return [Hooks(shims=tuple((name, _SHIMS[name]) for name in names))] if names else []


# By the `id` of its code: a function that was defined outside any other, and so is the only one with that code.
_only_function: WeakValueDictionary[int, FunctionType] = WeakValueDictionary()
_heap = Heap()


def functions_running(codes: Collection[CodeType]) -> list[FunctionType]:
    """Find the functions that have one of these as their code. A frame does not say, so the heap is searched."""
    found, unknown = [], {}
    for code in codes:
        if (known := _only_function.get(id(code))) is not None and known.__code__ is code:
            found.append(known)
        else:
            unknown[id(code)] = code
    candidates = dict.fromkeys(_heap.functions_near(unknown.values()) if unknown else ())
    new = [function for function in candidates if id(function.__code__) in unknown]
    counts = Counter(id(function.__code__) for function in new)
    for function in new:
        # `<locals>` or `<lambda>` in its name shows that the same code may give more functions later.
        if counts[id(function.__code__)] == 1 and "<" not in function.__code__.co_qualname:
            _only_function[id(function.__code__)] = function
    return list(dict.fromkeys(found + new))


@dataclass
class _Rewritten:
    """A function's own code, the hooks that it has meanwhile, and how many blocks need them."""

    original: CodeType
    hooks: list[Hooks] = field(default_factory=list)
    users: int = 0


_lock = threading.RLock()
_rewritten: dict[FunctionType, _Rewritten] = {}


@contextmanager
def redirected(
    functions: Iterable[FunctionType], hooks: Mapping[FunctionType, Iterable[Hooks]] | None = None
) -> Iterator[None]:
    """Within the block, the functions call shims in place of builtins, and have their `hooks`.

    The last block that needs a function puts its code back. Meanwhile other threads get the builtins' answers.
    """
    taken: list[FunctionType] = []
    try:
        with _lock, own_work():
            for function in functions:
                state = _rewritten.setdefault(function, _Rewritten(function.__code__))
                state.users += 1
                taken.append(function)
                for wanted in *_shim_hooks(state.original, function.__globals__), *(hooks or {}).get(function, ()):
                    if wanted not in state.hooks:
                        state.hooks.append(wanted)
                        function.__code__ = wanted.added_to(function.__code__)
        yield
    finally:
        with _lock:
            for function in taken:
                _rewritten[function].users -= 1
                if not _rewritten[function].users:
                    function.__code__ = _rewritten.pop(function).original
