"""What a worker needs to run a program's chunks. It loads the program and the weights once, and needs no PyTorch."""

from __future__ import annotations

import os
import threading
import uuid
import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from ..analysis.paths.explorer import Path
from ..analysis.rows.following import RowFlow, follow_rows
from ..analysis.rows.placement import RowCount
from ..analysis.rows.splitting import Split, split_for_numbers, split_for_outputs
from ..core.tape import Storage, Value
from ..executors.arrays import to_numpy
from ..executors.numpy.executor import NumpyExecutor, as_buffer
from ..executors.numpy.registry import Array
from ..executors.running import OffPathError
from ..executors.stages import Stage
from ..executors.weights import Checkpoint
from ..graph.graph import Graph, Role
from ..graph.recipes import CheckpointFormat
from .saved_paths import decode_paths, encode_paths

# A worker keeps the models of its last few jobs, since one result may be computed in several parts.
_KEPT_MODELS = 2
_received: dict[str, Model] = {}
_loading = threading.RLock()


class Model:
    """One path with its weights. The scheduler unpickles it too, so nothing is decoded or read until it is used."""

    def __init__(self, source: Graph | bytes, weights: Mapping[str, Array] | str | None) -> None:
        """Hold a graph and its `weights`: the path of a checkpoint, or arrays by the graph's own names."""
        self._source, self._weights, self._token = source, weights, uuid.uuid4().hex
        self._prepared: dict[Value, Array] = {}

    @cached_property
    def graph(self) -> Graph:
        return decode_paths(self._source)[0].graph if isinstance(self._source, bytes) else self._source

    @cached_property
    def _checkpoint(self) -> Checkpoint:
        return Checkpoint(self._weights, self.graph.checkpoint_formats)

    def weights_for(self, stage: Stage) -> dict[Value, Array]:
        """Load a stage's weights, each in its tensor's dtype and layout, so that no chunk has to copy them."""
        wanted = [given.value for given in stage.graph.inputs if given.role is not Role.INPUT]
        missing = {value.storage for value in wanted if value not in self._prepared}
        if self._weights is not None and missing:
            # The caller of `map` has been warned of weights that are not used.
            with warnings.catch_warnings(action="ignore"):
                matched = self._checkpoint.match(self.graph, missing)
            for given, array in matched.items():
                layout = given.value.layout
                self._prepared[given.value] = NumpyExecutor().view(as_buffer(to_numpy(array), layout), layout)
        return {value: self._prepared[value] for value in wanted if value in self._prepared}

    @cached_property
    def _encoded(self) -> bytes:
        if isinstance(self._source, bytes):
            return self._source
        # Objects in a result may be of classes that the workers lack.
        flat = replace(self.graph, result=list(self.graph.output_values.values()))
        return b"".join(encode_paths([Path(flat)], flat.checkpoint_formats, with_parameters=self._weights is None))

    def __reduce__(self) -> tuple[Any, ...]:
        return _received_model, (self._token, self._encoded, self._weights)


def _received_model(token: str, source: bytes, weights: Mapping[str, Array] | str | None) -> Model:
    model = Model(source, weights)
    model._token = token
    return model


def _kept(model: Model) -> Model:
    """The copy of a model that this worker has loaded already, if there is one."""
    if not isinstance(model._source, bytes):
        return model
    model = _received[model._token] = _received.pop(model._token, model)
    for token in list(_received)[:-_KEPT_MODELS]:
        del _received[token]
    return model


class GivenWeights:
    """The caller's weights. They are checked here, so that a mistake shows before any task runs."""

    def __init__(self, source: Any, formats: Sequence[CheckpointFormat]) -> None:
        self._source, self._formats, self._checkpoint = source, formats, Checkpoint(source, formats)

    @property
    def files(self) -> list[str]:
        """The checkpoint's file, or those in its folder."""
        if isinstance(self._source, Mapping):
            return []
        path = os.path.abspath(self._source)
        return [entry.path for entry in os.scandir(path) if entry.is_file()] if os.path.isdir(path) else [path]

    def model_of(self, graph: Graph, needed: Collection[Storage]) -> Model:
        """Bundle a graph with its weights for the workers: a checkpoint's full path, or NumPy arrays."""
        matched = self._checkpoint.match(graph, needed)
        if isinstance(self._source, Mapping):
            arrays = {given.name: to_numpy(array) for given, array in matched.items()}
            return Model(replace(graph, checkpoint_formats=()), arrays)
        return Model(replace(graph, checkpoint_formats=self._formats), os.path.abspath(self._source))


@dataclass(frozen=True)
class Loaded:
    """A job's stages, and the weights that they read."""

    flow: RowFlow
    split: Split
    weights: Mapping[Value, Array]


@dataclass(eq=False)
class ChunkJob:
    """One pass over the rows. Without `numbers` it finds those, and with them it computes the outputs."""

    model: Model
    over: str
    sizes: Mapping[str, int]
    seed: int
    numbers: Mapping[str, Any] | None
    _loaded: Loaded | None = field(default=None, init=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return ChunkJob, (self.model, self.over, self.sizes, self.seed, self.numbers)

    def run_chunk(self, index: int, rows: int, arrays: Sequence[Array]) -> list[Any]:
        loaded = self._load()
        sizes = {name: number for name, number in self._known.items() if name not in loaded.split.selections}
        sizes |= dict.fromkeys(loaded.flow.count.names, rows)
        stage, reductions = loaded.split.chunk, loaded.split.reductions
        results, sizes = stage.run(
            {**loaded.weights, **_by_value(stage, arrays)}, sizes, self.seed, index, reductions.values
        )
        outputs = len(results) - len(reductions.values)
        terms = reductions.start(results[outputs:], rows / max(self.sizes[self.over], 1))
        lengths = np.array([sizes[name] for name in loaded.split.counted], np.int64)
        return [*results[:outputs], [*terms, lengths]]

    def add(self, groups: Sequence[Sequence[Array]]) -> list[Array]:
        return [
            *self._load().split.reductions.add([group[:-1] for group in groups]),
            np.sum([group[-1] for group in groups], 0),
        ]

    def run_final(self, totals: Sequence[Array], arrays: Sequence[Array]) -> Any:
        """Run the stage after the reductions. Return its outputs, or data-dependent scalars in the first pass."""
        loaded = self._load()
        stage = loaded.split.final
        given = {**loaded.weights, **_by_value(stage, arrays), **loaded.split.reductions.finish(totals)}
        lengths = dict(zip(loaded.split.counted, totals[-1].tolist())) if totals else {}
        try:
            results, known = stage.run(given, self._known | lengths, self.seed)
        except OffPathError as refusal:
            return dict(refusal.values)
        return known if self.numbers is None else results

    @property
    def _known(self) -> dict[str, Any]:
        return {**self.sizes, **(self.numbers or {})}

    def _load(self) -> Loaded:
        with _loading:
            if self._loaded is None:
                model = self.model = _kept(self.model)
                flow = follow_rows(model.graph, RowCount(model.graph, self.over, self.sizes))
                split = (
                    split_for_numbers(flow, self.sizes)
                    if self.numbers is None
                    else split_for_outputs(flow, self._known)
                )
                assert flow.mixing is None and split is not None
                self._loaded = Loaded(flow, split, model.weights_for(split.chunk) | model.weights_for(split.final))
            return self._loaded


def _by_value(stage: Stage, arrays: Sequence[Array]) -> dict[Value, Array]:
    """Pair the arrays with the function's own inputs, which come first among a stage's."""
    return {given.value: array for given, array in zip(stage.graph.user_inputs, arrays)}
