"""Sizes that have only one value at which a model works, such as the height of a ViT's images."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice

from ...graph.graph import Graph
from ...symbolic import Kind, Substitution, Truth
from ...symbolic.sizes import of_atom
from ...symbolic.witness import NoWitness, Witness, find_witness
from ..paths.explorer import Path, PathExplorer, other_sides
from ..paths.index_checks import size_guards

# The traces that are spent on showing that the other sides of branches fail.
_MAX_TRACES = 16


def forced_sizes(explorer: PathExplorer, main: Path, given: Mapping[str, int]) -> dict[str, int]:
    """Find the sizes outside `given` for which only one value works, each with that value."""
    missing = [name for name in main.graph.size_names if name not in given]
    found = _solution(main.graph, _guards(main.graph), given) if missing else NoWitness.IMPOSSIBLE
    if isinstance(found, NoWitness):
        return {}
    values = {name: int(found[name]) for name in missing}
    return {name: value for name, value in values.items() if _is_only_value(explorer, main, given, name, value)}


def _is_only_value(explorer: PathExplorer, main: Path, given: Mapping[str, int], name: str, value: int) -> bool:
    differs = of_atom(main.graph.symbols[name]) != value

    def allows_another(graph: Graph, tests: Sequence[Truth]) -> bool:
        return _solution(graph, [*tests, differs], given) is not NoWitness.IMPOSSIBLE

    def branches_to_other_values(path: Path, first_new: int) -> Iterator[int]:
        return (index for index, tests in other_sides(path, first_new) if allows_another(path.graph, tests))

    def may_work_at_another(path: Path) -> bool:
        return (path.error is None or path.is_undecided) and allows_another(path.graph, _guards(path.graph))

    if any(map(may_work_at_another, [main, *explorer.known])):
        return False
    # `if height != 224: raise` is a branch, so its other side must be seen to fail.
    traced = 0
    for path in islice(explorer.walk(main, branches_to_other_values), _MAX_TRACES):
        if may_work_at_another(path):
            return False
        traced += 1
    return traced < _MAX_TRACES


def _guards(graph: Graph) -> list[Truth]:
    """The graph's conditions on sizes without the pins, which say only which value was traced."""
    return [guard.test for guard in size_guards(graph) if guard.kind is not Kind.PIN]


def _solution(graph: Graph, tests: Sequence[Truth], given: Mapping[str, int]) -> Witness | NoWitness:
    free = {name: graph.symbols[name] for name in graph.size_names if name not in given}
    return find_witness(list(map(Substitution(given), tests)), free, graph.size_witness)
