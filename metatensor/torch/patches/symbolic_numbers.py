"""Patches for the functions of `math` and PyTorch that would pin or refuse a symbolic number."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial, partialmethod
from typing import Any

import torch

from ... import torch_private
from ...core.checks import branch
from ...runtime.patching import Patch
from ...symbolic.math_functions import MATH_FUNCTIONS
from ..engine.fake_tensor import FakeTensor
from ..engine.symbols import TermNode, TorchNumber, term_of, to_torch
from . import jagged


def _with_formula(name: str, original: Callable[..., TorchNumber], /, *args: Any) -> Any:
    """Call a function of `math`. A patch spares the trace that `runtime.math_calls` takes to find the call."""
    if not args or not isinstance(args[0], torch.SymInt | torch.SymFloat):
        return original(*args)
    return to_torch(MATH_FUNCTIONS[name](*map(term_of, args)))


def _attention(original: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> torch.Tensor:
    """Call attention. `is_causal=length > 1 and ...` may be a SymBool, which PyTorch's parser refuses."""
    if isinstance(kwargs.get("is_causal"), torch.SymBool):
        kwargs["is_causal"] = bool(kwargs["is_causal"])
    if getattr(args[0] if args else kwargs.get("query"), "is_nested", False):
        return jagged.attention(original, *args, **kwargs)
    # PyTorch gives zeros for an empty operand whatever the other shapes are, but only if it is known to be empty.
    for operand in [*args[:3], *map(kwargs.get, ("query", "key", "value"))]:
        if isinstance(operand, FakeTensor):
            branch(operand._handle.value.layout.numel == 0, prefer=False)
    return original(*args, **kwargs)


def _unwrapping_constants(original: Callable[[Any], object]) -> Callable[[Any], object]:
    """Give a plain number where sizes cancel, as in `(n + 5) - n`."""
    return lambda node: node.term if type(node) is TermNode and node.is_constant() else original(node)


def _divmod(number: int, divisor: int) -> tuple[int, int]:
    return number // divisor, number % divisor


def _from_math(number: TorchNumber, name: str) -> Any:
    return getattr(math, name)(number)


PATCHES = [
    *[Patch(math, name, partial(_with_formula, name)) for name in ("sqrt", "log", "log2", "log10")],
    Patch(torch.nn.functional, "scaled_dot_product_attention", _attention),
    *[Patch.made_by(*location, _unwrapping_constants) for location in torch_private.NODE_WRAPPERS],
    Patch.fixed(torch.SymInt, "__divmod__", _divmod),
    Patch.fixed(torch.SymInt, "__invert__", lambda number: -1 - number),
    Patch.fixed(torch.SymInt, "bit_length", lambda number: to_torch(term_of(number).bit_length())),
    # NumPy's functions call a method of their own name on an object that they do not know.
    *[
        Patch.fixed(owner, name, partialmethod(_from_math, name))
        for owner in (torch.SymInt, torch.SymFloat)
        for name in ("sqrt", "exp", "log", "log2", "log10")
    ],
]
