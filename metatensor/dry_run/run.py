"""One dry run, in the script's own process: setting its world up, running it, and adding up at the end."""

from __future__ import annotations

import contextvars
import math
import os
import runpy
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FrameType
from typing import NoReturn

from .. import torch_private
from ..analysis.paths.explorer import Path
from ..api.memory import Breakdown, Fit, Memory
from ..api.program import Program
from ..runtime.locations import is_own_file, location_of_frame
from ..runtime.patching import Setup
from ..symbolic import MetaTensorError
from ..symbolic.errors import refusals
from ..symbolic.limits import LimitError
from ..torch.cuda.runtime import allowed_tf32
from ..torch.engine.trace_state import trace_state
from ..torch.patches.patcher import LIBRARY_SETUPS, PATCHER
from ..torch.trace.mode import intercepted
from ..tracing.model_warnings import ModelWarning, hearing_warnings
from ..workloads.model import TargetError
from .findings.faults import ScriptExitError, judged, operands_of, own_lines
from .findings.leaks import Leak, Leaks
from .findings.models import Models
from .findings.out_of_memory import OutOfMemory
from .findings.progress import Progress
from .findings.result import Ending, Measured, ScriptMemory, ScriptResult
from .hooks import replace, when_imported
from .isolation import Isolation
from .libraries import card, compilers, pretrained
from .libraries.checkpoints import Checkpoints
from .libraries.loaders import Loaders
from .libraries.ranks import Ranks
from .messages import NEEDS_COPIES
from .request import Demand, ScriptRequest
from .tensors.host import HostTensors, ScriptInterception
from .tensors.methods import TensorMethods
from .tensors.recorder import ScriptRecorder
from .tensors.usage import Usage, graph_so_far

# Tells `runtime.locations` that frames above this module are not the script's.
_IS_TRACE_BOUNDARY = True
# The smallest real tensors whose memory counts, where the host's peak is the answer and where the card's is.
_LEAST_COUNTED_ON_CPU, _LEAST_COUNTED_BESIDE_CARD = 256, 1 << 20
_MOST_LINES_NAMED = 3
# Their warnings are mostly about bugs, such as a loss that broadcasts. Those of one line that begin alike are one.
_WARN_OF_BUGS, _TELLING_LETTERS = ("torch.nn.functional", "torch.nn.modules.loss", "torch.optim"), 16
# Takes the result, or what went wrong in adding up, and ends the process.
Deliver = Callable[[ScriptResult | Exception], NoReturn]


