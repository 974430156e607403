"""The least and greatest elements of integer tensors that come from `arange`, constants and permutations."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from ...core.checks import known
from ...core.dataflow import Slice, slice_of, written_storages
from ...core.layout import Layout
from ...core.operands import size_at
from ...core.registry import is_built_in
from ...core.tape import Node, Storage, Value
from ...executors.folding import CONSTANT_FOLDER
from ...graph.graph import Graph
from ...symbolic import Expr, Size, Truth, bounds, maximum, minimum, scope
from ...symbolic.facts import Facts
from ...values.bounds import drawn_range

_SAME_VALUES = ("clone", "_to_copy", "lift_fresh_copy", "repeat", "flip", "roll")
_FILLED_WITH = {"ones": 1, "ones_like": 1, "new_ones": 1, "zeros": 0, "zeros_like": 0, "new_zeros": 0, "zero": 0}
# Each takes its extremes where its operands do.
_COMBINATIONS: dict[str, Callable[[Size, Size], Size]] = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "rsub": lambda a, b: b - a,
    "mul": lambda a, b: a * b,
    "floor_divide": lambda a, b: a // b,
    "minimum": minimum,
    "clamp_max": minimum,
    "maximum": maximum,
    "clamp_min": maximum,
}
_BY_ELEMENT = ("clone", "_to_copy", "masked_fill", "neg", "clamp", *_COMBINATIONS)
_PADDING_TESTS = ("ne.Scalar", "ne.Tensor", "isin.Tensor_Tensor")
_MAX_STEPS = 64


class IndexRange(NamedTuple):
    """The least and the greatest element, both of which occur."""

    low: Size
    high: Size


class _Columns(NamedTuple):
    """A stretch of a tensor's last axis, as in `positions[:, -1:]`."""

    start: Size
    stop: Size


# Gives the range of one of a call's operands, which is a tensor or a number.
SpanOf = Callable[[object], IndexRange | None]


