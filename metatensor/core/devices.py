"""Devices. They are modelled, so none needs to exist. Each is a string too, such as "cuda:0"."""

from __future__ import annotations

import re
from functools import lru_cache

from ..symbolic import SpecError

_TYPES = ("cpu", "cuda", "meta", "mps", "xpu", "xla", "hpu", "mtia")
_SPELLING = re.compile(r"([a-z]+)(?::([0-9]{1,4}))?")


class Device(str):
    __slots__ = ()

    @property
    def type(self) -> str:
        return self.partition(":")[0]

    @property
    def index(self) -> int | None:  # type: ignore[override]
        number = self.partition(":")[2]
        return int(number) if number else None

    def __eq__(self, other: object) -> bool:
        """Compare by name, where "cuda" is short for "cuda:0"."""
        return str.__eq__(self, other) is True or str.__eq__(self, f"{other}:0") is True

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__


def as_device(value: object) -> Device:
    return _parse(f"cuda:{value}" if type(value) is int else str(value).strip().lower())


@lru_cache(256)
def _parse(text: str) -> Device:
    match = _SPELLING.fullmatch(text)
    if match is None or match[1] not in _TYPES:
        raise SpecError(f"unknown device {text!r}; try cpu, cuda or cuda:1")
    canonical = match[1] if match[1] in ("cpu", "meta") else f"{match[1]}:{int(match[2] or 0)}"
    return Device(text) if canonical == text else _parse(canonical)


CPU = as_device("cpu")
