"""What a run does: which calls matter, and which buffer each result goes into. One plan serves all sizes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import TYPE_CHECKING, Any

from ..core.dataflow import read_storages, written_storages
from ..core.devices import Device
from ..core.operators import Operator, Returns
from ..core.tape import Node, Storage
from ..graph.graph import Graph, cached_per_graph
from ..symbolic import Size, Substitution, symbols_of

if TYPE_CHECKING:
    from .chains import Chain
    from .fusion import Fusion

_KEPT_SIZES = 8
# A spare buffer waits this many calls at most for a result of its size, so that waiting adds little to the peak.
_PATIENCE = 12


@dataclass(eq=False)
class ExecutionPlan:
    """The calls that a run carries out, and the storages that they read and write."""

    nodes: list[Node]
    # The same calls. For the NumPy executor, pointwise ones are joined in chains, and some others are fused.
    steps: Sequence[Node | Chain | Fusion]
    is_for_numpy: bool
    read: set[Storage]
    written: set[Storage]
    # For each step, the storages that it uses last, and the storage that inherits each one's buffer, if any.
    releases: list[list[tuple[Storage, Storage | None]]]
    lives: list[_Life]
    # The steps as functions of an interpreter, once a run has made them.
    functions: list[Callable[[Any], None]] | None = None
    _memos: dict[Hashable, dict[Any, Any]] = field(default_factory=dict)

    @cached_property
    def operators(self) -> set[Operator]:
        return {node.call.operator for node in self.nodes}

    def memo_at(self, sizes: Mapping[str, int]) -> dict[Any, Any]:
        """Where runs at these sizes keep the layouts and arguments that they have put the sizes in."""
        key = frozenset(sizes.items())
        if key not in self._memos and len(self._memos) >= _KEPT_SIZES:
            self._memos.clear()
        return self._memos.setdefault(key, {})

    def peak(self, sizes: Mapping[str, int]) -> int:
        """The most bytes held at once, inputs and weights aside."""
        from .chains import Chain

        at_sizes = Substitution(dict(sizes))
        changes = [0] * (len(self.steps) + 1)
        for position, step in enumerate(self.steps):
            if isinstance(step, Chain):
                changes[position] += step.register_bytes(at_sizes)
                changes[position + 1] -= step.register_bytes(at_sizes)
        for life in self.lives:
            if isinstance(nbytes := at_sizes(life.nbytes), int):
                changes[life.born] += nbytes
                changes[life.freed] -= nbytes
        return max(accumulate(changes))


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
def _kept_plans(graph: Graph) -> dict[bool, ExecutionPlan]:
    return {}


def plan_for(graph: Graph, for_numpy: bool = True) -> ExecutionPlan:
    """The graph's plan for weights that may be others in each run."""
    plans = _kept_plans(graph)
    if for_numpy not in plans:
        plans[for_numpy] = make_plan(graph, live_nodes(graph), for_numpy, {})
    return plans[for_numpy]


def make_plan(graph: Graph, nodes: list[Node], for_numpy: bool, fixed: Mapping[Storage, Any]) -> ExecutionPlan:
    """Plan some of a graph's calls. `fixed` has the buffers that are the same in every run, which steps may absorb."""
    results = {value.storage for value in graph.output_values.values()}
    given = {given.value.storage for given in graph.inputs} | fixed.keys()
    steps: Sequence[Node | Chain | Fusion] = nodes
    read = results.union(*map(read_storages, nodes))
    if for_numpy:
        from .chains import with_chains
        from .fusion import with_fusions

        fused = with_fusions(nodes, fixed, given, results)
        steps = with_chains(fused, given, results)
        read &= results | {value.storage for step in fused for value in step.inputs}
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
            life = lives[storage] = _Life(storage.nbytes, value.layout.device, step, len(steps))
            if storage not in results:
                life.freed = last_use[storage] + 1
                ending[last_use[storage]].append(storage)
            waiting = spare[life.nbytes, life.device]
            is_settled = not any(symbol.from_data for symbol in symbols_of(life.nbytes))
            if is_settled and waiting and step - last_use[waiting[-1]] <= _PATIENCE:
                earlier = lives[waiting.pop()]
                earlier.heir, earlier.freed = storage, step
        for storage in ending[step]:
            spare[lives[storage].nbytes, lives[storage].device].append(storage)
    return ExecutionPlan(
        nodes,
        steps,
        for_numpy,
        read=read,
        written={storage for node in nodes for storage in written_storages(node)},
        releases=[[(storage, lives[storage].heir) for storage in ended] for ended in ending],
        lives=list(lives.values()),
    )
