"""Turning the ways in which paths fail into conditions that a person would write."""

from __future__ import annotations

import math
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from ...runtime.locations import SourceLocation
from ...symbolic import Cond, Size, Substitution, Symbol, Truth, all_of, any_of, negate, symbols_of
from ...symbolic.conditions import conjuncts
from ...symbolic.sizes import admits, of_atom
from ...symbolic.substitution import satisfies
from ...symbolic.witness import NoWitness, Witness, find_witness, valid_values

_GRID = 1200
_NEAR = 2048


@dataclass(frozen=True)
class Constraint:
    """A condition that the model needs, with the line that needs it and sizes that show it."""

    test: Truth
    place: SourceLocation | None
    reason: str
    counterexample: Mapping[str, int] | None = None
    error: Exception | None = None
    nearest: Sequence[Mapping[str, int]] = ()

    @property
    def text(self) -> str:
        """The condition as a person would write it."""
        return describe(self.test)


@dataclass(frozen=True)
class Failure:
    """A way in which a path can fail: the turns that lead to a constraint, and the constraint."""

    turns: Sequence[Truth]
    constraint: Constraint

    @property
    def avoided(self) -> Truth:
        """The condition under which sizes do not fail in this way."""
        return any_of([*map(negate, self.turns), self.constraint.test])


def describe(test: Truth) -> str:
    """Format a condition, with a pair of limits on one size written as a chain."""
    parts = sorted(map(str, conjuncts(test)), key=lambda text: (" >= " not in text, " <= " not in text))
    if len(parts) > 1:
        (name, _, low), (other, _, high) = parts[0].partition(" >= "), parts[1].partition(" <= ")
        if name == other and low.isdigit() and high.isdigit():
            parts[:2] = [f"{low} <= {name} <= {high}"]
    return joined(parts)


def joined(parts: Sequence[str]) -> str:
    """Conditions in text, joined by `and`."""
    return " and ".join(f"({part})" if " or " in part and len(parts) > 1 else part for part in parts) or "True"


class SizeSpace:
    """The free sizes, and questions about conditions on them."""

    def __init__(self, symbols: Mapping[str, Symbol], near: Mapping[str, int], seconds: float = math.inf) -> None:
        """Set up searches for sizes close to `near`. After `seconds`, questions are left open."""
        self.symbols, self.near, self._deadline = symbols, near, time.monotonic() + seconds

    def find(self, *tests: Truth, near: Mapping[str, int] | None = None) -> Witness | NoWitness:
        if time.monotonic() > self._deadline:
            return NoWitness.UNKNOWN
        return find_witness(tests, self.symbols, near or self.near)

    def is_impossible(self, *tests: Truth) -> bool:
        """Whether it is proved that no sizes meet all the tests."""
        return self.find(*tests) is NoWitness.IMPOSSIBLE

    def nearest(self, works: Truth, sizes: Mapping[str, int], names: Iterable[str]) -> list[dict[str, int]]:
        """Working sizes that differ from `sizes` in one of `names`, below and above. Failing that, any."""
        found = []
        for name in sorted(names):
            for step in -1, 1:
                trials = ({**sizes, name: sizes[name] + step * distance} for distance in range(1, _NEAR))
                valid = (trial for trial in trials if admits(self.symbols[name], trial[name]))
                if first := next((trial for trial in valid if satisfies(Substitution(trial), works)), None):
                    found.append(first)
        anywhere = None if found else self.find(works, near=sizes)
        return [anywhere] if isinstance(anywhere, dict) else found[:4]


def simplified(failures: Sequence[Failure], space: SizeSpace) -> list[Constraint]:
    """Few and short constraints that exclude the same sizes as the failures do."""
    distinct = {failure.avoided: failure for failure in reversed(failures)}
    works = all_of(distinct)
    found: dict[Truth, Constraint] = {}
    for failure in reversed(distinct.values()):
        turns, constraint = list(failure.turns), failure.constraint
        for turn in list(turns):
            fewer = [other for other in turns if other is not turn]
            if (fewer or constraint.test is not False) and space.is_impossible(*fewer, negate(constraint.test), works):
                turns = fewer
        for part in conjuncts(Failure(turns, constraint).avoided):
            found.setdefault(part, replace(constraint, test=part))
    kept = list(found.values())
    for constraint in sorted(kept, key=lambda each: -len(str(each.test))):
        others = [peer for peer in kept if peer is not constraint]
        if space.is_impossible(negate(constraint.test), *[constraint.test for constraint in others]):
            kept = others
    by_names: dict[frozenset[str], list[Constraint]] = {}
    for constraint in [replace(constraint, test=_fewest_cases(constraint.test, space)) for constraint in kept]:
        by_names.setdefault(frozenset(symbol.name for symbol in symbols_of(constraint.test)), []).append(constraint)
    return [
        constraint
        for names, group in by_names.items()
        for constraint in (_in_plain_words(group, space) if len(names) == 1 else group)
    ]


