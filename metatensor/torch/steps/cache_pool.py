"""A server's KV cache: room for every position of every sequence, laid out after the model's own cache."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from ...core.layout import Shape
from ...core.memory_annotations import KV_CACHE
from ...hardware.servers import paged_attention_flops
from ...symbolic import Size, SpecError
from ...tracing.dispatch import current
from ..engine.conversion import TORCH_DTYPES
from ..hf.caches import LIBRARY, layers_of, name_in_cache, tensors_of

# What servers call the dtypes of a cache, beside PyTorch's names.
_DTYPE_NAMES = {"fp8": "float8_e4m3fn", "fp8_e4m3": "float8_e4m3fn", "fp8_e5m2": "float8_e5m2"}
_DTYPE_NAMES |= {"float8": "float8_e4m3fn", "fp16": "float16", "half": "float16", "bf16": "bfloat16", "fp32": "float32"}

# `PAGED_ATTENTION`, as PyTorch's code can call it.
_operators = torch.library.Library("serving", "FRAGMENT")
_operators.define("paged_attention(Tensor keys, Tensor values, int heads, int width, int done) -> ()")
torch.library.register_fake("serving::paged_attention", lambda *arguments: None, lib=_operators)


@register_flop_formula(torch.ops.serving.paged_attention)
def _attention_flops(keys: Shape, values: Shape, heads: int, width: int, done: int, **_: object) -> Size:
    return paged_attention_flops(keys, heads, width, done)


def cache_dtype_named(name: torch.dtype | str | None) -> torch.dtype | None:
    """None for `auto`, which is the model's own."""
    text = str(name or "auto").strip().lower().removeprefix("torch.").replace("-", "_")
    if text == "auto":
        return None
    known = {str(dtype).removeprefix("torch."): dtype for dtype in TORCH_DTYPES.values()}
    dtype = known.get(_DTYPE_NAMES.get(text, text))
    if dtype is None or not (dtype.is_floating_point or dtype == torch.int8):
        raise SpecError(f"a cache cannot be of {name!r}; choose fp8, int8, float16, bfloat16, float32 or auto")
    return dtype


def _attention_layers(cache: object) -> list[Any]:
    return [layer for layer in layers_of(cache) if isinstance(getattr(layer, "keys", None), Tensor)]


def is_told_by_short_prompt(cache: object, length: int) -> bool:
    """Whether only plain keys and values grow with the prompt, which was `length` tokens long."""
    layers = _attention_layers(cache)
    if any(type(layer).__module__ != LIBRARY or hasattr(layer, "compressed_states") for layer in layers):
        return False
    if isinstance(cache, sys.modules[LIBRARY].Cache) and type(cache).__module__ == LIBRARY:
        return True
    others = [tensor for name, tensor in tensors_of(cache) if name not in ("keys", "values")]
    return not any(length in tensor.shape[1:] for tensor in others)


class CachePool:
    """Tensors like those of `cache`, but with `length` positions, or with a layer's window if that is shorter."""

    def __init__(self, cache: object, length: int, dtype: torch.dtype | None) -> None:
        self._length = length
        self._layers = _attention_layers(cache)
        self._attended = [self._for_layer(layer, dtype) for layer in self._layers]
        seen = {id(tensor) for layer in self._layers for tensor in (layer.keys, layer.values)}
        others = {id(tensor): (name, tensor) for name, tensor in tensors_of(cache) if id(tensor) not in seen}
        self._states = [_like(tensor, name, tensor.shape, None) for name, tensor in others.values()]

    def _for_layer(self, layer: Any, dtype: torch.dtype | None) -> list[Tensor]:
        window = getattr(layer, "sliding_window", None)
        positions = self._length if window is None else torch.sym_min(self._length, window)
        # In some layers, the values are the keys.
        held = {"keys": layer.keys} | ({} if layer.values is layer.keys else {"values": layer.values})
        return [
            _like(tensor, name, (*tensor.shape[:-2], positions, tensor.shape[-1]), dtype)
            for name, tensor in held.items()
        ]

    def attend_on_update(self, cache: object, heads: int, is_latent: bool) -> None:
        """Have each layer of a short cache read all of the pool's positions too, when it gets the next token."""
        for layer, pooled in zip(_attention_layers(cache), self._attended):
            keys, values = pooled[0], pooled[-1]
            # A latent is both the key and the value, and the other tensor has the key's rotated part.
            width = keys.shape[-1] * (2 if is_latent else 1) + values.shape[-1]
            done = int(layer.keys.shape[-2]) + 1
            attend = partial(torch.ops.serving.paged_attention, keys, values, heads, width, done)
            if hasattr(layer, "update"):
                layer.update = partial(_update_and, attend, layer.update)
            else:
                attend()

    def description(self) -> str:
        """What the layers keep, for the assumptions."""
        windows = Counter(getattr(layer, "sliding_window", None) for layer in self._layers)
        parts = [
            f"{'every position' if window is None else f'the last {window:,} positions'} in {count} "
            f"layer{'s' * (count != 1)}"
            for window, count in windows.items()
        ]
        dtypes = sorted({str(tensor.dtype).removeprefix("torch.") for pooled in self._attended for tensor in pooled})
        kept = [f"{' and '.join(parts)}, as {' and '.join(dtypes)}"] if parts else []
        if self._states:
            kept.append("the states of its other layers in the model's own dtypes")
        return f"For each sequence, the KV cache holds {', and '.join(kept) or 'nothing'}."


def _update_and(attend: Callable[[], None], update: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    result = update(*args, **kwargs)
    attend()
    return result


def _like(tensor: Tensor, attribute: str, shape: Sequence[int], dtype: torch.dtype | None) -> Tensor:
    made = tensor.new_empty(shape, dtype=dtype)
    current().label(made, KV_CACHE, name_in_cache(tensor) or attribute)
    return made
