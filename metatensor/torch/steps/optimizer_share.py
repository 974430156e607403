"""The part of an optimizer's work that falls to one rank."""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...core.memory_annotations import GRADIENTS, PARAMETERS
from ...torch_private import local_shard
from ...tracing.dispatch import current
from ..distributed.collectives import note_transfer
from .ranks import RankGrid


class OptimizedShare:
    """The tensors that one rank's optimizer updates, and the traffic between those and the model's parameters."""

    def __init__(self, model: torch.nn.Module, ranks: RankGrid) -> None:
        self._trained: list[tuple[str, Tensor]] = [
            (name, weight) for name, weight in model.named_parameters() if weight.requires_grad
        ]
        self._own = _fullest_share(self._trained, ranks.data) if ranks.stage == 1 else self._trained
        self._replicas, self._stage = 1 if ranks.uses_fsdp else ranks.data, ranks.stage
        self._is_on_host = ranks.offload and not ranks.uses_fsdp
        # An optimizer does the same to a DTensor as to its shard, and takes far longer to trace.
        self.parameters = [local_shard(weight) for _, weight in self._own]
        if self._is_on_host:
            self.parameters = [weight.detach().cpu() for weight in self.parameters]
            for (name, _), copy in zip(self._own, self.parameters):
                current().label(copy, PARAMETERS, name)

    @property
    def updated(self) -> list[tuple[Tensor, Tensor]]:
        """Each of the model's parameters that this rank updates, with its tensor among `parameters`."""
        return [(parameter, tensor) for (_, parameter), tensor in zip(self._own, self.parameters)]

    def reduce_gradients(self) -> None:
        """Note DDP's sum of the ranks' gradients, which overlaps with the backward pass that has just ended."""
        note_transfer(
            [local_shard(weight) for _, weight in self._trained], self._replicas, reduces_all=True, overlaps=True
        )

    def step(self, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        """Update the parameters and drop their gradients."""
        self._hand_over_gradients()
        for optimizer in optimizers:
            optimizer.step()
        for optimizer in optimizers:
            optimizer.zero_grad()
        if self._is_on_host:
            for parameter, copy in self.updated:
                local_shard(parameter).detach().copy_(copy)
        if self._stage == 1:
            # Each rank sends the others the weights that it has updated.
            note_transfer([local_shard(weight) for _, weight in self._trained], self._replicas)
        for _, parameter in self._trained:
            parameter.grad = None

    def _hand_over_gradients(self) -> None:
        for name, parameter in self._trained:
            if parameter.grad is not None:
                current().label(local_shard(parameter.grad), GRADIENTS, f"{name}:grad")
        for parameter, updated in self.updated:
            if updated is not parameter and parameter.grad is not None:
                updated.grad = _own_part(parameter.grad, parameter).to(updated.device)


def _own_part(gradient: Any, parameter: Tensor) -> Tensor:
    """This rank's shard of a gradient, which DTensor may have left whole, as it does an embedding's."""
    placements = getattr(parameter, "placements", None)
    if placements is not None and gradient.placements != placements:
        gradient = gradient.redistribute(placements=placements)
    return local_shard(gradient)


def _fullest_share(parameters: Sequence[tuple[str, Tensor]], count: int) -> list[tuple[str, Tensor]]:
    """The largest share when each tensor, from the largest down, goes to the emptiest rank, as in ZeRO 1."""
    loads = [(0, rank) for rank in range(count)]
    shares: list[list[tuple[str, Tensor]]] = [[] for _ in loads]
    for name, parameter in sorted(parameters, key=lambda named: -local_shard(named[1]).numel()):
        load, rank = loads[0]
        shares[rank].append((name, parameter))
        heapq.heapreplace(loads, (load + local_shard(parameter).numel(), rank))
    _, fullest = max(loads)
    return shares[fullest]
