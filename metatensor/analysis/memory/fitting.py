"""The largest value of one size at which a model works and its peak fits a budget."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...graph.graph import Graph
from ...runtime.errors import SizeError
from ...symbolic import Expr, Kind, Size, Substitution, Symbol, Term, Truth
from ...symbolic.limits import current_limits
from ...symbolic.sizes import atoms_of, of_atom
from ...symbolic.witness import NoWitness, find_witness, valid_values
from ..paths.explorer import Path, other_sides
from ..paths.index_checks import size_guards
from .estimate import MemoryModel, NoValuesError, PathMemory

_NO_END = 1 << 62
_NEAR = 64
# After so many tries, bisection makes sure that a search ends soon. No try is more than so many times the last.
_INTERPOLATIONS, _MOST_GROWTH = 8, 16


@dataclass(frozen=True)
class VariedSize:
    """One size of a graph that varies, while the others keep their values."""

    graph: Graph
    name: str
    others: Mapping[str, int]

    @property
    def declared(self) -> Symbol:
        return self.graph.symbols[self.name]

    @property
    def size(self) -> Size:
        return of_atom(self.declared)

    def sizes_at(self, value: int) -> dict[str, int]:
        return {**self.others, self.name: value}

    def some_value(self, tests: Sequence[Truth]) -> int | None:
        """A value that meets the conditions, if one is found."""
        at_others = Substitution({name: size for name, size in self.others.items() if name != self.name})
        found = find_witness(list(map(at_others, tests)), {self.name: self.declared}, {})
        return None if isinstance(found, NoWitness) else int(found[self.name])

    def largest_valid(self, most: int, on_this_path: bool = False) -> int:
        """The largest value up to `most` that meets the model's requirements, or 0."""
        tests = self._tests(on_this_path)
        # The next multiple is usually near, and trying is quicker than solving.
        near = range(most, max(most - _NEAR, 0), -1)
        if (found := next(valid_values(tests, [self.declared], self.others, near), None)) is not None:
            return found

        def has_one_from(least: int) -> bool:
            return self.some_value([*tests, self.size >= least, self.size <= most]) is not None

        return last_true(has_one_from, int(self.declared.low), most)

    def smallest_valid(self) -> int:
        """The smallest value that meets the model's requirements."""
        tests, low = self._tests(on_this_path=False), int(self.declared.low)

        def has_none_below(value: int) -> bool:
            return self.some_value([*tests, self.size < value]) is None

        return last_true(has_none_below, low, self.some_value(tests) or low)

    def next_valid(self, after: int) -> int | None:
        """The smallest value above `after` that meets the model's requirements, if there is one."""
        tests = self._tests(on_this_path=False)
        near = range(after + 1, after + _NEAR)
        if (found := next(valid_values(tests, [self.declared], self.others, near), None)) is not None:
            return found
        some = self.some_value([*tests, self.size > after])
        if some is None:
            return None
        return last_true(
            lambda value: self.some_value([*tests, self.size > after, self.size < value]) is None, after + 1, some
        )

    def _tests(self, on_this_path: bool) -> list[Truth]:
        kinds = (Kind.REQUIREMENT, Kind.BRANCH) if on_this_path else (Kind.REQUIREMENT,)
        return [guard.test for guard in size_guards(self.graph) if guard.kind in kinds]


def largest_size(model: MemoryModel, name: str, budget: int, others: Mapping[str, int]) -> int:
    """Over all paths, or 0 if no value fits."""

    def largest_on(path: Path) -> int:
        varied, memory = VariedSize(path.graph, name, others), model.on(path)
        low, high = int(varied.declared.low), int(min(varied.declared.high, _NO_END))

        def fits(value: int) -> bool:
            try:
                return memory.peak_at(varied.sizes_at(value)).most <= budget
            except NoValuesError:
                return True

        return varied.largest_valid(last_true(fits, low, high), on_this_path=True)

    def branches_to_larger_values(path: Path, first_new: int) -> Iterator[int]:
        if path.error is not None:
            return
        varied = VariedSize(path.graph, name, others)
        for index, tests in other_sides(path, first_new):
            if varied.some_value([varied.size > best, *tests]) is not None:
                yield index

    best = max(map(largest_on, [model.main, *model.explorer.known[1:]]))
    for traced, path in enumerate(model.explorer.walk(model.main, branches_to_larger_values), 1):
        if traced > current_limits().paths:
            raise SizeError(f"{name} takes too many paths to find its largest value")
        if path.error is None:
            best = max(best, largest_on(path))
    if best >= _NO_END:
        raise SizeError(f"the peak does not grow with {name}, so it has no largest value")
    varied = VariedSize(model.main.graph, name, others)
    best = _settled(model, varied, budget, best)
    if not model.on(model.main).has_compiled_code:
        return best

    def fullness_at(value: int) -> Fullness:
        peak = model.peak_at(varied.sizes_at(value)).most
        return Fullness(peak <= budget, peak / max(budget, 1))

    return largest_by_interpolation(varied, fullness_at, best, int(min(varied.declared.high, _NO_END)))


