"""Noting the state that a function can reach, and undoing what its trace does to it.

State is put back in place, and not copied, because code relies on which objects are the same. The search follows
containers, attributes, classes, closures and the globals that the user's code names. Changes are all undone, except:

- in a log, which is a variable that the code only adds to. It loses only traced tensors.
- where a change may be somebody else's: in an installed package's globals, below an object with a lock or a file, and
  anywhere if another thread ran meanwhile. Those places lose only traced tensors and symbolic sizes.
"""

from __future__ import annotations

import functools
import io
import pickle
import random
import sys
import threading
import types
import weakref
from collections import ChainMap, OrderedDict, UserDict, UserList, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from enum import Enum
from itertools import compress
from typing import Any

from ..core.tape import Handle, Node
from ..graph.structure import ATOMS, is_loaded_instance, state_of
from ..runtime import log
from ..runtime.locations import Origin, origin_of, origin_of_file
from ..runtime.threads import OtherThreads
from ..runtime.variables import adds_by_own_code, globals_assigned, with_inner_code
from ..symbolic import Term
from .saved_state import (
    ABSENT,
    Saved,
    SavedAttributes,
    SavedCache,
    SavedCollection,
    SavedDict,
    SavedValue,
    SavedVariable,
)

_CACHE = type(functools.cache(int))
_SAVERS: dict[type, Callable[[Any], Saved]] = {
    **dict.fromkeys([dict, OrderedDict, defaultdict], SavedDict),
    **dict.fromkeys([list, deque], SavedCollection),
    _CACHE: SavedCache,
}
_STORES = frozenset([*_SAVERS, staticmethod])
_CALLABLES = (types.FunctionType, types.MethodType, functools.partial, _CACHE)
# The classes of Python's own whose attributes are just the user's data.
_RECORDS = (types.SimpleNamespace, UserDict, UserList, ChainMap)
_RESOURCES = (type(threading.Lock()), type(threading.RLock()), threading.Thread, io.IOBase)
_BOOKKEEPING = frozenset(["__annotations__", "__dict__", "__weakref__", "__dataclass_fields__", "_abc_impl"])
# A data set is no model's state, and a library's objects lead on to all else in the process.
_MAX_ITEMS_FOLLOWED = 4096
_MAX_OBJECTS = 200_000
_MAX_LIBRARY_DEPTH = 4
# Larger arrays are copied only up to a total.
_SMALL_ARRAY_BYTES, _TOTAL_ARRAY_BYTES = 1 << 16, 32 << 20
_SEQUENCE_ITERATORS: tuple[type, ...] = (type(iter([])), type(iter(())))
# What holds the objects that the search starts from.
_ROOT = object()


def _is_record(item: object) -> bool:
    return isinstance(item, _RECORDS) or is_loaded_instance(item, "argparse", "Namespace")


