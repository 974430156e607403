"""Tensors that say where rows are. Their values differ between a chunk and the whole, but what they pick does not.

`x[arange(n), labels]` is the simplest case. A mixture of experts is the hardest: it sorts all tokens by their expert,
multiplies each group by that expert's weight, and puts the tokens back.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ...core.dtypes import INDICES
from ...core.layout import Layout
from ...core.operators import Family, Returns
from ...core.tape import Node, Value
from ...symbolic import Size
from ...values.analysis import RangeAnalysis
from .placement import RowCount, Rows, is_same

# How far before a `sort` the source of its keys is looked for.
_LOOK_BACK = 64
_EXACT_DTYPES = ("int32", "int64", "float32", "float64")


@dataclass(frozen=True, eq=False)
class Positions:
    """Each element is the position of an element of its own row, on an axis of this size that is in this order."""

    size: Size
    order: Node | None
    # The tensor itself, if each of its elements gives the position of that same element.
    identity: Layout | None = None

    def point_into(self, rows: Rows) -> bool:
        return rows.lines_up_with(Rows(rows.axis, self.size, 1, self.order))


@dataclass(frozen=True, eq=False)
class Groups:
    """What a vector says of the keys that a call of `sort` has ordered. None of them is below `least`."""

    # "keys" for the sorted keys, "counts" for their histogram, and "ends" for where each of its bins ends.
    kind: str
    layout: Layout
    order: Node
    least: int


@dataclass(frozen=True, eq=False)
class Coordinates:
    """The result of `nonzero` for a mask with these rows. Only the column of their axis holds positions of rows."""

    layout: Layout
    mask: Rows


Meaning = Positions | Groups | Coordinates


class Seen(NamedTuple):
    """An operand, where it has its rows, and what its values mean."""

    value: Value
    rows: Rows | None
    meaning: Meaning | None


class Routed(NamedTuple):
    """A result of one of these steps. With a meaning other than "keys", its values are of no use but for routing."""

    rows: Rows | None
    meaning: Meaning | None


def has_plain_values(meaning: Meaning | None) -> bool:
    """Whether a chunk computes the same values for its rows as the whole does."""
    return meaning is None or (isinstance(meaning, Groups) and meaning.kind == "keys")


def family_of(node: Node) -> Family | None:
    """The operator's family, or None if it writes to a tensor that exists. Only an `index_put_` is followed then."""
    operator = node.call.operator
    is_in_place_put = operator.family is Family.INDEX_PUT and operator.returns is Returns.SELF
    return operator.family if operator.returns is Returns.NEW or is_in_place_put else None


def keeps_positions(node: Node) -> bool:
    """Whether the result consists of elements of the first operand, each still with its row."""
    return family_of(node) in _MOVES and node.outputs[0].dtype in INDICES


def route(nodes: Sequence[Node], step: int, seen: Sequence[Seen], count: RowCount) -> list[Routed] | None:
    """The results of a call that is a step of routing, or else None."""
    node = nodes[step]
    if family_of(node) is Family.SORT:
        return _sorted(node, seen[0], nodes[max(step - _LOOK_BACK, 0) : step])
    handler = _STEPS.get(family_of(node))
    routed = handler and handler(node, seen, count)
    return [routed] if routed else None


def _is_whole_vector(seen: Seen) -> bool:
    return seen.rows is not None and seen.value.layout.ndim == 1 and is_same(seen.rows.outer, 1)


def _groups(seen: Seen, kind: str) -> Groups | None:
    meaning = seen.meaning
    return (
        meaning if isinstance(meaning, Groups) and (meaning.kind, meaning.layout) == (kind, seen.value.layout) else None
    )


def _identity(seen: Seen) -> Positions | None:
    meaning = seen.meaning
    return meaning if isinstance(meaning, Positions) and meaning.identity is seen.value.layout else None


def _counted(node: Node, seen: Sequence[Seen], count: RowCount) -> Routed | None:
    arguments, result = node.call.arguments, node.outputs[0].layout
    rows = count.rows_in(result)
    is_plain = is_same(arguments.get("start", 0), 0) and is_same(arguments.get("step", 1), 1)
    if rows is None or not is_plain or result.dtype not in INDICES or arguments["end"] is not result.shape[0]:
        return None
    return Routed(rows, Positions(rows.size, None, result))


