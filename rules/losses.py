"""Losses and their gradients."""

from __future__ import annotations

from typing import Any

from metatensor.core.checks import require, scratch, value_dependent_size
from metatensor.core.devices import CPU
from metatensor.core.dtypes import FLOATS, FULL_FLOATS, int64, uint8
from metatensor.core.errors import ArgumentValueError
from metatensor.core.layout import Layout, Shape
from metatensor.core.operands import (
    axes,
    require_argument,
    require_dtype,
    require_expandable,
    require_kind,
    require_rank,
    require_shape,
    same_device,
    same_dtype,
    size_at,
)
from metatensor.core.operators import rule
from metatensor.core.strides import copied_unless_contiguous, fresh, like, packed
from metatensor.symbolic import Size, all_of, maximum, product, total

from .pointwise import pointwise

NONE, MEAN, SUM = range(3)
Maybe = Layout | None


def _reduced(each: Layout, reduction: int) -> Layout:
    if reduction == NONE:
        return each
    scratch(each)
    return fresh(each, ())


@rule("mse_loss", "smooth_l1_loss", out=True)
def distance_loss(input: Layout, target: Layout, reduction: int = MEAN, beta: float = 1.0) -> Layout:
    require_argument(beta >= 0, "beta cannot be negative: {}", beta)
    each = pointwise(input, target, supported=FLOATS)
    if reduction == NONE:
        return each
    # Eager allocates a result for every element and shrinks it, which keeps the storage.
    scratch(each)
    return _reduced(each, reduction)


@rule("huber_loss", out=True)
def huber_loss(input: Layout, target: Layout, reduction: int = MEAN, delta: float = 1.0) -> Layout:
    require_argument(delta > 0, "delta must be positive, not {}", delta)
    return _reduced(like(input, pointwise(input, target, supported=FLOATS).dtype), reduction)


@rule("soft_margin_loss", out=True)
def soft_margin_loss(input: Layout, target: Layout, reduction: int = MEAN) -> Layout:
    require_expandable(target.shape, input.shape, "the target")
    return _reduced(pointwise(input, supported=FLOATS), reduction)


@rule("binary_cross_entropy", out=True)
def binary_cross_entropy(input: Layout, target: Layout, weight: Maybe = None, reduction: int = MEAN) -> Layout:
    require(input.numel == target.numel, "the input has {} elements, the target {}", input.numel, target.numel)
    require_expandable(() if weight is None else weight.shape, input.shape, "the weight")
    same_device(input, target, weight)
    return _reduced(like(input, require_dtype(same_dtype(input, target), FLOATS)), reduction)


@rule("binary_cross_entropy_with_logits")
def with_logits(
    input: Layout, target: Layout, weight: Maybe = None, pos_weight: Maybe = None, reduction: int = MEAN
) -> Layout:
    for each in filter(None, (input, weight, pos_weight)):
        require_expandable(each.shape, target.shape, "an operand")
    require_dtype(input.dtype, FLOATS)
    require_kind(target, FLOATS, "the target")
    same_device(input, target, weight, pos_weight)
    scratch(input.nbytes)
    return _reduced(pointwise(target, supported=FLOATS), reduction)


@rule(
    "mse_loss_backward",
    "smooth_l1_loss_backward",
    "huber_loss_backward",
    "multi_margin_loss_backward",
    "multilabel_margin_loss_backward",
    "nll_loss_backward",
    "nll_loss2d_backward",
)
def loss_backward(grad_output: Layout, input: Layout, target: Layout, *_: Any) -> Layout:
    return packed(input)


@rule("binary_cross_entropy_backward", "soft_margin_loss_backward")
def loss_backward_like_input(grad_output: Layout, input: Layout, target: Layout, *_: Any) -> Layout:
    return like(input)


def _class_loss(input: Layout, target: Layout, weight: Maybe, classes: Size) -> None:
    require_dtype(same_dtype(input, weight), FLOATS)
    same_device(input, target, weight)
    if weight is not None:
        require_shape(weight, [classes], "the weight")
    copied_unless_contiguous(input)


