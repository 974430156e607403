"""Making a graph with other nodes from a finished one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ..core.tape import Node, Storage
from .graph import Graph


def rewritten(graph: Graph, replacements: Mapping[Node, Sequence[Node]]) -> Graph:
    """A graph in which some nodes have given way to others: to none, or to several that may include the node itself.

    Only the call and the tensors of a replacement count. It runs in the phase, stream, module and line of the node
    that it replaces, and what followed that node follows its last replacement. A storage that the graph had is freed
    where Python let go of it, unless a replacement needs it for longer. A new one is freed after its last use.
    """
    nodes: list[Node] = []
    # For each old node, the last new one that runs before its successor.
    last: dict[Node | None, Node | None] = {None: None}
    freed_after: dict[Storage, Node] = {}
    old_storages = {value.storage for node in graph.nodes for value in node.outputs}
    available = {given.value.storage for given in graph.inputs} | {
        value.storage for node in graph.nodes for value in node.inputs if value.storage not in old_storages
    }
    old_storages |= available
    for old in graph.nodes:
        for new in replacements.get(old, [old]):
            if not available.issuperset(value.storage for value in new.inputs):
                raise ValueError(f"no earlier node makes an operand of {new!r}")
            nodes.append(replace(old, call=new.call, inputs=new.inputs, outputs=new.outputs, frees=()))
            for value in (*new.inputs, *new.outputs):
                available.add(value.storage)
                if value.storage in freed_after or value.storage not in old_storages:
                    freed_after[value.storage] = nodes[-1]
        last[old] = nodes[-1] if nodes else None
        freed_after |= {storage: nodes[-1] for storage in old.frees if nodes}
    for storage, node in freed_after.items():
        node.frees = [*node.frees, storage]
    transfers = [transfer._replace(after=last[transfer.after]) for transfer in graph.memory.transfers]
    calls = [call._replace(after=last[call.after]) for call in graph.memory.allocator_calls]
    return replace(graph, nodes=nodes, memory=replace(graph.memory, transfers=transfers, allocator_calls=calls))
