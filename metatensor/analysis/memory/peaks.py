"""The peak of the live bytes as the largest of a few formulas.

The live bytes at each local maximum of the timeline are a polynomial in the sizes. A large model has thousands, and
most are dominated: at every size, another one is at least as large. Dropping those leaves the *cases* of the peak.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import combinations, islice
from itertools import product as grid
from random import Random

from ...runtime.collector import collector_paused
from ...symbolic import Size, Substitution, bounds, symbols_of
from ...symbolic.bounds import atom_bounds, shifted_terms
from ...symbolic.sizes import Monomial, of_atom, polynomial, terms_of
from .lifetimes import Buffer

# A polynomial, as its coefficients for a list of monomials.
Vector = tuple[int, ...]
_SAMPLE_SIZES = (1, 2, 7, 60, 500, 4000, 1 << 16, 1 << 24)
_MAX_SAMPLES = 96
# The most cases that are compared with each other symbolically.
_MAX_PAIRWISE = 40
_NEIGHBOURS = 12


@collector_paused()
def peak_cases(buffers: Iterable[Buffer]) -> list[Size]:
    """Return formulas of which the largest is the peak at every size."""
    return _drop_dominated(*_local_maxima(buffers))


def flattened(cases: list[Size]) -> list[Size]:
    """Turn the arguments of each `max` inside a case into cases of their own, if the result is shorter."""
    tables = [dict(terms_of(part)) for case in cases for part in islice(_alternatives(case), _MAX_PAIRWISE + 1)]
    if not len(cases) < len(tables) <= _MAX_PAIRWISE:
        return cases
    monomials = list({monomial: None for table in tables for monomial in table})
    totals = {tuple(table.get(monomial, 0) for monomial in monomials): None for table in tables}
    return min(cases, _drop_dominated(monomials, list(totals)), key=lambda formulas: len(str(formulas)))


def _alternatives(case: Size) -> Iterator[Size]:
    """Yield `a + b` and `a + c` for `a + max(b, c)`."""
    for monomial, factor in terms_of(case):
        if len(monomial) == 1 and monomial[0].kind == "max" and factor > 0:
            for part in monomial[0].args:
                yield from _alternatives(case + factor * (part - of_atom(monomial[0])))
            return
    yield case


def _drop_dominated(monomials: list[Monomial], totals: list[Vector]) -> list[Size]:
    """Keep the polynomials that can be the maximum at some size."""
    if monomials in ([], [()]):
        return [max(map(sum, totals), default=0)]
    # With each variable counted from its lower bound, all are at least 0, so coefficients compare one by one.
    shifts = [shift for monomial in monomials if (shift := shifted_terms(((monomial, 1),))) is not None]
    if len(shifts) == len(monomials):
        basis = list({key: None for shift in shifts for key in shift})
        columns = [[(index, shift[key]) for index, shift in enumerate(shifts) if shift.get(key)] for key in basis]
        shifted = {
            total: tuple(sum(total[index] * weight for index, weight in column) for column in columns)
            for total in totals
        }
        totals = _undominated(shifted, basis, _largest_at_samples(totals, monomials))
    cases = [polynomial(zip(monomials, total)) for total in totals]
    if len(cases) <= _MAX_PAIRWISE:
        for case in list(cases):
            if any(other is not case and bounds(other - case)[0] >= 0 for other in cases):
                cases = [other for other in cases if other is not case]
    return cases


def _local_maxima(buffers: Iterable[Buffer]) -> tuple[list[Monomial], list[Vector]]:
    """Return the live bytes just before each free that follows a birth, as coefficients of the monomials."""
    positions: dict[Monomial, int] = {}
    events: dict[tuple[int, int], list[tuple[int, int]]] = defaultdict(list)
    for buffer in buffers:
        if buffer.born < buffer.freed:
            terms = [
                (positions.setdefault(monomial, len(positions)), factor) for monomial, factor in terms_of(buffer.nbytes)
            ]
            events[buffer.born, 1] += terms
            events[buffer.freed, -1] += terms
    live, is_rising = [0] * len(positions), False
    totals: dict[Vector, None] = {}
    for step, sign in sorted(events):
        if is_rising and sign < 0:
            totals[tuple(live)] = None
        is_rising = sign > 0
        for position, factor in events[step, sign]:
            live[position] += sign * factor
    return list(positions), list(totals)


def _largest_at_samples(totals: Sequence[Vector], monomials: Sequence[Monomial]) -> list[Vector]:
    """Return the polynomials that are largest at some sample sizes. They dominate most of the others."""
    import numpy

    units = [polynomial([(monomial, 1)]) for monomial in monomials]
    symbols = sorted({symbol for unit in units for symbol in symbols_of(unit)}, key=lambda symbol: symbol.name)
    if len(_SAMPLE_SIZES) ** len(symbols) <= _MAX_SAMPLES:
        samples = list(grid(_SAMPLE_SIZES, repeat=len(symbols)))
    else:
        draw = Random(0)
        samples = [tuple(draw.choices(_SAMPLE_SIZES, k=len(symbols))) for _ in range(_MAX_SAMPLES)]
    points = []
    for sample in samples:
        at_sample = Substitution(
            {symbol.name: int(min(max(size, symbol.low), symbol.high)) for symbol, size in zip(symbols, sample)}
        )
        with suppress(ArithmeticError):
            points.append([float(at_sample(unit)) for unit in units])
    best = (numpy.array(totals, float) @ numpy.array(points).reshape(-1, len(units)).T).argmax(0)
    return [totals[index] for index in sorted(set(best.tolist()))]


def _upper_bound(shifted: Vector, basis: Sequence[Monomial], widths: Sequence[float]) -> Vector:
    """Move each positive term whose monomial is at most its width into the constant, at that width."""
    if () not in basis:
        return shifted
    bound, constant = list(shifted), basis.index(())
    for position, (factor, width) in enumerate(zip(shifted, widths)):
        if position != constant and factor > 0 and width != math.inf:
            bound[position] = 0
            bound[constant] += factor * int(width)
    return tuple(bound)


def _undominated(shifted: dict[Vector, Vector], basis: Sequence[Monomial], winners: list[Vector]) -> list[Vector]:
    """Keep the keys of `shifted` whose shifted coefficients lie under no other's, nor under a mean of two."""
    widths = [math.prod(high - low for low, high in map(atom_bounds, monomial)) for monomial in basis]
    kept = list(winners)
    pairs = [(shifted[first], shifted[second]) for first, second in combinations(winners, 2)]
    for total, own in sorted(shifted.items(), key=lambda item: -sum(item[1])):
        forms = {own, _upper_bound(own, basis, widths)}
        is_below = any(all(map(int.__le__, form, shifted[other])) for form in forms for other in kept)
        if not is_below and not any(_lies_under(form, *pair) for form in forms for pair in pairs):
            kept.append(total)
    # Layer after layer gives formulas on one line, of which only the ends can be the maximum.
    kept.sort(key=shifted.__getitem__)
    for total in list(kept):
        position = kept.index(total)
        near = kept[max(position - _NEIGHBOURS, 0) : position], kept[position + 1 : position + 1 + _NEIGHBOURS]
        if any(_lies_under(shifted[total], shifted[a], shifted[b]) for a, b in grid(*near)):
            kept.remove(total)
    return kept


def _lies_under(own: Vector, first: Vector, second: Vector) -> bool:
    """Whether some weighted mean of two formulas is nowhere below a third, which then is never the only maximum."""
    low, high = (0, 1), (1, 1)
    for value, a, b in zip(own, first, second):
        # weight * (a - b) >= value - b, with the weight's limits kept as fractions
        if a > b and (value - b) * low[1] > low[0] * (a - b):
            low = value - b, a - b
        elif a < b and (b - value) * high[1] < high[0] * (b - a):
            high = b - value, b - a
        elif a == b and value > a:
            return False
    return low[0] * high[1] <= high[0] * low[1]


def split_common(cases: Sequence[Size]) -> tuple[Size, list[Size]]:
    """Return what all cases share, and what is left of each."""
    tables = [dict(terms_of(case)) for case in cases]
    common = polynomial((monomial, min(table.get(monomial, 0) for table in tables)) for monomial in tables[0])
    return common, [case - common for case in cases]
