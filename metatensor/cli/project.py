"""Reading the entries of `[tool.metatensor]` in a project's pyproject.toml. Their keys are the flags' names."""

from __future__ import annotations

import difflib
import re
import tomllib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import click

from ..runtime.locations import SourceLocation
from ..symbolic import SpecError

_COMMANDS = ("check", "memory")
# They say how to run and print all entries.
_ONLY_FLAGS = ("json", "format", "watch", "help")


def find_project() -> Path:
    """The pyproject.toml of the working folder, or else of the nearest folder above it."""
    for folder in Path.cwd(), *Path.cwd().parents:
        if (folder / "pyproject.toml").is_file():
            return folder / "pyproject.toml"
    raise SpecError("name a TARGET, such as net.py:Net; there is no pyproject.toml with entries to run in its place")


def read_entries(path: Path, command: click.Command) -> list[dict[str, Any]]:
    """The options of each of the command's entries, as its flags would give them."""
    try:
        tools = tomllib.loads(path.read_text("utf-8-sig")).get("tool", {})
    except (OSError, ValueError, RecursionError) as error:
        raise SpecError(f"cannot read {path}: {error}") from error
    settings = tools.get("metatensor", {}) if isinstance(tools, dict) else {}
    header = f"[[tool.metatensor.{command.name}]]"
    if not isinstance(settings, dict):
        raise SpecError(f"{path}: tool.metatensor must be a table; start each entry with {header}")
    for key in settings:
        _require_known(key, _COMMANDS, f"{path}: [tool.metatensor]")
    tables = settings.get(command.name, [])
    tables = [tables] if isinstance(tables, dict) else tables
    if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
        raise SpecError(f"{path}: start each entry of {command.name} with {header}")
    if not tables:
        raise SpecError(f"name a TARGET, such as net.py:Net, or add an entry {header} to {path}")
    return [_options(table, command, f"{path}: entry {number} of {header}") for number, table in enumerate(tables, 1)]


def place_in(project: Path | None, error: SpecError) -> SourceLocation | None:
    """The line of the file that TOML's parser names in an error, or else its first."""
    line = re.search(r"\(at line (\d+),", str(error.__cause__))
    return None if project is None else SourceLocation(str(project), int(line[1]) if line else 1)


def _require_known(key: str, known: Collection[str], label: str) -> None:
    if key not in known:
        close = difflib.get_close_matches(key, known, 1)
        advice = f"did you mean {close[0]!r}?" if close else f"its keys are {', '.join(known)}"
        raise SpecError(f"{label} has the unknown key {key!r}; {advice}")


def _options(table: Mapping[str, Any], command: click.Command, label: str) -> dict[str, Any]:
    parameters = {max(parameter.opts, key=len).lstrip("-"): parameter for parameter in command.params}
    known = [key for key in parameters if key not in _ONLY_FLAGS]
    defaults = {}
    for written, value in table.items():
        key = written.replace("_", "-")
        if key in _ONLY_FLAGS:
            raise SpecError(f"{label} has the key {key!r}, which is for all entries; give --{key} on the command line")
        _require_known(key, known, label)
        defaults[str(parameters[key].name)] = _as_typed(value, parameters[key], f"{label}: {written}")
    if "target" not in defaults:
        raise SpecError(f'{label} needs a target, such as target = "net.py:Net"')
    try:
        return command.make_context(command.name, [], default_map=defaults).params
    except click.UsageError as error:
        raise SpecError(f"{label}: {error.format_message()}") from error


def _as_typed(value: object, parameter: click.Parameter, label: str) -> object:
    """A value as the text that would follow its flag, so that the flag's own type judges it."""
    if getattr(parameter, "is_bool_flag", False):
        if not isinstance(value, bool):
            raise SpecError(f"{label} must be true or false, without quotes")
        return value
    if isinstance(value, bool) and isinstance(bare := getattr(parameter, "flag_value", None), str):
        return bare if value else None
    if not parameter.multiple:
        return _text(value, label)
    if isinstance(value, dict):
        return [f"{name}={item}" for name, item in value.items()]
    return [_text(item, label) for item in (value if isinstance(value, list) else [value])]


def _text(value: object, label: str) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise SpecError(f"{label} must be text or a number, not {value!r}")
    return str(value)
