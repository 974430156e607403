"""Calling PyTorch's own overloads with the arguments of our operators."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ..torch_private import OpOverload, schema_of

# These take a Python number where their schema says Tensor. Not every overload does.
_TAKE_NUMBERS = "add", "sub", "mul", "div"


def find_overload(operator: str) -> OpOverload | None:
    """PyTorch's overload with the name of one of our operators, such as `add.Tensor`."""
    namespace, _, name = operator.rpartition("::")
    packet, _, variant = name.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace or "aten"), packet, None), variant or "default", None)


def aten_arguments(
    overload: OpOverload,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    device: torch.device,
    dtype: torch.dtype | None,
) -> tuple[Sequence[Any], dict[str, Any]]:
    """Real arguments in the form that the schema wants. A factory makes its result in `dtype` on `device`."""
    named = dict(kwargs)
    for option in "memory_format", "layout":
        if named.get(option) is not None:
            named[option] = getattr(torch, named[option])
    if not overload.name().removeprefix("aten::").startswith(_TAKE_NUMBERS):
        args = _numbers_as_tensors(overload, args)
    # A rule may take by position what the schema takes only by keyword.
    parameters = schema_of(overload).arguments
    count = sum(not parameter.kwarg_only for parameter in parameters)
    named |= {parameter.name: arg for parameter, arg in zip(parameters[count:], args[count:])}
    if any(parameter.name == "device" for parameter in parameters):
        named |= {"device": device, "dtype": dtype}
    return args[:count], named


def _numbers_as_tensors(overload: OpOverload, args: Sequence[object]) -> list[object]:
    """The arguments, with a tensor for each Python number in whose place the schema wants one."""
    tensor = next((arg for arg in args if isinstance(arg, torch.Tensor)), None)
    converted = []
    for arg, parameter in zip(args, schema_of(overload).arguments):
        if tensor is not None and isinstance(arg, int | float | complex) and str(parameter.type) == "Tensor":
            arg = torch.tensor(arg, dtype=torch.result_type(tensor, arg))
        converted.append(arg)
    return converted
