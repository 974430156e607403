"""Trying other sizes where a path depends on values that follow from the sizes, but by no formula that we have."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from ...core.dataflow import Slice
from ...core.tape import Node
from ...executors.replay import least_bytes
from ...graph.graph import Graph
from ...runtime.locations import SourceLocation
from ...symbolic import Condition, Kind, Size, Substitution, Truth, negate, symbols_of
from ...symbolic.substitution import satisfies
from ...symbolic.witness import nearest_admitted, witness_near
from ...values import transfers
from ...values.on_demand import only_mask
from .guards import broken_guard, has_huge_inputs, recipe_for
from .index_checks import index_checks, size_guards
from .index_ranges import IndexRanges
from .value_checks import refused_values, unproved_checks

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


class SampledLine(NamedTuple):
    """A line whose values follow from the sizes by no formula, and are not proved to fit where `unproved` holds."""

    place: SourceLocation
    part: Slice
    names: set[str]
    unproved: Truth = True
    # If the line is a branch: the position of its condition in the graph.
    branch: int | None = None


def unproved_lines(graph: Graph, others: Sequence[Graph]) -> list[SampledLine]:
    """The lines that only samples speak for. A branch is none if one of the working `others` takes its other side."""
    lines = [line for line in _sampled_lines(graph, others) if line.names.intersection(graph.size_names)]
    return [] if _fit_at_all_declared(graph, lines) else lines


def _sampled_lines(graph: Graph, others: Sequence[Graph] = ()) -> Iterator[SampledLine]:
    """The indices, calls and conditions that have to be computed, each with the symbols that it needs."""
    for lookup in index_checks(graph).unproved:
        yield SampledLine(
            lookup.check.node.place, lookup.part, lookup.symbol_names, _unproved(graph, lookup.proved_where)
        )
    for call in unproved_checks(graph):
        yield SampledLine(call.node.place, call.part, set(call.part.symbol_names))
    for index, condition in enumerate(graph.conditions):
        if not condition.reads_values or not _follows_from_sizes(graph, condition):
            continue
        turned = [*[earlier.test for earlier in graph.conditions[:index]], negate(condition.test)]
        if any([taken.test for taken in other.conditions[: index + 1]] == turned for other in others):
            continue
        names = {symbol.name for symbol in condition.test.symbols if not symbol.from_data}
        branch = index if condition.kind is Kind.VALUE and not condition.reason else None
        for recipe in filter(None, [recipe_for(graph, symbol.name) for symbol in condition.test.symbols]):
            unproved = _unproved(graph, condition.test)
            yield SampledLine(condition.place, recipe.part, recipe.needed_sizes | names, unproved, branch)


def _unproved(graph: Graph, test: Truth) -> Truth:
    """The sizes at which a test may fail. That is all of them, unless each number that it reads has a formula."""
    formulas = {}
    for name in [symbol.name for symbol in symbols_of(test) if symbol.from_data]:
        if recipe_for(graph, name) is None or (formula := _formula_of(graph, graph.binders[name])) is None:
            return True
        formulas[name] = formula
    test = Substitution(formulas)(test)
    return any(symbol.from_data for symbol in symbols_of(test)) or negate(test)


def _formula_of(graph: Graph, binder: Node) -> Size | None:
    """The element that a call reads, or the number of elements that it selects, in terms of the sizes."""
    transfer = binder.call.operator.values
    if transfer is transfers.same:
        (element,) = binder.inputs
        return None if element.dtype.is_inexact else IndexRanges(graph).of(element, binder).constant
    mask = binder.inputs[0] if transfer is transfers.coordinates else only_mask(binder)
    return None if mask is None else IndexRanges(graph).count_of(mask, binder)


def _fit_at_all_declared(graph: Graph, lines: Sequence[SampledLine]) -> bool:
    """Whether the lines' sizes have few values, and each of them that is on the path was computed and fits."""
    names = {name for line in lines for name in line.names}
    if not names.issubset(graph.size_names) or not _all_declared(graph, names):
        return False
    for declared in _all_declared(graph, names):
        if any(Substitution(declared)(guard.test) is False for guard in size_guards(graph)):
            continue
        sizes = graph.size_witness | declared
        if any(least_bytes(line.part.nodes, sizes) > _MAX_BYTES for line in lines) or _divergence_at(graph, sizes):
            return False
    return True


def _all_declared(graph: Graph, names: set[str]) -> list[dict[str, int]]:
    """Every combination of the named sizes, or none if there are too many."""
    symbols = [graph.symbols[name] for name in sorted(names)]
    if not symbols or math.prod(symbol.high - symbol.low + 1 for symbol in symbols) > _MOST_DECLARED:
        return []
    choices = [
        range(nearest_admitted(symbol, int(symbol.low)), int(symbol.high) + 1, symbol.multiple) for symbol in symbols
    ]
    return [dict(zip(sorted(names), sizes)) for sizes in itertools.product(*choices)]


def find_divergence(graph: Graph) -> Divergence | None:
    """The first of some sampled sizes at which computed values leave the path, if there is one."""
    names = {name for line in _sampled_lines(graph) for name in line.names}
    return next(filter(None, (_divergence_at(graph, sizes) for sizes in _trials(graph, names))), None)


def _divergence_at(graph: Graph, sizes: dict[str, int]) -> Divergence | None:
    """Compute the values at these sizes, and tell where they leave the path."""
    broken = broken_guard(graph, sizes, _MAX_BYTES)
    if isinstance(broken, Condition):
        return Divergence(sizes, broken.place, broken.kind is Kind.REQUIREMENT)
    for lookup, fits in index_checks(graph).computed(sizes, _MAX_BYTES):
        if fits is False:
            return Divergence(sizes, lookup.node.place, True)
    error = refused_values(graph, sizes, _MAX_BYTES)
    return None if error is None else Divergence(sizes, error.place or SourceLocation(), True)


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
    if has_huge_inputs(graph, found):
        found = graph.witness
    sizes = {name: found[name] for name in graph.size_names}
    at_sizes = Substitution(sizes)
    is_on_path = all(satisfies(at_sizes, test) for test in tests) and broken_guard(graph, sizes, _MAX_BYTES) is None
    return sizes if is_on_path else None


def _follows_from_sizes(graph: Graph, condition: Condition) -> bool:
    return all(recipe_for(graph, symbol.name) is not None for symbol in condition.test.symbols if symbol.from_data)
