"""LoRA adapters from peft."""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from ..symbolic import UndecidedError
from .model import TargetError
from .quantization.bnb import FourBit
from .quantization.layers import PackedModule, QuantizedLinear
from .quantization.weights import is_transformers_model

# The fields of an adapter's config that decide its tensors. Others name modules to import, or data to start from.
_SAVED_FIELDS = (
    *("r", "rank_pattern", "bias", "lora_bias", "lora_dropout", "use_dora", "fan_in_fan_out"),
    *("target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("modules_to_save", "trainable_token_indices", "layer_replication"),
)


def _peft() -> Any:
    try:
        return importlib.import_module("peft")
    except ImportError as error:
        raise TargetError("LoRA adapters need peft; install it") from error


def add_saved_adapter(model: nn.Module, settings: Mapping[str, Any]) -> None:
    """Freeze the model and give it the adapters that an adapter_config.json describes."""
    if (kind := settings.get("peft_type")) != "LORA":
        raise UndecidedError(f"of peft's adapters only LORA is modelled, and this one is {kind}; name its base model")
    lora_config = _peft().LoraConfig
    try:
        _inject(model, lora_config(**{name: settings[name] for name in _SAVED_FIELDS if name in settings}))
    except (ValueError, TypeError) as error:
        raise TargetError(f"the adapter does not go with its base model: {error}") from error


def add_lora(model: nn.Module, rank: int) -> None:
    """Freeze the model and give its linear layers adapters."""
    layers = [name for name, module in model.named_modules() if name and _is_linear(module)]
    if not layers:
        raise TargetError(f"--lora finds no linear layer inside {type(model).__name__}")
    targets = "all-linear" if is_transformers_model(model) else layers
    has_conv1d = any(type(module).__name__ == "Conv1D" for module in model.modules())
    _inject(model, _peft().LoraConfig(r=rank, target_modules=targets, fan_in_fan_out=has_conv1d))


def _inject(model: nn.Module, config: object) -> None:
    """Add adapters, in float32 as `get_peft_model` makes them."""
    _peft().inject_adapter_in_model(config, model)
    for name, parameter in model.named_parameters():
        if "lora_" in name and parameter.dtype.itemsize < 4:
            parameter.data = parameter.data.float()
    use_quantized_lora(model)


def _is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D"


def has_adapters(model: nn.Module) -> bool:
    """Whether peft has been at the model, or it has LoRA weights of its own."""
    is_pefts = any(hasattr(module, "peft_config") for module in model.modules())
    return is_pefts or any("lora" in name.lower() for name, _ in model.named_parameters())


def use_quantized_lora(model: nn.Module) -> None:
    """Give LoRA layers over our quantised weights the forward that peft uses for quantised ones that it knows."""
    for module in model.modules():
        is_plain_lora = hasattr(module, "lora_A") and not getattr(module, "lora_variant", None)
        is_quantized = isinstance(getattr(module, "base_layer", None), QuantizedLinear)
        if is_plain_lora and is_quantized and not isinstance(module, _QuantizedLora):
            module.__class__ = _with_quantized_forward(type(module))  # type: ignore[arg-type]


class _QuantizedLora:
    """peft's LoRA layer for quantised weights: it leaves the input to autocast, and casts the update to add it."""

    def forward(self: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if args or kwargs or self.disable_adapters or self.merged:
            return super().forward(x, *args, **kwargs)  # type: ignore[misc,no-any-return]
        base: PackedModule = self.base_layer
        result: Tensor = base(x)
        if isinstance(base.packings["weight"].format, FourBit):
            result = result.clone()
        casts = not torch.is_autocast_enabled()
        for name in filter(self.lora_A.__contains__, self.active_adapters):
            if casts:
                x = x.to(self.lora_A[name].weight.dtype)
            update = self.lora_B[name](self.lora_A[name](self.lora_dropout[name](x))) * self.scaling[name]
            if casts:
                update = update.to(result.dtype)
            result = result + update
        return result


@cache
def _with_quantized_forward(layer: type) -> type[nn.Module]:
    return type(layer.__name__, (_QuantizedLora, layer), {"__module__": layer.__module__})
