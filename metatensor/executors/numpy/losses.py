"""Losses and their gradients."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from ...core.kernels import REDUCE_MEAN, REDUCE_NONE
from .accumulation import averaged, summed
from .indexing import from_zero
from .pointwise import sigmoid
from .registry import Array, kernel, require_values, widened, working_dtype

Maybe: TypeAlias = Array | None


def _reduced(losses: Array, reduction: int) -> Array:
    return losses if reduction == REDUCE_NONE else averaged(losses) if reduction == REDUCE_MEAN else summed(losses)


def _shares(grad: Array, count: int, reduction: int) -> Array:
    return widened(grad) / (count if reduction == REDUCE_MEAN else 1)


def _pair(name: str, loss: Callable[..., Array], slope: Callable[..., Array]) -> None:
    """Register both kernels of an elementwise loss, from the loss and its slope in the input."""

    @kernel(name)
    def forward(out: Array, x: Array, target: Array, reduction: int = REDUCE_MEAN, *options: float) -> Array:
        return _reduced(np.asarray(loss(widened(x), widened(target), *options)), reduction)

    @kernel(f"{name}_backward")
    def backward(out: Array, grad: Array, x: Array, target: Array, reduction: int, *options: float) -> Array:
        return _shares(grad, x.size, reduction) * slope(widened(x), widened(target), *options)


def _smooth_l1(x: Array, y: Array, beta: float = 1.0) -> Array:
    return np.where(np.abs(x - y) < beta, (x - y) ** 2 / (2 * beta), np.abs(x - y) - beta / 2)


_pair("mse_loss", lambda x, y: (x - y) ** 2, lambda x, y: 2 * (x - y))
_pair("smooth_l1_loss", _smooth_l1, lambda x, y, beta: np.clip((x - y) / beta, -1, 1) if beta else np.sign(x - y))
_pair(
    "huber_loss",
    lambda x, y, delta=1.0: delta * _smooth_l1(x, y, delta),
    lambda x, y, delta: np.clip(x - y, -delta, delta),
)
_pair("soft_margin_loss", lambda x, y: np.logaddexp(-x * y, 0), lambda x, y: -y * sigmoid(-x * y))


def _weighted(losses: Array, weight: Maybe) -> Array:
    return np.asarray(losses if weight is None else losses * widened(weight))


@kernel("binary_cross_entropy")
def binary_cross_entropy(
    out: Array, x: Array, target: Array, weight: Maybe = None, reduction: int = REDUCE_MEAN
) -> Array:
    x, y = widened(x), widened(target).reshape(x.shape)
    require_values((x >= 0) & (x <= 1) & (y >= 0) & (y <= 1), "inputs and targets must be from 0 to 1")
    return _reduced(
        _weighted((y - 1) * np.maximum(np.log1p(-x), -100) - y * np.maximum(np.log(x), -100), weight), reduction
    )


@kernel("binary_cross_entropy_backward")
def binary_cross_entropy_backward(
    out: Array, grad: Array, x: Array, target: Array, weight: Maybe = None, reduction: int = REDUCE_MEAN
) -> Array:
    x = widened(x)
    return _weighted(
        _shares(grad, x.size, reduction) * (x - target.reshape(x.shape)) / np.maximum(x * (1 - x), 1e-12), weight
    )


@kernel("binary_cross_entropy_with_logits")
def with_logits(
    out: Array, x: Array, target: Array, weight: Maybe = None, pos_weight: Maybe = None, reduction: int = REDUCE_MEAN
) -> Array:
    x, y = widened(x), widened(target)
    losses = (1 - y) * np.logaddexp(x, 0) + _weighted(y * np.logaddexp(-x, 0), pos_weight)
    return _reduced(_weighted(losses, weight), reduction)


def _picked(x: Array, target: Array, weight: Maybe, ignored: int) -> tuple[int, Array, Array]:
    """The axis of the classes, the class of each sample along it, and each sample's weight."""
    axis = min(x.ndim - 1, 1)
    target = target.reshape(*x.shape[:axis], 1, *x.shape[axis + 1 :]).astype(np.int64)
    counts = target != ignored
    classes = from_zero(np.where(counts, target, 0))
    return (
        axis,
        classes,
        _weighted(counts.astype(working_dtype(x.dtype)), None if weight is None else weight[classes]),
    )


