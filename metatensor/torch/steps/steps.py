"""Whole steps of training, inference and decoding, as functions of a model's inputs."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from fnmatch import fnmatch
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from ...core.dtypes import as_dtype
from ...symbolic import SpecError
from ...torch_private import uncompiled
from ...tracing.dispatch import current
from ..engine.conversion import TORCH_DTYPES
from ..hf.caches import cache_parameter, generation_options, label_cache
from .compilation import Compilation
from .default_loss import default_loss
from .loss_options import with_fused_head, with_offloaded_activations
from .optimizer_share import OptimizedShare
from .optimizers import OptimizerChoice, OptimizerFactory
from .parallel import blocks_of, device_type_of, one_rank
from .ranks import RankGrid

Step = Callable[..., Any]
Module = torch.nn.Module
# A dtype or its name; True for bfloat16; or None or False for no autocast.
Autocast = torch.dtype | str | bool | None
# The optimizer makes its state in the first step, so the second is the first in steady state.
STEPS = 2
_ends_after_first_pass = ContextVar("metatensor_ends_after_first_pass", default=False)


def _require_module(model: object) -> None:
    if not isinstance(model, Module):
        raise SpecError(f"a step needs a torch.nn.Module, not a {type(model).__name__}")


def bound_step(step: Step, model: Module) -> Step:
    """As a method of the model, so that a trace copies the model and names the inputs as `forward` does."""
    _require_module(model)
    kind = type(uncompiled(model))
    step.__wrapped__, step.__name__ = kind.forward, kind.__name__  # type: ignore[attr-defined]
    return MethodType(step, model)


def compute_dtype_of(autocast: Autocast) -> torch.dtype | None:
    """The dtype that an `autocast` argument stands for."""
    if not autocast:
        return None
    return torch.bfloat16 if autocast is True else TORCH_DTYPES[as_dtype(autocast)]


def _autocasting(device_type: str, dtype: torch.dtype | None) -> AbstractContextManager[object]:
    return nullcontext() if dtype is None else torch.autocast(device_type, dtype)


def _state_autocast(dtype: torch.dtype | None) -> None:
    name = str(dtype).removeprefix("torch.")
    current().memory.assume("Autocast is off." if dtype is None else f"The forward pass is under autocast to {name}.")


def _state_master_weights(updated: Sequence[torch.Tensor]) -> None:
    if any(tensor.itemsize == 2 for tensor in updated):
        current().memory.assume(
            "The optimizer updates 16-bit weights, without float32 master weights such as DeepSpeed keeps; "
            "--dtype float32 with --autocast has those."
        )


@contextmanager
def inferring(model: Module, dtype: torch.dtype | None, ranks: RankGrid) -> Iterator[None]:
    """A block in which the model is one rank's, in evaluation mode and without gradients."""
    if dtype is not None:
        _state_autocast(dtype)
    with torch.no_grad(), one_rank(model.eval(), ranks), _autocasting(device_type_of(model), dtype):
        yield


def _call(model: Module, /, *args: Any, **kwargs: Any) -> Any:
    return model(*args, **kwargs)


def inference_step(
    model: Module,
    autocast: Autocast = None,
    *,
    tensor_parallel: int = 1,
    compile: bool | str = False,
    compile_mode: str | None = None,
) -> Step:
    """The forward pass in evaluation mode, without gradients, as one of `tensor_parallel` ranks."""
    compilation = Compilation.chosen(compile, compile_mode)
    dtype, ranks = compute_dtype_of(autocast), RankGrid.chosen(tensor_parallel=tensor_parallel)

    def step(model: Module, /, *args: Any, **kwargs: Any) -> Any:
        with inferring(model, dtype, ranks):
            return compilation.of(_call, model)(model, *args, **kwargs)

    return bound_step(step, model)


