"""The rows of `timings.toml`, and our time for each."""

from __future__ import annotations

import importlib
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import metatensor as mt
from metatensor.api.breakdown import Breakdown

from ..published.figures import group_of

FOLDER = Path(__file__).parent


@dataclass(frozen=True)
class Timing:
    """One published time, and the call of a workload that reproduces it."""

    workload: str
    name: str
    function: str
    arguments: Mapping[str, Any]
    card: str
    seconds: float
    source: str

    @property
    def group(self) -> str:
        """By the workload's name alone, so that all its sizes, variants and cards fall on one side."""
        return group_of(self.workload)

    @property
    def is_whole_model(self) -> bool:
        return self.function.startswith("models.")

    @property
    def card_name(self) -> str:
        """As `mt.gpu` takes it."""
        return str(FOLDER / self.card) if self.card.endswith(".toml") else self.card

    def breakdown(self) -> Breakdown:
        module, _, name = self.function.partition(".")
        with mt.gpu(self.card_name):
            return getattr(importlib.import_module(f"{__package__}.{module}"), name)(**self.arguments)


def load_timings() -> list[Timing]:
    tables = tomllib.loads((FOLDER / "timings.toml").read_text("utf-8"))
    return [timing for series in tables["series"] for timing in _timings(series, tables["sources"])]


def _timings(series: Mapping[str, Any], sources: Mapping[str, Any]) -> Iterator[Timing]:
    for time in series["times"]:
        own = {key: value for key, value in time.items() if key not in ("ms", "row", "source")}
        source = sources[time.get("source", series.get("source"))]
        row = source | series
        sizes = [f"{key}={value}" for key, value in own.items()]
        yield Timing(
            workload=row["workload"],
            name=" ".join(filter(None, [row["workload"], row.get("variant"), source.get("setting"), *sizes])),
            function=row["function"],
            arguments=source.get("arguments", {}) | series.get("arguments", {}) | own,
            card=row["card"],
            seconds=time["ms"] / 1e3,
            source=f"{row['repository']}@{row['commit'][:8]} {row['file']}: {time.get('row', row.get('variant'))}",
        )
