"""From what a run has recorded to its result: the figures, the warnings and any fault."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from functools import partial

from ..analysis.memory.remedies import Remedy, remedies
from ..analysis.paths.explorer import Path
from ..api.breakdown import Breakdown
from ..api.memory import Fit, Memory
from ..api.program import Program
from ..runtime.locations import is_own_file
from ..symbolic import MetaTensorError, UndecidedError
from ..torch.cuda.runtime import allowed_tf32
from ..tracing.blame import undecided_because
from .answers import Demand, Ending
from .findings.faults import judge_error, operands_of, own_lines
from .findings.leaks import Leak
from .findings.missing_data import missing_data
from .findings.result import Measured, ScriptMemory, ScriptResult
from .libraries.checkpoints import AbsentWeights
from .ranks.verdict import judge_rank
from .request import ScriptRequest
from .tensors.arrays import BlankArray
from .tensors.usage import graph_so_far
from .world import World

_MOST_LINES_NAMED = 3
# Warnings of one line that begin with the same letters are one.
_TELLING_LETTERS = 16


def result_of(world: World, ending: Ending, raised: Exception | None) -> ScriptResult:
    """What the run has found by now. `raised` is what the script ended with."""
    if ending is not Ending.LIMIT and not isinstance(raised, MetaTensorError) and world.out_of_memory.is_unrecovered:
        # However the script has ended, the cause is that it does not fit.
        world.out_of_memory.count_last_failure()
        ending, raised = Ending.FINISHED if raised else ending, None
    error = judge_error(raised, world.refusals, world.recorder, partial(_our_part_in, world))
    if error is not None and not isinstance(error, UndecidedError) and (reason := world.skipper.part_in(error)):
        error = undecided_because(reason, error)
    history = world.ranks.exchange.history
    history.has_ended, history.steps = ending is Ending.FINISHED, world.skipper.steps
    error, lines_of_hang = judge_rank(world.ranks.exchange, error)
    if error is not None and not isinstance(error, UndecidedError) and not world.progress.backward_passes:
        error = missing_data(error) or error
    if ending is Ending.LIMIT and history.rank:
        history.open_questions.append(f"the rest of rank {history.rank}, as it was cut off at a limit")
    batches = dict(world.models.batches)
    if ending in (Ending.STEPS, Ending.STEADY):
        world.phases.continue_training()
    # A call that has failed leaves nothing on the tape, so the figures up to it stand.
    measured = (
        _measured(world, has_ended=ending is Ending.FINISHED and error is None) if error is None or batches else None
    )
    is_whole = world.request.steps is None
    if measured is not None:
        history.fullness = measured.at.peak if measured.demand is None else measured.demand.needed
        history.peaks = {str(device): nbytes for device, nbytes in measured.at.by_device.items()}
    # What a later rank leaves out, such as saving, is the first one's work.
    if earlier := world.ranks.exchange.earlier:
        history.unseen = earlier[0].unseen
    else:
        history.unseen = world.unseen + world.skipper.unseen()
    return ScriptResult(
        ending=ending if error is None else Ending.ERROR,
        error=error,
        error_lines=[] if error is None else lines_of_hang or own_lines(error),
        operands=() if error is None else operands_of(error),
        measured=measured,
        steps=world.progress.steps,
        steps_of_run=world.skipper.steps if is_whole and world.progress.steps else world.progress.steps,
        steps_per_epoch=world.skipper.steps_per_epoch,
        unseen=history.unseen if error is None else [],
        backward_passes=world.progress.backward_passes,
        batches=batches,
        short_batch=None if is_whole else world.loaders.short_batch({batch.rows for batch in batches}),
        effects=world.isolation.effects(),
        warnings=[*world.warnings, *_other_warnings(world, ending, measured)],
        expandable_segments=world.request.expandable_segments,
        history=history,
    )


def _our_part_in(world: World, error: Exception) -> str | None:
    """Why the dry run may have caused an error of the script's."""
    if isinstance(error, FileNotFoundError) and world.recorder.last_made_up is not None:
        return "made-up values may have decided that this file was not written"
    if AbsentWeights.__name__ in str(error):
        return "a dry run does not download weights, and the script needs more of this file; download it first"
    if BlankArray.__name__ in str(error):
        return "a large array that follows from fake tensors has no real memory"
    return world.isolation.part_in(world.follows_a_request, error)


