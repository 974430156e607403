"""The path explorer: every trace that `trace`, `check` and `estimate_memory` make is made here.

A trace follows one side of each condition. Another path is found by asking the solver for sizes that repeat a known
path up to one of its conditions and break that one, and by tracing again with them.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice, takewhile
from typing import NamedTuple

from ...core.trace_assumptions import ValueBranch
from ...graph.graph import Graph, show_sizes
from ...runtime import log
from ...runtime.errors import FailsAtSizesError, SizeError, UnsupportedOpError
from ...runtime.locations import SourceLocation, location_of_error
from ...symbolic import (
    Cond,
    Condition,
    Kind,
    MetaTensorError,
    Steering,
    Substitution,
    Truth,
    UndecidedError,
    all_of,
    bounds,
    negate,
)
from ...symbolic.assumptions import PINNED
from ...symbolic.facts import Facts
from ...symbolic.sizes import of_atom
from ...symbolic.substitution import satisfies
from ...symbolic.witness import NoWitness, find_witness
from ...tracing.blame import is_operators_refusal
from ...tracing.builder import TraceResult
from ...tracing.model_warnings import ModelWarning
from ...tracing.states import State
from ...tracing.target import TraceTarget
from .guards import MOST_ELEMENTS_LOG2, broken_guard, has_huge_inputs
from .index_checks import index_checks
from .value_checks import refused_values

# The traces that are spent on finding a path that works, after a first one that fails.
_MAX_RETRIES = 8
_KEPT_VARIANTS = 32
# A number with no more values than this, such as the index of an expert, counts as a branch with that many sides.
_FEW_VALUES = 1024


class UnlikelySides(NamedTuple):
    """How many unlikely sides a path takes, and whether each of them changes the tensors that later code gets."""

    number: int = 0
    all_matter: bool = True


@dataclass(eq=False)
class Path:
    """One trace. It works, fails with `error`, or could not be followed to its end."""

    graph: Graph
    error: Exception | None = None
    # Symbols whose values were computed rather than guessed.
    computed: frozenset[str] = frozenset()
    # The sizes that the function was given as plain numbers. Traces that set out from this path keep them.
    specialized: Mapping[str, int] = field(default_factory=dict)
    # How many of the first conditions only say what a size was specialized to.
    specialized_conditions: int = 0
    # The sizes that settled the layout choices, in place of the general case.
    layouts_at: Mapping[str, int] = field(default_factory=dict)
    # Where the trace guessed at values, and the answers that it was told to give at some of those places.
    value_branches: Mapping[Hashable, ValueBranch] = field(default_factory=dict)
    sides: Mapping[Hashable, bool] = field(default_factory=dict)
    # Whether it was reached by taking the unlikely side of a branch on values.
    is_unlikely: bool = False
    warnings: Sequence[ModelWarning] = ()
    unpinned_at: Sequence[SourceLocation] = ()
    unlikely_sides: UnlikelySides = field(default_factory=UnlikelySides)
    # For a trace of the sizes at which a `reshape` happens to be a view: the condition that says so.
    special_view: Condition | None = None
    # If the graph is abridged: traces the path with all its rounds, at plain sizes.
    in_full: Callable[[Mapping[str, int]], Path] | None = None
    states: Sequence[State] = ()
    # Where paths were joined: by the index of a condition, all the sizes that go on from there as this path does.
    arrivals: dict[int, Truth] = field(default_factory=dict)

    def assume(self, condition: Condition, position: int) -> None:
        """Move on to a graph that has one more condition."""
        conditions = self.graph.conditions
        self.graph = replace(self.graph, conditions=[*conditions[:position], condition, *conditions[position:]])

    @property
    def is_undecided(self) -> bool:
        """Whether the error is a limit of ours, and no fault of the model."""
        return isinstance(self.error, UnsupportedOpError | UndecidedError | RecursionError | MemoryError)

    @property
    def tests(self) -> list[Cond]:
        """All that the path assumed, in order."""
        return [condition.test for condition in self.graph.conditions]

    @property
    def turns(self) -> list[Cond]:
        """The conditions under which sizes set out on this path, whether they come to its end or not."""
        return [condition.test for condition in self.graph.size_conditions if condition.kind is not Kind.REQUIREMENT]

    @property
    def region(self) -> Truth:
        """The condition under which sizes come to its end."""
        return all_of(condition.test for condition in self.graph.size_conditions)

    @property
    def joined_region(self) -> Truth:
        """`region`, with the sizes that join the path on its way, and without those that leave it for another."""
        last = max(self.arrivals, default=0)
        rest = [condition.test for condition in self.graph.conditions[last:] if not condition.reads_values]
        return all_of([self.arrivals.get(last, True), *rest])

    @property
    def sides_taken(self) -> dict[Hashable, bool]:
        """The first answer at each branch on values. Left to itself, a trace at other sizes may guess otherwise."""
        return {**self.sides, **{site: branch.taken for site, branch in self.value_branches.items()}}

    def reads_computed_value(self, condition: Condition) -> bool:
        """If so, the condition's side was no guess."""
        names = [symbol.name for symbol in condition.test.symbols if symbol.from_data]
        return bool(names) and self.computed.issuperset(names)

    @property
    def guessed_numbers(self) -> list[Condition]:
        """The values of tensors that Python insisted on, though they could be any of a great many."""
        pins = [each for each in self.graph.conditions if each.kind is Kind.VALUE and each.reason == PINNED]
        guesses = [each for each in pins if not self.reads_computed_value(each)]
        return [each for each in guesses if self.has_more_values(each, _FEW_VALUES)]

    def has_more_values(self, pin: Condition, count: int) -> bool:
        """Whether a pinned symbol could be more numbers than this. In `range(min(n, 4))`, a branch has left it few."""
        if all(symbol.high - symbol.low <= count for symbol in pin.test.symbols):
            return False
        facts = Facts()
        for earlier in takewhile(lambda each: each is not pin, self.graph.conditions):
            if earlier.test.symbols & pin.test.symbols:
                facts.add(earlier.test)
        return any(high - low > count for low, high in (bounds(facts.narrowed(symbol)) for symbol in pin.test.symbols))


