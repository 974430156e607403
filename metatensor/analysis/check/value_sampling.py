"""How often the values of tensors meet what a path requires of them, as found by running it on random data.

`x[mask] + y[mask]` needs two counts to be equal, and they always are. `x[mask] + y` needs the count to be the whole
size, and it hardly ever is. No formula tells the two apart, but a few small runs do.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product, takewhile
from operator import is_not
from random import Random
from typing import Any

from ...core.dataflow import read_storages, written_storages
from ...core.dtypes import BOOL, INTEGER
from ...core.operators import Returns
from ...core.tape import Node, Storage
from ...executors.replay import Replay, least_bytes
from ...graph.graph import Graph
from ...runtime.errors import RunError
from ...symbolic import Condition, Kind, Substitution, negate
from ...symbolic.assumptions import PINNED
from ...symbolic.space import SizeSpace
from ...symbolic.substitution import satisfies
from ...values import transfers
from ..paths.explorer import Path
from ..paths.index_checks import all_guards
from ..paths.size_sampling import sizes_near
from .random_data import COMMON, COMMON_NOT_FINITE, NOT_FINITE, STANDARD, UNUSUAL, Distribution, random_array

_DRAWS, _DRAWS_OF_A_KIND = 8, 3
# The share of draws that must fail for a requirement to count as one that nearly no values meet.
_NEARLY_ALL = 0.75
_SECONDS_FOR_IMPLIED = 0.1
_MAX_BYTES = 128 << 20
# For a question about given sizes, which should be answered at once.
_CHEAP_BYTES, _CHEAP_DRAWS = 1 << 16, 32
_TESTS_FOR_NOT_FINITE = {"isnan", "isinf", "isposinf", "isneginf", "ne"}


@dataclass(frozen=True)
class UnlikelyRequirement:
    """A requirement that nearly no values meet, with sizes and values at which it fails."""

    condition: Condition
    sizes: dict[str, int]
    # None if the values were too costly to compute, and only the requirement's form speaks against it.
    values: dict[str, Any] | None
    # Real integers, such as lengths or token ids, may have a structure that random ones lack.
    rests_on_integer_inputs: bool = False
    # A common kind of data other than normal that does meet it, such as "data in [0, 1]".
    met_by: str | None = None

    @property
    def doubt(self) -> str | None:
        """Why this is undecided, or None if it is a fault."""
        if self.met_by is None and self.values is not None and not self.rests_on_integer_inputs:
            return None
        which = "few do" if self.met_by is None else f"{self.met_by} did and normal data did not"
        return f"this works only if the values give `{self.condition.test}`, as {which}; an `example` would settle it"


def value_requirements(path: Path) -> list[Condition]:
    """What operators on the path need of values that the trace did not have."""
    needed = [
        condition
        for condition in all_guards(path.graph)
        if condition.kind is Kind.REQUIREMENT and condition.reads_values
    ]
    return [condition for condition in needed if not path.reads_computed_value(condition)]


def is_implied(need: Condition, paths: Sequence[Path]) -> bool:
    """Whether all that its line needs of values follows from what came before, as an index from `topk` fits."""
    for path in [path for path in paths if path.error is None]:
        graph, guards = path.graph, all_guards(path.graph)
        space = SizeSpace(graph.symbols, graph.witness, _SECONDS_FOR_IMPLIED)
        for own in [own for own in value_requirements(path) if own.place.position == need.place.position]:
            earlier = [guard.test for guard in takewhile(partial(is_not, own), guards)]
            if not space.is_impossible(*earlier, *graph.value_limits, negate(own.test)):
                return False
    return True


def unlikely_requirement(path: Path) -> UnlikelyRequirement | None:
    """The first requirement on values that fails for nearly all of them, at sizes that are not tiny."""
    graph, requirements = path.graph, value_requirements(path)
    if not requirements:
        return None
    sizes = _ample_sizes(graph)
    if sizes is None:
        return None
    nodes, sources = _needed(graph, requirements[-1])
    if least_bytes(nodes, sizes, sources) > _MAX_BYTES:
        return _unlikely_by_form(graph, requirements, sizes)
    if path.in_full is not None:
        return unlikely_requirement(path.in_full(sizes))
    draws = [_draw(graph, nodes, sources, sizes, seed) for seed in range(_DRAWS)]
    outcomes = [outcome for outcome in draws if outcome is not None and outcome.refused_by is None]
    if len(outcomes) < _DRAWS // 2:
        return _unlikely_by_form(graph, requirements, sizes)
    failures = [outcome for outcome in outcomes if outcome.broken is not None]
    if len(failures) < _NEARLY_ALL * len(outcomes):
        return None
    first = min(failures, key=lambda each: all_guards(graph).index(each.broken))  # type: ignore[arg-type]
    assert first.broken is not None
    is_doubtful = _reads_integer_inputs(graph, sources) and not _fixes_a_count(graph, first.broken)
    met_by = _data_that_passes(graph, nodes, sources, sizes, first.broken)
    # The values behind a loop with skipped rounds are not those of a real run.
    return UnlikelyRequirement(first.broken, sizes, None if graph.repeats else first.values, is_doubtful, met_by)


def _data_that_passes(
    graph: Graph, nodes: Sequence[Node], sources: set[Storage], sizes: Mapping[str, int], needed: Condition
) -> str | None:
    """A common kind of data that meets the path's requirements, in all the inputs of floats and bools or in one."""
    inputs = [given.value for given in graph.user_inputs if given.value.dtype.category != INTEGER]
    storages = [value.storage for value in inputs if value.storage in sources]
    groups = [storages] if storages else []
    if len(storages) > 1:
        groups += [[storage] for storage in storages]
    for (kind, distribution), group in product((COMMON | COMMON_NOT_FINITE).items(), groups):
        chosen = dict.fromkeys(group, distribution)
        outcomes = (_draw(graph, nodes, sources, sizes, seed, chosen) for seed in range(_DRAWS_OF_A_KIND))
        if all(_passes(outcome) and not _selects_all_or_none(graph, needed, sizes, outcome) for outcome in outcomes):
            return kind
    return None


