"""Interpolation, as one matrix of weights for each axis, and sampling on a grid."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from .accumulation import matmul, summed
from .registry import Array, along, kernel, widened

_BILINEAR, _NEAREST, _BICUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)


def resampled(x: Array, matrices: Sequence[Array]) -> Array:
    x = widened(x) if x.dtype.kind not in "iu" else x.astype(np.float32)
    for axis, weights in enumerate(matrices, -len(matrices)):
        x = np.moveaxis(_weighted_sums(np.moveaxis(x, axis, -1), weights.T.astype(x.dtype)), -1, axis)
    return x


def _weighted_sums(x: Array, weights: Array) -> Array:
    """`x @ weights`, in which an infinity or a NaN reaches only the results that give it a weight."""
    is_finite = np.isfinite(x)
    if is_finite.all():
        return matmul(x, weights)
    result = matmul(np.where(is_finite, x, 0), weights)
    for special, is_special in (np.inf, x == np.inf), (-np.inf, x == -np.inf), (np.nan, x != x):
        for sign in 1, -1:
            result[is_special.astype(np.float32) @ (sign * weights > 0).astype(np.float32) > 0] += sign * special
    return result


def _triangle(distance: Array) -> Array:
    return np.maximum(1 - np.abs(distance), 0)


def _cubic(distance: Array, a: float = -0.75) -> Array:
    """Keys' cubic interpolation weight at a distance."""
    d = np.abs(distance)
    return np.where(d < 1, ((a + 2) * d - a - 3) * d * d + 1, np.where(d < 2, a * (((d - 5) * d + 8) * d - 4), 0))


def _lanczos(distance: Array) -> Array:
    return np.where(np.abs(distance) < 3, np.sinc(distance) * np.sinc(distance / 3), 0)


def _nearest(name: str, size: int, count: int, scale: float | None, shortcuts: bool = True) -> Array:
    """The source index for each output. With `shortcuts`, an axis that keeps or doubles its size ignores the scale."""
    if shortcuts and "exact" not in name and count in (size, 2 * size):
        return np.arange(count) * size // count
    centres = np.arange(count, dtype=np.float32) + np.float32(0.5 * ("exact" in name))
    return np.minimum((centres * np.float32(1 / scale if scale else size / count)).astype(int), size - 1)


def _takes_shortcuts(x: Array, counts: Sequence[int]) -> bool:
    """Whether eager takes its kernel for channels last and small images, which has the shortcuts of `_nearest`."""
    is_channels_last = x.ndim > 3 and x.shape[1] > 3 and np.moveaxis(x, 1, -1).flags.c_contiguous
    return is_channels_last or (x.ndim == 4 and sum(counts) <= 128)


def _weights(name: str, size: int, count: int, align_corners: bool, scale: float | None) -> Array:
    if "nearest" in name:
        return np.eye(size)[_nearest(name, size, count, scale)]
    step = (size - 1) / max(count - 1, 1) * (count > 1) if align_corners else 1 / scale if scale else size / count
    centres: Array = (np.arange(count)[:, None] + 0.5) * step - 0.5
    if name.endswith("_aa"):
        shape = _triangle if "linear" in name else _lanczos if "lanczos" in name else partial(_cubic, a=-0.5)
        weights = shape((np.arange(size) - centres) / max(step, 1))
        return weights / weights.sum(1, keepdims=True)
    if count == size and "linear" in name:
        return np.eye(size)
    centres = np.arange(count)[:, None] * step if align_corners else centres
    taps, weights = np.floor(centres) + np.arange(-1, 3), np.zeros((count, size))
    shares = _cubic(taps - centres) if "cubic" in name else _triangle(taps - centres)
    np.add.at(weights, (np.arange(count)[:, None], np.clip(taps, 0, size - 1).astype(int)), shares)
    return weights


def _matrices(name: str, sizes: Sequence[int], counts: Sequence[int], options: Sequence[Any]) -> list[Array]:
    align_corners, *scales = (False, *options) if "nearest" in name else options
    return [
        _weights(name, *pair, align_corners, scale)
        for pair, scale in zip(zip(sizes, counts), [*scales, None, None, None])
    ]


def _upsample(name: str, out: Array, x: Array, counts: Sequence[int], *options: Any) -> Array:
    if "nearest" in name:
        indices = partial(_nearest, name, shortcuts=_takes_shortcuts(x, counts))
        return x[(..., *np.ix_(*map(indices, x.shape[2:], counts, [*options, None, None, None])))]
    result = resampled(x, _matrices(name, x.shape[2:], counts, options))
    return np.clip(np.floor(result + 0.5), 0, 255) if out.dtype == np.uint8 else result


