"""Putting numbers or other sizes in for named symbols."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping
from typing import Any

from . import conditions, division, reals
from .sizes import Expr, of_atom, total
from .term import Atom, Formula, Symbol, Term

_ATOMS = {"min": "minimum", "max": "maximum", **{kind: kind for kind in ("floordiv", "mod", "extent", "where")}}
_RELATIONS = {"eq": operator.eq, "ne": operator.ne, "ge": operator.ge}


class Substitution:
    """A function that rewrites terms with `values` put in by name.

    With every name given, the results are plain numbers or bools. It keeps its results, so one serves many terms faster
    than `substitute` does.
    """

    def __init__(self, values: Mapping[str, Formula], atoms: Mapping[Term, Formula] | None = None) -> None:
        """`atoms` has what to put in for some compound atoms."""
        self.values: Mapping[str, Any] = values
        self._done: dict[Term, Any] = dict(atoms) if atoms else {}

    def __call__(self, term: object) -> Any:
        if not isinstance(term, Term):
            return term
        result = self._done.get(term)
        if result is None:
            result = self._done[term] = self._sum(term) if isinstance(term, Expr) else self._rewrite(term)
        return result

    def _sum(self, term: Expr) -> Any:
        done, number, rest = self._done, 0, []
        for monomial, part in term.terms:
            for atom in monomial:
                value = done.get(atom)
                if value is None:
                    value = done[atom] = self._rewrite(atom)
                part *= value
            if type(part) is int:
                number += part
            else:
                rest.append(part)
        return total([*rest, number]) if rest else number

    def _rewrite(self, term: Term) -> Any:
        if isinstance(term, Symbol):
            return self.values[term.name] if term.name in self.values else of_atom(term)
        if term.kind in _RELATIONS and isinstance(term, conditions.Cond):
            return _RELATIONS[term.kind](self(term.args[0]), 0)
        if term.kind == "value":
            return self.values.get(term.args[0].name, term)
        if isinstance(term, Atom):
            family = "atom"
        elif isinstance(term, reals.Real):
            family = "real"
        else:
            family = "cond"
        # Lazily, so that a settled `and` or `or` never looks at a part that divides by zero.
        return rebuild(family, term.kind, map(self, term.args))


def rebuild(family: str, kind: str, parts: Iterable[Any]) -> Any:
    """An atom, a float or a condition from its parts, simplified anew."""
    if kind in ("and", "or"):
        return (conditions.all_of if kind == "and" else conditions.any_of)(parts)
    args = list(parts)
    if family == "atom":
        return getattr(division, _ATOMS[kind])(*args) if kind in _ATOMS else reals.rounded(kind, *args)
    if family == "real":
        return reals.apply(kind, *args)
    if kind in _RELATIONS:
        return _RELATIONS[kind](args[0], 0)
    return conditions.negate(args[0]) if kind == "not" else reals.compare(kind.removeprefix("real_"), *args)


def substitute(term: object, values: Mapping[str, Formula]) -> Any:
    """A term with `values` put in by name: `substitute(2 * n + m, {"n": 3})` is `m + 6`.

    Other objects stay as they are.
    """
    return Substitution(values)(term)


def satisfies(values: Substitution, condition: conditions.Truth) -> bool:
    """Whether a condition is true at these values. One that divides by zero there is not."""
    try:
        return values(condition) is True
    except (ArithmeticError, ValueError):
        return False


def symbols_of(term: object) -> frozenset[Symbol]:
    """The symbols in a term. A plain number has none."""
    return term.symbols if isinstance(term, Term) else frozenset()
