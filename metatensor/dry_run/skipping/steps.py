"""The optimizer steps that a run stands for, with those of the rounds that it skips."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import NamedTuple


class _Mark(NamedTuple):
    """The counts at the end of a round."""

    steps: int
    passes: int
    # The backward passes since the last step.
    pending: int


@dataclass
class StepsOfLoop:
    """What the rounds of one loop have added to the counts."""

    marks: deque[_Mark] = field(default_factory=lambda: deque([_Mark(0, 0, 0)], maxlen=2))
    steps_of_last_round: int = 0
    usual_rounds: int = 0
    usual_steps: int = 0
    # Whether its rounds end at different points of an accumulation.
    cuts_steps: bool = False


class StepCount:
    """Counts steps and backward passes. Where gradients accumulate across rounds, the passes tell the steps."""

    def __init__(self) -> None:
        # A survey moves this on with the script's own counters.
        self.surveyed = SimpleNamespace(steps=0)
        self._passes = self._pending = self._passes_of_a_step = 0
        self._is_pending_exact = True

    @property
    def steps(self) -> int:
        steps: int = self.surveyed.steps
        return steps

    def add_pass(self) -> None:
        self._passes += 1
        self._pending += 1

    def add_step(self) -> None:
        self.surveyed.steps += 1
        if self._is_pending_exact:
            self._passes_of_a_step = self._pending
        self._pending, self._is_pending_exact = 0, True

    def end_round(self, loop: StepsOfLoop, is_usual: bool) -> bool:
        """Return whether the round is usual by its steps too. One that a whole stage of training fell into is not."""
        last = loop.marks[-1]
        steps = self.steps - last.steps
        is_usual = is_usual and abs(steps - loop.steps_of_last_round) <= max(1, steps // 2)
        loop.steps_of_last_round = steps
        if is_usual:
            loop.usual_rounds += 1
            loop.usual_steps += steps
            loop.cuts_steps |= self._pending != last.pending
        loop.marks.append(_Mark(self.steps, self._passes, self._pending))
        return is_usual

    def skip(self, loop: StepsOfLoop, rounds: int, is_within_step: bool) -> None:
        """Count the rounds that have just been skipped. Steps that are the same in each have been moved on already."""
        earlier, last = loop.marks
        passes = (last.passes - earlier.passes) * rounds
        self._passes += passes
        if is_within_step:
            self._pending += passes
        elif loop.cuts_steps and self._passes_of_a_step:
            steps, self._pending = divmod(self._pending + passes, self._passes_of_a_step)
            self.surveyed.steps, self._is_pending_exact = last.steps + steps, False
        elif self.steps == last.steps:
            self.surveyed.steps += loop.usual_steps * rounds // loop.usual_rounds
        loop.marks.append(_Mark(self.steps, self._passes, self._pending))
