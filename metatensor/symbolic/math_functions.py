"""Python's functions of numbers, such as `math.gcd` and `int.bit_length`, for symbolic ones.

Each raises where Python does. Where it has no formula, it pins its arguments as Python's own would.
"""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

from . import reals, roundings, scope
from .bounds import bounds
from .division import maximum
from .sizes import Expr, Size, split_constant
from .substitution import symbols_of
from .term import Term

_LARGEST_EXPONENT = math.log(sys.float_info.max)
_LARGEST_POWER = 63
# `gcd` takes one path for each divisor of a constant.
_LARGEST_FOR_DIVISORS = 1 << 16


def power(base: int, exponent: Size) -> Size:
    """`base ** exponent` for an exponent that is not negative. Floats hold the powers of 2 exactly."""
    bits = base.bit_length() - 1
    if isinstance(exponent, int) or base < 2 or base != 1 << bits or not _stays_small(bits * exponent):
        return int(base ** int(exponent))
    _, constant = split_constant(exponent)
    # With the constant taken out, `2 ** (k + 1)` is seen to be twice `2 ** k`.
    if bounds(exponent - constant)[0] < 0:
        constant = 0
    whole = reals.rounded("floor", reals.apply("pow", 2.0, bits * (exponent - constant)))
    factor: int = base ** abs(constant)
    return whole * factor if constant >= 0 else whole // factor


def _stays_small(exponent: Size) -> bool:
    """Whether 2 to this power may be a formula. Unless the exponent is a logarithm, the power must fit 64 bits.

    PyTorch takes no larger number. Where a model is seen to go on without that, the requirement becomes a branch.
    """
    if roundings.is_logarithmic(exponent):
        return True
    if any(symbol.from_data for symbol in symbols_of(exponent)):
        return False
    return scope.current().require(exponent <= _LARGEST_POWER, "a power of 2 has more than 64 bits")


def bit_length(size: Size) -> Size:
    """As `int.bit_length`."""
    if isinstance(size, int):
        return size.bit_length()
    return reals.rounded("ceil", reals.apply("log2", abs(size) + 1))


def shifted(size: Size, count: Size, left: bool) -> Size:
    """`size << count`, or else `size >> count`."""
    if not scope.current().require(count >= 0, "a shift by a negative count"):
        raise ValueError("a shift by a negative count")
    return size * power(2, count) if left else size // power(2, count)


def bitwise(kind: str, first: Size, second: Size) -> Size:
    """The bitwise "and", "or" or "xor". With a constant, that is a sum of remainders."""
    size, mask = (second, first) if isinstance(first, int) else (first, second)
    shared = _bits_in_mask(size, int(mask))
    return shared if kind == "and" else size + mask - (shared if kind == "or" else 2 * shared)


def _bits_in_mask(size: Size, mask: int) -> Size:
    if mask < 0:
        return size - _bits_in_mask(size, ~mask)
    kept: Size = 0
    while mask:
        # Adding the lowest bit carries to the end of its run of ones.
        start = mask & -mask
        stop = (mask + start) & -(mask + start)
        kept, mask = kept + size % stop - size % start, mask & -stop
    return kept


def _gcd(*sizes: Size) -> Size:
    """With a constant among the sizes, a branch for each prime factor of it. The result is plain on each path."""
    if len(sizes) > 1 and all(isinstance(size, Expr) for size in sizes):
        return reduce(_gcd_of_formulas, sizes)
    result = math.gcd(*[size for size in sizes if isinstance(size, int)])
    if not 0 < result <= _LARGEST_FOR_DIVISORS or any(isinstance(size, reals.Real | float) for size in sizes):
        return math.gcd(*sizes)
    for size in sizes:
        rest, result, prime = result, 1, 2
        while rest > 1:
            is_shared = True
            while rest % prime == 0:
                is_shared = is_shared and bool(size % (result * prime) == 0)
                rest, result = rest // prime, result * prime if is_shared else result
            prime += 1
    return result


def _gcd_of_formulas(first: Size, second: Size) -> Size:
    if isinstance(first, int):
        return _gcd(first, second)
    if first == 0 or second == 0:
        return abs(first + second)
    first, second = abs(first), abs(second)
    for divisor, multiple in (first, second), (second, first):
        # A step of Euclid's algorithm settles such pairs as `n` and `2*n`, or `n` and `n + 1`.
        if isinstance(quotient := multiple // divisor, int) and isinstance(rest := multiple - quotient * divisor, int):
            return _gcd(divisor, rest) if rest else divisor
    # The atom's bounds are for positive sizes, and hold wherever it stands.
    return reals.rounded("floor", reals.apply("gcd", maximum(first, 1), maximum(second, 1)))


def _lcm(*sizes: Size) -> Size:
    if len(sizes) == 2 and all(isinstance(size, Expr) for size in sizes):
        return abs(sizes[0]) // maximum(_gcd(*sizes), 1) * abs(sizes[1])
    formulas = [size for size in sizes if not isinstance(size, int)]
    constant = math.lcm(*[size for size in sizes if isinstance(size, int)])
    if len(formulas) != 1 or not isinstance(formulas[0], Expr) or not constant:
        return math.lcm(*sizes)
    return abs(formulas[0]) * (constant // _gcd(formulas[0], constant))


def _isqrt(size: Size) -> Size:
    return reals.rounded("floor", reals.square_root(size)) if isinstance(size, Expr) else math.isqrt(size)


def _log(number: Any, *base: Any) -> Any:
    natural = reals.logarithm(number)
    return natural / reals.logarithm(*base) if base else natural


def _exp(number: Any) -> Any:
    is_exempt = any(symbol.from_data for symbol in number.symbols)
    if not is_exempt and not scope.current().require(number <= _LARGEST_EXPONENT, "math.exp overflows"):
        raise OverflowError("math.exp overflows")
    return reals.apply("exp", number)


def _pow(base: Any, exponent: Any) -> Any:
    """Only powers that grow no faster than a low power of a size get a formula, since others overflow."""
    if isinstance(exponent, Term):
        is_modest = not isinstance(base, Term) and roundings.is_logarithmic(exponent)
    else:
        is_modest = abs(exponent) <= 4
    if is_modest and roundings.interval(base)[0] > 0:
        return reals.apply("pow", reals.apply("float", base), exponent)
    return math.pow(base, exponent)


# By their names in `math`. Each is called only where an argument is symbolic.
MATH_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "sqrt": reals.square_root,
    "log": _log,
    "log2": partial(reals.logarithm, kind="log2"),
    "log10": partial(reals.logarithm, kind="log10"),
    "exp": _exp,
    "pow": _pow,
    "fabs": lambda number: operator.abs(reals.apply("float", number)),
    "isqrt": _isqrt,
    "gcd": _gcd,
    "lcm": _lcm,
    **{name: partial(reals.apply, name) for name in ("sin", "cos", "tan", "tanh", "atan")},
}
