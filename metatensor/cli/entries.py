"""Running a command for its target, or else for each of its entries in pyproject.toml, in any `--format`."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import chdir, contextmanager
from functools import partial, wraps
from pathlib import Path
from types import ModuleType
from typing import Any

import click
from click.core import ParameterSource

from ..runtime.locations import Origin, SourceLocation, origin_of
from ..symbolic import SpecError
from .options import Command
from .outcomes import (
    FINE,
    Answer,
    Outcome,
    answer_of,
    json_option,
    limit_option,
    outcome_of,
    print_answer,
    worst_status,
)

_LIMITS = {"gpu", "budget"}


def prints_outcomes(function: Callable[..., Outcome]) -> Command:
    """As `prints_outcome`, with `--format`, for a command whose target may be left out."""

    @json_option
    @click.option(
        "--format",
        "form",
        type=click.Choice(["text", "line", "github"]),
        default="text",
        help="line: file:line: findings for editors. github: annotations for a pull request.",
    )
    @limit_option
    @wraps(function)
    def invoke(as_json: bool, form: str, **options: Any) -> None:
        if as_json and form != "text":
            raise click.UsageError("choose either --json or --format")
        form = "json" if as_json else form
        if options["target"] is None:
            sys.exit(_run_entries(function, form, options))
        answer = _answer(function, form, options)
        print_answer(answer, form, options["target"])
        sys.exit(answer.status)

    return invoke


def _answer(
    function: Callable[..., Outcome], form: str, options: Mapping[str, Any], project: Path | None = None
) -> Answer:
    answer = answer_of(function, form, **options)
    if form in ("text", "json"):
        return answer
    from ..report.diagnostics import definition_of, in_users_code

    home = definition_of(options["target"]) or (None if project is None else SourceLocation(str(project), 1))
    return answer._replace(shown=in_users_code(answer.shown, home))


def _run_entries(function: Callable[..., Outcome], form: str, options: Mapping[str, Any]) -> int:
    """Print each entry's answer, and return the worst status. Flags on the command line replace the entries' keys."""
    from .project import find_project, place_in, read_entries

    context = click.get_current_context()
    given = {name for name in options if context.get_parameter_source(name) is ParameterSource.COMMANDLINE}
    project = None
    try:
        project = find_project()
        with chdir(project.parent):
            entries = read_entries(project, context.command)
    except SpecError as error:
        answer = answer_of(partial(outcome_of, error), form)
        if form not in ("text", "json"):
            answer = answer._replace(
                shown=[finding._replace(place=place_in(project, error)) for finding in answer.shown]
            )
        print_answer(answer, form, "pyproject.toml")
        return answer.status
    answers, modules = [], _ModulesByFolder()
    for entry in entries:
        target, chosen = entry["target"], _with_flags(entry, options, given)
        with chdir(project.parent), modules.of(Path(target.partition(":")[0]).parent, chosen["gpu"], chosen["device"]):
            answer = _answer(function, form, chosen, project)
        _reset_torch_defaults()
        answers.append(answer)
        if form == "text":
            gap = "\n" if len(answers) > 1 else ""
            answer = answer._replace(shown=f"{gap}== {context.command.name} {target}\n{answer.shown}")
        if form != "json":
            print_answer(answer, form, target)
    status = worst_status(answer.status for answer in answers)
    if form == "json":
        rows = [{"target": entry["target"], **answer.shown} for entry, answer in zip(entries, answers)]
        print_answer(Answer(rows, status), form)
    elif form == "text" and len(answers) > 1:
        passed = sum(answer.status == FINE for answer in answers)
        print_answer(Answer(f"\n{passed} of {len(answers)} entries passed", status), form)
    return status


def _with_flags(entry: Mapping[str, Any], options: Mapping[str, Any], given: set[str]) -> dict[str, Any]:
    """An entry's options, with the `given` flags in their place. A card and a budget replace each other."""
    replaced = given | _LIMITS if given & _LIMITS else given
    chosen = {name: (options if name in replaced else entry)[name] for name in options}
    if "settings" in given:
        # Of two values for one size, the later counts.
        chosen["settings"] = [*entry["settings"], *options["settings"]]
    return chosen


class _ModulesByFolder:
    """Keeps the user's modules apart by the folder of the target that imported them. Two may each have a utils.py.

    They are apart by the card and the device too, since a module may ask for those when it is imported.
    """

    def __init__(self) -> None:
        self._kept: dict[tuple[object, ...], dict[str, ModuleType]] = {}

    @contextmanager
    def of(self, folder: Path, *hardware: str | None) -> Iterator[None]:
        path, before, key = list(sys.path), set(sys.modules), (folder, *hardware)
        sys.modules.update(self._kept.get(key, {}))
        try:
            yield
        finally:
            # Another folder's module may have had the same name, and another origin.
            origin_of.cache_clear()
            added = [name for name in list(sys.modules) if name not in before and _is_users(name)]
            self._kept[key] = {name: sys.modules.pop(name) for name in added}
            sys.path[:] = path


def _is_users(name: str) -> bool:
    """Whether a module was imported from the user's files. One that compiled code has made has no spec."""
    return origin_of(name) is Origin.USER and getattr(sys.modules[name], "__spec__", None) is not None


def _reset_torch_defaults() -> None:
    """Undo what a target's file has set for all of PyTorch when it was imported."""
    if (torch := sys.modules.get("torch")) is not None:
        torch.set_default_dtype(torch.float32)
        torch.set_default_device(None)
        torch.set_grad_enabled(True)
        torch.set_float32_matmul_precision("highest")
        if torch.are_deterministic_algorithms_enabled():
            torch.use_deterministic_algorithms(False)
