"""Reading `--dim`."""

from __future__ import annotations

import math
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from ..symbolic import Dim, Size, SpecError

_NUMBER = r"[0-9][0-9_]{0,30}"
_DIM = re.compile(
    rf"(?:(?P<low>{_NUMBER})(?P<low_relation><=?))?"
    r"(?P<name>[^\W\d]\w*)"
    rf"(?:(?P<relation><=?|>=?|==?)(?P<bound>{_NUMBER})|%(?P<multiple>{_NUMBER})==0)?"
)


@dataclass
class _Range:
    """The sizes that meet every `--dim` of one name."""

    low: int | None = None
    high: int | None = None
    multiple: int = 1

    def narrow(self, match: re.Match[str]) -> None:
        if match["low"]:
            self._at_least(int(match["low"]) + 1 if match["low_relation"] == "<" else int(match["low"]))
        if match["multiple"]:
            self.multiple = math.lcm(self.multiple, int(match["multiple"]))
        if match["bound"]:
            bound, relation = int(match["bound"]), match["relation"]
            if not relation.startswith("<"):
                self._at_least(bound + 1 if relation == ">" else bound)
            if not relation.startswith(">"):
                self._at_most(bound - 1 if relation == "<" else bound)

    def _at_least(self, low: int) -> None:
        self.low = low if self.low is None else max(self.low, low)

    def _at_most(self, high: int) -> None:
        self.high = high if self.high is None else min(self.high, high)

    @property
    def least(self) -> int:
        return 1 if self.low is None else self.low

    @property
    def is_empty(self) -> bool:
        return not self.multiple or (self.high is not None and self.high - self.high % self.multiple < self.least)

    def size(self, name: str) -> Size:
        # Even `n>=1` is a promise, so it must differ from a size of which nothing was said.
        says_nothing = self.least == self.multiple == 1 and self.high is None
        return Dim(name, self.least, sys.maxsize if says_nothing else self.high, self.multiple)


class Declarations:
    """What `--dim` says of each size. Where it names one several times, all hold."""

    def __init__(self, texts: Sequence[str], examples: dict[str, int]) -> None:
        self._limits: dict[str, _Range] = {}
        self._examples, self._used = examples, set[str]()
        said: dict[str, list[str]] = {}
        for part in [part for text in texts for part in text.split(",")]:
            match = _DIM.fullmatch("".join(part.split()))
            if match is None or not (match["low"] or match["bound"] or match["multiple"]):
                raise SpecError(f"cannot read --dim {part!r}; write it like 'seq<=4096', '8<=n<=64' or 'height%32==0'")
            name = match["name"]
            said.setdefault(name, []).append(match[0])
            self._limits.setdefault(name, _Range()).narrow(match)
        for name, limits in self._limits.items():
            if limits.is_empty:
                raise SpecError(f"no size {name} meets --dim {' and '.join(said[name])}")

    def size(self, name: str) -> Size:
        self._used.add(name)
        if name in self._limits:
            return self._limits[name].size(name)
        return Dim(name, example=self._examples.get(name))

    def require_all_used(self) -> None:
        if unknown := sorted(self._limits.keys() - self._used):
            raise SpecError(
                f"--dim names {', '.join(unknown)}, but the inputs' sizes are: "
                f"{', '.join(sorted(self._used)) or 'none'}"
            )
