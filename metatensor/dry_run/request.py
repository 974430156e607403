"""What the command asks of the script's process, and what it gets back."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ..core.cards import Card
from ..symbolic import SpecError
from ..symbolic.limits import Limits

# The part of an argument that `--fit` fills in.
PLACEHOLDER = "{}"
# The part of an argument that each rank fills in, spelled as torchrun does.
LOCAL_RANK = "${local_rank}"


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
    # What the command line or a launcher adds to the environment.
    variables: Mapping[str, str] = field(default_factory=dict)
    # For an installed command: the function that it calls, as `package.cli:main`.
    entry_point: str | None = None
    # The machine has at least this many GPUs, and one for each of its ranks.
    gpus: int = 1
    # The machines over which the ranks are spread evenly.
    nodes: int = 1
    # A program that started this one, and is more than a launcher.
    launched_by: str | None = None
    # What follows `python -c`. `script` is then "-c", as `sys.argv[0]` is.
    code: str | None = None

    def with_ranks(self, ranks_of_node: int, nodes: int) -> ScriptRequest:
        """Return the request for the ranks that a launcher starts."""
        ranks = ranks_of_node * nodes
        if ranks < 1 or self.world_size not in (None, ranks):
            remedy = "it needs at least 1" if ranks < 1 else f"--world-size says {self.world_size}; leave that out"
            raise SpecError(f"the command's number of ranks is {ranks}, but {remedy}")
        return replace(self, world_size=ranks, nodes=nodes)


class Handover(NamedTuple):
    """What a program was about to start when its dry run ended, for the next one to run."""

    # None if the program starts itself again.
    command: list[str] | None
    # The program's own, as `--fit` had filled them in.
    arguments: list[str]
    variables: dict[str, str]
    # None for one process without a rank.
    ranks_of_node: int | None
    nodes: int
    gpus: int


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
    # The HTML that stands before the report, and that after it.
    before: str
    after: str


@dataclass(frozen=True)
class Answer:
    """A run's report as text or as JSON data. Graphs stay in the process that made them."""

    shown: object
    status: int
    is_error: bool = False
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

    answers: dict[int, Answer]
    largest: int
    limit: int | None
    # The value whose report is shown.
    shown: int
