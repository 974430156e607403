"""Sliding windows over the last axes, which convolutions and pooling share."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from .accumulation import accumulator_dtype
from .registry import Array


class Windows:
    """`counts` windows of `kernel` over `sizes`. Arguments may be given once for all axes."""

    def __init__(self, sizes: Sequence[int], counts: Sequence[int], *options: Sequence[int]) -> None:
        self.sizes, self.counts = tuple(sizes), tuple(counts)
        self.kernel, self.stride, self.padding, self.dilation = (
            tuple(numbers) * (len(sizes) // len(numbers)) for numbers in options
        )
        reaches = zip(self.counts, self.kernel, self.stride, self.dilation, self.sizes, self.padding)
        self.padded_sizes = tuple(max((n - 1) * s + (k - 1) * d + 1, size + p) for n, k, s, d, size, p in reaches)
        self.inside: tuple[Any, ...] = (..., *[slice(p, p + size) for p, size in zip(self.padding, self.sizes)])

    def clipped(self) -> Windows:
        """Drop the kernel's positions that lie past the input in every window, as with `ceil_mode`."""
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
        """Unfold the input's windows into an array that is shaped (..., kernel positions, windows)."""
        leading = x.shape[: -len(self.sizes)]
        return self.view(self.padded(x)).reshape(*leading, math.prod(self.kernel), math.prod(self.counts))

    def columns_of_all(self, x: Array) -> Array:
        """From (channels, samples, ...), a view that is shaped (channels, *kernel, samples, *counts)."""
        return np.moveaxis(self.view(self.padded(x)), 1, 1 + len(self.sizes))

    def view(self, padded: Array) -> Array:
        """View a padded input's windows as (..., *kernel, *counts), without a copy."""
        count = len(self.sizes)
        steps = padded.strides[-count:]
        within = [step * dilation for step, dilation in zip(steps, self.dilation)]
        between = [step * stride for step, stride in zip(steps, self.stride)]
        shape = *padded.shape[:-count], *self.kernel, *self.counts
        return as_strided(padded, shape, (*padded.strides[:-count], *within, *between), writeable=False)

    def bands(self, x: Array, most_elements: int) -> Iterator[tuple[slice, Array]]:
        """`columns` for a few rows of windows at a time, so that the patches stay in the cache."""
        per_row = x.size // self.sizes[0] // math.prod(self.sizes[1:]) * math.prod((*self.kernel, *self.counts[1:]))
        is_a_view = math.prod((*self.kernel, *self.stride)) == 1 and self.padded_sizes == self.sizes
        height = self.counts[0] if is_a_view else max(most_elements // max(per_row, 1), 1)
        for first in range(0, self.counts[0], height):
            rows = slice(first, min(first + height, self.counts[0]))
            part, band = self.band(x, rows)
            yield rows, band.columns(part)

    def band(self, x: Array, rows: slice) -> tuple[Array, Windows]:
        """The part of the input that some rows of windows cover, and those windows over that part."""
        count, start = rows.stop - rows.start, rows.start * self.stride[0] - self.padding[0]
        end = start + (count - 1) * self.stride[0] + (self.kernel[0] - 1) * self.dilation[0] + 1
        part = x[(..., slice(max(start, 0), max(end, 0)), *[slice(None)] * (len(self.sizes) - 1))]
        padding = max(-start, 0), *self.padding[1:]
        sizes, counts = part.shape[-len(self.sizes) :], (count, *self.counts[1:])
        return part, Windows(sizes, counts, self.kernel, self.stride, padding, self.dilation)

    def folded(self, columns: Array) -> Array:
        """The adjoint of `columns`: overlapping windows add up."""
        leading = columns.shape[:-2]
        taps, count = columns.shape[-2], columns.shape[-1]
        total = self.blank(leading, accumulator_dtype(columns.dtype, min(taps, count)))
        # The shorter of the two loops runs in Python.
        if taps <= count:
            for position, tap in enumerate(self.taps()):
                total[tap] += columns[..., position, :].reshape(*leading, *self.counts)
        else:
            for number, cell in enumerate(np.ndindex(*self.counts)):
                steps = zip(cell, self.stride, self.dilation, self.kernel)
                window: Any = (..., *[slice(at * s, at * s + (k - 1) * d + 1, d) for at, s, d, k in steps])
                total[window] += columns[..., number].reshape(*leading, *self.kernel)
        return total[self.inside]
