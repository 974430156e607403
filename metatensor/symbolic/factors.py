"""The few values that a size can have if it is a factor of a number, as `h` is in `3136 % ((h // 4)*w) == 0`."""

from __future__ import annotations

import math

import numpy as np

from .arrays import Integers
from .bounds import atom_bounds
from .conditions import Cond, Truth, conjuncts
from .sizes import Dim, Monomial, as_atom, split_constant, terms_of
from .term import Atom, Symbol

_LARGEST_PRODUCT = 1 << 36
_MOST_VALUES = 1 << 11


def values_of_factors(condition: Truth) -> dict[str, Integers]:
    """For each symbol in a product that must equal or divide a number, all the values that it may then have."""
    found: dict[str, Integers] = {}
    for part in conjuncts(condition):
        factors, number = _product_that_divides(part)
        for factor in factors if 0 < number < _LARGEST_PRODUCT else ():
            if (values := _values_where_it_divides(factor, number)) is not None:
                (symbol,) = factor.symbols
                found[symbol.name] = np.intersect1d(found.get(symbol.name, values), values)
    return {name: values for name, values in found.items() if len(values) <= _MOST_VALUES}


def _product_that_divides(test: Truth) -> tuple[Monomial, int]:
    """The factors and the number of `a*b == 12` or `12 % (a*b) == 0`. Other tests have no factors."""
    if not isinstance(test, Cond) or test.kind != "eq":
        return (), 0
    terms, constant = split_constant(test.args[0])
    remainder = as_atom(test.args[0])
    if remainder is not None and remainder.kind == "mod" and isinstance(remainder.args[0], int):
        terms, constant = terms_of(remainder.args[1]), remainder.args[0]
    return (terms[0][0], abs(constant)) if len(terms) == 1 else ((), 0)


def _values_where_it_divides(factor: Atom, number: int) -> Integers | None:
    """The values of `n` at which the factor `n` or `(n + a) // b` divides a number. None for other factors."""
    shift, step = 0, 1
    if not isinstance(factor, Symbol):
        if factor.kind != "floordiv" or not isinstance(step := factor.args[1], int):
            return None
        shift = split_constant(factor.args[0])[1]
        if not isinstance(factor.args[0] - shift, Dim):
            return None
    if atom_bounds(factor)[0] < 0 or step > _MOST_VALUES:
        return None
    small = np.arange(1, math.isqrt(number) + 1)
    small = small[number % small == 0]
    divisors = np.union1d(small, number // small)
    return np.ravel(divisors[:, None] * step - shift + np.arange(step))
