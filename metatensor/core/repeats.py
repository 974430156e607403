"""The rounds of a loop that an abridged tape leaves out."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter

from ..runtime.locations import SourceLocation
from ..symbolic import Size, Substitution, bounds, symbols_of
from .tape import Node


@dataclass(frozen=True)
class Repeat:
    """Two general rounds on a tape, between which `skipped` more are left out. A backward pass has its own.

    The rounds begin at the serial numbers `start` and `middle`, and the second ends before `stop`.
    """

    start: int
    middle: int
    stop: int
    skipped: Size
    place: SourceLocation
    # Whether every round has the same shapes. If not, the tape has those of the last general rounds.
    is_uniform: bool = True

    def positions(self, nodes: Sequence[Node]) -> tuple[int, int, int]:
        """Return `start`, `middle` and `stop` as positions among the nodes."""
        start, middle, stop = (
            bisect_left(nodes, serial, key=attrgetter("serial")) for serial in (self.start, self.middle, self.stop)
        )
        return start, middle, stop


def counts_of(repeats: Sequence[Repeat]) -> set[str]:
    """The names of the symbols by which the values of tensors decide how many rounds are left out."""
    return {symbol.name for repeat in repeats for symbol in symbols_of(repeat.skipped) if symbol.from_data}


def times_run(nodes: Sequence[Node], repeats: Sequence[Repeat]) -> list[Size]:
    """How often each call runs, if the second general round of each loop stands for the skipped ones too."""
    counts: list[Size] = [1] * len(nodes)
    for repeat in repeats:
        _, middle, stop = repeat.positions(nodes)
        counts[middle:stop] = [count * (repeat.skipped + 1) for count in counts[middle:stop]]
    return counts


def calls_run(nodes: Sequence[Node], repeats: Sequence[Repeat], sizes: Mapping[str, int]) -> int:
    """The length of a tape with all the rounds, at these sizes. Where values decide it, the least."""
    return int(max(bounds(sum(map(Substitution(sizes), times_run(nodes, repeats))))[0], len(nodes)))


def unrolled(nodes: Sequence[Node], repeats: Sequence[Repeat], at_sizes: Substitution) -> list[Node]:
    """The calls in the order in which they run at these sizes, with a general round in place of each skipped one."""
    # By where they begin, each list from the innermost to the outermost.
    rounds: dict[int, list[tuple[int, int]]] = {}
    for repeat in sorted(repeats, key=lambda repeat: repeat.stop - repeat.start):
        _, middle, stop = repeat.positions(nodes)
        if middle < stop:
            rounds.setdefault(middle, []).append((stop, at_sizes(repeat.skipped) + 1))

    def stretch(start: int, stop: int, loops_here: list[tuple[int, int]]) -> Iterator[Node]:
        while start < stop:
            if loops_here:
                end, times = loops_here[-1]
                yield from list(stretch(start, end, loops_here[:-1])) * times
                start = end
            else:
                yield nodes[start]
                start += 1
            loops_here = rounds.get(start, [])

    return list(stretch(0, len(nodes), rounds.get(0, [])))
