"""A model as one rank holds it, under DDP, FSDP2 or tensor parallelism."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from ... import torch_private
from ...core.memory_annotations import PARAMETERS
from ...core.tape import annotate
from ...symbolic import SpecError, UndecidedError
from ...torch_private import local_shard
from ...tracing.dispatch import current
from ..distributed.buckets import allocate_buckets
from ..distributed.process_groups import fake_process_group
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
    """The device type of a model's first parameter."""
    return next((parameter.device.type for parameter in model.parameters()), "cpu")


@contextmanager
def one_rank(
    model: Module, ranks: RankGrid, compute_dtype: torch.dtype | None = None, like_trainer: bool = False
) -> Iterator[None]:
    """A block in which a trace's copy of the model is what one rank holds.

    FSDP2 gathers weights in `compute_dtype`. With `like_trainer`, its mixed precision is set up as by accelerate.
    """
    if ranks.offload and device_type_of(model) != "cuda":
        raise SpecError("offloading moves tensors from a GPU to the host, and this model is not on a GPU")
    if ranks.uses_fsdp and device_type_of(model) == "cpu" and not hasattr(torch.cpu.Stream, "record_event"):
        raise UndecidedError(f"FSDP2 of PyTorch {torch.__version__} does not run on the CPU; add --gpu CARD")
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
                    split_layers(model, mesh["tp"], ranks.like_server)
                if ranks.uses_fsdp:
                    _fully_shard(model, mesh["data"], ranks, compute_dtype, like_trainer)
        buckets = []
        if ranks.data > 1 and not ranks.uses_fsdp:
            trained = [local_shard(parameter) for parameter in model.parameters() if parameter.requires_grad]
            buckets = allocate_buckets(trained, "DDP")
        yield
        del buckets


@contextmanager
def _setting_up(model: Module) -> Iterator[None]:
    """A block of whose allocations only the parameters at its end count, since a rank loads only its own shards."""
    recorder = current()
    if recorder.tape is None:
        raise SpecError("a step over several ranks can only be traced; give it to estimate_memory or trace")
    labels = dict(recorder.memory.labels)
    yield
    recorder.memory.labels = labels
    end_setup(model)


def end_setup(model: Module) -> None:
    """Mark the calls so far as set-up, of whose tensors only the model's parameters count."""
    recorder = current()
    assert recorder.tape is not None
    for name, parameter in model.named_parameters():
        recorder.label(local_shard(parameter), PARAMETERS, name)
    annotate(recorder.tape, is_setup=True)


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
    """Apply FSDP2, with each block as one unit and the rest of the model as another."""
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
    # By default, blocks let go of their weights after the forward pass, and the outermost unit does not.
    options: dict[str, Any] = {"reshard_after_forward": False} if ranks.stage == 2 else {}
    if whole and torch_private.RELEASE < (2, 7):
        raise UndecidedError(f"FSDP2 of PyTorch {torch.__version__} cannot leave parameters whole, as this model needs")
    if whole:
        current().memory.assume(
            f"{len(whole)} parameters that FSDP2 cannot shard with their blocks stay whole on each rank."
        )
        options["ignored_params"] = whole
    for unit in (*_units_of(model), model):
        fully_shard(unit, mesh=mesh, mp_policy=precision, offload_policy=offload, **options)


def _units_of(model: Module) -> list[Module]:
    """The blocks that share no parameter with another module, since a parameter belongs to one FSDP2 unit."""

    def holders(module: Module) -> Counter[int]:
        return Counter(id(weight) for inner in module.modules() for weight in inner.parameters(recurse=False))

    everywhere = holders(model)
    blocks = dict.fromkeys(blocks_of(model))
    return [block for block in blocks if all(everywhere[key] == count for key, count in holders(block).items())]


def _unshardable(model: Module, is_cast: bool) -> set[torch.nn.Parameter]:
    """The parameters that stay whole: scalars, those of a rarer dtype, and batch norms' if weights are cast."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    elements: Counter[torch.dtype] = Counter()
    for parameter in trained:
        elements[parameter.dtype] += parameter.numel()
    whole = {parameter for parameter in trained if parameter.dtype != max(elements, key=elements.__getitem__)}
    whole.update(parameter for parameter in model.parameters() if parameter.ndim == 0)
    for module in model.modules():
        if is_cast and getattr(module, "running_mean", None) is not None:
            whole.update(module.parameters(recurse=False))
    return whole
