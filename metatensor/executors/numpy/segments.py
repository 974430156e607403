"""Reductions over consecutive stretches of an axis."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from .accumulation import accumulator_dtype
from .registry import Array, kernel, require_values, widened

# How elements combine, and what an empty segment gives.
_REDUCTIONS: dict[str, tuple[np.ufunc, float]] = {
    "sum": (np.add, 0),
    "mean": (np.add, 0),
    "prod": (np.multiply, 1),
    "max": (np.maximum, -np.inf),
    "amax": (np.maximum, -np.inf),
    "min": (np.minimum, np.inf),
    "amin": (np.minimum, np.inf),
}


def _segments(lengths: Array, offsets: Array | None) -> Iterator[tuple[Any, Any]]:
    """For each segment, the index of its result and the index of its elements."""
    if offsets is None:
        offsets = np.insert(np.cumsum(lengths, -1), 0, 0, -1)
    for *outer, segment in np.ndindex(*offsets.shape[:-1], offsets.shape[-1] - 1):
        start, end = offsets[(*outer, slice(segment, segment + 2))]
        yield (*outer, segment), (*outer, slice(start, end))


@kernel("segment_reduce")
def segment_reduce(
    out: Array,
    data: Array,
    reduce: str,
    *,
    lengths: Array | None = None,
    offsets: Array | None = None,
    axis: int = 0,
    unsafe: bool = False,
    initial: float | None = None,
    **_: Any,
) -> None:
    if offsets is None and lengths is not None and not unsafe:
        require_values(lengths >= 0, "a segment's length cannot be negative")
        require_values(lengths.sum(-1) == data.shape[axis], "the lengths must add up to the size of the axis")
    combine, empty = _REDUCTIONS[reduce]
    for result, elements in _segments(lengths, offsets):
        part = widened(data[elements])
        total = combine.reduce(
            part, 0, accumulator_dtype(part.dtype, len(part)), initial=empty if initial is None else initial
        )
        is_averaged = reduce == "mean" and (len(part) or initial is None)
        out[result] = np.divide(total, len(part)) if is_averaged else total


@kernel("_segment_reduce_backward")
def segment_reduce_backward(
    out: Array,
    grad: Array,
    output: Array,
    data: Array,
    reduce: str,
    *,
    lengths: Array | None = None,
    offsets: Array | None = None,
    initial: float | None = None,
    **_: Any,
) -> None:
    out[...] = 0
    for result, elements in _segments(lengths, offsets):
        part, own = widened(data[elements]), widened(grad[result])
        if reduce in ("sum", "mean"):
            out[elements] = own / len(part) if reduce == "mean" else own
        elif reduce == "prod":
            out[elements] = own * (1 if initial is None else initial) * _products_of_others(part)
        else:
            is_extreme = (part == output[result]) | np.isnan(part)
            # Eager shares a gradient among equal extremes only if it is positive.
            out[elements] = np.where(is_extreme, np.where(own > 0, own / is_extreme.sum(0), own), 0)


def _products_of_others(part: Array) -> Array:
    ones, dtype = np.ones_like(part[:1]), accumulator_dtype(part.dtype, len(part))
    before, after = (np.cumprod(np.concatenate([ones, values[:-1]]), 0, dtype) for values in (part, part[::-1]))
    return before * after[::-1]
