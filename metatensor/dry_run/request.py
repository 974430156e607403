"""What the command asks of the script's process, and what it gets back."""

from __future__ import annotations

from dataclasses import dataclass

from ..core.cards import Card
from ..symbolic.limits import Limits

# The part of an argument that `--fit` fills in.
PLACEHOLDER = "{}"


@dataclass(frozen=True)
class ScriptRequest:
    """A script with its arguments, and the machine that it should see."""

    # A path, or the name of a module if `is_module`.
    script: str
    arguments: tuple[str, ...]
    is_module: bool
    # None for a machine without a GPU.
    card: Card | None
    # Whether the user chose the card, so that the script has to fit it.
    must_fit_card: bool
    budget: int | None
    expandable_segments: bool
    # None stops in steady state.
    steps: int | None
    world_size: int | None
    fit: bool
    limits: Limits
    # Whether the user has chosen to do without the operating system's guard.
    unguarded: bool


@dataclass(frozen=True)
class Demand:
    """What one run needed, in bytes. `--fit` chooses the next value by these."""

    # What counts against `capacity`: the total on a card, or the live tensors for a budget.
    needed: int
    capacity: int
    # The most live bytes at the start of a backward pass. It grows with the batch even where the peak does not yet.
    before_backward: int

    @property
    def fits(self) -> bool:
        return self.needed <= self.capacity


@dataclass(frozen=True)
class Answer:
    """A run's report as text or as JSON data. Graphs stay in the process that made them."""

    shown: object
    status: int
    is_error: bool = False
    demand: Demand | None = None


@dataclass(frozen=True)
class Search:
    """The runs of `--fit`, by value. No value above `limit` fits, and None says that no such value was found."""

    answers: dict[int, Answer]
    largest: int
    limit: int | None
    # The value whose report is shown.
    shown: int
