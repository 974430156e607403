"""Covering all sizes with few traces where the sides of branches come together again, as after padding.

A trace is cut into segments at its `State`s. If a state equals an earlier trace's at some sizes, those sizes go on
through the earlier one's segments. A new trace is made only for sizes that reach a state and find no way on from it, so
ten branches that each join cost some twenty traces, and not a thousand.
"""

from __future__ import annotations

import graphlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache

from ...runtime import log
from ...symbolic import (
    Cond,
    Condition,
    Expr,
    Kind,
    Size,
    Steering,
    Substitution,
    Symbol,
    Term,
    Truth,
    all_of,
    any_of,
    negate,
    product,
    symbols_of,
    total,
)
from ...symbolic.grid import comparisons_in, search_grid
from ...symbolic.limits import current_limits
from ...symbolic.periodic import cycle_of, slope_of
from ...symbolic.plain_forms import length_of, plain_form
from ...symbolic.sizes import atoms_of, of_atom, terms_of
from ...symbolic.space import SizeSpace
from ...symbolic.substitution import satisfies
from ...symbolic.witness import NoWitness, Witness, nearest_admitted
from ...tracing.states import State
from .explorer import Path
from .index_checks import index_checks

# With no more branches than these, every combination of sides is traced.
_FEW_BRANCHES, _FEW_BRANCHES_ON_REMAINDERS = 5, 3
# If none of so many traces has come together with another, joining is given up.
_MOST_TRACES_APART = 16
# One more than a power of two, so that every stage has something to pad.
_GENERAL_SIZES = (1025, 2049, 513, 4097, 257, 129, 65, 33)
_LONGEST_ARRIVALS = 20_000


def is_worth_joining(paths: Sequence[Path]) -> bool:
    """Whether the paths so far have so many branches that the combinations of their sides may be too many."""
    branches = [condition for path in paths for condition in path.graph.conditions if condition.kind is Kind.BRANCH]
    # The sides of an assertion do not combine with any.
    ends = [condition for path in paths if path.error is not None for condition in path.graph.conditions[-1:]]
    asserting = {condition.place.position for condition in ends if condition.kind is Kind.BRANCH}
    branches = [branch for branch in branches if branch.place.position not in asserting]
    distinct = {frozenset([branch.test, negate(branch.test)]): branch for branch in branches}.values()
    on_remainders = [branch for branch in distinct if any(map(_is_on_remainder, comparisons_in([branch.test])))]
    # The rounds of a `while` are many branches at one line, and do not combine.
    has_many = len(distinct) > _FEW_BRANCHES and len({branch.place.position for branch in distinct}) > 2
    return (has_many or len(on_remainders) > _FEW_BRANCHES_ON_REMAINDERS) and all(map(_can_be_joined, paths))


def _is_on_remainder(turn: Cond) -> bool:
    return (cycle := cycle_of(turn)) is not None and cycle.period > 1


def _can_be_joined(path: Path) -> bool:
    """Whether all that the path needs is in its conditions, and follows from the state before each."""
    graph = path.graph
    has_guesses = any(
        condition.kind in (Kind.VALUE, Kind.PIN) or condition.reads_values for condition in graph.conditions
    )
    if has_guesses or path.specialized_conditions or any(node.context.phase for node in graph.nodes[-1:]):
        return False
    checks = index_checks(graph)
    return not (checks.requirements or checks.unproved or checks.caught or checks.guessed or checks.error)


@dataclass(eq=False)
class _Segment:
    """A path's conditions from one state to the next, or to its end."""

    path: Path
    start: int
    conditions: Sequence[Condition]
    next: _Stop | None

    @property
    def passes(self) -> Truth:
        """The sizes that come to its end."""
        return all_of(condition.test for condition in self.conditions)

    @property
    def takes(self) -> Truth:
        """The sizes that come to its end, or break one of its requirements on the way."""
        taken: Truth = True
        for condition in reversed(self.conditions):
            if condition.kind is Kind.REQUIREMENT:
                taken = any_of([negate(condition.test), taken])
            else:
                taken = all_of([condition.test, taken])
        return taken


