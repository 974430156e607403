"""Sound lower and upper bounds of a size, from the declared ranges of its symbols."""

from __future__ import annotations

import math
from collections import defaultdict
from itertools import product as combinations

from .sizes import Expr, Monomial, Size, Terms, atoms_of, polynomial, split_constant, terms_of
from .term import Atom, Bound, Symbol

Range = tuple[Bound, Bound]
ANY: Range = (-math.inf, math.inf)

# Each compound atom doubles the cases to look at, and each factor doubles a shifted monomial.
_MAX_COMPOUND_ATOMS = 5
_MAX_DEGREE = 6
_MAX_DEPTH = 12


def bounds(size: Size) -> Range:
    """A pair (low, high) between which a size lies for all declared values of its symbols.

    An open end is an infinity. The bounds are sound, but not always the tightest.
    """
    if not isinstance(size, Expr):
        return size, size
    if size.range is None:
        found = _sum_range(size.terms)
        if _may_cancel(size):
            found = _intersect(_intersect(found, _shifted_range(size)), _relaxed_range(size))
        size.range = found
    return size.range


def atom_bounds(atom: Atom) -> Range:
    """`bounds` for an atom."""
    if atom.range is None:
        atom.range = _compound_range(atom)
    return atom.range


def common_divisor(terms: Terms) -> int:
    """A number that divides the sum of `terms` at every size."""
    return math.gcd(*[factor * known_multiple(monomial) for monomial, factor in terms])


def known_multiple(monomial: Monomial) -> int:
    return math.prod(atom.multiple for atom in monomial if isinstance(atom, Symbol))


def linear_in(size: Size, atom: Atom) -> tuple[Size, Size] | None:
    """`slope` and `rest` with `size == slope * atom + rest`, unless the atom is squared."""
    slope, rest = [], []
    for monomial, factor in terms_of(size):
        others = tuple(each for each in monomial if each is not atom)
        if len(others) == len(monomial):
            rest.append((monomial, factor))
        elif len(others) == len(monomial) - 1:
            slope.append((others, factor))
        else:
            return None
    return polynomial(slope), polynomial(rest)


def extremum_parts(atom: Atom) -> tuple[str, tuple[Size, ...]] | None:
    """ "min" or "max" and the operands, if the atom is one of these. An extent is a maximum with 1."""
    if atom.kind == "extent":
        return "max", (atom.args[0], 1)
    return (atom.kind, atom.args) if atom.kind in ("min", "max") else None


def shifted_terms(terms: Terms) -> dict[Monomial, int] | None:
    """The polynomial with each atom counted from its lower bound, so that every factor is at least 0."""
    shifted: dict[Monomial, int] = defaultdict(int)
    for monomial, factor in terms:
        lows = [atom_bounds(atom)[0] for atom in monomial]
        if len(monomial) > _MAX_DEGREE or -math.inf in lows:
            return None
        for kept in combinations((True, False), repeat=len(monomial)):
            weight = math.prod(int(low) for low, keep in zip(lows, kept) if not keep)
            shifted[tuple(atom for atom, keep in zip(monomial, kept) if keep)] += factor * weight
    return shifted


def _times(left: Bound, right: Bound) -> Bound:
    if left == 0 or right == 0:
        return 0
    if isinstance(left, float) or isinstance(right, float):
        return math.inf if (left > 0) == (right > 0) else -math.inf
    return left * right


def _plus(left: Bound, right: Bound) -> Bound:
    # A float is an infinity here. Adding a huge integer to one would overflow.
    if isinstance(left, float):
        return left
    return right if isinstance(right, float) else left + right


def _floor_ratio(top: Bound, bottom: Bound) -> Bound:
    """The floor of `top / bottom`, for a positive `bottom`."""
    if isinstance(top, float):
        return top
    if isinstance(bottom, float):
        return 0 if top >= 0 else -1
    return top // bottom


def _product_range(left: Range, right: Range) -> Range:
    (low, high), (least, most) = left, right
    if least >= 0:
        return _times(low, most if low < 0 else least), _times(high, most if high >= 0 else least)
    corners = [_times(a, b) for a in left for b in right]
    return min(corners), max(corners)


