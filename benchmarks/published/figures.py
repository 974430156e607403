"""The rows of `figures.toml`."""

from __future__ import annotations

import hashlib
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).parent
GROUPS = ("tuning", "held-out")
UNITS = {"bytes": 1, "MiB": 2**20, "GiB": 2**30}
# Their errors were known before the split was made, so they cannot judge the model.
SEEN_BEFORE_THE_SPLIT = ("plain-attention", "multi-token-attention")


@dataclass(frozen=True)
class Figure:
    """One published peak, and the call of a workload that reproduces it."""

    workload: str
    function: str
    arguments: Mapping[str, Any]
    # The arguments that tell this row from the others of its series.
    sizes: Mapping[str, Any]
    variant: str
    card: str
    counter: str
    nbytes: int
    source: str
    torch: str | None
    # What the source leaves open, if the row is not well-specified.
    unstated: str | None
    # What was found of a miss afterwards. It does not change how the row is judged.
    remark: str

    @property
    def name(self) -> str:
        sizes = [f"{key}={value}" for key, value in self.sizes.items()]
        return " ".join(filter(None, [self.workload, self.variant, *sizes]))

    @property
    def is_well_specified(self) -> bool:
        return self.unstated is None

    @property
    def group(self) -> str:
        """By the workload's name alone, so that all its sizes, variants and cards fall on one side."""
        return "tuning" if self.workload in SEEN_BEFORE_THE_SPLIT else group_of(self.workload)


def group_of(name: str) -> str:
    """A third of all names is held out."""
    return "tuning" if int(hashlib.sha256(name.encode()).hexdigest(), 16) % 3 else "held-out"


def load_figures() -> list[Figure]:
    tables = tomllib.loads((FOLDER / "figures.toml").read_text("utf-8"))
    return [figure for series in tables["series"] for figure in _figures(tables["sources"][series["source"]] | series)]


def _figures(series: Mapping[str, Any]) -> Iterator[Figure]:
    for peak in series["peaks"]:
        sizes = {key: value for key, value in peak.items() if key not in ("figure", "row")}
        repository = series["repository"] + (f"@{series['commit'][:8]}" if "commit" in series else "")
        yield Figure(
            workload=series["workload"],
            function=series["function"],
            arguments=series.get("arguments", {}) | sizes,
            sizes=sizes,
            variant=series.get("variant", ""),
            card=series["card"],
            counter=series["counter"],
            nbytes=round(peak["figure"] * UNITS[series["unit"]]),
            source=f"{repository} {series['file']}: {peak['row']}",
            torch=series.get("torch"),
            unstated=series.get("unstated"),
            remark=series.get("remark", ""),
        )
