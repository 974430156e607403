"""Transfer functions, which rules declare as their trait `values`: the ranges of results from those of operands.

Each names the parameters of its rule that it reads. A tensor comes as a `ValueRange`, and `result` as a layout.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

from ..core.checks import known
from ..core.layout import Layout
from ..symbolic import Size, maximum, minimum, product, total, where
from .ranges import (
    EITHER,
    FEW_ELEMENTS,
    UNKNOWN,
    ValueRange,
    at_positions,
    has_positions,
    hull,
    pieces_along,
    position,
    range_of,
    tightened,
    truth,
)

Binary = Callable[[Size, Size], Size]


def _applied(function: Binary, left: Size | None, right: Size | None) -> Size | None:
    """The function of two ends or formulas, or None if either is unknown."""
    return None if left is None or right is None else function(left, right)


def _rising(function: Binary, left: ValueRange, right: ValueRange) -> ValueRange:
    """For a function that rises with both operands. It attains its ends if all elements of the two meet."""
    return ValueRange(
        _applied(function, left.low, right.low),
        _applied(function, left.high, right.high),
        left.attained and right.attained and left.varies_with.isdisjoint(right.varies_with),
        _applied(function, left.formula, right.formula),
        varies_with=left.varies_with | right.varies_with,
    )


def _at_corners(function: Binary, left: ValueRange, right: ValueRange) -> ValueRange:
    """For a function that is monotonic in each operand while the other stays fixed."""
    corners = [
        _applied(function, first, second) for first in (left.low, left.high) for second in (right.low, right.high)
    ]
    ends = hull([ValueRange(corner, corner) for corner in corners])
    return replace(_rising(function, left, right), low=ends.low, high=ends.high)


def filled(value: object = 0, fill_value: object = None) -> ValueRange:
    """The one number that `zeros`, `full` or `fill_` puts everywhere."""
    return range_of(value if fill_value is None else fill_value)


def ones() -> ValueRange:
    """The number 1 everywhere."""
    return range_of(1)


def counted(start: object = 0, step: object = 1) -> ValueRange:
    """The formula of `arange`: `start + step * position`."""
    first, stride = range_of(start).formula, range_of(step).formula
    return UNKNOWN if first is None or stride is None else ValueRange(formula=first + stride * position(-1))


def between(start: object, end: object) -> ValueRange:
    """Numbers from one end to the other, as in `linspace`."""
    return hull([range_of(start), range_of(end)])


def identity_matrix() -> ValueRange:
    """1 on the diagonal, and 0 elsewhere."""
    return ValueRange(0, 1, formula=where(position(-2) == position(-1), 1, 0))


def in_matrix(row: Size, col: Size) -> ValueRange:
    """Rows and columns of a matrix, as in `triu_indices`."""
    return ValueRange(0, maximum(row, col, 1) - 1)


def drawn(arguments: Sequence[Any]) -> ValueRange:
    """For `randint`. A model that fails whenever an end is drawn has a fault, so both count as attained."""
    low, stop = (range_of(end).formula for end in (0, *arguments[:-1])[-2:])
    if low is None or stop is None:
        return UNKNOWN
    return ValueRange(low, stop - 1, True, assumptions=frozenset(["`randint` may draw either end of its range"]))


def permutation(n: Size) -> ValueRange:
    """Each number from 0 to `n - 1`, in any order."""
    return ValueRange(0, n - 1, attained=True)


def same(input: ValueRange) -> ValueRange:
    """Each element stays where it is. Rounding counts too, since it leaves whole numbers as they are."""
    return input


def rearranged(input: ValueRange, src: ValueRange | None = None) -> ValueRange:
    """All the elements, in other places."""
    return replace(src or input, formula=None)


def flipped(input: ValueRange, dims: Sequence[int]) -> ValueRange:
    """The same elements, with the positions along some axes counted from the other end."""
    axes = [_from_end(dim, input) for dim in dims if input.shape]
    mirrored = {axis: input.shape[axis] - 1 - position(axis) for axis in axes}
    return replace(input, formula=None if input.formula is None else at_positions(input.formula, mirrored))


def _from_end(dim: int, input: ValueRange) -> int:
    return dim % len(input.shape) - len(input.shape)


def _folded(function: Binary, input: ValueRange, dim: int | Sequence[int] | None, keeps_axes: bool) -> Size | None:
    """The formula of a reduction over a few elements, such as those of `torch.tensor(x.shape)`."""
    if input.formula is None or not input.shape:
        return input.formula
    listed = [dim] if isinstance(dim, int) else dim or range(len(input.shape))
    gone = sorted(_from_end(axis, input) for axis in listed)
    count = product(input.shape[axis] for axis in gone)
    if not isinstance(count, int) or not 0 < count <= FEW_ELEMENTS:
        return None
    kept = [axis for axis in range(-len(input.shape), 0) if keeps_axes or axis not in gone]
    moved = {axis: position(place) for place, axis in enumerate(kept, -len(kept))}
    points = itertools.product(*[range(int(input.shape[axis])) for axis in gone])
    return reduce(function, [at_positions(input.formula, moved | dict(zip(gone, point))) for point in points])


def multiplied_along(input: ValueRange, dim: int | None, result: Layout) -> ValueRange:
    """A product over `dim`, which is followed only for a few integers."""
    return (
        UNKNOWN
        if result.dtype != "int64"
        else ValueRange(formula=_folded(operator.mul, input, dim, result.ndim == len(input.shape)))
    )


@dataclass(frozen=True)
class Extremum:
    """The transfer function of `amax` or `amin`, with `maximum` or `minimum`."""

    function: Binary

    def __call__(self, input: ValueRange, result: Layout, dim: Sequence[int] | None = None) -> ValueRange:
        return replace(selected(input), formula=_folded(self.function, input, dim, result.ndim == len(input.shape)))


def padded_at_ends(input: ValueRange, pad: Sequence[Size], value: object = 0) -> ValueRange:
    """`constant_pad_nd`. The elements keep their formula if only the last axis is padded."""
    found, filling = padded(input, value), range_of(value).formula
    if input.formula is None or filling is None or len(pad) != 2:
        return found
    index = position(-1) - pad[0]
    inside = where(index < input.shape[-1], at_positions(input.formula, {-1: index}), filling)
    return replace(found, formula=where(index >= 0, inside, filling))


def selected(input: ValueRange) -> ValueRange:
    """Some of the elements."""
    return ValueRange(input.low, input.high)


def padded(input: ValueRange, value: object = 0) -> ValueRange:
    """Some of the elements, and a number."""
    return hull([input, range_of(value)])


def _length(input: ValueRange, dim: int | Sequence[int] | None) -> Size:
    """How many elements a reduction over `dim` combines."""
    axes = [dim] if isinstance(dim, int) else dim
    return product([input.shape[axis] for axis in axes] if axes and input.shape else input.shape)


def index_along(input: ValueRange, dim: int | None = None) -> ValueRange:
    """Positions along `dim`, as `argmax` gives them. Without `dim`, positions in the flattened tensor."""
    return ValueRange(0, _length(input, dim) - 1)


def selected_with_index(input: ValueRange, dim: int) -> tuple[ValueRange, ValueRange]:
    """Some of the elements and their positions along `dim`, as from `topk`."""
    return selected(input), index_along(input, dim)


def ordered(input: ValueRange, dim: int) -> tuple[ValueRange, ValueRange]:
    """All the elements, and the permutation along `dim` that sorts them."""
    return rearranged(input), permutation(_length(input, dim))


def coordinates(input: ValueRange) -> ValueRange:
    """Positions along any of the axes, as `nonzero` gives them."""
    return ValueRange(0, maximum(*input.shape, 1) - 1)


def repeated_positions(repeats: ValueRange) -> ValueRange:
    """The positions of the counts, which `repeat_interleave` repeats. Counts that follow from sizes give the length."""
    length = _folded(operator.add, repeats, None, keeps_axes=False) if repeats.is_at_least(0) else None
    return replace(index_along(repeats), longest=length, is_longest=length is not None)


def insertion_points(boundaries: ValueRange | None = None, sorted_sequence: ValueRange = UNKNOWN) -> ValueRange:
    """Places in a sorted sequence, from before its first element to after its last."""
    return ValueRange(0, (boundaries or sorted_sequence).shape[-1])


def count(input: ValueRange) -> ValueRange:
    """A number of elements, from none to all."""
    return ValueRange(0, product(input.shape))


def bin_counts(input: ValueRange, weights: object, minlength: Size) -> ValueRange:
    """The counts of `bincount`, whose length is limited by the greatest element."""
    longest = None if input.high is None else maximum(input.high + 1, minlength)
    return replace(count(input) if weights is None else UNKNOWN, longest=longest)


def distinct(input: ValueRange, result: Sequence[Layout]) -> ValueRange:
    """The elements of `unique`. There are no more distinct integers than their range holds."""
    spread = None if result[0].dtype.is_inexact else _applied(operator.sub, input.high, input.low)
    return replace(selected(input), longest=None if spread is None else maximum(spread + 1, 1))


def negated(input: ValueRange) -> ValueRange:
    """`-input`, whose ends change places."""
    low, high, formula = (_applied(operator.sub, 0, size) for size in (input.high, input.low, input.formula))
    return replace(input, low=low, high=high, formula=formula)


def absolute(input: ValueRange) -> ValueRange:
    """`abs(input)`: from 0 to the end that lies farther from it, unless no element is negative."""
    return input if input.is_at_least(0) else ValueRange(0, greater(input, negated(input)).high)


def added(input: object, other: object, alpha: object = 1) -> ValueRange:
    """`input + alpha * other`."""
    return _rising(operator.add, range_of(input), multiplied(other, alpha))


def subtracted(input: object, other: object, alpha: object = 1) -> ValueRange:
    """`input - alpha * other`."""
    return added(input, negated(range_of(other)), alpha)


def subtracted_from(input: object, other: object, alpha: object) -> ValueRange:
    """`other - alpha * input`, as in `rsub`."""
    return subtracted(other, input, alpha)


def multiplied(input: object, other: object) -> ValueRange:
    """`input * other`. A factor of 0 or 1 gives a result even if the other factor is unknown."""
    left, right = range_of(input), range_of(other)
    for factor, rest in (right, left), (left, right):
        if isinstance(factor.formula, int) and factor.formula in (0, 1):
            return rest if factor.formula else factor
    return (_rising if left.is_at_least(0) and right.is_at_least(0) else _at_corners)(operator.mul, left, right)


def divided(input: object, other: object, rounding_mode: str | None = "floor") -> ValueRange:
    """`input / other`, rounded as the mode says. Nothing is known unless the divisor is at least 1."""
    top, bottom = range_of(input), range_of(other)
    if rounding_mode is None:
        return quotient(top, bottom)
    if not bottom.is_at_least(1) or (rounding_mode == "trunc" and not top.is_at_least(0)):
        return UNKNOWN
    return (_at_corners if bottom.constant is None else _rising)(operator.floordiv, top, bottom)


def quotient(input: object, other: object) -> ValueRange:
    """A true division, which lies between the quotients that are rounded down and up."""
    return ValueRange(divided(input, other).low, negated(divided(negated(range_of(input)), other)).high)


def remainder(input: object, other: object, result: Layout) -> ValueRange:
    """`input % other` for a divisor that is not negative: from 0 up to the divisor."""
    top, bottom = range_of(input), range_of(other)
    # A divisor of 0 gives NaN for floats, and for integers no result at all.
    if not bottom.is_at_least(1 if result.dtype.is_inexact else 0):
        return UNKNOWN
    below = bottom if result.dtype.is_inexact else subtracted(bottom, 1)
    high = lesser(top, below).high if top.is_at_least(0) else below.high
    return ValueRange(
        0, high, formula=_applied(operator.mod, top.formula, bottom.formula if bottom.is_at_least(1) else None)
    )


def truncated_remainder(input: object, other: object, result: Layout) -> ValueRange:
    """`fmod`, which is the remainder for a dividend that is not negative."""
    return remainder(input, other, result) if range_of(input).is_at_least(0) else UNKNOWN


def logarithm(input: ValueRange) -> ValueRange:
    """A logarithm of numbers from 1 up, which lies between 0 and the number itself."""
    return ValueRange(0, input.high) if input.is_at_least(1) else UNKNOWN


def lesser(input: object, other: object = None, limit: object = None) -> ValueRange:
    """The elementwise minimum with `other` or `limit`. One upper end is enough to bound it."""
    left, right = range_of(input), range_of(limit if other is None else other)
    found = _rising(minimum, left, right)
    return found if found.high is not None else replace(found, high=right.high if left.high is None else left.high)


def greater(input: object, other: object = None, limit: object = None) -> ValueRange:
    """The elementwise maximum with `other` or `limit`. One lower end is enough to bound it."""
    left, right = range_of(input), range_of(limit if other is None else other)
    found = _rising(maximum, left, right)
    return found if found.low is not None else replace(found, low=right.low if left.low is None else left.low)


def clamped(input: ValueRange, min: object, max: object) -> ValueRange:
    """The elements raised to `min`, and then lowered to `max`. Either may be None."""
    raised = input if min is None else greater(input, min)
    return raised if max is None else lesser(raised, max)


def summed(input: ValueRange, dim: int | Sequence[int] | None, result: Layout | None = None) -> ValueRange:
    """A sum over `dim`: the ends times the number of elements that are added."""
    found = multiplied(selected(input), _length(input, dim))
    if result is None or result.dtype != "int64":
        return found
    return replace(found, formula=_folded(operator.add, input, dim, result.ndim == len(input.shape)))


def running_sum(input: ValueRange, dim: int, result: Layout) -> ValueRange:
    """`cumsum`, which has a formula if the elements are one number or first one and then another, or few."""
    found = hull([input, summed(input, dim)])
    if input.formula is None or not input.shape:
        return found
    axis = _from_end(dim, input)
    if input.constant is not None:
        return ValueRange(formula=input.constant * (position(axis) + 1))
    if (pieces := pieces_along(input.formula, axis)) is not None:
        cut, before, after = pieces
        if known(cut >= 0) and not has_positions(before) and not has_positions(after):
            count = position(axis) + 1
            return replace(found, formula=where(count <= cut, before * count, before * cut + after * (count - cut)))
    if result.dtype != "int64" or not isinstance(length := input.shape[axis], int) or length > FEW_ELEMENTS:
        return found
    parts = [where(position(axis) >= index, at_positions(input.formula, {axis: index}), 0) for index in range(length)]
    return replace(found, formula=total(parts))


def both(input: object, other: object) -> ValueRange:
    """The logical and."""
    return lesser(truth(range_of(input)), truth(range_of(other)))


def either(input: object, other: object) -> ValueRange:
    """The logical or."""
    return greater(truth(range_of(input)), truth(range_of(other)))


def opposite(input: ValueRange) -> ValueRange:
    """The logical not."""
    return subtracted(1, truth(input))


def bits_of_both(input: object, other: object, result: Layout) -> ValueRange:
    """The bitwise and, which lies between 0 and any operand that is not negative."""
    if result.dtype == "bool":
        return both(input, other)
    masks = [operand for operand in map(range_of, (input, other)) if operand.is_at_least(0)]
    return ValueRange(0, lesser(masks[0], masks[-1]).high) if masks else UNKNOWN


def bits_of_either(input: object, other: object, result: Layout) -> ValueRange:
    """The bitwise or. It is followed only for bools."""
    return either(input, other) if result.dtype == "bool" else UNKNOWN


def inverted(input: ValueRange, result: Layout) -> ValueRange:
    """`~input`: the logical not of bools, and `-1 - input` for integers."""
    return opposite(input) if result.dtype == "bool" else subtracted(-1, input)


def any_true(input: ValueRange) -> ValueRange:
    """`any`, which is false for an empty tensor."""
    flags = truth(input)
    return selected(flags) if known(product(input.shape) > 0) else padded(flags, 0)


def all_true(input: ValueRange) -> ValueRange:
    """`all`, which is true for an empty tensor."""
    return opposite(any_true(replace(opposite(input), shape=input.shape)))


def membership() -> ValueRange:
    """`isin`, which may be true or false. The analysis of indices recognises a test for padding by it."""
    return EITHER


@dataclass(frozen=True)
class Comparison:
    """The transfer function of `eq`, `ne`, `lt`, `le`, `gt` or `ge`."""

    kind: str

    def __call__(self, input: object, other: object, result: Layout) -> ValueRange:
        gap = tightened(subtracted(input, other), result.shape)
        # The signs that the difference can have.
        possible = {
            -1: not gap.is_at_least(0),
            0: not (gap.is_at_least(1) or gap.is_at_most(-1)),
            1: not gap.is_at_most(0),
        }
        answers = {getattr(operator, self.kind)(sign, 0) for sign in possible if possible[sign]}
        return range_of(answers.pop()) if len(answers) == 1 else EITHER


def chosen(condition: ValueRange, input: object, other: object) -> ValueRange:
    """`where`: one operand if the condition is settled, and otherwise the hull of both."""
    if condition.is_at_least(1) or condition.is_at_most(0):
        return range_of(input if condition.is_at_least(1) else other)
    return hull([range_of(input), range_of(other)])


def masked(input: ValueRange, mask: ValueRange, value: object) -> ValueRange:
    """`masked_fill`, which is `where(mask, value, input)`."""
    return chosen(mask, value, input)


def put(input: ValueRange, indices: Sequence[ValueRange | None], values: ValueRange, accumulate: bool) -> ValueRange:
    """`input[indices] = values`, which changes nothing if a mask is all false."""
    if any(index is not None and index.dtype == "bool" and index.is_at_most(0) for index in indices):
        return input
    return UNKNOWN if accumulate else hull([input, values])


def concatenated(tensors: Sequence[ValueRange], dim: int, result: Layout) -> ValueRange:
    """`cat`: the hull of the parts, with one formula for all if each has one."""
    parts = [part for part in tensors if not known(product(part.shape) == 0)]
    if not parts:
        return UNKNOWN
    attained = all(part.attained and known(product(part.shape) > 0) for part in parts)
    return replace(hull(parts), attained=attained, formula=_joined_formula(parts, dim % result.ndim - result.ndim))


def stacked(tensors: Sequence[ValueRange], dim: int, result: Layout) -> ValueRange:
    """`stack`: the hull of the parts. Those of few elements keep their formulas."""
    found = replace(hull(tensors), attained=all(part.attained for part in tensors))
    if result.ndim > 1 and not (isinstance(result.numel, int) and result.numel <= FEW_ELEMENTS):
        return found
    new = dim % result.ndim - result.ndim
    moved = {axis: position(axis - 1) for axis in range(1 - result.ndim, new + 1)}
    shape = tuple(1 if axis == new else result.shape[axis] for axis in range(-result.ndim, 0))
    formulas = [None if part.formula is None else at_positions(part.formula, moved) for part in tensors]
    return replace(found, formula=_joined_formula([ValueRange(formula=own, shape=shape) for own in formulas], new))


def _joined_formula(parts: Sequence[ValueRange], axis: int, most_pieces: int = 16) -> Size | None:
    """One formula if each part continues the first, as the positions of `generate` do. Else one in pieces."""
    formula, start, index = parts[0].formula, parts[0].shape[axis], position(axis)
    for part in parts[1:]:
        if formula is None or part.formula is None or not most_pieces:
            return None
        if known(start == 1) and known(at_positions(part.formula, {axis: 0}) == formula + 1):
            formula += index
        continued = at_positions(formula, {axis: start if known(part.shape[axis] == 1) else start + index})
        if not known(continued == part.formula):
            formula = where(index < start, formula, at_positions(part.formula, {axis: index - start}))
            most_pieces -= 1
        start += part.shape[axis]
    return formula