def _intersect(left: Range, right: Range) -> Range:
    return max(left[0], right[0]), min(left[1], right[1])


def _sum_range(terms: Terms, from_zero: bool = False) -> Range:
    low: Bound = 0
    high: Bound = 0
    for monomial, factor in terms:
        term: Range = (factor, factor)
        for atom in monomial:
            least, most = atom_bounds(atom)
            term = _product_range(term, (0, _plus(most, -least)) if from_zero else (least, most))
        low, high = _plus(low, term[0]), _plus(high, term[1])
    return low, high


def _may_cancel(size: Expr) -> bool:
    terms, _ = split_constant(size)
    return len({factor > 0 for _, factor in terms}) > 1


def _shifted_range(size: Expr) -> Range:
    shifted = shifted_terms(size.terms)
    return ANY if shifted is None else _sum_range(tuple(shifted.items()), from_zero=True)


def _relaxed_range(size: Expr) -> Range:
    """Replace the deepest compound atom by what encloses it, so that `n - n // 2` is seen to be positive."""
    compound = [atom for atom in atoms_of(size) if atom.args]
    if not compound or len(compound) > _MAX_COMPOUND_ATOMS or size.depth > _MAX_DEPTH:
        return ANY
    atom = max(compound, key=lambda each: each.order)
    parts = linear_in(size, atom)
    if parts is None:
        return ANY
    slope, rest = parts
    if bounds(slope)[0] >= 0:
        return _rising_range(atom, slope, rest)
    if bounds(slope)[1] <= 0:
        low, high = _rising_range(atom, -slope, -rest)
        return -high, -low
    return ANY


def _rising_range(atom: Atom, slope: Size, rest: Size) -> Range:
    """The range of `slope * atom + rest` where the slope is not negative."""
    if (extremum := extremum_parts(atom)) is not None:
        kind, operands = extremum
        pick = min if kind == "min" else max
        cases = [bounds(slope * case + rest) for case in operands]
        return pick(low for low, _ in cases), pick(high for _, high in cases)
    if atom.kind in reals.ROUNDINGS and (ends := roundings.enclosure(atom)) is not None:
        return bounds(slope * ends[0] + rest)[0], bounds(slope * ends[1] + rest)[1]
    if atom.kind not in ("floordiv", "mod") or bounds(atom.args[1])[0] < 1:
        return ANY
    top, bottom = atom.args
    if atom.kind == "floordiv" and isinstance(bottom, int):
        low = bounds(slope * (top - bottom + 1) + bottom * rest)[0]
        return -_floor_ratio(-low, bottom), _floor_ratio(bounds(slope * top + bottom * rest)[1], bottom)
    ceilings = [top] if bounds(top)[0] >= 0 else []
    if atom.kind == "mod":
        ceilings.append(bottom - 1)
    return -math.inf, min([bounds(slope * ceiling + rest)[1] for ceiling in ceilings], default=math.inf)


def _compound_range(atom: Atom) -> Range:
    if (extremum := extremum_parts(atom)) is not None:
        kind, operands = extremum
        pick = min if kind == "min" else max
        cases = [bounds(case) for case in operands]
        return pick(low for low, _ in cases), pick(high for _, high in cases)
    if atom.kind == "where":
        cases = [bounds(case) for case in atom.args[1:]]
        return min(low for low, _ in cases), max(high for _, high in cases)
    if atom.kind not in ("floordiv", "mod"):
        return roundings.rounded_range(atom)
    (top_low, top_high), (low, high) = bounds(atom.args[0]), bounds(atom.args[1])
    if low < 0:
        return ANY
    low = max(low, 1)  # a divisor is required not to be 0
    if atom.kind == "mod":
        return 0, min(_plus(high, -1), top_high if top_low >= 0 else math.inf)
    corners = [_floor_ratio(top, bottom) for top in (top_low, top_high) for bottom in (low, high)]
    return min(corners), max(corners)


# These modules build on bounds, and know those of rounded floats.
from . import reals, roundings  # noqa: E402
