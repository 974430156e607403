"""Resizing and sampling images. `Resize` works along one axis after the other."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import reduce
from typing import Any

from ...core.checks import known, require
from ...core.dtypes import float32, float64, int64
from ...core.operands import axes_of, require_argument, valid_shape, with_size
from ...symbolic import Size, ceildiv, maximum, reals
from ...symbolic import where as either
from ...tensor.adapter import tensor_from
from ...tensor.arithmetic import where
from ...tensor.creation import arange, full
from ..elements import as_tensor
from ..folding import simple_fraction
from .casts import widened
from .registry import Ints, Number, Numbers, Tensor, only_element, op, supported

_ROUNDINGS: dict[str, Any] = {
    "round_prefer_floor": lambda x: (x - 0.5).ceil(),
    "round_prefer_ceil": lambda x: (x + 0.5).floor(),
    "floor": Tensor.floor,
    "ceil": Tensor.ceil,
}
_INTERPOLATIONS = {"linear": 0, "bilinear": 0, "nearest": 1, "cubic": 2, "bicubic": 2}
_PADDINGS = {"zeros": 0, "border": 1, "reflection": 2}


@dataclass(frozen=True)
class _Axis:
    """One axis that is resized from `size` to `length`, and the part of it that is kept, from 0 to 1."""

    axis: int
    size: Size
    length: Size
    scale: Number
    start: Number = 0.0
    end: Number = 1.0

    def coordinates(self, mode: str) -> Any:
        """Where each position of the result lies in the input. Runtimes compute this in float32."""
        x, last, steps = arange(self.length, dtype=float32), self.size - 1, maximum(self.length - 1, 1)
        if mode == "asymmetric":
            return x / self.scale
        if mode == "align_corners":
            return x * last / steps
        if mode == "tf_half_pixel_for_nn":
            return (x + 0.5) / self.scale
        if mode == "tf_crop_and_resize":
            share = (x + either(self.length > 1, 0, 1) * 0.5) * (self.end - self.start)
            return share * last / steps + self.start * last
        centres = (x + 0.5) / self.scale - 0.5
        if mode == "pytorch_half_pixel":
            return centres * either(self.length > 1, 1, 0)
        if mode == "half_pixel_symmetric":
            return centres + (self.size - self.length / self.scale) / 2
        supported(mode == "half_pixel", f"the coordinate_transformation_mode {mode!r}")
        return centres

    def inside(self, positions: Tensor) -> Tensor:
        """The nearest indices that the axis has."""
        return as_tensor(positions.to(int64).clamp(0, self.size - 1))


def _scaled_size(size: Size, scale: Number) -> Size:
    """`floor(size * scale)`, with the product in float32."""
    if isinstance(scale, float) and (fraction := simple_fraction(scale, only_floored=True)):
        return size * fraction.numerator // fraction.denominator
    length: Size = only_element((full((), size, dtype=float32) * scale).to(int64).clamp_min(0))
    return length


def _resized_axes(x: Tensor, axes: Ints, roi: Numbers, scales: Numbers, sizes: Numbers, policy: str) -> list[_Axis]:
    require_argument(bool(scales) != bool(sizes), "either scales or sizes must be given")
    require_argument(len(scales or sizes) == len(axes), "{} axes need as many scales or sizes", len(axes))
    own = [x.shape[axis] for axis in axes]
    if scales:
        for scale in scales:
            require_argument(scale > 0, "a scale must be positive, not {}", scale)
        sizes = list(map(_scaled_size, own, scales))
    else:
        scales = [1.0 if known(size == wanted) else wanted / size for size, wanted in zip(own, valid_shape(sizes))]
        if policy != "stretch":
            common = reduce(lambda a, b: reals.apply("min" if policy == "not_larger" else "max", a, b), scales)
            scales, sizes = [common] * len(axes), [math.floor(common * size + 0.5) for size in own]
    crops = zip(roi, roi[len(axes) :]) if roi else [()] * len(axes)
    return [_Axis(*parts, *crop) for parts, crop in zip(zip(axes, own, sizes, scales), crops)]


def _cubic_weights(distance: Tensor, a: float) -> Tensor:
    near = ((a + 2) * distance - (a + 3)) * distance.square() + 1
    far = ((distance - 5) * distance + 8) * distance * a - 4 * a
    return as_tensor(where(distance <= 1, near, where(distance < 2, far, 0)))


def _interpolated(
    x: Tensor, along: _Axis, coordinates: Tensor, cubic_a: float | None, antialias: int, exclude_outside: int
) -> Tensor:
    """The weighted sum of the elements around each coordinate. To shrink without aliasing, more of them count."""
    squeeze = reals.apply("min", along.scale, 1.0) if antialias else 1.0
    reach: Size = 1 if cubic_a is None else 2
    if antialias:
        # At least `reach / squeeze`. Neighbours beyond that get a weight of 0.
        reach = maximum(ceildiv(reach * along.size, maximum(along.length - 1, 1)), reach)
    neighbours = coordinates.floor().unsqueeze(1) + arange(1 - reach, reach + 1)
    distance = (neighbours - coordinates.unsqueeze(1)).abs() * squeeze
    weights = (1 - distance).clamp_min(0) if cubic_a is None else _cubic_weights(distance, cubic_a)
    if exclude_outside:
        weights = weights * ((neighbours >= 0) & (neighbours < along.size))
    if antialias or exclude_outside:
        weights = weights / weights.sum(1, True)
    picked = x.index_select(along.axis, along.inside(neighbours).flatten()).unflatten(along.axis, neighbours.shape)
    weights = weights.reshape(*neighbours.shape, *[1] * (x.ndim - 1 - along.axis))
    return as_tensor((picked * weights).sum(along.axis + 1))


@op("Resize", since=11)
def resize(
    x: Tensor,
    roi: Numbers = (),
    scales: Numbers = (),
    sizes: Numbers = (),
    *,
    antialias: int = 0,
    axes: Ints | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Tensor:
    supported(mode in ("nearest", "linear", "cubic") and nearest_mode in _ROUNDINGS, f"the mode {mode!r}")
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    axes = range(x.ndim) if axes is None else axes_of(axes, x.ndim)
    result = x if mode == "nearest" else widened(x) if x.dtype.is_inexact else x.to(float64)
    outside = []
    for along in _resized_axes(x, axes, roi if crops else (), scales, sizes, keep_aspect_ratio_policy):
        if known(along.scale == 1) and known(along.start == 0) and known(along.end == 1):
            continue
        require(along.size > 0, "an empty axis cannot be resized")
        coordinates = along.coordinates(coordinate_transformation_mode)
        if mode == "nearest":
            result = result.index_select(along.axis, along.inside(_ROUNDINGS[nearest_mode](coordinates)))
        else:
            cubic_a = cubic_coeff_a if mode == "cubic" else None
            result = _interpolated(result, along, coordinates, cubic_a, antialias, exclude_outside)
        if crops:
            is_outside = (coordinates < 0) | (coordinates > along.size - 1)
            outside.append(is_outside.reshape(with_size([1] * x.ndim, along.axis, along.length)))
    for is_outside in outside:
        result = result.masked_fill(is_outside, extrapolation_value)
    return result.to(x.dtype)


@op("Resize", "Upsample")
def upsample(x: Tensor, scales: Numbers, *, mode: str = "nearest") -> Tensor:
    return resize(x, (), scales, mode=mode, coordinate_transformation_mode="asymmetric", nearest_mode="floor")


@op("GridSample")
def grid_sample(
    x: Tensor, grid: Tensor, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Tensor:
    supported(x.ndim in (4, 5), "an input with other than 2 or 3 spatial axes")
    supported(mode in _INTERPOLATIONS and padding_mode in _PADDINGS, f"the mode {mode!r} with {padding_mode!r}")
    supported(x.ndim == 4 or _INTERPOLATIONS[mode] != 2, "cubic sampling in 3-D")
    options = _INTERPOLATIONS[mode], _PADDINGS[padding_mode], bool(align_corners)
    wide = widened(x) if x.dtype.is_inexact else x.to(float64)
    return tensor_from(f"grid_sampler_{x.ndim - 2}d", wide, grid.to(wide.dtype), *options).to(x.dtype)


@op("AffineGrid")
def affine_grid(theta: Tensor, size: Numbers, *, align_corners: int = 0) -> Tensor:
    return tensor_from("affine_grid_generator", theta, list(size), bool(align_corners))
