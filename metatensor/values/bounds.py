"""The least and the most that a tensor's elements can be, whatever the data are.

An `argmax` lies below the size of its axis, and `x | True` is true. So a number that is read from such a tensor gets a
range, and a branch on it may need no guess: that is how `generate` ends at its last token.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..core.checks import known
from ..core.dataflow import written_storages
from ..core.dtypes import BOOL, INTEGER
from ..core.operands import axis_of, size_at
from ..core.operators import Returns
from ..core.tape import Node, Value
from ..symbolic import Cond, Expr, Size, bounds, maximum, minimum

# How many calls back the last write to a tensor is looked for, and how many writers deep.
_LOOK_BACK = 256
_MAX_DEPTH = 24


@dataclass(frozen=True)
class Interval:
    """Both ends belong to it. None stands for no limit."""

    low: Size | None = None
    high: Size | None = None

    @property
    def constant(self) -> int | None:
        """The only number in it, if there is just one."""
        return self.low if isinstance(self.low, int) and isinstance(self.high, int) and self.low == self.high else None


_UNLIMITED, _EITHER, _TRUE, _FALSE = Interval(), Interval(0, 1), Interval(1, 1), Interval(0, 0)


def interval_of(value: Value, tape: Sequence[Node]) -> Interval:
    """For a bool or an integer tensor, as it is at the end of the tape."""
    return _Search(tape).of(value, len(tape), _MAX_DEPTH)


def longest_result(node: Node, tape: Sequence[Node]) -> Size | None:
    """The most bins or distinct values that the last call of the tape can give, going by its operand's elements."""
    stem = node.call.operator.stem
    if stem not in ("bincount", "_unique", "_unique2", "_numpy_unique"):
        return None
    elements = interval_of(node.inputs[0], tape)
    if elements.low is None or elements.high is None:
        return None
    if stem == "bincount":
        return maximum(elements.high + 1, node.arguments["minlength"])
    return maximum(elements.high - elements.low + 1, 1)


class _Search:
    def __init__(self, tape: Sequence[Node]) -> None:
        self._tape = tape
        self._found: dict[tuple[Value, int], Interval] = {}

    def of(self, operand: object, before: int, depth: int) -> Interval:
        if isinstance(operand, Cond):
            return _TRUE if known(operand) else _FALSE if known(~operand) else _EITHER
        if isinstance(operand, int | Expr):
            return Interval(operand + 0, operand + 0)
        if not isinstance(operand, Value) or operand.dtype.category > INTEGER:
            return _UNLIMITED
        if (operand, before) not in self._found:
            self._found[operand, before] = _within_dtype(self._written(operand, before, depth), operand)
        return self._found[operand, before]

    def _written(self, value: Value, before: int, depth: int) -> Interval:
        for position in reversed(range(max(before - _LOOK_BACK, 0), before) if depth else ()):
            node = self._tape[position]
            if node.call.operator.returns is Returns.VIEW or value.storage not in written_storages(node):
                continue
            index = next((i for i, each in enumerate(node.outputs) if each.storage is value.storage), None)
            rule = _RULES.get(node.call.operator.stem)
            if index is None or rule is None or node.outputs[index].dtype is not value.dtype:
                break
            # A write through a view leaves the other elements as they were.
            if node.call.written and (node.outputs[index].layout.nbytes == value.storage.nbytes) is not True:
                break
            return rule(node, index, lambda operand, position=position: self.of(operand, position, depth - 1))  # type: ignore[misc]
        return _UNLIMITED


def _within_dtype(found: Interval, value: Value) -> Interval:
    if value.dtype.category == BOOL:
        if found.constant is not None:
            return _TRUE if found.constant else _FALSE
        return _TRUE if found.low is not None and known(found.low >= 1) else _EITHER
    if value.dtype.itemsize >= 4 and value.dtype.is_signed:
        return found
    # Narrow and unsigned types wrap around.
    most = 2 ** (8 * value.dtype.itemsize - value.dtype.is_signed) - 1
    fits = found.low is not None and found.high is not None and known(found.low >= 0) and known(found.high <= most)
    return found if fits else _UNLIMITED


