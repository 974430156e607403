"""The contents of one mutable object at one time, and how to put them back. Contents are compared by identity."""

from __future__ import annotations

import gc
from abc import ABC, abstractmethod
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from operator import is_
from types import CellType, CodeType
from typing import Any

from ..runtime.variables import names_read

ABSENT = object()
# Whether an object is, or holds, something that only the trace can have made.
IsOurs = Callable[[object], bool]


class Saved(ABC):
    """What one object held."""

    __slots__ = ()

    @abstractmethod
    def changes(self) -> list[object] | None:
        """List what the object has gained since, or None if it is as it was."""

    def difference(self) -> object:
        """Return enough of the present contents to tell them from any others that the object may come to have."""
        return self.changes()

    @abstractmethod
    def restore(self) -> None:
        """Put everything back."""

    def remove(self, is_ours: IsOurs) -> None:
        """Undo no more than it takes to get the trace's objects out, since the rest may be another thread's work."""
        self.restore()


def _are_same(now: Iterable[object], before: Iterable[object]) -> bool:
    return all(map(is_, now, before))


def _gained(now: Iterable[object], before: Iterable[object]) -> list[object]:
    known = set(map(id, before))
    return [item for item in now if id(item) not in known]


def _differing_items(now: Mapping[Any, object], before: Mapping[Any, object]) -> list[tuple[object, ...]]:
    lost = [(key,) for key in before if key not in now]
    return [*lost, *[(key, value) for key, value in now.items() if before.get(key, ABSENT) is not value]]


class SavedDict(Saved):
    """A dict of any class. A subclass's own methods may refuse, or do more, so they are not used."""

    __slots__ = ("base", "contents", "table")

    def __init__(self, table: dict[Any, Any]) -> None:
        self.base: Any = OrderedDict if isinstance(table, OrderedDict) else dict
        self.table, self.contents = table, self._now(table)

    def _now(self, table: dict[Any, Any]) -> dict[Any, Any]:
        if type(table) is dict:
            return table.copy()
        try:
            return dict(self.base.items(table))
        except TypeError:
            # A key has a pinned size, which only the model can hash. This differs from all earlier contents too.
            return {object(): None}

    def changes(self) -> list[object] | None:
        now, before = self._now(self.table), self.contents
        if len(now) == len(before) and _are_same(now.values(), before.values()) and _are_same(now, before):
            return None
        return _gained([*now, *now.values()], [*before, *before.values()])

    def difference(self) -> object:
        return _differing_items(self._now(self.table), self.contents)

    def restore(self) -> None:
        self.base.clear(self.table)
        if self.base is dict:
            dict.update(self.table, self.contents)
        else:
            for key, value in self.contents.items():
                self.base.__setitem__(self.table, key, value)

    def remove(self, is_ours: IsOurs) -> None:
        for key, value in self._now(self.table).items():
            earlier = self.contents.get(key, ABSENT)
            if value is not earlier and is_ours((key, value)):
                if earlier is ABSENT:
                    self.base.__delitem__(self.table, key)
                else:
                    self.base.__setitem__(self.table, key, earlier)


class SavedAttributes(Saved):
    """The attributes of an object or class, or a module's globals. They go back together, as a table and its length."""

    __slots__ = ("contents", "owner", "read")

    def __init__(self, owner: object, read: Callable[[Any], Mapping[str, object]]) -> None:
        self.owner, self.read, self.contents = owner, read, read(owner)

    def changes(self) -> list[object] | None:
        now, before = self.read(self.owner), self.contents
        if len(now) == len(before) and _are_same(now.values(), before.values()) and _are_same(now, before):
            return None
        return _gained(now.values(), before.values())

    def difference(self) -> object:
        return _differing_items(self.read(self.owner), self.contents)

    def restore(self) -> None:
        owner, now = self.owner, self.read(self.owner)
        base: Any = type if isinstance(owner, type) else object
        table = None if isinstance(owner, type) else getattr(owner, "__dict__", None)
        for name in {**now, **self.contents}:
            value = self.contents.get(name, ABSENT)
            if now.get(name, ABSENT) is value:
                continue
            if table is not None and (name in table or not hasattr(type(owner), name)):
                _put(table, name, value)
            elif value is ABSENT:
                base.__delattr__(owner, name)
            else:
                base.__setattr__(owner, name, value)


def _put(table: dict[str, object], name: str, value: object) -> None:
    if value is ABSENT:
        table.pop(name, None)
    else:
        table[name] = value


class SavedCollection(Saved):
    """A list, deque or set, of any class."""

    __slots__ = ("base", "collection", "contents")

    def __init__(self, collection: list[Any] | deque[Any] | set[Any]) -> None:
        self.base: Any = next(kind for kind in (list, deque, set) if isinstance(collection, kind))
        self.collection = collection
        self.contents = self._now()

    def _now(self) -> list[object]:
        return list(self.base.__iter__(self.collection))

    def changes(self) -> list[object] | None:
        now = self._now()
        return None if len(now) == len(self.contents) and _are_same(now, self.contents) else _gained(now, self.contents)

    def difference(self) -> object:
        return self._now()

    def restore(self) -> None:
        self._fill(self.contents)

    def remove(self, is_ours: IsOurs) -> None:
        self._fill([item for item in self._now() if not is_ours(item)])

    def _fill(self, contents: list[object]) -> None:
        self.base.clear(self.collection)
        add_all: Any = self.base.update if self.base is set else self.base.extend
        add_all(self.collection, contents)


class SavedVariable(Saved):
    """A global, a function's attribute, or a variable that functions close over."""

    __slots__ = ("home", "name", "users", "value")

    def __init__(self, home: CellType | dict[str, object], name: str) -> None:
        self.home, self.name = home, name
        self.value = self._now()
        # The code that names it.
        self.users: list[CodeType] = []

    @property
    def is_read(self) -> bool:
        return any(self.name in names_read(code) for code in self.users)

    def _now(self) -> object:
        if isinstance(self.home, dict):
            return self.home.get(self.name, ABSENT)
        with suppress(ValueError):
            return self.home.cell_contents
        return ABSENT

    def changes(self) -> list[object] | None:
        return None if (now := self._now()) is self.value else [now]

    def restore(self) -> None:
        self.assign(self.value)

    def assign(self, value: object) -> None:
        if isinstance(self.home, dict):
            _put(self.home, self.name, value)
        elif value is ABSENT:
            del self.home.cell_contents
        else:
            self.home.cell_contents = value


class SavedCache(Saved):
    """A function under `functools.cache`. Single entries cannot be removed, so it can only be emptied."""

    __slots__ = ("function", "info")

    def __init__(self, function: Any) -> None:
        self.function, self.info = function, function.cache_info()

    def changes(self) -> list[object] | None:
        if self.function.cache_info().misses == self.info.misses:
            return None
        # Only the collector is shown the entries.
        return gc.get_referents(self.function)

    def restore(self) -> None:
        self.function.cache_clear()


class SavedValue(Saved):
    """State that is read and written as a whole, such as a random generator's. It never holds a fake tensor."""

    __slots__ = ("value", "write")

    def __init__(self, value: object, write: Callable[[Any], object]) -> None:
        self.value, self.write = value, write

    def changes(self) -> list[object] | None:
        return []

    def restore(self) -> None:
        self.write(self.value)
