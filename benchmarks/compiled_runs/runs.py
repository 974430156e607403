"""The rows of `runs.toml`."""

from __future__ import annotations

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ..published.figures import UNITS, group_of

FOLDER = Path(__file__).parent


@dataclass(frozen=True)
class Run:
    """One published run, and how to reproduce it."""

    name: str
    # Our workload as module.function, or else the option that names the folder with the source's own code.
    function: str | None
    needs: str | None
    arguments: Mapping[str, Any]
    card: str
    counter: str
    # None if the source gives no peak.
    nbytes: int | None
    seconds: float
    file: str
    source: str

    @property
    def group(self) -> str:
        return group_of(self.name)

    @property
    def card_name(self) -> str:
        """As `mt.gpu` takes it."""
        return str(FOLDER / self.card) if self.card.endswith(".toml") else self.card


class Estimate(NamedTuple):
    """What we expect the source's counter and clock to show, or a remark on why there is no figure."""

    nbytes: int | None = None
    seconds: float | None = None
    remark: str = ""


def load_runs() -> list[Run]:
    tables = tomllib.loads((FOLDER / "runs.toml").read_text("utf-8"))
    return [_run(series, row) for series in tables["series"] for row in series["runs"]]


def _run(series: Mapping[str, Any], own: Mapping[str, Any]) -> Run:
    row, arguments = {**series, **own}, series.get("arguments", {}) | own.get("arguments", {})
    seconds = row["ms"] / 1e3 if "ms" in row else arguments["batch"] * arguments["seq"] / row["tokens_a_second"]
    return Run(
        name=row["name"],
        function=row.get("function"),
        needs=row.get("needs"),
        arguments=arguments,
        card=row["card"],
        counter=row["counter"],
        nbytes=round(row["peak"] * UNITS[row["unit"]]) if "peak" in row else None,
        seconds=seconds,
        file=row["file"],
        source=f"https://github.com/{row['repository']}/blob/{row['commit']}/{row['file']}",
    )
