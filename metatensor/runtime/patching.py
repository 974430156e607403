"""Replacing other libraries' functions for as long as any trace needs them.

Such changes are global, while traces nest and run in several threads. So each front end has one `Patcher`, which
counts its users. Two front ends may replace the same name, as both do `math.sqrt`: their stand-ins then wrap one
another, and the chain is built again from the original whenever either leaves.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from operator import setitem
from typing import Any, NamedTuple

from .errors import own_work

# Makes a global change other than a patch, and leaves on the stack what undoes it.
Setup = Callable[[ExitStack], None]

_ABSENT = object()
# Reentrant, because a setup may ask for an original, and an abandoned block ends whenever it is collected.
_lock = threading.RLock()
_slots: dict[tuple[int, str], _Slot] = {}


class Patch(NamedTuple):
    """A replacement for one attribute of a module or class, or for one entry of a dict of globals."""

    owner: object
    name: str
    # Makes the stand-in from what it covers: the original, another patcher's stand-in, or None for a new name.
    wrap: Callable[[Any], object]

    @classmethod
    def fixed(cls, owner: object, name: str, stand_in: object) -> Patch:
        """A patch whose stand-in does not depend on what it covers."""
        return cls(owner, name, lambda _: stand_in)


class Patcher:
    """One front end's global changes. Its first user in any thread makes them, and the last one undoes them."""

    def __init__(self, patches: Iterable[Patch] = (), setup: Setup | None = None) -> None:
        self._patches, self._setup = list(patches), setup
        self._users: set[object] = set()
        self._is_installed = False
        self._slots: list[_Slot] = []
        self._setups_done: set[Setup] = set()
        self._undo = ExitStack()

    @contextmanager
    def applied(self) -> Iterator[None]:
        """A block in which the changes are in force. Blocks may overlap in any order."""
        user = object()
        try:
            self._acquire(user)
            yield
        finally:
            try:
                self._release(user)
            except BaseException:
                # Such as a KeyboardInterrupt halfway through. Releasing again takes up where that left off.
                self._release(user)
                raise

    def add(self, patches: Iterable[Patch]) -> None:
        """Apply more patches until the last user leaves. Without a user, do nothing."""
        with _lock, own_work():
            if not self._users:
                return
            for owner, name, wrap in patches:
                key = id(owner), name
                slot = _slots.get(key) or _Slot(key, owner, name)
                # Noted before anything changes, so that an interruption leaves no change unaccounted for.
                self._slots.append(slot)
                slot.cover(self, wrap)

    def add_setup(self, setup: Setup) -> None:
        """Run a setup once for the present users, to be undone when the last leaves. Without a user, do nothing."""
        with _lock:
            if self._users and setup not in self._setups_done:
                with own_work():
                    setup(self._undo)
                self._setups_done.add(setup)

    def _acquire(self, user: object) -> None:
        with _lock:
            self._users.add(user)
            if not self._is_installed:
                # Another thread may have been interrupted while it installed.
                self._restore()
                self.add(self._patches)
                if self._setup is not None:
                    self.add_setup(self._setup)
                self._is_installed = True

    def _release(self, user: object) -> None:
        with _lock, own_work():
            self._users.discard(user)
            if not self._users:
                self._restore()

    def _restore(self) -> None:
        """Setups are undone first, while the patches are still in place."""
        self._is_installed = False
        self._setups_done.clear()
        self._undo.close()
        while self._slots:
            self._slots[-1].uncover(self)
            self._slots.pop()


def unpatched(owner: object, name: str) -> Any:
    """An attribute as it is without any patch."""
    with _lock:
        slot = _slots.get((id(owner), name))
        return getattr(owner, name) if slot is None else slot.original


class _Slot:
    """A patched name: what was there, and what covers it now. Its methods may be repeated without harm."""

    __slots__ = ("key", "layers", "name", "original", "own", "owner", "write")

    def __init__(self, key: tuple[int, str], owner: object, name: str) -> None:
        self.key, self.owner, self.name = key, owner, name
        self.layers: dict[Patcher, Callable[[Any], object]] = {}
        self.write: Callable[[Any, str, object], None]
        # `own` is the owner's own entry. An inherited attribute has none, and must not get one by being restored.
        if isinstance(owner, dict):
            self.original, self.own, self.write = owner.get(name), owner.get(name, _ABSENT), setitem
        else:
            self.original, self.own, self.write = getattr(owner, name, None), vars(owner).get(name, _ABSENT), setattr

    def cover(self, patcher: Patcher, wrap: Callable[[Any], object]) -> None:
        _slots[self.key] = self
        self.layers[patcher] = wrap
        self._write_stand_in()

    def uncover(self, patcher: Patcher) -> None:
        self.layers.pop(patcher, None)
        if self.layers:
            self._write_stand_in()
        elif _slots.get(self.key) is self:
            if self.own is not _ABSENT:
                self.write(self.owner, self.name, self.own)
            elif isinstance(self.owner, dict):
                self.owner.pop(self.name, None)
            elif self.name in vars(self.owner):
                delattr(self.owner, self.name)
            del _slots[self.key]

    def _write_stand_in(self) -> None:
        value = self.original
        for wrap in self.layers.values():
            value = wrap(value)
        self.write(self.owner, self.name, value)
