"""Patches for the functions of `math` and PyTorch that would pin or refuse a symbolic number."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partialmethod
from typing import Any

import torch

from ...core.checks import branch
from ...runtime.patching import Patch
from ...symbolic import reals
from ..engine.fake_tensor import FakeTensor
from ..engine.symbols import SYMBOLIC_TYPES, TorchNumber, term_of, to_torch
from . import jagged


def _square_root(original: Callable[[TorchNumber], TorchNumber], number: TorchNumber) -> TorchNumber:
    if not isinstance(number, SYMBOLIC_TYPES):
        return original(number)
    root: TorchNumber = to_torch(reals.square_root(number.node.term))
    return root


def _logarithm(original: Callable[..., TorchNumber], number: TorchNumber, *base: float) -> TorchNumber:
    if not isinstance(number, torch.SymInt | torch.SymFloat):
        return original(number, *base)
    natural: float = to_torch(reals.logarithm(number.node.term))
    return natural / math.log(*base) if base else natural


def _binary_logarithm(original: Callable[..., TorchNumber], number: TorchNumber) -> TorchNumber:
    if not isinstance(number, torch.SymInt | torch.SymFloat):
        return original(number)
    binary: TorchNumber = to_torch(reals.logarithm(number.node.term, "log2"))
    return binary


def _attention(original: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> torch.Tensor:
    """Call attention. `is_causal=length > 1 and ...` may be a SymBool, which PyTorch's parser refuses."""
    if isinstance(kwargs.get("is_causal"), torch.SymBool):
        kwargs["is_causal"] = bool(kwargs["is_causal"])
    if getattr(args[0] if args else kwargs.get("query"), "is_nested", False):
        return jagged.attention(original, *args, **kwargs)
    # PyTorch gives zeros for an empty operand whatever the other shapes are, but only if it is known to be empty.
    for operand in [*args[:3], *map(kwargs.get, ("query", "key", "value"))]:
        if isinstance(operand, FakeTensor):
            branch(term_of(operand.numel() == 0), prefer=False)
    return original(*args, **kwargs)


def _divmod(number: int, divisor: int) -> tuple[int, int]:
    return number // divisor, number % divisor


def _from_math(number: TorchNumber, name: str) -> Any:
    return getattr(math, name)(number)


PATCHES = [
    Patch(math, "sqrt", _square_root),
    Patch(math, "log", _logarithm),
    Patch(math, "log2", _binary_logarithm),
    Patch(torch.nn.functional, "scaled_dot_product_attention", _attention),
    Patch.fixed(torch.SymInt, "__divmod__", _divmod),
    # NumPy's functions call a method of their own name on an object that they do not know.
    *[
        Patch.fixed(owner, name, partialmethod(_from_math, name))
        for owner in (torch.SymInt, torch.SymFloat)
        for name in ("sqrt", "exp", "log", "log2", "log10")
    ],
]
