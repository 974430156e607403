"""One dry run on several cards, side by side."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from ..analysis.memory.budgets import show_bytes
from ..api.text import show_seconds, table
from ..dry_run.answers import ScriptAnswer
from ..dry_run.request import PLACEHOLDER
from .data import Data
from .scripts import with_unseen


class CardRun(NamedTuple):
    answer: ScriptAnswer
    # With `--fit`, the largest value that fits.
    largest: int | None


def cards_text(runs: Mapping[str, CardRun]) -> str:
    """The table, and then the report for the first card with a fault, or else for the first."""
    has_search = any(run.largest is not None for run in runs.values())
    rows = [("card", *[f"largest {PLACEHOLDER}"] * has_search, "needs", "has", "share", "step", "answer")]
    for name, (answer, largest) in runs.items():
        demand, figures = answer.demand, ["-"] * 3
        if demand is not None:
            figures = [show_bytes(demand.needed), show_bytes(demand.capacity), f"{demand.needed / demand.capacity:.0%}"]
        step = show_seconds(answer.seconds) if answer.seconds else "-"
        rows.append((name, *[str(largest or "none")] * has_search, *figures, step, _verdict(answer)))
    shown = next((name for name, run in runs.items() if run.answer.status), next(iter(runs)))
    return "\n".join([*table(rows, ""), "", f"on {shown}:", str(runs[shown].answer.shown)])


def _verdict(answer: ScriptAnswer) -> str:
    if answer.demand is None:
        return with_unseen(answer.headline, answer.unseen)
    return with_unseen("fits" if answer.demand.fits else "does not fit", answer.unseen)


def cards_data(runs: Mapping[str, CardRun]) -> Data:
    reports = [(name, run.answer.status, run.answer.shown) for name, run in runs.items()]
    return {"cards": [{"gpu": name, "status": status, "report": report} for name, status, report in reports]}
