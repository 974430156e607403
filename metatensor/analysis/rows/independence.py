"""What `check` says of each size: whether the rows along it are independent, on every path."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field

from ...runtime.locations import SourceLocation
from ...symbolic import symbols_of
from ..check.verdict import Verdict
from .following import Mixing, follow_rows
from .placement import RowCount


@dataclass(frozen=True)
class Independence:
    """How a function treats the rows along one size.

    `verdict` is "independent" if each output has the rows apart or is a reduction over them, "mixed" if an operator
    mixes them, and "undecided" if neither was shown.
    """

    verdict: str
    # The first operator that mixes the rows, or that is not known to keep them apart.
    mixing: Mixing | None = None
    # The outputs that are reductions over the rows, or follow from such.
    reduced_outputs: list[str] = field(default_factory=list)
    # The branches on values that all rows decide together. The rows are independent on each side that was traced.
    branches: list[SourceLocation] = field(default_factory=list)


def independence_of(verdict: Verdict, only: Collection[str] | None = None) -> dict[str, Independence]:
    """For each size that is free on some path, or `only` for some. A model with a fault has none."""
    if verdict.errors:
        return {}
    names = [name for name in verdict.symbols if only is None or name in only]
    found = {name: _along(verdict, name) for name in names if not verdict.symbols[name].from_data}
    return {name: each for name, each in found.items() if each is not None}


def _along(verdict: Verdict, name: str) -> Independence | None:
    flows, doubt = [], None
    for path in dict.fromkeys([verdict.main, *verdict.paths]):
        graph = path.graph
        if path.error is not None or name not in graph.symbols or (count := RowCount(graph, name, {})).is_fixed:
            continue
        if loop := next((loop for loop in graph.repeats if graph.symbols[name] in symbols_of(loop.skipped)), None):
            doubt = doubt or Mixing(None, "a loop goes over them", loop.place, False)
            continue
        try:
            flow = follow_rows(graph, count)
        except Exception as error:
            # The verdict stands without this finding, so a bug here must not cost it.
            return Independence("undecided", Mixing(None, f"a bug in metatensor, {error!r}", SourceLocation(), False))
        if flow.mixing is not None and flow.mixing.is_certain:
            return Independence("mixed", flow.mixing)
        doubt = doubt or flow.mixing
        flows.append(flow)
    if not flows and doubt is None:
        return None
    if doubt is not None or verdict.undecided:
        return Independence("undecided", doubt)
    reduced = [
        output or "output"
        for flow in flows
        for output, value in flow.graph.output_values.items()
        if value in flow.reduced_outputs
    ]
    branches = {branch.place.position: branch.place for flow in flows for branch in flow.branches}
    return Independence("independent", None, list(dict.fromkeys(reduced)), list(branches.values()))
