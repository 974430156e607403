"""The points at which a script's loops are looked at, and what is done there."""

from __future__ import annotations

import math
import os
import pickle
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch.utils.data import DataLoader

from ...runtime import log
from ...runtime.errors import InternalError, OperatorError, OutOfRangeError, own_work
from ...runtime.locations import ERROR_SCOPE, SourceLocation, frames_outward
from ...runtime.patching import replace
from ...torch.engine.fake_tensor import FakeTensor
from ..findings.progress import Progress
from ..ranks.exchange import Exchange
from ..tensors.recorder import ScriptRecorder
from ..tensors.usage import Usage
from ..unseen import Unseen, own_place
from . import probes
from .epochs import Epoch, EpochPosition, SideLoader, sample_sizes
from .growth import Growth, Pattern
from .points import Occasion, Point
from .quantities import Items, Length, Quantity
from .rounds import Skip, operand_counts
from .steps import StepCount
from .survey import Path, survey

# A shorter stretch is run, which is exact and costs about as much.
_LEAST_SKIPPED = 2
# A loop with no end in sight gets this many rounds to end by itself.
_ROUNDS_WITHOUT_AN_END = 12
# The most optimizer steps that are really run, if they cannot be skipped.
_MOST_STEPS = 200
# These give a tensor that holds an earlier one and more.
_EXTENDING = ("cat", "new_full", "new_zeros")
# No value can cause these, and so no skip.
_ABOUT_CODE = (NameError, AttributeError, TypeError, ImportError, pickle.UnpicklingError)
_STEPS = ("ours", "steps")


