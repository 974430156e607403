"""Finding the functions of the user's own files that a model may call."""

from __future__ import annotations

import dis
import functools
from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import CodeType, FunctionType, MethodType, ModuleType

from .locations import is_own_file
from .variables import with_inner_code

_SILENT_NAMES = frozenset(["get", "pop", "setdefault", "discard", "set", "frozenset", "Counter", "defaultdict", "hash"])
_SILENT_OPCODES = frozenset(dis.opmap[name] for name in ("CONTAINS_OP", "BUILD_SET"))


def own_functions(roots: Iterable[object]) -> list[FunctionType]:
    """List the user's functions that the roots are, or reach by globals, closures, decorators, classes and modules."""
    found: list[FunctionType] = []
    waiting, seen = list(roots), set()
    while waiting:
        item = waiting.pop()
        if id(item) in seen:
            continue
        seen.add(id(item))
        if isinstance(item, FunctionType):
            if is_own_file(item.__code__.co_filename):
                found.append(item)
                waiting += _named_by(item)
            waiting.append(getattr(item, "__wrapped__", None))
        elif isinstance(item, MethodType):
            waiting += item.__func__, type(item.__self__)
        elif isinstance(item, staticmethod | classmethod):
            waiting.append(item.__func__)
        elif isinstance(item, property):
            waiting.append(item.fget)
        elif isinstance(item, functools.partial):
            waiting.append(item.func)
        elif isinstance(item, type):
            waiting += [member for base in item.__mro__ if _is_own_class(base) for member in vars(base).values()]
        elif item is not None:
            waiting.append(type(item))
    return found


def looks_up_in_silence(code: CodeType) -> bool:
    """Whether the code may miss a key in a set or a dict and go on, as `n in sizes` and `scales.get(n)` do."""
    codes = list(with_inner_code(code))
    names = {name for part in codes for name in part.co_names}
    opcodes = {opcode for part in codes for opcode in part.co_code[::2]}
    return (
        not names.isdisjoint(_SILENT_NAMES) or not opcodes.isdisjoint(_SILENT_OPCODES) or code.co_exceptiontable != b""
    )


def _is_own_class(cls: type) -> bool:
    first = next((member for member in vars(cls).values() if isinstance(member, FunctionType)), None)
    return first is not None and is_own_file(first.__code__.co_filename)


def _named_by(function: FunctionType) -> Iterator[object]:
    names = {name for code in with_inner_code(function.__code__) for name in code.co_names}
    for name in names & function.__globals__.keys():
        named = function.__globals__[name]
        yield named
        if type(named) is ModuleType and is_own_file(vars(named).get("__file__")):
            yield from (vars(named)[attribute] for attribute in names & vars(named).keys())
    for cell in function.__closure__ or ():
        with suppress(ValueError):
            yield cell.cell_contents
