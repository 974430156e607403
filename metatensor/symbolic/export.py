"""Terms as sympy objects. This is the only module that imports sympy, and it loads on first use."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import sympy

from .conditions import Cond
from .printing import sides
from .sizes import Expr, Size
from .term import MEMO_SIZE, Symbol, Term

_RELATIONS = {"==": sympy.Eq, "!=": sympy.Ne, ">=": sympy.Ge, "<=": sympy.Le}


class gcd(sympy.Function):  # type: ignore[misc]
    """The greatest common divisor of integers. sympy's own is that of polynomials, which is 1 for two symbols."""

    is_integer = True

    @classmethod
    def eval(cls, first: Any, second: Any) -> Any:
        return sympy.igcd(first, second) if first.is_Integer and second.is_Integer else None


_BUILDERS: dict[str, Callable[..., Any]] = {
    "floordiv": lambda top, bottom: sympy.floor(top / bottom),
    "mod": sympy.Mod,
    "min": sympy.Min,
    "max": sympy.Max,
    "extent": lambda size: sympy.Max(size, 1),
    "where": lambda condition, then, otherwise: sympy.Piecewise((then, condition), (otherwise, True)),
    "floor": sympy.floor,
    "ceil": sympy.ceiling,
    "trunc": lambda value: sympy.sign(value) * sympy.floor(abs(value)),
    # Ties go to the even neighbour, as in Python.
    "round": lambda value: sympy.Piecewise(
        (sympy.floor(value), sympy.Eq(sympy.Mod(2 * value, 4), 1)), (sympy.floor(value + sympy.S.Half), True)
    ),
    "float": lambda size: size,
    "add": sympy.Add,
    "sub": lambda left, right: left - right,
    "mul": sympy.Mul,
    "div": lambda left, right: left / right,
    "pow": sympy.Pow,
    "gcd": gcd,
    "neg": lambda value: -value,
    "abs": sympy.Abs,
    "log2": lambda value: sympy.log(value, 2),
    "log10": lambda value: sympy.log(value, 10),
    "and": sympy.And,
    "or": sympy.Or,
    "not": sympy.Not,
    "real_eq": sympy.Eq,
    "real_ge": sympy.Ge,
    "real_gt": sympy.Gt,
}


def to_sympy(term: Term | bool | int | float) -> Any:
    """The sympy expression or condition for a term or a plain number."""
    if isinstance(term, Term):
        return _convert(term)
    if isinstance(term, bool):
        return sympy.true if term else sympy.false
    return sympy.Integer(term) if isinstance(term, int) else sympy.Float(term)


def largest_of(sizes: Sequence[Size]) -> Any:
    """`Max` of sizes of which none dominates another, which sympy would take long to find out."""
    cases = [to_sympy(size) for size in sizes]
    return cases[0] if len(cases) == 1 else sympy.Max(*cases, evaluate=False)


@lru_cache(MEMO_SIZE)
def _convert(term: Term) -> Any:
    if isinstance(term, Symbol) and term.origin is not None:
        return term.origin
    if isinstance(term, Symbol):
        # No sign is declared, so that one name is one sympy symbol whatever its range.
        return sympy.Symbol(term.name, integer=True)
    if isinstance(term, Expr):
        return sympy.Add(*[sympy.Mul(factor, *map(_convert, monomial)) for monomial, factor in term.terms])
    if term.kind == "value":
        return sympy.Symbol(term.args[0].name, real=True)
    if isinstance(term, Cond) and term.kind in ("eq", "ne", "ge"):
        left, sign, right = sides(term)
        return _RELATIONS[sign](to_sympy(left), to_sympy(right))
    build = _BUILDERS.get(term.kind) or getattr(sympy, term.kind)
    return build(*map(to_sympy, term.args))
