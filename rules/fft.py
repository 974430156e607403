"""Fourier transforms."""

from __future__ import annotations

import math
from collections.abc import Sequence

from metatensor.core import dtypes
from metatensor.core.axis_flows import across
from metatensor.core.checks import require
from metatensor.core.devices import CPU
from metatensor.core.dtypes import COMPLEXES, FLOATS, FULL_FLOATS, DType
from metatensor.core.layout import Layout, dense_strides
from metatensor.core.operands import axes_of, require_argument, require_kind, with_size
from metatensor.core.operators import Family
from metatensor.core.registry import rule
from metatensor.core.strides import like, memory_order
from metatensor.core.traits import AxisFlow
from metatensor.symbolic import Size, maximum, product, reals


def _transformed(input: Layout, dim: Sequence[int], last: Size | None, dtype: DType) -> Layout:
    """A transform's result, with the transformed axes innermost, since MKL and cuFFT work on a batch of signals."""
    signal = axes_of(dim, input.ndim)
    for axis in signal:
        require(input.shape[axis] > 0, "axis {} is empty and cannot be transformed", axis)
    require(input.device != CPU or input.numel > 0, "the CPU cannot transform an empty batch")
    by_stride = memory_order(input.shape, [input.strides])
    one_sided = [] if last is None else signal[-1:]
    order = [axis for axis in by_stride if axis not in signal]
    order += [axis for axis in by_stride if axis in signal and axis not in one_sided] + one_sided
    shape = input.shape if last is None else with_size(input.shape, signal[-1], last)
    return Layout(shape, dense_strides(shape, order), dtype, input.device)


def _flops(signals: Layout, dim: Sequence[int]) -> Size:
    """The usual count of 5 N log2(N) for a complex signal of N points, with the logarithm rounded up."""
    points = maximum(product(signals.shape[axis] for axis in dim), 1)
    stages = (points - 1).bit_length() if isinstance(points, int) else math.ceil(reals.apply("log2", points))
    return 5 * signals.numel * stages


def _transformed_axes(input: Layout, dim: Sequence[int]) -> AxisFlow:
    return across(input.ndim, dim)


@rule(
    "_fft_c2c",
    family=Family.FFT,
    out=True,
    copies_into_out=True,
    flops=lambda input, dim: _flops(input, dim),
    axes=_transformed_axes,
)
def complex_to_complex(input: Layout, dim: Sequence[int], normalization: int, forward: bool) -> Layout:
    require_kind(input, COMPLEXES | {dtypes.complex32}, "the input")
    return _transformed(input, dim, None, input.dtype) if dim else like(input)


@rule(
    "_fft_r2c",
    family=Family.FFT,
    out=True,
    copies_into_out=True,
    flops=lambda input, dim: _flops(input, dim) // 2,
    axes=_transformed_axes,
)
def real_to_complex(input: Layout, dim: Sequence[int], normalization: int, onesided: bool) -> Layout:
    require_kind(input, FULL_FLOATS if input.device == CPU else FLOATS, "the input")
    length = input.shape[dim[-1]]
    return _transformed(input, dim, length // 2 + 1 if onesided else length, input.dtype.to_complex())


@rule(
    "_fft_c2r",
    family=Family.FFT,
    out=True,
    copies_into_out=True,
    flops=lambda result, dim: _flops(result, dim) // 2,
    axes=_transformed_axes,
)
def complex_to_real(input: Layout, dim: Sequence[int], normalization: int, last_dim_size: Size) -> Layout:
    require_kind(input, COMPLEXES | {dtypes.complex32}, "the input")
    require_argument(last_dim_size >= 1, "the signal needs one point at least, not {}", last_dim_size)
    if len(dim) > 1:
        # The other axes are transformed first.
        input = _transformed(input, dim[:-1], None, input.dtype)
    return _transformed(input, dim[-1:], last_dim_size, input.dtype.to_real())
