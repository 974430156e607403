"""Putting a region's backward pass on the tape, without autograd's engine.

The engine would run the hooks of the region's inputs, by which FSDP gathers weights, and would release what is saved.
"""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ... import torch_private

# A node of autograd's graph, and which of its outputs is meant.
Edge = tuple[Any, int]


def edge_of(tensor: Tensor) -> Edge:
    """Where the gradient of a tensor that is no leaf goes."""
    return tensor.grad_fn, tensor.output_nr


def gradients_of(outputs: Sequence[Tensor], tangents: Sequence[Tensor], first_node: int) -> dict[Edge, Tensor]:
    """The gradient for each edge that leads to a leaf, or to a node with a lower sequence number than `first_node`."""
    leaving: dict[Edge, Tensor] = {}
    arrived: dict[Edge, Tensor] = {}
    waiting: list[tuple[int, Any]] = []
    seen = set()

    def send(edge: Edge, gradient: Tensor) -> None:
        node, position = edge
        expected = torch_private.gradient_layouts(node)[position]
        if list(gradient.shape) != list(expected.shape):
            gradient = gradient.sum_to_size(expected.shape)
        gradient = gradient.to(expected.dtype)
        is_inside = not hasattr(node, "variable") and torch_private.sequence_number_of(node) >= first_node
        sums = arrived if is_inside else leaving
        sums[edge] = sums[edge] + gradient if edge in sums else gradient
        if is_inside and node not in seen:
            seen.add(node)
            heapq.heappush(waiting, (-torch_private.sequence_number_of(node), node))

    with torch.no_grad(), torch_private.no_autocast():
        for output, tangent in zip(outputs, tangents):
            send(edge_of(output), tangent)
        while waiting:
            # A node is younger than all to which it sends gradients.
            _, node = heapq.heappop(waiting)
            given = [
                arrived.pop((node, position), None) for position in range(len(torch_private.gradient_layouts(node)))
            ]
            for edge, gradient in zip(node.next_functions, _applied(node, given)):
                if edge[0] is not None and gradient is not None:
                    send(edge, gradient)
    return leaving


def _applied(node: Any, given: list[Tensor | None]) -> Sequence[Tensor | None]:
    """What a node returns for each of its edges."""
    if not isinstance(node, torch.autograd.function.BackwardCFunction):
        found = node(*given)
        return found if isinstance(found, tuple) else [found]
    device = next(gradient.device for gradient in given if gradient is not None)
    filled = [
        torch.zeros(expected.shape, dtype=expected.dtype, device=device) if gradient is None else gradient
        for gradient, expected in zip(given, torch_private.gradient_layouts(node))
    ]
    found = node.apply(*filled)
    # A custom function answers for each argument, and has edges only for those that are tensors.
    answers = zip(found if isinstance(found, tuple) else [found], node.needs_input_grad)
    wanted = iter([gradient for gradient, is_needed in answers if is_needed])
    return [None if target is None else next(wanted) for target, _ in node.next_functions]
