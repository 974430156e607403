"""What probed code calls, and what those calls have noted. They do little, as they run in the hottest loops."""

from __future__ import annotations

import itertools
import sys
import weakref
from builtins import iter
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from operator import iadd, itemgetter
from typing import Any, NamedTuple, TypeVar

__all__ = ["by_caller", "enumeration", "iadd", "iter", "loop", "modulus", "operand", "reached", "slicing"]

T = TypeVar("T")
# A place in the source, the kind of condition there, and which of its operands is meant. The kinds are `==`, `<`, `>`
# and `in`, each also for its negation, and `%`, whose operands are those of `a % b == c`.
OperandKey = tuple[str, str, int]
_MOST_MILESTONES, _MOST_REMAINDERS = 64, 4096


class NotableCall(NamedTuple):
    """A call in the user's files that seems to save or to evaluate."""

    file: str
    line: int
    name: str
    # The name of the function that it stands in, as its code object has that.
    function: str
    is_in_loop: bool


class Loop(itertools.chain[Any]):
    """The iterator of a running `for` loop. Python keeps that on a frame's stack, where it could not be reached."""

    site: str
    iterator: Iterator[Any]
    run: int


# The last value of each operand that is an integer, or a few of them.
operands: dict[OperandKey, Any] = {}
# The remainders that each `%` has given since its loop got going.
remainders: defaultdict[str, set[int]] = defaultdict(set)
# The latest run of each loop.
loops: weakref.WeakValueDictionary[str, Loop] = weakref.WeakValueDictionary()
# What to call when the loop at a site starts.
on_start: dict[str, Callable[[], None]] = {}
# The same for a `%` that gives the remainder which its condition asks for.
on_period: dict[str, Callable[[], None]] = {}
# The latest pass over each DataLoader.
epochs: weakref.WeakValueDictionary[int, Iterator[Any]] = weakref.WeakValueDictionary()
# Numbers the runs of all loops, and the passes over DataLoaders.
runs = itertools.count()
unreached: set[NotableCall] = set()


def loop(site: str, iterator: Iterator[Any]) -> Iterator[Any]:
    # An iterator need not be iterable itself.
    watched = Loop(iterator if hasattr(iterator, "__iter__") else iter(iterator.__next__, object()))
    watched.site, watched.iterator, watched.run = site, iterator, next(runs)
    loops[site] = watched
    if site in on_start:
        on_start[site]()
    return watched


def enumeration(site: str, iterator: Iterator[Any]) -> Iterator[Any]:
    """As `loop`, for an `enumerate` that nothing else reads. Its count could not be moved on by itself."""
    if type(iterator) is not enumerate:
        return loop(site, iterator)
    state: Any = iterator.__reduce__()
    items, start = state[1]
    return loop(site, zip(itertools.count(start), items))


def slicing(_: None, function: Any) -> Any:
    """What to call in the place of `itertools.islice`, whose count can be neither read nor moved on."""
    return _counted_slice if function is itertools.islice else function


def _counted_slice(iterable: Iterable[Any], /, *bounds: Any) -> Iterator[Any]:
    start, stop = (0, *bounds) if len(bounds) == 1 else (*bounds, None, None)[:2]
    if len(bounds) > 2 or type(start) is not int or type(stop) is not int or not 0 <= start < stop:
        return itertools.islice(iterable, *bounds)
    return map(itemgetter(1), zip(range(stop - start), itertools.islice(iterable, start, None)))


def by_caller(key: Any) -> Any:
    """Make a site, or an operand's key, that of one call of a helper such as `divisible_by(step, 100)`."""
    helper = sys._getframe(1)
    caller = helper.f_back or helper
    where = f" from {caller.f_code.co_filename}:{caller.f_lineno}:{caller.f_lasti}"
    return key + where if isinstance(key, str) else (key[0] + where, *key[1:])


def operand(key: OperandKey, value: T) -> T:
    if type(value) is int:
        operands[key] = value
    elif key[1] == "in" and type(value) in (list, tuple, set) and len(value) <= _MOST_MILESTONES:  # type: ignore[arg-type]
        operands[key] = tuple(item for item in value if type(item) is int)  # type: ignore[attr-defined]
    return value


def modulus(site: str, value: Any) -> Any:
    if type(value) is int and value > 0:
        operands[site, "%", 1], dividend = value, operands.get((site, "%", 0), 0)
        # Scripts often leave the very first round out of what they do every so many rounds.
        if dividend > 1 and len(remainders[site]) < _MOST_REMAINDERS:
            remainders[site].add(dividend % value)
        if site in on_period and dividend % value == operands.get((site, "%", 2), 0):
            on_period[site]()
    return value


def reached(call: tuple[Any, ...], function: T) -> T:
    unreached.discard(call)
    return function
