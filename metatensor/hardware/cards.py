"""The GPUs that can be named. Each is a table in `cards.toml`, or in a file of the user's."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from ..core.cards import Card, choosing, chosen_card
from ..core.operators import Family
from ..graph.graph import Graph
from ..symbolic import SpecError, UndecidedError

DEFAULT = "a100-80gb"
# A card's name, or the path of a file that describes one.
CardName = str | os.PathLike[str]
_RATES = ("float64", "float32", "tf32", "float16", "bfloat16", "float8", "int8")
_KEYS = (
    *("like", "product", "aliases", "capability", "usable_gib", "multiprocessors"),
    *("bandwidth_gb_s", "link_gb_s", "tflops", "sources"),
)
_AMPERE = 8, 0
_CAPABILITY = re.compile(r"([0-9]{1,2})\.([0-9])")


@contextmanager
def gpu(card: CardName) -> Iterator[None]:
    """Choose the card that `cuda` means within a block: a name such as "h100", or a `.toml` file that describes one.

    Kernels, overheads and what `torch.cuda` reports all follow it. A result remembers its card after the block.
    """
    with choosing(find_card(card)):
        yield


def current_card() -> Card:
    """The card that `cuda` means now."""
    return chosen_card() or known_cards()[DEFAULT]


def card_of(graph: Graph) -> Card:
    """The card that `cuda` meant when the graph was traced."""
    return graph.memory.card or known_cards()[DEFAULT]


def moved_to(graph: Graph, card: Card) -> Graph:
    """A graph that cannot be traced again, as it would run on another card with the kernels that it has."""
    traced_for, assumptions = card_of(graph), list(graph.memory.assumptions)
    if traced_for.capability != card.capability:
        has_attention = any(node.call.operator.family is Family.ATTENTION for node in graph.nodes)
        if has_attention and card.capability < _AMPERE <= traced_for.capability:
            raise UndecidedError(
                f"the program was saved with the attention kernels of {traced_for.name}, and {card.name} has "
                "others; trace it again for that card"
            )
        assumptions.append(f"The kernels are those of {traced_for.name}, for which the program was saved.")
    return replace(graph, memory=replace(graph.memory, card=card, assumptions=assumptions))


def find_card(name: CardName) -> Card:
    """A card as people type it, such as `RTX 4090`, `4090` or `NVIDIA A100-SXM4-40GB`, or the one in a file."""
    if not isinstance(name, str | os.PathLike):
        raise SpecError(f"a card is a name such as 'h100' or a .toml file, not {name!r}")
    if not isinstance(name, str) or name.lower().endswith(".toml"):
        return _users_card(Path(name).expanduser())
    matches = [each for each, table in _known_tables().items() if _plain(name) in _spellings(each, table)]
    if len(matches) != 1:
        raise SpecError(
            f"{name!r} names no single card; choose from: {', '.join(matches or known_cards())}"
            + ("" if matches else "; or describe yours in a .toml file")
        )
    return known_cards()[matches[0]]


@cache
def known_cards() -> dict[str, Card]:
    return {name: _card(name, table) for name, table in _known_tables().items()}


@cache
def _known_tables() -> dict[str, dict[str, Any]]:
    return _read(Path(__file__).with_suffix(".toml"))


def _read(path: Path) -> dict[str, Any]:
    # It would add a tenth to the time of our import.
    import tomllib

    return tomllib.loads(path.read_text("utf-8-sig"))


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]|nvidia|geforce|tesla|rtx", "", name.lower())


def _spellings(name: str, table: Mapping[str, Any]) -> set[str]:
    # `a100` matches two cards, and the error then lists just those.
    family = name.partition("-")[0] if name.endswith("gb") else name
    return set(map(_plain, [name, family, table["product"], *table.get("aliases", ())]))


def _users_card(path: Path) -> Card:
    try:
        table = _read(path)
        if len(table) == 1 and isinstance(only := next(iter(table.values())), dict) and not table.keys() & {*_KEYS}:
            # A table that was copied from `cards.toml` with its heading.
            return _card(next(iter(table)), only)
        return _card(path.stem, table)
    except OSError as error:
        raise SpecError(f"cannot read the card {path}: {error.strerror or error}") from None
    except ValueError as error:
        raise SpecError(f"cannot read the card {path}: {error}") from None


def _card(name: str, table: Mapping[str, Any]) -> Card:
    if unknown := [key for key in table if key not in _KEYS]:
        raise ValueError(f"there is no key {unknown[0]!r}; the keys are: {', '.join(_KEYS)}")
    rates = _table(table, "tflops")
    if "like" in table:
        model = _known_tables()[find_card(str(table["like"]).removesuffix(".toml")).name]
        table, rates = {**model, "product": name, "sources": {}, **table}, {**model["tflops"], **rates}
    if missing := [key for key in ("capability", "usable_gib") if key not in table]:
        raise ValueError(f"it needs {' and '.join(missing)}, or `like` with a known card")
    if unknown := [key for key in rates if key not in _RATES]:
        raise ValueError(f"tflops has no key {unknown[0]!r}; its keys are: {', '.join(_RATES)}")
    capability = _CAPABILITY.fullmatch(str(table["capability"]))
    if capability is None:
        raise ValueError(f'capability must be written like "8.6", not {table["capability"]!r}')
    return Card(
        name=name,
        product=str(table.get("product") or name),
        capability=(int(capability[1]), int(capability[2])),
        usable_bytes=int(_positive(table, "usable_gib") * 2**30),
        multiprocessors=int(_positive(table, "multiprocessors")) if "multiprocessors" in table else None,
        bandwidth=_positive(table, "bandwidth_gb_s") * 1e9 if "bandwidth_gb_s" in table else None,
        link_bandwidth=_positive(table, "link_gb_s") * 1e9 if "link_gb_s" in table else None,
        flops={key: _positive(rates, key) * 1e12 for key in rates},
        sources={key: str(source) for key, source in _table(table, "sources").items()},
    )


def _table(table: Mapping[str, Any], key: str) -> dict[str, Any]:
    inner = table.get(key, {})
    if not isinstance(inner, dict):
        raise ValueError(f"{key} must be a table, not {inner!r}")
    return inner


def _positive(table: Mapping[str, Any], key: str) -> float:
    number = table[key]
    if isinstance(number, bool) or not isinstance(number, int | float) or not 0 < number < math.inf:
        raise ValueError(f"{key} must be a positive number, not {number!r}")
    return number
