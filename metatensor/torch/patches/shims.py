"""What Python's builtins say about fake tensors and about PyTorch's symbolic numbers."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Mapping
from functools import partial
from types import BuiltinMethodType, CodeType, FrameType, FunctionType
from typing import Any

import numpy as np
import torch

from ...core.tape import has_handle
from ...core.trees import leaves, map_leaves
from ...runtime.bytecode_hooks import Hook, Hooks
from ...runtime.locations import USER, classify
from ...runtime.patching import Patch, true_caller
from ...runtime.redirection import Shims
from ...symbolic import Term
from ...symbolic.scope import current
from ..engine.fake_tensor import FakeTensor
from ..engine.symbols import SYMBOLIC_TYPES, TermNode, TorchNumber, term_of, to_torch
from ..sparse.tensor import SparseTensor
from .size_keys import StoredSize, keyed_state

_EAGER_TYPES: dict[type, type] = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}


class TorchShims(Shims):
    def to_term(self, item: object) -> object:
        term: object = term_of(item)
        return term

    def from_term(self, term: object) -> object:
        number: object = to_torch(term)
        return number

    def length(self, item: object) -> object | None:
        if isinstance(item, FakeTensor | SparseTensor):
            return item.shape[0] if item.ndim else None
        return to_torch(_numpy_shims().length(item)) if has_handle(item) else None

    def number(self, item: object, kind: type[int] | type[float]) -> object | None:
        if has_handle(item) and not isinstance(item, FakeTensor):
            number: object = to_torch(_numpy_shims().number(item, kind))
            return number
        if not isinstance(item, (FakeTensor, *SYMBOLIC_TYPES)) or (isinstance(item, FakeTensor) and item.is_complex()):
            return None
        term = term_of(item.item() if isinstance(item, FakeTensor) else item)
        number = to_torch(super().number(term, kind)) if isinstance(term, Term) else kind(term)
        return number

    def eager_type(self, item: object) -> type | None:
        if isinstance(item, FakeTensor | SparseTensor):
            return torch.nn.Parameter if isinstance(item, torch.nn.Parameter) else torch.Tensor
        return _numpy_shims().eager_type(item) if has_handle(item) else _EAGER_TYPES.get(_number_type(item))


def _number_type(item: object) -> type:
    return torch.SymInt if type(item) is StoredSize else type(item)


def _numpy_shims() -> Shims:
    """Return the shims for the arrays that `Tensor.numpy` gives."""
    from ...numpy.graph_builder import NumpyShims

    return NumpyShims()


def _with_symbolic_numel(callee: object) -> object:
    if (
        type(callee) is BuiltinMethodType
        and type(shape := callee.__self__) is torch.Size
        and callee.__name__ == "numel"
    ):
        return partial(math.prod, shape)
    return callee


# `torch.Size` is a compiled type, whose `numel` would pin every size in it.
SHAPE_METHODS = Hooks(callee=Hook(_with_symbolic_numel))


def _with_look_alikes(callee: Any) -> object:
    """Let `np.arange(n)` and its kin make the NumPy front end's arrays, where they are given a symbolic size."""
    name = getattr(callee, "__name__", None) if type(callee) in (BuiltinMethodType, FunctionType) else None
    if name not in NUMPY_CREATORS or callee is not getattr(np, name):
        return callee

    def create(*args: Any, **kwargs: Any) -> object:
        from ...numpy.array import FUNCTIONS

        if not any(isinstance(leaf, torch.SymInt) for leaf in leaves((args, kwargs))):
            return callee(*args, **kwargs)
        args, kwargs = map_leaves(
            term_of, (tuple(tuple(arg) if type(arg) is torch.Size else arg for arg in args), kwargs)
        )
        return FUNCTIONS[name](*args, **kwargs)

    return create


def may_create_arrays(code: CodeType, namespace: Mapping[str, object]) -> bool:
    """Whether the code names NumPy, and a function of it that makes an array. `namespace` holds its globals."""
    return not NUMPY_CREATORS.isdisjoint(code.co_names) and any(namespace.get(name) is np for name in code.co_names)


NUMPY_CREATORS = frozenset(["arange", "linspace", "zeros", "ones", "full", "eye", "tri", "hanning", "hamming"])
NUMPY_CALLS = Hooks(callee=Hook(_with_look_alikes))


def _revealed(number: TorchNumber, caller: FrameType) -> int | float | None:
    """Return the plain number, if the model's own code goes on to compute with its text or its hash."""
    term = term_of(number)
    return current().reveal(term, caller) if isinstance(term, Term) else term


def _formatting(original: object) -> Callable[..., str]:
    def text(number: TorchNumber, spec: str = "") -> str:
        """Show the formula in a message, such as f"{loss.item():.3f}"."""
        if not isinstance(number.node, TermNode):  # type: ignore[union-attr]
            # The ragged size of a jagged tensor.
            return repr(number.node)  # type: ignore[union-attr]
        plain = _revealed(number, sys._getframe(1))
        return repr(term_of(number)) if plain is None else format(plain, spec)

    return text


def _hashing(original: Callable[[Any], int]) -> Callable[[TorchNumber], int]:
    def hashed(number: TorchNumber) -> int:
        if not isinstance(number.node, TermNode) or not current().records:  # type: ignore[union-attr]
            return original(number)
        caller, state = true_caller(sys._getframe(1)), keyed_state()
        plain = _revealed(number, caller)
        if classify(caller) == USER:
            (state.refused_code if plain is None else state.pinning_code)[id(caller.f_code)] = caller.f_code
        return original(number) if plain is None else hash(plain)

    return hashed


PATCHES = [
    *[Patch.made_by(owner, name, _formatting) for owner in _EAGER_TYPES for name in ("__format__", "__repr__")],
    Patch.made_by(torch.SymInt, "__hash__", _hashing),
]
