"""Losses and their gradients."""

from __future__ import annotations

from typing import Any

from metatensor.core.axis_flows import ELEMENTWISE, axis_flow, labels_except
from metatensor.core.checks import require, value_dependent_size
from metatensor.core.devices import CPU
from metatensor.core.dtypes import FLOATS, FULL_FLOATS, int64, uint8
from metatensor.core.kernels import REDUCE_MEAN, REDUCE_NONE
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
from metatensor.core.registry import rule
from metatensor.core.strides import fresh, like, packed
from metatensor.core.traits import AxisFlow, Combine, Lookup, Promotion
from metatensor.runtime.errors import ArgumentValueError, DTypeError
from metatensor.symbolic import Size, all_of, maximum, product, total

from .pointwise import pointwise

Maybe = Layout | None
_WITH_TARGET = Promotion(("input", "target"))


def _reduced(losses: Layout, reduction: int) -> Layout:
    return losses if reduction == REDUCE_NONE else fresh(losses, ())


def _indexes_classes(input: Layout, ignore_index: Size | None = None) -> list[Lookup]:
    """The lookup of targets among the classes, which lie along axis 1, or along the only axis of a single sample."""
    return [Lookup("target", size_at(input, min(input.ndim - 1, 1)), ignored=ignore_index)]


def _elementwise_loss_axes(reduction: int) -> AxisFlow:
    if reduction == REDUCE_NONE:
        return ELEMENTWISE
    return axis_flow("", others="...", combine=Combine.MEAN if reduction == REDUCE_MEAN else Combine.SUM)


@rule("mse_loss", "smooth_l1_loss", out=True, promotion=_WITH_TARGET, axes=_elementwise_loss_axes)
def distance_loss(input: Layout, target: Layout, reduction: int = REDUCE_MEAN, beta: float = 1.0) -> Layout:
    require_argument(beta >= 0, "beta cannot be negative: {}", beta)
    return _reduced(pointwise(input, target, supported=FLOATS), reduction)


@rule("huber_loss", out=True, promotion=_WITH_TARGET, axes=_elementwise_loss_axes)
def huber_loss(input: Layout, target: Layout, reduction: int = REDUCE_MEAN, delta: float = 1.0) -> Layout:
    require_argument(delta > 0, "delta must be positive, not {}", delta)
    return _reduced(like(input, pointwise(input, target, supported=FLOATS).dtype), reduction)


@rule("soft_margin_loss", out=True, axes=_elementwise_loss_axes)
def soft_margin_loss(input: Layout, target: Layout, reduction: int = REDUCE_MEAN) -> Layout:
    require_expandable(target.shape, input.shape, "the target")
    return _reduced(pointwise(input, supported=FLOATS), reduction)


def _cross_entropy_axes(input: Layout, target: Layout, reduction: int) -> AxisFlow | None:
    """The axis flow of binary cross entropy, or None if the target only has as many elements as the input."""
    is_alike = input.ndim == target.ndim and all_of(a == b for a, b in zip(input.shape, target.shape)) is True
    return _elementwise_loss_axes(reduction) if is_alike else None


@rule("binary_cross_entropy", out=True, axes=_cross_entropy_axes)
def binary_cross_entropy(input: Layout, target: Layout, weight: Maybe = None, reduction: int = REDUCE_MEAN) -> Layout:
    require(input.numel == target.numel, "the input has {} elements, the target {}", input.numel, target.numel)
    if weight is not None:
        require_expandable(weight.shape, input.shape, "the weight")
    same_device(input, target, weight)
    return _reduced(like(input, require_dtype(same_dtype(input, target), FLOATS)), reduction)


@rule("binary_cross_entropy_with_logits", axes=_elementwise_loss_axes)
def with_logits(
    input: Layout, target: Layout, weight: Maybe = None, pos_weight: Maybe = None, reduction: int = REDUCE_MEAN
) -> Layout:
    for operand in filter(None, (input, weight, pos_weight)):
        require_expandable(operand.shape, target.shape, "an operand")
    require_dtype(input.dtype, FLOATS)
    require_kind(target, FLOATS, "the target")
    same_device(input, target, weight, pos_weight)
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


def _class_loss_axes(input: Layout, reduction: int) -> AxisFlow:
    samples = [axis for axis in range(input.ndim) if axis != 1] if input.ndim > 1 else []
    operands = {"input": labels_except(input.ndim, [min(input.ndim - 1, 1)]), "target": samples}
    if reduction == REDUCE_NONE:
        return AxisFlow(operands, [samples])
    loss = Combine.WEIGHTED_MEAN if reduction == REDUCE_MEAN else Combine.SUM
    return AxisFlow(operands, [()], combine=[loss, Combine.SUM])


