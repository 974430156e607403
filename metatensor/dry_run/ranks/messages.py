"""Comparing the sends and receives between two ranks."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import takewhile

from ...runtime.locations import SourceLocation
from .comparison import Disagreement
from .history import Collective, Group, History, Message, SkippedRounds

_Call = Message | Collective
# The calls that are matched in their order: a group's barriers, or its messages with one tag from one rank.
_Channel = tuple[Group, int | None, int | None]


def mismatched_messages(earlier: History, later: History) -> Iterator[Disagreement]:
    """The first place at which a message between the two has no partner, or the wrong one."""
    if any(message.peer is None for message in [*earlier.messages(), *later.messages()]):
        return
    sides = _Side(earlier, later), _Side(later, earlier)
    if not any(isinstance(call, Message) for side in sides for call in side.calls):
        return
    found = _wrong_size(*sides) or _deadlock(*sides) or _left_over(*sides) or _left_over(*sides[::-1])
    if found is not None:
        yield found._replace(sides=sorted(found.sides, key=lambda side: side[0]))


class _Side:
    """One rank's messages with the other and their common barriers, as far as both have skipped the same rounds."""

    def __init__(self, history: History, other: History) -> None:
        self.history, self._peer = history, other.rank_in_group
        own, theirs = ([skip.rounds for skip in side.skips()] for side in (history, other))
        alike = len(list(takewhile(lambda pair: pair[0] == pair[1], zip(own, theirs))))
        # Whether no call can follow the last of `calls`.
        self.is_whole = history.has_ended and own == theirs
        self.calls: list[_Call] = []
        for event in history.events:
            alike -= isinstance(event, SkippedRounds)
            if alike < 0:
                break
            if not isinstance(event, SkippedRounds) and self._concerns_both(event):
                self.calls.append(event)
        # By channel: where its calls are in `calls`.
        self.positions: defaultdict[_Channel, list[int]] = defaultdict(list)
        # Each call's number in its channel.
        self._numbers: list[int] = []
        for position, call in enumerate(self.calls):
            self._numbers.append(len(self.positions[self.channel_of(call)]))
            self.positions[self.channel_of(call)].append(position)

    def _concerns_both(self, call: _Call) -> bool:
        if isinstance(call, Message):
            return call.peer == self._peer
        return call.kind == "barrier" and self._peer in call.group

    def channel_of(self, call: _Call) -> _Channel:
        if isinstance(call, Collective):
            return call.group, None, None
        return call.group, call.tag, self.history.rank_in_group if call.is_send else self._peer

    def partner_in(self, other: _Side, position: int) -> int | None:
        """Where the other side has the call that matches the one at this position."""
        candidates, number = other.positions[self.channel_of(self.calls[position])], self._numbers[position]
        return candidates[number] if number < len(candidates) else None

    def run_from(self, position: int, other: _Side, others_position: int) -> int:
        """Go on to the first call that has to wait, given how far the other side has come."""
        while position < len(self.calls):
            call, partner = self.calls[position], self.partner_in(other, position)
            if (isinstance(call, Collective) or call.waits) and (partner is None or partner > others_position):
                break
            position += 1
        return position

    def totals(self) -> dict[_Channel, int]:
        """The messages of the whole run, in the channels where skipping has left their number exact."""
        sites = {call.site: self.channel_of(call) for call in self.history.messages() if self._concerns_both(call)}
        inexact = {channel for site, channel in sites.items() if not self.history.totals[site]}
        totals = Counter[_Channel]()
        for site, channel in sites.items():
            totals[channel] += self.history.totals[site]
        return {channel: total for channel, total in totals.items() if channel not in inexact}

    def does(self, call: _Call) -> tuple[int, str, SourceLocation | None]:
        size = f" of {call.size}" if call.size else ""
        peer = f" {'to' if call.is_send else 'from'} rank {call.peer}" if isinstance(call, Message) else ""
        return self.history.rank, f"is in {call.kind}{size}{peer}", call.place


def _wrong_size(first: _Side, second: _Side) -> Disagreement | None:
    for position, call in enumerate(first.calls):
        partner = first.partner_in(second, position)
        if partner is None or not isinstance(call, Message) or not isinstance(other := second.calls[partner], Message):
            continue
        # An object travels as two tensors, so the order says nothing once one meets a tensor.
        if bool(call.size) != bool(other.size):
            return None
        if call.nbytes != other.nbytes:
            sent, received = (call, other) if call.is_send else (other, call)
            has_room = "a back end may take less than it has room for" if sent.nbytes < received.nbytes else None
            summary = "the run would hang or abort: a rank sends a tensor of another size than the other receives"
            return Disagreement(summary, [first.does(call), second.does(other)], call.doubt or other.doubt or has_room)
    return None


def _deadlock(first: _Side, second: _Side) -> Disagreement | None:
    """Let both go on as far as they can."""
    before, at = None, (0, 0)
    while at != before:
        position = first.run_from(at[0], second, at[1])
        before, at = at, (position, second.run_from(at[1], first, position))
    if at[0] == len(first.calls) or at[1] == len(second.calls):
        return None
    calls = first.calls[at[0]], second.calls[at[1]]
    if not any(isinstance(call, Message) for call in calls):
        return None
    summary = "the run would hang: each of two ranks waits for the other"
    return Disagreement(summary, [first.does(calls[0]), second.does(calls[1])], calls[0].doubt or calls[1].doubt)


def _left_over(side: _Side, other: _Side) -> Disagreement | None:
    """A message of `side`'s that the other rank ends without matching."""
    if not other.history.has_ended:
        return None
    alone = [call for at, call in enumerate(side.calls) if other.is_whole and side.partner_in(other, at) is None]
    if side.history.has_ended:
        own, theirs = side.totals(), other.totals()
        longer = [channel for channel in own.keys() & theirs.keys() if own[channel] > theirs[channel]]
        alone += [call for call in reversed(side.history.messages()) if side.channel_of(call) in longer]
    call = next((call for call in alone if isinstance(call, Message)), None)
    if call is None:
        return None
    may_go_on = None if call.waits else "a rank need not wait for that call"
    sides = [side.does(call), (other.history.rank, "has come to the script's end", None)]
    summary = "the run would hang or abort: one rank waits for another that has ended"
    return Disagreement(summary, sides, call.doubt or other.history.doubt or may_go_on)
