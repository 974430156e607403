"""`--config KEY=VALUE`: changing a config as if it had been written that way."""

from __future__ import annotations

import ast
import copy
import json
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from difflib import get_close_matches
from itertools import cycle, islice
from typing import Any

from ...transformers_private import ATTENTION, EXPERTS, is_before
from ..build_limits import require_buildable
from ..model import TargetError
from .files import Settings, reason

# The names that lead to a field, through sub-configs and nested objects.
Key = tuple[str, ...]
Config = Any

# What `from_pretrained` takes, though a config need not hold it.
_ALWAYS_KNOWN = (
    "architectures",
    "num_labels",
    "quantization_config",
    "attn_implementation",
    "experts_implementation",
    "use_cache",
)
_OLD_NAMES: dict[str, Key] = {
    "torch_dtype": ("dtype",),
    "rope_scaling": ("rope_parameters",),
    "rope_theta": ("rope_parameters", "rope_theta"),
}
_ROPE_KEYS = ("rope_type", "rope_theta", "factor", "original_max_position_embeddings", "partial_rotary_factor")


def parse_overrides(texts: Sequence[str]) -> dict[Key, object]:
    """A value is JSON, a Python literal, or else a string. Commas may separate several changes."""
    overrides = {}
    for part in [part for text in texts for part in re.split(r",\s*(?=[\w.]+=)", text)]:
        key, equals, value = (each.strip() for each in part.partition("="))
        if not equals or not value or not all(key.split(".")):
            raise TargetError(f"cannot read --config {part!r}; write KEY=VALUE, such as num_hidden_layers=2")
        names = tuple(key.split("."))
        overrides[names] = _value(value)
        require_buildable(overrides[names], names[-1])
    return overrides