@rule("nll_loss_forward", indexing=_indexes_classes, axes=_class_loss_axes)
def nll_loss(input: Layout, target: Layout, weight: Maybe, reduction: int, ignore_index: Size) -> tuple[Layout, Layout]:
    """The loss, and the total weight of the targets."""
    require_rank(input, (1, 2))
    require_rank(target, (0, 1) if input.ndim == 1 else (1,), "the target")
    require_kind(target, (int64, uint8), "the target")
    if input.ndim == 1:
        require(target.numel == 1, "one sample takes one target, not {}", target.numel, error=ArgumentValueError)
    else:
        require(input.shape[0] == target.numel, "{} samples do not go with {} targets", input.shape[0], target.numel)
    _class_loss(input, target, weight, input.shape[-1])
    return fresh(input, input.shape[:-1] if reduction == REDUCE_NONE else ()), fresh(input, ())


@rule("nll_loss2d_forward", indexing=_indexes_classes, axes=_class_loss_axes)
def nll_loss2d(
    input: Layout, target: Layout, weight: Maybe, reduction: int, ignore_index: Size
) -> tuple[Layout, Layout]:
    batch, classes, *sizes = axes(input, 4, "the input")
    require_shape(target, (batch, *sizes), "the target")
    require_kind(target, (int64, uint8), "the target")
    _class_loss(input, target, weight, classes)
    return fresh(input, target.shape if reduction == REDUCE_NONE else ()), fresh(input, ())


def _require_scores(input: Layout, target: Layout) -> None:
    require_rank(input, (0, 1, 2))
    require(size_at(input, -1) > 0, "there must be one class at least")
    require_dtype(input.dtype, FULL_FLOATS if input.device == CPU else FLOATS)
    require_kind(target, [int64], "the target")


@rule("multi_margin_loss", out=True, indexing=_indexes_classes)
def multi_margin_loss(
    input: Layout, target: Layout, p: Any = 1, margin: Any = 1, weight: Maybe = None, reduction: int = REDUCE_MEAN
) -> Layout:
    require_argument(p in (1, 2), "p is 1 or 2, not {}", p)
    _require_scores(input, target)
    require_rank(target, (0, 1), "the target")
    samples = product(input.shape[:-1])
    require(target.numel == samples, "{} samples do not go with {} targets", samples, target.numel)
    _class_loss(input, target, weight, size_at(input, -1))
    return fresh(input, target.shape if reduction == REDUCE_NONE else ())


@rule("multilabel_margin_loss_forward")
def multilabel_margin_loss(input: Layout, target: Layout, reduction: int) -> tuple[Layout, Layout]:
    _require_scores(input, target)
    if input.ndim == 2:
        require_shape(target, input.shape, "the target")
    require(input.ndim == 2 or (target.ndim <= 1 and target.numel == input.numel), "the target must match the input")
    return fresh(input, input.shape[:-1] if reduction == REDUCE_NONE else ()), packed(target, input.dtype)


@rule("_ctc_loss", "_ctc_loss.Tensor")
def ctc_loss(
    log_probs: Layout,
    targets: Layout,
    input_lengths: Layout | Shape,
    target_lengths: Layout | Shape,
    blank: int = 0,
    zero_infinity: bool = False,
) -> tuple[Layout, Layout]:
    """Each sample's loss, and the table of forward probabilities for the backward pass."""
    steps, batch, classes = axes(log_probs, 3, "log_probs")
    require_rank(targets, (1, 2), "the targets")
    require_dtype(log_probs.dtype, FULL_FLOATS)
    require_argument(all_of([blank >= 0, blank < classes]), "blank {} is none of the {} classes", blank, classes)
    for lengths in input_lengths, target_lengths:
        count = lengths.numel if isinstance(lengths, Layout) else len(lengths)
        if isinstance(lengths, Layout):
            require(lengths.dtype.is_integer, "lengths must be integers, not {}", lengths.dtype, error=DTypeError)
        require(count == batch, "{} lengths do not go with a batch of {}", count, batch)
    if not isinstance(input_lengths, Layout):
        for length in input_lengths:
            require(length <= steps, "an input length of {} exceeds the {} steps", length, steps)
    if isinstance(target_lengths, Layout):
        states = value_dependent_size(2 * targets.shape[-1] + 1, 1)
    else:
        states = 2 * maximum(0, *target_lengths) + 1
        needed = total(target_lengths) if targets.ndim == 1 else states // 2
        require(needed <= targets.shape[-1], "the targets are shorter than their lengths say")
    return fresh(log_probs, [batch]), fresh(log_probs, (batch, steps, states))


@rule("_ctc_loss_backward", "_ctc_loss_backward.Tensor")
def ctc_loss_backward(
    grad: Layout,
    log_probs: Layout,
    targets: Layout,
    input_lengths: Any,
    target_lengths: Any,
    neg_log_likelihood: Layout,
    log_alpha: Layout,
    *_: Any,
) -> Layout:
    return packed(log_probs)
