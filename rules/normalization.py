"""Batch, layer and group normalisation."""

from __future__ import annotations

from collections.abc import Sequence

from metatensor.core.axis_flows import all_but_last, axis_flow, labels_except
from metatensor.core.checks import require, writes_nothing
from metatensor.core.devices import CPU
from metatensor.core.dtypes import FLOATS, HALVES, DType, float32, uint8
from metatensor.core.layout import Layout
from metatensor.core.operands import require_argument, require_dtype, require_shape, same_device, same_dtype
from metatensor.core.promotion import accumulation_type
from metatensor.core.registry import rule
from metatensor.core.strides import (
    CHANNELS_LAST,
    CHANNELS_LAST_3D,
    CONTIGUOUS,
    fresh,
    is_contiguous,
    like,
    packed,
    suggest_format,
)
from metatensor.core.traits import AxisFlow
from metatensor.runtime.errors import ArgumentValueError, DTypeError, OutOfRangeError
from metatensor.symbolic import Size

Maybe = Layout | None
Layouts = tuple[Maybe, ...]


def _statistics_dtype(input: Layout, *parameters: Maybe) -> DType:
    """The dtype of a norm's statistics: the parameters', which may be float32, and on a GPU float32 at least."""
    require_dtype(input.dtype, FLOATS)
    same_device(input, *parameters)
    dtype = same_dtype(*parameters) if any(parameters) else input.dtype
    fits = dtype is input.dtype or (input.dtype in HALVES and dtype is float32)
    require(fits, "the input is {}, the parameters are {}", input.dtype, dtype, error=DTypeError)
    return dtype if input.device == CPU else accumulation_type(input.dtype)


def _masked(results: Sequence[Maybe], wanted: Sequence[bool]) -> Layouts:
    return tuple(result if is_wanted else None for result, is_wanted in zip(results, wanted))


def _batch_format(first: Layout) -> str:
    """The format in which the input is dense, or else the one that its strides suggest."""
    dense = [name for name in (CONTIGUOUS, CHANNELS_LAST, CHANNELS_LAST_3D) if is_contiguous(first, name)]
    return dense[0] if dense else suggest_format(first)


def _batch_norm_axes(input: Layout, training: bool = True) -> AxisFlow:
    """A batch norm's axis flow. Training takes statistics across all axes but the channels."""
    own = labels_except(input.ndim, [0, *range(2, input.ndim)] if training else [])
    return AxisFlow({"input": own}, [own, [1], [1]], others=[1])


def batch_norm(
    input: Layout,
    weight: Maybe,
    bias: Maybe,
    running_mean: Maybe,
    running_var: Maybe,
    training: bool,
    momentum: float,
    eps: float,
) -> Layouts:
    """The result, and the mean and inverse deviation that the backward pass needs."""
    require(input.ndim >= 2, "the input needs 2 axes at least, not {}", input.ndim, error=OutOfRangeError)
    channels, parameters = input.shape[1], (weight, bias, running_mean, running_var)
    for vector in filter(None, parameters):
        require(vector.numel == channels, "the input has {} channels, the layer expects {}", channels, vector.numel)
    has_statistics = running_mean is not None and running_var is not None
    reason = "running_mean and running_var go together, and evaluation needs them"
    require(has_statistics or (training and running_mean is running_var), reason, error=ArgumentValueError)
    if not training:
        writes_nothing()
    require(not training or input.numel > 0, "an empty batch has no statistics")
    saved = fresh(input, [channels if training or input.device != CPU else 0], _statistics_dtype(input, *parameters))
    return fresh(input, input.shape, memory_format=_batch_format(input)), saved, saved


rule(
    "native_batch_norm",
    "_native_batch_norm_legit",
    mutates=("running_mean", "running_var"),
    out=True,
    axes=_batch_norm_axes,
)(batch_norm)


@rule("_native_batch_norm_legit.no_stats", out=True, axes=_batch_norm_axes)
def batch_norm_without_statistics(
    input: Layout, weight: Maybe, bias: Maybe, training: bool, momentum: float, eps: float
) -> Layouts:
    return batch_norm(input, weight, bias, None, None, training, momentum, eps)


@rule("_native_batch_norm_legit_no_training", axes=lambda input: _batch_norm_axes(input, training=False))
def batch_norm_in_evaluation(
    input: Layout, weight: Maybe, bias: Maybe, running_mean: Layout, running_var: Layout, momentum: float, eps: float
) -> Layouts:
    return batch_norm(input, weight, bias, running_mean, running_var, False, momentum, eps)


@rule("_batch_norm_with_update", mutates=("running_mean", "running_var"), out=True, axes=_batch_norm_axes)
def batch_norm_with_update(
    input: Layout, weight: Maybe, bias: Maybe, running_mean: Layout, running_var: Layout, momentum: float, eps: float
) -> Layouts:
    return *batch_norm(input, weight, bias, running_mean, running_var, True, momentum, eps), fresh(input, [0], uint8)