class Snapshot:
    """A block after which the state that was given to `add` is as it was."""

    def __init__(self, tape: list[Node]) -> None:
        self.other_threads = OtherThreads()
        # The front end's tensors, which are not looked into, and its modules, which nest to any depth.
        self.tensor_types: tuple[type, ...] = ()
        self.module_types: tuple[type, ...] = ()
        # What was reached and cannot be put back, in words.
        self.unrestored: dict[str, None] = {}
        self._tape, self._room_for_arrays = tape, _TOTAL_ARRAY_BYTES
        # Each record, with the object that it is for.
        self._saved: list[tuple[Saved, object]] = []
        # By `id`: each object that was met, and then those that hold it.
        self._met: dict[int, list[object]] = {}
        self.disposable: Sequence[object] = ()
        self._disposable: set[int] = set()
        self._shared: set[int] = set()
        self._variables: dict[tuple[int, str], SavedVariable] = {}
        self._redirected: list[SavedVariable] = []
        self._copies: Mapping[int, object] = {}
        # Objects to look into, each with the number of libraries' objects on the way to it.
        self._pending: deque[tuple[Any, int]] = deque()

    def __enter__(self) -> Snapshot:
        self.other_threads.start()
        return self

    def add(self, roots: Iterable[object], copies: Mapping[int, object], disposable: Iterable[object]) -> None:
        """Note all that can be reached from `roots`, apart from the `disposable` objects, which the trace owns.

        `copies` has the trace's copy of an object by the original's `id`. A variable that holds such an original
        gets the copy until the block ends, so that a hook which names the model sees the one that is running.
        """
        self._copies = copies
        self.disposable = list(disposable)
        self._disposable = set(map(id, self.disposable))
        self.follow(roots)

    def follow(self, roots: Iterable[object]) -> None:
        """Note what can be reached from some more roots."""
        self._follow(roots, _ROOT, 0)
        while self._pending and len(self._met) < _MAX_OBJECTS:
            self._look_into(*self._pending.popleft())
        if self._pending:
            log.debug(__name__, "only the first %d objects that the function reaches are restored", _MAX_OBJECTS)

    @property
    def objects(self) -> list[object]:
        """All that was reached, in the order of the search."""
        return [holders[0] for holders in self._met.values()]

    def differences(self) -> list[tuple[int, object]]:
        """What has changed so far, apart from logs and caches: the number of each record, and its present contents."""
        found: list[tuple[int, object]] = []
        for index, (saved, owner) in enumerate(self._saved):
            if isinstance(saved, SavedValue):
                found.append((index, (present := saved_value(owner)) and pickle.dumps(present.value)))
            elif not isinstance(saved, SavedCache) and saved.changes() is not None and self._is_reached(owner, _is_log):
                found.append((index, saved.difference()))
        return found

    def moved_generators(self) -> list[Callable[[], None]]:
        """For each random generator that was drawn from, return a function that gives it its present state again."""
        moved = []
        for saved, owner in self._saved:
            if isinstance(saved, SavedValue) and type(owner).__module__.startswith(("numpy.random", "random")):
                present = saved_value(owner)
                if present is not None and pickle.dumps(present.value) != pickle.dumps(saved.value):
                    moved.append(present.restore)
        return moved

    def __exit__(self, *_: object) -> None:
        others_ran = self.other_threads.may_have_run()
        self.other_threads.stop()
        for variable in self._redirected:
            variable.restore()
        for saved, owner in self._saved:
            if (gained := saved.changes()) is None:
                continue
            if not self._is_reached(owner, avoiding=_is_log):
                if self._holds_ours(gained, counting_sizes=False):
                    saved.remove(functools.partial(self._holds_ours, counting_sizes=False))
            elif others_ran:
                if self._holds_ours(gained):
                    saved.remove(self._holds_ours)
            elif self._is_reached(owner, avoiding=lambda item: id(item) in self._shared) or self._holds_ours(gained):
                saved.restore()
        self._saved.clear()
        self._met.clear()

    def _is_reached(self, item: object, avoiding: Callable[[object], bool]) -> bool:
        """Whether some way from the roots to an object passes nothing that is to be avoided."""
        pending, seen = [item], {id(item)}
        while pending:
            if (current := pending.pop()) is _ROOT:
                return True
            if not avoiding(current):
                holders = [holder for holder in self._met[id(current)][1:] if id(holder) not in seen]
                seen.update(map(id, holders))
                pending += holders
        return False

    def _holds_ours(self, item: object, counting_sizes: bool = True) -> bool:
        pending = [item]
        seen: dict[int, object] = {}
        while pending and len(seen) < _MAX_OBJECTS:
            part = pending.pop()
            if type(part) in ATOMS or id(part) in seen or isinstance(part, type | types.ModuleType):
                continue
            seen[id(part)] = part
            if isinstance(part, Term):
                if counting_sizes:
                    return True
            elif isinstance(part, dict):
                pending += [*dict.keys(part), *dict.values(part)]
            elif isinstance(part, tuple | list | deque | set | frozenset):
                pending += part
            elif isinstance(part, Handle):
                if part.value.storage.tape is self._tape:
                    return True
            elif origin_of(type(part).__module__) is not Origin.PYTHON or _is_record(part):
                pending += state_of(part).values()
        return False

    def _follow(self, items: Iterable[object], holder: object, depth: int) -> None:
        for item in items:
            if type(item) not in ATOMS and id(item) not in self._disposable:
                if (holders := self._met.get(id(item))) is None:
                    self._met[id(item)] = [item, holder]
                    self._pending.append((item, depth))
                else:
                    holders.append(holder)

    def _follow_items(self, items: Collection[object], holder: object, depth: int) -> None:
        """A long container of the user's may take half of the room that is left, and a library's none."""
        if len(items) <= _MAX_ITEMS_FOLLOWED or (not depth and 2 * len(items) + len(self._met) < _MAX_OBJECTS):
            self._follow(items, holder, depth)
        elif not depth and type(next(iter(items))) not in ATOMS:
            self.unrestored[f"the items of a {type(holder).__name__} of {len(items):,}"] = None

    def _look_into(self, item: Any, depth: int) -> None:
        kind = type(item)
        is_array = kind.__name__ == "ndarray" and kind.__module__ == "numpy" and item.flags.writeable
        if issubclass(kind, type):
            self._look_into_class(item)
            return
        if issubclass(kind, dict):
            table = SavedDict(item)
            self._saved.append((table, item))
            self._follow_items(table.contents.values(), item, depth)
        elif issubclass(kind, list | deque | set):
            collection = SavedCollection(item)
            self._saved.append((collection, item))
            self._follow_items(collection.contents, item, depth)
        elif issubclass(kind, tuple):
            self._follow_items(item, item, depth)
            return
        elif kind is types.FunctionType:
            self._look_into_function(item)
            return
        elif issubclass(kind, types.ModuleType):
            return
        elif (parts := parts_of_wrapper(item)) is not None:
            self._follow(parts, item, depth)
            if kind is _CACHE:
                self._saved.append((SavedCache(item), item))
                self._shared.add(id(item))
        elif is_array and item.nbytes > max(self._room_for_arrays, _SMALL_ARRAY_BYTES):
            self.unrestored[f"an array of {item.nbytes:,} bytes"] = None
            return
        elif (value := saved_value(item)) is not None:
            self._room_for_arrays -= item.nbytes if is_array else 0
            self._saved.append((value, item))
            return
        elif not depth and kind.__module__ in ("builtins", "itertools") and hasattr(kind, "__next__"):
            self.unrestored[f"an iterator ({kind.__name__})"] = None
        if not issubclass(kind, (Enum, *self.tensor_types)):
            self._look_into_attributes(item, depth)

    def _look_into_attributes(self, item: object, depth: int) -> None:
        origin = origin_of(type(item).__module__)
        if origin is Origin.TRACER or (origin is Origin.PYTHON and not _is_record(item)):
            return
        if origin is not Origin.USER and not isinstance(item, self.module_types):
            depth += 1
        if depth <= _MAX_LIBRARY_DEPTH:
            attributes = SavedAttributes(item, state_of)
            self._saved.append((attributes, item))
            if origin in (Origin.USER, Origin.INSTALLED) and adds_by_own_code(type(item)):
                self._met[id(item)].append(_ROOT)
            parts = [part for part in attributes.contents.values() if type(part) not in ATOMS]
            if any(issubclass(type(part), _RESOURCES) for part in parts):
                self._shared.add(id(item))
            self._follow(parts, item, depth)
            self._follow([type(item)], _ROOT, 0)

    def _look_into_class(self, cls: type) -> None:
        origin = origin_of(cls.__module__)
        if origin is Origin.USER:
            attributes = SavedAttributes(cls, _namespace_of)
            self._saved.append((attributes, cls))
            self._follow([member for name, member in attributes.contents.items() if name not in _BOOKKEEPING], cls, 0)
        elif origin is Origin.INSTALLED:
            self._watch_namespace(cls)
            self._watch_module(cls.__module__)
        else:
            return
        self._follow(cls.__bases__, _ROOT, 0)

    def _watch_module(self, name: str) -> None:
        module = sys.modules.get(name)
        if module is not None and id(vars(module)) not in self._shared:
            self._shared.add(id(vars(module)))
            self._met.setdefault(id(module), [module]).append(_ROOT)
            self._watch_namespace(module)

    def _watch_namespace(self, owner: object) -> None:
        """Watch the plain caches of an installed module or class. To search its code would take too long."""
        attributes = SavedAttributes(owner, _namespace_of)
        self._saved.append((attributes, owner))
        self._shared.add(id(owner))
        contents = attributes.contents
        for name in compress(contents, map(_STORES.__contains__, map(type, contents.values()))):
            store: Any = contents[name]
            if type(store) is staticmethod:
                store = store.__func__
            if (save := _SAVERS.get(type(store))) is not None and name[-2:] != "__" and id(store) not in self._met:
                self._met[id(store)] = [store, owner]
                self._saved.append((save(store), store))

    def _look_into_function(self, function: types.FunctionType) -> None:
        code, namespace = function.__code__, function.__globals__
        origin = origin_of(namespace.get("__name__"))
        for name, cell in zip(code.co_freevars, function.__closure__ or ()):
            # A library's closure matters where it wraps the user's function or model.
            if origin is Origin.USER or isinstance(SavedVariable(cell, name).value, (*_CALLABLES, *self.module_types)):
                self._follow_variable(cell, name, code)
        if origin is Origin.INSTALLED:
            self._watch_module(namespace["__name__"])
        if origin is not Origin.USER:
            return
        self._follow([*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()], function, 0)
        names = {name: None for part in with_inner_code(code) for name in part.co_names}
        # A function that names itself may use its attributes as variables, and make new ones.
        names_itself = code.co_name in names or code.co_name in code.co_freevars
        for name in [*vars(function), *(names if names_itself else ())]:
            self._follow_variable(vars(function), name, code)
        namespaces = [namespace]
        for table in namespaces:
            for name in names:
                if name in table:
                    value = self._follow_variable(table, name, code)
                    # As in `utils.CACHE`.
                    is_own_module = type(value) is types.ModuleType and origin_of(value.__name__) is Origin.USER
                    if is_own_module and not any(vars(value) is known for known in namespaces):
                        namespaces.append(vars(value))
        for name in globals_assigned(code):
            self._follow_variable(namespace, name, code)

    def _follow_variable(self, home: types.CellType | dict[str, object], name: str, user: types.CodeType) -> object:
        variable = self._variables.get(key := (id(home), name))
        if variable is None:
            variable = self._variables[key] = SavedVariable(home, name)
            self._met[id(variable)] = [variable, _ROOT]
            copy = self._copies.get(id(variable.value))
            if copy is not None and not self.other_threads.exist:
                self._redirected.append(variable)
                variable.assign(copy)
            else:
                self._saved.append((variable, variable))
                if variable.value is not ABSENT:
                    # A module is never a log.
                    is_module = issubclass(type(variable.value), self.module_types)
                    self._follow([variable.value], _ROOT if is_module else variable, 0)
        variable.users.append(user)
        return variable.value


