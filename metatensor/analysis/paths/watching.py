"""Tracing a path again while watching the model's Python calls, as a debugger would."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from ...core.tape import Node
from ...symbolic import Steering
from ...tracing.dispatch import current
from .explorer import Path, PathExplorer

# Gets the events of one call, as `sys.settrace` describes.
CallWatcher = Callable[[FrameType, str, Any], Any]


class Watcher:
    """Hears of each call that a trace makes."""

    def on_start(self) -> None:
        """Forget what was seen: a trace may start again, and only its last run counts."""

    def on_call(self, frame: FrameType) -> CallWatcher | None:
        """What should get the events of this call, if anything."""


def watch(explorer: PathExplorer, path: Path, watcher: Watcher) -> Path:
    """The path as it came out this time."""
    running: list[Node] | None = None

    def on_call(frame: FrameType, event: str, argument: object) -> CallWatcher | None:
        nonlocal running
        tape = current().tape
        if tape is None:
            return None
        if tape is not running:
            running = tape
            watcher.on_start()
        return watcher.on_call(frame)

    steering = Steering(path.graph.witness, path.tests, path.layouts_at, sides=path.sides_taken)
    debugger = sys.gettrace()
    sys.settrace(on_call)
    try:
        return explorer.trace(steering, path.specialized)
    finally:
        sys.settrace(debugger)
