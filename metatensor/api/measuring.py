"""Whether a model fits, by what its calls really take on this machine."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from itertools import count

from ..analysis.memory.fitting import VariedSize, largest_size
from .breakdown import Breakdown
from .memory import Fit, Memory

# Each try measures all calls anew, so the model guides this many. Bisection then makes sure that the search ends.
_GUIDED_TRIES = 6


def measured_fit(
    memory: Memory,
    modelled: Fit,
    varied: str | None,
    measure: Callable[[Breakdown], Breakdown],
    expandable_segments: bool = False,
) -> Fit:
    """Redo a modelled fit with measured breakdowns, so that the largest value fits and the next valid one does not."""

    def needed(at: Breakdown) -> int:
        return at.total(expandable_segments) if modelled.gpu else at.peak

    at = measure(modelled.at)
    if varied is None:
        return replace(modelled, fits=needed(at) <= modelled.capacity, at=at)
    if at.measured_on is None:
        return replace(modelled, at=at)
    size = VariedSize(memory._graph, varied, memory._others(varied, modelled.at.sizes))
    value, best, too_large, largest_at = modelled.at.sizes[varied], 0, None, None
    for tries in count(1):
        estimate = memory._at(size.sizes_at(value), modelled.at._forced)
        at = measure(estimate)
        if needed(at) <= modelled.capacity:
            best, largest_at = value, at
        else:
            too_large = value
        following = size.next_valid(best)
        if following is None or (too_large is not None and following >= too_large):
            break
        if tries < _GUIDED_TRIES:
            # The model is taken to be off by the same factor at the next value.
            budget = modelled.capacity * estimate.peak // max(needed(at), 1)
            guess = largest_size(memory._model, varied, budget, size.others)
        else:
            guess = 2 * best if too_large is None else (best + too_large) // 2
        value = max(size.largest_valid(guess if too_large is None else min(guess, too_large - 1)), following)
    return replace(modelled, fits=largest_at is not None, at=largest_at or at, largest=best, limit=best)
