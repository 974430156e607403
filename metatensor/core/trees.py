"""The nested tuples and lists in which rules take and return layouts."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .layout import Layout


class TrackedList(list[Any]):
    """A list that a model made in a trace with general rounds. Unlike a plain one, it can change its class."""

    # Gives `items * count` for a count that is a formula, and `NotImplemented` for any other.
    repeated: Callable[[TrackedList, Any], Any] | None = None

    def __mul__(self, count: Any) -> Any:
        result = NotImplemented if self.repeated is None else self.repeated(self, count)
        return super().__mul__(count) if result is NotImplemented else result

    def __rmul__(self, count: Any) -> Any:
        return self.__mul__(count)


_CONTAINERS = (list, tuple, dict, TrackedList)


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    kind = type(tree)
    if kind is list or kind is tuple:
        return kind([map_leaves(function, item) for item in tree])
    if kind is dict:
        return {name: map_leaves(function, item) for name, item in tree.items()}
    return map_leaves(function, list(tree)) if kind is TrackedList else function(tree)


def leaves(tree: Any) -> list[Any]:
    kind = type(tree)
    if kind not in _CONTAINERS:
        return [tree]
    found = []
    for item in tree.values() if kind is dict else tree:
        if type(item) in _CONTAINERS:
            found += leaves(item)
        else:
            found.append(item)
    return found


def map_layouts(function: Callable[[Layout], Any], tree: Any) -> Any:
    return map_leaves(lambda leaf: function(leaf) if type(leaf) is Layout else leaf, tree)


def layouts_in(tree: Any) -> list[Layout]:
    return [tree] if type(tree) is Layout else [leaf for leaf in leaves(tree) if type(leaf) is Layout]


def with_tensors(tree: Any, tensors: list[Any]) -> Any:
    """`tree` with its layouts replaced by `tensors`, in order."""
    remaining = iter(tensors)
    return map_layouts(lambda _: next(remaining), tree)
