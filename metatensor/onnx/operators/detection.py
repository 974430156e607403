"""The operators of object detectors."""

from __future__ import annotations

from ...core.dtypes import float32, int64
from ...tensor.adapter import tensor_from
from ...tensor.shaping import cat
from .registry import Number, Tensor, op, supported


@op("NonMaxSuppression")
def non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    most_per_class: Number = 0,
    iou_threshold: Number = 0.0,
    score_threshold: Number | None = None,
    *,
    center_point_box: int = 0,
) -> Tensor:
    if center_point_box:
        centres, halves = boxes[..., :2], boxes[..., 2:] / 2
        boxes = cat([centres - halves, centres + halves], -1)
    return tensor_from("_suppress_overlaps", boxes, scores, most_per_class, iou_threshold, score_threshold)


@op("RoiAlign", since=16)
def roi_align(
    x: Tensor,
    rois: Tensor,
    batch_indices: Tensor,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Tensor:
    supported(mode in ("avg", "max"), f"the mode {mode!r}")
    corners = rois.to(float32) * spatial_scale
    if coordinate_transformation_mode == "half_pixel":
        corners = corners - 0.5
    else:
        corners = cat([corners[..., :2], corners[..., 2:].maximum(corners[..., :2] + 1)], -1)
    size = [output_height, output_width]
    return tensor_from("_pool_regions", x, corners, batch_indices.to(int64), size, sampling_ratio, mode == "max")


@op("RoiAlign")
def roi_align_without_shift(x: Tensor, rois: Tensor, batch_indices: Tensor, **attributes: Number) -> Tensor:
    return roi_align(x, rois, batch_indices, coordinate_transformation_mode="output_half_pixel", **attributes)