def error_location(error: Exception) -> SourceLocation:
    """The line that an error of ours names, or else the user's innermost line in the traceback."""
    return getattr(error, "place", None) or location_of_error(error)


def error_of(path: Path) -> Exception | None:
    """What the trace raised, or else an index or a value that is refused at every size."""
    # Given no sizes, only the values that are the same at all of them are checked.
    return path.error or index_checks(path.graph).error or refused_values(path.graph, {})


def steer_to_other_side(graph: Graph, index: int) -> Steering | NoWitness:
    """What makes a trace repeat a path up to its condition at `index`, and break that one.

    For the conditions `[n > 4, n % 2 == 0]` and the index 1, that might be n = 5.
    """
    opposite = negate(graph.conditions[index].test)
    assert isinstance(opposite, Cond)
    tests = [*[condition.test for condition in graph.conditions[:index]], opposite]
    witness = find_witness([*tests, *graph.value_limits], graph.symbols, graph.witness)
    # A loop that halves a size has another side in every round, at sizes that no machine holds.
    if not isinstance(witness, NoWitness) and (limits := _limits_broken_by(witness, graph)):
        witness = find_witness([*tests, *graph.value_limits, *limits], graph.symbols, graph.witness)
    return witness if isinstance(witness, NoWitness) else Steering(witness, tests)


