"""A TorchScript module as an ordinary one, which a trace can copy."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cache
from types import FunctionType, MethodType
from typing import Any

import torch

from ... import torch_private
from ...runtime.patching import Patch
from ...torch_private import BUFFER_TABLE, CHILD_TABLE, HOOK_TABLES, PARAMETER_TABLE
from ..engine.fake_tensor import FakeTensor, constant
from .interpreter import Interpreted, moved, signature_of

# Where `check_trace` stands among the arguments of `torch.jit.trace`.
_CHECK_POSITION = 3


def _load(original: Callable[..., Any], /, f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
    """Replace `torch.jit.load`. Return an ordinary module, whose weights can move to a modelled GPU."""
    device = None if map_location is None else torch.device(map_location)
    # The file's reader fills real storages.
    with torch_private.no_modes():
        module = _without_torchscript(original(f, "cpu", *args, **kwargs), device)
    # A real parameter could not move: its data cannot be replaced by a fake tensor's.
    for layer in module.modules():
        for name, weight in list(layer.named_parameters(recurse=False)):
            if not isinstance(weight, FakeTensor):
                layer.register_parameter(name, torch.nn.Parameter(constant(weight).detach(), weight.requires_grad))
    return module if device is None else module.to(device)


def _without_torchscript(module: torch.nn.Module, device: torch.device | None) -> torch.nn.Module:
    """Replace each `ScriptModule` in a model by an ordinary one, so that the model can take fake weights.

    `device` is where `torch.jit.load` would put the tensors that `Module.to` does not reach.
    """
    if isinstance(module, torch.jit.ScriptModule):
        module = as_ordinary_module(module, device)
        for name, weight in list(module.named_parameters(recurse=False)):
            # A loaded module has plain tensors here.
            if not isinstance(weight, torch.nn.Parameter):
                module.register_parameter(name, torch.nn.Parameter(weight, weight.requires_grad))
    children = vars(module)[CHILD_TABLE]
    children.update(
        {name: _without_torchscript(child, device) for name, child in children.items() if child is not None}
    )
    return module


@torch_private.uncompiled.register(torch.jit.ScriptModule)
def as_ordinary_module(scripted: torch.jit.ScriptModule, device: torch.device | None = None) -> torch.nn.Module:
    """Make a module with the same weights and children, whose methods are interpreted.

    A `ScriptModule` keeps its state in C++, where a trace could neither replace the weights nor put back a change.
    """
    native = torch_private.native_module(scripted)

    def attribute(module: torch.nn.Module, name: str) -> Any:
        is_listed = any(name in vars(module)[table] for table in (PARAMETER_TABLE, BUFFER_TABLE, CHILD_TABLE))
        if is_listed or not (native.hasattr(name) or name in vars(scripted)):
            return torch.nn.Module.__getattr__(module, name)
        return vars(module).setdefault(name, moved(getattr(scripted, name), device))

    methods = {
        name: interpreted_function(method, device) for name, method in torch_private.script_methods(native).items()
    }
    members = {**_python_methods(scripted), **methods, "__getattr__": attribute}
    module: torch.nn.Module = type(scripted.original_name, (torch.nn.Module,), members)()
    # A frozen module has no such attribute.
    module.training = native.hasattr("training") and scripted.training
    for table in PARAMETER_TABLE, BUFFER_TABLE, CHILD_TABLE, *HOOK_TABLES:
        vars(module)[table].update(getattr(scripted, table).items())
    return module


def interpreted_function(method: Any, device: torch.device | None = None) -> Callable[..., Any]:
    """Make a Python function, with the same signature, of a script method or function."""
    # Most methods of submodules are inlined and never called, so the graph is read at the first call.
    interpreted = cache(lambda: Interpreted(method, device))

    def call(*args: Any, **kwargs: Any) -> Any:
        return interpreted()(*args, **kwargs)

    call.__signature__ = signature_of(method)  # type: ignore[attr-defined]
    return call


def _python_methods(scripted: torch.jit.ScriptModule) -> dict[str, Any]:
    """Those that were not compiled: of a subclass of `ScriptModule`, of a container, or marked `torch.jit.ignore`."""
    own_classes = [cls for cls in reversed(type(scripted).__mro__) if not cls.__module__.startswith("torch.")]
    methods: dict[str, Any] = {
        name: item for cls in own_classes for name, item in vars(cls).items() if isinstance(item, FunctionType)
    }
    methods |= {name: item.__func__ for name, item in vars(scripted).items() if isinstance(item, MethodType)}
    return {name: method for name, method in methods.items() if name not in ("__init__", "__dir__")}


def _trace(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Replace `torch.jit.trace`, which would compare values that fake tensors do not have."""
    return (
        original(*args, **kwargs) if len(args) > _CHECK_POSITION else original(*args, **kwargs | {"check_trace": False})
    )


class NativeTable:
    """A `ScriptModule`'s parameters or buffers, with the `update` that PyTorch's own view of them lacks."""

    def __init__(self, table: Any) -> None:
        self._table, self.items = table, table.items

    def update(self, tensors: Mapping[str, torch.Tensor]) -> None:
        for name, tensor in tensors.items():
            self._table[name] = tensor


PATCHES = [Patch(torch.jit, "load", _load), Patch(torch.jit, "trace", _trace), Patch(torch.jit, "trace_module", _trace)]
