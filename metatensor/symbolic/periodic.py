"""Deciding conditions on one size exactly, by their period.

A size made of `+`, `min` and `max`, and of `*`, `//` and `%` by constants, is a line plus a part that repeats. So
beyond some start a condition on it repeats too, and its values up to one period past that start tell all about it.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from fractions import Fraction
from functools import lru_cache, reduce
from typing import NamedTuple

import numpy as np

from .arrays import ArraySubstitution, Flags, Integers
from .bounds import extremum_parts
from .conditions import Cond, Truth, negate
from .sizes import Expr, Size, of_atom
from .substitution import symbols_of
from .term import MEMO_SIZE, Atom, Bound, Symbol

_MOST_VALUES = 1 << 16
_LARGEST = 1 << 53


class Cycle(NamedTuple):
    """From `start` on, something is the same at `n` and at `n + period`."""

    start: Bound = -math.inf
    period: int = 1


class _Line(NamedTuple):
    """From the cycle's start on, a size is `slope * n` plus a part that repeats and lies from `low` to `high`."""

    slope: Fraction
    low: Fraction
    high: Fraction
    cycle: Cycle = Cycle()


def common_cycle(cycles: Iterable[Cycle]) -> Cycle:
    """The cycle in which all of these repeat together."""
    starts, periods = zip(Cycle(), *cycles)
    return Cycle(max(starts), math.lcm(*periods))


@lru_cache(MEMO_SIZE)
def cycle_of(condition: Cond) -> Cycle | None:
    """How a condition on one symbol repeats. None if it has several, or is not made as this module requires."""
    if len(condition.symbols) != 1:
        return None
    if condition.kind in ("and", "or"):
        cycles = [cycle_of(part) for part in condition.args]
        return None if None in cycles else common_cycle(filter(None, cycles))
    line = _line_of(condition.args[0]) if condition.kind in ("eq", "ne", "ge") else None
    if line is None:
        return None
    if line.slope == 0:
        return line.cycle
    last_zero = max(-line.low / line.slope, -line.high / line.slope)
    return Cycle(max(line.cycle.start, math.floor(last_zero) + 1))


class Growth(NamedTuple):
    """From the cycle's start on, a size is a polynomial of this degree in the number of periods added to a symbol."""

    cycle: Cycle
    degree: int


@lru_cache(MEMO_SIZE)
def growth_of(size: Expr) -> dict[str, Growth] | None:
    """How a size grows with each of its symbols, if each of its factors has one symbol and a slope."""
    found = dict.fromkeys([symbol.name for symbol in size.symbols], Growth(Cycle(), 0))
    for monomial, _ in size.terms:
        degrees: Counter[str] = Counter()
        for atom in monomial:
            line = _line_of_atom(atom) if len(atom.symbols) == 1 else None
            if line is None:
                return None
            (symbol,) = atom.symbols
            degrees[symbol.name] += line.slope != 0
            cycle, degree = found[symbol.name]
            found[symbol.name] = Growth(common_cycle([cycle, line.cycle]), max(degree, degrees[symbol.name]))
    return found


def slope_of(size: Size) -> Fraction | None:
    """By how much a size of one symbol grows with it in the long run. None if it has no such slope."""
    line = _line_of(size) if len(symbols_of(size)) == 1 else None
    return line and line.slope


@lru_cache(MEMO_SIZE)
def _line_of(size: Size) -> _Line | None:
    if not isinstance(size, Expr):
        return _Line(Fraction(0), Fraction(size), Fraction(size))
    slope = low = high = Fraction(0)
    cycles = []
    for monomial, factor in size.terms:
        line = _line_of_atom(monomial[0]) if monomial else _line_of(1)
        if line is None or len(monomial) > 1:
            return None
        least, most = sorted([factor * line.low, factor * line.high])
        slope, low, high = slope + factor * line.slope, low + least, high + most
        cycles.append(line.cycle)
    return _Line(slope, low, high, common_cycle(cycles))


