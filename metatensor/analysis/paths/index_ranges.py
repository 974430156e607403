"""The ranges of a finished graph's tensors, with constants computed and inputs taken to have no padding."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from itertools import permutations

from ...core.dataflow import Slice, slice_of
from ...core.layout import Layout, contiguous
from ...core.tape import Node, Storage, Value
from ...executors.folding import CONSTANT_FOLDER
from ...graph.graph import Graph
from ...runtime import log
from ...symbolic import Size, Truth, minimum, product, scope
from ...symbolic.facts import Facts
from ...values import transfers
from ...values.analysis import RangeAnalysis, Use
from ...values.ranges import UNKNOWN, ValueRange, position, range_of, tightened, truth, viewed

# Larger constants of floats are weights, which give no indices.
_MOST_FLOAT_BYTES = 1 << 16
# A mask is still one after these.
_KEEP_MASKS = (transfers.same, transfers.rearranged, transfers.flipped, transfers.concatenated)
_ADD_PADDING = (transfers.padded_at_ends, transfers.concatenated)
_PERIODS = range(2, 65)
_APPLY_MASKS = (transfers.multiplied, transfers.masked, transfers.chosen)


class _OnPath(scope.Decider):
    """Knows what a path assumed of the sizes. After `n == 1`, its layouts have both `n` and 1 for the same axis."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self._facts = Facts()
        for condition in graph.size_conditions:
            self._facts.add(condition.test)

    def decide(self, condition: Truth) -> bool | None:
        return self._facts.decide(condition)


