"""Lists that a loop appends to. After a general round, a few of their items stand for many."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakSet

from ...core.checks import branch
from ...core.tape import has_handle, next_serial
from ...core.trees import TrackedList, leaves
from ...symbolic import Size, total
from .induction import Induction
from .sequences import Symbolic, SymbolicSequence

# Compiled code that reads a `RepeatedList` past its methods meets this first, and refuses it.
_UNREADABLE = object()


@dataclass(frozen=True, eq=False)
class Run:
    """What `times` rounds appended. The last of them gave `latest`, and `earlier` stands for what each other one gave.

    In a loop that is still running there is one general round's entries so far, and they are both.
    """

    earlier: Sequence[Any]
    latest: Sequence[Any]
    times: Size
    # Whether the rounds' items differ in nothing but their tensors' contents and offsets.
    is_uniform: bool


class RepeatedList(Symbolic, TrackedList):  # type: ignore[misc]
    """A list with a `Run` in it. It can be added to at its ends, indexed, iterated over and joined."""

    # Its items and runs. What is appended to the list itself comes after them.
    entries: list[Any]

    @property
    def length(self) -> Size:
        length: Size = self.induction.assumptions.simplify(_length_of(entries_of(self)))
        return length

    def item(self, position: Size) -> Any:
        return _item_at(self.induction, entries_of(self), position)

    def fixed(self) -> SymbolicSequence:
        reader = partial(_item_at, self.induction, entries_of(self))
        vars(self).setdefault("readers", WeakSet()).add(reader)
        return SymbolicSequence(self.induction, self.length, reader)

    def _require_no_reader(self) -> None:
        """Refuse a change that a loop over the list would see."""
        if vars(self).get("readers"):
            self.refuse()

    def append(self, item: Any) -> None:
        self._require_no_reader()
        super().append(item)

    def insert(self, position: Any, item: Any) -> None:
        self._require_no_reader()
        if type(position) is not int or position != 0:
            self.refuse()
        set_entries(self, [item, *entries_of(self)])

    def extend(self, items: Iterable[Any]) -> None:
        self._require_no_reader()
        super().extend(items)

    def __iadd__(self, items: Any) -> Any:
        self.extend(items)
        return self

    def __getitem__(self, key: Any) -> Any:
        if type(key) is slice and key.start is None and key.stop is None and type(key.step) is int and key.step == -1:
            return list_of(self.induction, _reversed(entries_of(self)))
        return super().__getitem__(key)

    def __add__(self, other: Any) -> Any:
        return list_of(self.induction, [*entries_of(self), *self._entries_of_other(other)])

    def __radd__(self, other: Any) -> Any:
        return list_of(self.induction, [*self._entries_of_other(other), *entries_of(self)])

    def _entries_of_other(self, other: object) -> list[Any]:
        return entries_of(other) if isinstance(other, list) else self.refuse()

    def copy(self) -> Any:
        return list_of(self.induction, entries_of(self))

    def reverse(self) -> None:
        self._require_no_reader()
        set_entries(self, _reversed(entries_of(self)))

    def __repr__(self) -> str:
        self.refuse()

    __setitem__ = __delitem__ = __imul__ = pop = remove = clear = sort = index = count = Symbolic.refuse


def tracked(induction: Induction, items: Sequence[Any]) -> TrackedList:
    """Make a list of the items that a loop may append to."""
    made = TrackedList(items)
    vars(made)["induction"], induction.lists[next_serial()] = induction, made
    return made


def list_of(induction: Induction, entries: Sequence[Any]) -> TrackedList:
    """Make a list of items and runs."""
    made = tracked(induction, ())
    set_entries(made, entries)
    return made


def entries_of(items: list[Any]) -> list[Any]:
    """The items and runs of any list."""
    own = list.__getitem__(items, slice(None))
    return [*items.entries, *own[1:]] if isinstance(items, RepeatedList) else own


def set_entries(items: TrackedList, entries: Sequence[Any]) -> None:
    """Change a list in place. It is a `RepeatedList` for as long as it has a run."""
    has_run = any(type(entry) is Run for entry in entries)
    list.__setitem__(items, slice(None), [_UNREADABLE] if has_run else entries)
    vars(items)["entries"] = list(entries) if has_run else []
    items.__class__ = RepeatedList if has_run else TrackedList


def counted_items(induction: Induction, entries: Sequence[Any], times: Size = 1) -> Iterator[tuple[Any, Size]]:
    """Yield each item among the entries, with the number of items that it stands for."""
    for entry in entries:
        if type(entry) is not Run:
            yield entry, times
            continue
        _require_uniform(induction, entry)
        if entry.earlier is entry.latest:
            yield from counted_items(induction, entry.latest, times * entry.times)
        else:
            yield from counted_items(induction, entry.earlier, times * (entry.times - 1))
            yield from counted_items(induction, entry.latest, times)


def by_positions(items: RepeatedList) -> dict[str, Any]:
    """A list's items by their positions. One item stands for a whole run, under a key such as `1 to n - 2`."""
    named, simplify = {}, items.induction.assumptions.simplify
    position: Size = 0
    for entry in entries_of(items):
        first, position = position, simplify(position + _length_of([entry]))
        if type(entry) is not Run:
            named[str(first)] = entry
            continue
        _require_uniform(items.induction, entry)
        if len(entry.latest) != 1 or not has_handle(entry.latest[0]):
            items.refuse()
        named[f"{first} to {position - 1}"] = entry.latest[0]
    return named


