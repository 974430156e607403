"""The command `dry-run`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from ..dry_run.request import Answer, ScriptRequest, Search
from ..graph.io.outputs import HTML_PAGE, MEMORY_SNAPSHOT, FileFormat, replacing, require_not_output
from ..symbolic import SpecError, UndecidedError
from ..symbolic.limits import current_limits
from .options import complete_card, named_numbers, snapshot_option, verbose_option
from .outcomes import FAULT, FINE, UNDECIDED, WRONG_CALL, Outcome, outcome_of, prints_outcome, writes
from .streams import is_standard_output, tell

if TYPE_CHECKING:
    from ..core.cards import Card
    from ..dry_run.findings.result import ScriptResult

# A script also imports libraries and prepares its data, which a trace does not.
_SECONDS = 300.0
# The status with which argparse, click and the like refuse a script's arguments.
_USAGE_ERROR = 2


class Forms(NamedTuple):
    """The forms in which the user wants the answer."""

    as_json: bool
    page: bool = False
    snapshot: bool = False
    verbose: bool = False


@click.command("dry-run", context_settings={"allow_interspersed_args": False})
@prints_outcome
@click.option(
    "--gpu",
    metavar="CARD[,CARD...]",
    shell_complete=complete_card,
    help="The card that the script sees and must fit, or several to compare.",
)
@click.option("--device", type=click.Choice(["cuda", "cpu"]), default="cuda", help="cpu is a machine without a GPU.")
@click.option("--budget", help="The bytes that live tensors may take, such as 24GiB.")
@click.option("--fit", is_flag=True, help="Find the largest value for the script's argument that is written as {}.")
@click.option("--steps", type=click.IntRange(1), help="Run this many optimizer steps, skip none, and stop.")
@click.option("--world-size", type=click.IntRange(1), help="Run this many ranks, as torchrun would.")
@click.option("--expandable-segments", is_flag=True, help="Model that setting of the CUDA allocator.")
@click.option("--unguarded", is_flag=True, help="Run without the system's guard of files and the network.")
@click.option("--html", "page", type=click.Path(dir_okay=False), help="Write a self-contained report.")
@snapshot_option
@verbose_option
@click.option("-m", "is_module", is_flag=True, help="COMMAND begins with the name of a module.")
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
@writes("page", HTML_PAGE)
@writes("snapshot", MEMORY_SNAPSHOT)
def dry_run(
    gpu: str | None,
    device: str,
    budget: str | None,
    page: str | None,
    snapshot: str | None,
    verbose: bool,
    command: Sequence[str],
    **options: Any,
) -> Outcome:
    """Run an unmodified training script with fake weights, and give its memory or its fault.

    COMMAND is what you would type: train.py, python -m ..., torchrun ..., accelerate launch ..., deepspeed ..., an
    installed command or a notebook. Its code does run, but changes no file and sends only requests that read.
    """
    from ..analysis.memory.budgets import parse_budget
    from ..dry_run.commands.parsing import with_command, with_python_arguments
    from ..hardware.cards import current_card, find_card

    if budget is not None and gpu is not None:
        raise SpecError("choose either --budget or --gpu")
    if gpu is not None and device == "cpu":
        raise SpecError("--gpu runs the script on cuda, so it does not go with --device cpu")
    if snapshot is not None and device == "cpu":
        raise SpecError("--snapshot shows CUDA's allocator, so it does not go with --device cpu")
    given, cards = (
        current_limits(),
        [current_card()] if gpu is None else [find_card(name.strip()) for name in gpu.split(",")],
    )
    if len(cards) > 1 and (page is not None or snapshot is not None):
        raise SpecError("--html and --snapshot are for one card")
    common = click.get_current_context().params
    has_own_seconds = "seconds" in named_numbers(common["limit"], "--limit")
    request = ScriptRequest(
        script="",
        arguments=(),
        card=cards[0] if device == "cuda" else None,
        must_fit_card=gpu is not None,
        budget=None if budget is None else parse_budget(budget),
        limits=given if has_own_seconds else given._replace(seconds=_SECONDS),
        **options,
    )
    request = with_python_arguments(request, ["-m", *command]) if request.is_module else with_command(request, command)
    for word in command:
        for path in filter(os.path.isfile, {word, word.partition("=")[2]}):
            require_not_output(path)
    forms = Forms(common["as_json"], page is not None, snapshot is not None, verbose)
    if len(cards) > 1:
        return _compare(request, cards, forms)
    answer, _ = _run(request, forms)
    _write(page, HTML_PAGE, _html_of(answer), "the run ended before there were figures")
    _write(snapshot, MEMORY_SNAPSHOT, answer.snapshot, "the run put nothing on the GPU")
    return _outcome(answer, written=snapshot if is_standard_output(snapshot) else page)


def _html_of(answer: Answer) -> bytes | None:
    if answer.page is None:
        return None
    from ..report.html import run_page

    return run_page(*answer.page).encode(errors="replace")


def _outcome(answer: Answer, written: str | None = None) -> Outcome:
    return Outcome(lambda: str(answer.shown), lambda: answer.shown, answer.status, written, answer.is_error)


def _run(request: ScriptRequest, forms: Forms) -> tuple[Answer, int | None]:
    """Return the answer, and with `--fit` the largest value that fits."""
    from ..dry_run.process import launch

    found = launch.dry_run(request, partial(render, forms))
    if isinstance(found, Search):
        return _of_search(found, forms.as_json), found.largest
    return _with_ranks(found, forms.as_json), None


def _write(path: str | None, file_format: FileFormat, contents: bytes | None, why_not: str) -> None:
    if path is not None and contents is None:
        tell(f"{path} was not written: {why_not}")
    if path is not None and contents is not None:
        with replacing(path, file_format) as file:
            file.write(contents)


def _compare(request: ScriptRequest, cards: Sequence[Card], forms: Forms) -> Outcome:
    """The script runs once for each card, since it may choose its dtype, kernels or batch by what it sees."""
    from ..report.cards import CardRun, cards_data, cards_text

    runs: dict[str, CardRun] = {}
    for name, card in {card.name: card for card in cards}.items():
        tell(f"dry-run: on {name}")
        try:
            runs[name] = CardRun(*_run(replace(request, card=card), forms))
        except UndecidedError as error:
            runs[name] = CardRun(_of_error(forms.as_json, error), None)
    statuses = {run.answer.status for run in runs.values()}
    status = next(status for status in (WRONG_CALL, FAULT, UNDECIDED, FINE) if status in statuses)
    return Outcome(lambda: cards_text(runs), lambda: cards_data(runs), status)


def _with_ranks(answer: Answer, as_json: bool) -> Answer:
    if answer.ranks is None:
        return answer
    from ..report import scripts

    ranks, page = answer.ranks, answer.page
    if page is not None:
        page = page._replace(report=scripts.ranks_text(ranks, page.report, answer.is_error))
    shown: Any = answer.shown
    shown = scripts.ranks_data(ranks, shown) if as_json else scripts.ranks_text(ranks, shown, answer.is_error)
    return replace(answer, shown=shown, page=page)


def _of_search(search: Search, as_json: bool) -> Answer:
    from ..report import scripts

    answer = _with_ranks(search.answers[search.shown], as_json)
    shown: Any = answer.shown
    return replace(answer, shown=(scripts.search_data if as_json else scripts.search_text)(search, shown))


def render(forms: Forms, result: ScriptResult | Exception) -> Answer:
    """A run's report and exit status. This is called in the script's process."""
    from ..tracing.blame import internal_errors_as_ours

    as_json = forms.as_json
    try:
        with internal_errors_as_ours():
            if isinstance(result, ModuleNotFoundError):
                return _of_error(as_json, result)
            if isinstance(result, Exception):
                raise result
            return _with_files(_of_result(as_json, result, forms.verbose), result, forms)
    except Exception as error:
        return _of_error(as_json, error)


def _with_files(answer: Answer, result: ScriptResult, forms: Forms) -> Answer:
    from ..analysis.memory.snapshots import snapshot_of
    from ..report.scripts import script_page

    if result.measured is None:
        return answer
    at = result.measured.at
    if forms.page:
        report = _of_result(False, result, verbose=True)
        answer = replace(answer, page=script_page(result, str(report.shown)))
    if forms.snapshot and at.overheads:
        answer = replace(answer, snapshot=snapshot_of(at, result.expandable_segments))
    return replace(answer, seconds=at.seconds if result.steps and result.error is None else None)


def _of_error(as_json: bool, error: Exception) -> Answer:
    outcome = outcome_of(error)
    return Answer(outcome.data() if as_json else outcome.text(), outcome.status, is_error=True)


def _of_result(as_json: bool, result: ScriptResult, verbose: bool) -> Answer:
    from ..dry_run.findings.faults import ScriptExitError
    from ..dry_run.findings.result import Ending
    from ..report import scripts

    demand = None if result.measured is None else result.measured.demand
    if isinstance(result.error, UndecidedError) and demand is not None and not demand.fits:
        # A real run would not have got that far.
        result = replace(result, error=None, warnings=[f"What follows is undecided: {result.error}", *result.warnings])
    if result.error is not None:
        failed = _of_error(as_json, result.error)
        shown: Any = failed.shown
        is_wrong_call = isinstance(result.error, ScriptExitError) and result.error.code == _USAGE_ERROR
        # Libraries raise it for a package that this machine lacks, which is no fault of the script.
        is_wrong_call |= isinstance(result.error, ImportError) and result.error.name is None
        shown = (scripts.failure_data if as_json else scripts.failure_text)(result, shown)
        return replace(failed, shown=shown, status=WRONG_CALL if is_wrong_call else failed.status)
    shown = scripts.script_data(result) if as_json else scripts.script_text(result, verbose)
    if demand is not None and not demand.fits:
        return Answer(shown, FAULT, demand=demand)
    return (
        Answer(shown, UNDECIDED, is_cut_off=True)
        if result.ending is Ending.LIMIT
        else Answer(shown, FINE, demand=demand)
    )
