"""Sparing our dispatch mode the search for a rule of `torch.library.register_torch_dispatch`.

PyTorch searches in Python before each operator, and parses each operator's schema once for it. That is a twentieth of a
trace, and nobody registers a rule for our mode.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from types import FunctionType
from typing import Any

from ...torch_private import OpOverload, find_dispatch_rule
from .interception import Interception


def _find_unless_ours(overload: OpOverload, handler: type, ours: type, find: Callable[..., Any]) -> Any:
    """This code runs with PyTorch's globals, so it names none."""
    return None if handler is ours else find(overload, handler)


def skip_rule_search(undo: ExitStack) -> None:
    """Skip the search until `undo` closes. C++ holds on to the function, so its code is replaced, and not its name."""
    function = find_dispatch_rule
    if not isinstance(function, FunctionType) or function.__closure__ or function.__defaults__:
        return
    undo.callback(setattr, function, "__defaults__", None)
    undo.callback(setattr, function, "__code__", function.__code__)
    # In this order, another thread finds a function that works at any moment.
    function.__defaults__ = Interception, FunctionType(function.__code__, function.__globals__)
    function.__code__ = _find_unless_ours.__code__
