"""Exploring paths on which loops over a size have general rounds. `tracing/loops/` makes their traces.

The graph of such a path is *abridged*: it has the layouts and conditions of the whole computation, but not all of its
calls, and so not its values. It never gets into a `Program`.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import takewhile
from typing import Any

from ...core.dataflow import read_storages, written_storages
from ...core.dtypes import DType
from ...core.layout import Layout
from ...core.operators import Returns
from ...core.repeats import Repeat, calls_run, counts_of
from ...core.tape import Node, Storage
from ...core.trees import leaves, map_leaves
from ...graph.graph import Graph
from ...runtime.errors import OutOfRangeError
from ...runtime.locations import SourceLocation
from ...symbolic import Cond, Condition, Kind, Steering, Substitution, Term, Truth, symbols_of
from ...symbolic.assumptions import PINNED
from ...symbolic.conditions import tightest
from ...symbolic.limits import current_limits
from ...symbolic.sizes import of_atom
from ...symbolic.substitution import satisfies
from ...tracing.builder import TraceResult
from ...tracing.loops.assumptions import NotProvedError, holds_in_every_round
from ...tracing.loops.finishing import GeneralRounds
from ...values import transfers
from .explorer import Path, PathExplorer, error_of
from .index_checks import IndexChecks, index_checks, size_guards
from .value_checks import may_refuse, unproved_checks

# Of the limit on one trace.
_SHARE_OF_OPERATORS = 1 / 100


def is_long(graph: Graph, sizes: Mapping[str, int]) -> bool:
    """Whether a trace with all the rounds of an abridged graph would take more than a second or two."""
    return calls_run(graph.nodes, graph.repeats, sizes) > current_limits().operators * _SHARE_OF_OPERATORS


def pins_a_size(path: Path) -> bool:
    """Whether Python needed a size as a plain number on the path, as a loop over it does."""
    return any(condition.kind is Kind.PIN for condition in path.graph.conditions)


def pinned_counts(path: Path) -> list[Condition]:
    """Where Python needed a tensor's value as a plain number, and that has too many values for a path each."""
    pins = [pin for pin in path.graph.conditions if pin.kind is Kind.VALUE and pin.reason == PINNED]
    most = current_limits().paths
    return [pin for pin in pins if not path.reads_computed_value(pin) and path.has_more_values(pin, most)]


class PinLeftError(NotProvedError):
    """Sizes or counts are left that only samples can speak for, for another cause than a loop."""


class InductiveExplorer(PathExplorer):
    """Raises `NotProvedError` from any trace in which an induction fails. Short traces at plain sizes are ordinary."""

    def __init__(self, ordinary: PathExplorer, size_names: Sequence[str], follows_values: bool = False) -> None:
        assert ordinary.target is not None
        super().__init__(ordinary.target.with_general_rounds(follows_values))
        self._follows_values = follows_values
        self.ordinary, self._size_names = ordinary, set(size_names)
        self.may_join = False
        # The first graph with general rounds, which tells how long a trace with all of them would be.
        self._abridged: Graph | None = None

    def trace(
        self, steering: Steering | None = None, specialized: Mapping[str, int] | None = None, compiled: bool = False
    ) -> Path:
        if specialized and self._size_names.issubset(specialized):
            # An audit comes with the witness of the path that it is for, and needs every round.
            is_free = steering is None or not steering.witness
            if is_free and self._abridged is not None and is_long(self._abridged, specialized):
                return self._abridged_at(specialized, steering or Steering())
            return self.ordinary.trace(steering, specialized, compiled)
        path = super().trace(steering, specialized)
        if self._follows_values and (pins := pinned_counts(path)):
            raise PinLeftError("a tensor's value becomes a Python number here", place=pins[0].place)
        if path.graph.repeats:
            self._abridged = self._abridged or path.graph
        # A trace with all the rounds pins a count, and random values would hardly ever take its path.
        if path.graph.repeats and not counts_of(path.graph.repeats):
            path.in_full = lambda sizes: self.ordinary.with_plain_sizes(replace(path, in_full=None), sizes)
        return path

    def _abridged_at(self, sizes: Mapping[str, int], steering: Steering) -> Path:
        """A trace with general rounds that can take no other sizes. It fails if its indices do not fit them."""
        assert self._abridged is not None
        tests: list[Any] = [of_atom(self._abridged.symbols[name]) == size for name, size in sizes.items()]
        path = self.trace(replace(steering, witness=sizes, conditions=[test for test in tests if test is not True]))
        for needed in index_checks(path.graph).requirements:
            if path.error is None and not satisfies(Substitution(sizes), needed.test):
                path.error = error = OutOfRangeError(needed.reason)
                error.place = needed.place
        return path

    def finished(self, traced: TraceResult) -> TraceResult:
        if isinstance(traced.error, NotProvedError):
            raise traced.error
        rounds = traced.general_rounds
        if rounds is None or not rounds.final_values:
            return traced
        _require_real_contents(traced.graph, rounds)
        needed = list(_needs_of_general_rounds(traced.graph, rounds))
        repeats = [_judged(repeat, traced.graph, rounds) for repeat in (*rounds.forward.values(), *rounds.backward)]
        _replace_indices(traced.graph, Substitution(rounds.final_values))
        graph = replace(traced.graph, repeats=repeats, conditions=_without_looser_limits(traced.graph.conditions))
        guards = [guard.test for guard in size_guards(graph)]
        for test, place in needed if traced.error is None else ():
            if not holds_in_every_round(test, list(rounds.forward), guards, graph.witness):
                raise NotProvedError("what these indices need differs from round to round", place=place)
        return replace(traced, graph=graph)


