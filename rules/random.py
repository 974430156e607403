"""Random numbers and dropout."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

from metatensor.core import dtypes, forms
from metatensor.core.axis_flows import ELEMENTWISE, FILLED, all_but_last, axis_flow
from metatensor.core.checks import require
from metatensor.core.devices import CPU, Device
from metatensor.core.dtypes import FLOATS, INEXACT, ORDERED, REALS, WIDE_UNSIGNED, DType, bool_, int64, uint8
from metatensor.core.layout import Layout, contiguous
from metatensor.core.operands import (
    broadcast_shapes,
    require_argument,
    require_dtype,
    require_expandable,
    require_kind,
    require_rank,
    same_device,
)
from metatensor.core.promotion import to_inexact
from metatensor.core.registry import operator, register, rule
from metatensor.core.strides import fresh, like, packed
from metatensor.core.traits import Promotion
from metatensor.runtime.errors import ArgumentTypeError, DTypeError
from metatensor.symbolic import Size
from metatensor.values import transfers

from .factories import made, made_like
from .pointwise import pointwise

draw = partial(rule, random=True)
refill = partial(rule, random=True, inplace=True, ignores_first=True, axes=ELEMENTWISE)


def _drawn(result: Layout, supported: Collection[DType]) -> Layout:
    require_dtype(result.dtype, supported)
    return result


@draw("rand", "rand.generator", "randn", "randn.generator", out=True, axes=FILLED)
def rand(size: Sequence[Size], **options: Any) -> Layout:
    return _drawn(made(size, **options), INEXACT | {dtypes.complex32})


@draw("rand_like", "randn_like", "rand_like.generator", "randn_like.generator", ignores_first=True, axes=ELEMENTWISE)
def rand_like(input: Layout, **options: Any) -> Layout:
    return _drawn(made_like(input, **options), INEXACT | {dtypes.complex32})


def _require_range(*ends: Any) -> None:
    """Refuse an empty range of integers, given as `high` or as `low, high`."""
    low, high = (0, *ends)[-2:]
    if high is not None and not isinstance(high, Layout):
        require_argument(low < high, "there is no integer from {} to below {}", low, high)


@draw("randint", "randint.generator", out=True, axes=axis_flow("...", sizes=("argument 1",)), values=transfers.drawn)
@draw(
    "randint.low",
    "randint.low_generator",
    out=True,
    axes=axis_flow("...", sizes=("argument 2",)),
    values=transfers.drawn,
)
def randint(*ends_and_size: Any, **options: Any) -> Layout:
    """Uniform random integers, from the arguments `high, size` or `low, high, size`."""
    *ends, size = ends_and_size
    _require_range(*ends)
    return _drawn(made(size, int64, **options), ORDERED | WIDE_UNSIGNED)


@draw(
    "randint_like",
    "randint_like.low_dtype",
    "randint_like.Tensor",
    "randint_like.generator",
    "randint_like.low_generator_dtype",
    ignores_first=True,
    axes=axis_flow("...", input="..."),
)
def randint_like(input: Layout, *ends: Any, **options: Any) -> Layout:
    _require_range(*ends)
    return _drawn(made_like(input, **options), ORDERED | WIDE_UNSIGNED)


@refill("random", "random.to", "random.from")
def random(input: Layout, *ends: Any, generator: None = None) -> Layout:
    return randint_like(input, *(ends or [None]))


@draw("randperm", "randperm.generator", out=True, values=transfers.permutation)
def randperm(n: Size, **options: Any) -> Layout:
    return _drawn(made([n], int64, **options), REALS)


@refill("uniform")
def uniform(input: Layout, low: float = 0.0, high: float = 1.0, *, generator: None = None) -> Layout:
    require_argument(low <= high, "the range from {} to {} is empty", low, high)
    return rand_like(input)


@draw("normal_functional", ignores_first=True, axes=ELEMENTWISE)
def normal_like(input: Layout, mean: float = 0.0, std: float = 1.0, *, generator: None = None) -> Layout:
    require_argument(std >= 0, "std cannot be negative: {}", std)
    return rand_like(input)


register(forms.inplace_form(operator("normal_functional")).renamed("normal_"))


@draw("normal.Tensor_Tensor", "normal.Tensor_float", "normal.float_Tensor", out=True, axes=ELEMENTWISE)
def normal(mean: Layout | float, std: Layout | float = 1.0, *, generator: None = None) -> Layout:
    if isinstance(std, Layout):
        require(not std.dtype.is_complex, "std cannot be complex", error=DTypeError)
    else:
        require_argument(std >= 0, "std cannot be negative: {}", std)
    tensors = [operand for operand in (mean, std) if isinstance(operand, Layout)]
    same_device(*tensors)
    return _drawn(fresh(tensors[0], broadcast_shapes(*[tensor.shape for tensor in tensors])), INEXACT)


@draw("normal.float_float", out=True, axes=FILLED)
def normal_of_size(mean: float, std: float, size: Sequence[Size], **options: Any) -> Layout:
    return normal_like(made(size, **options), mean, std)


@refill("cauchy", "log_normal")
def with_scale(input: Layout, centre: float = 0.0, scale: float = 1.0, *, generator: None = None) -> Layout:
    require_argument(scale > 0, "the scale must be positive, not {}", scale)
    return _drawn(like(input), FLOATS)


@refill("exponential")
def exponential(input: Layout, lambd: float = 1.0, *, generator: None = None) -> Layout:
    return with_scale(input, 0, lambd)


@refill("geometric")
def geometric(input: Layout, p: float, *, generator: None = None) -> Layout:
    require_argument(0 < p < 1, "p must lie between 0 and 1, not be {}", p)
    return _drawn(like(input), REALS)


@draw("bernoulli.p", "bernoulli.Tensor", ignores_first=True, axes=ELEMENTWISE)
def bernoulli_like(input: Layout, p: Layout | float = 0.5, *, generator: None = None) -> Layout:
    if isinstance(p, Layout):
        require_expandable(_drawn(p, FLOATS).shape, input.shape, "p")
    else:
        require_argument(0 <= p <= 1, "p must be from 0 to 1, not {}", p)
    return _drawn(packed(input), ORDERED)


register(forms.inplace_form(operator("bernoulli.p")).renamed("bernoulli_.float"))
register(forms.inplace_form(operator("bernoulli.Tensor")))


@draw("bernoulli", out=True, casts=True, axes=ELEMENTWISE)
@draw("poisson", "_standard_gamma", axes=ELEMENTWISE)
@draw("_sample_dirichlet", axes=all_but_last(1))
def with_parameters(input: Layout, generator: None = None) -> Layout:
    """One draw for each element, which is a parameter of its distribution."""
    return _drawn(packed(input), FLOATS)


@draw("binomial", axes=ELEMENTWISE)
def binomial(count: Layout, prob: Layout, generator: None = None) -> Layout:
    require_expandable(prob.shape, count.shape, "prob")
    return with_parameters(count)


@rule("_standard_gamma_grad", "_dirichlet_grad")
def reparameterised_gradient(input: Layout, *others: Layout) -> Layout:
    return with_parameters(input)


@draw("multinomial", out=True, axes=all_but_last(1))
def multinomial(input: Layout, num_samples: Size, replacement: bool = False, *, generator: None = None) -> Layout:
    require_rank(input, (1, 2), "the probabilities")
    require_kind(input, FLOATS, "the probabilities")
    require_argument(num_samples > 0, "the number of samples must be positive, not {}", num_samples)
    classes = input.shape[-1]
    require(replacement or num_samples <= classes, "cannot draw {} of {} without replacement", num_samples, classes)
    require(classes <= 2**24, "there can be 2**24 classes at most, not {}", classes)
    return fresh(input, (*input.shape[:-1], num_samples), int64)


@draw("native_dropout", axes=ELEMENTWISE)
def dropout(input: Layout, p: float, train: bool | None) -> tuple[Layout, Layout]:
    """The result, and the mask of the elements that were kept."""
    require_argument(0 <= p <= 1, "p must be from 0 to 1, not {}", p)
    if train is not False:
        require_dtype(input.dtype, FLOATS)
    return like(input), like(input, bool_)


@rule("native_dropout_backward", promotion=Promotion(("grad_output", "mask"), to_inexact), axes=ELEMENTWISE)
def dropout_backward(grad_output: Layout, mask: Layout, scale: float) -> Layout:
    is_fused = grad_output.device != CPU
    operands = [grad_output] if is_fused else [grad_output, mask]
    return pointwise(*operands, supported=INEXACT, promote=to_inexact)


# As long as the state of eager's generator for the CPU, which the torch executor keeps in it.
_STATE_BYTES = 5056


@draw("_get_random_state", reads_random_state=True)
def get_random_state() -> Layout:
    """The state of the run's generator. ATen has no operators for this, or for the next two."""
    return contiguous([_STATE_BYTES], uint8, CPU)


@rule("_set_random_state", sets_random_state=True)
def set_random_state(state: Layout, device: Device) -> None:
    require(state.dtype is uint8, "a generator's state is uint8, not {}", state.dtype, error=ArgumentTypeError)


@rule("_manual_seed", sets_random_state=True)
def manual_seed(seed: Size, device: Device) -> None:
    """Later draws follow from the seed alone."""
