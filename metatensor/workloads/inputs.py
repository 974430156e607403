"""Reading `--input`, `--arg` and `--dim`."""

from __future__ import annotations

import inspect
import math
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..core.layout import Layout
from ..symbolic import Dim, Size, SpecError
from ..tensor.specs import parse_layout
from ..tracing.frontend import unmarked
from .model import Target, TargetError
from .references import literal

_NAMED = re.compile(r"\s*([^\W\d]\w*(?:\.\w+|\[['\"]?\w+['\"]?\])*)\s*=(.*)", re.DOTALL)
_NUMBER = r"[0-9][0-9_]{0,30}"
_DIM = re.compile(
    rf"(?:(?P<low>{_NUMBER})(?P<low_relation><=?))?"
    r"(?P<name>[^\W\d]\w*)"
    rf"(?:(?P<relation><=?|>=?|==?)(?P<bound>{_NUMBER})|%(?P<multiple>{_NUMBER})==0)?"
)


def split_name(text: str) -> tuple[str | None, str]:
    """`x=float32[3]` as `x` and `float32[3]`. The name is None if there is none, and `xs[0]` is `xs.0`."""
    match = _NAMED.fullmatch(text)
    return (re.sub(r"['\"\]]", "", match[1]).replace("[", "."), match[2]) if match else (None, text)


@dataclass
class _Range:
    """The sizes that meet every `--dim` of one name."""

    low: int | None = None
    high: int | None = None
    multiple: int = 1

    def narrow(self, match: re.Match[str]) -> None:
        if match["low"]:
            self._at_least(int(match["low"]) + 1 if match["low_relation"] == "<" else int(match["low"]))
        if match["multiple"]:
            self.multiple = math.lcm(self.multiple, int(match["multiple"]))
        if match["bound"]:
            bound, relation = int(match["bound"]), match["relation"]
            if not relation.startswith("<"):
                self._at_least(bound + 1 if relation == ">" else bound)
            if not relation.startswith(">"):
                self._at_most(bound - 1 if relation == "<" else bound)

    def _at_least(self, low: int) -> None:
        self.low = low if self.low is None else max(self.low, low)

    def _at_most(self, high: int) -> None:
        self.high = high if self.high is None else min(self.high, high)

    @property
    def least(self) -> int:
        return 1 if self.low is None else self.low

    @property
    def is_empty(self) -> bool:
        return not self.multiple or (self.high is not None and self.high - self.high % self.multiple < self.least)

    def size(self, name: str) -> Size:
        # Even `n>=1` is a promise, so it must differ from a size of which nothing was said.
        says_nothing = self.least == self.multiple == 1 and self.high is None
        return Dim(name, self.least, sys.maxsize if says_nothing else self.high, self.multiple)


class Declarations:
    """What `--dim` says of each size. Where it names one several times, all hold."""

    def __init__(self, texts: Sequence[str], examples: dict[str, int]) -> None:
        self._limits: dict[str, _Range] = {}
        self._examples, self._used = examples, set[str]()
        said: dict[str, list[str]] = {}
        for part in [part for text in texts for part in text.split(",")]:
            match = _DIM.fullmatch("".join(part.split()))
            if match is None or not (match["low"] or match["bound"] or match["multiple"]):
                raise SpecError(f"cannot read --dim {part!r}; write it like 'seq<=4096', '8<=n<=64' or 'height%32==0'")
            name = match["name"]
            said.setdefault(name, []).append(match[0])
            self._limits.setdefault(name, _Range()).narrow(match)
        for name, limits in self._limits.items():
            if limits.is_empty:
                raise SpecError(f"no size {name} meets --dim {' and '.join(said[name])}")

    def size(self, name: str) -> Size:
        self._used.add(name)
        if name in self._limits:
            return self._limits[name].size(name)
        return Dim(name, example=self._examples.get(name))

    def require_all_used(self) -> None:
        if unknown := sorted(self._limits.keys() - self._used):
            raise SpecError(
                f"--dim names {', '.join(unknown)}, but the inputs' sizes are: "
                f"{', '.join(sorted(self._used)) or 'none'}"
            )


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
    """That the function takes these arguments, unless it has no signature to tell."""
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
    return {name: _with_lists(each, name, inputs) for name, each in arguments.items()}


def _with_lists(item: Any, name: str, inputs: Mapping[str, object]) -> Any:
    if name in inputs:
        return item
    items = {key: _with_lists(each, f"{name}.{key}", inputs) for key, each in item.items()}
    if not all(key.isdecimal() for key in items):
        return items
    positions = list(map(str, range(len(items))))
    if missing := [each for each in positions if each not in items]:
        raise SpecError(f"the list {name} has no item {missing[0]}")
    return [items[each] for each in positions]


def with_omissions(target: Target, positional: Sequence[object], named: Mapping[str, object]) -> Target:
    """The target, with an assumption for each kind of optional input that it does not get."""
    if not target.omissions:
        return target
    parameters = inspect.signature(getattr(target.function, "forward", target.function)).parameters
    given = {*list(parameters)[: len(positional)], *named}
    sentences = [each.sentence for each in target.omissions if given.isdisjoint(each.names)]
    return replace(target, assumptions=[*target.assumptions, *sentences])
