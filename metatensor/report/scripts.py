"""The report of a dry run: `memory`'s, with what only a script has."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ..analysis.memory.budgets import show_bytes
from ..analysis.paths.explorer import error_location
from ..api.text import caveat_lines, table
from ..dry_run.answers import Ending, Page, RanksRun, ScriptAnswer, Search
from ..dry_run.request import PLACEHOLDER
from ..runtime.errors import OperatorError
from ..runtime.locations import SourceLocation, short_path
from .advice import advice_data, advice_lines
from .data import Data, fit_data, memory_data, place_data
from .html import run_figures
from .text import View, cost_lines, fit_lines, memory_text, with_detail

if TYPE_CHECKING:
    from ..dry_run.findings.models import Batch
    from ..dry_run.findings.result import Measured, ScriptResult
    from ..dry_run.isolation import Effects

_MOST_BATCHES, _MOST_EFFECTS, _MOST_CALLERS = 6, 6, 3
_UNITS_OF_TIME = (("days", 86400), ("h", 3600), ("min", 60))
_ENDINGS = {
    Ending.STEADY: "stopped in steady state",
    Ending.STEPS: "stopped as --steps says",
    Ending.FINISHED: "the script ended",
    Ending.LIMIT: "stopped at a limit",
    Ending.ERROR: "failed",
}


def _counted(count: int, noun: str, plural: str = "s") -> str:
    return f"{count:,} {noun}{'' if count == 1 else plural}"


def _progress_line(result: ScriptResult) -> str:
    done = f"{_counted(result.steps, 'optimizer step')} and {_counted(result.backward_passes, 'backward pass', 'es')}"
    if result.steps_of_run > result.steps:
        done = f"{_counted(result.steps_of_run, 'optimizer step')}, of which {result.steps:,} were run"
    trained = f"after {done}" if result.steps or result.backward_passes else "before any training"
    if result.ending is Ending.FINISHED and not result.backward_passes:
        trained = "without training"
    return f"{_ENDINGS[result.ending]} {trained}"


def _leak_warning(measured: Measured) -> list[str]:
    leak = measured.leak
    if leak is None:
        return []
    holder = f"`{leak.variable}` keeps" if leak.variable else "This line's tensors stay alive"
    if leak.variable:
        holder += " the autograd graph of every step" if leak.keeps_graph else " tensors of every step"
    growth = f"Memory grows by {show_bytes(leak.nbytes)} with each step"
    if not leak.nbytes:
        growth = "Memory grows with each step, on the host alone: backward has freed the tensors, so they add 0 bytes"
    if measured.full_at_step is not None:
        growth += f", and the {'card' if measured.at.overheads else 'budget'} is full at step {measured.full_at_step:,}"
    return [f"{growth}. {holder}:\n  {leak.place.with_source()}"]


def _warnings(result: ScriptResult) -> list[str]:
    leak = _leak_warning(result.measured) if result.measured else []
    return [*leak, *result.warnings, *_guard_warnings(result.effects)]


def _guard_warnings(effects: Effects) -> list[str]:
    if effects.enforced is None:
        return ["The run was unguarded: compiled code and other programs could change files and use the network."]
    if not effects.has_started_programs:
        return []
    warning = "The script started other programs, which had no network and could change no real file."
    if not effects.enforced.covers_unix_sockets:
        warning += " This system could not keep them from local services' Unix sockets, such as Docker's."
    return [warning]


def _batch_text(batch: Batch) -> str:
    tensors = [f"{name}: {layout}" if name else layout for name, layout in batch.tensors]
    return f"{batch.model}({', '.join(tensor.partition('@')[0] for tensor in tensors)})"


def _batch_lines(result: ScriptResult) -> list[str]:
    rows = [
        (_counted(count, "call"), "training" if batch.with_gradients else "no gradients", _batch_text(batch))
        for batch, count in result.batches.items()
    ]
    lines = ["batches that it saw:", *table(rows[:_MOST_BATCHES])] if rows else []
    if len(rows) > _MOST_BATCHES:
        lines.append(f"  and {len(rows) - _MOST_BATCHES} more shapes; --json lists them all")
    if result.short_batch is not None and result.steps and result.error is None:
        number, size, usual = result.short_batch
        lines.append(
            f"  Not seen: batch {number:,}, the epoch's last, has {size} and not {usual} rows. --steps goes on."
        )
    return lines


def _effect_lines(effects: Effects) -> list[str]:
    """What a real run would have done. Only a guard that was proved allows the claim that this one did not."""
    # Those in the working folder come first.
    files = sorted(((action, short_path(path)) for action, path in effects.files), key=lambda row: row[1][0] == "/")
    requests = list(dict.fromkeys(effects.requests))
    if effects.enforced is None:
        return _listing("Python's writes went to a private copy:", files) + _listing("Python did not send:", requests)
    return [
        *_listing("no file was changed; by now, a real run would:", files),
        *_listing("only requests that read were sent; these were not:", requests),
    ]


def _listing(heading: str, rows: Sequence[tuple[str, str]]) -> list[str]:
    if not rows:
        return []
    rest = Counter(kind for kind, _ in rows[_MOST_EFFECTS:])
    more = [f"  and {count} more ({kind}); --json lists them all" for kind, count in rest.items()]
    return [heading, *table(rows[:_MOST_EFFECTS]), *more]


def _is_cut_off(result: ScriptResult) -> bool:
    """Whether a limit leaves the answer open. What did not fit until then does not fit later either."""
    demand = None if result.measured is None else result.measured.demand
    return result.ending is Ending.LIMIT and (demand is None or demand.fits)


def _so_far(measured: Measured) -> str:
    if measured.demand is None:
        return "these figures end there"
    return f"until then it took {show_bytes(measured.demand.needed)} of {show_bytes(measured.demand.capacity)}"


def unseen_texts(result: ScriptResult) -> list[str]:
    return [f"{part.what} ({part.place.position})" if part.place.file else part.what for part in result.unseen]


def with_unseen(headline: str, unseen: Sequence[str]) -> str:
    """An answer with the first thing that was not seen beside it, and the number of the others."""
    others = f" and {len(unseen) - 1} more" if len(unseen) > 1 else ""
    return f"{headline}; not seen: {unseen[0]}{others}" if unseen else headline


def _phase_lines(measured: Measured) -> list[str]:
    return table(_phase_rows(measured)) if len(measured.phases) > 1 else []


def _phase_rows(measured: Measured) -> list[tuple[str, ...]]:
    has_card = any(phase.card_peak is not None for phase in measured.phases)
    rows = [("phase", *["card"] * has_card, "host", "peak at")]
    for phase in measured.phases:
        card = [] if phase.card_peak is None else [show_bytes(phase.card_peak)]
        rows.append((phase.name, *card, show_bytes(phase.host_peak), phase.place.position))
    return rows


def _training_seconds(result: ScriptResult) -> dict[str, float | None]:
    """The modelled time of an epoch's steps and of the run's. Each step counts as the first in steady state."""
    step = result.measured.at.seconds if result.measured and result.steps else None
    is_whole = result.ending is Ending.FINISHED
    counts = {"epoch": result.steps_per_epoch, "run": result.steps_of_run if is_whole else None}
    return {name: step * count if step and count else None for name, count in counts.items()}


def _time_lines(result: ScriptResult) -> list[str]:
    words, times = {"epoch": "an epoch", "run": "the run"}, _training_seconds(result)
    known = [f"{_duration(seconds)} for {words[name]}" for name, seconds in times.items() if seconds]
    return [f"training takes {' and '.join(known)}, modelled without loading and evaluation"] if known else []


def _duration(seconds: float) -> str:
    unit, length = next((pair for pair in _UNITS_OF_TIME if seconds >= 2 * pair[1]), ("s", 1))
    return f"{seconds / length:.3g} {unit}"


def script_text(result: ScriptResult, verbose: bool) -> tuple[str, str]:
    """Return the answer in one line, and the whole report, which starts with it."""
    measured, view = result.measured, View(result.expandable_segments, verbose)
    assert measured is not None
    if measured.fit is None:
        text = memory_text(measured.memory, measured.at, {}, view)
    else:
        answer = fit_lines(measured.memory, measured.fit, None, view, None)
        text = with_detail(answer, measured.memory, measured.fit.at, view)
    lines = text.splitlines()
    if _is_cut_off(result):
        lines[0] = f"undecided: the run was cut off; {_so_far(measured)}"
        if measured.fit is None:
            lines.insert(1, text.splitlines()[0])
    headline, unseen = lines[0], unseen_texts(result)
    lines[0] = with_unseen(headline, unseen)
    # The answer ends where `memory`'s own warnings and assumptions, or its details, begin.
    end = next(index for index, line in enumerate(lines) if not line or line.startswith(("warning:", "assumptions:")))
    own = [
        _progress_line(result),
        *[f"not seen: {part}" for part in unseen[1:]],
        *_phase_lines(measured),
        *_time_lines(result),
        *([] if measured.advice is None else advice_lines(measured.at, measured.advice)),
        *caveat_lines(_warnings(result), ()),
    ]
    report = [*lines[:end], *own, *lines[end:], *_batch_lines(result), *_effect_lines(result.effects)]
    return headline, "\n".join(report)


def script_page(result: ScriptResult, report: str) -> Page:
    """The page of `--html`. `report` is the text of the answer or the fault."""
    measured = result.measured
    assert measured is not None
    spans = [(phase.name, steps) for phase in measured.phases for steps in phase.spans]
    capacity = None if measured.fit is None else measured.fit.capacity
    times = "\n".join(cost_lines(measured.at) if result.error is None else [])
    figures = run_figures(measured.at, _phase_rows(measured), spans, capacity)
    return Page(measured.memory.program.name, report, times, *figures)


def _run_data(result: ScriptResult) -> Data:
    effects = result.effects
    batches = [
        {
            "model": batch.model,
            "inputs": [{"name": name, "tensor": layout} for name, layout in batch.tensors],
            "gradients": batch.with_gradients,
            "calls": count,
        }
        for batch, count in result.batches.items()
    ]
    return {
        "ending": result.ending.value,
        "steps": result.steps,
        "steps_of_run": result.steps_of_run,
        "phases": [
            {"name": phase.name, "card_peak": phase.card_peak, "host_peak": phase.host_peak, **place_data(phase.place)}
            for phase in (result.measured.phases if result.measured else [])
        ],
        "not_seen": [{"what": part.what, **place_data(part.place)} for part in result.unseen],
        "batches": batches,
        "files": [change._asdict() for change in effects.files],
        "requests": [request._asdict() for request in dict.fromkeys(effects.requests)],
        "guard": effects.enforced and effects.enforced.guard.value,
    }


def script_data(result: ScriptResult) -> Data:
    measured = result.measured
    assert measured is not None
    data = memory_data(measured.memory, measured.at, result.expandable_segments)
    data |= _run_data(result) | {"warnings": _warnings(result) + data["warnings"], "leak": None}
    data |= {f"seconds_of_{name}": seconds for name, seconds in _training_seconds(result).items()}
    if (leak := measured.leak) is not None:
        data["leak"] = {"bytes_per_step": leak.nbytes, "full_at_step": measured.full_at_step, **place_data(leak.place)}
    if measured.fit is not None:
        data |= fit_data(measured.fit, None) | advice_data(measured.advice)
    return data | {"fits": None} if _is_cut_off(result) and measured.fit is not None else data


def _callers(result: ScriptResult, message: str) -> list[SourceLocation]:
    """The script's own lines on the way to an error, but for one that its message names."""
    lines = [place for place in result.error_lines if f"{place.position} " not in f"{message} "]
    return list(dict.fromkeys(lines))[:_MOST_CALLERS]


