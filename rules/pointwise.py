"""Operators that work element by element. Most are rows of a table."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

from metatensor.core import dtypes, forms
from metatensor.core.axis_flows import ELEMENTWISE
from metatensor.core.checks import require
from metatensor.core.devices import CPU
from metatensor.core.dtypes import (
    ANY_DTYPE,
    BOOLS,
    FLOATS,
    FULL_FLOATS,
    INEXACT,
    INTS,
    NUMBERS,
    ORDERED,
    REALS,
    STANDARD,
    WIDE_UNSIGNED,
    DType,
    bool_,
    int32,
    uint8,
)
from metatensor.core.forms import require_storable
from metatensor.core.layout import Layout, contiguous
from metatensor.core.operands import (
    axes,
    broadcast_shapes,
    require_argument,
    require_dtype,
    require_kind,
    same_device,
    same_dtype,
)
from metatensor.core.operators import Family, Returns
from metatensor.core.promotion import (
    Operand,
    Scalar,
    accumulation_type,
    require_fits,
    result_type,
    scalar_category,
    to_inexact,
)
from metatensor.core.registry import operator, register, rule
from metatensor.core.strides import elementwise_strides, like, packed
from metatensor.core.traits import Promotion
from metatensor.runtime.errors import DTypeError, UnsupportedDTypeError
from metatensor.symbolic import Expr, any_of, symbols_of
from metatensor.values import transfers

Finish = Callable[[DType], DType]
_WITH_HALF_COMPLEX = STANDARD | {dtypes.complex32}


def same(dtype: DType) -> DType:
    """Return the dtype unchanged: the default for `promote` and `finish`."""
    return dtype


def to_bool(dtype: DType) -> DType:
    """Return bool for any dtype: the `finish` of comparisons."""
    return bool_


def pointwise(
    *operands: Operand,
    supported: Collection[DType],
    promote: Finish = same,
    finish: Finish = same,
    others: Sequence[Layout] = (),
) -> Layout:
    """Promote, broadcast and lay out. `others`, such as a mask, come first and take no part in promotion."""
    common = require_dtype(promote(result_type(*operands)), supported)
    device = same_device(*others, *operands, cpu_scalars=True)
    tensors = list(others)
    for operand in operands:
        if not isinstance(operand, Layout):
            operand = contiguous((), common, CPU)
        elif operand.dtype is not common and device == CPU:
            # Only the CPU's kernels need their operands cast beforehand.
            operand = like(operand, common)
        tensors.append(operand)
    shape = broadcast_shapes(*[tensor.shape for tensor in tensors])
    return Layout(shape, elementwise_strides(shape, tensors), finish(common), device)


def row(
    names: str,
    supported: Collection[DType],
    promote: Finish = same,
    finish: Finish = same,
    arity: int = 1,
    casts: bool = True,
    values: Callable[..., Any] | None = None,
) -> None:
    """Register operators whose first `arity` arguments are operands. Further ones leave the layout alone.

    `promote` gives the dtype to compute in from the operands' common one, which must then be `supported`.
    `finish` gives the result's dtype from that.
    """
    layout_for = partial(pointwise, supported=supported, promote=promote, finish=finish)

    def unary(input: Layout, *_: Any, **__: Any) -> Layout:
        return layout_for(input)

    def binary(input: Operand, other: Operand, *_: Any, **__: Any) -> Layout:
        return layout_for(input, other)

    declare = partial(rule, *names.split(), inplace=True, out=True, casts=casts, axes=ELEMENTWISE, values=values)
    if arity == 1:
        declare(promotion=Promotion(("input",), promote))(unary)
    else:
        declare(promotion=Promotion(("input", "other"), promote))(binary)


def overloads(stems: str, suffixes: str = "Tensor Scalar") -> str:
    """`overloads("eq ne")` is "eq.Tensor eq.Scalar ne.Tensor ne.Scalar"."""
    return " ".join(f"{stem}.{suffix}" for stem in stems.split() for suffix in suffixes.split())


row("acos acosh asin asinh atan atanh cos cosh sin sinh tan tanh sinc sigmoid", INEXACT, to_inexact)
row("exp exp2 expm1 log1p reciprocal rsqrt sqrt", INEXACT, to_inexact)
row("log log10 log2", INEXACT, to_inexact, values=transfers.logarithm)
row("erf erfc erfinv lgamma digamma i0 logit deg2rad rad2deg", FLOATS, to_inexact)
row("special_entr special_i0e special_i1 special_i1e", FLOATS, to_inexact)
row(
    "special_airy_ai special_bessel_j0 special_bessel_j1 special_bessel_y0 special_bessel_y1 special_erfcx "
    "special_log_ndtr special_ndtri special_modified_bessel_i0 special_modified_bessel_i1 "
    "special_modified_bessel_k0 special_modified_bessel_k1 special_scaled_modified_bessel_k0 "
    "special_scaled_modified_bessel_k1 special_spherical_bessel_j0",
    FULL_FLOATS,
    to_inexact,
)
row("ceil floor trunc round", REALS, casts=False, values=transfers.same)
row("round.decimals frac", FLOATS, casts=False)
row("neg", _WITH_HALF_COMPLEX - BOOLS, casts=False, values=transfers.negated)
row("abs", _WITH_HALF_COMPLEX - BOOLS, finish=DType.to_real, values=transfers.absolute)
row("angle", INEXACT, to_inexact, DType.to_real)
row("sign", ORDERED, casts=False)
row("sgn conj_physical _conj_physical", _WITH_HALF_COMPLEX, casts=False)
row("nan_to_num", ORDERED, casts=False)
row("bitwise_not", INTS | BOOLS, casts=False, values=transfers.inverted)
row("logical_not", STANDARD, finish=to_bool, values=transfers.opposite)
row("isnan isinf", ANY_DTYPE, finish=to_bool)
row("isneginf isposinf signbit", ORDERED, finish=to_bool, casts=False)

row(overloads("mul"), ANY_DTYPE, arity=2, values=transfers.multiplied)
row(overloads("div"), INEXACT, to_inexact, arity=2, values=transfers.quotient)
for _kind in "eq", "ne", "lt", "le", "gt", "ge":
    _supported = ANY_DTYPE if _kind in ("eq", "ne") else ORDERED
    row(overloads(_kind), _supported, finish=to_bool, arity=2, values=transfers.Comparison(_kind))
for _kind, _on_bools, _on_bits in (
    ("and", transfers.both, transfers.bits_of_both),
    ("or", transfers.either, transfers.bits_of_either),
    ("xor", None, None),
):
    row(f"logical_{_kind}", STANDARD, finish=to_bool, arity=2, values=_on_bools)
    _names = overloads(f"bitwise_{_kind}", "Tensor Scalar Scalar_Tensor")
    row(_names, INTS | BOOLS | WIDE_UNSIGNED, arity=2, values=_on_bits)
row(overloads("bitwise_left_shift bitwise_right_shift", "Tensor Tensor_Scalar Scalar_Tensor"), INTS, arity=2)
row(overloads("__lshift__ __rshift__") + " gcd lcm", INTS, arity=2)
row("maximum fmax clamp_min.Tensor", ORDERED, arity=2, values=transfers.greater)
row("minimum fmin clamp_max.Tensor", ORDERED, arity=2, values=transfers.lesser)
row("hypot nextafter igamma igammac logaddexp2", FLOATS, arity=2)
row("logaddexp", INEXACT, arity=2)
row("ldexp.Tensor", INEXACT, to_inexact, arity=2)
row("atan2 special_xlog1py " + overloads("copysign"), FLOATS, to_inexact, arity=2)
row(overloads("xlogy", "Tensor Scalar_Self Scalar_Other"), FLOATS, to_inexact, arity=2)
row("special_xlog1py.self_scalar special_xlog1py.other_scalar", FLOATS, to_inexact, arity=2)
row("special_zeta special_zeta.self_scalar special_zeta.other_scalar", FULL_FLOATS, to_inexact, arity=2)
for _family in (
    *[f"{shift}chebyshev_polynomial_{kind}" for kind in "tuvw" for shift in ("", "shifted_")],
    *("hermite_polynomial_h", "hermite_polynomial_he", "laguerre_polynomial_l", "legendre_polynomial_p"),
):
    row(f"special_{_family} " + overloads(f"special_{_family}", "x_scalar n_scalar"), FULL_FLOATS, to_inexact, arity=2)

arithmetic = partial(rule, inplace=True, out=True, casts=True, axes=ELEMENTWISE)
_BINARY = Promotion(("input", "other"))
for _direction in "lr":
    for _overload in "Tensor", "Scalar":
        _shift = forms.inplace_form(operator(f"__{_direction}shift__.{_overload}"))
        register(_shift.renamed(f"__i{_direction}shift__.{_overload}"))


@arithmetic("add.Tensor", "add.Scalar", promotion=_BINARY, values=transfers.added)
def add(input: Operand, other: Operand, alpha: Scalar = 1) -> Layout:
    result = pointwise(input, other, supported=_WITH_HALF_COMPLEX)
    category, dtype = scalar_category(alpha), result.dtype
    fits = category <= max(dtype.category, dtypes.INTEGER) and (category != dtypes.BOOL or dtype is bool_)
    require(fits, "alpha {} cannot scale a {} tensor", alpha, dtype, error=DTypeError)
    return result


@arithmetic("sub.Tensor", "sub.Scalar", promotion=_BINARY, values=transfers.subtracted)
def sub(input: Operand, other: Operand, alpha: Scalar = 1) -> Layout:
    has_bool = any(result_type(operand) is bool_ for operand in (input, other))
    require(not has_bool, "bools cannot be subtracted; use ^ or ~", error=UnsupportedDTypeError)
    return add(input, other, alpha)


@rule("rsub.Tensor", "rsub.Scalar", promotion=_BINARY, axes=ELEMENTWISE, values=transfers.subtracted_from)
def rsub(input: Layout, other: Operand, alpha: Scalar = 1) -> Layout:
    return sub(other, input, alpha)


@arithmetic(*overloads("fmod").split(), promotion=_BINARY, values=transfers.truncated_remainder)
@arithmetic(
    *overloads("remainder", "Tensor Scalar Scalar_Tensor").split(), promotion=_BINARY, values=transfers.remainder
)
@arithmetic("floor_divide", "floor_divide.Scalar", family=Family.DIVISION, promotion=_BINARY, values=transfers.divided)
def whole_division(input: Operand, other: Operand) -> Layout:
    result = pointwise(input, other, supported=REALS)
    is_plain = isinstance(other, int | Expr) and not any(symbol.from_data for symbol in symbols_of(other))
    if is_plain and result.dtype.is_integer and result.device == CPU:
        require_argument(any_of([other != 0, result.numel == 0]), "integers cannot be divided by zero")
    return result


@arithmetic("div.Tensor_mode", "div.Scalar_mode", family=Family.DIVISION, values=transfers.divided)
def div(input: Operand, other: Operand, *, rounding_mode: str | None) -> Layout:
    if rounding_mode is None:
        return pointwise(input, other, supported=INEXACT, promote=to_inexact)
    require_argument(rounding_mode in ("floor", "trunc"), "rounding is floor or trunc, not {!r}", rounding_mode)
    return whole_division(input, other)


@arithmetic("pow.Tensor_Tensor", promotion=Promotion(("input", "exponent")))
def power(input: Layout, exponent: Layout) -> Layout:
    return pointwise(input, exponent, supported=NUMBERS)


@rule("pow.Scalar", out=True, casts=True, axes=ELEMENTWISE)
def power_of_number(input: Scalar, exponent: Layout) -> Layout:
    return packed(exponent, require_dtype(result_type(input, exponent), NUMBERS))


@arithmetic("pow.Tensor_Scalar")
def power_by_number(input: Layout, exponent: Scalar) -> Layout:
    if not input.dtype.is_inexact and isinstance(exponent, int | Expr):
        require_argument(exponent >= 0, "integers have no negative powers, such as {}", exponent)
    dtype = result_type(input, exponent)
    if not isinstance(exponent, bool):
        require_dtype(dtype, NUMBERS)
    return like(pointwise(input, supported=ANY_DTYPE), dtype)


register(forms.inplace_form(operator("pow.Tensor_Scalar")).renamed("pow_.Scalar"))
register(forms.inplace_form(operator("pow.Tensor_Tensor")).renamed("pow_.Tensor"))
register(forms.inplace_form(operator("floor_divide")).renamed("floor_divide_.Tensor"))


@rule(
    "clamp",
    inplace=True,
    out=True,
    promotion=Promotion(("input", "min", "max")),
    axes=ELEMENTWISE,
    values=transfers.clamped,
)
def clamp(input: Layout, min: Scalar | None = None, max: Scalar | None = None) -> Layout:
    limits = [limit for limit in (min, max) if limit is not None]
    require_argument(bool(limits), "min or max must be given")
    dtype = require_dtype(result_type(input, *limits), REALS)
    for limit in limits:
        require_fits(limit, dtype)
    return pointwise(input, supported=REALS, promote=lambda _: dtype)


one_sided = partial(rule, inplace=True, out=True, promotion=Promotion(("input", "limit")), axes=ELEMENTWISE)


@one_sided("clamp_min", values=transfers.greater)
@one_sided("clamp_max", values=transfers.lesser)
def clamp_one_side(input: Layout, limit: Scalar) -> Layout:
    return clamp(input, limit)


@arithmetic("clamp.Tensor", promotion=Promotion(("input", "min", "max")), values=transfers.clamped)
def clamp_by_tensors(input: Layout, min: Layout | None = None, max: Layout | None = None) -> Layout:
    limits = [limit for limit in (min, max) if limit is not None]
    require_argument(bool(limits), "min or max must be given")
    return pointwise(input, *limits, supported=REALS if len(limits) == 2 else ORDERED)


ternary = partial(
    arithmetic,
    promotion=Promotion(("input", "tensor1", "tensor2")),
    foreach_parameters=("input", "tensor1", "tensor2", "value"),
)


@ternary("addcmul")
def addcmul(input: Layout, tensor1: Layout, tensor2: Layout, *, value: Scalar = 1) -> Layout:
    result = pointwise(input, tensor1, tensor2, supported=NUMBERS)
    require_fits(value, accumulation_type(result.dtype))
    return result


@ternary("addcdiv")
def addcdiv(input: Layout, tensor1: Layout, tensor2: Layout, *, value: Scalar = 1) -> Layout:
    require_dtype(result_type(tensor1, tensor2), INEXACT)
    return addcmul(input, tensor1, tensor2, value=value)


@arithmetic("lerp.Scalar", "lerp.Tensor", promotion=Promotion(("input", "end", "weight")))
def lerp(input: Layout, end: Layout, weight: Operand) -> Layout:
    weights = [weight] if isinstance(weight, Layout) else []
    same_dtype(input, end, *[tensor for tensor in weights if tensor.shape])
    return pointwise(input, end, *weights, supported=INEXACT)


@rule("where.self", out=True, promotion=_BINARY, axes=ELEMENTWISE, values=transfers.chosen)
def select_by_mask(condition: Layout, input: Layout, other: Layout) -> Layout:
    require_kind(condition, (bool_, uint8), "the condition")
    return pointwise(input, other, supported=ANY_DTYPE, others=[condition])


@rule(
    "masked_fill.Scalar",
    "masked_fill.Tensor",
    inplace=True,
    writes_to_expanded=True,
    axes=ELEMENTWISE,
    values=transfers.masked,
)
def masked_fill(input: Layout, mask: Layout, value: Operand) -> Layout:
    require_kind(mask, BOOLS, "the mask")
    if isinstance(value, Layout):
        axes(value, 0, "the value")
    else:
        require_fits(value, input.dtype)
    return contiguous(broadcast_shapes(input.shape, mask.shape), input.dtype, same_device(input, mask))


@rule("heaviside", inplace=True, out=True, axes=ELEMENTWISE)
def heaviside(input: Layout, values: Layout) -> Layout:
    same_dtype(input, values)
    return pointwise(input, values, supported=ORDERED)


@rule("polar", out=True, axes=ELEMENTWISE)
def polar(magnitude: Layout, angle: Layout) -> Layout:
    require_kind(magnitude, FULL_FLOATS | {dtypes.float16}, "the magnitude")
    require_dtype(magnitude.dtype, FULL_FLOATS)
    return make_complex(magnitude, angle)


@rule("complex", out=True, axes=ELEMENTWISE)
def make_complex(real: Layout, imag: Layout) -> Layout:
    require_kind(real, FLOATS - {dtypes.bfloat16}, "each part")
    same_dtype(real, imag)
    return pointwise(real, imag, supported=FLOATS, finish=DType.to_complex)


@rule("frexp.Tensor", out=True, axes=ELEMENTWISE)
def frexp(input: Layout) -> tuple[Layout, Layout]:
    return like(input, require_dtype(input.dtype, FLOATS)), like(input, int32)


@rule("polygamma", out=True, casts=True, promotion=Promotion(("input",), to_inexact), axes=ELEMENTWISE)
def polygamma(n: int, input: Layout) -> Layout:
    require_argument(n >= 0, "the order cannot be negative: {}", n)
    return pointwise(input, supported=FLOATS, promote=to_inexact)


@rule("polygamma_", returns=Returns.SELF, mutates=("input",), axes=ELEMENTWISE)
def polygamma_in_place(input: Layout, n: int) -> Layout:
    require_storable(polygamma(n, input), input, casts=True)
    return input


@arithmetic("mvlgamma")
def mvlgamma(input: Layout, p: int) -> Layout:
    require_argument(p >= 1, "p must be at least 1, not {}", p)
    require_dtype(input.dtype, REALS)
    return packed(input, to_inexact(input.dtype))


register(operator("ldexp_.Tensor").renamed("ldexp_"))


@rule("fake_quantize_per_tensor_affine_cachemask", axes=ELEMENTWISE)
def fake_quantize(
    input: Layout, scale: Operand, zero_point: Operand, quant_min: int, quant_max: int
) -> tuple[Layout, Layout]:
    """The result, and a mask of the elements that lay inside the range."""
    require_argument(quant_min <= quant_max, "quant_min {} exceeds quant_max {}", quant_min, quant_max)
    return like(input, require_dtype(input.dtype, FLOATS)), like(input, bool_)


@rule("_fake_quantize_per_tensor_affine_cachemask_tensor_qparams", axes=ELEMENTWISE)
def fake_quantize_by_tensors(
    input: Layout, scale: Layout, zero_point: Layout, fake_quant_enabled: Layout, quant_min: int, quant_max: int
) -> tuple[Layout, Layout]:
    return fake_quantize(input, scale, zero_point, quant_min, quant_max)