def _other_warnings(world: World, ending: Ending, measured: Measured | None) -> Iterator[str]:
    yield from world.out_of_memory.warnings()
    if world.request.card and world.usage.settings_came_too_late:
        yield "The script set the allocator's variable after CUDA had started, so PyTorch ignores it."
    if world.request.card and measured and not measured.at.overheads:
        yield "The script put nothing on the GPU, so the figures are the host's."
    if ending is Ending.FINISHED and world.progress.steps == 1:
        yield "The script ended after one step. From the second on, the optimizer's state is there throughout."
    if measured and ending is not Ending.ERROR:
        yield from world.progress.warnings()
    distinct = {(heard.place.position, heard.summary[:_TELLING_LETTERS]): heard for heard in world.heard}
    for warning in distinct.values():
        yield f"{warning.summary}\n  {warning.place.with_source()}".rstrip()


def _note_made_up_values(world: World) -> None:
    recorder = world.recorder
    if recorder.last_made_up is not None or recorder.made_up_sizes:
        recorder.memory.assume("Values that follow from the weights, such as the losses that it printed, are made up.")
    branches = [name for name, place in recorder.made_up_branches.items() if is_own_file(place.file)]
    for what, lines in ("the branch", branches), ("a size", list(recorder.made_up_sizes)):
        for line in lines[:_MOST_LINES_NAMED]:
            recorder.memory.assume(f"Made-up values decided {what} at {line}; real ones may need more memory.")
    for line in list(recorder.largest_sizes)[:_MOST_LINES_NAMED]:
        recorder.memory.assume(f"Values decide a size at {line}, which is taken at its largest.")


def _measured(world: World, has_ended: bool) -> Measured:
    request = world.request
    _note_made_up_values(world)
    world.recorder.memory.tf32 = allowed_tf32()
    if world.timed_step is not None:
        world.recorder.set_steady_step(*world.timed_step)
    if world.skipper.has_skipped:
        world.recorder.memory.assume(
            "Rounds of loops that repeat were skipped, and what grows was carried to their count."
        )
    graph = graph_so_far(world.recorder, os.path.basename(request.script))
    memory = ScriptMemory(Program([Path(graph)], None), world.models.parameter_count)
    fit = demand = None
    if request.budget is not None:
        fit = memory.fit(budget=request.budget)
    elif request.must_fit_card and request.card and memory.device.startswith("cuda"):
        fit = _fit_on_card(memory, request, world.out_of_memory.has_given_up)
    at = memory.at() if fit is None else fit.at
    if fit is not None:
        needed = at.total(request.expandable_segments) if fit.gpu else at.peak
        starts = [min(start, len(at.timeline) - 1) for start in graph.backward_boundaries[::2]]
        before_backward = max([at.timeline[start] for start in starts], default=at.peak)
        demand = Demand(needed, fit.capacity, before_backward, fit.fits)
    leak = world.leaks.found()
    phases = world.phases.peaks(at, graph.nodes)
    advice = None if fit is None or fit.fits else _advice(world, at, has_ended)
    return Measured(memory, at, fit, demand, leak, _full_at_step(world, leak, at), phases, advice)


def _advice(world: World, at: Breakdown, has_ended: bool) -> list[Remedy]:
    calls = list(world.models.calls)
    if calls and not has_ended:
        # Its backward pass may have been about to come.
        calls[-1] = calls[-1]._replace(builds_graph=False)
    return remedies(at, calls, world.request.must_fit_card and not world.request.expandable_segments)


def _full_at_step(world: World, leak: Leak | None, at: Breakdown) -> int | None:
    request = world.request
    if leak is None or not leak.nbytes:
        return None
    if request.budget is not None:
        room = request.budget - at.peak
    elif request.card is not None and at.overheads:
        room = at.capacity - at.total(request.expandable_segments)
        if world.skipper.has_skipped:
            # The large tensors that stand for many steps' waste room which those would not.
            room += at.allocator(request.expandable_segments).reserved - at.peak
    else:
        return None
    return max(max(world.skipper.steps, world.progress.steps) + math.ceil(room / leak.nbytes), 1)


def _fit_on_card(memory: Memory, request: ScriptRequest, has_given_up: bool) -> Fit:
    assert request.card is not None
    at = memory.at()
    fits = at.fits_on_card(request.expandable_segments) and not has_given_up
    return Fit(fits, at.capacity, at, gpu=request.card.name)
