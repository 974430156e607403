"""The peak of the live bytes as the largest of a few formulas."""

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

Vector = tuple[int, ...]
_SAMPLE_SIZES = (1, 2, 7, 60, 500, 4000, 1 << 16, 1 << 24)
_MAX_SAMPLES = 96
_MAX_CLOSE_LOOKS = 40
_NEIGHBOURS = 12


@collector_paused()
def peak_cases(buffers: Iterable[Buffer]) -> list[Size]:
    """Formulas of which the largest is the peak at every size."""
    return _drop_dominated(*_local_maxima(buffers))


def flattened(cases: list[Size]) -> list[Size]:
    """With each `max` inside a case made cases of their own, if fewer terms are left once they are pruned."""
    tables = [dict(terms_of(each)) for case in cases for each in islice(_alternatives(case), _MAX_CLOSE_LOOKS + 1)]
    if not len(cases) < len(tables) <= _MAX_CLOSE_LOOKS:
        return cases
    monomials = list({monomial: None for table in tables for monomial in table})
    totals = {tuple(table.get(each, 0) for each in monomials): None for table in tables}
    return min(cases, _drop_dominated(monomials, list(totals)), key=lambda each: len(str(each)))


def _alternatives(case: Size) -> Iterator[Size]:
    for monomial, factor in terms_of(case):
        if len(monomial) == 1 and monomial[0].kind == "max" and factor > 0:
            for part in monomial[0].args:
                yield from _alternatives(case + factor * (part - of_atom(monomial[0])))
            return
    yield case


def _drop_dominated(monomials: list[Monomial], totals: list[Vector]) -> list[Size]:
    if monomials in ([], [()]):
        return [max([sum(each) for each in totals], default=0)]
    units = [polynomial([(each, 1)]) for each in monomials]
    shifts = [shifted_terms(((each, 1),)) for each in monomials]
    if all(each is not None for each in shifts):
        basis = list({key: None for each in shifts for key in each or ()})
        columns = [[(index, each[key]) for index, each in enumerate(shifts) if each and each.get(key)] for key in basis]
        shifted = {
            total: tuple(sum(total[index] * weight for index, weight in column) for column in columns)
            for total in totals
        }
        widths = [math.prod(atom_bounds(atom)[1] - atom_bounds(atom)[0] for atom in key) for key in basis]
        totals = _undominated(shifted, _winners(totals, units), widths, basis.index(()) if () in basis else None)
    cases = [polynomial(zip(monomials, total)) for total in totals]
    for case in list(cases) if len(cases) <= _MAX_CLOSE_LOOKS else ():
        if any(other is not case and bounds(other - case)[0] >= 0 for other in cases):
            cases = [other for other in cases if other is not case]
    return cases


def _local_maxima(buffers: Iterable[Buffer]) -> tuple[list[Monomial], list[Vector]]:
    """The live bytes just before each free that follows a birth, as coefficients of the monomials."""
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


def _winners(totals: Sequence[Vector], units: Sequence[Size]) -> list[Vector]:
    """Those that are largest at some sample sizes."""
    import numpy

    symbols = sorted({each for unit in units for each in symbols_of(unit)}, key=lambda each: each.name)
    if len(_SAMPLE_SIZES) ** len(symbols) <= _MAX_SAMPLES:
        samples = list(grid(_SAMPLE_SIZES, repeat=len(symbols)))
    else:
        draw = Random(0)
        samples = [tuple(draw.choices(_SAMPLE_SIZES, k=len(symbols))) for _ in range(_MAX_SAMPLES)]
    points = []
    for sample in samples:
        at_sample = Substitution(
            {each.name: int(min(max(size, each.low), each.high)) for each, size in zip(symbols, sample)}
        )
        with suppress(ArithmeticError):
            points.append([float(at_sample(unit)) for unit in units])
    best = (numpy.array(totals, float) @ numpy.array(points).reshape(-1, len(units)).T).argmax(0)
    return [totals[index] for index in sorted(set(best.tolist()))]


def _at_most(own: Vector, widths: Sequence[float], constant: int | None) -> Vector:
    """With each variable that has an upper limit replaced by that limit."""
    if constant is None:
        return own
    is_limited = [
        (width != math.inf and factor > 0) or position == constant
        for position, (factor, width) in enumerate(zip(own, widths))
    ]
    most = sum(factor * int(width) for factor, width, limited in zip(own, widths, is_limited) if limited)
    return tuple(
        most if position == constant else 0 if limited else factor
        for position, (factor, limited) in enumerate(zip(own, is_limited))
    )


def _undominated(
    shifted: dict[Vector, Vector], winners: list[Vector], widths: Sequence[float], constant: int | None
) -> list[Vector]:
    """In the shifted coefficients every variable is at least 0, so they compare one by one."""
    kept = list(winners)
    pairs = [(shifted[a], shifted[b]) for a, b in combinations(winners, 2)]
    for total, own in sorted(shifted.items(), key=lambda item: -sum(item[1])):
        forms = {own, _at_most(own, widths, constant)}
        is_below = any(all(map(int.__le__, form, shifted[other])) for form in forms for other in kept)
        if not is_below and not any(_lies_under(form, *pair) for form in forms for pair in pairs):
            kept.append(total)
    # Layer after layer gives formulas on one line, of which only the ends can lead.
    kept.sort(key=shifted.__getitem__)
    for total in list(kept):
        position = kept.index(total)
        near = kept[max(position - _NEIGHBOURS, 0) : position], kept[position + 1 : position + 1 + _NEIGHBOURS]
        if any(_lies_under(shifted[total], shifted[a], shifted[b]) for a, b in grid(*near)):
            kept.remove(total)
    return kept


def _lies_under(own: Vector, first: Vector, second: Vector) -> bool:
    """Whether some weighted mean of two formulas is nowhere below a third, which then never leads alone."""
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
    """What all cases share, and what is left of each."""
    tables = [dict(terms_of(case)) for case in cases]
    common = polynomial((monomial, min(each.get(monomial, 0) for each in tables)) for monomial in tables[0])
    return common, [case - common for case in cases]
