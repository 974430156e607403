"""The sign of a polynomial along rays of sizes, such as `h = 3, 31, 59, ...`, from its first few values.

In Newton's form, a polynomial in the number of steps `k` is a sum of its forward differences at the ray's start, each
times a binomial coefficient of `k`. No such coefficient is negative, so if the differences agree in sign, that sign
holds on the whole ray.
"""

from __future__ import annotations

from collections.abc import Mapping
from itertools import product
from typing import NamedTuple

import numpy as np

from .arrays import ArraySubstitution, Flags, Integers
from .conditions import Cond

# Each difference may double a number, and those of `ArraySubstitution` leave ten bits free.
_MOST_DEGREE = 8


class Rays(NamedTuple):
    """The values `start + k*step` for all `k` from 0 on. With a step of 0, that is the start alone."""

    starts: Integers
    steps: Integers


def may_hold_on_rays(
    comparison: Cond, starts: Mapping[str, Integers], steps: Mapping[str, Integers], degrees: Mapping[str, int]
) -> Flags:
    """For each combination of rays, False if a comparison of a polynomial with 0 holds nowhere on them.

    The arrays of `starts` and `steps` broadcast together. `degrees` has the polynomial's degree in each symbol's steps.
    """
    if sum(degrees.values()) > _MOST_DEGREE:
        raise OverflowError
    counts = [degree + 1 for degree in degrees.values()]
    values = [
        ArraySubstitution({name: starts[name] + k * steps[name] for name, k in zip(degrees, ks)})(comparison.args[0])
        for ks in product(*map(range, counts))
    ]
    table = np.reshape(values, (*counts, *values[0].shape))
    for axis, count in enumerate(counts):
        rows = np.moveaxis(table, axis, 0)
        for order in range(1, count):
            rows[order:] = np.diff(rows[order - 1 :], axis=0)
    differences = table.reshape(-1, *values[0].shape)
    at_start, may_rise, may_fall = differences[0], (differences > 0).any(axis=0), (differences < 0).any(axis=0)
    may_hold = {
        "ge": (at_start >= 0) | may_rise,
        "eq": (at_start == 0) | (may_rise & may_fall),
        "ne": may_rise | may_fall,
    }
    return np.asarray(may_hold[comparison.kind])
