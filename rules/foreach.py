"""Operators on lists of tensors. Each derives from the operator that it applies to every member."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from metatensor.core import forms
from metatensor.core.layout import Layout
from metatensor.core.operands import require_argument, require_shape
from metatensor.core.operators import Operator, Rule
from metatensor.core.registry import operator, register

from . import activations, copies, factories, pointwise, products, reductions  # noqa: F401

_UNARY = (
    "abs acos asin atan ceil cos cosh erf erfc exp expm1 floor frac lgamma log log10 log1p log2 neg "
    "reciprocal round rsqrt sigmoid sign sin sinh sqrt tan tanh trunc zero clone copy max mm"
)


def _member_operators() -> dict[str, str]:
    """The member operator of each `_foreach_` name."""
    table = {name: name for name in _UNARY.split()}
    for stem in "add", "sub", "mul", "div":
        table |= {f"{stem}.{kind}": f"{stem}.Tensor" for kind in ("Scalar", "ScalarList", "List", "Tensor")}
    del table["sub.Tensor"]
    for stem in "clamp_min", "clamp_max", "maximum", "minimum":
        side = "clamp_min" if stem in ("clamp_min", "maximum") else "clamp_max"
        table |= {f"{stem}.Scalar": side, f"{stem}.ScalarList": side, f"{stem}.List": f"{side}.Tensor"}
    for stem in "addcmul", "addcdiv":
        table |= {f"{stem}.{kind}": stem for kind in ("Scalar", "ScalarList", "Tensor")}
    table |= {"lerp.Scalar": "lerp.Scalar", "lerp.ScalarList": "lerp.Scalar", "lerp.List": "lerp.Tensor"}
    table |= {"pow.Scalar": "pow.Tensor_Scalar", "pow.ScalarList": "pow.Tensor_Scalar"}
    table |= {"pow.List": "pow.Tensor_Tensor", "pow.ScalarAndTensor": "pow.Scalar"}
    return table | {"norm.Scalar": "linalg_vector_norm", "powsum.Scalar": "linalg__powsum"}


def _derive(name: str, member: Operator) -> None:
    def for_each(apply: Rule, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Layout]:
        lengths = {len(arg) for arg in args if isinstance(arg, list)}
        require_argument(len(lengths) == 1 and 0 not in lengths, "the lists must have one length above 0")
        if member.foreach_parameters and isinstance(factors := args[-1], Layout):
            require_shape(factors, list(lengths), "the tensor of factors")
        return [apply(*own, **named) for own, named in forms.member_calls(member, args, kwargs)]

    def functional(input: Any, *args: Any, **kwargs: Any) -> list[Layout]:
        return for_each(member.rule, (input, *args), kwargs)

    def in_place(input: list[Layout], *args: Any, **kwargs: Any) -> None:
        for_each(forms.inplace_form(member).rule, (input, *args), kwargs)

    stem, dot, overload = name.partition(".")
    register(Operator(f"_foreach_{name}", functional, member=member))
    if stem not in ("norm", "powsum", "max", "mm", "clone") and overload != "ScalarAndTensor":
        register(Operator(f"_foreach_{stem}_{dot}{overload}", in_place, mutates=("input",), member=member))


for _name, _member in _member_operators().items():
    _derive(_name, operator(_member))