def decode_step(model: Module, autocast: Autocast = None, *, tensor_parallel: int = 1) -> Step:
    """A function of a transformers model's inputs that reads the prompt, and then decodes one more token.

    It uses the model's own KV cache and no gradients, and returns the last logits. Give it to `estimate_memory`
    or `trace` in place of the model. `autocast` is a dtype, or True for bfloat16. With `tensor_parallel`, the step
    is that of one of so many ranks, over which the model's own plan splits it.
    """
    _require_module(model)
    dtype, ranks = compute_dtype_of(autocast), RankGrid.chosen(tensor_parallel=tensor_parallel)
    parameters = inspect.signature(uncompiled(model).forward).parameters
    cache = cache_parameter(uncompiled(model).forward)
    if cache is None:
        raise SpecError(f"{type(model).__name__} takes no cache, so it cannot decode with one")
    options = generation_options(uncompiled(model).forward)

    def step(model: Module, /, *args: Any, **kwargs: Any) -> Any:
        inputs: dict[str, Any] = {**dict(zip(parameters, args)), **kwargs, **options}
        current().memory.assume("All prompts are read at once, as by generate; --serve sizes a server, which does not.")
        with inferring(model, dtype, ranks):
            output = model(**inputs)
            tokens, mask = "input_ids", "attention_mask"
            if "decoder_input_ids" in inputs:
                tokens, mask = "decoder_input_ids", "decoder_attention_mask"
                inputs["encoder_outputs"] = (output.encoder_last_hidden_state,)
            inputs |= {tokens: output.logits[:, -1:].argmax(-1), cache: output[cache]}
            if inputs.get(mask) is not None:
                inputs[mask] = torch.nn.functional.pad(inputs[mask], (0, 1), value=1)
            del output
            label_cache(inputs[cache])
            recorder, start = current(), len(current().tape or ())
            logits = model(**inputs).logits
            recorder.set_steady_step(start)
            return logits

    return bound_step(step, model)


def _enable_checkpointing(model: Any) -> None:
    if getattr(model, "supports_gradient_checkpointing", False):
        # transformers is renaming this method.
        enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
        enable()
        return
    for block in blocks_of(model):
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)


@contextmanager
def first_pass_only() -> Iterator[None]:
    """A block in which a training step returns after its first backward pass, with no losses."""
    token = _ends_after_first_pass.set(True)
    try:
        yield
    finally:
        _ends_after_first_pass.reset(token)


