"""Interpolation and sampling on a grid."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from metatensor.core.axis_flows import all_but_last, axis_flow
from metatensor.core.checks import require
from metatensor.core.devices import CPU
from metatensor.core.dtypes import FLOATS, FULL_FLOATS, uint8
from metatensor.core.layout import Layout, contiguous
from metatensor.core.operands import axes, require_argument, require_dtype, require_shape, same_device, same_dtype
from metatensor.core.registry import rule
from metatensor.core.strides import fresh, packed, suggest_format
from metatensor.symbolic import Size, all_of
from metatensor.values import transfers

_UPSAMPLERS = {
    1: "upsample_nearest1d _upsample_nearest_exact1d upsample_linear1d",
    2: "upsample_nearest2d _upsample_nearest_exact2d upsample_bilinear2d upsample_bicubic2d "
    "_upsample_bilinear2d_aa _upsample_bicubic2d_aa _upsample_lanczos2d_aa",
    3: "upsample_nearest3d _upsample_nearest_exact3d upsample_trilinear3d",
}


def _register(name: str, count: int) -> None:
    supported = FULL_FLOATS if name.endswith("_aa") else FLOATS
    takes_bytes = "nearest" in name or count == 2

    @rule(name, out=True, axes=all_but_last(count), values=transfers.selected if "nearest" in name else None)
    def upsample(input: Layout, output_size: Sequence[Size], *_: Any) -> Layout:
        batch, channels, *sizes = axes(input, count + 2, "the input")
        require_argument(len(output_size) == count, "output_size needs {} numbers, not {}", count, len(output_size))
        for size in (channels, *sizes, *output_size):
            require(size > 0, "cannot resample from {} to {}", list(input.shape), list(output_size))
        if not (takes_bytes and input.dtype is uint8):
            require_dtype(input.dtype, supported if input.device == CPU else FLOATS)
        return fresh(input, (batch, channels, *output_size), memory_format=suggest_format(input))

    @rule(f"{name}_backward")
    def backward(grad_output: Layout, output_size: Sequence[Size], input_size: Sequence[Size], *_: Any) -> Layout:
        require_shape(grad_output, (*input_size[:2], *output_size), "the gradient")
        keeps_format = "cubic" not in name or name.endswith("_aa")
        return fresh(grad_output, input_size, memory_format=suggest_format(grad_output) if keeps_format else None)


for _count, _names in _UPSAMPLERS.items():
    for _name in _names.split():
        _register(_name, _count)


def _sampled(count: int, input: Layout, grid: Layout, interpolation: int, padding: int, align_corners: bool) -> Layout:
    batch, channels, *sizes = axes(input, count + 2, "the input")
    points = axes(grid, count + 2, "the grid")[1:-1]
    require_shape(grid, (batch, *points, count), "the grid")
    require(all_of(size > 0 for size in sizes), "a spatial axis is empty in {}", sizes)
    require_argument(count == 2 or interpolation != 2, "bicubic sampling takes images, not volumes")
    dtype = require_dtype(same_dtype(input, grid), FLOATS)
    return contiguous((batch, channels, *points), dtype, same_device(input, grid))


rule("grid_sampler_2d", "_grid_sampler_2d_cpu_fallback", axes=axis_flow("bchw", input="bc__", grid="bhw_"))(
    partial(_sampled, 2)
)
rule("grid_sampler_3d", axes=axis_flow("bcdhw", input="bc___", grid="bdhw_"))(partial(_sampled, 3))


@rule("grid_sampler_2d_backward", "grid_sampler_3d_backward")
def grid_sampler_backward(
    grad_output: Layout,
    input: Layout,
    grid: Layout,
    interpolation: int,
    padding: int,
    align_corners: bool,
    output_mask: Sequence[bool],
) -> tuple[Layout | None, Layout]:
    wants_input, _ = output_mask
    return packed(input) if wants_input else None, packed(grid)


@rule("affine_grid_generator")
def affine_grid(theta: Layout, size: Sequence[Size], align_corners: bool) -> Layout:
    count = len(size) - 2
    require_argument(count in (2, 3), "a grid has 2 or 3 spatial axes, not {}", count)
    require_shape(theta, (size[0], count, count + 1), "theta")
    return fresh(theta, (size[0], *size[2:], count))
