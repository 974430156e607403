"""The memory of backward passes for which autograd has one formula for plain tensors, and another for subclasses.

A trace gets the one for subclasses, which is right for all values, so `run` keeps it. But its temporaries are not
eager's. They are left out of the estimate, and eager's steps are taken first, on blank tensors, for their memory alone.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...torch_private import AUTOGRAD_KEY, kernels_of
from ...tracing.dispatch import current
from ..engine.overrides import composite, overload_named

_WITHOUT_ZEROS = (
    "The backward passes of prod and cumprod are sized for inputs without zeros. A zero makes them need more."
)


class _Operand(NamedTuple):
    """What is kept of a tensor until the backward pass. The tensor itself must be freed when eager frees it."""

    shape: Sequence[Any]
    dtype: torch.dtype
    requires_grad: bool

    def blank(self, gradient: Tensor) -> Tensor:
        """Make a tensor of this shape that takes no memory."""
        return gradient.new_empty((), dtype=self.dtype).expand(self.shape)


# Gets the gradient of the result, and then the call's arguments, with an `_Operand` for each tensor.
EagerSteps = Callable[..., object]


def _eager_backward(*names: str, applies: Callable[..., bool] = lambda *_: True) -> Callable[[EagerSteps], EagerSteps]:
    """Declare what eager's backward pass of these overloads allocates, for the calls that `applies` accepts."""

    def decorate(steps: EagerSteps) -> EagerSteps:
        for name in names:
            composite(name, always=True)(partial(_call_with_hooks, name, steps, applies))
        return steps

    return decorate


def _call_with_hooks(
    name: str, steps: EagerSteps, applies: Callable[..., bool], /, *args: Any, **kwargs: Any
) -> Tensor:
    result: Tensor = kernels_of(overload_named(name))(AUTOGRAD_KEY, *args, **kwargs)
    if result.grad_fn is None or current().tape is None or not applies(*args):
        return result
    operands = [_Operand(arg.shape, arg.dtype, arg.requires_grad) if isinstance(arg, Tensor) else arg for arg in args]
    unmeasured = ExitStack()

    def before(gradients: Sequence[Tensor | None]) -> None:
        # With `create_graph`, eager too works out of place, and the temporaries stay for the second pass.
        if gradients[0] is not None and not torch.is_grad_enabled():
            steps(gradients[0], *operands)
            unmeasured.enter_context(current().fused())

    result.grad_fn.register_prehook(before)
    result.grad_fn.register_hook(lambda *_: unmeasured.close())
    return result


def _has_axes(input: Tensor, *_: object) -> bool:
    return input.ndim > 0


@_eager_backward("prod", applies=_has_axes)
def _prod(gradient: Tensor, input: _Operand) -> Tensor:
    current().memory.assume(_WITHOUT_ZEROS)
    return gradient * (gradient / input.blank(gradient))


@_eager_backward("prod.dim_int", applies=_has_axes)
def _prod_along(gradient: Tensor, input: _Operand, dim: int, keepdim: bool = False) -> object:
    is_zero = input.blank(gradient) == 0
    _counts = is_zero.sum(dim, keepdim=True)
    return _prod(gradient if keepdim else gradient.unsqueeze(dim), input)


@_eager_backward("cumprod", applies=_has_axes)
def _cumprod(gradient: Tensor, input: _Operand, dim: int) -> Tensor:
    current().memory.assume(_WITHOUT_ZEROS)
    weighted, _is_zero = gradient * gradient, input.blank(gradient) == 0
    # C++ keeps the temporaries of an expression until its end.
    flipped = weighted.flip(dim)
    summed = flipped.cumsum(dim)
    return summed.flip(dim)


@_eager_backward("max", "min", "median", "nanmedian", applies=lambda input: not input.is_cuda)
def _extreme(gradient: Tensor, input: _Operand) -> Tensor:
    """Allocate as the backward pass of an extreme does, which shares the gradient among equal elements, on GPUs too."""
    is_extreme, _result = input.blank(gradient) == 0, gradient.new_empty(input.shape)
    return is_extreme.sum()


def _first_of(count: int, gradient: Tensor, like: _Operand | Tensor) -> Tensor:
    """Allocate several tensors at once, and keep one."""
    tensors = [gradient.new_empty(like.shape) for _ in range(count)]
    return tensors[0]


@_eager_backward("binary_cross_entropy_with_logits")
def _with_logits(
    gradient: Tensor, input: _Operand, target: _Operand, weight: object = None, pos_weight: object = None, *_: object
) -> object:
    """Allocate as the backward pass of cross entropy with logits does. Each step but the first works in place."""
    # Beside the result lie the sigmoid and the weighted target, or the negated input and two results of log_sigmoid.
    by_input = _first_of(1 if pos_weight is None else 3, gradient, input) if input.requires_grad else None
    by_target = _first_of(1 if pos_weight is None else 4, gradient, input) if target.requires_grad else None
    return by_input, by_target


@_eager_backward("clamp.Tensor", applies=lambda input, *limits: sum(limit is not None for limit in limits) == 2)
def _clamp(gradient: Tensor, input: _Operand, *limits: _Operand) -> object:
    """Allocate as `clamp`'s backward pass does, by masks. From release 2.14 on, limits are compared and ties halved."""
    has_ties = torch.__version__ >= "2.14"
    results = []
    for operand in input, *limits:
        if operand.requires_grad:
            masks = [gradient.new_empty(gradient.shape, dtype=torch.bool) for _ in range(2)]
            if has_ties:
                masks.append(limits[0].blank(gradient) < limits[1].blank(gradient))
            results.append(_first_of(1 + has_ties, gradient, gradient))
            del masks
    return results


@_eager_backward("masked_fill.Tensor", applies=lambda input, mask, value: value.requires_grad)
def _masked_fill(gradient: Tensor, input: _Operand, *_: _Operand) -> object:
    """Allocate as `masked_fill`'s backward pass does: a sum over `masked_select`, sized for a mask that is all true."""
    by_input = gradient.new_empty(gradient.shape) if input.requires_grad else None
    # A GPU lists the positions. The CPU converts the mask to integers, and sums those up.
    indices = gradient.new_empty((gradient.ndim if gradient.is_cuda else 2, *gradient.shape), dtype=torch.int64)
    return by_input, indices, gradient.new_empty(gradient.shape)


@_eager_backward("take", "trace")
@_eager_backward("binary_cross_entropy", applies=lambda input, target, *_: target.requires_grad)
def _in_place(gradient: Tensor, *_: object) -> None:
    """Allocate nothing, for a backward pass in which eager makes only the result."""
