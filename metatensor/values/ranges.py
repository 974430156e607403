"""The abstract value of a tensor's elements, and what views and casts make of it.

Signed integers of 32 bits or more, and floats that hold whole numbers, are taken not to overflow at large free sizes.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

from ..core.checks import known
from ..core.dtypes import BOOL, DType
from ..core.layout import Layout, Shape
from ..symbolic import Cond, Expr, Real, Size, Substitution, bounds, maximum, minimum, symbols_of, total
from ..symbolic.reals import as_size
from ..symbolic.sizes import atoms_of, of_atom
from ..symbolic.term import symbol

# A loop could make formulas grow without end. One with a longer text gives way to plain numbers.
_LONGEST_FORMULA = 400
# Up to so many elements, as in a tensor of sizes, a formula may spell each one out.
FEW_ELEMENTS = 16
# By a float's bytes, the power of two up to which it holds every integer.
_EXACT_BITS = {1: 0, 2: 8, 4: 24, 8: 53}
# And the power of two below which it is finite.
_EXPONENTS = {4: 128, 8: 1024}


@dataclass(frozen=True, eq=False)
class ValueRange:
    """Whole numbers between which all elements lie, both included. None stands for no limit.

    A range of floats has both ends or neither, and with both it holds no NaN.
    """

    low: Size | None = None
    high: Size | None = None
    # Whether both ends occur, unless the tensor is empty.
    attained: bool = False
    # Each element, in terms of the sizes and of its `position` along each axis.
    formula: Size | None = None
    # Sentences that say what was taken for granted to get here.
    assumptions: frozenset[str] = frozenset()
    # For a result whose length the values decide, the most that it can be, and whether it is just that.
    longest: Size | None = None
    is_longest: bool = False
    # The analysis fills these in: an operand's shape and dtype, and the axes and assumptions that it varies with.
    shape: Shape = ()
    dtype: DType | None = None
    varies_with: frozenset[Hashable] = frozenset()

    @property
    def constant(self) -> Size | None:
        """The number that all elements are, if there is one."""
        return self.low if self.low is not None and self.high is not None and known(self.low == self.high) else None

    def is_at_least(self, least: Size) -> bool:
        """Whether no element can be below `least`, at any size."""
        return self.low is not None and known(self.low >= least)

    def is_at_most(self, most: Size) -> bool:
        """Whether no element can be above `most`, at any size."""
        return self.high is not None and known(self.high <= most)


UNKNOWN, EITHER = ValueRange(), ValueRange(0, 1)


def range_of(operand: object) -> ValueRange:
    """The range of an operand that may be a tensor or a number."""
    if isinstance(operand, ValueRange):
        return operand
    if isinstance(operand, Cond):
        return range_of(1) if known(operand) else range_of(0) if known(~operand) else EITHER
    if isinstance(operand, Real):
        return range_of(as_size(operand))
    if isinstance(operand, float) and math.isfinite(operand):
        return range_of(int(operand)) if operand.is_integer() else ValueRange(math.floor(operand), math.ceil(operand))
    return ValueRange(operand + 0, operand + 0, True, operand + 0) if isinstance(operand, int | Expr) else UNKNOWN


@cache
def position(axis: int) -> Size:
    """The symbol for an element's index along an axis, which is counted from the end: -1 is the last."""
    return of_atom(symbol(f"@{-axis}", 0, math.inf))


def at_positions(formula: Size, indices: Mapping[int, Size]) -> Size:
    """The formula with these indices in place of the positions along their axes."""
    moved: Size = Substitution({f"@{-axis}": index for axis, index in indices.items()})(formula)
    return moved


def hull(parts: Sequence[ValueRange]) -> ValueRange:
    """The least range that holds all the parts."""
    lows = [part.low for part in parts if part.low is not None]
    highs = [part.high for part in parts if part.high is not None]
    return ValueRange(
        minimum(*lows) if len(lows) == len(parts) else None, maximum(*highs) if len(highs) == len(parts) else None
    )


