"""Rank 0 of a distributed script, alone. The other ranks are taken to do and to hold the same."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import torch.multiprocessing
from torch import distributed
from torch.distributed import distributed_c10d
from torch.nn.parallel import distributed as ddp

from ... import torch_private
from ...runtime.errors import ArgumentError
from ...runtime.patching import answer_with, replace
from ...symbolic import SpecError
from ...torch.distributed.buckets import allocate_buckets
from ...torch.distributed.process_groups import start_fake_group
from ..hooks import when_imported
from ..tensors.recorder import ScriptRecorder

_Function = Callable[..., Any]
# Gathered tensors with no more elements than this get their values, as counts of tokens must.
_MOST_COPIED = 1 << 16
_NO_LOG = SimpleNamespace(strs_map={}, ints_map={})


def _without_sharded_checkpoints(module: Any) -> None:
    """Skip saving and loading sharded checkpoints, whose plans would miss the other ranks' shards."""

    def save(original: _Function, *_: object, checkpoint_id: Any = None, storage_writer: Any = None, **__: Any) -> Any:
        if (folder := checkpoint_id or getattr(storage_writer, "path", None)) is not None:
            os.makedirs(folder, exist_ok=True)
            Path(folder, ".metadata").touch()
        return _Silent(answer=True)

    for name in "save", "async_save", "save_state_dict":
        replace(module, name, save)
    for name in "load", "load_state_dict":
        answer_with(module, name, None)


def _replace_collective(name: str, function: _Function) -> None:
    replace(distributed_c10d, name, function)
    setattr(distributed, name, getattr(distributed_c10d, name))


class Ranks:
    """Puts PyTorch's fake process group in the place of any other."""

    def __init__(self, world_size: int | None, recorder: ScriptRecorder) -> None:
        self._recorder = recorder
        self.gpus = world_size or 1
        self._backend = "gloo"

    def install(self) -> None:
        _replace_collective("init_process_group", self._init)
        _replace_collective("new_group", _new_group)
        _replace_collective("get_backend", lambda original, *_, **__: self._backend)
        _replace_collective("is_nccl_available", lambda original: torch.cuda.is_available())
        for name in "barrier", "monitored_barrier", "broadcast_object_list":
            _replace_collective(name, lambda original, *_, **__: None)
        _replace_collective("all_gather_object", _all_gather_object)
        _replace_collective("gather_object", _gather_object)
        _replace_collective("all_gather", _all_gather)
        _replace_collective("all_gather_into_tensor", _all_gather_into_tensor)
        vars(torch.distributed.device_mesh).update(init_process_group=distributed.init_process_group)
        for name in "spawn", "start_processes":
            replace(torch.multiprocessing, name, self._spawn)
        vars(distributed).update(Reducer=partial(_Reducer, self._recorder), Logger=lambda reducer: _Silent(_NO_LOG))
        for location in torch_private.ddp_synchronization():
            answer_with(*location, None)
        when_imported("torch.distributed.checkpoint", _without_sharded_checkpoints)
        # It only adds a few statistics for each channel.
        torch.nn.SyncBatchNorm.forward = torch.nn.BatchNorm1d.forward  # type: ignore[method-assign]
        replace(ddp.DistributedDataParallel, "register_comm_hook", lambda original, *_, **__: None)

    def _init(self, original: _Function, backend: str | None = None, *args: Any, **options: Any) -> None:
        # By position, they are `init_method`, `timeout` and `world_size`.
        given = args[2] if len(args) > 2 else options.get("world_size", -1)
        world_size = given if given > 0 else int(os.environ.get("WORLD_SIZE", 0))
        if not world_size:
            raise SpecError("the script starts a process group; say how many ranks there are with --world-size")
        self._backend = "nccl" if "nccl" in (backend or "nccl") and torch.cuda.is_available() else "gloo"
        self._recorder.memory.assume(f"This is rank 0 of {world_size}. The others are taken to hold the same.")
        start_fake_group(original, world_size)

    def _spawn(
        self, original: _Function, fn: _Function, args: Sequence[Any] = (), nprocs: int = 1, *_: Any, **__: Any
    ) -> Any:
        """Do the first process's work in this one."""
        self.gpus = max(self.gpus, nprocs)
        fn(0, *args)
        return _Silent(answer=True)


def _new_group(original: _Function, /, *args: Any, **options: Any) -> Any:
    return original(*args[:2], **options | {"backend": "fake", "pg_options": None, "device_id": None})


def _all_gather_object(original: _Function, object_list: list[object], obj: object, *_: Any, **__: Any) -> None:
    object_list[:] = [obj] * len(object_list)


def _gather_object(original: _Function, obj: object, object_gather_list: Any = None, *_: Any, **__: Any) -> None:
    _all_gather_object(original, object_gather_list or [], obj)


def _all_gather(
    original: _Function, tensor_list: list[torch.Tensor], tensor: torch.Tensor, *args: Any, **options: Any
) -> Any:
    work = original(tensor_list, tensor, *args, **options)
    for output in tensor_list:
        if output.shape == tensor.shape and output.numel() <= _MOST_COPIED:
            output.detach().copy_(tensor.detach())
    return work


def _all_gather_into_tensor(
    original: _Function, output_tensor: torch.Tensor, input_tensor: torch.Tensor, *args: Any, **options: Any
) -> Any:
    work = original(output_tensor, input_tensor, *args, **options)
    if 0 < input_tensor.numel() <= _MOST_COPIED and output_tensor.is_contiguous():
        output_tensor.detach().view(-1, *input_tensor.shape).copy_(input_tensor.detach())
    return work


class _Silent:
    """Takes any call, and does nothing."""

    def __init__(self, answer: object = False) -> None:
        self._answer = answer

    def __getattr__(self, name: str) -> _Function:
        return lambda *_, **__: self._answer


class _Reducer(_Silent):
    """Replaces DDP's reducer: it holds the buckets, and notices gradients that never arrive."""

    def __init__(
        self,
        recorder: ScriptRecorder,
        parameters: Sequence[torch.Tensor],
        _buckets: object,
        _limits: object,
        group: distributed.ProcessGroup,
        _sparse: object,
        _bucket_bytes: object,
        find_unused_parameters: bool,
        gradient_as_bucket_view: bool,
        *_: object,
    ) -> None:
        super().__init__()
        self._recorder, self._weights = recorder, parameters
        self._allows_unused, self._shares_memory = find_unused_parameters, gradient_as_bucket_view
        self._views = allocate_buckets(parameters, group.group_name)
        # The parameters whose gradients the present step still owes.
        self._owed: set[int] = set()
        for index, parameter in enumerate(parameters):
            parameter.register_post_accumulate_grad_hook(partial(self._on_gradient, index))

    def _on_gradient(self, index: int, parameter: torch.Tensor) -> None:
        if self._shares_memory and index in self._owed:
            parameter.grad = self._views[index].view(parameter.shape)
        self._owed.discard(index)

    def prepare_for_forward(self) -> None:
        if 0 < len(self._owed) < len(self._weights) and not self._allows_unused:
            unused = self._weights[min(self._owed)]._handle.value.storage  # type: ignore[attr-defined]
            raise ArgumentError(
                f"DDP still waits for {len(self._owed)} gradients of the last step, such as that of "
                f"{self._recorder.memory.labels[unused].name}; use every parameter, or set find_unused_parameters"
            )

    def prepare_for_backward(self, outputs: object) -> None:
        self._owed = set(range(len(self._weights)))

    def __getattr__(self, name: str) -> _Function:
        self._allows_unused |= "static_graph" in name
        return super().__getattr__(name)
