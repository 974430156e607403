"""Convolutions of images with one filter for each channel. As matrix products they would be mostly copying."""

from __future__ import annotations

import math

import numpy as np
from numpy.lib.stride_tricks import as_strided

from .registry import Array, widened, working_dtype
from .threads import for_each, pieces
from .windows import Windows

_PIECE_ELEMENTS = 1 << 17
# From this many pixels on, a plane is long enough for the inner loop.
_LARGE_PLANE = 400


def correlate_depthwise(out: Array, x: Array, weight: Array, windows: Windows) -> None:
    """Convolve each channel by itself. The inner loop follows memory: pixels of large planes, or else channels."""
    filters = widened(weight)[:, 0]
    lies_in_planes = abs(x.strides[3]) < abs(x.strides[1])
    if lies_in_planes and windows.stride == (1, 1) and math.prod(windows.counts) >= _LARGE_PLANE:
        channels = pieces(len(filters), filters[0].size * math.prod(windows.padded_sizes), 2 * _PIECE_ELEMENTS)
        tasks = [(sample, part) for sample in range(len(x)) for part in channels]
        for_each(tasks, lambda at: _along_pixels(out[at], x[at], filters[at[1]], windows))
    else:
        by_position = np.ascontiguousarray(filters.transpose(1, 2, 0))
        rows = pieces(windows.counts[0], len(filters) * windows.stride[0] * windows.padded_sizes[1], _PIECE_ELEMENTS)
        tasks = [(sample, part) for sample in range(len(x)) for part in rows]
        for_each(tasks, lambda at: _along_channels(out[at[0]], x[at[0]], by_position, windows, at[1]))


def _along_pixels(out: Array, x: Array, filters: Array, windows: Windows) -> None:
    """Convolve each padded plane as one long row, where a kernel position is a shift, and cut the seams off."""
    (height, width), (rows, columns) = windows.padded_sizes, windows.counts
    # The last shift reaches into one more row.
    padded = np.zeros((len(x), height + 1, width), working_dtype(x.dtype))
    padded[windows.inside] = x
    plane, row, pixel = padded.strides
    strides = plane, row * windows.dilation[0], pixel * windows.dilation[1], pixel
    shifts = as_strided(padded, (*filters.shape, rows * width), strides).reshape(len(x), -1, rows * width)
    out[...] = (filters.reshape(len(x), 1, -1) @ shifts).reshape(len(x), rows, width)[..., :columns]


def _along_channels(out: Array, x: Array, filters: Array, windows: Windows, rows: slice) -> None:
    part, band = windows.band(x, rows)
    padded = np.zeros((*band.padded_sizes, len(x)), working_dtype(x.dtype)).transpose(2, 0, 1)
    padded[band.inside] = part
    result = np.empty((*band.counts, len(x)), padded.dtype)
    np.einsum("cijhw,ijc->hwc", band.view(padded), filters, out=result)
    out[:, rows] = result.transpose(2, 0, 1)
