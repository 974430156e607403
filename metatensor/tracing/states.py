"""Reading all that the rest of a trace depends on at a branch, to tell when two traces have come together."""

from __future__ import annotations

import functools
import types
from collections import Counter, OrderedDict, deque
from collections.abc import Hashable, Iterable
from enum import Enum
from itertools import takewhile
from typing import Any, NamedTuple

from ..core.dataflow import slice_of
from ..core.layout import Layout
from ..core.tape import Storage, Value, next_serial
from ..graph.structure import state_of
from ..runtime.bytecode_hooks import Hooks
from ..runtime.call_sites import instruction_key
from ..runtime.extrema import EXTREMA, is_in_builtin_extremum
from ..runtime.liveness import feeds_an_iterator, is_at_branch, live_variables
from ..runtime.locations import BOUNDARY, Origin, classify, frames_outward, origin_of, user_frame
from ..symbolic import Assumptions, Cond, Expr, Size, Term, Truth
from .adapter import TensorAdapter
from .dispatch import Recorder
from .saved_state import SavedDict
from .snapshot import Snapshot

_BY_VALUE = (float, complex, str, bytes, type(None), type(...))
_BY_IDENTITY = (type, types.ModuleType, types.BuiltinFunctionType, types.CodeType, Enum, Term)
_MOST_OBJECTS = 20_000


class State(NamedTuple):
    """A trace at a branch on sizes. From two states that are equal at some sizes, it goes on alike at those sizes."""

    # The number of conditions that the trace had assumed by then.
    assumed: int
    # Where the code stands, and all that it can read apart from the numbers.
    structure: tuple[Hashable, ...]
    # The integers and bools, among them the sizes and strides of tensors.
    numbers: tuple[Size | Truth, ...]


class _Unreadable(Exception):
    """Some of the state cannot be looked into."""


class StateReader:
    """Notes the state of one trace at each new branch in the model's code, and has the trace forget its facts there.

    What it assumes from one state to the next therefore rests on nothing before that state.
    """

    def __init__(
        self,
        recorder: Recorder,
        adapter: TensorAdapter,
        snapshot: Snapshot,
        wanted_hooks: dict[Hooks, list[types.CodeType]],
    ) -> None:
        """Code that branches inside `min` or `max` is added to `wanted_hooks`."""
        assert isinstance(recorder.decider, Assumptions)
        self.states: list[State] = []
        self._assumptions, self._wanted_hooks = recorder.decider, wanted_hooks
        self._recorder, self._adapter, self._snapshot = recorder, adapter, snapshot
        self._asked: set[Cond] = set()
        self._visits: Counter[Hashable] = Counter()
        self._last_step = -1
        # Whether the side of a branch may have left a mark where it cannot be read.
        self._is_hidden = False
        # The snapshot leaves out the trace's own copies of modules.
        attributes = [vars(copy) for copy in snapshot.disposable]
        tables = [table for own in attributes for table in own.values() if isinstance(table, dict)]
        self._tables = [SavedDict(table) for table in [*attributes, *tables] if type(table) is dict]
        self._hook_tables = [table for table in tables if type(table) is OrderedDict]
        self._at_start = {id(item): index for index, item in enumerate([*snapshot.disposable, *snapshot.objects])}

    def note_branch(self, condition: Cond, frame: types.FrameType) -> None:
        """Note the state if this branch is a new one, with an operator since the last state."""
        asking, step = user_frame(frame), len(self._recorder.tape or ())
        frames = list(takewhile(lambda outer: classify(outer) != BOUNDARY, frames_outward(asking)))
        self._is_hidden = self._is_hidden or any(map(feeds_an_iterator, frames))
        if asking is None or self._is_hidden:
            return
        if not is_at_branch(asking):
            if is_in_builtin_extremum(asking):
                self._wanted_hooks.setdefault(EXTREMA, []).append(asking.f_code)
            return
        position = tuple(instruction_key(outer.f_code, outer.f_lasti) for outer in frames)
        self._visits[position] += 1
        is_new = condition not in self._asked and step > self._last_step
        self._asked.add(condition)
        if not is_new or self._assumptions.decide(condition) is not None:
            return
        variables, limits = list(map(live_variables, frames)), self._assumptions.lasting_limits()
        if None in variables:
            return
        walk = _Walk(self._adapter, self._at_start)
        try:
            walk.add([self._changes(), variables, condition])
        except (_Unreadable, RecursionError):
            return
        structure = position, self._visits[position], *limits, *walk.structure
        self._assumptions.forget_facts(limits)
        self._recorder.forget_answers()
        numbers = tuple(map(self._assumptions.simplify, walk.numbers))
        self.states.append(State(len(self._assumptions.conditions), structure, numbers))
        self._last_step = step

    def _changes(self) -> list[object]:
        own = [(index, table.difference()) for index, table in enumerate(self._tables) if table.changes() is not None]
        return [own, sum(map(len, self._hook_tables)), self._snapshot.differences()]


