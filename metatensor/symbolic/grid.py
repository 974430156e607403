"""Finding sizes that satisfy conditions by trying one value from each class that the conditions can tell apart.

That is exact where each comparison is on one size and has a period, however `and` and `or` join them. Products of such
sizes, as in `(h // 4)*(w // 4)`, are polynomials on each class, whose signs can show that there are no sizes.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from functools import reduce

import numpy as np

from .arrays import ArraySubstitution, Flags, Integers
from .conditions import Cond, Truth, all_of, conjuncts, negate
from .factors import values_of_factors
from .periodic import Cycle, common_cycle, cycle_of, growth_of, telling_values
from .rays import Rays, may_hold_on_rays
from .substitution import Substitution, symbols_of
from .term import Symbol
from .witness import NoWitness, Witness

_MOST_POINTS = 1 << 19
# Where a comparison joins several sizes, the values of each that are tried besides its classes.
_MORE_VALUES, _LARGER_VALUES = 160, 28
_FURTHEST = 1 << 13
_MOST_GUESSES = 64
_JOINS = {"and": operator.and_, "or": operator.or_}


def search_grid(
    conditions: Sequence[Truth], movable: Mapping[str, Symbol], start: Witness, preferred: Sequence[Truth] = ()
) -> Witness | NoWitness:
    """Values that satisfy the conditions, and as many of the `preferred` ones, from the first on, as they can.

    Only the `movable` symbols differ from `start`.
    """
    try:
        whole = all_of(conditions)
        if fixed := {symbol.name: start[symbol.name] for symbol in symbols_of(whole) if symbol.name not in movable}:
            whole = Substitution(fixed)(whole)
        if isinstance(whole, bool):
            return dict(start) if whole else NoWitness.IMPOSSIBLE
        names = {symbol.name for symbol in whole.symbols}
        preferred = [test for test in preferred if {symbol.name for symbol in symbols_of(test)} <= names]
        found = _search(whole, {name: movable[name] for name in sorted(names)}, start, preferred)
    except (ArithmeticError, ValueError):
        return NoWitness.UNKNOWN
    return found if isinstance(found, NoWitness) else {**start, **found}


def _search(
    whole: Cond, symbols: Mapping[str, Symbol], start: Witness, preferred: Sequence[Truth]
) -> Witness | NoWitness:
    comparisons = comparisons_in([whole, *preferred])
    axes = {name: _Axis(declared, whole, comparisons, start[name]) for name, declared in symbols.items()}
    if any(axis.classes is not None and not len(axis.classes) for axis in axes.values()):
        return NoWitness.IMPOSSIBLE
    classes = {name: axis.classes for name, axis in axes.items() if axis.classes is not None}
    exact = {comparison for axis in axes.values() for comparison in axis.comparisons}
    grid = _Grid(classes)
    others = [comparison for comparison in comparisons if comparison not in exact]
    if not _may_hold(whole, grid, others):
        return NoWitness.IMPOSSIBLE
    if others:
        if len(classes) < len(axes):
            return NoWitness.UNKNOWN
        joined = {symbol.name for comparison in others for symbol in comparison.symbols}
        room = _MOST_POINTS // math.prod(len(values) for name, values in classes.items() if name not in joined)
        count = min(int(room ** (1 / len(joined))) // 3, _MORE_VALUES)
        factors = values_of_factors(whole)
        grid = _Grid(classes | {name: axes[name].more_values(count, factors.get(name)) for name in joined})
        if not grid.points_where(whole):
            is_exhausted = all(axes[name].has_few_values for name in joined)
            is_impossible = is_exhausted or not _may_hold_on_rays(whole, axes, others, count)
            return NoWitness.IMPOSSIBLE if is_impossible else NoWitness.UNKNOWN
    points = grid.points_where(whole)
    for test in preferred:
        points = points & grid.points_where(test) or points
    return grid.first(points)


def _may_hold(whole: Cond, grid: _Grid, unknown: Sequence[Cond]) -> bool:
    """Whether some point of the grid satisfies the condition for some answers to the `unknown` comparisons."""
    position: dict[Truth, int] = {test: index for index, test in enumerate(unknown)}
    pairs = [(test, negate(test)) for test in unknown if position.get(negate(test), -1) > position[test]]
    # No comparison stands under a `not`, so taking both it and its opposite for true only adds points.
    waiting: list[tuple[Truth, ...]] = [()]
    for _ in range(_MOST_GUESSES):
        if not waiting:
            return False
        denied = waiting.pop()
        if grid.points_given(whole, dict.fromkeys(unknown, True) | dict.fromkeys(denied, False)):
            if len(denied) == len(pairs):
                return True
            waiting += [(*denied, side) for side in pairs[len(denied)]]
    return True


def _may_hold_on_rays(whole: Cond, axes: Mapping[str, _Axis], others: Sequence[Cond], count: int) -> bool:
    """`_may_hold`, with what their signs tell of those `others` that are polynomials.

    The `count` smallest values of their symbols are taken one by one.
    """
    growths = {
        test: growth for test in others if test.kind in ("eq", "ne", "ge") and (growth := growth_of(test.args[0]))
    }
    rays = {}
    for name in sorted({name for growth in growths.values() for name in growth}):
        cycle = common_cycle(growth[name].cycle for growth in growths.values() if name in growth)
        if (found := axes[name].rays(cycle, count)) is None:
            return True
        rays[name] = found
    if not rays:
        return True
    classes = {name: axis.classes for name, axis in axes.items() if axis.classes is not None}
    grid = _Grid(classes | {name: found.starts for name, found in rays.items()})
    for test, growth in growths.items():
        steps = {name: grid.along(name, rays[name].steps) for name in growth}
        degrees = {name: degree for name, (_, degree) in growth.items()}
        grid.set_points(test, may_hold_on_rays(test, grid.coordinates, steps, degrees))
    return _may_hold(whole, grid, [test for test in others if test not in growths])


def comparisons_in(conditions: Iterable[Truth]) -> list[Cond]:
    """What `and` and `or` join in the conditions, each once."""
    seen: dict[Cond, None] = {}
    waiting = [condition for condition in conditions if isinstance(condition, Cond)]
    while waiting:
        condition = waiting.pop()
        if condition not in seen:
            seen[condition] = None
            waiting += condition.args if condition.kind in ("and", "or") else ()
    return [condition for condition in seen if condition.kind not in ("and", "or")]


class _Axis:
    """The values of one symbol that are worth trying.

    `comparisons` are those on it alone that have a period. `classes` has one value for each way in which they can come
    out, and is None if the symbol has no least value.
    """

    def __init__(self, declared: Symbol, whole: Cond, comparisons: Sequence[Cond], near: float) -> None:
        self._declared, self._near, self._cycle = declared, near, Cycle()
        self.comparisons: list[Cond] = []
        for comparison in comparisons:
            cycle = cycle_of(comparison)
            if cycle is not None and all(symbol.name == declared.name for symbol in comparison.symbols):
                longer = common_cycle([self._cycle, cycle])
                if telling_values(declared, longer) is not None:
                    self._cycle = longer
                    self.comparisons.append(comparison)
        own = set(self.comparisons)
        alone = [part for part in conjuncts(whole) if len(symbols_of(part)) == 1]
        self._required = all_of(part for part in alone if own.issuperset(comparisons_in([part])))
        values = telling_values(declared, self._cycle)
        self.classes = None if values is None else self._one_of_each_class(self._candidates(values))
        self.has_few_values = False

    def more_values(self, count: int, possible: Integers | None) -> Integers:
        """The classes, the `count` smallest values, and some larger ones; or all that are `possible`, if that is known.

        Sets `has_few_values` if there are no others.
        """
        assert self.classes is not None
        declared, cycle = self._declared, self._cycle
        if possible is not None:
            self.has_few_values = True
            is_admitted = (possible >= declared.low) & (possible <= declared.high) & (possible % declared.multiple == 0)
            candidates = self._candidates(possible[is_admitted])
            return candidates[np.isin(candidates, possible)]
        values = telling_values(declared, cycle, rounds=2 + count // cycle.period)
        if values is None:
            return self.classes
        allowed = self._candidates(values)
        repeats = allowed.max() >= cycle.start and values[-1] < declared.high
        self.has_few_values = len(allowed) <= count and not repeats
        # Each class in turn, moved up by ever more periods, for limits on a product.
        periods = np.geomspace(1, _FURTHEST / cycle.period, min(count, _LARGER_VALUES)).astype(np.int64)
        larger = np.resize(self.classes, len(periods)) + periods * math.lcm(cycle.period, declared.multiple)
        return self._best_first(
            np.unique(np.concatenate([self.classes, allowed[:count], larger[larger <= declared.high]]))
        )

    def rays(self, cycle: Cycle, count: int) -> Rays | None:
        """Rays that cover all values, along which this cycle and the axis's own repeat. None if they are too many."""
        declared = self._declared
        cycle = common_cycle([self._cycle, cycle, Cycle(declared.low + count * declared.multiple, declared.multiple)])
        if (values := telling_values(declared, cycle)) is None:
            return None
        starts = self._candidates(values)
        goes_on = (starts >= cycle.start) & (starts + cycle.period <= declared.high)
        return Rays(starts, goes_on * cycle.period)

    def _candidates(self, values: Integers) -> Integers:
        """Of these values, the present one and a few above 1, those that meet the conditions on this symbol alone."""
        declared = self._declared
        more = [self._near, *range(declared.multiple, 3 * declared.multiple, declared.multiple)]
        more = [value for value in more if isinstance(value, int) and value % declared.multiple == 0]
        values = np.union1d(values, np.array([value for value in more if declared.low <= value <= declared.high], int))
        holds = ArraySubstitution({declared.name: values})(self._required)
        return self._best_first(values[np.broadcast_to(holds, values.shape)])

    def _best_first(self, values: Integers) -> Integers:
        # Sizes 0 and 1 come last: they take special paths through most programs.
        return values[np.lexsort((np.abs(values), values < 2, values != self._near))]

    def _one_of_each_class(self, values: Integers) -> Integers:
        if not self.comparisons or not len(values):
            return values[:1]
        at_values = ArraySubstitution({self._declared.name: values})
        outcomes = np.packbits([at_values(comparison) for comparison in self.comparisons], axis=0)
        rows = np.ascontiguousarray(outcomes.T).view(f"V{len(outcomes)}")
        return values[np.sort(np.unique(rows, return_index=True)[1])]


