"""Activation functions and their gradients."""

from __future__ import annotations

from functools import partial
from typing import Any

from metatensor.core import dtypes
from metatensor.core.axis_flows import ELEMENTWISE, across_dim
from metatensor.core.checks import known, require
from metatensor.core.devices import CPU
from metatensor.core.dtypes import FLOATS, INEXACT, REALS, DType, float32
from metatensor.core.layout import Layout
from metatensor.core.operands import axis_of, require_argument, require_dtype, require_shape, same_dtype, with_size
from metatensor.core.operators import Family
from metatensor.core.promotion import Scalar, require_fits
from metatensor.core.registry import rule
from metatensor.core.strides import fresh, like, packed
from metatensor.core.traits import Promotion

from .pointwise import pointwise, row

row("relu threshold", REALS, casts=False)
row("silu", INEXACT, casts=False)
row("elu hardshrink hardsigmoid hardswish leaky_relu mish softplus", FLOATS, casts=False)
row("sigmoid_backward tanh_backward silu_backward", INEXACT, arity=2)
row(
    "gelu_backward hardshrink_backward hardsigmoid_backward hardswish_backward hardtanh_backward "
    "logit_backward mish_backward softplus_backward softshrink_backward log_sigmoid_backward",
    FLOATS,
    arity=2,
)
activation = partial(rule, inplace=True, out=True, axes=ELEMENTWISE)
_WITH_GRADIENT = Promotion(("input", "grad_output"))


@activation("gelu")
def gelu(input: Layout, *, approximate: str = "none") -> Layout:
    require_argument(approximate in ("none", "tanh"), "approximate is none or tanh, not {!r}", approximate)
    return pointwise(input, supported=FLOATS)


@activation("celu")
def celu(input: Layout, alpha: Scalar = 1.0) -> Layout:
    require_argument(alpha != 0, "alpha cannot be 0")
    return pointwise(input, supported=FLOATS)


@activation("hardtanh")
def hardtanh(input: Layout, min_val: Any = -1, max_val: Any = 1) -> Layout:
    require_argument(input.dtype.is_signed or min(min_val, max_val) >= 0, "{} has no negative limits", input.dtype)
    return like(input, require_dtype(input.dtype, REALS))


@activation("softshrink")
def softshrink(input: Layout, lambd: Any = 0.5) -> Layout:
    require_argument(lambd >= 0, "lambd cannot be negative: {}", lambd)
    require_fits(lambd, input.dtype)
    return pointwise(input, supported=FLOATS)


@rule("threshold_backward", promotion=_WITH_GRADIENT, axes=ELEMENTWISE)
def threshold_backward(grad_output: Layout, input: Layout, threshold: Scalar) -> Layout:
    return pointwise(input, grad_output, supported=REALS)


@rule("leaky_relu_backward", promotion=_WITH_GRADIENT, axes=ELEMENTWISE)
def leaky_relu_backward(grad_output: Layout, input: Layout, slope: Any, is_result: bool) -> Layout:
    require_argument(not is_result or slope >= 0, "an in-place leaky_relu with a negative slope has no gradient")
    return pointwise(input, grad_output, supported=FLOATS)


@rule("elu_backward", promotion=_WITH_GRADIENT, axes=ELEMENTWISE)
def elu_backward(
    grad_output: Layout, alpha: Any, scale: Any, input_scale: Any, is_result: bool, input: Layout
) -> Layout:
    require_argument(not is_result or alpha >= 0, "an in-place elu with a negative alpha has no gradient")
    return pointwise(grad_output, input, supported=FLOATS)


@rule("log_sigmoid_forward", axes=ELEMENTWISE)
def log_sigmoid(input: Layout) -> tuple[Layout, Layout]:
    """The result, and a buffer for the backward pass that only the CPU fills."""
    result = packed(input, require_dtype(input.dtype, FLOATS))
    return result, result if input.device == CPU else fresh(input, [0])


@rule("_prelu_kernel", axes=ELEMENTWISE)
def prelu(input: Layout, weight: Layout) -> Layout:
    same_dtype(input, weight)
    return like(input, pointwise(input, weight, supported=FLOATS).dtype)


@rule("_prelu_kernel_backward", promotion=Promotion(("input", "weight", "grad_output")), axes=ELEMENTWISE)
def prelu_backward(grad_output: Layout, input: Layout, weight: Layout) -> tuple[Layout, Layout]:
    result = pointwise(input, weight, grad_output, supported=FLOATS)
    return result, result


@rule("rrelu_with_noise", inplace=True, mutates=("noise",), random=True, axes=ELEMENTWISE)
def rrelu(
    input: Layout, noise: Layout, lower: Any = 0.125, upper: Any = 1 / 3, training: bool = False, generator: None = None
) -> Layout:
    require_argument(lower <= upper, "lower {} exceeds upper {}", lower, upper)
    require_shape(noise, input.shape, "the noise")
    return packed(input, require_dtype(input.dtype, FLOATS))


@rule("rrelu_with_noise_backward", axes=ELEMENTWISE)
def rrelu_backward(
    grad_output: Layout, input: Layout, noise: Layout, lower: Any, upper: Any, training: bool, is_result: bool
) -> Layout:
    return pointwise(noise if training else input, grad_output, supported=FLOATS)


@rule("glu", out=True, axes=across_dim)
def glu(input: Layout, dim: int = -1) -> Layout:
    require(input.ndim > 0, "a 0-d tensor cannot be halved")
    axis = axis_of(dim, input.ndim)
    require(input.shape[axis] % 2 == 0, "axis {} must have an even size, not {}", axis, input.shape[axis])
    half = input.viewed(with_size(input.shape, axis, input.shape[axis] // 2), input.strides)
    return pointwise(half, half, supported=FLOATS)


@rule("glu_backward", axes=across_dim)
def glu_backward(grad_output: Layout, input: Layout, dim: int) -> Layout:
    return packed(input)


@rule("_softmax", out=True, axes=across_dim)
@rule("_log_softmax", out=True, axes=across_dim, family=Family.LOG_SOFTMAX)
def softmax(input: Layout, dim: int, half_to_float: bool) -> Layout:
    axis_of(dim, input.ndim)
    require_argument(not half_to_float or input.device != CPU, "the CPU cannot widen while it normalises")
    if not known(input.numel == 0):
        require_dtype(input.dtype, FLOATS)
    return packed(input, float32 if half_to_float else None)


@rule("_safe_softmax", axes=across_dim)
def safe_softmax(input: Layout, dim: int, dtype: DType | None = None) -> Layout:
    return softmax(like(input, dtype), dim, half_to_float=False)


@rule(
    "_softmax_backward_data", "_log_softmax_backward_data", out=True, axes=lambda output, dim: across_dim(output, dim)
)
def softmax_backward(grad_output: Layout, output: Layout, dim: int, input_dtype: DType) -> Layout:
    axis_of(dim, grad_output.ndim)
    require_dtype(grad_output.dtype, FLOATS)
    narrows = grad_output.dtype is float32 and input_dtype is dtypes.float16
    return packed(grad_output, input_dtype if narrows else None)
