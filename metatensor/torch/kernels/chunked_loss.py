"""A linear head and its cross-entropy, computed for a chunk of rows at a time, so that the logits never exist whole.

The method is that of Liger-Kernel's fused linear cross-entropy. A chunk's logits turn into their own gradient in place,
and the forward pass already adds up the gradients of the hidden states and of the weight.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..engine.conversion import is_on_modelled_gpu
from .launches import launch

# More chunks would save little beside a model's activations, and each reads the whole weight twice.
_MOST_CHUNKS = 32
_DERIVATIVES = {"tanh": torch.ops.aten.tanh_backward, "sigmoid": torch.ops.aten.sigmoid_backward}
# What is done to each logit before the loss: ("mul", factor), ("add", term), ("tanh",) or ("sigmoid",).
Transform = tuple[Any, ...]


@dataclass(frozen=True)
class LossOptions:
    """The options of `cross_entropy`, and how the chunks are made."""

    class_weights: Tensor | None = None
    ignore_index: int = -100
    reduction: str = "mean"
    label_smoothing: float = 0.0
    transforms: Sequence[Transform] = ()
    # By default, as many as make a chunk's logits as large as all hidden states.
    chunks: int | None = None


def soft_cap(cap: float | None) -> list[Transform]:
    """The transforms that keep logits within `cap`, as Gemma's are."""
    return [("mul", 1 / cap), ("tanh",), ("mul", cap)] if cap else []


def product_dtype(hidden: Tensor) -> torch.dtype:
    """The dtype of a linear layer's result, which autocast may lower."""
    device = hidden.device.type
    is_cast = torch.is_autocast_enabled(device) and hidden.dtype != torch.float64
    return torch.get_autocast_dtype(device) if is_cast else hidden.dtype


def chunked_cross_entropy(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, options: LossOptions
) -> Tensor:
    """`cross_entropy(linear(hidden, weight, bias), target)` for rows of hidden states, in at least float32."""
    if options.reduction not in ("mean", "sum", "none"):
        raise ValueError(f"a reduction is mean, sum or none, not {options.reduction!r}")
    if hidden.shape[0] != target.shape[0]:
        raise ValueError("the logits and the targets of a cross-entropy differ in their number of rows")
    loss: Tensor = _ChunkedLoss.apply(hidden, weight, bias, target, options, torch.is_grad_enabled())  # type: ignore[no-untyped-call]
    return loss


class _ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        hidden, weight, bias, target, options, has_gradients = arguments
        ctx.options, ctx.dtype = options, product_dtype(hidden)
        # Each row's loss may get a factor of its own, which only the backward pass knows.
        if options.reduction == "none":
            ctx.save_for_backward(hidden, weight, bias, target)
            has_gradients = False
        wanted = [has_gradients and is_needed for is_needed in ctx.needs_input_grad[:3]]
        loss, ctx.gradients = _in_chunks((hidden, weight, bias, target), options, ctx.dtype, wanted)
        return loss

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> Any:
        if ctx.options.reduction == "none":
            _, gradients = _in_chunks(ctx.saved_tensors, ctx.options, ctx.dtype, ctx.needs_input_grad[:3], outer)
            return *gradients, None, None, None
        # Autograd takes a gradient over without a copy only if nothing else holds it.
        gradients, ctx.gradients = ctx.gradients, None
        if gradients is None:
            raise RuntimeError("a fused loss gives its gradients away, so it has one backward pass only")
        return *[None if gradient is None else gradient.mul_(outer) for gradient in gradients], None, None, None


