"""The points at which a script's loops are looked at, and what is done there."""

from __future__ import annotations

import math
import os
import pickle
import sys
import weakref
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from types import CodeType, FrameType, SimpleNamespace
from typing import Any

import torch
from torch.utils.data import DataLoader

from ...runtime import log
from ...runtime.errors import InternalError, OperatorError, OutOfRangeError, own_work
from ...runtime.locations import ERROR_SCOPE, SourceLocation
from ...runtime.patching import replace
from ...torch.engine.fake_tensor import FakeTensor
from ..findings.progress import Progress
from ..ranks.exchange import Exchange
from ..tensors.recorder import ScriptRecorder
from ..tensors.usage import Usage
from ..unseen import Unseen, own_place
from . import instrumentation, probes
from .epochs import Epoch, EpochPosition, SideLoader, sample_sizes
from .growth import Growth, Pattern
from .quantities import Items, Length, Quantity
from .rounds import Rounds, operand_counts
from .survey import Path, survey

# A shorter stretch is run, which is exact and costs about as much.
_LEAST_SKIPPED = 2
# A loop with no end in sight gets this many rounds to end by itself.
_ROUNDS_WITHOUT_AN_END = 12
# The most optimizer steps that are really run, if they cannot be skipped.
_MOST_STEPS = 200
# Rounds that allow no skip are looked at less and less: this many in a row, after each power of two.
_ROUNDS_LOOKED_AT = 8
# These give a tensor that holds an earlier one and more.
_EXTENDING = ("cat", "new_full", "new_zeros")
# No value can cause these, and so no skip.
_ABOUT_CODE = (NameError, AttributeError, TypeError, ImportError, pickle.UnpicklingError)
# Rounds that are run in the hope that something which got longer settles to a fixed amount.
_ROUNDS_TO_SETTLE = 4
# Growth of this many bytes in one skip could be a wrong answer if a periodic event would have cleared it.
_SIGNIFICANT_BYTES = 16 << 20
_WITHIN_STEP = "backward"
_STEPS = ("ours", "steps")


@dataclass
class _Point:
    """A point in a loop that the script passes in each round."""

    rounds: Rounds = field(default_factory=Rounds)
    # Since the last skip.
    passes: int = 0
    # Those of the run when it was last here.
    backward_passes: int = 0
    steps: int = 0
    # Where on the tape the last rounds ended.
    positions: deque[int] = field(default_factory=lambda: deque([0], maxlen=3))
    # By site: how many tensors were alive, how many the last round added, and what two rounds in a row have added.
    census: Counter[object] | None = None
    added: Counter[object] = field(default_factory=Counter)
    known_added: dict[object, int] = field(default_factory=dict)
    growing: dict[object, int] = field(default_factory=dict)
    # Whether its loop has grown by enough that each periodic event must be run, to see what that clears.
    keeps_periods: bool = False
    has_skipped: bool = False
    # The steps that the run stood for at the last look, and how many its usual rounds have taken in all.
    steps_before: int = 0
    usual_rounds: int = 0
    usual_steps: int = 0

    def count_steps(self, steps: int, is_usual: bool) -> None:
        if is_usual:
            self.usual_rounds += 1
            self.usual_steps += steps - self.steps_before
        self.steps_before = steps

    def follow_growth(self, census: Counter[object], position: int) -> bool:
        """Note which sites have more tensors with each round. Return whether others may yet turn out to."""
        self.positions.append(position)
        earlier, self.census = self.census, census
        if earlier is None:
            self.added = Counter()
            return False
        added = census - earlier
        self.growing = {
            site: count for site, count in added.items() if count in (self.added[site], self.known_added.get(site))
        }
        self.known_added |= self.growing
        self.added = added
        return len(self.growing) < len(added)


