"""Running a program, with new traces for inputs that none of its paths covers."""

from __future__ import annotations

import secrets
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from ..analysis.paths.explorer import Path, PathExplorer
from ..analysis.paths.guards import broken_guard
from ..analysis.paths.index_checks import index_checks, is_limited
from ..core.tape import Value
from ..core.trees import map_leaves
from ..executors.binding import arrays_in, bind_sizes, match_inputs
from ..executors.lockstep import Lockstep
from ..executors.running import OffPathError, run
from ..executors.shared_inputs import sharing_groups, written_in
from ..graph.graph import Graph
from ..runtime.errors import RunError
from ..runtime.locations import warn_caller
from ..symbolic import Dim, Kind, Steering, Substitution, Symbol
from ..symbolic.limits import current_limits
from ..tensor.specs import declared
from ..tensor.tensor import MetaTensor


def run_paths(
    explorer: PathExplorer, arrays: Sequence[Any], by_name: Mapping[str, Any], seed: int | None = None, **options: Any
) -> Any:
    """Run the path that the inputs take. If the function is at hand, retrace it for their sizes and values."""
    # Every try must draw the same numbers, or the values that steered a trace would not come again.
    seed = secrets.randbits(63) if seed is None else seed

    def attempt(paths: Sequence[Path]) -> Any:
        graphs = {path.graph: index_checks(path.graph).certain_requirements for path in paths}
        return run(graphs, arrays, by_name, seed=seed, **options)

    if any(hasattr(array, "__dask_graph__") for array in arrays_in((arrays, by_name))):
        warn_caller("run loads a Dask array into memory whole; program.map computes it in chunks")
    is_file = explorer.can_trace and not explorer.traces_python
    if is_file and any(0 in array.shape for array in arrays_in((arrays, by_name))):
        explorer = _allowing_empty(explorer)
    traced = explorer.known[0]
    if is_file and (traced.error is not None or traced.graph.memory.lacks_values):
        # With plain sizes its loops are spelled out, and what failed on a guess may work.
        first = RunError(f"the model cannot run: {traced.error or traced.graph.memory.lacks_values}")
    elif (error := traced.error) is not None:
        first = RunError(f"the trace did not come to its end: {error}")
        # A model that loops over a size may fail at the few values that were traced, and work at these.
        if explorer.target is None or all(each.kind is not Kind.PIN for each in explorer.known[0].graph.conditions):
            raise first from error
    elif explorer.target is not None and any(path.graph.memory.holds_one_draw for path in explorer.known):
        first = RunError("no trace settles on one path, since the function draws new random numbers in each")
    else:
        try:
            return attempt(explorer.known)
        except OffPathError as refusal:
            if explorer.target is None:
                raise RunError(str(refusal)) from None
            first = RunError(str(refusal))
    graph = explorer.known[0].graph
    sizes = _declared_sizes(graph, arrays, by_name)
    # Another executor may round otherwise, and a checkpoint is matched only with a whole graph.
    can_follow = graph.binders and options["executor"].name == "numpy" and options.get("weights") is None
    supplied = match_inputs(graph, arrays, by_name)
    # Nor would the trace see a write to one input in another that shares its memory.
    if explorer.target is not None and can_follow and not sharing_groups(supplied, written_in(graph)):
        named = {given.name: array for given, array in supplied.items()}
        target = replace(explorer.target, lockstep=lambda inputs, tape: Lockstep(named, inputs, tape).latest_results)
        explorer = PathExplorer(target, explorer.known)
    return _run_retraced(explorer, sizes, attempt, first)


def _allowing_empty(explorer: PathExplorer) -> PathExplorer:
    """A file's sizes count from 1 in a check, but the file does not forbid 0, which a decoder's first cache has."""
    assert explorer.target is not None
    symbols = explorer.known[0].graph.symbols.values()
    from_zero = Substitution(
        {size.name: Dim(size.name, min=0) for size in symbols if not size.from_data and not is_limited(size)}
    )

    def relaxed(given: Any) -> Any:
        return declared(given._layout.map_sizes(from_zero)) if isinstance(given, MetaTensor) else given

    target = replace(explorer.target, kwargs=map_leaves(relaxed, explorer.target.kwargs))
    return PathExplorer(target, [PathExplorer(target).first_working_or_first()])


def as_declared(graph: Graph) -> Graph:
    """Copy the graph without conditions and with its inputs as declared, whatever a path made of their sizes."""
    inputs = [
        replace(given, value=Value(given.declared or given.value.layout, given.value.storage)) for given in graph.inputs
    ]
    return replace(graph, inputs=inputs, conditions=[])


def _declared_sizes(graph: Graph, arrays: Sequence[Any], by_name: Mapping[str, Any]) -> dict[str, int]:
    general = as_declared(graph)
    sizes = bind_sizes(general, match_inputs(general, arrays, by_name))
    if isinstance(broken := broken_guard(general, sizes), Symbol):
        raise RunError(f"{broken.name} = {sizes[broken.name]} lies outside what was declared for it")
    return sizes


def _run_retraced(
    explorer: PathExplorer, sizes: Mapping[str, int], attempt: Callable[[Sequence[Path]], Any], first: RunError
) -> Any:
    """Retrace and run until a run stays on its path. Each miss reveals values that take the next trace further."""
    values: dict[str, float] = {}
    origins: dict[str, tuple[str, int]] = {}
    for _ in range(current_limits().conditions):
        path = explorer.trace(Steering(values=values), sizes)
        earlier, origins = origins, _origins(path.graph)
        # Given values may make a later one a constant. The symbols after that then stand for other things.
        shifted = [index for index, name in enumerate(values) if name in origins and origins[name] != earlier.get(name)]
        if shifted:
            values = dict(islice(values.items(), shifted[0]))
            continue
        if path.error is not None and not path.graph.binders.keys() - values.keys():
            if not explorer.known[0].graph.binders and explorer.traces_python:
                raise first from path.error
            raise RunError(f"the model fails on these inputs: {path.error}") from path.error
        try:
            # A trace that failed on a guess still computes the values that tell whether the guess was right.
            result = attempt([path])
        except OffPathError as refusal:
            if refusal.values.keys() <= values.keys() | sizes.keys():
                raise RunError(str(refusal)) from None
            values |= {name: value for name, value in refusal.values.items() if name not in sizes}
            continue
        if path.error is not None:
            raise RunError(f"the model fails on these inputs: {path.error}") from path.error
        for advance in path.graph.memory.generator_advances:
            advance()
        return result
    raise first


def _origins(graph: Graph) -> dict[str, tuple[str, int]]:
    """For each symbol that values decide, the operator that binds it, and which of that operator's calls it is."""
    origins: dict[str, tuple[str, int]] = {}
    calls: Counter[str] = Counter()
    for node in graph.nodes:
        calls[node.operator] += 1
        for symbol in node.call.binds:
            origins.setdefault(symbol.name, (node.operator, calls[node.operator]))
    return origins
