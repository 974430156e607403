"""The largest value of one size that fits a card.

The allocator makes that uneven: a size may fail by fragmentation where a larger one fits. So bisection finds only
some value that fits, and those between it and the limit of the live tensors are then tried one by one.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cache
from itertools import islice
from typing import NamedTuple

from .fitting import VariedSize, last_true

# Each try runs the allocator over the whole graph. This many operators in all take a few seconds.
_OPERATORS_TO_SPEND = 1_000_000
_FEWEST_TRIES, _MOST_TRIES = 64, 2048
# Where each try has Inductor schedule anew, the search ends once one that fails is within this share of the answer.
CLOSE_ENOUGH = 0.01


class Largest(NamedTuple):
    """A value that fits, or 0, and one above which none does. They differ if too many lay between to try them all."""

    value: int
    limit: int


def largest_on_card(varied: VariedSize, fits: Callable[[int], bool], limit: int) -> Largest:
    """`limit` is the largest valid value at which the live tensors alone fit."""
    fits = cache(fits)
    tries = min(max(_OPERATORS_TO_SPEND // (len(varied.graph.nodes) + 1), _FEWEST_TRIES), _MOST_TRIES)

    def fails_at(distance: int) -> bool:
        value = varied.largest_valid(limit - distance)
        return value > 0 and not fits(value)

    if not fails_at(0):
        return Largest(limit, limit)
    # From the top, since the smallest sizes often need a trace of their own.
    best = varied.largest_valid(limit - last_true(fails_at, 0, limit) - 1)
    above = list(islice(_valid_values(varied, best, limit), tries + 1))
    if len(above) <= tries:
        best = next(filter(fits, reversed(above)), best)
        return Largest(best, best)
    spread = [varied.largest_valid(limit - (limit - best) * step // tries) for step in range(tries)]
    best = next((value for value in spread if value > best and fits(value)), best)
    return Largest(max(filter(fits, islice(_valid_values(varied, best, limit), tries)), default=best), limit)


def first_below(varied: VariedSize, value: int, fits: Callable[[int], bool]) -> int:
    """The value if it fits, or else a valid one below it that does, in few tries. 0 if none is found."""
    step = max(value // 128, 1)
    while value > 0 and not fits(value):
        value, step = varied.largest_valid(value - step), 2 * step
    return value


def _valid_values(varied: VariedSize, after: int, most: int) -> Iterator[int]:
    value = varied.next_valid(after)
    while value is not None and value <= most:
        yield value
        value = varied.next_valid(value)