def tightened(found: ValueRange, shape: Shape) -> ValueRange:
    """The range with the ends that its formula attains over a shape, if that is piecewise linear in the positions."""
    if found.formula is None:
        return found if (constant := found.constant) is None else replace(found, attained=True, formula=constant)
    axes = range(-len(shape), 0)
    formula = at_positions(found.formula, {axis: 0 for axis in axes if known(shape[axis] == 1)})
    low = high = at_positions(formula, dict.fromkeys(axes, 0))
    for axis in axes:
        slope = at_positions(formula, {axis: position(axis) + 1}) - formula
        if has_positions(slope):
            return _tightened_in_pieces(replace(found, formula=formula), formula, shape)
        low += (0 if known(slope >= 0) else minimum(slope, 0)) * (shape[axis] - 1)
        high += (slope if known(slope >= 0) else maximum(slope, 0)) * (shape[axis] - 1)
    return replace(found, low=low, high=high, attained=True, formula=formula)


def _tightened_in_pieces(found: ValueRange, formula: Size, shape: Shape) -> ValueRange:
    """`tightened` for a formula that changes somewhere inside an axis, as where padding starts."""
    for axis in range(-len(shape), 0):
        pieces = pieces_along(formula, axis)
        if pieces is None or not known(pieces.cut >= 1) or not known(pieces.cut < shape[axis]):
            continue
        moved = at_positions(pieces.after, {axis: position(axis) + pieces.cut})
        parts = []
        for own, length in (pieces.before, pieces.cut), (moved, shape[axis] - pieces.cut):
            lengths = list(shape)
            lengths[axis] = length
            parts.append(tightened(ValueRange(formula=own), tuple(lengths)))
        if all(part.attained for part in parts):
            ends = hull(parts)
            return replace(found, low=ends.low, high=ends.high, attained=True)
    return found


class Pieces(NamedTuple):
    """A formula is `before` at the positions below `cut`, and `after` from there on."""

    cut: Size
    before: Size
    after: Size


def pieces_along(formula: Size, axis: int) -> Pieces | None:
    """The two pieces of a formula, if a `where` in it compares the position along an axis with a size."""
    choices = [atom for atom in atoms_of(formula) if atom.kind == "where" and atom.args[0].kind == "ge"]
    for test in [choice.args[0] for choice in choices]:
        gap = test.args[0]
        at_start = at_positions(gap, {axis: 0})
        is_rising, is_falling = gap - at_start is position(axis), at_start - gap is position(axis)
        if (is_rising or is_falling) and not has_positions(at_start):
            own = [choice for choice in choices if choice.args[0] is test]
            then, otherwise = (Substitution({}, {atom: atom.args[side] for atom in own})(formula) for side in (1, 2))
            return Pieces(-at_start, otherwise, then) if is_rising else Pieces(at_start + 1, then, otherwise)
    return None


def has_positions(formula: Size) -> bool:
    """Whether a formula differs from element to element."""
    return any(used.name.startswith("@") for used in symbols_of(formula))


def truth(found: ValueRange) -> ValueRange:
    """The elements as bools."""
    if found.is_at_least(0) and found.is_at_most(1):
        return found
    return range_of(1) if found.is_at_least(1) or found.is_at_most(-1) else EITHER


def stored_as(found: ValueRange, dtype: DType) -> ValueRange:
    """The elements after a cast. Nothing is known of those that the dtype may wrap around or round."""
    if dtype.category == BOOL:
        return truth(found)
    if dtype.is_complex or (dtype.is_inexact and (found.low is None or found.high is None)):
        return UNKNOWN
    most = 2 ** _EXACT_BITS[dtype.itemsize] if dtype.is_inexact else 2 ** (8 * dtype.itemsize - dtype.is_signed) - 1
    least = -most if dtype.is_signed else 0
    if dtype.itemsize < 4 or not dtype.is_signed:
        return found if found.is_at_least(least) and found.is_at_most(most) else UNKNOWN
    limits = [limit for end in (found.low, found.high) if end is not None for limit in bounds(end)]
    if not any(most < abs(limit) < math.inf for limit in limits):
        return found
    # Rounding never passes a number that the float holds, such as the `finfo.min` of an attention mask.
    ends_stay = dtype.is_inexact and all(_is_held(end, dtype) for end in (found.low, found.high))
    return ValueRange(found.low, found.high) if ends_stay else UNKNOWN


