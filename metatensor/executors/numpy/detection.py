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
    kept = []
    for image, kind in np.ndindex(scores.shape[:2]):
        order = np.argsort(-scores[image, kind], kind="stable")
        if score_threshold is not None:
            order = order[scores[image, kind, order] > score_threshold]
        kept += [(image, kind, box) for box in best_boxes(low[image], high[image], order, iou_threshold, most)]
    return np.array(kept, np.int64).reshape(-1, 3)


def best_boxes(low: Array, high: Array, order: Array, iou_threshold: float, most: int) -> list[int]:
    """Go through the boxes with these corners in `order`, and keep each that overlaps no kept one too much."""
    areas = (high - low).prod(-1)
    kept: list[int] = []
    while len(order) and len(kept) < most:
        best, order = order[0], order[1:]
        kept.append(best)
        sides = np.minimum(high[order], high[best]) - np.maximum(low[order], low[best])
        shared = np.maximum(sides, 0).prod(-1)
        order = order[~(shared / (areas[order] + areas[best] - shared) > iou_threshold)]
    return kept


def neighbours(start: float, end: float, bins: int, samples: int, size: int) -> tuple[Array, Array]:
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
        rows, down = neighbours(top, bottom, size[0], samples, x.shape[2])
        columns, across = neighbours(left, right, size[1], samples, x.shape[3])
        terms = widened(x[image])[:, rows][..., columns] * down[..., None, None, None] * across
        count, within = down.shape[1] * across.shape[1], (2, 3, 5, 6)
        pooled[...] = 0 if not count else terms.max(within) if takes_largest else terms.sum(within) / count
