"""Rewriting the model's code, so that it passes certain values through functions of ours.

Compiled types cannot be patched. But where `table[ids]` becomes `hook(table)[ids]`, a real array can be swapped for an
object that takes a traced index. Only the code that a trace has shown to need it is rewritten.
"""

from __future__ import annotations

import dis
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import pairwise
from types import CodeType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bytecode import Instr

_NULL_FOLLOWS_CALLEE = sys.version_info >= (3, 13)
_VARIABLE_LOADS = ("LOAD_FAST", "LOAD_FAST_CHECK", "LOAD_DEREF", "LOAD_NAME", "LOAD_GLOBAL")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
# An instruction's name, and its argument if it has one.
Step = tuple[Any, ...]
# What goes before an instruction, in its place (None to keep it), and after it.
Edit = tuple[list[Step], list[Step] | None, list[Step]]


class Hook:
    """Called as `hook[value]`, which unlike a call takes the same instructions in every release of Python."""

    # With a slot in place of a method, Python never inlines the call, so the value's reference count is dependable.
    __slots__ = ("__getitem__",)

    def __init__(self, function: Callable[[Any], object]) -> None:
        self.__getitem__ = function


class _CalleeHook(Hook):
    """The hook for callees in rewritten code. A later one joins it there, since the calls look different."""

    __slots__ = ()


@dataclass(frozen=True)
class Hooks:
    """Each hook gets a value, and gives the one that the code goes on with."""

    # What is about to be indexed, to be read or written.
    container: Hook | None = None
    # What `in` is about to look into.
    searched: Hook | None = None
    # A name or an attribute that is about to be called.
    callee: Hook | None = None
    # What a call or an arithmetic operator gave.
    result: Hook | None = None
    # What a `for` is about to iterate over.
    iterable: Hook | None = None
    # A list that has just been made, if it is empty or about to be stored or multiplied.
    new_list: Hook | None = None
    # Names of globals, each with the function to call in its place.
    shims: tuple[tuple[str, Callable[..., object]], ...] = ()
    # Whether all of the user's functions get these hooks once one does, since they may share what a hook has changed.
    is_for_all_own_code: bool = False

    def added_to(self, code: CodeType) -> CodeType:
        """Return the same code, and that of the functions inside it, with the hooks. Lines and columns stay right."""
        # Code objects compare equal whatever their files are.
        return _rewritten(code, code.co_filename, self)


