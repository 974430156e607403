"""What the search for inputs found at earlier saves of `--watch`."""

from __future__ import annotations

from collections.abc import Hashable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any


@dataclass
class KeptGuesses:
    """By a target and its parameters: the guesses from `earlier` answers, and those `found` for this one."""

    earlier: dict[Hashable, Any] = field(default_factory=dict)
    found: dict[Hashable, Any] = field(default_factory=dict)


# None outside `--watch`.
kept_guesses: ContextVar[KeptGuesses | None] = ContextVar("kept_guesses", default=None)
