"""A transformers model's KV cache as an input of a trace."""

from __future__ import annotations

from typing import Any

import torch

from ...core.devices import CPU, as_device
from ...core.dtypes import int64
from ...core.layout import contiguous
from ...core.tape import Value
from ...graph.structure import instances, map_instances
from ...symbolic import Dim, SpecError
from ...tensor.specs import declared
from ...tracing.target import TraceTarget
from ..hf.caches import cache_parameter
from ..trace.graph_builder import FRONTEND

# The sizes of the prompt that shows what the cache holds.
_ROWS, _TOKENS = 2, 3


def kv_cache(model: torch.nn.Module, batch: str | int | Dim = "batch", past: str | int | Dim = "past") -> Any:
    """A `DynamicCache` without data, to trace a decoder with. It holds `past` tokens for each of `batch` rows.

    A `past` that is given by its name may be 0, so that one program reads the prompt and then each new token. Layers
    with a sliding window keep all tokens too, since a program can tell a position only by the cache's length.
    """
    name = cache_parameter(model.forward) if isinstance(model, torch.nn.Module) else None
    if name is None or not hasattr(model, "config"):
        raise SpecError(f"kv_cache needs a transformers model that takes a cache, not a {type(model).__name__}")
    refusal = (
        f"{type(model).__name__} does not keep just keys and values for each token, so kv_cache cannot describe it"
    )
    if getattr(model.config, "is_encoder_decoder", False):
        raise SpecError(f"{refusal}; pass a cache that holds specs")

    from transformers import DynamicCache

    device = next(model.parameters()).device
    tokens = declared(contiguous((_ROWS, _TOKENS), int64, CPU if device.type == "meta" else as_device(device)))
    arguments = {"input_ids": tokens, name: DynamicCache(), "use_cache": True, "return_dict": True}
    traced = TraceTarget(model, (), arguments, FRONTEND, FRONTEND.capture_modes()).trace(None, {})
    if traced.error is not None:
        raise SpecError(f"{type(model).__name__} fails with an empty DynamicCache: {traced.error}") from traced.error
    cache = next((part for part in traced.graph.result.values() if isinstance(part, DynamicCache)), None)
    shapes = [value.shape for value in instances(Value, cache).values()]
    if not shapes or any(len(shape) != 4 or (shape[0], shape[2]) != (_ROWS, _TOKENS) for shape in shapes):
        raise SpecError(f"{refusal}; pass a cache that holds specs")
    rows = Dim(batch) if isinstance(batch, str) else batch
    length = Dim(past, min=0) if isinstance(past, str) else past

    def general(value: Value) -> Any:
        _, heads, _, width = value.shape
        return declared(contiguous((rows, heads, length, width), value.dtype, value.device))

    return map_instances(Value, general, cache)
