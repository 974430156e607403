"""Trying other sizes where a path depends on values that follow from the sizes, but by no formula that we have."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from functools import partial
from typing import NamedTuple

from ...graph.graph import Graph
from ...runtime.locations import SourceLocation
from ...symbolic import Condition, Kind, Substitution, Truth, negate
from ...symbolic.substitution import satisfies
from ...symbolic.witness import nearest_admitted, witness_near
from .guards import broken_guard, recipe_for
from .index_checks import index_checks, size_guards
from .value_checks import refused_values, value_checks

# Small sizes, and those just past the usual lengths of tables.
_SIZES = (1, 2, 3, 4, 5, 8, 9, 17, 33, 65, 129, 257, 513, 1025, 2049, 4097, 8193, 32769, 131073)
_MAX_BYTES = 8 << 20
# If the declarations leave no more sizes than this, all of them are tried.
_MOST_DECLARED = 1024


class Divergence(NamedTuple):
    """Sizes that meet a path's conditions on sizes, and yet fail on it or turn off it."""

    sizes: dict[str, int]
    place: SourceLocation
    fails: bool


def unproved_indices(graph: Graph) -> Iterator[tuple[SourceLocation, set[str], Truth]]:
    """The lines with indices that are only sampled, each with the free sizes that matter and where it is unproved."""
    checks = index_checks(graph)
    names = {name for computed in checks.unproved for name in computed.symbol_names}.intersection(graph.size_names)
    if names and not _fit_at_all_declared(graph, names):
        for computed in checks.unproved:
            if own := names & computed.symbol_names:
                yield computed.check.node.place, own, negate(computed.proved_where)


def _fit_at_all_declared(graph: Graph, names: set[str]) -> bool:
    """Whether the named sizes have few values, and the indices fit at each that is on the path."""
    declared, checks = _all_declared(graph, names), index_checks(graph)
    on_path = [
        sizes for sizes in declared if all(Substitution(sizes)(guard.test) is not False for guard in size_guards(graph))
    ]
    answers = (fits for sizes in on_path for _, fits in checks.computed(graph.size_witness | sizes, _MAX_BYTES))
    return bool(declared) and all(computed.symbol_names <= names for computed in checks.unproved) and all(answers)


def _all_declared(graph: Graph, names: set[str]) -> list[dict[str, int]]:
    """Every combination of the named sizes, or none if there are too many."""
    symbols = [graph.symbols[name] for name in sorted(names)]
    if not symbols or math.prod(symbol.high - symbol.low + 1 for symbol in symbols) > _MOST_DECLARED:
        return []
    choices = [
        range(nearest_admitted(symbol, int(symbol.low)), int(symbol.high) + 1, symbol.multiple) for symbol in symbols
    ]
    return [dict(zip(sorted(names), sizes)) for sizes in itertools.product(*choices)]


def sampled_lines(graph: Graph) -> Iterator[tuple[SourceLocation, set[str]]]:
    """The calls and branches whose values follow from sizes by no formula, each with the symbols that they need."""
    for call in value_checks(graph):
        yield call.node.place, set(call.part.symbol_names)
    for condition in graph.conditions:
        for unknown in condition.test.symbols:
            if unknown.from_data and (recipe := recipe_for(graph, unknown.name)) is not None:
                yield condition.place, recipe.part.symbol_names | {symbol.name for symbol in condition.test.symbols}


def find_divergence(graph: Graph) -> Divergence | None:
    """The first of some sampled sizes at which computed values leave the path, if there is one."""
    names = {name for _, needed in sampled_lines(graph) for name in needed}
    names.update(*[computed.symbol_names for computed in index_checks(graph).unproved])
    for sizes in _trials(graph, names):
        broken = broken_guard(graph, sizes, _MAX_BYTES)
        if isinstance(broken, Condition):
            return Divergence(sizes, broken.place, broken.kind is Kind.REQUIREMENT)
        for lookup, fits in index_checks(graph).computed(sizes, _MAX_BYTES):
            if fits is False:
                return Divergence(sizes, lookup.node.place, True)
        if (error := refused_values(graph, sizes, _MAX_BYTES)) is not None:
            return Divergence(sizes, error.place or SourceLocation(), True)
    return None


def _trials(graph: Graph, names: set[str]) -> Iterator[dict[str, int]]:
    """The witness with one size changed, and then with all of them. Where few sizes are declared, each of those."""
    start = graph.size_witness
    tests = [guard.test for guard in size_guards(graph)]
    varied = sorted(names & start.keys())
    groups = [[name] for name in varied]
    if len(varied) > 1:
        groups.append(varied)
    samples = [
        {name: nearest_admitted(graph.symbols[name], size) for name in group} for size in _SIZES for group in groups
    ]
    for sizes in _all_declared(graph, set(varied)) or samples:
        trial = start | sizes
        at_trial = Substitution(trial)
        if all(satisfies(at_trial, test) for test in tests):
            yield trial


def sizes_near(graph: Graph, goal: Mapping[str, int]) -> dict[str, int] | None:
    """Sizes that take the graph's path, as close to the goal as a short search finds them."""
    tests = [guard.test for guard in size_guards(graph)]
    # The sizes must leave room for the values that the path needs, as a top 5 needs five elements.
    on_values = [
        condition.test
        for condition in graph.conditions
        if condition.reads_values and not _follows_from_sizes(graph, condition)
    ]
    room = graph.value_limits if on_values else []
    wanted = [*tests, *on_values, *room]
    # Values give way before sizes do, or `count == n` would pull n down to the count that the trace had guessed.
    search = partial(witness_near, wanted, graph.symbols, graph.witness, goal)
    found = search(fixed=graph.size_names) or search() or graph.witness
    sizes = {name: found[name] for name in graph.size_names}
    at_sizes = Substitution(sizes)
    is_on_path = all(satisfies(at_sizes, test) for test in tests) and broken_guard(graph, sizes, _MAX_BYTES) is None
    return sizes if is_on_path else None


def _follows_from_sizes(graph: Graph, condition: Condition) -> bool:
    return all(recipe_for(graph, symbol.name) is not None for symbol in condition.test.symbols if symbol.from_data)
