"""What holds the peak of a run that does not fit, and what would lower it."""

from __future__ import annotations

from collections.abc import Sequence

from ..analysis.memory.budgets import show_bytes
from ..analysis.memory.remedies import CAUSES, Remedy
from ..api.breakdown import Breakdown
from ..api.text import held_by, largest_part
from .data import Data, place_data


def advice_lines(at: Breakdown, remedies: Sequence[Remedy]) -> list[str]:
    lines = [largest_part(at)]
    if remedies:
        lines.append("what would lower it, each on its own:")
    for remedy in remedies:
        lines += [f"  by {show_bytes(remedy.freed)}: {CAUSES[remedy.cause][1]}", f"    {held_by(remedy)}"]
    return lines


def advice_data(remedies: Sequence[Remedy] | None) -> Data:
    rows = [
        {
            "cause": remedy.cause,
            "change": CAUSES[remedy.cause][1],
            "held": remedy.held,
            "freed": remedy.freed,
            **place_data(remedy.place),
        }
        for remedy in remedies or ()
    ]
    return {"advice": rows}
