"""In how many rounds one of the script's conditions on its counters next comes out differently."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from . import probes
from .probes import OperandKey


class Line(NamedTuple):
    """An operand's value in the last round, and what each round adds."""

    value: int
    slope: int


class Event(NamedTuple):
    """A round that has to be run. The next round is 1."""

    round: int
    site: str
    # A periodic event is visited once, and does not end its loop.
    is_periodic: bool
    was_seen: bool = False
    # Whether the periodic condition held when it was last evaluated.
    holds: bool = False


def events(lines: Mapping[OperandKey, Line]) -> Iterator[Event]:
    """The next event of each condition that has an operand among `lines`."""

    def line(site: str, kind: str, side: int) -> Line | None:
        value = probes.operands.get((site, kind, side))
        return lines.get((site, kind, side)) or (Line(value, 0) if isinstance(value, int) else None)

    for site, kind in dict.fromkeys(key[:2] for key in lines):
        left, right = line(site, kind, 0), line(site, kind, 1)
        if left is None:
            continue
        if kind == "in":
            milestones = probes.operands.get((site, kind, 1))
            found = [_crossing(left, Line(at, 0), "==") for at in milestones] if isinstance(milestones, tuple) else []
            yield from (Event(rounds, site, False) for rounds in found if rounds)
        elif right is None:
            continue
        elif kind == "%":
            wanted = probes.operands.get((site, kind, 2), 0)
            if not right.slope and left.slope > 0 and left.slope % right.value:
                rounds = _rounds_to((wanted - left.value - 1) % right.value + 1, left.slope)
                yield Event(rounds, site, True, wanted in probes.remainders[site], left.value % right.value == wanted)
        elif rounds := _crossing(left, right, kind):
            yield Event(rounds, site, False)


def _crossing(left: Line, right: Line, kind: str) -> int:
    """The first round in which the comparison changes, or in which the two meet or pass each other. 0 if none does."""
    gap, closing = right.value - left.value, left.slope - right.slope
    if kind == ">" or (kind == "==" and closing < 0):
        gap, closing = -gap, -closing
    # What is left to ask is when `gap > 0` changes.
    if closing > 0 and gap > 0:
        return _rounds_to(gap, closing)
    return _rounds_to(1 - gap, -closing) if closing < 0 and gap <= 0 and kind != "==" else 0


def _rounds_to(distance: int, step: int) -> int:
    return -(-distance // step)
