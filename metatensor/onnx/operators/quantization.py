"""Linear quantisation, and the products that work on quantised operands."""

from __future__ import annotations

from typing import Any

import ml_dtypes

from ...core.checks import known
from ...core.dtypes import DType, float32, float64, int32, uint8
from ...core.operands import axis_of, require_shape, with_size
from ...executors.arrays import numpy_dtype
from ...symbolic import ceildiv
from ...tensor.arithmetic import where
from ...tensor.creation import arange
from ..dtypes import dtype_of
from ..elements import as_tensor
from .casts import converted, widened
from .convolution import conv
from .registry import MICROSOFT, Tensor, op


def spread(parameter: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """A scale or a zero point, laid out to broadcast to `x`: it is one number, one for each position, or each block."""
    if parameter.ndim <= 1 and known(parameter.numel() == 1):
        return parameter.reshape(())
    axis = axis_of(axis, x.ndim)
    if not block_size:
        require_shape(parameter._layout, [x.shape[axis]], "a scale or zero point")
        return parameter.reshape(with_size([1] * x.ndim, axis, x.shape[axis]))
    blocks = with_size(x.shape, axis, ceildiv(x.shape[axis], block_size))
    require_shape(parameter._layout, blocks, "a scale or zero point")
    return as_tensor(parameter.index_select(axis, arange(x.shape[axis]) // block_size))


def _saturated(x: Tensor, dtype: DType) -> Tensor:
    limits = ml_dtypes.iinfo(numpy_dtype(dtype))
    return as_tensor(x.clamp(int(limits.min), int(limits.max)).to(dtype))


@op("QuantizeLinear")
@op("QuantizeLinear", domain=MICROSOFT)
def quantize_linear(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    dtype = dtype_of(output_dtype) if output_dtype else uint8 if zero_point is None else zero_point.dtype
    exact = dtype_of(precision) if precision else scale.dtype if scale.dtype.itemsize > 1 else float32
    scaled = widened(x.to(exact) / spread(scale.to(exact), x, axis, block_size))
    if dtype.is_integer:
        scaled = scaled.round()
    if zero_point is not None:
        scaled = scaled + spread(widened(zero_point).to(float32), x, axis, block_size)
    return _saturated(scaled, dtype) if dtype.is_integer else converted(scaled, dtype, saturate)


@op("DequantizeLinear")
@op("DequantizeLinear", domain=MICROSOFT)
def dequantize_linear(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    centred = x.to(float32)
    if zero_point is not None:
        centred = centred - spread(zero_point.to(float32), x, axis, block_size)
    scaled = centred * spread(scale.to(float32), x, axis, block_size)
    return scaled.to(dtype_of(output_dtype) if output_dtype else scale.dtype)


@op("DynamicQuantizeLinear")
def dynamic_quantize_linear(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    low, high = x.amin().clamp_max(0), x.amax().clamp_min(0)
    scale = where(high == low, 1.0, (high - low) / 255)
    zero_point = _saturated((-low / scale).round(), uint8)
    return quantize_linear(x, scale, zero_point), scale, zero_point


def _per_row(parameter: Tensor) -> Tensor:
    """A left operand's scale or zero point. A vector has one for each row."""
    return parameter.unsqueeze(-1) if parameter.ndim == 1 and not known(parameter.numel() == 1) else parameter


def _centred(x: Tensor, zero_point: Tensor | None) -> Tensor:
    """As float64, whose products are exact for any such integers, and far quicker than those of int32."""
    wide = widened(x).to(float64)
    if zero_point is None:
        return wide
    return wide - widened(zero_point.reshape(()) if known(zero_point.numel() == 1) else zero_point).to(float64)


@op("MatMulInteger")
def matmul_integer(
    a: Tensor, b: Tensor, a_zero_point: Tensor | None = None, b_zero_point: Tensor | None = None
) -> Tensor:
    return _centred_product(a, b, a_zero_point, b_zero_point).to(int32)


def _centred_product(a: Tensor, b: Tensor, a_zero_point: Tensor | None, b_zero_point: Tensor | None) -> Tensor:
    return _centred(a, None if a_zero_point is None else _per_row(a_zero_point)) @ _centred(b, b_zero_point)


def _requantized(total: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
    scaled = total * scale.to(float64)
    if not zero_point.dtype.is_integer:
        return converted(scaled + zero_point.to(float64), zero_point.dtype)
    return _saturated(scaled.round() + zero_point.to(float64), zero_point.dtype)


@op("QLinearMatMul")
def qlinear_matmul(
    a: Tensor,
    a_scale: Tensor,
    a_zero_point: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero_point: Tensor,
    y_scale: Tensor,
    y_zero_point: Tensor,
) -> Tensor:
    total = _centred_product(a, b, a_zero_point, b_zero_point)
    return _requantized(total, _per_row(a_scale) * b_scale / y_scale, y_zero_point)


@op("ConvInteger")
def conv_integer(
    x: Tensor, w: Tensor, x_zero_point: Tensor | None = None, w_zero_point: Tensor | None = None, **window: Any
) -> Tensor:
    filters = _centred(w, None if w_zero_point is None else spread(w_zero_point, w, 0))
    return conv(_centred(x, x_zero_point), filters, **window).to(int32)


@op("QLinearConv")
def qlinear_conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero_point: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero_point: Tensor,
    y_scale: Tensor,
    y_zero_point: Tensor,
    bias: Tensor | None = None,
    **window: Any,
) -> Tensor:
    total = conv_integer(x, w, x_zero_point, w_zero_point, **window)
    if bias is not None:
        total = total + spread(bias, total, 1)
    return _requantized(total, spread(x_scale * w_scale / y_scale, total, 1), y_zero_point)


@op("MatMulIntegerToFloat", domain=MICROSOFT)
def matmul_integer_to_float(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero_point: Tensor | None = None,
    b_zero_point: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    product = _centred_product(a, b, a_zero_point, b_zero_point).to(a_scale.dtype) * (_per_row(a_scale) * b_scale)
    return product if bias is None else product + bias


@op("DynamicQuantizeMatMul", domain=MICROSOFT)
def dynamic_quantize_matmul(
    a: Tensor, b: Tensor, b_scale: Tensor, b_zero_point: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    codes, scale, zero_point = dynamic_quantize_linear(a)
    return matmul_integer_to_float(codes, b, scale, b_scale, zero_point, b_zero_point, bias)
