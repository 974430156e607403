"""What integers can say about a float that is computed from sizes, as in `floor(h * (800 / w))` or `ceil(log2(n))`.

Each operation of Python's floats is monotonic, and is off by at most one part in 2**53. All that follows rests on that.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from . import division, reals
from .bounds import ANY, Range, bounds
from .sizes import Expr, Size, as_atom, terms_of
from .term import MEMO_SIZE, Atom, Bound, Symbol, Term

LOGARITHMS = ("log", "log2", "log10")
_RISING = ("float", "sqrt", "exp", *LOGARITHMS)
# Up to this depth, a product or a quotient is off by less than one part in `_PRECISION`.
_MOST_DEPTH, _PRECISION = 4, 1 << 47
# With coefficients below this, a numerator stays below `_PRECISION` for any size that fits in memory.
_SMALL_COEFFICIENT = 1 << 16
_MOST_STEPS = 256


def interval(value: object) -> tuple[float, float]:
    """Floats between which a number lies for all declared values of its symbols."""
    if not isinstance(value, reals.Real):
        low, high = bounds(value) if isinstance(value, Expr) else (value, value)
        return _as_float(low, -math.inf), _as_float(high, math.inf)
    low, high = _interval_of_real(value)
    return max(low, 0.0) if value.is_nonnegative() else low, high


def _as_float(end: Any, otherwise: float) -> float:
    return float(end) if abs(end) < 2**1000 else otherwise


@lru_cache(MEMO_SIZE)
def _interval_of_real(value: reals.Real) -> tuple[float, float]:
    kind = value.kind
    if kind not in (*_RISING, "add", "sub", "mul", "div", "pow", "min", "max"):
        return ANY
    parts = [interval(arg) for arg in value.args]
    (low, high), (least, most) = parts[0], parts[-1]
    if kind in ("add", "sub"):
        return (low + least, high + most) if kind == "add" else (low - most, high - least)
    if kind == "mul":
        corners = [first * second if first and second else 0.0 for first in parts[0] for second in parts[1]]
    elif kind == "div" and least > 0:
        corners = [0.0 if bottom == math.inf else top / bottom for top in parts[0] for bottom in parts[1]]
    elif kind in ("min", "max"):
        corners = [reals.FUNCTIONS[kind](low, least), reals.FUNCTIONS[kind](high, most)]
    elif kind in ("float", "exp") or (kind in _RISING and low > 0):
        corners = [_or_infinite(reals.FUNCTIONS[kind], end) for end in parts[0]]
    elif kind == "pow" and low > 0:
        corners = [_or_infinite(math.pow, base, exponent) for base in parts[0] for exponent in parts[1]]
    else:
        return ANY
    # A lower end that has overflowed says nothing that could be added up.
    return min(*corners, 2.0**1000), max(*corners, -(2.0**1000))


def _or_infinite(function: Callable[..., float], *args: float) -> float:
    try:
        return function(*args)
    except OverflowError:
        return math.inf


def rounded_range(atom: Atom) -> Range:
    """The bounds of a rounded float."""
    (value,) = atom.args
    low, high = (reals.ROUNDINGS[atom.kind](end) if math.isfinite(end) else end for end in interval(value))
    if (ends := enclosure(atom)) is not None:
        return max(low, bounds(ends[0])[0]), min(high, bounds(ends[1])[1])
    return low, high


def enclosure(atom: Atom) -> tuple[Size, Size] | None:
    """Sizes between which a rounded float lies: `2 ** ceil(log2(n))` is from `n` to `2*n - 1`."""
    if multiples := divided_by(atom):
        return 1, division.minimum(*multiples)
    exponent = exponent_of_two(atom)
    inner = None if exponent is None else as_atom(exponent)
    if inner is not None and inner.kind in ("ceil", "floor", "trunc") and inner.args[0].kind == "log2":
        size = reals.as_size(inner.args[0].args[0])
        if size is not None:
            return (size, 2 * size - 1) if inner.kind == "ceil" else (division.floordiv(size, 2) + 1, size)
    ratio = near_ratio(atom.args[0])
    if ratio is None or ratio.least is not ratio.most or bounds(ratio.bottom)[0] < 1:
        return None
    quotient = division.floordiv(ratio.most, ratio.bottom)
    return quotient - 1, quotient + 1


def exponent_of_two(atom: Atom) -> Size | None:
    """The `k` of an atom that is `2 ** k`, where `k` is never negative."""
    if atom.kind != "floor" or atom.args[0].kind != "pow":
        return None
    base, exponent = atom.args[0].args
    is_whole = isinstance(exponent, Expr) and bounds(exponent)[0] >= 0
    return exponent if is_whole and repr(base) == "2.0" else None


def is_logarithmic(term: object) -> bool:
    """Whether each symbol stands under a logarithm, so that a power with this exponent does not overflow."""
    if not isinstance(term, Term) or term.kind in LOGARITHMS:
        return True
    if isinstance(term, Expr):
        return all(len(monomial) <= 1 and all(map(is_logarithmic, monomial)) for monomial, _ in term.terms)
    return not isinstance(term, Symbol) and term.kind not in ("pow", "exp") and all(map(is_logarithmic, term.args))


def divided_by(atom: Atom) -> Sequence[Size]:
    """The two sizes whose greatest common divisor an atom is. Any other atom has none."""
    return atom.args[0].args if atom.kind == "floor" and atom.args[0].kind == "gcd" else ()


class NearRatio(NamedTuple):
    """A float that lies from `least / bottom` to `most / bottom`, for the purpose of rounding it."""

    least: Size
    most: Size
    bottom: Size


def near_ratio(value: reals.Real) -> NearRatio | None:
    """Enclose a product, quotient or sum of sizes and constants that are not negative."""
    ratio = _ratio(value, _MOST_DEPTH)
    if ratio is None:
        return None
    top, bottom = ratio
    if _is_small(top, degree=2):
        # The error is less than `1 / bottom`, so it shows only where the ratio is a whole number.
        return NearRatio(top, top, bottom)
    return NearRatio(top * (_PRECISION - 1), top * (_PRECISION + 1), bottom * _PRECISION)


def _is_small(size: Size, degree: int) -> bool:
    return all(abs(factor) < _SMALL_COEFFICIENT and len(monomial) <= degree for monomial, factor in terms_of(size))


def _ratio(value: object, depth: int) -> tuple[Size, Size] | None:
    """The fraction that the value would be if nothing were rounded."""
    exact: tuple[Size, Size] | None = reals.exact_ratio(value)
    if isinstance(value, float) and math.isfinite(value):
        exact = value.as_integer_ratio()
    if exact is not None:
        return exact if bounds(exact[0])[0] >= 0 else None
    if not depth or not isinstance(value, reals.Real) or value.kind not in ("add", "mul", "div", "min", "max"):
        return None
    first, second = (_ratio(arg, depth - 1) for arg in value.args)
    if first is None or second is None:
        return None
    (a, b), (c, d) = first, second
    if value.kind in ("min", "max"):
        # `where` hides its cases from `_is_small`, so each must be no larger than one size.
        if not _is_small(a, degree=1) or not _is_small(c, degree=1):
            return None
        is_first = a * d <= c * b if value.kind == "min" else a * d >= c * b
        return division.where(is_first, a, c), division.where(is_first, b, d)
    if value.kind == "div":
        return a * d, b * c
    return (a * c if value.kind == "mul" else a * d + c * b), b * d


class Rising(NamedTuple):
    """A float as a function of one size, which never falls as the size grows."""

    size: Expr
    function: Callable[[int], float]
    is_logarithmic: bool

    def first_where(self, test: Callable[[float], bool], low: int, high: int) -> int | None:
        """The least size from `low` to `high` at which the float passes a test that larger floats pass too."""
        if not test(self.function(high)):
            return None
        while low < high:
            middle = (low + high) // 2
            low, high = (low, middle) if test(self.function(middle)) else (middle + 1, high)
        return low


def as_rising(value: object) -> Rising | None:
    """Read `log(n) / 0.69 + 1` as a function of `n`. The function raises where Python would."""
    if isinstance(value, Expr):
        return Rising(value, lambda number: number, False)
    if not isinstance(value, reals.Real) or value.kind == "value":
        return None
    kind, args = value.kind, value.args
    places = [place for place, arg in enumerate(args) if isinstance(arg, Term)]
    if len(places) != 1 or (inner := as_rising(args[places[0]])) is None:
        return None
    place = places[0]
    if kind not in ("add", *_RISING):
        constant = args[1 - place] if len(args) == 2 else 0
        is_scaling = constant > 0 and (kind == "mul" or (kind == "div" and place == 0))
        if not is_scaling and (kind, place) != ("sub", 0):
            return None

    def function(number: int) -> float:
        result: float = reals.FUNCTIONS[kind](*args[:place], inner.function(number), *args[place + 1 :])
        return result

    return Rising(inner.size, function, kind in LOGARITHMS or inner.is_logarithmic)


@lru_cache(64)
def steps_of(atom: Atom, most: Bound) -> tuple[Expr, list[tuple[int, int]]] | None:
    """For a rounded logarithm: its size, and each size from 1 to `most` at which it rises, with its new value."""
    rising, rounding = as_rising(atom.args[0]), reals.ROUNDINGS[atom.kind]
    if rising is None or not rising.is_logarithmic:
        return None
    steps: list[tuple[int, int]] = []
    start: int | None = 1
    try:
        while start is not None and len(steps) < _MOST_STEPS:
            steps.append((start, rounding(rising.function(start))))
            start = rising.first_where(lambda number: rounding(number) > steps[-1][1], start, int(most))
    except (ArithmeticError, ValueError):
        return None
    return rising.size, steps
