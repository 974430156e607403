"""MetaTensor's element-wise methods and Python's operators."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

from ..core.promotion import result_type
from ..core.registry import operator
from . import adapter
from .adapter import ADAPTER, call, tensor_from
from .aliases import Operand
from .operators import Op

if TYPE_CHECKING:
    from .tensor import MetaTensor

    Unary = Callable[["Arithmetic"], MetaTensor]
    Binary = Callable[["Arithmetic", Operand], MetaTensor]


def _method_doc(name: str, doc: str | None) -> str | None:
    """The docstring for a method: `doc`, or for an in-place form without one, a reference to its plain form."""
    stem = name.partition(".")[0]
    if doc is None and stem.endswith("_"):
        return f"`{stem[:-1]}` in place: writes the result into this tensor, and returns this tensor."
    return doc


def unary(name: str, doc: str | None = None) -> Unary:
    """A method that calls the operator `name` on the tensor alone."""

    def apply(self: Arithmetic) -> MetaTensor:
        result: MetaTensor = adapter.apply(operator(name), (self,))
        return result

    apply.__doc__ = _method_doc(name, doc)
    return apply


def binary(name: str, with_number: str | None = None, doc: str | None = None) -> Binary:
    """A method that calls the operator `name`, or the overload `with_number` if the other operand is a number."""

    def apply(self: Arithmetic, other: Operand) -> MetaTensor:
        overload = name if with_number is None or hasattr(other, "shape") else with_number
        result: MetaTensor = adapter.apply(operator(overload), (self, other))
        return result

    apply.__doc__ = _method_doc(name, doc)
    return apply


def reflected(name: str) -> Binary:
    """A method such as `__rsub__`, in which the tensor is the second operand."""
    return lambda self, other: tensor_from(name, other, self)


def method(name: str, doc: str | None = None) -> Callable[..., Any]:
    """A method with the arguments of the operator that it is named after. They choose the overload."""
    op = Op(name)

    def apply(self: Arithmetic, *args: object, **kwargs: object) -> Any:
        return op(self, *args, **kwargs)

    apply.__doc__ = _method_doc(name, doc)
    return apply


def _equality(name: str, doc: str) -> Callable[[Arithmetic, object], Any]:
    def compare(self: Arithmetic, other: object) -> Any:
        if other is None or isinstance(other, str):
            return NotImplemented
        return call(name, self, other)

    compare.__doc__ = doc
    return compare


def where(condition: MetaTensor, input: Operand | None = None, other: Operand | None = None) -> Any:
    """`input` where the condition holds, else `other`.

    Given only a condition, its true positions, one tensor per axis.
    """
    if input is None:
        return condition.nonzero(as_tuple=True)
    sides: list[Any] = [
        ADAPTER.lift(operand) if hasattr(operand, "__array_interface__") else operand for operand in (input, other)
    ]
    dtype = result_type(*[getattr(operand, "_layout", operand) for operand in sides])
    tensors = [side if hasattr(side, "_layout") else call("scalar_tensor", side, dtype=dtype) for side in sides]
    return call("where.self", condition, *tensors)


class Arithmetic:
    """The element-wise part of MetaTensor. Operands broadcast, and dtypes promote as in PyTorch."""

    __slots__ = ()
    # Makes NumPy's arrays and scalars defer to the reflected methods.
    __array_ufunc__ = None

    __add__ = __radd__ = binary("add.Tensor")
    __mul__ = __rmul__ = mul = multiply = binary("mul.Tensor", doc="The element-wise product.")
    __sub__ = binary("sub.Tensor")
    __truediv__ = true_divide = binary("div.Tensor", doc="The element-wise quotient. Integers give floats.")
    __floordiv__ = floor_divide = binary(
        "floor_divide", doc="The element-wise quotient, rounded towards minus infinity."
    )
    __mod__ = remainder = binary(
        "remainder.Tensor", doc="The remainder with the divisor's sign, as Python's `%` gives it."
    )
    __pow__ = pow = binary("pow.Tensor_Tensor", "pow.Tensor_Scalar", doc="Each element to the power `other`.")
    __and__ = __rand__ = bitwise_and = binary("bitwise_and.Tensor", doc="The bitwise AND of integers or bools.")
    __or__ = __ror__ = bitwise_or = binary("bitwise_or.Tensor", doc="The bitwise OR of integers or bools.")
    __xor__ = __rxor__ = bitwise_xor = binary(
        "bitwise_xor.Tensor", doc="The bitwise exclusive OR of integers or bools."
    )
    __lshift__ = bitwise_left_shift = binary(
        "bitwise_left_shift.Tensor", doc="Each integer shifted left by `other` bits."
    )
    __rshift__ = bitwise_right_shift = binary(
        "bitwise_right_shift.Tensor", doc="Each integer shifted right by `other` bits, keeping its sign."
    )
    __rsub__ = reflected("sub.Tensor")
    __rtruediv__ = reflected("div.Tensor")
    __rfloordiv__ = reflected("floor_divide")
    __rmod__ = reflected("remainder.Scalar_Tensor")
    __rpow__ = reflected("pow.Scalar")
    __rlshift__ = reflected("bitwise_left_shift.Scalar_Tensor")
    __rrshift__ = reflected("bitwise_right_shift.Scalar_Tensor")
    __iadd__ = binary("add_.Tensor")
    __isub__ = binary("sub_.Tensor")
    __imul__ = mul_ = binary("mul_.Tensor")
    __itruediv__ = binary("div_.Tensor")
    __ifloordiv__ = floor_divide_ = binary("floor_divide_.Tensor")
    __imod__ = remainder_ = binary("remainder_.Tensor")
    __ipow__ = pow_ = binary("pow_.Tensor", "pow_.Scalar")
    __iand__ = bitwise_and_ = binary("bitwise_and_.Tensor")
    __ior__ = bitwise_or_ = binary("bitwise_or_.Tensor")
    __ixor__ = bitwise_xor_ = binary("bitwise_xor_.Tensor")
    __eq__ = eq = _equality("eq.Tensor", doc="True where an element equals `other`.")
    __ne__ = ne = not_equal = _equality("ne.Tensor", doc="True where an element differs from `other`.")
    __lt__ = lt = less = binary("lt.Tensor", doc="True where an element is less than `other`.")
    __le__ = le = less_equal = binary("le.Tensor", doc="True where an element is at most `other`.")
    __gt__ = gt = greater = binary("gt.Tensor", doc="True where an element is greater than `other`.")
    __ge__ = ge = greater_equal = binary("ge.Tensor", doc="True where an element is at least `other`.")
    __neg__ = neg = negative = unary("neg", doc="Each element with the opposite sign.")
    __pos__ = unary("alias")
    __abs__ = abs = absolute = unary("abs", doc="The magnitude of each element. Complex numbers give floats.")
    __invert__ = bitwise_not = unary("bitwise_not", doc="Each integer with its bits inverted, or each bool negated.")
    __hash__ = object.__hash__

    acos = unary("acos", doc="The arc cosine of each element. Integers give floats.")
    acosh = unary("acosh", doc="The inverse hyperbolic cosine of each element. Integers give floats.")
    angle = unary("angle", doc="The phase of each element in radians, which is 0 or pi for a real number.")
    asin = unary("asin", doc="The arc sine of each element. Integers give floats.")
    asinh = unary("asinh", doc="The inverse hyperbolic sine of each element. Integers give floats.")
    atan = unary("atan", doc="The arc tangent of each element. Integers give floats.")
    atanh = unary("atanh", doc="The inverse hyperbolic tangent of each element. Integers give floats.")
    ceil = unary("ceil", doc="Each element rounded up. The dtype stays.")
    cos = unary("cos", doc="The cosine of each element. Integers give floats.")
    cosh = unary("cosh", doc="The hyperbolic cosine of each element. Integers give floats.")
    deg2rad = unary("deg2rad", doc="Degrees converted to radians.")
    digamma = unary("digamma", doc="The derivative of `lgamma` at each element. Integers give floats.")
    erf = unary("erf", doc="The error function of each element. Integers give floats.")
    erfc = unary("erfc", doc="`1 - erf(x)` for each element.")
    erfinv = unary("erfinv", doc="The inverse error function of each element. Integers give floats.")
    exp = unary("exp", doc="The exponential of each element. Integers give floats.")
    exp2 = unary("exp2", doc="2 to the power of each element.")
    expm1 = unary("expm1", doc="`exp(x) - 1` for each element, accurate near 0.")
    floor = unary("floor", doc="Each element rounded down. The dtype stays.")
    frac = unary("frac", doc="The part of each element after the point, with the element's sign.")
    isinf = unary("isinf", doc="True where an element is infinite.")
    isnan = unary("isnan", doc="True where an element is NaN.")
    lgamma = unary("lgamma", doc="`log(abs(gamma(x)))` for each element.")
    log = unary("log", doc="The natural logarithm of each element. Integers give floats.")
    log10 = unary("log10", doc="The logarithm to base 10 of each element. Integers give floats.")
    log1p = unary("log1p", doc="`log(1 + x)` for each element, accurate near 0.")
    log2 = unary("log2", doc="The logarithm to base 2 of each element. Integers give floats.")
    logical_not = unary("logical_not", doc="True where an element is zero.")
    rad2deg = unary("rad2deg", doc="Radians converted to degrees.")
    reciprocal = unary("reciprocal", doc="The reciprocal of each element. Integers give floats.")
    relu = unary("relu", doc="`max(x, 0)` for each element.")
    rsqrt = unary("rsqrt", doc="`1 / sqrt(x)` for each element.")
    sgn = unary("sgn", doc="`x / abs(x)` for each element, or 0. Unlike `sign`, it takes complex numbers.")
    sigmoid = unary("sigmoid", doc="`1 / (1 + exp(-x))` for each element.")
    sign = unary("sign", doc="-1, 0 or 1 for each element, in the same dtype.")
    signbit = unary("signbit", doc="True where an element's sign bit is set, as it is for -0.0.")
    sin = unary("sin", doc="The sine of each element. Integers give floats.")
    sinc = unary("sinc", doc="`sin(pi * x) / (pi * x)` for each element, or 1 at 0.")
    sinh = unary("sinh", doc="The hyperbolic sine of each element. Integers give floats.")
    sqrt = unary("sqrt", doc="The square root of each element. Integers give floats.")
    tan = unary("tan", doc="The tangent of each element. Integers give floats.")
    tanh = unary("tanh", doc="The hyperbolic tangent of each element. Integers give floats.")
    trunc = unary("trunc", doc="Each element rounded towards zero. The dtype stays.")
    abs_ = unary("abs_")
    ceil_ = unary("ceil_")
    cos_ = unary("cos_")
    exp_ = unary("exp_")
    floor_ = unary("floor_")
    log_ = unary("log_")
    neg_ = unary("neg_")
    reciprocal_ = unary("reciprocal_")
    relu_ = unary("relu_")
    rsqrt_ = unary("rsqrt_")
    sigmoid_ = unary("sigmoid_")
    sin_ = unary("sin_")
    sqrt_ = unary("sqrt_")
    tanh_ = unary("tanh_")
    zero_ = unary("zero_", doc="Fill this tensor with zeros, and return it.")
    acos_ = unary("acos_")
    asin_ = unary("asin_")
    atan_ = unary("atan_")
    cosh_ = unary("cosh_")
    erf_ = unary("erf_")
    erfinv_ = unary("erfinv_")
    exp2_ = unary("exp2_")
    expm1_ = unary("expm1_")
    frac_ = unary("frac_")
    log10_ = unary("log10_")
    log1p_ = unary("log1p_")
    log2_ = unary("log2_")
    logical_not_ = unary("logical_not_")
    bitwise_not_ = unary("bitwise_not_")
    sgn_ = unary("sgn_")
    sign_ = unary("sign_")
    sinh_ = unary("sinh_")
    tan_ = unary("tan_")
    trunc_ = unary("trunc_")
    isneginf = unary("isneginf", doc="True where an element is minus infinity.")
    isposinf = unary("isposinf", doc="True where an element is plus infinity.")
    i0 = unary("i0", doc="The modified Bessel function I0 at each element. Integers give floats.")

    atan2 = binary("atan2", doc="The angle of the point with y = `self` and x = `other`, from -pi to pi.")
    fmax = binary("fmax", doc="The larger of each pair. A NaN loses to a number.")
    fmin = binary("fmin", doc="The smaller of each pair. A NaN loses to a number.")
    gcd = binary("gcd", doc="The greatest common divisor of each pair of integers.")
    hypot = binary("hypot", doc="`sqrt(self**2 + other**2)` for each pair.")
    lcm = binary("lcm", doc="The least common multiple of each pair of integers.")
    logaddexp = binary("logaddexp", doc="`log(exp(self) + exp(other))`, without overflow.")
    logical_and = binary("logical_and", doc="True where both operands are nonzero.")
    logical_or = binary("logical_or", doc="True where either operand is nonzero.")
    logical_xor = binary("logical_xor", doc="True where exactly one operand is nonzero.")
    maximum = binary("maximum", doc="The larger of each pair, or NaN if either is NaN.")
    minimum = binary("minimum", doc="The smaller of each pair, or NaN if either is NaN.")
    heaviside = binary("heaviside", doc="0 for a negative element, 1 for a positive one, and `other` for zero.")
    logaddexp2 = binary("logaddexp2", doc="`log2(2**self + 2**other)`, without overflow.")
    nextafter = binary("nextafter", doc="The float next to each element in the direction of `other`.")
    logical_and_ = binary("logical_and_")
    logical_or_ = binary("logical_or_")
    logical_xor_ = binary("logical_xor_")
    fmod_ = binary("fmod_.Tensor")
    ldexp = binary("ldexp.Tensor", doc="`self * 2**other` for each pair.")
    copysign = binary("copysign.Tensor", doc="Each element's magnitude with the sign of `other`.")
    fmod = binary("fmod.Tensor", doc="The remainder with the dividend's sign, as in C.")
    xlogy = binary("xlogy.Tensor", doc="`self * log(other)`, but 0 where `self` is 0.")

    add = method("add", doc="`add(other, *, alpha=1)` is `self + alpha * other`.")
    add_ = method("add_")
    sub = method("sub", doc="`sub(other, *, alpha=1)` is `self - alpha * other`.")
    sub_ = method("sub_")
    div = method("div", doc="The quotient. With `rounding_mode` 'floor' or 'trunc', it is rounded that way.")
    div_ = method("div_")
    addcdiv = method("addcdiv", doc="`addcdiv(a, b, *, value=1)` is `self + value * a / b`.")
    addcdiv_ = method("addcdiv_")
    addcmul = method("addcmul", doc="`addcmul(a, b, *, value=1)` is `self + value * a * b`.")
    addcmul_ = method("addcmul_")
    clamp = method("clamp", doc="Each element limited to `min` and `max`: numbers, tensors or None.")
    clamp_ = method("clamp_")
    clamp_max = method("clamp_max", doc="Each element, or the given limit where that is smaller.")
    clamp_min = method("clamp_min", doc="Each element, or the given limit where that is larger.")
    lerp = method("lerp", doc="`lerp(end, weight)` is `self + weight * (end - self)`.")
    lerp_ = method("lerp_")
    logit = method(
        "logit", doc="`log(x / (1 - x))` for each element, with x first limited to `eps` and `1 - eps` if given."
    )
    masked_fill = method("masked_fill", doc="`masked_fill(mask, value)` is a copy with `value` where the mask is true.")
    masked_fill_ = method("masked_fill_")
    nan_to_num = method("nan_to_num", doc="A copy with `nan`, `posinf` and `neginf` in place of what is not finite.")
    round = method("round", doc="Each element rounded to `decimals` places, 0 by default. Ties go to even.")
    round_ = method("round_")
    nan_to_num_ = method("nan_to_num_")
    clamp_min_ = method("clamp_min_")
    clamp_max_ = method("clamp_max_")
    clip, clip_ = clamp, clamp_
    arccos, arcsin, arctan, arctan2 = acos, asin, atan, atan2
    subtract = sub
    divide = div

    def square(self) -> MetaTensor:
        """Each element times itself."""
        return tensor_from("pow.Tensor_Scalar", self, 2)

    def square_(self) -> MetaTensor:
        """`square` in place: writes the result into this tensor, and returns this tensor."""
        return tensor_from("pow_.Scalar", self, 2)

    def isfinite(self) -> MetaTensor:
        """True where an element is neither infinite nor NaN."""
        return ~(tensor_from("isinf", self) | tensor_from("isnan", self))

    def isclose(self, other: MetaTensor, rtol: float = 1e-5, atol: float = 1e-8) -> MetaTensor:
        """True where `abs(self - other) <= atol + rtol * abs(other)`. Unlike PyTorch's, it has no `equal_nan`."""
        close: MetaTensor = (self == other) | (((self - other).abs() <= atol + rtol * other.abs()) & other.isfinite())
        return close

    def where(self, condition: MetaTensor, other: Operand) -> MetaTensor:
        """This tensor where the condition holds, else `other`."""
        chosen: MetaTensor = where(condition, cast("MetaTensor", self), other)
        return chosen
