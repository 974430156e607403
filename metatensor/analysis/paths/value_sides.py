"""Combinations of the sides of branches on values: which of them can differ from the sides taken one at a time."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from functools import cache

from ...core.layout import Layout
from ...core.trace_assumptions import OTHER_COUNTS
from ...graph.graph import Graph, cached_per_graph
from .explorer import Path, PathExplorer
from .index_checks import index_checks

_MOST_SPARE_TRACES, _NODES_FOR_SPARE_TRACES = 24, 2000


def spare_traces(graph: Graph) -> int:
    """How many more traces of this size are cheap enough to make although nothing calls for them."""
    return min(_MOST_SPARE_TRACES, _NODES_FOR_SPARE_TRACES // max(len(graph.nodes), 1))


def changes_operands(path: Path, other: Path) -> bool:
    """Whether `other` hands a call that both paths make, or the caller, tensors of a layout that `path` does not.

    If not, the paths come together again, and a later branch meets the same tensors on both.
    """
    own, others = _operands(path.graph), _operands(other.graph)
    return any(call in own and not layouts <= own[call] for call, layouts in others.items())


@cached_per_graph
def _operands(graph: Graph) -> dict[Hashable, set[Hashable]]:
    @cache
    def text_of(layout: Layout) -> str:
        # A side that reads one more value shifts the numbers of all later symbols.
        return re.sub(r"\bu\d+\b", "u", f"{layout.dtype} {layout.device} {layout.shape} {layout.strides}")

    found: dict[Hashable, set[Hashable]] = defaultdict(set)
    for node in graph.nodes:
        found[node.place.position, node.operator].add(tuple(text_of(value.layout) for value in node.inputs))
    found["result"].add(tuple(text_of(value.layout) for value in graph.output_values.values()))
    return dict(found)


def other_combinations(explorer: PathExplorer, found: Sequence[Path], most: int) -> Iterator[Path]:
    """Up to `most` traces that take sides which no path of `found` takes together. Those that fail come too."""
    known = list(found)
    tried = {frozenset(path.sides_taken.items()) for path in known}
    for path in known:
        for site, branch in path.value_branches.items():
            sides = frozenset((path.sides_taken | {site: not branch.taken}).items())
            if sides in tried or not most:
                continue
            tried.add(sides)
            most -= 1
            other = explorer.with_side(path, site, not branch.taken)
            if works(other):
                known.append(other)
            yield other


def other_counts(explorer: PathExplorer, path: Path, site: Hashable) -> Iterator[Path]:
    """As many traces as are cheap, in which the count that becomes a Python number at `site` has other values."""
    for count in OTHER_COUNTS[: spare_traces(path.graph)]:
        yield explorer.with_side(path, (site, count), True)


def works(path: Path) -> bool:
    """Whether the trace came to its end, with no index that is out of range at every size."""
    return path.error is None and index_checks(path.graph).error is None
