"""transformers' caches: which tensors they hold, and labelling those as `kv cache` whenever they are written."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ... import transformers_private
from ...core.memory_annotations import KV_CACHE
from ...graph.structure import join
from ...runtime.patching import Patch
from ...tracing.dispatch import current

LIBRARY = "transformers.cache_utils"
# transformers is renaming `past_key_values` to `cache`, and recurrent models have names of their own.
_PARAMETERS = ("cache", "past_key_values", "cache_params", "state")
# Most attributes of a layer have these types, for which asking `Mapping` is slow.
_SETTINGS = (bool, int, type(None), torch.dtype, torch.device)
_REORDERING = ("reorder_cache", "batch_repeat_interleave", "batch_select_indices")


def cache_parameter(forward: Callable[..., Any]) -> str | None:
    """The name under which a model's `forward` takes its cache, and its output returns it."""
    parameters = inspect.signature(forward).parameters
    return next((name for name in _PARAMETERS if name in parameters), None)


def generation_options(forward: Callable[..., Any]) -> dict[str, int]:
    """Return the arguments with which `generate` has a model fill its cache, and make only the last logits."""
    keeps_last = "logits_to_keep" in inspect.signature(forward).parameters
    return {"use_cache": True, "logits_to_keep": 1} if keeps_last else {"use_cache": True}


def patches() -> list[Patch]:
    """Patch the methods that give a cache's layer new tensors."""
    base, found = sys.modules[LIBRARY].Cache, []
    # In early releases each class of cache has its own methods.
    for owner in [base, *base.__subclasses__()] if transformers_private.is_before(4, 54) else [base]:
        found += [Patch(owner, name, _reordering) for name in _REORDERING if name in vars(owner)]
        for name, method in vars(owner).items():
            if name.startswith("update") and "layer_idx" in (parameters := list(inspect.signature(method).parameters)):
                found.append(Patch(owner, name, _WRITERS[parameters.index("layer_idx")]))
    return found


def layers_of(cache: Any) -> Sequence[Any]:
    """Return a cache's layers. Lists of keys and of values, as transformers 4 has them, are paired up as layers."""
    if hasattr(cache, "layers"):
        layers: Sequence[Any] = cache.layers
        return layers
    pairs = zip(getattr(cache, "key_cache", ()), getattr(cache, "value_cache", ()))
    # A layer without attention has an empty placeholder.
    return [SimpleNamespace(keys=k, values=v) if getattr(k, "ndim", 0) > 2 else None for k, v in pairs]


def _writing(position: int, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    index = args[position] if position < len(args) else kwargs["layer_idx"]
    _label_layer(layers_of(args[0])[index], index)
    return result


# By the position of the layer's index among the arguments. A patch's function must be the same object in every trace.
_WRITERS = [partial(_writing, position) for position in range(8)]


def _reordering(original: Callable[..., Any], cache: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = original(cache, *args, **kwargs)
    for index, layer in enumerate(layers_of(cache)):
        _label_layer(layer, index)
    return result


def _label_layer(layer: object, index: int) -> None:
    recorder = current()
    module = "" if recorder.scope is None else recorder.scope.path
    for name, tensor in tensors_of(layer):
        recorder.label(tensor, KV_CACHE, join(module, f"{name}[{index}]"))


def tensors_of(holder: object, name: str = "state") -> Iterator[tuple[str, Tensor]]:
    """The tensors in a cache of any class or in one of its layers, each after its attribute. Counters are left out."""
    if isinstance(holder, Tensor):
        if holder.ndim > 1:
            yield name, holder
    elif type(holder) in _SETTINGS:
        return
    elif isinstance(holder, Mapping | list | tuple):
        for part in holder.values() if isinstance(holder, Mapping) else holder:
            yield from tensors_of(part, name)
    elif hasattr(holder, "__dict__") and not callable(holder) and not isinstance(holder, torch.nn.Module):
        for attribute, part in vars(holder).items():
            if attribute != "config":
                yield from tensors_of(part, attribute)


def label_cache(cache: object) -> None:
    """Label what a cache of a class of its own holds, which was not seen as it was written."""
    recorder = current()
    for name, tensor in tensors_of(cache):
        if not name_in_cache(tensor):
            recorder.label(tensor, KV_CACHE, name)


def name_in_cache(tensor: Any) -> str:
    """Such as `layers.0.attention.keys[0]`, or nothing for a tensor that is not labelled as part of a cache."""
    label = current().label_of(tensor)
    return label.name if label is not None and label.kind == KV_CACHE else ""
