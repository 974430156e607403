"""The command `memory`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from ..graph.io.outputs import HTML_PAGE, MEMORY_SNAPSHOT, replacing
from ..symbolic import SpecError
from .entries import prints_outcomes
from .help import SectionedCommand
from .options import (
    expandable_segments_option,
    named_numbers,
    no_cache_option,
    request_options,
    set_option,
    snapshot_option,
    target_argument,
    verbose_option,
)
from .outcomes import FAULT, FINE, Outcome, progress_line, watchable, writes
from .streams import standard_output_among

if TYPE_CHECKING:
    from ..api.breakdown import Breakdown
    from ..api.memory import Fit, Memory
    from ..report.text import View

# PyTorch's allocator and overheads are not those of an ONNX runtime, so only its live tensors count against a card.
_NOT_COUNTED_FOR_ONNX = "the runtime's GPU context, arena and scratch"


class _Files(NamedTuple):
    """The paths of `--html` and `--snapshot`."""

    page: str | None
    snapshot: str | None


@click.command(cls=SectionedCommand)
@watchable
@prints_outcomes
@target_argument(required=False)
@request_options
@set_option
@click.option("--fit", metavar="NAME", help="Find the largest value of this size that fits.")
@click.option("--budget", metavar="BYTES", help="The bytes that live tensors may take, such as 24GiB.")
@expandable_segments_option
@click.option("--html", "page", type=click.Path(dir_okay=False), help="Write a self-contained report.")
@snapshot_option
@verbose_option
@click.option(
    "--measure/--no-measure",
    default=None,
    help="Run each distinct call on this machine, for its real scratch and time; or none. "
    "By default, those run whose scratch could move a CPU peak by more than 2%.",
)
@click.option(
    "--measure-cap", metavar="BYTES", help="Do not run a call whose tensors take more than this; 2GiB by default."
)
@no_cache_option
@writes("page", HTML_PAGE)
@writes("snapshot", MEMORY_SNAPSHOT)
def memory(
    settings: Sequence[str],
    fit: str | None,
    budget: str | None,
    expandable_segments: bool,
    page: str | None,
    snapshot: str | None,
    verbose: bool,
    measure: bool | None,
    measure_cap: str | None,
    no_cache: bool,
    **request: Any,
) -> Outcome:
    """Give the peak memory, or the largest size that fits.

    Without --set, the peak is a formula. With --gpu, the card must hold the allocator's segments and the overheads too.
    Without a target, size each [[tool.metatensor.memory]] of pyproject.toml.
    """
    from ..api.measuring import measured_fit
    from ..api.memory import breakdown_if_settled, capacity_of
    from ..api.program import is_onnx
    from ..report.text import View
    from ..workloads.request import Request

    gpu, varied, files = request["gpu"], fit or None, _Files(page, snapshot)
    view = View(expandable_segments, verbose)
    if budget is not None and gpu is not None:
        raise SpecError("choose either --budget or --gpu")
    has_limit = budget is not None or gpu is not None
    if varied and not has_limit:
        raise SpecError("--fit needs --budget or --gpu")
    # A typing mistake shows at once, not after a long trace.
    capacity = capacity_of(budget, gpu) if has_limit else None
    if gpu is not None and is_onnx(request["target"]):
        budget, gpu, request = str(capacity), None, request | {"gpu": None}
        view = view._replace(not_counted=_NOT_COUNTED_FOR_ONNX)
    sizes = named_numbers(settings, "--set")
    with progress_line() as say:
        measured = _measuring(measure, measure_cap, say)
        found = Request(**request).estimate_memory(say, use_cache=not no_cache)
        say(f"looking for the largest {varied}" if varied else "adding up")
        if has_limit:
            result = found.fit(sizes, budget=budget, gpu=gpu, vary=varied, expandable_segments=expandable_segments)
            if measured is not None:
                result = measured_fit(found, result, varied, measured, expandable_segments)
            return _fit_outcome(found, result, varied, view, files)
        at = found.at(**sizes) if page or snapshot or measure else breakdown_if_settled(found, sizes)
        if at is not None and measured is not None:
            at = measured(at)
        return _peak_outcome(found, at, sizes, view, files)


def _fit_outcome(memory: Memory, fit: Fit, varied: str | None, view: View, files: _Files) -> Outcome:
    """Write the files, and answer whether the model fits its card or budget."""
    from ..analysis.memory.remedies import remedies
    from ..report import data, text
    from ..report.advice import advice_data

    at, is_expandable = fit.at, view.expandable_segments
    advice = None if fit.fits else remedies(at, (), fit.gpu is not None and not is_expandable)
    room = fit.capacity - (at.total(is_expandable) - at.peak if fit.gpu else 0)
    answer = text.fit_lines(memory, fit, varied, view, advice)
    _write_files(files, memory, at, is_expandable, varied=varied, budget=room, answer=answer)
    not_counted = {"not_counted": view.not_counted} if view.not_counted else {}
    return Outcome(
        lambda: text.with_detail(answer, memory, at, view),
        lambda: (
            data.memory_data(memory, at, is_expandable) | data.fit_data(fit, varied) | advice_data(advice) | not_counted
        ),
        FINE if fit.fits else FAULT,
        written=standard_output_among(files),
    )


def _peak_outcome(memory: Memory, at: Breakdown | None, sizes: dict[str, int], view: View, files: _Files) -> Outcome:
    """Write the files, and answer with the peak. Without a breakdown, the answer is its formula."""
    from ..report import data, text

    if at is not None and any(files):
        _write_files(files, memory, at, view.expandable_segments, answer=text.peak_lines(memory, at, view))
    return Outcome(
        lambda: text.memory_text(memory, at, sizes, view),
        lambda: data.memory_data(memory, at, view.expandable_segments),
        written=standard_output_among(files),
    )


def _write_files(files: _Files, memory: Memory, at: Breakdown, expandable_segments: bool, **chart: Any) -> None:
    if files.snapshot is not None:
        from ..analysis.memory.snapshots import snapshot_of

        with replacing(files.snapshot, MEMORY_SNAPSHOT) as file:
            file.write(snapshot_of(at, expandable_segments))
    if files.page is not None:
        from ..report import html

        with replacing(files.page, HTML_PAGE) as file:
            file.write(html.memory_page(memory, at, **chart).encode())


def _measuring(
    measure: bool | None, cap: str | None, say: Callable[[str], None]
) -> Callable[[Breakdown], Breakdown] | None:
    """Return the function that measures a breakdown, unless that is declined. A wrong cap raises at once."""
    from ..analysis.memory.budgets import parse_budget
    from ..analysis.memory.measured import DEFAULT_CAP
    from ..api.breakdown import measured_where_in_doubt

    if measure is False:
        if cap is not None:
            raise SpecError("--measure-cap does not go with --no-measure")
        return None
    try:
        nbytes = parse_budget(DEFAULT_CAP if cap is None else cap)
    except SpecError as error:
        raise SpecError(f"--measure-cap: {error}") from None

    def progress(done: int, total: int) -> None:
        say(f"measuring call {done + 1} of {total}")

    if measure:
        return lambda at: at.measured(nbytes, progress)
    return lambda at: measured_where_in_doubt(at, nbytes, progress)
