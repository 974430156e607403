"""Bounds on integer tensors that come from `arange` and constants, so that lookups become constraints."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from ..core import values
from ..core.errors import Operand, OutOfRangeError
from ..core.frontend import late
from ..core.graph import Node, Storage, Value
from ..core.layout import Layout
from ..core.operands import size_at
from ..core.trees import with_tensors
from ..program.coverage import structure_of
from ..program.program import Program, Role
from ..symbolic import Cond, Condition, Expr, Kind, Size, Substitution, all_of, any_of, bounds, maximum, minimum
from ..symbolic.substitution import satisfies

_ALONG_AN_AXIS = (
    "index_select",
    "gather",
    "scatter",
    "scatter_add",
    "scatter_reduce",
    "index_add",
    "index_copy",
    "index_reduce",
    "index_fill",
)
_IN_ROWS = ("embedding", "_embedding_bag", "_embedding_bag_forward_only")
_OF_CLASSES = ("nll_loss_forward", "nll_loss2d_forward", "multi_margin_loss")
_LOOKUPS = frozenset([*_ALONG_AN_AXIS, *_IN_ROWS, *_OF_CLASSES, "index", "index_put", "take"])
_SAME_VALUES = ("clone", "_to_copy", "lift_fresh_copy", "repeat", "flip", "roll")
_MAX_STEPS = 64


class Span(NamedTuple):
    """The least and the greatest element, both of which occur."""

    low: Size
    high: Size


class Lookup(NamedTuple):
    node: Node
    indices: Value
    size: Size
    counts_from_end: bool
    # A loss passes over targets of this value.
    ignored: Size | None = None


class Lookups:
    """`requirements` come from indices with known bounds. `unbounded` ones can still be computed at given sizes."""

    def __init__(self, program: Program) -> None:
        self.requirements: list[Condition] = []
        self.unbounded: list[Lookup] = []
        # The first lookup that fails at every size.
        self.error: OutOfRangeError | None = None
        self._inputs = {each.value.storage for each in program.given if each.role is Role.INPUT}
        self._spans: dict[Value, Span | None] = {}
        permutations = _permutations(program)
        for lookup in _lookups_in(program):
            if (length := permutations.get(lookup.indices.storage)) is not None:
                if _covers(lookup.indices, lookup.indices.storage):
                    self._bound(lookup, Span(0, length - 1))
            elif (
                lookup.indices.storage.known
                and lookup.indices.layout.dtype.is_integer
                and self._follows_from_sizes(lookup)
            ):
                self._bound(lookup, self._span(lookup.indices, lookup.node.serial, _MAX_STEPS))

    def _follows_from_sizes(self, lookup: Lookup) -> bool:
        return not self._inputs.intersection(values.slice_of([lookup.indices.storage], lookup.node.serial).sources)

    def _bound(self, lookup: Lookup, span: Span | None) -> None:
        node, size = lookup.node, lookup.size
        if span is None or (lookup.ignored is not None and (span.low > lookup.ignored) is not True):
            self.unbounded += [lookup] * bool(lookup.indices.storage.known)
            return
        fits = all_of([span.low >= (-size if lookup.counts_from_end else 0), span.high < size])
        test = any_of([fits, lookup.indices.layout.numel == 0])
        reason = f"indices from {span.low} to {span.high} must lie below {size}"
        if test is False and self.error is None:
            error = self.error = OutOfRangeError(reason)
            error.operator, error.place = _stem(node), node.place
            error.operands = (
                Operand("input", repr(node.inputs[0].layout)),
                Operand("index", repr(lookup.indices.layout)),
            )
        elif isinstance(test, Cond) and not any(each.from_data for each in test.symbols):
            is_new = all(each.test is not test for each in self.requirements)
            self.requirements += [Condition(Kind.REQUIREMENT, test, node.place, reason)] * is_new

    def hold(self, sizes: Mapping[str, int]) -> bool | None:
        """None if some indices are too many to compute."""
        at_sizes = Substitution(sizes)
        if self.error or not all(satisfies(at_sizes, each.test) for each in self.requirements):
            return False
        answers = {fits for _, fits in self.computed(sizes)}
        return False if False in answers else None if None in answers else True

    @cached_property
    def unbounded_slices(self) -> list[values.Slice]:
        return [values.slice_of([each.indices.storage], each.node.serial) for each in self.unbounded]

    def computed(self, sizes: Mapping[str, int], most_bytes: int | None = None) -> Iterator[tuple[Lookup, bool | None]]:
        """Whether each unbounded lookup fits at these sizes. Layers that repeat one count once."""
        at_sizes, seen = Substitution(sizes), set()
        for lookup, part in zip(self.unbounded, self.unbounded_slices):
            key = lookup.indices.layout, lookup.size, lookup.counts_from_end, lookup.ignored, structure_of(part)
            if key not in seen and part.symbol_names <= sizes.keys():
                seen.add(key)
                arrays = late("metatensor.executors.on_demand:compute")(part, [lookup.indices], sizes, None, most_bytes)
                high = at_sizes(lookup.size)
                used = arrays and arrays[0][arrays[0] != at_sizes(lookup.ignored)]
                yield lookup, arrays and bool(((used >= -high * lookup.counts_from_end) & (used < high)).all())

    def _span(self, value: Value, before: int, steps: int) -> Span | None:
        if value not in self._spans or len(value.storage.history) > 1:
            self._spans[value] = self._find_span(value, before, steps) if steps and value.storage.known else None
        return self._spans[value]

    def _find_span(self, value: Value, before: int, steps: int) -> Span | None:
        part = values.slice_of([value.storage], before)
        if not part.symbol_names and not value.layout.symbols:
            arrays = late("metatensor.executors.on_demand:compute")(part, [value], {})
            is_whole = arrays and arrays[0].size and (arrays[0] % 1 == 0).all()
            return Span(int(arrays[0].min()), int(arrays[0].max())) if is_whole else None
        if (progression := self._progression(value.storage, part, before)) is not None:
            return _along(value.layout, *progression)
        node = next((Node(*each) for each in reversed(value.storage.history) if each[3] < before), None)
        if node is None or len(node.outputs) != 1 or not _covers(node.outputs[0], value.storage):
            return None
        args, _ = with_tensors((node.call.args, node.call.kwargs), list(node.inputs))

        def span_of(operand: Any) -> Span | None:
            if isinstance(operand, Value):
                return self._span(operand, node.serial, steps - 1)
            return Span(operand, operand) if isinstance(operand, int | Expr) else None

        whole = None if node.call.kwargs.get("alpha", 1) != 1 else _result_span(node, args, span_of)
        return whole if whole is None or _is_constant(whole) or _covers(value, value.storage) else None

    def _progression(self, storage: Storage, part: values.Slice, before: int) -> tuple[Size, Size] | None:
        """The first element and the step, if the storage's elements rise evenly."""
        node = part.nodes[-1] if part.nodes else None
        if node is not None and _stem(node) == "arange" and node.outputs[0].storage is storage:
            ends = node.call.args
            start, step = ends[0] if len(ends) > 1 else 0, ends[2] if len(ends) > 2 else 1
            return (start, step) if all(isinstance(each, int | Expr) for each in (start, step)) else None
        if (
            node is not None
            and _stem(node) in ("add", "sub")
            and node.call.operator.base is None
            and not node.call.kwargs
        ):
            source, shift = node.inputs[0], node.call.args[1]
            if isinstance(shift, int | Expr) and source.layout is node.outputs[0].layout and len(node.call.args) == 2:
                inner = self._progression(source.storage, values.slice_of([source.storage], node.serial), before)
                return inner and (inner[0] + (shift if _stem(node) == "add" else -shift), inner[1])
        if node is None and storage.source is not None:
            flat = storage.source()
            flat = flat[: len(flat) // 8 * 8].view("int64")
            if len(flat) > 1 and (flat[1:] - flat[:-1] == 1).all():
                return int(flat[0]), 1
        return None


def _stem(node: Node) -> str:
    return node.call.operator.name.partition(".")[0].removesuffix("_")


def _lookups_in(program: Program) -> Iterator[Lookup]:
    for node in program.nodes:
        if (stem := _stem(node)) in _LOOKUPS:
            args, _ = with_tensors((node.call.args, node.call.kwargs), list(node.inputs))
            table = args[0].layout
            if stem in _ALONG_AN_AXIS:
                yield Lookup(node, args[2], size_at(table, args[1]), stem == "index_fill")
            elif stem in _OF_CLASSES:
                ignored = args[4] if stem.startswith("nll") else None
                yield Lookup(node, args[1], size_at(table, min(table.ndim - 1, 1)), False, ignored)
            elif stem in (*_IN_ROWS, "take"):
                yield Lookup(node, args[1], table.numel if stem == "take" else table.shape[0], stem == "take")
            elif all(each is None or each.layout.dtype.itemsize > 1 for each in args[1]):
                yield from (
                    Lookup(node, each, size, True) for each, size in zip(args[1], table.shape) if each is not None
                )


def _permutations(program: Program) -> dict[Storage, Size]:
    """The storages that hold each number below some length, whatever the data are."""
    found: dict[Storage, Size] = {}
    for call, inputs, outputs, *_ in program.tape:
        if call.operator.name in ("randperm", "randperm.generator"):
            found[outputs[0].storage] = call.layouts[0].numel
        elif call.operator.name in ("sort", "sort.stable"):
            axis = call.args[1] if len(call.args) > 1 else call.kwargs.get("dim", -1)
            found[outputs[1].storage] = size_at(call.layouts[1], axis)
        for position in call.written:
            found.pop(inputs[position].storage, None)
    return found


def _is_constant(span: Span) -> bool:
    return (span.low == span.high) is True


def _covers(value: Value, storage: Storage) -> bool:
    layout = value.layout
    spread = [size for size, stride in zip(layout.shape, layout.strides) if (stride == 0) is not True]
    return (layout.viewed(spread, spread).nbytes == storage.nbytes) is True


def _along(layout: Layout, start: Size, step: Size) -> Span:
    last = layout.offset + sum((size - 1) * stride for size, stride in zip(layout.shape, layout.strides))
    ends = start + step * layout.offset, start + step * last
    return Span(*ends) if bounds(step)[0] >= 0 else Span(minimum(*ends), maximum(*ends))


def _vary_apart(operands: Sequence[Any], spans: Sequence[Span]) -> bool:
    """Whether every element of one operand meets every element of the other."""
    varying = [
        {
            axis
            for axis in range(-each.layout.ndim, 0)
            if (each.layout.shape[axis] == 1) is not True and (each.layout.strides[axis] == 0) is not True
        }
        for each, span in zip(operands, spans)
        if isinstance(each, Value) and not _is_constant(span)
    ]
    return len(varying) < 2 or not varying[0] & varying[1]


def _result_span(node: Node, args: Sequence[Any], span_of: Any) -> Span | None:
    stem, made = _stem(node), node.outputs[0].layout
    if (filling := stem.removeprefix("new_").removesuffix("_like")) in ("ones", "zeros", "zero", "full", "fill"):
        return span_of(args[-1] if filling in ("full", "fill") else int(filling == "ones"))  # type: ignore[no-any-return]
    operands = args[0] if stem in ("cat", "stack") else args[: 2 if stem in _COMBINATIONS else 1]
    spans = [span_of(each) for each in operands]
    if None in spans or not spans or (made.dtype.itemsize < 4 and not all(map(_is_constant, spans))):
        return None
    low, high = spans[0]
    if stem in _SAME_VALUES:
        return Span(low, high) if made.dtype != "bool" or (low, high) in ((0, 0), (1, 1)) else None
    if stem in ("cat", "stack") and all(bounds(each.layout.numel)[0] > 0 for each in operands):
        return Span(minimum(*[each.low for each in spans]), maximum(*[each.high for each in spans]))
    if stem == "neg":
        return Span(-high, -low)
    if stem == "cumsum" and _is_constant(spans[0]) and bounds(low)[0] >= 0:
        return Span(low, low * size_at(made, args[1]))
    if stem == "clamp":
        least, most = (*args[1:], None)[:2]
        if all(isinstance(each, int | Expr | None) for each in (least, most)):
            ends = [each if least is None else maximum(each, least) for each in (low, high)]
            return Span(*[each if most is None else minimum(each, most) for each in ends])
    if stem in _COMBINATIONS and len(args) == 2 and _vary_apart(operands, spans):
        if stem == "floor_divide" and bounds(spans[1].low)[0] < 1:
            return None
        corners = [_COMBINATIONS[stem](left, right) for left in spans[0] for right in spans[1]]
        return Span(minimum(*corners), maximum(*corners))
    return None


# Each takes its extremes where its operands do.
_COMBINATIONS: dict[str, Any] = {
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
