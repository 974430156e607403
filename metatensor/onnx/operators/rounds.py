"""Running a loop: round by round if their number is plain, and by induction if it is a formula.

The induction compares the state before and after the first round, and guesses that each size and each known integer in
it goes on growing by as much. A round with a symbolic index, on a tape of its own, must bear that out, and may only
require what is linear in the index. What holds in the first round and in the last then holds in all, so the trace
has just those two. A graph has no other state that could change between rounds.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from ...core.checks import branch, known
from ...core.dataflow import slice_of
from ...core.tape import Node
from ...core.trace_assumptions import TraceAssumptions, loop_test
from ...runtime.errors import OperatorError
from ...symbolic import Cond, Expr, Kind, Size, Symbol, Truth, UndecidedError, maximum, minimum, symbols_of
from ...symbolic.bounds import linear_in
from ...symbolic.conditions import conjuncts
from ...symbolic.limits import LimitError
from ...symbolic.sizes import of_atom
from ...tensor.adapter import ADAPTER, tensor_from
from ...tensor.tensor import MetaTensor
from ...tracing.dispatch import Recorder, current
from ..elements import Elements, as_shaped, as_tensor
from .registry import Shaped, only_element, supported
from .sequences import Run
from .shaping import concat

# TorchScript's exporter gives a `while` the largest int64 as its count.
_ENDLESS = 2**62


class Outcome(NamedTuple):
    """What a round gives: whether to go on (None for always), the next state, and a row for each stacked output."""

    goes_on: Shaped | None
    state: Sequence[Any]
    rows: Sequence[Any]


Round = Callable[[Size, Sequence[Any]], Outcome]


class _NotProved(Exception):
    """The rounds do not repeat in a way that the induction covers."""


def run_rounds(one_round: Round, count: Size | None, state: Sequence[Any]) -> tuple[Sequence[Any], list[Shaped]]:
    """The last state, and each output's rows stacked along a first axis. Without a `count`, the rounds end the loop."""
    if count is not None and not branch(count >= 1, prefer=True):
        return state, _no_rows(one_round, state)
    count = None if count is None or known(count >= _ENDLESS) else current().decider.simplify(count)
    outcome = one_round(0, state)
    if _is_condition(outcome.goes_on) and (isinstance(count, Expr) or isinstance(_truth(outcome.goes_on), Cond)):
        try:
            return _by_induction(one_round, count, state, outcome)
        except _NotProved:
            pass
    rows, most = [outcome.rows], None if count is None else int(count)
    while len(rows) != most and _goes_on(outcome.goes_on):
        outcome = one_round(len(rows), outcome.state)
        rows.append(outcome.rows)
    stacked = [concat(*[as_shaped(row).unsqueeze(0) for row in column], axis=0) for column in zip(*rows)]
    return outcome.state, stacked


def _is_condition(goes_on: Shaped | None) -> bool:
    """Whether the sizes settle it, and no values."""
    return not isinstance(goes_on, MetaTensor) and not any(symbol.from_data for symbol in symbols_of(_truth(goes_on)))


def _truth(goes_on: Shaped | None) -> Truth:
    truth: Truth = True if goes_on is None else only_element(goes_on)
    return truth


def _goes_on(condition: Shaped | None) -> bool:
    return loop_test(condition if isinstance(condition, MetaTensor) else _truth(condition))


def _no_rows(one_round: Round, state: Sequence[Any]) -> list[Shaped]:
    """The empty outputs of a loop that never goes round. A round aside tells their other axes."""
    try:
        with _aside():
            rows = list(map(as_shaped, one_round(0, state).rows))
    except OperatorError:
        supported(False, "a loop of no rounds whose body would fail")
    return [tensor_from("zeros", [0, *row.shape], dtype=row.dtype) for row in rows]


@contextmanager
def _aside() -> Iterator[TraceAssumptions]:
    """A trace that knows what the current one has assumed, and leaves no mark on it."""
    outer = current()
    recorder = Recorder.with_assumptions([], None, ADAPTER.folder)
    recorder.location = outer.location
    own, known_so_far = recorder.decider, outer.decider
    assert isinstance(own, TraceAssumptions) and isinstance(known_so_far, TraceAssumptions)
    own.adopt(known_so_far)
    with recorder.activated():
        yield own


def _by_induction(
    one_round: Round, count: Size | None, start: Sequence[Any], first: Outcome
) -> tuple[Sequence[Any], list[Shaped]]:
    def state_at(index: Size) -> list[Any]:
        return [_grown(before, after, index) for before, after in zip(start, first.state)]

    try:
        count = _count_of_rounds(one_round, state_at, count)
        _require_step(one_round, state_at, count, first)
    except LimitError:
        raise
    except (OperatorError, UndecidedError):
        raise _NotProved from None
    memory, place = current().memory, current().place().with_preposition()
    memory.lacks_values = memory.lacks_values or f"the loop {place} goes round `{count}` times; give plain sizes"
    memory.assume(f"The loop {place} goes round `{count}` times, and its first and last round stand for all.")
    last = one_round(count - 1, state_at(count - 1))
    columns = [list(map(as_tensor, column)) for column in zip(first.rows, last.rows)]
    return last.state, [_many(rows, count) for rows in columns]


