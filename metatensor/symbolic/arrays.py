"""Evaluating terms at many sizes at once, with NumPy."""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .reals import Real
from .sizes import Expr
from .term import Atom, Symbol, Term

Integers = NDArray[np.int64]
Flags = NDArray[np.bool_]

# Below this, integers neither overflow nor change as floats.
_LARGEST = 1 << 53
_RELATIONS = {"eq": operator.eq, "ne": operator.ne, "ge": operator.ge}
_ROUNDINGS: dict[str, Any] = {"floor": np.floor, "ceil": np.ceil, "trunc": np.trunc, "round": np.rint}
# Only those that give the very floats that Python does.
_FUNCTIONS: dict[str, Any] = {
    **{kind: getattr(operator, kind) for kind in ("floordiv", "mod", "add", "sub", "mul", "neg", "abs")},
    **{f"real_{kind}": getattr(operator, kind) for kind in ("eq", "ge", "gt")},
    "div": operator.truediv,
    "float": lambda size: size * 1.0,
    "sqrt": np.sqrt,
    "min": lambda *cases: reduce(np.minimum, cases),
    "max": lambda *cases: reduce(np.maximum, cases),
    "extent": lambda size: np.maximum(size, 1),
    "where": np.where,
    "and": lambda *parts: reduce(operator.and_, parts),
    "or": lambda *parts: reduce(operator.or_, parts),
    "not": np.logical_not,
}


class ArraySubstitution:
    """A function that evaluates terms with arrays put in by name. The arrays broadcast together.

    It raises `ArithmeticError` for a term that it may get wrong, or that divides by zero somewhere.
    """

    def __init__(self, values: Mapping[str, Integers]) -> None:
        self._values = values
        self._done: dict[Term, Any] = {}

    def __call__(self, term: Any) -> Any:
        if not isinstance(term, Term):
            return np.asarray(_exact(term))
        if term not in self._done:
            with np.errstate(all="raise"):
                self._done[term] = self._evaluate(term)
        return self._done[term]

    def _evaluate(self, term: Term) -> Any:
        if isinstance(term, Symbol):
            return self._values[term.name]
        if isinstance(term, Expr):
            _exact(sum(abs(factor) * math.prod(map(self._most, monomial)) for monomial, factor in term.terms))
            return sum(math.prod(map(self, monomial), start=factor) for monomial, factor in term.terms)
        if term.kind in _RELATIONS:
            return _RELATIONS[term.kind](self(term.args[0]), 0)
        if term.kind in _ROUNDINGS:
            return _ROUNDINGS[term.kind](self(term.args[0])).astype(np.int64)
        if term.kind not in _FUNCTIONS:
            raise ArithmeticError(f"`{term.kind}` is not evaluated on arrays")
        parts = list(map(self, term.args))
        if isinstance(term, Real):
            return _exact(_FUNCTIONS[term.kind](*[part * 1.0 for part in parts]))
        return _FUNCTIONS[term.kind](*parts)

    def _most(self, atom: Atom) -> int:
        return int(np.abs(self(atom)).max(initial=1))


def _exact(numbers: Any) -> Any:
    if not np.all(abs(numbers) < _LARGEST):
        raise OverflowError
    return numbers
