"""Hooks with which the builtins `min` and `max` give a formula for sizes, where they would branch."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from types import FrameType
from typing import Any

from ..symbolic import maximum, minimum
from .bytecode_hooks import Hooks
from .call_sites import callee_name, running_expression

_INTEGERS, _FLOATS = ("int", "Expr", "Dim", "SymInt"), ("float", "SymFloat")


def _without_branch(builtin: Callable[..., Any], of_sizes: Callable[..., Any]) -> Callable[..., Any]:
    # PyTorch's symbolic numbers have this method.
    method = f"__sym_{builtin.__name__}__"

    def is_symbolic(item: object) -> bool:
        return hasattr(item, method)

    def of_two(first: Any, second: Any) -> Any:
        if is_symbolic(first) or is_symbolic(second):
            return getattr(first, method)(second) if is_symbolic(first) else getattr(second, method)(first)
        return builtin(first, second) if isinstance(first, float) else of_sizes(first, second)

    def extremum(*args: Any, **options: Any) -> Any:
        items = args[0] if len(args) == 1 and isinstance(args[0], tuple | list) else args
        # Of an integer and a float, the builtins return one as it is, so the type would depend on the sizes.
        are_alike = any(all(type(item).__name__ in kinds for item in items) for kinds in (_INTEGERS, _FLOATS))
        return reduce(of_two, items) if are_alike and len(items) > 1 and not options else builtin(*args, **options)

    return extremum


EXTREMA = Hooks(shims=(("min", _without_branch(min, minimum)), ("max", _without_branch(max, maximum))))


def is_in_builtin_extremum(frame: FrameType) -> bool:
    """Whether the frame is calling `min` or `max`, and its module has left both names to the builtins."""
    running = running_expression(frame)
    is_shadowed = "min" in frame.f_globals or "max" in frame.f_globals
    return running is not None and callee_name(running) in ("min", "max") and not is_shadowed