# Gets the call, the position of the result that is asked about, and a function that gives an operand's interval.
Operands = Callable[[object], Interval]
Rule = Callable[[Node, int, Operands], Interval]


def _pair(node: Node, of: Operands) -> tuple[Interval, Interval]:
    left, right, *_ = node.args
    return of(left), of(right)


def _combined(left: Size | None, right: Size | None, operation: Callable[[Size, Size], Size]) -> Size | None:
    return None if left is None or right is None else operation(left, right)


def _same(node: Node, index: int, of: Operands) -> Interval:
    return of(node.inputs[0])


def _filled(node: Node, index: int, of: Operands) -> Interval:
    arguments = node.arguments
    return of(arguments.get("fill_value", arguments.get("value")))


def _index_along(node: Node) -> Interval:
    layout, dim = node.inputs[0].layout, node.arguments.get("dim")
    return Interval(0, (layout.numel if dim is None else size_at(layout, axis_of(dim, layout.ndim))) - 1)


def _selected(node: Node, index: int, of: Operands) -> Interval:
    """Some of the elements, and perhaps their positions as a second result."""
    if len(node.inputs) > 1:
        return _UNLIMITED
    return _index_along(node) if index else of(node.inputs[0])


def _add(node: Node, index: int, of: Operands) -> Interval:
    if node.arguments.get("alpha", 1) != 1:
        return _UNLIMITED
    left, right = _pair(node, of)
    if node.call.operator.stem == "sub":
        right = Interval(_combined(0, right.high, _minus), _combined(0, right.low, _minus))
    return Interval(_combined(left.low, right.low, _plus), _combined(left.high, right.high, _plus))


def _plus(left: Size, right: Size) -> Size:
    return left + right


def _minus(left: Size, right: Size) -> Size:
    return left - right


def _sum(node: Node, index: int, of: Operands) -> Interval:
    each, count = of(node.inputs[0]), node.inputs[0].layout.numel
    if each.low is None or not known(each.low >= 0):
        return _UNLIMITED
    if node.call.operator.stem == "sum" and known(node.outputs[0].layout.numel > 0):
        count = count // node.outputs[0].layout.numel
    return Interval(0, None if each.high is None else each.high * count)


def _clamp(node: Node, index: int, of: Operands) -> Interval:
    found, arguments = of(node.inputs[0]), node.arguments
    low, high = found.low, found.high
    limit = arguments.get("limit", arguments.get("other"))
    least = arguments.get("min", limit if node.call.operator.stem == "clamp_min" else None)
    most = arguments.get("max", limit if node.call.operator.stem == "clamp_max" else None)
    if not all(isinstance(each, int | Expr | None) for each in (least, most)) or (least is None and most is None):
        return _UNLIMITED
    if least is not None:
        low, high = least if low is None else maximum(low, least), _combined(high, least, maximum)
    if most is not None:
        low, high = _combined(low, most, minimum), most if high is None else minimum(high, most)
    return Interval(low, high)


def _is_flag(interval: Interval) -> bool:
    low, high = interval.low, interval.high
    return low is not None and high is not None and bounds(low)[0] >= 0 and bounds(high)[1] <= 1


def _and(node: Node, index: int, of: Operands) -> Interval:
    left, right = _pair(node, of)
    if 0 in (left.constant, right.constant):
        return _FALSE
    if left.constant == right.constant == 1:
        return _TRUE
    return _EITHER if _is_flag(left) and _is_flag(right) else _UNLIMITED


