"""The parts that make up a script's world, and their installation in this process."""

from __future__ import annotations

import contextvars
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

from ..runtime.patching import Setup, replace
from ..runtime.progress import reporting_to
from ..symbolic.errors import refusals
from ..torch.engine.trace_state import latest_step, trace_state
from ..torch.patches.patcher import LIBRARY_SETUPS, PATCHER
from ..torch.trace.mode import intercepted
from ..tracing.model_warnings import ModelWarning, hearing_warnings
from .findings.leaks import Leaks
from .findings.models import Models
from .findings.out_of_memory import OutOfMemory
from .findings.phases import Phases
from .findings.progress import Progress
from .hooks import when_imported
from .isolation import Isolation
from .libraries import card, compilers, pretrained
from .libraries.checkpoints import Checkpoints
from .libraries.deepspeed.engine import Engines
from .libraries.loaders import Loaders
from .ranks.process_groups import Ranks
from .request import ScriptRequest
from .skipping import instrumentation
from .skipping.skipper import Skipper
from .tensors.host import HostTensors
from .tensors.interception import ScriptInterception
from .tensors.methods import TensorMethods
from .tensors.recorder import ScriptRecorder
from .tensors.usage import Usage
from .unseen import Unseen

# Tells `runtime.locations` that frames above this module are not the script's.
_IS_TRACE_BOUNDARY = True
# The smallest real tensors whose memory counts, where the host's peak is the answer and where the card's is.
_LEAST_COUNTED_ON_CPU, _LEAST_COUNTED_BESIDE_CARD = 256, 1 << 20
# Their warnings are mostly about bugs, such as a loss that broadcasts.
_WARN_OF_BUGS = ("torch.nn.functional", "torch.nn.modules.loss", "torch.optim")


class World:
    """From its construction on, this process has fake weights and a modelled card."""

    def __init__(
        self,
        request: ScriptRequest,
        isolation: Isolation,
        stop: Callable[[], None],
        give_up: Callable[[str], None],
        end: Callable[[], None],
    ) -> None:
        """`stop` ends the run where it has seen enough, `give_up` at a limit, and `end` as the script's end does."""
        self.request, self.isolation = request, isolation
        # The context in which nothing is traced.
        self.outside = contextvars.copy_context()
        self.refusals: list[Exception] = []
        self.warnings: list[str] = []
        # What the command does beside the script.
        self.unseen: list[Unseen] = []
        self.heard: list[ModelWarning] = []
        # How many calls had been recorded when the script last turned to a server.
        self.position_of_request: int | None = None
        recorder = self.recorder = ScriptRecorder()
        recorder.memory.card = request.card if request.must_fit_card else None
        host = self.host = HostTensors(recorder, _LEAST_COUNTED_BESIDE_CARD if request.card else _LEAST_COUNTED_ON_CPU)
        self.mode, self.usage = ScriptInterception(recorder, host), Usage(recorder, request.expandable_segments)
        self.models, self.leaks, self.loaders = Models(recorder, host), Leaks(self.usage), Loaders()
        self.progress = Progress(request.steps, self.models, self.leaks, stop, give_up)
        self.phases, self.ranks = Phases(recorder.tape), Ranks(request.world_size, recorder, isolation, end)
        self.skipper = Skipper(recorder, self.usage, self.progress, self.ranks.exchange, stop)
        # The step whose time is reported: the first in steady state.
        self.timed_step: tuple[int, int] | None = None
        self.out_of_memory = OutOfMemory(recorder, self.usage, self.progress)
        state = trace_state(recorder)
        state.machine = self.usage
        state.observer, state.fake_of, state.has_gpu = self.models, host.fake_of, request.card is not None
        self._forever = ExitStack()
        self._forever.enter_context(self._intercepted())
        self._forever.enter_context(hearing_warnings(self.heard, _WARN_OF_BUGS))
        self._install()

    @contextmanager
    def _intercepted(self) -> Iterator[None]:
        """What each thread needs for itself."""
        refusals.set(self.refusals)
        with self.recorder.activated(), intercepted(is_static=True, mode=self.mode), reporting_to(_tell):
            yield

    def _install(self) -> None:
        request = self.request
        card.use_real_generators()
        self.usage.gpu_count = lambda: max(self.ranks.gpus, request.gpus) if request.card else 0
        if request.card is None:
            card.hide_card()
        else:
            card.show_card(self.usage)
            self.out_of_memory.install(may_raise=not request.fit)
        TensorMethods(self.recorder, self.host).install()
        self.models.install()
        self.progress.install(self.mode)
        self.models.before_call, self.progress.on_backward = self._before_call, self.phases.begin_training
        self.progress.on_step = self._after_step
        instrumentation.install(follows_loops=request.steps is None)
        if request.steps is None:
            self.skipper.install()
            self.progress.on_accumulation = self.skipper.after_accumulation
            self.models.after_inference = self.skipper.after_inference
        self.loaders.install()
        self.ranks.install()
        Checkpoints(self.isolation.files, self.host, self.phases.begin_saving).install()
        pretrained.install(self.warnings.append)
        Engines(self.mode, self.models.label, self.progress, self.phases.begin_saving).install()
        self.isolation.on_request = self._note_request
        for library, setup in LIBRARY_SETUPS:
            when_imported(library, partial(_set_up, setup))
        compilers.install(self.recorder)
        replace(threading.Thread, "start", self._start_thread)

    def _start_thread(self, original: Callable[[threading.Thread], None], thread: threading.Thread) -> None:
        """A thread of the script's may move batches to the card, or call the model."""
        run = thread.run

        def run_intercepted() -> None:
            with self._intercepted():
                run()

        vars(thread)["run"] = lambda: self.outside.copy().run(run_intercepted)
        original(thread)

    def _before_call(self, trains: bool) -> None:
        if trains:
            self.progress.stop_if_done()
            self.phases.begin_training()
        else:
            self.phases.begin_inference()

    def _after_step(self, is_new: bool) -> None:
        self.phases.end_step()
        if self.progress.is_steady and self.timed_step is None:
            self.timed_step = latest_step(self.recorder)
        if self.request.steps is None:
            self.skipper.after_step(is_new)

    @property
    def follows_a_request(self) -> bool:
        """Whether the script has called no operator since it last turned to a server."""
        return self.position_of_request == len(self.recorder.tape)

    def _note_request(self) -> None:
        self.position_of_request = len(self.recorder.tape)


def _set_up(setup: Setup, library: object) -> None:
    PATCHER.add_setup(setup)


def _tell(stage: str) -> None:
    # Past `print`, which would break a compiled region, and past the script's own streams.
    with suppress(OSError):
        os.write(2, f"dry-run: {stage}\n".encode())
