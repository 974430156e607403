"""Apple's cut-cross-entropy, whose kernels keep the logits in registers and compute them again for the gradients."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from ..launches import launch, stand_in_for
from ..layers import reduced, require_same


class _CutLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor) -> Tensor:
        losses, sums = (torch.empty_like(targets, dtype=torch.float32) for _ in range(2))
        ctx.flops = 2 * hidden.numel() * weight.shape[0]
        launch([], [hidden, weight, bias, targets], ctx.flops)
        launch([losses, sums], [])
        ctx.save_for_backward(hidden, weight, bias, targets, sums)
        return losses

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        operands = ctx.saved_tensors
        gradients = [
            torch.zeros_like(operand) if is_needed else None
            for operand, is_needed in zip(operands, ctx.needs_input_grad)
        ]
        # How many blocks it skips for their small gradients depends on values, so all count.
        launch(gradients, [*operands, gradient], ctx.flops * (1 + sum(ctx.needs_input_grad[:2])))
        return tuple(gradients)


def linear_cross_entropy(
    e: Tensor,
    c: Tensor,
    targets: Tensor,
    *_: object,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    shift: int = 0,
    **__: object,
) -> Tensor:
    """The loss of the hidden states `e` under the classifier `c`."""
    stand_in_for("cut-cross-entropy")
    require_same(e.shape, (*targets.shape, c.shape[1]), "the hidden states, and the targets by the classifier's width")
    losses = _CutLoss.apply(e.contiguous(), c, bias, targets)  # type: ignore[no-untyped-call]
    return reduced(losses[..., int(shift) :], targets, reduction, ignore_index)


class LinearCrossEntropy(nn.Module):
    def __init__(self, ignore_index: int = -100, **options: Any) -> None:
        super().__init__()
        self.options = {"ignore_index": ignore_index, **options}

    def forward(self, e: Tensor, c: Tensor, targets: Tensor, bias: Tensor | None = None) -> Tensor:
        return linear_cross_entropy(e, c, targets, bias=bias, **self.options)


EXPORTS = {"linear_cross_entropy": linear_cross_entropy, "LinearCrossEntropy": LinearCrossEntropy}
