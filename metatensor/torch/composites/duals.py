"""Normalisations of dual tensors. PyTorch's formulas for their tangents ask for plain sizes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ...tracing.dispatch import current
from ..engine.overrides import composite

_FULL_FLOATS = (torch.float32, torch.float64)


def _is_plain_dual(input: Tensor, shape: Sequence[Any], *parameters: Tensor | None) -> bool:
    """Whether the input has a tangent, and the parameters are such that eager has nothing to refuse or to cast."""
    if input.dtype not in _FULL_FLOATS or forward_ad.unpack_dual(input).tangent is None:
        return False
    return all(
        each is None or (each.dtype, each.device, list(each.shape)) == (input.dtype, input.device, list(shape))
        for each in parameters
    )


def _standardised(input: Tensor, axes: Sequence[int], eps: float) -> Tensor:
    axes = list(axes)
    current().memory.assume("The normalisations of dual tensors are sized as their separate steps.")
    centred = input - input.mean(axes, keepdim=True)
    return centred * (centred.square().mean(axes, keepdim=True) + eps).rsqrt()


def _affine(input: Tensor, weight: Tensor | None, bias: Tensor | None, trailing: int = 0) -> Tensor:
    """Scale and shift by a norm's parameters, which are followed by `trailing` axes of the input."""
    spread = (..., *[None] * trailing)
    scaled = input if weight is None else input * weight[spread]
    return scaled if bias is None else scaled + bias[spread]


@composite("layer_norm")
def layer_norm(
    input: Tensor,
    shape: Sequence[Any],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Any:
    if not _is_plain_dual(input, shape, weight, bias) or list(input.shape[-len(shape) :]) != list(shape):
        return NotImplemented
    return _affine(_standardised(input, range(-len(shape), 0), eps), weight, bias).contiguous()


@composite("group_norm")
def group_norm(
    input: Tensor,
    groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Any:
    if input.ndim < 2 or not _is_plain_dual(input, input.shape[1:2], weight, bias) or input.shape[1] % groups:
        return NotImplemented
    grouped = input.unflatten(1, (groups, input.shape[1] // groups))
    return _affine(_standardised(grouped, range(2, grouped.ndim), eps).flatten(1, 2), weight, bias, input.ndim - 2)
