"""Combining the chunks' partial results into reductions over all rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ..core.tape import Value
from ..core.traits import Combine
from .numpy.registry import Array, numpy_dtype

_PAIRWISE: dict[Combine, Callable[[Array, Array], Array]] = {
    **dict.fromkeys([Combine.SUM, Combine.MEAN, Combine.WEIGHTED_MEAN], np.add),
    Combine.PRODUCT: np.multiply,
    Combine.MIN: np.minimum,
    Combine.MAX: np.maximum,
    Combine.LOG_SUM_EXP: np.logaddexp,
    Combine.EUCLIDEAN_NORM: np.hypot,
}


@dataclass(frozen=True)
class Reductions:
    """The results of the calls that reduce over the rows, and how the chunks' parts of each combine."""

    values: Sequence[Value]
    combine: Sequence[Combine]

    def start(self, parts: Sequence[Array], share: float) -> list[Array]:
        """One chunk's terms. `share` is its fraction of all rows. Floats add up in double precision."""
        terms = []
        for at, (value, combine, part) in enumerate(zip(self.values, self.combine, parts)):
            if value.dtype.is_inexact:
                part = part.astype(np.complex128 if value.dtype.is_complex else np.float64)
            if combine is Combine.MEAN:
                part = part * share
            elif combine is Combine.WEIGHTED_MEAN:
                # A chunk whose targets are all ignored has a mean of NaN, and no weight.
                weight = parts[at + 1].astype(np.float64)
                part = np.where(weight == 0, 0, part) * weight
            terms.append(part)
        return terms

    def add(self, groups: Sequence[Sequence[Array]]) -> list[Array]:
        """The terms of several chunks as one."""
        totals, *others = map(list, groups)
        with np.errstate(all="ignore"):
            for terms in others:
                totals = [_pairwise(how, total, term) for how, total, term in zip(self.combine, totals, terms)]
        return totals

    def finish(self, totals: Sequence[Array]) -> dict[Value, Array]:
        """Each reduction's result over all rows."""
        results = {}
        with np.errstate(all="ignore"):
            for at, (value, combine, total) in enumerate(zip(self.values, self.combine, totals)):
                whole = total / totals[at + 1] if combine is Combine.WEIGHTED_MEAN else total
                results[value] = np.asarray(whole).astype(numpy_dtype(value.dtype))
        return results


def _pairwise(combine: Combine, first: Array, second: Array) -> Array:
    if combine is Combine.LOG_SUM_EXP and np.iscomplexobj(first):
        peak = np.maximum(first.real, second.real)
        return peak + np.log(np.exp(first - peak) + np.exp(second - peak))
    return _PAIRWISE[combine](first, second)
