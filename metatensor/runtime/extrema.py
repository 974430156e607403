"""Hooks with which the builtins `min` and `max` give a formula for sizes and counts, where they would branch."""

from __future__ import annotations

import ast
import sys
from collections.abc import Callable, Sequence
from functools import lru_cache, reduce
from types import FrameType
from typing import Any

from ..symbolic import maximum, minimum, symbols_of
from .bytecode_hooks import Hooks
from .call_sites import FUNCTIONS, running_expression, syntax_at
from .redirection import active_shims
from .spared_branches import spare_branch

_INTEGERS, _FLOATS = ("int", "Expr", "Dim", "SymInt"), ("float", "SymFloat")


def _without_branch(builtin: Callable[..., Any], of_sizes: Callable[..., Any]) -> Callable[..., Any]:
    # PyTorch's symbolic numbers have this method.
    method = f"__sym_{builtin.__name__}__"

    def is_symbolic(item: object) -> bool:
        return hasattr(item, method)

    def of_two(first: Any, second: Any) -> Any:
        left, right = map(active_shims.get().to_term, (first, second))
        spare_branch(left <= right)  # type: ignore[operator]
        if is_symbolic(first) or is_symbolic(second):
            return getattr(first, method)(second) if is_symbolic(first) else getattr(second, method)(first)
        return builtin(first, second) if isinstance(first, float) else of_sizes(first, second)

    def extremum(*args: Any, **options: Any) -> Any:
        items = args[0] if len(args) == 1 and isinstance(args[0], tuple | list) else args
        if options or len(items) < 2:
            return builtin(*args, **options)
        if any(hasattr(item, "ndim") for item in items) and _gives_slice_bound(sys._getframe(1)):
            items = list(map(active_shims.get().slice_bound, items))
        return reduce(of_two, items) if _are_alike(items) else builtin(*args)

    return extremum


def _are_alike(items: Sequence[object]) -> bool:
    """Whether all are integers, or all are floats that cannot be NaN.

    Of an integer and a float, the builtins return one as it is, so the type would depend on the sizes.
    """
    kinds = {type(item).__name__ for item in items}
    if not kinds.issubset(_FLOATS):
        return kinds.issubset(_INTEGERS)
    terms = map(active_shims.get().to_term, items)
    return not any(symbol.from_data for term in terms for symbol in symbols_of(term))


def _gives_slice_bound(frame: FrameType) -> bool:
    """Whether the result of the running call serves only to bound slices, as in `left = max(box[0], 0)`.

    The builtin returns a tensor or a number there, by the values, and such code cannot tell which.
    """
    enclosing = syntax_at(frame)
    functions = [node for node in enclosing if isinstance(node, FUNCTIONS)]
    if not functions or enclosing[-1] in _in_slice_bounds(functions[-1]):
        return bool(functions)
    name = _assigned_name(enclosing)
    uses = [node for node in ast.walk(functions[-1]) if isinstance(node, ast.Name) and node.id == name]
    are_bounds = all(isinstance(use.ctx, ast.Store) or use in _in_slice_bounds(functions[-1]) for use in uses)
    return are_bounds and name in frame.f_code.co_varnames


def _assigned_name(enclosing: Sequence[ast.AST]) -> str | None:
    """The variable that the innermost of these expressions is assigned to, alone or as one of a tuple."""
    match enclosing:
        case [*_, ast.Assign(targets=[ast.Name(name)]), _]:
            return name
        case [*_, ast.Assign(targets=[ast.Tuple(targets)]), ast.Tuple(values), running]:
            if not any(isinstance(part, ast.Starred) for part in (*targets, *values)):
                return getattr(dict(zip(values, targets)).get(running), "id", None)  # type: ignore[call-overload]
    return None


@lru_cache(64)
def _in_slice_bounds(function: ast.AST) -> set[ast.AST | None]:
    """The expressions that are a slice's start or stop, or a term of a sum that is one."""
    found: set[ast.AST | None] = set()
    # Outer nodes come first.
    for node in ast.walk(function):
        if isinstance(node, ast.Slice):
            found |= {node.lower, node.upper}
        elif isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Sub) and node in found:
            found |= {node.left, node.right}
    return found


EXTREMA = Hooks(shims=(("min", _without_branch(min, minimum)), ("max", _without_branch(max, maximum))))


def is_in_builtin_extremum(frame: FrameType) -> bool:
    """Whether the frame is calling `min` or `max`, and its code has left both names to the builtins."""
    names = ("min", "max")
    if not any(name in frame.f_code.co_names for name in names) or any(name in frame.f_globals for name in names):
        return False
    running = running_expression(frame)
    return isinstance(running, ast.Call) and isinstance(running.func, ast.Name) and running.func.id in names
