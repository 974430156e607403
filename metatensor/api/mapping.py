"""`Program.map`: find the path that the whole input takes, prove its rows independent, and cut them into chunks."""

from __future__ import annotations

import math
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ..analysis.memory.budgets import parse_budget
from ..analysis.paths.explorer import Path, PathExplorer
from ..analysis.paths.index_checks import index_checks
from ..analysis.rows.chunking import chunk_sizes
from ..analysis.rows.following import RowFlow, follow_rows, number_names
from ..analysis.rows.placement import RowCount
from ..analysis.rows.splitting import Split, split_for_numbers, split_for_outputs, with_longest
from ..core.tape import Value
from ..executors.binding import bind_sizes, match_inputs, require_traced_order
from ..executors.numpy.registry import numpy_dtype
from ..executors.row_sources import files_behind
from ..executors.running import OffPathError
from ..executors.shared_inputs import sharing_groups, written_in
from ..executors.stages import Stage
from ..graph.aliasing import spared_copy_that_shows
from ..graph.graph import Graph, Role
from ..graph.overlaps import order_dependent_write
from ..graph.structure import map_instances
from ..runtime.errors import RunError, SizeError
from ..symbolic import Cond, Dim, Kind, Steering, Substitution, Symbol, Term
from ..symbolic.limits import current_limits
from ..symbolic.sizes import admits, of_atom
from ..symbolic.substitution import satisfies
from .jobs import ChunkJob, GivenWeights, Model
from .running import as_declared

try:
    from ..executors.dask import ChunkedRun, Input, current_workers
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"map needs {error.name}; install metatensor with its extra [dask]", name=error.name
    ) from None

# Of what the weights leave of a worker's limit, a chunk gets one part in this many, shared among the threads. The rest
# is for the kernels' temporaries, results that wait to be stored, and the 40% that Dask wants free before it spills.
_PARTS_OF_LIMIT = 8
# Larger chunks run no faster. This does not hold against a single row, or the memory that the caller names.
_AMPLE_BYTES = 256 << 20


def map_paths(
    explorer: PathExplorer,
    arrays: Sequence[Any],
    by_name: Mapping[str, Any],
    over: str | Dim = "batch",
    weights: GivenWeights | None = None,
    memory: int | str | None = None,
    seed: int | None = None,
) -> Any:
    """The result of the first path that the inputs take. While the function is at hand, it is traced again for them."""
    first = explorer.known[0]
    if first.error is not None:
        raise RunError(f"the trace did not come to its end: {first.error}") from first.error
    name = over if isinstance(over, str) else getattr(over, "name", str(over))
    if name not in first.graph.size_names:
        raise SizeError(
            f"there is no size named {name!r}; the free sizes are: {', '.join(first.graph.size_names) or 'none'}"
        )
    given = {given.name: array for given, array in match_inputs(first.graph, arrays, by_name).items()}
    for input_name, array in given.items():
        if any(math.isnan(size) for size in array.shape):
            raise RunError(f"the shape of {input_name} is not known; call compute_chunk_sizes() on it first")
    seed = secrets.randbits(63) if seed is None else seed
    request = _Request(given, name, weights, None if memory is None else parse_budget(memory), seed)
    return _Search(explorer, request).result()


@dataclass(frozen=True)
class _Request:
    # By the names of the inputs.
    arrays: Mapping[str, Any]
    over: str
    weights: GivenWeights | None
    memory: int | None
    seed: int


class _MixingError(RunError):
    """The rows are not independent on this path. The inputs may yet take another."""


class _OffBranchError(OffPathError):
    """`lengths` are those of the values that count a selection from all rows."""

    def __init__(self, message: str, values: Mapping[str, float], lengths: Sequence[Symbol]) -> None:
        super().__init__(message, values)
        self.lengths = lengths


class _ModelError(RunError):
    """The function raises an exception for the whole input."""