def train_step(
    model: Module,
    optimizer: str | OptimizerFactory = "adamw",
    *,
    loss: Step | None = None,
    optimizer_form: str | None = None,
    autocast: Autocast = None,
    checkpointing: bool = False,
    fused_loss: bool = False,
    offload_activations: bool = False,
    accumulation: int = 1,
    freeze: Sequence[str] = (),
    world_size: int = 1,
    parallel: str = "fsdp",
    steps: int = STEPS,
    zero: int | None = None,
    offload: bool = False,
    tensor_parallel: int = 1,
    like_trainer: bool = False,
    compile: bool | str = False,
    compile_mode: str | None = None,
    **optimizer_options: Any,
) -> Step:
    """A function of the model's inputs that trains for `steps` steps and returns their losses.

    Give it to `estimate_memory` or `trace` in place of the model. The second step is the first in steady state, since
    the optimizer makes its state in the first.

    Args:
        optimizer: A name or class from `torch.optim`, or a name of bitsandbytes' such as "adamw8bit". It
            gets `optimizer_options`, such as `momentum=0.9`. Muon takes the matrices but embeddings and the head,
            and AdamW the rest.
        loss: `loss(model, *inputs)`. By default the loss that the model returns, or else the mean square of its
            first output.
        optimizer_form: "loop", "foreach" or "fused". By default the one that PyTorch picks for the device.
        autocast: The dtype of the forward pass, or True for bfloat16.
        checkpointing: Whether each block's activations are computed again in the backward pass.
        fused_loss: Whether the linear head and its cross-entropy are computed in chunks, without all logits at once.
        offload_activations: Whether what the forward pass saves waits on the host for the backward pass.
        accumulation: The number of forward and backward passes in a step.
        freeze: Patterns such as "encoder.*" for the names of parameters that are not trained.
        world_size: The number of all ranks. The step is that of one rank.
        parallel: "fsdp" or "ddp": how ranks with different batches share the model.
        zero: What those ranks shard, in place of `parallel`: 1 for the optimizer's state, 2 for the gradients too, and
            3 for the weights too.
        offload: Whether the optimizer is on the host. With FSDP, the shards of weights and gradients are there too.
        tensor_parallel: The number of ranks over which the model's own plan splits its layers. It divides `world_size`,
            if that is given.
        like_trainer: Whether defaults are those of transformers' Trainer: fused AdamW, float32 moments for embeddings
            under an 8-bit optimizer, and under FSDP with autocast, float32 master weights and a 16-bit reduction.
        compile: True for `torch.compile` of the model with its loss, or "blocks" to compile each block by itself, and
            then what lies between them. Over several ranks it is always by blocks.
        compile_mode: The `mode` of `torch.compile`, such as "reduce-overhead".
    """
    _require_module(model)
    choice = OptimizerChoice(optimizer, optimizer_form, optimizer_options, like_trainer)
    if min(accumulation, steps) < 1:
        raise SpecError("accumulation and steps are counts, so they are 1 at least")
    compute_dtype = compute_dtype_of(autocast)
    ranks = RankGrid.chosen(world_size, parallel, zero, offload, tensor_parallel)
    compilation = Compilation.chosen(compile, compile_mode, by_blocks=ranks.data > 1)
    for pattern in freeze:
        if not any(fnmatch(name, pattern) for name, _ in model.named_parameters()):
            raise SpecError(f"no parameter matches {pattern!r}")
    plain_loss = with_fused_head(loss or default_loss) if fused_loss else loss or default_loss

    def step(model: Module, /, *args: Any, **kwargs: Any) -> list[torch.Tensor]:
        for name, parameter in model.train().named_parameters():
            if any(fnmatch(name, pattern) for pattern in freeze):
                parameter.requires_grad_(False)
        # Read now, since offloading moves the parameters.
        device_type = device_type_of(model)
        _state_autocast(compute_dtype)
        if checkpointing:
            _enable_checkpointing(model)
            current().memory.assume("Each block's activations are computed again in the backward pass.")
        if accumulation > 1:
            reduced = ", and FSDP2 reduces them after each" if ranks.uses_fsdp else ""
            # A command traces fewer passes than it was asked for, since they repeat.
            passes = current().memory.passes or accumulation
            current().memory.assume(f"Gradients add up over {passes} batches of these sizes{reduced}.")
        if any(isinstance(parameter, torch.nn.UninitializedParameter) for parameter in model.parameters()):
            # The optimizer must get the weights that lazy layers make in their first call.
            with torch.enable_grad(), _autocasting(device_type, compute_dtype):
                plain_loss(model, *args, **kwargs)
        with torch.enable_grad(), one_rank(model, ranks, compute_dtype, like_trainer):
            # After sharding, which gives the blocks other classes.
            loss_of = compilation.of(plain_loss, model)
            loss_of = with_offloaded_activations(loss_of) if offload_activations else loss_of
            share = OptimizedShare(model, ranks)
            optimizers = choice.build(model, share.updated)
            _state_master_weights(share.parameters)
            losses = []
            for _ in range(steps):
                for _ in range(accumulation):
                    with _autocasting(device_type, compute_dtype):
                        value = loss_of(model, *args, **kwargs)
                    (value / accumulation if accumulation > 1 else value).backward()
                    if _ends_after_first_pass.get():
                        return []
                share.reduce_gradients()
                losses.append(value.detach())
                del value
                share.step(optimizers)
        return losses

    return bound_step(step, model)