def _selects_all_or_none(graph: Graph, needed: Condition, sizes: Mapping[str, int], outcome: _Outcome | None) -> bool:
    """Whether the selections were idle. `x[x > 0] + y` works for positive data, but was not written for them."""
    assert outcome is not None
    names = [symbol.name for symbol in needed.test.symbols if symbol.name in graph.binders]
    counts = [name for name in names if graph.binders[name].call.operator.returns is not Returns.NUMBER]
    at_draw = Substitution({**sizes, **outcome.values})
    return bool(counts) and all(outcome.values.get(name) in map(at_draw, graph.value_ranges[name]) for name in counts)


def unfit_masked_write(path: Path) -> Node | None:
    """A call such as `x[mask] = values` at which random data never select as many elements as there are values.

    No symbol stands for that count, so it is no requirement of the path.
    """
    graph = path.graph
    # Layers that repeat a line count once.
    writes = {node.place.position: node for node in reversed(graph.nodes) if _is_masked_write(node)}
    sizes = _ample_sizes(graph) if writes else None
    if sizes is None:
        return None
    if path.in_full is not None:
        return unfit_masked_write(path.in_full(sizes))
    for write in reversed(writes.values()):
        nodes, sources = _needed_for(graph, [write])
        if least_bytes(nodes, sizes, sources) <= _MAX_BYTES:
            outcomes = (_draw(graph, nodes, sources, sizes, seed) for seed in range(_DRAWS))
            if all(outcome is not None and outcome.refused_by is write for outcome in outcomes):
                return write
    return None


def _is_masked_write(node: Node) -> bool:
    """Of more than one value, so that their number matters."""
    if node.call.operator.stem not in ("index_put", "_index_put_impl"):
        return False
    _, *indices, values = node.inputs
    return any(index.dtype.category == BOOL for index in indices) and values.layout.ndim > 0


def _ample_sizes(graph: Graph) -> dict[str, int] | None:
    """Sizes on the path that are not tiny, since at tiny ones counts agree by chance."""
    return sizes_near(graph, {name: 16 + 4 * size for name, size in graph.size_witness.items()})


