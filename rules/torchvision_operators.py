"""torchvision's compiled operators. They are found by name, so nothing here needs torchvision."""

from __future__ import annotations

from metatensor.core.checks import require, value_dependent_size
from metatensor.core.dtypes import DType, float16, float32, float64, int32, int64
from metatensor.core.layout import Layout, contiguous
from metatensor.core.operands import (
    axes,
    require_argument,
    require_dtype,
    require_shape,
    same_device,
    same_dtype,
    valid_shape,
)
from metatensor.core.registry import rule
from metatensor.symbolic import Size, maximum, minimum, product
from metatensor.values.ranges import ValueRange

_FLOATS = (float16, float32, float64)


@rule("torchvision::nms", values=lambda scores: ValueRange(0, scores.shape[0] - 1))
def nms(dets: Layout, scores: Layout, iou_threshold: float) -> Layout:
    """The positions of the boxes that overlap no better one too much. The best box is always among them."""
    (count,) = axes(scores, 1, "the scores")
    require_shape(dets, (count, 4), "the boxes")
    device = same_device(dets, scores)
    if device.type == "cpu":
        require_dtype(same_dtype(dets, scores), (float32, float64))
    return contiguous([value_dependent_size(count, minimum(count, 1))], int64, device)


def _made(shape: tuple[Size, ...], *operands: Layout, dtype: DType | None = None) -> Layout:
    """A contiguous result for operands that must be floats of one dtype, on one device."""
    shared = require_dtype(same_dtype(*operands), _FLOATS)
    return contiguous(valid_shape(shape), dtype or shared, same_device(*operands))


def _pooled(input: Layout, rois: Layout, height: Size, width: Size, by_position: bool) -> tuple[Layout, Layout]:
    """The pooled regions, and an index for each element. `by_position` gives each bin channels of its own."""
    _, channels, _, _ = axes(input, 4, "the input")
    count, columns = axes(rois, 2, "the regions")
    require(columns == 5, "a region is an image's index and four coordinates, not {} numbers", columns)
    if by_position:
        require_argument(height * width > 0, "there must be some bins, not {} by {}", height, width)
        reason = "{} channels cannot be shared out among {} by {} bins"
        require(channels % (height * width) == 0, reason, channels, height, width)
        channels //= height * width
    shape = count, channels, height, width
    return _made(shape, input, rois), _made(shape, input, rois, dtype=int32)


@rule("torchvision::roi_align")
def roi_align(
    input: Layout,
    rois: Layout,
    spatial_scale: float,
    pooled_height: Size,
    pooled_width: Size,
    sampling_ratio: int,
    aligned: bool,
) -> Layout:
    return _pooled(input, rois, pooled_height, pooled_width, by_position=False)[0]


@rule("torchvision::roi_pool")
def roi_pool(
    input: Layout, rois: Layout, spatial_scale: float, pooled_height: Size, pooled_width: Size
) -> tuple[Layout, Layout]:
    return _pooled(input, rois, pooled_height, pooled_width, by_position=False)


@rule("torchvision::ps_roi_align", "torchvision::ps_roi_pool")
def ps_roi_pool(
    input: Layout, rois: Layout, spatial_scale: float, pooled_height: Size, pooled_width: Size, sampling_ratio: int = 0
) -> tuple[Layout, Layout]:
    return _pooled(input, rois, pooled_height, pooled_width, by_position=True)


@rule("torchvision::_roi_align_backward")
def roi_align_backward(
    grad: Layout,
    rois: Layout,
    spatial_scale: float,
    pooled_height: Size,
    pooled_width: Size,
    batch_size: Size,
    channels: Size,
    height: Size,
    width: Size,
    sampling_ratio: int,
    aligned: bool,
) -> Layout:
    return _made((batch_size, channels, height, width), grad, rois)


@rule("torchvision::_roi_pool_backward", "torchvision::_ps_roi_pool_backward")
def roi_pool_backward(
    grad: Layout,
    rois: Layout,
    indices: Layout,
    spatial_scale: float,
    pooled_height: Size,
    pooled_width: Size,
    batch_size: Size,
    channels: Size,
    height: Size,
    width: Size,
) -> Layout:
    return _made((batch_size, channels, height, width), grad, rois)


@rule("torchvision::_ps_roi_align_backward")
def ps_roi_align_backward(
    grad: Layout,
    rois: Layout,
    indices: Layout,
    spatial_scale: float,
    pooled_height: Size,
    pooled_width: Size,
    sampling_ratio: int,
    batch_size: Size,
    channels: Size,
    height: Size,
    width: Size,
) -> Layout:
    return _made((batch_size, channels, height, width), grad, rois)


def _steps(size: Size, kernel: Size, stride: Size, padding: Size, dilation: Size) -> Size:
    """The result's size along an axis. torchvision divides towards zero, so a kernel may overhang the only step."""
    is_valid = (kernel > 0) & (stride > 0) & (padding >= 0) & (dilation > 0)
    require_argument(is_valid, "kernel, stride and dilation must be positive, and the padding not negative")
    room = size + 2 * padding - dilation * (kernel - 1) - 1
    require(room > -stride, "a size of {} is too small for a kernel of {}", size, kernel)
    return maximum(room, 0) // stride + 1


@rule("torchvision::deform_conv2d", flops=lambda weight, result: 2 * result.numel * product(weight.shape[1:]))
def deform_conv2d(
    input: Layout,
    weight: Layout,
    offset: Layout,
    mask: Layout,
    bias: Layout,
    stride_h: Size,
    stride_w: Size,
    pad_h: Size,
    pad_w: Size,
    dilation_h: Size,
    dilation_w: Size,
    groups: Size,
    offset_groups: Size,
    use_mask: bool,
) -> Layout:
    batch, channels, height, width = axes(input, 4, "the input")
    filters, per_group, rows, columns = axes(weight, 4, "the weight")
    require(
        channels == per_group * groups,
        "the input has {} channels, the weight expects a multiple of {}",
        channels,
        per_group,
    )
    require_argument((groups > 0) & (offset_groups > 0), "there must be at least one group")
    require(filters % groups == 0, "{} filters cannot be shared out among {} groups", filters, groups)
    require(channels % offset_groups == 0, "{} channels do not go with {} groups of offsets", channels, offset_groups)
    sides = _steps(height, rows, stride_h, pad_h, dilation_h), _steps(width, columns, stride_w, pad_w, dilation_w)
    taps = offset_groups * rows * columns
    require_shape(offset, (batch, 2 * taps, *sides), "the offsets")
    if use_mask:
        require_shape(mask, (batch, taps, *sides), "the mask")
    require(bias.numel == filters, "the bias has {} elements for {} filters", bias.numel, filters)
    return _made((batch, filters, *sides), input, weight, offset, mask)


@rule("torchvision::_deform_conv2d_backward", flops=lambda grad, weight: 4 * grad.numel * product(weight.shape[1:]))
def deform_conv2d_backward(
    grad: Layout,
    input: Layout,
    weight: Layout,
    offset: Layout,
    mask: Layout,
    bias: Layout,
    stride_h: Size,
    stride_w: Size,
    pad_h: Size,
    pad_w: Size,
    dilation_h: Size,
    dilation_w: Size,
    groups: Size,
    offset_groups: Size,
    use_mask: bool,
) -> tuple[Layout, ...]:
    return tuple(_made(operand.shape, operand) for operand in (input, weight, offset, mask, bias))
