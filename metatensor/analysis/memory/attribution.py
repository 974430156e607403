"""The module for which each call works. A backward pass runs outside any, so there it is inferred."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from ...core.memory_annotations import GRADIENTS
from ...core.tape import Node, Storage
from ...graph.graph import Graph


def modules_of(graph: Graph, nodes: Iterable[Node]) -> list[str | None]:
    """A module's path for each of these calls, or None for code outside the model, such as the optimizer's."""
    # The modules that made or read each storage in the forward pass, in order.
    users: dict[Storage, dict[str, None]] = defaultdict(dict)
    modules: list[str | None] = []
    for node in nodes:
        if node.scope is not None:
            for value in (*node.inputs, *node.outputs):
                users[value.storage][node.scope.path] = None
            modules.append(node.scope.path)
        elif node.context.in_backward:
            found = _differentiated(graph, node, users)
            modules.append(modules[-1] if found is None and modules else found)
        else:
            modules.append(None)
    return modules


def _differentiated(graph: Graph, node: Node, users: dict[Storage, dict[str, None]]) -> str | None:
    """The owner of the gradient that the call makes, or else the last user of its least shared saved tensor."""
    for value in node.outputs:
        label = graph.memory.labels.get(value.storage)
        if label is not None and label.kind == GRADIENTS and "." in label.name:
            return label.name.rpartition(".")[0]
    saved = [users[value.storage] for value in node.inputs if value.storage in users]
    least_shared: dict[str, None] = min(saved, key=len, default={})
    return next(reversed(least_shared), None)
