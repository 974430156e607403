"""Examples that a person would recognise: 28 by 28 rather than 53 by 16."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from itertools import islice

from ...graph.graph import Graph
from ...symbolic import Dim, Symbol, Truth
from ...symbolic.witness import nearest_admitted, valid_values

# The sides of well-known data sets and image models, and powers of two.
_USUAL = (8, 16, 28, 32, 64, 96, 128, 224, 256, 299, 384, 512, 1024)
_LARGEST_SIDE = 1100
_USUAL_SIDE, _USUAL_LENGTH = 224, 64
_LISTED = 5


def batch_names(graph: Graph) -> set[str]:
    """The name of the first input's first axis, if that is free and there are more axes."""
    shapes = [given.value.shape for given in graph.user_inputs[:1]]
    return {shape[0].name for shape in shapes if len(shape) > 1 and isinstance(shape[0], Dim)}


def usual_sides(graph: Graph) -> dict[str, int]:
    """A usual value for each free size that is a side of an image: one of the last two of four axes or more."""
    shapes = [given.value.shape for given in graph.user_inputs]
    images = [shape[-2:] for shape in shapes if len(shape) > 3 and all(isinstance(size, Dim) for size in shape[-2:])]
    sides = [graph.symbols[size.name] for image in images for size in image if isinstance(size, Dim)]
    return {side.name: nearest_admitted(side, side.example or _USUAL_SIDE) for side in sides}


def listed_examples(works: Truth, names: Collection[str], graph: Graph, near: Mapping[str, int]) -> str:
    """Some sizes that work, from a usual one up, as in `h = w = 224, 256, 288, ...`. Empty if none are found."""
    sides = usual_sides(graph)
    varied = [name for name in sides if name in names] or sorted(set(names) - batch_names(graph) or names)
    symbols = [graph.symbols[name] for name in varied]
    for start in sides.get(varied[0], _USUAL_LENGTH), 1:
        if values := list(islice(valid_values([works], symbols, near, range(start, start + _LARGEST_SIDE)), _LISTED)):
            rest = ", ".join(f"{name}={near[name]}" for name in sorted(names) if name not in varied)
            listed = f"{' = '.join(varied)} = {', '.join(map(str, values))}{', ...' if len(values) == _LISTED else ''}"
            return f"{listed} with {rest}" if rest else listed
    return ""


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