@rule("native_batch_norm_backward", "batch_norm_backward")
def batch_norm_backward(
    grad_out: Layout,
    input: Layout,
    weight: Maybe,
    running_mean: Maybe,
    running_var: Maybe,
    save_mean: Maybe,
    save_invstd: Maybe,
    train: bool,
    eps: float,
    output_mask: Sequence[bool],
    reserve: Maybe = None,
) -> Layouts:
    per_channel = fresh(input, [input.shape[1]], (weight or running_mean or input).dtype)
    grad_input = fresh(input, input.shape, memory_format=_batch_format(input))
    return _masked((grad_input, per_channel, per_channel), output_mask)


def _row_statistics(input: Layout, normalized_shape: Sequence[Size], weight: Maybe, bias: Maybe) -> Layout:
    count = len(normalized_shape)
    require_argument(count > 0, "normalized_shape needs one size at least")
    for name, parameter in ("the weight", weight), ("the bias", bias):
        if parameter is not None:
            require_shape(parameter, normalized_shape, name)
    reason = "the input of shape {} must end in {}"
    require(input.ndim >= count, reason, list(input.shape), list(normalized_shape))
    for size, wanted in zip(input.shape[-count:], normalized_shape):
        require(size == wanted, reason, list(input.shape), list(normalized_shape))
    if input.device != CPU:
        same_dtype(input, weight, bias)
    return fresh(input, (*input.shape[:-count], *[1] * count), _statistics_dtype(input, weight, bias))


def _row_norm_axes(normalized_shape: Sequence[Size]) -> AxisFlow:
    return all_but_last(len(normalized_shape))


@rule("native_layer_norm", axes=_row_norm_axes)
def layer_norm(input: Layout, normalized_shape: Sequence[Size], weight: Maybe, bias: Maybe, eps: float) -> Layouts:
    """The result, and each row's mean and inverse deviation."""
    statistics = _row_statistics(input, normalized_shape, weight, bias)
    return packed(input), statistics, statistics


@rule("native_layer_norm_backward")
def layer_norm_backward(
    grad_out: Layout,
    input: Layout,
    normalized_shape: Sequence[Size],
    mean: Layout,
    rstd: Layout,
    weight: Maybe,
    bias: Maybe,
    output_mask: Sequence[bool],
) -> Layouts:
    return _masked([operand and packed(operand) for operand in (input, weight, bias)], output_mask)


@rule("_fused_rms_norm", axes=_row_norm_axes)
def rms_norm(input: Layout, normalized_shape: Sequence[Size], weight: Maybe, eps: float | None) -> Layouts:
    statistics = _row_statistics(input, normalized_shape, weight, None)
    return packed(input), packed(statistics, accumulation_type(input.dtype))


@rule("_fused_rms_norm_backward")
def rms_norm_backward(
    grad_out: Layout, input: Layout, shape: Sequence[Size], rstd: Layout, weight: Maybe, output_mask: Sequence[bool]
) -> Layouts:
    return layer_norm_backward(grad_out, input, shape, rstd, rstd, weight, None, output_mask)


def _like_groups(input: Layout) -> Layout:
    return fresh(input, input.shape, memory_format=suggest_format(input) if input.device == CPU else None)


def _group_norm_axes(input: Layout, batch: Size) -> AxisFlow | None:
    if input.ndim == 0 or (input.shape[0] == batch) is not True:
        return None
    samples = "b".ljust(input.ndim, "_")
    return axis_flow(samples, "b_", "b_", input=samples, sizes=("batch",))


@rule("native_group_norm", axes=_group_norm_axes)
def group_norm(
    input: Layout, weight: Maybe, bias: Maybe, batch: Size, channels: Size, area: Size, groups: int, eps: float
) -> Layouts:
    require_argument(groups > 0, "the number of groups must be positive, not {}", groups)
    require(channels % groups == 0, "{} channels do not split into {} groups", channels, groups)
    require(input.numel == batch * channels * area, "the input does not have {} elements", batch * channels * area)
    for parameter in filter(None, (weight, bias)):
        require_shape(parameter, [channels], "a parameter")
    dtype = _statistics_dtype(input, weight, bias)
    statistics = fresh(input, (batch, groups), dtype if input.device == CPU else input.dtype)
    return _like_groups(input), statistics, statistics


@rule("native_group_norm_backward")
def group_norm_backward(
    grad_out: Layout,
    input: Layout,
    mean: Layout,
    rstd: Layout,
    weight: Maybe,
    batch: Size,
    channels: Size,
    area: Size,
    groups: int,
    output_mask: Sequence[bool],
) -> Layouts:
    per_channel = fresh(weight or input, [channels])
    return _masked((_like_groups(input), per_channel, per_channel), output_mask)


@rule("_weight_norm_interface")
def weight_norm(direction: Layout, magnitude: Layout, dim: int = 0) -> Layouts:
    return packed(direction, same_dtype(direction, magnitude)), like(magnitude, accumulation_type(magnitude.dtype))


@rule("_weight_norm_interface_backward")
def weight_norm_backward(grad: Layout, direction: Layout, magnitude: Layout, norms: Layout, dim: int) -> Layouts:
    return packed(direction), packed(magnitude)
