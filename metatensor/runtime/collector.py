"""Pausing Python's cycle collector while a graph is built.

A trace makes many small objects that all stay alive, so the collector would scan the whole heap, PyTorch's
included, again and again for nothing. It would also make lifetimes depend on when it happens to run.
"""

from __future__ import annotations

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_lock = threading.Lock()
_users: set[object] = set()


@contextmanager
def collector_paused() -> Iterator[None]:
    user = object()
    try:
        with _lock:
            if _users or gc.isenabled():
                _users.add(user)
                gc.disable()
        yield
    finally:
        with _lock:
            if user in _users:
                _users.remove(user)
                if not _users:
                    gc.enable()


def skip_young_collections() -> None:
    """Move all objects to the oldest generation without scanning them. Only a full collection then looks at them."""
    # If they stayed frozen, a trace that searches the heap for a function would have to index them first.
    gc.freeze()
    gc.unfreeze()
