"""Distances between vectors."""

from __future__ import annotations

from metatensor.core.axis_flows import axis_flow
from metatensor.core.checks import known, require
from metatensor.core.dtypes import FLOATS, FULL_FLOATS, INEXACT
from metatensor.core.layout import Layout, contiguous
from metatensor.core.operands import axes, broadcast_shapes, require_argument, require_dtype, same_device, same_dtype
from metatensor.core.operators import Family
from metatensor.core.promotion import Scalar
from metatensor.core.registry import rule
from metatensor.core.strides import fresh, like, packed
from metatensor.core.traits import Promotion

from .pointwise import pointwise


@rule("dist", promotion=Promotion(("input", "other")))
def dist(input: Layout, other: Layout, p: Scalar = 2) -> Layout:
    difference = pointwise(input, other, supported=INEXACT)
    return fresh(difference, (), difference.dtype.to_real())


@rule("_cdist_forward", axes=axis_flow("...ij", x1="...i_", x2="...j_"))
def cdist(x1: Layout, x2: Layout, p: float, compute_mode: int | None) -> Layout:
    result = distances(x1, x2, p)
    if p != 2 or compute_mode == 2:
        require_dtype(result.dtype, FULL_FLOATS)
    return result


@rule("_euclidean_dist", family=Family.PRODUCT, axes=axis_flow("...ij", x1="...i_", x2="...j_"))
def euclidean_dist(x1: Layout, x2: Layout) -> Layout:
    return distances(x1, x2)


def distances(x1: Layout, x2: Layout, p: float = 2.0) -> Layout:
    """One distance for each pair of a point in `x1` and a point in `x2`."""
    require(min(x1.ndim, x2.ndim) >= 2, "both sets of points need 2 axes at least")
    require(x1.shape[-1] == x2.shape[-1], "the points have {} and {} coordinates", x1.shape[-1], x2.shape[-1])
    require_argument(p >= 0, "p cannot be negative: {}", p)
    shape = (*broadcast_shapes(x1.shape[:-2], x2.shape[:-2]), x1.shape[-2], x2.shape[-2])
    return contiguous(shape, require_dtype(same_dtype(x1, x2), FLOATS), same_device(x1, x2))


@rule("_cdist_backward")
def cdist_backward(grad: Layout, x1: Layout, x2: Layout, p: float, distances: Layout) -> Layout:
    shape = (*distances.shape[:-2], *x1.shape[-2:])
    return like(x1) if known(x1.numel * distances.numel == 0) else fresh(x1, shape)


@rule("_pdist_forward")
def pdist(input: Layout, p: float = 2.0) -> Layout:
    count, _ = axes(input, 2, "the points")
    return fresh(input, [count * (count - 1) // 2], require_dtype(input.dtype, FULL_FLOATS))


@rule("_pdist_backward")
def pdist_backward(grad: Layout, input: Layout, p: float, distances: Layout) -> Layout:
    return packed(input)