def globals_called(code: CodeType) -> list[str]:
    """List the globals that the code loads in order to call them. This is much quicker than to rewrite it."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    # The low bit of the argument says that a call follows. It is set for `int.from_bytes(*args)` too.
    return [
        step.argval
        for step, following in pairwise(steps)
        if step.opname == "LOAD_GLOBAL" and (step.arg or 0) & 1 and following.opname not in _ATTRIBUTE_LOADS
    ]


@lru_cache(4096)
def fills_dict_or_set(code: CodeType) -> bool:
    """Whether the code has a comprehension of a dict or a set, whose result no variable holds while it grows."""
    return not {dis.opmap["MAP_ADD"], dis.opmap["SET_ADD"]}.isdisjoint(code.co_code[::2])


@lru_cache(4096)
def _rewritten(code: CodeType, file: str, hooks: Hooks) -> CodeType:
    from bytecode import Bytecode, Instr

    original = Bytecode.from_code(code)
    earlier = [item for item in original if isinstance(item, Instr) and type(item.arg) is _CalleeHook]
    own_hooks = hooks
    if hooks.callee:
        own_hooks = replace(hooks, callee=None if earlier else _CalleeHook(hooks.callee.__getitem__))
        for load in earlier:
            load.arg = _one_after_the_other(load.arg, hooks.callee)
    callee_ends = _callee_ends(list(original)) if own_hooks.callee else set()
    multiplied = _multiplied_lists(list(original)) if hooks.new_list else set()
    items: list[Any] = []
    for place, (item, following) in enumerate(pairwise([*original, None])):
        if not isinstance(item, Instr):
            items.append(item)
            continue
        if item.name == "LOAD_CONST" and isinstance(item.arg, CodeType):
            item.arg = hooks.added_to(item.arg)
        before, own, after = _shim_steps(item, following, hooks) or _steps_for(
            item, following, own_hooks, place in callee_ends, place in multiplied
        )
        items += [Instr(*step, lineno=item.lineno) for step in before]
        items += [item] if own is None else [Instr(*step, location=item.location) for step in own]
        items += [Instr(*step, lineno=item.lineno) for step in after]
    original[:] = items
    return original.to_code()


@lru_cache(64)
def _one_after_the_other(first: Any, second: Any) -> _CalleeHook:
    return _CalleeHook(lambda callee: second[first[callee]])


def _applying(hook: Hook) -> list[Step]:
    """Return the steps that pass the top of the stack through a hook."""
    return [("LOAD_CONST", hook), ("SWAP", 2), _subscript()]


def _subscript() -> Step:
    """Return the step that reads `a[b]`. From Python 3.14 on, that is one of the binary operators."""
    from bytecode import BinaryOp

    return ("BINARY_OP", BinaryOp["SUBSCR"]) if sys.version_info >= (3, 14) else ("BINARY_SUBSCR",)


def _shim_steps(item: Instr, following: object, hooks: Hooks) -> Edit | None:
    """Load a shim, if the instruction loads a global that has one in order to call it."""
    if not _loads_null_too(item) or getattr(following, "name", None) in _ATTRIBUTE_LOADS:
        return None
    if (shim := dict(hooks.shims).get(_flag_and_name(item)[1])) is None:
        return None
    load, null = ("LOAD_CONST", shim), ("PUSH_NULL",)
    return [], [load, null] if _NULL_FOLLOWS_CALLEE else [null, load], []


def _steps_for(item: Instr, following: object, hooks: Hooks, ends_callee: bool, is_multiplied: bool) -> Edit:
    name = item.name
    reads_item = name in ("BINARY_SUBSCR", "BINARY_SLICE") or (name, item.arg) == _subscript()
    if hooks.container and (reads_item or name in ("STORE_SUBSCR", "STORE_SLICE")):
        key: list[Step] = [("BUILD_SLICE", 2)] if name.endswith("SLICE") else []
        own = _subscript() if reads_item else ("STORE_SUBSCR",)
        return [*key, ("SWAP", 2), *_applying(hooks.container), ("SWAP", 2)], [own], []
    if hooks.searched and name == "CONTAINS_OP":
        return _applying(hooks.searched), None, []
    if hooks.iterable and name == "GET_ITER":
        return _applying(hooks.iterable), None, []
    is_stored = getattr(following, "name", "").startswith("STORE")
    if hooks.new_list and name == "BUILD_LIST" and (not item.arg or is_stored or is_multiplied):
        return [], None, _applying(hooks.new_list)
    if (
        hooks.result
        and not reads_item
        and name in ("CALL", "CALL_KW", "CALL_FUNCTION_EX", "BINARY_OP", "UNARY_NEGATIVE")
    ):
        return [], None, _applying(hooks.result)
    if hooks.callee and (_loads_method(item) or (_NULL_FOLLOWS_CALLEE and _loads_null_too(item))):
        # These leave two items on the stack. A plain load and a NULL are called in the same way.
        plain = ("LOAD_ATTR", item.arg) if name == "LOAD_METHOD" else (name, (False, _flag_and_name(item)[1]))
        null: list[Step] = [("PUSH_NULL",)] if _NULL_FOLLOWS_CALLEE else [("PUSH_NULL",), ("SWAP", 2)]
        return [], [plain], [*_applying(hooks.callee), *null]
    return [], None, _applying(hooks.callee) if hooks.callee and ends_callee else []


def _flag_and_name(item: Instr) -> tuple[Any, ...]:
    return item.arg if isinstance(item.arg, tuple) else (False, item.arg)


def _loads_method(item: Instr) -> bool:
    return item.name == "LOAD_METHOD" or (item.name == "LOAD_ATTR" and _flag_and_name(item)[0])


def _loads_null_too(item: Instr) -> bool:
    return item.name == "LOAD_GLOBAL" and _flag_and_name(item)[0]


def _multiplied_lists(items: list[Any]) -> set[int]:
    """Find the lists as in `[x] * n` and `n * [x]`: their text starts or ends where that of a product does."""
    from bytecode import BinaryOp

    def ends(item: Instr) -> set[tuple[object, ...]]:
        span = item.location
        return {(span.lineno, span.col_offset), (span.end_lineno, span.end_col_offset)} if span else set()

    names = [getattr(item, "name", "") for item in items]
    products = [item for item, name in zip(items, names) if name == "BINARY_OP" and item.arg == BinaryOp.MULTIPLY]
    edges = {edge for product in products for edge in ends(product)}
    return {place for place, name in enumerate(names) if name == "BUILD_LIST" and ends(items[place]) & edges}


def _callee_ends(items: list[Any]) -> set[int]:
    """Find where a dotted name that is called has been loaded. The NULL of a call marks its start or its end."""
    names = [getattr(item, "name", "") for item in items]
    if _NULL_FOLLOWS_CALLEE:
        return {place - 1 for place, name in enumerate(names) if name == "PUSH_NULL"}
    ends = set()
    for place, name in enumerate(names):
        follows_null = name in _VARIABLE_LOADS and names[place - 1] == "PUSH_NULL"
        if follows_null or (name == "LOAD_GLOBAL" and _loads_null_too(items[place])):
            end = place
            while names[end + 1] == "LOAD_ATTR" and not _loads_method(items[end + 1]):
                end += 1
            if not (names[end + 1] and _loads_method(items[end + 1])):
                ends.add(end)
    return ends
