"""Arithmetic on `Elements`, one element at a time. A result is kept only if it is what a runtime would compute.

Integers are sizes, and bools are conditions. A float is kept while it is a plain number or an exact ratio of sizes,
which takes sizes to stay below 2**22, where float32 still tells their halves and quarters apart.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from ..core.checks import known, require
from ..core.dtypes import BOOL, DType, bool_
from ..executors.arrays import numpy_dtype
from ..symbolic import Cond, Expr, Real, Size, Term, all_of, any_of, maximum, minimum, negate, reals, where
from .elements import KEPT_DTYPES, Elements, is_small

Fold = Callable[..., Any]
# The most by which a constant may miss a simple fraction, so that a float32 product still rounds to the whole number.
_HARMLESS_ERROR = Fraction(1, 2**25)
_LARGEST_DENOMINATOR = 4096


class _Inexact(Exception):
    """The result has no exact formula, so the operator goes on the tape."""


def fold(function: Fold, operands: Sequence[object], dtype: DType | None = None) -> Elements | None:
    """Apply a function to the broadcast operands. None if they are not all known, or the result would be inexact."""
    if not all(isinstance(operand, Elements) for operand in operands):
        return None
    given: Sequence[Elements] = operands  # type: ignore[assignment]
    dtype = dtype or given[-1].dtype
    if dtype not in KEPT_DTYPES:
        return None
    try:
        together = np.broadcast(*[operand.array for operand in given])
        if not is_small(together.shape):
            return None
        return Elements.of([_stored(function(*items), dtype) for items in together], together.shape, dtype)
    except (_Inexact, ValueError, ArithmeticError):
        return None


def _stored(item: Any, dtype: DType) -> Any:
    """An element as the dtype holds it."""
    if not isinstance(item, Term):
        if dtype.is_integer and abs(item) < 128 and dtype.is_signed:
            return int(item)
        with np.errstate(all="ignore"):
            wide = int(item) % 2**64 if dtype.is_integer else item
            return np.array(wide).astype(numpy_dtype(dtype)).item()
    if dtype.category == BOOL:
        return item if isinstance(item, Cond) else reals.compare("ne", item, 0)
    if isinstance(item, Cond):
        return where(item, 1, 0)
    if dtype.itemsize < 4:
        raise _Inexact
    if dtype.is_integer:
        return _truncated_quotient(*_ratio(item))
    return reals.apply("float", item)


def _ratio(item: Any) -> tuple[Size, Size]:
    ratio = reals.as_ratio(item)
    if ratio is None:
        raise _Inexact
    return ratio


def _is_exact(denominator: Size) -> bool:
    """Whether a float holds a ratio with this denominator without rounding."""
    return isinstance(denominator, int) and denominator.bit_count() == 1


def _real(top: Size, bottom: Size) -> Any:
    if not known(bottom >= 1):
        raise _Inexact
    return reals.apply("float", top) if known(bottom == 1) else top / bottom


def _are_symbolic_floats(*items: Any) -> bool:
    return any(isinstance(item, Real) for item in items)


def simple_fraction(number: float, only_floored: bool = False) -> Fraction | None:
    """The fraction, such as 1/3, that a float32 factor stands for, if whole products come out whole with both."""
    if not math.isfinite(number) or number <= 0:
        return None
    fraction = Fraction(number).limit_denominator(_LARGEST_DENOMINATOR)
    error = Fraction(number) / fraction - 1 if fraction else 1
    most = 2 * _HARMLESS_ERROR if only_floored else _HARMLESS_ERROR
    return fraction if -_HARMLESS_ERROR <= error <= most else None


def add(left: Any, right: Any) -> Any:
    if not _are_symbolic_floats(left, right):
        return left + right
    (a, b), (c, d) = _ratio(left), _ratio(right)
    # Adding a whole number to a rounded quotient cannot take it across an integer.
    if not (_is_exact(b) and _is_exact(d)) and not known(b == 1) and not known(d == 1):
        raise _Inexact
    return _real(a * d + c * b, b * d)


def negative(item: Any) -> Any:
    if not isinstance(item, Real):
        return -item
    top, bottom = _ratio(item)
    return _real(-top, bottom)


def subtract(left: Any, right: Any) -> Any:
    return add(left, negative(right))


def multiply(left: Any, right: Any) -> Any:
    if not _are_symbolic_floats(left, right):
        return left * right
    formula, factor = (left, right) if isinstance(left, Real) else (right, left)
    top, bottom = _ratio(formula)
    if _is_exact(bottom) and isinstance(factor, float) and (fraction := simple_fraction(factor)):
        return _real(top * fraction.numerator, bottom * fraction.denominator)
    other_top, other_bottom = _ratio(factor)
    if not _is_exact(bottom) or not _is_exact(other_bottom):
        raise _Inexact
    return _real(top * other_top, bottom * other_bottom)


def _truncated_quotient(top: Size, bottom: Size) -> Size:
    if known(bottom == 1):
        return top
    if known(top >= 0) and known(bottom >= 0):
        return top // bottom
    quotient = abs(top) // abs(bottom)
    return where(any_of([all_of([top >= 0, bottom > 0]), all_of([top <= 0, bottom < 0])]), quotient, -quotient)


def divide(left: Any, right: Any) -> Any:
    if isinstance(left, int | Expr):
        require(right != 0, "{} is divided by {}, which must not be 0", left, right)
        return _truncated_quotient(left, right)
    if not _are_symbolic_floats(left, right):
        return left / right
    (a, b), (c, d) = _ratio(left), _ratio(right)
    if not _is_exact(b) or not _is_exact(d):
        raise _Inexact
    return _real(a * d, b * c)


def _on_integers(function: Fold, on_floats: Fold | None = None) -> Fold:
    """A fold that takes sizes, and with `on_floats` plain floats and those that hold whole numbers."""

    def apply(*items: Any) -> Any:
        if all(isinstance(item, int | Expr) for item in items):
            return function(*items)
        if on_floats is None or any(isinstance(item, float) and math.isnan(item) for item in items):
            raise _Inexact
        if not _are_symbolic_floats(*items):
            return on_floats(*items)
        ratios = list(map(_ratio, items))
        if not all(known(bottom == 1) for _, bottom in ratios):
            raise _Inexact
        return function(*[top for top, _ in ratios])

    return apply


def _rounding(kind: str) -> Fold:
    def apply(item: Any) -> Any:
        if isinstance(item, Real):
            _ratio(item)
        return reals.rounded(kind, item)

    return apply


def _comparison(function: Fold) -> Fold:
    def apply(left: Any, right: Any) -> Any:
        if _are_symbolic_floats(left, right):
            (a, b), (c, d) = _ratio(left), _ratio(right)
            return function(a * d, c * b)
        return function(*[where(item, 1, 0) if isinstance(item, Cond) else item for item in (left, right)])

    return apply


def choose(condition: Any, then: Any, otherwise: Any) -> Any:
    if known(condition) or known(negate(condition)):
        return then if known(condition) else otherwise
    if isinstance(then, bool | Cond):
        return any_of([all_of([condition, then]), all_of([negate(condition), otherwise])])
    return _on_integers(lambda *sizes: where(condition, *sizes))(then, otherwise)


def _power(base: Size, exponent: Size) -> Size:
    if not isinstance(exponent, int) or not 0 <= exponent <= 8:
        raise _Inexact
    power: Size = base**exponent
    return power


def _remainder(top: Size, bottom: Size) -> Size:
    require(bottom != 0, "{} is divided by {}, which must not be 0", top, bottom)
    return top % bottom


def convert(source: Elements, dtype: DType) -> Elements | None:
    """`Cast`."""
    return fold(lambda item: item, [source], dtype)


least, greatest = _on_integers(minimum, min), _on_integers(maximum, max)
remainder = _on_integers(_remainder)
truncated_remainder = _on_integers(lambda top, bottom: top - bottom * divide(top, bottom))
power = _on_integers(_power)
# By the operator's name: its function, and its result's dtype if that is not the operands'.
FOLDS: dict[str, tuple[Fold, DType | None]] = {
    "Add": (add, None),
    "Sub": (subtract, None),
    "Mul": (multiply, None),
    "Div": (divide, None),
    "Neg": (negative, None),
    "Abs": (_on_integers(abs, abs), None),
    "Relu": (lambda item: greatest(item, 0), None),
    "Min": (least, None),
    "Max": (greatest, None),
    "Floor": (_rounding("floor"), None),
    "Ceil": (_rounding("ceil"), None),
    "Not": (negate, None),
    "And": (lambda left, right: all_of([left, right]), None),
    "Or": (lambda left, right: any_of([left, right]), None),
    "Xor": (_comparison(operator.ne), None),
    "Equal": (_comparison(operator.eq), bool_),
    "Less": (_comparison(operator.lt), bool_),
    "LessOrEqual": (_comparison(operator.le), bool_),
    "Greater": (_comparison(operator.gt), bool_),
    "GreaterOrEqual": (_comparison(operator.ge), bool_),
}