@kernel("nll_loss_forward", "nll_loss2d_forward")
def nll_loss(out: Any, x: Array, target: Array, weight: Maybe, reduction: int, ignored: int) -> Any:
    axis, classes, weights = _picked(x, target, weight, ignored)
    losses = np.where(weights == 0, 0, -widened(np.take_along_axis(x, classes, axis)) * weights)
    if reduction == REDUCE_NONE:
        return losses.reshape(out[0].shape), weights.sum() if x.ndim == 1 else 0
    total_weight = summed(weights)
    return summed(losses) / (total_weight if reduction == REDUCE_MEAN else 1), total_weight


@kernel("nll_loss_backward", "nll_loss2d_backward")
def nll_loss_backward(
    out: Array, grad: Array, x: Array, target: Array, weight: Maybe, reduction: int, ignored: int, total_weight: Array
) -> None:
    axis, classes, weights = _picked(x, target, weight, ignored)
    if reduction == REDUCE_NONE:
        shares = grad.reshape(classes.shape)
    else:
        shares = widened(grad) / (total_weight if reduction == REDUCE_MEAN else 1)
    out[...] = 0
    np.put_along_axis(out, classes, np.where(weights == 0, 0, -shares * weights), axis)


def _margins(x: Array, target: Array, margin: float, weight: Maybe) -> tuple[Array, Array, Array]:
    scores, classes = np.atleast_2d(x), from_zero(target).reshape(-1, 1)
    gaps = np.maximum(margin - np.take_along_axis(scores, classes, 1) + scores, 0)
    np.put_along_axis(gaps, classes, 0, 1)
    return gaps, classes, (1 if weight is None else weight[classes]) / scores.shape[1]


@kernel("multi_margin_loss")
def multi_margin_loss(
    out: Array,
    x: Array,
    target: Array,
    p: int = 1,
    margin: float = 1,
    weight: Maybe = None,
    reduction: int = REDUCE_MEAN,
) -> Array:
    gaps, _, scale = _margins(x, target, margin, weight)
    return np.reshape(_reduced(summed(gaps**p * scale, 1), reduction), out.shape)


@kernel("multi_margin_loss_backward")
def multi_margin_loss_backward(
    out: Array,
    grad: Array,
    x: Array,
    target: Array,
    p: int,
    margin: float,
    weight: Maybe = None,
    reduction: int = REDUCE_MEAN,
) -> Array:
    gaps, classes, scale = _margins(x, target, margin, weight)
    slopes = (gaps > 0 if p == 1 else 2 * gaps) * scale * _shares(grad, len(gaps), reduction).reshape(-1, 1)
    np.put_along_axis(slopes, classes, -summed(slopes, 1, keepdims=True), 1)
    return slopes.reshape(out.shape)


def _label_margins(x: Array, target: Array) -> tuple[Array, Array]:
    """For each sample, the margins of each listed label over each other class, and which class each label is."""
    scores, labels = np.atleast_2d(x), np.atleast_2d(target)
    listed = np.logical_and.accumulate(labels >= 0, 1)
    classes = (labels[..., None] == np.arange(scores.shape[1])) & listed[..., None]
    gaps = np.maximum(1 - classes @ scores[..., None] + scores[:, None], 0)
    return gaps * listed[..., None] * ~classes.any(1, keepdims=True) / scores.shape[1], classes


@kernel("multilabel_margin_loss_forward")
def multilabel_margin_loss(out: Any, x: Array, target: Array, reduction: int) -> Any:
    require_values((target >= -1) & (target < np.atleast_1d(x).shape[-1]), "a target is no class, and not -1")
    gaps, classes = _label_margins(x, target)
    return np.reshape(_reduced(summed(gaps, (1, 2)), reduction), out[0].shape), classes.any(1).reshape(target.shape)


@kernel("multilabel_margin_loss_backward")
def multilabel_margin_loss_backward(
    out: Array, grad: Array, x: Array, target: Array, reduction: int, _: Array
) -> Array:
    gaps, classes = _label_margins(x, target)
    active = (gaps > 0) / gaps.shape[-1]
    slopes = active.sum(1) - (active.sum(2, keepdims=True) * classes).sum(1)
    return (slopes * _shares(grad, len(gaps), reduction).reshape(-1, 1)).reshape(out.shape)
