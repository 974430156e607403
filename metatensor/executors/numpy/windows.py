"""Sliding windows over the last axes, which convolutions and pooling share."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from .registry import Array


class Windows:
    """`counts` windows of `kernel` over `sizes`. Arguments may be given once for all axes."""

    def __init__(self, sizes: Sequence[int], counts: Sequence[int], *options: Sequence[int]) -> None:
        self.sizes, self.counts = tuple(sizes), tuple(counts)
        self.kernel, self.stride, self.padding, self.dilation = (
            tuple(each) * (len(sizes) // len(each)) for each in options
        )
        reaches = zip(self.counts, self.kernel, self.stride, self.dilation, self.sizes, self.padding)
        self.padded_sizes = tuple(max((n - 1) * s + (k - 1) * d + 1, size + p) for n, k, s, d, size, p in reaches)
        self.inside = (..., *[slice(p, p + size) for p, size in zip(self.padding, self.sizes)])

    def clipped(self) -> Windows:
        """Without the kernel's positions that lie past the input in every window, as with `ceil_mode`."""
        reaches = zip(self.kernel, self.sizes, self.padding, self.dilation)
        kernel = [min(k, (size + p - 1) // d + 1) for k, size, p, d in reaches]
        return Windows(self.sizes, self.counts, kernel, self.stride, self.padding, self.dilation)

    def blank(self, leading: Sequence[int], dtype: np.dtype[Any], fill: Any = 0) -> Array:
        return np.full((*leading, *self.padded_sizes), fill, dtype)

    def padded(self, x: Array, fill: Any = 0) -> Array:
        if self.padded_sizes == self.sizes:
            return x
        result = self.blank(x.shape[: -len(self.sizes)], x.dtype, fill)
        result[self.inside] = x
        return result

    def taps(self) -> Iterator[tuple[Any, ...]]:
        """For each position in the kernel, the index of that position in every window."""
        for position in np.ndindex(*self.kernel):
            steps = zip(position, self.dilation, self.stride, self.counts)
            yield (..., *[slice(at * d, at * d + (n - 1) * s + 1, s) for at, d, s, n in steps])

    def columns(self, x: Array) -> Array:
        """Shaped (..., kernel positions, windows)."""
        padded, leading = self.padded(x), x.shape[: -len(self.sizes)]
        taps = [padded[tap] for tap in self.taps()]
        stacked = taps[0] if len(taps) == 1 else np.stack(taps, len(leading))
        return stacked.reshape(*leading, len(taps), math.prod(self.counts))

    def bands(self, x: Array, most_elements: int) -> Iterator[tuple[slice, Array]]:
        """`columns` for a few rows of windows at a time, so that the patches stay in the cache."""
        per_row = x.size // self.sizes[0] // math.prod(self.sizes[1:]) * math.prod((*self.kernel, *self.counts[1:]))
        is_a_view = math.prod((*self.kernel, *self.stride)) == 1 and self.padded_sizes == self.sizes
        height = self.counts[0] if is_a_view else max(most_elements // max(per_row, 1), 1)
        for first in range(0, self.counts[0], height):
            count, start = min(height, self.counts[0] - first), first * self.stride[0] - self.padding[0]
            end = start + (count - 1) * self.stride[0] + (self.kernel[0] - 1) * self.dilation[0] + 1
            part = x[(..., slice(max(start, 0), max(end, 0)), *[slice(None)] * (len(self.sizes) - 1))]
            padding = max(-start, 0), *self.padding[1:]
            band = Windows(
                part.shape[-len(self.sizes) :],
                (count, *self.counts[1:]),
                self.kernel,
                self.stride,
                padding,
                self.dilation,
            )
            yield slice(first, first + count), band.columns(part)

    def folded(self, columns: Array) -> Array:
        """The adjoint of `columns`: overlapping windows add up."""
        leading = columns.shape[:-2]
        total = self.blank(leading, columns.dtype)
        for position, tap in enumerate(self.taps()):
            total[tap] += columns[..., position, :].reshape(*leading, *self.counts)
        return total[self.inside]