class Fullness(NamedTuple):
    """Whether a value fits, and the share of the room that it needs."""

    fits: bool
    share: float


def largest_by_interpolation(
    varied: VariedSize, fullness_at: Callable[[int], Fullness], guess: int, most: int, tolerance: float = 0.0
) -> int:
    """A value up to `most` that fits, or 0. The next valid one does not, or one does not within `tolerance` of it.

    This is for tries that take seconds each. Memory is nearly linear in a size, so a few of them find the answer.
    """
    best, too_large, value = 0, most + 1, guess or varied.smallest_valid()
    tried = [(0, 0.0)]
    while value < too_large:
        try:
            fits, share = fullness_at(value)
        except SizeError:
            fits, share = False, math.inf
        best, too_large = (value, too_large) if fits else (best, value)
        following = varied.next_valid(best)
        if following is None or too_large - best <= tolerance * best:
            break
        earlier, earlier_share = tried[-1]
        tried.append((value, share))
        slope = (share - earlier_share) / (value - earlier)
        if len(tried) <= _INTERPOLATIONS and 0 < slope < math.inf:
            aim = min(value + math.floor((1 - share) / slope), _MOST_GROWTH * value)
        else:
            aim = min((best + too_large) // 2, 2 * value)
        value = max(varied.largest_valid(min(aim, too_large - 1)), following)
    return best


def _settled(model: MemoryModel, varied: VariedSize, budget: int, guess: int) -> int:
    """Pinned sizes and spared copies make the peak at a size differ from the formula, and it has the last word."""

    def fits(value: int) -> bool:
        try:
            return model.eager_peak_at(varied.sizes_at(value)).most <= budget
        except SizeError:
            return False

    def last_multiple(step: int, first: int, last: int) -> int:
        return last_true(lambda count: fits(count * step), first, last) * step

    multiple, low = varied.declared.multiple, max(int(varied.declared.low), 1)
    if guess and not fits(guess):
        guess = last_multiple(multiple, -(-low // multiple), guess // multiple)
    # A size that is aligned may need less than a smaller one, as when that spares a padded copy.
    for step in sorted({math.lcm(multiple, each) for each in (1, *_periods(model.on(model.main), varied.name))}):
        guess = max(guess, last_multiple(step, max(guess, low - 1) // step + 1, _NO_END // step))
    return guess


def _periods(memory: PathMemory, name: str) -> set[int]:
    """The numbers by which a size is divided where a copy, a kernel or a buffer depends on the remainder."""
    periods, seen = set[int](), set[Term]()
    waiting: list[object] = [*memory.layout_choices, *memory.cases]
    while waiting:
        term = waiting.pop()
        if not isinstance(term, Term) or term in seen or all(symbol.name != name for symbol in term.symbols):
            continue
        seen.add(term)
        waiting += atoms_of(term) if isinstance(term, Expr) else term.args
        if not isinstance(term, Expr) and term.kind == "mod" and isinstance(term.args[1], int):
            periods.add(term.args[1])
    return periods


def last_true(holds: Callable[[int], bool], low: int, high: int) -> int:
    """The last number from `low` to `high` before `holds` turns false, or 0.

    It gallops up from `low`, since `high` may be far beyond any size that can be traced.
    """
    if low > high or not holds(low):
        return 0
    step = 1
    while low + step <= high and holds(low + step):
        low, step = low + step, step * 2
    high = min(high, low + step - 1)
    while low < high:
        middle = (low + high + 1) // 2
        if holds(middle):
            low = middle
        else:
            high = middle - 1
    return low
