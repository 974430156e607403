"""Branches on values that follow from the sizes by no formula, such as a test whether a mask is the causal one.

It need not be known which sizes take which side, if all sides work alike.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice

from ...core.tape import Value
from ...graph.graph import Graph, Role
from ...graph.structure import instances
from ...symbolic import Condition, Truth, all_of, negate
from ...symbolic.space import SizeSpace
from ...tracing.blame import is_operators_refusal
from ..paths.explorer import Path, PathExplorer, error_of
from ..paths.guards import recipe_for
from ..paths.index_checks import size_guards
from ..paths.size_sampling import unproved_lines

_MOST_TRACES = 7


def all_sides_work_alike(explorer: PathExplorer, path: Path, works: Truth, space: SizeSpace) -> bool:
    """Whether every combination of such branches' sides needs no more than the path does, and gives its outputs."""
    flips = 0

    def forks(traced: Path, first_new: int) -> Iterator[int]:
        nonlocal flips
        for index in dict.fromkeys(line.branch for line in unproved_lines(traced.graph, [])):
            if index is not None and index >= first_new:
                flips += 1
                yield index

    others = []
    for other in islice(explorer.walk(path, forks), _MOST_TRACES + 1):
        others.append(other)
        if _rejects_its_weights(other):
            continue
        needs = all_of(guard.test for guard in size_guards(other.graph))
        if not _is_alike(path, other) or not space.is_impossible(path.region, works, negate(needs)):
            return False
    # The walk passes over a side for which it finds no steering.
    has_turned = len({tuple(traced.tests) for traced in (path, *others)}) == len(others) + 1
    return 0 < len(others) == flips <= _MOST_TRACES and has_turned


def reads_weights(graph: Graph, branch: Condition) -> bool:
    """Whether a parameter has a part in the values. Training changes it, so they are data like any other."""
    recipes = filter(None, [recipe_for(graph, symbol.name) for symbol in branch.test.symbols])
    weights = {given.value.storage for given in graph.inputs if given.role is Role.PARAMETER}
    return any(not weights.isdisjoint(recipe.part.sources) for recipe in recipes)


def _rejects_its_weights(path: Path) -> bool:
    """Whether the model's own check of such values ends the path, as that of a distribution's scale does."""
    if path.error is None or path.is_undecided or is_operators_refusal(path.error):
        return False
    return reads_weights(path.graph, path.graph.conditions[-1])


def _is_alike(path: Path, other: Path) -> bool:
    """Whether `other` works, with the same outputs, and leaves no line open that `path` does not."""
    if (
        error_of(other) is not None
        or other.guessed_numbers
        or not other.value_branches.keys() <= path.value_branches.keys()
    ):
        return False
    return _open_lines(other) <= _open_lines(path) and _outputs(other) == _outputs(path)


def _open_lines(path: Path) -> set[str]:
    return {line.place.position for line in unproved_lines(path.graph, []) if line.branch is None}


def _outputs(path: Path) -> list[str]:
    return [repr(value.layout) for value in instances(Value, path.graph.result).values()]
