"""Suppressing overlapping boxes, and pooling regions."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from .registry import Array, kernel, require_values, widened


@kernel("_suppress_overlaps")
def suppress_overlaps(
    out: None, boxes: Array, scores: Array, most: int, iou_threshold: float, score_threshold: float | None
) -> Array:
    # A box may be given by either of its diagonals.
    low, high = np.minimum(boxes[..., :2], boxes[..., 2:]), np.maximum(boxes[..., :2], boxes[..., 2:])
    areas, kept = (high - low).prod(-1), []
    for image, kind in np.ndindex(scores.shape[:2]):
        left = np.argsort(-scores[image, kind], kind="stable")
        if score_threshold is not None:
            left = left[scores[image, kind, left] > score_threshold]
        for _ in range(min(most, len(left))):
            if not len(left):
                break
            best, left = left[0], left[1:]
            kept.append((image, kind, best))
            sides = np.minimum(high[image, left], high[image, best]) - np.maximum(low[image, left], low[image, best])
            shared = np.maximum(sides, 0).prod(-1)
            left = left[~(shared / (areas[image, left] + areas[image, best] - shared) > iou_threshold)]
    return np.array(kept, np.int64).reshape(-1, 3)


def _neighbours(start: float, end: float, bins: int, samples: int, size: int) -> tuple[Array, Array]:
    """The two pixels around each sample of each bin along one axis, and their weights, as `[bins, samples, 2]`."""
    step = (end - start) / np.float32(bins)
    samples = samples or max(math.ceil(step), 0)
    at = start + (np.arange(bins)[:, None] + (np.arange(samples) + 0.5) / max(samples, 1)) * step
    inside = np.clip(at, 0, size - 1)
    pixels = np.minimum(np.floor(inside).astype(np.int64)[..., None] + [0, 1], size - 1)
    weights = np.stack([1 - inside % 1, inside % 1], -1)
    return pixels, weights * ((at >= -1) & (at <= size))[..., None]


@kernel("_pool_regions")
def pool_regions(
    out: Array, x: Array, regions: Array, images: Array, size: Sequence[int], samples: int, takes_largest: bool
) -> None:
    require_values((images >= 0) & (images < len(x)), "an image's index is out of range")
    for pooled, (left, top, right, bottom), image in zip(out, regions, images):
        rows, down = _neighbours(top, bottom, size[0], samples, x.shape[2])
        columns, across = _neighbours(left, right, size[1], samples, x.shape[3])
        terms = widened(x[image])[:, rows][..., columns] * down[..., None, None, None] * across
        count, within = down.shape[1] * across.shape[1], (2, 3, 5, 6)
        pooled[...] = 0 if not count else terms.max(within) if takes_largest else terms.sum(within) / count
