"""Normalisation layers."""

from __future__ import annotations

from ...core.checks import known, require
from ...core.operands import axis_of, require_expandable, require_shape
from ...symbolic import product
from ...tensor.adapter import call, tensor_from
from ...tensor.arithmetic import where
from ..dtypes import dtype_of
from .casts import widened
from .registry import Tensor, op
from .windows import Window


def _per_channel(x: Tensor, **parameters: Tensor) -> list[Tensor]:
    require(x.ndim > 1, "the input needs a batch and channels, but has shape {}", list(x.shape))
    for name, parameter in parameters.items():
        require_shape(parameter._layout, x.shape[1:2], f"the {name}")
    return [parameter.to(x.dtype) for parameter in parameters.values()]


@op("BatchNormalization")
def batch_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> tuple[Tensor, ...]:
    """Training mode uses the batch's own statistics, as exported weight standardisation does, and updates the given."""
    parameters, updated = _per_channel(x, scale=scale, bias=bias, mean=mean, variance=variance), []
    if training_mode:
        others = [0, *range(2, x.ndim)]
        parameters[2:] = x.mean(others), tensor_from("var.correction", x, others, correction=0)
        updated = [
            old * momentum + new.to(old.dtype) * (1 - momentum) for old, new in zip((mean, variance), parameters[2:])
        ]
    return call("_native_batch_norm_legit_no_training", x, *parameters, momentum, epsilon)[0], *updated


@op("InstanceNormalization")
def instance_normalization(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    parameters = _per_channel(x, scale=scale, bias=bias)
    batch, channels, *sides = x.shape
    result: Tensor = call(
        "native_group_norm", x.contiguous(), *parameters, batch, channels, product(sides), channels, epsilon
    )[0]
    return result


@op("LayerNormalization")
def layer_normalization(
    x: Tensor, scale: Tensor, bias: Tensor | None = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Tensor, Tensor, Tensor]:
    """The result, the mean and the inverse of the standard deviation."""
    shape = list(x.shape[axis_of(axis, x.ndim) :])
    parameters = [parameter for parameter in (scale, bias) if parameter is not None]
    if all(p.ndim == len(shape) and all(known(a == b) for a, b in zip(p.shape, shape)) for p in parameters):
        result, mean, inverse = call("native_layer_norm", x, shape, scale, bias, epsilon)
    else:
        for parameter in parameters:
            require_expandable(parameter.shape, x.shape, "the scale or the bias")
        result, mean, inverse = call("native_layer_norm", x, shape, None, None, epsilon)
        result = result * scale if bias is None else result * scale + bias
    return result, mean.to(dtype_of(stash_type)), inverse.to(dtype_of(stash_type))


@op("RMSNormalization", "SimplifiedLayerNormalization")
def rms_normalization(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Tensor, Tensor]:
    """The result, and the inverse of the root of the mean square."""
    require_expandable(scale.shape, x.shape, "the scale")
    wide = widened(x)
    inverse = (wide.square().mean(list(range(axis_of(axis, x.ndim), x.ndim)), True) + epsilon).rsqrt()
    return (wide * inverse).to(scale.dtype) * scale, inverse


@op("LpNormalization")
def lp_normalization(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    norm = tensor_from("linalg_vector_norm", x, p, [axis], True)
    result: Tensor = where(norm == 0, 0, x / norm)
    return result


@op("LRN")
def lrn(x: Tensor, *, size: int, alpha: float = 0.0001, beta: float = 0.75, bias: float = 1.0) -> Tensor:
    require(x.ndim > 1, "the input needs a batch and channels, but has shape {}", list(x.shape))
    squares = Window(x.shape[1], size, 1, 1, (size - 1) // 2, size // 2).slide(widened(x).square(), 1, 0).sum(-1)
    return (x / (squares * (alpha / size) + bias).pow(beta)).to(x.dtype)