class Skipper:
    """Looks at the script after each optimizer step, backward pass and call of a model that does not train.

    It also looks where a loop starts that has held one of those.
    """

    def __init__(
        self, recorder: ScriptRecorder, usage: Usage, progress: Progress, exchange: Exchange, stop: Callable[[], None]
    ) -> None:
        self._recorder, self._usage, self._progress, self._stop = recorder, usage, progress, stop
        self._growth, self._exchange = Growth(recorder, usage), exchange
        self._points: defaultdict[object, _Point] = defaultdict(_Point)
        self._is_looking = self._has_stopped = False
        # The user's functions that a loop was seen in, by file and name.
        self._functions: set[tuple[str, str]] = set()
        self._unseen: dict[str, Unseen] = {}
        # They are moved on with the script's own counters.
        self._counts = SimpleNamespace(steps=0)
        self.has_skipped = False
        self.steps_per_epoch: int | None = None
        # Whether the last skip made tensors longer, and where on the tape the first loop ended whose lists were filled.
        self._has_lengthened = False
        self._lists_filled_at: int | None = None
        self._process = os.getpid()

    def install(self) -> None:
        instrumentation.install()
        replace(DataLoader, "__iter__", self._start_epoch)

    def start(self) -> None:
        """Note which process runs the script. Its forks only prepare data."""
        self._process = os.getpid()

    @property
    def steps(self) -> int:
        """The optimizer steps that the run stands for."""
        steps: int = self._counts.steps
        return steps

    def after_step(self, is_new_step: bool) -> None:
        """An optimizer has stepped, or without one a backward pass has ended. Several side by side make one step."""
        self._counts.steps += is_new_step
        self._look("step")
        if self._progress.steps >= _MOST_STEPS:
            self._give_up("its steps do not repeat in a way that could be skipped")

    def after_accumulation(self) -> None:
        """A backward pass has ended. The passes of the first steps all run, so that a whole step is timed."""
        if self._progress.is_steady:
            self._look(_WITHIN_STEP)

    def after_inference(self, model: torch.nn.Module) -> None:
        self._look(id(model), is_inference=True)

    def _start_epoch(self, original: Callable[[DataLoader[Any]], Iterator[Any]], loader: DataLoader[Any]) -> Any:
        if isinstance(loader, SideLoader) or os.getpid() != self._process:
            return original(loader)
        self._look(id(loader), is_at_start=True)
        epoch = Epoch(loader, original(loader), id(loader))
        # A library may keep it where no survey finds it.
        probes.epochs[epoch.name] = epoch
        return epoch

    def _look(self, kind: object, is_at_start: bool = False, is_inference: bool = False) -> None:
        if self._is_looking or self._recorder.scope is not None or os.getpid() != self._process:
            return
        frame = sys._getframe(1)
        calls = tuple(_calls_leading_to(frame))
        self._functions.update((code.co_filename, code.co_name) for code, _ in calls)
        point = self._points[kind, calls]
        has_trained, point.backward_passes = (
            point.backward_passes != self._progress.backward_passes,
            self._progress.backward_passes,
        )
        if is_inference and has_trained:
            # As a teacher is called in each step. That loop is seen from its optimizer.
            point.passes = 0
            point.rounds.forget_last_round()
            return
        if kind == _WITHIN_STEP:
            point.rounds.keeps_all_events = True
            if point.steps != self._progress.steps:
                # The first pass of a step is not looked at, so this costs a script without accumulation nothing.
                point.steps, point.passes = self._progress.steps, 0
                point.rounds.forget_last_round()
                return
        if is_at_start and point.positions[-1] == len(self._recorder.tape):
            return
        point.passes += 1
        self._exchange.end_round(id(point))
        if (
            point.passes >= 2 * _ROUNDS_LOOKED_AT
            and point.passes - (1 << point.passes.bit_length() - 1) >= _ROUNDS_LOOKED_AT
        ):
            point.rounds.forget_last_round()
            return
        self._is_looking = True
        try:
            with own_work():
                is_endless = self._skip_if_possible(point, frame, is_at_start)
        except InternalError as error:
            # What the skipped rounds keep has filled the card, and the script is ready to catch that.
            if isinstance(error.__cause__, torch.OutOfMemoryError):
                raise error.__cause__ from None
            raise
        finally:
            self._is_looking = False
        if is_endless and kind == "step":
            self._give_up("nothing says when this loop ends")

    def _skip_if_possible(self, point: _Point, frame: FrameType, is_at_start: bool) -> bool:
        """Return whether the loop has gone on for long with no end in sight."""
        for site in list(probes.loops):
            probes.on_start.setdefault(site, partial(self._look, site, is_at_start=True))
        now = self._quantities(frame)
        is_usual = point.rounds.observe(now)
        point.count_steps(self.steps, is_usual)
        is_unsettled = point.follow_growth(self._growth.census(), len(self._recorder.tape)) or bool(
            point.rounds.unsettled
        )
        steps = point.rounds.steps
        if not is_usual or (_STEPS in steps and not self._progress.is_steady):
            return False
        # What an event has added in the round after a skip is no sign of growth.
        is_unsettled = is_unsettled and not point.has_skipped
        if (is_unsettled or point.rounds.lacks_any) and point.rounds.usual_in_a_row < _ROUNDS_TO_SETTLE:
            return False
        if is_unsettled:
            point.keeps_periods = any(
                isinstance(found, Length) and path in point.rounds.unsettled for path, found in now.items()
            )
        epochs = [
            (found.epoch, steps[path])
            for path, found in now.items()
            if isinstance(found, EpochPosition) and path in steps
        ]
        if _STEPS in steps and epochs and (length := epochs[0][0].length) is not None:
            self.steps_per_epoch = self.steps_per_epoch or -(-length * steps[_STEPS] // epochs[0][1])
        patterns = self._growth.patterns(point.growing, since=point.positions[0])
        skip = point.rounds.plan(now, is_at_start, point.keeps_periods)
        if (
            not point.keeps_periods
            and (skip.rounds or 0) * _bytes_of_a_round(now, steps, patterns) >= _SIGNIFICANT_BYTES
        ):
            point.keeps_periods = True
            skip = point.rounds.plan(now, is_at_start, keeps_periods=True)
        for site in skip.periodic if point.keeps_periods else ():
            # From one such event to the next is a longer round, in which all that it clears is seen.
            probes.on_period.setdefault(site, partial(self._look, site))
        if _STEPS in steps and (most := self._exchange.most_steps_skipped(self.steps)) is not None:
            skip = point.rounds.shorten(skip, most // steps[_STEPS])
        if skip.rounds is not None and skip.rounds >= _LEAST_SKIPPED:
            log.debug(__name__, "skipping %d rounds at %s", skip.rounds, own_place(frame))
            self._skip(point, now, patterns, skip.rounds)
            return False
        if skip.has_end or skip.rounds is not None or point.passes < _ROUNDS_WITHOUT_AN_END:
            return False
        for epoch, _ in epochs:
            epoch.end_now()
            self._note_unseen("the rest of a stream of data whose end is unknown", own_place(frame))
        return not epochs

    def _quantities(self, frame: FrameType) -> dict[Path, Quantity]:
        found = survey(frame, self._counts)
        for path, quantity in found.items():
            # Batches that happen to get longer by turns must not be taken for one tensor that grows.
            if isinstance(quantity, Length) and isinstance(quantity.array, FakeTensor):
                quantity.is_carried = self._recorder.contents.maker_of(quantity.array._handle.value) in _EXTENDING
            elif isinstance(quantity, Length):
                quantity.is_carried = path[-1] == 0
        return found | operand_counts()

    def _skip(self, point: _Point, now: dict[Path, Quantity], patterns: list[Pattern], rounds: int) -> None:
        self._growth.carry(patterns, rounds)
        self._has_lengthened = any(isinstance(now[path], Length) for path in point.rounds.steps)
        if any(isinstance(now[path], Items) for path in point.rounds.steps):
            for site, loop in list(probes.loops.items()):
                if any(path[:2] == ("loop", site) for path in point.rounds.steps) or isinstance(loop.iterator, Epoch):
                    weakref.finalize(loop, self._note_filled_lists)
        steps_before = self.steps
        point.rounds.skip(now, rounds)
        if _STEPS not in point.rounds.steps:
            # Epochs differ in their steps where gradients accumulate across their ends.
            self._counts.steps += point.usual_steps * rounds // point.usual_rounds
        point.steps_before = self.steps
        self._exchange.skip_rounds(id(point), rounds, (steps_before, self.steps))
        point.census, point.passes = None, 0
        point.has_skipped = self.has_skipped = True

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
        is_about_layouts = isinstance(error, OperatorError) or ERROR_SCOPE in vars(error)
        may_use_lists = ERROR_SCOPE not in vars(error) and len(self._recorder.tape) > (
            self._lists_filled_at or math.inf
        )
        if is_about_layouts and not self._has_lengthened and not may_use_lists:
            return None
        return "the script failed after rounds of a loop were skipped, which may be the cause; --steps N skips none"


def _bytes_of_a_round(now: dict[Path, Quantity], steps: dict[Path, int], patterns: list[Pattern]) -> int:
    lengths = [
        found.bytes_of(steps[path]) for path, found in now.items() if isinstance(found, Length) and path in steps
    ]
    return sum(lengths) + sum(pattern.nbytes for pattern in patterns)


def _calls_leading_to(frame: FrameType | None) -> Iterator[tuple[CodeType, int]]:
    while frame is not None:
        yield frame.f_code, frame.f_lasti
        frame = frame.f_back
