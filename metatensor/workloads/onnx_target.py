"""An `.onnx` file as a command's target."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..onnx.graph_builder import input_names, onnx_target
from ..onnx.model import Model
from ..symbolic import SpecError
from ..tensor.specs import declared, parse_layout
from ..tracing.target import TraceTarget
from .dims import Declarations


def target_in_file(path: str, inputs: Sequence[str], dims: Sequence[str]) -> TraceTarget:
    """The model with the inputs of `--input`, by name or in order, and the others as the file declares them."""
    model, declarations = Model(path), Declarations(dims, {})
    names, given = input_names(model), dict[str, Any]()
    in_order = iter(names)
    for text in inputs:
        # Any text can be a name in ONNX, as `input:0` is.
        name, _, spec = (part.strip() for part in text.rpartition("="))
        if not (name := name or next(in_order, "")):
            raise SpecError(f"{len(inputs)} inputs are too many; the model has {len(names)}")
        if name in given:
            raise SpecError(f"the input {name} is given twice")
        tensor = declared(parse_layout(spec, declarations.size))
        sequence, _, position = name.rpartition(".")
        if name not in names and sequence in names and position == str(len(given.get(sequence, ()))):
            given.setdefault(sequence, []).append(tensor)
        else:
            given[name] = tensor
    target = onnx_target(model, given, declarations.size)
    declarations.require_all_used()
    return target
