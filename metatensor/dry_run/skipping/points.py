"""A point that a script passes in each round of a loop: when to look at it, and when enough has been seen."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

from .growth import Pattern
from .quantities import Length, Quantity
from .rounds import Rounds, Skip
from .steps import StepsOfLoop
from .survey import Path

# Rounds that allow no skip are looked at less and less: this many in a row, after each power of two.
_ROUNDS_LOOKED_AT = 8
# Rounds that are run in the hope that something which got longer settles to a fixed amount.
_ROUNDS_TO_SETTLE = 4
# Growth of this many bytes in one skip could be a wrong answer if a periodic event would have cleared it.
_SIGNIFICANT_BYTES = 16 << 20


class Occasion(Enum):
    """What has brought the script to a point."""

    STEP = auto()
    # A backward pass that no step has followed yet.
    ACCUMULATION = auto()
    # A call of a model that does not train.
    INFERENCE = auto()
    # An inner loop or a pass over a DataLoader is about to begin.
    START = auto()
    # A condition such as `step % 100 == 0` holds.
    PERIOD = auto()


@dataclass
class Point:
    """What is known of a loop from one point in it."""

    occasion: Occasion
    rounds: Rounds = field(default_factory=Rounds)
    steps: StepsOfLoop = field(default_factory=StepsOfLoop)
    # Since the last skip.
    passes: int = 0
    has_skipped: bool = False
    # Whether its loop has grown by enough that each periodic event must be run, to see what that clears.
    keeps_periods: bool = False
    # Where on the tape the last rounds ended.
    positions: deque[int] = field(default_factory=lambda: deque([0], maxlen=3))
    # By site: how many more tensors each round leaves alive.
    growing: dict[object, int] = field(default_factory=dict)
    # By site: how many tensors were alive, how many the last round added, and what two rounds in a row have added.
    _census: Counter[object] | None = None
    _added: Counter[object] = field(default_factory=Counter)
    _known_added: dict[object, int] = field(default_factory=dict)
    # How far training had come at the last visit.
    _training_done: int = 0

    def __post_init__(self) -> None:
        self.rounds.keeps_all_events = self.occasion is Occasion.ACCUMULATION

    def ends_a_round(self, steps: int, backward_passes: int, position: int) -> bool:
        """Note a visit, with the run's counts and the tape's length. Return whether a round has ended with it."""
        if self.occasion is Occasion.START:
            return self.positions[-1] != position
        if self.occasion is Occasion.INFERENCE:
            # Training in between means that this is a teacher, say. That loop is seen from its optimizer.
            return self._is_uninterrupted(backward_passes)
        # The first pass of a step is not looked at, so a script without accumulation pays nothing.
        return self.occasion is not Occasion.ACCUMULATION or self._is_uninterrupted(steps)

    def _is_uninterrupted(self, training_done: int) -> bool:
        if training_done == self._training_done:
            return True
        self._training_done, self.passes = training_done, 0
        self.rounds.forget_last_round()
        return False

    def is_worth_a_look(self) -> bool:
        """Count a round, and return whether to survey it."""
        self.passes += 1
        beyond_power_of_two = self.passes - (1 << self.passes.bit_length() - 1)
        if beyond_power_of_two < _ROUNDS_LOOKED_AT:
            return True
        self.rounds.forget_last_round()
        return False

    def follow_growth(self, census: Counter[object], position: int) -> bool:
        """Note which sites have more tensors with each round. Return whether anything may yet turn out to grow so."""
        self.positions.append(position)
        earlier, self._census = self._census, census
        added = Counter[object]() if earlier is None else census - earlier
        if earlier is not None:
            self.growing = {
                site: count
                for site, count in added.items()
                if count in (self._added[site], self._known_added.get(site))
            }
            self._known_added |= self.growing
        self._added = added
        # What an event has added in the round after a skip is no sign of growth.
        return not self.has_skipped and (len(self.growing) < len(added) or bool(self.rounds.unsettled))

    def has_seen_enough(self, now: Mapping[Path, Quantity], is_unsettled: bool) -> bool:
        """Whether to stop waiting for rounds to settle. A length that has not may be cleared by a periodic event."""
        is_incomplete = self.rounds.lacks_any or (self.rounds.has_new_conditions and not self.has_skipped)
        if (is_unsettled or is_incomplete) and self.rounds.usual_in_a_row < _ROUNDS_TO_SETTLE:
            return False
        if is_unsettled:
            self.keeps_periods = any(isinstance(now[path], Length) for path in self.rounds.unsettled)
        return True

    def plan(self, now: Mapping[Path, Quantity], patterns: list[Pattern]) -> Skip:
        """How far the loop can be moved on. If much would grow on the way, that is only to its next periodic event."""
        is_at_start = self.occasion is Occasion.START
        skip = self.rounds.plan(now, is_at_start, self.keeps_periods)
        if self.keeps_periods or (skip.rounds or 0) * self._bytes_of_a_round(now, patterns) < _SIGNIFICANT_BYTES:
            return skip
        self.keeps_periods = True
        return self.rounds.plan(now, is_at_start, keeps_periods=True)

    def _bytes_of_a_round(self, now: Mapping[Path, Quantity], patterns: list[Pattern]) -> int:
        moving = [(now[path], step) for path, step in self.rounds.steps.items()]
        lengths = [quantity.bytes_of(step) for quantity, step in moving if isinstance(quantity, Length)]
        return sum(lengths) + sum(pattern.nbytes for pattern in patterns)

    def skip(self, now: Mapping[Path, Quantity], rounds: int) -> None:
        self.rounds.skip(now, rounds)
        self._census, self.passes, self.has_skipped = None, 0, True
