"""Bare numbers as devices, as in `model.to(0)`, and `pin_memory=True`. PyTorch's C++ would ask a real driver."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ... import torch_private
from ...runtime.patching import replace
from ...torch.engine.trace_state import trace_state
from .methods import marked_as_pinned

_RealDevice = torch.device
_FROM_DATA = ("tensor", "as_tensor", "asarray")
_FACTORIES = (
    *_FROM_DATA,
    *("scalar_tensor", "arange", "linspace", "logspace", "eye", "randperm", "normal"),
    *(
        f"{name}{like}"
        for name in ("empty", "zeros", "ones", "full", "rand", "randn", "randint")
        for like in ("", "_like")
    ),
)
_METHODS = ("new_empty", "new_zeros", "new_ones", "new_full", "new_tensor")


def _named(device: object) -> Any:
    return _RealDevice("cuda", device) if type(device) is int else device


class _DeviceType(type):
    """The type of what takes the place of `torch.device`, which is written in C and cannot be patched."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return _RealDevice(*map(_named, args[:1]), *args[1:], **kwargs)

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, _RealDevice)

    # PyTorch looks annotations up in tables that it made with the real class.
    def __eq__(cls, other: object) -> bool:
        return other is cls or other is _RealDevice

    def __hash__(cls) -> int:
        return hash(_RealDevice)


def _with_named_device(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if "device" in kwargs:
        kwargs["device"] = _named(kwargs["device"])
    if kwargs.pop("pin_memory", False):
        return marked_as_pinned(original(*args, **kwargs))
    return original(*args, **kwargs)


def _on_current_gpu(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Make a tensor from data. For that, PyTorch's C++ would take "cuda" to be the first GPU."""
    stays = "device" not in kwargs and args and isinstance(args[0], torch.Tensor)
    if not stays and (machine := trace_state().machine) is not None and machine.current_gpu:
        device = torch.empty(0, device=kwargs.get("device")).device
        if device.type == "cuda":
            kwargs["device"] = device
    return original(*args, **kwargs)


def _parse_to(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return _with_named_device(original, *map(_named, args[:1]), *args[1:], **kwargs)


def install() -> None:
    vars(torch)["device"] = _DeviceType("device", (), {"__module__": "torch"})
    for name in _FACTORIES:
        builtin = torch_private.find_script_builtin(getattr(torch, name))
        if name in _FROM_DATA:
            replace(torch, name, _on_current_gpu)
        replace(torch, name, _with_named_device)
        if builtin is not None:
            torch_private.register_script_builtin(getattr(torch, name), builtin)
    replace(torch.Tensor, "new_tensor", _on_current_gpu)
    for name in _METHODS:
        replace(torch.Tensor, name, _with_named_device)
    replace(*torch_private.PARSE_TO, _parse_to)
