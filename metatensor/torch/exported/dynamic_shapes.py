"""The sizes for which a model works, as `torch.export.export` takes them."""

from __future__ import annotations

import inspect
import math
from collections import Counter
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
from ...symbolic.sizes import atoms_of, split_constant, terms_of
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

    So a size gets only its limits. It takes a name if it must be a multiple, or if several axes share it and export has
    nothing to prove of it.
    """

    def __init__(self, graph: Graph, tests: Sequence[Truth]) -> None:
        self._tests, self._facts = tests, Facts()
        for test in tests:
            if isinstance(test, Cond) and (test.kind == "eq" or len(test.symbols) == 1):
                self._facts.add(test)
        # Export unrolls a loop over a size, and fixes any other size that Python needs as a number.
        self._pinned = {size for each in graph.conditions if each.kind is Kind.PIN for size in each.test.symbols}
        self._shared = self._shared_sizes(graph)
        self._named: dict[Symbol, Any] = {}

    def _shared_sizes(self, graph: Graph) -> set[Symbol]:
        """The sizes of several axes of the inputs, apart from those on which export may put a guard."""
        simplify = self._facts.simplify
        given = [simplify(size) for entry in graph.user_inputs for size in entry.value.shape]
        uses = Counter(symbol for size in given for symbol in symbols_of(size))
        guarded = {symbol for size in given if _as_line(size) is None for symbol in symbols_of(size)}
        # Facts that know only the ranges and equalities, which are all that a name can say.
        ranges = Facts()
        for test in self._tests:
            if isinstance(test, Cond) and (test.kind == "eq" or _is_limit(test)):
                ranges.add(test)
        for test in [*self._tests, *[condition.test for condition in graph.conditions]]:
            guarded |= symbols_of(ranges.simplify(test))
        sizes = {size for node in graph.nodes for value in node.outputs for size in value.shape}
        for size in map(simplify, sizes):
            # Export asks whether such a size as `n - 1` or `n // 2` is 0 or 1.
            parts = [atom for atom in atoms_of(size) if not isinstance(atom, Symbol)]
            is_rising = all(factor > 0 for _, factor in terms_of(size))
            guarded.update(*map(symbols_of, parts if is_rising else [size]))
        return {symbol for symbol, count in uses.items() if count > 1} - guarded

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
        if (line := _as_line(self._facts.simplify(size))) is not None:
            symbol, slope, rest = line
            if symbol not in self._named:
                self._named[symbol] = self._name(symbol)
            if (named := self._named[symbol]) is not None and (isinstance(size, Dim) or symbol in self._shared):
                return _on_line(named, slope, rest)
        limits = _limits(low, high)
        dynamic: Any = torch.export.Dim.DYNAMIC
        if torch_private.RELEASE < (2, 8):
            # There only a name takes limits, and export refuses it for the sides of most images.
            name = size.name if isinstance(size, Dim) else f"size_{id(size)}"
            return torch.export.Dim(name, **limits) if "max" in limits else dynamic
        return dynamic(**limits) if limits else dynamic

    def _name(self, size: Symbol) -> Any:
        """The named `Dim` of a size, or a formula in one. None if it is better left without."""
        low, high = bounds(self._facts.narrowed(size))
        multiple = self._as_multiple(size, high)
        if multiple is None and size in self._shared:
            return torch.export.Dim(size.name, **_limits(low, high))
        return multiple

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
        return _on_line(torch.export.Dim(f"{size.name}_over_{step}", min=least, max=most), step, rest)


def _limits(low: float, high: float) -> dict[str, int]:
    """Export takes sizes to be 2 at least, and lets 0 and 1 through unless more is asked."""
    return ({"min": int(low)} if low > 2 else {}) | ({} if high == math.inf else {"max": int(high)})


def _is_limit(test: Cond) -> bool:
    return test.kind == "ge" and len(test.symbols) == 1


def _as_line(size: Size) -> tuple[Symbol, int, int] | None:
    """The symbol, slope and rest of a size such as `2*n + 1`. Export allows an input no other formula."""
    terms, rest = split_constant(size)
    match terms:
        case [((Symbol() as symbol,), slope)] if slope > 0:
            return symbol, slope, rest
    return None


def _on_line(dim: Any, slope: int, rest: int) -> Any:
    scaled = dim if slope == 1 else slope * dim
    return scaled + rest if rest else scaled
