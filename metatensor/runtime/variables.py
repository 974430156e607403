"""Which variables a function reads and assigns, as its bytecode shows."""

from __future__ import annotations

import dis
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType, FunctionType

_ADDING_METHODS = frozenset(["add", "append", "appendleft", "extend", "update"])


def with_inner_code(code: CodeType) -> Iterator[CodeType]:
    """Yield the code, and that of the functions and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from with_inner_code(constant)


def globals_assigned(code: CodeType) -> list[str]:
    """List the globals that the code assigns to, which need not exist yet."""
    # Disassembling is slow, and few functions have such an instruction. Every second byte is an operation.
    parts = [part for part in with_inner_code(code) if dis.opmap["STORE_GLOBAL"] in part.co_code[::2]]
    return [step.argval for part in parts for step in dis.get_instructions(part) if step.opname == "STORE_GLOBAL"]


def adds_by_own_code(kind: type) -> bool:
    """Whether a class has its own `update`, `append` or the like. Unlike a container's, that may read what it holds."""
    return any(
        type(getattr(kind, name, None)) is FunctionType for name in (*_ADDING_METHODS, "__setitem__", "__iadd__")
    )


@lru_cache(256)
def names_read(code: CodeType) -> frozenset[str]:
    """Return the variables whose contents can affect what the code does.

    `seen.append(x)`, `seen[key] = x` and `calls += 1` load a variable only to add to it. Such a load begins at the
    same place in the source as the store or the method does.
    """
    names: set[str] = set()
    for part in with_inner_code(code):
        loads, additions = [], set()
        for step in dis.get_instructions(part):
            start = step.positions and (step.positions.lineno, step.positions.col_offset)
            is_attribute = step.opname in ("LOAD_ATTR", "LOAD_METHOD")
            if step.opname.startswith("STORE") or (is_attribute and step.argval in _ADDING_METHODS):
                additions.add(start)
            elif is_attribute or step.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF"):
                loads.append((step.argval, start))
        names.update(name for name, start in loads if start not in additions)
    return frozenset(names)
