"""The weights of a model that could be quantised, under each name by which a config may know them."""

from __future__ import annotations

import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from math import prod

import torch
from torch import nn

from ... import transformers_private
from ...graph.structure import join

# The layers that checkpoints have for each expert, where transformers has one fused weight for all of them.
_EXPERT_LAYERS = {
    "gate_up_proj": ("gate_proj", "up_proj", "w1", "w3"),
    "up_proj": ("up_proj", "w1"),
    "down_proj": ("down_proj", "w2"),
}


class LayerKind(Enum):
    """The sort of module that holds a weight."""

    LINEAR = auto()
    # A subclass of `nn.Linear`.
    CUSTOM_LINEAR = auto()
    # The linear layer of GPT-2, whose weight is transposed.
    CONV1D = auto()
    # One 3-D weight for all the experts of a layer.
    EXPERTS = auto()
    EMBEDDING = auto()


@dataclass(frozen=True)
class Weight:
    """One matrix of `rows` outputs and `columns` inputs, or a `stack` of them."""

    module: nn.Module
    attribute: str
    kind: LayerKind
    # The path of its layer comes first, and then what checkpoints call that.
    names: tuple[str, ...]
    rows: int
    columns: int
    stack: tuple[int, ...] = ()

    @property
    def count(self) -> int:
        return prod(self.stack) * self.rows * self.columns

    @property
    def is_plain_layer(self) -> bool:
        """Whether its module does nothing but the product."""
        return self.kind is LayerKind.CONV1D or type(self.module).forward is nn.Linear.forward

    def is_named_by(self, patterns: Iterable[str]) -> bool:
        """Whether a pattern names it or a module around it, as `mlp`, `model.layers.3` and `layers.*.mlp` do."""
        return any(_is_part_of(name, pattern) for pattern in patterns for name in self.names)


def _is_part_of(name: str, pattern: str) -> bool:
    pattern = pattern.removesuffix(".weight").strip(".")
    if f".{pattern}." in f".{name}.":
        return True
    if re.fullmatch(r"[\w.]*", pattern):
        return False
    # Configs write both regular expressions and the shell's wildcards.
    for expression in pattern, re.escape(pattern).replace(r"\*", ".*"):
        with suppress(re.error):
            if re.search(rf"(^|\.)(?:{expression})($|\.)", name):
                return True
    return False


def is_transformers_model(model: nn.Module) -> bool:
    """Whether a model is one of transformers'. That library is not imported to find out."""
    library = sys.modules.get("transformers.modeling_utils")
    return library is not None and isinstance(model, library.PreTrainedModel)


def weights_of(model: nn.Module) -> Iterator[Weight]:
    """Yield the weights that can be quantised. Tied weights and adapters stay dense, so they are left out."""
    owners = Counter(id(parameter) for module in model.modules() for parameter in module.parameters(recurse=False))
    saved_name = _checkpoint_naming(model)
    for path, module in model.named_modules():
        if "lora_" in path:
            continue
        path = path.removesuffix(".base_layer")
        paths = tuple(dict.fromkeys([path, saved_name(path)]))
        for attribute, parameter in module.named_parameters(recurse=False):
            if owners[id(parameter)] > 1 or nn.parameter.is_lazy(parameter) or not parameter.is_floating_point():
                continue
            if parameter.ndim == 2 and attribute == "weight" and (kind := _kind_of(module)):
                rows, columns = parameter.shape[::-1] if kind is LayerKind.CONV1D else parameter.shape
                yield Weight(module, attribute, kind, paths, rows, columns)
            elif parameter.ndim == 3 and _holds_experts(module, path) and min(parameter.shape[1:]) > 1:
                yield _expert_weight(module, attribute, paths)


def _kind_of(module: nn.Module) -> LayerKind | None:
    if isinstance(module, nn.Linear):
        return LayerKind.LINEAR if type(module) is nn.Linear else LayerKind.CUSTOM_LINEAR
    if isinstance(module, nn.Embedding):
        return LayerKind.EMBEDDING
    return LayerKind.CONV1D if type(module).__name__ == "Conv1D" and hasattr(module, "nf") else None


def _holds_experts(module: nn.Module, path: str) -> bool:
    is_named_so = re.search("expert|moe", f"{type(module).__name__} {path.rpartition('.')[2]}", re.IGNORECASE)
    return (bool(is_named_so) or hasattr(module, "num_experts")) and not hasattr(module, "kernel_size")


def _expert_weight(module: nn.Module, attribute: str, paths: tuple[str, ...]) -> Weight:
    experts, rows, columns = getattr(module, attribute).shape
    if _is_transposed(module):
        rows, columns = columns, rows
    layers = [attribute, *[f"0.{name}" for name in _EXPERT_LAYERS.get(attribute, ())]]
    names = tuple(join(path, layer) for path in paths for layer in layers)
    if attribute == "gate_up_proj" and rows % 2 == 0:
        # The two halves were quantised apart, each with its own scales.
        return Weight(module, attribute, LayerKind.EXPERTS, names, rows // 2, columns, (experts, 2))
    return Weight(module, attribute, LayerKind.EXPERTS, names, rows, columns, (experts,))


def _is_transposed(experts: nn.Module) -> bool:
    """Whether each matrix lies as inputs by outputs."""
    if hasattr(experts, "is_transposed"):
        return bool(experts.is_transposed)
    up, down = getattr(experts, "gate_up_proj", None), getattr(experts, "down_proj", None)
    return up is not None and down is not None and up.shape[1:] == (down.shape[2], 2 * down.shape[1])


def _checkpoint_naming(model: nn.Module) -> Callable[[str], str]:
    """Make a function from a module's path to its path in checkpoints, since transformers renames some on loading."""
    if not is_transformers_model(model):
        return lambda path: path
    try:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightRenaming
    except ImportError:
        return lambda path: path
    conversions = get_model_conversion_mapping(model, add_legacy=False)
    renamings = [each.reverse_transform() for each in reversed(conversions) if isinstance(each, WeightRenaming)]

    def saved_name(path: str) -> str:
        key = f"{path}.weight"
        for renaming in renamings:
            key, _ = renaming.rename_source_key(key)
        return key.removesuffix(".weight")

    return saved_name


def output_layers(model: nn.Module) -> list[str]:
    """What transformers leaves dense by default: the output embedding, and the layer with the last weight."""
    if not is_transformers_model(model):
        return [path for path, _ in model.named_modules() if path.rpartition(".")[2] == "lm_head"]
    head = model.get_output_embeddings()  # type: ignore[operator]
    last = [name.removesuffix(".weight") for name, _ in model.named_parameters()][-1:]
    return [path for path, module in model.named_modules() if module is head or path in last]


def float32_modules(model: nn.Module) -> list[str]:
    """The modules that a transformers model wants in full precision, such as T5's `wo`."""
    return list(getattr(model, transformers_private.FLOAT32_MODULES, None) or ())


def main_dtype(model: nn.Module) -> torch.dtype:
    """The dtype of most of the floating-point weights."""
    counts: Counter[torch.dtype] = Counter()
    for parameter in model.parameters():
        if parameter.is_floating_point() and not nn.parameter.is_lazy(parameter):
            counts[parameter.dtype] += parameter.numel()
    return max(counts, key=counts.__getitem__, default=torch.get_default_dtype())
