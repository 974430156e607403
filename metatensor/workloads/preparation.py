"""A target's module as the options want it: on a device, in a dtype, quantised or with adapters."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch.nn.parameter import is_lazy

from ..core.devices import as_device
from ..core.dtypes import as_dtype
from ..torch.engine.conversion import TORCH_DTYPES
from ..torch.module_copies import LAZY_DEVICE, weight_tables
from ..torch.trace.mode import fake_mode, fake_weights
from .adapters import add_lora, add_saved_adapter, has_adapters
from .hub.files import ADAPTER_CONFIG
from .model import Target, TargetError
from .quantization import Quantized, config_named, quantize

Module = torch.nn.Module


@dataclass(frozen=True)
class Preparation:
    """The options that change a module's weights."""

    device: str | None = None
    dtype: str | None = None
    quantize: str | None = None
    lora_rank: int | None = None
    train: bool = False
    serve: bool = False


def prepared(target: Target, options: Preparation) -> Target:
    """Apply the options to the target's module in place, and return the target with what was assumed for it."""
    model = target.function
    assert isinstance(model, Module)
    is_quantized = options.quantize is not None or bool(target.quantization)
    if not (options.device or options.dtype or options.lora_rank or target.adapter or is_quantized):
        return target
    assumptions = list(target.assumptions)
    with _without_lazy_weights(model, options), fake_mode() as mode:
        fake_weights(model, mode)
        if options.dtype and not target.has_asked_dtype:
            _convert(model, TORCH_DTYPES[as_dtype(options.dtype)])
        if options.quantize and target.quantization:
            assumptions.append("--quantize takes the place of the checkpoint's own quantization_config.")
        quantized = _quantize(model, target, options)
        if quantized is not None:
            assumptions += quantized.assumptions
        if options.lora_rank:
            add_lora(model, options.lora_rank)
            assumptions.append("LoRA is in float32 without dropout, on each linear layer but a language model's head.")
            if target.adapter:
                assumptions.append(f"--lora takes the place of the {ADAPTER_CONFIG}.")
        elif target.adapter:
            add_saved_adapter(model, target.adapter)
            assumptions.append(f"LoRA follows the {ADAPTER_CONFIG}, in float32 and not merged into the weights.")
        if options.train and quantized is not None and quantized.is_packed:
            assumptions += _for_training(model, quantized)
        if options.device:
            model.to(str(as_device(options.device)))
    return replace(target, assumptions=assumptions)


@contextmanager
def _without_lazy_weights(model: Module, options: Preparation) -> Iterator[None]:
    """Take out lazy layers' weights, which have nothing to convert or move. They come back knowing the options."""
    tables = [table for module in model.modules() for table in weight_tables(module)]
    lazy = [
        (table, name, item) for table in tables for name, item in table.items() if item is not None and is_lazy(item)
    ]
    for table, name, _ in lazy:
        table[name] = None
    yield
    for table, name, item in lazy:
        dtype = TORCH_DTYPES[as_dtype(options.dtype)] if options.dtype else item.dtype
        table[name] = made = type(item)(requires_grad=item.requires_grad, dtype=dtype)  # type: ignore[call-arg]
        setattr(made, LAZY_DEVICE, options.device)


def _convert(model: Module, dtype: torch.dtype) -> None:
    if any(parameter.is_floating_point() and parameter.dtype != dtype for parameter in model.parameters()):
        model.to(dtype)


def _quantize(model: Module, target: Target, options: Preparation) -> Quantized | None:
    config = (target.quantization or None) if options.quantize is None else config_named(options.quantize, model)
    if config is None:
        return None
    on_gpu = as_device(options.device).type == "cuda" if options.device else None
    # Inputs of floating point have their dtype by now, and the weights must go on matching it.
    takes_only_tokens = bool(target.default_inputs) and all(
        spec.startswith("int") for spec in target.default_inputs.values()
    )
    # A server's kernels take either 16-bit dtype.
    keep_dtype = bool(options.dtype) or not takes_only_tokens or options.serve
    return quantize(model, config, on_gpu=on_gpu, keep_dtype=keep_dtype, in_server=options.serve)


def _for_training(model: Module, quantized: Quantized) -> list[str]:
    """Refuse what transformers' Trainer refuses, and say what is assumed of the rest."""
    if not quantized.has_backward:
        raise TargetError(
            f"{quantized.title} has no backward pass, so it cannot be trained even with adapters; "
            "--quantize none expands the weights"
        )
    if not has_adapters(model):
        raise TargetError(
            f"weights in {quantized.title} take no gradients; add --lora RANK to train adapters, "
            "or --quantize none to train dense weights"
        )
    frozen = [each for each in model.parameters() if not each.requires_grad and each.is_floating_point()]
    if not any(parameter.dtype.itemsize == 2 for parameter in frozen):
        return []
    return ["The dense weights are not upcast as by prepare_model_for_kbit_training; --dtype float32 does that."]