def _fewest_cases(test: Truth, space: SizeSpace) -> Truth:
    """Drop the sides of an `or` that the other sides cover."""
    cases = list(test.args) if isinstance(test, Cond) and test.kind == "or" else [test]
    for case in sorted(cases, key=lambda each: -len(str(each))):
        others = [other for other in cases if other is not case]
        if others and space.is_impossible(case, *map(negate, others)):
            cases = others
    return any_of(cases)


def _in_plain_words(group: list[Constraint], space: SizeSpace) -> list[Constraint]:
    """Guess limits and a period for the values of one size, and keep the guess if the solver proves it."""
    whole = all_of(constraint.test for constraint in group)
    if isinstance(whole, bool):
        return group
    (declared,) = symbols_of(whole)
    if all(
        isinstance(each.test, Cond) and each.test.kind in ("ge", "eq", "ne") and each.test.depth < 2 for each in group
    ):
        return group
    least = space.find(whole)
    top = int(
        min(declared.high, _GRID + (0 if isinstance(least, NoWitness) else 2 * min(least[declared.name], 1 << 14)))
    )
    grid = range(int(declared.low), top + 1, declared.multiple)
    members = list(valid_values([whole], [declared], {}, grid))
    if not members:
        return group
    for parts in _guesses(of_atom(declared), members, grid):
        guess = all_of(parts)
        if space.is_impossible(guess, negate(whole)) and space.is_impossible(whole, negate(guess)):
            return [replace(_blamed(group, part, parts, space), test=part) for part in parts if part is not True]
    return group


def _blamed(group: list[Constraint], part: Truth, parts: Sequence[Truth], space: SizeSpace) -> Constraint:
    """The first constraint to fail where only `part` does."""
    sizes = space.find(negate(part), *[other for other in parts if other is not part])
    at_sizes = Substitution({} if isinstance(sizes, NoWitness) else sizes)
    return next((constraint for constraint in group if not satisfies(at_sizes, constraint.test)), group[0])


def _runs(numbers: Sequence[int], step: int = 1) -> list[tuple[int, int]]:
    groups = [
        [number for _, number in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - step * pair[0])
    ]
    return [(run[0], run[-1]) for run in groups]


def _within(size: Size, runs: Sequence[tuple[int, float]]) -> Truth:
    return any_of(
        size == low if low == high else all_of([size >= low, high == math.inf or size <= int(high)])
        for low, high in runs
    )


def _guesses(size: Size, members: list[int], grid: range) -> Iterable[list[Truth]]:
    low, high, chosen = members[0], members[-1], set(members)
    for period in range(1, 513):
        occurring = {member % period for member in members}
        residues = sorted(occurring)
        is_open = high + period * grid.step > grid[-1]
        if (period == 1 or high - low >= 2 * period) and all(
            (point % period in occurring) == (point in chosen) for point in range(low, high + 1, grid.step)
        ):
            has_floor = any(point % period in residues for point in range(grid[0], low, grid.step))
            limits = all_of([not has_floor or size >= low, is_open or size <= high])
            periodic = len(residues) * grid.step >= period or _within(size % period, _runs(residues))
            if len(residues) == period - 1 > 1:
                periodic = size % period != sum(range(period)) - sum(residues)
            yield [size == low if low == high else limits, periodic]
            break
    runs: list[tuple[int, float]] = [
        (first, math.inf if last == grid[-1] else last) for first, last in _runs(members, grid.step)
    ]
    missing = [point for point in grid if point not in chosen]
    if len(missing) <= 3:
        yield [size != point for point in missing]
    if len(runs) <= 4:
        yield [_within(size, runs)]
