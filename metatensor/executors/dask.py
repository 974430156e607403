"""Dask's task graph for a program that runs in chunks: a task for each, a tree of reductions, and a last task."""

from __future__ import annotations

import os
import uuid
from collections.abc import Callable, Sequence
from itertools import accumulate
from operator import getitem
from typing import Any, NamedTuple, Protocol

import dask
import dask.array as da
import numpy as np
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph
from dask.system import CPU_COUNT
from dask.task_spec import DataNode, List, Task, TaskRef
from distributed import default_client
from distributed.system import MEMORY_LIMIT

from ..graph.io.outputs import require_apart
from ..runtime.patching import replace
from .numpy.registry import Array
from .row_sources import as_source, local_path, read, region_of
from .task_settings import task_settings

# How many chunks' reductions one task adds up.
_FAN_IN = 8


class Job(Protocol):
    """What the tasks call. It is one node of the graph, so each worker gets it once."""

    def run_chunk(self, index: int, rows: int, arrays: Sequence[Array]) -> list[Any]:
        """Run one chunk. Return the outputs that have rows, and last the chunk's terms of the reductions."""

    def add(self, groups: Sequence[Sequence[Array]]) -> list[Array]:
        """Combine several chunks' terms of the reductions into one."""

    def run_final(self, totals: Sequence[Array], arrays: Sequence[Array]) -> Any:
        """Run what follows the reductions, and return its outputs."""


class Input(NamedTuple):
    """An array, and the axis along which it is cut, if it is."""

    array: Any
    axis: int | None


class Workers(NamedTuple):
    """How many tasks run at once, and the least memory that a worker has, with the threads that share it."""

    threads: int
    memory_limit: int
    threads_each: int


def current_workers() -> Workers:
    """The threads and memory of the current Dask client's workers, or else of this process."""
    try:
        client = default_client()
    except ValueError:
        threads = dask.config.get("num_workers", None) or CPU_COUNT
        return Workers(threads, MEMORY_LIMIT, threads)
    workers = client.scheduler_info(n_workers=-1)["workers"].values()
    # A cluster that scales on demand has no worker yet, and a worker need not have a limit.
    shapes = [(info["memory_limit"] or MEMORY_LIMIT, info["nthreads"]) for info in workers] or [
        (MEMORY_LIMIT, CPU_COUNT)
    ]
    limit, threads = min(shapes, key=lambda shape: shape[0] / shape[1])
    return Workers(sum(threads for _, threads in shapes), limit, threads)


def _run_chunk(job: Job, index: int, rows: int, *parts: Any) -> list[Any]:
    with task_settings():
        return job.run_chunk(index, rows, [read(part) for part in parts])


def _add(job: Job, groups: Sequence[Sequence[Array]]) -> list[Array]:
    return job.add(groups)


def _run_final(job: Job, totals: Sequence[Array], *parts: Any) -> Any:
    with task_settings():
        return job.run_final(totals, [read(part) for part in parts])


def _stretch(results: Sequence[Array], position: int, axis: int, stretch: int, count: int) -> Array:
    """One of the `count` stretches of rows in a chunk's output."""
    array = results[position]
    length = array.shape[axis] // count
    return array if count == 1 else array.take(range(stretch * length, (stretch + 1) * length), axis)


def _to_zarr(original: Callable[..., Any], arr: Any, url: Any, component: Any = None, *args: Any, **kwargs: Any) -> Any:
    """Call Dask's `to_zarr`, which would empty an input's store before it is read. That raises `FormatError` here."""
    if (store := local_path(url)) is not None:
        for file in [file for layer in arr.dask.layers for file in _files_by_layer.get(layer, ())]:
            require_apart(os.path.join(store, component or kwargs.get("name") or "").rstrip(os.sep), file)
    return original(arr, url, component, *args, **kwargs)


# The files that each job reads, by the name of its layer, which every array that is computed from it has too.
_files_by_layer: dict[str, Sequence[str]] = {}
# The method `to_zarr` calls the second.
replace(da, "to_zarr", _to_zarr)
replace(da.core, "to_zarr", _to_zarr)


