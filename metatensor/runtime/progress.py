"""Telling whoever waits for an answer of a long piece of work, from any depth."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_listener: ContextVar[Callable[[str], None] | None] = ContextVar("metatensor_progress", default=None)


def report(stage: str) -> None:
    """Say what is about to take seconds."""
    if (listener := _listener.get()) is not None:
        listener(stage)


@contextmanager
def reporting_to(listener: Callable[[str], None]) -> Iterator[None]:
    """A block in which `listener` hears what is reported."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)