def _require_uniform(induction: Induction, run: Run) -> None:
    if not run.is_uniform:
        induction.assumptions.give_up("the items of this list differ from round to round")


def _length_of(entries: Sequence[Any]) -> Size:
    return total(entry.times * _length_of(entry.latest) if type(entry) is Run else 1 for entry in entries)


def _reversed(entries: Sequence[Any]) -> list[Any]:
    return [
        Run(_reversed(entry.latest), _reversed(entry.earlier), entry.times, entry.is_uniform)
        if type(entry) is Run
        else entry
        for entry in reversed(entries)
    ]


def _one_of_alike(induction: Induction, entries: Sequence[Any], position: Size) -> Any:
    """A tensor for every round of a loop whose position goes through several entries, if those are alike."""
    assumptions, reached = induction.assumptions, []
    for entry in entries if assumptions.varies(position) else ():
        length = _length_of([entry])
        if assumptions.decide((position >= 0) & (position < length)) is not False:
            reached.append(entry)
        position -= length
    items = [item for item, _ in counted_items(induction, reached)]
    # A run of one item a round has two, and says itself which of them a round gets.
    is_plain = len(reached) < 2 and len(items) <= 2
    if is_plain or not all(isinstance(item, induction.support.adapter.tensor_type) for item in items):
        return None
    layouts = {item._handle.value.layout.replace(offset=0).map_sizes(assumptions.simplify) for item in items}
    states = {tuple(map(id, induction.support.tensor_state(item) or ())) for item in items}
    return items[len(items) // 2] if len(layouts) == len(states) == 1 else None


def _item_at(induction: Induction, entries: Sequence[Any], position: Size) -> Any:
    if (alike := _one_of_alike(induction, entries, position)) is not None:
        induction.note_made_up([alike])
        return alike
    *others, entry = entries
    for other in others:
        if branch(position < (length := _length_of([other])), prefer=False):
            entry = other
            break
        position -= length
    if type(entry) is not Run:
        return entry
    _require_uniform(induction, entry)
    period, assumptions = _length_of(entry.latest), induction.assumptions
    # Each general round of a later loop gets other items, so that all of them take part in a backward pass.
    is_latest = assumptions.decide(assumptions.in_traced_round(position >= period * (entry.times - 1)))
    item = _item_at(induction, entry.latest if is_latest else entry.earlier, position % period)
    induction.note_made_up(filter(has_handle, leaves(item)))
    return item
