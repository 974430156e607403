"""The parts of a script's state that can change by a fixed amount in each round, and how to move each of them on."""

from __future__ import annotations

import ast
import itertools
import operator
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from ..tensors.arrays import blank_array, is_to_be_blank

# Longer lists are not filled, since a script may go on to stack them.
_MOST_ITEMS_ADDED = 200_000
Setter = Callable[[Any], None]


class Quantity(ABC):
    """One such part, as it is now."""

    # Where it stands. An iterator's only matters in relation to earlier ones.
    value: int
    # Whether a loop ends with it, so that a round in which it moved unusually is no pattern for others.
    drives_loop = False
    # For an iterator: which run of its loop it belongs to. Positions in two runs lie on no line.
    run: int | None = None
    # False for what may only seem to grow, and so is left as it is.
    is_carried = True

    @abstractmethod
    def advance(self, step: int, rounds: int) -> None:
        """Move on as that many rounds would, each of which adds `step`."""

    def rounds_left(self, step: int, is_at_start: bool) -> int | None:
        """How many rounds can be skipped before one that must run because of it. None if there is no end."""
        return None


class Count(Quantity):
    """An integer in a variable, an attribute or a container."""

    def __init__(self, value: int, store: Setter) -> None:
        self.value, self.store = value, store

    def advance(self, step: int, rounds: int) -> None:
        self.store(self.value + step * rounds)


class Items(Quantity):
    """A sequence that is added to. Its last items stand for those of the skipped rounds."""

    def __init__(self, items: list[Any] | deque[Any] | tuple[Any, ...], store: Setter) -> None:
        self.value, self._items, self._store = len(items), items, store

    def advance(self, step: int, rounds: int) -> None:
        if not 0 < step * rounds <= _MOST_ITEMS_ADDED or step > self.value:
            return
        added = list(self._items)[-step:] * rounds
        if isinstance(self._items, tuple):
            self._store(self._items + tuple(added))
        else:
            self._items.extend(added)

    def rounds_left(self, step: int, is_at_start: bool) -> int | None:
        return max(self.value // -step - 1, 0) if step < 0 else None


class Keys(Quantity):
    """A dictionary whose newest key counts up, as the epoch does. Its last entries stand for the skipped rounds'."""

    def __init__(self, entries: dict[Any, Any], newest: int) -> None:
        self.value, self._entries = newest, entries

    def advance(self, step: int, rounds: int) -> None:
        last_round = [
            (key, item) for key, item in dict.items(self._entries) if type(key) is int and 0 <= self.value - key < step
        ]
        # Of very many rounds, the latest are the ones that a script looks back on.
        filled = min(rounds, _MOST_ITEMS_ADDED // max(len(last_round), 1))
        for number in range(rounds - filled + 1, rounds + 1):
            for key, item in last_round:
                self._entries[key + step * number] = item


class Names(Quantity):
    """A dictionary that gets new names in each round, as that of each file's embedding does."""

    def __init__(self, entries: dict[Any, Any], store: Setter) -> None:
        self.value, self._entries, self._store = len(entries) + getattr(entries, "skipped", 0), entries, store

    def advance(self, step: int, rounds: int) -> None:
        if step < 0:
            return
        entries = self._entries if isinstance(self._entries, WithSkippedNames) else WithSkippedNames(self._entries)
        entries.skipped += step * rounds
        self._store(entries)


class WithSkippedNames(dict[Any, Any]):
    """Its newest entry stands for those of skipped rounds, whose names are only known once they are asked for."""

    def __init__(self, original: dict[Any, Any]) -> None:
        super().__init__(original)
        self._original, self.skipped = original, 0

    def __missing__(self, name: object) -> Any:
        if name in self._original:
            return self._original[name]
        if not (self.skipped and self and isinstance(name, str)):
            raise KeyError(name)
        self.skipped -= 1
        return self.setdefault(name, next(reversed(self.values())))

    def __setitem__(self, name: object, item: object) -> None:
        # The script may hold the original under another name too.
        self._original[name] = item
        super().__setitem__(name, item)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class Length(Quantity):
    """The length of a tensor or an array along one axis, as that of gathered predictions or of a KV cache."""

    def __init__(self, array: Any, axis: int, store: Setter, grown: dict[int, Any]) -> None:
        """`grown` has the replacements by the `id` of the originals, so that two names for one tensor stay so."""
        self.value, self.array, self._axis, self._store, self._grown = array.shape[axis], array, axis, store, grown

    def advance(self, step: int, rounds: int) -> None:
        if step < 0:
            return
        if id(self.array) not in self._grown:
            self._grown[id(self.array)] = self._longer(step * rounds)
        self._store(self._grown[id(self.array)])

    def bytes_of(self, step: int) -> int:
        """The memory that growing by `step` takes."""
        nbytes: int = self.array.nbytes
        return nbytes // max(self.value, 1) * step

    def _longer(self, extra: int) -> Any:
        """The last slice is repeated, so that a mask of ones stays one."""
        array, axis = self.array, self._axis
        added = [extra if index == axis else size for index, size in enumerate(array.shape)]
        if isinstance(array, torch.Tensor):
            return torch.cat([array, array.narrow(axis, -1, 1).expand(added)], axis)
        shape = *added[:axis], self.value + extra, *added[axis + 1 :]
        if is_to_be_blank(shape, array.dtype):
            return blank_array(shape, array.dtype)
        return np.concatenate([array, np.broadcast_to(array.take([-1], axis), added)], axis)


class Position(Quantity):
    """Python's iterator over a range, a list or a tuple, or an `itertools.count`."""

    drives_loop = True

    def __init__(self, iterator: Iterator[Any]) -> None:
        self._iterator, self._stride = iterator, 1
        self._remaining: int | None = None
        if isinstance(iterator, itertools.count):
            # It tells its state in no other way.
            self.value, self._stride = (*ast.literal_eval(repr(iterator)[len("count") : -1] + ",)"), 1)[:2]
        else:
            self._remaining = operator.length_hint(iterator)
            self.value = -self._remaining

    def advance(self, step: int, rounds: int) -> None:
        deque(itertools.islice(self._iterator, round(step * rounds / self._stride)), maxlen=0)

    def rounds_left(self, step: int, is_at_start: bool) -> int | None:
        if self._remaining is None:
            return None
        return max(min(self._remaining - (not is_at_start), self._items_before_the_largest()) // step, 0)

    def _items_before_the_largest(self) -> int:
        """A list may hold batches, of which the largest must be seen."""
        assert self._remaining is not None
        reduced: Any = self._iterator.__reduce__()
        items = reduced[1][0]
        if not self._remaining or not isinstance(items, list | tuple) or not elements_in(items[0]):
            return self._remaining
        sizes = list(map(elements_in, items))
        first = sizes.index(max(sizes)) - (len(sizes) - self._remaining)
        return self._remaining if first < 0 else first


def elements_in(item: object, depth: int = 4) -> int:
    """The size of a sample or a batch: the elements of its tensors, arrays, images, texts and lists of numbers."""
    if isinstance(item, torch.Tensor):
        return item.numel()
    if isinstance(item, np.ndarray):
        return item.size
    if isinstance(item, str | bytes):
        return len(item)
    if hasattr(item, "getbands"):
        return int(np.prod(item.size))  # type: ignore[attr-defined]
    parts = list(item.values()) if hasattr(item, "keys") and hasattr(item, "values") else item
    if not isinstance(parts, list | tuple) or not parts or not depth:
        return 0
    if isinstance(parts[0], int | float) and isinstance(parts[-1], int | float):
        return len(parts)
    return sum(elements_in(part, depth - 1) for part in parts)
