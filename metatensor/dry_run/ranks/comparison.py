"""Comparing the collectives of two ranks.

As long as both have skipped the same rounds, their calls are matched one by one, as a back end matches them. Beyond
that, only two things count: a call that one of them never makes, and a call that they make a different number of times.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import NamedTuple

from ...runtime.errors import OperatorError
from ...runtime.locations import SourceLocation
from .history import BUFFER_BROADCAST, Collective, Group, History, Message, SkippedRounds

_OWN_VALUES = "they exchange values that differ, and a dry run gives each rank its own"


class CollectiveError(OperatorError, RuntimeError):
    """Ranks would wait for each other for ever, or their back end would refuse a call."""


class Disagreement(NamedTuple):
    """Where two ranks part."""

    summary: str
    # Each rank's number, with what it does there and where.
    sides: list[tuple[int, str, SourceLocation | None]]
    # Why a real run may agree all the same. None makes it a fault.
    doubt: str | None

    def error(self) -> CollectiveError:
        lines = [f"  rank {rank} {does} {place.with_source() if place else ''}" for rank, does, place in self.sides]
        return CollectiveError("\n".join(map(str.rstrip, [self.summary, *lines])))

    @property
    def place(self) -> SourceLocation:
        return next(place for _, _, place in self.sides if place)

    def question(self) -> str:
        ranks = " and ".join(str(rank) for rank, _, _ in self.sides)
        where = f" at {self.place.position}" if self.place.file else ""
        return f"whether ranks {ranks} make the same collectives{where}, as {self.doubt}"


def disagreements(earlier: History, later: History) -> Iterator[Disagreement]:
    """The first disagreement in each process group that has both ranks."""
    groups = dict.fromkeys(call.group for call in [*earlier.collectives(), *later.collectives()])
    for group in groups:
        is_shared = earlier.rank_in_group in group and later.rank_in_group in group
        if is_shared and (found := _Comparison(earlier, later, group).first_disagreement()) is not None:
            yield found


def exchange_different_values(earlier: History, later: History) -> bool:
    """Whether the later rank has gone on with its own values where a real one would have had both ranks'."""
    sent = {(call.site, call.data) for call in earlier.collectives() if call.data is not None}
    sites = {site for site, _ in sent}
    own = [call for call in later.collectives() if call.source is None and call.data is not None]
    return any(call.site in sites and (call.site, call.data) not in sent for call in own)


def _events_in(history: History, group: Group) -> list[Collective | SkippedRounds]:
    return [
        event
        for event in history.events
        if not isinstance(event, Message)
        and (event.group == group if isinstance(event, Collective) else group in event.groups)
    ]


def _does(call: Collective | None) -> tuple[str, SourceLocation | None]:
    if call is None:
        return "has come to the script's end", None
    size = f" of {call.size}" if call.size else ""
    source = "" if call.source is None else f" from rank {call.source}"
    return f"is in {call.kind}{size}{source}", call.place


def _values_vary(calls: Sequence[Collective]) -> bool:
    by_site = defaultdict(set)
    for call in calls:
        by_site[call.site].add(call.data)
    return any(len(values - {None}) > 1 for values in by_site.values())


class _Comparison:
    """Two ranks' calls in one process group."""

    def __init__(self, earlier: History, later: History, group: Group) -> None:
        self._earlier, self._later = earlier, later
        self._events = _events_in(earlier, group), _events_in(later, group)
        self._doubt: str | None = None

    def first_disagreement(self) -> Disagreement | None:
        for first, second in zip_longest(*self._events):
            if (first is None and not self._earlier.has_ended) or (second is None and not self._later.has_ended):
                return None
            if isinstance(first, SkippedRounds) or isinstance(second, SkippedRounds):
                if first != second:
                    return self._disagreement_in_totals()
            elif (found := self._disagreement_between(first, second)) is not None:
                return found
        return None

    def _found(self, summary: str, first: Collective | None, second: Collective | None) -> Disagreement:
        sides = [(self._earlier.rank, *_does(first)), (self._later.rank, *_does(second))]
        return Disagreement(summary, sides, self._doubt)

    def _disagreement_between(self, first: Collective | None, second: Collective | None) -> Disagreement | None:
        self._doubt = self._doubt or (first or self._earlier).doubt or (second or self._later).doubt
        if first is None or second is None:
            if first is not None and first.source == self._earlier.rank_in_group:
                self._doubt = self._doubt or "a rank need not wait for what it broadcasts to arrive"
            return self._found("the run would hang or abort: one rank waits for another that has ended", first, second)
        if (first.kind, first.source) != (second.kind, second.source):
            return self._found("the run would hang: its ranks wait in different collectives", first, second)
        if first.card is not None and first.card == second.card:
            summary = (
                f"NCCL refuses two ranks on the same card, and both use {first.card[0]}; "
                "call torch.cuda.set_device with the local rank first"
            )
            return self._found(summary, first, second)._replace(doubt=None)
        if first.size != second.size and self._doubt is None:
            return self._found("the run would hang or abort: its ranks send tensors of different sizes", first, second)
        if first.source is None and first.data != second.data:
            self._doubt = self._doubt or _OWN_VALUES
        return None

    def _disagreement_in_totals(self) -> Disagreement | None:
        if not (self._earlier.has_ended and self._later.has_ended):
            return None
        self._doubt = self._doubt or self._earlier.doubt or self._later.doubt
        # Whichever broadcast of buffers comes next on one rank meets the next on the other, from any line.
        first, second = (
            [event for event in events if isinstance(event, Collective) and event.kind != BUFFER_BROADCAST]
            for events in self._events
        )
        return self._call_of_one_rank(first, second) or self._call_with_two_counts(first, second)

    def _call_of_one_rank(self, first: list[Collective], second: list[Collective]) -> Disagreement | None:
        shared = {call.site for call in first} & {call.site for call in second}
        only_first, only_second = (
            {call.kind: call for call in reversed(calls) if call.site not in shared} for calls in (first, second)
        )
        # The same kind of call in the two branches of an `if` makes a pair.
        for kind in sorted(only_first.keys() ^ only_second.keys()):
            call = only_first.get(kind) or only_second[kind]
            sides = [
                (history.rank, *_does(call)) if kind in only else (history.rank, "never makes that call", None)
                for history, only in ((self._earlier, only_first), (self._later, only_second))
            ]
            # Only the later rank is sure to have run each step that the other has.
            doubt = self._doubt or ("they have skipped different rounds" if kind in only_second else None)
            return Disagreement("the run would hang: one rank waits in a collective of its own", sides, doubt)
        return None

    def _call_with_two_counts(self, first: list[Collective], second: list[Collective]) -> Disagreement | None:
        last_positions = [{call.site: position for position, call in enumerate(calls)} for calls in (first, second)]
        places = {call.site: call for call in second}
        for site, position in last_positions[0].items():
            counts = self._earlier.totals[site], self._later.totals[site]
            if site not in places or not all(counts) or counts[0] == counts[1]:
                continue
            if _values_vary([*first[: position + 1], *second[: last_positions[1][site] + 1]]):
                self._doubt = self._doubt or _OWN_VALUES
            call = places[site]
            sides: list[tuple[int, str, SourceLocation | None]] = [
                (history.rank, f"is in {call.kind} {count:,} times", call.place)
                for history, count in zip((self._earlier, self._later), counts)
            ]
            return Disagreement(
                "the run would hang: one rank goes on with a loop that another has left", sides, self._doubt
            )
        return None
