"""What conditions on values need of the sizes: 576 image tokens need room in a sequence of at least 576."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ...core.operators import Returns
from ...core.tape import Node, Value
from ...graph.graph import Graph
from ...symbolic import Cond, Condition, Expr, Kind, Substitution, Truth, all_of, any_of, negate, symbols_of
from ...symbolic.assumptions import PINNED
from ...symbolic.conditions import compare
from ...symbolic.sizes import of_atom
from ...symbolic.substitution import satisfies
from ...symbolic.witness import NoWitness, find_witness
from ...values import transfers
from ...values.analysis import RangeAnalysis
from ...values.ranges import ValueRange, range_of
from ..paths.explorer import Path

_OPPOSITES = {"eq": "ne", "ne": "eq", "lt": "ge", "ge": "lt", "gt": "le", "le": "gt"}
# On a single element, each gives that element's truth.
_SAME_TRUTH = (transfers.same, transfers.all_true, transfers.any_true)


def require_room(paths: Sequence[Path], rejected: Sequence[Path]) -> None:
    """Add to each working path the requirements on sizes without which no values get through it.

    Values must meet what operators require, and take the side of a branch whose other side fails.
    """
    forced = {_way_round(path) for path in (*paths, *rejected)}
    for path in [path for path in paths if path.error is None]:
        graph, tests, conditions = path.graph, path.tests, []
        for index, condition in enumerate(graph.conditions):
            is_guess = condition.reads_values and not path.reads_computed_value(condition)
            if is_guess and (condition.kind is Kind.REQUIREMENT or tuple(tests[: index + 1]) in forced):
                room = _room_for(graph, condition.test)
                if isinstance(room, Cond) and not any(symbol.from_data for symbol in room.symbols):
                    reason = "no values can be what this line needs at these sizes"
                    conditions.append(Condition(Kind.REQUIREMENT, room, condition.place, reason))
            conditions.append(condition)
        if len(conditions) > len(tests):
            path.graph = replace(graph, conditions=conditions)
            witness = find_witness([*path.tests, *graph.value_limits], graph.symbols, graph.witness, path.computed)
            if not isinstance(witness, NoWitness):
                path.graph = replace(path.graph, witness=witness)


def _way_round(path: Path) -> tuple[Truth, ...]:
    """If the path fails after a branch on values, with no other branch between: the tests as far as its other side."""
    conditions = path.graph.conditions
    branches = [index for index, condition in enumerate(conditions) if condition.kind is not Kind.REQUIREMENT]
    if path.error is None or path.is_undecided or not branches:
        return ()
    last = conditions[branches[-1]]
    return (*path.tests[: branches[-1]], negate(last.test)) if last.kind is Kind.VALUE and last.reason != PINNED else ()


def _room_for(graph: Graph, test: Cond) -> Truth:
    """A condition without which the test cannot hold. True where none is found."""
    if test.kind in ("and", "or"):
        return (all_of if test.kind == "and" else any_of)(_room_for(graph, part) for part in test.args)
    unknowns = [symbol for symbol in test.symbols if symbol.from_data]
    if not unknowns:
        return test
    unknown, binder = unknowns[0], graph.binders.get(unknowns[0].name)
    if len(unknowns) > 1 or binder is None or test.kind not in ("eq", "ne", "ge"):
        return True
    if binder.call.operator.returns is Returns.NUMBER and binder.outputs[0].dtype == "bool":
        is_flag = len(test.symbols) == 1
        return not is_flag or _room_for_flag(graph, binder, satisfies(Substitution({unknown.name: 1}), test))
    (difference,), (low, high) = test.args, graph.value_ranges[unknown.name]
    slope = Substitution({unknown.name: of_atom(unknown) + 1})(difference) - difference
    if low is None or high is None or unknown in symbols_of(slope):
        return True
    first, last = (Substitution({unknown.name: end})(difference) for end in (low, high))
    return any_of(_can_compare(test.kind, ValueRange(*pair), range_of(0)) for pair in _orders(first, last, slope))


def _orders(first: Expr, last: Expr, slope: Expr | int) -> list[tuple[Expr, Expr]]:
    """The ends of a line as its least and greatest value: both ways round, if its slope may have either sign."""
    rising, falling = [(first, last)], [(last, first)]
    return rising if (slope >= 0) is True else falling if (slope <= 0) is True else rising + falling


def _room_for_flag(graph: Graph, reading: Node, wanted: bool) -> Truth:
    """For a bool that is read from the comparison of two single integers."""
    analysis, node = RangeAnalysis(graph.nodes), reading
    while (transfer := node.call.operator.values) in _SAME_TRUTH:
        source = analysis.use(node.inputs[0], node)
        if source.writer is None or (source.storage.nbytes == 1) is not True:
            return True
        node = source.writer
    if not isinstance(transfer, transfers.Comparison):
        return True
    left, right = (analysis.of(side, node) if isinstance(side, Value) else range_of(side) for side in node.args[:2])
    return _can_compare(transfer.kind if wanted else _OPPOSITES[transfer.kind], left, right)


def _can_compare(kind: str, left: ValueRange, right: ValueRange) -> Truth:
    """Whether some numbers of two ranges can stand in this relation."""
    if kind == "eq":
        return all_of([_can_compare("le", left, right), _can_compare("ge", left, right)])
    first, second = (left.low, right.high) if kind in ("lt", "le") else (left.high, right.low)
    return kind == "ne" or first is None or second is None or compare(kind, first, second)
