"""The phases of a run, such as training and evaluation, and the peak of each."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass

from ...api.breakdown import Breakdown
from ...core.operators import Family
from ...core.tape import Node
from ...runtime.locations import SourceLocation, frames_outward

SET_UP, TRAINING, EVALUATION, GENERATION, SAVING = "set-up", "training", "evaluation", "generation", "saving"
AFTER_TRAINING = "after training"


@dataclass(frozen=True)
class Phase:
    """The most that was alive in all stretches of one kind, in bytes."""

    name: str
    # None on a machine without a GPU.
    card_peak: int | None
    host_peak: int
    # Where the peak on the card was, or without one that on the host.
    place: SourceLocation
    # The steps of each of its stretches.
    spans: Sequence[range] = ()


class Phases:
    """Notes where on the tape each stretch begins."""

    def __init__(self, tape: Sequence[Node]) -> None:
        self._tape = tape
        self._starts: list[tuple[int, str]] = [(0, SET_UP)]
        # The calls of a model without training since the last step began, and where the first of them is in `_starts`.
        self._inferences = self._first_inference = 0
        # Where the stretch after the last step is in `_starts`.
        self._after_last_step: int | None = None

    def _begin(self, name: str, takes_copies: bool = False) -> None:
        """With `takes_copies`, the phase starts with the copies just before it, which bring its batch to the card."""
        earliest, current = self._starts[-1]
        if current == name:
            return
        start = len(self._tape)
        while takes_copies and start > earliest and self._tape[start - 1].call.operator.family is Family.CONVERSION:
            start -= 1
        self._starts.append((start, name))

    def begin_training(self) -> None:
        # A lone call just before belongs to the step, as a teacher's or a frozen encoder's does.
        if (
            0 < self._inferences <= 2
            and self._starts[-1][1] == EVALUATION
            and self._first_inference == len(self._starts) - 1
        ):
            self._starts[-1] = self._starts[-1][0], TRAINING
        self._inferences = 0
        self._begin(TRAINING)

    def begin_inference(self) -> None:
        name = GENERATION if _is_called_from("generate") else EVALUATION
        self._begin(name, takes_copies=self._starts[-1][1] == AFTER_TRAINING)
        self._first_inference = self._first_inference if self._inferences else len(self._starts) - 1
        self._inferences += 1

    def begin_saving(self) -> None:
        # PyTorch pickles a storage with `torch.save`, also where a library only checks that it can be pickled.
        if not _is_called_from("__reduce__"):
            self._begin(SAVING)

    def end_step(self) -> None:
        """Note that a step has ended. What follows counts as after training, unless another step comes."""
        self.begin_training()
        self.continue_training()
        self._begin(AFTER_TRAINING)
        self._after_last_step = len(self._starts) - 1

    def continue_training(self) -> None:
        """Count what followed the last step as training, since another step has come, or would have."""
        if self._after_last_step is not None:
            self._starts[self._after_last_step] = self._starts[self._after_last_step][0], TRAINING

    def peaks(self, at: Breakdown, nodes: Sequence[Node]) -> list[Phase]:
        """In the order in which they first occur."""
        host = at.timeline_on("cpu")
        card = at.timeline if at.device.startswith("cuda") else None
        ends = [start for start, _ in self._starts[1:]] + [len(nodes)]
        steps: dict[str, list[int]] = {}
        for (start, name), end in zip(self._starts, ends):
            steps.setdefault(name, []).extend(range(start, min(end, len(nodes))))
        found = []
        for name, own in steps.items():
            if own:
                fullest = max(own, key=(card or host).__getitem__)
                spans = [range(start, end) for (start, other), end in zip(self._starts, ends) if other == name]
                on_card, on_host = card[fullest] if card else None, max(host[step] for step in own)
                found.append(Phase(name, on_card, on_host, nodes[fullest].place, spans))
        return found


def _is_called_from(prefix: str) -> bool:
    """Whether a function whose name starts with `prefix` is running."""
    return any(frame.f_code.co_name.startswith(prefix) for frame in frames_outward(sys._getframe()))
