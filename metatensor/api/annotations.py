"""Inputs and an expected result from jaxtyping annotations, such as `Float[Tensor, "batch 8"]`."""

from __future__ import annotations

import inspect
import typing
from collections.abc import Callable, Mapping
from typing import Any

from ..analysis.check.annotated_arrays import AxisNames, admits_dtype, annotated_layouts, axes_of, dtypes_of, is_array
from ..core.devices import CPU
from ..core.layout import contiguous
from ..runtime.errors import DTypeError, OperatorError, ShapeError
from ..runtime.locations import SourceLocation
from ..symbolic import Dim, Size, SpecError
from ..symbolic.conditions import conjuncts
from ..symbolic.parsing import Reader
from ..symbolic.scope import current
from ..tensor.specs import declared
from ..tracing.frontend import marked_frontend, unmarked
from ..tracing.target import TraceTarget
from .frontends import FRONTENDS, trace_target


def _size(axis: str, fallback: str) -> Size:
    """Parse one axis of an annotation. One that stands for any number of axes becomes the single size `fallback`."""
    if axis == "..." or axis.lstrip("*#").startswith("_"):
        return Dim(fallback)
    reader = Reader(axis.lstrip("*#"), "annotation")
    size = reader.size()
    reader.expect("", "the end")
    return size


def _input(name: str, annotation: Any) -> Any:
    shape = [_size(axis, f"{name}_{position}") for position, axis in enumerate(axes_of(annotation))]
    return declared(contiguous(shape, dtypes_of(annotation)[0], CPU))


def _require_result(annotation: Any, result: Any, place: SourceLocation, names: AxisNames) -> None:
    for part, layout in annotated_layouts(annotation, result):
        error: OperatorError
        mismatch = f'the result is {layout}, but is annotated "{part.dim_str}"'
        if not all(current().require(demand, mismatch) for demand in conjuncts(names.demands(part, layout))):
            error = ShapeError(mismatch)
        elif not admits_dtype(part, layout):
            error = DTypeError(f"the result is {layout}, but is annotated {part.dtype.__name__}")
        else:
            continue
        error.operator, error.place = "return", place
        raise error


def annotated_target(function: Callable[..., Any], given: Mapping[str, Any]) -> TraceTarget:
    """The function with the `given` arguments, and with the inputs that its annotations describe if it needs any."""
    own = unmarked(function)
    own = inspect.unwrap(getattr(own, "forward", own))
    try:
        parameters = inspect.signature(own).parameters.values()
        hints = typing.get_type_hints(own)
    except (NameError, TypeError, ValueError):
        return trace_target(function, (), given)
    named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    named = [parameter for parameter in named if parameter.name not in given]
    if missing := [arg.name for arg in named if arg.default is arg.empty and not is_array(hints.get(arg.name))]:
        raise SpecError(
            f"there is no input for {', '.join(missing)}; give one, such as 'float32[batch, 8]', or annotate it"
        )
    inputs = {arg.name: _input(arg.name, hints[arg.name]) for arg in named if is_array(hints.get(arg.name))}
    if not inputs:
        return trace_target(function, (), given)
    place = SourceLocation(own.__code__.co_filename, own.__code__.co_firstlineno)

    def check_result(arguments: Mapping[str, Any], result: Any) -> None:
        names = AxisNames()
        for name in inputs:
            names.demands(hints[name], arguments[name]._handle.value.layout)
        _require_result(hints.get("return"), result, place, names)

    library = getattr(hints[next(iter(inputs))].array_type, "__module__", "").partition(".")[0]
    if library in FRONTENDS and inspect.isfunction(function) and marked_frontend(function) is None:
        function = FRONTENDS[library]().mark(function)
    return trace_target(function, (), {**inputs, **given}, check_result)


def target_of(function: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> TraceTarget:
    """The call as it was given, or as it is annotated if it has no arguments."""
    return trace_target(function, args, kwargs) if args or kwargs else annotated_target(function, {})
