"""CUDA without a GPU: the device that PyTorch's C++ sees instead, and the kernels that CUDA would run.

C++ sees a modelled GPU as the meta device with an index, while the layout keeps the true device. The CPU would not do
as this carrier, since a transfer to it is no operator at all, and a backward pass fails on `PrivateUse1`.

Composites that CUDA takes apart in its own way therefore have overrides at the meta device's autograd key, and other
tensors pass through them unchanged. `hardware` makes each choice of kernel; this module carries it out.
"""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ... import torch_private
from ...core.devices import Device
from ...hardware import fusion
from ...runtime.errors import UnsupportedOpError, own_work
from ...torch_private import AUTOGRAD_KEY, OpOverloadPacket, kernels_of
from .autocast import POLICIES, call_with_autocast
from .conversion import dtype_of, is_on_modelled_gpu, traced_layout
from .overrides import call_override, decomposition, has_overload, overload_named, overridden_names
from .trace_state import trace_state

aten = torch.ops.aten
_installing = threading.Lock()
# Holds the overrides once they are registered. They stay, because fake tensors outlive their block.
_library: torch.library.Library | None = None


def carrier_of(device: Device) -> torch.device:
    """The device that PyTorch's C++ sees for one of ours. The first GPU that is asked for installs the overrides."""
    if device.type in ("cpu", "meta"):
        return torch.device(device)
    if device.type != "cuda":
        raise UnsupportedOpError(f"PyTorch code can be traced for cpu and cuda, not for {device.type}")
    if (machine := trace_state().machine) is not None:
        machine.require_gpu(device)
    _install()
    return torch.device("meta", device.index or 0)


def on_cuda(name: str, otherwise: Callable[..., Any]) -> Callable[..., Any]:
    """The operator `name` as it runs on a modelled GPU, and `otherwise` for other tensors."""
    fused, has_policy = FUSED_KERNELS.get(name), name in POLICIES
    if fused is None and not has_policy:
        return otherwise

    def after_casts(*args: Any, **kwargs: Any) -> Any:
        if fused is not None and is_on_modelled_gpu(args[0]):
            result = fused(*args, **kwargs)
            if result is not None:
                return result
        return otherwise(*args, **kwargs)

    def run(*args: Any, **kwargs: Any) -> Any:
        if has_policy and torch.is_autocast_enabled("cuda"):
            return call_with_autocast(name, after_casts, args, kwargs)
        return after_casts(*args, **kwargs)

    return run


def _install() -> None:
    global _library
    if _library is not None:
        return
    with _installing, warnings.catch_warnings(), own_work():
        if _library is not None:
            return
        # PyTorch warns when a kernel is covered.
        warnings.simplefilter("ignore")
        library = torch.library.Library("aten", "IMPL")
        for name in filter(has_overload, {*POLICIES, *FUSED_KERNELS, *overridden_names()}):
            usual = decomposition(name, overload_named(name))
            torch_private.register_kernel(library, name, "AutogradMeta", on_cuda(name, usual))
        _library = library


def _dropout(input: Tensor, p: float, train: bool) -> Tensor | None:
    if not fusion.fuses_dropout(p, train):
        return None
    # Each fused kernel returns its result first, and then what its backward pass needs.
    result: Tensor = aten.native_dropout(input, p, train)[0]
    return result


def _rms_norm(
    input: Tensor, shape: Sequence[int | torch.SymInt], weight: Tensor | None = None, eps: float | None = None
) -> Tensor | None:
    if not fusion.fuses_rms_norm(traced_layout(input), None if weight is None else traced_layout(weight)):
        return None
    # The meta device has no kernel for this operator, so a plain call would take it apart.
    fused = partial(kernels_of(torch_private.fused_rms_norm), AUTOGRAD_KEY)
    result: Tensor = fused(input, [int(size) for size in shape], weight, eps)[0]
    return result


def _softmax(kernel: OpOverloadPacket, input: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor | None:
    if not fusion.fuses_softmax_cast(traced_layout(input), None if dtype is None else dtype_of(dtype)):
        return None
    result: Tensor = kernel(input, dim, half_to_float=True)
    return result


# Each returns None where CUDA takes the composite apart as the CPU does. `cuda/attention.py` adds its own.
FUSED_KERNELS: dict[str, Callable[..., Tensor | None]] = {
    "dropout": _dropout,
    "rms_norm": _rms_norm,
    "softmax.int": partial(_softmax, torch_private.softmax_kernel),
    "log_softmax.int": partial(_softmax, torch_private.log_softmax_kernel),
    # cuDNN runs a whole sequence at once, where the CPU loops over a plain number of steps.
    **{name: partial(call_override, name) for name in ("gru.input", "rnn_tanh.input", "rnn_relu.input")},
}
