"""Activation functions and their gradients."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from .accumulation import summed
from .pointwise import cast, row, sigmoid
from .registry import Array, generator, kernel, scipy_special, widened, working_dtype

_TANH_SLOPE, _TANH_CUBIC = math.sqrt(2 / math.pi), 0.044715
# The normal distribution function is 1 / (1 + 2**(x * p(x**2))). These are p's coefficients from the highest, fitted so
# that GELU is within 7e-8 everywhere, which is below float32's own precision.
_LOGIT_TERMS = (-5.20991569e-9, 3.85045305e-7, -1.14524349e-5, 1.59389448e-4, 9.55928113e-5, -0.104838581, -2.3022072)


def _fast_gelu(x: Array, out: Array | None = None) -> Array:
    """Compute GELU by a polynomial, in passes that are several times faster than SciPy's erf."""
    square = x * x
    total = np.asarray(square * _LOGIT_TERMS[0])
    for term in _LOGIT_TERMS[1:-1]:
        total += term
        total *= square
    total += _LOGIT_TERMS[-1]
    total *= x
    np.exp2(total, out=total)
    total += 1
    return np.divide(x, total, out=out)


def gelu(x: Array, approximate: str = "none") -> Array:
    if approximate == "tanh":
        return 0.5 * x * (1 + np.tanh(_TANH_SLOPE * (x + _TANH_CUBIC * x * x * x)))
    return _fast_gelu(x) if x.dtype == np.float32 else x * scipy_special().ndtr(x)


def _gelu_backward(grad: Array, x: Array, approximate: str = "none") -> Array:
    if approximate == "tanh":
        inner = np.tanh(_TANH_SLOPE * (x + _TANH_CUBIC * x * x * x))
        return grad * 0.5 * (1 + inner + x * (1 - inner * inner) * _TANH_SLOPE * (1 + 3 * _TANH_CUBIC * x * x))
    return grad * (scipy_special().ndtr(x) + x * np.exp(-x * x / 2) / math.sqrt(2 * math.pi))


def _mish_backward(grad: Array, x: Array) -> Array:
    inner = np.tanh(np.logaddexp(x, 0))
    return grad * (inner + x * sigmoid(x) * (1 - inner * inner))


def _logit_backward(grad: Array, x: Array, eps: float | None = None) -> Array:
    return np.where((x < (eps or 0)) | (x > 1 - (eps or 0)), np.nan if eps is None else 0, grad / (x * (1 - x)))


