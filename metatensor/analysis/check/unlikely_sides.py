"""What the unlikely sides of branches on values need of the sizes, beyond what the likely sides need."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain

from ...symbolic import Condition, Kind, Substitution, Truth, all_of, negate, symbols_of
from ...symbolic.substitution import satisfies
from ...symbolic.witness import NoWitness, default_value, find_witness
from ...tracing.blame import is_operators_refusal
from ..paths.explorer import Path, PathExplorer, error_of
from ..paths.index_checks import all_guards, size_guards
from ..paths.search import Gap
from ..paths.value_sides import other_counts
from .constraints import Constraint, Failure
from .value_sampling import is_taken

# The branches on sizes that lead to a requirement, and its test.
_Key = tuple[tuple[Truth, ...], Truth]


def failures_on_unlikely_paths(
    explorer: PathExplorer, paths: Sequence[Path], known: Sequence[Failure]
) -> tuple[list[Failure], list[Gap]]:
    """Each requirement that `known` lacks: a failure if values take its side at sizes that break it, else a gap."""
    failures, gaps = list[Failure](), list[Gap]()
    seen = {(tuple(failure.turns), failure.constraint.test) for failure in known}
    for path in _working_unlikely_paths(paths):
        works = all_of(failure.avoided for failure in known)
        for turns, needed, sizes in _breakable_requirements(path, works, seen):
            if sizes is not None and _refusal(explorer, path, sizes) is not None:
                reason = f"{needed.reason}, on one side of a branch on values"
                failures.append(Failure(turns, Constraint(needed.test, needed.place, reason)))
            else:
                reason = "this line refuses these sizes, on a side of a branch on values that they may never take"
                gaps.append(Gap(all_of([*turns, negate(needed.test)]), reason, needed.place, depends_on_values=True))
    return failures, gaps


def refusal_on_unlikely_paths(
    explorer: PathExplorer, paths: Sequence[Path], sizes: Mapping[str, int]
) -> Exception | None:
    """What an operator raises at these plain sizes on one of the unlikely sides, if one does."""
    at_sizes = Substitution(sizes)
    for path in _working_unlikely_paths(paths):
        is_broken = not all(satisfies(at_sizes, guard.test) for guard in size_guards(path.graph))
        if is_broken and (error := _refusal(explorer, path, sizes)) is not None:
            return error
    return None


def gaps_at_other_counts(explorer: PathExplorer, path: Path) -> Iterator[Gap]:
    """A count with few values becomes a Python number, and the path has one of them. An operator may refuse another."""
    if not explorer.can_trace or path.error is not None or path.guessed_numbers:
        return
    for site, branch in path.value_branches.items():
        if not branch.is_count:
            continue
        for other in chain([explorer.with_side(path, site, True)], other_counts(explorer, path, site)):
            error = error_of(other)
            if is_operators_refusal(error) and is_taken(other, other.graph.size_witness) is not False:
                cause = str(error).partition("\n")[0]
                reason = f"a count becomes a Python number here, and the model fails for some of its values ({cause})"
                yield Gap(path.region, reason, branch.place, depends_on_values=True)
                break


def is_reached(path: Path) -> bool:
    """Whether values are taken to get to the path. Sides of several branches may well rule each other out."""
    taken = is_taken(path, path.graph.size_witness)
    return path.unlikely_sides.number <= 1 if taken is None else taken


def _working_unlikely_paths(paths: Sequence[Path]) -> list[Path]:
    return [path for path in paths if path.is_unlikely and path.error is None]


def _refusal(explorer: PathExplorer, path: Path, sizes: Mapping[str, int]) -> Exception | None:
    """What an operator raises at these plain sizes, if values take the path's sides as far as that."""
    plain = explorer.with_plain_sizes(path, sizes)
    plain.unlikely_sides, error = path.unlikely_sides, error_of(plain)
    return error if is_operators_refusal(error) and not plain.is_undecided and is_reached(plain) else None


def _breakable_requirements(
    path: Path, works: Truth, seen: set[_Key]
) -> Iterator[tuple[list[Truth], Condition, Mapping[str, int] | None]]:
    """The path's requirements on sizes that can fail where `works` holds, as far as the ranges of values tell.

    Each comes with the branches on sizes before it, and sizes that break it if the solver finds some. Those in
    `seen` are passed over, and the others are added to it.
    """
    graph = path.graph
    symbols = {symbol.name: symbol for symbol in symbols_of(works)} | dict(graph.symbols)
    start = {name: default_value(each, ()) for name, each in symbols.items()} | dict(graph.witness)
    earlier: list[Truth] = []
    turns: list[Truth] = []
    for condition in all_guards(graph):
        is_on_sizes = not condition.reads_values
        if is_on_sizes and condition.kind is not Kind.REQUIREMENT:
            turns.append(condition.test)
        elif is_on_sizes and (key := (tuple(turns), condition.test)) not in seen:
            found = find_witness([works, *earlier, *graph.value_limits, negate(condition.test)], symbols, start)
            if found is not NoWitness.IMPOSSIBLE:
                seen.add(key)
                sizes = None if isinstance(found, NoWitness) else {name: found[name] for name in graph.size_names}
                yield list(turns), condition, sizes
        earlier.append(condition.test)
