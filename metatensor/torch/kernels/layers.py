"""Fused norms, gates, rotations and losses, by what they allocate and save. Several packages have each of them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...runtime.errors import ShapeError
from .launches import launch


def require_same(left: Sequence[Any], right: Sequence[Any], what: str) -> None:
    """Raise `ShapeError` unless two shapes are equal."""
    if len(left) != len(right) or any(ours != theirs for ours, theirs in zip(left, right)):
        raise ShapeError(f"{what}: {tuple(left)} and {tuple(right)} differ")


@dataclass(frozen=True)
class Norm:
    """A layer norm or an RMS norm over the last `axes`. It saves its input and a float32 or two for each row."""

    is_rms: bool = False
    axes: int = 1
    # The input's gradient overwrites the output's.
    reuses_gradient: bool = False
    # The output is saved in place of the input.
    saves_output: bool = False
    output_dtype: torch.dtype | None = None
    # The dtype of the input plus the residual, where that sum is kept. It is saved in place of the input.
    sum_dtype: torch.dtype | None = None

    def __call__(
        self, input: Tensor, weight: Tensor | None, bias: Tensor | None = None, residual: Tensor | None = None
    ) -> tuple[Tensor, Any]:
        """Return the output, and the sum if there is a `sum_dtype`."""
        if weight is not None:
            require_same(input.shape[-self.axes :], weight.shape, "a fused norm's features and its weight")
        if residual is not None:
            require_same(input.shape, residual.shape, "a fused norm's input and its residual")
        results: tuple[Tensor, Any] = _Norm.apply(self, input.contiguous(), weight, bias, residual)  # type: ignore[no-untyped-call]
        return results


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, norm: Norm, input: Tensor, weight: Any, bias: Any, residual: Any) -> Any:
        output = torch.empty_like(input, dtype=norm.output_dtype)
        total = None if norm.sum_dtype is None else torch.empty_like(input, dtype=norm.sum_dtype)
        statistics = input.new_empty(1 if norm.is_rms else 2, *input.shape[: -norm.axes], dtype=torch.float32)
        launch([output, total, statistics], [input, residual, weight, bias])
        kept = output if norm.saves_output else input if total is None else total
        ctx.save_for_backward(kept, weight, bias, statistics)
        ctx.norm, ctx.dtypes = norm, (input.dtype, None if residual is None else residual.dtype)
        ctx.set_materialize_grads(False)
        return output, total

    @staticmethod
    def backward(ctx: Any, gradient: Any, of_total: Any) -> Any:
        kept, weight, bias, statistics = ctx.saved_tensors
        dtype, residual_dtype = ctx.dtypes
        gradient = torch.zeros_like(kept) if gradient is None else gradient.contiguous()
        of_input = gradient if ctx.norm.reuses_gradient else torch.empty_like(kept, dtype=dtype)
        of_residual = None if residual_dtype in (None, dtype) else torch.empty_like(kept, dtype=residual_dtype)
        of_weights = [
            torch.empty_like(tensor) if is_needed else None
            for tensor, is_needed in zip((weight, bias), ctx.needs_input_grad[2:])
        ]
        launch([of_input, of_residual, *of_weights], [gradient, of_total, kept, weight, statistics])
        return None, of_input, *of_weights, of_input if residual_dtype == dtype else of_residual


def gated(gate: Tensor, up: Tensor) -> Tensor:
    """`activation(gate) * up`. It saves both operands, and the backward pass writes their gradients over them."""
    require_same(gate.shape, up.shape, "the operands of a fused gate")
    result: Tensor = _Gated.apply(gate.contiguous(), up.contiguous())  # type: ignore[no-untyped-call]
    return result


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        result = torch.empty_like(gate)
        launch([result], [gate, up])
        ctx.save_for_backward(gate, up)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        gate, up = (operand.detach() for operand in ctx.saved_tensors)
        launch([gate, up], [gradient.contiguous(), gate, up])
        return gate, up


def rotated(input: Tensor, cos: Tensor, sin: Tensor, in_place: bool) -> Tensor:
    """A rotary embedding, which saves only its tables. The gradient is rotated in place if the input is."""
    result: Tensor = _Rotated.apply(input, cos, sin, in_place)  # type: ignore[no-untyped-call]
    return result


class _Rotated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, cos: Tensor, sin: Tensor, in_place: bool) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.in_place = in_place
        return _rotate(input, cos, sin, in_place)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        cos, sin = ctx.saved_tensors
        return _rotate(gradient, cos, sin, ctx.in_place), None, None, None


def _rotate(input: Tensor, cos: Tensor, sin: Tensor, in_place: bool) -> Tensor:
    result = input.detach() if in_place else torch.empty_like(input)
    launch([result], [input, cos, sin])
    return result


def row_losses(logits: Tensor, target: Tensor, in_place: bool) -> Tensor:
    """Each row's cross-entropy in float32. Only the logits are saved, and `in_place` their gradient overwrites them."""
    require_same(logits.shape[:-1], target.shape, "the rows of a fused cross-entropy and its targets")
    losses: Tensor = _RowLosses.apply(logits, target, in_place)  # type: ignore[no-untyped-call]
    return losses


class _RowLosses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, target: Tensor, in_place: bool) -> Tensor:
        logits = logits if logits.stride(-1) == 1 else logits.contiguous()
        losses = torch.empty_like(target, dtype=torch.float32)
        launch([losses], [logits, target])
        ctx.save_for_backward(logits, target)
        ctx.in_place = in_place
        return losses

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        logits, target = ctx.saved_tensors
        of_logits = logits.detach() if ctx.in_place else torch.empty_like(logits)
        launch([of_logits], [logits, target, gradient])
        return of_logits, None, None


def reduced(losses: Tensor, target: Tensor, reduction: str, ignore_index: int) -> Tensor:
    """The mean over the rows that are not ignored, the sum, or the rows' losses as they are."""
    if reduction == "mean":
        return losses.sum() / (target != ignore_index).sum()
    return losses.sum() if reduction == "sum" else losses
