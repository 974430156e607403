"""The text that the commands print around their results."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..analysis.memory.budgets import show_bytes
from ..analysis.memory.remedies import Remedy
from ..api.breakdown import Breakdown
from ..api.check import Report
from ..api.memory import EAGER_FORMULA, Fit, Memory, general_assumptions, path_at
from ..api.program import Program, graph_of, loops_on_values
from ..api.text import (
    breakdown_text,
    brief_kind_lines,
    caveat_lines,
    first_line,
    peak_line,
    show_seconds,
    signature,
    table,
)
from ..hardware import evidence
from ..hardware.cards import card_of
from ..hardware.overheads import card_capacity
from .advice import advice_lines
from .formulas import formula_lines, summarised

_COSTLIEST = 5
_SERVER_TIMES = (
    "  Both are modelled for fused kernels and CUDA graphs. Against vLLM's measured kernels, the median error is "
    f"{evidence.TIME_ERROR_OF_SERVER_KERNELS:.0%}."
)
_COMPILED_TIME_ERROR = (
    f"  Against published times of compiled language models, the median error is {evidence.TIME_ERROR_OF_COMPILED:.0%}."
)
_TIME_ERRORS = (
    f"  Against published times, the median error is {evidence.TIME_ERROR_OF_MODELS:.0%} for whole models and "
    f"{evidence.TIME_ERROR_OF_LAYERS:.0%} for single layers; 1 in 20 is over 30%."
)


def check_text(report: Report, with_summary: bool, depth: int | None, verbose: bool = False) -> str:
    text = report.text(verbose)
    return f"{report.summary(depth)}\n\n{text}" if with_summary else text


def saved_text(report: Report, saved: Program | None, path: str) -> str:
    if saved is None:
        return f"{report}\n\nnothing was saved"
    paths = "1 path" if len(saved.paths) == 1 else f"{len(saved.paths)} paths"
    loops = [
        f"values decide how often the loop at {place.position} goes round; the file refuses data that need more rounds "
        "than were traced"
        for place in loops_on_values(saved)
    ]
    return "\n".join([f"{report}\n", f"saved {paths} to {path}", *loops])


class View(NamedTuple):
    """How the user wants an estimate shown."""

    expandable_segments: bool = False
    # Whether the long tables and the evidence follow the answer.
    verbose: bool = False
    # What needs room too and is not in the figures. It stands beside a verdict of "fits".
    not_counted: str = ""


def memory_text(memory: Memory, at: Breakdown | None, sizes: Mapping[str, int], view: View) -> str:
    """The peak, what was assumed for it, and what it consists of. With no breakdown, the formula is the answer."""
    if at is not None:
        return with_detail(peak_lines(memory, at, view), memory, at, view)
    path = path_at(memory, sizes)
    lines = [EAGER_FORMULA] * path.has_compiled_code + formula_lines(path, sizes)
    if sizes:
        lines.append(f"with the sizes that are set: {summarised(path, sizes, sizes)}")
    return "\n".join([*lines, *caveat_lines((), general_assumptions(memory)), "", *_model_lines(memory)])


def peak_lines(memory: Memory, at: Breakdown, view: View) -> list[str]:
    """The answer where nothing has to fit: the peak, and its share of the card."""
    lines = [first_line(peak_line(at), at)]
    if at.overheads:
        card, total = card_of(graph_of(memory.program)), at.total(view.expandable_segments)
        share = f"{total / card.usable_bytes:.0%} of {card.name}'s {show_bytes(card.usable_bytes)}"
        lines.append(f"that takes {show_bytes(total)} on the card, {share}")
    return lines


def fit_lines(memory: Memory, fit: Fit, varied: str | None, view: View, advice: Sequence[Remedy] | None) -> list[str]:
    """Whether the model fits, how much it takes, and what would change that."""
    capacity = show_bytes(fit.capacity) + (f" ({fit.gpu})" if fit.gpu else "")
    total = fit.at.total(view.expandable_segments)
    needed = total if fit.gpu else fit.at.peak
    whole = "budget"
    if fit.gpu:
        graph = graph_of(memory.program)
        whole = "card" if graph.memory.server is None else "server's share of the card"
        if fit.capacity < card_capacity(graph):
            whole = "part of the card that the memory fraction allows"
    amount = f"{show_bytes(needed)}, {needed / fit.capacity:.0%} of the {whole}"
    answer = [f"fits in {capacity}: takes {amount}" if fit.fits else f"does not fit in {capacity}: needs {amount}"]
    if varied is not None:
        answer.insert(0, f"largest {varied} that fits in {capacity}: {fit.largest or 'none'}")
    if view.not_counted and fit.fits:
        answer[0] += f"; not counted: {view.not_counted}"
    answer.append(peak_line(fit.at))
    if fit.fits and fit.gpu is None and total > fit.capacity:
        answer.append("That counts live tensors only. The total on the card is more; --gpu limits that.")
    if advice is not None:
        answer += advice_lines(fit.at, advice)
    if not fit.fits and fit.gpu is not None and _can_be_planned(memory):
        answer.append("`metatensor plan`, with the same target and options, lists ways to make it fit.")
    if fit.limit != fit.largest:
        answer.append(f"Not every {varied} up to {fit.limit} was tried, and the allocator may just fit some of those.")
    return [first_line(answer[0], fit.at), *answer[1:]]


def _can_be_planned(memory: Memory) -> bool:
    """Whether `plan` can work on this estimate's target, which it must trace again as a module."""
    return memory._model.explorer.can_trace and bool(graph_of(memory.program).module_calls)


