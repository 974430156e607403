"""Selections by a mask that has rows, as in `x[mask]`. Each selected element still belongs to one row.

A selection's length differs from chunk to chunk, and the chunks' lengths add up to the whole's.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence

from ...core.dataflow import written_storages
from ...core.layout import Layout
from ...core.operators import Family
from ...core.tape import Node, Storage, Value
from ...symbolic import Dim, Size, Substitution
from .placement import RowCount, Rows, is_same
from .routing import Coordinates, Routed, Seen, family_of

# Any length at which two columns of a table of coordinates start at different offsets.
_SOME_LENGTH = 7


class Selections:
    """Follows the calls that select by a mask, and those that write a selection back."""

    def __init__(self, count: RowCount) -> None:
        self._count = count
        # Storages have the same version if the same calls made them from the same versions, as two `x > 0` do.
        self._versions: dict[Storage, Hashable] = {}
        self._computations: dict[Hashable, int] = {}
        # The length of the first selection by each mask.
        self._lengths: dict[Hashable, Size] = {}

    def note(self, node: Node) -> None:
        """Give what a call has written its version."""
        if written := written_storages(node):
            operator = node.call.operator
            call = node if operator.random or operator.uninitialized else node.call
            number = self._computations.setdefault((call, *map(self._contents, node.inputs)), len(self._computations))
            self._versions |= {storage: (number, at) for at, storage in enumerate(written)}

    def route(self, node: Node, seen: Sequence[Seen]) -> list[Routed] | None:
        """The result of a call that is such a step, or else None."""
        steps: dict[Family | None, Callable[[Node, Sequence[Seen]], Routed | None]] = {
            Family.NONZERO: self._located,
            Family.MASKED_SELECT: self._selected_elements,
            Family.INDEX: self._indexed,
            Family.INDEX_PUT: self._written_back,
        }
        step = steps.get(family_of(node))
        if step is None or any(operand.rows is None or operand.meaning is not None for operand in seen):
            return None
        routed = step(node, seen)
        return None if routed is None else [routed]

    def _contents(self, value: Value) -> Hashable:
        return self._versions.get(value.storage, value.storage), value.layout

    def _selection(self, node: Node, mask: Seen, axis: int) -> Rows | None:
        """The rows of a result whose length on this axis is the mask's count."""
        length, contents = node.outputs[0].layout.shape[axis], self._contents(mask.value)
        if isinstance(length, Dim) and length.symbol in node.call.binds:
            self._count.selections[length.name] = self._lengths.setdefault(contents, length)
        first = self._lengths.get(contents)
        return Rows(axis, first) if first is not None and is_same(self._count.simplified(length), first) else None

    def _located(self, node: Node, seen: Sequence[Seen]) -> Routed | None:
        (mask,) = seen
        assert mask.rows is not None
        rows = self._selection(node, mask, 0) if is_same(mask.rows.outer, 1) else None
        return rows and Routed(rows, Coordinates(node.outputs[0].layout, mask.rows))

    def _selected_elements(self, node: Node, seen: Sequence[Seen]) -> Routed | None:
        source, mask = seen
        is_aligned = _covers(mask, source, source.value.layout.ndim - mask.value.layout.ndim)
        rows = self._selection(node, mask, 0) if is_aligned else None
        return rows and Routed(rows, None)

    def _indexed(self, node: Node, seen: Sequence[Seen]) -> Routed | None:
        axis = _masked_axis(node, seen)
        rows = None if axis is None else self._selection(node, seen[1], axis)
        return rows and Routed(rows, None)

    def _written_back(self, node: Node, seen: Sequence[Seen]) -> Routed | None:
        """`y[mask] = f(x[mask])`. With another mask, the values would be dealt out to other rows."""
        axis = _masked_axis(node, seen)
        if axis is None or not self._count.is_in(seen[0].value.storage.nbytes):
            return None
        target, mask, values = seen
        assert values.rows is not None
        length = self._lengths.get(self._contents(mask.value))
        if length is None:
            return None
        ndim = target.value.layout.ndim - mask.value.layout.ndim + 1
        is_in_place = values.rows.axis + ndim - values.value.layout.ndim == axis
        return Routed(target.rows, None) if is_in_place and values.rows.lines_up_with(Rows(axis, length)) else None


def _covers(mask: Seen, source: Seen, first_axis: int) -> bool:
    """Whether the mask's rows meet the source's, if the mask begins at this axis."""
    assert mask.rows is not None and source.rows is not None
    return source.rows.axis == first_axis + mask.rows.axis and source.rows.lines_up_with(mask.rows)


def _masked_axis(node: Node, seen: Sequence[Seen]) -> int | None:
    """Where a mask that covers the rows begins, if it is the call's only index."""
    indices = node.call.argument("indices")
    axes = [axis for axis, each in enumerate(indices) if each is not None]
    is_mask = len(axes) == 1 and indices[axes[0]].dtype == "bool"
    return axes[0] if is_mask and _covers(seen[1], seen[0], axes[0]) else None


def column_of(table: Layout, view: Layout, rows: Rows) -> int | None:
    """Which column of `nonzero`'s result a view of it reads, if it reads just one."""
    at_length = Substitution({each.name: _SOME_LENGTH for each in (*table.symbols, *view.symbols) if each.from_data})
    table, view = table.map_sizes(at_length), view.map_sizes(at_length)
    others = [each for axis, each in enumerate(zip(view.shape, view.strides)) if axis != rows.axis]
    if not is_same(view.shape[rows.axis], _SOME_LENGTH) or not is_same(view.strides[rows.axis], table.strides[0]):
        return None
    if not all(is_same(size, 1) or is_same(stride, 0) for size, stride in others):
        return None
    return next((at for at in range(int(table.shape[1])) if is_same(view.offset, at * table.strides[1])), None)
