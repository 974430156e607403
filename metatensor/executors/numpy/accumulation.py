"""Adding up many terms without losing precision.

A float32 total that takes its terms one at a time stops growing at 2**24 of them, and drifts long before. NumPy avoids
that only along the axis that is innermost in memory, and BLAS not at all, so kernels add up with these functions.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .registry import Array, widened, working_dtype

# So many terms may be added one at a time. The error is then at most about 16 units in the last place.
_FEW_TERMS = 64
_FOLD = 32
# BLAS keeps several totals or works in blocks. The first length covers the layers of usual models.
LONGEST_PRODUCT, _PRODUCT_PIECE = 1 << 14, 1 << 11


def accumulator_dtype(dtype: np.dtype[Any], terms: float = math.inf) -> np.dtype[Any]:
    """The dtype of a total that takes this many terms one at a time."""
    dtype = working_dtype(dtype)
    return np.promote_types(dtype, np.float64) if dtype.kind in "fc" and terms > _FEW_TERMS else dtype


def summed(x: Array, axes: int | Sequence[int] | None = None, keepdims: bool = False) -> Array:
    """`np.sum` in the working dtype, with an error that grows with the logarithm of the count, for any strides."""
    x = widened(x)
    axes = _as_tuple(axes, x.ndim)
    is_innermost = x.flags.c_contiguous and min(axes, default=0) == x.ndim - len(axes)
    if is_innermost or x.dtype.kind not in "fc" or not x.size or term_count(x, axes) <= _FEW_TERMS:
        return x.sum(axes, keepdims=keepdims)
    # The longest axis goes first, so that the partial sums are small.
    for axis in sorted(axes, key=lambda axis: (-x.shape[axis], -axis)):
        while x.shape[axis] > _FEW_TERMS and not _is_innermost(x, axis):
            x = _folded(x, axis)
        x = np.add.reduce(x, axis, keepdims=True)
    return x if keepdims else x.squeeze(axes)


def averaged(x: Array, axes: int | Sequence[int] | None = None, keepdims: bool = False) -> Array:
    """`np.mean`, by way of `summed`."""
    return summed(x, axes, keepdims) / term_count(x, axes)


def term_count(x: Array, axes: int | Sequence[int] | None) -> int:
    """How many elements go into each result of a reduction over `axes`."""
    return math.prod([x.shape[axis] for axis in _as_tuple(axes, x.ndim)])


def _as_tuple(axes: int | Sequence[int] | None, ndim: int) -> tuple[int, ...]:
    if axes is None or not ndim:
        return tuple(range(ndim))
    return (axes % ndim,) if isinstance(axes, int) else tuple([axis % ndim for axis in axes])


def _is_innermost(x: Array, axis: int) -> bool:
    """Whether NumPy's inner loop runs along this axis, where it adds in pairs."""
    others = [abs(step) for other, step in enumerate(x.strides) if other != axis and x.shape[other] > 1]
    return bool(0 < abs(x.strides[axis]) < min(others, default=math.inf))


def _folded(x: Array, axis: int) -> Array:
    """Cut an axis into stretches of equal length, and add them together. That keeps NumPy's inner loop long."""
    length = x.shape[axis] // _FOLD
    head, rest = np.split(x, [length * _FOLD], axis)
    total = np.add.reduce(head.reshape(*x.shape[:axis], _FOLD, length, *x.shape[axis + 1 :]), axis)
    total[(*[slice(None)] * axis, slice(1))] += np.add.reduce(rest, axis, keepdims=True)
    return total


def add_at(target: Array, key: Any, values: Array, terms: float = math.inf) -> None:
    """`np.add.at`, with each total rounded once unless none takes more than a few `terms`.

    The time is that of the elements named, not of the whole target.
    """
    dtype = accumulator_dtype(target.dtype, terms)
    if dtype == target.dtype:
        np.add.at(target, key, values)
        return
    totals = np.empty(target.shape, dtype)
    totals[key] = target[key]
    np.add.at(totals, key, np.asarray(values, totals.dtype))
    target[key] = totals[key]


def matmul(left: Array, right: Array, out: Array | None = None) -> Array:
    """`np.matmul`. A long inner axis goes to BLAS in pieces, whose products add up in double precision."""
    length = left.shape[-1]
    if length <= LONGEST_PRODUCT or left.dtype.kind not in "fc":
        return np.matmul(left, right, out=out)
    total: Array = None
    for start in range(0, length, _PRODUCT_PIECE):
        piece = slice(start, start + _PRODUCT_PIECE)
        product = left[..., piece] @ (right[piece] if right.ndim == 1 else right[..., piece, :])
        if total is None:
            total = np.array(product, accumulator_dtype(product.dtype, length / _PRODUCT_PIECE))
        else:
            total += product
    if out is None:
        return total.astype(np.result_type(left, right), copy=False)
    out[...] = total
    return out