def _product(node: Node, index: int, of: Operands) -> Interval:
    left, right = _pair(node, of)
    if 0 in (left.constant, right.constant):
        return _FALSE
    if left.low is None or right.low is None or not (known(left.low >= 0) and known(right.low >= 0)):
        return _UNLIMITED
    return Interval(left.low * right.low, _combined(left.high, right.high, operator.mul))


def _or(node: Node, index: int, of: Operands) -> Interval:
    left, right = _pair(node, of)
    if node.outputs[0].dtype.category == BOOL and 1 in (left.constant, right.constant):
        return _TRUE
    return _FALSE if left.constant == right.constant == 0 else _UNLIMITED


def _not(node: Node, index: int, of: Operands) -> Interval:
    constant = of(node.inputs[0]).constant
    is_logical = node.outputs[0].dtype.category == BOOL
    return of(not constant) if is_logical and constant is not None else _UNLIMITED


def _all_or_any(node: Node, index: int, of: Operands) -> Interval:
    constant = of(node.inputs[0]).constant
    return of(bool(constant)) if constant is not None and known(node.inputs[0].layout.numel > 0) else _UNLIMITED


def _is_below(left: Interval, right: Interval) -> bool:
    return left.high is not None and right.low is not None and known(left.high < right.low)


def _compared(node: Node, index: int, of: Operands) -> Interval:
    stem, (left, right) = node.call.operator.stem, _pair(node, of)
    if _is_below(left, right):
        return of(stem in ("lt", "le", "ne"))
    if _is_below(right, left):
        return of(stem in ("gt", "ge", "ne"))
    if left.constant is not None and left.constant == right.constant:
        return of(stem in ("eq", "le", "ge"))
    return _UNLIMITED


def drawn_range(node: Node) -> tuple[object, object]:
    """The least that a call of `randint` draws, and what all its numbers lie below."""
    *ends, _ = node.call.args
    low, high = [0, *ends][-2:]
    return low, high


def _random_integers(node: Node, index: int, of: Operands) -> Interval:
    low, high = drawn_range(node)
    return Interval(low, high - 1) if isinstance(low, int | Expr) and isinstance(high, int | Expr) else _UNLIMITED


def _count(node: Node, index: int, of: Operands) -> Interval:
    return Interval(0, node.inputs[0].layout.numel)


def _positions(node: Node, index: int, of: Operands) -> Interval:
    return Interval(0, maximum(*node.inputs[0].shape, 1) - 1)


_SAME = "_local_scalar_dense clone _to_copy lift_fresh_copy amax amin index index_select gather masked_select repeat"
_RULES: dict[str, Rule] = {
    **dict.fromkeys(_SAME.split(), _same),
    **dict.fromkeys(["full", "full_like", "new_full", "fill", "scalar_tensor"], _filled),
    **dict.fromkeys(["zeros", "zeros_like", "new_zeros", "zero"], lambda *_: _FALSE),
    **dict.fromkeys(["ones", "ones_like", "new_ones"], lambda *_: _TRUE),
    **dict.fromkeys(["argmax", "argmin"], lambda node, *_: _index_along(node)),
    **dict.fromkeys(["max", "min", "topk", "sort", "median", "mode", "kthvalue"], _selected),
    **dict.fromkeys(["add", "sub"], _add),
    **dict.fromkeys(["sum", "cumsum"], _sum),
    **dict.fromkeys(["clamp", "clamp_min", "clamp_max"], _clamp),
    **dict.fromkeys(["bitwise_and", "logical_and"], _and),
    **dict.fromkeys(["bitwise_or", "logical_or"], _or),
    **dict.fromkeys(["bitwise_not", "logical_not"], _not),
    **dict.fromkeys(["all", "any", "is_nonzero", "_is_all_true"], _all_or_any),
    **dict.fromkeys(["eq", "ne", "lt", "le", "gt", "ge"], _compared),
    **dict.fromkeys(["bincount", "count_nonzero"], _count),
    "mul": _product,
    "randint": _random_integers,
    "nonzero": _positions,
}