def with_detail(answer: list[str], memory: Memory, at: Breakdown, view: View) -> str:
    """The answer's lines, followed by what was assumed, the formula, the time and the parts of the peak."""
    lines = [*answer, *caveat_lines(at.warnings, at.assumptions), "", *_model_lines(memory)]
    if view.verbose and at.sizes and not at.is_compiled:
        formula, *conditions = formula_lines(path_at(memory, at.sizes), at.sizes)
        lines += [formula if at.measured_on is None else f"modelled {formula}", *conditions]
    if view.verbose:
        return "\n".join([*lines, *cost_lines(at, verbose=True), breakdown_text(at, view.expandable_segments)])
    more = "CUDA figures are modelled, not measured. " * bool(at.overheads) + "--verbose shows more."
    return "\n".join([*lines, *cost_lines(at), *brief_kind_lines(at), more])


def cost_lines(at: Breakdown, verbose: bool = False) -> list[str]:
    """Format the step's FLOPs and time. `verbose` adds the costliest modules, and how exact such times are."""
    if at.seconds is None:
        return [f"FLOPs of a step: {at.flops:.3g}"] if at.flops else []
    rates = [f"{rate:,.{0 if rate >= 100 else 2}f} {name}/s" for name, rate in at.throughput.items()]
    parts = [show_seconds(at.seconds), *rates, f"{at.flops:.3g} FLOPs"]
    costliest = list(at.seconds_by_module.items())[:_COSTLIEST] if at.seconds else []
    rows = [(show_seconds(seconds), f"{seconds / at.seconds:.0%}", module) for module, seconds in costliest]
    if at.seconds_to_first_token is not None and at.least_eager_seconds is not None:
        return [
            f"time to the first token, for one prompt on an idle server: {show_seconds(at.seconds_to_first_token)}",
            f"time between tokens, with a full cache: {parts[0]}, {', '.join(parts[-2:])}",
            *([*table(rows), _SERVER_TIMES] if verbose else []),
            f"time between tokens without fused kernels, in eager code: {show_seconds(at.least_eager_seconds)} or more",
        ]
    modelled = f"modelled for {'compiled' if at.is_compiled else 'eager'} code"
    source = modelled if at.measured_on is None else "from its measured calls"
    lines = [f"time of a step, {source}: {', '.join(parts)}"]
    if verbose and len(rows) > 1:
        lines += table(rows)
    if verbose and at.measured_on is None:
        lines.append(_COMPILED_TIME_ERROR if at.is_compiled else _TIME_ERRORS)
    return lines


def _model_lines(memory: Memory) -> list[str]:
    lines = [signature(graph_of(memory.program))]
    return [*lines, f"parameters: {memory.parameter_count:,}"] if memory.parameter_count != 0 else lines
