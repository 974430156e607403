"""Pooling. A window's maximum or sum is taken along one axis after the other."""

from __future__ import annotations

from typing import Any

from ...core.checks import known, require
from ...core.operands import require_shape
from ...symbolic import product
from ...tensor.adapter import tensor_from
from ...tensor.creation import arange, ones
from .casts import widened
from .convolution import window_positions
from .reductions import extreme_of
from .registry import Numbers, Tensor, op, supported
from .shaping import padded
from .windows import Window, windows_over


@op("MaxPool")
def max_pool(
    x: Tensor, *, ceil_mode: int = 0, storage_order: int = 0, outputs: int, **window: Any
) -> tuple[Tensor, ...]:
    windows, lowest = windows_over(x.shape[2:], **window), extreme_of(x.dtype, largest=False)
    pooled = x
    for axis, along in enumerate(windows, 2):
        pooled = along.slide(pooled, axis, lowest, ceil_mode)
        if outputs == 1:
            pooled = pooled.amax(-1)
    if outputs == 1:
        return (pooled,)
    pooled = pooled.flatten(x.ndim)
    places = window_positions(windows, ceil_mode, bool(storage_order)).expand(pooled.shape)
    largest = pooled.amax(-1, True)
    # The padding must lose even against an element that is as low.
    first = ((pooled == largest) & (places >= 0)).int().argmax(-1, True)
    images = arange(product(x.shape[:2])).reshape(*x.shape[:2], *[1] * len(windows))
    return largest.select(-1, 0), places.gather(-1, first).select(-1, 0) + images * product(x.shape[2:])


def _sums(x: Tensor, windows: list[Window], ceil_mode: int) -> Tensor:
    for axis, along in enumerate(windows, x.ndim - len(windows)):
        x = along.slide(x, axis, 0, ceil_mode).sum(-1)
    return x


@op("AveragePool")
def average_pool(x: Tensor, *, ceil_mode: int = 0, count_include_pad: int = 0, **window: Any) -> Tensor:
    windows = windows_over(x.shape[2:], **window)
    is_disputed = ceil_mode and count_include_pad and any(along.dilation > 1 for along in windows)
    supported(not is_disputed, "ceil_mode with dilations and count_include_pad, on which runtimes and ONNX differ,")
    sums = _sums(widened(x), windows, ceil_mode)
    if not ceil_mode and (count_include_pad or all(known(along.before + along.after == 0) for along in windows)):
        return (sums / product(along.kernel for along in windows)).to(x.dtype)
    for axis, along in enumerate(windows, 2):
        if count_include_pad:
            counted = ones(along.size + along.before + along.after, dtype=sums.dtype)
            beyond = (sums.shape[axis] - 1) * along.stride + along.reach - counted.shape[0]
            counts = padded(counted, {0: (0, beyond)}).unfold(0, along.reach, along.stride).sum(-1)
        else:
            counts = _sums(ones(along.size, dtype=sums.dtype), [along], ceil_mode)
        sums = sums / counts.reshape(-1, *[1] * (x.ndim - 1 - axis))
    return sums.to(x.dtype)


@op("LpPool")
def lp_pool(x: Tensor, *, p: int = 2, ceil_mode: int = 0, **window: Any) -> Tensor:
    return _sums(widened(x).abs().pow(p), windows_over(x.shape[2:], **window), ceil_mode).pow(1 / p).to(x.dtype)


def _spatial_axes(x: Tensor) -> list[int]:
    require(x.ndim > 2, "the input needs a batch, channels and a spatial axis, but has shape {}", list(x.shape))
    return list(range(2, x.ndim))


@op("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return x.mean(_spatial_axes(x), True)


@op("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return x.amax(_spatial_axes(x), True)


@op("GlobalLpPool")
def global_lp_pool(x: Tensor, *, p: int = 2) -> Tensor:
    return tensor_from("linalg_vector_norm", x, p, _spatial_axes(x), True)


@op("MaxUnpool")
def max_unpool(x: Tensor, indices: Tensor, output_shape: Numbers | None = None, **window: Any) -> Tensor:
    require_shape(indices._layout, x.shape, "the indices")
    windows = windows_over(x.shape[2:], **window)
    sides = [(along.size - 1) * along.stride + along.kernel - along.before - along.after for along in windows]
    shape = output_shape or [*x.shape[:2], *sides]
    return tensor_from("scatter.src", x.new_zeros(product(shape)), 0, indices.flatten(), x.flatten()).reshape(shape)
