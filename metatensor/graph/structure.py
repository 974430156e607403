"""Copying users' own containers and objects with the tensors in them replaced."""

from __future__ import annotations

import functools
import operator
import sys
import types
import weakref
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from enum import Enum
from typing import Any

from ..symbolic import Term

KEEP = object()
Leaf = Callable[[Any, str], Any]

ATOMS = frozenset([int, float, bool, complex, str, bytes, type(None), range, slice])
_OPAQUE = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType, Enum, Term, str)
_CONTAINERS = frozenset([dict, OrderedDict, defaultdict, Counter, list, deque, set])
_MAX_DEPTH = 48


class Fields(dict[Any, Any]):
    """Stands for an object of the user's in a saved result. Its parts can be read by name, key or position."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def __missing__(self, key: Any) -> Any:
        if not isinstance(key, int):
            raise KeyError(key)
        return list(self.values())[key]


class Rebuilder:
    """Maps a structure. Whatever holds no leaf is shared with the original, and sharing within it is kept.

    `leaf` gets each object with its path, and returns the replacement or `KEEP`. No constructor is called.
    """

    def __init__(self, leaf: Leaf) -> None:
        self._leaf = leaf
        # The original is kept beside its copy so that its `id` is not reused.
        self.done: dict[int, tuple[Any, Any]] = {}
        self._own_containers: dict[int, tuple[Any, Any]] = {}
        self._depth = 0

    def __call__(self, item: Any, path: str = "") -> Any:
        if type(item) in ATOMS:
            return item
        if (seen := self.done.get(id(item))) is not None:
            return seen[1]
        replaced = self._leaf(item, path)
        if replaced is not KEEP:
            return replaced
        if isinstance(item, _OPAQUE) or self._depth > _MAX_DEPTH or is_loaded_instance(item, "logging", "Logger"):
            return item
        self.done[id(item)] = item, item
        self._depth += 1
        try:
            rebuilt = self._rebuild(item, path)
        finally:
            self._depth -= 1
        self.done[id(item)] = item, rebuilt
        return rebuilt

    def copies(self) -> dict[int, Any]:
        """What was rebuilt so far, by the original's `id`."""
        return {key: made for key, (original, made) in self.done.items() if made is not original}

    def closure(self, function: types.FunctionType) -> types.FunctionType:
        """The function, closing over the copies of what was rebuilt so far. Its other variables stay shared."""
        self.done[id(function)] = function, function
        cells = tuple(map(self._cell, function.__closure__ or ()))
        if all(map(operator.is_, cells, function.__closure__ or ())):
            return function
        made = types.FunctionType(function.__code__, function.__globals__, None, function.__defaults__, cells)
        made.__kwdefaults__ = function.__kwdefaults__
        made.__name__, made.__qualname__ = function.__name__, function.__qualname__
        vars(made).update(vars(function))
        self.done[id(function)] = function, made
        return made

    def _cell(self, cell: types.CellType) -> types.CellType:
        if id(cell) not in self.done:
            try:
                held = cell.cell_contents
            except ValueError:
                return cell
            is_code = type(held) in (types.FunctionType, types.MethodType, functools.partial)
            made = self(held) if is_code or id(held) in self.done else held
            self.done[id(cell)] = cell, cell if made is held else types.CellType(made)
        own: types.CellType = self.done[id(cell)][1]
        return own

    def containers(self, item: Any) -> Any:
        """A copy of nested lists, dicts, sets and deques, even without a leaf. Other objects in them are shared."""
        if type(item) is tuple:
            return tuple(map(self.containers, item))
        if type(item) not in _CONTAINERS:
            return item
        if id(item) not in self._own_containers:
            made = item.copy()
            self._own_containers[id(item)] = item, made
            if not isinstance(item, set):
                for key, value in list(made.items() if isinstance(made, dict) else enumerate(made)):
                    if type(value) not in ATOMS:
                        made[key] = self.containers(value)
        return self._own_containers[id(item)][1]

    def _rebuild(self, item: Any, path: str) -> Any:
        if isinstance(item, types.MethodType):
            owner = self.done.get(id(item.__self__), (None, item.__self__))[1]
            function = self(item.__func__, path)
            return item if owner is item.__self__ and function is item.__func__ else types.MethodType(function, owner)
        if type(item) is weakref.ref:
            _, target = self.done.get(id(item()), (None, item()))
            return item if target is item() else weakref.ref(target)
        if isinstance(item, functools.partial):
            parts = (item.func, item.args, item.keywords)
            function, args, keywords = rebuilt = self(parts, path)
            return item if rebuilt is parts else functools.partial(function, *args, **keywords)
        if isinstance(item, tuple | list | deque):
            return item if ATOMS.issuperset(map(type, item)) else self._sequence(item, path)
        if type(item) is dict and ATOMS.issuperset(map(type, [*item, *item.values()])):
            return item
        pairs = list(item.items()) if isinstance(item, dict) else []
        new_pairs = [(self(key, path), self(value, join(path, key))) for key, value in pairs]
        state = state_of(item)
        new_state = {
            name: value if type(value) in ATOMS else self._attribute(name, value, pairs, new_pairs, path)
            for name, value in state.items()
        }
        same_pairs = all(a is b for old, new in zip(pairs, new_pairs) for a, b in zip(old, new))
        if same_pairs and all(new_state[name] is value for name, value in state.items()):
            return item
        return assemble(item, new_state, new_pairs)

    def _attribute(self, name: str, value: Any, pairs: list[Any], new_pairs: list[Any], path: str) -> Any:
        # Some mappings, such as model outputs, repeat their items as attributes.
        for (key, old), (_, new) in zip(pairs, new_pairs):
            if old is value and isinstance(key, str) and key == name:
                return new
        return self(value, join(path, name))

    def _sequence(self, item: Any, path: str) -> Any:
        names = getattr(item, "_fields", None) or range(len(item))
        items = [self(part, join(path, name)) for name, part in zip(names, item)]
        if all(old is new for old, new in zip(item, items)):
            return item
        if hasattr(item, "_make"):
            return item._make(items)
        if isinstance(item, deque):
            return deque(items, item.maxlen)
        return tuple(items) if type(item).__name__ == "Size" else type(item)(items)


