"""torchvision's compiled operators: suppressing boxes, pooling regions, and deformable convolution.

Averaging over a region is a product with one matrix on each side, so its gradient is the product with their transposes.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from .detection import best_boxes, neighbours
from .registry import Array, kernel, require_values, widened

# For each region: its image, and the weights of the rows and the columns in each bin, as `[bins, size]`.
Regions = Iterator[tuple[int, Array, Array]]


@kernel("torchvision::nms")
def nms(out: None, boxes: Array, scores: Array, iou_threshold: float) -> Array:
    order, boxes = np.argsort(-widened(scores), kind="stable"), widened(boxes)
    # The threshold stays a double, as in torchvision.
    return np.array(best_boxes(boxes[:, :2], boxes[:, 2:], order, np.float64(iou_threshold), len(order)), np.int64)


def _scaled(rois: Array, scale: float, images: int) -> Iterator[tuple[int, Array]]:
    """Each region's image, and its start and end in pixels along the rows and then along the columns."""
    require_values((rois[:, 0] > -1) & (rois[:, 0] < images), "an image's index is out of range")
    require_values(np.isfinite(rois), "a region's coordinates are not finite")
    for region in widened(rois):
        yield int(region[0]), region[[[2, 4], [1, 3]],] * scale


def _sampled(
    rois: Array, scale: float, shape: Sequence[int], bins: Sequence[int], samples: int, aligned: bool
) -> Regions:
    """Regions whose bins average bilinear samples."""
    for image, sides in _scaled(rois, scale, shape[0]):
        matrices = []
        for (start, end), count, size in zip(sides - 0.5 if aligned else sides, bins, shape[2:]):
            pixels, weights = neighbours(start, end if aligned else max(end, start + 1), count, max(samples, 0), size)
            matrix = np.zeros((count, size))
            np.add.at(matrix, (np.arange(count)[:, None, None], pixels), weights / max(pixels.shape[1], 1))
            matrices.append(matrix)
        yield image, matrices[0], matrices[1]


def _covered(start: Array, end: Array, bins: int, size: int, limit: int, includes_end: bool) -> Array:
    """Whether each bin along an axis covers each pixel below `limit`. The region's ends are rounded away from 0."""
    first, last = (int(math.copysign(math.floor(abs(float(side)) + 0.5), side)) for side in (start, end))
    edges = np.arange(bins + 1, dtype=start.dtype) * (start.dtype.type(max(last - first + includes_end, 1)) / bins)
    pixels = np.arange(size)
    return (pixels >= first + np.floor(edges[:-1, None])) & (
        pixels < np.minimum(first + np.ceil(edges[1:, None]), limit)
    )


def _averaged(rois: Array, scale: float, shape: Sequence[int], bins: Sequence[int], margin: int) -> Regions:
    """Regions whose bins average whole pixels, other than the last `margin` along each axis."""
    for image, sides in _scaled(rois, scale, shape[0]):
        rows, columns = (
            _covered(start, end, count, size, size - margin, includes_end=False)
            for (start, end), count, size in zip(sides, bins, shape[2:])
        )
        yield (
            image,
            rows / np.maximum(rows.sum(1, keepdims=True), 1),
            columns / np.maximum(columns.sum(1, keepdims=True), 1),
        )


@kernel("torchvision::roi_align")
def roi_align(out: Array, x: Array, rois: Array, scale: float, _: int, __: int, samples: int, aligned: bool) -> None:
    for pooled, (image, rows, columns) in zip(out, _sampled(rois, scale, x.shape, out.shape[2:], samples, aligned)):
        # Only the pixels that are sampled are read, so that a NaN elsewhere stays there.
        down, across = rows.any(0), columns.any(0)
        pooled[...] = rows[:, down] @ widened(x[image][:, down][..., across]) @ columns[:, across].T


@kernel("torchvision::_roi_align_backward")
def roi_align_backward(out: Array, grad: Array, rois: Array, scale: float, *options: Any) -> None:
    *_, samples, aligned = options
    summed = np.zeros(out.shape)
    for part, (image, rows, columns) in zip(grad, _sampled(rois, scale, out.shape, grad.shape[2:], samples, aligned)):
        summed[image] += rows.T @ widened(part) @ columns
    out[...] = summed


