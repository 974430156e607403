"""What one trace with general rounds keeps about its loops."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

from ...core.repeats import Repeat
from ...core.tape import Storage, next_serial
from ..dispatch import Recorder, current
from .assumptions import InductiveAssumptions, RoundIndex
from .support import LoopSupport


@dataclass(frozen=True)
class ProvedLoop:
    """A loop whose general round hands on the state that it got."""

    index: RoundIndex
    repeat: Repeat
    # The front end's marks at the repeat's `start`, `middle` and `stop`.
    marks: tuple[Hashable, ...]


@dataclass(eq=False)
class Induction:
    """The model's hooks find it by `running_induction`."""

    recorder: Recorder
    assumptions: InductiveAssumptions
    support: LoopSupport
    # By a loop's line and a path into its state: what differs in round 0 alone, and so does not grow. Traces add to it.
    steady: set[tuple[str, str]]
    loops: list[ProvedLoop] = field(default_factory=list)
    # The lists that hooked code has made, each under a serial number.
    lists: WeakValueDictionary[int, Any] = field(default_factory=WeakValueDictionary)
    # The storages whose contents are not those of a real run, each with the serial number from which that is so.
    made_up: list[tuple[int, Storage]] = field(default_factory=list)
    # Those of them whose tensors stand for others at other offsets too.
    made_up_storages: set[Storage] = field(default_factory=set)

    def number(self, size: object) -> Any:
        """A size as the model should get it."""
        return self.support.adapter.number(self.assumptions.simplify(size))

    def note_made_up(self, tensors: Iterable[Any]) -> None:
        """Note tensors that stand for others, whose values differ."""
        serial = next_serial()
        for tensor in tensors:
            storage = self.recorder.own(tensor._handle).value.storage
            self.made_up.append((serial, storage))
            self.made_up_storages.add(storage)


active_induction: ContextVar[Induction | None] = ContextVar("metatensor_induction", default=None)


def running_induction() -> Induction | None:
    """The induction of the trace that is running, if it has one."""
    induction = active_induction.get()
    return induction if induction is not None and induction.recorder is current() else None
