"""The start and the end of a trace with general rounds."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from ...core.repeats import Repeat
from ...core.tape import Storage, has_handle
from ...core.trees import TrackedList
from ...graph.structure import KEEP, Rebuilder
from ...symbolic import Size, Symbol
from .assumptions import NotProvedError, RoundIndex
from .induction import Induction, active_induction
from .lists import RepeatedList, by_positions, set_entries
from .sequences import Symbolic


@dataclass(frozen=True)
class GeneralRounds:
    """What a trace found of its loops. Its graph still has their indices in it."""

    # The loops that went through, each with its stretch of the forward pass.
    forward: Mapping[RoundIndex, Repeat]
    backward: Sequence[Repeat]
    # By the name of each index, whether or not its loop came to an end.
    final_values: Mapping[str, Size]
    # Storages with serial numbers: from when their contents are not real, and when the model read them.
    made_up: Sequence[tuple[int, Storage]]
    contents_read: Sequence[tuple[int, Storage]]
    # The symbols of the values that decide a number of rounds.
    counts: Set[Symbol]


@contextmanager
def inducting(induction: Induction) -> Iterator[None]:
    """Turn the hooks on. Afterwards, no list that the model kept is in the way of those who put its state back."""
    token = active_induction.set(induction)
    try:
        yield
    finally:
        active_induction.reset(token)
        for items in list(induction.lists.values()):
            if isinstance(items, RepeatedList):
                set_entries(items, ())
            vars(items).clear()


def exported(result: Any) -> Any:
    """The result with plain lists. A part whose number of items is a formula becomes a dict, or ends the proof.

    The result as a whole keeps its type, so it may not be such a list.
    """

    def plain(item: Any, path: str) -> Any:
        if type(item) is RepeatedList and item is not result and item.induction.assumptions.follows_values:
            return rebuild(by_positions(item), path)
        if issubclass(type(item), Symbolic):
            item.induction.assumptions.give_up("the result has a sequence whose length is a size")
        if type(item) is TrackedList:
            return rebuild(list(item), path)
        return item if has_handle(item) else KEEP

    rebuild = Rebuilder(plain)
    return rebuild(result)


def general_rounds(induction: Induction) -> GeneralRounds:
    """Sum up the loops of a trace that has ended. The traceback of an error may have kept one open."""
    assumptions, support = induction.assumptions, induction.support
    for index in list(assumptions.open):
        assumptions.close_index(index, is_finished=False)
    if induction.loops and (reason := support.failure()) is not None:
        assumptions.failure = assumptions.failure or NotProvedError(reason, place=induction.loops[0].index.place)
    return GeneralRounds(
        forward={loop.index: loop.repeat for loop in induction.loops},
        backward=[repeat for loop in induction.loops for repeat in support.backward_repeats(loop.repeat, loop.marks)],
        final_values=assumptions.final_values,
        made_up=induction.made_up,
        contents_read=assumptions.contents_read,
        counts=assumptions.counts,
    )
