"""All the Python state that a loop's body can reach, as a table that can be compared between rounds.

Whatever cannot be looked into ends the proof. Of an installed package, only the plain data in the modules and classes
that are met count: its code is not searched.
"""

from __future__ import annotations

import enum
import pickle
import sys
import threading
import types
import zlib
from collections import OrderedDict, defaultdict, deque
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from functools import lru_cache
from typing import Any, NamedTuple

from ...core.layout import Layout
from ...core.tape import has_handle
from ...core.trees import TrackedList
from ...graph.structure import is_loaded_instance, state_of
from ...runtime.locations import Origin, origin_of
from ...runtime.variables import with_inner_code
from ...symbolic import Term
from ..snapshot import parts_of_wrapper, saved_value
from .induction import Induction
from .lists import Run, entries_of
from .sequences import SymbolicSequence

_PLAIN = frozenset([int, bool, str, bytes, type(None), range, type(Ellipsis)])
_CONTAINERS = (dict, OrderedDict, defaultdict, list, deque, set, frozenset, tuple)
_TRANSPARENT = frozenset([object, types.SimpleNamespace, *_CONTAINERS])
_BUILTIN_METHODS = (types.BuiltinFunctionType, types.MethodWrapperType)
_STATELESS = (
    *(enum.Enum, type(threading.Lock()), type(threading.RLock())),
    *(types.MethodDescriptorType, types.WrapperDescriptorType, types.GetSetDescriptorType, types.MemberDescriptorType),
)
_BOOKKEEPING = frozenset(["__annotations__", "__dict__", "__weakref__", "__dataclass_fields__", "_abc_impl"])
# Set for most classes that are written in C.
_IMMUTABLE_TYPE = 1 << 8
_MOST_ENTRIES = 200_000


class TensorEntry(NamedTuple):
    """A tensor's layout, and which of the state's storages it lies in."""

    layout: Layout
    storage: int


