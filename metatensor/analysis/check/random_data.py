"""The kinds of random data on which a path is run. Nothing in a spec says which of them an input holds."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ...core.dtypes import BOOL, INTEGER
from ...core.layout import Layout

if TYPE_CHECKING:
    from numpy.random import Generator

# Draws the elements of a tensor of floats that has the given shape.
Distribution = Callable[["Generator", Any], Any]
# Draws take turns with these limits for integers.
_INTEGER_LIMITS = (2, 3, 5, 8)


def _normal(mean: float, deviation: float) -> Distribution:
    return lambda generator, shape: mean + deviation * generator.standard_normal(shape)


def _uniform(low: float, high: float) -> Distribution:
    return lambda generator, shape: generator.uniform(low, high, shape)


def _whole_numbers(low: int, high: int) -> Distribution:
    return lambda generator, shape: generator.integers(low, high, shape, endpoint=True).astype(float)


def _mask(dropped: float, kept: float) -> Distribution:
    return lambda generator, shape: generator.choice([dropped, kept], shape)


def _probabilities(generator: Generator, shape: Any) -> Any:
    weights = generator.exponential(size=shape)
    return weights / weights.sum(-1, keepdims=True)


def _one_hot(generator: Generator, shape: Any) -> Any:
    scores = generator.random(shape)
    return (scores == scores.max(-1, keepdims=True, initial=0)).astype(float)


STANDARD = _normal(0, 1)
# What inputs of floats commonly hold other than normal data, by the words for it.
COMMON: dict[str, Distribution] = {
    "masks of zeros and ones": _mask(0.0, 1.0),
    "data in [0, 1]": _uniform(0, 1),
    "data in [-1, 1]": _uniform(-1, 1),
    "data in [0, 255]": _whole_numbers(0, 255),
    "small whole numbers": _whole_numbers(0, 4),
    "signs": _mask(-1.0, 1.0),
    "rows of probabilities": _probabilities,
    "one-hot rows": _one_hot,
}
COMMON_NOT_FINITE: dict[str, Distribution] = {"masks of 0 and -inf": _mask(-math.inf, 0.0)}
# To reach the rare side of a branch: shifted, tiny, huge and constant values.
UNUSUAL = [_normal(mean, deviation) for deviation in (1, 0.1, 5, 0) for mean in (0, 1, -1, 8, -8)]
UNUSUAL += [_normal(0, 1e-6), _normal(0, 1e3), _normal(1e9, 1), _normal(-1e9, 1)]
NOT_FINITE = [*[_normal(value, 0) for value in (math.nan, math.inf, -math.inf)], *COMMON_NOT_FINITE.values()]


def random_array(layout: Layout, generator: Generator, seed: int, floats: Distribution) -> Any:
    """Contents for a tensor whose sizes are plain numbers. Bools are true where `floats` is positive."""
    shape: Any = layout.shape or (1,)
    if layout.dtype.category == BOOL:
        array = floats(generator, shape) > 0
    elif layout.dtype.category == INTEGER:
        array = generator.integers(_INTEGER_LIMITS[seed % len(_INTEGER_LIMITS)], size=shape)
    else:
        array = floats(generator, shape)
    return array if layout.shape else array.reshape(())
