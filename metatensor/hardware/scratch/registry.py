"""Scratch models, keyed by operator.

A model returns bytes. Its parameters name the rule's arguments that it reads, and may include `result` and
`decided`, the sizes that the call's values decide. It asks about sizes with `known` and `choose`, never with `if`.
`current_card()` is the card of the graph. In-place, `out=` and `_foreach` forms have the model of the
operator that they derive from.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from ...core.calls import simplified
from ...core.devices import CPU
from ...core.dtypes import DType
from ...core.forms import member_calls
from ...core.layout import Layout
from ...core.operators import Operator
from ...core.registry import is_built_in
from ...core.schema import call_by_name
from ...core.strides import is_contiguous
from ...core.tape import Call
from ...core.trees import layouts_in
from ...symbolic import Size, total
from ...symbolic.scope import Decider
from ...symbolic.sizes import of_atom

Model = Callable[..., Size]
ModelT = TypeVar("ModelT", bound=Model)
MODELS: dict[str, Model] = {}


def model(*names: str) -> Callable[[ModelT], ModelT]:
    """Register a function as the scratch model of the named operators."""

    def decorate(function: ModelT) -> ModelT:
        MODELS.update(dict.fromkeys(names, function))
        return function

    return decorate


def copies(*operands: Layout, memory_format: str | None = None) -> Size:
    """The bytes of the copies that a kernel makes of the operands that are not contiguous."""
    return total(operand.nbytes for operand in operands if not is_contiguous(operand, memory_format))


def casts(dtype: DType, *operands: object) -> Size:
    """The bytes of the copies in `dtype` of the tensors that have another."""
    tensors = [operand for operand in operands if isinstance(operand, Layout)]
    return total(layout.numel * dtype.itemsize for layout in tensors if layout.dtype is not dtype)


def scratch_of_call(call: Call, decider: Decider) -> Size:
    """What the call declared, or else what its operator's model gives."""
    if call.scratch is not None:
        return call.scratch
    operator = call.operator.member or call.operator.root
    if not is_built_in(call.operator) or (operator.promotion is None and operator.name not in MODELS):
        return 0
    args, kwargs = call.args, call.kwargs
    result = call.result if call.computed is None else call.computed
    # A result that can be simplified was made before two sizes were found equal. Its scratch keeps the same names
    # for them, so that the two stay comparable in the formula for the peak.
    if all(simplified(layout, decider) is layout for layout in call.layouts):
        args, kwargs, result = simplified((args, kwargs, result), decider)
    if call.operator.member is None:
        arguments = operator.schema.bind(args, kwargs)
        arguments.pop("out", None)
        return _modelled(operator, arguments, result=result, decided=[of_atom(symbol) for symbol in call.binds])
    # An in-place `_foreach` operator returns nothing: its results are in its first list.
    results = args[0] if result is None else result
    return total(
        _modelled(operator, operator.schema.bind(own, named), result=own_result)
        for (own, named), own_result in zip(member_calls(operator, args, kwargs), results)
    )


def _modelled(operator: Operator, arguments: Mapping[str, Any], **outcome: object) -> Size:
    nbytes: Size = 0
    promotion = operator.promotion
    # Only the CPU's kernels need their operands cast beforehand.
    if promotion is not None and all(layout.device == CPU for layout in layouts_in(arguments)):
        nbytes += casts(promotion.dtype(arguments), *[arguments[name] for name in promotion.operands])
    if operator.name in MODELS:
        nbytes += call_by_name(MODELS[operator.name], {**arguments, **outcome})
    return nbytes
