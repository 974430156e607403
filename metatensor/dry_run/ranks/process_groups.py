"""A script's process groups, which send nothing, and the processes that it spawns."""

from __future__ import annotations

import os
import pickle
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import torch.multiprocessing
from torch import distributed
from torch.distributed import distributed_c10d

from ... import torch_private
from ...runtime.patching import answer_with, replace
from ...symbolic import SpecError
from ...torch.distributed.process_groups import start_fake_group
from ...torch.engine.trace_state import trace_state
from ...tracing.dispatch import current
from ..hooks import when_imported
from ..isolation import Isolation
from ..tensors.recorder import ScriptRecorder
from . import ddp, fsdp, pipelines
from .ddp import Silent
from .exchange import Exchange
from .history import Turn

_Function = Callable[..., Any]
_Group = distributed.ProcessGroup | None
# Gathered tensors with no more elements than this get their values, as counts of tokens must.
_MOST_COPIED = 1 << 16


def _replace_collective(name: str, function: _Function) -> None:
    replace(distributed_c10d, name, function)
    setattr(distributed, name, getattr(distributed_c10d, name))


class Ranks:
    """Makes this process one rank, with PyTorch's fake process group in the place of any other."""

    def __init__(
        self, world_size: int | None, recorder: ScriptRecorder, isolation: Isolation, end: Callable[[], None]
    ) -> None:
        """`end` ends the run of a later rank, where its spawned process would end."""
        self._recorder, self._end = recorder, end
        self.gpus = world_size or 1
        self.exchange = Exchange(recorder, isolation)

    def become(self, turn: Turn) -> None:
        """Make this process the rank whose turn it is."""
        rank, earlier, self.exchange.known_objects = turn
        self.exchange.history.rank, self.exchange.earlier = rank, earlier
        if earlier:
            replace(time, "sleep", self._sleep)
        if self.gpus > 1:
            self._expect_processes(self.gpus)
        if rank and self.gpus > 1:
            node, local_rank = divmod(rank, int(os.environ.get("LOCAL_WORLD_SIZE", self.gpus)))
            os.environ.update(RANK=str(rank), ROLE_RANK=str(rank), LOCAL_RANK=str(local_rank), GROUP_RANK=str(node))
            # Lightning reads the rank when it is imported, which all ranks may have shared.
            if (lightning := sys.modules.get("lightning_utilities.core.rank_zero")) is not None:
                lightning.rank_zero_only.rank = rank

    def _sleep(self, original: Callable[[float], None], seconds: float, /) -> None:
        self.exchange.on_sleep()
        original(seconds)

    def _expect_processes(self, count: int) -> None:
        history = self.exchange.history
        if history.processes == 1 and count > 1 and not history.rank:
            self.exchange.start_keeping_files()
        history.processes = max(history.processes, count)

    def install(self) -> None:
        trace_state(self._recorder).on_collective = self.exchange.on_operator
        _replace_collective("init_process_group", self._init)
        _replace_collective("new_group", self._new_group)
        _replace_collective("get_backend", self._get_backend)
        _replace_collective("is_nccl_available", lambda original: torch.cuda.is_available())
        _replace_collective("barrier", self._barrier)
        _replace_collective("monitored_barrier", lambda original, group=None, *_, **__: self._barrier(original, group))
        _replace_collective("broadcast_object_list", self._broadcast_object_list)
        _replace_collective("send_object_list", self._send_object_list)
        _replace_collective("recv_object_list", self._recv_object_list)
        _replace_collective("all_gather_object", self._all_gather_object)
        _replace_collective("gather_object", self._gather_object)
        _replace_collective("all_gather", _all_gather)
        _replace_collective("all_gather_into_tensor", _all_gather_into_tensor)
        vars(torch.distributed.device_mesh).update(init_process_group=distributed.init_process_group)
        replace(distributed.device_mesh.DeviceMesh, "__init__", self._start_mesh)
        replace(*torch_private.device_of_group(), self._device_of_group)
        for name in "spawn", "start_processes":
            replace(torch.multiprocessing, name, self._spawn)
        ddp.install(self._recorder, self.exchange)
        fsdp.install(self.exchange)
        pipelines.install(self.exchange)
        when_imported("torch.distributed.checkpoint", self._without_sharded_checkpoints)

    def _init(self, original: _Function, backend: str | None = None, *args: Any, **options: Any) -> None:
        options |= dict(zip(("init_method", "timeout", "world_size", "rank"), args))
        given, rank, history = options.get("world_size", -1), options.get("rank", -1), self.exchange.history
        world_size = given if given > 0 else int(os.environ.get("WORLD_SIZE", 0))
        if not world_size:
            raise SpecError("the script starts a process group; say how many ranks there are with --world-size")
        history.rank_in_group = rank if rank >= 0 else int(os.environ.get("RANK", history.rank))
        self.exchange.backends = {None: str(backend or "cpu:gloo,cuda:nccl").lower()}
        if history.processes < world_size:
            self._recorder.memory.assume(
                f"The command starts {history.processes} of {world_size} ranks. The others are taken to hold the same."
            )
        start_fake_group(original, world_size, history.rank_in_group)
        self.exchange.note("init_process_group", None)

    def _new_group(self, original: _Function, /, *args: Any, **options: Any) -> Any:
        backend = args[2] if len(args) > 2 else options.get("backend")
        group = original(*args[:2], **options | {"backend": "fake", "pg_options": None, "device_id": None})
        if backend not in (None, "fake") and isinstance(group, distributed.ProcessGroup):
            self.exchange.backends[group.group_name] = str(backend).lower()
        return group

    def _start_mesh(self, original: _Function, mesh: object, /, device_type: str, *args: Any, **options: Any) -> None:
        """A mesh picks the rank's card if the script has not. Over a fake group, PyTorch leaves that out."""
        machine = trace_state(self._recorder).machine
        if device_type == "cuda" and machine is not None and machine.gpu_count() and not machine.has_started_cuda():
            torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", self.exchange.history.rank % machine.gpu_count())))
        original(mesh, device_type, *args, **options)

    def _device_of_group(self, original: _Function, group: _Group = None) -> torch.device:
        """Where PyTorch puts the weights that it loads by a broadcast. For a fake group it would say the CPU."""
        return torch.device("cuda" if self._get_backend(original, group) == "nccl" else "cpu")

    def _get_backend(self, original: _Function, group: _Group = None) -> str:
        return "nccl" if "nccl" in self.exchange.backend_of(group) and torch.cuda.is_available() else "gloo"

    def _spawn(
        self, original: _Function, fn: _Function, args: Sequence[Any] = (), nprocs: int = 1, *_: Any, **__: Any
    ) -> Any:
        """Do this rank's work in this process."""
        history, earlier = self.exchange.history, self.exchange.earlier
        self.gpus = max(self.gpus, nprocs)
        self._expect_processes(nprocs)
        history.spawns += 1
        if history.rank < nprocs:
            fn(history.rank, *args)
        # What follows is the parent's work, which may wait for what only rank 0 hands back.
        if earlier and history.spawns >= earlier[0].spawns:
            self._end()
        return Silent(answer=True)

    def _barrier(self, original: _Function, group: _Group = None, async_op: bool = False, *_: Any, **__: Any) -> Any:
        self.exchange.note("barrier", group)
        return Silent(answer=True) if async_op else None

    def _broadcast_object_list(
        self,
        original: _Function,
        object_list: list[object],
        src: int | None = None,
        group: _Group = None,
        device: object = None,
        group_src: int | None = None,
        **_: Any,
    ) -> None:
        if group_src is not None:
            src = distributed.get_global_rank(group or distributed.group.WORLD, group_src)  # type: ignore[arg-type]
        is_source = (src or 0) == self.exchange.history.rank_in_group
        data = _pickled(object_list) if is_source else None
        received = self.exchange.note("broadcast_object_list", group, source=src or 0, data=data)
        if not is_source:
            self._unpickle_into(object_list, received)

    def _send_object_list(
        self,
        original: _Function,
        object_list: list[object],
        dst: int | None = None,
        group: _Group = None,
        *_: Any,
        **options: Any,
    ) -> None:
        self.exchange.send_object(group, _number_in(group, dst, options.get("group_dst")) or 0, _pickled(object_list))

    def _recv_object_list(
        self,
        original: _Function,
        object_list: list[object],
        src: int | None = None,
        group: _Group = None,
        *_: Any,
        **options: Any,
    ) -> int:
        peer = _number_in(group, src, options.get("group_src"))
        self._unpickle_into(object_list, self.exchange.receive_object(group, peer))
        return src or 0

    def _unpickle_into(self, object_list: list[object], received: bytes | None) -> None:
        with suppress(Exception):
            # The script itself has pickled this, as it does in a real run.
            object_list[:] = pickle.loads(received or b"")
            return
        self.exchange.miss_data()

    def _all_gather_object(
        self, original: _Function, object_list: list[object], obj: object, group: _Group = None, **_: Any
    ) -> None:
        self.exchange.note("all_gather_object", group, data=_pickled(obj) or os.urandom(8))
        object_list[:] = [obj] * len(object_list)

    def _gather_object(
        self,
        original: _Function,
        obj: object,
        object_gather_list: list[object] | None = None,
        dst: int | None = None,
        group: _Group = None,
        **_: Any,
    ) -> None:
        self.exchange.note("gather_object", group)
        if object_gather_list:
            object_gather_list[:] = [obj] * len(object_gather_list)

    def _without_sharded_checkpoints(self, module: Any) -> None:
        """Skip saving and loading sharded checkpoints, whose plans would miss the other ranks' shards."""
        for name in "save", "async_save", "save_state_dict":
            replace(module, name, self._save_sharded)
        for name in "load", "load_state_dict":
            answer_with(module, name, None)

    def _save_sharded(
        self, original: _Function, *_: object, checkpoint_id: Any = None, storage_writer: Any = None, **options: Any
    ) -> Any:
        if (folder := checkpoint_id or getattr(storage_writer, "path", None)) is not None:
            os.makedirs(folder, exist_ok=True)
            Path(folder, ".metadata").touch()
        if distributed.is_initialized() and not options.get("no_dist") and options.get("use_collectives", True):
            self.exchange.note("the saving of a sharded checkpoint", options.get("process_group"))
        return Silent(answer=True)


def _number_in(group: _Group, rank: int | None, number: int | None) -> int | None:
    """A peer's number in a group. The caller has given that, or its `rank` in the default group."""
    if rank is None or group is None:
        return number if rank is None else rank
    return distributed.get_group_rank(group, rank)


def _pickled(item: object) -> bytes | None:
    with suppress(Exception):
        return pickle.dumps(item)
    return None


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
        # The input may be a part of the output, and its copy is none of the script's memory.
        with current().fused():
            output_tensor.detach().view(-1, *input_tensor.shape).copy_(input_tensor.detach().clone())
    return work
