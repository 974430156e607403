"""The path whose shapes a report shows, and the sizes for which those are the model's."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import zip_longest

from ...graph.graph import Graph
from ...symbolic import Kind, Size, Substitution, Truth, all_of, any_of, negate, symbols_of
from ...symbolic.conditions import tightest
from ...symbolic.space import SizeSpace
from ...symbolic.substitution import satisfies
from ..paths.explorer import Path
from ..paths.search import Gap
from .constraints import describe


def most_general(paths: Sequence[Path]) -> Path:
    """The working path that leaves most axes free, as against one for a single frame. If none works, the first."""

    def narrowness(path: Path) -> tuple[int, ...]:
        at_witness = Substitution(path.graph.witness)
        is_empty = not all(satisfies(at_witness, condition.test) for condition in path.graph.size_conditions)
        return path.is_unlikely, is_empty, path.specialized_conditions, *[-count for count in _free_axes(path.graph)]

    return min([path for path in paths if path.error is None] or paths[:1], key=narrowness)


def _free_axes(graph: Graph) -> list[int]:
    """How many axes depend on a free size: in the outputs, and in the outputs of the modules."""
    by_module = {call.scope.path: call.output for call in graph.module_calls if call.output is not None}
    return [
        sum(any(not symbol.from_data for symbol in symbols_of(size)) for value in values for size in value.shape)
        for values in (graph.output_values.values(), by_module.values())
    ]


def outputs_condition(main: Path, paths: Sequence[Path], gaps: Sequence[Gap], space: SizeSpace) -> str | None:
    """The condition under which the outputs are as on `main`, in words. None if they are wherever it works."""
    if not main.graph.output_values:
        return None
    others = [path for path in paths if path.error is None and path is not main]
    differing = {path: all_of([path.joined_region, _outputs_differ(main, path)]) for path in others}
    differing = {path: sizes for path, sizes in differing.items() if not space.is_impossible(sizes)}
    unknown = [gap.sizes for gap in gaps if not gap.depends_on_values]
    elsewhere = any_of([*unknown, *differing.values()])
    # What the main path's own branches cannot rule out is due to values.
    by_values = [path for path, sizes in differing.items() if not space.is_impossible(sizes, *main.turns)]
    excluded, turns = all_of([elsewhere, negate(all_of(main.turns))]), main.turns
    for turn in main.turns:
        fewer = [other for other in turns if other is not turn]
        if space.is_impossible(excluded, *fewer):
            turns = fewer
    parts = [describe(tightest(turns))] if turns else []
    if main.is_unlikely:
        by_values.append(paths[0])
    if lines := dict.fromkeys(line for path in by_values for line in _parting_on_values(main, path)):
        parts.append(f"values take the traced side at {', '.join(lines)}")
    return " and ".join(parts) or None


def _outputs_differ(main: Path, other: Path) -> Truth:
    """The sizes at which the two paths' outputs are not alike."""
    own, others = main.graph.output_values, other.graph.output_values
    kinds = [{name: (value.dtype, len(value.shape)) for name, value in values.items()} for values in (own, others)]
    if kinds[0] != kinds[1]:
        return True
    axes = [pair for name, value in own.items() for pair in zip(value.shape, others[name].shape)]
    return any_of(_sizes_differ(*pair) for pair in axes)


def _sizes_differ(shown: Size, actual: Size) -> Truth:
    """The condition that two sizes differ. One that values decide matches any, since each path numbers its own."""
    if any(symbol.from_data for symbol in symbols_of(shown)):
        return False
    return any(symbol.from_data for symbol in symbols_of(actual)) or shown != actual


def _parting_on_values(main: Path, other: Path) -> Iterator[str]:
    """The line of the first branch on values at which the paths part, if there is one."""
    guesses = ([guess for guess in path.graph.conditions if guess.kind is Kind.VALUE] for path in (main, other))
    for own, others in zip_longest(*guesses):
        if own is None or others is None or own.test is not others.test:
            yield (own or others).place.position
            return
