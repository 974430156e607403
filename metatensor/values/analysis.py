"""The ranges of a tape's tensors, by abstract interpretation with the transfer functions that rules declare.

An `argmax` lies below the size of its axis, and `x | True` is true. So a number that is read from such a tensor gets a
range, and a branch on it may need no guess: that is how `generate` ends at its last token.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from itertools import chain, repeat
from typing import NamedTuple

from ..core.axis_flows import ELEMENTWISE
from ..core.dataflow import Writers, read_storages
from ..core.layout import Layout, contiguous
from ..core.schema import call_by_name
from ..core.tape import Call, Node, Storage, Value
from ..core.trees import layouts_in, with_tensors
from . import transfers
from .ranges import UNKNOWN, ValueRange, fills, hull, range_of, shortened, spread_axes, stored_as, tightened, viewed

# How many elementwise calls behind a `where` are worked out anew for each side of its condition.
_CASE_DEPTH = 16


class Use(NamedTuple):
    """A tensor as some call reads it, with the call that last wrote to its storage."""

    layout: Layout
    storage: Storage
    writer: Node | None

    @property
    def transfer(self) -> Callable[..., object] | None:
        return None if self.writer is None else self.writer.call.operator.values


class RangeAnalysis:
    """Works out ranges on demand, each once. The tape may still grow."""

    # Floats that come from data hardly ever have bounds, and following them would slow a trace down.
    follows_float_data = False

    def __init__(self, tape: Sequence[Node]) -> None:
        self._writers = Writers(tape)
        self._found: dict[Use, ValueRange] = {}

    def use(self, value: Value, reader: Node) -> Use:
        return Use(value.layout, value.storage, self._writers.last(value.storage, reader.serial))

    def operands(self, node: Node) -> list[Use]:
        """The tensors whose elements a call reads."""
        read = read_storages(node)
        return [self.use(value, node) for value in node.inputs if value.storage in read]

    def of(self, value: Value, reader: Node) -> ValueRange:
        """The range of a tensor just before a call."""
        return self._solved(self.use(value, reader))

    def results(self, node: Node) -> list[ValueRange]:
        """The range of each of a call's results."""
        return self._transferred(node, self._solved)

    def _refined(self, use: Use, found: ValueRange) -> ValueRange:
        """A subclass may know more of a tensor than its writer tells, as of an input or a constant."""
        return found

    def _solved(self, goal: Use) -> ValueRange:
        # A stack in place of recursion, since a chain of calls can be as long as the tape.
        pending = [goal]
        while pending:
            use = pending.pop()
            if use in self._found:
                continue
            is_followed = self.follows_float_data or use.storage.known or not use.layout.dtype.is_inexact
            needed = self.operands(use.writer) if is_followed and use.writer and use.transfer else []
            earlier = [self._before_write(use)] if is_followed and use.transfer and _is_written_in_part(use) else []
            if missing := [operand for operand in (*needed, *earlier) if operand not in self._found]:
                pending += [use, *missing]
                continue
            found = self._written(use, self._solved) if is_followed else UNKNOWN
            if not found.attained and use.transfer in (transfers.chosen, transfers.masked):
                found = self._by_cases(use, needed) or found
            found = self._refined(use, found)
            varies_with = frozenset([*spread_axes(use.layout), *found.assumptions] if found.constant is None else [])
            self._found[use] = replace(found, shape=use.layout.shape, dtype=use.layout.dtype, varies_with=varies_with)
        return self._found[goal]

    def _written(self, use: Use, operand_range: Callable[[Use], ValueRange]) -> ValueRange:
        """What the last writer put into a tensor. After a write through a view, it may hold earlier elements too."""
        if use.writer is not None and use.transfer is not None and not use.layout.neg:
            for index, made in enumerate(use.writer.outputs):
                is_whole = made.storage is use.storage and fills(made.layout, use.storage.nbytes)
                if is_whole and made.dtype is use.layout.dtype and not made.layout.neg:
                    return viewed(self._transferred(use.writer, operand_range)[index], made.layout, use.layout)
            if _is_written_in_part(use):
                new, old = self._transferred(use.writer, operand_range)[0], self._solved(self._before_write(use))
                return replace(hull([new, old]), assumptions=new.assumptions | old.assumptions)
        return stored_as(UNKNOWN, use.layout.dtype)

    def _before_write(self, use: Use) -> Use:
        """All of a tensor's storage, before its last writer."""
        assert use.writer is not None
        dtype = use.layout.dtype
        flat = contiguous([use.storage.nbytes // dtype.itemsize], dtype, use.layout.device)
        return Use(flat, use.storage, self._writers.last(use.storage, use.writer.serial))

    def _transferred(self, node: Node, operand_range: Callable[[Use], ValueRange]) -> list[ValueRange]:
        call, read = node.call, read_storages(node)
        if call.operator.values is None:
            return [stored_as(UNKNOWN, output.dtype) for output in node.outputs]
        inputs = [operand_range(self.use(value, node)) if value.storage in read else UNKNOWN for value in node.inputs]
        assumed = frozenset[str]().union(*[given.assumptions for given in inputs])
        answers = chain(_answers(call, inputs), repeat(UNKNOWN))
        results = []
        # An in-place or `out=` form computes in one dtype, and may store in another.
        for answer, computed, output in zip(answers, layouts_in(call.computed) or call.layouts, node.outputs):
            stored = stored_as(stored_as(shortened(tightened(answer, computed.shape)), computed.dtype), output.dtype)
            stored = replace(stored, longest=answer.longest, is_longest=answer.is_longest)
            results.append(replace(stored, assumptions=assumed | answer.assumptions))
        return results

    def _by_cases(self, choice: Use, operands: Sequence[Use]) -> ValueRange | None:
        """For `where(x < 8, f(x), g(x))`: the hull of its ranges for the elements of `x` below, at and above 8."""
        test = next((operand for operand in operands if isinstance(operand.transfer, transfers.Comparison)), None)
        if test is None or test.writer is None or len(test.writer.inputs) != 1:
            return None
        (subject,), pivot = self.operands(test.writer), range_of(test.writer.call.argument("other")).constant
        if pivot is None or not subject.layout.dtype.is_integer:
            return None
        whole = self._found[subject]
        below, above = transfers.lesser(whole, pivot - 1), transfers.greater(whole, pivot + 1)
        at = transfers.greater(whole, pivot).low, transfers.lesser(whole, pivot).high
        cases = [
            ValueRange(*ends, shape=whole.shape) for ends in ((whole.low, below.high), at, (above.low, whole.high))
        ]
        return hull([self._given_case(choice, subject, case) for case in cases])

    def _given_case(self, choice: Use, subject: Use, case: ValueRange) -> ValueRange:
        """The range of those elements of `choice` that come from elements of `subject` in the range `case`."""

        @cache
        def in_case(use: Use, depth: int) -> ValueRange:
            if use == subject:
                return case
            if depth == _CASE_DEPTH or not _keeps_positions(use):
                return self._solved(use)
            return self._written(use, lambda operand: in_case(operand, depth + 1))

        return self._written(choice, lambda operand: in_case(operand, 0))


def _is_written_in_part(use: Use) -> bool:
    """Whether the last writer changed only some of the tensor's storage, through a view of the same dtype."""
    if use.writer is None or len(use.writer.outputs) != 1:
        return False
    (made,) = use.writer.outputs
    is_alike = made.storage is use.storage and made.dtype is use.layout.dtype and not made.layout.neg
    is_in_place = any(given.storage is use.storage for given in use.writer.inputs)
    return is_alike and is_in_place and not fills(made.layout, use.storage.nbytes)


def _keeps_positions(use: Use) -> bool:
    """Whether the tensor is the result of an elementwise call, and no other view of it."""
    node = use.writer
    if node is None or use.transfer is None:
        return False
    return node.call.operator.axes is ELEMENTWISE and node.outputs[0].layout is use.layout


def _answers(call: Call, inputs: list[ValueRange]) -> Sequence[ValueRange]:
    """What an operator's transfer function says of its first results."""
    operator, result = call.operator, call.computed or call.result
    assert operator.values is not None
    args, kwargs = with_tensors((call.args, call.kwargs), inputs)
    arguments = {**operator.schema.bind(args, kwargs), "arguments": args, "result": result}
    if operator.promotion is not None:
        dtype = operator.promotion.dtype(call.arguments)
        for name in [name for name in operator.promotion.operands if arguments[name] is not None]:
            arguments[name] = stored_as(range_of(arguments[name]), dtype)
            if arguments[name].low is None and layouts_in(result)[0].dtype.is_inexact:
                # It may be infinite or NaN, which even a product with 0 or a clamp passes on.
                return []
    answer = call_by_name(operator.values, arguments)
    return [answer] if isinstance(answer, ValueRange) else answer