def longer_working_path(explorer: PathExplorer, failing: Sequence[Path]) -> Path | None:
    """An ordinary path that works, where the few lengths of a loop that were traced are all too short."""
    if not explorer.traces_python or not any(map(pins_a_size, failing)):
        return None
    try:
        general = InductiveExplorer(explorer, failing[0].graph.size_names).first_working_or_first()
    except NotProvedError:
        return None
    path = explorer.trace(Steering(general.graph.witness, sides=general.sides_taken))
    return path if error_of(path) is None else None


def _without_looser_limits(conditions: Sequence[Condition]) -> list[Condition]:
    """Drop what a round needs if a later one needs more at the same line, before any branch."""
    kept: list[Condition] = []
    for condition in conditions:
        needs = list(takewhile(lambda earlier: earlier.kind is Kind.REQUIREMENT, reversed(kept)))
        for earlier in needs if condition.kind is Kind.REQUIREMENT else ():
            if earlier.place == condition.place and tightest([earlier.test, condition.test]) is condition.test:
                kept.remove(earlier)
        kept.append(condition)
    return kept


def _require_real_contents(graph: Graph, rounds: GeneralRounds) -> None:
    """Refuse a trace that used the values of a tensor which skipped rounds would have changed, such as a counter.

    What a round wrote is *stale* in the general round after it and after the loop, and so is what follows from that.
    Floats that come from data do not count as far as they are only read, since nothing is known of them anyway.
    """
    nodes = graph.nodes
    dtypes = {value.storage: value.dtype for node in nodes for value in (*node.inputs, *node.outputs)}

    def is_bounded(storage: Storage, writer: Node | None) -> bool:
        """Whether a computation or a range may give a number for what the writer left in the storage."""
        was_known = bool(storage.known or storage.history) if writer is None else writer in storage.history
        return was_known or storage not in dtypes or not dtypes[storage].is_inexact

    # By serial number: the storages that become stale, with `is_bounded`, and with None those that the model reads.
    events: list[tuple[int, Storage, bool | None]] = [
        (serial, storage, None) for serial, storage in rounds.contents_read
    ]
    events += [(serial, storage, is_bounded(storage, None)) for serial, storage in rounds.made_up]
    for repeat in rounds.forward.values():
        start, middle, stop = repeat.positions(nodes)
        for serial, earlier in (repeat.middle, nodes[start:middle]), (repeat.stop, nodes[middle:stop]):
            events += [(serial, made, is_bounded(made, node)) for node in earlier for made in written_storages(node)]
    events.sort(key=lambda event: -event[0])
    stale: dict[Storage, bool] = {}
    for node in (*nodes, None):
        while events and (node is None or events[-1][0] < node.serial):
            _, storage, bounded = events.pop()
            if bounded is not None:
                stale[storage] = stale.get(storage, False) or bounded
            elif stale.get(storage):
                place = (node or nodes[-1]).place
                raise NotProvedError("the model reads a tensor whose values change from round to round", place=place)
        if node is None or not (sources := [stale[read] for read in read_storages(node) if read in stale]):
            continue
        if _uses_stale_contents(node, stale):
            raise NotProvedError("this needs the values of a tensor that change from round to round", place=node.place)
        for storage in written_storages(node):
            if node in storage.history or _has_range_from_operands(node, dtypes[storage]):
                stale[storage] = stale.get(storage, False) or (any(sources) and is_bounded(storage, node))


