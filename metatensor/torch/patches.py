"""PyTorch's Python functions that would ask for a real GPU or a real number. Outside a trace they act as ever."""

from __future__ import annotations

import importlib
import math
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partialmethod, wraps
from typing import Any

import torch

from ..core.dispatch import current
from ..symbolic import reals
from . import factories, packing, runtime, size_arguments
from .fake_tensor import FakeTensor
from .symbols import SYMBOLIC_TYPES, to_torch

_OPTIMIZERS: Any = importlib.import_module("torch.optim.optimizer")
_SCRIPT: Any = importlib.import_module("torch.jit._builtins")
_FOREACH: Any = importlib.import_module("torch.utils._foreach_utils")


def _clear_autocast_cache(original: Callable[[], None]) -> None:
    current().autocast_cache.clear()
    original()


def _square_root(original: Callable[[Any], float], number: Any) -> Any:
    return to_torch(reals.square_root(number.node.term)) if isinstance(number, SYMBOLIC_TYPES) else original(number)


def _logarithm(original: Callable[..., float], number: Any, *base: Any) -> Any:
    if not isinstance(number, torch.SymInt | torch.SymFloat):
        return original(number, *base)
    natural = to_torch(reals.logarithm(number.node.term))
    return natural / math.log(*base) if base else natural


def _divmod(number: Any, divisor: Any) -> tuple[Any, Any]:
    return number // divisor, number % divisor


def _from_math(number: Any, name: str) -> Any:
    return getattr(math, name)(number)


def _attention(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """`is_causal=length > 1 and ...` may be a SymBool, which PyTorch's parser refuses."""
    if isinstance(kwargs.get("is_causal"), torch.SymBool):
        kwargs["is_causal"] = bool(kwargs["is_causal"])
    return original(*args, **kwargs)


_REPLACEMENTS: list[tuple[Any, str, Callable[..., Any]]] = [
    (importlib.import_module("torch.cuda.amp.common"), "amp_definitely_not_available", lambda original: False),
    (torch, "clear_autocast_cache", _clear_autocast_cache),
    (math, "sqrt", _square_root),
    (math, "log", _logarithm),
    # For the model's log messages, such as f"{loss.item():.3f}".
    (torch.SymInt, "__format__", lambda original, number, spec: str(number)),
    (torch.SymFloat, "__format__", lambda original, number, spec: str(number)),
    (torch.nn.functional, "scaled_dot_product_attention", _attention),
    *runtime.REPLACEMENTS,
    *factories.REPLACEMENTS,
    *packing.REPLACEMENTS,
    *size_arguments.REPLACEMENTS,
]


@cache
def _while_faking(original: Callable[..., Any], replacement: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def either(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs) if current().decider.records else original(*args, **kwargs)

    if (builtin := _SCRIPT._find_builtin(original)) is not None:
        # A library that is imported meanwhile may compile a function that calls it.
        _SCRIPT._register_builtin(either, builtin)
    return either


def _before_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if current().on_optimizer is not None:
        current().on_optimizer(optimizer)  # type: ignore[misc]


def _correct_dynamo() -> None:
    """Dynamo lists functions by identity when it is imported, as the first optimizer does. It may have found ours."""
    rules, calls = (sys.modules.get(f"torch._dynamo.{name}") for name in ("trace_rules", "variables.torch"))
    tables = [getattr(calls, name, {}) for name in ("constant_fold_functions", "constant_fold_functions_need_guards")]
    if (rule_map := getattr(rules, "get_torch_obj_rule_map", None)) and rule_map.cache_info().currsize:
        tables.append(rule_map())
    for owner, name, _ in _REPLACEMENTS:
        ours = getattr(owner, name)
        for table in tables:
            if ours in table and hasattr(ours, "__wrapped__"):
                table.setdefault(ours.__wrapped__, table[ours])


def install(undo: ExitStack) -> None:
    for owner, name, replacement in _REPLACEMENTS:
        original = getattr(owner, name)
        undo.callback(setattr, owner, name, original)
        setattr(owner, name, _while_faking(original, replacement))
    undo.callback(_correct_dynamo)
    for owner in torch.SymInt, torch.SymFloat:
        # NumPy's functions call a method of their own name on an object that they do not know.
        for name in "sqrt", "exp", "log", "log2", "log10":
            undo.callback(delattr, owner, name)
            setattr(owner, name, partialmethod(_from_math, name))
    undo.callback(delattr, torch.SymInt, "__divmod__")
    torch.SymInt.__divmod__ = _divmod  # type: ignore[operator]
    if "torch._dynamo" in sys.modules:
        # Under a dispatch mode, Dynamo would give up on a compiled function for good.
        undo.enter_context(torch.compiler.set_stance("force_eager"))
    undo.callback(_OPTIMIZERS.register_optimizer_step_pre_hook(_before_step).remove)


# Optimizers and gradient clipping take their list operators only for these types.
for _owner in _OPTIMIZERS, _FOREACH:
    _owner._foreach_supported_types.append(FakeTensor)
# PyTorch lists its functions on first use, and must not find ours in their place then.
importlib.import_module("torch.utils._device")._device_constructors()
for _owner, _name, _replacement in _REPLACEMENTS:
    _while_faking(getattr(_owner, _name), _replacement)
