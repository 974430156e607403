"""`shapes`: the user's source, with the shapes that each line gives."""

from __future__ import annotations

import ast
import linecache
from collections.abc import Callable
from itertools import groupby
from typing import Any

from ..analysis.check.line_shapes import Function, Lines, line_shapes
from ..analysis.paths.explorer import PathExplorer
from ..analysis.paths.search import Progress
from ..runtime.call_sites import definition_at
from ..runtime.interrupts import interruptible
from ..runtime.locations import SourceLocation
from ..symbolic import SpecError
from ..tracing.blame import internal_errors_as_ours
from ..tracing.target import TraceTarget
from .annotations import target_of
from .check import Report, check_source
from .listing import Line as Line
from .listing import Shapes as Shapes
from .program import Program


@interruptible
def shapes(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Shapes:
    """The source of `function` and of what it calls, with each line's shapes, as far as a fault if there is one."""
    if isinstance(function, Program) and function._target is not None and function._target.frontend.walks_file:
        return shapes_of(function._target)
    if isinstance(function, Program):
        raise SpecError("a program holds no source lines; name its model, or see `program.pretty()`")
    return shapes_of(target_of(function, args, kwargs))


@interruptible
def shapes_of(target: TraceTarget, progress: Progress | None = None) -> Shapes:
    """List the source lines of a trace target with their shapes."""
    if target.frontend.name == "onnx":
        from .onnx_shapes import node_shapes

        return node_shapes(target, progress)
    report = check_source(target, progress)
    with internal_errors_as_ours():
        found = line_shapes(report._found.inductive_explorer or PathExplorer(target), report._found)
    faults = {(finding.file, finding.line) for finding in report.errors}
    lines = []
    for function, by_line in found.items():
        for number, named in _listed_lines(function, by_line).items():
            source, fails = linecache.getline(function.file, number).rstrip(), (function.file, number) in faults
            lines.append(Line(function.file, number, function.name, source, list(named), list(named.values()), fails))
    return Shapes([*_quoted_lines(report), *lines], report)


def _quoted_lines(report: Report) -> list[Line]:
    """The lines that an exported program's file quotes for its nodes. It does not name their functions."""
    failing = {_line_of(finding.place) for finding in report.errors if finding.place.is_saved}
    shapes: dict[tuple[str, int, str], dict[str, None]] = {}
    nodes = [node for node in report._found.main.graph.nodes if node.place.is_saved]
    for line, run in groupby(nodes, lambda node: _line_of(node.place)):
        # The last operator in a row gives a line's result. Its later outputs are mostly for the backward pass.
        shapes.setdefault(line, {}).update({repr(value.layout): None for value in list(run)[-1].outputs[:1]})
    shapes |= {line: {} for line in failing if line not in shapes}
    files = list(dict.fromkeys(file for file, _, _ in shapes))
    return [
        Line(file, number, "as exported", source, list(own), [[] for _ in own], (file, number, source) in failing)
        for (file, number, source), own in sorted(shapes.items(), key=lambda row: (files.index(row[0][0]), row[0][1]))
    ]


def _line_of(place: SourceLocation) -> tuple[str, int, str]:
    """A node's file, line and text. One without a line has its name for a text."""
    return place.file or "", place.line or 0, place.quoted or str(place.node)


def _listed_lines(function: Function, by_line: Lines) -> Lines:
    """The lines of a function without its decorators and docstring. The arguments' shapes move to its `def`."""
    definition = definition_at(function.file, function.first_line, function.name.rpartition(".")[2])
    if definition is None:
        return dict(sorted(by_line.items()))
    first = definition.body[0]
    docstring = range(first.lineno, (first.end_lineno or 0) + 1) if ast.get_docstring(definition) else ()
    body = range(definition.lineno + 1, (definition.end_lineno or 0) + 1)
    listed = {number: by_line.get(number, {}) for number in body if number not in docstring}
    return {definition.lineno: by_line.get(function.first_line, {}), **listed}