def _has_range_from_operands(node: Node, dtype: DType) -> bool:
    """Whether the range of a result may follow from those of the operands. That of an `argmax` does not."""
    transfer = node.call.operator.values
    are_positions = dtype.is_integer and all(value.dtype.is_inexact for value in node.inputs)
    return transfer is transfers.same or (transfer is not None and not are_positions)


def _uses_stale_contents(node: Node, stale: Mapping[Storage, bool]) -> bool:
    operator = node.call.operator
    if node.call.binds or operator.returns is Returns.NUMBER or may_refuse(node):
        return any(stale.get(storage) for storage in read_storages(node))
    if operator.indexing is None:
        return False
    arguments = node.arguments
    uses = [(arguments[use.parameter], use.position) for use in node.call.evaluate(operator.indexing)]
    return any((indices if position is None else indices[position]).storage in stale for indices, position in uses)


def _needs_of_general_rounds(graph: Graph, rounds: GeneralRounds) -> Iterator[tuple[Cond, SourceLocation]]:
    """Yield what lookups require for every index of a round, and refuse those for which that is no formula."""
    names = rounds.final_values.keys()
    checks = IndexChecks(graph)
    for needed in checks.on_values:
        if needed.test.symbols & rounds.counts:
            raise NotProvedError("these indices fit only some numbers of rounds", place=needed.place)
    tests: list[tuple[Truth, SourceLocation]] = [(needed.test, needed.place) for needed in checks.requirements]
    tests += [(lookup.fits, lookup.place) for lookup in (*checks.caught, *checks.guessed)]
    tests += [(needed.test, needed.place) for needed in checks.on_values]
    tests += [
        (lookup.proved_where, lookup.check.node.place) for lookup in checks.unproved if lookup.symbol_names & names
    ]
    sampled = [
        lookup.check.node
        for lookup in checks.unproved
        if lookup.symbol_names & names and not symbols_of(lookup.proved_where)
    ]
    sampled += [check.node for check in unproved_checks(graph) if check.part.symbol_names & names]
    if sampled:
        raise NotProvedError("the values here follow from the round by no formula", place=sampled[0].place)
    for test, place in tests:
        if isinstance(test, Cond) and any(symbol.name in names for symbol in test.symbols):
            yield test, place


def _judged(repeat: Repeat, graph: Graph, rounds: GeneralRounds) -> Repeat:
    """The repeat, with a note if a size in its rounds depends on an index."""
    start, _, stop = repeat.positions(graph.nodes)
    layouts = {value.layout for node in graph.nodes[start:stop] for value in (*node.inputs, *node.outputs)}
    names = {symbol.name for layout in layouts for size in layout.shape for symbol in symbols_of(size)}
    return replace(repeat, is_uniform=names.isdisjoint(rounds.final_values))


def _replace_indices(graph: Graph, final: Substitution) -> None:
    """Put each index's last value in, all over a graph that nobody has seen yet."""

    @cache
    def settled(leaf: Layout | Term) -> object:
        if all(symbol.name not in final.values for symbol in leaf.symbols):
            return leaf
        return leaf.map_sizes(final) if isinstance(leaf, Layout) else final(leaf)

    def settle(leaf: object) -> object:
        return settled(leaf) if isinstance(leaf, Layout | Term) else leaf

    for call in {node.call for node in graph.nodes}:
        parts = call.args, call.kwargs, call.result, call.layouts, call.computed, call.scratch, call.nbytes
        if any(settle(leaf) is not leaf for leaf in leaves(parts)):
            call.args, call.kwargs, call.result, call.layouts, call.computed, call.scratch, call.nbytes = map_leaves(
                settle, parts
            )
    values = [value for node in graph.nodes for value in (*node.inputs, *node.outputs)]
    values += [call.output for call in graph.module_calls if call.output is not None]
    for value in (*values, *graph.output_values.values()):
        value.layout, value.storage.nbytes = settle(value.layout), settle(value.storage.nbytes)  # type: ignore[assignment]
