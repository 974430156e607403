"""The sizes for which a model works, as `torch.export.export` takes them."""

from __future__ import annotations

import inspect
import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch

from ... import torch_private
from ...analysis.paths.index_checks import index_checks
from ...core.tape import has_handle
from ...graph.graph import Graph
from ...runtime.locations import warn_caller
from ...symbolic import Cond, Dim, Expr, Kind, Size, Symbol, Truth, all_of, bounds, symbols_of
from ...symbolic.conditions import conjuncts
from ...symbolic.facts import Facts
from ...symbolic.periodic import table_of
from ...tracing.frontend import unmarked
from ...tracing.target import TraceTarget

# Two periods tell whether the working values are evenly spaced.
_PERIODS = 3


def dynamic_shapes(target: TraceTarget, graph: Graph, requirements: Sequence[Truth]) -> dict[str, Any]:
    """For each argument of the call, by name, what its axes may be. `graph` is the path that is to be exported."""
    axes = _Axes(graph, [part for test in requirements for part in conjuncts(test)])
    for needed in index_checks(graph).requirements:
        if not axes.imply(needed.test):
            warn_caller(f"torch.export takes no such limit as `{needed.test}`, and does not find it by itself")
    function = unmarked(target.function)
    call = inspect.signature(getattr(function, "forward", function)).bind(*target.args, **target.kwargs)
    gathered = [name for name in target.kwargs if name not in call.signature.parameters]
    if gathered and torch_private.RELEASE < (2, 14):
        warn_caller(
            f"{gathered[0]} goes to the ** parameter of the model, and then torch.export fails on any dynamic_shapes "
            "before PyTorch 2.14; leave it out, or pass it in a module that wraps the model"
        )
    return {name: torch_private.tree_map(axes.of_argument, value) for name, value in call.arguments.items()}


class _Axes:
    """Export finds for itself what layouts need, and refuses a named size for which it cannot prove that.

    So a size gets only its limits, unless it must be a multiple, which takes a name.
    """

    def __init__(self, graph: Graph, tests: Sequence[Truth]) -> None:
        self._tests, self._facts = tests, Facts()
        for test in tests:
            if isinstance(test, Cond) and (test.kind == "eq" or len(test.symbols) == 1):
                self._facts.add(test)
        # Export unrolls a loop over a size, and fixes any other size that Python needs as a number.
        self._pinned = {size for each in graph.conditions if each.kind is Kind.PIN for size in each.test.symbols}
        self._multiples: dict[Symbol, Any] = {}

    def imply(self, test: Truth) -> bool:
        """Whether the limits that export is given make sure of a test."""
        return len(symbols_of(test)) < 2 or self._facts.decide(test) is True

    def of_argument(self, leaf: Any) -> Any:
        if isinstance(leaf, Expr):
            return self._of_size(leaf)
        if not has_handle(leaf):
            return None
        axes = {axis: self._of_size(size) for axis, size in enumerate(leaf._handle.value.layout.shape)}
        return {axis: dim for axis, dim in axes.items() if dim is not None} or None

    def _of_size(self, size: Size) -> Any:
        low, high = bounds(self._facts.narrowed(size.symbol) if isinstance(size, Dim) else size)
        if low == high or not self._pinned.isdisjoint(symbols_of(size)):
            return None
        if isinstance(size, Dim):
            if size.symbol not in self._multiples:
                self._multiples[size.symbol] = self._as_multiple(size.symbol, high)
            if self._multiples[size.symbol] is not None:
                return self._multiples[size.symbol]
        # Export takes sizes to be 2 at least, and lets 0 and 1 through unless more is asked.
        limits = {"min": int(low)} if low > 2 else {}
        limits |= {} if high == math.inf else {"max": int(high)}
        dynamic: Any = torch.export.Dim.DYNAMIC
        if limits and torch_private.RELEASE < (2, 8):
            return torch.export.Dim(size.name if isinstance(size, Dim) else f"size_{id(size)}", **limits)
        return dynamic(**limits) if limits else dynamic

    def _as_multiple(self, size: Symbol, high: float) -> Any:
        """`step * Dim + rest`, if the working values are evenly spaced and not all the numbers. Else None."""
        own = all_of(test for test in self._tests if symbols_of(test) == {size})
        if isinstance(own, Cond):
            table = table_of(own, _PERIODS)
            values = [] if table is None else table.values[table.holds].tolist()
        else:
            values = [int(size.low), int(size.low) + size.multiple]
        steps = {later - earlier for earlier, later in pairwise(values)}
        if len(steps) != 1 or (step := steps.pop()) == 1:
            return None
        least, rest = divmod(values[0], step)
        most = None if high == math.inf else (int(high) - rest) // step
        multiple = step * torch.export.Dim(f"{size.name}_over_{step}", min=least, max=most)
        return multiple + rest if rest else multiple
