"""Letting a check of the script's pass where it compares a made-up number, as `assert loss.item() < 0.1` does.

Python's floats do not tell where they come from. So a comparison that is about to fail is traced back through its
file's assignments, by name, to a call that has read a made-up value.
"""

from __future__ import annotations

import ast
import sys
from collections.abc import Collection, Iterator
from functools import lru_cache
from types import CodeType
from typing import TypeVar

import numpy as np

from ...runtime.call_sites import span_of, syntax_of_file
from ...tracing.dispatch import current
from .assertions import passing_answer
from .recorder import ScriptRecorder

__all__ = ["checked", "compared"]

T = TypeVar("T")
_ORDERINGS = (ast.Lt, ast.LtE, ast.Gt, ast.GtE)
# The line and the column at which an expression starts, and those at which it ends.
_Span = tuple[tuple[int, int], tuple[int, int]]
# The names that a comparison mentions, and its place.
_Comparison = tuple[tuple[str, ...], _Span]
# The comparisons that have just had a float as an operand.
_of_floats: set[_Comparison] = set()


class CheckProber(ast.NodeTransformer):
    """Puts calls of `checked` and `compared` around the comparisons that decide whether code raises."""

    def __init__(self, prefix: str) -> None:
        """`prefix` goes before the names of the two functions."""
        self._prefix = prefix

    def visit_Assert(self, node: ast.Assert | ast.If) -> ast.AST:
        node.test = self._probed(node.test)
        return node

    def visit_If(self, node: ast.If) -> ast.AST:
        self.generic_visit(node)
        raises = any(isinstance(statement, ast.Raise) for statement in [*node.body, *node.orelse])
        return self.visit_Assert(node) if raises else node

    def _probed(self, test: ast.expr) -> ast.expr:
        match test:
            case ast.BoolOp():
                test.values = list(map(self._probed, test.values))
            case ast.UnaryOp(ast.Not()):
                test.operand = self._probed(test.operand)
            case ast.Compare() if all(isinstance(operator, _ORDERINGS) for operator in test.ops):
                key = tuple(_names_in(test)), _span_of_node(test)
                operands = [self._call("compared", key, operand) for operand in [test.left, *test.comparators]]
                test.left, *test.comparators = operands
                return self._call("checked", key, test)
        return test

    def _call(self, name: str, key: _Comparison, node: ast.expr) -> ast.expr:
        call = ast.Call(ast.Name(self._prefix + name, ast.Load()), [ast.Constant(key), node], [])  # type: ignore[arg-type]
        return ast.copy_location(call, node)


def compared(comparison: _Comparison, operand: T) -> T:
    if isinstance(operand, float | np.floating):
        _of_floats.add(comparison)
    return operand


def checked(comparison: _Comparison, result: T) -> T | bool:
    """Return a comparison's result, or the other answer if this one would raise and rests on a made-up number."""
    if comparison not in _of_floats:
        return result
    _of_floats.discard(comparison)
    frame = sys._getframe(1)
    if not isinstance(result, bool | np.bool_) or passing_answer(bool(result), frame) == result:
        return result
    recorder, file = current(), frame.f_code.co_filename
    if not isinstance(recorder, ScriptRecorder) or not _follows_from(recorder.made_up_readings[file], comparison, file):
        return result
    recorder.note_made_up_branch()
    return not result


def _follows_from(readings: Collection[tuple[CodeType, int]], comparison: _Comparison, file: str) -> bool:
    """Whether what is compared was computed by one of these instructions, or from something that was."""
    names, span = comparison
    sources, reached, waiting = [span], set(names), list(names)
    while waiting:
        for value in _assignments_in(file).get(waiting.pop(), ()):
            sources.append(_span_of_node(value))
            new = set(_names_in(value)) - reached
            reached |= new
            waiting += new
    positions = [span_of(code, offset) for code, offset in readings]
    starts = {(line or 0, column or 0) for line, _, column, _ in positions}
    return any(first <= start < last for start in starts for first, last in sources)


def _span_of_node(node: ast.expr) -> _Span:
    return (node.lineno, node.col_offset), (node.end_lineno or 0, node.end_col_offset or 0)


def _names_in(node: ast.AST) -> Iterator[str]:
    for part in ast.walk(node):
        if (name := getattr(part, "id", None) or getattr(part, "attr", None)) not in (None, "self"):
            yield str(name)


@lru_cache(8)
def _assignments_in(file: str) -> dict[str, list[ast.expr]]:
    """The expressions that go into each variable or attribute, also through a method, as in `losses.append(...)`."""
    if (tree := syntax_of_file(file)) is None:
        return {}
    found: dict[str, list[ast.expr]] = {}
    for node in ast.walk(tree):
        match node:
            case ast.Assign(targets, value):
                pass
            case ast.AugAssign(target, _, value) | ast.AnnAssign(target, _, ast.expr() as value):
                targets = [target]
            case ast.Expr(ast.Call(ast.Attribute(target)) as value):
                targets = [target]
            case _:
                continue
        for name in [name for target in targets for name in _names_stored(target)]:
            found.setdefault(name, []).append(value)
    return found


def _names_stored(target: ast.expr) -> Iterator[str]:
    match target:
        case ast.Name(name) | ast.Attribute(_, name):
            yield name
        case ast.Subscript(inner) | ast.Starred(inner):
            yield from _names_stored(inner)
        case ast.Tuple(parts) | ast.List(parts):
            for part in parts:
                yield from _names_stored(part)
