"""What FSDP1, `FullyShardedDataParallel`, needs in order to work on fake tensors."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch

from ... import torch_private
from ...runtime.patching import answer_with, replace
from ...torch.engine.fake_tensor import FakeTensor
from ..hooks import when_imported
from .exchange import Exchange


def install(exchange: Exchange) -> None:
    # It frees and regains the gathered weights by resizing their storage.
    replace(*torch_private.TYPED_STORAGE, _typed_storage)
    when_imported("torch.distributed.fsdp", partial(_patch, exchange))


def _typed_storage(original: Callable[[torch.Tensor], object], tensor: torch.Tensor) -> object:
    return torch_private.TypedFakeStorage(tensor) if isinstance(tensor, FakeTensor) else original(tensor)


def _patch(exchange: Exchange, module: object) -> None:
    # It calls `record_stream` past Python's dispatch, where a fake tensor has no kernel.
    answer_with(*torch_private.fsdp_dispatch_switch(), nullcontext())
    keys, descriptions = torch_private.fsdp_optimizer_gathers()
    replace(*keys, _with_keys_of_other_ranks)
    replace(*descriptions, _StateOfOtherRanks(exchange).describe)


def _with_keys_of_other_ranks(
    original: Callable[..., Any], saved: dict[str, Any], group: object, parameters: Any, /, *args: Any, merge_keys: bool
) -> Any:
    """With `use_orig_params`, each parameter that is trained has its state on some rank."""
    own = saved["state"]
    trained: dict[Any, Any] = {
        key: {} for key, parameter in parameters.items() if parameter.requires_grad and not parameter.numel()
    }
    names, keys = original(saved | {"state": trained | own}, group, parameters, *args, merge_keys=merge_keys)
    return names, {name: key for name, key in keys.items() if key in own}


class _StateOfOtherRanks:
    """A rank has optimizer state only for the parameters in its shard. The others' is taken to be of the same kind."""

    def __init__(self, exchange: Exchange) -> None:
        self._exchange, self._example = exchange, None

    def describe(self, original: Callable[..., Any], unit: Any, /, *args: Any) -> list[dict[str, Any]]:
        own = original(unit, *args)[unit.rank]
        self._example = next((state for state in own.values() if state.tensors), self._example)
        if self._example is None:
            self._exchange.miss_data()
        others = {name: state if state.tensors else self._example or state for name, state in own.items()}
        return [own if rank == unit.rank else others for rank in range(unit.world_size)]
