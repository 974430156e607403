"""What a jaxtyping annotation, such as `Float[Tensor, "batch 8"]`, demands of a tensor."""

from __future__ import annotations

import typing
from collections.abc import Iterator
from contextlib import suppress
from types import UnionType
from typing import Any

from ...core.dtypes import DType, as_dtype
from ...core.layout import Layout, Shape
from ...core.tape import has_handle
from ...symbolic import Size, SpecError, Truth, all_of, any_of
from ...symbolic.parsing import Reader

_PREFERRED = ("float32", "int64", "complex64", "bool")


def is_array(annotation: Any) -> bool:
    return hasattr(annotation, "dim_str") and hasattr(annotation, "dtypes")


def dtypes_of(annotation: Any) -> list[DType]:
    """The dtypes that an annotation allows, the most usual first."""
    names = annotation.dtypes if isinstance(annotation.dtypes, tuple | list) else _PREFERRED
    found = []
    for name in sorted(map(str, names), key=lambda name: (*_PREFERRED, name).index(name)):
        with suppress(SpecError):
            found.append(as_dtype(name))
    return found


def admits_dtype(annotation: Any, layout: Layout) -> bool:
    return not isinstance(annotation.dtypes, tuple | list) or layout.dtype in dtypes_of(annotation)


def axes_of(annotation: Any) -> list[str]:
    """An annotation's axes, without the names that only document one, as in `rows=4`."""
    return [axis.rpartition("=")[2].replace("?", "") for axis in annotation.dim_str.split()]


def annotated_layouts(annotation: Any, item: object) -> Iterator[tuple[Any, Layout]]:
    """The tensors in `item`, each with its part of the annotation."""
    origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
    if is_array(annotation) and has_handle(item):
        yield annotation, item._handle.value.layout
    elif origin in (typing.Union, UnionType):
        present = [part for part in parts if part is not type(None)]
        if len(present) == 1:
            yield from annotated_layouts(present[0], item)
    elif origin in (tuple, list) and parts and isinstance(item, tuple | list):
        is_repeated = origin is list or parts[-1] is Ellipsis
        for part, member in zip(parts[:1] * len(item) if is_repeated else parts, item):
            yield from annotated_layouts(part, member)


class AxisNames:
    """The axes of one call. Each name takes the size that it first meets."""

    def __init__(self) -> None:
        self._sizes: dict[str, Size] = {}
        self._runs: dict[str, Shape] = {}

    def demands(self, annotation: Any, layout: Layout) -> Truth:
        """The condition under which the tensor has the annotated shape."""
        axes, shape = axes_of(annotation), list(layout.shape)
        demands: list[Truth] = []
        start = next((index for index, axis in enumerate(axes) if axis.lstrip("#").startswith(("*", "..."))), None)
        if start is not None and len(shape) >= len(axes) - 1:
            end = start + len(shape) - len(axes) + 1
            demands.append(self._of_run(axes.pop(start), tuple(shape[start:end])))
            del shape[start:end]
        if len(axes) != len(shape):
            return False
        return all_of([*demands, *map(self._of_axis, axes, shape)])

    def _of_run(self, axis: str, shape: Shape) -> Truth:
        """The condition that `shape` matches a variadic axis. One that may broadcast is not judged."""
        if axis == "..." or "#" in axis or axis.lstrip("*").startswith("_"):
            return True
        wanted = self._runs.setdefault(axis, shape)
        return len(wanted) == len(shape) and all_of(one == other for one, other in zip(wanted, shape))

    def _of_axis(self, axis: str, size: Size) -> Truth:
        name, may_broadcast = axis.lstrip("#"), axis.startswith("#")
        if name.startswith("_") or (may_broadcast and (size == 1) is True):
            return True
        if name.isidentifier():
            wanted = self._sizes.setdefault(name, size)
        else:
            try:
                wanted = Reader(name, "annotation", self._sizes.__getitem__).size()
            except (KeyError, SpecError):
                # A formula in an argument, as `{width}` is, or in a name that no tensor has given a size yet.
                return True
        return any_of([size == wanted, may_broadcast and size == 1])
