"""The tree of modules, with each one's output, parameters, bytes and FLOPs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate

from ...graph.graph import Graph, ModuleCall, Role
from ...symbolic import Size, SpecError, total
from .attribution import modules_of
from .flops import flops
from .parameters import Parameter, parameters_of


@dataclass(frozen=True)
class ModuleSummary:
    """The counts include the submodules', and the FLOPs are those of all the module's calls, backward too."""

    module: str
    # The model itself is at 0.
    depth: int
    type: str
    output: str
    parameters: Size
    # None for a file that does not say which parameters are trainable.
    trainable: Size | None
    # Those of the parameters and the buffers.
    bytes: Size
    flops: Size


def summarize(graph: Graph, depth: int | None = None) -> list[ModuleSummary]:
    """Each module is followed by its children, in the order of their first calls. A plain function has one row."""
    if depth is not None and depth < 0:
        raise SpecError(f"the depth must be 0 or more, not {depth}")
    tree = _Tree(graph)
    return [tree.row(path) for path in tree.walk("") if depth is None or _depth_of(path) <= depth]


class _Tree:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        by_call = {call: flops(call) for call in {node.call for node in graph.nodes}}
        self._spent: list[Size] = list(accumulate((by_call[node.call] for node in graph.nodes), initial=0))
        self._in_backward: dict[str, list[Size]] = defaultdict(list)
        if graph.memory.backward_boundaries:
            for node, module in zip(graph.nodes, modules_of(graph, range(len(graph.nodes)))):
                if node.scope is None and module is not None:
                    for path in _lineage(module):
                        self._in_backward[path].append(by_call[node.call])
        # A call that computes nothing, as an idle dropout's, starts where the next one does.
        calls = sorted(
            graph.module_calls, key=lambda call: (call.start, call.end > call.start, -call.end, len(call.scope.path))
        )
        self._types = {call.scope.path: call.scope.type_name for call in calls} | graph.module_types
        self._last_calls = {call.scope.path: call for call in calls}
        self._children: dict[str, dict[str, None]] = defaultdict(dict)
        for path in self._types:
            for inner in _lineage(path)[1:]:
                self._children[inner.rpartition(".")[0]][inner] = None
        # What lies in each module or below it. A ModuleList is never called itself.
        self._calls: dict[str, list[ModuleCall]] = defaultdict(list)
        for call in calls:
            for path in _lineage(call.scope.path):
                self._calls[path].append(call)
        self._weights: dict[str, list[Parameter]] = defaultdict(list)
        for weight in [*parameters_of(graph), *_buffers_of(graph)]:
            for path in {path for name in weight.names for path in _lineage(name.rpartition(".")[0])}:
                self._weights[path].append(weight)

    def walk(self, path: str) -> Iterator[str]:
        yield path
        for child in self._children[path]:
            yield from self.walk(child)

    def row(self, path: str) -> ModuleSummary:
        weights, graph = self._weights[path], self._graph
        if path in self._last_calls:
            kind, output, cost = self._types[path], self._last_calls[path].output, self._flops_in(path)
        elif path:
            kind, output, cost = self._types.get(path, ""), None, self._flops_in(path)
        else:
            kind, output, cost = graph.name, next(iter(graph.output_values.values()), None), self._spent[-1]
        is_known = all(each.is_trainable is not None for each in self._weights[""])
        return ModuleSummary(
            module=path,
            depth=_depth_of(path),
            type=kind,
            output="" if output is None else repr(output),
            parameters=total(each.numel for each in weights),
            trainable=total(each.numel for each in weights if each.is_trainable) if is_known else None,
            bytes=total(each.nbytes for each in weights),
            flops=cost,
        )

    def _flops_in(self, path: str) -> Size:
        """Calls that lie within another count once."""
        costs, end = list(self._in_backward[path]), 0
        for call in self._calls[path]:
            if call.end > end:
                costs.append(self._spent[call.end] - self._spent[max(call.start, end)])
                end = call.end
        return total(costs)


def _buffers_of(graph: Graph) -> list[Parameter]:
    """As parameters that have bytes but no count."""
    buffers = [each for each in graph.inputs if each.role is Role.BUFFER]
    return [Parameter(each.names, 0, each.value.layout.nbytes, False) for each in buffers]


def _lineage(path: str) -> list[str]:
    """For `layers.0`, the model itself, `layers` and `layers.0`."""
    names = path.split(".") if path else []
    return [".".join(names[:count]) for count in range(len(names) + 1)]


def _depth_of(path: str) -> int:
    return path.count(".") + 1 if path else 0
