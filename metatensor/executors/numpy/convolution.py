"""Convolutions as matrix products with the input's patches."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .accumulation import accumulator_dtype, matmul, summed
from .depthwise import correlate_depthwise
from .registry import Array, along, kernel, widened, working_dtype
from .threads import pieces
from .windows import Windows

_BAND_ELEMENTS, _MOST_BAND_ELEMENTS = 3 << 16, 1 << 20
# Samples with fewer windows than this share one product.
_FEW_WINDOWS = 256
# The depthwise kernel adds its taps one at a time.
_MOST_DEPTHWISE_TAPS = 1024


def _filters(weight: Array, groups: int) -> Array:
    return widened(weight).reshape(groups, len(weight) // groups, -1)


def _patches(windows: Windows, sample: Array, groups: int) -> Array:
    return windows.columns(widened(sample)).reshape(groups, -1, math.prod(windows.counts))


def _correlate(out: Array, x: Array, weight: Array, windows: Windows, groups: int) -> None:
    if groups == x.shape[1] == len(weight) > 1 and x.ndim == 4 and x.size and weight[0].size <= _MOST_DEPTHWISE_TAPS:
        correlate_depthwise(out, x, weight, windows)
        return
    filters = _filters(weight, groups)
    # BLAS rearranges all the filters for each product, which pays only if it has enough patches.
    most_elements = min(max(_BAND_ELEMENTS, 2 * weight.size), _MOST_BAND_ELEMENTS)
    area = math.prod(windows.counts)
    for samples in pieces(len(x), groups * filters.shape[2] * area, most_elements):
        if samples.stop - samples.start > 1 and 0 < area < _FEW_WINDOWS:
            patches = windows.columns_of_all(widened(x[samples]).swapaxes(0, 1))
            product = matmul(filters, patches.reshape(groups, filters.shape[2], -1))
            out[samples] = product.reshape(len(weight), -1, *windows.counts).swapaxes(0, 1)
            continue
        for sample, target in zip(x[samples], out[samples]):
            for rows, columns in windows.bands(widened(sample), most_elements):
                part, patches = target[:, rows], columns.reshape(groups, -1, columns.shape[-1])
                if target.flags.c_contiguous and target.dtype == filters.dtype:
                    matmul(filters, patches, out=part.reshape(*filters.shape[:2], -1))
                else:
                    part[...] = matmul(filters, patches).reshape(part.shape)


def _spread(out: Array, x: Array, weight: Array, windows: Windows, groups: int) -> None:
    """The adjoint of `_correlate`."""
    filters = _filters(weight, groups)
    for sample, target in zip(x, out):
        columns = matmul(filters.mT, widened(sample).reshape(*filters.shape[:2], -1))
        target[...] = windows.folded(columns.reshape(len(target), -1, columns.shape[-1]))


def _windows(x: Array, y: Array, weight: Array, transposed: bool, *options: Sequence[int]) -> Windows:
    wide, narrow = (y, x) if transposed else (x, y)
    return Windows(wide.shape[2:], narrow.shape[2:], weight.shape[2:], *options)


@kernel("convolution", "_convolution")
def convolution(
    out: Array,
    x: Array,
    weight: Array,
    bias: Array | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    output_padding: Any,
    groups: int,
    *_: bool,
) -> Array:
    result = out if working_dtype(out.dtype) == out.dtype else np.empty(out.shape, working_dtype(out.dtype))
    windows = _windows(x, out, weight, transposed, stride, padding, dilation)
    (_spread if transposed else _correlate)(result, x, weight, windows, groups)
    if bias is not None:
        result += along(1, out.ndim, widened(bias))
    return result


@kernel("convolution_backward")
def convolution_backward(
    out: Any,
    grad: Array,
    x: Array,
    weight: Array,
    bias_sizes: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    output_padding: Any,
    groups: int,
    output_mask: Any,
) -> None:
    if x.shape[1] == 0:
        # Without channels, nothing reaches the output.
        for gradient in out:
            if gradient is not None:
                gradient[...] = 0
        return
    windows = _windows(x, grad, weight, transposed, stride, padding, dilation)
    if out[0] is not None:
        (_correlate if transposed else _spread)(out[0], grad, weight, windows, groups)
    if out[1] is not None:
        total = np.zeros_like(_filters(weight, groups), accumulator_dtype(weight.dtype, len(x)))
        for wide, narrow in zip(grad, x) if transposed else zip(x, grad):
            total += matmul(widened(narrow).reshape(*total.shape[:2], -1), _patches(windows, wide, groups).mT)
        out[1][...] = total.reshape(weight.shape)
    if out[2] is not None:
        out[2][...] = summed(grad, (0, *range(2, grad.ndim)))


@kernel("slow_conv_transpose2d")
def slow_conv_transpose2d(
    out: Array,
    x: Array,
    weight: Array,
    kernel_size: Any,
    bias: Array | None = None,
    stride: Any = (1,),
    padding: Any = (0,),
    output_padding: Any = (0,),
    dilation: Any = (1,),
) -> Array:
    batch = np.s_[None] if x.ndim == 3 else ...
    return convolution(out[batch], x[batch], weight, bias, stride, padding, dilation, True, output_padding, 1).reshape(
        out.shape
    )


def _patch_windows(sizes: Sequence[int], kernel: Any, dilation: Any, padding: Any, stride: Any) -> Windows:
    counts = [(n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, d, p, s in zip(sizes, kernel, dilation, padding, stride)]
    return Windows(sizes, counts, kernel, stride, padding, dilation)


@kernel("im2col")
def im2col(out: Array, x: Array, *options: Any) -> Array:
    return _patch_windows(x.shape[-2:], *options).columns(x).reshape(out.shape)


@kernel("col2im")
def col2im(out: Array, columns: Array, sizes: Any, *options: Any) -> Array:
    return _patch_windows(sizes, *options).folded(widened(columns).reshape(*out.shape[:-2], -1, columns.shape[-1]))
