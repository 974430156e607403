"""Overrides of PyTorch's composite operators.

Some composites ask for plain sizes in C++, as `F.interpolate` and `nn.LSTM` do. Ours are registered at the autograd
keys, where they cost other operators nothing. A `TorchFunctionMode` would slow every operator and be absent when a
checkpoint recomputes, and PyTorch's Python dispatcher is slower still and unrolls an LSTM over its length.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection
from contextlib import ExitStack
from functools import cache, partial
from typing import Any, NamedTuple, TypeVar

import torch

from ... import torch_private
from ...core.forms import require_storable
from ...core.tape import has_handle
from ...torch_private import AUTOGRAD_KEY, COMPOSITE_KEY, OpOverload, has_symbolic_sizes, kernels_of
from .conversion import traced_layout
from .symbols import SYMBOLIC_TYPES

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])


class _Composite(NamedTuple):
    function: Callable[..., Any]
    # It is used for any fake tensor, and not only for symbolic sizes.
    always: bool


_composites: dict[str, _Composite] = {}


def composite(*names: str, always: bool = False) -> Callable[[FunctionT], FunctionT]:
    """Override composite overloads when an argument is symbolic, or with `always` when one is fake.

    Return `NotImplemented` to decline.
    """

    def decorate(function: FunctionT) -> FunctionT:
        _composites.update(dict.fromkeys(filter(has_overload, names), _Composite(function, always)))
        return function

    return decorate


def overridden_names() -> Collection[str]:
    """Return the names of the overloads that `composite` overrides."""
    return _composites.keys()


def call_override(name: str, *args: Any, **kwargs: Any) -> Any:
    """Call the override of a composite, whatever the sizes of its arguments."""
    return _composites[name].function(*args, **kwargs)


def overload_named(name: str) -> OpOverload:
    """Look up ATen's overload with a name such as `add.Tensor` or `relu`."""
    packet, _, variant = name.partition(".")
    overload: OpOverload = getattr(getattr(torch.ops.aten, packet), variant or "default")
    return overload


def has_overload(name: str) -> bool:
    """Whether the installed release of PyTorch has the overload of that name."""
    try:
        overload_named(name)
    except AttributeError:
        return False
    return True


def is_composite(overload: OpOverload) -> bool:
    """Whether PyTorch writes it in terms of other operators, which autograd then sees instead."""
    return torch_private.has_kernel(overload.name(), COMPOSITE_KEY)


def decomposition(name: str, overload: OpOverload) -> Callable[..., Any]:
    """Make the operator above autograd: our override where that is needed, and otherwise PyTorch's own."""
    usual = partial(kernels_of(overload), COMPOSITE_KEY if is_composite(overload) else AUTOGRAD_KEY)
    ours = _composites.get(name)
    if ours is None:
        return usual
    applies = _is_fake if ours.always else _is_symbolic

    def decompose(*args: Any, **kwargs: Any) -> Any:
        if applies(args) or applies(tuple(kwargs.values())):
            result = ours.function(*args, **kwargs)
            if result is not NotImplemented:
                return result
        return usual(*args, **kwargs)

    return decompose


def computed_into(function: Callable[..., torch.Tensor], *args: Any, out: torch.Tensor, **kwargs: Any) -> torch.Tensor:
    """Call a composite, and write its result as its `out=` form does."""
    result = function(*args, **kwargs)
    require_storable(traced_layout(result), traced_layout(out), casts=False)
    return out.resize_(result.shape).copy_(result)


def register_composites(undo: ExitStack, *, always: bool) -> None:
    """Register the overrides with this value of `always` for the CPU, until `undo` is closed."""
    library = torch.library.Library("aten", "IMPL")
    undo.callback(torch_private.destroy_library, library)
    with warnings.catch_warnings():
        # PyTorch warns when a kernel is covered.
        warnings.simplefilter("ignore")
        for name, ours in _composites.items():
            if ours.always == always:
                torch_private.register_kernel(library, name, "AutogradCPU", _kernel_named(name))


@cache
def _kernel_named(name: str) -> Callable[..., Any]:
    return decomposition(name, overload_named(name))


def _is_symbolic(arg: object) -> bool:
    if isinstance(arg, torch.Tensor):
        return has_symbolic_sizes(arg)
    return any(map(_is_symbolic, arg)) if isinstance(arg, list | tuple) else isinstance(arg, SYMBOLIC_TYPES)


def _is_fake(arg: object) -> bool:
    return any(map(_is_fake, arg)) if isinstance(arg, list | tuple) else has_handle(arg)
