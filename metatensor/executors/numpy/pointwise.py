"""Kernels that work element by element."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from .registry import Array, common_dtype, float_info, kernel, require_values, scipy_special, widened, working_dtype

Function = Callable[..., Any]


def cast(operand: Any, dtype: np.dtype[Any]) -> Array:
    if type(operand) is np.ndarray and operand.dtype is dtype:
        return operand
    return np.asarray(operand).astype(dtype, copy=False)


def row(names: str, function: Function, arity: int = 1, by_result: bool = True) -> None:
    """Register a pointwise kernel. Its first `arity` arguments are cast to the result's or to their common dtype."""

    def compute(out: Array, *args: Any, **kwargs: Any) -> Array:
        dtype = working_dtype(out.dtype) if by_result else common_dtype(*args[:arity])
        operands = [None if arg is None else cast(arg, dtype) for arg in args[:arity]]
        if isinstance(function, np.ufunc) and by_result and dtype == out.dtype:
            return function(*operands, out=out)
        return function(*operands, *args[arity:], **kwargs)

    kernel(*names.split(), elementwise=True)(compute)


def overloads(stem: str, suffixes: str = "Tensor Scalar") -> str:
    return " ".join(f"{stem}.{suffix}" for suffix in suffixes.split())


def special(name: str) -> Function:
    return lambda *args: getattr(scipy_special(), name)(*args)


def sigmoid(x: Array) -> Array:
    return 1 / (1 + np.exp(-x))


def _unless_integer(function: Function) -> Function:
    return lambda x: x if x.dtype.kind in "biu" else function(x)


def _sign(x: Array) -> Array:
    return x if x.dtype.kind == "b" else np.sign(x) if x.dtype.kind == "c" else (x > 0).astype(x.dtype) - (x < 0)


def _logit(x: Array, eps: float | None = None) -> Array:
    x = x if eps is None else np.where(x < eps, eps, np.minimum(x, 1 - eps))
    return np.log(x / (1 - x))


def _dividing(function: Function) -> Function:
    """Wrap a division so that it refuses to divide integers by 0, as eager does. NumPy gives 0."""

    def divide(left: Array, right: Array, *args: Any, **kwargs: Any) -> Array:
        if right.dtype.kind in "iu":
            require_values(right, "an integer is divided by 0")
        return function(left, right, *args, **kwargs)

    return divide


def _divide(left: Array, right: Array, rounding_mode: str | None) -> Array:
    if rounding_mode != "trunc":
        return left / right if rounding_mode is None else left // right
    return np.trunc(left / right) if left.dtype.kind == "f" else (left - np.fmod(left, right)) // right


def _power(base: Array, exponent: Array) -> Array:
    if base.dtype.kind != "i":
        return np.power(base, exponent)
    magnitude = np.power(base, np.abs(exponent) & np.iinfo(base.dtype).max)
    return np.where((exponent < 0) & (np.abs(base) != 1), 0, magnitude)


def logaddexp(left: Array, right: Array) -> Array:
    if left.dtype.kind != "c":
        return np.logaddexp(left, right)
    rises = left.real < right.real
    high: Array = np.where(rises, right, left)
    low: Array = np.where(rises, left, right)
    return high + np.log1p(np.exp(low - high))


for _name in [
    "acos",
    "acosh",
    "asin",
    "asinh",
    "atan",
    "atanh",
    "cos",
    "cosh",
    "sin",
    "sinh",
    "tan",
    "tanh",
    "sinc",
    "exp",
    "exp2",
    "expm1",
    "log",
    "log10",
    "log1p",
    "log2",
    "reciprocal",
    "sqrt",
    "deg2rad",
    "rad2deg",
]:
    row(_name, getattr(np, _name))
for _name in "ceil", "floor", "trunc":
    row(_name, _unless_integer(getattr(np, _name)))
for _name in "isnan", "isinf", "isneginf", "isposinf", "signbit", "logical_not", "abs", "angle":
    row(_name, getattr(np, _name), by_result=False)
row("round round.decimals", np.round)
row("rsqrt", lambda x: 1 / np.sqrt(x))
row("sigmoid", sigmoid)
row("logit", _logit)
row("frac", lambda x: x - np.trunc(x))
row("neg", np.negative)
row("sign sgn", _sign)
row("bitwise_not", np.invert)
row("conj_physical _conj_physical", lambda x: np.conj(x) if x.dtype.kind == "c" else x)

for _name, _function in dict(
    eq=np.equal, ne=np.not_equal, lt=np.less, le=np.less_equal, gt=np.greater, ge=np.greater_equal
).items():
    row(overloads(_name), _function, 2, by_result=False)
for _name in "and", "or", "xor":
    row(f"logical_{_name}", getattr(np, f"logical_{_name}"), 2, by_result=False)
    row(overloads(f"bitwise_{_name}", "Tensor Scalar Scalar_Tensor"), getattr(np, f"bitwise_{_name}"), 2)
for _name in "left", "right":
    _names = overloads(f"bitwise_{_name}_shift", "Tensor Tensor_Scalar Scalar_Tensor")
    row(f"{_names} {overloads(f'__{_name[0]}shift__')}", getattr(np, f"{_name}_shift"), 2)