def _error_text(result: ScriptResult, message: str) -> str:
    # A rule's message has its operands already.
    operands = (
        []
        if isinstance(result.error, OperatorError)
        else table([(operand.name, operand.spec) for operand in result.operands])
    )
    return "\n".join([message, *operands, *[f"  called {place.with_source()}" for place in _callers(result, message)]])


def _lines_so_far(measured: Measured) -> list[str]:
    line = f"peak until then: {show_bytes(measured.at.peak)}"
    if (demand := measured.demand) is not None:
        verb = "takes" if demand.fits else "does not fit: needs"
        line += f"; {verb} {show_bytes(demand.needed)} of {show_bytes(demand.capacity)}"
    return [line, *_phase_lines(measured)]


def failure_text(result: ScriptResult, message: str) -> str:
    """`message` is the error as any command words it."""
    run = [
        _progress_line(result),
        *([] if result.measured is None else _lines_so_far(result.measured)),
        *caveat_lines([*result.warnings, *_guard_warnings(result.effects)], ()),
        *_batch_lines(result),
    ]
    return "\n".join([_error_text(result, message), *run, *_effect_lines(result.effects)])


def failure_data(result: ScriptResult, data: Data) -> Data:
    assert result.error is not None
    place = error_location(result.error)
    own = result.error_lines[0] if result.error_lines else place
    return data | {
        "error": _error_text(result, data["error"]),
        "warnings": [*result.warnings, *_guard_warnings(result.effects)],
        **place_data(own) | {"module": place.scope and place.scope.path},
        "operands": [operand.spec for operand in result.operands],
        "peak": result.measured and result.measured.at.peak,
        **_run_data(result),
    }


