"""What a run does at given sizes: which calls matter, and which buffer each result goes into."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import TYPE_CHECKING, Any

from ..core.dataflow import read_storages, written_storages
from ..core.devices import Device
from ..core.operators import Returns
from ..core.tape import Node, Storage
from ..graph.graph import Graph, cached_per_graph
from ..symbolic import Size, Substitution

if TYPE_CHECKING:
    from .chains import Chain

_KEPT_PLANS = 8
# A spare buffer waits this many calls at most for a result of its size, so that waiting adds little to the peak.
_PATIENCE = 12


@dataclass(eq=False)
class ExecutionPlan:
    """The calls that a run carries out, and the storages that they read and write."""

    nodes: list[Node]
    # The same calls. For the NumPy executor, pointwise ones are joined in chains.
    steps: Sequence[Node | Chain]
    is_for_numpy: bool
    read: set[Storage]
    written: set[Storage]
    # For each step, the storages that it uses last, and the storage that inherits each one's buffer, if any.
    releases: list[list[tuple[Storage, Storage | None]]]
    # The most bytes held at once, inputs and weights aside.
    peak: int
    # Layouts and arguments with the sizes put in, shared by the runs of this plan.
    concrete: dict[Any, Any] = field(default_factory=dict)
    # The steps as functions of an interpreter, once a run has made them.
    functions: list[Callable[[Any], None]] | None = None


@dataclass(slots=True)
class _Life:
    """The steps during which a storage holds a buffer, and the storage that takes the buffer over."""

    nbytes: Size
    device: Device
    born: int
    freed: int
    heir: Storage | None = None


def live_nodes(graph: Graph) -> list[Node]:
    """The calls that the result, a write to the caller's arrays, an assumption or a check of values depends on."""
    live = _needed_by(graph, set())
    settings = [node for node in graph.nodes if node.call.operator.sets_random_state]
    if not settings:
        return live
    draws = {value.layout.device.type for node in live if node.call.operator.random for value in node.outputs}
    # A run has one generator. The CPU's calls stand for all, since PyTorch saves no state for a modelled GPU.
    settings = [node for node in settings if draws and node.arguments["device"].type in (*draws, "cpu")]
    if not settings:
        return live
    # A draw repeats only if all before it do, whether their results are needed or not.
    return _needed_by(graph, {*settings, *[node for node in graph.nodes if node.call.operator.random]})


def _needed_by(graph: Graph, kept: set[Node]) -> list[Node]:
    needed = {given.value.storage for given in graph.inputs} | {value.storage for value in graph.output_values.values()}
    live = []
    for node in reversed(graph.nodes):
        # A call that may raise must run even if its result is not used, as must any in a `try`.
        operator = node.call.operator
        may_raise = operator.checks_values or operator.indexing is not None or node.is_in_own_try
        is_needed = node.call.binds or may_raise or node in kept or needed.intersection(written_storages(node))
        if is_needed and operator.returns is not Returns.VIEW:
            live.append(node)
            needed.update(read_storages(node))
            if operator.returns is Returns.SELF:
                needed.add(node.inputs[0].storage)
    return live[::-1]


@cached_per_graph
def _kept_plans(graph: Graph) -> dict[Hashable, ExecutionPlan]:
    return {}


def plan_for(graph: Graph, sizes: Mapping[str, int], for_numpy: bool = True) -> ExecutionPlan:
    """The plan at these sizes. The last few are kept, since a program is often run at the same sizes again."""
    plans = _kept_plans(graph)
    key = frozenset(sizes.items()), for_numpy
    found = plans.get(key)
    if found is None:
        if len(plans) >= _KEPT_PLANS:
            plans.clear()
        found = plans[key] = _plan(graph, Substitution(dict(sizes)), for_numpy)
    return found


def _plan(graph: Graph, at_sizes: Substitution, for_numpy: bool) -> ExecutionPlan:
    nodes = live_nodes(graph)
    results = {value.storage for value in graph.output_values.values()}
    given = {given.value.storage for given in graph.inputs}
    steps: Sequence[Node | Chain] = nodes
    if for_numpy:
        from .chains import with_chains

        steps = with_chains(nodes, at_sizes, given, results)
    last_use = {value.storage: step for step, node in enumerate(steps) for value in (*node.inputs, *node.outputs)}
    lives: dict[Storage, _Life] = {}
    # By size and device, the storages whose last use is past, latest last.
    spare: dict[tuple[Size, Device], list[Storage]] = defaultdict(list)
    ending: list[list[Storage]] = [[] for _ in steps]
    for step, node in enumerate(steps):
        for value in node.outputs:
            storage = value.storage
            if storage in lives or storage in given:
                continue
            life = lives[storage] = _Life(at_sizes(storage.nbytes), value.layout.device, step, len(steps))
            if storage not in results:
                life.freed = last_use[storage] + 1
                ending[last_use[storage]].append(storage)
            waiting = spare[life.nbytes, life.device]
            if isinstance(life.nbytes, int) and waiting and step - last_use[waiting[-1]] <= _PATIENCE:
                earlier = lives[waiting.pop()]
                earlier.heir, earlier.freed = storage, step
        for storage in ending[step]:
            spare[lives[storage].nbytes, lives[storage].device].append(storage)
    changes = [0] * (len(steps) + 1)
    for step, chain in enumerate(steps):
        if not isinstance(chain, Node):
            changes[step] += chain.register_bytes
            changes[step + 1] -= chain.register_bytes
    for life in lives.values():
        if isinstance(life.nbytes, int):
            changes[life.born] += life.nbytes
            changes[life.freed] -= life.nbytes
    return ExecutionPlan(
        nodes,
        steps,
        for_numpy,
        read=results.union(*map(read_storages, nodes)),
        written={storage for node in nodes for storage in written_storages(node)},
        releases=[[(storage, lives[storage].heir) for storage in ended] for ended in ending],
        peak=max(accumulate(changes)),
    )