class State:
    """`entries` says what lies at each path, such as `self.cache[0]`. They keep no tensor alive."""

    def __init__(self, induction: Induction, shown: Mapping[int, Sequence[Any]] | None = None) -> None:
        """`shown` has the entries to take for some tracked lists, by their `id`."""
        self.entries: dict[str, Any] = {}
        # The tensors by their paths, until `release`.
        self.tensors: dict[str, Any] = {}
        self._induction, self._shown = induction, shown or {}
        # By `id`: the first path to each object, and the object, so that no other takes its `id`.
        self._met: dict[int, tuple[str, object]] = {}
        self._storages: dict[object, int] = {}
        self._pending: deque[tuple[str, Any]] = deque()
        self._names_followed: set[tuple[int, str]] = set()

    def add(self, roots: Mapping[str, object]) -> State:
        """Add all that the named objects lead to."""
        self._pending += roots.items()
        while self._pending:
            self._visit(*self._pending.popleft())
            if len(self.entries) > _MOST_ENTRIES:
                self._induction.assumptions.give_up("the loop can reach too many objects to compare them all")
        return self

    def add_frame(self, frame: types.FrameType, variables: Mapping[str, object], prefix: str) -> None:
        """Add a running function's variables, and the globals that it names."""
        self.entries[f"{prefix}(instruction)"] = frame.f_lasti
        self._follow_globals(frame.f_code, frame.f_globals)
        # A comprehension's iterator has a name that no code can use.
        self.add({prefix + name: item for name, item in variables.items() if not name.startswith(".")})

    def release(self) -> dict[str, Any]:
        """Let go of every object, and return the entries."""
        self.tensors, self._met, self._shown = {}, {}, {}
        return self.entries

    def _visit(self, path: str, item: Any) -> None:
        if path in self.entries:
            path += f"#{len(self.entries)}"
        item = self._induction.support.term_of(item)
        kind = type(item)
        if kind in _PLAIN or issubclass(kind, Term):
            self.entries[path] = item
        elif kind is float or kind is complex:
            self.entries[path] = kind, repr(item)
        elif (met := self._met.get(id(item))) is not None and kind is not tuple:
            self.entries[path] = "the same as", met[0]
        else:
            self._met[id(item)] = path, item
            self.entries[path] = self._describe(path, item)

    def _describe(self, path: str, item: Any) -> object:
        """Return an object's own entry, and queue its parts."""
        kind = type(item)
        if (parts := self._induction.support.tensor_state(item)) is not None:
            self._queue(f"{path}.", dict(enumerate(parts)))
            return self._describe_tensor(path, item) if has_handle(item) else id(item)
        if issubclass(kind, TrackedList):
            return self._queue_items(path, self._shown[id(item)] if id(item) in self._shown else entries_of(item))
        if kind is Run:
            # Its items stand for many, so it says nothing which of them a variable holds.
            for name, part in vars(item).items():
                self.entries |= State(self._induction).add({f"{path}.{name}": part}).release()
        elif issubclass(kind, SymbolicSequence):
            # Its items follow from what the function that makes them closes over.
            cells = [cell for part in vars(item).values() for cell in getattr(part, "__closure__", None) or ()]
            self._queue_items(path, [*vars(item).values(), *[held for cell in cells for held in _contents(cell)]])
        elif kind is slice:
            self._queue_items(path, (item.start, item.stop, item.step))
        elif issubclass(kind, type):
            self._follow_class(item)
            return id(item)
        elif issubclass(kind, types.ModuleType):
            self._note_module(item.__name__)
            return id(item)
        elif kind is types.FunctionType:
            self._follow_function(path, item)
            return item.__code__
        elif kind in _BUILTIN_METHODS:
            self._queue(f"{path}.", {"__self__": item.__self__})
            return item.__name__
        elif kind is ContextVar:
            self._queue_items(path, [item.get(None)])
        elif (wrapped := parts_of_wrapper(item)) is not None:
            self._queue_items(path, wrapped)
        elif origin_of(kind.__module__) is Origin.TRACER:
            return self._describe_tensor(path, item) if has_handle(item) else id(item)
        elif not _is_stateless(item):
            return self._describe_instance(path, item)
        else:
            return id(item)
        return kind

    def _describe_tensor(self, path: str, tensor: Any) -> TensorEntry:
        self.tensors[path], value = tensor, tensor._handle.value
        layout = value.layout.replace(offset=0) if value.storage in self._induction.made_up_storages else value.layout
        return TensorEntry(layout, self._storages.setdefault(value.storage, len(self._storages)))

    def _describe_instance(self, path: str, item: Any) -> object:
        kind: Any = type(item)
        if not _shows_all_state(kind):
            return kind, self._opaque_state(path, item)
        if kind not in _TRANSPARENT or kind is types.SimpleNamespace:
            self._queue(f"{path}.", state_of(item))
            self._pending.append((kind.__qualname__, kind))
        if issubclass(kind, dict):
            for position, (key, value) in enumerate(dict.items(item)):
                name = f"{path}[{key!r}]" if type(key) in _PLAIN else f"{path}[key {position}]"
                self._pending += (f"{name} (its key)", key), (name, value)
            return kind, dict.__len__(item), *(map(id, OrderedDict.keys(item)) if issubclass(kind, OrderedDict) else ())
        base: Any = next((base for base in _CONTAINERS if issubclass(kind, base)), None)
        return kind if base is None else (kind, self._queue_items(path, list(base.__iter__(item))))

    def _opaque_state(self, path: str, item: Any) -> object:
        """Return what changes if an object of a compiled class does."""
        kind: Any = type(item)
        if kind is types.GeneratorType and item.gi_running:
            # Nothing can advance it. If it drives the loop, its frame is added too.
            return None
        if kind is types.MappingProxyType:
            return self._queue(f"{path}.", item)
        if kind.__name__ == "ndarray" and kind.__module__ == "numpy" and not item.dtype.hasobject:
            return item.shape, item.strides, item.dtype.str, zlib.crc32(item.tobytes())
        if not hasattr(kind, "__next__"):
            if kind.__module__.startswith(("numpy.random", "random")) and (saved := saved_value(item)) is not None:
                return pickle.dumps(saved.value)
            if issubclass(kind, tuple):
                return self._queue_items(path, list(item))
            # What is hashed by its value does not change, and nor do a framework's dtypes and functions.
            if kind.__hash__ not in (None, object.__hash__) and not kind.__dictoffset__ and kind is not memoryview:
                return repr(item)
            if origin_of(kind.__module__) is Origin.FRAMEWORK and kind.__hash__ is not None:
                self._queue(f"{path}.", {"__self__": getattr(item, "__self__", None)})
                return id(item)
        self._induction.assumptions.give_up(f"`{path}` is a {kind.__name__}, whose state cannot be compared")

    def _queue(self, prefix: str, parts: Mapping[Any, object]) -> int:
        self._pending += [(f"{prefix}{name}", part) for name, part in parts.items()]
        return len(parts)

    def _queue_items(self, path: str, items: Sequence[object]) -> int:
        self._pending += [(f"{path}[{position}]", item) for position, item in enumerate(items)]
        return len(items)

    def _follow_class(self, cls: type) -> None:
        origin = origin_of(cls.__module__)
        if origin is Origin.USER:
            members = {name: member for name, member in vars(cls).items() if name not in _BOOKKEEPING}
            self._queue(f"{cls.__qualname__}.", members)
        elif origin is Origin.INSTALLED:
            self._note_plain_data(cls.__qualname__, vars(cls))
            self._note_module(cls.__module__)
        else:
            return
        self._pending += [(base.__qualname__, base) for base in cls.__bases__]

    def _follow_function(self, path: str, function: types.FunctionType) -> None:
        origin = origin_of(function.__globals__.get("__name__"))
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            for held in _contents(cell):
                if origin is not Origin.TRACER or callable(held):
                    self._pending.append((f"{name} (in {path})", held))
        if origin in (Origin.USER, Origin.INSTALLED):
            defaults = function.__defaults__, function.__kwdefaults__
            self._queue(f"{path}.", {**vars(function), "defaults": defaults})
        if origin is Origin.USER:
            self._follow_globals(function.__code__, function.__globals__)
        elif origin is Origin.INSTALLED:
            self._note_module(function.__globals__["__name__"])

    def _follow_globals(self, code: types.CodeType, namespace: Mapping[str, object]) -> None:
        """Queue the globals that the code names, and the attributes that it names of modules among them."""
        names = _names_in(code)
        self._note_module(str(namespace.get("__name__")))
        # The code may import a module itself.
        imported = [name for name in names if name in sys.modules and origin_of(name) is Origin.USER]
        namespaces = [namespace, *[vars(sys.modules[name]) for name in imported]]
        for table in namespaces:
            for name in names:
                if name not in table:
                    continue
                item = table[name]
                if isinstance(item, types.ModuleType) and all(vars(item) is not known for known in namespaces):
                    namespaces.append(vars(item))
                if (id(table), name) not in self._names_followed:
                    self._names_followed.add((id(table), name))
                    self._pending.append((f"{table.get('__name__')}.{name}", item))

    def _note_module(self, name: str) -> None:
        """Note a module's plain data, which code may reach without naming them."""
        module = sys.modules.get(name) if origin_of(name) in (Origin.USER, Origin.INSTALLED) else None
        if module is not None and f"(module {name})" not in self.entries:
            self._note_plain_data(f"(module {name})", vars(module))

    def _note_plain_data(self, path: str, namespace: Mapping[str, Any]) -> None:
        numbers = [repr(item) for item in namespace.values() if type(item) in (int, float, bool)]
        lengths = [len(item) for name, item in namespace.items() if type(item) in _CONTAINERS and name[:2] != "__"]
        self.entries[f"{path} (its data)"] = *numbers, *lengths
        self.entries.setdefault(path, None)


def _is_stateless(item: object) -> bool:
    """Whether an object has no state, or none that code reads back."""
    is_output = item is sys.stdout or item is sys.stderr or is_loaded_instance(item, "logging", "Logger")
    return is_output or issubclass(type(item), _STATELESS)


def _contents(cell: types.CellType) -> list[object]:
    try:
        return [cell.cell_contents]
    except ValueError:
        return []


@lru_cache(1024)
def _names_in(code: types.CodeType) -> list[str]:
    return list({name: None for part in with_inner_code(code) for name in part.co_names})


@lru_cache(1024)
def _shows_all_state(kind: type) -> bool:
    """Whether an instance's attributes and items are all that it has, since no other compiled class is a base."""
    return all(base in _TRANSPARENT or base.__module__ == "typing" for base in filter(_is_compiled, kind.__mro__))


def _is_compiled(cls: type) -> bool:
    own_new = getattr(vars(cls).get("__new__"), "__self__", None)
    return bool(cls.__flags__ & _IMMUTABLE_TYPE) or own_new is cls
