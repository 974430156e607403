"""Floats computed from sizes or read from tensors, such as `seq ** -0.5`.

They are kept as written, never rearranged, so that evaluating one rounds exactly as Python would have.
"""

from __future__ import annotations

import math
import numbers
import operator
import sys
from collections.abc import Callable
from typing import Any, TypeAlias

from . import conditions, division, roundings, scope
from .bounds import bounds
from .sizes import Expr, Size
from .term import Formula, Symbol, Term, make


def _power(base: float, exponent: float) -> float:
    """As `**`, but the root of a negative number raises, since no condition can use a complex number."""
    result: float | complex = base**exponent
    if isinstance(result, complex):
        raise ValueError("a fractional power of a negative number")
    return result


_MATH = "sqrt", "exp", "log", "log2", "log10", "sin", "cos", "tan", "sinh", "cosh", "tanh", "asin", "acos", "atan"
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "float": float,
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "mod": operator.mod,
    "pow": _power,
    "neg": operator.neg,
    "abs": abs,
    "min": min,
    "max": max,
    # Of two sizes. Its floor is the atom that stands for it.
    "gcd": math.gcd,
    **{name: getattr(math, name) for name in _MATH},
}
ROUNDINGS: dict[str, Callable[[float], int]] = {
    "floor": math.floor,
    "ceil": math.ceil,
    "trunc": math.trunc,
    "round": round,
}
# A product with a constant of so few bits is exact in a float, for any size that fits in memory.
_EXACT_RATIO_LIMIT = 1 << 12


