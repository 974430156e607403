"""Following the rows through a graph, in one pass over its calls.

Each view has a placement, which says where its rows lie. Each storage has contents, which say whether its values have
been mixed or reduced. Mixing is an error only once a result, a branch or a check of values depends on it.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ...core.layout import Layout
from ...core.operators import Family
from ...core.tape import Call, Node, Storage, Value
from ...core.traits import Combine
from ...core.trees import leaves
from ...graph.graph import Graph, GraphInput, Role
from ...graph.structure import instances
from ...runtime.locations import SourceLocation
from ...symbolic import Condition, Kind, Term
from .placement import RAGGED, CallFlow, Outcome, Refusal, RowCount, Rows
from .routing import Coordinates, Meaning, Positions, Routed, Seen, has_plain_values, keeps_positions, route
from .selecting import Selections, column_of


@dataclass(frozen=True)
class Mixing:
    """The operator at which rows mix. It is None where an input has no rows to begin with."""

    operator: str | None
    reason: str
    place: SourceLocation
    # False where the rows may be independent after all, and only the proof is missing.
    is_certain: bool = True

    @property
    def sentence(self) -> str:
        """Such as `cumsum works across the rows`."""
        return f"{self.operator} {self.reason}" if self.operator else self.reason


class RowContents(NamedTuple):
    """What is known of a storage's values, or of a number that was read from one."""

    # The first call that mixed rows into them, with the reason. Finding its line is left until it is reported.
    mixed: tuple[Node | None, Refusal] | None = None
    # The first reduction over the rows that they follow from.
    reduction: Node | None = None
    meaning: Meaning | None = None


@dataclass
class RowFlow:
    """How the rows go through a graph. Unless `mixing` is None, the other fields are of no use."""

    graph: Graph
    count: RowCount
    mixing: Mixing | None = None
    # Where the inputs and the outputs that have rows have them.
    inputs: dict[GraphInput, Rows] = field(default_factory=dict)
    outputs: dict[Value, Rows] = field(default_factory=dict)
    # The outputs that follow from a reduction over the rows.
    reduced_outputs: set[Value] = field(default_factory=set)
    # The calls that work on rows, with the parameters that state the shape of a chunk.
    row_calls: dict[Node, tuple[str, ...]] = field(default_factory=dict)
    # The calls that reduce over the rows, and how the parts of each result combine.
    reductions: dict[Node, list[Combine | None]] = field(default_factory=dict)
    # The calls that may refuse values, by whether they read a reduction.
    checks: dict[Node, bool] = field(default_factory=dict)
    # The numbers that are read from tensors and then used, but for those that mix rows.
    numbers: set[str] = field(default_factory=set)
    # The branches on values that all rows decide together.
    branches: list[Condition] = field(default_factory=list)


_CLEAN = RowContents()
_NUMBERS_ROWS = Refusal("gives values that depend on the rows' positions")
_STRAY_WRITE = Refusal("writes across the rows")
_UNKNOWN_VIEW = Refusal("reads a view in which the rows cannot be found", is_certain=False)
_STAYS_SORTED = Refusal("works across the rows")


def follow_rows(graph: Graph, count: RowCount) -> RowFlow:
    """The time is linear in the number of calls."""
    return _Follower(graph, count).follow()


def number_names(tree: object) -> set[str]:
    """The symbols in a tree of terms and layouts that are read from tensors."""
    sized = [leaf for leaf in leaves(tree) if isinstance(leaf, Layout | Term)]
    return {symbol.name for leaf in sized for symbol in leaf.symbols if symbol.from_data}


def numbers_used_by(call: Call) -> set[str]:
    """Those that must be known before the call can run."""
    return number_names((call.args, call.kwargs, call.result)) - {symbol.name for symbol in call.binds}


def _merged(contents: Iterable[RowContents]) -> RowContents:
    mixed = reduction = None
    for each in contents:
        mixed, reduction = mixed or each.mixed, reduction or each.reduction
    return RowContents(mixed, reduction)


def _meets_reduction(node: Node, reduction: Node) -> tuple[Node, Refusal]:
    where = reduction.place.position
    what = (
        "the length of a selection" if reduction.call.binds else f"the {reduction.call.operator.stem} over all of them"
    )
    what += f", from {where}" if where else ""
    return node, Refusal(f"brings the rows together with {what}")


