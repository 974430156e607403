"""What the command gets back from the script's process. None of it needs PyTorch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple


class Ending(Enum):
    """Why a run stopped."""

    STEADY = "steady state"
    STEPS = "steps"
    FINISHED = "script ended"
    LIMIT = "limit"
    ERROR = "error"


@dataclass(frozen=True)
class Demand:
    """What one run needed, in bytes. `--fit` chooses the next value by these."""

    # What counts against `capacity`: the total on a card, or the live tensors for a budget.
    needed: int
    capacity: int
    # The most live bytes at the start of a backward pass. It grows with the batch even where the peak does not yet.
    before_backward: int
    # Also False where the script caught an error for lack of memory, and did not get past it.
    fits: bool


@dataclass(frozen=True)
class RanksRun:
    """Which ranks of a distributed script were run."""

    count: int
    numbers: list[int]
    # The one whose report is shown: that with an error, or else the fullest.
    shown: int
    # What was not seen of the later ones.
    open_questions: list[str]
    # By rank: the most live bytes on each of its devices.
    peaks: dict[int, dict[str, int]]


class Page(NamedTuple):
    """The parts of what `--html` writes. The report is still text, since later ranks add to it."""

    name: str
    report: str
    # The lines on a step's time, which stand below the heading.
    times: str
    # The HTML that stands before the report, and that after it.
    before: str
    after: str


@dataclass(frozen=True)
class ScriptAnswer:
    """A run's report as text or as JSON data. Graphs stay in the process that made them."""

    shown: object
    status: int
    is_error: bool = False
    # The answer in one line, and what was not seen, which stands beside it wherever it is shown.
    headline: str = ""
    unseen: Sequence[str] = ()
    demand: Demand | None = None
    is_cut_off: bool = False
    ranks: RanksRun | None = None
    # The modelled time of a step.
    seconds: float | None = None
    # What `--html` and `--snapshot` write. The script's process can change no file, so the command does that.
    page: Page | None = None
    snapshot: bytes | None = None


@dataclass(frozen=True)
class Search:
    """The runs of `--fit`, by value. No value above `limit` fits, and None says that no such value was found."""

    answers: dict[int, ScriptAnswer]
    largest: int
    limit: int | None
    # The value whose report is shown.
    shown: int