for _name in "gcd", "lcm", "fmax", "fmin", "hypot", "atan2", "logaddexp2":
    row(_name, getattr(np, _name), 2)
row("maximum clamp_min clamp_min.Tensor", np.maximum, 2)
row("minimum clamp_max clamp_max.Tensor", np.minimum, 2)
row(overloads("mul"), np.multiply, 2)
row(overloads("div"), np.divide, 2)
row(overloads("div", "Tensor_mode Scalar_mode"), _dividing(_divide), 2)
row("floor_divide floor_divide.Scalar", _dividing(np.floor_divide), 2)
row(overloads("fmod"), _dividing(np.fmod), 2)
row(overloads("remainder", "Tensor Scalar Scalar_Tensor"), _dividing(np.remainder), 2)
row(overloads("copysign"), np.copysign, 2)
row("logaddexp", logaddexp, 2)
row("ldexp.Tensor", lambda x, exponent: x * np.exp2(exponent), 2)
row("heaviside", lambda x, at_zero: np.where(x == 0, at_zero, x > 0), 2)
row("pow.Tensor_Tensor pow.Scalar", _power, 2)
row("addcmul", lambda x, a, b, value=1: x + cast(value, x.dtype) * a * b, 3)
row("addcdiv", lambda x, a, b, value=1: x + cast(value, x.dtype) * a / b, 3)
row(overloads("lerp"), lambda start, end, weight: start + weight * (end - start), 3)
row("clamp clamp.Tensor", lambda x, low=None, high=None: np.clip(x, low, high), 3)
row("polar", lambda magnitude, angle: magnitude * np.exp(1j * angle), 2)


@kernel("add.Tensor", "add.Scalar", elementwise=True)
def add(out: Array, left: Any, right: Any, alpha: Any = 1, combine: np.ufunc = np.add) -> Array:
    dtype = working_dtype(out.dtype)
    right = cast(right, dtype) if alpha == 1 else cast(right, dtype) * cast(alpha, dtype)
    return combine(cast(left, dtype), right, out=out if dtype == out.dtype else None)


kernel("sub.Tensor", "sub.Scalar", elementwise=True)(partial(add, combine=np.subtract))


@kernel("rsub.Tensor", "rsub.Scalar", pointwise=True)
def rsub(out: Array, left: Any, right: Any, alpha: Any = 1) -> Array:
    return add(out, right, left, alpha, np.subtract)


@kernel("pow.Tensor_Scalar", pointwise=True)
def power_by_number(out: Array, base: Array, exponent: Any) -> Array:
    base = cast(base, working_dtype(out.dtype))
    if exponent in (2, 3):
        # Far faster than the general routine.
        square = np.multiply(base, base, out=out if base.dtype == out.dtype else None)
        return square if exponent == 2 else np.multiply(square, base, out=np.asarray(square))
    return _power(base, cast(exponent, base.dtype))


@kernel("where.self", pointwise=True)
def where(out: Array, condition: Array, then: Array, otherwise: Array) -> Array:
    return np.where(condition, cast(then, out.dtype), cast(otherwise, out.dtype))


@kernel("masked_fill.Scalar", "masked_fill.Tensor", elementwise=True)
def masked_fill(out: Array, source: Array, mask: Array, value: Any) -> Array:
    return np.where(mask, cast(value, out.dtype), source)


@kernel("nan_to_num", elementwise=True)
def nan_to_num(
    out: Array, x: Array, nan: float | None = None, posinf: float | None = None, neginf: float | None = None
) -> Array:
    if x.dtype.kind in "biu":
        return x
    largest = float(float_info(x.dtype).max)
    high, low = largest if posinf is None else posinf, -largest if neginf is None else neginf
    return np.nan_to_num(widened(x), nan=nan or 0.0, posinf=high, neginf=low)


@kernel("nextafter", elementwise=True)
def nextafter(out: Array, start: Array, towards: Array) -> Array:
    return np.nextafter(cast(start, out.dtype), cast(towards, out.dtype))


@kernel("complex")
def make_complex(out: Array, real: Array, imag: Array) -> Array:
    result = np.empty(out.shape, working_dtype(out.dtype))
    result.real, result.imag = real, imag
    return result


@kernel("frexp.Tensor")
def frexp(out: Any, x: Array) -> Any:
    return np.frexp(widened(x))


@kernel("fake_quantize_per_tensor_affine_cachemask", "_fake_quantize_per_tensor_affine_cachemask_tensor_qparams")
def fake_quantize(out: Any, x: Array, scale: Any, zero_point: Any, *options: Any) -> Any:
    codes = np.rint(widened(x) * np.float32(1 / np.ravel(scale)[0])) + np.ravel(zero_point)[0]
    clamped = np.clip(codes, *options[-2:])
    is_enabled = len(options) == 2 or bool(options[0])
    return ((clamped - np.ravel(zero_point)[0]) * np.ravel(scale)[0], clamped == codes) if is_enabled else (x, True)
