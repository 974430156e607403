"""Questions about strides, and the strides that eager PyTorch gives to new tensors.

Where the answer differs at size 0 or 1, these functions take the general side as a layout choice.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import cmp_to_key

from ..runtime.errors import ArgumentError
from ..symbolic import Size, Truth, all_of, any_of, bounds, if_nonempty, substitute, symbols_of
from .checks import branch, choose, known, require
from .dtypes import DType
from .layout import Layout, Shape, dense_strides

CONTIGUOUS, PRESERVE = "contiguous_format", "preserve_format"
CHANNELS_LAST, CHANNELS_LAST_3D = "channels_last", "channels_last_3d"
_CHANNELS_LAST_RANKS = {CHANNELS_LAST: 4, CHANNELS_LAST_3D: 5}
# Stands in for "a typical size" where two strides have no fixed order.
_TYPICAL_SIZE = 1 << 16


def is_empty(layout: Layout) -> bool:
    """Whether the tensor has no elements. A size that may be 0 is taken not to be."""
    return choose(any_of([size == 0 for size in layout.shape]), False)


def strides_equal(left: Size, right: Size) -> Truth:
    """Whether two strides or sizes are equal, given that their tensors have elements."""
    if isinstance(left, int) and isinstance(right, int):
        return left == right
    return if_nonempty(left) == if_nonempty(right)


def compare_sizes(left: Size, right: Size) -> int:
    """Return -1, 0 or 1 as `left` is smaller than `right`, equal or larger in the general case."""
    if not (isinstance(left, int) and isinstance(right, int)):
        left, right = if_nonempty(left), if_nonempty(right)
    gap = left - right
    if isinstance(gap, int):
        return max(-1, min(gap, 1))
    if known(gap >= 0):
        return 0 if known(gap <= 0) else 1
    if known(gap <= 0):
        return -1
    typical = substitute(gap, {symbol.name: _TYPICAL_SIZE for symbol in symbols_of(gap)})
    return 1 if choose(gap > 0, typical > 0) else -1


def format_order(ndim: int, memory_format: str | None) -> Sequence[int]:
    """The axes of a memory format, from the outermost to the innermost."""
    if memory_format in (None, CONTIGUOUS):
        return range(ndim)
    require(memory_format in _CHANNELS_LAST_RANKS, "cannot lay out as {}", memory_format, error=ArgumentError)
    rank = _CHANNELS_LAST_RANKS[str(memory_format)]
    require(ndim == rank, "{} needs {} axes, not {}", memory_format, rank, ndim, error=ArgumentError)
    return (0, *range(2, ndim), 1)


def _is_packed(layout: Layout, innermost_first: Iterable[int]) -> bool:
    return choose(_packing(layout, innermost_first), False)


def _packing(layout: Layout, innermost_first: Iterable[int]) -> Truth:
    expected: Size = 1
    conditions = []
    for axis in innermost_first:
        size = layout.shape[axis]
        fits = strides_equal(layout.strides[axis], expected)
        if fits is not True:
            conditions.append(any_of([size == 1, fits]))
        expected = expected * size
    return not conditions or all_of(conditions)


def is_contiguous(layout: Layout, memory_format: str | None = None) -> bool:
    """Whether the layout is contiguous in the general case. As in PyTorch, axes of size 1 may have any stride."""
    if memory_format in _CHANNELS_LAST_RANKS:
        has_rank = layout.ndim == _CHANNELS_LAST_RANKS[str(memory_format)]
        return has_rank and _is_packed(layout, reversed(format_order(layout.ndim, memory_format)))
    return _is_packed(layout, reversed(range(layout.ndim))) or is_empty(layout)


def is_contiguous_exactly(layout: Layout, memory_format: str | None = None) -> bool:
    """Whether the layout is contiguous, with a branch at sizes 0 and 1, since a model may act on the answer."""
    if memory_format in _CHANNELS_LAST_RANKS:
        if layout.ndim != _CHANNELS_LAST_RANKS[str(memory_format)]:
            return False
        return branch(_packing(layout, reversed(format_order(layout.ndim, memory_format))), prefer=False)
    by_rows = _packing(layout, reversed(range(layout.ndim)))
    return branch(any_of([by_rows, *[size == 0 for size in layout.shape]]), prefer=False)


def is_dense(layout: Layout) -> bool:
    """Whether the elements fill their span of storage once each, in any order of axes."""
    if _is_packed(layout, reversed(range(layout.ndim))):
        return True
    by_stride = cmp_to_key(compare_sizes)
    axes = [axis for axis, size in enumerate(layout.shape) if not known(size == 1)]
    return _is_packed(layout, sorted(axes, key=lambda axis: by_stride(layout.strides[axis]))) or is_empty(layout)


def suggest_format(layout: Layout) -> str:
    """Pick a memory format: channels-last if the strides rise in that order, gaps or not, and else contiguous."""
    if layout.ndim not in (4, 5) or known(layout.strides[1] == 0):
        return CONTIGUOUS
    shape, strides = layout.shape, layout.strides
    floor = strides[1]
    for axis in (1, *range(layout.ndim - 1, 1, -1), 0):
        if known(shape[axis] == 0) or compare_sizes(strides[axis], floor) < 0:
            return CONTIGUOUS
        if axis == 0 and compare_sizes(floor, strides[1]) == 0:
            return CONTIGUOUS
        floor = strides[axis] * shape[axis]
    return CHANNELS_LAST if layout.ndim == 4 else CHANNELS_LAST_3D


def memory_order(shape: Sequence[Size], operand_strides: Sequence[Sequence[Size]]) -> list[int]:
    """The axes from outermost to innermost, as the first operand with an opinion has them."""
    operand_strides = [[-step if bounds(step)[1] < 0 else step for step in strides] for strides in operand_strides]

    def verdict(inner: int, outer: int) -> int:
        for strides in operand_strides:
            if known(strides[inner] == 0) or known(strides[outer] == 0):
                continue
            order = compare_sizes(strides[inner], strides[outer])
            if order or compare_sizes(shape[inner], shape[outer]) > 0:
                return order or 1
        return 0

    return _insertion_sorted(list(reversed(range(len(shape)))), verdict)[::-1]


def _insertion_sorted(axes: list[int], verdict: Callable[[int, int], int]) -> list[int]:
    """Sort axes by insertion, as eager does. The comparison is no total order, so the algorithm matters."""
    for start in range(1, len(axes)):
        position = start
        for earlier in reversed(range(start)):
            order = verdict(axes[earlier], axes[position])
            if order < 0:
                break
            if order > 0:
                axes[earlier], axes[position] = axes[position], axes[earlier]
                position = earlier
    return axes


def broadcast_strides(layout: Layout, shape: Sequence[Size]) -> Shape:
    """The strides of `layout` read at a shape that it broadcasts to."""
    missing = len(shape) - layout.ndim
    pairs = zip(layout.shape, layout.strides, shape[missing:])
    own = [0 if known(size == 1) and not known(target == 1) else stride for size, stride, target in pairs]
    return (*[0] * missing, *own)


def elementwise_strides(shape: Shape, operands: Sequence[Layout]) -> Shape:
    """The strides of a pointwise result. A Python scalar counts as a 0-d operand."""
    if len(shape) < 2:
        return (1,) * len(shape)
    if all(operand.ndim == len(shape) and all(map(_same, operand.shape, shape)) for operand in operands):
        for memory_format in CONTIGUOUS, CHANNELS_LAST:
            if all(is_contiguous(operand, memory_format) for operand in operands):
                return dense_strides(shape, format_order(len(shape), memory_format))
        first = operands[0]
        if all(all(map(_same, operand.strides, first.strides)) for operand in operands) and is_dense(first):
            return first.strides
    strides: list[Size] = [0] * len(shape)
    order = memory_order(shape, [broadcast_strides(operand, shape) for operand in operands])
    if order == sorted(order) or not any(known(size == 0) for size in shape):
        return dense_strides(shape, order)
    step: Size = 1
    for axis in reversed(order):
        strides[axis], step = step, step * shape[axis]
    return tuple(strides)


def _same(left: Size, right: Size) -> bool:
    return left is right or known(left == right)


def like(layout: Layout, dtype: str | None = None, memory_format: str | None = PRESERVE) -> Layout:
    """A new tensor of the same shape, as `empty_like` lays it out: by default, with the same order of axes."""
    shape = layout.shape
    if memory_format not in (None, PRESERVE):
        strides = dense_strides(shape, format_order(layout.ndim, memory_format))
    elif is_dense(layout):
        strides = layout.strides
    else:
        strides = dense_strides(shape, memory_order(shape, [layout.strides]))
    return Layout(shape, strides, dtype or layout.dtype, layout.device)


def self_overlaps(layout: Layout) -> Truth:
    """The condition under which eager refuses to write to the layout: an axis longer than 1 has stride 0."""
    repeats = [size > 1 for size, stride in zip(layout.shape, layout.strides) if known(stride == 0)]
    return all_of([any_of(repeats), *[size > 0 for size in layout.shape]]) if repeats else False


def fresh(model: Layout, shape: Iterable[Size], dtype: str | None = None, memory_format: str | None = None) -> Layout:
    """A new tensor of any shape on the device of `model`. By default it is contiguous and has the model's dtype."""
    shape = tuple(shape)
    strides = dense_strides(shape, format_order(len(shape), memory_format))
    return Layout(shape, strides, dtype or model.dtype, model.device)


def packed(layout: Layout, dtype: DType | None = None) -> Layout:
    """A new contiguous tensor of the same shape."""
    return fresh(layout, layout.shape, dtype)
