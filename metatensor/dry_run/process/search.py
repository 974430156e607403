"""The largest value of an argument that fits, from a few runs.

Memory is close to linear in a batch size, so each run aims at where the line through two others meets the capacity.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from ..answers import Demand, ScriptAnswer, Search

# A batch of 1 is a special case for many scripts, as for batch norm.
_FIRST_VALUES = (2, 8)
_MOST_RUNS = 10
# Batches are real, so one wild guess could fill the host.
_LONGEST_JUMP = 32


def largest_that_fits(run: Callable[[int], ScriptAnswer]) -> Search:
    """A run that fails ends the search, and is the one that is shown."""
    answers: dict[int, ScriptAnswer] = {}
    demands: dict[int, Demand] = {}
    value: int | None = _FIRST_VALUES[0]
    while value is not None and len(answers) < _MOST_RUNS:
        answer = answers[value] = run(value)
        if answer.demand is None:
            return Search(answers, _bracket(demands)[0], None, shown=value)
        demands[value] = answer.demand
        value = _next_value(demands)
    fitting, failing = _bracket(demands)
    return Search(answers, fitting, None if failing is None else failing - 1, shown=fitting or min(answers))


def _bracket(demands: dict[int, Demand]) -> tuple[int, int | None]:
    """The largest value that fits, or 0, and the smallest above it that does not."""
    fitting = max([value for value, demand in demands.items() if demand.fits], default=0)
    return fitting, min([value for value in demands if value > fitting], default=None)


def _next_value(demands: dict[int, Demand]) -> int | None:
    fitting, failing = _bracket(demands)
    if failing is None:
        return _FIRST_VALUES[1] if len(demands) == 1 else _extrapolated(demands)
    if failing - fitting == 1:
        return None
    if not fitting:
        return 1
    low, high = demands[fitting], demands[failing]
    guess = fitting + (failing - fitting) * (low.capacity - low.needed) / (high.needed - low.needed)
    # The peak is convex, so the chord aims too low, and a line through two values that fail aims too high.
    above = sorted(value for value in demands if value > failing)
    if above and (rise := demands[above[0]].needed - high.needed) > 0:
        guess = (guess + failing - (high.needed - high.capacity) * (above[0] - failing) / rise) / 2
    elif (slope := _slope_before_backward(demands, fitting, failing)) > 0:
        guess = max(guess, failing - (high.needed - high.capacity) / slope)
    return min(max(math.floor(guess), fitting + 1), failing - 1)


def _slope_before_backward(demands: dict[int, Demand], low: int, high: int) -> float:
    return (demands[high].before_backward - demands[low].before_backward) / (high - low)


def _extrapolated(demands: dict[int, Demand]) -> int | None:
    """None once memory no longer grows with the value, as when the batch is the whole data set."""
    *_, earlier, latest = sorted(demands)
    last = demands[latest]
    slope = _slope_before_backward(demands, earlier, latest)
    peak_slope = (last.needed - demands[earlier].needed) / (latest - earlier)
    steps = [(last.capacity - last.before_backward) / slope] if slope > 0 else []
    if peak_slope > 0:
        steps.append((last.capacity - last.needed) / peak_slope)
    return min(latest + max(math.floor(min(steps)), 1), latest * _LONGEST_JUMP) if steps else None
