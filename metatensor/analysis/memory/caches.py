"""What each token adds to a KV cache."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from ...core.memory_annotations import KV_CACHE
from ...graph.graph import Graph
from ...symbolic import Substitution
from .lifetimes import Buffer


class TokenBytes(NamedTuple):
    """A token's bytes in the KV cache, over all layers. They are 0 for recurrent states alone."""

    # What one more token adds while no sliding window is full.
    added: int
    # What a sequence holds, divided by its tokens. It is less than `added` once a window is full.
    mean: int


def token_bytes(graph: Graph, buffers: Iterable[Buffer], at_sizes: Substitution) -> TokenBytes | None:
    """None if there is no cache."""
    # A layer gets new tensors as it grows, under the same name, such as `keys[3]`. The last one stands for them.
    latest = {each.name.rpartition(".")[2]: each.layout for each in buffers if each.kind == KV_CACHE and each.layout}
    if not latest:
        return None
    layouts = {name: layout.map_sizes(at_sizes) for name, layout in latest.items() if at_sizes(layout.numel)}
    # Keys and values lie as (sequence, head, position, feature).
    attended = [layout for name, layout in layouts.items() if name.startswith(("keys", "values"))]
    added = sum(int(layout.nbytes) // int(layout.shape[0] * layout.shape[-2]) for layout in attended)
    held = sum(int(layout.nbytes) // int(layout.shape[0]) for layout in attended)
    length = max([_prompt_length(graph, at_sizes), *(int(layout.shape[-2]) for layout in attended)])
    # Sparse attention keeps one entry for each group of positions.
    compressed = [layout for name, layout in layouts.items() if name.startswith("compressed")]
    # A server rounds keys and values up to pages, and these entries are not among them.
    tokens = length if graph.memory.server is None else _prompt_length(graph, at_sizes)
    in_groups = sum(int(layout.nbytes) // (int(layout.shape[0]) * tokens) for layout in compressed)
    return TokenBytes(added + in_groups, held // length + in_groups)


def _prompt_length(graph: Graph, at_sizes: Substitution) -> int:
    """That of the token IDs, which no layer shows if all have windows. 1 if there is not just one such length."""
    inputs = [each.value.layout for each in graph.user_inputs]
    lengths = {at_sizes(each.shape[1]) for each in inputs if len(each.shape) == 2 and not each.dtype.is_floating_point}
    return max(int(lengths.pop()), 1) if len(lengths) == 1 else 1
