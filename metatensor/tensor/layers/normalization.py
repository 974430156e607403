"""Normalisation."""

from __future__ import annotations

from ...core.checks import require
from ...runtime.errors import ArgumentValueError
from ...symbolic import Size, product
from ..adapter import call
from ..aliases import Axes, ShapeLike
from ..shaping import size_list
from ..tensor import MetaTensor
from .padding import pad


def local_response_norm(
    input: MetaTensor, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0
) -> MetaTensor:
    """`x / (k + alpha * m) ** beta`, where m is the mean square over `size` nearby channels."""
    squares = pad(input.square().movedim(1, -1), [size // 2, (size - 1) // 2])
    return input / (squares.unfold(-1, size, 1).mean(-1).movedim(-1, 1) * alpha + k) ** beta  # type: ignore[no-any-return]


def layer_norm(
    input: MetaTensor,
    normalized_shape: ShapeLike,
    weight: MetaTensor | None = None,
    bias: MetaTensor | None = None,
    eps: float = 1e-5,
) -> MetaTensor:
    """Mean 0 and variance 1 over the last axes, which have `normalized_shape`; then times `weight`, plus `bias`."""
    result: MetaTensor = call("native_layer_norm", input, size_list([normalized_shape]), weight, bias, eps)[0]
    return result


def rms_norm(
    input: MetaTensor, normalized_shape: ShapeLike, weight: MetaTensor | None = None, eps: float | None = None
) -> MetaTensor:
    """The input divided by its root mean square over the last axes, times `weight`."""
    result: MetaTensor = call("_fused_rms_norm", input, size_list([normalized_shape]), weight, eps)[0]
    return result


def batch_norm(
    input: MetaTensor,
    running_mean: MetaTensor | None,
    running_var: MetaTensor | None,
    weight: MetaTensor | None = None,
    bias: MetaTensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> MetaTensor:
    """Normalise each channel by the running statistics.

    In `training`, the batch's own statistics serve instead, and update the running ones in place.
    """
    if training:
        samples = product((input.shape[0], *input.shape[2:]))
        require(
            samples > 1, "batch_norm: training needs more than one value for each channel", error=ArgumentValueError
        )
    result: MetaTensor = call(
        "native_batch_norm", input, weight, bias, running_mean, running_var, training, momentum, eps
    )[0]
    return result


def group_norm(
    input: MetaTensor,
    num_groups: Size,
    weight: MetaTensor | None = None,
    bias: MetaTensor | None = None,
    eps: float = 1e-5,
) -> MetaTensor:
    """Mean 0 and variance 1 within each sample's groups of channels; then a weight and a bias for each channel."""
    require(input.ndim >= 2, "group_norm: the input needs 2 axes at least, not {}", input.ndim)
    sizes = *input.shape[:2], product(input.shape[2:])
    result: MetaTensor = call("native_group_norm", input, weight, bias, *sizes, num_groups, eps)[0]
    return result


def instance_norm(
    input: MetaTensor,
    running_mean: MetaTensor | None = None,
    running_var: MetaTensor | None = None,
    weight: MetaTensor | None = None,
    bias: MetaTensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> MetaTensor:
    """Mean 0 and variance 1 within each channel of each sample.

    Without `use_input_stats`, the running statistics serve instead.
    """
    if not use_input_stats:
        return batch_norm(input, running_mean, running_var, weight, bias, False, momentum, eps)
    if running_mean is not None and running_var is not None:
        running_mean.lerp_(input.flatten(2).mean(2).mean(0), momentum)
        running_var.lerp_(input.flatten(2).var(2).mean(0), momentum)
    return group_norm(input.contiguous(), input.shape[1], weight, bias, eps)


def normalize(input: MetaTensor, p: float = 2.0, dim: Axes = 1, eps: float = 1e-12) -> MetaTensor:
    """The input divided by its `p`-norm along `dim`, or by `eps` where that is larger."""
    return input / input.norm(p, dim, keepdim=True).clamp_min(eps)  # type: ignore[no-any-return]
