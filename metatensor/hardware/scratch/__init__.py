"""The memory that eager's kernels hold beside their results, read off a graph.

Each family of operators has a module of models, and `registry` says what a model is.
"""

from __future__ import annotations

from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

from ...core.cards import choosing
from ...core.tape import Call
from ...graph.graph import Graph
from ...symbolic import Cond, Size, scope
from ..cards import card_of
from . import (  # noqa: F401
    attention,
    convolution,
    gpu_attention,
    indexing,
    losses,
    normalization,
    pointwise,
    products,
    recurrent,
    reductions,
    sorting,
    spatial,
)
from .decider import PathDecider
from .registry import scratch_of_call as scratch_of_call


class GraphScratch(NamedTuple):
    """The scratch of one graph."""

    # The bytes for each distinct call.
    nbytes: dict[Call, Size]
    # The graph's own layout choices, and then those that only scratch depends on: that a size is not 1, say.
    layout_choices: list[Cond]


def scratch_of(graph: Graph, layouts_at: Mapping[str, int] = MappingProxyType({})) -> GraphScratch:
    """The scratch of each of a graph's calls, for sizes that meet its conditions.

    Where a kernel or a copy depends on the sizes, the general case is taken, or else the one at `layouts_at`.
    """
    decider = PathDecider(graph, layouts_at)
    token = scope.active.set(decider)
    try:
        calls = dict.fromkeys(node.call for node in graph.nodes)
        with choosing(card_of(graph)):
            nbytes = {call: scratch_of_call(call, decider) for call in calls}
    finally:
        scope.active.reset(token)
    return GraphScratch(nbytes, list(dict.fromkeys([*graph.layout_choices, *decider.layout_choices])))
