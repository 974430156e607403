"""Replaying part of a tape on NumPy: for constants, for runs on random data, and for the values that a script reads."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ..core.dataflow import read_storages, written_storages
from ..core.tape import Node, Storage
from ..symbolic import Substitution, bounds
from .discovery import find_executor
from .interpreter import Interpreter


class Replay(Interpreter):
    """An interpreter that fetches the contents of a storage when a call first needs them, and never writes to those."""

    def __init__(self, sizes: Mapping[str, Any]) -> None:
        super().__init__(find_executor("numpy"), sizes)
        # The storages whose buffers were made here, and so may be written and dropped.
        self.owned: set[Storage] = set()
        # The call that was begun last, which after an error is the one that failed.
        self.latest: Node | None = None

    def fetch(self, storage: Storage) -> None:
        """Bring in the contents of a storage that no replayed call made. One without a source stays blank."""
        if storage.source is not None:
            self.load(storage, private=False)

    def run(self, nodes: Iterable[Node], seed: int = 0, until: Callable[[Node], object] | None = None) -> None:
        """Carry out the calls in order, and stop after one for which `until` is true. Raises `RunError`."""
        with self.executor.running(seed):
            for node in nodes:
                self.latest = node
                given, written = {value.storage for value in node.inputs}, set(written_storages(node))
                for storage in given.intersection([*read_storages(node), *written]) - self.owned - self.buffers.keys():
                    self.fetch(storage)
                for storage in (written - self.owned) & self.buffers.keys():
                    self.buffers[storage] = self.buffers[storage].copy()
                self.owned |= written
                # `ones_like(x)` gets a blank buffer for `x`, which a later call must not take for its contents.
                unread = given - self.buffers.keys() - self.owned
                self.step(node)
                for storage in unread:
                    self.release(storage, None)
                if until is not None and until(node):
                    return


def least_bytes(nodes: Iterable[Node], sizes: Mapping[str, Any], sources: Iterable[Storage] = ()) -> float:
    """What the results of the calls and the sources take in all, at the least."""
    at_sizes = Substitution(sizes)
    return sum(bounds(at_sizes(storage.nbytes))[0] for storage in set(sources).union(*map(written_storages, nodes)))