class IndexRanges(RangeAnalysis):
    """A range that rests on inputs without padding says so in its `assumptions`."""

    # A mask may be counted as floats.
    follows_float_data = True

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph.nodes)
        self._graph = graph
        self._input_names = {given.value.storage: given.name for given in graph.user_inputs}
        self._about_inputs: set[str] = set()

    def of(self, value: Value, reader: Node) -> ValueRange:
        outer = scope.active.set(self._on_path)
        try:
            # Computing a constant at once spares computing each step on the way to it.
            found = UNKNOWN if value.layout.symbols else self._computed(self.use(value, reader))
            return found if found.attained else super().of(value, reader)
        finally:
            scope.active.reset(outer)

    def slice_from_sizes(self, use: Use) -> Slice | None:
        """The calls that compute a tensor, if its elements depend on sizes and constants alone, and on no input."""
        if not use.storage.known:
            return None
        part = slice_of([use.storage], 0 if use.writer is None else use.writer.serial + 1)
        return part if self._input_names.keys().isdisjoint(part.sources) else None

    def count_of(self, mask: Value, reader: Node) -> Size | None:
        """How many elements are true, if all or none are, those on or off the diagonal, or every k-th one."""
        flags = truth(self.of(mask, reader))
        if flags.constant is not None:
            return flags.constant * mask.layout.numel
        if flags.formula is not None and mask.layout.ndim >= 2:
            diagonal, (*batch, rows, columns) = transfers.identity_matrix().formula, mask.shape
            on_diagonals = product(batch) * minimum(rows, columns)
            if flags.formula is diagonal or 1 - flags.formula is diagonal:
                return on_diagonals if flags.formula is diagonal else mask.layout.numel - on_diagonals
        # As in `arange(n) % k == 1`.
        use = self.use(mask, reader)
        test = use.writer
        if test is None or use.transfer != transfers.Comparison("eq") or len(test.inputs) != 1:
            return None
        if mask.layout.ndim != 1 or test.outputs[0].layout is not mask.layout:
            return None
        formula, rest = self.of(test.inputs[0], test).formula, range_of(test.call.argument("other")).constant
        period = next((k for k in _PERIODS if formula is position(-1) % k), None)
        if period is None or not isinstance(rest, int) or not 0 <= rest < period:
            return None
        return (mask.layout.numel - rest + period - 1) // period

    def rests_on_a_guess(self, found: ValueRange) -> bool:
        """Whether a range takes an input for a padding mask, although the code does not show that it is one.

        Code shows that by masking a count with what it counted, as in `mask.cumsum(-1) * mask`. Sparse flags, whose
        count numbers the segments, are not used so.
        """
        guesses = found.assumptions & self._about_inputs
        for use in self._found:
            if guesses and use.writer is not None and use.transfer in _APPLY_MASKS:
                operands = [self._found.get(operand, UNKNOWN) for operand in self.operands(use.writer)]
                for mask, count in permutations(operands, 2):
                    if mask.is_at_least(0) and mask.is_at_most(1):
                        guesses -= mask.assumptions & count.assumptions
        return bool(guesses)

    @cached_property
    def _on_path(self) -> _OnPath:
        return _OnPath(self._graph)

    def _refined(self, use: Use, found: ValueRange) -> ValueRange:
        if found.attained:
            return found
        if use.writer is None and use.storage in self._masks:
            return self._assuming(1, f"`{self._input_names[use.storage]}` is a mask of all ones")
        refined = self._without_padding(use) or self._computed(use)
        return refined if refined.attained or (found.low is None and found.high is None) else found

    def _assuming(self, value: int, assumption: str) -> ValueRange:
        """The range of a tensor whose elements are all taken to be `value`."""
        self._about_inputs.add(assumption)
        return replace(range_of(value), assumptions=frozenset([assumption]))

    def _computed(self, use: Use) -> ValueRange:
        """The range of a constant. For a view that depends on sizes, it follows from that of the whole storage."""
        nbytes, dtype = use.storage.nbytes, use.layout.dtype
        if not isinstance(nbytes, int) or dtype.is_complex or use.layout.neg:
            return UNKNOWN
        if dtype.is_inexact and (use.writer is not None or nbytes > _MOST_FLOAT_BYTES):
            return UNKNOWN
        if (part := self.slice_from_sizes(use)) is None or part.symbol_names:
            return UNKNOWN
        flat = contiguous([nbytes // dtype.itemsize], dtype, use.layout.device)
        layouts = [flat] if use.layout.symbols else [flat, use.layout]
        arrays = CONSTANT_FOLDER.compute(part, [Value(layout, use.storage) for layout in layouts], {})
        if arrays is None or not arrays[-1].size or (dtype.is_inexact and not (abs(arrays[0]) < 2**24).all()):
            return UNKNOWN
        if dtype.is_inexact and (arrays[0] % 1).any():
            return ValueRange(range_of(float(arrays[-1].min())).low, range_of(float(arrays[-1].max())).high)
        numbers = arrays[0].astype("int64")
        steps = numbers[1:] - numbers[:-1]
        if len(steps) and (steps == steps[0]).all():
            return viewed(ValueRange(formula=int(numbers[0]) + int(steps[0]) * position(-1)), flat, use.layout)
        return viewed(ValueRange(int(arrays[-1].min()), int(arrays[-1].max()), True), layouts[-1], use.layout)

    def _without_padding(self, use: Use) -> ValueRange | None:
        """The result of `tokens != padding`, `~(tokens == padding)` or `isin(tokens, padding)`, for an input."""
        tests: tuple[object, ...] = transfers.Comparison("ne"), transfers.membership
        is_whole = use.writer is not None and use.writer.outputs[0].layout is use.layout
        if use.writer is not None and use.transfer in (transfers.opposite, transfers.inverted):
            use, tests = self.operands(use.writer)[0], (transfers.Comparison("eq"),)
        if use.writer is None or use.transfer not in tests:
            return None
        tokens, *padding = self.operands(use.writer)
        is_compared = not padding and use.transfer is not transfers.membership
        if tokens.transfer in _ADD_PADDING and is_compared and is_whole and use.writer.outputs[0].layout is use.layout:
            return self._with_own_padding(tokens, range_of(use.writer.call.argument("other")).constant, use.layout)
        if not self._is_tokens(tokens):
            return None
        is_one_constant = all((other.layout.numel == 1) is True and self.slice_from_sizes(other) for other in padding)
        if not is_one_constant or use.writer.call.kwargs.get("invert"):
            return None
        return self._has_no_padding(tokens, use.transfer is not transfers.membership)

    def _with_own_padding(self, padded: Use, padding: Size | None, flags: Layout) -> ValueRange | None:
        """The result of `padded != padding`, where the model itself has filled an input up with that padding."""
        assert padded.writer is not None
        inputs = list(filter(self._is_tokens, self.operands(padded.writer)))
        if padding is None or len(inputs) != 1:
            return None
        # With the next number for each token, the flags are the difference to the padding.
        tokens = replace(range_of(padding + 1), shape=inputs[0].layout.shape)
        whole = self._written(padded, lambda operand: tokens if operand == inputs[0] else self._solved(operand))
        found = tightened(transfers.subtracted(whole, padding), flags.shape)
        if not found.is_at_least(0) or not found.is_at_most(1):
            return None
        return replace(found, assumptions=self._has_no_padding(inputs[0], 1).assumptions)

    def _is_tokens(self, use: Use) -> bool:
        return use.writer is None and use.storage in self._input_names and not use.layout.dtype.is_inexact

    def _has_no_padding(self, tokens: Use, answer: int) -> ValueRange:
        """The range of a test for padding that gives this answer for every token."""
        return self._assuming(answer, f"`{self._input_names[tokens.storage]}` has no padding")

    @cached_property
    def _masks(self) -> set[Storage]:
        """The inputs whose elements `cumsum` counts. Floats are masks only if the graph also reads them as bools."""
        nodes, found, seen = self._graph.nodes, set[Storage](), set[Use]()
        pending = [self.operands(node)[0] for node in nodes if node.call.operator.values is transfers.running_sum]
        while pending:
            use = pending.pop()
            if use.writer is None and use.storage in self._input_names:
                if not use.layout.dtype.is_inexact or any(_reads_as_bools(node, use.storage) for node in nodes):
                    log.debug(__name__, "%s is counted, so it is a mask", self._input_names[use.storage])
                    found.add(use.storage)
            elif use.writer is not None and use not in seen and (use.transfer in _KEEP_MASKS or _tests_for_one(use)):
                seen.add(use)
                pending += self.operands(use.writer)
        return found


def _reads_as_bools(node: Node, storage: Storage) -> bool:
    is_cast = node.call.operator.values is transfers.same and node.outputs[0].dtype == "bool"
    return is_cast and node.inputs[0].storage is storage


def _tests_for_one(use: Use) -> bool:
    """Whether the tensor is `mask == 1` or `mask > 0`."""
    if use.writer is None or not isinstance(use.transfer, transfers.Comparison):
        return False
    return (use.transfer.kind, range_of(use.writer.call.argument("other")).constant) in (("eq", 1), ("gt", 0))
