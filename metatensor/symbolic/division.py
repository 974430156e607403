"""Floor division, modulo, minimum and maximum of sizes, simplified as they are built.

`x % c` stands for `x - c*(x // c)`, and gives way to that wherever terms then cancel. A quotient by a constant has a
numerator that starts with a positive term. So every way of padding `h` to a multiple of 7 gives `7*((h + 6) // 7)`.
"""

from __future__ import annotations

import math
from functools import lru_cache
from typing import TYPE_CHECKING

from .bounds import bounds, common_divisor, linear_in
from .sizes import Monomial, Size, as_atom, atoms_of, of_atom, polynomial, split_constant, terms_of
from .term import MEMO_SIZE, Atom, Formula, Term, make

if TYPE_CHECKING:
    from .conditions import Truth

# Longer sums count bytes, and are not compared with a `view`'s sizes.
_MOST_TERMS_TO_CANCEL = 16


def compound(kind: str, *args: Formula) -> Size:
    """The size that is one new atom, or a plain number if the atom's bounds leave only one."""
    made = of_atom(make(Atom, kind, args))
    low, high = bounds(made)
    return int(low) if low == high else made


def _without(monomial: Monomial, factors: Monomial) -> Monomial | None:
    remaining = list(monomial)
    for atom in factors:
        if atom not in remaining:
            return None
        remaining.remove(atom)
    return tuple(remaining)


