"""A model as one rank holds it, and the optimizer's part of that."""

from __future__ import annotations

import heapq
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from ...core.memory_annotations import GRADIENTS, PARAMETERS, ModelledBuffer
from ...symbolic import SpecError
from ...torch_private import local_shard
from ...tracing.dispatch import current
from ..distributed.collectives import note_communicator, note_transfer
from ..distributed.process_groups import fake_process_group
from ..engine.conversion import device_of
from .ranks import RankGrid
from .tensor_parallel import split_layers

Module = torch.nn.Module


def blocks_of(module: Module) -> Iterator[Module]:
    """The members of the outermost lists and sequences of modules."""
    is_list = isinstance(module, torch.nn.ModuleList | torch.nn.Sequential)
    for child in module.children():
        # A list inside a list is never called.
        if not is_list or isinstance(child, torch.nn.ModuleList | torch.nn.ModuleDict):
            yield from blocks_of(child)
        elif next(child.parameters(), None) is not None:
            yield child


def device_type_of(model: Module) -> str:
    """That of its first parameter."""
    return next((each.device.type for each in model.parameters()), "cpu")


@contextmanager
def one_rank(
    model: Module, ranks: RankGrid, compute_dtype: torch.dtype | None = None, like_trainer: bool = False
) -> Iterator[None]:
    """A block in which a trace's copy of the model is what one rank holds.

    FSDP2 gathers weights in `compute_dtype`. With `like_trainer`, its mixed precision is set up as by accelerate.
    """
    if ranks.offload and device_type_of(model) != "cuda":
        raise SpecError("offloading moves tensors from a GPU to the host, and this model is not on a GPU")
    for sentence in ranks.assumptions():
        current().memory.assume(sentence)
    with ExitStack() as stack:
        if ranks.tensor > 1 or ranks.uses_fsdp:
            stack.enter_context(fake_process_group(ranks.data * ranks.tensor))
            # FSDP2 gives advice on outputs that are views, which a step never writes to.
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", module=r"torch\.distributed\.")
            shape, names = (ranks.data, ranks.tensor), ("data", "tp")
            mesh = init_device_mesh(device_type_of(model), shape, mesh_dim_names=names)
            with _setting_up(model):
                if ranks.uses_fsdp and compute_dtype is not None and like_trainer:
                    _upcast_trained_weights(model)
                if ranks.tensor > 1:
                    split_layers(model, mesh["tp"], ranks.repeats_heads)
                if ranks.uses_fsdp:
                    _fully_shard(model, mesh["data"], ranks, compute_dtype, like_trainer)
        if ranks.data > 1 and not ranks.uses_fsdp:
            _add_ddp_buckets(model)
        yield


@contextmanager
def _setting_up(model: Module) -> Iterator[None]:
    """A rank loads only its own shards. So of all that this block allocates, only the parameters at its end count."""
    recorder = current()
    if recorder.tape is None:
        raise SpecError("a step over several ranks can only be traced; give it to estimate_memory or trace")
    labels = dict(recorder.memory.labels)
    yield
    recorder.memory.labels = labels
    for name, parameter in model.named_parameters():
        recorder.label(local_shard(parameter), PARAMETERS, name)
    recorder.memory.setup_end = len(recorder.tape)


def _add_ddp_buckets(model: Module) -> None:
    """DDP's constructor reads data, so it is not run. Its buckets hold a second copy of every gradient."""
    trained = [local_shard(each) for each in model.parameters() if each.requires_grad]
    if trained:
        nbytes, device = sum(each.numel() * each.itemsize for each in trained), device_of(trained[0].device)
        current().memory.modelled_buffers = [ModelledBuffer("DDP buckets", GRADIENTS, nbytes, device)]
        if device.type == "cuda":
            note_communicator("DDP")


def _upcast_trained_weights(model: Module) -> None:
    narrow = [parameter for parameter in model.parameters() if parameter.requires_grad and parameter.itemsize < 4]
    for parameter in narrow:
        parameter.data = parameter.data.float()
    if narrow:
        current().memory.assume(
            "The trained weights become float32 master weights, as accelerate makes them for FSDP2 in mixed precision."
        )


