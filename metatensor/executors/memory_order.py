"""What can be said of a layout for all sizes at once, from the form of its formulas and without any assumption."""

from __future__ import annotations

from functools import lru_cache

from ..core.layout import Layout
from ..core.tape import Value
from ..symbolic import Size, extent


def is_same(first: Size, second: Size) -> bool:
    return (first == second) is True


def has_same_shape(first: Layout, second: Layout) -> bool:
    return first.ndim == second.ndim and all(map(is_same, first.shape, second.shape))


@lru_cache(1024)
def memory_order(layout: Layout) -> tuple[int, ...] | None:
    """The axes from the outermost in memory to the innermost, those of size 1 first. None unless it is dense."""
    units = [axis for axis, size in enumerate(layout.shape) if is_same(size, 1)]
    waiting = [axis for axis in reversed(range(layout.ndim)) if axis not in units]
    order: list[int] = []
    # A stride is a product of sizes, or of sizes that count as 1 where they are 0.
    plain: Size = 1
    raised: Size = 1
    while waiting:
        fitting = [axis for axis in waiting if any(is_same(layout.strides[axis], step) for step in (plain, raised))]
        if not fitting:
            return None
        axis = fitting[0]
        waiting.remove(axis)
        order.insert(0, axis)
        plain, raised = plain * layout.shape[axis], raised * extent(layout.shape[axis])
    return (*units, *order)


def fills_storage(value: Value) -> bool:
    """Whether a tensor's elements are all of its storage, once each."""
    layout = value.layout
    if memory_order(layout) is None or not is_same(layout.offset, 0) or layout.conj or layout.neg:
        return False
    return is_same(layout.storage_bytes, value.storage.nbytes) or is_same(layout.nbytes, value.storage.nbytes)
