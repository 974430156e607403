"""The shape of each tensor in a model's main graph: listed, and written into a copy of the file."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import onnx_ir as ir

from ..analysis.paths.explorer import Path, PathExplorer
from ..core.dtypes import DType
from ..graph.io.outputs import FileError
from ..runtime.locations import SourceLocation
from ..symbolic import Assumptions, Size, Steering, scope
from ..symbolic.facts import Facts
from ..tensor.tensor import MetaTensor
from ..tracing.target import TraceTarget
from .dtypes import code_of
from .elements import Elements
from .files import write_model
from .graph_builder import OnnxFunction
from .model import Model, Step
from .walk import describe


class Result(NamedTuple):
    """One output of a node. `dtype` is None for a sequence, and for what is not known."""

    label: str
    place: SourceLocation
    text: str
    dtype: DType | None
    shape: Sequence[Size]


def results_on(target: TraceTarget, path: Path) -> dict[ir.Value, Result]:
    """The results of the main graph's nodes in order, as far as the path goes."""
    function, made = target.function, dict[ir.Value, tuple[Step, Any]]()
    assert isinstance(function, OnnxFunction)

    def note(step: Step, value: ir.Value, item: Any) -> None:
        made[value] = step, item

    explorer = PathExplorer(replace(target, function=replace(function, observer=note)))
    explorer.trace(Steering(path.graph.witness, path.tests, sides=path.sides_taken), path.specialized)
    # What later nodes require simplifies earlier shapes too: `min(n, 512)` is `n` in a model that needs `n <= 512`.
    assumed = _assumed_on(path)
    outer, results = scope.active.set(assumed), {}
    try:
        for value, (step, item) in made.items():
            dtype, shape = (item.dtype, item.shape) if isinstance(item, MetaTensor | Elements) else (None, ())
            results[value] = Result(step.label, step.place, describe(item), dtype, list(map(assumed.simplify, shape)))
    finally:
        scope.active.reset(outer)
    return results


def _assumed_on(path: Path) -> Assumptions:
    assumed = Assumptions(SourceLocation)
    for test in path.tests:
        assumed.facts.add(test)
    return assumed


def write_annotated(target: TraceTarget, main: Path, others: Sequence[Path], output: str) -> None:
    """Write the model with the shapes of its main path. A size that differs on another path is left open.

    Runtimes share buffers between tensors whose sizes are spelled alike, so a formula must hold on every path.
    """
    assert isinstance(target.function, OnnxFunction)
    model = target.function.model
    _require_beside_weights(model, output)
    results = results_on(target, main)
    shapes: dict[ir.Value, list[Size | None] | None] = {value: [*found.shape] for value, found in results.items()}
    for other in others:
        facts, theirs = _assumed_on(other).facts, results_on(target, other)
        for value, shape in shapes.items():
            shapes[value] = _shared(shape, theirs.get(value), facts)
    inputs = {given.name: given.declared for given in main.graph.user_inputs}
    for value in model.main.inputs:
        if (layout := inputs.get(str(value.name))) is not None:
            _declare(value, layout.dtype, layout.shape)
    for value, found in results.items():
        if found.dtype is not None:
            _declare(value, found.dtype, shapes[value])
    write_model(model.file, output)


def _shared(shape: Sequence[Size | None] | None, other: Result | None, facts: Facts) -> list[Size | None] | None:
    if shape is None or other is None or other.dtype is None or len(other.shape) != len(shape):
        return None
    return [
        size if size is not None and facts.decide(size == theirs) else None for size, theirs in zip(shape, other.shape)
    ]


def _declare(value: ir.Value, dtype: DType, shape: Sequence[Size | None] | None) -> None:
    value.type = ir.TensorType(code_of(dtype))
    value.shape = None if shape is None else ir.Shape([_as_dim(size) for size in shape])


def _as_dim(size: Size | None) -> int | str | None:
    return size if size is None or isinstance(size, int) else str(size)


def _require_beside_weights(model: Model, output: str) -> None:
    """The copy names the same files of weights, and no runtime looks for those outside its folder."""
    folder = os.path.realpath(os.path.dirname(os.path.abspath(output)))
    if model.external.locations and folder != model.external.folder:
        raise FileError(
            f"cannot write {output}: the weights lie in {model.external.locations[0]!r} beside the model, and the copy "
            f"must find them too; name a file in {model.external.folder}"
        )
