"""Auditing a symbolic trace against traces with plain numbers.

Python can tell a symbol from an integer in more ways than can be foreseen, as in `(n > 3) is True`. A trace with plain
sizes cannot be fooled like that. So the two must make the same calls from the same places, with the same results.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby, zip_longest
from types import CodeType, FrameType

from ...core.dataflow import written_storages
from ...core.layout import Layout
from ...core.operators import Family, Returns
from ...core.repeats import calls_run, counts_of, unrolled
from ...core.tape import Node, Value
from ...core.trees import leaves
from ...graph.graph import Graph
from ...graph.structure import instances
from ...runtime import log
from ...runtime.call_sites import instruction_key
from ...runtime.locations import USER, SourceLocation, classify
from ...runtime.redirection import REDIRECTED
from ...symbolic import Kind, Substitution
from ...symbolic.assumptions import PINNED
from ...symbolic.substitution import satisfies
from ...symbolic.witness import NoWitness, find_witness
from ...tracing.loops.assumptions import COUNTS_ROUNDS
from .explorer import Path, PathExplorer, error_location
from .size_sampling import sizes_near

# A call that a plain size may make needless, as in `x.contiguous()`, says nothing about the path that was taken.
_COPIES = (Family.CLONE, Family.CONVERSION, Family.ASSIGNMENT)
_LARGE = 24
# How many rounds a loop over a count skips where it is audited.
_AUDITED_ROUNDS = 5
# How many times longer than an abridged trace the one that audits it may be.
_MOST_GROWTH = 32
_MOST_NODES_FOR_MORE_TRIALS = 5000


def audit(explorer: PathExplorer, path: Path, thorough: bool) -> bool:
    """True if the path agrees with plain traces. If not, the target has learnt from it, and must be traced anew.

    A thorough audit tries the witness and the smallest sizes, besides larger ones.
    """
    target = explorer.target
    if target is None or target.frontend.walks_file:
        return True
    if not set(path.graph.size_names) - path.specialized.keys() or target.hints.plain_sizes:
        return True
    for sizes in _trials(path.graph, thorough):
        place = _parting(path, explorer.with_plain_sizes(_with_more_rounds(path, sizes), sizes), sizes)
        if place is None:
            continue
        log.debug(__name__, "restart: a trace with the plain sizes %s differs at %s", sizes, place)
        if not target.hints.redirect(_code_that_runs(explorer, path, sizes), REDIRECTED):
            target.hints.specialize(path.graph.size_witness, place)
        return False
    return True


def _with_more_rounds(path: Path, sizes: Mapping[str, int]) -> Path:
    """The path with a witness at which loops over a count skip some rounds, if these sizes leave room for that."""
    graph = path.graph
    wanted = [repeat.skipped >= _AUDITED_ROUNDS for repeat in graph.repeats if counts_of([repeat])]
    if not wanted:
        return path
    guesses = [condition.test for condition in graph.conditions if condition.kind is Kind.VALUE]
    found = find_witness([*wanted, *guesses, *graph.value_limits], graph.symbols, {**graph.witness, **sizes}, sizes)
    return path if isinstance(found, NoWitness) else replace(path, graph=replace(graph, witness=found))


def _trials(graph: Graph, thorough: bool) -> Iterator[dict[str, int]]:
    witness = graph.size_witness
    large = {name: _LARGE + 4 * size for name, size in witness.items()}
    if graph.repeats and calls_run(graph.nodes, graph.repeats, large) > _MOST_GROWTH * len(graph.nodes):
        # Nested loops multiply their rounds.
        large = {name: 2 * size + 1 for name, size in witness.items()}
    goals = [large]
    if thorough and len(graph.nodes) <= _MOST_NODES_FOR_MORE_TRIALS:
        goals += witness, dict.fromkeys(witness, 1)
    tried = []
    for goal in goals:
        sizes = sizes_near(graph, goal)
        if sizes is not None and sizes not in tried:
            tried.append(sizes)
            yield sizes


def _code_that_runs(explorer: PathExplorer, path: Path, sizes: Mapping[str, int]) -> list[CodeType]:
    found: dict[int, CodeType] = {}

    def note(frame: FrameType, event: str, _: object) -> None:
        if event == "call" and classify(frame) == USER:
            found[id(frame.f_code)] = frame.f_code

    earlier = sys.getprofile()
    sys.setprofile(note)
    try:
        explorer.with_plain_sizes(path, sizes)
    finally:
        sys.setprofile(earlier)
    return list(found.values())


@dataclass
class _Step:
    """The calls in a row that one instruction of the model makes on what depends on the inputs."""

    site: Hashable
    nodes: list[Node] = field(default_factory=list)


def _steps(graph: Graph, nodes: Sequence[Node]) -> list[_Step]:
    """A composite may come apart in other ways for plain sizes, so calls are compared by instruction."""
    dependent = {each.value.storage for each in graph.user_inputs}
    steps: list[_Step] = []
    for node in nodes:
        operator = node.call.operator
        if operator.returns is Returns.VIEW or not any(each.storage in dependent for each in node.inputs):
            continue
        dependent.update(written_storages(node))
        if operator.returns is Returns.NUMBER or operator.family in _COPIES or not isinstance(node.code, CodeType):
            continue
        site = instruction_key(node.code, node.offset)
        if not steps or steps[-1].site != site:
            steps.append(_Step(site))
        steps[-1].nodes.append(node)
    return steps


def _parting(symbolic: Path, plain: Path, sizes: Mapping[str, int]) -> SourceLocation | None:
    """The first line at which the two traces differ."""
    counts = counts_of(symbolic.graph.repeats)
    if plain.is_undecided or not _guess_alike(symbolic, plain, counts):
        return None
    if plain.error is not None:
        return error_location(plain.error)
    at_sizes = Substitution({**sizes, **{name: plain.graph.witness[name] for name in counts}})
    graph = symbolic.graph
    both = _steps(graph, unrolled(graph.nodes, graph.repeats, at_sizes)), _steps(plain.graph, plain.graph.nodes)
    general = _in_general_rounds(graph)
    # Composites return early for empty tensors, which they see only with plain sizes.
    distinct = {(step.site, step.nodes[-1].call): step for steps in both for step in steps}
    idle = {step.site for step in distinct.values() if _is_empty(step, at_sizes)}
    agreeing: set[Hashable] = set()
    for ours, theirs in zip_longest(*[[step for step in steps if step.site not in idle] for steps in both]):
        if ours is None or theirs is None or ours.site != theirs.site:
            step: _Step = theirs or ours
            return step.nodes[0].place
        # Layers repeat their calls.
        calls = tuple([node.call for node in (*ours.nodes, *theirs.nodes)])
        if calls not in agreeing and general.isdisjoint(ours.nodes) and _calls_differ(ours, theirs, at_sizes):
            return theirs.nodes[0].place
        agreeing.add(calls)
    own, others = (
        [value.layout for value in instances(Value, path.graph.result).values()] for path in (symbolic, plain)
    )
    if graph.repeats and len(own) < len(others):
        # In a list that a loop has filled, one tensor stands for a run of them.
        own, others = _without_runs(own, at_sizes), _without_runs(others, at_sizes)
    if _differ(own, others, at_sizes):
        return next((node.place for node in reversed([*symbolic.graph.nodes, *plain.graph.nodes])), SourceLocation())
    return None


def _without_runs(layouts: Sequence[Layout], at_sizes: Substitution) -> list[Layout]:
    runs = groupby(layouts, lambda layout: (layout.dtype, str(list(map(at_sizes, layout.shape)))))
    return [next(run) for _, run in runs]


def _in_general_rounds(graph: Graph) -> set[Node]:
    """The calls whose numbers are those of one round, and stand for others' too."""
    spans = [repeat.positions(graph.nodes) for repeat in graph.repeats]
    return {node for start, _, stop in spans for node in graph.nodes[start:stop]}