class _Search:
    def __init__(self, explorer: PathExplorer, request: _Request) -> None:
        self._explorer, self._request = explorer, request
        self._sizes = _sizes_as_declared(explorer.known[0].graph, request.arrays)
        # The numbers that the new traces have read from tensors so far.
        self._values: dict[str, float] = {}
        # Those of them that differ from chunk to chunk. They steer a trace, but must stay symbols in it.
        self._lengths: dict[str, Symbol] = {}

    def result(self) -> Any:
        try:
            try:
                return self._on_known_paths(waives_count=False)
            except OffPathError as refusal:
                return self._on_new_paths(refusal)
        except _ModelError as failure:
            # A model that takes no more than some number of rows is just what chunks are for.
            with suppress(OffPathError, _MixingError):
                return self._on_known_paths(waives_count=True)
            raise RunError(str(failure)) from failure.__cause__
        except (OffPathError, _MixingError) as refusal:
            raise RunError(str(refusal)) from None

    def _on_known_paths(self, waives_count: bool) -> Any:
        refusals: list[RunError] = []
        for path in self._explorer.known:
            try:
                return _PathRun(path, self._request, self._sizes, waives_count).result()
            except (OffPathError, _MixingError) as refusal:
                refusals.append(refusal)
        raise next((refusal for refusal in refusals if isinstance(refusal, _MixingError)), refusals[0])

    def _on_new_paths(self, first: OffPathError) -> Any:
        """Trace and try new paths until one fits the inputs. Each miss reveals values for the next trace."""
        for path in self._new_paths():
            try:
                return _PathRun(path, self._request, self._sizes, waives_count=False).result()
            except OffPathError as refusal:
                learnt = {name: value for name, value in refusal.values.items() if name not in self._sizes}
                if learnt.keys() <= self._values.keys():
                    raise
                self._values |= learnt
                if isinstance(refusal, _OffBranchError):
                    self._lengths |= {symbol.name: symbol for symbol in refusal.lengths}
        raise first

    def _new_paths(self) -> Iterator[Path]:
        """Yield traces with the other sizes as plain numbers, each following the values that the last one met."""
        graph, over, sizes = self._explorer.known[0].graph, self._request.over, self._sizes
        if self._explorer.target is None or not all(admits(graph.symbols[name], size) for name, size in sizes.items()):
            return
        count = RowCount(graph, over, {})
        free = count.names or {over}
        others = {name: size for name, size in sizes.items() if name not in free}
        whole = [test for name in free if isinstance(test := of_atom(graph.symbols[name]) == sizes[name], Cond)]
        for _ in range(current_limits().conditions):
            lengths = {name: self._values[name] for name in self._lengths}
            counted = [
                test for name in lengths if isinstance(test := of_atom(self._lengths[name]) == lengths[name], Cond)
            ]
            values = {name: value for name, value in self._values.items() if name not in lengths}
            witness = {name: sizes[name] for name in free} | lengths
            path = self._explorer.trace(Steering(witness, [*whole, *counted], values=values), others)
            if path.error is not None and not path.graph.binders.keys() - self._values.keys():
                raise _ModelError(f"the model fails on these inputs: {path.error}") from path.error
            yield path


def _sizes_as_declared(graph: Graph, arrays: Mapping[str, Any]) -> dict[str, int]:
    general = as_declared(graph)
    return bind_sizes(general, {given: arrays[given.name] for given in general.user_inputs})


