"""The paths on which memory is highest, where values decide between them."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Protocol

from ...runtime import log
from ...runtime.errors import SizeError
from ...runtime.locations import SourceLocation
from ...symbolic import UndecidedError
from ...symbolic.limits import LimitError, current_limits
from ..paths.explorer import Path, PathExplorer
from ..paths.size_sampling import sizes_near
from ..paths.value_sides import changes_operands, other_combinations, other_counts, spare_traces, works

_MAX_BRANCHES = 24
_TYPICAL_SIZE = 256


class Sizer(Protocol):
    """Gives a path's memory at given sizes. Both methods raise `SizeError` if no values take it there."""

    def most_bytes(self, path: Path, sizes: Mapping[str, int]) -> int: ...

    def live_bytes(self, path: Path, step: int, sizes: Mapping[str, int]) -> int: ...


@dataclass(frozen=True)
class WorstCase:
    """`paths` starts with the worst at typical sizes. The others may be worse at other sizes."""

    paths: list[Path]
    # Where values decide, so that the worse side was taken.
    branches: list[SourceLocation]


def worst_case(explorer: PathExplorer, start: Path, sizer: Sizer) -> WorstCase:
    """Try the other side of each branch on values in turn, and go on from each side that may yet take the most.

    A branch gets the same answer each time that it is met, so that 32 layers cost one trace and not 2**32.
    """
    if not explorer.can_trace or not start.value_branches:
        return WorstCase([start], [])
    search = _Search(explorer, start, sizer)
    paths = search.run()
    # A side may also leave its mark in a Python variable. Small programs can afford to try every combination.
    if len(search.branches) > 1:
        paths += filter(works, other_combinations(explorer, paths, spare_traces(start.graph)))
    paths += _at_other_counts(explorer, paths)
    worst = max(paths, key=search.rank)
    log.debug(__name__, "values choose between %d paths; number %d is the worst", len(paths), paths.index(worst) + 1)
    return WorstCase(
        [worst, *[path for path in paths if path is not worst]], list(dict.fromkeys(search.branches.values()))
    )


class _Search:
    def __init__(self, explorer: PathExplorer, start: Path, sizer: Sizer) -> None:
        self._explorer, self._start, self._sizer = explorer, start, sizer
        # A loop over a count is traced anew for all its rounds, and at typical sizes those may be millions.
        pins_a_count = any(not guess.test.kind.startswith("real") for guess in start.guessed_numbers)
        self._sizes = start.graph.size_witness if pins_a_count else typical_sizes(start)
        self.branches: dict[Hashable, SourceLocation] = {}
        self.rank = cache(self._rank)

    def run(self) -> list[Path]:
        """All the paths that were traced and work."""
        traced = [self._start]
        waiting = [(self._start, frozenset[Hashable]())]
        while waiting:
            path, tried = waiting.pop()
            site = next((site for site in path.value_branches if site not in tried), None)
            if site is None:
                continue
            if len(traced) >= (most := current_limits().paths):
                raise LimitError.of(
                    f"branches on values combine to more than {most} paths that may be the worst", "paths"
                )
            traced.append(other := self._other_side(path, site))
            tried |= {site}
            higher, lower = (other, path) if self.rank(other) > self.rank(path) else (path, other)
            if self._may_overtake(lower, higher, tried):
                waiting.append((lower, tried))
            waiting.append((higher, tried))
        return [self._start, *filter(works, traced[1:])]

    def _other_side(self, path: Path, site: Hashable) -> Path:
        branch = path.value_branches[site]
        self.branches[site] = branch.place
        if len(self.branches) > _MAX_BRANCHES:
            raise UndecidedError(f"values decide more than {_MAX_BRANCHES} branches, so the worst case was not found")
        other = self._explorer.with_side(path, site, not branch.taken)
        if other.error is not None and other.is_undecided:
            cause = str(other.error).partition("\n")[0]
            message = f"the other side of a branch on values cannot be sized: {cause}\n  {branch.place.with_source()}"
            raise UndecidedError(message.rstrip()) from other.error
        return other

    def _rank(self, path: Path) -> tuple[int, int]:
        """By the peak. Of equal ones, that with more calls is likelier to lead to a higher one."""
        if path is not self._start and not works(path):
            return -2, 0
        try:
            return self._sizer.most_bytes(path, self._sizes), len(path.graph.nodes)
        except SizeError:
            return -1, len(path.graph.nodes)

    def _may_overtake(self, lower: Path, higher: Path, tried: frozenset[Hashable]) -> bool:
        """Whether `lower` has branches ahead that `higher` lacks, or comes to them with other or more tensors."""
        ahead = [site for site in lower.value_branches if site not in tried]
        if not ahead:
            return False
        if any(site not in higher.value_branches for site in ahead) or changes_operands(higher, lower):
            return True
        return works(lower) and any(self._live(lower, site) > self._live(higher, site) for site in ahead)

    def _live(self, path: Path, site: Hashable) -> int:
        try:
            return self._sizer.live_bytes(path, path.value_branches[site].step, self._sizes)
        except SizeError:
            return -1


def _at_other_counts(explorer: PathExplorer, found: list[Path]) -> Iterator[Path]:
    """Paths at other values than the largest of each count that became a Python number.

    Code may branch unseen on such a count, or allocate more as it gets smaller.
    """
    counts = {site: path for path in found for site, branch in path.value_branches.items() if branch.is_count}
    for site, path in counts.items():
        yield from filter(works, other_counts(explorer, path, site))


def typical_sizes(path: Path) -> dict[str, int]:
    witness = path.graph.size_witness
    return sizes_near(path.graph, dict.fromkeys(witness, _TYPICAL_SIZE)) or witness
