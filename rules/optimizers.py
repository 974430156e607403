"""Fused optimizer steps and gradient scaling. They write to their arguments and return nothing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from metatensor.core.checks import require
from metatensor.core.dtypes import FLOATS, float32, int32
from metatensor.core.layout import Layout
from metatensor.core.operands import (
    require_argument,
    require_dtype,
    require_kind,
    require_shape,
    same_device,
    same_dtype,
)
from metatensor.core.operators import Returns
from metatensor.core.registry import rule


def _require_alike(parameters: list[Layout], *others: list[Layout]) -> None:
    for tensors in filter(None, others):
        require_argument(len(tensors) == len(parameters), "the lists must have one length")
        for parameter, other in zip(parameters, tensors):
            require_shape(other, parameter.shape, "a gradient or state")
            require_dtype(same_dtype(parameter, other), FLOATS)
            same_device(parameter, other)


@rule(
    "_fused_adam_",
    "_fused_adam_.tensor_lr",
    "_fused_adamw_",
    "_fused_adamw_.tensor_lr",
    mutates=("params", "grads", "exp_avgs", "exp_avg_sqs", "max_exp_avg_sqs"),
)
def fused_adam(
    params: list[Layout],
    grads: list[Layout],
    exp_avgs: list[Layout],
    exp_avg_sqs: list[Layout],
    max_exp_avg_sqs: list[Layout],
    state_steps: list[Layout],
    **_: Any,
) -> None:
    _require_alike(params, grads, exp_avgs, exp_avg_sqs, max_exp_avg_sqs)


@rule(
    "_fused_sgd_",
    "_fused_sgd_.tensor_lr",
    "_fused_adagrad_",
    "_fused_adagrad_.tensor_lr",
    mutates=("params", "grads", "states", "steps"),
)
def fused_with_one_state(
    params: list[Layout], grads: list[Layout], states: list[Layout], steps: Sequence[Layout] = (), **_: Any
) -> None:
    _require_alike(params, grads, states)


@rule("_amp_foreach_non_finite_check_and_unscale_", mutates=("grads", "found_inf"))
def unscale(grads: list[Layout], found_inf: Layout, inv_scale: Layout) -> None:
    for scalar in found_inf, inv_scale:
        require(scalar.numel == 1, "the flag and the scale must have one element")
        require_kind(scalar, [float32], "the flag and the scale")


@rule("_amp_update_scale_", returns=Returns.SELF, mutates=("scale", "growth_tracker"))
def update_scale(scale: Layout, growth_tracker: Layout, found_inf: Layout, *_: Any) -> Layout:
    require_kind(growth_tracker, [int32], "the growth tracker")
    return scale
