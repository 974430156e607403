"""Putting our composites in the place of PyTorch's while symbolic sizes are about."""

from __future__ import annotations

import importlib
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch._ops import OpOverload

from .symbols import SYMBOLIC_TYPES

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])
COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd

_composites: dict[str, Callable[..., Any]] = {}
_installing = threading.Lock()
_libraries: list[torch.library.Library] = []
_users = 0


def composite(*names: str) -> Callable[[FunctionT], FunctionT]:
    """Stand in for composite overloads when an argument is symbolic. Return `NotImplemented` to decline."""

    def decorate(function: FunctionT) -> FunctionT:
        _composites.update(dict.fromkeys(names, function))
        return function

    return decorate


def _is_symbolic(arg: Any) -> bool:
    if isinstance(arg, torch.Tensor):
        return arg._has_symbolic_sizes_strides
    return any(map(_is_symbolic, arg)) if isinstance(arg, list | tuple) else isinstance(arg, SYMBOLIC_TYPES)


def decomposition(name: str, overload: OpOverload) -> Callable[..., Any]:
    """The composite as ours where that is needed, and as PyTorch's for all other tensors, real ones included."""

    def decompose(*args: Any, **kwargs: Any) -> Any:
        ours = _composites.get(name)
        if ours is not None and (_is_symbolic(args) or _is_symbolic(tuple(kwargs.values()))):
            result = ours(*args, **kwargs)
            if result is not NotImplemented:
                return result
        return overload._op_dk(COMPOSITE, *args, **kwargs)

    return decompose


@contextmanager
def overridden() -> Iterator[None]:
    """The dispatcher is global, so the first user in any thread installs and the last one removes."""
    global _users
    with _installing:
        _users += 1
    try:
        with _installing:
            if not _libraries:
                _install()
        yield
    finally:
        with _installing:
            _users -= 1
            while not _users and _libraries:
                _libraries.pop()._destroy()


def _install() -> None:
    importlib.import_module("metatensor.torch.composites")
    _libraries.append(library := torch.library.Library("aten", "IMPL"))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name in _composites:
            packet, _, variant = name.partition(".")
            overload = getattr(getattr(torch.ops.aten, packet), variant or "default")
            library.m.impl(name, "AutogradCPU", decomposition(name, overload), False)  # type: ignore[union-attr]
