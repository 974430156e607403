"""A float32 convolution with fixed weights, together with the batch norm, residual sum and ReLU after it.

With channels last, a pointwise filter is one matrix product without any copy, and a patch is a few long rows. Filters
of 3x3 take Winograd's form F(2x2, 3x3), as in Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks". It
needs 16 products for four outputs in place of 36, and each output still depends on its own window alone.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from .accumulation import matmul
from .convolution import convolution
from .registry import Array, along
from .threads import BLOCK_ELEMENTS, for_each, row_blocks, share
from .windows import Windows

# The transforms along one axis. Their Kronecker squares do both axes in one product.
_OF_TILE = np.array([[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1]], np.float32)
_OF_FILTER = np.array([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]], np.float32)
_OF_PRODUCT = np.array([[1, 1, 1, 0], [0, 1, -1, -1]], np.float32)
_TILE_TRANSFORM, _FILTER_TRANSFORM, _PRODUCT_TRANSFORM = (np.kron(m, m) for m in (_OF_TILE, _OF_FILTER, _OF_PRODUCT))
# The one of the 16 products that goes into all four outputs as it is, and so can carry the bias.
_IN_EVERY_OUTPUT = 5
# Where all tiles make one block, threads share the 16 products.
_QUARTERS = [slice(start, start + 4) for start in range(0, 16, 4)]
# With fewer channels or tiles, the transforms cost more than they save.
_LEAST_CHANNELS, _LEAST_TILES = 32, 12
# BLAS rearranges all the filters for each product, which pays only if it has enough pixels.
_LEAST_PIXELS = 400
# With AVX-512, OpenBLAS rearranges nothing for a product of at most so many multiplications. The tiles' filters are cut
# into panels of a few output channels to stay below that.
_SMALL_PRODUCT, _PANEL = 10**6, 64
# NumPy's maximum is four times as fast with an array as with a number.
_ZEROS = np.zeros(BLOCK_ELEMENTS, np.float32)


class FusedConvolution:
    """Call it with the result, the input, and the residual if there is one. The residual may be the result itself."""

    def __init__(
        self,
        weight: Array,
        bias: Array | None,
        stride: Sequence[int],
        padding: Sequence[int],
        dilation: Sequence[int],
        groups: int,
        *,
        affine: Sequence[Array] | None,
        limits: tuple[float, float] | None,
    ) -> None:
        """`affine` is a scale and a shift for each channel of the result, and `limits` are what it is clamped to."""
        self._weight, self._scale, self._bias, self._limits = weight, None, bias, limits
        if affine is not None:
            self._scale, shift = affine[0].astype(np.float32), affine[1]
            self._bias = (shift if bias is None else bias * affine[0] + shift).astype(np.float32)
        self._options, self._groups = (stride, padding, dilation), groups
        is_depthwise = weight.shape[:2] == (groups, 1)
        self.takes_channels_last = weight.ndim == 4 and (groups == 1 or is_depthwise)
        is_dense_3x3 = weight.shape[2:] == (3, 3) and {*stride, *dilation, groups} == {1}
        self._suits_winograd = is_dense_3x3 and min(weight.shape[:2]) >= _LEAST_CHANNELS

    @cached_property
    def _scaled(self) -> Array:
        return self._scale_filters(self._weight)

    @cached_property
    def _patch_filters(self) -> Array:
        """A matrix with a row for each element of a patch, which has its channels last."""
        filters = np.ascontiguousarray(self._scale_filters(self._weight).transpose(2, 3, 1, 0))
        return filters.reshape(-1, len(self._weight))

    @cached_property
    def _tile_filters(self) -> Array:
        """For each of the 16 products and each panel, a matrix from the input's channels to the panel's."""
        outputs, inputs = self._weight.shape[:2]
        width = _PANEL if inputs <= 4 * _PANEL else _PANEL // 2
        width = next((divisor for divisor in (width, _PANEL // 2) if outputs % divisor == 0), outputs)
        panels = self._scale_filters(self._weight).reshape(-1, width, inputs, 9).transpose(3, 0, 2, 1)
        return (_FILTER_TRANSFORM @ panels.reshape(9, -1)).reshape(16, -1, inputs, width)

    def _scale_filters(self, filters: Array) -> Array:
        return filters if self._scale is None else filters * along(0, filters.ndim, self._scale)

    def __call__(self, out: Array, x: Array, residual: Array | None = None) -> None:
        has_channels_last = any(image.strides[1] < image.strides[-1] for image in (out, x))
        if self._groups > 1 or out.ndim != 4 or not has_channels_last or not x.size:
            self._in_any_layout(out, x, residual)
            return
        windows = Windows(x.shape[2:], out.shape[2:], self._weight.shape[2:], *self._options)
        out, residual = (image if image is None else image.transpose(0, 2, 3, 1) for image in (out, residual))
        tiles = Windows(x.shape[2:], [-(-count // 2) for count in windows.counts], (4,), (2,), windows.padding, (1,))
        if self._suits_winograd and len(x) * math.prod(tiles.counts) >= _LEAST_TILES:
            self._by_tiles(out, x, residual, tiles, windows)
            return
        patches = _patches(x, windows)
        width = max(out.shape[3], self._weight[0].size // 2)
        pixels = max(BLOCK_ELEMENTS // width, _LEAST_PIXELS)
        for block in row_blocks(out.shape[:3], 2, pixels):
            self._by_patches(out[block], patches[block], None if residual is None else residual[block])

    def _in_any_layout(self, out: Array, x: Array, residual: Array | None) -> None:
        total = out if residual is None else np.empty_like(out)
        convolution(total, x, self._scaled, None, *self._options, False, (), self._groups)
        order = sorted(range(out.ndim), key=lambda axis: -out.strides[axis])
        bias = None if self._bias is None else np.broadcast_to(along(1, out.ndim, self._bias), out.shape)
        images = [image if image is None else image.transpose(order) for image in (out, total, bias, residual)]
        blocks = row_blocks([out.shape[axis] for axis in order], out.ndim)
        for_each(blocks, lambda block: self._finish(*[image if image is None else image[block] for image in images]))

    def _by_patches(self, out: Array, patches: Array, residual: Array | None) -> None:
        total = out if residual is None and out.flags.c_contiguous else np.empty(out.shape, np.float32)
        filters = self._patch_filters
        matmul(patches.reshape(-1, len(filters)), filters, out=total.reshape(-1, out.shape[3]))
        self._finish(out, total, self._bias, residual)

    def _by_tiles(self, out: Array, x: Array, residual: Array | None, tiles: Windows, windows: Windows) -> None:
        patches, filters = _patches(x, tiles), self._tile_filters
        blocks = row_blocks(patches.shape[:3], 2, max(_SMALL_PRODUCT // filters[0, 0].size, 4 * _LEAST_TILES))
        most_tiles = max(math.prod(patches[block].shape[:3]) for block in blocks)

        def work(waiting: Iterator[tuple[slice, ...]]) -> None:
            scratch = np.empty((2, most_tiles * 16 * max(x.shape[1], out.shape[3])), np.float32)
            for samples, rows in waiting:
                total = _winograd(patches[samples, rows], filters, self._bias, scratch)
                block = samples, slice(2 * rows.start, 2 * rows.stop)
                target, added = out[block], None if residual is None else residual[block]
                if np.isfinite(np.vdot(total, total)):
                    self._finish(target, total[:, : target.shape[1], : target.shape[2]], None, added)
                else:
                    # The transforms turn an infinity into NaN, and spread that over its tile.
                    self._by_patches(target, _patches(x, windows)[block], added)

        # BLAS does such small products on the calling thread.
        share(blocks, work)

    def _finish(self, out: Array, total: Array, bias: Array | None, residual: Array | None) -> None:
        """Write `total` to `out`, with the bias and the residual added and within the limits."""
        for addend in bias, residual:
            if addend is not None:
                total += addend
        if self._limits == (0, math.inf) and total.size <= _ZEROS.size:
            np.maximum(total, _ZEROS[: total.size].reshape(total.shape), out=out)
        elif self._limits is not None:
            total.clip(*self._limits, out=out)
        elif total is not out:
            out[...] = total


def _winograd(tiles: Array, filters: Array, bias: Array | None, scratch: Array) -> Array:
    """Convolve 4x4 tiles, as `_patches` gives them, into images with their channels last.

    Each stage reads one half of `scratch` and writes the other, so that both stay in the cache. The result lies there.
    """

    def half(which: int, *shape: int) -> Array:
        return scratch[which, : math.prod(shape)].reshape(shape)

    (samples, rows, columns), count = tiles.shape[:3], math.prod(tiles.shape[:3])
    _, panels, inputs, width = filters.shape
    half(0, *tiles.shape)[...] = tiles
    transformed, products = half(1, 16, 1, count, inputs), half(0, 16, count, panels * width)
    np.matmul(_TILE_TRANSFORM, half(0, count, 16, inputs), out=transformed[:, 0].swapaxes(0, 1))
    by_panel = products.reshape(16, count, panels, width).swapaxes(1, 2)
    for_each(_QUARTERS, lambda part: matmul(transformed[part], filters[part], out=by_panel[part]))
    if bias is not None:
        products[_IN_EVERY_OUTPUT] += bias
    corners = np.matmul(_PRODUCT_TRANSFORM, products.reshape(16, -1), out=half(1, 4, products[0].size))
    images = half(0, samples, rows, 2, columns, 2, panels * width)
    images[...] = corners.reshape(2, 2, samples, rows, columns, -1).transpose(2, 3, 0, 4, 1, 5)
    return images.reshape(samples, 2 * rows, 2 * columns, -1)


def _patches(x: Array, windows: Windows) -> Array:
    """View the windows of images as (samples, rows, columns, kernel's rows, kernel's columns, channels)."""
    is_pointwise = windows.kernel == (1, 1)
    if windows.padded_sizes != windows.sizes or not (is_pointwise or x.strides[1] == x.itemsize):
        padded = np.zeros((len(x), *windows.padded_sizes, x.shape[1]), x.dtype).transpose(0, 3, 1, 2)
        padded[windows.inside] = x
        x = padded
    return windows.view(x).transpose(0, 4, 5, 2, 3, 1)