def is_loaded_instance(item: object, module: str, name: str) -> bool:
    """`isinstance` for a class of a module that takes time to import, and has no instances until it is."""
    return isinstance(item, getattr(sys.modules.get(module), name, ()))


def join(path: str, name: object) -> str:
    label = name if isinstance(name, str | int) else "item"
    return f"{path}.{label}" if path else str(label)


def state_of(item: Any) -> dict[str, Any]:
    """An object's attributes, slots included."""
    if type(item) is dict:
        return {}
    state = dict(getattr(item, "__dict__", ())) if type(item).__dictoffset__ else {}
    if not hasattr(type(item), "__slots__"):
        return state
    for cls in type(item).__mro__:
        slots = vars(cls).get("__slots__", ())
        for name in [slots] if isinstance(slots, str) else slots:
            if not name.startswith("__") and hasattr(item, name):
                state[name] = getattr(item, name)
    return state


def assemble(like: Any, state: dict[str, Any], pairs: list[tuple[Any, Any]]) -> Any:
    """An object of the same class as `like`, with these attributes and items."""
    cls: Any = type(like)
    made = cls.__new__(cls) if isinstance(like, dict | types.SimpleNamespace) else object.__new__(cls)
    if isinstance(like, defaultdict):
        made.default_factory = like.default_factory
    for key, value in pairs:
        (OrderedDict if isinstance(like, OrderedDict) else dict).__setitem__(made, key, value)
    for name, value in state.items():
        if name in getattr(like, "__dict__", ()):
            vars(made)[name] = value
        else:
            object.__setattr__(made, name, value)
    return made


def map_instances(kind: Any, function: Callable[[Any], Any], tree: Any) -> Any:
    return Rebuilder(lambda item, _: function(item) if isinstance(item, kind) else KEEP)(tree)


def instances(kind: Any, tree: Any, skip: Any = ()) -> dict[str, Any]:
    """The instances of `kind` in a structure, by path. Instances of `skip` are not looked into."""
    found: dict[str, Any] = {}

    def collect(item: Any, path: str) -> Any:
        if isinstance(item, kind) and not holds_tensors(item):
            found[path] = item
            return item
        return item if isinstance(item, skip) else KEEP

    Rebuilder(collect)(tree)
    return found


def holds_tensors(item: object) -> bool:
    """Whether this is a tensor that consists of other tensors, so that it is a structure to look into."""
    return hasattr(type(item), "_holds_tensors")
