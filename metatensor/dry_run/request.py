"""What the command asks of the script's process."""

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
    # None runs the whole script, and skips the rounds of loops that repeat.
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
