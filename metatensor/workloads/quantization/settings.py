"""Checked reading of a `quantization_config`."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from enum import Enum
from typing import TypeVar

import torch

from ...core.dtypes import as_dtype
from ...symbolic import UndecidedError
from ...torch.engine.conversion import TORCH_DTYPES
from ..model import TargetError

T = TypeVar("T")


class Settings:
    """A malformed value is an error, and a value that is merely unknown is undecided. None counts as missing."""

    def __init__(self, values: object, where: str = "quantization_config") -> None:
        if not isinstance(values, Mapping):
            raise TargetError(f"{where} must be a mapping, not {values!r}")
        self.where = where
        self.values: dict[str, object] = {
            str(key): value.value if isinstance(value, Enum) else value
            for key, value in values.items()
            if value is not None
        }

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def spelling(self, *keys: str) -> str:
        """The first of these keys that is present, where tools differ in their names for one setting."""
        return next((key for key in keys if key in self), keys[0])

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.values.get(key, default)
        if not isinstance(value, int):
            raise self._malformed(key, "true or false")
        return bool(value)

    def choice(self, key: str, known: Collection[T], default: T | None = None) -> T:
        """Read a setting that must be one of the `known` variants. Without a default, it must be given."""
        value = self.values.get(key, default)
        if value is None:
            raise TargetError(f"{self.where} has no {key}")
        wanted = value.lower() if isinstance(value, str) else value
        for variant in known:
            if variant == wanted:
                return variant
        listed = ", ".join(map(str, known))
        raise UndecidedError(f"{key} = {value!r} in {self.where} is not modelled; these are: {listed}")

    def group_size(self, key: str, default: int | None) -> int | None:
        """Read a group size. None means one group in each row, which configs write as -1."""
        value = self.values.get(key, default)
        if value is None or value == -1:
            return None
        if not isinstance(value, int) or value < 1:
            raise self._malformed(key, "a positive whole number, or -1")
        return value

    def block(self, key: str) -> tuple[int, int] | None:
        """Read a block's rows and columns, written as a list or as `128x128`."""
        value = self.values.get(key)
        if isinstance(value, str) and re.fullmatch(r"\d+x\d+", value):
            value = [int(side) for side in value.split("x")]
        match value:
            case None:
                return None
            case [int(rows), int(columns)] if min(rows, columns) > 0:
                return rows, columns
        raise self._malformed(key, "two positive whole numbers")

    def dtype(self, key: str, default: torch.dtype) -> torch.dtype:
        return TORCH_DTYPES[as_dtype(self.values[key])] if key in self else default

    def names(self, key: str) -> list[str]:
        """Read a list of names or patterns of modules, and flatten it, since GPTQ nests its list."""
        value = self.values.get(key, [])
        if isinstance(value, list | tuple | set):
            names = [name for entry in value for name in (entry if isinstance(entry, list) else [entry])]
            if all(isinstance(name, str) for name in names):
                return names
        raise self._malformed(key, "a list of names")

    def section(self, key: str) -> Settings:
        return Settings(self.values.get(key, {}), f"{self.where}.{key}")

    def _malformed(self, key: str, expected: str) -> TargetError:
        return TargetError(f"{key} in {self.where} must be {expected}, not {self.values[key]!r}")


def regex(pattern: str) -> re.Pattern[str]:
    """A regular expression from a config."""
    try:
        return re.compile(pattern)
    except re.error as error:
        raise TargetError(f"cannot read the pattern {pattern!r} in quantization_config: {error}") from None
