"""The root of all errors. It lives in the lowest layer so that every layer can derive from it."""

from contextvars import ContextVar
from typing import Any

# Inside a trace, every refusal of ours is noted here as it is made, so that the model's `except` cannot hide it.
refusals: ContextVar[list[Exception] | None] = ContextVar("metatensor_refusals", default=None)


def note_refusal(error: Exception) -> None:
    if (noted := refusals.get()) is not None:
        noted.append(error)


class MetaTensorError(Exception):
    """Base of every error that this package raises."""


class UndecidedError(MetaTensorError, RuntimeError):
    """A question has no single answer for all sizes or values, and nothing can record a choice.

    `place` is the `SourceLocation` to name, where the traceback does not lead to it.
    """

    def __init__(self, reason: str, *, place: Any = None) -> None:
        super().__init__(reason)
        self.reason, self.place = reason, place
        note_refusal(self)

    def __str__(self) -> str:
        return self.reason if self.place is None else f"{self.reason}\n  {self.place.with_source()}".rstrip()


class SpecError(MetaTensorError, ValueError):
    """A size, dtype, device or tensor was declared or spelled wrongly."""