def _pool_by_position(out: Sequence[Array], x: Array, regions: Regions) -> None:
    pooled, channels = out
    channels[...] = np.arange(x.shape[1]).reshape(channels.shape[1:])
    for region, (image, rows, columns) in zip(pooled, regions):
        planes = widened(x[image]).reshape(*region.shape, *x.shape[2:])
        region[...] = np.einsum("cijhw,ih,jw->cij", planes, rows, columns, optimize=True)


def _spread_by_position(out: Array, grad: Array, regions: Regions) -> None:
    summed = np.zeros(out.shape)
    for part, (image, rows, columns) in zip(grad, regions):
        summed[image] += np.einsum("cij,ih,jw->cijhw", widened(part), rows, columns).reshape(out.shape[1:])
    out[...] = summed


@kernel("torchvision::ps_roi_align")
def ps_roi_align(
    out: Sequence[Array], x: Array, rois: Array, scale: float, rows: int, columns: int, samples: int
) -> None:
    _pool_by_position(out, x, _sampled(rois, scale, x.shape, (rows, columns), samples, aligned=True))


@kernel("torchvision::_ps_roi_align_backward")
def ps_roi_align_backward(out: Array, grad: Array, rois: Array, _: Array, scale: float, *options: int) -> None:
    _spread_by_position(out, grad, _sampled(rois, scale, out.shape, options[:2], options[2], aligned=True))


@kernel("torchvision::ps_roi_pool")
def ps_roi_pool(out: Sequence[Array], x: Array, rois: Array, scale: float, *options: int) -> None:
    # torchvision leaves out the last row and column here, though not in the gradient.
    _pool_by_position(out, x, _averaged(rois, scale, x.shape, options[:2], margin=1))


@kernel("torchvision::_ps_roi_pool_backward")
def ps_roi_pool_backward(out: Array, grad: Array, rois: Array, _: Array, scale: float, *options: int) -> None:
    _spread_by_position(out, grad, _averaged(rois, scale, out.shape, options[:2], margin=0))


@kernel("torchvision::roi_pool")
def roi_pool(out: Sequence[Array], x: Array, rois: Array, scale: float, *bins: int) -> None:
    largest, places = out
    largest[...], places[...] = 0, -1
    for region, (image, sides) in enumerate(_scaled(rois, scale, len(x))):
        rows, columns = (
            _covered(start, end, count, size, size, includes_end=True)
            for (start, end), count, size in zip(sides, bins, x.shape[2:])
        )
        pixels = x[image].reshape(x.shape[1], x.shape[2] * x.shape[3])
        for row, column in np.ndindex(*bins):
            inside = (np.flatnonzero(rows[row])[:, None] * x.shape[3] + np.flatnonzero(columns[column])).ravel()
            if len(inside):
                largest[region, :, row, column] = pixels[:, inside].max(1)
                places[region, :, row, column] = inside[pixels[:, inside].argmax(1)]


@kernel("torchvision::_roi_pool_backward")
def roi_pool_backward(out: Array, grad: Array, rois: Array, places: Array, *_: float) -> None:
    found = region, channel, _row, _column = np.nonzero(places >= 0)
    summed = np.zeros(out.shape)
    np.add.at(summed, (rois[region, 0].astype(np.int64), channel, *np.divmod(places[found], out.shape[3])), grad[found])
    out[...] = summed


