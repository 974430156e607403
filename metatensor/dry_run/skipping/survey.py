"""Finding the quantities that a running script can reach: from its frames' variables, and from its loops."""

from __future__ import annotations

import gc
import inspect
import itertools
import logging
from collections import deque
from collections.abc import Iterator
from functools import partial
from types import FrameType, FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from ...runtime.frames import set_variable, variables_of
from ...runtime.locations import frames_outward, is_own_file, package_of
from . import probes
from .epochs import Epoch
from .quantities import Count, Items, Keys, Length, Names, Position, Quantity, Setter, WithSkippedNames

# The names that lead to a quantity, by which it is known again in the next round.
Path = tuple[object, ...]
_DEPTH, _MOST_OBJECTS, _MOST_ENTRIES = 7, 20_000, 512
_POSITIONS: tuple[type, ...] = (type(iter(range(0))), type(iter([])), type(iter(())), itertools.count)
# Iterators that only pass on the items of others.
_ADAPTORS = (zip, map, itertools.chain, itertools.islice)
_OPAQUE = (
    type,
    ModuleType,
    FunctionType,
    MethodType,
    logging.Logger,
    torch.utils.data.DataLoader,
    torch.utils.data.Dataset,
)
# DeepSpeed's variables hold the numbers of autograd's passes, which count up and must stay as they are.
_NOT_SURVEYED = ("metatensor", "torch", "runpy", "deepspeed")
# The attributes that every module has, such as its tables of weights and hooks.
_MODULES_OWN = frozenset(vars(torch.nn.Module()))


def survey(frame: FrameType | None, own_counts: object) -> dict[Path, Quantity]:
    """The quantities that can be reached from `frame` and its callers. `own_counts` adds its attributes."""
    walk = _Walk()
    frames = [caller for caller in frames_outward(frame) if package_of(caller) not in _NOT_SURVEYED]
    walk.add(("ours",), own_counts, _discard)
    loops = dict(list(probes.loops.items()))
    for site, loop in loops.items():
        walk.add(("loop", site), loop.iterator, _discard)
    for name, epoch in list(probes.epochs.items()):
        walk.add(("epoch", name), epoch, _discard)
    for depth, caller in enumerate(reversed(frames)):
        walk.add_variables((depth, caller.f_code.co_name), caller)
    found = walk.finish()
    for path, quantity in found.items():
        if path[0] == "loop" and quantity.drives_loop:
            quantity.run = loops[str(path[1])].run
    return found


def _discard(value: object) -> None:
    pass


class _Walk:
    """Breadth first, so that each object is found by its shortest path."""

    def __init__(self) -> None:
        self._found: dict[Path, Quantity] = {}
        self._waiting: deque[tuple[Path, Any, Setter]] = deque()
        # The objects themselves are kept, so that no `id` is used twice.
        self._seen: dict[int, object] = {}
        self._grown: dict[int, Any] = {}

    def add(self, path: Path, item: object, store: Setter) -> None:
        if type(item) is int:
            self._found[path] = Count(item, store)
        elif not isinstance(item, str | float | bool | None) and len(path) <= _DEPTH + 2:
            self._waiting.append((path, item, store))

    def add_variables(self, path: Path, frame: FrameType) -> None:
        if frame.f_code.co_flags & inspect.CO_OPTIMIZED:
            for name, item in variables_of(frame).items():
                self.add((*path, name), item, partial(set_variable, frame, name))
        if is_own_file(frame.f_code.co_filename):
            self.add(("globals", frame.f_code.co_filename), frame.f_globals, _discard)

    def finish(self) -> dict[Path, Quantity]:
        while self._waiting and len(self._seen) < _MOST_OBJECTS:
            path, item, store = self._waiting.popleft()
            if isinstance(item, torch.Tensor | np.ndarray):
                self._add_lengths(path, item, store)
            elif id(item) not in self._seen and not issubclass(type(item), _OPAQUE):
                self._seen[id(item)] = item
                self._look_into(path, item, store)
        self._waiting.clear()
        return self._found

    def _add_lengths(self, path: Path, array: Any, store: Setter) -> None:
        is_tensor = isinstance(array, torch.Tensor)
        # FSDP1's sharded checkpoints hold tensors that refuse nearly every question.
        if is_tensor and type(array).__name__ == "ShardedTensor":
            return
        if is_tensor and (
            isinstance(array, torch.nn.Parameter) or array.is_nested or torch.nn.parameter.is_lazy(array)
        ):
            return
        for axis in range(array.ndim):
            self._found[(*path, "axis", axis)] = Length(array, axis, store, self._grown)

    def _look_into(self, path: Path, item: Any, store: Setter) -> None:
        kind = type(item)
        if kind is Epoch:
            self._found["epoch", item.name] = item.position()
        elif kind in _POSITIONS:
            self._found[path] = Position(item)
        elif kind is GeneratorType:
            if item.gi_frame is not None and not item.gi_running:
                self.add_variables(path, item.gi_frame)
                # The loops of a library without probes, whose iterators only the garbage collector can list.
                for index, source in enumerate(_sources_of(item)):
                    self.add((*path, index), source, _discard)
        elif kind is enumerate:
            self.add((*path, "items"), item.__reduce__()[1][0], _discard)
        elif issubclass(kind, _ADAPTORS):
            for index, source in enumerate(_sources_of(item)):
                self.add((*path, index), source, _discard)
        elif issubclass(kind, dict):
            self._add_entries(path, item, store)
        elif issubclass(kind, list | deque) or kind is tuple:
            self._found[(*path, "items")] = Items(item, store)
            if len(item) <= _MOST_ENTRIES and kind is not deque:
                self._add_items(path, item, store)
        elif kind.__dictoffset__ and kind.__module__.partition(".")[0] not in ("metatensor", "threading"):
            self._add_attributes(path, item)

    def _add_entries(self, path: Path, entries: dict[Any, Any], store: Setter) -> None:
        if type(newest := next(reversed(dict.keys(entries)), None)) is int:
            self._found[(*path, "keys")] = Keys(entries, newest)
        elif isinstance(newest, str | None) and type(entries) in (dict, WithSkippedNames):
            self._found[(*path, "names")] = Names(entries, store)
        for key, item in itertools.islice(list(dict.items(entries)), _MOST_ENTRIES):
            if type(key) in (str, int) and key != "__builtins__":
                self.add((*path, key), item, partial(dict.__setitem__, entries, key))

    def _add_items(self, path: Path, items: Any, store: Setter) -> None:
        own = list(items) if type(items) is tuple else items

        def store_item(index: int, value: object) -> None:
            # A subclass may refuse assignments, as a window of rising numbers does.
            list.__setitem__(own, index, value)
            if own is not items:
                store(tuple(own))

        for index, item in enumerate(items):
            self.add((*path, index), item, partial(store_item, index))

    def _add_attributes(self, path: Path, item: object) -> None:
        # Weights and their state are many, and neither count nor grow.
        if isinstance(item, torch.optim.Optimizer):
            return
        left_out = _MODULES_OWN if isinstance(item, torch.nn.Module) else ()
        attributes = object.__getattribute__(item, "__dict__")
        for name, value in itertools.islice(list(attributes.items()), _MOST_ENTRIES):
            if name not in left_out:
                self.add((*path, name), value, partial(attributes.__setitem__, name))


def _sources_of(adaptor: object) -> Iterator[object]:
    for part in gc.get_referents(adaptor):
        yield from (source for source in (part if type(part) is tuple else [part]) if hasattr(type(source), "__next__"))
