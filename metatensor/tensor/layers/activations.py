"""Activation functions and dropout."""

from __future__ import annotations

from inspect import Parameter, Signature

from ...core.checks import require
from ...core.promotion import Scalar
from ...runtime.errors import ArgumentValueError
from ..adapter import call, tensor_from
from ..aliases import Axis
from ..decompositions import along_channels
from ..tensor import MetaTensor
from .arguments import Layer


def _activation(name: str, formula: str, *fixed: float, **defaults: float) -> Layer:
    """Make an activation function. Its operator takes the `defaults`, which a caller may set, and then `fixed`."""
    signature = Signature(
        [Parameter(option, Parameter.POSITIONAL_OR_KEYWORD, default=None) for option in (*defaults, "inplace")]
    )

    def activate(input: MetaTensor, *args: Scalar, **kwargs: Scalar) -> MetaTensor:
        given = signature.bind(*args, **kwargs).arguments if args or kwargs else {}
        is_in_place = given.pop("inplace", False)
        return tensor_from(f"{name}_" if is_in_place else name, input, *(defaults | given).values(), *fixed)

    options = "".join(f", {option}={default}" for option, default in defaults.items())
    activate.__doc__ = f"{formula}.\n\nThe arguments are `(input{options})`, then `inplace` where PyTorch has it."
    return activate


relu = _activation("relu", "`max(x, 0)` for each element")
silu = _activation("silu", "`x * sigmoid(x)` for each element")
mish = _activation("mish", "`x * tanh(softplus(x))` for each element")
sigmoid = _activation("sigmoid", "`1 / (1 + exp(-x))` for each element")
tanh = _activation("tanh", "The hyperbolic tangent of each element")
hardsigmoid = _activation("hardsigmoid", "`x / 6 + 1 / 2` for each element, limited to 0 and 1")
hardswish = _activation("hardswish", "`x * hardsigmoid(x)` for each element")
leaky_relu = _activation("leaky_relu", "`x` where it is positive, else `negative_slope * x`", negative_slope=0.01)
elu = _activation("elu", "`x` where it is positive, else `alpha * (exp(x) - 1)`", alpha=1.0)
celu = _activation("celu", "`x` where it is positive, else `alpha * (exp(x / alpha) - 1)`", alpha=1.0)
selu = _activation(
    "elu", "`elu` with the alpha and scale that keep unit variance", 1.6732632423543772, 1.0507009873554805
)
hardtanh = _activation("hardtanh", "Each element limited to `min_val` and `max_val`", min_val=-1.0, max_val=1.0)
relu6 = _activation("hardtanh", "Each element limited to 0 and 6", 0, 6)
softplus = _activation(
    "softplus", "`log(1 + exp(beta * x)) / beta`, or `x` where `beta * x` exceeds `threshold`", beta=1.0, threshold=20.0
)
softshrink = _activation("softshrink", "Each element moved towards 0 by `lambd`, but not past it", lambd=0.5)
hardshrink = _activation("hardshrink", "`x` where its magnitude exceeds `lambd`, else 0", lambd=0.5)
threshold = _activation("threshold", "`x` where it exceeds `threshold`, else `value`", threshold=0, value=0)
glu = _activation("glu", "The first half along `dim` times the sigmoid of the second half", dim=-1)


def gelu(input: MetaTensor, approximate: str = "none") -> MetaTensor:
    """`x` times the standard normal distribution function at `x`. With `approximate="tanh"`, an estimate of that."""
    return tensor_from("gelu", input, approximate=approximate)


def logsigmoid(input: MetaTensor) -> MetaTensor:
    """`log(sigmoid(x))` for each element, without underflow."""
    result: MetaTensor = call("log_sigmoid_forward", input)[0]
    return result


def softsign(input: MetaTensor) -> MetaTensor:
    """`x / (1 + abs(x))` for each element."""
    return input / (input.abs() + 1)


def tanhshrink(input: MetaTensor) -> MetaTensor:
    """`x - tanh(x)` for each element."""
    return input - input.tanh()


def softmin(input: MetaTensor, dim: Axis = -1) -> MetaTensor:
    """`softmax(-input, dim)`. Unlike in PyTorch, the default axis is the last."""
    return (-input).softmax(dim)


def prelu(input: MetaTensor, weight: MetaTensor) -> MetaTensor:
    """`x` where it is positive, else `weight * x`, with one weight for all or one for each channel."""
    return tensor_from("_prelu_kernel", input, along_channels(weight, input.ndim))


def dropout(input: MetaTensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> MetaTensor:
    """Zero each element with probability `p`, and scale the rest by `1 / (1 - p)`.

    Unless `training`, the input itself.
    """
    require(0 <= p <= 1, "dropout: p must be from 0 to 1, not {}", p, error=ArgumentValueError)
    result: MetaTensor = call("native_dropout", input, p, True)[0] if training and p else input
    return input.copy_(result) if inplace and result is not input else result


def _channel_dropout(count: int) -> Layer:
    def drop_channels(input: MetaTensor, p: float = 0.5, training: bool = True) -> MetaTensor:
        return input * dropout(input.new_ones(*input.shape[:-count], *[1] * count), p) if training and p else input

    drop_channels.__doc__ = f"`dropout` of whole channels, each of which spans the last {count} of the axes."
    return drop_channels


dropout1d, dropout2d, dropout3d = (_channel_dropout(count) for count in (1, 2, 3))
