"""What one rank's run leaves for the ranks after it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ...runtime.locations import SourceLocation
from ..unseen import Unseen

# The ranks of a process group, by their numbers in the default group.
Group = tuple[int, ...]
# A sender's and a receiver's number in their group.
Route = tuple[int, int]
# Pickled objects in the order of their sending. None stands for one that is not known.
Objects = dict[Route, list[bytes | None]]
BUFFER_BROADCAST = "DDP's broadcast of buffers"


class Collective(NamedTuple):
    """One call that every rank of a group has to make."""

    kind: str
    group: Group
    # The dtype and the number of elements on which the ranks have to agree, or nothing.
    size: str
    place: SourceLocation
    # Equal for calls with the same stack.
    site: int
    # The rank that sends, if only one does.
    source: int | None
    # What this rank has put in, if it is small and known.
    data: bytes | None
    # Equal where NCCL is used from the same card.
    card: tuple[object, ...] | None
    # The rank's `History.doubt` before this call.
    doubt: str | None


class Message(NamedTuple):
    """A send to one other rank, or a receive from it."""

    is_send: bool
    group: Group
    # The other rank, by its number in the default group. None receives from any.
    peer: int | None
    tag: int
    # The dtype and the number of elements, and the bytes. Nothing for Python objects.
    size: str
    nbytes: int
    # Whether the rank does nothing more until the other has made its call.
    waits: bool
    place: SourceLocation
    site: int
    # What is sent, if it is small and known.
    data: bytes | None
    doubt: str | None

    @property
    def kind(self) -> str:
        return "send" if self.is_send else "recv"


class SkippedRounds(NamedTuple):
    """Rounds of a loop that were skipped, and that would have made collectives."""

    rounds: int
    groups: frozenset[Group]
    # The optimizer steps that had been taken before the skip, and those after it.
    steps: tuple[int, int]


class WrittenPath(NamedTuple):
    """A file, a link or a folder that a rank has made."""

    path: str
    # Where a file's copy lies, or what a link points to. None for a folder.
    contents: str | None
    is_link: bool = False


@dataclass
class History:
    """A rank's collectives in their order, with what it had written to files by then."""

    rank: int = 0
    # How many processes the launcher or `spawn` starts, and how often the script has called `spawn`.
    processes: int = 1
    spawns: int = 0
    # None if it has started no process group.
    rank_in_group: int | None = None
    # The ranks of its pipeline, if it is a stage of one.
    stages: list[int] = field(default_factory=list)
    # The objects that it has sent to single ranks, and those that it has taken a later stage to send.
    sent_objects: Objects = field(default_factory=dict)
    foreseen_objects: Objects = field(default_factory=dict)
    # Whether any of the latter is a guess, and not from an earlier run of that stage.
    has_guessed: bool = False
    events: list[Collective | Message | SkippedRounds] = field(default_factory=list)
    # By site: how many calls the run stands for, where skipping has left that exact.
    totals: Counter[int] = field(default_factory=Counter)
    # By a collective's group and its number there: what was written since the one before.
    written: dict[tuple[Group, int], list[WrittenPath]] = field(default_factory=dict)
    # The optimizer steps that the run stands for.
    steps: int = 0
    # Whether the script came to its end, as against being stopped.
    has_ended: bool = False
    # Why its collectives may differ from those of a real run.
    doubt: str | None = None
    # The bytes by which the fullest rank is chosen.
    fullness: int = 0
    # The most live bytes on each of its devices.
    peaks: dict[str, int] = field(default_factory=dict)
    unseen: list[Unseen] = field(default_factory=list)
    # What is left open about this rank, or about its agreement with earlier ones.
    open_questions: list[str] = field(default_factory=list)

    def collectives(self) -> list[Collective]:
        return [event for event in self.events if isinstance(event, Collective)]

    def messages(self) -> list[Message]:
        return [event for event in self.events if isinstance(event, Message)]

    def skips(self) -> list[SkippedRounds]:
        return [event for event in self.events if isinstance(event, SkippedRounds)]

    def next_step_run(self, step: int) -> int:
        """The first step from `step` on that this rank has not skipped."""
        skips = [skip.steps for skip in self.skips()]
        return next((after for before, after in skips if before <= step < after), step)


class Turn(NamedTuple):
    """A rank that is to be run, with what is known of the others."""

    rank: int
    earlier: Sequence[History]
    # What the stages of a pipeline have sent when they were last run.
    known_objects: Objects