class _Deformation:
    """Where a deformable convolution reads. Samples have the axes `[batch, offset group, tap, place, channel]`."""

    def __init__(self, x: Array, weight: Array, offset: Array, mask: Array, options: Sequence[int]) -> None:
        *geometry, self.groups, offset_groups, use_mask = options
        batch, channels, self._height, self._width = x.shape
        taps, sides = math.prod(weight.shape[2:]), offset.shape[2:]
        shape = batch, offset_groups, taps, math.prod(sides)
        # For the rows and then the columns: stride, padding and dilation, each as `[2, 1, 1]`.
        stride, padding, dilation = np.reshape(geometry, (3, 2, 1, 1))
        regular = (
            np.indices(weight.shape[2:]).reshape(2, -1, 1) * dilation + np.indices(sides).reshape(2, 1, -1) * stride
        )
        shifts = widened(offset).reshape(*shape[:3], 2, shape[3])
        self._rows, self._columns = (
            (regular - padding)[axis].astype(shifts.dtype) + shifts[..., axis, :] for axis in (0, 1)
        )
        self.pixels = widened(x).reshape(batch, offset_groups, channels // offset_groups, -1).swapaxes(2, 3)
        self.mask = widened(mask).reshape(*shape, 1) if use_mask else 1
        self.filters = widened(weight).reshape(self.groups, len(weight) // self.groups, -1)

    def corners(self) -> Iterator[tuple[tuple[Array, ...], Array, Array, Array]]:
        """For each pixel around the samples: its index, its weight, and the weight's slopes along rows and columns."""
        batch, group = np.indices(self._rows.shape, sparse=True)[:2]
        for down, across in np.ndindex(2, 2):
            row, column = np.floor(self._rows) + down, np.floor(self._columns) + across
            inside = (row >= 0) & (row < self._height) & (column >= 0) & (column < self._width)
            place = np.where(inside, row, 0).astype(np.int64) * self._width + np.where(inside, column, 0).astype(
                np.int64
            )
            tall, wide = (1 - abs(self._rows - row)) * inside, (1 - abs(self._columns - column)) * inside
            slopes = (2 * down - 1) * wide, (2 * across - 1) * tall
            yield (batch, group, place), (tall * wide)[..., None], slopes[0], slopes[1]

    def samples(self) -> Array:
        return sum(self.pixels[index] * weight for index, weight, _, _ in self.corners())

    def as_columns(self, samples: Array) -> Array:
        """Samples as `[batch, group, channel and tap, place]`, for a product with the filters."""
        return np.moveaxis(samples, 4, 2).reshape(len(samples), self.groups, self.filters.shape[2], samples.shape[3])


@kernel("torchvision::deform_conv2d")
def deform_conv2d(out: Array, x: Array, weight: Array, offset: Array, mask: Array, bias: Array, *options: int) -> None:
    if out.size:
        reads = _Deformation(x, weight, offset, mask, options)
        summed = reads.filters @ reads.as_columns(reads.samples() * reads.mask)
        out[...] = summed.reshape(out.shape) + bias.reshape(-1, 1, 1)


@kernel("torchvision::_deform_conv2d_backward")
def deform_conv2d_backward(
    out: Sequence[Array], grad: Array, x: Array, weight: Array, offset: Array, mask: Array, _: Array, *options: int
) -> None:
    for result in out:
        result[...] = 0
    if not grad.size:
        return
    of_input, of_weight, of_offset, of_mask, of_bias = out
    reads = _Deformation(x, weight, offset, mask, options)
    samples = reads.samples()
    batch, offset_groups, taps, places, channels = samples.shape
    grouped = widened(grad).reshape(batch, reads.groups, -1, places)
    of_bias[...] = grouped.sum((0, 3)).reshape(of_bias.shape)
    of_weight[...] = (grouped @ reads.as_columns(samples * reads.mask).swapaxes(2, 3)).sum(0).reshape(weight.shape)
    of_columns = reads.filters.swapaxes(1, 2) @ grouped
    of_samples = np.moveaxis(of_columns.reshape(batch, offset_groups, channels, taps, places), 2, 4)
    if options[-1]:
        of_mask[...] = (of_samples * samples).sum(4).reshape(mask.shape)
    of_samples = of_samples * reads.mask
    of_pixels, of_shifts = np.zeros(reads.pixels.shape), np.zeros((batch, offset_groups, taps, 2, places))
    for index, share, *slopes in reads.corners():
        np.add.at(of_pixels, index, of_samples * share)
        of_shifts += np.stack(slopes, 3) * (of_samples * reads.pixels[index]).sum(4)[:, :, :, None]
    of_input[...], of_offset[...] = of_pixels.swapaxes(2, 3).reshape(x.shape), of_shifts.reshape(offset.shape)