def _line_of_atom(atom: Atom) -> _Line | None:
    if isinstance(atom, Symbol):
        return _Line(Fraction(1), Fraction(0), Fraction(0))
    if (extremum := extremum_parts(atom)) is not None:
        kind, cases = extremum
        lines = [_line_of(case) for case in cases]
        return None if None in lines else reduce(lambda *pair: _extreme_line(kind, *pair), filter(None, lines))
    if atom.kind not in ("floordiv", "mod") or not isinstance(divisor := atom.args[1], int):
        return None
    top = _line_of(atom.args[0])
    if top is None:
        return None
    start, period = top.cycle
    cycle = Cycle(start, period * (top.slope * period / divisor).denominator)
    if atom.kind == "mod":
        return _Line(Fraction(0), Fraction(0), Fraction(divisor - 1), cycle)
    return _Line(top.slope / divisor, (top.low - divisor + 1) / divisor, top.high / divisor, cycle)


def _extreme_line(kind: str, first: _Line, second: _Line) -> _Line:
    """The minimum or the maximum of two lines. If their slopes differ, one of them wins from where they part."""
    both = common_cycle([first.cycle, second.cycle])
    if first.slope == second.slope:
        pick = min if kind == "min" else max
        return _Line(first.slope, pick(first.low, second.low), pick(first.high, second.high), both)
    flat, steep = sorted([first, second], key=lambda line: line.slope)
    parting = math.ceil((flat.high - steep.low) / (steep.slope - flat.slope))
    winner = flat if kind == "min" else steep
    return winner._replace(cycle=Cycle(max(both.start, parting), winner.cycle.period))


def telling_values(declared: Symbol, cycle: Cycle, rounds: int = 1) -> Integers | None:
    """The symbol's values up to some periods past the cycle's start, or None if they are too many."""
    if not -_LARGEST < declared.low < _LARGEST:
        return None
    end = max(declared.low, cycle.start) + rounds * math.lcm(cycle.period, declared.multiple)
    end = min(end, declared.high + 1)
    if end - declared.low > _MOST_VALUES * declared.multiple or end >= _LARGEST:
        return None
    return np.arange(int(declared.low), int(end), declared.multiple, dtype=np.int64)


class Table(NamedTuple):
    """Whether a condition on one symbol holds at each of `values`. Larger ones repeat the last `period`."""

    values: Integers
    holds: Flags
    period: int


def table_of(condition: Cond, rounds: int = 1) -> Table | None:
    """The table of a condition on one symbol, over some periods. None if it has no cycle, or too long a one."""
    cycle = cycle_of(condition)
    if cycle is None:
        return None
    (declared,) = condition.symbols
    values = telling_values(declared, cycle, rounds)
    if values is None:
        return None
    try:
        holds = ArraySubstitution({declared.name: values})(condition)
    except ArithmeticError:
        return None
    return Table(values, holds, math.lcm(cycle.period, declared.multiple))


def shortest_period(flags: Flags) -> int:
    """The shortest shift that leaves a whole cycle of flags as it is."""
    divisors = (shift for shift in range(1, len(flags) + 1) if len(flags) % shift == 0)
    return next(shift for shift in divisors if np.array_equal(flags[shift:], flags[:-shift]))


def simplest_form(condition: Cond) -> Truth:
    """A comparison as a bool, as one limit or as one remainder, if it is no more than that; else as it is.

    Opposite comparisons get opposite forms.
    """
    table = table_of(condition)
    if table is None:
        return condition
    values, holds, period = table
    if holds.all() or not holds.any():
        return bool(holds[0])
    (declared,) = condition.symbols
    size, steps = of_atom(declared), period // declared.multiple
    changes = np.flatnonzero(holds[1:] != holds[:-1]) + 1
    if len(changes) == 1 and changes[0] <= len(holds) - steps:
        above = size >= int(values[changes[0]])
        return above if holds[-1] else negate(above)
    if len(holds) != steps or values[-1] + declared.multiple > declared.high:
        return condition
    steps = shortest_period(holds)
    modulus = steps * declared.multiple
    by_remainder = np.argsort(values[:steps] % modulus)
    for index in by_remainder[:1] if steps == 2 else by_remainder:
        if np.count_nonzero(holds[:steps] == holds[index]) == 1:
            equal = size % modulus == int(values[index]) % modulus
            return equal if holds[index] else negate(equal)
    return condition