class _PathRun:
    """One try at a path. It raises `OffPathError` if the inputs take another."""

    def __init__(self, path: Path, request: _Request, sizes: Mapping[str, int], waives_count: bool) -> None:
        """Prepare a run. With `waives_count`, conditions on the number of rows bind the chunks, not the whole."""
        self._path, self._graph, self._request, self._sizes = path, path.graph, request, sizes
        self._waives_count = waives_count
        if self._graph.memory.lacks_values:
            # A trace with the other sizes as plain numbers may have them, as where an ONNX model loops over one.
            raise OffPathError(f"this program cannot be run: {self._graph.memory.lacks_values}")
        if self._graph.memory.holds_one_draw:
            raise RunError("cannot map: the trace holds one draw from Python's or NumPy's generator; seed it first")

    def result(self) -> Any:
        graph, request = self._graph, self._request
        count = RowCount(graph, request.over, self._sizes)
        self._require_path(count)
        flow = follow_rows(graph, count)
        self._require_independence(flow)
        self._require_inputs_as_traced()
        # The numbers that values decide are not known yet. They are few, and the same in every chunk.
        first, provisional = split_for_numbers(flow, self._sizes), split_for_outputs(flow, self._sizes)
        splits = [provisional] if first is None else [first, provisional]
        stages = [stage for split in splits for stage in (split.chunk, split.final)]
        for stage in stages:
            stage.require_kernels()
        model = self._model(stages)
        chunks = self._chunks(flow, splits)
        numbers: dict[str, Any] = {}
        if first is not None:
            numbers = self._tasks(flow, first, model, chunks, None).compute_final()
            self._require_branches(numbers, first.counted)
        if self._path.error is not None:
            raise _ModelError(f"the model fails on these inputs: {self._path.error}") from self._path.error
        known = {**self._sizes, **numbers}
        self._require_defined_writes(with_longest(graph, count.selections, known))
        split = provisional if first is None else split_for_outputs(flow, known)
        return self._outputs(flow, split, self._tasks(flow, split, model, chunks, numbers), Substitution(known))

    def _require_path(self, count: RowCount) -> None:
        """Raise unless the whole input takes this path. The declared range of the rows is left to the chunks."""
        graph, sizes = self._graph, self._sizes
        for name in graph.size_names:
            if name not in count.names and not admits(graph.symbols[name], sizes[name]):
                raise RunError(f"{name} = {sizes[name]} lies outside what was declared for it")
        at_sizes = Substitution(sizes)
        for condition in [*graph.size_conditions, *index_checks(graph).certain_requirements]:
            names = sorted(symbol.name for symbol in condition.test.symbols)
            if count.is_fixed and self._request.over in names and condition.kind is Kind.PIN:
                raise _MixingError(
                    self._refusal(
                        "the function needs it as a plain number, so a trace serves no other number of rows", condition
                    )
                )
            is_for_chunks = self._waives_count and count.is_in(condition.test) and len(names) == 1
            if not is_for_chunks and not satisfies(at_sizes, condition.test):
                found = ", ".join(f"{name} = {sizes[name]}" for name in names)
                message = f"the trace assumed `{condition.test}` ({condition.kind.value}), but here {found}"
                raise OffPathError(f"{message}\n  {condition.place.with_source()}".rstrip())
        if (copy := spared_copy_that_shows(graph, sizes)) is not None:
            message = "at these sizes eager makes no copy here, so a later write reaches both tensors; trace with them"
            raise OffPathError(f"{message}\n  {copy.place.with_source()}".rstrip())

    def _require_branches(self, numbers: Mapping[str, Any], counted: Sequence[str]) -> None:
        """Raise at the first branch on values that goes the other way. Numbers computed beyond it are dropped."""
        at_numbers, order = Substitution(numbers), list(self._graph.binders)
        for condition in self._graph.conditions:
            names = number_names(condition.test)
            if names and names <= numbers.keys() and not satisfies(at_numbers, condition.test):
                last = max([order.index(name) for name in names if name in order], default=-1)
                learnt = {name: numbers[name] for name in order[: last + 1] if name in numbers}
                found = ", ".join(f"{name} = {numbers[name]}" for name in sorted(names))
                message = f"the trace assumed `{condition.test}` ({condition.kind.value}), but here {found}"
                lengths = [self._graph.symbols[name] for name in counted if name in learnt]
                raise _OffBranchError(f"{message}\n  {condition.place.with_source()}".rstrip(), learnt, lengths)

    def _refusal(self, reason: str, where: Any) -> str:
        return f"cannot map over {self._request.over}: {reason}\n  {where.place.with_source()}".rstrip()

    def _require_independence(self, flow: RowFlow) -> None:
        if flow.mixing is not None:
            raise _MixingError(self._refusal(flow.mixing.sentence, flow.mixing))
        if not flow.inputs and not flow.count.is_fixed:
            raise RunError(f"cannot map over {self._request.over}: no input has an axis of that size")

    def _require_inputs_as_traced(self) -> None:
        """Refuse inputs whose strides or shared memory matter, since a chunk works on separate copies of them."""
        supplied = {given: self._request.arrays[given.name] for given in self._graph.user_inputs}
        require_traced_order(self._graph, supplied, self._sizes)
        if groups := sharing_groups(supplied, written_in(self._graph)):
            names = " and ".join(given.name for given in groups[0])
            raise RunError(f"cannot map over {self._request.over}: {names} share memory, and the program writes to it")

    def _require_defined_writes(self, known: Mapping[str, Any]) -> None:
        write = order_dependent_write(self._graph, lambda layout: layout.map_sizes(Substitution(known)))
        if write is not None:
            raise RunError(self._refusal("this writes in place to memory that it also reads; clone it first", write))

    def _model(self, stages: Sequence[Stage]) -> Model:
        needed = {
            each.value.storage: each for stage in stages for each in stage.graph.inputs if each.role is not Role.INPUT
        }
        if self._request.weights is not None:
            return self._request.weights.model_of(self._graph, needed)
        for storage, given in needed.items():
            if storage.source is None:
                raise RunError(f"the program has no data for {given.name}; pass it in the weights")
        return Model(self._graph, None)

    def _chunks(self, flow: RowFlow, splits: Sequence[Split]) -> list[int]:
        total, memory = self._sizes[self._request.over], self._request.memory
        if flow.count.is_fixed:
            # The path is one for this number of rows alone, so all of it is the final stage.
            return [total]

        def peak(rows: int) -> int:
            return max(split.peak({**self._sizes, **dict.fromkeys(flow.count.names, rows)}) for split in splits)

        if memory is not None:
            return chunk_sizes(flow, self._sizes, peak, memory, total, self._waives_count)
        workers, at_sizes = current_workers(), Substitution(self._sizes)
        shared = [given.value.storage.nbytes for given in self._graph.inputs if given not in flow.inputs]
        room = max(workers.memory_limit - sum(map(at_sizes, shared)), 0) // workers.threads_each
        # Where a single row exceeds the share, it may take up to half of the room.
        memory = min(max(min(room // _PARTS_OF_LIMIT, _AMPLE_BYTES), peak(min(total, 1))), room // 2)
        return chunk_sizes(flow, self._sizes, peak, memory, -(-total // workers.threads), self._waives_count)

    def _tasks(
        self, flow: RowFlow, split: Split, model: Model, chunks: Sequence[int], numbers: Mapping[str, Any] | None
    ) -> ChunkedRun:
        def inputs_of(stage: Stage) -> list[Input]:
            own = [given for given in stage.graph.user_inputs if given in self._graph.inputs]
            return [
                Input(self._request.arrays[given.name], flow.inputs[given].axis if given in flow.inputs else None)
                for given in own
            ]

        job = ChunkJob(model, self._request.over, self._sizes, self._request.seed, numbers)
        reduces = bool(split.reductions.values or split.counted)
        files = [file for array in self._request.arrays.values() for file in files_behind(array)]
        files += [] if self._request.weights is None else self._request.weights.files
        return ChunkedRun(job, chunks, inputs_of(split.chunk), inputs_of(split.final), reduces, files)

    def _outputs(self, flow: RowFlow, split: Split, tasks: ChunkedRun, at_whole: Substitution) -> Any:
        def output(leaf: Value | Term) -> Any:
            if not isinstance(leaf, Value):
                return at_whole(leaf)
            shape, dtype = [at_whole(size) for size in leaf.shape], numpy_dtype(leaf.dtype)
            if leaf not in flow.outputs:
                return tasks.final(split.final.graph.result.index(leaf), shape, dtype)
            rows = flow.outputs[leaf]
            return tasks.rows(split.chunk.graph.result.index(leaf), shape, dtype, rows.axis, at_whole(rows.outer))

        return map_instances((Value, Term), output, self._graph.result)
