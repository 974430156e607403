"""Putting numbers or other sizes in for named symbols."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import Any

from . import conditions, division, reals
from .sizes import Expr, of_atom, product, total
from .term import Atom, Symbol, Term

_ATOMS: dict[str, Callable[..., Any]] = {
    "floordiv": lambda top, bottom: division.floordiv(top, bottom),
    "mod": lambda top, bottom: division.mod(top, bottom),
    "min": lambda *cases: division.minimum(*cases),
    "max": lambda *cases: division.maximum(*cases),
    "extent": lambda size: max(size, 1) if isinstance(size, int) else division.extent(size),
    "where": lambda *args: division.where(*args),
}
_RELATIONS = {"eq": operator.eq, "ne": operator.ne, "ge": operator.ge}


class Substitution:
    """Rewrites terms with `values` put in by name. With every name given, the results are numbers."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values = values
        self._done: dict[Term, Any] = {}

    def __call__(self, term: Any) -> Any:
        if not isinstance(term, Term):
            return term
        result = self._done.get(term)
        if result is None:
            result = self._done[term] = self._rewrite(term)
        return result

    def _rewrite(self, term: Term) -> Any:
        if isinstance(term, Symbol):
            return self.values[term.name] if term.name in self.values else of_atom(term)
        if isinstance(term, Expr):
            parts = [factor * product(map(self, monomial)) for monomial, factor in term.terms]
            return sum(parts) if all(type(part) is int for part in parts) else total(parts)
        if term.kind == "value":
            return self.values.get(term.args[0].name, term)
        if term.kind in ("and", "or"):
            join = conditions.all_of if term.kind == "and" else conditions.any_of
            return join(map(self, term.args))
        args = [self(arg) for arg in term.args]
        if isinstance(term, Atom):
            return _ATOMS[term.kind](*args) if term.kind in _ATOMS else reals.rounded(term.kind, *args)
        if isinstance(term, reals.Real):
            return reals.apply(term.kind, *args)
        if term.kind in _RELATIONS:
            return _RELATIONS[term.kind](args[0], 0)
        if term.kind == "not":
            return conditions.negate(args[0])
        return reals.compare(term.kind.removeprefix("real_"), *args)


def substitute(term: Any, values: Mapping[str, Any]) -> Any:
    return Substitution(values)(term)


def satisfies(values: Substitution, condition: conditions.Truth) -> bool:
    """Whether a condition is true at these values. One that divides by zero there is not."""
    try:
        return values(condition) is True
    except (ArithmeticError, ValueError):
        return False


def symbols_of(term: object) -> frozenset[Symbol]:
    return term.symbols if isinstance(term, Term) else frozenset()
