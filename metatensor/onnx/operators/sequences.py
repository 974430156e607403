"""Sequences, which are lists, and optionals, which are a value or None."""

from __future__ import annotations

from typing import Any, NamedTuple

from ...core.checks import require
from ...core.dtypes import bool_
from ...core.operands import axis_of
from ...runtime.errors import ArgumentTypeError, OutOfRangeError
from ...symbolic import ceildiv, total
from ..elements import Elements, as_elements, as_shaped
from .registry import Int, Item, Shaped, Subgraph, Tensor, op, supported
from .shaping import concat, parts_of, squeeze, unsqueeze


class Run(NamedTuple):
    """In a sequence, the tensors that the rounds of a loop append, stacked along a first axis."""

    stacked: Tensor


def _as_list(sequence: object) -> list[Any]:
    if not isinstance(sequence, list):
        raise ArgumentTypeError("a sequence is needed")
    return sequence


def _listed(sequence: object) -> list[Any]:
    """A sequence whose items are all there."""
    items = _as_list(sequence)
    supported(not any(type(item) is Run for item in items), "picking from a sequence whose length is a formula")
    return items


def _position(position: int, count: int, most: int) -> int:
    require(-count <= position <= most, "a sequence of {} has no position {}", count, position, error=OutOfRangeError)
    return position + count if position < 0 else position


@op("SequenceEmpty")
def sequence_empty(*, dtype: int = 1) -> list[Any]:
    return []


@op("SequenceConstruct")
def sequence_construct(*tensors: Shaped) -> list[Any]:
    return list(tensors)


@op("SequenceLength")
def sequence_length(sequence: Item) -> Elements:
    return Elements.of([total(item.stacked.shape[0] if type(item) is Run else 1 for item in _as_list(sequence))], ())


@op("SequenceAt")
def sequence_at(sequence: Item, position: Int) -> Item:
    items = _listed(sequence)
    return items[_position(position, len(items), len(items) - 1)]


@op("SequenceInsert")
def sequence_insert(sequence: Item, tensor: Shaped, position: Int | None = None) -> list[Any]:
    if position is None:
        return [*_as_list(sequence), tensor]
    items = _listed(sequence)
    at = _position(position, len(items), len(items))
    return [*items[:at], tensor, *items[at:]]


@op("SequenceErase")
def sequence_erase(sequence: Item, position: Int = -1) -> list[Any]:
    items = _listed(sequence)
    at = _position(position, len(items), len(items) - 1)
    return items[:at] + items[at + 1 :]


@op("SplitToSequence")
def split_to_sequence(x: Shaped, split: Shaped | None = None, *, axis: int = 0, keepdims: int = 1) -> list[Any]:
    axis = axis_of(axis, x.ndim)
    if split is not None and split.ndim:
        return list(parts_of(x, as_elements(split).items, axis))
    whole, size = x.shape[axis], 1 if split is None else as_elements(split).items[0]
    require(size > 0, "a part cannot have size {}", size)
    count = int(ceildiv(whole, size))
    parts = parts_of(x, [*[size] * (count - 1), whole - size * (count - 1)], axis) if count else []
    return [squeeze(part, [axis]) for part in parts] if split is None and not keepdims else list(parts)


@op("ConcatFromSequence")
def concat_from_sequence(sequence: Item, *, axis: int, new_axis: int = 0) -> Shaped:
    parts = []
    for item in _as_list(sequence):
        if type(item) is not Run:
            parts.append(unsqueeze(item, [axis]) if new_axis else item)
        elif new_axis:
            parts.append(item.stacked.movedim(0, axis))
        else:
            along = axis_of(axis, item.stacked.ndim - 1)
            parts.append(item.stacked.movedim(0, along).flatten(along, along + 1))
    require(bool(parts), "the sequence is empty")
    return concat(*parts, axis=axis)


@op("SequenceMap")
def sequence_map(sequence: Item, *others: Item, body: Subgraph, outputs: int) -> tuple[list[Any], ...]:
    count = len(_listed(sequence))
    columns = [_listed(item) if isinstance(item, list) else [as_shaped(item)] * count for item in (sequence, *others)]
    require(all(len(column) == count for column in columns), "the sequences differ in length")
    rows = [body(*row) for row in zip(*columns)]
    return tuple([row[position] for row in rows] for position in range(outputs))


@op("Optional")
def optional(value: Item = None, *, type: Item = None) -> Item:
    return value


@op("OptionalHasElement")
def optional_has_element(value: Item = None) -> Elements:
    return Elements.of([value is not None], (), bool_)


@op("OptionalGetElement")
def optional_get_element(value: Item = None) -> Item:
    require(value is not None, "the optional is empty")
    return value
