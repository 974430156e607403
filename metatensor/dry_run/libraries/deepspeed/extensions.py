"""Stand-ins for the extensions that DeepSpeed compiles on first use. Those of its optimizers allocate nothing."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import Context
from typing import Any

import torch

from ....core.trees import leaves
from ....runtime.patching import answer_with, replace
from ....symbolic import UndecidedError
from ...hooks import when_imported

_NO_NVME = "DeepSpeed's compiled code for NVMe and for locked memory is not modelled, but offloading to the CPU is"


def install() -> None:
    when_imported("deepspeed.ops.op_builder.builder", _patch_builders)
    # On the CPU it would compile collectives over shared memory, which only inference uses.
    when_imported("deepspeed.comm.torch", lambda module: answer_with(module, "build_shm_op", None))


def _patch_builders(module: Any) -> None:
    replace(module.OpBuilder, "load", _load)
    # Earlier releases cannot be imported beside a GPU without nvcc.
    replace(module, "installed_cuda_version", _version_of_cuda)


def _version_of_cuda(original: object, *_: object, **__: object) -> tuple[int, ...]:
    return tuple(map(int, (torch.version.cuda or "0.0").split(".")[:2]))


def _load(original: object, builder: Any, *_: object, **__: object) -> _Extension:
    if builder.NAME in ("async_io", "gds", "pin_memory"):
        # DeepSpeed also tries these for faster checkpoints and does without, so no trace may take note of the refusal.
        raise Context().run(UndecidedError, _NO_NVME)
    if builder.NAME not in _FUNCTIONS:
        raise UndecidedError(f"DeepSpeed's compiled extension {builder.NAME} is not modelled")
    return _Extension(builder.NAME)


class _Extension:
    """What takes the place of a compiled module."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, name: str) -> Callable[..., object]:
        if name.startswith("_"):
            raise AttributeError(name)
        if name not in _FUNCTIONS[self._name]:
            raise UndecidedError(f"{name} of DeepSpeed's compiled extension {self._name} is not modelled")
        return _FUNCTIONS[self._name][name]


def _update(*arguments: object) -> None:
    """Read and write each tensor once and in place, as an optimizer's kernel does."""
    with torch.no_grad():
        for tensor in leaves(list(arguments)):
            if isinstance(tensor, torch.Tensor) and tensor.is_floating_point():
                tensor.neg_()


def _on_host(optimizer: str) -> dict[str, Callable[..., object]]:
    """The functions that each of the optimizers for the CPU has."""
    bookkeeping = dict.fromkeys([f"create_{optimizer}", f"destroy_{optimizer}"], lambda *_: 0)
    return bookkeeping | {f"{optimizer}_update": _update}


# By the name of the extension.
_FUNCTIONS: dict[str, dict[str, Callable[..., object]]] = {
    "fused_adam": {"multi_tensor_adam": _update},
    "fused_lion": {"multi_tensor_lion": _update},
    "cpu_lion": _on_host("lion"),
    "cpu_adagrad": _on_host("adagrad"),
    "cpu_adam": {
        **_on_host("adam"),
        "adam_update_scaled": _update,
        "adam_grad_scale_supported": lambda: True,
        # Only some processors can write the weights in bfloat16 as they go. The others' way needs more of the card.
        "adam_copy_supported": lambda: False,
    },
}