def _fully_shard(
    model: Module, mesh: DeviceMesh, ranks: RankGrid, compute_dtype: torch.dtype | None, like_trainer: bool
) -> None:
    """Each block is one unit, and the rest of the model another."""
    from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard

    precision = MixedPrecisionPolicy()
    if compute_dtype is not None:
        reduce_dtype = compute_dtype if like_trainer else torch.float32
        # Autocast stays on and casts the operands, so inputs that must stay exact, such as times, do.
        precision = MixedPrecisionPolicy(compute_dtype, reduce_dtype, cast_forward_inputs=False)
        gathered, reduced = (str(dtype).removeprefix("torch.") for dtype in (compute_dtype, reduce_dtype))
        current().memory.assume(f"FSDP2 gathers the weights as {gathered}, and reduces their gradients as {reduced}.")
    # Pinned memory is no larger.
    offload = CPUOffloadPolicy(pin_memory=False) if ranks.offload else OffloadPolicy()
    whole = _unshardable(model, is_cast=compute_dtype is not None)
    if whole:
        current().memory.assume(
            f"{len(whole)} parameters that FSDP2 cannot shard with their blocks stay whole on each rank."
        )
    for unit in (*_units_of(model), model):
        # By default, blocks let go of their weights after the forward pass, and the outermost unit does not.
        reshards = False if ranks.stage == 2 else None
        fully_shard(
            unit,
            mesh=mesh,
            reshard_after_forward=reshards,
            mp_policy=precision,
            offload_policy=offload,
            ignored_params=whole,
        )


def _units_of(model: Module) -> list[Module]:
    """A parameter belongs to one unit. So a block that shares one with another module is left to the outermost."""

    def holders(module: Module) -> Counter[int]:
        return Counter(id(each) for inner in module.modules() for each in inner.parameters(recurse=False))

    everywhere = holders(model)
    blocks = dict.fromkeys(blocks_of(model))
    return [block for block in blocks if all(everywhere[key] == count for key, count in holders(block).items())]


def _unshardable(model: Module, is_cast: bool) -> set[torch.nn.Parameter]:
    """FSDP2 takes no scalars, and trains one dtype in a unit. A batch norm needs the dtype of its statistics."""
    trained = [each for each in model.parameters() if each.requires_grad]
    elements: Counter[torch.dtype] = Counter()
    for each in trained:
        elements[each.dtype] += each.numel()
    whole = {each for each in trained if each.dtype != max(elements, key=elements.__getitem__)}
    whole.update(each for each in model.parameters() if each.ndim == 0)
    for module in model.modules():
        if is_cast and getattr(module, "running_mean", None) is not None:
            whole.update(module.parameters(recurse=False))
    return whole


class OptimizedShare:
    """The tensors that one rank's optimizer updates, and the traffic between those and the model's parameters."""

    def __init__(self, model: Module, ranks: RankGrid) -> None:
        self._trained: list[tuple[str, Tensor]] = [
            (name, each) for name, each in model.named_parameters() if each.requires_grad
        ]
        self._own = _fullest_share(self._trained, ranks.data) if ranks.stage == 1 else self._trained
        self._replicas, self._stage = 1 if ranks.uses_fsdp else ranks.data, ranks.stage
        self._is_on_host = ranks.offload and not ranks.uses_fsdp
        # An optimizer does the same to a DTensor as to its shard, and takes far longer to trace.
        self.parameters = [local_shard(each) for _, each in self._own]
        if self._is_on_host:
            self.parameters = [each.detach().cpu() for each in self.parameters]
            for (name, _), copy in zip(self._own, self.parameters):
                current().label(copy, PARAMETERS, name)

    @property
    def updated(self) -> list[tuple[Tensor, Tensor]]:
        """Each of the model's parameters that this rank updates, with its tensor among `parameters`."""
        return [(parameter, tensor) for (_, parameter), tensor in zip(self._own, self.parameters)]

    def reduce_gradients(self) -> None:
        """Call this right after a step's last backward pass, during which DDP adds up the ranks' gradients."""
        note_transfer([local_shard(each) for _, each in self._trained], self._replicas, reduces_all=True, overlaps=True)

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
            note_transfer([local_shard(each) for _, each in self._trained], self._replicas)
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
    """DTensor may leave a gradient whole where its parameter is split, as it does an embedding's."""
    placements = getattr(parameter, "placements", None)
    if placements is not None and gradient.placements != placements:
        gradient = gradient.redistribute(placements=placements)
    return local_shard(gradient)


def _fullest_share(parameters: Sequence[tuple[str, Tensor]], count: int) -> list[tuple[str, Tensor]]:
    """ZeroRedundancyOptimizer gives each tensor in turn, from the largest down, to the rank that has least so far."""
    loads = [(0, rank) for rank in range(count)]
    shares: list[list[tuple[str, Tensor]]] = [[] for _ in loads]
    for name, parameter in sorted(parameters, key=lambda each: -local_shard(each[1]).numel()):
        load, rank = loads[0]
        shares[rank].append((name, parameter))
        heapq.heapreplace(loads, (load + local_shard(parameter).numel(), rank))
    _, fullest = max(loads)
    return shares[fullest]
