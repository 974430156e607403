"""Conditions on sizes. One that the declared ranges settle is a plain `bool`."""

from __future__ import annotations

import math
import sys
from bisect import bisect_left
from collections.abc import Iterable
from functools import lru_cache

from . import division, scope
from .bounds import atom_bounds, bounds, common_divisor, extremum_parts, linear_in, shifted_terms
from .sizes import Dim, Size, as_atom, atoms_of, of_atom, polynomial, product, split_constant, terms_of
from .term import MEMO_SIZE, Atom, Term, make


class Cond(Term):
    """A condition that holds for some sizes and not for others. Using it in an `if` records a branch.

    Kinds: `eq`, `ne` and `ge` compare one size with 0; `and` and `or` join conditions; `real_*` compare two
    floats, and `not` denies such a comparison (NaN has no opposite one).
    """

    __slots__ = ()

    def __bool__(self) -> bool:
        return scope.current().branch(self)

    def __and__(self, other: Truth) -> Truth:
        return all_of([self, other])

    def __or__(self, other: Truth) -> Truth:
        return any_of([self, other])

    __rand__ = __and__
    __ror__ = __or__

    def __invert__(self) -> Truth:
        return negate(self)


Truth = bool | Cond
"""What comparing sizes gives: a `bool` if it is the same for all sizes, else a `Cond`."""


@lru_cache(MEMO_SIZE)
def compare(kind: str, left: Size, right: Size) -> Truth:
    """Compare two sizes. `kind` is named as in `operator`: "eq", "ne", "lt", "le", "gt" or "ge"."""
    if kind in ("eq", "ne"):
        equal = is_zero(left - right)
        return equal if kind == "eq" else negate(equal)
    gap = left - right if kind in ("ge", "gt") else right - left
    return is_nonnegative(gap - 1 if kind in ("gt", "lt") else gap)


def negate(condition: Truth) -> Truth:
    """The opposite condition. Unlike `not`, it records no branch."""
    return not condition if isinstance(condition, bool) else _negate(condition)


@lru_cache(MEMO_SIZE)
def _negate(condition: Cond) -> Truth:
    kind, args = condition.kind, condition.args
    if kind in ("eq", "ne"):
        return make(Cond, "ne" if kind == "eq" else "eq", args)
    if kind == "ge":
        return is_nonnegative(-args[0] - 1)
    if kind in ("and", "or"):
        return _join("or" if kind == "and" else "and", map(negate, args))
    return args[0] if kind == "not" else make(Cond, "not", (condition,))


def all_of(conditions: Iterable[Truth]) -> Truth:
    """The condition that all of these hold. Unlike `all`, it records no branch."""
    return _join("and", conditions)


def any_of(conditions: Iterable[Truth]) -> Truth:
    """The condition that at least one of these holds. Unlike `any`, it records no branch."""
    return _join("or", conditions)


def conjuncts(condition: Truth) -> tuple[Truth, ...]:
    """The parts that `and` joins in a condition. True has none."""
    if isinstance(condition, bool):
        return () if condition else (False,)
    return condition.args if condition.kind == "and" else (condition,)


def tightest(conditions: Iterable[Truth]) -> Truth:
    """`all_of`, without the limits that others imply: of `n >= 2` and `n >= 5`, the second is left."""
    parts = conjuncts(all_of(conditions))
    limits = {part: split_constant(part.args[0]) for part in parts if isinstance(part, Cond) and part.kind == "ge"}
    least = dict(sorted(limits.values(), key=lambda limit: -limit[1]))
    return all_of(part for part in parts if part not in limits or least[limits[part][0]] == limits[part][1])


def _join(kind: str, conditions: Iterable[Truth]) -> Truth:
    decisive = kind == "or"
    parts: dict[Cond, None] = {}
    for condition in conditions:
        if isinstance(condition, Cond):
            parts.update(dict.fromkeys(condition.args if condition.kind == kind else [condition]))
        elif bool(condition) == decisive:
            return decisive
    if len(parts) < 2:
        return next(iter(parts), not decisive)
    if any(part.kind not in ("and", "or") and negate(part) in parts for part in parts):
        return decisive
    return make(Cond, kind, tuple(sorted(parts, key=lambda part: part.digest)))


def _without_positive_factors(size: Size) -> Size:
    for atom in atoms_of(size):
        while atom_bounds(atom)[0] >= 1 and all(atom in monomial for monomial, _ in terms_of(size)):
            size = division.floordiv(size, of_atom(atom))
    return size