class _Walk:
    """Takes objects apart into a structure and numbers. An object from before the trace counts only as itself."""

    def __init__(self, adapter: TensorAdapter, at_start: dict[int, int]) -> None:
        self.structure: list[Hashable] = []
        self.numbers: list[Size | Truth] = []
        self._adapter, self._at_start = adapter, at_start
        self._seen: dict[int, tuple[int, object]] = {}

    def add(self, items: Iterable[object]) -> None:
        for item in items:
            self._add(item)
        self.structure.append(None)

    def _add(self, item: Any) -> None:
        if (convert := self._adapter.converters.get(type(item))) is not None:
            item = convert(item)
        kind: Any = type(item)
        if kind is int or kind is bool or isinstance(item, Expr | Cond):
            self.structure.append(bool if isinstance(item, bool | Cond) else int)
            self.numbers.append(item)
        elif kind in _BY_VALUE:
            self.structure.append(repr(item))
        elif isinstance(item, _BY_IDENTITY):
            # A term would compare to a condition.
            self.structure.append(id(item) if not isinstance(item, Term) else (item.digest, id(item)))
        elif kind is Layout:
            self.structure.append((item.dtype, item.device, item.conj, item.neg))
            self.add([*item.shape, *item.strides, item.offset])
        elif isinstance(item, tuple):
            self.structure.append(kind)
            self.add(item)
        elif id(item) in self._at_start:
            self.structure.append(("as at the start", self._at_start[id(item)]))
        elif id(item) in self._seen:
            self.structure.append(("met before", self._seen[id(item)][0]))
        elif len(self._seen) < _MOST_OBJECTS:
            self._seen[id(item)] = len(self._seen), item
            self.structure.append(kind)
            self.add(self._parts_of(item))
        else:
            raise _Unreadable

    def _parts_of(self, item: Any) -> Iterable[object]:
        kind = type(item)
        if isinstance(item, self._adapter.tensor_type):
            return item._handle.value, getattr(item, "requires_grad", None)
        if kind is Value:
            return item.layout, item.storage
        if kind is Storage:
            return _contents_of(item)
        if isinstance(item, dict):
            return *dict.items(item), *state_of(item).items()
        if isinstance(item, list | deque | set | frozenset):
            return item
        if kind is slice or kind is range:
            return item.start, item.stop, item.step
        if kind is types.MethodType:
            return item.__func__, item.__self__
        if kind is functools.partial:
            return item.func, item.args, item.keywords
        if kind is types.FunctionType:
            cells = [_contents_of_cell(cell) for cell in item.__closure__ or ()]
            return instruction_key(item.__code__, 0), item.__defaults__, *cells
        origin = origin_of(kind.__module__)
        if origin is Origin.TRACER or kind.__name__ in ("ContextVar", "Token"):
            return (repr(item),) if hasattr(item, "itemsize") or kind.__name__ == "Device" else ()
        if kind.__module__ == "numpy" and hasattr(item, "tobytes"):
            return str(item.dtype), item.shape, item.tobytes()
        if not kind.__dictoffset__ and not hasattr(kind, "__slots__"):
            raise _Unreadable
        return state_of(item).items()


def _contents_of(storage: Storage) -> Iterable[object]:
    """The calls that made a storage's contents, if they follow from the sizes, since indices are checked by them."""
    if not storage.known:
        return ()
    part = slice_of([storage], next_serial())
    literals = [source.source.read().tobytes() for source in part.sources if source.source and source.is_literal]
    return *literals, *[(node.operator, node.call.args, node.call.kwargs) for node in part.nodes]


def _contents_of_cell(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return None
