"""Printing a command's result or its error, and the exit status that goes with it."""

from __future__ import annotations

import atexit
import gc
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from functools import partial, wraps
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from ..graph.io.outputs import FileFormat, reserving
from ..runtime import log
from ..runtime.errors import FailsAtSizesError, FormatError, RunError, SizeError, UnsupportedOpError
from ..runtime.progress import reporting_to
from ..symbolic import SpecError, UndecidedError
from ..symbolic.limits import limits
from ..workloads.model import TargetError
from .help import SectionedCommand
from .options import Command, named_numbers
from .streams import abandon, escape_what_cannot_be_encoded, is_standard_output, tell

if TYPE_CHECKING:
    from ..report.diagnostics import Diagnostic, Severity

FINE, FAULT, WRONG_CALL, UNDECIDED = range(4)
_WORST_FIRST = (WRONG_CALL, FAULT, UNDECIDED, FINE)
_OBJECTS_BETWEEN_COLLECTIONS = 500_000
STATUS_OF_VERDICT = {"ok": FINE, "fault": FAULT, "undecided": UNDECIDED}
_SEVERITIES: dict[int, Severity] = {FINE: "note", FAULT: "error", WRONG_CALL: "error", UNDECIDED: "warning"}


@dataclass(frozen=True)
class Outcome:
    """A result as text and as JSON data. Only the form that is asked for is worked out."""

    text: Callable[[], str]
    data: Callable[[], object]
    status: int = FINE
    # The file that the command wrote.
    written: str | None = None
    # Its text goes to standard error.
    is_error: bool = False
    # The exception that it stands for.
    error: Exception | None = None
    # Its findings with their places. Without them, the start of the text is the only one.
    diagnostics: Callable[[], list[Diagnostic]] | None = None


class Answer(NamedTuple):
    """An outcome in the form that was asked for: text, JSON data, or diagnostics."""

    shown: Any
    status: int
    written: str | None = None
    is_error: bool = False


class Commands(click.Group):
    """A group of commands that exits with a message where its output, help included, cannot be written."""

    command_class = SectionedCommand

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # The process is short and its objects live to the end. With the usual settings, the cycle collector would take
        # a fifth of the time to scan PyTorch's and transformers' again and again, and once more on the way out.
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
        atexit.register(gc.freeze)
        return super().__call__(*args, **kwargs)

    def main(self, *args: Any, **kwargs: Any) -> Any:
        escape_what_cannot_be_encoded()
        try:
            return super().main(*args, **kwargs)
        except OSError as error:
            abandon(sys.stdout)
            tell(f"error: cannot write the output: {error.strerror or error}")
            sys.exit(WRONG_CALL)


def worst_status(statuses: Iterable[int]) -> int:
    """Return the exit status of a command that has given several answers."""
    return min(statuses, key=_WORST_FIRST.index)


def outcome_of(error: Exception) -> Outcome:
    """An error as a message and an exit status."""
    from ..analysis.check.verdict import Finding

    kind = type(error)
    if isinstance(error, UndecidedError | UnsupportedOpError | MemoryError):
        status, message = UNDECIDED, f"undecided: {error}"
    elif isinstance(error, FailsAtSizesError):
        # The status tells it from a wrong size, and JSON names the public class.
        status, message, kind = FAULT, f"error: {error}", SizeError
    elif isinstance(error, SpecError | TargetError | FormatError | SizeError | RunError | ModuleNotFoundError):
        status, message = WRONG_CALL, f"error: {error}"
    else:
        status, message = FAULT, str(Finding(error, {}))
    data = {"ok": False, "error": message, "type": kind.__name__}
    return Outcome(lambda: message, lambda: data, status, is_error=True, error=error)


def answer_of(function: Callable[..., Outcome], form: str, /, limit: Sequence[str] = (), **options: Any) -> Answer:
    """Do a command's work within the limits. An error becomes an answer too."""
    # What the model prints must not mix with the result.
    with redirect_stdout(sys.stderr):
        try:
            log.require_valid_request()
            with limits(**named_numbers(limit, "--limit")):
                return _in_form(function(**options), form)
        except Exception as error:
            return _in_form(outcome_of(error), form)


def _in_form(outcome: Outcome, form: str) -> Answer:
    if form == "text":
        return Answer(outcome.text(), outcome.status, outcome.written, outcome.is_error)
    if form == "json":
        return Answer(outcome.data(), outcome.status, outcome.written)
    from ..report.diagnostics import diagnostic_of, place_of_error

    if outcome.diagnostics is not None:
        return Answer(outcome.diagnostics(), outcome.status, outcome.written)
    place = None if outcome.error is None else place_of_error(outcome.error)
    return Answer([diagnostic_of(_SEVERITIES[outcome.status], outcome.text(), place)], outcome.status, outcome.written)


def print_answer(answer: Answer, form: str, target: str = "") -> None:
    """Print to standard output, unless the answer is an error's text or a file was written there."""
    if form in ("text", "json"):
        printed = str(answer.shown) if form == "text" else json.dumps(answer.shown, indent=2, default=str)
    else:
        from ..report.diagnostics import editor_line, github_line

        line_of = editor_line if form == "line" else github_line
        printed = "\n".join(line_of(diagnostic, target) for diagnostic in answer.shown)
    (tell if answer.is_error or is_standard_output(answer.written) else _print)(printed)


json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
limit_option = click.option("--limit", multiple=True, metavar="NAME=N", help="Raise a limit, such as paths=256.")


def prints_outcome(function: Callable[..., Outcome]) -> Command:
    """Adds `--json` and `--limit`, and turns errors into messages."""

    @json_option
    @limit_option
    @wraps(function)
    def invoke(as_json: bool, **options: Any) -> None:
        form = "json" if as_json else "text"
        answer = answer_of(function, form, **options)
        print_answer(answer, form)
        sys.exit(answer.status)

    return invoke


def watchable(invoke: Command) -> Command:
    """Adds `--watch` to a command that prints its answer and exits."""

    @click.option("--watch", "is_watched", is_flag=True, help="Answer again whenever a file of the model is saved.")
    @wraps(invoke)
    def invoke_or_watch(is_watched: bool, **options: Any) -> None:
        if is_watched:
            from .watching import watch

            watch(partial(invoke, **options), options["target"])
        else:
            invoke(**options)

    return invoke_or_watch


def writes(option: str, file_format: FileFormat) -> Callable[[Command], Command]:
    """Check the file that an option names before the command does any work, and keep it from being an input."""

    def decorate(function: Command) -> Command:
        @wraps(function)
        def invoke(**options: Any) -> Any:
            with reserving(options[option], file_format.require_replaceable):
                return function(**options)

        return invoke

    return decorate


def _print(text: str) -> None:
    try:
        click.echo(text)
    except BrokenPipeError:
        # A reader such as `head` has seen enough. The status still gives the verdict.
        abandon(sys.stdout)


@contextmanager
def progress_line() -> Iterator[Callable[[str], None]]:
    """Show a spinner on a terminal that gets no debug messages. Yields the function that sets its text."""
    if sys.stderr is None or not sys.stderr.isatty() or log.is_requested():
        yield lambda text: None
        return
    from rich.console import Console
    from rich.text import Text

    # What the model prints goes through this console too, and must come out as it is.
    console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
    with console.status("starting") as status:

        def say(text: str) -> None:
            status.update(Text(text))

        with reporting_to(say):
            yield say
