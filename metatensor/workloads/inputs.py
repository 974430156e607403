"""Reading `--input` and `--arg`."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..core.layout import Layout
from ..symbolic import SpecError
from ..tensor.specs import parse_layout
from ..tracing.frontend import unmarked
from .dims import Declarations
from .model import Target, TargetError
from .references import literal

_NAMED = re.compile(r"\s*([^\W\d]\w*(?:\.\w+|\[['\"]?\w+['\"]?\])*)\s*=(.*)", re.DOTALL)


def split_name(text: str) -> tuple[str | None, str]:
    """`x=float32[3]` as `x` and `float32[3]`. The name is None if there is none, and `xs[0]` is `xs.0`."""
    match = _NAMED.fullmatch(text)
    return (re.sub(r"['\"\]]", "", match[1]).replace("[", "."), match[2]) if match else (None, text)


def parse_inputs(target: Target, texts: Sequence[str], dims: Sequence[str]) -> tuple[list[Layout], dict[str, Layout]]:
    """The positional and the named inputs, with the target's defaults for those that are missing."""
    declarations, given = Declarations(dims, target.examples), list(map(split_name, texts))
    positional = [parse_layout(text, declarations.size) for name, text in given if name is None]
    named = {name: parse_layout(text, declarations.size) for name, text in given if name is not None}
    if len(positional) + len(named) < len(given):
        raise SpecError("two inputs have the same name")
    for name, text in list(target.default_inputs.items())[len(positional) :]:
        if name in named or name.replace("input_ids", "inputs_embeds") in named:
            continue
        default = {name: parse_layout(text, declarations.size)}
        # The main input goes first, as the user would write it.
        named = default | named if name.startswith(("input", "pixel")) else named | default
    declarations.require_all_used()
    return positional, named


def parse_arguments(texts: Sequence[str]) -> dict[str, object]:
    """The values of `--arg`, by name."""
    arguments = {}
    for name, value in map(split_name, texts):
        if name is None or name in arguments:
            raise SpecError(f"cannot read --arg {value!r}; give each a name of its own, as in causal=True")
        arguments[name] = literal(value)
    return arguments


def require_fitting(function: Callable[..., Any], args: Sequence[object], kwargs: Mapping[str, object]) -> None:
    """Raise `TargetError` if the function's signature refuses these arguments."""
    function = unmarked(function)
    try:
        inspect.signature(getattr(function, "forward", function)).bind(*args, **kwargs)
    except TypeError as error:
        raise TargetError(f"the inputs do not fit the target: {error}") from None
    except ValueError:
        pass


def nested(inputs: Mapping[str, object]) -> dict[str, Any]:
    """The keyword arguments, where `conditions.text` names an item of a dictionary, and `images.0` one of a list."""
    arguments: dict[str, Any] = {}
    for name, value in inputs.items():
        if inner := [other for other in inputs if other.startswith(f"{name}.")]:
            raise SpecError(f"the input {name} is a tensor, so it cannot hold {inner[0]}")
        *outer, last = name.split(".")
        holder = arguments
        for key in outer:
            holder = holder.setdefault(key, {})
        holder[last] = value
    return {name: _with_lists(item, name, inputs) for name, item in arguments.items()}


def _with_lists(item: Any, name: str, inputs: Mapping[str, object]) -> Any:
    if name in inputs:
        return item
    items = {key: _with_lists(inner, f"{name}.{key}", inputs) for key, inner in item.items()}
    if not all(key.isdecimal() for key in items):
        return items
    positions = list(map(str, range(len(items))))
    if missing := [position for position in positions if position not in items]:
        raise SpecError(f"the list {name} has no item {missing[0]}")
    return [items[position] for position in positions]


def with_omissions(target: Target, positional: Sequence[object], named: Mapping[str, object]) -> Target:
    """The target, with an assumption for each kind of optional input that it does not get."""
    if not target.omissions:
        return target
    parameters = inspect.signature(getattr(target.function, "forward", target.function)).parameters
    given = {*list(parameters)[: len(positional)], *named}
    sentences = [omission.sentence for omission in target.omissions if given.isdisjoint(omission.names)]
    return replace(target, assumptions=[*target.assumptions, *sentences])
