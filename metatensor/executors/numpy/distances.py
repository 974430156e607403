"""Distances between vectors."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from .accumulation import summed
from .reductions import norm
from .registry import Array, kernel, widened

kernel("dist")(lambda out, left, right, p=2: norm(widened(left) - widened(right), p, None))


def _differences(left: Array, right: Array) -> Array:
    return widened(left)[..., :, None, :] - widened(right)[..., None, :, :]


@kernel("_cdist_forward", "_euclidean_dist")
def cdist(out: Array, left: Array, right: Array, p: float = 2.0, *_: Any) -> None:
    # One row at a time, since all differences at once can be far larger than the result.
    for row in range(left.shape[-2]):
        out[..., row : row + 1, :] = norm(_differences(left[..., row : row + 1, :], right), p, -1)


@kernel("_pdist_forward")
def pdist(out: Array, points: Array, p: float = 2.0) -> Array:
    first, second = np.triu_indices(len(points), 1)
    return norm(points[first] - points[second], p, -1)


@kernel("_cdist_backward")
def cdist_backward(out: Array, grad: Array, left: Array, right: Array, p: float, distances: Array) -> Array:
    if not distances.size or not left.size:
        return np.zeros_like(out)
    differences, distances = _differences(left, right), distances[..., None]
    shares = (
        np.abs(differences) == distances if math.isinf(p) else (np.abs(differences) / distances) ** (p - 1) * (p > 0)
    )
    return summed(np.where(differences == 0, 0, grad[..., None] * np.sign(differences) * shares), -2)


@kernel("_pdist_backward")
def pdist_backward(out: Array, grad: Array, points: Array, p: float, distances: Array) -> Array:
    square = np.zeros((2, len(points), len(points)), grad.dtype)
    first, second = np.triu_indices(len(points), 1)
    square[:, first, second] = square[:, second, first] = grad, distances
    return cdist_backward(out, square[0], points, points, p, square[1])
