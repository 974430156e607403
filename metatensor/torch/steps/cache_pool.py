"""A server's KV cache: pages for every position of every sequence, laid out after the model's own cache."""

from __future__ import annotations

import sys
from collections import Counter, defaultdict
from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...core.memory_annotations import KV_CACHE
from ...hardware.servers import PAGE, STATES_PER_SEQUENCE, padding_layers, page_for_state
from ...symbolic import SpecError
from ...tracing.dispatch import current
from ..engine.conversion import TORCH_DTYPES
from ..hf.caches import LIBRARY, layers_of, name_in_cache, tensors_of

# What servers call the dtypes of a cache, beside PyTorch's names.
_DTYPE_NAMES = {"fp8": "float8_e4m3fn", "fp8_e4m3": "float8_e4m3fn", "fp8_e5m2": "float8_e5m2"}
_DTYPE_NAMES |= {"float8": "float8_e4m3fn", "fp16": "float16", "half": "float16", "bf16": "bfloat16", "fp32": "float32"}
# The attributes of transformers' caches that hold a state of fixed size start so.
_STATE_NAMES = ("conv", "recurrent", "ssm")
# The model types whose recurrent states vLLM keeps in float32 although their configs do not say so.
_FLOAT32_STATES = ("nemotron_h", "kimi_linear")


class PagedLayer(NamedTuple):
    """The keys and values of one attention layer, or its latents."""

    module: str
    window: int | None
    position_bytes: int
    # The features of a head's key and value.
    widths: tuple[int, int]
    dtype: torch.dtype


class State(NamedTuple):
    """One tensor of a recurrent layer, with its bytes for one sequence on this rank."""

    module: str
    attribute: str
    nbytes: int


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
    """Tensors like those of `cache`, but with the pages that a sequence of `length` tokens holds while it decodes."""

    def __init__(self, cache: object, length: int, dtype: torch.dtype | None, model: Any, ranks: int) -> None:
        """`dtype` is that of keys and values, if not the model's. The `ranks` share each recurrent state."""
        self._length, self._config = length, model.config.get_text_config(decoder=True)
        self._tensors: list[Tensor] = []
        self.is_latent = bool(getattr(self._config, "kv_lora_rank", None))
        self.states: list[State] = []
        attended = _attention_layers(cache)
        seen = {id(tensor) for layer in attended for tensor in (layer.keys, layer.values)}
        others = {id(tensor): (name, tensor) for name, tensor in tensors_of(cache) if id(tensor) not in seen}
        for name, tensor in others.values():
            if name.startswith(_STATE_NAMES):
                self._add_state(name, tensor, model.dtype, ranks)
            else:
                self._add(tensor, name, tensor.shape, None)
        self.layers = [_paged(layer, dtype) for layer in attended]
        self.page = PAGE
        if self.layers and self.states:
            position_bytes = max(layer.position_bytes for layer in self.layers)
            self.page = page_for_state(self._state_bytes // self._state_layers, position_bytes, self.is_latent)
        for layer, paged in zip(attended, self.layers):
            for name, tensor in _keys_and_values(layer).items():
                self._add(tensor, name, (*tensor.shape[:-2], self._positions(paged.window), tensor.shape[-1]), dtype)
        if attended:
            self._add_padding(attended[0].keys)

    @property
    def _state_bytes(self) -> int:
        return sum(state.nbytes for state in self.states)

    @property
    def _state_layers(self) -> int:
        return max(Counter(state.attribute for state in self.states).values(), default=0)

    def _positions(self, window: int | None) -> int:
        """Those of a sequence's pages. A window that starts within one page ends within another."""
        whole = (self._length + self.page - 1) // self.page * self.page
        if window is None:
            return whole
        most: int = torch.sym_min(whole, (-(-(window - 1) // self.page) + 1) * self.page)
        return most

    def _add(self, like: Tensor, attribute: str, shape: Sequence[int], dtype: torch.dtype | None) -> None:
        self._tensors.append(like.new_empty(shape, dtype=dtype))
        current().label(self._tensors[-1], KV_CACHE, name_in_cache(like) or attribute)

    def _add_state(self, attribute: str, state: Tensor, dtype: torch.dtype, ranks: int) -> None:
        if not attribute.startswith("conv"):
            config = self._config
            usual = "float32" if config.model_type in _FLOAT32_STATES else None
            named = getattr(config, "mamba_ssm_dtype", None) or getattr(config, "mamba_ssm_cache_dtype", usual)
            dtype = cache_dtype_named(named) or dtype
        elements = -(-int(prod(state.shape[1:])) // ranks)
        self.states.append(State(_module_of(state), attribute, elements * dtype.itemsize))
        self._add(state, attribute, (state.shape[0], STATES_PER_SEQUENCE, elements), dtype)

    def _add_padding(self, keys: Tensor) -> None:
        """All kinds of layers draw on one pool, in groups of equally many pages of one size."""
        kinds: dict[int | None, list[PagedLayer]] = defaultdict(list)
        for layer in self.layers:
            kinds[layer.window].append(layer)
        counts = [len(layers) for layers in kinds.values()] + [self._state_layers] * bool(self.states)
        unused = padding_layers(counts)
        parts = [
            count * layers[0].position_bytes * self._positions(window)
            for (window, layers), count in zip(kinds.items(), unused)
            if count
        ]
        if self.states:
            page_bytes = self.page * max(layer.position_bytes for layer in self.layers)
            parts.append(STATES_PER_SEQUENCE * ((counts[-1] + unused[-1]) * page_bytes - self._state_bytes))
        if parts:
            self._tensors.append(keys.new_empty((keys.shape[0], sum(parts)), dtype=torch.uint8))
            current().label(self._tensors[-1], KV_CACHE, "padding")

    def description(self) -> str:
        """What the layers keep, for the assumptions."""
        parts = [
            f"{'every position' if window is None else f'the last {window:,} positions'} in {count} "
            f"layer{'s' * (count != 1)}"
            for window, count in Counter(layer.window for layer in self.layers).items()
        ]
        dtypes = " and ".join(sorted({str(layer.dtype).removeprefix("torch.") for layer in self.layers}))
        kept = [f"{' and '.join(parts)}, as {dtypes} in pages of {self.page:,}"] if parts else []
        if self.states:
            kept.append(f"{STATES_PER_SEQUENCE} states of each recurrent layer, as with prefix caching")
        return f"For each sequence, the KV cache holds {', and '.join(kept) or 'what that of the model does'}."


def _keys_and_values(layer: Any) -> dict[str, Tensor]:
    """In some layers, the values are the keys."""
    return {"keys": layer.keys} | ({} if layer.values is layer.keys else {"values": layer.values})


def _paged(layer: Any, dtype: torch.dtype | None) -> PagedLayer:
    tensors, dtype = _keys_and_values(layer).values(), dtype or layer.keys.dtype
    elements = sum(int(prod(tensor.shape[1:-2]) * tensor.shape[-1]) for tensor in tensors)
    widths = int(layer.keys.shape[-1]), int(layer.values.shape[-1])
    window = getattr(layer, "sliding_window", None)
    return PagedLayer(_module_of(layer.keys), window, elements * dtype.itemsize, widths, dtype)


def _module_of(tensor: Tensor) -> str:
    return name_in_cache(tensor).rpartition(".")[0]
