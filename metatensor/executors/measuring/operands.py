"""Real tensors for a trial's operands."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch

from ...core.trees import map_leaves
from ...torch_private import set_conj, set_neg
from .trials import Fill, NamedArgument, TrialTensor

# Random floats repeat after this many, since copying is many times quicker than drawing. It is prime, so that rows
# differ, and too long for a processor to learn the branches of a sort.
_PERIOD = 65_521


def real_arguments(tree: Any) -> Any:
    """Arguments with new tensors in place of operands, and PyTorch's own dtypes and devices."""

    def real(leaf: object) -> object:
        if isinstance(leaf, NamedArgument):
            return getattr(torch, leaf.name) if leaf.kind == "dtype" else torch.device(leaf.name)
        return tensor_for(leaf) if isinstance(leaf, TrialTensor) else leaf

    return map_leaves(real, tree)


def tensor_for(operand: TrialTensor) -> torch.Tensor:
    elements = torch.empty(operand.span, dtype=getattr(torch, operand.dtype), device=operand.device)
    tensor = elements.as_strided(operand.shape, operand.strides, operand.offset if operand.span else 0)
    if operand.span:
        _fill(elements, tensor, operand.fill)
    set_conj(tensor, operand.conj)
    set_neg(tensor, operand.neg)
    return tensor


def _fill(elements: torch.Tensor, tensor: torch.Tensor, fill: Fill) -> None:
    if fill.kind == "below":
        elements.random_(max(min(fill.last, torch.iinfo(tensor.dtype).max), 1))
    elif fill.kind in ("ramp", "total"):
        # An axis that is expanded has one element to write.
        own = tensor[tuple(slice(1 if stride == 0 else None) for stride in tensor.stride())]
        own.copy_(_counted(fill, own.numel(), tensor.numel()).view(own.shape))
    elif fill.kind == "ones" or tensor.dtype == torch.bool:
        elements.fill_(1)
    elif not (tensor.is_floating_point() or tensor.is_complex()):
        elements.zero_()
    else:
        pattern = _pattern(tensor.dtype, tensor.device)
        whole = len(elements) - len(elements) % _PERIOD
        elements[:whole].view(-1, _PERIOD).copy_(pattern)
        elements[whole:].copy_(pattern[: len(elements) - whole])
        if fill.kind == "definite":
            tensor.diagonal(dim1=-2, dim2=-1).fill_(max(tensor.shape[-2:]))


def _counted(fill: Fill, count: int, with_repeats: int) -> torch.Tensor:
    if fill.kind == "ramp":
        return fill.last - torch.arange(count - 1, -1, -1) * (fill.last - fill.first) // max(count - 1, 1)
    least, rest = divmod(fill.last * count // with_repeats, count)
    values = torch.full([count], least)
    values[:rest] += 1
    return values


@cache
def _pattern(dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return torch.empty(_PERIOD).uniform_(0.25, 0.75).to(device, dtype)
