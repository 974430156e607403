"""The shapes that each line of the user's code gives, found by watching a trace.

The graph alone cannot tell: `x = self.block(x)` makes no operator of its own.
"""

from __future__ import annotations

import dis
import inspect
from collections.abc import Mapping, Sequence
from dataclasses import fields, is_dataclass
from functools import lru_cache
from itertools import takewhile
from types import CodeType, FrameType
from typing import Any, NamedTuple

from ...core.layout import Layout
from ...core.tape import Node, has_handle
from ...runtime.locations import USER, classify, is_own_file
from ...tracing.dispatch import current
from ...tracing.loops.sequences import Symbolic
from ..paths.explorer import Path, PathExplorer
from ..paths.watching import CallWatcher, Watcher, watch
from .verdict import Verdict

# The traces that are spent on lines that the main path does not reach.
_MAX_OTHER_PATHS = 8
_MAX_NESTING = 3
_STORES = ("STORE_FAST", "STORE_DEREF", "STORE_FAST_STORE_FAST")
# Their results show on the line of the function around them.
_INLINE = ("<listcomp>", "<dictcomp>", "<setcomp>", "<genexpr>", "<module>")


class Function(NamedTuple):
    """One of the user's, whose code may be replaced by a redirected copy from one trace to the next."""

    file: str
    first_line: int
    name: str


# For each line, its distinct shapes in the order in which they came, each with the variables that held it.
Lines = dict[int, dict[str, list[str]]]


def line_shapes(explorer: PathExplorer, verdict: Verdict) -> dict[Function, Lines]:
    """The shapes on each line of each function, in call order. Installed models count if the user has no functions."""
    found = _watched(explorer, verdict.main)
    reached = _sites(verdict.main)
    others = [path for path in verdict.paths if not path.is_unlikely or path.error is None]
    for path in [path for path in others if not _sites(path) <= reached][:_MAX_OTHER_PATHS]:
        for function, lines in _watched(explorer, path).items():
            found[function] = lines | found.get(function, {})
    files = {function.file for function in found if is_own_file(function.file) and found[function]}
    files = files or {function.file for function in found if function.name.endswith(".forward")}
    return {function: lines for function, lines in found.items() if lines and function.file in files}


def _sites(path: Path) -> set[str]:
    places = {(id(node.code), node.offset): node for node in path.graph.nodes}.values()
    return {node.place.position for node in places}


def _watched(explorer: PathExplorer, path: Path) -> dict[Function, Lines]:
    assert explorer.target is not None
    watcher = _LineWatcher(explorer.target.frontend.builder.adapter.tensor_type)
    nodes = watch(explorer, path, watcher).graph.nodes
    callers = {node.code.co_qualname for node in nodes if isinstance(node.code, CodeType)}
    # The generated methods of dataclasses and named tuples share their file name with `python -c`.
    return {each: lines for each, lines in watcher.found.items() if each.file != "<string>" or each.name in callers}


class _LineWatcher(Watcher):
    def __init__(self, tensor_type: type) -> None:
        self._tensor_type = tensor_type
        self.found: dict[Function, Lines] = {}

    def on_start(self) -> None:
        self.found = {}

    def on_call(self, frame: FrameType) -> CallWatcher | None:
        code, tape = frame.f_code, current().tape
        if classify(frame) != USER or code.co_name in _INLINE or tape is None:
            return None
        lines = self.found.setdefault(Function(code.co_filename, code.co_firstlineno, code.co_qualname), {})
        call = _Call(lines, tape, self._tensor_type)
        if not code.co_flags & inspect.CO_GENERATOR and code.co_name != "<lambda>":
            names = inspect.getargs(code)
            call.note_variables(code.co_firstlineno, [*names.args, names.varargs, names.varkw], frame)
        return call.on_event


class _Call:
    """One call of one function. What a line gave is known when the next one begins."""

    def __init__(self, lines: Lines, tape: list[Node], tensor_type: type) -> None:
        self._lines, self._tape, self._tensor_type = lines, tape, tensor_type
        # The line that is running, its first instruction, and the number of operators before it.
        self._running: tuple[int, int, int] | None = None
        self._is_raising = False

    def on_event(self, frame: FrameType, event: str, argument: object) -> CallWatcher:
        if event == "exception":
            self._is_raising = True
        elif self._running is not None and not self._is_raising:
            self._note_line(frame, *self._running, returned=argument)
        if event == "line":
            self._running, self._is_raising = (frame.f_lineno, frame.f_lasti, len(self._tape)), False
        return self.on_event

    def _note_line(self, frame: FrameType, line: int, offset: int, start: int, returned: object) -> None:
        """Note the shapes of what a line returned, or else assigned, or else of its last operator's result."""
        if self._note(line, None, self._layouts_in(returned)):
            return
        if self.note_variables(line, _assigned(frame.f_code, offset), frame):
            return
        own = (node for node in reversed(self._tape[start:]) if node.code is frame.f_code and node.outputs)
        last = next(own, None)
        if last is not None:
            self._note(line, None, [value.layout for value in last.outputs])

    def note_variables(self, line: int, names: Sequence[str | None], frame: FrameType) -> bool:
        """Note the shapes in these variables, and return whether any of them holds a tensor."""
        variables = frame.f_locals
        noted = [self._note(line, name, self._layouts_in(variables.get(name))) for name in names if name]
        return any(noted)

    def _note(self, line: int, name: str | None, layouts: list[Layout]) -> bool:
        for layout in layouts:
            shape = repr(layout.map_sizes(current().decider.simplify))
            names = self._lines.setdefault(line, {}).setdefault(shape, [])
            if name is not None and name not in names:
                names.append(name)
        return bool(layouts)

    def _layouts_in(self, item: Any, nesting: int = 0) -> list[Layout]:
        if isinstance(item, self._tensor_type):
            return [item._handle.value.layout] if has_handle(item) else []
        if nesting == _MAX_NESTING or issubclass(type(item), Symbolic):
            return []
        if isinstance(item, Mapping):
            item = list(item.values())
        elif is_dataclass(item) and not isinstance(item, type):
            item = [getattr(item, field.name, None) for field in fields(item)]
        parts = item if isinstance(item, list | tuple) else ()
        return [layout for part in parts for layout in self._layouts_in(part, nesting + 1)]


@lru_cache(1024)
def _assigned(code: CodeType, offset: int) -> list[str]:
    """The variables that are stored from this instruction to the end of its line."""
    rest = [each for each in dis.get_instructions(code) if each.offset >= offset and each.positions]
    lines = [instruction.positions.lineno for instruction in rest if instruction.positions]
    stretch = takewhile(lambda pair: pair[1] in (lines[0], None), zip(rest, lines))
    stored = [instruction.argval for instruction, _ in stretch if instruction.opname in _STORES]
    # Python 3.13 stores two variables in one instruction.
    return [name for names in stored for name in (names if isinstance(names, tuple) else [names])]