class _OnPath(scope.Decider):
    """Knows what a path assumed of the sizes. After `n == 1`, its layouts have both `n` and 1 for the same axis."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self._facts = Facts()
        for condition in graph.size_conditions:
            self._facts.add(condition.test)

    def decide(self, condition: Truth) -> bool | None:
        return self._facts.decide(condition)


class IndexRanges:
    """Finds the ranges of a graph's tensors. Inputs have none, but they are taken to have no padding."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._permutations = graph, _permutations(graph)
        self._inputs = {each.value.storage: each for each in graph.user_inputs}
        self._spans: dict[tuple[Layout, Storage, Node | None], IndexRange | None] = {}

    def of(self, value: Value, before: int) -> IndexRange | None:
        """The range of a tensor just before the call with this serial number, if it can be told."""
        outer = scope.active.set(self._on_path)
        try:
            if value.storage not in self._permutations:
                return self._span(value, before, _MAX_STEPS)
            return IndexRange(0, self._permutations[value.storage] - 1) if _covers(value, value.storage) else None
        finally:
            scope.active.reset(outer)

    @cached_property
    def _on_path(self) -> _OnPath:
        return _OnPath(self._graph)

    def is_permutation(self, value: Value) -> bool:
        return value.storage in self._permutations

    @cached_property
    def _writers(self) -> dict[Storage, list[Node]]:
        found: dict[Storage, list[Node]] = {}
        for node in self._graph.nodes:
            for storage in written_storages(node):
                found.setdefault(storage, []).append(node)
        return found

    def follows_from_sizes(self, value: Value, before: int) -> bool:
        """Whether the tensor's elements depend on sizes and constants alone, and on no input."""
        return bool(value.storage.known) and self._inputs.keys().isdisjoint(slice_of([value.storage], before).sources)

    def _span(self, value: Value, before: int, steps: int) -> IndexRange | None:
        writers = self._writers.get(value.storage, [])
        key = value.layout, value.storage, next((node for node in reversed(writers) if node.serial < before), None)
        if key not in self._spans:
            self._spans[key] = self._find_span(value, before, steps) if steps else None
        return self._spans[key]

    def _find_span(self, value: Value, before: int, steps: int) -> IndexRange | None:
        storage = value.storage
        if self.follows_from_sizes(value, before):
            part, writers = slice_of([storage], before), storage.history
            if not part.symbol_names and not value.layout.symbols:
                arrays = CONSTANT_FOLDER.compute(part, [value], {})
                if arrays is None:
                    return None
                is_whole = arrays[0].size and (arrays[0] % 1 == 0).all()
                return IndexRange(int(arrays[0].min()), int(arrays[0].max())) if is_whole else None
            if (progression := self._progression(storage, part)) is not None:
                return _along(value.layout, *progression)
            if not part.symbol_names and isinstance(storage.nbytes, int) and value.dtype.is_integer:
                # Any part of a buffer that holds one number, such as BERT's token types, has that number.
                elements = value.layout.viewed([storage.nbytes // value.dtype.itemsize], [1], 0)
                whole = self._span(Value(elements, storage), before, steps - 1)
                if whole is not None and _is_constant(whole):
                    return whole
        else:
            writers = self._writers.get(storage, [])
        node = next((each for each in reversed(writers) if each.serial < before), None)
        if node is None and storage in self._inputs and self._inputs[storage].name.endswith("attention_mask"):
            return IndexRange(1, 1)
        if node is not None and self._looks_for_padding(node):
            return IndexRange(1, 1) if _stem(node) == "ne" else IndexRange(0, 0)
        if node is None or len(node.outputs) != 1 or not _covers(node.outputs[0], value.storage):
            return None

        def span_of(operand: object) -> IndexRange | None:
            if isinstance(operand, Value):
                return self._span(operand, node.serial, steps - 1)
            return IndexRange(operand, operand) if isinstance(operand, int | Expr) else None

        columns = None if _covers(value, value.storage) else _columns_of(value.layout, node.outputs[0].layout)
        if columns is not None and (span := _span_of_columns(node, columns, span_of)) is not None:
            return span
        whole = _result_span(node, node.arguments, span_of)
        return whole if whole is None or _is_constant(whole) or _covers(value, value.storage) else None

    def _looks_for_padding(self, node: Node) -> bool:
        """Whether the call is `tokens != padding` or `isin(tokens, padding)`, for an input and one constant."""
        if node.call.operator.name not in _PADDING_TESTS or not node.inputs[0].layout.dtype.is_integer:
            return False
        for padding in node.inputs[1:]:
            if not known(padding.layout.numel == 1) or not self.follows_from_sizes(padding, node.serial):
                return False
        if node.arguments.get("invert"):
            return False
        given = self._inputs.get(node.inputs[0].storage)
        return given is not None and not given.name.endswith("mask")

    def _progression(self, storage: Storage, part: Slice) -> tuple[Size, Size] | None:
        """The first element and the step, if the storage's elements rise evenly."""
        if not part.nodes:
            return _stored_progression(storage)
        node = part.nodes[-1]
        stem, arguments = _stem(node), node.call.arguments
        if stem == "arange" and node.outputs[0].storage is storage:
            start, step = arguments.get("start", 0), arguments.get("step", 1)
            return (start, step) if isinstance(start, int | Expr) and isinstance(step, int | Expr) else None
        if stem not in ("add", "sub") or node.call.operator.base is not None or _is_scaled(node):
            return None
        source, shift = node.inputs[0], arguments["other"]
        if not isinstance(shift, int | Expr) or source.layout is not node.outputs[0].layout:
            return None
        inner = self._progression(source.storage, slice_of([source.storage], node.serial))
        if inner is None:
            return None
        start, step = inner
        return start + shift if stem == "add" else start - shift, step


def _stem(node: Node) -> str | None:
    """None for a plug-in's operator, whose parameters may have other names."""
    operator = node.call.operator
    return operator.stem if is_built_in(operator) else None


def _is_scaled(node: Node) -> bool:
    return not known(node.call.arguments.get("alpha", 1) == 1)


def _stored_progression(storage: Storage) -> tuple[Size, Size] | None:
    """For a constant that counts upwards, such as a buffer of positions."""
    if storage.source is None:
        return None
    raw = storage.source.read()
    flat = raw[: len(raw) // 8 * 8].view("int64")
    return (int(flat[0]), 1) if len(flat) > 1 and (flat[1:] - flat[:-1] == 1).all() else None


def _permutations(graph: Graph) -> dict[Storage, Size]:
    """The storages that hold each number below some length, whatever the data are."""
    found: dict[Storage, Size] = {}
    for node in graph.nodes:
        call = node.call
        if call.operator.name in ("randperm", "randperm.generator"):
            (order,) = node.outputs
            found[order.storage] = order.layout.numel
        elif call.operator.name in ("sort", "sort.stable") and is_built_in(call.operator):
            _, order = node.outputs
            found[order.storage] = size_at(order.layout, call.argument("dim"))
        for position in call.written:
            found.pop(node.inputs[position].storage, None)
    return found


def _is_constant(span: IndexRange) -> bool:
    return known(span.low == span.high)


def _covers(value: Value, storage: Storage) -> bool:
    """Whether the tensor has as many distinct elements as the storage holds."""
    layout = value.layout
    spread = [size for size, stride in zip(layout.shape, layout.strides) if not known(stride == 0)]
    return known(layout.viewed(spread, spread).nbytes == storage.nbytes)


def _along(layout: Layout, start: Size, step: Size) -> IndexRange:
    """The range of a view of a storage whose elements rise evenly."""
    last = layout.offset + sum((size - 1) * stride for size, stride in zip(layout.shape, layout.strides))
    ends = start + step * layout.offset, start + step * last
    return IndexRange(*ends) if bounds(step)[0] >= 0 else IndexRange(minimum(*ends), maximum(*ends))


def _varying_axes(operand: object, span: IndexRange) -> set[int]:
    """The axes, counted from the end, along which an operand's elements may differ."""
    if not isinstance(operand, Value) or _is_constant(span):
        return set()
    shape, strides = operand.layout.shape, operand.layout.strides
    return {axis for axis in range(-len(shape), 0) if not known(shape[axis] == 1) and not known(strides[axis] == 0)}


def _columns_of(view: Layout, whole: Layout) -> _Columns | None:
    """The stretch of the last axis that a view has, if it has all of the other axes."""
    if not whole.ndim or view.ndim != whole.ndim or view.dtype is not whole.dtype:
        return None
    columns = _Columns(view.offset - whole.offset, view.offset - whole.offset + view.shape[-1])
    tests = [whole.strides[-1] == 1, columns.start >= 0, columns.stop <= whole.shape[-1]]
    tests += [size == full for size, full in zip(view.shape[:-1], whole.shape)]
    tests += [known(size == 1) or own == other for size, own, other in zip(view.shape, view.strides, whole.strides)]
    return columns if all(map(known, tests)) else None


def _narrowed(operand: object, columns: _Columns) -> object:
    """Those columns of an operand. A number, or a tensor that is broadcast along them, stays as it is."""
    if not isinstance(operand, Value) or not operand.shape or known(operand.shape[-1] == 1):
        return operand
    layout = operand.layout
    shape = (*layout.shape[:-1], columns.stop - columns.start)
    return Value(
        layout.viewed(shape, layout.strides, layout.offset + columns.start * layout.strides[-1]), operand.storage
    )


def _span_of_columns(node: Node, columns: _Columns, span_of: SpanOf) -> IndexRange | None:
    """The range of some columns of a call's only result. That is how `generate` takes its next position."""
    stem, arguments, made = _stem(node), node.arguments, node.outputs[0].layout
    if stem in _BY_ELEMENT:
        return _result_span(node, {name: _narrowed(given, columns) for name, given in arguments.items()}, span_of)
    if stem not in ("cat", "cumsum") or arguments["dim"] not in (-1, made.ndim - 1) or made.dtype.itemsize < 4:
        return None
    if stem == "cumsum":
        step = span_of(arguments["input"])
        if step is None or not _is_constant(step) or bounds(step.low)[0] < 0:
            return None
        return IndexRange(step.low * (columns.start + 1), step.low * columns.stop)
    start: Size = 0
    for part in arguments["tensors"]:
        stop = start + part.shape[-1]
        if known(start <= columns.start) and known(columns.stop <= stop):
            return span_of(_narrowed(part, _Columns(columns.start - start, columns.stop - start)))
        start = stop
    return None


def _result_span(node: Node, arguments: Mapping[str, Any], span_of: SpanOf) -> IndexRange | None:
    """The range of a call's only result, from those of its operands."""
    stem, made = _stem(node), node.outputs[0].layout

    def stored_span(operand: object) -> IndexRange | None:
        """A range is not followed into a dtype so narrow that it may wrap around."""
        span = span_of(operand)
        return span if span is None or made.dtype.itemsize >= 4 or _is_constant(span) else None

    if stem in _FILLED_WITH:
        return span_of(_FILLED_WITH[stem])
    if stem in ("full", "full_like", "new_full"):
        return span_of(arguments["fill_value"])
    if stem == "randint":
        # Either end may be drawn, and a model that fails whenever it is has a fault.
        low, high = drawn_range(node)
        return IndexRange(low, high - 1) if isinstance(low, int | Expr) and isinstance(high, int | Expr) else None
    if stem == "fill":
        return span_of(arguments["value"])
    if stem == "masked_fill":
        mask = span_of(arguments["mask"])
        fills_nothing = mask is not None and _is_constant(mask) and known(mask.low == 0)
        return span_of(arguments["input"]) if fills_nothing else None
    if stem in ("eq", "ne"):
        return _compared(span_of(arguments["input"]), arguments["other"], wants_equal=stem == "eq")
    if stem in ("bitwise_not", "logical_not") and made.dtype == "bool":
        return _compared(span_of(arguments["input"]), 0, wants_equal=True)
    if stem in ("gather", "index_select"):
        span = span_of(arguments["input"])
        return span if span is not None and _is_constant(span) else None
    if stem == "any":
        span = span_of(arguments["input"])
        return span if span is not None and _is_constant(span) and known(span.low == 0) else None
    if stem in ("cat", "stack"):
        return _joined(arguments["tensors"], stored_span)
    if stem in _COMBINATIONS and not _is_scaled(node):
        other = arguments["limit"] if "limit" in arguments else arguments["other"]
        return _combined(stem, arguments["input"], other, stored_span)
    if stem not in (*_SAME_VALUES, "neg", "cumsum", "clamp") or (span := stored_span(arguments["input"])) is None:
        return None
    if stem == "neg":
        return IndexRange(-span.high, -span.low)
    if stem == "cumsum":
        rises_evenly = _is_constant(span) and bounds(span.low)[0] >= 0
        return IndexRange(span.low, span.low * size_at(made, arguments["dim"])) if rises_evenly else None
    if stem == "clamp":
        return _clamped(span, arguments["min"], arguments["max"])
    return span if made.dtype != "bool" or span in ((0, 0), (1, 1)) else None


def _compared(span: IndexRange | None, other: object, wants_equal: bool) -> IndexRange | None:
    if span is None or not (_is_constant(span) and isinstance(span.low, int) and isinstance(other, int)):
        return None
    answer = int((span.low == other) == wants_equal)
    return IndexRange(answer, answer)


def _joined(tensors: Sequence[Value], span_of: SpanOf) -> IndexRange | None:
    """A tensor that may be empty may not contribute its extremes."""
    spans = [span for each in tensors if (span := span_of(each)) is not None]
    if len(spans) < len(tensors) or not all(bounds(each.layout.numel)[0] > 0 for each in tensors):
        return None
    return IndexRange(minimum(*[each.low for each in spans]), maximum(*[each.high for each in spans]))


def _combined(stem: str, left: object, right: object, span_of: SpanOf) -> IndexRange | None:
    left_span, right_span = span_of(left), span_of(right)
    if left_span is None or right_span is None:
        return None
    if _varying_axes(left, left_span) & _varying_axes(right, right_span):
        # Then not every element of one operand meets every element of the other.
        return None
    if stem == "floor_divide" and bounds(right_span.low)[0] < 1:
        return None
    corners = [_COMBINATIONS[stem](a, b) for a in left_span for b in right_span]
    return IndexRange(minimum(*corners), maximum(*corners))


def _clamped(span: IndexRange, least: object, most: object) -> IndexRange | None:
    if not (isinstance(least, int | Expr | None) and isinstance(most, int | Expr | None)):
        return None
    low, high = span
    if least is not None:
        low, high = maximum(low, least), maximum(high, least)
    if most is not None:
        low, high = minimum(low, most), minimum(high, most)
    return IndexRange(low, high)
