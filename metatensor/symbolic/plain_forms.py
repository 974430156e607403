"""Writing a condition on sizes as ranges and remainders, as in `h >= 92 and h % 8 == 4`.

The form is read off the condition's values, and kept only if it is proved to say the same.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import groupby

import numpy as np

from .arrays import ArraySubstitution, Flags, Integers
from .conditions import Cond, Truth, all_of, any_of, negate
from .grid import comparisons_in
from .periodic import Cycle, common_cycle, cycle_of, shortest_period, telling_values
from .sizes import Expr, Size, of_atom
from .space import SizeSpace
from .substitution import symbols_of
from .term import MEMO_SIZE, Formula, Symbol, Term

_MOST_POINTS = 1 << 21
_MOST_CASES = 6
# Up to this length, `6 <= n <= 7` is better than the shorter `n // 2 == 3`.
_SHORT = 40
# Where a comparison has no period, its symbols are taken to repeat like this, or not at all from its start.
_GUESSED_CYCLES = {1: Cycle(1200, 672), 2: Cycle(256, 32)}
_SMALL_CYCLE = Cycle(16, 2)


@lru_cache(MEMO_SIZE)
def length_of(term: Formula) -> int:
    """Roughly the number of characters in a term's text, which may be far too many to write out."""
    if isinstance(term, Expr):
        return sum(3 + (factor != 1) + sum(map(length_of, monomial)) for monomial, factor in term.terms) - 3
    return 1 if not isinstance(term, Term) or not term.args else 4 + sum(3 + length_of(arg) for arg in term.args) - 3


def plain_form(condition: Truth, space: SizeSpace) -> Truth:
    """The condition as a few cases of ranges and remainders, if it is no more than that and they are short."""
    if isinstance(condition, bool):
        return condition
    guess = _guess(condition, space.symbols)
    if guess is None or guess is condition or length_of(guess) > max(length_of(condition), _SHORT):
        return condition
    is_same = space.is_impossible(guess, negate(condition)) and space.is_impossible(condition, negate(guess))
    return guess if is_same else condition


def _guess(condition: Cond, symbols: Mapping[str, Symbol]) -> Truth | None:
    names = sorted({symbol.name for symbol in condition.symbols})
    cycles: dict[str, list[Cycle]] = {name: [] for name in names}
    for comparison in comparisons_in([condition]):
        for symbol in symbols_of(comparison):
            cycles[symbol.name].append(cycle_of(comparison) or _GUESSED_CYCLES.get(len(names), _SMALL_CYCLE))
    axes = []
    for name in names:
        declared, cycle = symbols[name], common_cycle(cycles[name])
        if (values := telling_values(declared, cycle)) is None:
            return None
        repeats = values[-1] < declared.high
        axes.append(_Axis(declared, values, math.lcm(cycle.period, declared.multiple) // declared.multiple * repeats))
    shape = [len(axis.values) for axis in axes]
    if math.prod(shape) > _MOST_POINTS:
        return None
    try:
        holds = ArraySubstitution(dict(zip(names, np.ix_(*[axis.values for axis in axes]))))(condition)
    except ArithmeticError:
        return None
    holds = np.broadcast_to(holds, shape)
    forms = [_as_cases(holds, axes)]
    if len(axes) > 1 and (opposite := _as_cases(~holds, axes)) is not None:
        forms.append(negate(opposite))
    return min([form for form in forms if form is not None], key=length_of, default=None)


def _as_cases(holds: Flags, axes: Sequence[_Axis]) -> Truth | None:
    """The flags of a grid, as what each axis needs at all and then as cases of the first. None if they are too many."""
    if holds.all() or not holds.any():
        return bool(holds.flat[0])
    first, *others = axes
    if not others:
        return first.describe(holds)
    rows: dict[bytes, list[int]] = {}
    for index, row in enumerate(holds):
        if row.any():
            rows.setdefault(np.packbits(row).tobytes(), []).append(index)
    if len(rows) > _MOST_CASES:
        return None
    cases = []
    for index, *_ in rows.values():
        # A row that allows more serves this case too, which makes its range simpler.
        is_served = (holds >= holds[index]).reshape(len(holds), -1).all(axis=1)
        if (rest := _as_cases(holds[index], others)) is None:
            return None
        cases.append(all_of([first.describe(is_served), rest]))
    return any_of(cases)


class _Axis:
    """A symbol's first values. Later ones repeat the last `steps` of them, or there are none if that is 0."""

    def __init__(self, declared: Symbol, values: Integers, steps: int) -> None:
        self.values, self._steps = values, steps
        self._size, self._multiple = of_atom(declared), declared.multiple

    def describe(self, holds: Flags) -> Truth:
        """The shortest condition that is found to hold at just these values."""
        return min(self._forms(holds), key=length_of)

    def _forms(self, holds: Flags) -> Iterator[Truth]:
        tail = holds[len(holds) - self._steps :]
        if not tail.any():
            yield self._ranges(holds)
            yield from self._finite_patterns(holds)
            return
        steps = shortest_period(tail)
        expected = tail[(np.arange(len(holds)) - len(holds)) % steps]
        pattern = self._remainders(self.values[-steps:][tail[-steps:]], steps * self._multiple)
        missing, extra = expected & ~holds, holds & ~expected
        if not missing.any():
            yield any_of([pattern, self._ranges(extra)])
            return
        start = np.flatnonzero(missing)[-1] + 1
        start += int(np.argmax(np.append(holds[start:] & expected[start:], tail[np.arange(steps) - steps])))
        least = int(self.values[0]) + int(start) * self._multiple
        earlier = (extra | (np.arange(len(holds)) < start)) & holds
        yield any_of([all_of([self._size >= least, pattern]), self._ranges(earlier)])
        yield any_of([all_of([negate(self._ranges(missing)), pattern]), self._ranges(extra)])

    def _finite_patterns(self, holds: Flags) -> Iterator[Truth]:
        """Remainders between two limits, if the values repeat at least twice there."""
        first, last = np.flatnonzero(holds)[[0, -1]]
        inside, values = holds[first : last + 1], self.values[first : last + 1]
        for steps in range(2, min(len(inside) // 2, 512) + 1):
            if np.array_equal(inside[steps:], inside[:-steps]):
                pattern = self._remainders(values[:steps][inside[:steps]], steps * self._multiple)
                reaches_low = first < steps and not inside[np.arange(-first, 0) % steps].any()
                yield all_of([reaches_low or self._size >= int(values[0]), self._size <= int(values[-1]), pattern])
                return

    def _ranges(self, holds: Flags) -> Truth:
        return _within(self._size, self.values[holds].tolist(), self._multiple)

    def _remainders(self, values: Integers, modulus: int) -> Truth:
        if modulus == self._multiple:
            return True
        occurring = set((values % modulus).tolist())
        lacking = set(range(0, modulus, self._multiple)) - occurring
        remainder = self._size % modulus
        return min(
            _within(remainder, sorted(occurring), self._multiple),
            negate(_within(remainder, sorted(lacking), self._multiple)),
            key=length_of,
        )


def _within(size: Size, values: Sequence[int], step: int) -> Truth:
    """The condition that a size is one of these values, with each run of them as a range."""
    by_run = groupby(enumerate(values), lambda numbered: numbered[1] - step * numbered[0])
    runs = [[value for _, value in run] for _, run in by_run]
    return any_of(size == run[0] if len(run) == 1 else all_of([size >= run[0], size <= run[-1]]) for run in runs)