def _lone_compound(size: Size) -> tuple[Atom, int, Size] | None:
    """The atom, slope and rest, if `size` has one compound atom and a constant slope in it."""
    compound = [atom for atom in atoms_of(size) if atom.args]
    parts = linear_in(size, compound[0]) if len(compound) == 1 else None
    return (compound[0], parts[0], parts[1]) if parts and isinstance(parts[0], int) else None


@lru_cache(MEMO_SIZE)
def is_nonnegative(size: Size) -> Truth:
    size = _without_positive_factors(size)
    low, high = bounds(size)
    if low >= 0 or high < 0:
        return low >= 0
    terms, constant = split_constant(size)
    shared = math.gcd(*[factor for _, factor in terms])
    if shared > 1:
        return is_nonnegative(
            polynomial((monomial, factor // shared) for monomial, factor in terms) + constant // shared
        )
    if (lone := _lone_compound(size)) is not None:
        atom, slope, rest = lone
        if atom.kind == "floordiv" and isinstance(bottom := atom.args[1], int) and abs(slope) == 1:
            return is_nonnegative(slope * atom.args[0] + bottom * rest + (bottom - 1 if slope < 0 else 0))
        if (extremum := extremum_parts(atom)) is not None:
            kind, cases = extremum
            join = all_of if (kind == "min") == (slope > 0) else any_of
            return join(is_nonnegative(slope * case + rest) for case in cases)
    return _comparison("ge", size)


@lru_cache(MEMO_SIZE)
def is_zero(size: Size) -> Truth:
    size = _without_positive_factors(size)
    low, high = bounds(size)
    if low > 0 or high < 0 or low == high:
        return low == high == 0
    terms, constant = split_constant(size)
    if constant % common_divisor(terms):
        return False
    shared = math.gcd(*[factor for _, factor in terms]) * (1 if terms[0][1] > 0 else -1)
    if shared != 1:
        return is_zero(division.floordiv(size, shared))
    atoms = atoms_of(size)
    if len(atoms) > 1:
        if len(terms) == 1 and constant == 0:
            return any_of(is_zero(of_atom(atom)) for atom in atoms)
        if low == 0 and (least := _at_lower_bounds(size)) is not None:
            return least
    elif atoms[0].kind == "floordiv" and as_atom(size) is not None:
        top, bottom = atoms[0].args
        if not isinstance(bottom, int) and bounds(bottom)[0] >= 1 and bounds(top)[0] >= 0:
            return is_nonnegative(bottom - top - 1)
    for rewrite in (_as_divisibility, _as_equal_factors, _as_extremum_case):
        if (simpler := rewrite(size)) is not None:
            return simpler
    return _comparison("eq", size)


def _comparison(kind: str, size: Size) -> Truth:
    """Compare a size with 0. If it divides one symbol in ways that bounds cannot follow, its period decides."""
    if (on_base := _on_base_of_powers(kind, size)) is not None:
        return on_base
    made = make(Cond, kind, (size,))
    if len(made.symbols) > 1 or _is_plain(kind, size):
        return made
    from .periodic import simplest_form

    return simplest_form(made)


def _on_base_of_powers(kind: str, size: Size) -> Truth | None:
    """`n**2 == 49` as `n == 7`, if the size is a polynomial in one atom that only rises or only falls."""
    (atom, *others), (terms, constant) = atoms_of(size), split_constant(size)
    signs = {1 if factor > 0 else -1 for _, factor in terms}
    if others or len(terms[0][0]) < 2 or len(signs) > 1 or atom_bounds(atom)[0] < 0 or abs(constant) > sys.maxsize // 2:
        return None
    (sign,) = signs

    def rising(base: int) -> int:
        return sign * (constant + sum(factor * base ** len(powers) for powers, factor in terms))

    root = bisect_left(range(abs(constant) + 2), 0, key=rising)
    is_exact = rising(root) == 0
    if kind == "eq":
        return is_exact and is_zero(of_atom(atom) - root)
    return is_nonnegative(of_atom(atom) - root if sign > 0 else root - (not is_exact) - of_atom(atom))


def _is_plain(kind: str, size: Size) -> bool:
    """Whether a comparison has no simpler form: it has no compound atom, or is like `n % 4 == 1` or `n // 4 == 1`."""
    (atom, *others), terms = atoms_of(size), split_constant(size)[0]
    if others or not atom.args:
        return not others
    top = atom.args[0]
    if atom.kind == "mod":
        return kind == "eq" and isinstance(top, Dim) and terms == (((atom,), 1),)
    return top.depth == 0 if isinstance(top, Term) else False


def _at_lower_bounds(size: Size) -> Truth | None:
    """`b*(n + 1) == 1` says that each atom is as small as it can be, if the size is 0 then and grows with each."""
    shifted = shifted_terms(terms_of(size))
    atoms = atoms_of(size)
    if (
        shifted is None
        or shifted.get((), 0)
        or min(shifted.values()) < 0
        or not all(shifted.get((atom,)) for atom in atoms)
    ):
        return None
    return all_of(is_zero(of_atom(atom) - int(atom_bounds(atom)[0])) for atom in atoms)


def _as_divisibility(size: Size) -> Truth | None:
    """`h*w == 4*(h//2)*(w//2)` says that both divisions are exact."""

    def is_quotient(atom: Atom) -> bool:
        return atom.kind == "floordiv" and bounds(atom.args[1])[0] >= 1

    for monomial, factor in terms_of(size):
        quotients = [atom for atom in monomial if is_quotient(atom)]
        others = [atom for atom in monomial if not is_quotient(atom)]
        if not quotients or any(atom_bounds(atom)[0] < 1 for atom in others):
            continue
        # With several quotients, each must be able to make the product fall short.
        if len(quotients) > 1 and any(bounds(atom.args[0])[0] < 1 for atom in quotients):
            continue
        rest = size - polynomial([(monomial, factor)])
        exact = factor * product(map(of_atom, others)) * product(atom.args[0] for atom in quotients)
        gap = exact + rest * product(atom.args[1] for atom in quotients)
        if isinstance(gap, int) and gap == 0:
            return all_of(is_zero(division.mod(*atom.args)) for atom in quotients)
    return None


def _as_equal_factors(size: Size) -> Truth | None:
    """`h*w == 49*ceildiv(h, 7)*ceildiv(w, 7)` says that nothing is padded, since no factor can make up for another."""
    terms = terms_of(size)
    if len(terms) != 2 or len(terms[0][0]) != len(terms[1][0]) or len(terms[0][0]) < 2:
        return None
    (lefts, left_factor), (rights, right_factor) = terms
    by_symbols = {atom.symbols: atom for atom in rights}
    if len(by_symbols) < len(rights) or by_symbols.keys() != {atom.symbols for atom in lefts}:
        return None
    gaps = []
    for left in lefts:
        right = by_symbols[left.symbols]
        if min(atom_bounds(left)[0], atom_bounds(right)[0]) < 1:
            return None
        left_scale, right_scale = _constant_divisor(left), _constant_divisor(right)
        gaps.append(left_scale * of_atom(left) - right_scale * of_atom(right))
        left_factor, right_factor = left_factor * right_scale, right_factor * left_scale
    lean_alike = any(all(is_nonnegative(sign * gap) is True for gap in gaps) for sign in (1, -1))
    return all_of(map(is_zero, gaps)) if lean_alike and left_factor == -right_factor else None


def _constant_divisor(atom: Atom) -> int:
    return atom.args[1] if atom.kind == "floordiv" and isinstance(atom.args[1], int) else 1


def _as_extremum_case(size: Size) -> Truth | None:
    """`min(n, 5) == n` says `n <= 5`."""
    extrema = [(atom, parts) for atom in atoms_of(size) if (parts := extremum_parts(atom)) is not None]
    linear = linear_in(size, extrema[0][0]) if len(extrema) == 1 else None
    if linear is None or not isinstance(linear[0], int):
        return None
    (_, (kind, cases)), (slope, rest) = extrema[0], linear
    sign = 1 if kind == "max" else -1
    wins = [all_of(is_nonnegative(sign * (case - other)) for other in cases) for case in cases]
    fits = [is_zero(slope * case + rest) for case in cases]
    for won, fit in zip(wins, fits):
        if fit is True:
            return won
    if isinstance(rest, int) and slope in (1, -1):
        # A case that fits is this number, so the others are compared with that and not with each other.
        wins = [
            all_of(is_nonnegative(sign * (-rest * slope - other)) for other in cases if other is not case)
            for case in cases
        ]
    # Beside other compound terms, the cases are longer than what they replace.
    return any_of(all_of(pair) for pair in zip(wins, fits)) if _lone_compound(size) else None
