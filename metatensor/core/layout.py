"""All that a tensor is without its data."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from operator import is_
from typing import Any

from ..symbolic import Size, Symbol, all_of, bounds, extent, if_nonempty, product, symbols_of, where
from ..symbolic.term import intern
from .devices import Device
from .dtypes import DType, as_dtype

Shape = tuple[Size, ...]


class Layout:
    """Shape, strides and offset in elements, dtype and device. Equal layouts are one object.

    Strides may be negative. `conj` and `neg` mark a view whose elements read conjugated or negated.
    """

    __slots__ = ("__weakref__", "_span", "conj", "device", "dtype", "memo", "neg", "offset", "shape", "strides")

    shape: Shape
    strides: Shape
    offset: Size
    dtype: DType
    device: Device
    conj: bool
    neg: bool
    # The PyTorch front end keeps its function that makes a wrapper here.
    memo: Any
    _span: Size | None

    def __new__(
        cls,
        shape: Iterable[Size],
        strides: Iterable[Size],
        dtype: DType | str,
        device: Device,
        offset: Size = 0,
        conj: bool = False,
        neg: bool = False,
    ) -> Layout:
        # A name equals its DType, so a layout that kept one would be handed to every other rule too.
        fields = tuple(shape), tuple(strides), as_dtype(dtype), device, offset, conj, neg

        def build() -> Layout:
            made = object.__new__(cls)
            made.shape, made.strides, made.dtype, made.device, made.offset, made.conj, made.neg = fields
            made.memo = made._span = None
            return made

        return intern(fields, build)

    def __repr__(self) -> str:
        sizes = ", ".join(map(repr, self.shape))
        return f"{self.dtype}[{sizes}]" + ("" if self.device == "cpu" else f"@{self.device}")

    def __deepcopy__(self, memo: object) -> Layout:
        return self

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def numel(self) -> Size:
        """The number of elements."""
        return product(self.shape)

    @property
    def nbytes(self) -> Size:
        """The bytes of the elements, whatever the gaps or overlaps between them."""
        return self.numel * self.dtype.itemsize

    @property
    def symbols(self) -> frozenset[Symbol]:
        """The symbols in the shape, the strides and the offset."""
        return frozenset().union(*map(symbols_of, (*self.shape, *self.strides, self.offset)))

    @property
    def storage_bytes(self) -> Size:
        """The bytes that a storage needs to hold this layout, offset included."""
        if self._span is None:
            steps = [(size - 1) * if_nonempty(stride) for size, stride in zip(self.shape, self.strides)]
            reach = sum([step for step, stride in zip(steps, self.strides) if bounds(stride)[1] > 0], self.offset)
            elements = reach + 1
            if (elements == self.numel) is not True:
                elements = where(all_of([size > 0 for size in self.shape]), elements, 0)
            self._span = elements * self.dtype.itemsize
        return self._span

    def viewed(self, shape: Iterable[Size], strides: Iterable[Size], offset: Size | None = None) -> Layout:
        """Another layout over the same elements."""
        offset = self.offset if offset is None else offset
        return Layout(shape, strides, self.dtype, self.device, offset, self.conj, self.neg)

    def replace(self, **changes: Any) -> Layout:
        """This layout with other values for some fields, as in `layout.replace(dtype=float32)`."""
        fields = ("shape", "strides", "dtype", "device", "offset", "conj", "neg")
        return Layout(**{name: getattr(self, name) for name in fields} | changes)

    def map_sizes(self, rewrite: Callable[[Size], Size]) -> Layout:
        """This layout with `rewrite` applied to each size, each stride and the offset."""
        before = *self.shape, *self.strides, self.offset
        after = [*map(rewrite, before)]
        if all(map(is_, before, after)):
            return self
        return self.viewed(after[: self.ndim], after[self.ndim : -1], after[-1])


def dense_strides(shape: Sequence[Size], order: Iterable[int] | None = None) -> Shape:
    """Strides without gaps. `order` lists the axes from the outermost in memory to the innermost."""
    strides: list[Size] = [0] * len(shape)
    step: Size = 1
    for axis in reversed(range(len(shape)) if order is None else list(order)):
        strides[axis] = step
        step = step * extent(shape[axis])
    return tuple(strides)


def contiguous(shape: Iterable[Size], dtype: DType, device: Device) -> Layout:
    """A new tensor whose last axis is innermost."""
    shape = tuple(shape)
    return Layout(shape, dense_strides(shape), dtype, device)


def lies_within(layout: Layout, nbytes: Any) -> bool:
    """Whether a layout of plain numbers stays inside a storage."""
    shape: Any = layout.shape
    if any(size < 0 for size in shape) or 0 in shape:
        return bool(min(shape) == 0)
    first = layout.offset + sum((size - 1) * stride for size, stride in zip(shape, layout.strides) if stride < 0)
    return bool(first >= 0 and layout.storage_bytes <= nbytes)
