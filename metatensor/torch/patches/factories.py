"""Functions that make tensors, and whose C++ would turn a symbolic size into a plain one."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from ... import torch_private
from ...core.registry import operator
from ...core.tape import has_handle
from ...runtime.patching import Patch
from ...tracing.dispatch import current
from ..engine import modelled_device
from ..engine.conversion import device_of
from ..engine.fake_tensor import ADAPTER, FakeTensor, wrap
from ..engine.symbols import SYMBOLIC_TYPES


def _has_symbols(data: object) -> bool:
    if isinstance(data, list | tuple):
        return any(map(_has_symbols, data))
    return isinstance(data, (*SYMBOLIC_TYPES, FakeTensor))


def _from_numpy(original: Callable[[Any], torch.Tensor], array: Any) -> torch.Tensor:
    """Convert an array. An argument of the model's is a fake tensor already, and `numpy()`'s shares its storage."""
    if isinstance(array, FakeTensor):
        return array
    return wrap(array._handle) if has_handle(array) else original(array)


def _device_in(options: dict[str, Any]) -> torch.device:
    return torch.get_default_device() if options.get("device") is None else torch.device(options["device"])


def _tensor(original: Callable[..., torch.Tensor], data: Any = None, *args: Any, **options: Any) -> torch.Tensor:
    """Call `torch.tensor`. A nest that holds symbolic numbers or fake tensors is built by operators."""
    if has_handle(data) and not isinstance(data, torch.Tensor):
        data = wrap(data._handle)
    if isinstance(data, np.ndarray | torch.Tensor) and (target := _device_in(options)).type == "cuda":
        # PyTorch would ask the driver to move an array or a tensor, though it does not for a list.
        options["device"] = modelled_device.carrier_of(device_of(target))
        if isinstance(data, np.ndarray):
            on_host = original(data, *args, **options | {"device": "cpu"})
            return on_host.detach().to(options["device"]).requires_grad_(on_host.requires_grad)
    if args or isinstance(data, torch.Tensor) or not _has_symbols(data):
        return original(data, *args, **options)
    dtype, device = options.get("dtype"), options.get("device")

    def build(item: Any) -> torch.Tensor:
        if isinstance(item, list | tuple):
            return torch.stack([build(part) for part in item])
        if isinstance(item, torch.Tensor):
            return item.detach().reshape(()).to(device="cpu" if device is None else device, dtype=dtype)
        return torch.full((), item, dtype=dtype, device=device)

    return build(data).requires_grad_(options.get("requires_grad", False))


def _asarray(original: Callable[..., torch.Tensor], obj: Any, **options: Any) -> torch.Tensor:
    if isinstance(obj, torch.UntypedStorage) and torch_private.RELEASE < (2, 13):
        # As safetensors calls it. These releases read an element by operators, which must be real.
        with torch_private.no_modes():
            return original(obj, **options)
    return _tensor(original, obj, **options) if isinstance(obj, np.ndarray | torch.Tensor) else original(obj, **options)


def _by_rule(name: str, parameters: str, original: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    """Dispatch the operator `name` directly if a size is symbolic. `parameters` names its positional ones."""
    remaining = parameters.split()[len(args) :]
    named = [parameter for parameter in remaining if parameter in options]
    given = [*args, *[options[parameter] for parameter in named]]
    is_usual = (
        options.keys() <= {*named, "dtype", "device", "requires_grad"}
        and named == remaining[: len(named)]
        and not any(isinstance(arg, torch.Tensor) for arg in given)
    )
    if not (is_usual and _has_symbols(given)):
        return original(*args, **options)
    device = _device_in(options)
    made = current().dispatch(operator(name), given, {"dtype": options.get("dtype"), "device": device}, ADAPTER)
    return made.requires_grad_(options.get("requires_grad", False))


def _replacement(owner: object, name: str, operator_name: str, parameters: str) -> Patch:
    return Patch(owner, name, partial(_by_rule, operator_name, parameters))


PATCHES = [
    Patch(torch, "from_numpy", _from_numpy),
    Patch(torch, "tensor", _tensor),
    Patch(torch, "as_tensor", _tensor),
    Patch(torch, "asarray", _asarray),
    _replacement(torch, "linspace", "linspace", "start end steps"),
    _replacement(torch, "logspace", "logspace", "start end steps base"),
    _replacement(torch, "tril_indices", "tril_indices", "row col offset"),
    _replacement(torch, "triu_indices", "triu_indices", "row col offset"),
    _replacement(torch.fft, "fftfreq", "fft_fftfreq", "n d"),
    _replacement(torch.fft, "rfftfreq", "fft_rfftfreq", "n d"),
    *[
        _replacement(torch, f"{kind}_window", f"{kind}_window.periodic", "window_length periodic")
        for kind in ("hann", "hamming", "bartlett", "blackman")
    ],
]