def _is_empty(step: _Step, at_sizes: Substitution) -> bool:
    counts = [at_sizes(each.layout.numel) for each in step.nodes[-1].outputs]
    return bool(counts) and all((count == 0) is True for count in counts)


def _guess_alike(symbolic: Path, plain: Path, counts: set[str]) -> bool:
    """Whether the traces can be compared. The plain one pins the `counts`, for which the other has general rounds."""
    if not counts:
        return _guesses(plain) == _guesses(symbolic)
    pins = [condition for condition in plain.graph.conditions if condition.reason == PINNED]
    # The rounds of one loop may shift the numbers of later symbols.
    if counts != {symbol.name for pin in pins for symbol in pin.test.symbols}:
        return False
    on_counts = [condition.test for condition in symbolic.graph.conditions if condition.reason == COUNTS_ROUNDS]
    sides = {site: branch.taken for site, branch in plain.value_branches.items() if not branch.is_count}
    is_on_path = sides.items() <= symbolic.sides_taken.items()
    return is_on_path and all(satisfies(Substitution(plain.graph.witness), test) for test in on_counts)


def _guesses(path: Path) -> list[object]:
    """Traces that guess differently at values cannot be compared."""
    pins = [each for each in path.graph.conditions if each.reason == PINNED and not path.reads_computed_value(each)]
    numbers = [path.graph.witness[one.name] for each in pins for one in each.test.symbols if one.from_data]
    return [*[each.taken for each in path.value_branches.values()], *sorted(numbers)]


def _calls_differ(ours: _Step, theirs: _Step, at_sizes: Substitution) -> bool:
    if [node.operator for node in ours.nodes] != [node.operator for node in theirs.nodes]:
        return False
    if len(ours.nodes) > 1:
        return _differ(ours.nodes[-1].call.layouts[:1], theirs.nodes[-1].call.layouts[:1], at_sizes, by_count=True)
    own, other = ours.nodes[0].call, theirs.nodes[0].call
    own_numbers, other_numbers = (
        [each for each in leaves(call.args) if not isinstance(each, Layout | None)] for call in (own, other)
    )
    if own.operator.promotion is not None and _differ(own_numbers, other_numbers, at_sizes):
        return True
    return _differ(own.layouts, other.layouts, at_sizes, by_count=True)


def _differ(ours: Sequence[object], theirs: Sequence[object], at_sizes: Substitution, by_count: bool = False) -> bool:
    """Layouts by dtype and by shape, or only by their count of elements. What values decide is passed over."""
    if len(ours) != len(theirs):
        return True
    for own, other in zip(ours, theirs):
        if isinstance(own, Layout) and isinstance(other, Layout):
            own_shape, other_shape = ((own.numel,), (other.numel,)) if by_count else (own.shape, other.shape)
            if own.dtype is not other.dtype or _differ(own_shape, other_shape, at_sizes):
                return True
        elif _are_other_numbers(at_sizes(own), other):
            return True
    return False


def _are_other_numbers(first: object, second: object) -> bool:
    if not isinstance(first, int | float) or not isinstance(second, int | float):
        return False
    return not math.isclose(first, second, rel_tol=1e-6) and not math.isnan(first)