class Skipper:
    """Looks at the script after each optimizer step, backward pass and call of a model that does not train.

    It also looks where a loop starts that has held one of those.
    """

    def __init__(
        self, recorder: ScriptRecorder, usage: Usage, progress: Progress, exchange: Exchange, stop: Callable[[], None]
    ) -> None:
        self._recorder, self._usage, self._progress, self._stop = recorder, usage, progress, stop
        self._growth, self._exchange = Growth(recorder, usage), exchange
        self._points: dict[object, Point] = {}
        self._is_looking = self._has_stopped = False
        # The user's functions that a loop was seen in, by file and name.
        self._functions: set[tuple[str, str]] = set()
        self._unseen: dict[str, Unseen] = {}
        self._count = StepCount()
        self.has_skipped = False
        self.steps_per_epoch: int | None = None
        # Whether the last skip made tensors longer, and where on the tape the first loop ended whose lists were filled.
        self._has_lengthened = False
        self._lists_filled_at: int | None = None
        self._process = os.getpid()

    def install(self) -> None:
        replace(DataLoader, "__iter__", self._start_epoch)

    def start(self) -> None:
        """Note which process runs the script. Its forks only prepare data."""
        self._process = os.getpid()

    @property
    def steps(self) -> int:
        """The optimizer steps that the run stands for."""
        return self._count.steps

    def after_step(self, is_new_step: bool) -> None:
        """An optimizer has stepped, or without one a backward pass has ended. Several side by side make one step."""
        if is_new_step:
            self._count.add_step()
        self._look(Occasion.STEP)
        if self._progress.steps >= _MOST_STEPS:
            self._give_up("its steps do not repeat in a way that could be skipped")

    def after_accumulation(self) -> None:
        """A backward pass has ended. The passes of the first steps all run, so that a whole step is timed."""
        self._count.add_pass()
        if self._progress.is_steady:
            self._look(Occasion.ACCUMULATION)

    def after_inference(self, model: torch.nn.Module) -> None:
        self._look(Occasion.INFERENCE, id(model))

    def _start_epoch(self, original: Callable[[DataLoader[Any]], Iterator[Any]], loader: DataLoader[Any]) -> Any:
        if isinstance(loader, SideLoader) or os.getpid() != self._process:
            return original(loader)
        self._look(Occasion.START, id(loader))
        epoch = Epoch(loader, original(loader), id(loader))
        # A library may keep it where no survey finds it.
        probes.epochs[epoch.name] = epoch
        return epoch

    def _look(self, occasion: Occasion, subject: object = None) -> None:
        """`subject` tells apart the points that one line of the script has: a model, a loader or a site."""
        if self._is_looking or self._recorder.scope is not None or os.getpid() != self._process:
            return
        frame = sys._getframe(1)
        point = self._point_at(frame, occasion, subject)
        if not point.ends_a_round(self._progress.steps, self._progress.backward_passes, len(self._recorder.tape)):
            return
        self._exchange.end_round(id(point))
        if not point.is_worth_a_look():
            return
        with self._looking():
            is_endless = self._skip_if_possible(point, frame)
        if is_endless and (occasion is Occasion.STEP or (occasion is Occasion.START and _STEPS in point.rounds.steps)):
            self._give_up("nothing says when this loop ends")

    def _point_at(self, frame: FrameType, occasion: Occasion, subject: object) -> Point:
        calls = tuple((caller.f_code, caller.f_lasti) for caller in frames_outward(frame))
        if (key := (occasion, subject, calls)) not in self._points:
            self._points[key] = Point(occasion)
            self._functions.update((code.co_filename, code.co_name) for code, _ in calls)
        return self._points[key]

    @contextmanager
    def _looking(self) -> Iterator[None]:
        self._is_looking = True
        try:
            with own_work():
                yield
        except InternalError as error:
            # What the skipped rounds keep has filled the card, and the script is ready to catch that.
            if isinstance(error.__cause__, torch.OutOfMemoryError):
                raise error.__cause__ from None
            raise
        finally:
            self._is_looking = False

    def _skip_if_possible(self, point: Point, frame: FrameType) -> bool:
        """Return whether the loop has gone on for long with no end in sight."""
        for site in list(probes.loops):
            probes.on_start.setdefault(site, partial(self._look, Occasion.START, site))
        now = self._quantities(frame)
        if not self._observe(point, now):
            return False
        epochs = self._moving_epochs(point, now)
        patterns = self._growth.patterns(point.growing, since=point.positions[0])
        skip = self._plan(point, now, patterns)
        if skip.rounds is not None and skip.rounds >= _LEAST_SKIPPED:
            log.debug(__name__, "skipping %d rounds at %s", skip.rounds, own_place(frame))
            self._skip(point, now, patterns, skip.rounds)
        if skip.has_end or skip.rounds is not None or point.passes < _ROUNDS_WITHOUT_AN_END:
            return False
        for epoch in epochs:
            epoch.end_now()
            self._note_unseen("the rest of a stream of data whose end is unknown", own_place(frame))
        return not epochs

    def _observe(self, point: Point, now: dict[Path, Quantity]) -> bool:
        """Take in a round. Return whether it can stand for those to come."""
        is_usual = self._count.end_round(point.steps, point.rounds.observe(now))
        is_unsettled = point.follow_growth(self._growth.census(), len(self._recorder.tape))
        is_warming_up = _STEPS in point.rounds.steps and not self._progress.is_steady
        return is_usual and not is_warming_up and point.has_seen_enough(now, is_unsettled)

    def _moving_epochs(self, point: Point, now: dict[Path, Quantity]) -> list[Epoch]:
        """The passes over DataLoaders that the loop reads. The first that training reads gives an epoch's steps."""
        steps, epochs = point.rounds.steps, []
        for path, batches in steps.items():
            if isinstance(position := now[path], EpochPosition):
                epochs.append(position.epoch)
                if _STEPS in steps and position.epoch.length is not None and not self.steps_per_epoch:
                    self.steps_per_epoch = -(-position.epoch.length * steps[_STEPS] // batches)
        return epochs

    def _plan(self, point: Point, now: dict[Path, Quantity], patterns: list[Pattern]) -> Skip:
        skip, steps = point.plan(now, patterns), point.rounds.steps
        if point.keeps_periods:
            # From one such event to the next is a longer round, in which all that it clears is seen.
            for site in skip.periodic:
                probes.on_period.setdefault(site, partial(self._look, Occasion.PERIOD, site))
        if _STEPS in steps and (most := self._exchange.most_steps_skipped(self.steps)) is not None:
            return point.rounds.shorten(skip, most // steps[_STEPS])
        return skip

    def _quantities(self, frame: FrameType) -> dict[Path, Quantity]:
        found = survey(frame, self._count.surveyed)
        for path, quantity in found.items():
            # Batches that happen to get longer by turns must not be taken for one tensor that grows.
            if isinstance(quantity, Length) and isinstance(quantity.array, FakeTensor):
                quantity.is_carried = self._recorder.contents.maker_of(quantity.array._handle.value) in _EXTENDING
            elif isinstance(quantity, Length):
                quantity.is_carried = path[-1] == 0
        return found | operand_counts()

    def _skip(self, point: Point, now: dict[Path, Quantity], patterns: list[Pattern], rounds: int) -> None:
        self._growth.carry(patterns, rounds)
        self._has_lengthened = any(isinstance(now[path], Length) for path in point.rounds.steps)
        if any(isinstance(now[path], Items) for path in point.rounds.steps):
            for site, loop in list(probes.loops.items()):
                if any(path[:2] == ("loop", site) for path in point.rounds.steps) or isinstance(loop.iterator, Epoch):
                    weakref.finalize(loop, self._note_filled_lists)
        steps_before = self.steps
        point.skip(now, rounds)
        self._count.skip(point.steps, rounds, is_within_step=point.occasion is Occasion.ACCUMULATION)
        self._exchange.skip_rounds(id(point), rounds, (steps_before, self.steps))
        self.has_skipped = True

    def _note_filled_lists(self) -> None:
        self._lists_filled_at = self._lists_filled_at or len(self._recorder.tape)

    def _give_up(self, reason: str) -> None:
        self._note_unseen(f"what follows step {self.steps:,}, as {reason}", own_place(sys._getframe()))
        self._has_stopped = True
        self._stop()

    def _note_unseen(self, what: str, place: SourceLocation) -> None:
        self._unseen.setdefault(what, Unseen(what, place))

    def unseen(self) -> list[Unseen]:
        found = list(self._unseen.values())
        for sizes in list(sample_sizes.values()):
            if sizes.differ and len(sizes.by_index) < sizes.count:
                what = f"larger samples than those among {len(sizes.by_index):,} of {sizes.count:,}"
                found.append(Unseen(what, sizes.place))
        return found + [
            Unseen(f"the call of {call.name}", SourceLocation(call.file, call.line))
            for call in sorted(probes.unreached)
            if (call.file, call.function) in self._functions and (call.is_in_loop or self._has_stopped)
        ]

    def part_in(self, error: Exception) -> str | None:
        """Why skipping may have caused an error of the script's. None if nothing points to that."""
        if not self.has_skipped or isinstance(error, (*_ABOUT_CODE, OutOfRangeError)):
            return None
        # An operator's refusal is about layouts, which only a longer tensor or list can have changed.
        is_in_model = ERROR_SCOPE in vars(error)
        is_about_layouts = isinstance(error, OperatorError) or is_in_model
        may_use_lists = not is_in_model and len(self._recorder.tape) > (self._lists_filled_at or math.inf)
        if is_about_layouts and not self._has_lengthened and not may_use_lists:
            return None
        return "the script failed after rounds of a loop were skipped, which may be the cause; --steps N skips none"
