"""The shapes that a file declares: those of its inputs, and those that the walk is held against."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import onnx_ir as ir

from ..core.devices import CPU
from ..core.layout import Layout, contiguous
from ..runtime.errors import UnsupportedOpError
from ..runtime.foreign_text import printable
from ..symbolic import Assumptions, Dim, Size, SpecError, symbols_of
from ..symbolic.parsing import Reader
from ..tensor.tensor import MetaTensor
from .dtypes import code_of, dtype_of
from .elements import Elements

_NAME = re.compile(r"[^\W\d]\w*")
_NOT_IN_NAME = re.compile(r"\W+")


def declared_sizes(value: ir.Value) -> list[int | str | None] | None:
    """Each axis of a tensor as a number, as text, or as None if the file leaves it open. None without a shape."""
    if value.shape is None or not isinstance(value.type, ir.TensorType):
        return None
    sizes = [size if isinstance(size, int) else size.value for size in value.shape]
    return [None if size in ("", "?") or (isinstance(size, int) and size < 0) else size for size in sizes]


def _formula(text: str, size_named: Callable[[str], Size]) -> Size | None:
    """The size that text such as `2*height + 1` stands for, or None if it is no formula in known names."""
    try:
        reader = Reader(text, "size", size_named)
        size = reader.size()
    except (SpecError, KeyError):
        return None
    return None if reader.token else size


def _as_name(text: str) -> str:
    name = _NOT_IN_NAME.sub("_", printable(text)).strip("_")
    return name if name.isidentifier() else f"size_{name}"


def input_layout(value: ir.Value, size_named: Callable[[str], Size] = Dim) -> Layout | None:
    """The layout of an input, or None for one of strings. An axis without a name gets one, such as `pixels_2`."""
    name, sizes = str(value.name), declared_sizes(value)
    if sizes is None or value.dtype is None:
        is_tensor = value.type is None or isinstance(value.type, ir.TensorType)
        example = f"{printable(name)}{'' if is_tensor else '.0'}=float32[batch, 8]"
        raise SpecError(f"the file does not give the shape of the input {printable(name)}; give it as in '{example}'")
    shape: list[Size] = []
    for axis, size in enumerate(sizes):
        if isinstance(size, str):
            # A name such as `batch-size` is no subtraction.
            formula = (
                _formula(size, size_named) if re.search(r"[ *+/]", size) and _formula(size, Dim) is not None else None
            )
            shape.append(size_named(_as_name(size)) if formula is None else formula)
        else:
            shape.append(size_named(_as_name(f"{name}_{axis}")) if size is None else size)
    try:
        return contiguous(shape, dtype_of(value.dtype), CPU)
    except UnsupportedOpError:
        return None


class DeclaredShapes:
    """Reads declared shapes in one trace, where the inputs have given the file's names their sizes."""

    def __init__(self, inputs: Mapping[ir.Value, Any], assumptions: Assumptions) -> None:
        self._assumptions = assumptions
        self._sizes: dict[str, Size] = {}
        # If the user changed what the file fixes, its shapes are those of other inputs.
        self.are_stale = False
        for value, tensor in inputs.items():
            if isinstance(tensor, MetaTensor) and (sizes := declared_sizes(value)) is not None:
                self.are_stale |= len(sizes) != tensor.ndim or code_of(tensor.dtype) != value.dtype
                for size, given in zip(sizes, tensor.shape):
                    meant = self._sizes.setdefault(size, given) if isinstance(size, str) else size
                    self.are_stale |= meant is not None and (meant == given) is not True

    def sizes_of(self, value: ir.Value) -> list[Size | None] | None:
        """A declared shape, with None for each axis that the inputs' sizes do not give."""
        sizes = None if self.are_stale else declared_sizes(value)
        return None if sizes is None else [self._size(size) if isinstance(size, str) else size for size in sizes]

    def _size(self, text: str) -> Size | None:
        if text in self._sizes or _NAME.fullmatch(text):
            return self._sizes.get(text)
        return _formula(text, self._sizes.__getitem__)

    def learn(self, value: ir.Value, shape: Iterable[Size]) -> None:
        """Give the names in a declared shape these sizes, so that later shapes with the same names agree."""
        for text, size in zip(declared_sizes(value) or (), shape):
            if isinstance(text, str):
                self._sizes.setdefault(text, size)

    def contradiction(self, value: ir.Value, tensor: object) -> str | None:
        """Say how a tensor differs from its declaration at the sizes that the trace follows, if it does."""
        if self.are_stale or not isinstance(tensor, MetaTensor | Elements) or not isinstance(value.type, ir.TensorType):
            return None
        sizes = self.sizes_of(value)
        fits = sizes is None or (len(sizes) == tensor.ndim and not any(map(self._differ, sizes, tensor.shape)))
        if fits and value.dtype in (ir.DataType.UNDEFINED, code_of(tensor.dtype)):
            return None
        shown = ", ".join(
            "?" if size is None else printable(size) for size in declared_sizes(value) or ["..."] * (sizes is None)
        )
        declared = f"{value.type.dtype.numpy().name if value.type.dtype else '?'}[{shown}]"
        return f"{printable(value.name)} is declared as {declared}, but is {tensor.dtype}{list(tensor.shape)}"

    def _differ(self, declared: Size | None, actual: Size) -> bool:
        if declared is None or declared is actual or any(symbol.from_data for symbol in symbols_of(declared - actual)):
            return False
        return bool(self._assumptions.evaluate(declared - actual))