@rule("nll_loss_forward")
def nll_loss(input: Layout, target: Layout, weight: Maybe, reduction: int, ignore_index: Size) -> tuple[Layout, Layout]:
    require_rank(input, (1, 2))
    require_rank(target, (0, 1) if input.ndim == 1 else (1,), "the target")
    require_kind(target, (int64, uint8), "the target")
    if input.ndim == 1:
        require(target.numel == 1, "one sample takes one target, not {}", target.numel, error=ArgumentValueError)
    else:
        require(input.shape[0] == target.numel, "{} samples do not go with {} targets", input.shape[0], target.numel)
    _class_loss(input, target, weight, input.shape[-1])
    return fresh(input, input.shape[:-1] if reduction == NONE else ()), fresh(input, ())


@rule("nll_loss2d_forward")
def nll_loss2d(
    input: Layout, target: Layout, weight: Maybe, reduction: int, ignore_index: Size
) -> tuple[Layout, Layout]:
    batch, classes, *sizes = axes(input, 4, "the input")
    require_shape(target, (batch, *sizes), "the target")
    require_kind(target, (int64, uint8), "the target")
    _class_loss(input, target, weight, classes)
    return fresh(input, target.shape if reduction == NONE else ()), fresh(input, ())


def _require_scores(input: Layout, target: Layout) -> None:
    require_rank(input, (0, 1, 2))
    require(size_at(input, -1) > 0, "there must be one class at least")
    require_dtype(input.dtype, FULL_FLOATS if input.device == CPU else FLOATS)
    require_kind(target, [int64], "the target")


@rule("multi_margin_loss", out=True)
def multi_margin_loss(
    input: Layout, target: Layout, p: Any = 1, margin: Any = 1, weight: Maybe = None, reduction: int = MEAN
) -> Layout:
    require_argument(p in (1, 2), "p is 1 or 2, not {}", p)
    _require_scores(input, target)
    require_rank(target, (0, 1), "the target")
    samples = product(input.shape[:-1])
    require(target.numel == samples, "{} samples do not go with {} targets", samples, target.numel)
    _class_loss(input, target, weight, size_at(input, -1))
    return fresh(input, target.shape if reduction == NONE else ())


@rule("multilabel_margin_loss_forward")
def multilabel_margin_loss(input: Layout, target: Layout, reduction: int) -> tuple[Layout, Layout]:
    _require_scores(input, target)
    if input.ndim == 2:
        require_shape(target, input.shape, "the target")
    require(input.ndim == 2 or (target.ndim <= 1 and target.numel == input.numel), "the target must match the input")
    return fresh(input, input.shape[:-1] if reduction == NONE else ()), packed(target, input.dtype)


@rule("_ctc_loss", "_ctc_loss.Tensor")
def ctc_loss(
    log_probs: Layout,
    targets: Layout,
    input_lengths: Layout | Shape,
    target_lengths: Layout | Shape,
    blank: int = 0,
    zero_infinity: bool = False,
) -> tuple[Layout, Layout]:
    steps, batch, classes = axes(log_probs, 3, "log_probs")
    require_rank(targets, (1, 2), "the targets")
    require_dtype(log_probs.dtype, FULL_FLOATS)
    require_argument(all_of([blank >= 0, blank < classes]), "blank {} is none of the {} classes", blank, classes)
    for lengths in input_lengths, target_lengths:
        count = lengths.numel if isinstance(lengths, Layout) else len(lengths)
        require(count == batch, "{} lengths do not go with a batch of {}", count, batch)
    for length in () if isinstance(input_lengths, Layout) else input_lengths:
        require(length <= steps, "an input length of {} exceeds the {} steps", length, steps)
    if isinstance(target_lengths, Layout):
        states = value_dependent_size(2 * targets.shape[-1] + 1, 1)
    else:
        states = 2 * maximum(0, *target_lengths) + 1
        needed = total(target_lengths) if targets.ndim == 1 else states // 2
        require(needed <= targets.shape[-1], "the targets are shorter than their lengths say")
    return fresh(log_probs, [batch]), fresh(log_probs, (batch, steps, states))


@rule("_ctc_loss_backward", "_ctc_loss_backward.Tensor")
def ctc_loss_backward(grad: Layout, log_probs: Layout, *_: Any) -> Layout:
    return packed(log_probs)
