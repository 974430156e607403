"""Which storages a call reads and writes, and which calls a storage's contents follow from."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from ..symbolic import Term
from .layout import Layout
from .operators import Returns
from .tape import Node, Storage
from .trees import leaves


@dataclass(frozen=True)
class Slice:
    """A program slice: the calls that some contents follow from, in order, and the constants that they start from."""

    nodes: list[Node]
    sources: list[Storage]

    @property
    def symbol_names(self) -> set[str]:
        """The sizes that must have values for the slice to be computed."""
        names: set[str] = set()
        for node in self.nodes:
            buffers = [value.storage.nbytes for value in node.inputs]
            for leaf in leaves((node.call.args, node.call.kwargs, node.call.result, buffers)):
                if isinstance(leaf, Layout | Term):
                    names.update(symbol.name for symbol in leaf.symbols if symbol not in node.call.binds)
        return names

    @property
    def structure(self) -> Hashable:
        """Equal for slices that compute the same, as the layers of a model often do."""
        numbers: dict[Storage, Storage | int] = {storage: storage for storage in self.sources}
        steps = []
        for node in self.nodes:
            # A call that reads a number is never shared, since it binds a symbol of its own.
            call = node.call.operator if node.operator == "_local_scalar_dense" else node.call
            tensors = (*node.inputs, *node.outputs)
            steps.append(
                (call, *[(value.layout, numbers.setdefault(value.storage, len(numbers))) for value in tensors])
            )
        return tuple(steps)


def read_storages(node: Node) -> list[Storage]:
    """The storages whose contents a call needs."""
    call = node.call
    if call.operator.returns is Returns.VIEW:
        return []
    unread = call.targets if call.operator.returns is Returns.OUT else ()
    first = 1 if call.operator.ignores_first else 0
    return [value.storage for index, value in enumerate(node.inputs) if index >= first and index not in unread]


def written_storages(node: Node) -> list[Storage]:
    """The storages that a call makes or changes."""
    given = [value.storage for value in node.inputs]
    made = [value.storage for value in node.outputs if value.storage not in given]
    return made + [given[index] for index in node.call.written]


def _overwrites(node: Node, storage: Storage) -> bool:
    """Whether nothing of the storage's earlier contents survives the call."""
    if not any(value.storage is storage for value in node.inputs):
        return True
    written = [node.inputs[index] for index in node.call.written]
    whole = any(value.storage is storage and (value.layout.nbytes == storage.nbytes) is True for value in written)
    return whole and storage not in read_storages(node)


def note_contents(node: Node) -> None:
    """Keep track of which storages could be computed after a call."""
    operator = node.call.operator
    if operator.returns is Returns.VIEW:
        return
    written = written_storages(node)
    # Blank memory that is being filled counts as known, as it does for the model's author.
    sources = [storage.known or (storage.known is None and storage in written) for storage in read_storages(node)]
    known = not operator.random and all(sources)
    for storage in written:
        if operator.uninitialized:
            storage.known = None
        elif known and (storage.known is not False or _overwrites(node, storage)):
            if not isinstance(storage.history, list):
                storage.history = list(storage.history)
            storage.history.append(node)
            storage.known = True
        else:
            storage.known = False


def _last_before(writes: Sequence[Node], serial: int) -> Node | None:
    count = bisect_left(writes, serial, key=lambda node: node.serial)
    return writes[count - 1] if count else None


class Writers:
    """The def-use index of a tape, which may still grow: the calls that write to each storage."""

    def __init__(self, tape: Sequence[Node]) -> None:
        self._tape, self._indexed = tape, 0
        self._newest: Node | None = None
        self._writes: dict[Storage, list[Node]] = {}

    def last(self, storage: Storage, before: int) -> Node | None:
        """The last call that wrote to a storage before the call with this serial number, if a recorded one did."""
        if self._newest is not None and self._newest not in self._tape[self._indexed - 1 : self._indexed]:
            # Calls were taken back.
            self._indexed = bisect_left(self._tape, self._newest.serial, key=lambda node: node.serial)
        for node in self._tape[self._indexed :]:
            self._newest = node
            if node.call.operator.returns is not Returns.VIEW:
                for written in written_storages(node):
                    self._writes.setdefault(written, []).append(node)
        self._indexed = len(self._tape)
        # Outside a trace there is no tape, and only known contents have a history.
        writes = self._writes.get(storage) or storage.history
        writer = _last_before(writes, before)
        # Contents that were known, and no longer are after the same call, were changed by another rank.
        is_outdated = not storage.known and storage.history and writer is writes[-1] is storage.history[-1]
        return None if is_outdated else writer


def slice_of(storages: Sequence[Storage], before: int) -> Slice:
    """What the storages, which were known then, held before the call with this serial number."""
    nodes: dict[int, Node] = {}
    sources: dict[Storage, None] = {}
    visited: dict[Storage, int] = {}
    pending = [(storage, before) for storage in storages]
    while pending:
        storage, limit = pending.pop()
        if visited.get(storage) == limit:
            continue
        visited[storage] = limit
        latest = _last_before(storage.history, limit)
        if latest is None:
            if storage.source is not None:
                sources[storage] = None
            continue
        if not _overwrites(latest, storage):
            pending.append((storage, latest.serial))
        if latest.serial not in nodes:
            nodes[latest.serial] = latest
            pending += [(storage, latest.serial) for storage in read_storages(latest)]
    return Slice([nodes[serial] for serial in sorted(nodes)], list(sources))
