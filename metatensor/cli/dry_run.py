"""The command `dry-run`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from ..dry_run.answers import ScriptAnswer, Search
from ..dry_run.request import ScriptRequest
from ..graph.io.outputs import HTML_PAGE, MEMORY_SNAPSHOT, FileFormat, replacing, require_not_output
from ..symbolic import SpecError, UndecidedError
from ..symbolic.limits import current_limits
from .options import complete_card, expandable_segments_option, named_numbers, snapshot_option, verbose_option
from .outcomes import Outcome, prints_outcome, worst_status, writes
from .script_answers import Forms, answer_of_error, render
from .streams import standard_output_among, tell

if TYPE_CHECKING:
    from ..core.cards import Card

# A script also imports libraries and prepares its data, which a trace does not.
_SECONDS = 300.0


@click.command("dry-run", context_settings={"allow_interspersed_args": False})
@prints_outcome
@click.option(
    "--gpu",
    metavar="CARD[,CARD...]",
    shell_complete=complete_card,
    help="The card that the script sees and must fit, or several to compare.",
)
@click.option("--device", type=click.Choice(["cuda", "cpu"]), default="cuda", help="cpu is a machine without a GPU.")
@click.option("--budget", metavar="BYTES", help="The bytes that live tensors may take, such as 24GiB.")
@click.option("--fit", is_flag=True, help="Find the largest value for the script's argument that is written as {}.")
@click.option("--steps", type=click.IntRange(1), help="Run this many optimizer steps, skip none, and stop.")
@click.option("--world-size", type=click.IntRange(1), help="Run this many ranks, as torchrun would.")
@expandable_segments_option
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
    """Find the memory or the fault of an unmodified training script.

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
    cards = [current_card()] if gpu is None else [find_card(name.strip()) for name in gpu.split(",")]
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
        limits=current_limits() if has_own_seconds else current_limits()._replace(seconds=_SECONDS),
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
    return _outcome(answer, written=standard_output_among([page, snapshot]))


def _html_of(answer: ScriptAnswer) -> bytes | None:
    if answer.page is None:
        return None
    from ..report.html import run_page
    from ..report.scripts import with_unseen

    return run_page(with_unseen(answer.headline, answer.unseen), *answer.page).encode(errors="replace")


def _outcome(answer: ScriptAnswer, written: str | None = None) -> Outcome:
    return Outcome(lambda: str(answer.shown), lambda: answer.shown, answer.status, written, answer.is_error)


def _run(request: ScriptRequest, forms: Forms) -> tuple[ScriptAnswer, int | None]:
    """Return the answer, and with `--fit` the largest value that fits."""
    from ..dry_run.process import launch

    found = launch.dry_run(request, partial(render, forms))
    if isinstance(found, Search):
        return _of_search(found, forms.as_json), found.largest
    return _with_ranks(found, forms.as_json), None


def _write(path: str | None, file_format: FileFormat, contents: bytes | None, why_not: str) -> None:
    if path is None:
        return
    if contents is None:
        tell(f"{path} was not written: {why_not}")
    else:
        with replacing(path, file_format) as file:
            file.write(contents)


def _compare(request: ScriptRequest, cards: Sequence[Card], forms: Forms) -> Outcome:
    """Run the script once for each card, since it may choose its dtype, kernels or batch by what it sees."""
    from ..report.cards import CardRun, cards_data, cards_text

    runs: dict[str, CardRun] = {}
    for name, card in {card.name: card for card in cards}.items():
        tell(f"dry-run: on {name}")
        try:
            runs[name] = CardRun(*_run(replace(request, card=card), forms))
        except UndecidedError as error:
            runs[name] = CardRun(answer_of_error(forms.as_json, error), None)
    status = worst_status(run.answer.status for run in runs.values())
    return Outcome(lambda: cards_text(runs), lambda: cards_data(runs), status)


def _with_ranks(answer: ScriptAnswer, as_json: bool) -> ScriptAnswer:
    if answer.ranks is None:
        return answer
    from ..report import scripts

    ranks, page = answer.ranks, answer.page
    if page is not None:
        page = page._replace(report=scripts.ranks_text(answer, page.report))
    shown: Any = answer.shown
    shown = scripts.ranks_data(ranks, shown) if as_json else scripts.ranks_text(answer, shown)
    if answer.is_error:
        return replace(answer, shown=shown, page=page, headline=scripts.ranks_text(answer, answer.headline))
    return replace(answer, shown=shown, page=page, unseen=[*answer.unseen, *ranks.open_questions])


def _of_search(search: Search, as_json: bool) -> ScriptAnswer:
    from ..report import scripts

    answer = _with_ranks(search.answers[search.shown], as_json)
    shown: Any = answer.shown
    return replace(answer, shown=(scripts.search_data if as_json else scripts.search_text)(search, shown))
