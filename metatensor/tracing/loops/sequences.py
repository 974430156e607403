"""Sequences whose length is a formula. They allow what is right for every length, and any other use ends the proof."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from ...core.checks import branch
from ...symbolic import Expr, Size, ceildiv, maximum, minimum, symbols_of
from .induction import Induction


class Symbolic:
    """A collection with `length` items, of which a trace makes only a few."""

    __slots__ = ()
    induction: Induction

    @property
    def length(self) -> Size:
        raise NotImplementedError

    def item(self, position: Size) -> Any:
        """The item at a position that lies inside the collection."""
        raise NotImplementedError

    def fixed(self) -> SymbolicSequence:
        """A sequence of the items that there are now."""
        raise NotImplementedError

    def symbolic_length(self) -> object:
        """Return what `len` gives in redirected code."""
        return self.induction.number(self.length)

    def refuse(self, *_: object, **__: object) -> NoReturn:
        self.induction.assumptions.give_up("this code needs every item of a sequence whose length is a size")

    __len__ = __iter__ = __reversed__ = __contains__ = __reduce_ex__ = __mul__ = __rmul__ = refuse
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __hash__ = refuse

    def __bool__(self) -> bool:
        return branch(self.length > 0, prefer=True)

    def __getitem__(self, key: Any) -> Any:
        position, length = self.induction.support.term_of(key), self.length
        if isinstance(key, slice):
            return self.fixed().sliced(key)
        if not is_free_size(position):
            self.refuse()
        if branch(position < 0, prefer=False):
            position += length
        if not branch((position >= 0) & (position < length), prefer=True):
            raise IndexError("the index lies outside the sequence")
        return self.item(position)


class SymbolicSequence(Symbolic):
    """Stands for a `range` or a tuple, or with `is_iterator` for what `zip`, `enumerate` and `reversed` give."""

    def __init__(
        self, induction: Induction, length: Size, item: Callable[[Size], Any], is_iterator: bool = False
    ) -> None:
        self.induction, self._length, self._item, self._is_iterator = induction, length, item, is_iterator
        self._is_used_up = False

    @property
    def length(self) -> Size:
        if self._is_iterator:
            self.refuse()
        return self._length

    def item(self, position: Size) -> Any:
        return self._item(position)

    def fixed(self) -> SymbolicSequence:
        if self._is_used_up:
            self.refuse()
        self._is_used_up = self._is_iterator
        return SymbolicSequence(self.induction, self._length, self._item)

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and any(hasattr(kind, name) for kind in (range, list)):
            self.refuse()
        raise AttributeError(name)

    def __add__(self, other: object) -> SymbolicSequence:
        return _chained(self[:], self._of_other(other))

    def __radd__(self, other: object) -> SymbolicSequence:
        return _chained(self._of_other(other), self[:])

    __next__ = __setitem__ = __delitem__ = Symbolic.refuse

    def _of_other(self, other: Any) -> SymbolicSequence:
        """A list or a tuple that is added to this one."""
        if issubclass(type(other), Symbolic):
            return other[:]  # type: ignore[no-any-return]
        items = tuple(other) if isinstance(other, list | tuple) else self.refuse()
        return SymbolicSequence(self.induction, len(items), items.__getitem__)

    def part(self, length: Size, first: Size, step: int) -> SymbolicSequence:
        """So many of the items, from the position `first` on in steps."""
        return SymbolicSequence(self.induction, length, lambda position: self.item(first + position * step))

    def sliced(self, key: slice) -> SymbolicSequence:
        """Return `self[key]`."""
        start, stop, step = map(self.induction.support.term_of, (key.start, key.stop, key.step))
        if step == -1 and start is None and stop is None:
            return self.backwards()
        step = 1 if step is None else step
        if type(step) is not int or step < 1 or not all(end is None or is_free_size(end) for end in (start, stop)):
            self.refuse()
        first = 0 if start is None else self._slice_end(start)
        last = self.length if stop is None else self._slice_end(stop)
        length = self.induction.assumptions.simplify(ceildiv(maximum(last - first, 0), step))
        return self.part(length, first, step)

    def _slice_end(self, end: Size) -> Size:
        return maximum(end + self.length, 0) if branch(end < 0, prefer=False) else minimum(end, self.length)

    def backwards(self) -> SymbolicSequence:
        """The items from the last to the first."""
        return self.part(self.length, self.length - 1, -1)

    def one_by_one(self) -> Iterator[Any]:
        """Yield every item, with a branch before each. That is for a loop that something else keeps short."""
        position = 0
        while branch(self.length > position, prefer=True):
            yield self.item(position)
            position += 1


class Progression(SymbolicSequence):
    """A `range`, or a list of one, as long as nothing changes that."""

    def __init__(self, induction: Induction, length: Size, first: Size, spacing: Size) -> None:
        super().__init__(induction, length, lambda position: induction.number(first + position * spacing))
        self.first, self.spacing = first, spacing

    def fixed(self) -> SymbolicSequence:
        return self

    def part(self, length: Size, first: Size, step: int) -> SymbolicSequence:
        return Progression(self.induction, length, self.first + first * self.spacing, self.spacing * step)


def _chained(first: SymbolicSequence, second: SymbolicSequence) -> SymbolicSequence:
    def item(position: Size) -> Any:
        is_in_first = branch(position < first.length, prefer=isinstance(first.length, Expr))
        return first.item(position) if is_in_first else second.item(position - first.length)

    return SymbolicSequence(first.induction, first.length + second.length, item)


def is_free_size(item: object) -> bool:
    """Whether this is an integer, or a formula that no tensor's values have a part in."""
    return type(item) is int or (isinstance(item, Expr) and not any(symbol.from_data for symbol in symbols_of(item)))


def symbolic_range(induction: Induction, start: Size, stop: Size, step: Size) -> SymbolicSequence | range:
    """Return `range(start, stop, step)`."""
    if branch(step == 0, prefer=False):
        raise ValueError("the step of a range cannot be 0")
    sign = 1 if branch(step > 0, prefer=True) else -1
    if not branch(sign * (stop - start) > 0, prefer=True):
        return range(0)
    length = induction.assumptions.simplify(ceildiv(sign * (stop - start), sign * step))
    return Progression(induction, length, start, step)
