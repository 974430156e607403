"""Examples that a person would recognise: 28 by 28 rather than 53 by 16."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from ...symbolic import Symbol, Truth
from ...symbolic.witness import valid_values

# The sides of well-known data sets and image models, and powers of two.
_USUAL = (8, 16, 28, 32, 64, 96, 128, 224, 256, 299, 384, 512, 1024)
_LARGEST_SIDE = 1100


class Squares:
    """Sizes in which some names all have one value, the side, and the others are as in `rest`."""

    def __init__(self, names: Collection[str], rest: Mapping[str, int], symbols: Mapping[str, Symbol]) -> None:
        self._names, self._rest, self._symbols = names, rest, symbols

    def at(self, side: int) -> dict[str, int]:
        return {**self._rest, **dict.fromkeys(self._names, side)}

    def sides_where(self, test: Truth) -> list[int]:
        varied = [self._symbols[name] for name in self._names]
        return list(valid_values([test], varied, self._rest, range(2, _LARGEST_SIDE)))

    def examples(self, works: Truth, fails: Truth) -> tuple[dict[str, int], dict[str, int]] | None:
        """A square that works and one that fails, both as usual and as close to each other as can be."""
        working, failing = _most_usual(self.sides_where(works)), _most_usual(self.sides_where(fails))
        if not working or not failing:
            return None
        pairs = [(good, bad) for good in working for bad in failing]
        good, bad = min(pairs, key=lambda pair: max(pair) / min(pair))
        return self.at(good), self.at(bad)


def _most_usual(sides: list[int]) -> list[int]:
    """The usual sides among these, or else the roundest."""
    if usual := [side for side in sides if side in _USUAL]:
        return usual
    for step in 32, 8, 4, 2:
        if round_ones := [side for side in sides if side % step == 0]:
            return round_ones
    return sides
