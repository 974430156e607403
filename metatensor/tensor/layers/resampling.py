"""Interpolation, sampling on a grid, and moving pixels between axes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ...core.checks import require
from ...runtime.errors import ArgumentValueError
from ...symbolic import Size
from ..adapter import tensor_from
from ..aliases import ShapeLike
from ..decompositions import scaled_sizes
from ..tensor import MetaTensor
from .arguments import option_index, spatial_sizes
from .pooling import adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d


def interpolate(
    input: MetaTensor,
    size: ShapeLike | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> MetaTensor:
    """Resample the axes after batch and channels, to `size` or by `scale_factor`. Scaled sizes are rounded down."""
    option_index("mode", mode, ("nearest", "nearest-exact", "linear", "bilinear", "bicubic", "trilinear", "area"))
    require(
        (size is None) != (scale_factor is None),
        "interpolate: give either size or scale_factor",
        error=ArgumentValueError,
    )
    count = input.ndim - 2
    option_index(
        "the number of spatial axes",
        count,
        {"linear": [1], "bilinear": [2], "bicubic": [2], "trilinear": [3]}.get(mode, [1, 2, 3]),
    )
    scales: list[Any] = list(scale_factor) if isinstance(scale_factor, list | tuple) else [scale_factor] * count
    sizes = scaled_sizes(input.shape[2:], scales) if size is None else spatial_sizes(size, count)
    if mode == "area":
        pooled: MetaTensor = (adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d)[count - 1](input, sizes)
        return pooled
    name = f"upsample_{mode.replace('-', '_')}{count}d"
    if antialias:
        name = f"_{name}_aa"
    elif mode == "nearest-exact":
        name = f"_{name}"
    corners = [] if "nearest" in mode else [bool(align_corners)]
    return tensor_from(name, input, sizes, *corners, *([] if recompute_scale_factor else scales))


def grid_sample(
    input: MetaTensor,
    grid: MetaTensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> MetaTensor:
    """The input's values at the points of `grid`, whose coordinates run from -1 to 1 across the input."""
    options = (
        option_index("mode", mode, ("bilinear", "nearest", "bicubic")),
        option_index("padding_mode", padding_mode, ("zeros", "border", "reflection")),
    )
    return tensor_from(f"grid_sampler_{3 if input.ndim == 5 else 2}d", input, grid, *options, bool(align_corners))


def affine_grid(theta: MetaTensor, size: Sequence[Size], align_corners: bool | None = None) -> MetaTensor:
    """The grid with which `grid_sample` applies the affine maps `theta`, for an output of shape `size`."""
    return tensor_from("affine_grid_generator", theta, list(size), bool(align_corners))


def pixel_shuffle(input: MetaTensor, upscale_factor: int) -> MetaTensor:
    """Move channels into space: (..., c * r * r, h, w) becomes (..., c, h * r, w * r)."""
    return tensor_from("pixel_shuffle", input, upscale_factor)


def pixel_unshuffle(input: MetaTensor, downscale_factor: int) -> MetaTensor:
    """Move space into channels: (..., c, h * r, w * r) becomes (..., c * r * r, h, w)."""
    return tensor_from("pixel_unshuffle", input, downscale_factor)