def _many(rows: list[MetaTensor], count: Size) -> MetaTensor:
    """What stands for `count` tensors like these, stacked."""
    return tensor_from("_opaque", rows, [count, *rows[0].shape], rows[0].dtype)


def _count_of_rounds(one_round: Round, state_at: Callable[[Size], list[Any]], most: Size | None) -> Size:
    """The number of rounds: `most`, or fewer if the loop goes on only while something like `index + 1 < n` holds."""
    with _aside() as assumptions:
        index = assumptions.new_symbol(0, None)
        goes_on = one_round(of_atom(index), state_at(of_atom(index))).goes_on
    test = goes_on.array.item() if isinstance(goes_on, Elements) else goes_on is None
    if test is True and most is not None:
        return most
    line = linear_in(test.args[0], index) if isinstance(test, Cond) and test.kind == "ge" else None
    if line is None or not isinstance(line[0], int) or line[0] >= 0 or any(s.from_data for s in symbols_of(line[1])):
        raise _NotProved
    count = maximum(line[1] // -line[0] + 1, 0) + 1
    return count if most is None else minimum(count, most)


def _require_step(one_round: Round, state_at: Callable[[Size], list[Any]], count: Size, first: Outcome) -> None:
    """Raise `_NotProved` unless any round takes the state for its index to that for the next."""
    first_rows = list(map(as_tensor, first.rows))
    with _aside() as assumptions:
        earlier, index = len(assumptions.conditions), assumptions.new_symbol(0, count - 1)
        names, tape = set(assumptions.symbols), current().tape
        outcome = one_round(of_atom(index), state_at(of_atom(index)))
        pairs = [*zip(outcome.state, state_at(of_atom(index) + 1)), *zip(outcome.rows, first_rows)]
        repeats = all(_is_alike(*pair) for pair in pairs)
    is_linear = all(
        condition.kind is Kind.REQUIREMENT
        and all(symbol.name in names for symbol in condition.test.symbols)
        and all(_is_linear(part, index) for part in conjuncts(condition.test))
        for condition in assumptions.conditions[earlier:]
    )
    if not (repeats and is_linear) or any(_looks_up_by(node, index) for node in tape or ()):
        raise _NotProved


def _is_linear(test: Truth, index: Symbol) -> bool:
    """Whether a condition that holds for two values of the index holds for those between them."""
    if not isinstance(test, Cond) or index not in test.symbols:
        return True
    line = linear_in(test.args[0], index) if test.kind in ("ge", "eq") else None
    return line is not None and all(index not in symbols_of(part) for part in line)


def _looks_up_by(node: Node, index: Symbol) -> bool:
    """Whether a call looks up indices that are computed from the round's. Two rounds do not bound those."""
    computed = [value.storage for value in node.inputs[1:] if value.dtype.is_integer and value.storage.known]
    return node.call.operator.indexing is not None and index.name in slice_of(computed, node.serial).symbol_names


def _grown(before: Any, after: Any, index: Size) -> Any:
    """A part of the state before the round `index`, if each round changes it as the first did."""
    if before is after:
        return before
    is_longer = isinstance(before, list) and isinstance(after, list) and len(after) == len(before) + 1
    if is_longer and all(old is new for old, new in zip(before, after)):
        return [*before, Run(_many([as_tensor(after[-1])], index))]
    if not isinstance(before, MetaTensor | Elements) or not isinstance(after, MetaTensor | Elements):
        raise _NotProved
    if before.ndim != after.ndim:
        raise _NotProved
    is_known = isinstance(before, Elements) and isinstance(after, Elements) and before.shape == after.shape
    if is_known and before.dtype.is_integer:
        items = [old + index * (new - old) for old, new in zip(before.items, after.items)]  # type: ignore[union-attr]
        return Elements.of(items, before.shape, before.dtype)
    shape = [old + index * (new - old) for old, new in zip(before.shape, after.shape)]
    return tensor_from("_opaque", [as_tensor(after)], shape, after.dtype)


def _is_alike(actual: Any, expected: Any) -> bool:
    """Whether all that the induction takes for granted of `expected` is true of `actual`."""
    if actual is expected:
        return True
    if isinstance(expected, list):
        if not isinstance(actual, list) or not expected or type(run := expected[-1]) is not Run:
            return False
        # The round must have appended one more tensor to the run.
        has_grown = len(actual) == len(expected) + 1 and type(actual[-2]) is Run
        item = run.stacked.new_empty(run.stacked.shape[1:])
        return has_grown and all(a is b for a, b in zip(actual, expected[:-1])) and _is_alike(actual[-1], item)
    if not isinstance(actual, MetaTensor | Elements) or actual.dtype is not expected.dtype:
        return False
    if actual.ndim != expected.ndim or not all(known(a == b) for a, b in zip(actual.shape, expected.shape)):
        return False
    if not isinstance(expected, Elements):
        return True
    return isinstance(actual, Elements) and all(known(a == b) for a, b in zip(actual.items, expected.items))
