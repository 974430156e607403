"""A Jupyter notebook as a script: its code cells in order, without what only IPython can run."""

from __future__ import annotations

import io
import json
import linecache
import os
import re
import tokenize
from collections.abc import Callable
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from ...runtime.locations import SourceLocation
from ...symbolic import UndecidedError
from ...workloads.model import TargetError

# Tells `runtime.locations` that frames above this module are not the script's.
_IS_TRACE_BOUNDARY = True
# A shell command or a magic, perhaps with a name for its result, or a request for help.
_IPYTHON_LINE = re.compile(r"(\s*)(?:([\w.]+\s*=\s*)?([!%].*)|\?.*|[\w.]+\?\??|(?:pip|conda) install .*)\s*")
# These magics run Python code, and only add to what it prints.
_AROUND_A_CELL = re.compile(r"%%(time|timeit|capture|prun)\b")
_AROUND_A_STATEMENT = re.compile(r"%(?:time|timeit|prun)\s+(?!-)(.+)")
_MAY_TRAIN = re.compile(r"%run\b|\b(python[\d.]*|torchrun|deepspeed)\s(?!-m\s*pip|-V|--version)|accelerate launch")


class Notebook:
    """`skipped` has the lines that are left out, and `programs` those of them that would run other Python code."""

    def __init__(self, path: str) -> None:
        self._path = os.path.abspath(path)
        self.skipped: list[SourceLocation] = []
        self.programs: list[SourceLocation] = []
        # Each cell's Python code, by a file name that tells which cell it is.
        self._cells: dict[str, str] = {}
        for number, source in _code_cells(path).items():
            file, lines = f"{self._path}[cell {number}]", source.splitlines()
            linecache.cache[file] = len(source), None, [f"{line}\n" for line in lines], file
            self._cells[file] = self._python_of(file, lines)

    def run(self, main: ModuleType, compile_cell: Callable[[bytes, str], CodeType]) -> None:
        """Run the cells in the notebook's folder, as Jupyter does."""
        os.chdir(os.path.dirname(self._path))
        vars(main).update(display=lambda *_, **__: None)
        for file, source in self._cells.items():
            try:
                code = compile_cell(source.encode(), file)
            except SyntaxError as error:
                if "outside" in error.msg and re.search("await|async", error.msg):
                    raise UndecidedError(f"{os.path.basename(file)} awaits outside a function") from None
                raise
            exec(code, vars(main))

    def _skip(self, file: str, lines: list[str], indices: range) -> None:
        self.skipped.append(SourceLocation(file, indices[0] + 1))
        starts = [index for index in indices if _MAY_TRAIN.search(lines[index]) and "pip " not in lines[index]]
        self.programs += [SourceLocation(file, index + 1) for index in starts]

    def _python_of(self, file: str, lines: list[str]) -> str:
        """Replace the lines that only IPython can run. All others keep their number."""
        first = next((index for index, line in enumerate(lines) if line.strip()), None)
        if first is not None and lines[first].startswith("%%"):
            if written := re.fullmatch(r"%%writefile\s+([^-\s]\S*)\s*", lines[first]):
                text = "".join(f"{line}\n" for line in lines[first + 1 :])
                return f"__import__('pathlib').Path({written[1]!r}).write_text({text!r})"
            if not _AROUND_A_CELL.match(lines[first]):
                self._skip(file, lines, range(first, len(lines)))
                return ""
            lines[first] = ""
        for index in range(len(lines)):
            found = _IPYTHON_LINE.fullmatch(lines[index])
            if found is None or not _ends_a_statement(lines[:index]):
                continue
            indent, target, magic = found.groups("")
            last = index
            while lines[last].endswith("\\") and last + 1 < len(lines):
                last += 1
            if (statement := _statement_for(magic)) is None:
                self._skip(file, lines, range(index, last + 1))
                statement = "[]"
            lines[index : last + 1] = [indent + target + statement] + [""] * (last - index)
        return "\n".join(lines)


def _code_cells(path: str) -> dict[int, str]:
    """Return the source of each code cell by its number, which counts all cells from 1."""
    try:
        cells: list[Any] = json.loads(Path(path).read_bytes())["cells"]
        return {number: "".join(cell["source"]) for number, cell in enumerate(cells, 1) if cell["cell_type"] == "code"}
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise TargetError(f"{path} is not a notebook of format 4: {type(error).__name__}: {error}") from None


def _ends_a_statement(lines: list[str]) -> bool:
    """Whether the next line begins a statement. A `%` in a string or in brackets is no magic."""
    try:
        list(tokenize.generate_tokens(io.StringIO("".join(f"{line}\n" for line in lines)).readline))
    except (tokenize.TokenError, SyntaxError):
        return False
    return True


def _statement_for(magic: str) -> str | None:
    """Return Python code for the magics that decide what later cells do."""
    if timed := _AROUND_A_STATEMENT.fullmatch(magic):
        return timed[1]
    if variable := re.fullmatch(r"%(?:set_)?env\s+(\w+)[=\s]\s*([^${]*)", magic):
        return f"__import__('os').environ[{variable[1]!r}] = {variable[2].strip()!r}"
    if (folder := re.fullmatch(r"%cd\s+([^${]*)", magic)) is not None:
        # IPython goes on where the folder is missing, as one of Colab's is here.
        return f"(lambda os, to: os.path.isdir(to) and os.chdir(to))(__import__('os'), {folder[1].strip()!r})"
    return None
