"""A model's own plan for tensor parallelism: which of its layers are split, in which style, and whether they can be."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from fnmatch import translate
from functools import cache
from typing import NamedTuple

import torch

from ...graph.structure import join
from ...symbolic import SpecError
from ...tracing.dispatch import current
from ...transformers_private import EXPERT_PLAN, TENSOR_PLAN

Module = torch.nn.Module
_LAYER_PLANS, _EXPERT_PLANS = ("tp_plan", TENSOR_PLAN), ("ep_plan", EXPERT_PLAN)
_HEAD_WIDTHS = ("head_dim", "head_size", "attention_head_size")
_HEAD_COUNTS = ("num_heads", "n_heads", "n_head", "num_attention_heads", "num_key_value_heads", "n_kv_heads")


class Entry(NamedTuple):
    """What a plan says of one module, or of one of its weights."""

    path: str
    module: Module
    # A name such as "colwise", or one of PyTorch's `ParallelStyle`s.
    style: object
    weight: str | None = None


def plan_of(model: Module, added: Mapping[str, object]) -> list[Entry]:
    """The entries in the order of the modules, with those for a module's weights before its own.

    `added` has styles for layers that the model's plan may leave out.
    """
    layers, experts = _patterns(model, _LAYER_PLANS), _patterns(model, _EXPERT_PLANS)
    if not layers:
        raise SpecError(
            f"{type(model).__name__} has no plan for tensor parallelism; give it a `_tp_plan` such as "
            "{'blocks.*.up': 'colwise', 'blocks.*.down': 'rowwise'}, or shard it with FSDP"
        )
    entries = list(_matches(model, layers | experts))
    if not entries:
        raise SpecError(f"the plan of {type(model).__name__} names none of its layers: {', '.join(layers)}")
    named = {entry.module for entry in entries}
    entries += [entry for entry in _matches(model, added) if entry.module not in named]
    return _without_half_ties(model, entries)


def _own_path(path: str) -> str:
    """A module's path without the wrappers of adapters, of which a plan knows nothing."""
    return ".".join(part for part in path.split(".") if part != "base_layer")


def _patterns(model: Module, attributes: tuple[str, ...]) -> dict[str, object]:
    """The plans of all modules as one. The outermost has the last word."""
    patterns: dict[str, object] = {}
    for path, module in model.named_modules():
        # `getattr` alone would find the plan of an inner model on a wrapper that forwards attributes.
        plans = [getattr(module, name) for name in attributes if name in vars(module) or hasattr(type(module), name)]
        if TENSOR_PLAN in attributes and module is getattr(module, "base_model", False):
            # transformers 4.55 leaves it in the config until it splits the model.
            plans.append(getattr(vars(module).get("config"), "base_model_tp_plan", None))
        for pattern, style in next((plan for plan in plans if isinstance(plan, Mapping)), {}).items():
            patterns.setdefault(join(_own_path(path), pattern), style)
    return patterns


@cache
def _expressions(pattern: str) -> list[re.Pattern[str]]:
    return [re.compile(translate(part)) for part in pattern.split(".")]


def _style_for(path: str, patterns: Mapping[str, object]) -> object:
    """The style of the first pattern that matches. A wildcard stays within one part, as in `parallelize_module`."""
    parts = path.split(".")
    for pattern, style in patterns.items():
        wanted = _expressions(pattern)
        if len(wanted) == len(parts) and all(map(re.Pattern.match, reversed(wanted), reversed(parts))):
            return style
    return None


def _matches(model: Module, patterns: Mapping[str, object]) -> Iterator[Entry]:
    for full_path, module in model.named_modules():
        path = _own_path(full_path)
        for name in (*dict(module.named_parameters(recurse=False)), *getattr(module, "packings", ())):
            if (style := _style_for(join(path, name), patterns)) is not None:
                yield Entry(path, module, style, name)
        if (style := _style_for(path, patterns)) is not None:
            yield Entry(path, module, style)


def _without_half_ties(model: Module, entries: list[Entry]) -> list[Entry]:
    """Drop the entries whose weights are tied to a layer that the plan does not name."""
    planned = {entry.module for entry in entries}
    outside = {
        weight for module in model.modules() if module not in planned for weight in module.parameters(recurse=False)
    }
    whole = {entry.path for entry in entries if not outside.isdisjoint(entry.module.parameters(recurse=False))}
    if whole:
        current().memory.assume(f"{', '.join(sorted(whole))} stays whole, since it is tied to a layer that does.")
    return [entry for entry in entries if entry.path not in whole]


def require_even_split(model: Module, entry: Entry, ranks: int) -> None:
    """For a layer whose output stays split: each rank must get whole heads, and as many features as any other."""
    features = getattr(entry.module, "out_features", None)
    if features is None:
        return
    parent = model.get_submodule(entry.path.rpartition(".")[0])
    widths = [size for name in _HEAD_WIDTHS if isinstance(size := getattr(parent, name, None), int) and size > 0]
    counts = [features // width for width in widths if features % width == 0][:1]
    counts += [size for name in _HEAD_COUNTS if isinstance(size := getattr(parent, name, None), int)]
    for count, what in *[(heads, "heads") for heads in counts], (features, "output features"):
        if count % ranks:
            raise SpecError(f"{ranks} ranks cannot share the {count} {what} of {entry.path} evenly")