def _upsample_backward(
    name: str, out: Array, grad: Array, counts: Sequence[int], shape: Sequence[int], *options: Any
) -> Array:
    return resampled(grad, [matrix.T for matrix in _matrices(name, shape[2:], counts, options)])


for _name in (
    *[f"{stem}{count}d" for stem in ("upsample_nearest", "_upsample_nearest_exact") for count in (1, 2, 3)],
    *("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d"),
    *("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa", "_upsample_lanczos2d_aa"),
):
    kernel(_name)(partial(_upsample, _name))
    kernel(f"{_name}_backward")(partial(_upsample_backward, _name))


def _confined(at: Array, size: int, padding: int, align_corners: bool) -> Array:
    if padding == _REFLECTION:
        low, span = (0.0, size - 1) if align_corners else (-0.5, size)
        at = low + span - np.abs((at - low) % (2 * span) - span) if span else np.zeros_like(at)
    return at if padding == _ZEROS else np.clip(at, 0, size - 1)


def _taps(
    coordinate: Array, size: int, interpolation: int, padding: int, align_corners: bool
) -> list[tuple[Array, Array]]:
    """The indices and weights along one axis. An index outside the input has no weight."""
    at = (coordinate + 1) / 2 * (size - 1) if align_corners else ((coordinate + 1) * size - 1) / 2
    confine = partial(_confined, size=size, padding=padding, align_corners=align_corners)
    if interpolation == _BICUBIC:
        taps = [(confine(np.floor(at) + step), _cubic(np.floor(at) + step - at)) for step in range(-1, 3)]
    else:
        at = confine(at)
        near = [np.rint(at)] if interpolation == _NEAREST else [np.floor(at), np.floor(at) + 1]
        taps = [(tap, np.ones_like(at) if interpolation == _NEAREST else _triangle(tap - at)) for tap in near]
    return [(np.clip(tap.astype(int), 0, size - 1), weight * ((tap >= 0) & (tap < size))) for tap, weight in taps]


def _corners(shape: Sequence[int], grid: Array, options: Sequence[Any]) -> Iterator[tuple[tuple[Any, ...], Array]]:
    """Indices that give (batch, *points, channels), with their weights."""
    batch = along(0, grid.ndim - 1, np.arange(len(grid)))
    per_axis = [_taps(grid[..., -1 - axis], size, *options) for axis, size in enumerate(shape[2:])]
    for corner in itertools.product(*per_axis):
        yield (batch, slice(None), *[index for index, _ in corner]), math.prod(weight for _, weight in corner)


def _sample(x: Array, grid: Array, options: Sequence[Any]) -> Array:
    return sum(x[key] * weight[..., None] for key, weight in _corners(x.shape, grid, options))


@kernel("grid_sampler_2d", "grid_sampler_3d", "_grid_sampler_2d_cpu_fallback")
def grid_sample(out: Array, x: Array, grid: Array, *options: Any) -> Array:
    return np.moveaxis(_sample(widened(x), widened(grid), options), -1, 1)


@kernel("grid_sampler_2d_backward", "grid_sampler_3d_backward")
def grid_sample_backward(out: Any, grad: Array, x: Array, grid: Array, *options: Any) -> Any:
    grad, grid, total = np.moveaxis(widened(grad), 1, -1), grid.astype(float), np.zeros(x.shape)
    for key, weight in _corners(x.shape, grid, options[:3]):
        np.add.at(total, key, grad * weight[..., None])
    # The interpolant is piecewise polynomial, so a central difference in float64 gives its slope.
    nudges = 1e-7 * np.eye(grid.shape[-1])
    slopes = [
        (_sample(x, grid + nudge, options[:3]) - _sample(x, grid - nudge, options[:3])) / 2e-7 for nudge in nudges
    ]
    return total, np.stack([summed(grad * slope, -1) for slope in slopes], -1) * (options[0] != _NEAREST)


@kernel("affine_grid_generator")
def affine_grid(out: Array, theta: Array, size: Sequence[int], align_corners: bool) -> Array:
    lines = [np.linspace(-1, 1, n) * (n > 1 if align_corners else (n - 1) / n) for n in size[2:]]
    points = np.stack([*np.meshgrid(*lines, indexing="ij")[::-1], np.ones(size[2:])], -1)
    return np.einsum("...k,nck->n...c", points, widened(theta))
