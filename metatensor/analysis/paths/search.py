"""The order in which `check` has the explorer trace every side of every branch, within a budget."""

from __future__ import annotations

import heapq
import math
import textwrap
import time
from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from itertools import count, takewhile

from ...graph.aliasing import spared_copy_that_shows, special_view_conditions
from ...runtime import log
from ...runtime.errors import OperatorError
from ...runtime.locations import SourceLocation
from ...symbolic import Cond, Condition, Kind, SpecError, Steering, Substitution, Truth, UndecidedError, all_of, negate
from ...symbolic.assumptions import PINNED
from ...symbolic.conditions import tightest
from ...symbolic.limits import LimitError, current_limits, limits
from ...symbolic.sizes import of_atom
from ...symbolic.substitution import satisfies
from ...symbolic.witness import NoWitness, find_witness
from ...tracing.blame import is_operators_refusal
from ...tracing.loops.assumptions import COUNTS_ROUNDS
from .explorer import Path, PathExplorer, UnlikelySides, error_location, steer_to_other_side
from .joining import is_worth_joining, joined_paths
from .value_loops import loops_whose_rounds_matter
from .value_sides import changes_operands, spare_traces

# Is told the number of paths that were traced, and of branches that wait.
Progress = Callable[[int, int], None]
_MORE_PINNED_VALUES = 2
_MOST_VALUE_REPEATS = 4
_SOME_VALUES_TRACED = "a size becomes a Python number here, so only some of its values were traced"
# A trace is long if it has this many times the operators of the first that works, and a few more. Long traces together
# get a share of the limit on one.
_GROWTH_OF_LONG_TRACES, _FEW_OPERATORS, _SHARE_OF_LONG_TRACES = 8, 4000, 1 / 20
_NEEDS_PLAIN_SIZES = "this code needs plain numbers for sizes"
# Lower goes first: new branches on sizes, and other values for a pinned size last. Each repeat of a line adds 1.
_PRIORITY = {Kind.BRANCH: 0, Kind.VALUE: 1000, Kind.PIN: 2000}
_SIZE_ONE_PRIORITY = 1500
# Each side that a path has taken already subtracts 1, so that all the unlikely sides are soon taken together.
_COMBINATION_PRIORITY = 10_000
_LEAST_SPARE_COMBINATIONS = 4
# Joined paths grow with the number of branches and not with their combinations, so they get this many times the limit.
_JOINED_PATHS_FACTOR = 3
_FORKS_BEFORE_JOINING = 2


@dataclass(frozen=True)
class Gap:
    """Sizes about which nothing is known, and why."""

    sizes: Truth
    reason: str
    place: SourceLocation | None = None
    # If so, it is about some values at these sizes, and other paths for the same sizes do not close it.
    depends_on_values: bool = False
    # The sizes that the code needs as plain numbers. A trace can still tell about any one value of them.
    pinned: frozenset[str] = frozenset()

    def __str__(self) -> str:
        sizes = tightest([self.sizes])
        which = "all sizes" if sizes is True else textwrap.shorten(str(sizes), 160, placeholder=" ...")
        where = self.place and self.place.with_source()
        return f"{which}: {self.reason}" + (f"\n  {where}" if where else "")


@dataclass
class Exploration:
    """The paths that were traced, and what was left."""

    paths: list[Path] = field(default_factory=list)
    gaps: list[Gap] = field(default_factory=list)
    # Branches on values of which only one side was traced, or whose other side the model rejects.
    untaken: list[Condition] = field(default_factory=list)
    # The traces of the sides that it rejects.
    rejected: list[Path] = field(default_factory=list)


def explore_all(explorer: PathExplorer, progress: Progress | None = None) -> Exploration:
    """Trace until no branch waits or a limit is reached. A loaded program has only the paths that it came with."""
    if explorer.target is None:
        paths = [Path(path.graph) for path in explorer.known]
        return Exploration(paths, [Gap(True, "the saved program has no path for some sizes")])
    return _Scheduler(explorer).run(progress)