def no_draw_passes(path: Path, sizes: Mapping[str, int]) -> bool:
    """Whether random values never get past the path's requirements at these sizes, if that is cheap to find out.

    A count's range may allow what no values give: of two numbers, only one can lie above their mean.
    """
    requirements = value_requirements(path)
    graph = path.graph
    own = {name: sizes[name] for name in graph.size_names}
    if path.in_full is not None:
        may_be_refused = graph.binders or any(map(_is_masked_write, graph.nodes))
        is_cheap = may_be_refused and least_bytes(graph.nodes, own) <= _MAX_BYTES
        return bool(is_cheap) and no_draw_passes(path.in_full(own), sizes)
    if _indices_never_fit(graph, own):
        return True
    # A count that became a Python number stands in for what later operators require of it.
    pins = [condition for condition in graph.conditions if condition.kind is Kind.VALUE and condition.reason == PINNED]
    if not requirements and not pins:
        return False
    nodes, sources = _needed(graph, (requirements or pins)[-1])
    if least_bytes(nodes, own, sources) > _CHEAP_BYTES or (not requirements and _reads_integer_inputs(graph, sources)):
        return False
    outcomes = (_draw(graph, nodes, sources, own, seed) for seed in range(_CHEAP_DRAWS))
    return not any(map(_passes, outcomes))


def _indices_never_fit(graph: Graph, sizes: Mapping[str, int]) -> bool:
    """Whether in random values, the places that `nonzero` finds or a mask selects never fit where they are used."""
    found: set[Storage] = set()
    lookups = []
    for node in graph.nodes:
        is_derived = not found.isdisjoint(read_storages(node))
        if (is_derived and node.call.operator.indexing is not None) or _is_masked_write(node):
            lookups.append(node)
        if is_derived or node.call.operator.values is transfers.coordinates:
            found.update(value.storage for value in node.outputs if value.dtype.is_integer)
    if not lookups:
        return False
    nodes, sources = _needed_for(graph, lookups)
    if _reads_integer_inputs(graph, sources) or least_bytes(nodes, sizes, sources) > _CHEAP_BYTES:
        return False
    return not any(_passes(_draw(graph, nodes, sources, sizes, seed)) for seed in range(_CHEAP_DRAWS))


def is_taken(path: Path, sizes: Mapping[str, int]) -> bool | None:
    """Whether random values of some kind or scale take the path. None if that is not cheap to find out.

    A trace takes both sides of `if x.abs().sum() < 0`, but only one of them is a side of the model.
    """
    graph = path.graph
    guesses = [
        condition
        for condition in graph.conditions
        if condition.kind is Kind.VALUE and not path.reads_computed_value(condition)
    ]
    if not guesses:
        return True
    own = {name: sizes[name] for name in graph.size_names}
    nodes, sources = _needed(graph, guesses[-1])
    if least_bytes(nodes, own, sources) > _CHEAP_BYTES:
        return None
    if path.in_full is not None:
        return is_taken(path.in_full(own), sizes)
    expects_them = any(node.call.operator.stem in _TESTS_FOR_NOT_FINITE for node in nodes)
    distributions = [*[STANDARD] * _DRAWS, *UNUSUAL, *COMMON.values(), *(NOT_FINITE if expects_them else ())]
    inputs = [given.value.storage for given in graph.user_inputs if given.value.storage in sources]
    trials = [dict.fromkeys(inputs, distribution) for distribution in distributions]
    # Branches that read different inputs may need other data in each.
    if len(guesses) > 1 and len(inputs) > 1:
        draw = Random(0)
        trials += [{storage: draw.choice(distributions) for storage in inputs} for _ in range(2 * _CHEAP_DRAWS)]

    def is_taken_with(weights_seed: int) -> bool:
        outcomes = (_draw(graph, nodes, sources, own, seed, chosen, weights_seed) for seed, chosen in enumerate(trials))
        return any(map(_passes, outcomes))

    # Weights without data are made up too, and what only some of them allow says nothing about the model's own.
    reads_weights = any(storage.source is None for storage in sources.difference(inputs))
    if all(map(is_taken_with, range(_DRAWS_OF_A_KIND if reads_weights else 1))):
        return True
    return None if _reads_integer_inputs(graph, sources) else False


def _reads_integer_inputs(graph: Graph, sources: set[Storage]) -> bool:
    return any(given.value.dtype.is_integer and given.value.storage in sources for given in graph.user_inputs)


def _fixes_a_count(graph: Graph, condition: Condition) -> bool:
    """Whether it asks for so many selected elements whatever the sizes are, which no structure of the data gives."""
    binders = [graph.binders.get(symbol.name) for symbol in condition.test.symbols]
    return all(binder is not None and binder.call.operator.returns is not Returns.NUMBER for binder in binders)


