"""Fused optimizer steps and gradient scaling."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from .registry import Array, kernel, widened

Arrays = Sequence[Array]


def _gradients(
    grads: Arrays, maximize: bool, grad_scale: Array | None = None, found_inf: Array | None = None
) -> Iterator[tuple[int, Array]]:
    for position, grad in enumerate([] if found_inf else grads):
        if grad_scale is not None:
            grad[...] = widened(grad) / grad_scale
        yield position, -widened(grad) if maximize else widened(grad)


def _adam(
    decoupled: bool,
    out: None,
    params: Arrays,
    grads: Arrays,
    means: Arrays,
    squares: Arrays,
    largest: Arrays,
    steps: Arrays,
    lr: Any,
    beta1: float,
    beta2: float,
    weight_decay: float,
    eps: float,
    amsgrad: bool,
    **options: Any,
) -> None:
    for at, grad in _gradients(grads, **options):
        weight, step = widened(params[at]), float(steps[at])
        weight, grad = (weight * (1 - lr * weight_decay), grad) if decoupled else (weight, grad + weight_decay * weight)
        means[at][...] = mean = beta1 * widened(means[at]) + (1 - beta1) * grad
        squares[at][...] = square = beta2 * widened(squares[at]) + (1 - beta2) * grad * grad
        if amsgrad:
            largest[at][...] = square = np.maximum(widened(largest[at]), square)
        params[at][...] = weight - lr / (1 - beta1**step) * mean / (np.sqrt(square / (1 - beta2**step)) + eps)


kernel("_fused_adam_", "_fused_adam_.tensor_lr")(partial(_adam, False))
kernel("_fused_adamw_", "_fused_adamw_.tensor_lr")(partial(_adam, True))


@kernel("_fused_sgd_", "_fused_sgd_.tensor_lr")
def sgd(
    out: None,
    params: Arrays,
    grads: Arrays,
    buffers: Arrays,
    weight_decay: float,
    momentum: float,
    lr: Any,
    dampening: float,
    nesterov: bool,
    is_first_step: bool,
    **options: Any,
) -> None:
    for at, grad in _gradients(grads, **options):
        grad = grad + weight_decay * widened(params[at])
        if momentum:
            buffers[at][...] = speed = (
                grad if is_first_step else momentum * widened(buffers[at]) + (1 - dampening) * grad
            )
            grad = grad + momentum * speed if nesterov else speed
        params[at][...] = widened(params[at]) - lr * grad


@kernel("_fused_adagrad_", "_fused_adagrad_.tensor_lr")
def adagrad(
    out: None,
    params: Arrays,
    grads: Arrays,
    sums: Arrays,
    steps: Arrays,
    lr: Any,
    lr_decay: float,
    weight_decay: float,
    eps: float,
    **options: Any,
) -> None:
    for at, grad in _gradients(grads, **options):
        grad = grad + weight_decay * widened(params[at])
        sums[at][...] = total = widened(sums[at]) + grad * grad
        params[at][...] = widened(params[at]) - lr / (1 + (float(steps[at]) - 1) * lr_decay) * grad / (
            np.sqrt(total) + eps
        )


@kernel("_amp_foreach_non_finite_check_and_unscale_")
def unscale(out: None, grads: Arrays, found_inf: Array, inv_scale: Array) -> None:
    for grad in grads:
        if not np.isfinite(widened(grad)).all():
            found_inf[...] = 1
        grad[...] = widened(grad) * inv_scale.item()


@kernel("_amp_update_scale_")
def update_scale(
    out: Array, scale: Array, successes: Array, found_inf: Array, growth: float, backoff: float, interval: int
) -> Array:
    grows = not found_inf and successes + 1 == interval
    successes[...] = 0 if found_inf or grows else successes + 1
    return scale * (backoff if found_inf else growth if grows and np.isfinite(scale * growth) else 1)