class Real(Term):
    """A symbolic float, such as `seq ** -0.5`.

    It computes and compares like a `float`. The kind `value` wraps a symbol that a tensor's value decides.
    """

    __slots__ = ()
    __hash__ = object.__hash__

    def is_nonnegative(self) -> bool:
        """Whether the formula's form shows that it is never negative. False means only that this is not known."""
        signs = [_is_nonnegative(arg) for arg in self.args]
        if self.kind in ("float", "add", "mul", "div", "min"):
            return all(signs)
        if self.kind in roundings.LOGARITHMS:
            return isinstance(self.args[0], Expr) and bounds(self.args[0])[0] >= 1
        return self.kind in ("sqrt", "exp", "abs") or (self.kind in ("pow", "max") and signs[0])

    def __add__(self, other: object) -> Real:
        return binary("add", self, other)

    def __mul__(self, other: object) -> Real:
        return binary("mul", self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __sub__(self, other: object) -> Real:
        return binary("sub", self, other)

    def __rsub__(self, other: object) -> Real:
        return binary("sub", other, self)

    def __truediv__(self, other: object) -> Real:
        return binary("div", self, other)

    def __rtruediv__(self, other: object) -> Real:
        return binary("div", other, self)

    def __pow__(self, other: object) -> Real:
        return binary("pow", self, other)

    def __rpow__(self, other: object) -> Real:
        return binary("pow", other, self)

    def __neg__(self) -> Real:
        return make(Real, "neg", (self,))

    def __abs__(self) -> Real:
        return make(Real, "abs", (self,))

    def __eq__(self, other: object) -> Any:
        return compare("eq", self, other)

    def __ne__(self, other: object) -> Any:
        return compare("ne", self, other)

    def __ge__(self, other: object) -> conditions.Truth:
        return compare("ge", self, other)

    def __gt__(self, other: object) -> conditions.Truth:
        return compare("gt", self, other)

    def __le__(self, other: object) -> conditions.Truth:
        return compare("le", self, other)

    def __lt__(self, other: object) -> conditions.Truth:
        return compare("lt", self, other)

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __float__(self) -> float:
        return float(scope.current().pin(self))

    def __int__(self) -> int:
        return int(rounded("trunc", self))

    def __floor__(self) -> Size:
        return rounded("floor", self)

    def __ceil__(self) -> Size:
        return rounded("ceil", self)

    def __trunc__(self) -> Size:
        return rounded("trunc", self)

    def __round__(self, digits: int | None = None) -> Size | float:
        return rounded("round", self) if digits is None else round(float(self), digits)


Number: TypeAlias = Size | float | Real


def _is_nonnegative(value: object) -> bool:
    if isinstance(value, Real):
        return value.is_nonnegative()
    if isinstance(value, Expr):
        return bounds(value)[0] >= 0
    return isinstance(value, int | float) and value >= 0


def _is_positive(value: object) -> bool:
    if isinstance(value, Expr):
        return bounds(value)[0] > 0
    if not isinstance(value, Real):
        return isinstance(value, int | float) and value > 0
    signs = [_is_positive(arg) for arg in value.args]
    if value.kind == "add":
        return any(signs) and value.is_nonnegative()
    if value.kind in ("float", "mul", "div", "min", "sqrt", "abs"):
        return all(signs)
    return value.kind == "exp" or (value.kind == "pow" and signs[0]) or (value.kind == "max" and any(signs))


def _operand(value: object) -> Number | None:
    if isinstance(value, Expr | Real):
        return value
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    return None


def of_symbol(unknown: Symbol) -> Real:
    """The float that a tensor's value decides, under this symbol."""
    return make(Real, "value", (unknown,))


def apply(kind: str, *args: Formula) -> Any:
    """One of `FUNCTIONS` applied to the arguments: a plain number if they all are, else a `Real`."""
    if not any(isinstance(arg, Term) for arg in args):
        return FUNCTIONS[kind](*args)
    if kind in ("add", "mul") and not isinstance(args[0], Term):
        # These round alike in either order, so a constant always stands second.
        args = args[::-1]
    return args[0] if kind == "float" and isinstance(args[0], Real) else make(Real, kind, args)


def binary(kind: str, first: object, second: object) -> Real:
    """Arithmetic of which one side is symbolic, or `NotImplemented` if the other is no number."""
    left, right = _operand(first), _operand(second)
    if left is None or right is None:
        return NotImplemented  # type: ignore[no-any-return]
    is_inverse = kind == "pow" and not isinstance(right, Term) and right < 0
    if kind == "div" or is_inverse:
        _require_sign(left if is_inverse else right, operator.ne, ZeroDivisionError("division by zero"))
    if kind == "pow" and isinstance(right, Expr) and not isinstance(left, Term) and 1 < left < math.inf:
        _require_finite_power(left, right)
    result: Real = apply(kind, left, right)
    return result


def _require_finite_power(base: float, exponent: Expr) -> None:
    """Python raises where `2.0 ** n` overflows. A tensor's values and logarithms are exempt."""
    most = math.ceil(sys.float_info.max_exp / math.log2(base)) - 1
    is_exempt = any(unknown.from_data for unknown in exponent.symbols) or roundings.is_logarithmic(exponent)
    if not is_exempt and not scope.current().require(exponent <= most, "a power overflows"):
        raise OverflowError("a power overflows")


def square_root(value: Formula) -> Any:
    """As `math.sqrt`, which refuses a negative number."""
    _require_sign(value, operator.ge, ValueError("the square root of a negative number"))
    return apply("sqrt", value)


def logarithm(value: Formula, kind: str = "log") -> Any:
    """As `math.log` or `math.log2`, which refuse zero too."""
    _require_sign(value, operator.gt, ValueError("the logarithm of a number that is not positive"))
    return apply(kind, value)


def _is_root(value: Real) -> bool:
    return value.kind == "sqrt" or (value.kind == "pow" and repr(value.args[1]) == "0.5")


def _require_sign(value: Any, relation: Callable[[Any, int], Any], error: Exception) -> None:
    """Require `relation(value, 0)`, of a size with the same sign if there is one. A tensor's floats are exempt."""
    if not isinstance(value, Term) and value <= 0 and not relation(value, 0):
        raise error
    if not isinstance(value, Term) or _is_positive(value):
        return
    while isinstance(value, Real) and _is_root(value):
        value = value.args[0]
    if isinstance(value, Real) and value.kind in roundings.LOGARITHMS:
        value = value.args[0] - 1
    numerator, _ = as_ratio(value) or (value, 1)
    if isinstance(numerator, Real) and any(unknown.from_data for unknown in numerator.symbols):
        return
    if not scope.current().require(relation(numerator, 0), str(error)):
        raise error


def exact_ratio(value: object) -> tuple[Size, int] | None:
    """A size and a power of two whose ratio is exactly `value`."""
    if isinstance(value, int | Expr):
        return value, 1
    if isinstance(value, float) and math.isfinite(value):
        ratio = value.as_integer_ratio()
        return ratio if ratio[1] == 1 or max(map(abs, ratio)) <= _EXACT_RATIO_LIMIT else None
    if not isinstance(value, Real) or value.kind not in ("float", "add", "sub", "mul", "div", "min", "max"):
        return None
    if value.kind == "div" and isinstance(value.args[0], Expr) and value.args[0] is value.args[1]:
        # As the ratio of a query's length to a key's is.
        return 1, 1
    first, second = exact_ratio(value.args[0]), exact_ratio(value.args[-1])
    if first is None or second is None:
        return None
    if value.kind == "float":
        return first
    (a, b), (c, d) = first, second
    if value.kind in ("min", "max"):
        return (division.minimum if value.kind == "min" else division.maximum)(a * d, c * b), b * d
    if value.kind == "div":
        return (a * d, b * c) if isinstance(c, int) and c > 0 and c.bit_count() == 1 else None
    return (a * c if value.kind == "mul" else FUNCTIONS[value.kind](a * d, c * b)), b * d


def as_ratio(value: object) -> tuple[Size, Size] | None:
    """As `exact_ratio`, with one last division: its rounding cannot cross an integer."""
    if isinstance(value, Real) and value.kind == "div":
        first, second = map(exact_ratio, value.args)
        if first is None or second is None or bounds(second[0])[0] < 1:
            return None
        return first[0] * second[1], first[1] * second[0]
    return exact_ratio(value)


def _shifted_ratio(value: Real) -> tuple[Size, Size] | None:
    """A quotient plus an integer, as in `(n - 3) / 2 + 1`. The sum's rounding cannot cross an integer either."""
    for quotient, shift in (value.args, value.args[::-1]) if value.kind == "add" else ():
        ratio, whole = as_ratio(quotient), as_size(shift)
        if ratio is not None and whole is not None:
            return ratio[0] + whole * ratio[1], ratio[1]
    return None


def as_size(value: object) -> Size | None:
    """The size that a float equals exactly, if there is one."""
    top, bottom = exact_ratio(value) or (None, 1)
    return top if bottom == 1 else None


def radicand(value: Real) -> Size | None:
    """The size whose square root `value` is, if there is one."""
    return as_size(value.args[0]) if _is_root(value) and _is_nonnegative(value.args[0]) else None


def rounded(kind: str, value: Number) -> Size:
    """A number rounded by one of `ROUNDINGS`. An exact ratio of sizes becomes an integer division."""
    if not isinstance(value, Real):
        return value if isinstance(value, Expr) else ROUNDINGS[kind](value)
    if (ratio := as_ratio(value) or _shifted_ratio(value)) is not None:
        top, bottom = ratio
        if kind == "ceil":
            return division.floordiv(top + bottom - 1, bottom)
        is_whole = isinstance(bottom, int) and bottom == 1
        if kind == "floor" or is_whole or (kind == "trunc" and bounds(top)[0] >= 0):
            return division.floordiv(top, bottom)
    if (cases := _scaled_cases(value)) is not None:
        pick = division.minimum if cases.kind == "min" else division.maximum
        return pick(*[rounded(kind, case) for case in cases.args])
    return division.compound(kind, value)


def _scaled_cases(value: Real) -> Real | None:
    """`h * min(a, b)` as `min(h * a, h * b)`, which is the same float, since a product rises with its factor."""
    if value.kind != "mul" or any(symbol.from_data for symbol in value.symbols):
        return None
    for factor, cases in value.args, value.args[::-1]:
        if isinstance(cases, Real) and cases.kind in ("min", "max") and _is_nonnegative(factor):
            return make(Real, cases.kind, tuple(apply("mul", factor, case) for case in cases.args))
    return None


def compare(kind: str, this: object, other: object) -> conditions.Truth:
    """`conditions.compare` for numbers that may be floats, or `NotImplemented` if one is no number."""
    left, right = _operand(this), _operand(other)
    if left is None or right is None:
        return NotImplemented  # type: ignore[no-any-return]
    if not isinstance(left, Term) and not isinstance(right, Term):
        return bool(getattr(operator, kind)(left, right))
    if kind in ("le", "lt"):
        return compare("ge" if kind == "le" else "gt", right, left)
    if kind == "ne":
        return conditions.negate(compare("eq", left, right))
    first, second = as_ratio(left), as_ratio(right)
    if first is not None and second is not None:
        return conditions.compare(kind, first[0] * second[1], second[0] * first[1])
    if kind == "ge" and _is_nonnegative(left) and isinstance(right, int | float) and right <= 0:
        return True
    if kind != "eq" and (limit := _as_limit(kind, left, right)) is not None:
        return limit
    return make(conditions.Cond, "real_" + kind, (left, right))


def _as_limit(kind: str, left: Number, right: Number) -> conditions.Truth | None:
    """`0.1 * n > 2.5` as `n >= 26`: compare a constant with a float that rises with one size, by bisection."""
    if isinstance(left, Term) == isinstance(right, Term):
        return None
    if isinstance(right, Term):
        opposite = None if math.isnan(left) else _as_limit("gt" if kind == "ge" else "ge", right, left)
        return None if opposite is None else conditions.negate(opposite)
    rising = roundings.as_rising(left)
    if rising is None or (low := bounds(rising.size)[0]) == -math.inf:
        return None

    def passes(number: float) -> bool:
        return bool(getattr(operator, kind)(number, right))

    try:
        first = rising.first_where(passes, int(low), int(low) + 2**62)
        if first is None:
            # A logarithm may never get there, as far as floats go.
            return None if passes(rising.function(2**1000)) else False
    except (ArithmeticError, ValueError):
        return None
    return rising.size >= first
