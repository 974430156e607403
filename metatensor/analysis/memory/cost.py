"""The FLOPs and the time of one step at given sizes."""

from __future__ import annotations

import copy
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property

from ...core.layout import Layout
from ...core.operators import Family
from ...core.repeats import times_run
from ...core.tape import Call, Node
from ...core.trees import map_leaves
from ...graph.graph import Graph
from ...hardware.cards import card_of
from ...hardware.fusion import GRAPH_STREAM
from ...hardware.timing import CallTime, transfer_seconds
from ...symbolic import Substitution, Term
from .attribution import modules_of
from .flops import flops
from .packed_times import packed_times

OUTSIDE_MODULES = "(optimizer and other code)"
COLLECTIVES = "(waiting for other ranks)"
LAYER_INDEX = re.compile(r"(?<=\.)[0-9]+(?=\.)")


@dataclass(frozen=True)
class StepTime:
    """How long a step takes, and which modules take that time. Repeated layers share a name such as `layers.*.mlp`."""

    seconds: float
    by_module: dict[str, float]


class SteadyStep:
    """One steady-state step of a graph, or the whole of it if no step repeats."""

    def __init__(self, graph: Graph, sizes: Mapping[str, int], passes: int | None = None) -> None:
        """The step adds up `passes` batches. If fewer were traced, the last of those repeats."""
        self._graph, self._at_sizes = graph, Substitution(sizes)
        start, end = graph.steady_step or (graph.setup_end, len(graph.nodes))
        self.positions, self._nodes = range(start, end), graph.nodes[start:end]
        ends = [boundary - start for boundary in graph.backward_boundaries[1::2] if start < boundary <= end]
        self._passes = max(len(ends), 1)
        # How many times each call counts.
        self._counts = [1] * len(self._nodes)
        if passes is not None and 1 < len(ends) < passes:
            self._counts[ends[-2] : ends[-1]] = [1 + passes - len(ends)] * (ends[-1] - ends[-2])
            self._passes = passes
        if graph.repeats:
            rounds = map(self._at_sizes, times_run(graph.nodes, graph.repeats)[start:end])
            self._counts = [count * times for count, times in zip(self._counts, rounds)]
        # Each distinct call, with plain numbers for its sizes.
        self.calls = {call: at_sizes(call, self._at_sizes) for call in dict.fromkeys(node.call for node in self._nodes)}

    @property
    def flops(self) -> int:
        by_call = {call: int(flops(plain)) for call, plain in self.calls.items()}
        return sum(by_call[node.call] * count for node, count in zip(self._nodes, self._counts))

    @property
    def samples(self) -> int | None:
        """The rows of the first input, each time that the model is called on it."""
        shape = next((given.value.shape for given in self._graph.user_inputs), ())
        return int(self._at_sizes(shape[0])) * self._passes if shape else None

    @property
    def tokens(self) -> int | None:
        """For a model whose first input is a batch of token IDs, how many it embeds."""
        first = next((given.value for given in self._graph.user_inputs), None)
        lookups = (node.inputs[1].layout for node in self._nodes if node.call.operator.family is Family.EMBEDDING)
        lookup = next(lookups, self._graph.memory.compiled_lookup)
        if first is None or first.dtype.is_inexact or lookup is None:
            return None
        return int(self._at_sizes(lookup.numel)) * self._passes

    def time(self, time_of: Callable[[Call], CallTime]) -> StepTime:
        """`time_of` gets each distinct call once, with plain numbers for its sizes.

        The host runs ahead of the card, so the launches of small kernels hide behind a large one.
        """
        times = {call: time_of(plain) for call, plain in self.calls.items()}
        waits = {call for call, node in {node.call: node for node in self._nodes}.items() if _waits_for_device(node)}
        packed = packed_times(self._graph, self._nodes, self.calls)
        blocking, overlapped = self._transfer_times()
        by_module: dict[str, float] = defaultdict(float)
        # The time of each forward or backward pass.
        by_phase: dict[int, float] = defaultdict(float)
        host = finished = 0.0
        for position, node, name, count in zip(self.positions, self._nodes, self._module_names, self._counts):
            took, before = packed.get(node) or times[node.call], finished
            # A CUDA graph launches all its kernels at once.
            host += 0 if node.context.streams and GRAPH_STREAM in dict(node.context.streams).values() else took.host
            finished = max(finished, host) + took.device
            if node.call in waits:
                host = finished
            by_module[name] += (finished - before) * count
            by_phase[node.context.phase] += finished - before
            if position in blocking:
                finished += blocking[position]
                by_module[COLLECTIVES] += blocking[position] * count
        for (phase, count), seconds in overlapped.items():
            if seconds > by_phase[phase]:
                by_module[COLLECTIVES] += (seconds - by_phase[phase]) * count
        return StepTime(sum(by_module.values()), dict(sorted(by_module.items(), key=lambda each: -each[1])))

    @cached_property
    def _module_names(self) -> list[str]:
        modules = modules_of(self._graph, self._nodes)
        return [OUTSIDE_MODULES if each is None else LAYER_INDEX.sub("*", each) or self._graph.name for each in modules]

    def _transfer_times(self) -> tuple[dict[int, float], dict[tuple[int, int], float]]:
        """The seconds of the collectives that block, by the position of the call that they follow.

        Then those of the others, by the pass during which they run and by how many times they count.
        """
        graph, card, start = self._graph, card_of(self._graph), self.positions.start
        blocking: dict[int, float] = defaultdict(float)
        overlapped: dict[tuple[int, int], float] = defaultdict(float)
        # One that follows a step's last call belongs to that step, and not to the next.
        first = start + (graph.steady_step is not None)
        for transfer in graph.memory.transfers:
            step = graph.step_after[transfer.after]
            if first <= step <= self.positions.stop:
                seconds = transfer_seconds(int(self._at_sizes(transfer.nbytes)), transfer.ranks, card)
                if transfer.overlaps:
                    count = self._counts[step - start] if step in self.positions else 1
                    overlapped[transfer.after.context.phase if transfer.after else 0, count] += seconds
                else:
                    blocking[max(step - 1, start)] += seconds
        return blocking, overlapped


def _waits_for_device(node: Node) -> bool:
    """Whether the host needs a value from the card, as for `item()`, `nonzero()` or `cpu()`."""
    if not any(value.device.type == "cuda" for value in node.inputs):
        return False
    return bool(node.call.binds) or any(value.device.type == "cpu" and value.shape for value in node.outputs)


def at_sizes(call: Call, substitute: Substitution) -> Call:
    """A copy of the call with plain numbers for its sizes."""

    # An optimizer's call has hundreds of tensors with a few layouts.
    plain_layout = cache(lambda layout: layout.map_sizes(substitute) if layout.symbols else layout)

    def plain(leaf: object) -> object:
        if isinstance(leaf, Layout):
            return plain_layout(leaf)
        return substitute(leaf) if isinstance(leaf, Term) else leaf

    made = copy.copy(call)
    made.args, made.kwargs, made.result, made.layouts = map_leaves(
        plain, (call.args, call.kwargs, call.result, call.layouts)
    )
    return made
