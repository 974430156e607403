"""Giving a module the weights that a `quantization_config` describes."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from ...core.cards import chosen_card
from ...hardware.cards import current_card
from ...hardware.servers import VLLM
from ...symbolic import UndecidedError
from ...torch.trace.mode import fake_mode
from .bnb import bitsandbytes
from .compressed import compressed_tensors
from .floats import fbgemm_fp8, fp8, mxfp4
from .gptq_awq import awq, gptq
from .layers import pack
from .method import FUSED_PRODUCTS, Loading, Method
from .settings import Settings
from .weights import LayerKind, Weight, main_dtype, weights_of

_METHODS: dict[str, Callable[[Settings, Loading], Method]] = {
    "bitsandbytes": bitsandbytes,
    "gptq": gptq,
    "awq": awq,
    "fp8": fp8,
    "fbgemm_fp8": fbgemm_fp8,
    "compressed-tensors": compressed_tensors,
    "mxfp4": mxfp4,
}
_ALIASES = {
    "bitsandbytes_4bit": "bitsandbytes",
    "bitsandbytes_8bit": "bitsandbytes",
    "compressed_tensors": "compressed-tensors",
}
_MOST_NAMED = 4


@dataclass(frozen=True)
class Quantized:
    """What `quantize` did to a model."""

    # Such as "AWQ (4 bits, groups of 128)".
    title: str
    assumptions: list[str]
    # False if every weight is still dense, as where the loader expands them.
    is_packed: bool
    # Whether adapters can be trained on top.
    has_backward: bool = True


def quantize(
    model: nn.Module,
    config: Mapping[str, object],
    *,
    on_gpu: bool | None = None,
    keep_dtype: bool = False,
    in_transformers: bool = False,
    in_server: bool = False,
) -> Quantized:
    """Replace a model's dense weights, in place, by fake packed ones on the same device.

    It works inside a trace and outside. A method that is not modelled raises `UndecidedError`, and a malformed config
    `TargetError`, before anything is changed.

    Args:
        config: As in a config.json, or from the `to_dict` of one of transformers' quantisation configs.
        on_gpu: Whether the model will run on the chosen card. By default, whether its weights are there now.
        keep_dtype: Leave the dense weights' dtype, even where the loader would change it, as AWQ's does.
        in_transformers: Do just what transformers does with the current card. It expands compressed-tensors weights,
            and FP8 ones on the CPU, which otherwise stay packed as servers keep them.
        in_server: Load them as vLLM does, whose kernels read packed weights on older cards too.
    """
    settings = Settings(config)
    if on_gpu is None:
        on_gpu = any(parameter.is_cuda for parameter in model.parameters())
    card = None
    if on_gpu:
        card = current_card() if in_transformers or in_server else chosen_card()
    loading = Loading(model, list(weights_of(model)), main_dtype(model), on_gpu, card, in_transformers, in_server)
    method = _METHODS[_method_name(settings)](settings, loading)
    if method.expanded_because:
        note = f"transformers expands the weights of {method.title} to {_name(loading.dtype)}, since"
        return Quantized(method.title, [f"{note} {method.expanded_because}."], is_packed=False)
    formats = [(weight, method.format_of(weight)) for weight in loading.weights]
    packed = [weight for weight, format in formats if format is not None]
    if not packed:
        return Quantized(method.title, [f"No layer of this model is one that {method.title} takes."], is_packed=False)
    dense = [weight for weight, format in formats if format is None and weight.kind is not LayerKind.EMBEDDING]
    notes = [_summary(method, packed, dense), *method.assumptions]
    if in_server:
        notes = [note for note in notes if note != FUSED_PRODUCTS]
        if _method_name(settings) == "bitsandbytes":
            notes.append(f"{VLLM} has no kernels of its own for bitsandbytes; fused ones are assumed.")
    with fake_mode():
        if method.dtype not in (None, loading.dtype) and not keep_dtype:
            _convert(model, loading.dtype, method.dtype)
            notes.append(f"The dense weights are {_name(method.dtype)}, not {_name(loading.dtype)}, for the kernels.")
        for weight, format in formats:
            if format is not None:
                pack(weight, format)
    vars(model).update(method.attributes)
    return Quantized(method.title, notes, is_packed=True, has_backward=method.has_backward)


def _method_name(settings: Settings) -> str:
    if "quant_method" not in settings:
        if "load_in_4bit" in settings or "load_in_8bit" in settings:
            return "bitsandbytes"
        keys = ", ".join(list(settings.values)[:_MOST_NAMED])
        raise UndecidedError(f"the quantization_config names no quant_method, only: {keys}")
    given = str(settings.values["quant_method"])
    name = _ALIASES.get(given.lower(), given.lower())
    if name not in _METHODS:
        raise UndecidedError(f"the quantisation method {given!r} is not modelled; these are: {', '.join(_METHODS)}")
    return name


def _convert(model: nn.Module, old: torch.dtype, new: torch.dtype | None) -> None:
    """Cast the parameters of dtype `old`, as loading does. Buffers and weights that are kept in float32 stay."""
    for parameter in model.parameters():
        if parameter.dtype == old:
            parameter.data = parameter.data.to(new)


def _summary(method: Method, packed: Sequence[Weight], dense: Sequence[Weight]) -> str:
    layers = sum(weight.kind is not LayerKind.EXPERTS for weight in packed)
    parts = [f"{layers} layer{'s' * (layers != 1)}"] if layers else []
    if layers < len(packed):
        parts.append("the experts")
    # The largest come first, and the layers of all blocks go by one name.
    names = [re.sub(r".*\.\d+\.", "", weight.names[0]) for weight in sorted(dense, key=lambda each: -each.count)]
    kept = list(dict.fromkeys(names))
    among = f", {', '.join(kept[:_MOST_NAMED])} included" if kept else ""
    return f"Quantised with {method.title}: {' and '.join(parts)}. The rest stays dense{among}."


def _name(dtype: torch.dtype | None) -> str:
    return str(dtype).removeprefix("torch.")
