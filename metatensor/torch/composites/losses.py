"""Composite losses."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from ...core.operands import require_shape
from ...tensor.decompositions import along_channels
from ..engine.fake_tensor import FakeTensor
from ..engine.overrides import composite

aten = torch.ops.aten
_NONE, _MEAN, _SUM = range(3)


@composite("cross_entropy_loss")
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = _MEAN,
    ignore_index: int = -100,
    smoothing: float = 0.0,
) -> Any:
    """Compute cross entropy with free sizes for targets that are probabilities. PyTorch's own does for indices."""
    if not (isinstance(input, FakeTensor) and isinstance(target, FakeTensor) and isinstance(weight, FakeTensor | None)):
        return NotImplemented
    if (
        not input.ndim
        or input.ndim != target.ndim
        or not target.is_floating_point()
        or ignore_index >= 0
        or smoothing > 1
    ):
        return NotImplemented
    axis = min(input.ndim - 1, 1)
    require_shape(target._handle.value.layout, input._handle.value.layout.shape, "the target")
    terms = input.log_softmax(axis) * (
        target * (1 - smoothing) + smoothing / input.shape[axis] if smoothing else target
    )
    if weight is not None:
        require_shape(weight._handle.value.layout, [input._handle.value.layout.shape[axis]], "the weight")
        terms = terms * along_channels(cast(Tensor, weight), input.ndim)
    if reduction == _NONE:
        return -terms.sum(axis)
    return -terms.sum() / (input.numel() // input.shape[axis]) if reduction == _MEAN else -terms.sum()


@composite("ctc_loss.IntList", always=True)
def ctc_loss(
    log_probs: Tensor, targets: Tensor, input_lengths: Sequence[int], target_lengths: Sequence[int], *options: object
) -> Any:
    """Call the overload with tensors for the lengths. PyTorch's own writes them straight into a tensor's memory."""
    return aten.ctc_loss.Tensor(log_probs, targets, torch.tensor(input_lengths), torch.tensor(target_lengths), *options)
