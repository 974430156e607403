"""Turning the ways in which paths fail into conditions that a person would write."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ...runtime.locations import SourceLocation
from ...symbolic import Cond, Substitution, Truth, all_of, any_of, negate, symbols_of
from ...symbolic.conditions import conjuncts
from ...symbolic.plain_forms import length_of, plain_form
from ...symbolic.space import SizeSpace
from ...symbolic.substitution import satisfies
from ...symbolic.witness import NoWitness

# The characters of a condition that a person takes in at a glance.
LONGEST_LINE = 110


@dataclass(frozen=True)
class Constraint:
    """A condition that the model needs, with the line that needs it and sizes that show it."""

    test: Truth
    place: SourceLocation | None
    reason: str
    counterexample: Mapping[str, int] | None = None
    error: Exception | None = None
    nearest: Sequence[Mapping[str, int]] = ()
    # For one that is too long to read: sizes near the usual ones that meet it, such as `h = w = 224, 256, 288, ...`.
    examples: str = ""
    # Whether only a size of 1 can break it.
    is_corner_case: bool = False
    # Whether no sizes were found that break it, although that there are none is not proved.
    may_always_hold: bool = False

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


def simplified(failures: Sequence[Failure], space: SizeSpace) -> list[Constraint]:
    """Few and short constraints that exclude the same sizes as the failures do."""
    distinct = {failure.avoided: failure for failure in reversed(failures)}
    possible = [failure for avoided, failure in reversed(distinct.items()) if not space.is_impossible(negate(avoided))]
    works = all_of(failure.avoided for failure in possible)
    found: dict[Truth, Constraint] = {}
    for failure in possible:
        for part in conjuncts(_with_fewest_turns(failure, works, space).avoided):
            found.setdefault(part, replace(failure.constraint, test=part))
    kept = _independent(list(found.values()), space)
    tests = [constraint.test for constraint in kept]
    for index, test in enumerate(tests):
        tests[index] = _fewest_cases(test, [*tests[:index], *tests[index + 1 :]], space)
    if any(test is not constraint.test for test, constraint in zip(tests, kept)):
        kept = _independent([replace(constraint, test=test) for test, constraint in zip(tests, kept)], space)
    shortened = _in_plain_words_by_sizes(kept, space)
    if len(shortened) > 1 and length_of(all_of(constraint.test for constraint in shortened)) > LONGEST_LINE:
        return _in_plain_words(shortened, space)
    return shortened


def _with_fewest_turns(failure: Failure, works: Truth, space: SizeSpace) -> Failure:
    """Drop the turns on whose other side the model needs the same."""
    turns, test = list(failure.turns), failure.constraint.test
    if test is not False and turns and space.is_impossible(negate(test), works):
        return replace(failure, turns=())
    for turn in failure.turns:
        fewer = [other for other in turns if other is not turn]
        if (fewer or test is not False) and space.is_impossible(*fewer, negate(test), works):
            turns = fewer
    return replace(failure, turns=turns)


def _independent(constraints: list[Constraint], space: SizeSpace) -> list[Constraint]:
    """Drop the constraints that the others imply, the longest first."""
    for constraint in sorted(constraints, key=lambda constraint: -length_of(constraint.test)):
        others = [other for other in constraints if other is not constraint]
        if space.is_impossible(negate(constraint.test), *[other.test for other in others]):
            constraints = others
    return constraints


def _fewest_cases(test: Truth, given: Sequence[Truth], space: SizeSpace) -> Truth:
    """Drop the sides of an `or` that the other sides cover, or that the `given` conditions rule out."""
    cases = list(test.args) if isinstance(test, Cond) and test.kind == "or" else [test]
    for case in sorted(cases, key=lambda case: -length_of(case)):
        others = [other for other in cases if other is not case]
        if others and space.is_impossible(case, *map(negate, others), *given):
            cases = others
    return any_of(cases)


def _in_plain_words_by_sizes(constraints: Sequence[Constraint], space: SizeSpace) -> list[Constraint]:
    """Rewrite each constraint on several sizes, and then those on each single size together."""
    by_names: dict[frozenset[str], list[Constraint]] = {}
    for constraint in constraints:
        for part in _in_plain_words([constraint], space) if len(_names_in(constraint)) > 1 else [constraint]:
            by_names.setdefault(_names_in(part), []).append(part)
    groups = [_in_plain_words(group, space) if len(names) == 1 else group for names, group in by_names.items()]
    return [constraint for group in groups for constraint in group]


def _names_in(constraint: Constraint) -> frozenset[str]:
    return frozenset(symbol.name for symbol in symbols_of(constraint.test))


def _in_plain_words(group: list[Constraint], space: SizeSpace) -> list[Constraint]:
    """The constraints as ranges and remainders, if they are no more than that."""
    whole = all_of(constraint.test for constraint in group)
    if all(_is_plain(constraint.test) for constraint in group):
        return group
    plain = plain_form(whole, space)
    if plain is whole:
        return group
    # The two limits of a size make one constraint.
    by_kind: dict[object, list[Truth]] = {}
    for part in sorted(conjuncts(plain), key=lambda part: (" >= " not in str(part), str(part))):
        is_limit = isinstance(part, Cond) and part.kind == "ge" and _is_plain(part)
        by_kind.setdefault(symbols_of(part) if is_limit else id(part), []).append(part)
    parts = list(map(all_of, by_kind.values()))
    return [replace(_blamed(group, part, parts, space), test=part) for part in parts]


def _is_plain(test: Truth) -> bool:
    """Whether it is one comparison, with no division, minimum or the like in it."""
    return not isinstance(test, Cond) or (test.kind in ("ge", "eq", "ne") and test.depth < 2)


def _blamed(group: list[Constraint], part: Truth, parts: Sequence[Truth], space: SizeSpace) -> Constraint:
    """The first constraint to fail where only `part` does."""
    sizes = space.find(negate(part), *[other for other in parts if other is not part])
    at_sizes = Substitution({} if isinstance(sizes, NoWitness) else sizes)
    return next((constraint for constraint in group if not satisfies(at_sizes, constraint.test)), group[0])
