"""The recipes by which `from_pretrained` makes a transformers model's weights from a checkpoint.

transformers 5 renames and merges weights as it loads them, and undoes that when it saves. We run both directions on
meta tensors and write down what the loading does, so that a saved program can do the same without PyTorch.
"""

from __future__ import annotations

import copy
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from ... import transformers_private
from ...graph.recipes import CheckpointFormat, Operation, Recipe, RecipeStep
from ...torch_private import DispatchMode, OpOverload

_COPIES = ("clone", "detach", "alias")
_RESHAPES = ("view", "_unsafe_view", "squeeze", "unsqueeze")


def checkpoint_formats(root: torch.nn.Module) -> list[CheckpointFormat]:
    """How the transformers models in a module are saved today, and how they were before their prefixes changed."""
    formats: list[CheckpointFormat] = []
    for prefix, model in _pretrained_models(root, ""):
        for with_old_prefixes in False, True:
            # A conversion that cannot be undone leaves the weights to be matched by their own names.
            with suppress(Exception):
                recipes = _recipes(model, with_old_prefixes)
                found = {prefix + name: recipe for name, recipe in recipes.items() if recipe != name}
                if found and found not in formats:
                    formats.append(found)
    return formats


def _pretrained_models(module: torch.nn.Module, prefix: str) -> Iterator[tuple[str, Any]]:
    library = sys.modules.get("transformers.modeling_utils")
    if library is None:
        return
    if isinstance(module, library.PreTrainedModel):
        yield prefix, module
    else:
        for name, child in module.named_children():
            yield from _pretrained_models(child, f"{prefix}{name}.")


def _recipes(model: Any, with_old_prefixes: bool) -> dict[str, Recipe]:
    from transformers import conversion_mapping
    from transformers import core_model_loading as loading

    transforms = conversion_mapping.get_model_conversion_mapping(model, add_legacy=False)
    unprefixed = [
        transform for transform in transforms if not isinstance(transform, getattr(loading, "PrefixChange", ()))
    ]
    chosen = transforms if with_old_prefixes else unprefixed
    if not chosen or (with_old_prefixes and len(unprefixed) == len(transforms)):
        return {}
    weights = {
        name: torch.empty(weight.shape, device="meta") for name, weight in model.state_dict(keep_vars=True).items()
    }
    saver = copy.copy(model)
    setattr(saver, transformers_private.WEIGHT_CONVERSIONS, chosen)
    checkpoint = loading.revert_weight_conversion(saver, weights)
    recorder = _Recorder({key: torch.empty(saved.shape, device="meta") for key, saved in checkpoint.items()})
    with recorder:
        loaded = _loaded(model, weights, transforms, recorder.sources)
    return {name: recorder.recipes[tensor] for name, tensor in loaded.items() if tensor in recorder.recipes}


def _loaded(
    model: Any, weights: Mapping[str, Tensor], transforms: Sequence[Any], checkpoint: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """The weights as `from_pretrained` converts them. Its own function would also put them into the model."""
    from transformers import core_model_loading as loading

    renamings = [transform for transform in transforms if isinstance(transform, loading.WeightRenaming)]
    converters = [transform for transform in transforms if isinstance(transform, loading.WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    loaded, merging = {}, {}
    for key in sorted(checkpoint, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(key, renamings, converters, model.base_model_prefix, weights)
        if name not in weights:
            continue
        if pattern is None:
            loaded[name] = checkpoint[key]
            continue
        if name not in merging:
            merging[name] = copy.deepcopy(by_pattern[pattern])
        merging[name].add_tensor(name, key, pattern, checkpoint[key])
    for first_name, converter in merging.items():
        for name, tensor in converter.convert(first_name, model=model, config=model.config).items():
            loaded[name] = tensor[0] if isinstance(tensor, list) else tensor
    return loaded


class _Recorder(DispatchMode):
    """Notes the recipe of each tensor that is made from the sources by moving elements. Other tensors get none."""

    def __init__(self, sources: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.sources = sources
        self.recipes: dict[Tensor, Recipe] = {tensor: key for key, tensor in sources.items()}

    def __torch_dispatch__(self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        operands = args[0] if args and isinstance(args[0], list) else args[:1]
        if operands and all(isinstance(operand, Tensor) and operand in self.recipes for operand in operands):
            results = result if isinstance(result, list | tuple) else [result]
            made = _steps(
                func.overloadpacket.__name__, args, results, tuple(self.recipes[operand] for operand in operands)
            )
            self.recipes.update(zip(results, made))
        return result


def _steps(name: str, args: Sequence[Any], results: Sequence[Tensor], operands: tuple[Recipe, ...]) -> list[Recipe]:
    """The recipe for each result of a call, or none if its operator does more than move elements."""
    if name in _COPIES:
        return [operands[0]]
    if name in _RESHAPES:
        return [RecipeStep(Operation.RESHAPE, tuple(results[0].shape), operands)]
    if name in ("cat", "stack"):
        axis = args[1] if len(args) > 1 else 0
        return [RecipeStep(Operation.CONCATENATE if name == "cat" else Operation.STACK, (axis,), operands)]
    if name == "permute":
        return [RecipeStep(Operation.PERMUTE, tuple(args[1]), operands)]
    if name == "transpose":
        order, first, second = list(range(args[0].ndim)), args[1], args[2]
        order[first], order[second] = order[second], order[first]
        return [RecipeStep(Operation.PERMUTE, tuple(order), operands)]
    if name in ("split", "split_with_sizes"):
        axis, start, parts = args[2] if len(args) > 2 else 0, 0, list[Recipe]()
        for part in results:
            parts.append(
                RecipeStep(Operation.SLICE, (axis, args[0].shape[axis], start, start + part.shape[axis]), operands)
            )
            start += part.shape[axis]
        return parts
    if name == "slice" and len(args) == 4:
        axis, length = args[1], args[0].shape[args[1]]
        start, end, _ = slice(args[2], args[3]).indices(length)
        return [RecipeStep(Operation.SLICE, (axis, length, start, end), operands)]
    return []
