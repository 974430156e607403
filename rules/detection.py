"""What object detectors need beyond ATen, as ONNX defines it."""

from __future__ import annotations

from collections.abc import Sequence

from metatensor.core.checks import require, value_dependent_size
from metatensor.core.dtypes import FLOATS, int64
from metatensor.core.layout import Layout
from metatensor.core.operands import axes, require_dtype, require_shape, valid_shape
from metatensor.core.registry import rule
from metatensor.core.strides import fresh
from metatensor.symbolic import Size, maximum, minimum


@rule("_suppress_overlaps")
def suppress_overlaps(
    boxes: Layout, scores: Layout, most: Size, iou_threshold: float, score_threshold: float | None
) -> Layout:
    """The image, class and number of each box that overlaps no better one too much, for `most` boxes of a class."""
    images, classes, count = axes(scores, 3, "the scores")
    require_shape(boxes, (images, count, 4), "the boxes")
    return fresh(boxes, (value_dependent_size(images * classes * minimum(count, maximum(most, 0))), 3), int64)


@rule("_pool_regions")
def pool_regions(
    input: Layout, regions: Layout, images: Layout, size: Sequence[Size], samples: int, takes_largest: bool
) -> Layout:
    """Each region `(left, top, right, bottom)` of its image, sampled bilinearly and pooled to `size`."""
    _, channels, height, width = axes(input, 4, "the input")
    require((height > 0) & (width > 0), "the images are empty")
    (count,) = axes(images, 1, "the images' indices")
    require_shape(regions, (count, 4), "the regions")
    return fresh(input, (count, channels, *valid_shape(size)), require_dtype(input.dtype, FLOATS))
