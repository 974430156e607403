"""The user's sympy symbols and integer expressions as sizes. sympy is never imported for this."""

from __future__ import annotations

import math
import sys
from typing import Any

from . import division
from .errors import SpecError
from .sizes import Size, declare, of_atom, product, total

_ADVICE = "a size is made of integer symbols with +, -, *, //, %, whole powers, floor, ceiling, Min and Max"


def is_sympy(item: object) -> bool:
    return isinstance(item, getattr(sys.modules.get("sympy"), "Expr", ()))


def size_from_sympy(expression: Any) -> Size:
    """Each symbol becomes the named size of that name, which remembers it for the answers."""
    sympy = sys.modules["sympy"]
    if expression.is_Integer:
        return int(expression)
    if expression.is_Symbol:
        return _named_size(expression)
    if expression.is_Pow and expression.exp.is_Integer and expression.exp >= 0:
        return product([size_from_sympy(expression.base)] * int(expression.exp))
    if isinstance(expression, sympy.floor | sympy.ceiling):
        top, bottom = map(size_from_sympy, sympy.fraction(sympy.together(expression.args[0])))
        return top // bottom if isinstance(expression, sympy.floor) else -(-top // bottom)
    if expression.is_Mul and expression.is_integer and (parts := sympy.fraction(expression))[1] != 1:
        # sympy writes `n // 2` as `n/2` if it knows that n is even.
        return size_from_sympy(parts[0]) // size_from_sympy(parts[1])
    if not isinstance(expression, sympy.Add | sympy.Mul | sympy.Mod | sympy.Min | sympy.Max):
        raise SpecError(f"{expression} is no size: {_ADVICE}")
    if not all(arg.is_Integer for arg in expression.args if arg.is_Number):
        raise SpecError(f"{expression} need not be a whole number; round it with sympy.floor, or divide with //")
    sizes = [size_from_sympy(arg) for arg in expression.args]
    if isinstance(expression, sympy.Mod):
        return sizes[0] % sizes[1]
    if isinstance(expression, sympy.Min | sympy.Max):
        return division.minimum(*sizes) if isinstance(expression, sympy.Min) else division.maximum(*sizes)
    return total(sizes) if expression.is_Add else product(sizes)


def _named_size(symbol: Any) -> Size:
    """The size for a sympy symbol. It starts at 1, as a `Dim` does, unless it is declared nonnegative."""
    if not symbol.name.isidentifier():
        raise SpecError(f"a size's name is a word such as 'batch', not {symbol.name!r}")
    if symbol.is_integer is False or symbol.is_positive is False:
        raise SpecError(f"{symbol} is no size: its assumptions say that it is no positive integer")
    if symbol.is_odd or symbol.is_prime is not None or symbol.is_composite:
        kind = "odd; write 2*k + 1 in its place" if symbol.is_odd else "prime or composite"
        raise SpecError(f"the size {symbol} cannot be declared {kind}")
    low = 0 if symbol.is_nonnegative and symbol.is_zero is None else 1
    # A `Dim` stands for this one.
    is_usual = symbol == sys.modules["sympy"].Symbol(symbol.name, integer=True)
    return of_atom(declare(symbol.name, low, math.inf, 2 if symbol.is_even else 1, origin=None if is_usual else symbol))
