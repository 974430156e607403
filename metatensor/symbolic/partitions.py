"""Counts that values decide and that add up to a known total, as the tokens of each expert do."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from .conditions import Cond, Truth
from .sizes import Size, of_atom, terms_of
from .substitution import symbols_of
from .term import Symbol


class Partition(NamedTuple):
    """The condition `u0 + u1 + ... == total`, with the names of its parts."""

    parts: Sequence[str]
    total: Size


def partitions_in(conditions: Iterable[Truth]) -> list[Partition]:
    """Those conditions that have this form, with a total that depends on no values."""
    found = []
    for condition in conditions:
        if not isinstance(condition, Cond) or condition.kind != "eq":
            continue
        difference = condition.args[0]
        signs = {
            monomial[0]: factor
            for monomial, factor in terms_of(difference)
            if len(monomial) == 1 and isinstance(monomial[0], Symbol) and monomial[0].from_data
        }
        if len(signs) < 2 or set(signs.values()) not in ({1}, {-1}):
            continue
        total = sum(map(of_atom, signs)) - difference * next(iter(signs.values()))
        if not any(unknown.from_data for unknown in symbols_of(total)):
            found.append(Partition([unknown.name for unknown in signs], total))
    return found


def even_shares(parts: Sequence[str], total: int) -> dict[str, int]:
    """Values that differ by one at most."""
    share, rest = divmod(total, len(parts))
    return {name: share + 1 if index < rest else share for index, name in enumerate(parts)}


def lopsided_shares(
    parts: Sequence[str], total: int, lows: Mapping[str, int], highs: Mapping[str, int]
) -> list[dict[str, int]]:
    """For each part, values at which it has all that it can take, and the parts after it take the rest in turn."""
    found = []
    for first in range(len(parts)):
        shares = {name: lows[name] for name in parts}
        rest = max(total - sum(shares.values()), 0)
        for name in [*parts[first:], *parts[:first]]:
            more = min(rest, highs[name] - lows[name])
            shares[name], rest = shares[name] + more, rest - more
        found.append(shares)
    return found
