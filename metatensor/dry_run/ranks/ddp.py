"""DistributedDataParallel without its compiled parts, which read the tensors' data."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import distributed
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel

from ... import torch_private
from ...runtime.errors import ArgumentError
from ...runtime.patching import answer_with, replace
from ...torch.distributed.buckets import allocate_buckets
from ..tensors.recorder import ScriptRecorder
from .exchange import Exchange
from .history import BUFFER_BROADCAST

_Function = Callable[..., Any]
_NO_LOG = SimpleNamespace(strs_map={}, ints_map={})


def install(recorder: ScriptRecorder, exchange: Exchange) -> None:
    def broadcast_buffers(original: _Function, module: DistributedDataParallel) -> None:
        exchange.note(
            BUFFER_BROADCAST, module.process_group, source=distributed.get_global_rank(module.process_group, 0)
        )

    def join(original: _Function, context: Join) -> Any:
        exchange.history.doubt = "`join` answers for a rank that has run out of data"
        return original(context)

    vars(distributed).update(Reducer=partial(_Reducer, recorder, exchange), Logger=lambda reducer: Silent(_NO_LOG))
    *at_the_start, buffers = torch_private.ddp_synchronization()
    for location in at_the_start:
        answer_with(*location, None)
    replace(*buffers, broadcast_buffers)
    replace(Join, "__enter__", join)
    # It only adds a few statistics for each channel.
    torch.nn.SyncBatchNorm.forward = torch.nn.BatchNorm1d.forward  # type: ignore[method-assign]
    answer_with(DistributedDataParallel, "register_comm_hook", None)


class Silent:
    """Takes any call, and does nothing."""

    def __init__(self, answer: object = False) -> None:
        self._answer = answer

    def __getattr__(self, name: str) -> _Function:
        return lambda *_, **__: self._answer


class _Reducer(Silent):
    """Replaces DDP's reducer: it holds the buckets, and notices gradients that arrive twice or never."""

    def __init__(
        self,
        recorder: ScriptRecorder,
        exchange: Exchange,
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
        self._finds_unused, self._shares_memory = find_unused_parameters, gradient_as_bucket_view
        self._has_static_graph = False
        self._views = allocate_buckets(parameters, group.group_name)
        size = f"{sum(parameter.numel() for parameter in parameters):,} elements"
        self._note = partial(exchange.note, process_group=group, size=size, tensor=parameters[0])
        self._note("DDP's broadcast of the weights")
        # The parameters whose gradients the present step still owes, and those that its outputs do not lead to.
        self._owed: set[int] = set()
        self._unused: set[int] = set()
        for index, parameter in enumerate(parameters):
            parameter.register_post_accumulate_grad_hook(partial(self._on_gradient, index))

    def _name_of(self, index: int) -> str:
        label = self._recorder.memory.labels.get(self._weights[index]._handle.value.storage)  # type: ignore[attr-defined]
        return label.name if label and label.name else f"parameter {index}"

    def _on_gradient(self, index: int, parameter: torch.Tensor) -> None:
        if not self._owed:
            return
        if len(self._owed) == len(self._weights):
            self._note("DDP's reduction of gradients")
            self._owed -= self._unused
        if index not in self._owed and not self._has_static_graph:
            raise ArgumentError(
                f"DDP marks {self._name_of(index)} as ready twice in one step. That happens to a parameter which is "
                "used outside the forward pass, or in reentrant checkpoints, if it is in two or find_unused_parameters "
                "is set; checkpoint with use_reentrant=False, or set static_graph"
            )
        if self._shares_memory and index in self._owed:
            parameter.grad = self._views[index].view(parameter.shape)
        self._owed.discard(index)

    def prepare_for_forward(self) -> None:
        if 0 < len(self._owed) < len(self._weights) and not (self._finds_unused or self._has_static_graph):
            raise ArgumentError(
                f"DDP still waits for {len(self._owed)} gradients of the last step, such as that of "
                f"{self._name_of(min(self._owed))}; use every parameter, or set find_unused_parameters"
            )
        if len(self._owed) < len(self._weights):
            self._owed = set()

    def prepare_for_backward(self, outputs: Sequence[torch.Tensor]) -> None:
        self._owed = set(range(len(self._weights)))
        if self._finds_unused and not self._has_static_graph:
            used = _leaves_behind(outputs)
            self._unused = {index for index, parameter in enumerate(self._weights) if id(parameter) not in used}

    def __getattr__(self, name: str) -> _Function:
        self._has_static_graph |= "static_graph" in name
        return super().__getattr__(name)


def _leaves_behind(outputs: Sequence[torch.Tensor]) -> set[int]:
    """The `id` of each leaf that autograd's graph leads to from these tensors."""
    waiting: list[Any] = [output.grad_fn for output in outputs if output.grad_fn is not None]
    seen = set(waiting)
    while waiting:
        following = {node for node, _ in waiting.pop().next_functions if node is not None} - seen
        seen |= following
        waiting += following
    return {id(node.variable) for node in seen if hasattr(node, "variable")} | set(map(id, outputs))
