"""What holds the peak of a run that does not fit, and what would lower it."""

from __future__ import annotations

from collections.abc import Sequence

from ..analysis.memory.budgets import show_bytes
from ..analysis.memory.remedies import CAUSES, Remedy
from ..api.memory import Breakdown
from .data import Data, place_data


def advice_lines(at: Breakdown, remedies: Sequence[Remedy]) -> list[str]:
    kind, nbytes = max(at.by_kind.items(), key=lambda entry: entry[1])
    where = f", at {at.place.position}," if at.place.file else ""
    lines = [f"the largest part of the peak{where} is {show_bytes(nbytes)} of {kind}"]
    if remedies:
        lines.append("what would lower it, each on its own:")
    for remedy in remedies:
        cause, change = CAUSES[remedy.cause]
        made = f", most from {remedy.place.position}" if remedy.place.file else ""
        lines += [f"  by {show_bytes(remedy.freed)}: {change}", f"    {show_bytes(remedy.held)} of {cause}{made}"]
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