def _in_chunks(
    tensors: Sequence[Any], options: LossOptions, dtype: torch.dtype, wanted: Sequence[bool], outer: Any = None
) -> tuple[Tensor, list[Tensor | None]]:
    """Return the loss, and those gradients of the hidden states, the weight and the bias that are `wanted`."""
    hidden, weight, bias, target = tensors
    rows, (classes, features) = hidden.shape[0], weight.shape
    count = options.chunks or min(-(-int(classes) // int(features)), _MOST_CHUNKS)
    size = (rows + count - 1) // count

    def in_equal_chunks(tensor: Tensor, dtype: torch.dtype) -> Tensor:
        padded = tensor.new_zeros(count * size, *tensor.shape[1:], dtype=dtype)
        _first(rows, padded).copy_(tensor)
        return padded.view(count, size, *tensor.shape[1:])

    with torch.autocast(hidden.device.type, enabled=False):
        wide = torch.promote_types(dtype, torch.float32)
        labels, scales = _labels_and_scales(target, options, wide, outer)
        labels, scales = in_equal_chunks(labels[:, None], torch.int64), in_equal_chunks(scales[:, None], wide)
        # Each chunk of this copy is overwritten with its gradient.
        states = in_equal_chunks(hidden, dtype)
        matrix, offsets = weight.to(dtype), None if bias is None else bias.to(dtype)
        weight_gradient = torch.zeros_like(weight) if wanted[1] else None
        bias_gradient = torch.zeros_like(bias) if wanted[2] else None
        losses = []
        for chunk, chunk_labels, chunk_scales in zip(states, labels, scales):
            logits = torch.nn.functional.linear(chunk, matrix, offsets)
            losses.append(_turn_into_gradient(logits, chunk_labels, chunk_scales, options))
            if weight_gradient is not None and weight_gradient.dtype == dtype:
                weight_gradient.addmm_(logits.t(), chunk)
            elif weight_gradient is not None:
                weight_gradient.add_(logits.t() @ chunk)
            if bias_gradient is not None:
                bias_gradient.add_(logits.sum(0))
            if wanted[0]:
                torch.mm(logits, matrix, out=chunk)
            del logits
        by_row = torch.cat(losses).view(-1)
        loss = _first(rows, by_row).clone() if options.reduction == "none" else by_row.sum()
        hidden_gradient = _first(rows, states.flatten(0, 1)).to(hidden.dtype) if wanted[0] else None
    return loss, [hidden_gradient, weight_gradient, bias_gradient]


def _first(rows: int, padded: Tensor) -> Tensor:
    """The first rows. A slice would have the lesser of the two numbers of rows in each formula."""
    return padded.split_with_sizes([rows, padded.shape[0] - rows])[0]


def _labels_and_scales(
    target: Tensor, options: LossOptions, dtype: torch.dtype, outer: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Each row's class, and the factor of its loss. An ignored row has the class 0 and the factor 0."""
    counts = target != options.ignore_index
    labels, scales = target * counts, counts.to(dtype)
    if options.reduction == "mean":
        scales = scales / (scales if options.class_weights is None else scales * options.class_weights[labels]).sum()
    return labels, scales if outer is None else scales * outer


def _turn_into_gradient(logits: Tensor, labels: Tensor, scales: Tensor, options: LossOptions) -> Tensor:
    """Overwrite a chunk of logits with their gradient, and return each row's loss. Labels and scales are columns."""
    if is_on_modelled_gpu(logits):
        # On a card all of this is one kernel.
        losses = torch.empty_like(scales)
        launch([logits, losses], [logits, labels, scales])
        return losses
    curves = []
    for name, *operands in options.transforms:
        getattr(logits, f"{name}_")(*operands)
        if name in _DERIVATIVES:
            curves.append(logits.clone())
    # The loss of a row is `mass * logsumexp - expected`, where `mass` is the sum of the target's distribution.
    weights, spread = options.class_weights, options.label_smoothing / logits.shape[1]
    on_label = scales * (1 - options.label_smoothing) * (1 if weights is None else weights[labels])
    logits.sub_(logits.amax(1, keepdim=True))
    mass, expected = on_label, on_label * logits.gather(1, labels)
    if spread:
        weights = logits.new_ones(logits.shape[1]) if weights is None else weights.to(logits.dtype)
        mass = mass + scales * (spread * weights.sum(dtype=scales.dtype))
        expected = expected + scales * (logits @ (weights[:, None] * spread))
    totals = logits.exp_().sum(1, keepdim=True, dtype=scales.dtype)
    logits.mul_((mass / totals).to(logits.dtype)).scatter_add_(1, labels, (-on_label).to(logits.dtype))
    if spread and weights is not None:
        logits.addcmul_(scales.to(logits.dtype), weights, value=-spread)
    for name, *operands in reversed(options.transforms):
        if name == "mul":
            logits.mul_(*operands)
        elif name in _DERIVATIVES:
            _DERIVATIVES[name](logits, curves.pop(), grad_input=logits)
    return mass * totals.log() - expected
