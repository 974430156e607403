"""What a dry run found."""

from __future__ import annotations

from dataclasses import dataclass

from ...analysis.memory.remedies import Remedy
from ...api.breakdown import Breakdown
from ...api.memory import Fit, Memory
from ...api.program import Program
from ...runtime.errors import Operand
from ...runtime.locations import SourceLocation
from ..answers import Demand, Ending
from ..isolation import Effects
from ..libraries.loaders import ShortBatch
from ..ranks.history import History
from ..unseen import Unseen
from .leaks import Leak
from .models import Batch
from .phases import Phase


class ScriptMemory(Memory):
    """A script's weights come and go, so they are counted in its modules and not in its graph."""

    def __init__(self, program: Program, parameter_count: int) -> None:
        super().__init__(program)
        self._parameter_count = parameter_count

    @property
    def parameter_count(self) -> int:
        return self._parameter_count


@dataclass(frozen=True)
class Measured:
    """The memory of the run as far as it got."""

    memory: Memory
    at: Breakdown
    # None if there is nothing to fit in.
    fit: Fit | None
    demand: Demand | None
    leak: Leak | None
    # The step at which the leak fills the card or the budget.
    full_at_step: int | None
    phases: list[Phase]
    # None unless it does not fit.
    advice: list[Remedy] | None


@dataclass(frozen=True)
class ScriptResult:
    """An `error`, or what was `measured`, or both if the script failed after it had called a model."""

    ending: Ending
    error: Exception | None
    # The user's own lines that the error came through, from the innermost.
    error_lines: list[SourceLocation]
    operands: tuple[Operand, ...]
    measured: Measured | None
    # The optimizer steps that were run, and those that they stand for.
    steps: int
    steps_of_run: int
    steps_per_epoch: int | None
    unseen: list[Unseen]
    backward_passes: int
    batches: dict[Batch, int]
    short_batch: ShortBatch | None
    effects: Effects
    warnings: list[str]
    expandable_segments: bool
    history: History