def ranks_text(answer: ScriptAnswer, report: str) -> str:
    """Add to one rank's report which ranks were run, and what was not seen of them."""
    ranks = answer.ranks
    assert ranks is not None
    *others, last = map(str, ranks.numbers)
    run = f"ranks {', '.join(others)} and {last} of {ranks.count} were" if others else f"rank 0 of {ranks.count} was"
    if answer.is_error:
        return f"rank {ranks.shown}: {report}" if ranks.shown and "\n  rank " not in report else report
    first, *rest = report.splitlines()
    questions = [f"not seen: {question}" for question in ranks.open_questions]
    if questions and not answer.unseen:
        first += f"; {questions.pop(0)}"
    fullest = f", and the figures are the fullest's, rank {ranks.shown}" if others else ""
    return "\n".join([first, *rest[:1], f"{run} run{fullest}", *_fullest_host_lines(ranks), *questions, *rest[1:]])


def _fullest_host_lines(ranks: RanksRun) -> list[str]:
    """Name a rank that needs much more of the host than the one shown, as where rank 0 gathers a checkpoint."""
    on_host = {rank: peaks.get("cpu", 0) for rank, peaks in ranks.peaks.items()}
    fullest = max(on_host, key=on_host.__getitem__)
    if on_host[fullest] <= 1.1 * on_host[ranks.shown] + (1 << 20):
        return []
    return [f"on the host, rank {fullest} needs the most: {show_bytes(on_host[fullest])}"]