def _unlikely_by_form(
    graph: Graph, requirements: Sequence[Condition], sizes: dict[str, int]
) -> UnlikelyRequirement | None:
    """A requirement on one count that most numbers in its range break."""
    at_sizes = Substitution(sizes)
    for condition in requirements:
        name, *others = [symbol.name for symbol in condition.test.symbols if symbol.from_data]
        low, high = map(at_sizes, graph.value_ranges[name])
        if not others and isinstance(low, int) and isinstance(high, int) and high - low > _DRAWS:
            values = [low + (high - low) * share // (_DRAWS + 1) for share in range(1, _DRAWS + 1)]
            failing = [
                number for number in values if not satisfies(Substitution({**sizes, name: number}), condition.test)
            ]
            if len(failing) >= _NEARLY_ALL * _DRAWS:
                return UnlikelyRequirement(condition, sizes, None)
    return None


def _needed(graph: Graph, last: Condition) -> tuple[list[Node], set[Storage]]:
    """The calls that decide the symbols of the conditions up to `last`, and the graph inputs that they read."""
    guards = all_guards(graph)
    conditions = guards[: guards.index(last) + 1]
    binders = [
        graph.binders[symbol.name]
        for condition in conditions
        for symbol in condition.test.symbols
        if symbol.name in graph.binders
    ]
    return _needed_for(graph, binders)


def _needed_for(graph: Graph, goals: Sequence[Node]) -> tuple[list[Node], set[Storage]]:
    end = max((binder.serial for binder in goals), default=-1)
    wanted: set[Storage] = set()
    nodes = []
    for node in reversed(graph.nodes):
        is_wanted = node.call.binds or node in goals or wanted.intersection(written_storages(node))
        if node.serial <= end and node.call.operator.returns is not Returns.VIEW and is_wanted:
            nodes.append(node)
            wanted.update(read_storages(node))
    return nodes[::-1], wanted & {given.value.storage for given in graph.inputs}


@dataclass(frozen=True)
class _Outcome:
    """The values that a draw read, and the requirement or the kernel that stopped it, if one did."""

    values: dict[str, Any]
    broken: Condition | None = None
    refused_by: Node | None = None


def _passes(outcome: _Outcome | None) -> bool:
    return outcome is not None and outcome.broken is None and outcome.refused_by is None


def _draw(
    graph: Graph,
    nodes: Sequence[Node],
    sources: set[Storage],
    sizes: Mapping[str, int],
    seed: int,
    distributions: Mapping[Storage, Distribution] | None = None,
    weights_seed: int | None = None,
) -> _Outcome | None:
    """None if the draw takes another path. Floats are standard normal, unless `distributions` names their input."""
    import numpy

    generator, replay = numpy.random.default_rng(seed), Replay(sizes)
    for_weights = generator if weights_seed is None else numpy.random.default_rng([weights_seed, 1])
    waiting: dict[str, list[Condition]] = defaultdict(list)
    earlier: list[Node] = []
    for index, condition in enumerate(all_guards(graph)):
        unknowns = [graph.binders[symbol.name] for symbol in condition.test.symbols if symbol.name in graph.binders]
        if unknowns:
            # A condition counts only once the draw has taken the branches before it. Those of indices have no order.
            earlier = [max(unknowns + (earlier if index < len(graph.conditions) else []), key=lambda node: node.serial)]
            waiting[earlier[0].call.binds[0].name].append(condition)

    def broken_after(node: Node | None) -> Condition | None:
        due = waiting[node.call.binds[0].name] if node is not None and node.call.binds else ()
        return next((condition for condition in due if not satisfies(replay.evaluate, condition.test)), None)

    refused_by = None
    try:
        for given in graph.inputs:
            storage, is_users = given.value.storage, given in graph.user_inputs
            if storage in sources and storage not in replay.buffers and (is_users or storage.source is None):
                layout, floats = replay.concrete(given.value.layout), (distributions or {}).get(storage, STANDARD)
                replay.store(
                    given.value, random_array(layout, generator if is_users else for_weights, seed, floats), True
                )
        replay.run(nodes, seed, until=broken_after)
    except RunError:
        if (refused_by := replay.latest) is None:
            return None
    broken = None if refused_by else broken_after(replay.latest)
    if broken is not None and broken.kind is not Kind.REQUIREMENT:
        return None
    return _Outcome({name: value for name, value in replay.sizes.items() if name not in sizes}, broken, refused_by)
