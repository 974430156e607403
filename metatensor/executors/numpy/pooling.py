"""Pooling and unpooling. Indices count through the flattened spatial axes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from .accumulation import accumulator_dtype, add_at
from .indexing import from_zero
from .registry import Array, kernel, widened, working_dtype
from .resampling import resampled
from .threads import for_each, row_blocks
from .windows import Windows

_PIECE_ELEMENTS = 1 << 17


def _flat(x: Array, count: int) -> Array:
    return x.reshape(math.prod(x.shape[:-count]), math.prod(x.shape[-count:]))


def _max_pool(
    count: int, out: Any, x: Array, kernel: Any, stride: Any = (), padding: Any = (0,), dilation: Any = (1,), *_: bool
) -> None:
    sizes = x.shape[-count:]
    windows = Windows(sizes, out[0].shape[-count:], kernel, stride or kernel, padding, dilation).clipped()
    taps = math.prod(windows.kernel)
    positions = windows.view(windows.padded(np.arange(math.prod(sizes)).reshape(sizes), -1)).reshape(taps, -1)
    # Among equal elements the first that is no padding wins, so it gets the highest rank.
    ranks = (np.arange(taps, 0, -1)[:, None] * (positions >= 0)).astype(np.min_scalar_type(taps))
    each_window = np.arange(positions.shape[1])

    def pool(block: tuple[slice, ...]) -> None:
        piece = widened(x[block])
        padded = windows.padded(piece, -np.inf if piece.dtype.kind == "f" else np.iinfo(piece.dtype).min)
        columns = windows.view(padded).reshape(*piece.shape[:-count], *positions.shape)
        best = columns.max(-2, keepdims=True)
        wins = (columns == best) | (columns != columns)
        winners = np.minimum(taps - (wins * ranks).max(-2), taps - 1)
        out[0][block] = best.reshape(out[0][block].shape)
        out[1][block] = positions[winners, each_window].reshape(out[1][block].shape)

    # Piece by piece, since the columns are several times as large as the input.
    leading = x.ndim - count
    for_each(row_blocks((*x.shape[:leading], positions.size), leading, _PIECE_ELEMENTS) if leading else [()], pool)


def max_pool_values(out: Array, x: Array, *options: Sequence[int]) -> None:
    """A 2-D max-pool of floats without its indices, one axis at a time. The options are those of `Windows`."""
    windows = Windows(x.shape[-2:], out.shape[-2:], *options).clipped()
    lower = np.empty_like(x, shape=(*x.shape[:-2], out.shape[-2], x.shape[-1]))
    for axis, source, target in (0, x.mT, lower.mT), (1, lower, out):
        stride, size = windows.stride[axis], windows.sizes[axis]
        target[...] = -np.inf
        for tap in range(windows.kernel[axis]):
            shift = tap * windows.dilation[axis] - windows.padding[axis]
            # The windows in which this position is no padding.
            first, end = max(-(shift // stride), 0), min((size - 1 - shift) // stride + 1, target.shape[-1])
            if first < end:
                part = target[..., first:end]
                np.maximum(part, source[..., first * stride + shift :: stride][..., : end - first], out=part)


def _averaging(
    count: int,
    x: Array,
    y: Array,
    kernel: Any,
    stride: Any = (),
    padding: Any = (0,),
    ceil_mode: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> tuple[Windows, Any]:
    windows = Windows(x.shape[-count:], y.shape[-count:], kernel, stride or kernel, padding, (1,))
    lengths = []
    for size, number, width, step, pad in zip(
        windows.sizes, windows.counts, windows.kernel, windows.stride, windows.padding
    ):
        starts, margin = np.arange(number) * step - pad, pad * counts_padding
        lengths.append(np.minimum(starts + width, size + margin) - np.maximum(starts, -margin))
    return windows.clipped(), divisor or reduce(np.multiply.outer, lengths)


def _avg_pool(count: int, out: Array, x: Array, *options: Any) -> Array:
    windows, divisors = _averaging(count, x, out, *options)
    padded = windows.padded(widened(x))
    dtype = accumulator_dtype(x.dtype, math.prod(windows.kernel))
    if dtype != padded.dtype or math.prod(windows.kernel) > out.size:
        return windows.view(padded).sum(tuple(range(-2 * count, -count)), dtype) / divisors
    return sum(padded[tap] for tap in windows.taps()) / divisors


def _avg_pool_backward(count: int, out: Array, grad: Array, x: Array, *options: Any) -> Array:
    windows, divisors = _averaging(count, x, grad, *options)
    shares = widened(grad) / divisors
    columns = shares.reshape(*x.shape[:-count], 1, math.prod(windows.counts))
    return windows.folded(np.broadcast_to(columns, (*x.shape[:-count], math.prod(windows.kernel), columns.shape[-1])))


def _adaptive_bounds(size: int, count: int) -> tuple[Array, Array]:
    steps = np.arange(count)
    return steps * size // count, -(-(steps + 1) * size // count)


def _adaptive_weights(size: int, count: int) -> Array:
    (starts, ends), positions = _adaptive_bounds(size, count), np.arange(size)
    return ((positions >= starts[:, None]) & (positions < ends[:, None])) / (ends - starts)[:, None]


def _adaptive_avg_pool(count: int, out: Array, x: Array, _: Any) -> Array:
    return resampled(x, list(map(_adaptive_weights, x.shape[-count:], out.shape[-count:])))


def _adaptive_avg_pool_backward(count: int, out: Array, grad: Array, x: Array) -> Array:
    return resampled(grad, [matrix.T for matrix in map(_adaptive_weights, x.shape[-count:], grad.shape[-count:])])


def _largest_in(out: Any, x: Array, bounds: Sequence[tuple[Array, Array]]) -> None:
    """Write each window's maximum and its index. `bounds` has the windows' starts and ends for each spatial axis."""
    count = len(bounds)
    positions = np.arange(math.prod(x.shape[-count:])).reshape(x.shape[-count:])
    for cell in np.ndindex(*out[0].shape[-count:]):
        window: Any = (..., *[slice(starts[at], ends[at]) for at, (starts, ends) in zip(cell, bounds)])
        values = widened(x[window]).reshape(*x.shape[:-count], -1)
        out[0][(..., *cell)], out[1][(..., *cell)] = (values.max(-1), positions[window].ravel()[values.argmax(-1)])


def _adaptive_max_pool(count: int, out: Any, x: Array, sizes: Any) -> None:
    _largest_in(out, x, list(map(_adaptive_bounds, x.shape[-count:], sizes)))


def _fractional_max_pool(count: int, out: Any, x: Array, kernel: Any, sizes: Any, samples: Array) -> None:
    for plane in np.ndindex(*x.shape[:-count]):
        # For images, the first sample belongs to the width.
        draws, bounds = widened(samples)[(0, *plane)[-2:]][:: -1 if count == 2 else 1], []
        for size, width, number, draw in zip(x.shape[-count:], kernel, sizes, draws):
            slope = draw.dtype.type((size - width) / max(number - 1, 1))
            starts = ((np.arange(number, dtype=draw.dtype) + draw) * slope).astype(int) - int(draw * slope)
            starts[-1] = size - width
            bounds.append((starts, starts + width))
        _largest_in([result[plane] for result in out], x[plane], bounds)


def _to_indices(count: int, out: Array, values: Array, indices: Array, adds: bool) -> Array:
    total = _flat(np.zeros(out.shape, working_dtype(out.dtype)), count)
    key = np.arange(len(total))[:, None], _flat(indices, count)
    if adds:
        add_at(total, key, _flat(widened(values), count))
    else:
        total[key] = _flat(values, count)
    return total.reshape(out.shape)


def _register(count: int) -> None:
    for name, function in (
        ("max_pool{}d_with_indices", _max_pool),
        ("avg_pool{}d", _avg_pool),
        ("avg_pool{}d_backward", _avg_pool_backward),
        ("_adaptive_avg_pool{}d", _adaptive_avg_pool),
        ("_adaptive_avg_pool{}d_backward", _adaptive_avg_pool_backward),
        ("adaptive_max_pool{}d", _adaptive_max_pool),
        ("fractional_max_pool{}d", _fractional_max_pool),
    ):
        kernel(name.format(count))(partial(function, count))
    kernel(f"max_unpool{count}d")(lambda out, x, indices, *_: _to_indices(count, out, x, from_zero(indices), False))
    stems = "max_pool{}d_with_indices", "adaptive_max_pool{}d", "fractional_max_pool{}d"
    kernel(*[f"{stem.format(count)}_backward" for stem in stems])(
        lambda out, grad, *rest: _to_indices(count, out, grad, rest[-1], True)
    )


_register(2)
_register(3)