@dataclass(eq=False)
class _Stop:
    """A state, and the ways on from it. Sizes that none of its segments takes go to the first twin that they fit."""

    numbers: Sequence[Size | Truth] = ()
    segments: list[_Segment] = field(default_factory=list)
    # Other states, each with a condition under which it equals this one.
    twins: list[tuple[_Stop, Truth]] = field(default_factory=list)

    def exits(self) -> Iterator[tuple[_Stop | None, Truth]]:
        """Each next stop with the sizes that go there, and last None with those that find no way on."""
        yield from [(segment.next, segment.passes) for segment in self.segments if segment.next is not None]
        left = all_of(negate(segment.takes) for segment in self.segments)
        for twin, is_equal in self.twins:
            yield twin, all_of([left, is_equal])
            left = all_of([left, negate(is_equal)])
        yield None, left

    def works_at(self, sizes: Substitution) -> bool | None:
        """Whether the known segments lead these sizes from here to a result. None if they end before they tell."""
        for segment in self.segments:
            if satisfies(sizes, segment.takes):
                if not satisfies(sizes, segment.passes):
                    return False
                return segment.path.error is None if segment.next is None else segment.next.works_at(sizes)
        return next((twin.works_at(sizes) for twin, is_equal in self.twins if satisfies(sizes, is_equal)), None)


class _CannotJoin(Exception):
    """The paths have to be traced one by one, for this reason."""


def joined_paths(known: Sequence[Path], trace: Callable[[Steering], Path | None]) -> list[Path] | None:
    """Paths that together speak for all sizes, each with its `arrivals`. None if no such paths were found.

    The `known` paths only show which sizes are padded. `trace` returns None once a limit is reached.
    """
    try:
        return _Joiner(known, trace).run()
    except (_CannotJoin, graphlib.CycleError) as cause:
        log.debug(__name__, "the paths are not joined: %s", cause.args[0])
        return None


