"""Operators that work element by element. Most are rows of a table."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

from ...core.dtypes import WIDE_UNSIGNED, bool_, float64
from ...core.operands import require_expandable
from ...tensor.adapter import call, tensor_from
from ...tensor.arithmetic import where as select
from .. import folding
from ..elements import Elements, as_tensor
from .casts import widened
from .registry import Shaped, Tensor, op, supported

_UNARY = {
    **{name: name.lower() for name in "Acos Acosh Asin Asinh Atan Atanh Cos Cosh Sin Sinh Tan Tanh".split()},  # noqa: SIM905
    **{name: name.lower() for name in "Abs Neg Sign Ceil Floor Round Reciprocal Sqrt Sigmoid Relu Mish".split()},  # noqa: SIM905
    **dict(Exp="exp", Expm1="expm1", Log="log", Log1p="log1p", IsNaN="isnan", Not="logical_not"),
    **dict(BitwiseNot="bitwise_not", HardSwish="hardswish", Softplus="softplus"),
}
# Each with our operator, and with NumPy's for the wide unsigned integers, for which PyTorch has few kernels.
_BINARY = {
    "Add": ("add.Tensor", "add"),
    "Sub": ("sub.Tensor", "subtract"),
    "Mul": ("mul.Tensor", "multiply"),
    "Div": ("div.Tensor", "floor_divide"),
    "Min": ("minimum", "minimum"),
    "Max": ("maximum", "maximum"),
    "Equal": ("eq.Tensor", "equal"),
    "Less": ("lt.Tensor", "less"),
    "LessOrEqual": ("le.Tensor", "less_equal"),
    "Greater": ("gt.Tensor", "greater"),
    "GreaterOrEqual": ("ge.Tensor", "greater_equal"),
    "And": ("logical_and", ""),
    "Or": ("logical_or", ""),
    "Xor": ("logical_xor", ""),
    "BitwiseAnd": ("bitwise_and.Tensor", "bitwise_and"),
    "BitwiseOr": ("bitwise_or.Tensor", "bitwise_or"),
    "BitwiseXor": ("bitwise_xor.Tensor", "bitwise_xor"),
}


def _folded(name: str, *operands: Shaped) -> Elements | None:
    function, dtype = folding.FOLDS.get(name, (None, None))
    return function and folding.fold(function, operands, dtype)


def _ufunc(name: str, *operands: Shaped, dtype: str | None = None) -> Tensor:
    return as_tensor(call("_numpy_ufunc", name, list(map(as_tensor, operands)), [dtype or operands[0].dtype])[0])


def _scalar(operand: Shaped | None) -> Any:
    """The number that a known 0-d tensor holds, or None. Operators take it more cheaply than a tensor."""
    is_number = isinstance(operand, Elements) and not operand.ndim and operand.dtype is not bool_
    return operand.items[0] if is_number else None  # type: ignore[union-attr]


def unary(name: str, x: Shaped) -> Shaped:
    if (known := _folded(name, x)) is not None:
        return known
    if x.dtype in WIDE_UNSIGNED:
        return _ufunc({"Abs": "absolute", "BitwiseNot": "invert"}.get(name, _UNARY[name]), x)
    return tensor_from(_UNARY[name], as_tensor(x))


def binary(name: str, a: Shaped, b: Shaped) -> Shaped:
    if (known := _folded(name, a, b)) is not None:
        return known
    ours, numpys = _BINARY[name]
    if a.dtype in WIDE_UNSIGNED:
        return _ufunc(numpys, a, b, dtype=folding.FOLDS.get(name, (None, None))[1])
    options = {}
    if name == "Div" and a.dtype.is_integer:
        ours, options = "div.Tensor_mode", {"rounding_mode": "trunc"}
    if ".Tensor" in ours and (number := _scalar(b)) is not None:
        return tensor_from(ours.replace(".Tensor", ".Scalar"), as_tensor(a), number, **options)
    return tensor_from(ours, as_tensor(a), as_tensor(b), **options)


def _variadic(name: str) -> Callable[..., Shaped]:
    def apply(*operands: Shaped) -> Shaped:
        return reduce(partial(binary, name), operands)

    return apply


for _name in _UNARY:
    op(_name, folds=_name in folding.FOLDS)(partial(unary, _name))
for _name in _BINARY:
    op(_name, folds=_name in folding.FOLDS)(_variadic(_name))
op("Sum", folds=True)(_variadic("Add"))


@op("Mean")
def mean(*operands: Tensor) -> Tensor:
    return reduce(Tensor.add, operands) / len(operands)


@op("Erf")
def erf(x: Tensor) -> Tensor:
    return x.erf().to(x.dtype)


@op("Mod", folds=True)
def mod(a: Shaped, b: Shaped, *, fmod: int = 0) -> Shaped:
    if (known := folding.fold(folding.truncated_remainder if fmod else folding.remainder, [a, b])) is not None:
        return known
    if a.dtype in WIDE_UNSIGNED:
        return _ufunc("remainder", a, b)
    return tensor_from("fmod.Tensor" if fmod else "remainder.Tensor", as_tensor(a), as_tensor(b))


@op("Pow", folds=True)
def power(x: Shaped, y: Shaped) -> Shaped:
    if (known := folding.fold(folding.power, [x, y], x.dtype)) is not None:
        return known
    base = as_tensor(x)
    if x.dtype.is_inexact and (exponent := _scalar(y)) is not None:
        return base.pow(exponent)
    common = x.dtype if x.dtype is y.dtype or (x.dtype.is_integer and y.dtype.is_integer) else float64
    return base.to(common).pow(as_tensor(y).to(common)).to(x.dtype)


@op("BitShift")
def bit_shift(x: Tensor, y: Tensor, *, direction: str) -> Tensor:
    supported(direction in ("LEFT", "RIGHT"), f"the direction {direction!r}")
    return _ufunc(f"{direction.lower()}_shift", x, y)


@op("IsInf")
def is_inf(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    x = widened(x)
    return (x.isneginf() & bool(detect_negative)) | (x.isposinf() & bool(detect_positive))


@op("Where", folds=True)
def where(condition: Shaped, x: Shaped, y: Shaped) -> Shaped:
    known = folding.fold(folding.choose, [condition, x, y])
    return known or select(as_tensor(condition), as_tensor(x), as_tensor(y))


@op("Clip", since=11, folds=True)
def clip(x: Shaped, min: Shaped | None = None, max: Shaped | None = None) -> Shaped:
    raised = x if min is None else binary("Max", x, min.reshape(()))
    return raised if max is None else binary("Min", raised, max.reshape(()))


@op("Clip")
def clip_by_attributes(x: Tensor, *, min: float = -3.4028235e38, max: float = 3.4028235e38) -> Tensor:
    return as_tensor(widened(x).clamp(min, max).to(x.dtype))


@op("Elu")
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return tensor_from("elu", x, alpha)


@op("Selu")
def selu(x: Tensor, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Tensor:
    return tensor_from("elu", x, alpha, gamma)


@op("Celu")
def celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return tensor_from("celu", x, alpha)


@op("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return tensor_from("leaky_relu", x, alpha)


@op("PRelu")
def prelu(x: Tensor, slope: Tensor) -> Tensor:
    require_expandable(slope.shape, x.shape, "the slope")
    return as_tensor(select(x < 0, x * slope, x))


@op("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return as_tensor((x * alpha + beta).clamp(0, 1))


@op("Gelu")
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    return tensor_from("gelu", x, approximate=approximate)