class ScriptRun:
    """From its construction on, this process is a script's world. `execute` may follow in a fork of it."""

    def __init__(self, request: ScriptRequest, isolation: Isolation, set_clock: Callable[[bool], object]) -> None:
        """`set_clock` tells the supervisor whether the script's time is running."""
        self._request, self._isolation, self._set_clock = request, isolation, set_clock
        # How many calls had been recorded when the script last turned to a server.
        self._position_of_request: int | None = None
        # Adding up is no part of the trace.
        self._outside = contextvars.copy_context()
        self._finishing, self._is_adding_up = threading.RLock(), False
        self._refusals: list[Exception] = []
        self._warnings: list[str] = []
        self._heard: list[ModelWarning] = []
        recorder = self._recorder = ScriptRecorder()
        recorder.memory.card = request.card if request.must_fit_card else None
        host = self._host = HostTensors(recorder, _LEAST_COUNTED_BESIDE_CARD if request.card else _LEAST_COUNTED_ON_CPU)
        self._mode, self._usage = ScriptInterception(recorder, host), Usage(recorder, request.expandable_segments)
        self._models, self._leaks, self._loaders = Models(recorder, host), Leaks(self._usage), Loaders()
        self._progress = Progress(request.steps, self._models, self._leaks, self._stop, self._reach_limit)
        self._ranks = Ranks(request.world_size, recorder)
        self._out_of_memory = OutOfMemory(recorder, self._usage, self._progress)
        state = trace_state(recorder)
        state.machine = self._usage
        state.observer, state.twin_of, state.has_gpu = self._models, host.twin, request.card is not None
        self._forever = ExitStack()
        self._forever.enter_context(self._intercepted())
        self._forever.enter_context(hearing_warnings(self._heard, _WARN_OF_BUGS))
        self._install()

    @contextmanager
    def _intercepted(self) -> Iterator[None]:
        """What each thread needs for itself."""
        refusals.set(self._refusals)
        with self._recorder.activated(), intercepted(is_static=True, mode=self._mode):
            yield

    def _install(self) -> None:
        request = self._request
        card.use_real_generators()
        self._usage.gpu_count = lambda: self._ranks.gpus if request.card else 0
        card.limit_devices(self._usage.gpu_count)
        if request.card is None:
            card.hide_card()
        else:
            card.show_card(self._usage)
            self._out_of_memory.install(may_raise=not request.fit)
        TensorMethods(self._recorder, self._host).install()
        self._models.install()
        self._progress.install(self._mode)
        self._loaders.install()
        self._ranks.install()
        Checkpoints(self._isolation.files, self._host).install()
        pretrained.install(self._warnings.append)
        self._isolation.on_request = self._note_request
        for library, setup in LIBRARY_SETUPS:
            when_imported(library, partial(_set_up, setup))
        compilers.install(self._recorder)
        replace(threading.Thread, "start", self._start_thread)

    def _start_thread(self, original: Callable[[threading.Thread], None], thread: threading.Thread) -> None:
        """A thread of the script's may move batches to the card, or call the model."""
        run = thread.run

        def run_intercepted() -> None:
            with self._intercepted():
                run()

        vars(thread)["run"] = lambda: self._outside.copy().run(run_intercepted)
        original(thread)

    def execute(self, arguments: Sequence[str], deliver: Deliver) -> NoReturn:
        """Run the script as `__main__`. The process ends where the run does, so no `finally` of the script's runs."""
        request, self._deliver, self._process = self._request, deliver, os.getpid()
        sys.argv = [request.script, *arguments]
        signal.signal(signal.SIGXCPU, self._out_of_time)
        self._set_clock(True)
        try:
            try:
                if request.is_module:
                    runpy.run_module(request.script, run_name="__main__", alter_sys=True)
                else:
                    runpy.run_path(os.path.abspath(request.script), run_name="__main__")
            except SystemExit as exiting:
                if exiting.code:
                    raise ScriptExitError(exiting.code).with_traceback(exiting.__traceback__) from None
        except LimitError:
            self._reach_limit(f"it made {request.limits.operators:,.0f} calls, and --limit operators=N allows more")
        except Exception as error:
            # Python's own words say why there is no such module.
            is_absent = request.is_module and type(error) is ImportError and not own_lines(error)
            self._finish(Ending.ERROR, TargetError(str(error)) if is_absent else error)
        self._finish(Ending.FINISHED)

    def _note_request(self) -> None:
        self._position_of_request = len(self._recorder.tape)

    def _stop(self) -> None:
        self._finish(Ending.STEADY if self._request.steps is None else Ending.STEPS)

    def _out_of_time(self, number: int, frame: FrameType | None) -> None:
        if self._is_adding_up:
            return
        while frame is not None and not is_own_file(frame.f_code.co_filename):
            frame = frame.f_back
        where = f" and was at {location_of_frame(frame, None)}" if frame else ""
        self._reach_limit(f"it took {self._request.limits.seconds:g} seconds{where}, and --limit seconds=N allows more")

    def _reach_limit(self, reason: str) -> NoReturn:
        self._refusals[:] = [each for each in self._refusals if not isinstance(each, LimitError)]
        self._warnings.insert(0, f"The run was cut off, so later memory is not counted: {reason}.")
        self._finish(Ending.LIMIT)

    def _finish(self, ending: Ending, raised: Exception | None = None) -> NoReturn:
        if os.getpid() != self._process:
            # A fork of the script's own has come to its end.
            os._exit(0)
        if raised is not None and self._isolation.needs_copies(raised):
            os._exit(NEEDS_COPIES)
        with self._finishing:
            self._is_adding_up = True
            self._set_clock(False)
            result: ScriptResult | Exception
            try:
                if ending is not Ending.LIMIT:
                    self._models.name_all()
                with torch_private.no_modes():
                    result = self._outside.run(self._result, ending, raised)
            except Exception as error:
                result = error
            with torch_private.no_modes():
                self._outside.run(self._deliver, result)
            raise AssertionError("delivering ends the process")

    def _result(self, ending: Ending, raised: Exception | None) -> ScriptResult:
        if (
            ending is not Ending.LIMIT
            and not isinstance(raised, MetaTensorError)
            and self._out_of_memory.is_unrecovered
        ):
            # However the script has ended, the cause is that it does not fit.
            self._out_of_memory.count_last_failure()
            ending, raised = Ending.FINISHED if raised else ending, None
        follows_a_request = self._position_of_request == len(self._recorder.tape)
        error = judged(raised, self._refusals, self._recorder, partial(self._isolation.part_in, follows_a_request))
        batches = dict(self._models.batches)
        measured = self._measured() if error is None else None
        return ScriptResult(
            ending=ending if error is None else Ending.ERROR,
            error=error,
            error_lines=[] if error is None else own_lines(error),
            operands=() if error is None else operands_of(error),
            measured=measured,
            steps=self._progress.steps,
            backward_passes=self._progress.backward_passes,
            batches=batches,
            short_batch=self._loaders.short_batch({each.rows for each in batches}),
            effects=self._isolation.effects(),
            warnings=[*self._warnings, *self._other_warnings(ending, measured)],
            expandable_segments=self._request.expandable_segments,
        )

    def _other_warnings(self, ending: Ending, measured: Measured | None) -> Iterator[str]:
        yield from self._out_of_memory.warnings()
        if self._request.card and self._usage.settings_came_too_late:
            yield "The script set the allocator's variable after CUDA had started, so PyTorch ignores it."
        if self._request.card and measured and not measured.at.overheads:
            yield "The script put nothing on the GPU, so the figures are the host's."
        if ending is Ending.FINISHED and self._progress.steps == 1:
            yield "The script ended after one step. From the second on, the optimizer's state is there throughout."
        if measured:
            yield from self._progress.warnings()
        for each in {(each.place.position, each.summary[:_TELLING_LETTERS]): each for each in self._heard}.values():
            yield f"{each.summary}\n  {each.place.with_source()}".rstrip()

    def _note_made_up_values(self) -> None:
        recorder = self._recorder
        if recorder.last_made_up is not None or recorder.made_up_sizes:
            recorder.memory.assume(
                "Values that follow from the weights, such as the losses that it printed, are made up."
            )
        branches = [name for name, place in recorder.made_up_branches.items() if is_own_file(place.file or "<frozen>")]
        for what, lines in ("the branch", branches), ("a size", list(recorder.made_up_sizes)):
            for line in lines[:_MOST_LINES_NAMED]:
                recorder.memory.assume(f"Made-up values decided {what} at {line}; real ones may need more memory.")

    def _measured(self) -> Measured:
        request = self._request
        self._note_made_up_values()
        self._recorder.memory.tf32 = allowed_tf32()
        graph = graph_so_far(self._recorder, os.path.basename(request.script))
        memory = ScriptMemory(Program([Path(graph)], None), self._models.parameter_count)
        fit = demand = None
        if request.budget is not None:
            fit = memory.fit(budget=request.budget)
        elif request.must_fit_card and request.card and memory.device.startswith("cuda"):
            fit = _fit_on_card(memory, request, self._out_of_memory.has_given_up)
        at = memory.at() if fit is None else fit.at
        if fit is not None:
            needed = at.total(request.expandable_segments) if fit.gpu else at.peak
            starts = [min(each, len(at.timeline) - 1) for each in graph.memory.backward_boundaries[::2]]
            demand = Demand(needed, fit.capacity, max([at.timeline[each] for each in starts], default=at.peak))
        leak = self._leaks.found()
        return Measured(memory, at, fit, demand, leak, self._full_at_step(leak, at))

    def _full_at_step(self, leak: Leak | None, at: Breakdown) -> int | None:
        request = self._request
        if leak is None or not leak.nbytes:
            return None
        if request.budget is not None:
            room = request.budget - at.peak
        elif request.card is not None and at.overheads:
            room = at.capacity - at.total(request.expandable_segments)
        else:
            return None
        return self._progress.steps + max(math.ceil(room / leak.nbytes), 0)


def _set_up(setup: Setup, library: object) -> None:
    PATCHER.add_setup(setup)


def _fit_on_card(memory: Memory, request: ScriptRequest, has_given_up: bool) -> Fit:
    assert request.card is not None
    at = memory.at()
    fits = at.fits_on_card(request.expandable_segments) and not has_given_up
    return Fit(fits, at.capacity, at, gpu=request.card.name)