class ChunkedRun:
    """The tasks of one job. Each output is a lazy array over them."""

    def __init__(
        self,
        job: Job,
        chunks: Sequence[int],
        chunk_inputs: Sequence[Input],
        final_inputs: Sequence[Input],
        reduces: bool,
        files: Sequence[str],
    ) -> None:
        """Build the task graph of a job. `files` are the files and stores that the tasks read."""
        self._chunks, self._token = chunks, uuid.uuid4().hex
        if files:
            _files_by_layer[self._name("map")] = files
        self._job = DataNode(self._name("program"), job)
        self._tasks: dict[Any, Any] = {self._job.key: self._job}
        self._collections: list[Any] = []
        parts = [self._parts(given) for given in chunk_inputs]
        for index, rows in enumerate(chunks):
            own = [pieces[index] for pieces in parts]
            self._task((self._name("chunk"), index), _run_chunk, self._job.ref(), index, rows, *own)
        totals = self._total() if reduces else DataNode(None, [])
        wholes = [self._parts(given)[0] for given in final_inputs]
        self._final = self._task(self._name("final"), _run_final, self._job.ref(), totals, *wholes)
        self._graph = HighLevelGraph.from_collections(self._name("map"), self._tasks, self._collections)

    def rows(self, position: int, shape: Sequence[int], dtype: np.dtype[Any], axis: int, stretches: int) -> da.Array:
        """An output of the chunks. Its `axis` has all the rows in turn, `stretches` times."""
        name, per_row = self._name(f"rows{position}"), shape[axis] // max(stretches * sum(self._chunks), 1)
        tasks: list[Task] = []
        for stretch in range(stretches):
            for index in range(len(self._chunks)):
                key = (name, *[len(tasks) if at == axis else 0 for at in range(len(shape))])
                chunk = TaskRef((self._name("chunk"), index))
                tasks.append(Task(key, _stretch, chunk, position, axis, stretch, stretches))
        lengths = tuple(rows * per_row for rows in self._chunks) * stretches
        return self._array(name, tasks, [lengths if at == axis else (size,) for at, size in enumerate(shape)], dtype)

    def final(self, position: int, shape: Sequence[int], dtype: np.dtype[Any]) -> da.Array:
        """An output of the last task, as one block."""
        name = self._name(f"result{position}")
        task = Task((name, *[0] * len(shape)), getitem, self._final, position)
        return self._array(name, [task], [(size,) for size in shape], dtype)

    def compute_final(self) -> Any:
        """Run the last task, and all that it needs, now."""
        return Delayed(self._final.key, self._graph, layer=self._name("map")).compute()

    def _name(self, what: str) -> str:
        return f"metatensor_{what}-{self._token}"

    def _task(self, key: Any, *call: Any) -> TaskRef:
        self._tasks[key] = Task(key, *call)
        return TaskRef(key)

    def _array(
        self, name: str, tasks: Sequence[Task], chunks: Sequence[Sequence[int]], dtype: np.dtype[Any]
    ) -> da.Array:
        layers = {**self._graph.layers, name: {task.key: task for task in tasks}}
        graph = HighLevelGraph(layers, {**self._graph.dependencies, name: {self._name("map")}})
        meta = np.empty((0,) * len(chunks), dtype)
        return da.Array(graph, name, tuple(chunks), meta=meta)

    def _parts(self, given: Input) -> list[TaskRef | DataNode]:
        """What each chunk's task is handed of an input."""
        array, axis = given
        if axis is None:
            if isinstance(array, da.Array):
                whole = self._blocks(array.rechunk(-1))[0]
            else:
                region = DataNode(None, region_of(as_source(array), (slice(None),) * len(array.shape)))
                whole = self._task(self._name(f"input{len(self._tasks)}"), read, region)
            return [whole] * len(self._chunks)
        per_row = array.shape[axis] // max(sum(self._chunks), 1)
        lengths = tuple(rows * per_row for rows in self._chunks)
        if isinstance(array, da.Array):
            return list(self._blocks(array.rechunk(tuple(lengths if at == axis else -1 for at in range(array.ndim)))))
        source, ends = as_source(array), list(accumulate(lengths))
        regions = [(*[slice(None)] * axis, slice(end - length, end)) for end, length in zip(ends, lengths)]
        return [DataNode(None, region_of(source, region)) for region in regions]

    def _blocks(self, array: da.Array) -> list[TaskRef]:
        self._collections.append(array)
        return [TaskRef((array.name, *index)) for index in np.ndindex(*array.numblocks)]

    def _total(self) -> TaskRef:
        chunks = [TaskRef((self._name("chunk"), index)) for index in range(len(self._chunks))]
        terms = [self._task((self._name("terms"), index), getitem, chunk, -1) for index, chunk in enumerate(chunks)]
        level = 0
        while len(terms) > 1:
            groups = [List(*terms[start : start + _FAN_IN]) for start in range(0, len(terms), _FAN_IN)]
            name, level = self._name(f"sum{level}"), level + 1
            terms = [self._task((name, index), _add, self._job.ref(), group) for index, group in enumerate(groups)]
        return terms[0]
