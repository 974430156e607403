"""What `shapes` returns: lines with their shapes, and how they print."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from html import escape
from itertools import groupby

from ..runtime.locations import short_path
from ..symbolic import SpecError
from .check import Report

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

    def save(self, path: str) -> None:
        """Write a copy of an ONNX model in which each tensor has its shape declared."""
        raise SpecError("only the shapes of an ONNX model can be saved")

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