class _Joiner:
    def __init__(self, known: Sequence[Path], trace: Callable[[Steering], Path | None]) -> None:
        self._trace, self._symbols = trace, known[0].graph.symbols
        self._root = _Stop()
        self._stops: dict[Hashable, list[_Stop]] = {}
        self._paths: list[Path] = []
        turns = comparisons_in(turn for path in known for turn in path.turns)
        padded = {symbol.name for turn in filter(_is_on_remainder, turns) for symbol in turn.symbols}
        self._general = dict(known[0].graph.witness)
        for name in sorted(padded):
            fitting = [size for size in _GENERAL_SIZES if size <= self._symbols[name].high]
            unused = [size for size in fitting if size not in self._general.values()] or [self._general[name]]
            self._general[name] = nearest_admitted(self._symbols[name], unused[0])
        self._large = [of_atom(self._symbols[name]) >= self._general[name] // 4 for name in sorted(padded)]
        self._space = SizeSpace(self._symbols, self._general)
        # A formula that is not shortened is still right.
        budgeted = SizeSpace(self._symbols, self._general, current_limits().solver_seconds)
        self._shortened = cache(lambda sizes: plain_form(sizes, budgeted))
        self._find = cache(self._find_general)

    def run(self) -> list[Path]:
        self._add_trace(self._general)
        # Other branches come first, so that their sides too are met with the most general formulas.
        pads_everywhere = all_of(turn for turn in self._paths[0].turns if _is_on_remainder(turn))
        for region in pads_everywhere, True:
            arrivals, sizes = self._flow(region)
            while sizes is not None:
                self._add_trace(sizes)
                arrivals, sizes = self._flow(region)
        for stop, arriving in arrivals.items():
            if stop.segments and length_of(arriving) > _LONGEST_ARRIVALS:
                raise _CannotJoin("the sizes that reach a state have no short formula")
            for segment in stop.segments:
                segment.path.arrivals[segment.start] = arriving
        return self._paths

    def _flow(self, region: Truth) -> tuple[dict[_Stop, Truth], Witness | None]:
        """The sizes that arrive at each stop, up to the first where some in `region` find no way on, and such sizes."""
        exits = {stop: list(stop.exits()) for stops in [[self._root], *self._stops.values()] for stop in stops}
        order = graphlib.TopologicalSorter[_Stop]({self._root: ()})
        for stop, ways in exits.items():
            for target, _ in ways[:-1]:
                assert target is not None
                order.add(target, stop)
        incoming: dict[_Stop | None, list[Truth]] = {self._root: [True]}
        arrivals = {}
        for stop in order.static_order():
            ways_in = incoming[stop]
            arrivals[stop] = self._shortened(any_of(ways_in)) if len(ways_in) > 1 else ways_in[0]
            for target, sizes in exits[stop]:
                incoming.setdefault(target, []).append(all_of([arrivals[stop], sizes]))
            found = self._find(all_of([region, *incoming.pop(None)]))
            if found is NoWitness.UNKNOWN:
                raise _CannotJoin(found.value)
            if not isinstance(found, NoWitness):
                return arrivals, found
        return arrivals, None

    def _find_general(self, wanted: Truth) -> Witness | NoWitness:
        """Sizes that take the first path's sides wherever they can, since its states have the most general formulas."""
        found = self._space.find(wanted)
        if isinstance(found, NoWitness):
            return found
        sides = [side for side in dict.fromkeys(self._paths[0].turns) if cycle_of(side) is not None]
        general = search_grid([wanted], self._symbols, self._general, [*sides, *self._large])
        return found if isinstance(general, NoWitness) else general

    def _add_trace(self, sizes: Witness) -> None:
        if len(self._paths) == _MOST_TRACES_APART and not any(path.arrivals for path in self._paths):
            raise _CannotJoin("no paths come together")
        path = self._trace(Steering(sizes, notes_states=True))
        if path is None or not _can_be_joined(path) or path.is_undecided or path.graph.symbols != self._symbols:
            raise _CannotJoin("a limit was reached" if path is None else path.error or "a path guesses at values")
        self._paths.append(path)
        conditions, at_sizes = path.graph.conditions, Substitution(sizes)
        stop, start = self._root, 0
        for state in [*path.states, None]:
            if (works := stop.works_at(at_sizes)) is not None:
                has_result = path.error is None and all(satisfies(at_sizes, test) for test in path.tests)
                if works != has_result:
                    raise _CannotJoin("traces with equal states ended differently")
                # Other paths speak for the rest of this one.
                path.arrivals[start] = False
                return
            own = conditions[start : None if state is None else state.assumed]
            if not all(satisfies(at_sizes, condition.test) for condition in own):
                # A requirement moved the witness.
                at_sizes = Substitution(path.graph.witness)
            stop = (
                self._segment(stop, _Segment(path, start, own, state and self._stop_for(state, at_sizes))).next or stop
            )
            start = len(conditions) if state is None else state.assumed
        if self._root.works_at(Substitution(sizes)) is None:
            raise _CannotJoin("a trace did not follow its sizes")

    def _segment(self, stop: _Stop, new: _Segment) -> _Segment:
        """Add a segment to a stop, unless it has the same already."""
        for known in stop.segments:
            if known.takes is new.takes and known.passes is new.passes and known.next is new.next:
                new.path.arrivals[new.start] = False
                return known
        stop.segments.append(new)
        return new

    def _stop_for(self, state: State, at_sizes: Substitution) -> _Stop:
        """The stop for a state. It is linked to the earliest other one that it equals at these sizes."""
        alike = self._stops.setdefault(state.structure, [])
        stop = next((known for known in alike if not _differences(known.numbers, state.numbers)), None)
        if stop is None:
            alike.append(stop := _Stop(state.numbers))
        if not any(satisfies(at_sizes, is_equal) for _, is_equal in stop.twins):
            for twin in alike[: alike.index(stop)]:
                pairs = _differences(stop.numbers, twin.numbers)
                if all(at_sizes(own) == at_sizes(other) for own, other in pairs):
                    stop.twins.append((twin, all_of(_equality(own, other, at_sizes) for own, other in pairs)))
                    break
        return stop


def _differences(
    first: Sequence[Size | Truth], second: Sequence[Size | Truth]
) -> list[tuple[Size | Truth, Size | Truth]]:
    """The pairs of numbers that are not the same formula."""
    pairs = {(id(own), id(other)): (own, other) for own, other in zip(first, second) if own is not other}
    return [pair for pair in pairs.values() if any(isinstance(part, Term) for part in pair) or pair[0] != pair[1]]


def _equality(own: Size | Truth, other: Size | Truth, at_sizes: Substitution) -> Truth:
    """A condition that holds at these sizes and makes two numbers equal, on one symbol at a time if possible."""
    if isinstance(own, bool | Cond) or isinstance(other, bool | Cond):
        assert isinstance(own, bool | Cond) and isinstance(other, bool | Cond)
        return any_of([all_of([own, other]), all_of([negate(own), negate(other)])])
    gap = own - other
    if len(symbols_of(gap)) < 2:
        return gap == 0
    # Factors that grow alike, as `h // 2` and `(h + 1) // 2` do, are taken to be as far apart as at these sizes.
    leaders: dict[tuple[frozenset[Symbol], object], Size] = {}
    replaced: dict[Term, Size] = {}
    for atom in atoms_of(gap):
        factor = of_atom(atom)
        leader = leaders.setdefault((atom.symbols, slope_of(factor) or atom), factor)
        replaced[atom] = leader + at_sizes(factor) - at_sizes(leader)
    rest = total(number * product(replaced[atom] for atom in monomial) for monomial, number in terms_of(gap))
    if isinstance(rest, Expr) or rest:
        return gap == 0
    return all_of(of_atom(atom) == replaced[atom] for atom in atoms_of(gap))