def ranks_data(ranks: RanksRun, report: Data) -> Data:
    unseen = [{"what": question, **place_data(SourceLocation())} for question in ranks.open_questions]
    peaks = [{"rank": rank, "by_device": by_device} for rank, by_device in ranks.peaks.items()]
    run = {"rank": ranks.shown, "ranks_run": ranks.numbers, "peaks_of_ranks": peaks}
    return report | run | {"not_seen": report.get("not_seen", []) + unseen}


def search_text(search: Search, report: str) -> str:
    """What `--fit` found, above the report of one of its runs."""
    tried = f"tried {', '.join(map(str, search.answers))}"
    if search.answers[search.shown].demand is None:
        fitting = f"; {search.largest} fits" if search.largest else ""
        return f"the search ended with {PLACEHOLDER} = {search.shown} ({tried}{fitting})\n{report}"
    lines = [f"largest {PLACEHOLDER} that fits: {search.largest or 'none'} ({tried})"]
    if search.limit is None:
        lines.append("No value was found that does not fit. The data may be too small to fill a larger batch.")
    elif search.limit != search.largest:
        lines.append(f"Values up to {search.limit} were not all tried, and may fit too.")
    return "\n".join([*lines, report])


def search_data(search: Search, report: Data) -> Data:
    found = {"fit": {PLACEHOLDER: search.largest}, "fit_limit": {PLACEHOLDER: search.limit}}
    return report | found | {"tried": list(search.answers)}
