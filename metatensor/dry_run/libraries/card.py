"""What a script and all its libraries see of the GPU, beyond what any trace shows them."""

from __future__ import annotations

import shlex
import subprocess
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.backends import cudnn
from torch.nn.parallel import comm

from ... import torch_private
from ...hardware.cards import current_card
from ...runtime.patching import answer_with, replace
from ...symbolic import UndecidedError
from ...torch.trace.card_on_import import set_default_type
from ...tracing.dispatch import current
from ..hooks import when_imported
from ..tensors import device_numbers
from ..tensors.generators import Generator
from ..tensors.usage import Usage

_CUDA_VERSION, _CUDNN_VERSION, _NCCL_VERSION = "12.8", 91000, (2, 27, 5)
_SET_SEEDS = ("set_rng_state", "set_rng_state_all", "manual_seed", "manual_seed_all", "seed", "seed_all")
_LEGACY_TYPES = ("Float", "Double", "Half", "BFloat16", "Long", "Int", "Short", "Char", "Byte", "Bool")
# The functions of `torch.accelerator` with their names in `torch.cuda`.
_AS_IN_CUDA = {
    **{"device_count": "device_count", "device_index": "device"},
    **dict.fromkeys(("current_device_index", "current_device_idx"), "current_device"),
    **dict.fromkeys(("set_device_index", "set_device_idx"), "set_device"),
}


def use_real_generators() -> None:
    """The data pipeline draws for real, so seeds and saved states must reach the host's generator."""
    torch.random.default_generator = torch.default_generator  # type: ignore[attr-defined]
    with torch_private.no_modes():
        state = torch.zeros(16, dtype=torch.uint8)
    answers = {"get_rng_state": state, "get_rng_state_all": [state], "initial_seed": 0, **dict.fromkeys(_SET_SEEDS)}
    for name, answer in answers.items():
        answer_with(torch.cuda, name, answer)
        answer_with(torch.cuda.random, name, answer)


def hide_card() -> None:
    """A machine without a GPU, whatever this one has."""
    answer_with(torch.backends.mps, "is_available", False)
    answer_with(torch.accelerator, "current_accelerator", None)


def show_card(usage: Usage) -> None:
    """A machine with cards. `torch/cuda/runtime.py` answers for those; this adds what only a whole process is told."""
    torch.version.cuda = torch.version.cuda or _CUDA_VERSION
    answer_with(torch.backends.cuda, "is_built", True)
    answer_with(torch.backends.mps, "is_available", False)
    answer_with(cudnn, "version", _CUDNN_VERSION)
    answer_with(cudnn, "is_available", True)
    answer_with(torch.cuda.nccl, "version", _NCCL_VERSION)
    for owner, name in (torch.cuda.profiler, "start"), (torch.cuda.profiler, "stop"), *torch_private.MEMORY_HISTORY:
        answer_with(owner, name, None)
    replace(torch, "set_default_tensor_type", set_default_type)
    replace(*torch_private.START_CUDA, lambda original: usage.start_cuda())
    vars(torch.cuda)["default_generators"] = tuple(Generator(f"cuda:{index}") for index in range(usage.gpu_count()))
    replace(torch.autograd.profiler.profile, "__init__", _profile_the_host)
    replace(comm, "scatter", _scatter)
    replace(torch.cuda.CUDAGraph, "__new__", _refuse_graphs)
    for name in _LEGACY_TYPES:
        setattr(torch.cuda, f"{name}Tensor", _legacy_type(getattr(torch, f"{name}Tensor")))
    torch.Generator = Generator  # type: ignore[misc,assignment]
    device_numbers.install()
    when_imported("bitsandbytes.functional", _without_paging)
    replace(subprocess.Popen, "__init__", _start_program)
    _show_accelerator()


def _start_program(original: Callable[..., None], process: object, /, args: Any, *rest: Any, **options: Any) -> None:
    """Scripts put the table of a bare `nvidia-smi` in their logs. One that asks it for figures still finds none."""
    if args in ("nvidia-smi", ["nvidia-smi"], ("nvidia-smi",)):
        words = ["echo", f"{torch.cuda.device_count()} x {current_card().product}, modelled in a dry run"]
        args = shlex.join(words) if options.get("shell") else words
    original(process, args, *rest, **options)


def _without_paging(module: object) -> None:
    replace(module, "get_paged", _paged)
    replace(module, "fill", lambda original, tensor, value, *_, **__: tensor.fill_(value))


def _paged(original: object, *shape: int, dtype: torch.dtype = torch.float32, device: Any = "cuda") -> torch.Tensor:
    """bitsandbytes would ask the driver for memory that can move to the host."""
    current().memory.assume("The paged optimizer's state counts on the card, though it can move to the host.")
    return torch.empty(shape, dtype=dtype, device=device)


def _profile_the_host(original: Callable[..., None], /, *args: Any, **options: Any) -> None:
    options.pop("use_cuda", None)
    original(*args, **options | {"use_device": None, "use_cpu": True})


def _scatter(original: object, tensor: torch.Tensor, devices: Sequence[int], *_: object) -> tuple[torch.Tensor]:
    if len(devices) > 1:
        raise UndecidedError("DataParallel over several GPUs is not modelled, but DistributedDataParallel is")
    return (tensor.to(devices[0]).detach(),)


def _refuse_graphs(*_: object, **__: object) -> None:
    raise UndecidedError("the script captures a CUDA graph, whose private memory pool is not modelled")


def _legacy_type(on_host: Any) -> type:
    """Such as `torch.cuda.FloatTensor`, which makes tensors and tells their type."""

    class Legacy(type):
        def __call__(cls, *args: Any, **_: object) -> Any:
            is_tensor = len(args) == 1 and isinstance(args[0], torch.Tensor)
            return (args[0] if is_tensor else on_host(*args)).to("cuda", on_host.dtype)

        def __instancecheck__(cls, item: object) -> bool:
            return isinstance(item, torch.Tensor) and item.is_cuda and item.dtype == on_host.dtype

    return Legacy(on_host.__name__, (), {"__module__": "torch.cuda", "dtype": on_host.dtype, "is_cuda": True})


def _show_accelerator() -> None:
    accelerator = torch.accelerator
    answer_with(accelerator, "current_accelerator", torch.device("cuda"))
    for location in torch_private.ACCELERATOR:
        answer_with(*location, torch.device("cuda"))
    for name in {"synchronize", "empty_host_cache"} & vars(accelerator).keys():
        answer_with(accelerator, name, None)
    for name in _AS_IN_CUDA.keys() & vars(accelerator).keys():
        replace(accelerator, name, partial(_as_in_cuda, _AS_IN_CUDA[name]))


def _as_in_cuda(name: str, original: object, /, *args: Any) -> Any:
    return getattr(torch.cuda, name)(*args)
