"""The tree of modules, with each one's output, parameters, bytes and FLOPs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from ...core.repeats import times_run
from ...graph.graph import Graph, Role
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
        times = times_run(graph.nodes, graph.repeats)
        self._total_flops = total(by_call[node.call] * count for node, count in zip(graph.nodes, times))
        # The FLOPs of each node that works for a module, or for one below it. A ModuleList is never called itself.
        self._flops: dict[str, list[Size]] = defaultdict(list)
        for node, module, count in zip(graph.nodes, modules_of(graph, graph.nodes), times):
            if node.call.operator.flops is not None:
                modules = [call.scope.path for call in node.enclosing_calls()]
                if node.scope is None and module is not None:
                    modules.append(module)
                for path in {path for name in modules for path in _lineage(name)}:
                    self._flops[path].append(by_call[node.call] * count)
        calls = graph.module_calls
        self._types = {call.scope.path: call.scope.type_name for call in calls} | dict(graph.module_types)
        self._called = {call.scope.path for call in calls}
        self._outputs = {call.scope.path: call.output for call in calls if call.output is not None}
        self._children: dict[str, dict[str, None]] = defaultdict(dict)
        for path in self._types:
            for inner in _lineage(path)[1:]:
                self._children[inner.rpartition(".")[0]][inner] = None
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
        if path or path in self._called:
            kind, output, cost = self._types.get(path, ""), self._outputs.get(path), total(self._flops[path])
        else:
            kind, output, cost = graph.name, next(iter(graph.output_values.values()), None), self._total_flops
        is_known = all(weight.is_trainable is not None for weight in self._weights[""])
        return ModuleSummary(
            module=path,
            depth=_depth_of(path),
            type=kind,
            output="" if output is None else repr(output),
            parameters=total(weight.numel for weight in weights),
            trainable=total(weight.numel for weight in weights if weight.is_trainable) if is_known else None,
            bytes=total(weight.nbytes for weight in weights),
            flops=cost,
        )


def _buffers_of(graph: Graph) -> list[Parameter]:
    """As parameters that have bytes but no count."""
    buffers = [given for given in graph.inputs if given.role is Role.BUFFER]
    return [Parameter(buffer.names, 0, buffer.value.layout.nbytes, False) for buffer in buffers]


def _lineage(path: str) -> list[str]:
    """For `layers.0`, the model itself, `layers` and `layers.0`."""
    names = path.split(".") if path else []
    return [".".join(names[:count]) for count in range(len(names) + 1)]


def _depth_of(path: str) -> int:
    return path.count(".") + 1 if path else 0