def _value(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        pass
    try:
        # Through JSON, so that tuples become lists as in a config's file.
        return json.loads(json.dumps(ast.literal_eval(text)))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return text


def unknown_key(key: Key, known: Collection[str]) -> TargetError:
    """The error for a key that the config lacks, with the nearest that it has."""
    name = ".".join(key)
    deeper = [each for each in known if each.rpartition(".")[2] == key[-1] and each != name]
    near = deeper or get_close_matches(name, known, n=3)
    advice = f"did you mean {' or '.join(near)}?" if near else f"it has {', '.join(sorted(known)[:40])}"
    return TargetError(f"the config has no {name}; {advice}")


def overridden(config: Config, texts: Sequence[str]) -> tuple[Config, list[str]]:
    """A transformers config with the changes, and a sentence on the fields that followed them.

    A saved config holds derived fields too, such as `head_dim` and `layer_types`. One counts as derived if the config
    gives it the same value when it is left out. Those are left out, so that the config derives them again.
    """

    def build(settings: Settings) -> Config:
        built = type(config).from_dict(copy.deepcopy(settings))
        if settings.get("attn_implementation") and is_before(5, 0):
            # Some of these releases drop it.
            setattr(built, ATTENTION, settings["attn_implementation"])
        return built

    # `to_dict` leaves out the choices of kernels.
    kernels = {name.lstrip("_"): getattr(config, name, None) for name in (ATTENTION, EXPERTS)}
    if is_before(4, 54) and kernels["attn_implementation"] == "eager":
        # There a config that names no kernel says so too.
        kernels = {}
    before = config.to_dict()
    changes = {full: value for key, value in parse_overrides(texts).items() for full in _resolved(config, key)}
    settings = _without_derived(before, build) | {name: each for name, each in kernels.items() if each}
    for key, value in changes.items():
        _change(settings, config, key, value)
    try:
        changed = build(settings)
    except Exception as error:
        raise TargetError(f"the config does not take --config {' '.join(texts)}: {reason(error)}") from error
    after = dict(_fields(changed.to_dict()))
    for key, value in changes.items():
        if isinstance(value, int | float) and after.get(key, value) != value:
            raise TargetError(f"--config {'.'.join(key)}={value} has no effect: the config makes it {after[key]}")
    followed = [
        ".".join(key) + (f"={after[key]}" if isinstance(after[key], int | float) else "")
        for key, value in _fields(before)
        if after.get(key, value) != value and not any(key[: len(each)] == each for each in changes)
    ]
    return changed, [f"These fields follow from --config: {', '.join(followed)}."] if followed else []


def _is_config(item: object) -> bool:
    return hasattr(item, "attribute_map")


def _fields(settings: Settings) -> Iterator[tuple[Key, object]]:
    """Each field, with those of sub-configs in their place."""
    for name, value in settings.items():
        if isinstance(value, dict) and "model_type" in value:
            yield from (((name, *key), each) for key, each in _fields(value))
        else:
            yield (name,), value


def _owner(config: Config, key: Key) -> tuple[Config, int]:
    """The innermost config on the way to a key, and how many of the key's names lead to it."""
    depth = 0
    while depth < len(key) - 1 and _is_config(getattr(config, key[depth], None)):
        config, depth = getattr(config, key[depth]), depth + 1
    return config, depth


def _resolved(config: Config, key: Key) -> list[Key]:
    """The fields that a key sets, under the names that the config stores."""
    owner, depth = _owner(config, key)
    fields, (name, *inner) = owner.to_dict(), key[depth:]
    name = owner.attribute_map.get(name, name)
    if name == "dtype" and "torch_dtype" in fields:
        name = "torch_dtype"
    if name in _OLD_NAMES and _OLD_NAMES[name][0] in fields and name not in fields:
        name, *inner = *_OLD_NAMES[name], *inner
    is_known = name in fields or name in _ALWAYS_KNOWN
    if inner and is_known and name != "quantization_config":
        holder = _at(fields, (name, *inner[:-1]))
        is_known = isinstance(holder, dict) and (inner[-1] in holder or inner[-1] in _ROPE_KEYS)
    if not is_known:
        known = [".".join(each) for each, _ in _fields(config.to_dict()) if not each[-1].startswith("_")]
        raise unknown_key(key, [*known, *(".".join((*key[:depth], each)) for each in owner.attribute_map)])
    # Older files of composite models repeat the text's fields at the top, where nothing reads them.
    is_copy = not hasattr(type(owner), name) and name in (fields.get("text_config") or ())
    return [(*key[:depth], *place, name, *inner) for place in ([(), ("text_config",)] if is_copy else [()])]


def _at(settings: Any, key: Key) -> Any:
    for name in key:
        settings = settings.get(name) if isinstance(settings, dict) else None
    return settings


def _without_derived(settings: Settings, build: Callable[[Settings], Config]) -> Settings:
    expected, kept = build(settings).to_dict(), copy.deepcopy(settings)
    for key, value in _fields(settings):
        if key[-1] == "model_type" or value is None:
            continue
        holder = _at(kept, key[:-1])
        del holder[key[-1]]
        try:
            is_derived = build(kept).to_dict() == expected
        except Exception:
            is_derived = False
        if not is_derived:
            holder[key[-1]] = copy.deepcopy(value)
    return kept


def _change(settings: Settings, config: Config, key: Key, value: object) -> None:
    owner, depth = _owner(config, key)
    holder, name = _at(settings, key[:depth]), key[depth]
    old = owner.to_dict().get(name)
    if len(key) > depth + 1:
        if holder.get(name) is None:
            holder[name] = copy.deepcopy(old) or {}
        nested = _at(holder, key[depth:-1])
        if not isinstance(nested, dict):
            raise TargetError(f"the config's {'.'.join(key[:-1])} has no fields")
        nested[key[-1]] = value
        return
    if name == "rope_parameters" and isinstance(value, dict | None) and "rope_theta" in (old or {}):
        value = {"rope_theta": old["rope_theta"]} | (value or {})
    elif isinstance(value, dict) and _is_config(getattr(owner, name, None)):
        value = holder[name] | value
    elif name == "architectures" and isinstance(value, str):
        value = [value]
    elif name == "num_labels":
        holder.pop("id2label", None)
        holder.pop("label2id", None)
    elif name == owner.attribute_map.get("num_hidden_layers", "num_hidden_layers") and isinstance(value, int):
        _resize_lists(holder, old, value)
    holder[name] = value


def _resize_lists(settings: Settings, old_layers: int, layers: int) -> None:
    """Cuts or repeats the lists that have an entry for each layer. A short list may have that length by chance."""
    for name, each in settings.items():
        is_for_layers = "layer" in name or "block" in name or (old_layers > 4 and "token" not in name)
        if isinstance(each, list) and len(each) == old_layers and is_for_layers:
            settings[name] = list(islice(cycle(each), max(layers, 0)))
