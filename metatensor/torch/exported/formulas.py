"""The sizes and guards of an exported program. They are Python's syntax, and are parsed, never evaluated."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any

from ...symbolic import UndecidedError, all_of, any_of, maximum, minimum, negate, product, total

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.USub: operator.neg,
    ast.Not: negate,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Integer": int,
    "Add": lambda *terms: total(terms),
    "Mul": lambda *factors: product(factors),
    "max": maximum,
    "min": minimum,
}


def formula(text: str, leaf: Callable[[ast.expr], Any]) -> Any:
    """The size or condition that a text stands for. `leaf` gives the value of a part that names one, and else None."""

    def value(node: ast.expr) -> Any:
        if (named := leaf(node)) is not None:
            return named
        match node:
            case ast.Constant(value=int(number)):
                return number
            case ast.BinOp(left, kind, right) | ast.Compare(left, [kind], [right]) if type(kind) in _OPERATORS:
                return _OPERATORS[type(kind)](value(left), value(right))
            case ast.Compare(left, [first, *kinds], [middle, *rest]) if kinds:
                return all_of([value(ast.Compare(left, [first], [middle])), value(ast.Compare(middle, kinds, rest))])
            case ast.UnaryOp(kind, operand) if type(kind) in _OPERATORS:
                return _OPERATORS[type(kind)](value(operand))
            case ast.BoolOp(kind, parts):
                return (all_of if isinstance(kind, ast.And) else any_of)(map(value, parts))
            case ast.BinOp(base, ast.Pow(), ast.Constant(value=int(power))) if 0 < power <= 8:
                return reduce(operator.mul, [value(base)] * power)
            case ast.Call(ast.Name(name), arguments) if name in _FUNCTIONS:
                return _FUNCTIONS[name](*map(value, arguments))
        raise UndecidedError(f"the program's formula `{ast.unparse(node)[:200]}` is of a kind that cannot be read")

    try:
        return value(ast.parse(text, mode="eval").body)
    except (SyntaxError, MemoryError) as error:
        raise ValueError(f"unreadable formula {text[:80]!r}") from error


def symbol_name(node: ast.expr) -> str | None:
    """The name in sympy's `Symbol('s0', ...)`."""
    match node:
        case ast.Call(ast.Name("Symbol"), [ast.Constant(value=str(name))]):
            return name
    return None


def input_size(node: ast.expr, layouts: Mapping[str, Any]) -> Any:
    """The value of a guard's `L['batch']['x'].size()[1]`. The program calls that input `batch_x`."""
    match node:
        case ast.Subscript(ast.Call(ast.Attribute(source, "size" | "stride" as kind)), ast.Constant(value=int(axis))):
            layout = layouts.get(_flat_name(source))
            return layout and (layout.shape if kind == "size" else layout.stride)[axis]
    return None


def _flat_name(source: ast.expr) -> str:
    match source:
        case ast.Subscript(ast.Name("L"), ast.Constant(value=key)):
            return str(key).lower()
        case ast.Subscript(holder, ast.Constant(value=key)) | ast.Attribute(holder, key):
            return f"{_flat_name(holder)}_{key!s}".lower()
    return ""