def _limits_broken_by(witness: Mapping[str, int], graph: Graph) -> list[Truth]:
    """If the witness makes an input impossibly large, a limit for each of its large sizes."""
    if not has_huge_inputs(graph, witness):
        return []
    large = [name for name in graph.size_names if witness[name] > 2**12]
    return [of_atom(graph.symbols[name]) <= 2 ** (MOST_ELEMENTS_LOG2 // len(large)) for name in large]


# Given a path and the first of its conditions that is new, picks the positions of those to break.
ForkChoice = Callable[[Path, int], Iterable[int]]


class PathExplorer:
    """Finds paths through one function. Without a target, as for a loaded program, it has only the `known` ones."""

    def __init__(self, target: TraceTarget | None, known: Sequence[Path] = ()) -> None:
        self.target, self.known = target, known
        self.can_trace = target is not None
        self.traces_python = target is not None and not target.frontend.walks_file
        # Whether a trace's conditions are all that it needs, so that paths can be joined by their states.
        self.may_join = self.traces_python
        self._variants: dict[tuple[Path, Hashable], Path] = {}

    def trace(
        self, steering: Steering | None = None, specialized: Mapping[str, int] | None = None, compiled: bool = False
    ) -> Path:
        """One new trace. With no steering it takes the general case. A `compiled` one needs all sizes plain."""
        assert self.target is not None
        specialized = specialized or {}
        target = replace(self.target, schedules_regions=True) if compiled else self.target
        traced = self.finished(target.trace(steering, specialized))
        graph, end = traced.graph, "ok" if traced.error is None else type(traced.error).__name__
        sizes = {**graph.size_witness, **specialized}
        log.debug(__name__, "traced %d operators at %s, plain %s: %s", len(graph.nodes), sizes, [*specialized], end)
        steering = steering or Steering()
        return Path(
            graph=traced.graph,
            error=traced.error,
            computed=traced.computed,
            specialized=specialized,
            specialized_conditions=traced.specialized_conditions,
            layouts_at=steering.layouts_at,
            value_branches=traced.value_branches,
            sides=steering.sides,
            warnings=traced.warnings,
            unpinned_at=traced.unpinned_at,
            states=traced.states,
        )

    def finished(self, traced: TraceResult) -> TraceResult:
        """A trace as it becomes a path. A subclass may have work left to do on it."""
        return traced

    def track_hashed_sizes(self) -> None:
        """From now on, pay for the checks that a single trace makes only where its code seems to need them."""
        if self.target is not None:
            self.target.hints.may_hash = True

    def with_plain_sizes(self, path: Path, sizes: Mapping[str, int]) -> Path:
        """A trace at these sizes that makes the same guesses at values as `path`."""
        guesses = [
            each for each in path.graph.conditions if each.kind is Kind.VALUE and not path.reads_computed_value(each)
        ]
        tests = [test for condition in guesses if isinstance(test := Substitution(sizes)(condition.test), Cond)]
        return self.trace(Steering({**path.graph.witness, **sizes}, tests, sides=path.sides_taken), sizes)

    def compiled(self, path: Path, sizes: Mapping[str, int]) -> Path:
        """A trace at these sizes in which Inductor's schedules take the place of compiled code."""
        return self._variant(path, ("compiled", frozenset(sizes.items())), None, sizes, compiled=True)

    def with_side(self, path: Path, site: Hashable, side: bool) -> Path:
        """`path` with this answer each time that a branch on values is met."""
        tests = [condition.test for condition in path.graph.size_conditions]
        steering = Steering(path.graph.size_witness, tests, path.layouts_at, sides={**path.sides_taken, site: side})
        return self.trace(steering, path.specialized)

    def walk(self, start: Path, forks: ForkChoice) -> Iterator[Path]:
        """Trace the other side of each condition that `forks` picks, on `start` and then on each path so found."""
        waiting = deque([(start, 0)])
        while waiting and self.can_trace:
            path, first_new = waiting.popleft()
            for index in forks(path, first_new):
                other = self.other_side(path, index)
                if other is not None:
                    yield other
                    waiting.append((other, index + 1))

    def first_working(self) -> Path:
        """A path on which the function returns. If none is found soon, the first error is raised."""
        path = self.first_working_or_first()
        if path.error is not None:
            raise path.error
        return path

    def first_working_or_first(self) -> Path:
        """A path on which the function returns. If none is found soon, the first path, with its error."""
        paths = list(self._until_one_works())
        return paths[-1] if paths[-1].error is None else paths[0]

    def furthest_path(self) -> Path:
        """A path on which the function returns, or else the failing one with the most calls, from a short search.

        A guess at values may lead to an early return, so a path does not count if an operator fails on another side.
        """
        *failed, last = self._until_one_works()
        if last.error is not None:
            return max([*failed, last], key=lambda path: len(path.graph.nodes))
        guesses = [index for index in _guesses_latest_first(last, 0) if last.graph.conditions[index].kind is Kind.VALUE]
        sides = filter(None, (self.other_side(last, index) for index in guesses[:_MAX_RETRIES]))
        return next((side for side in sides if is_operators_refusal(side.error)), last)

    def _until_one_works(self) -> Iterator[Path]:
        first = self.trace()
        yield first
        if first.error is None or isinstance(first.error, UnsupportedOpError | UndecidedError):
            return
        for other in islice(self.walk(first, _guesses_latest_first), _MAX_RETRIES):
            yield other
            if other.error is None:
                return
        if self._needs_plain_sizes(first):
            yield self.trace()

    def _needs_plain_sizes(self, failed: Path) -> bool:
        """Whether the function works once its sizes are plain numbers. If so, it gets them from now on."""
        assert self.target is not None and failed.error is not None
        sizes = failed.graph.size_witness
        if not sizes or isinstance(failed.error, MetaTensorError) or self.with_plain_sizes(failed, sizes).error:
            return False
        log.debug(__name__, "restart: with plain sizes, which avoid %r", failed.error)
        self.target.hints.specialize(sizes, error_location(failed.error))
        return True

    def working_at(self, sizes: Mapping[str, int]) -> Path | None:
        """A path that works at these plain sizes, for some guess at values."""
        first = self.trace(None, sizes)
        paths = chain([first], islice(self.walk(first, _guesses_latest_first), _MAX_RETRIES))
        return next((path for path in paths if path.error is None and index_checks(path.graph).error is None), None)

    def covering(self, path: Path, sizes: Mapping[str, int], just_turned: int = -1) -> Path:
        """`path`, or else the path that these sizes take. Raises `SizeError` if there is none."""
        graph = path.graph
        broken = broken_guard(graph, {name: size for name, size in sizes.items() if name in graph.symbols})
        if broken is None:
            at_sizes = Substitution(sizes)
            requirements = index_checks(graph).requirements
            broken = next((condition for condition in requirements if not satisfies(at_sizes, condition.test)), None)
        if broken is None:
            return self._past_caught_lookups(path, sizes)
        if not isinstance(broken, Condition):
            raise SizeError(f"{broken.name}={sizes[broken.name]} lies outside what was declared for it")
        refusal = f"`{broken.test}` does not hold at {show_sizes(sizes)}\n  {broken.place.with_source()}".rstrip()
        free = {name: size for name, size in sizes.items() if name in graph.size_names}
        if broken.kind is Kind.REQUIREMENT:
            # The model may catch the refusal, or the requirement may be one of this path only.
            plain = self._variant(path, frozenset(free.items()), None, free) if self.can_trace else None
            if plain is not None and plain.is_undecided:
                return _working(plain)
            if plain is None:
                raise FailsAtSizesError(f"the model does not work: {refusal}")
            if (error := plain.error or index_checks(plain.graph).error) is not None:
                raise FailsAtSizesError(f"the model does not work at {show_sizes(sizes)}: {error}") from error
            return plain
        if not self.can_trace:
            return self.covering(self._known_path(sizes, refusal), sizes)
        index = graph.conditions.index(broken)
        if broken.kind is Kind.BRANCH and index >= path.specialized_conditions and index > just_turned:
            other = self.other_side(path, index)
            # The other side may fail for most sizes, or for those that the solver chose, and yet work for these.
            if other is not None and other.error is None:
                return self.covering(other, sizes, just_turned=index)
        if broken.kind is Kind.PIN:
            # The other sizes stay free, so that the variant serves again.
            pinned = {symbol.name: sizes[symbol.name] for symbol in broken.test.symbols}
            variant = self._variant(path, frozenset(pinned.items()), None, pinned)
            if variant.error is None:
                return self.covering(variant, sizes)
        return self._specialized(path, free)

    def _past_caught_lookups(self, path: Path, sizes: Mapping[str, int]) -> Path:
        """`path`, unless its indices fail inside a `try` at these sizes. Only a plain trace may take the `except`."""
        if index_checks(path.graph).fit_in_every_try(sizes):
            return path
        if self.can_trace:
            path = self._specialized(path, {name: sizes[name] for name in sizes.keys() & path.graph.size_names})
        for lookup in index_checks(path.graph).caught:
            if not satisfies(Substitution(sizes), lookup.fits):
                raise UndecidedError(lookup.reason, place=lookup.place)
        return path

    def laid_out(self, path: Path, sizes: Mapping[str, int], exceptions: Sequence[Cond]) -> Path:
        """`path` with the copies and kernels that eager takes at sizes which break these layout choices."""
        names = {symbol.name for choice in exceptions for symbol in choice.symbols if not symbol.from_data}
        # Copies that other sizes need are often spared at size 1.
        if degenerate := {name: sizes[name] for name in names if sizes[name] <= 1}:
            variant = self._variant(path, frozenset(degenerate.items()), None, degenerate)
        else:
            variant = self._variant(path, tuple(exceptions), Steering(path.graph.witness, path.tests, sizes), {})
        if variant.error is None and variant.graph.size_names:
            return variant
        return self._specialized(path, {name: sizes[name] for name in path.graph.size_names})

    def _known_path(self, sizes: Mapping[str, int], refusal: str) -> Path:
        for path in self.known:
            own = {name: size for name, size in sizes.items() if name in path.graph.symbols}
            if broken_guard(path.graph, own) is None:
                return path
        raise SizeError(f"the program has no path for these sizes: {refusal}")

    def other_side(self, path: Path, index: int) -> Path | None:
        """A trace that breaks the path's condition at `index`. None if no sizes were found that do."""
        if (path, index) in self._variants:
            return self._variants[path, index]
        log.debug(__name__, "seeking the other side of `%s`, %s", path.tests[index], path.graph.conditions[index].place)
        steering = steer_to_other_side(path.graph, index)
        if isinstance(steering, NoWitness):
            return None
        return self._variant(path, index, replace(steering, layouts_at=path.layouts_at), {})

    def _specialized(self, path: Path, sizes: Mapping[str, int]) -> Path:
        variant = self._variant(path, frozenset(sizes.items()), None, sizes)
        if variant.error is not None and not variant.is_undecided:
            # The error may lie behind a guess at values, or on a path of the sizes that are still free.
            others = islice(self.walk(variant, _guesses_latest_first), _MAX_RETRIES)
            variant = next((other for other in others if other.error is None), variant)
        return _working(variant)

    def _variant(
        self,
        path: Path,
        key: Hashable,
        steering: Steering | None,
        specialized: Mapping[str, int],
        compiled: bool = False,
    ) -> Path:
        """A trace that sets out from `path`. The last few are kept, since a search asks about sizes that are alike."""
        variant = self._variants.get((path, key))
        if variant is None:
            steering = replace(steering or Steering(), sides=path.sides_taken)
            variant = self.trace(steering, {**path.specialized, **specialized}, compiled)
            if len(self._variants) >= _KEPT_VARIANTS:
                self._variants.clear()
            self._variants[path, key] = variant
        return variant


def _working(path: Path) -> Path:
    if path.error is not None and path.is_undecided:
        raise path.error
    if path.error is not None:
        raise FailsAtSizesError(f"the model does not work at these sizes: {path.error}") from path.error
    return path


def other_sides(path: Path, first_new: int) -> Iterator[tuple[int, list[Truth]]]:
    """The index of each branch on sizes from `first_new` on, with the conditions that lead to its other side."""
    earlier: list[Truth] = []
    for index, condition in enumerate(path.graph.conditions):
        if not condition.reads_values:
            if index >= first_new and condition.kind is Kind.BRANCH:
                yield index, [*earlier, ~condition.test]
            earlier.append(condition.test)


def _guesses_latest_first(path: Path, first_new: int) -> Iterator[int]:
    conditions = path.graph.conditions
    for index in reversed(range(max(first_new, path.specialized_conditions), len(conditions))):
        condition = conditions[index]
        if condition.kind in (Kind.BRANCH, Kind.VALUE) and not path.reads_computed_value(condition):
            yield index