@dataclass(frozen=True)
class _Flip:
    """Trace the other side of the path's condition at `index`."""

    path: Path
    index: int
    # Whether that side of a branch on values was traced before, but not after the sides that this path takes.
    is_combination: bool = False


@dataclass(frozen=True)
class _SizeOne:
    """Trace the path with the size `name` at 1."""

    path: Path
    name: str


@dataclass(frozen=True)
class _SpecialView:
    """Trace the path with the layouts of some sizes that meet `test`."""

    path: Path
    test: Cond


@dataclass(order=True)
class _Waiting:
    priority: int
    arrival: int
    task: _Flip | _SizeOne | _SpecialView = field(compare=False)


class _Scheduler:
    def __init__(self, explorer: PathExplorer) -> None:
        self._explorer, self._found = explorer, Exploration()
        self._waiting: list[_Waiting] = []
        self._arrivals = count()
        self._traced, self._started = 0, time.thread_time()
        self._times_met: Counter[Hashable] = Counter()
        self._pins_tried: Counter[str] = Counter()
        self._spare_combinations = 0
        # The branches of which both sides go on. One side of an assertion does not.
        self._forks = 0
        # The first size that Python needed as a number, and that has too many values to trace each.
        self._open_pin: Condition | None = None
        self._most_ordinary_operators, self._operators_in_long_traces = math.inf, 0

    def run(self, progress: Progress | None) -> Exploration:
        self._add(self._trace(None, {}), 0, is_unlikely=False)
        may_join = self._explorer.may_join
        while self._waiting:
            if may_join and self._forks >= _FORKS_BEFORE_JOINING and is_worth_joining(self._found.paths):
                may_join = False
                self._try_joining(progress)
                continue
            task = heapq.heappop(self._waiting).task
            is_late, spent = self._is_late(), self._spent_limit()
            if progress is not None:
                progress(self._traced, len(self._waiting) + 1)
            if isinstance(task, _Flip) and task.is_combination and not self._combines(task.path, spent):
                continue
            if isinstance(task, _Flip) and is_late:
                # Even asking the solver whether there is another side may take seconds.
                self._leave(task.path, task.index, f"the limit of {spent} was reached", is_cut_short=True)
            elif isinstance(task, _Flip):
                self._flip(task.path, task.index, spent)
            elif spent is None and isinstance(task, _SizeOne):
                self._try_size_one(task.path, task.name)
            elif spent is None and isinstance(task, _SpecialView):
                self._try_special_view(task.path, task.test)
        return self._found

    def _is_late(self) -> bool:
        return time.thread_time() - self._started > current_limits().seconds

    def _spent_limit(self) -> str | None:
        """The limit that was reached, if one was."""
        most = current_limits()
        if self._traced >= most.paths:
            return f"{most.paths} paths"
        if self._operators_in_long_traces > most.operators * _SHARE_OF_LONG_TRACES:
            return f"{most.operators * _SHARE_OF_LONG_TRACES:,.0f} operators in long traces"
        return f"{most.seconds:g} seconds" if self._is_late() else None

    def _try_joining(self, progress: Progress | None) -> None:
        """Put joined paths in place of all that was found and that waits. If there are none, start again."""
        self._traced = 0

        def trace(steering: Steering) -> Path | None:
            if progress is not None:
                progress(self._traced, 1)
            if self._is_late() or self._traced >= _JOINED_PATHS_FACTOR * current_limits().paths:
                return None
            return self._confirmed(self._trace(steering, {}))

        joined = joined_paths(self._found.paths, trace)
        self._found, self._waiting, self._traced = Exploration(joined or []), [], 0
        if joined is None:
            # The function has other hooks by now, so the earlier paths may not repeat.
            self._times_met.clear()
            self._add(self._trace(None, {}), 0, is_unlikely=False)
            return
        working = [path for path in joined if path.error is None]
        for path in working[: 1 + spare_traces(joined[0].graph) // 4]:
            self._queue_other_layouts(path)

    def _combines(self, path: Path, spent: str | None) -> bool:
        """Whether to go on from the path to another unlikely side.

        That is needed where its own sides change later tensors. Other paths get a few traces too, since a side may
        also leave its mark in a Python variable.
        """
        if path.unlikely_sides.all_matter:
            return True
        self._spare_combinations += 1
        most = max(spare_traces(path.graph), len(path.value_branches), _LEAST_SPARE_COMBINATIONS)
        return spent is None and self._spare_combinations <= most

    def _trace(self, steering: Steering | None, specialized: dict[str, int]) -> Path:
        self._traced += 1
        path = self._explorer.trace(steering, specialized)
        count = len(path.graph.nodes)
        if self._most_ordinary_operators == math.inf and path.error is None:
            self._most_ordinary_operators = _GROWTH_OF_LONG_TRACES * count + _FEW_OPERATORS
        elif count > self._most_ordinary_operators:
            self._operators_in_long_traces += count
        return path

    def _queue(self, priority: int, task: _Flip | _SizeOne | _SpecialView) -> None:
        heapq.heappush(self._waiting, _Waiting(priority, next(self._arrivals), task))

    def _add(self, traced: Path, first_new: int, is_unlikely: bool) -> Path:
        """Keep a path, and queue the other sides of its conditions from `first_new` on."""
        path = self._confirmed(replace(traced, is_unlikely=is_unlikely))
        self._found.paths.append(path)
        if path.error is not None and path.is_undecided:
            reason = getattr(path.error, "reason", None) or str(path.error)
            pinned = frozenset(path.graph.size_names if reason.startswith(_NEEDS_PLAIN_SIZES) else ())
            self._found.gaps.append(Gap(path.region, reason, error_location(path.error), is_unlikely, pinned))
        for part in path.graph.memory.unfollowed:
            self._found.gaps.append(Gap(path.region, part.reason, part.place, depends_on_values=True))
        for guess in path.guessed_numbers[:1]:
            reason = "a tensor's value becomes a Python number here, so only one of its values was traced"
            self._found.gaps.append(Gap(path.region, reason, guess.place, depends_on_values=True))
        for place in loops_whose_rounds_matter(path, self._found.paths):
            reason = "later code depends on how often values let this loop go round, and only a few rounds were traced"
            self._found.gaps.append(Gap(path.region, reason, place, depends_on_values=True))
        visits: Counter[SourceLocation] = Counter()
        unlikely_sides, own_sites = path.unlikely_sides, set[Hashable]()
        for index, condition in enumerate(path.graph.conditions):
            visits[condition.place] += 1
            if condition.kind is Kind.REQUIREMENT:
                continue
            if condition.kind is Kind.PIN and self._open_pin is None and _is_open(path, condition):
                self._open_pin = condition
            site = _site_of(condition, path, visits[condition.place])
            if index < first_new:
                own_sites.add(site)
                continue
            repeats = self._times_met[site]
            self._times_met[site] += 1
            if condition.kind is not Kind.VALUE or _is_worth_flipping(path, condition, repeats):
                self._queue(_PRIORITY[condition.kind] + repeats, _Flip(path, index))
            elif not repeats:
                self._found.untaken.append(condition)
            elif unlikely_sides.number and site not in own_sites and _is_worth_flipping(path, condition, 0):
                self._queue(_COMBINATION_PRIORITY - unlikely_sides.number, _Flip(path, index, is_combination=True))
            own_sites.add(site)
        self._queue_other_layouts(path)
        return path

    def _queue_other_layouts(self, path: Path) -> None:
        """Queue the sizes at which eager makes views where the path makes copies."""
        if path.error is None and not path.is_unlikely and not path.layouts_at and self._explorer.traces_python:
            names = {symbol.name for choice in path.graph.layout_choices for symbol in choice.symbols}
            for name in sorted(names.intersection(path.graph.size_names)):
                self._queue(_SIZE_ONE_PRIORITY, _SizeOne(path, name))
            for test in special_view_conditions(path.graph):
                self._queue(_SIZE_ONE_PRIORITY + 1, _SpecialView(path, test))

    def _confirmed(self, path: Path) -> Path:
        """An error counts only if plain numbers give it too. Some code cannot take symbolic sizes."""
        error, sizes = path.error, path.graph.size_witness
        if error is None:
            return path
        if isinstance(error, SpecError):
            raise error
        on_values = [each for each in path.graph.conditions if each.kind is Kind.VALUE]
        is_guessed = any(each.reason == PINNED and not path.reads_computed_value(each) for each in on_values)
        if is_guessed and not isinstance(error, OperatorError):
            return _undecided(path, error, "a value that the trace had to guess led to an error")
        if path.is_undecided or not sizes:
            return path
        plain = self._explorer.with_plain_sizes(path, sizes)
        # Where a rule refuses symbolic sizes, PyTorch may refuse plain ones first, with a class of its own.
        if plain.error is not None and not plain.is_undecided and _is_same_failure(error, plain.error):
            return path
        self._found.paths.append(replace(plain, is_unlikely=path.is_unlikely))
        return _undecided(path, error, _NEEDS_PLAIN_SIZES)

    def _try_size_one(self, path: Path, name: str) -> None:
        """At size 1 eager spares copies, so a later write may fail or reach further. If so, that is a new path."""
        graph = path.graph
        is_one = of_atom(graph.symbols[name]) == 1
        tests = [condition.test for condition in graph.size_conditions]
        sizes = find_witness([*tests, is_one], graph.symbols, graph.witness, seconds=0)
        at_one = Substitution({name: 1})
        if isinstance(sizes, NoWitness) or all(at_one(choice) is True for choice in graph.layout_choices):
            return
        specialized = {**path.specialized, name: 1}
        turns = [turn for turn in map(Substitution(specialized), tests) if isinstance(turn, Cond)]
        special = self._trace(Steering(sizes, turns), specialized)
        if special.is_undecided or not satisfies(Substitution(sizes), all_of(special.turns)):
            return
        if (place := _where_they_part(path, special, is_one, sizes)) is not None:
            path.assume(Condition(Kind.BRANCH, negate(is_one), place), len(path.tests))  # type: ignore[arg-type]
            self._add(special, special.specialized_conditions, is_unlikely=False)

    def _try_special_view(self, path: Path, test: Cond) -> None:
        """Where a `reshape` happens to be a view, its result has other strides, and a later `view` may fail."""
        graph = path.graph
        tests = [condition.test for condition in graph.size_conditions]
        sizes = find_witness([*tests, test], graph.symbols, graph.witness, seconds=0)
        if isinstance(sizes, NoWitness):
            return
        turns = [turn for turn in map(Substitution(path.specialized), [*tests, test]) if isinstance(turn, Cond)]
        special = self._trace_with_own_layouts(path, Steering(sizes, turns))
        if special.is_undecided or not satisfies(Substitution(sizes), all_of(special.turns)):
            return
        if (place := _where_they_part(path, special, test, sizes)) is not None:
            shared = len(list(takewhile(lambda pair: pair[0] is pair[1], zip(path.tests, special.tests))))
            path.assume(Condition(Kind.BRANCH, negate(test), place), len(path.tests))  # type: ignore[arg-type]
            self._set_special_view(special, Condition(Kind.BRANCH, test, place))
            self._add(special, shared + 1, is_unlikely=False)

    def _trace_with_own_layouts(self, path: Path, steering: Steering) -> Path:
        sizes = {name: steering.witness[name] for name in path.graph.size_names}
        return self._trace(replace(steering, layouts_at=sizes), dict(path.specialized))

    def _set_special_view(self, path: Path, case: Condition) -> None:
        """It goes before the path's own conditions, so that the other side of each keeps it."""
        path.special_view = case
        path.assume(case, path.specialized_conditions)

    def _flip(self, path: Path, index: int, spent: str | None) -> None:
        """`spent` names the limit that was reached, if one was."""
        condition = path.graph.conditions[index]
        steering = steer_to_other_side(path.graph, index)
        if steering is NoWitness.IMPOSSIBLE:
            return
        if condition.kind is Kind.PIN and self._has_enough_values(path, condition):
            self._leave(path, index, _SOME_VALUES_TRACED)
        elif isinstance(steering, NoWitness):
            self._leave(path, index, steering.value)
        elif spent is not None:
            self._leave(path, index, f"the limit of {spent} was reached", is_cut_short=True)
        elif (other := self._trace_other_side(path, index, steering)) is not None:
            self._add_other_side(path, index, steering, other)

    def _has_enough_values(self, path: Path, pin: Condition) -> bool:
        """A size with a small range gets all of its values, and any other a few."""
        self._pins_tried[pin.place.position] += 1
        return _is_open(path, pin) and self._pins_tried[pin.place.position] > _MORE_PINNED_VALUES

    def _trace_other_side(self, path: Path, index: int, steering: Steering) -> Path | None:
        """None if a loop over a size makes that side very long. Its trace would speak for one length anyway."""
        condition = path.graph.conditions[index]
        most: float = current_limits().operators
        log.debug(__name__, "tracing the other side of `%s`, %s", condition.test, condition.place)
        if self._open_pin is not None:
            most = min(most, self._most_ordinary_operators)
        with limits(operators=most):
            if path.special_view is None:
                other = self._trace(steering, dict(path.specialized))
            else:
                other = self._trace_with_own_layouts(path, steering)
                self._set_special_view(other, path.special_view)
        if self._open_pin is None or not isinstance(other.error, LimitError):
            return other
        sizes = tightest(test for test in steering.conditions if not any(one.from_data for one in test.symbols))
        pinned = frozenset(symbol.name for symbol in self._open_pin.test.symbols)
        self._found.gaps.append(Gap(sizes, _SOME_VALUES_TRACED, self._open_pin.place, pinned=pinned))
        return None

    def _add_other_side(self, path: Path, index: int, steering: Steering, other: Path) -> None:
        condition = path.graph.conditions[index]
        on_values = condition.kind is Kind.VALUE
        is_unlikely = path.is_unlikely or (on_values and path.error is None)
        other.unlikely_sides = number, all_matter = path.unlikely_sides
        if on_values and path.error is None:
            other.unlikely_sides = UnlikelySides(number + 1, all_matter and changes_operands(path, other))
        is_rejected = other.error is not None and not other.is_undecided and not is_operators_refusal(other.error)
        if is_unlikely and on_values and (is_rejected or _fails_on_a_guess(other) or _parts_two_counts(other)):
            log.debug(__name__, "%r is taken for the model's own check of its data", other.error)
            self._found.untaken.append(condition)
            self._found.rejected.append(other)
            return
        taken = other.tests
        has_turned = len(taken) > index and taken[:index] == path.tests[:index]
        if has_turned and condition.kind is Kind.PIN and other.graph.conditions[index].kind is Kind.PIN:
            self._queue_next_value(self._add(other, index + 1, is_unlikely), index, steering)
        elif has_turned and taken[index] is negate(condition.test):
            self._forks += all(_goes_on(side, index) for side in (path, other))
            self._add(other, index + 1, is_unlikely)
        else:
            if all(taken != path.tests for path in self._found.paths):
                self._add(other, other.specialized_conditions or min(index, len(taken)), is_unlikely)
            self._leave(path, index, "the other side could be followed only for some sizes")

    def _queue_next_value(self, path: Path, index: int, steering: Steering) -> None:
        """Queue yet another value for a pinned size, apart from all that were tried."""
        pin = path.graph.conditions[index]
        tried = negate(all_of([*steering.conditions[index:], negate(pin.test)]))
        if isinstance(tried, Cond):
            stand_in = replace(path.graph, conditions=[*path.graph.conditions[:index], replace(pin, test=tried)])
            self._queue(_PRIORITY[Kind.PIN], _Flip(replace(path, graph=stand_in, error=None), index))

    def _leave(self, path: Path, index: int, reason: str, is_cut_short: bool = False) -> None:
        """Note that the other side of a condition stays untraced."""
        *earlier, condition = path.graph.conditions[: index + 1]
        log.debug(__name__, "leaving the other side of `%s`, %s: %s", condition.test, condition.place, reason)
        if condition.kind is Kind.VALUE:
            self._found.untaken.append(condition)
            if is_cut_short:
                reason = f"{reason} before the other side of this branch on values was traced in every combination"
                self._found.gaps.append(Gap(all_of(path.turns), reason, condition.place, depends_on_values=True))
        else:
            sizes = tightest([*[each.test for each in earlier if not each.reads_values], negate(condition.test)])
            # A `while` loop over a size is a chain of branches, which ends at the limit of paths.
            pinned = frozenset(symbol.name for symbol in condition.test.symbols)
            self._found.gaps.append(Gap(sizes, reason, condition.place, pinned=pinned))


def _where_they_part(general: Path, special: Path, case: Truth, sizes: Mapping[str, int]) -> SourceLocation | None:
    """The line at which a copy that is spared in this case makes a difference, if there is one."""
    graph = general.graph
    if special.error is not None:
        return error_location(special.error)
    if (copy := spared_copy_that_shows(graph, {name: sizes[name] for name in graph.size_names})) is not None:
        return copy.place
    tests = [condition.test for condition in graph.size_conditions]
    # The solver knows floats only roughly, and would not see that these are the same.
    known = set(map(Substitution(special.specialized), tests))
    needs_more = any(
        find_witness([*tests, case, negate(condition.test)], graph.symbols, sizes) is not NoWitness.IMPOSSIBLE
        for condition in special.graph.size_conditions
        if condition.kind is Kind.REQUIREMENT and condition.test not in known
    )
    return special.graph.conditions[-1].place if needs_more else None


def _is_open(path: Path, pin: Condition) -> bool:
    """Whether a pinned size has more values than can be traced."""
    return path.has_more_values(pin, current_limits().paths)


def _goes_on(path: Path, index: int) -> bool:
    """Whether a path comes to its end or to another branch after its condition at `index`."""
    return path.error is None or any(later.kind is Kind.BRANCH for later in path.graph.conditions[index + 1 :])


def _site_of(condition: Condition, path: Path, visit: int) -> Hashable:
    """Equal for conditions that count as the same branch met again."""
    line = condition.place.file, condition.place.line, condition.place.node
    if condition.reason == COUNTS_ROUNDS:
        return line, condition.test, *path.turns
    if condition.kind is Kind.VALUE:
        # A branch on values is the same one in every layer, but another one on another path of sizes.
        return line, min(visit, 3), *path.turns
    return (line, condition.test) if condition.kind is Kind.BRANCH else line


def _is_worth_flipping(path: Path, on_values: Condition, repeats: int) -> bool:
    """Once for each line. Combinations with other branches wait until all else is traced."""
    if path.reads_computed_value(on_values):
        return False
    if path.error is not None and not path.is_undecided:
        return repeats <= _MOST_VALUE_REPEATS
    return not repeats and on_values.reason != PINNED


def _is_same_failure(error: Exception, other: Exception) -> bool:
    is_alike = isinstance(error, type(other)) or isinstance(other, type(error))
    return is_alike and error_location(other).line == error_location(error).line


def _fails_on_a_guess(path: Path) -> bool:
    """Whether the last thing that the path assumed is that values break what an operator needs."""
    last = path.graph.conditions[-1] if path.error is not None and path.graph.conditions else None
    return last is not None and last.kind is Kind.VALUE and last.reason not in ("", PINNED, COUNTS_ROUNDS)


def _parts_two_counts(path: Path) -> bool:
    """Whether it fails on a line that guessed how two counts compare. In `x[mask] += y[mask]` they are always equal."""
    if path.error is None or path.is_undecided:
        return False
    line = error_location(path.error).position
    guesses = [each for each in path.graph.conditions if each.kind is Kind.VALUE and each.place.position == line]
    return any(sum(one.from_data for one in each.test.symbols) > 1 for each in guesses)


def _undecided(path: Path, cause: Exception, reason: str) -> Path:
    summary = f"{type(cause).__name__}: {cause}".partition("\n")[0]
    return replace(path, error=UndecidedError(f"{reason} ({summary})", place=error_location(cause)))
