"""Tracing an ONNX model."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ..runtime.foreign_text import printable
from ..symbolic import Dim, Size, SpecError
from ..tensor.graph_builder import MetaGraphBuilder
from ..tensor.specs import declared
from ..tracing.frontend import Frontend
from ..tracing.target import TraceTarget
from .declarations import input_layout
from .model import Model
from .walk import Observer, Walk

_IS_TRACE_BOUNDARY = True


@dataclass(frozen=True)
class OnnxFunction:
    """A model as the function of a trace. It is called with the trace's builder, and the inputs by name."""

    model: Model
    observer: Observer | None = None

    @property
    def __name__(self) -> str:
        return printable(os.path.basename(self.model.path))

    def __call__(self, builder: OnnxGraphBuilder, inputs: Mapping[str, Any]) -> dict[str, Any]:
        walk = Walk(self.model, builder, self.observer)
        try:
            return walk.run(inputs)
        finally:
            builder.warnings += walk.warnings


class OnnxGraphBuilder(MetaGraphBuilder):
    is_default = False

    def keep_state(self, callee: Callable[..., Any], arguments: list[Any]) -> None:
        """A file has no state that a walk could change."""

    def call(self, callee: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> Any:
        self.recorder.memory.library = "ONNX"
        return callee(self, kwargs)


FRONTEND = Frontend("onnx", OnnxGraphBuilder, walks_file=True)


def input_names(model: Model) -> list[str]:
    """The inputs that a caller must give, in order. One that has an initializer is a weight unless it is given."""
    return [str(value.name) for value in model.main.inputs if value not in model.weights]


def onnx_target(model: Model, given: Mapping[str, Any], size_named: Callable[[str], Size] = Dim) -> TraceTarget:
    """The call of a model with the `given` inputs, and with the others as its file declares them."""
    if stray := given.keys() - {value.name for value in model.main.inputs}:
        raise SpecError(
            f"there is no input named {min(stray)!r}; the inputs are: {printable(', '.join(input_names(model)))}"
        )
    inputs = {}
    for value in model.main.inputs:
        if value.name in given:
            inputs[str(value.name)] = given[str(value.name)]
        elif value not in model.weights and (layout := input_layout(value, size_named)) is not None:
            inputs[str(value.name)] = declared(layout)
    return TraceTarget(OnnxFunction(model), (), inputs, FRONTEND, FRONTEND.capture_modes())