def _divide(top: Size, bottom: Size) -> tuple[Size, Size]:
    """Polynomial long division: `top == quotient * bottom + remainder`."""
    lead, lead_factor = terms_of(bottom)[0]
    quotient: Size = 0
    while True:
        step = polynomial(
            (rest, factor // lead_factor)
            for monomial, factor in terms_of(top)
            if factor % lead_factor == 0 and (rest := _without(monomial, lead)) is not None
        )
        if isinstance(step, int) and step == 0:
            return quotient, top
        quotient, top = quotient + step, top - step * bottom


def _cancel(top: Size, bottom: Size) -> tuple[Size, Size, Size]:
    """Both sizes without their common factor, and that factor."""
    terms = terms_of(top) + terms_of(bottom)
    shared = list(terms[0][0])
    for monomial, _ in terms[1:]:
        available = list(monomial)
        shared = [available.pop(available.index(atom)) for atom in shared if atom in available]
    factor = polynomial([(tuple(shared), math.gcd(*[factor for _, factor in terms]))])
    return _divide(top, factor)[0], _divide(bottom, factor)[0], factor


def _is_zero(size: Size) -> bool:
    return isinstance(size, int) and size == 0


def _is_one(size: Size) -> bool:
    return isinstance(size, int) and size == 1


def _is_below(top: Size, bottom: Size) -> bool:
    return bounds(top)[0] >= 0 and bounds(bottom - top)[0] > 0


@lru_cache(MEMO_SIZE)
def floordiv(top: Size, bottom: Size) -> Size:
    if isinstance(bottom, int):
        if isinstance(top, int) or bottom == 0:
            # A divisor of 0 raises Python's own error, without pinning a symbolic `top`.
            return 0 // bottom if bottom == 0 else int(top) // bottom
        return _floordiv_by_constant(top, bottom) if bottom > 0 else floordiv(-top, -bottom)
    # Most divisions are exact, and bounds take longer than dividing does.
    quotient, remainder = _divide(top, bottom)
    if _is_zero(remainder):
        return quotient
    if _is_below(top, bottom):
        return 0
    if _is_below(remainder, bottom):
        return quotient
    is_negated = not isinstance(remainder, int) and terms_of(remainder)[0][1] < 0 and bounds(remainder)[1] <= 0
    if is_negated and bounds(bottom)[0] >= 1:
        return quotient - 1 - floordiv(-remainder - 1, bottom)
    top, bottom, factor = _cancel(top, bottom)
    return compound("floordiv", top, bottom) if _is_one(factor) else floordiv(top, bottom)


def _floordiv_by_constant(top: Size, bottom: int) -> Size:
    terms, constant = split_constant(top)
    whole = polynomial((monomial, factor // bottom) for monomial, factor in terms if factor % bottom == 0)
    whole, constant = whole + constant // bottom, constant % bottom
    terms = tuple(term for term in terms if term[1] % bottom)
    if not terms:
        return whole
    if terms[0][1] < 0:
        return whole - floordiv(bottom - 1 - constant - polynomial(terms), bottom)
    shared = math.gcd(bottom, *[factor for _, factor in terms])
    top = polynomial((monomial, factor // shared) for monomial, factor in terms)
    bottom, constant = bottom // shared, constant // shared
    top += constant - constant % math.gcd(bottom, common_divisor(terms_of(top)))
    # (a // b + c) // d is (a + b*c) // (b*d), which keeps chains of strided layers one atom deep.
    for atom in atoms_of(top):
        if atom.kind == "floordiv" and isinstance(inner := atom.args[1], int):
            parts = linear_in(top, atom)
            if parts is not None and _is_one(parts[0]):
                return whole + floordiv(atom.args[0] + inner * parts[1], inner * bottom)
    return whole + compound("floordiv", top, bottom)


@lru_cache(MEMO_SIZE)
def mod(top: Size, bottom: Size) -> Size:
    if isinstance(bottom, int):
        if isinstance(top, int) or bottom == 0:
            return 0 % bottom if bottom == 0 else int(top) % bottom
        return _mod_by_constant(top, bottom) if bottom > 0 else -mod(-top, -bottom)
    _, remainder = _divide(top, bottom)
    if _is_zero(remainder):
        return 0
    if _is_below(top, bottom):
        return top
    if _is_below(remainder, bottom):
        return remainder
    if (unwrapped := _without_inner_remainder(top, bottom)) is not None:
        return mod(unwrapped, bottom)
    top, bottom, factor = _cancel(top, bottom)
    return compound("mod", top, bottom) if _is_one(factor) else factor * mod(top, bottom)


def _mod_by_constant(top: Size, bottom: int) -> Size:
    terms, constant = split_constant(top)
    terms, constant = tuple(term for term in terms if common_divisor((term,)) % bottom), constant % bottom
    if not terms:
        return constant
    top = polynomial(terms) + constant
    if isinstance(quotient := floordiv(top, bottom), int):
        return top - quotient * bottom
    if (unwrapped := _without_inner_remainder(top, bottom)) is not None:
        return mod(unwrapped, bottom)
    shared = math.gcd(bottom, *[factor for _, factor in terms])
    if shared > 1:
        return shared * mod(floordiv(top, shared), bottom // shared) + constant % shared
    return compound("mod", top, bottom)


def _without_inner_remainder(top: Size, bottom: Size) -> Size | None:
    """`top` with `x` in place of an `x % c` in it, if that is the same modulo `bottom`."""
    for atom in atoms_of(top):
        if atom.kind == "mod" and _is_zero(_divide(atom.args[1], bottom)[1]) and (parts := linear_in(top, atom)):
            unwrapped: Size = parts[0] * atom.args[0] + parts[1]
            return unwrapped
    return None


def without_needless_remainders(size: Size) -> Size:
    """A sum with `x - c*(x // c)` in place of each `x % c` for which terms then cancel."""
    terms, _ = split_constant(size)
    if not 1 < len(terms) <= _MOST_TERMS_TO_CANCEL:
        return size
    for monomial, _ in terms:
        for atom in monomial:
            if atom.kind == "mod" and (shorter := _with_quotient(size, atom)) is not None:
                return without_needless_remainders(shorter)
    return size


def _with_quotient(size: Size, remainder: Atom) -> Size | None:
    """The size with a quotient in place of this remainder, if that is shorter or a multiple, and hides no bound."""
    parts = linear_in(size, remainder)
    if parts is None:
        return None
    (slope, rest), (top, bottom) = parts, remainder.args
    # `x % 2` is also `-x % 2`, which is the padding that makes x even.
    for numerator in (top, -top) if isinstance(bottom, int) and bottom == 2 else (top,):
        multiple = slope * bottom * floordiv(numerator, bottom)
        written_out = polynomial(terms_of(rest) + terms_of(slope * numerator) + terms_of(-multiple))
        more_terms = len(split_constant(written_out)[0]) - len(split_constant(size)[0])
        is_better = more_terms < 0 or (more_terms == 0 and _is_zero(_divide(written_out, bottom)[1]))
        if is_better and remainder not in atoms_of(written_out) and bounds(written_out)[0] >= bounds(size)[0]:
            return written_out
    return None


def _digest(size: Size) -> tuple[bool, int]:
    return (False, size.digest) if isinstance(size, Term) else (True, size)


def _cases(kind: str, size: Size) -> list[Size]:
    """`min(a, b) + c` as the cases `a + c` and `b + c`."""
    terms, constant = split_constant(size)
    atom = as_atom(polynomial(terms))
    return [case + constant for case in atom.args] if atom is not None and atom.kind == kind else [size]


@lru_cache(MEMO_SIZE)
def _extremum(kind: str, left: Size, right: Size) -> Size:
    sign = 1 if kind == "max" else -1

    def beats(first: Size, second: Size) -> bool:
        # One difference answers for both orders.
        if _digest(first) < _digest(second):
            return bounds(sign * (second - first))[1] <= 0
        return bounds(sign * (first - second))[0] >= 0

    if beats(left, right) or beats(right, left):
        return left if beats(left, right) else right
    kept: list[Size] = []
    for case in _cases(kind, left) + _cases(kind, right):
        if not any(beats(other, case) for other in kept):
            kept = [other for other in kept if not beats(case, other)] + [case]
    return kept[0] if len(kept) == 1 else compound(kind, *sorted(kept, key=_digest))


def minimum(first: Size, *others: Size) -> Size:
    """The smallest of the sizes, as a formula if that depends on the symbols. Unlike `min`, it records no branch."""
    for other in others:
        both_plain = isinstance(first, int) and isinstance(other, int)
        first = min(first, other) if both_plain else _extremum("min", first, other)
    return first


def maximum(first: Size, *others: Size) -> Size:
    """The largest of the sizes, as a formula if that depends on the symbols. Unlike `max`, it records no branch."""
    for other in others:
        both_plain = isinstance(first, int) and isinstance(other, int)
        first = max(first, other) if both_plain else _extremum("max", first, other)
    return first


def ceildiv(top: Size, bottom: Size) -> Size:
    """Division that rounds up, by a positive size."""
    return (top + bottom - 1) // bottom


def extent(size: Size) -> Size:
    """`max(size, 1)`: the factor by which an axis multiplies the strides outside it.

    It is its own kind of atom, so that `if_nonempty` can find it.
    """
    if isinstance(size, int):
        return size or 1
    return size if bounds(size)[0] >= 1 else compound("extent", size)


@lru_cache(MEMO_SIZE)
def if_nonempty(stride: Size) -> Size:
    """A stride for the case that its tensor has elements: each `extent(n)` in it becomes `n`."""
    if not any(atom.kind == "extent" for atom in atoms_of(stride)):
        return stride
    result: Size = 0
    for monomial, factor in terms_of(stride):
        term: Size = factor
        for atom in monomial:
            term *= atom.args[0] if atom.kind == "extent" else of_atom(atom)
        result += term
    return result


def where(condition: Truth, then: Size, otherwise: Size) -> Size:
    """`then if condition else otherwise` without a branch."""
    if isinstance(condition, bool):
        return then if condition else otherwise
    return then if _is_zero(then - otherwise) else compound("where", condition, then, otherwise)
