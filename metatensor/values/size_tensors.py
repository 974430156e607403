"""Sizes that pass through a tensor, as in `torch.tensor([height - 4]) // 2`, come out as formulas again."""

from __future__ import annotations

import operator
from collections.abc import Callable

from ..core.checks import known
from ..core.dtypes import int64
from ..core.tape import Node, Value
from ..symbolic import Expr, Size

_MOST_ELEMENTS = 16
# How many calls deep a tensor is followed.
_MAX_DEPTH = 8
_ARITHMETIC: dict[str, Callable[[Size, Size], Size]] = {
    "add": operator.add,
    "sub": operator.sub,
    "rsub": lambda left, right: right - left,
    "mul": operator.mul,
}
_DIVISIONS: dict[str, Callable[[Size, Size], Size]] = {"floor_divide": operator.floordiv, "remainder": operator.mod}


def sizes_in(operand: object, depth: int = _MAX_DEPTH) -> list[Size] | None:
    """The elements of a short int64 vector or scalar, or None unless plain arithmetic made them from sizes."""
    if isinstance(operand, int | Expr):
        return [operand + 0]
    if not isinstance(operand, Value) or not depth or not operand.storage.known or len(operand.storage.history) != 1:
        return None
    (maker,) = operand.storage.history
    if maker.call.written or len(maker.outputs) != 1:
        return None
    read, written = _offsets(operand), _offsets(maker.outputs[0])
    if read is None or written is None or (made := _made_by(maker, len(written), depth - 1)) is None:
        return None
    by_offset = dict(zip(written, made))
    return [by_offset[each] for each in read] if by_offset.keys() >= set(read) else None


def _offsets(value: Value) -> list[int] | None:
    """Where the elements lie in the storage."""
    layout = value.layout
    if layout.dtype is not int64 or layout.ndim > 1 or layout.neg:
        return None
    count, step, start = layout.numel, layout.strides[0] if layout.ndim else 1, layout.offset
    if not (isinstance(count, int) and isinstance(step, int) and isinstance(start, int)) or count > _MOST_ELEMENTS:
        return None
    return [start + step * index for index in range(count)]


def _made_by(node: Node, count: int, depth: int) -> list[Size] | None:
    stem, arguments = node.call.operator.stem, node.arguments
    if stem == "full":
        return _broadcast(arguments["fill_value"], count, depth)
    if stem in ("clone", "_to_copy"):
        return sizes_in(node.inputs[0], depth)
    if stem in ("stack", "cat"):
        parts = [sizes_in(each, depth) for each in node.inputs]
        return None if None in parts else [size for part in parts for size in part or ()]
    if stem == "div" and arguments.get("rounding_mode") == "floor":
        stem = "floor_divide"
    function = _ARITHMETIC.get(stem) or _DIVISIONS.get(stem)
    if function is None or arguments.get("alpha", 1) != 1:
        return None
    left, right = (_broadcast(each, count, depth) for each in node.args[:2])
    if left is None or right is None or (stem in _DIVISIONS and not all(known(each > 0) for each in right)):
        return None
    return list(map(function, left, right))


def _broadcast(operand: object, count: int, depth: int) -> list[Size] | None:
    sizes = sizes_in(operand, depth)
    return sizes * count if sizes is not None and len(sizes) == 1 else sizes
