"""Checking the jaxtyping annotations of the functions and modules that a model calls.

Eager code runs whatever they say, so a wrong one is a warning.
"""

from __future__ import annotations

import sys
import typing
from contextlib import suppress
from types import FrameType
from typing import Any, NamedTuple

from ...graph.graph import show_sizes
from ...runtime.locations import SourceLocation
from ...symbolic import Truth, negate
from ...symbolic.witness import NoWitness, find_witness
from ...tracing.dispatch import current
from ...tracing.model_warnings import ModelWarning
from ...tracing.target import TraceTarget
from ..paths.explorer import Path, PathExplorer
from ..paths.watching import CallWatcher, Watcher, watch
from .annotated_arrays import AxisNames, admits_dtype, annotated_layouts, is_array

# The annotations of each function, by its file and first line.
Annotations = dict[tuple[str, int], dict[str, Any]]


class _Demand(NamedTuple):
    test: Truth
    warning: ModelWarning


def annotation_warnings(explorer: PathExplorer, path: Path) -> list[ModelWarning]:
    """Make a warning for each line with an annotation that some sizes on the path break."""
    annotations = _annotations_in(explorer.target) if explorer.target and "jaxtyping" in sys.modules else {}
    if not annotations:
        return []
    watcher = _AnnotationWatcher(annotations)
    path = watch(explorer, path, watcher)
    found: dict[str, ModelWarning] = {}
    for test, warning in watcher.demands:
        if warning.place.position not in found:
            sizes = find_witness([*path.tests, negate(test)], path.graph.symbols, path.graph.witness)
            if not isinstance(sizes, NoWitness):
                shown = show_sizes({name: int(sizes[name]) for name in path.graph.size_names})
                found[warning.place.position] = warning if test is False else warning._replace(detail=f"at {shown}")
    return list(found.values())


def _annotations_in(target: TraceTarget) -> Annotations:
    found: Annotations = {}
    for function in target.own_functions():
        with suppress(NameError, SyntaxError, TypeError, AttributeError):
            hints = typing.get_type_hints(function)
            if any(map(_names_an_array, hints.values())):
                found[function.__code__.co_filename, function.__code__.co_firstlineno] = hints
    return found


def _names_an_array(annotation: Any) -> bool:
    return is_array(annotation) or any(map(_names_an_array, typing.get_args(annotation)))


class _AnnotationWatcher(Watcher):
    def __init__(self, annotations: Annotations) -> None:
        self._annotations = annotations
        self.demands: list[_Demand] = []

    def on_start(self) -> None:
        self.demands = []

    def on_call(self, frame: FrameType) -> CallWatcher | None:
        code = frame.f_code
        hints = self._annotations.get((code.co_filename, code.co_firstlineno))
        if hints is None:
            return None
        names = AxisNames()
        for name, annotation in hints.items():
            self._note(f"the argument {name} of {code.co_qualname}", annotation, frame.f_locals.get(name), names, frame)

        def on_event(frame: FrameType, event: str, returned: object) -> CallWatcher:
            if event == "return":
                self._note(f"the result of {code.co_qualname}", hints.get("return"), returned, names, frame)
            return on_event

        return on_event

    def _note(self, subject: str, annotation: Any, item: object, names: AxisNames, frame: FrameType) -> None:
        place = SourceLocation(frame.f_code.co_filename, frame.f_lineno, current().scope)
        for part, layout in annotated_layouts(annotation, item):
            test = admits_dtype(part, layout) and names.demands(part, layout)
            if test is not True:
                summary = f'{subject} is {layout}, but is annotated {part.dtype.__name__}["{part.dim_str}"]'
                self.demands.append(_Demand(test, ModelWarning(summary, place)))