def _sorted(node: Node, keys: Seen, earlier: Sequence[Node]) -> list[Routed] | None:
    if keys.rows is None or not _is_whole_vector(keys):
        return None
    values, indices = (value.layout for value in node.outputs)
    if (shuffle := _identity(keys)) and shuffle.order is None and not node.call.argument("descending"):
        # Sorting a permutation gives its inverse.
        inverse = Positions(shuffle.size, keys.rows.order, indices)
        rows = keys.rows._replace(order=None)
        return [Routed(rows, Positions(shuffle.size, None)), Routed(rows, inverse)]
    if keys.rows.order is not None or keys.meaning is not None:
        return None
    rows, least = keys.rows._replace(order=node), RangeAnalysis(earlier).of(keys.value, node).low
    ascends = not node.call.argument("descending")
    groups = Groups("keys", values, node, least) if ascends and isinstance(least, int) else None
    return [Routed(rows, groups), Routed(rows, Positions(rows.size, None, indices))]


def _divided(node: Node, seen: Sequence[Seen], count: RowCount) -> Routed | None:
    """From a position in `[tokens * k]` to the token's."""
    if not seen:
        return None
    positions, divisor = seen[0].meaning, node.call.argument("other")
    rounds = node.call.arguments.get("rounding_mode", "floor") is not None
    if not isinstance(positions, Positions) or positions.order is not None or not rounds:
        return None
    if seen[0].rows is None or type(divisor) is not int or divisor < 1:
        return None
    per_row = count.quotient(positions.size, divisor * count.size)
    return None if per_row is None else Routed(seen[0].rows, Positions(per_row * count.size, None))


def _inverted(node: Node, seen: Sequence[Seen], count: RowCount) -> Routed | None:
    """`inverse[shuffle] = arange(n)`."""
    if len(seen) != 3 or node.call.argument("accumulate") or not all(map(_is_whole_vector, seen)):
        return None
    target, shuffle, counted = seen
    assert target.rows is not None and shuffle.rows is not None and counted.rows is not None
    first, second = _identity(shuffle), _identity(counted)
    if first is None or second is None or first.order or second.order or counted.rows.order:
        return None
    is_all = is_same(target.value.layout.nbytes, target.value.storage.nbytes) and first.point_into(target.rows)
    if not is_all or not is_same(second.size, first.size) or target.value.dtype not in INDICES:
        return None
    return Routed(target.rows, Positions(first.size, shuffle.rows.order, node.outputs[0].layout))


def _converted(node: Node, seen: Sequence[Seen], count: RowCount) -> Routed | None:
    result = node.outputs[0].layout
    groups = _groups(seen[0], "keys") or _groups(seen[0], "counts") or _groups(seen[0], "ends")
    if groups is None or result.dtype not in _EXACT_DTYPES:
        return None
    return Routed(seen[0].rows, replace(groups, layout=result))


def _binned(node: Node, seen: Sequence[Seen], count: RowCount) -> Routed | None:
    """A key below the first bin would not be counted, and would push other rows' tokens into the wrong groups."""
    keys, low, high = _groups(seen[0], "keys"), node.call.argument("min"), node.call.argument("max")
    result = node.outputs[0].layout
    if keys is None or count.is_in(result) or not (isinstance(low, int | float) and isinstance(high, int | float)):
        return None
    return Routed(None, replace(keys, kind="counts", layout=result)) if low <= keys.least and low < high else None


def _accumulated(node: Node, seen: Sequence[Seen], count: RowCount) -> Routed | None:
    counts, result = _groups(seen[0], "counts"), node.outputs[0].layout
    if counts is None or result.dtype not in _EXACT_DTYPES:
        return None
    return Routed(None, replace(counts, kind="ends", layout=result))


def _multiplied_by_group(node: Node, seen: Sequence[Seen], count: RowCount) -> Routed | None:
    if len(seen) != 3:
        return None
    tokens, weights, ends = seen[0], seen[1], _groups(seen[2], "ends")
    if ends is None or tokens.rows is None or weights.rows is not None or tokens.rows.order is not ends.order:
        return None
    is_ragged = (tokens.value.layout.ndim, weights.value.layout.ndim, tokens.rows.axis) == (2, 3, 0)
    has_values = has_plain_values(tokens.meaning) and has_plain_values(weights.meaning)
    return Routed(tokens.rows, None) if is_ragged and has_values else None


_MOVES = (Family.CLONE, Family.CONVERSION, Family.GATHER, Family.INDEX)
_STEPS: dict[Family | None, Callable[[Node, Sequence[Seen], RowCount], Routed | None]] = {
    Family.RANGE: _counted,
    Family.DIVISION: _divided,
    Family.INDEX_PUT: _inverted,
    Family.CONVERSION: _converted,
    Family.HISTOGRAM: _binned,
    Family.RUNNING_SUM: _accumulated,
    Family.GROUPED_PRODUCT: _multiplied_by_group,
}