class _Grid:
    """Every combination of some values of each symbol. A set of its points is an integer, with one bit for each."""

    def __init__(self, axes: Mapping[str, Integers]) -> None:
        self._axes = axes
        self._shape = tuple(len(values) for values in axes.values())
        if math.prod(self._shape) > _MOST_POINTS:
            raise OverflowError
        self._everywhere = (1 << math.prod(self._shape)) - 1
        self.coordinates = dict(zip(axes, np.ix_(*axes.values())))
        self._at_points = ArraySubstitution(self.coordinates)
        self._evaluated: dict[Truth, int] = {}

    def along(self, name: str, numbers: Integers) -> Integers:
        """One number for each value of a symbol, shaped to broadcast as those values do."""
        return numbers.reshape(self.coordinates[name].shape)

    def set_points(self, comparison: Cond, holds: Flags) -> None:
        """Take a comparison to hold at the flagged points."""
        bits = np.packbits(np.broadcast_to(holds, self._shape).ravel(), bitorder="little")
        self._evaluated[comparison] = int.from_bytes(bits.tobytes(), "little")

    def points_where(self, condition: Truth) -> int:
        return self.points_given(condition, {})

    def points_given(self, condition: Truth, answers: Mapping[Truth, bool]) -> int:
        """The points at which a condition holds if some of its comparisons have these answers everywhere."""
        done = {test: self._everywhere * answer for test, answer in {True: True, False: False, **answers}.items()}

        def points(part: Truth) -> int:
            if part not in done:
                assert isinstance(part, Cond)
                join = _JOINS.get(part.kind)
                done[part] = self._points_of(part) if join is None else reduce(join, map(points, part.args))
            return done[part]

        return points(condition)

    def _points_of(self, comparison: Cond) -> int:
        if comparison not in self._evaluated:
            self.set_points(comparison, self._at_points(comparison))
        return self._evaluated[comparison]

    def first(self, points: int) -> Witness:
        position = np.unravel_index((points & -points).bit_length() - 1, self._shape)
        return {name: int(values[index]) for (name, values), index in zip(self._axes.items(), position)}
