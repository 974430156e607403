"""The front ends by name, and the choice of one for a function. A library is loaded only when its front end is."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from ..core.tape import has_handle
from ..core.trees import leaves, map_leaves
from ..graph.structure import instances
from ..symbolic import SpecError
from ..symbolic.from_sympy import is_sympy, size_from_sympy
from ..tracing.frontend import Frontend, marked_frontend

# The options of a command list the front ends, and `--help` should not wait for what traces.
if TYPE_CHECKING:
    from ..tracing.builder import ResultCheck
    from ..tracing.target import TraceTarget


def _meta() -> Frontend:
    from ..tensor.graph_builder import FRONTEND

    return FRONTEND


def _torch() -> Frontend:
    from ..torch.trace.graph_builder import FRONTEND

    return FRONTEND


def _numpy() -> Frontend:
    from ..numpy.graph_builder import FRONTEND

    return FRONTEND


# By the name that `--frontend` takes, which for a library's front end is that of its package.
FRONTENDS: dict[str, Callable[[], Frontend]] = {"meta": _meta, "torch": _torch, "numpy": _numpy}


def choose_frontend(function: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Frontend:
    """Choose the front end that the function is marked for, else PyTorch's if its objects take part, else ours."""
    if (marked := marked_frontend(function)) is not None:
        return marked
    torch = sys.modules.get("torch")
    everything = (function, getattr(function, "__self__", None), args, kwargs)
    if torch is None:
        return _meta()
    is_torchscript = isinstance(function, torch.ScriptFunction | torch.ScriptMethod)
    return _torch() if is_torchscript or instances((torch.nn.Module, torch.Tensor), everything) else _meta()


def trace_target(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    check_result: ResultCheck | None = None,
) -> TraceTarget:
    """The call with its front end, in the modes that are in force now."""
    from ..tracing.target import TraceTarget

    if not callable(function):
        raise SpecError(f"only a function or a module can be traced, not a {type(function).__name__}")
    args, kwargs = _with_sizes_for_sympy((args, kwargs))
    frontend = choose_frontend(function, args, kwargs)
    return TraceTarget(function, args, kwargs, frontend, frontend.capture_modes(), check_result)


def _with_sizes_for_sympy(arguments: Any) -> Any:
    """Convert sympy expressions in integers or in the inputs' sizes to sizes. Other arguments pass through."""
    given = leaves(arguments)
    if not any(map(is_sympy, given)):
        return arguments
    names = {symbol.name for leaf in given if has_handle(leaf) for symbol in leaf._handle.value.layout.symbols}

    def converted(leaf: Any) -> Any:
        if is_sympy(leaf) and leaf.free_symbols and (leaf.is_integer or set(map(str, leaf.free_symbols)) <= names):
            with suppress(SpecError):
                return size_from_sympy(leaf)
        return leaf

    return map_leaves(converted, arguments)
