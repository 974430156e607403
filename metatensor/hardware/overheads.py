"""Memory on a GPU that no tensor accounts for."""

from __future__ import annotations

import os
import re

from ..core.cards import Card
from ..core.memory_annotations import Overhead
from ..core.operators import Family, Operator
from ..graph.graph import Graph
from .allocator import Allocation, Allocator
from .allocator_settings import MIB, settings_of
from .cards import card_of
from .occupancy import threads_per_multiprocessor
from .servers import margin_bytes

_KIB = 1 << 10
_UNKNOWN_CONTEXT = 512 * MIB


def cublas_workspace_bytes(card: Card) -> int:
    """For one thread, from ATen/cuda/CublasHandlePool.cpp. cuBLASLt works in the same memory."""
    # Deterministic runs set it, as `:4096:8`: so many KiB, so many times.
    if parts := re.findall(":([0-9]{1,9}):([0-9]{1,9})", os.environ.get("CUBLAS_WORKSPACE_CONFIG", "")):
        return sum(int(kibibytes) * int(count) for kibibytes, count in parts) * _KIB
    return 32 * MIB if card.capability[0] in (9, 10, 12) else 8 * MIB + 128 * _KIB


def uses_cublas(operator: Operator) -> bool:
    return operator.is_product or operator.family in (Family.PRODUCT, Family.GROUPED_PRODUCT)


def cublas_workspaces(graph: Graph, device: str) -> list[Allocation]:
    """Each thread takes one from the allocator at its first product, and keeps it. Autograd has a thread of its own."""
    nbytes, by_thread = cublas_workspace_bytes(card_of(graph)), dict[bool, Allocation]()
    for step, node in enumerate(graph.nodes):
        context = node.context
        if uses_cublas(node.call.operator) and context.in_backward not in by_thread and node.inputs[0].device == device:
            by_thread[context.in_backward] = Allocation(nbytes, step, len(graph.nodes), context.stream_on(device))
    return list(by_thread.values())


def cublas_overhead(graph: Graph, workspaces: list[Allocation]) -> Overhead:
    """The workspaces as one line."""
    nbytes = cublas_workspace_bytes(card_of(graph))
    source = f"counted in allocated: {nbytes / MIB:g} MiB for each thread that multiplies"
    return Overhead("cuBLAS workspaces", nbytes * len(workspaces), source)


def context_bytes(card: Card) -> int:
    """What the driver and the loaded kernels take. Most of it is a stack for each thread that the card can hold.

    This is a fit to PyTorch's out-of-memory messages in public reports, whose "memory in use" exceeds the reserved
    bytes by 140 MiB on a T4, 440 to 460 on an RTX 4090, 420 to 510 on an A100, and 750 on an H100.
    """
    if card.multiprocessors is None:
        return _UNKNOWN_CONTEXT
    fixed = 160 if card.capability[0] in (9, 10) else 48
    threads = card.multiprocessors * threads_per_multiprocessor(card)
    return (fixed + round(2.2 * _KIB * threads / MIB)) * MIB


def overheads_beside_allocator(graph: Graph) -> list[Overhead]:
    """What a process that runs this graph holds on the card beside the allocator's segments."""
    source = "an allowance for this card; it varies with the driver"
    return [Overhead("CUDA context", context_bytes(card_of(graph)), source), *graph.memory.overheads]


def bytes_beside_allocator(graph: Graph) -> int:
    return sum(overhead.nbytes for overhead in overheads_beside_allocator(graph))


def card_capacity(graph: Graph) -> int:
    """What the process may hold on the card. A server's share starts after its context and NCCL, as in vLLM."""
    card, server = card_of(graph), graph.memory.server
    if server is None:
        return card.usable_bytes
    outside_share = bytes_beside_allocator(graph) - server.graph_bytes
    share = int(server.settings.card_share * card.usable_bytes)
    return max(min(share + outside_share, card.usable_bytes - margin_bytes(server, card)), 1)


def allocator_room(graph: Graph) -> int:
    """What the card has left for the allocator's segments."""
    return card_capacity(graph) - bytes_beside_allocator(graph)


def allocator_for(graph: Graph) -> Allocator:
    """The allocator of the graph's card, as it is when CUDA starts."""
    return Allocator(settings_of(graph.memory.allocator_settings), allocator_room(graph), card_of(graph).usable_bytes)
