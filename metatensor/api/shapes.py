"""`shapes`: the user's source, with the shapes that each line gives."""

from __future__ import annotations

import ast
import linecache
import textwrap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from html import escape
from itertools import groupby
from typing import Any

from ..analysis.check.line_shapes import Function, Lines, line_shapes
from ..analysis.paths.explorer import PathExplorer
from ..analysis.paths.search import Progress
from ..runtime.call_sites import definition_at
from ..runtime.interrupts import interruptible
from ..runtime.locations import short_path
from ..symbolic import SpecError
from ..tracing.blame import internal_errors_as_ours
from ..tracing.target import TraceTarget
from .annotations import target_of
from .check import Report, check_source
from .program import Program

# Shapes line up after lines up to this long, so that one long line does not push them all off the screen.
_SHAPE_COLUMN = 76
_MAX_SHAPES = 8


@dataclass(frozen=True)
class Line:
    """One line of a function, and the distinct `shapes` that it gave, such as `float32[batch, 8]`."""

    file: str
    line: int
    function: str
    source: str
    shapes: list[str]
    # The variables that held each shape.
    names: list[list[str]]
    # Whether the model fails here.
    fails: bool


@dataclass(frozen=True, repr=False)
class Shapes:
    """The `lines` of the functions that ran, in the order of their first calls, and the `report` of `check`."""

    lines: list[Line]
    report: Report

    def __repr__(self) -> str:
        return f"{self._listing()}\n\n{self.report}"

    def _repr_html_(self) -> str:
        return f"<pre>{escape(self._listing())}</pre>{self.report._repr_html_()}"

    def _listing(self) -> str:
        if not self.lines:
            return "no line of yours touched a tensor; the summary of `check` lists the modules"
        functions = groupby(self.lines, lambda each: f"{each.function}, {short_path(each.file)}")
        return "\n\n".join("\n".join([title, *_function_text(list(lines))]) for title, lines in functions)


def _function_text(lines: Sequence[Line]) -> Iterator[str]:
    sources = textwrap.dedent("\n".join(line.source.expandtabs(4) for line in lines)).split("\n")
    remarks = list(map(_remark, lines))
    lengths = [len(text) for text, remark in zip(sources, remarks) if remark]
    width = max((length for length in lengths if length <= _SHAPE_COLUMN), default=0)
    for line, text, remark in zip(lines, sources, remarks):
        yield (f"{line.line:>5}  {text:{width}}  # {remark}" if remark else f"{line.line:>5}  {text}").rstrip()


def _remark(line: Line) -> str:
    is_ambiguous = len({name for names in line.names for name in names}) > 1
    parts = [
        f"{', '.join(names)}: {shape}" if names and is_ambiguous else shape
        for shape, names in zip(line.shapes[:_MAX_SHAPES], line.names)
    ]
    if len(line.shapes) > _MAX_SHAPES:
        parts.append(f"and {len(line.shapes) - _MAX_SHAPES} more")
    return "; ".join([*parts, "FAILS HERE"] if line.fails else parts)


@interruptible
def shapes(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Shapes:
    """The source of `function` and of what it calls, with each line's shapes, as far as a fault if there is one."""
    if isinstance(function, Program):
        raise SpecError("a program holds no source lines; name its model, or see `program.pretty()`")
    return shapes_of(target_of(function, args, kwargs))


@interruptible
def shapes_of(target: TraceTarget, progress: Progress | None = None) -> Shapes:
    """List the source lines of a trace target with their shapes."""
    report = check_source(target, progress)
    with internal_errors_as_ours():
        found = line_shapes(report._found.inductive_explorer or PathExplorer(target), report._found)
    faults = {(finding.file, finding.line) for finding in report.errors}
    lines = []
    for function, by_line in found.items():
        for number, named in _listed_lines(function, by_line).items():
            source, fails = linecache.getline(function.file, number).rstrip(), (function.file, number) in faults
            lines.append(Line(function.file, number, function.name, source, list(named), list(named.values()), fails))
    return Shapes(lines, report)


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