def clear_caches_named_by(pinning: Mapping[types.CodeType, dict[str, Any]]) -> None:
    """Empty the caches that installed code names, if it pinned a size. The search for state does not enter it.

    A cache that it called, such as that of `scipy.fft.next_fast_len`, now has the pinned answer under the symbol. The
    next trace would get that answer, and record no pin.
    """
    for code, namespace in pinning.items():
        namespaces = [namespace] if origin_of_file(code.co_filename) is Origin.INSTALLED else []
        for table in namespaces:
            for value in [table[name] for name in code.co_names if name in table]:
                if type(value) is _CACHE:
                    value.cache_clear()
                elif type(value) is types.ModuleType and not any(vars(value) is known for known in namespaces):
                    namespaces.append(vars(value))


def _is_log(item: object) -> bool:
    return type(item) is SavedVariable and not item.is_read


def _namespace_of(owner: object) -> dict[str, object]:
    return vars(owner).copy()


def parts_of_wrapper(item: Any) -> list[object] | None:
    """List what one of Python's wrappers holds, or None for any other object."""
    kind = type(item)
    if kind is types.MethodType:
        return [item.__func__, item.__self__]
    if kind is staticmethod or kind is classmethod:
        return [item.__func__]
    if kind is property:
        return [item.fget, item.fset]
    if kind is functools.cached_property:
        return [item.func]
    if issubclass(kind, functools.partial):
        return [item.func, item.args, item.keywords]
    if kind is weakref.ref:
        return [item()]
    return [item.__wrapped__] if kind is _CACHE else None


def saved_value(item: Any) -> SavedValue | None:
    """Save a random generator, a NumPy array or an iterator of a list. Their libraries are not imported for this."""
    kind = type(item)
    if kind is random.Random:
        return SavedValue(item.getstate(), item.setstate)
    if kind in _SEQUENCE_ITERATORS and item.__length_hint__():
        return SavedValue(item.__reduce__()[2], item.__setstate__)
    if origin_of(kind.__module__) is not Origin.FRAMEWORK:
        return None
    if kind.__name__ == "ndarray":
        return SavedValue(item.copy(), functools.partial(_refill, item)) if item.flags.writeable else None
    if kind.__name__ == "Generator" and hasattr(item, "bit_generator"):
        return SavedValue(item.bit_generator.state, functools.partial(setattr, item.bit_generator, "state"))
    return SavedValue(item.get_state(), item.set_state) if kind.__name__ in ("Generator", "RandomState") else None


def _refill(array: Any, contents: Any) -> None:
    if array.flags.writeable and array.shape == contents.shape and array.tobytes() != contents.tobytes():
        array[...] = contents