def _is_held(end: Size | None, dtype: DType) -> bool:
    """Whether a float of 32 or 64 bits holds this number exactly."""
    if not isinstance(end, int) or end.bit_length() > _EXPONENTS[dtype.itemsize]:
        return False
    return end % (1 << max(end.bit_length() - _EXACT_BITS[dtype.itemsize], 0)) == 0


def shortened(found: ValueRange) -> ValueRange:
    """The range without formulas that have grown too long."""
    if _is_long(found.formula):
        found = replace(found, formula=None)
    if not _is_long(found.low) and not _is_long(found.high):
        return found
    low = -math.inf if found.low is None else bounds(found.low)[0]
    high = math.inf if found.high is None else bounds(found.high)[1]
    return ValueRange(None if low == -math.inf else int(low), None if high == math.inf else int(high))


def _is_long(size: Size | None) -> bool:
    return isinstance(size, Expr) and len(str(size)) > _LONGEST_FORMULA


def spread_axes(layout: Layout) -> list[int]:
    """The axes, counted from the end, along which a tensor has more than one place in memory."""
    shape, strides = layout.shape, layout.strides
    return [axis for axis in range(-len(shape), 0) if not known(shape[axis] == 1) and not known(strides[axis] == 0)]


def fills(layout: Layout, nbytes: Size) -> bool:
    """Whether a tensor has as many distinct elements as a storage of this size holds."""
    return known(math.prod(layout.shape[axis] for axis in spread_axes(layout)) * layout.dtype.itemsize == nbytes)


def viewed(found: ValueRange, whole: Layout, view: Layout) -> ValueRange:
    """The range of a view, from that of a tensor that fills the same storage."""
    if view is not whole:
        indices = None if found.formula is None else _indices_in(whole, view)
        formula = None if found.formula is None or indices is None else at_positions(found.formula, indices)
        found = replace(found, attained=found.attained and fills(view, whole.storage_bytes), formula=formula)
    return tightened(found, view.shape)


def _indices_in(whole: Layout, view: Layout) -> dict[int, Size] | None:
    """Where a view's element lies in the whole. A view of several may cut and split only the axis of stride 1."""
    indices: dict[int, Size] = dict.fromkeys(range(-whole.ndim, 0), 0)
    outer, own = spread_axes(whole), spread_axes(view)
    if len(outer) > 1 and not own and not whole.symbols:
        return _indices_by_address(whole, view)
    inner = next((axis for axis in reversed(outer) if known(whole.strides[axis] == 1)), None)
    if inner is None:
        return None if outer else indices
    outer.remove(inner)
    for axis in outer:
        for match in own:
            if known(view.strides[match] == whole.strides[axis]) and known(view.shape[match] <= whole.shape[axis]):
                indices[axis] = position(match)
                own.remove(match)
                break
    indices[inner] = view.offset + total(position(axis) * view.strides[axis] for axis in own)
    last = view.offset + total((view.shape[axis] - 1) * view.strides[axis] for axis in own)
    return indices if not outer or known(last < whole.shape[inner]) else _indices_by_address(whole, view)


def _indices_by_address(whole: Layout, view: Layout) -> dict[int, Size] | None:
    """The same for one element, or any view of a few. The whole fills its storage, so an address tells each index."""
    if whole.symbols or (spread_axes(view) and (view.symbols or whole.numel > FEW_ELEMENTS)):
        return None
    address = view.offset + total(position(axis) * view.strides[axis] for axis in spread_axes(view))
    indices: dict[int, Size] = dict.fromkeys(range(-whole.ndim, 0), 0)
    return indices | {axis: address // whole.strides[axis] % whole.shape[axis] for axis in spread_axes(whole)}
