"""Batch, layer and group normalisation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from .accumulation import LONGEST_PRODUCT, averaged, summed
from .registry import Array, along, kernel, widened
from .threads import BLOCK_ELEMENTS, for_each, row_blocks

Maybe: TypeAlias = Array | None
# A deviation below this share of the mean.
_NEARLY_CONSTANT = 1e-2


def _standardized(x: Array, axes: tuple[int, ...], eps: float, out: Maybe = None) -> tuple[Array, Array, Array]:
    """The input with mean 0 and variance 1 over `axes`, the mean, and one over the deviation."""
    x = widened(x)
    mean = averaged(x, axes, keepdims=True)
    centred = np.subtract(x, mean, out=out if out is not None and out.dtype == x.dtype else None)
    variance = _mean_square(centred, axes)
    # Where the elements hardly differ, the mean's rounding is much of what is left, and would be scaled up.
    if (variance < np.square(mean * _NEARLY_CONSTANT)).any():
        rounding = averaged(centred, axes, keepdims=True)
        centred -= rounding
        mean, variance = mean + rounding, _mean_square(centred, axes)
    scale = 1 / np.sqrt(variance + eps)
    centred *= scale
    return centred, mean, scale


def _mean_square(x: Array, axes: tuple[int, ...]) -> Array:
    if axes == (x.ndim - 1,) and x.shape[-1] <= LONGEST_PRODUCT:
        return np.vecdot(x, x)[..., None] / x.shape[-1]
    return averaged(np.square(x), axes, keepdims=True)


def _affine(x: Array, weight: Maybe, bias: Maybe, per_channel: bool = False) -> Array:
    for combine, parameter in (np.multiply, weight), (np.add, bias):
        if parameter is not None:
            combine(x, along(1, x.ndim, widened(parameter)) if per_channel else widened(parameter), out=x)
    return x


def _input_gradient(grad: Array, unit: Array, scale: Array, axes: tuple[int, ...]) -> Array:
    return scale * (grad - averaged(grad, axes, keepdims=True) - unit * averaged(grad * unit, axes, keepdims=True))


def _all_but_channels(x: Array) -> tuple[int, ...]:
    return (0, *range(2, x.ndim))


def scale_and_shift(ndim: int, weight: Maybe, bias: Maybe, mean: Array, variance: Array, eps: float) -> list[Array]:
    """What a batch norm with fixed statistics does to each channel."""
    scale = (1 if weight is None else widened(weight)) / np.sqrt(widened(variance) + eps)
    shift = (0 if bias is None else widened(bias)) - widened(mean) * scale
    return [along(1, ndim, scale), along(1, ndim, shift)]


def channel_affine(out: Array, x: Array, scale: Array, shift: Array) -> Array:
    result = np.multiply(widened(x), scale, out=out if x.dtype == scale.dtype else None)
    result += shift
    return result


@kernel("native_batch_norm", "_native_batch_norm_legit")
def batch_norm(
    out: Any,
    x: Array,
    weight: Maybe,
    bias: Maybe,
    running_mean: Array,
    running_var: Array,
    training: bool,
    momentum: float,
    eps: float,
) -> Any:
    if not training:
        return channel_affine(out[0], x, *scale_and_shift(x.ndim, weight, bias, running_mean, running_var, eps)), 0, 0
    unit, mean, scale = _standardized(x, _all_but_channels(x), eps, out[0])
    if running_mean is not None:
        count = x.size // x.shape[1]
        unbiased = summed(np.square(widened(x) - mean), _all_but_channels(x)) / (count - 1)
        for running, new in (running_mean, mean.ravel()), (running_var, unbiased):
            running[...] = (1 - momentum) * widened(running) + momentum * new
    return _affine(unit, weight, bias, per_channel=True), mean.ravel(), scale.ravel()


@kernel("_native_batch_norm_legit.no_stats")
def batch_norm_without_statistics(out: Any, x: Array, weight: Maybe, bias: Maybe, *options: Any) -> Any:
    return batch_norm(out, x, weight, bias, None, None, *options)


@kernel("_native_batch_norm_legit_no_training", "_batch_norm_with_update")
def batch_norm_in_one_mode(
    out: Any, x: Array, weight: Maybe, bias: Maybe, mean: Array, var: Array, *options: Any
) -> Any:
    updates = len(out) == 4
    return (*batch_norm(out, x, weight, bias, mean, var, updates, *options), 0)[: len(out)]


@kernel("native_batch_norm_backward", "batch_norm_backward")
def batch_norm_backward(
    out: Any,
    grad: Array,
    x: Array,
    weight: Maybe,
    running_mean: Array,
    running_var: Array,
    mean: Array,
    scale: Array,
    training: bool,
    eps: float,
    *_: Any,
) -> Any:
    mean, scale = (mean, scale) if training else (running_mean, 1 / np.sqrt(widened(running_var) + eps))
    grad, axes, scale = widened(grad), _all_but_channels(x), along(1, x.ndim, widened(scale))
    unit = (widened(x) - along(1, x.ndim, widened(mean))) * scale
    gradient = _input_gradient(grad, unit, scale, axes) if training else grad * scale
    return _affine(gradient, weight, None, per_channel=True), summed(grad * unit, axes), summed(grad, axes)


@kernel("native_layer_norm")
def layer_norm(out: Any, x: Array, shape: Sequence[int], weight: Maybe, bias: Maybe, eps: float) -> Any:
    axes = tuple(range(x.ndim - len(shape), x.ndim))
    # A fused layer's kernel calls this one without tensors for the results.
    if x.size <= BLOCK_ELEMENTS or not axes[0] or out[0] is None or out[1].shape != out[2].shape:
        unit, mean, scale = _standardized(x, axes, eps, out[0])
        return _affine(unit, weight, bias), mean, scale

    def normalize(block: tuple[slice, ...]) -> None:
        own = out[0][block]
        unit, out[1][block], out[2][block] = _standardized(x[block], axes, eps, own)
        if _affine(unit, weight, bias) is not own:
            own[...] = unit

    for_each(row_blocks(x.shape, axes[0]), normalize)
    return None


@kernel("native_layer_norm_backward")
def layer_norm_backward(
    out: Any, grad: Array, x: Array, shape: Sequence[int], mean: Array, scale: Array, weight: Maybe, *_: Any
) -> Any:
    grad, unit, outer = widened(grad), (widened(x) - mean) * scale, tuple(range(x.ndim - len(shape)))
    gradient = _input_gradient(grad if weight is None else grad * weight, unit, scale, tuple(range(len(outer), x.ndim)))
    return gradient, summed(grad * unit, outer), summed(grad, outer)


@kernel("_fused_rms_norm")
def rms_norm(out: Any, x: Array, shape: Sequence[int], weight: Maybe, eps: float | None) -> Any:
    x = widened(x)
    power = averaged(np.square(x), tuple(range(-len(shape), 0)), keepdims=True)
    scale = 1 / np.sqrt(power + (np.finfo(x.dtype).eps if eps is None else eps))
    return _affine(x * scale, weight, None), scale


@kernel("_fused_rms_norm_backward")
def rms_norm_backward(
    out: Any, grad: Array, x: Array, shape: Sequence[int], scale: Array, weight: Maybe, _: Any
) -> Any:
    unit, weighted = widened(x) * scale, widened(grad if weight is None else grad * weight)
    along_unit = averaged(weighted * unit, tuple(range(-len(shape), 0)), keepdims=True)
    return scale * (weighted - unit * along_unit), summed(grad * unit, tuple(range(x.ndim - len(shape))))


@kernel("native_group_norm")
def group_norm(
    out: Any, x: Array, weight: Maybe, bias: Maybe, batch: int, channels: int, area: int, groups: int, eps: float
) -> Any:
    unit, mean, scale = _standardized(x.reshape(batch, groups, channels // groups * area), (2,), eps)
    return _affine(unit.reshape(x.shape), weight, bias, per_channel=True), mean[..., 0], scale[..., 0]


@kernel("native_group_norm_backward")
def group_norm_backward(
    out: Any,
    grad: Array,
    x: Array,
    mean: Array,
    scale: Array,
    weight: Maybe,
    batch: int,
    channels: int,
    area: int,
    groups: int,
    _: Any,
) -> Any:
    grouped, grad, axes = (batch, groups, channels // groups * area), widened(grad), _all_but_channels(x)
    unit = (widened(x).reshape(grouped) - mean[..., None]) * scale[..., None]
    weighted = _affine(grad.copy(), weight, None, per_channel=True).reshape(grouped)
    gradient = _input_gradient(weighted, unit, scale[..., None], (2,)).reshape(x.shape)
    return gradient, summed(grad * unit.reshape(x.shape), axes), summed(grad, axes)


def _sum_beside(x: Array, dim: int) -> Array:
    return summed(x, tuple(axis for axis in range(x.ndim) if axis != dim), keepdims=True)


@kernel("_weight_norm_interface")
def weight_norm(out: Any, direction: Array, magnitude: Array, dim: int = 0) -> Any:
    norms = np.sqrt(_sum_beside(np.square(widened(direction)), dim))
    return direction * (magnitude / norms), norms


@kernel("_weight_norm_interface_backward")
def weight_norm_backward(out: Any, grad: Array, direction: Array, magnitude: Array, norms: Array, dim: int) -> Any:
    along_direction = _sum_beside(widened(grad) * direction, dim) / norms
    return magnitude / norms * (grad - direction * along_direction / norms), along_direction