class _Follower:
    def __init__(self, graph: Graph, count: RowCount) -> None:
        self._graph, self._count = graph, count
        self._flow = RowFlow(graph, count)
        # A view is its storage and its layout, whichever tensors stand for it. In place of rows it may have a refusal.
        self._views: dict[tuple[Storage, Layout], Rows | RowContents] = {}
        self._with_rows: set[Storage] = set()
        self._selections = Selections(count)
        self._contents: dict[Storage, RowContents] = {}
        self._numbers: dict[str, RowContents] = {}
        self._used_numbers: set[str] = set()
        # A model has few distinct calls, so each is worked out once.
        self._calls: dict[Call, tuple[CallFlow, set[str]]] = {}
        self._outcomes: dict[Hashable, list[Outcome]] = {}
        # What the results, the branches and the checks of values depend on.
        self._needed: list[RowContents] = []

    def follow(self) -> RowFlow:
        for given in self._graph.inputs:
            self._place_input(given)
        has_bound_sizes = bool(self._graph.binders)
        for step, node in enumerate(self._graph.nodes):
            self._step(step)
            if has_bound_sizes:
                self._selections.note(node)
        self._read_outputs()
        self._read_conditions()
        flow = self._flow
        flow.numbers = {name for name in self._used_numbers if not self._numbers.get(name, _CLEAN).mixed}
        if (mixed := _merged(self._needed).mixed) is not None:
            mixer, refusal = mixed
            operator, place = (mixer.call.operator.stem, mixer.place) if mixer else (None, SourceLocation())
            flow.mixing = Mixing(operator, refusal.reason, place, refusal.is_certain)
        return flow

    def _place_input(self, given: GraphInput) -> None:
        value, count = given.value, self._count
        if not count.is_in(value.layout) and not count.is_in(value.storage.nbytes):
            return
        rows, key = count.rows_in(value.layout), self._key(value)
        has_other_view = value.storage in self._with_rows and key not in self._views
        self._with_rows.add(value.storage)
        if rows is None or has_other_view or given.role is not Role.INPUT:
            refusal = Refusal(f"{given.name}: {value} cannot be cut into rows along one axis", is_certain=False)
            self._contents[value.storage] = RowContents((None, refusal))
        else:
            self._views[key] = self._flow.inputs[given] = rows

    def _key(self, value: Value) -> tuple[Storage, Layout]:
        """Once a trace has learnt that `n == 6`, it may give the same view with either."""
        return value.storage, self._count.simplified_layout(value.layout)

    def _is_shared(self, value: Value) -> bool:
        """Whether a tensor is the same elements in every chunk, by whichever views it was reached."""
        return value.storage not in self._with_rows and not self._count.is_in(value.layout)

    def _view(self, value: Value, reader: Node | None) -> Rows | RowContents | None:
        found = self._views.get(self._key(value))
        if found is None and not self._is_shared(value):
            return RowContents((reader, _UNKNOWN_VIEW))
        return found

    def _read(self, value: Value, view: Rows | RowContents | None) -> RowContents:
        contents = self._contents.get(value.storage, _CLEAN)
        if isinstance(table := contents.meaning, Coordinates):
            column = column_of(table.layout, value.layout, view) if isinstance(view, Rows) else None
            if column is not None and column != table.mask.axis:
                return _CLEAN
            meaning = None if column is None else Positions(table.mask.size, table.mask.order)
            contents = contents._replace(meaning=meaning)
        return _merged([contents, view]) if isinstance(view, RowContents) else contents

    def _read_numbers(self, names: set[str]) -> list[RowContents]:
        self._used_numbers |= names
        return [self._numbers.get(name, _CLEAN) for name in sorted(names)]

    def _step(self, step: int) -> None:
        node = self._graph.nodes[step]
        call = node.call
        if call not in self._calls:
            call_flow = CallFlow(call, self._count)
            numbers = numbers_used_by(call) - self._count.selections.keys()
            self._calls[call] = call_flow, numbers | call_flow.numbers_from_selections()
        call_flow, numbers = self._calls[call]
        views = [self._view(value, node) for value in node.inputs]
        placed = tuple(each if isinstance(each, Rows) else None for each in views)
        read_numbers = self._read_numbers(numbers)
        given = {value.storage for value in node.inputs}
        if node.outputs and not call.written and all(value.storage in given for value in node.outputs):
            self._place_views(node, views, self._outcomes_of(call_flow, node, placed, False))
            return
        contents = [self._read(value, view) for value, view in zip(node.inputs, views)]
        seen = [Seen(*each) for each in zip(node.inputs, placed, [each.meaning for each in contents])]
        is_read = [each.is_read for each in call_flow.operands]
        routed = route(self._graph.nodes, step, seen, self._count) or self._selections.route(node, seen)
        if routed is not None:
            # The step has vouched for the operands that have a meaning.
            others = [each for each in contents if each.meaning is None]
            self._store_routed(node, routed, _merged([*others, *read_numbers]))
            return
        index = self._own_row_index(call_flow, seen)
        moved = contents[0] if seen and isinstance(seen[0].meaning, Positions) and keeps_positions(node) else None
        sources = [each for at, each in enumerate(contents) if is_read[at] and at != index and not (moved and at == 0)]
        source = _merged([*sources, *read_numbers])
        outcomes = self._outcomes_of(call_flow, node, placed, index is not None)
        reads_rows = any(rows and read for rows, read in zip(placed, is_read))
        if reads_rows or any(isinstance(outcome, Rows) for outcome in outcomes):
            self._flow.row_calls[node] = call_flow.flow.sizes if call_flow.flow else ()
            if source.reduction is not None and source.mixed is None:
                source = RowContents(_meets_reduction(node, source.reduction))
        self._store(node, views, outcomes, source, moved)

    def _outcomes_of(
        self, call_flow: CallFlow, node: Node, placed: tuple[Rows | None, ...], looks_up_own_rows: bool
    ) -> list[Outcome]:
        key = node.call, placed, looks_up_own_rows
        if key not in self._outcomes:
            self._outcomes[key] = call_flow.outcomes(placed, looks_up_own_rows)
        return self._outcomes[key]

    def _own_row_index(self, call_flow: CallFlow, seen: Sequence[Seen]) -> int | None:
        """Which operand indexes the first one's rows, if each of its elements points into its own row."""
        rows = seen[0].rows if seen else None
        if rows is None or call_flow.flow is None or rows.axis not in call_flow.flow.lookups:
            return None
        wanted = call_flow.flow.lookups[rows.axis]
        at = next(at for at, each in enumerate(call_flow.operands) if (each.parameter, each.position) == wanted)
        positions = seen[at].meaning
        return at if seen[at].rows and isinstance(positions, Positions) and positions.point_into(rows) else None

    def _place_views(self, node: Node, views: Sequence[Rows | RowContents | None], outcomes: Sequence[Outcome]) -> None:
        lost = next((each for each in views if isinstance(each, RowContents)), None)
        for value, outcome in zip(node.outputs, outcomes):
            key = self._key(value)
            contents = self._contents.get(value.storage, _CLEAN)
            if isinstance(self._views.get(key), Rows) or self._is_shared(value):
                continue
            if lost is not None:
                self._views[key] = lost
            elif contents.meaning is not None and value.dtype is not node.inputs[0].dtype:
                self._views[key] = RowContents((node, _UNKNOWN_VIEW))
            elif isinstance(outcome, Rows):
                self._views[key] = outcome
            elif isinstance(outcome, Refusal):
                self._views[key] = RowContents((node, outcome))

    def _store_routed(self, node: Node, results: Sequence[Routed], source: RowContents) -> None:
        self._flow.row_calls[node] = ("end",)
        if source.reduction is not None and source.mixed is None:
            source = RowContents(_meets_reduction(node, source.reduction))
        for symbol in node.call.binds:
            # A selection's length is a sum over the rows.
            self._numbers[symbol.name] = RowContents(source.mixed, node)
        for value, (rows, meaning) in zip(node.outputs, results):
            self._with_rows.add(value.storage)
            if rows is not None:
                self._views[self._key(value)] = rows
            else:
                self._with_rows.discard(value.storage)
            if source.mixed is None and not has_plain_values(meaning):
                gives_positions = node.call.operator.family in (Family.RANGE, Family.NONZERO)
                refusal = _NUMBERS_ROWS if gives_positions else _STAYS_SORTED
                self._contents[value.storage] = RowContents((node, refusal), meaning=meaning)
            else:
                self._contents[value.storage] = source if source.mixed else RowContents(meaning=meaning)

    def _store(
        self,
        node: Node,
        views: Sequence[Rows | RowContents | None],
        outcomes: Sequence[Outcome],
        source: RowContents,
        moved: RowContents | None,
    ) -> None:
        """Note what a call has made and written. `moved` holds positions that its result has too."""
        call = node.call
        written = {node.inputs[at].storage: views[at] for at in call.written}
        for value, outcome in zip(node.outputs, outcomes):
            contents = source
            if isinstance(outcome, Refusal):
                contents = _merged([source, RowContents((node, outcome))])
            elif isinstance(outcome, Combine):
                contents = RowContents(source.mixed, node)
                self._flow.reductions[node] = [each if isinstance(each, Combine) else None for each in outcomes]
            if moved is not None and isinstance(moved.meaning, Positions):
                meaning = None if contents.mixed else Positions(moved.meaning.size, moved.meaning.order)
                contents = RowContents(contents.mixed or moved.mixed, meaning=meaning)
            if value.storage in written:
                self._write(node, value, self._view(value, node), outcome, contents)
                del written[value.storage]
            else:
                self._contents[value.storage] = contents
                if self._count.is_in(value.layout):
                    self._with_rows.add(value.storage)
                if isinstance(outcome, Rows):
                    self._views[self._key(value)] = outcome
            for symbol in call.binds:
                self._numbers[symbol.name] = contents
        # What is written beside the results, such as running statistics.
        for storage in written:
            is_stray = node in self._flow.row_calls or storage in self._with_rows
            stray = RowContents((node, _STRAY_WRITE._replace(is_certain=False))) if is_stray else _CLEAN
            self._contents[storage] = _merged([self._contents.get(storage, _CLEAN), source, stray])
        if call.operator.checks_values or (call.operator.indexing and node.is_in_own_try):
            outputs = [self._contents[value.storage] for value in node.outputs]
            self._needed += [source, *outputs]
            self._flow.checks[node] = source.reduction is not None

    def _write(
        self, node: Node, target: Value, view: Rows | RowContents | None, outcome: Outcome, contents: RowContents
    ) -> None:
        """Each row's result must land in that row's own memory."""
        if isinstance(view, Rows) and isinstance(outcome, Rows):
            fits = target.storage in self._with_rows and view.axis == outcome.axis and view.lines_up_with(outcome)
        else:
            fits = view is None and outcome is None
        before = self._contents.get(target.storage, _CLEAN)
        stray = _CLEAN if fits else RowContents((node, _STRAY_WRITE))
        self._contents[target.storage] = _merged([before, self._read(target, view), contents, stray])

    def _read_outputs(self) -> None:
        for value in self._graph.output_values.values():
            view = self._view(value, None)
            for name in sorted(number_names(value.layout) & self._count.selections.keys()):
                self._needed.append(RowContents((self._graph.binders[name], RAGGED)))
            contents = _merged([self._read(value, view), *self._read_numbers(number_names(value.layout))])
            if isinstance(view, Rows):
                self._flow.outputs[value] = view
                if contents.reduction is not None:
                    self._needed.append(RowContents((contents.reduction, Refusal("over all rows ends up in each row"))))
                if view.order is not None:
                    self._needed.append(RowContents((view.order, _STAYS_SORTED)))
            elif contents.reduction is not None:
                self._flow.reduced_outputs.add(value)
            self._needed.append(contents)
        self._needed += self._read_numbers(number_names(list(instances(Term, self._graph.result, Value).values())))

    def _read_conditions(self) -> None:
        for condition in self._graph.conditions:
            contents = _merged(self._read_numbers(number_names(condition.test)))
            self._needed.append(contents)
            if contents.reduction is not None and condition.kind is not Kind.REQUIREMENT:
                self._flow.branches.append(condition)
