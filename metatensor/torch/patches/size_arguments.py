"""Functions that take only plain integers where models pass a size, as in `avg_pool2d(x, x.size(2))`.

PyTorch's parser would pin the size before dispatch sees the call.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from ...core.checks import branch
from ...runtime.patching import Patch
from ...tensor import decompositions
from ...torch_private import nn_builtins
from ..composites.shapes import Integer, one_hot
from ..composites.signals import istft
from ..engine.fake_tensor import FakeTensor
from ..engine.interception import handle_call
from ..engine.overrides import overload_named
from ..engine.symbols import term_of

Sizes: TypeAlias = Integer | Sequence[Integer]


def _past_the_parser(name: str, *args: object) -> Any:
    """Dispatch an operator by name, without PyTorch's argument parser and therefore without autograd."""
    return handle_call(None, overload_named(name), (FakeTensor,), args)


class _Pooling(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, name: str, input: Tensor, options: tuple[object, ...]) -> Any:
        result = _past_the_parser(name, input, *options)
        indices = () if isinstance(result, Tensor) else result[1:]
        ctx.name = name
        # The backward operator of adaptive pooling reads the sizes off its operands.
        ctx.options = () if name.startswith("adaptive") else options
        ctx.save_for_backward(input, *indices)
        ctx.mark_non_differentiable(*indices)
        ctx.set_materialize_grads(False)
        return result

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor | None, *_: Any) -> Any:
        input, *indices = ctx.saved_tensors
        if grad is None:
            return None, None, None
        return None, _past_the_parser(f"{ctx.name}_backward", grad, input, *ctx.options, *indices), None


def _pool_with_gradient(name: str, input: Tensor, *options: object) -> Tensor | tuple[Tensor, ...]:
    return _Pooling.apply(name, input, options)  # type: ignore[no-untyped-call,no-any-return]


def _listed(sizes: Sizes, count: int) -> list[object] | None:
    if isinstance(sizes, list | tuple):
        return list(sizes) or None
    return [sizes] * count


def _pool(
    name: str, count: int, input: Tensor, per_axis: dict[str, Sizes], *flags: bool | int | None
) -> tuple[Tensor, ...]:
    lists = {role: _listed(sizes, count) for role, sizes in per_axis.items()}
    return decompositions.pool(_pool_with_gradient, name, count, input, lists, *flags)


def _avg_pool(
    count: int,
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Any:
    if count == 1 and divisor_override is not None:
        return NotImplemented
    per_axis = dict(kernel_size=kernel_size, stride=() if stride is None else stride, padding=padding)
    (means,) = _pool("avg_pool{}d", count, input, per_axis, ceil_mode, count_include_pad, divisor_override)
    return means


def _max_pool_with_indices(
    count: int,
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes = (),
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
) -> tuple[Tensor, ...]:
    per_axis = dict(kernel_size=kernel_size, stride=stride, padding=padding, dilation=dilation)
    return _pool("max_pool{}d_with_indices", count, input, per_axis, ceil_mode)


def _max_pool(count: int, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    if not input.is_floating_point():
        return NotImplemented
    values, _ = _max_pool_with_indices(count, input, *args, **kwargs)
    return values


def _adaptive_max_pool(count: int, input: Tensor, output_size: Sizes) -> tuple[Tensor, ...]:
    return _pool("adaptive_max_pool{}d", count, input, {"output_size": output_size})


def _adaptive_avg_pool1d(input: Tensor, output_size: Sizes) -> Any:
    (length,) = output_size if isinstance(output_size, list | tuple) else (output_size,)
    return nn_builtins.adaptive_avg_pool2d(input.unsqueeze(-2), (1, length)).squeeze(-2)


def _diagonal(input: Tensor, offset: Integer = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    is_above = branch(term_of(offset >= 0), prefer=True)
    rest: Tensor = torch.ops.aten.slice(input, dim2 if is_above else dim1, offset if is_above else -offset)
    return rest.diagonal(0, dim1, dim2)


def _diag(input: Tensor, diagonal: Integer = 0) -> Any:
    return _diagonal(input, diagonal).clone() if input.ndim == 2 else NotImplemented


class _Unfolding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, *options: Integer) -> Tensor:
        ctx.options = list(input.shape), *options
        windows = _past_the_parser("unfold", input, *options)
        # Autograd must see that this is a view, or it would miss a write through it.
        return input.as_strided(windows.shape, windows.stride())

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _past_the_parser("unfold_backward", grad, *ctx.options), None, None, None


def _unfold(input: Tensor, dimension: int, size: Integer, step: Integer) -> Any:
    return _Unfolding.apply(input, dimension, size, step)  # type: ignore[no-untyped-call]


def _if_given_sizes(function: Callable[..., Any], original: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    """Use our `function` if a fake tensor comes with a symbolic integer argument, and otherwise PyTorch's."""
    given = [*args[1:], *options.values()]
    kinds = {type(part) for arg in given for part in (arg if isinstance(arg, list | tuple) else [arg])}
    is_ours = torch.SymInt in kinds and kinds.isdisjoint((float, torch.SymFloat)) and "out" not in options
    if is_ours and args and type(args[0]) is FakeTensor:
        result = function(*args, **options)
        if result is not NotImplemented:
            return result
    return original(*args, **options)


def _unless_autocast(function: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """Decline under the CPU's autocast, whose cast of the input dispatch past the parser would skip."""
    return NotImplemented if torch.is_autocast_enabled("cpu") else function(*args, **options)


def _replacements() -> Iterator[tuple[object, str, Callable[..., Any]]]:
    for count in 1, 2, 3:
        # Where `torch.nn.functional` looks up the functions that it wraps.
        builtins = torch if count == 1 else nn_builtins
        for owner, name, function in (
            (functional, "avg_pool{}d", _avg_pool),
            (torch, "max_pool{}d", _max_pool),
            (builtins, "max_pool{}d_with_indices", _max_pool_with_indices),
            (builtins, "adaptive_max_pool{}d", _adaptive_max_pool),
        ):
            pooling = partial(function, count)
            yield owner, name.format(count), partial(_unless_autocast, pooling) if count == 3 else pooling
    yield functional, "adaptive_avg_pool1d", _adaptive_avg_pool1d
    yield functional, "one_hot", one_hot
    yield torch, "istft", istft
    for namespace in torch, FakeTensor:
        yield namespace, "diagonal", _diagonal
        yield namespace, "diag", _diag
    yield FakeTensor, "unfold", _unfold


PATCHES = [Patch(owner, name, partial(_if_given_sizes, function)) for owner, name, function in _replacements()]