def _elu(x: Array, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Array:
    return scale * np.where(x > 0, x, alpha * np.expm1(x * input_scale))


def _hardsigmoid(x: Array) -> Array:
    return np.clip(x + 3, 0, 6) / 6


row("elu", _elu)
row("celu", lambda x, alpha=1: _elu(x, alpha, 1, 1 / alpha))
row("silu", lambda x: x / (1 + np.exp(-x)))
row("mish", lambda x: x * np.tanh(np.logaddexp(x, 0)))
row("threshold", lambda x, threshold, value: np.where(x <= threshold, value, x))
row("hardsigmoid", _hardsigmoid)
row("hardswish", lambda x: x * _hardsigmoid(x))
row("hardshrink", lambda x, lambd=0.5: np.where(np.abs(x) <= lambd, 0, x))
row("softshrink", lambda x, lambd=0.5: x - np.clip(x, -lambd, lambd))
row("leaky_relu _prelu_kernel", lambda x, slope=0.01: np.where(x > 0, x, x * slope), 2)
row("softplus", lambda x, beta=1, threshold=20: np.where(x * beta > threshold, x, np.logaddexp(x * beta, 0) / beta))

row("gelu_backward", _gelu_backward, 2)
row("mish_backward", _mish_backward, 2)
row("logit_backward", _logit_backward, 2)
row("sigmoid_backward", lambda grad, y: grad * np.conj(y * (1 - y)), 2)
row("tanh_backward", lambda grad, y: grad * np.conj(1 - y * y), 2)
row("silu_backward", lambda grad, x: grad * np.conj(sigmoid(x) * (1 + x * sigmoid(-x))), 2)
row("log_sigmoid_backward", lambda grad, x, _: grad * sigmoid(-x), 2)
row("threshold_backward", lambda grad, x, threshold: np.where(x <= threshold, 0, grad), 2)
row("hardtanh_backward", lambda grad, x, low, high: np.where((x <= low) | (x >= high), 0, grad), 2)
row("hardsigmoid_backward", lambda grad, x: np.where(np.abs(x) < 3, grad / 6, 0), 2)
row("hardswish_backward", lambda grad, x: np.where(x <= -3, 0, np.where(x < 3, grad * (x / 3 + 0.5), grad)), 2)
row("hardshrink_backward softshrink_backward", lambda grad, x, lambd: np.where(np.abs(x) <= lambd, 0, grad), 2)
row("leaky_relu_backward", lambda grad, x, slope, _: np.where(x > 0, grad, grad * slope), 2)
row(
    "softplus_backward",
    lambda grad, x, beta, threshold: np.where(x * beta > threshold, grad, grad * sigmoid(x * beta)),
    2,
)


@kernel("gelu", elementwise=True)
def gelu_kernel(out: Array, x: Array, approximate: str = "none") -> Array:
    if approximate == "none" and x.dtype == np.float32:
        return _fast_gelu(x, out)
    return gelu(widened(x), approximate)


@kernel("hardtanh", elementwise=True)
def hardtanh(out: Array, x: Array, min_val: Any = -1, max_val: Any = 1) -> Array:
    dtype = working_dtype(out.dtype)
    limits = cast(min_val, dtype), cast(max_val, dtype)
    return cast(x, dtype).clip(*limits, out=out if dtype == out.dtype else None)


@kernel("relu", elementwise=True)
def relu(out: Array, x: Array) -> Array:
    return np.maximum(x, np.zeros((), x.dtype), out=out)


@kernel("elu_backward")
def elu_backward(
    out: Array, grad: Array, alpha: float, scale: float, input_scale: float, is_result: bool, x: Array
) -> Array:
    x = widened(x)
    below = x + alpha * scale if is_result else alpha * scale * np.exp(x * input_scale)
    return widened(grad) * np.where(x > 0, scale, input_scale * below)


@kernel("log_sigmoid_forward")
def log_sigmoid(out: Any, x: Array) -> Any:
    return -np.logaddexp(-widened(x), 0), np.exp(-np.abs(widened(x))) if out[1].size else 0


@kernel("_prelu_kernel_backward")
def prelu_backward(out: Any, grad: Array, x: Array, weight: Array) -> Any:
    return np.where(x > 0, grad, grad * weight), np.where(x > 0, 0, grad * x)


@kernel("rrelu_with_noise")
def rrelu(
    out: Array, x: Array, noise: Array, lower: float = 0.125, upper: float = 1 / 3, training: bool = False, *_: Any
) -> Array:
    slope = np.where(x > 0, 1, generator.get().uniform(lower, upper, x.shape) if training else (lower + upper) / 2)
    if training:
        noise[...] = slope
    return x * slope


@kernel("rrelu_with_noise_backward")
def rrelu_backward(
    out: Array, grad: Array, x: Array, noise: Array, lower: float, upper: float, training: bool, _: bool
) -> Array:
    return grad * (noise if training else np.where(x > 0, 1, (lower + upper) / 2))


@kernel("glu")
def glu(out: Array, x: Array, dim: int = -1) -> Array:
    value, gate = np.split(widened(x), 2, dim)
    return value * sigmoid(gate)


@kernel("glu_backward")
def glu_backward(out: Array, grad: Array, x: Array, dim: int) -> Array:
    value, gate = np.split(widened(x), 2, dim)
    passed = grad * sigmoid(gate)
    return np.concatenate([passed, passed * value * sigmoid(-gate)], dim)


def _shifted(out: Array, x: Array, dim: int) -> Array:
    x = np.atleast_1d(x).astype(working_dtype(out.dtype), copy=False)
    return np.subtract(x, x.max(dim, keepdims=True), out=out if (out.dtype, out.shape) == (x.dtype, x.shape) else None)


@kernel("_softmax")
def softmax(out: Array, x: Array, dim: int, *_: Any) -> Array:
    weights = _shifted(out, x, dim)
    np.exp(weights, out=weights)
    weights /= summed(weights, dim, keepdims=True)
    return weights if out.shape else weights[0]


@kernel("_safe_softmax")
def safe_softmax(out: Array, x: Array, dim: int, *_: Any) -> Array:
    is_masked = np.all(widened(x) == -np.inf, dim if x.shape else None, keepdims=True)
    return np.where(is_masked, 0, softmax(out, x, dim))


@kernel("_log_softmax")
def log_softmax(out: Array, x: Array, dim: int, *_: Any) -> Array:
    shifted = _shifted(out, x, dim)
    shifted -= np.log(summed(np.exp(shifted), dim, keepdims=True))
    return shifted if out.shape else shifted[0]


@kernel("_softmax_backward_data")
def softmax_backward(out: Array, grad: Array, y: Array, dim: int, _: Any) -> Array:
    product = widened(grad) * widened(y)
    return product - y * summed(product, dim, keepdims=True)


@kernel("_log_softmax_backward_data")
def log_softmax_backward(out: Array, grad: Array, y: Array, dim: int, _: Any) -> Array:
    return grad - np.exp(widened(y)) * summed(grad, dim, keepdims=True)
