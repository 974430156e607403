"""Running a loop of n rounds as four, and proving that those stand for all.

Round 0 is real. The first general round has the index j - 1, and what it leaves is the guess at the state before any
round j. For j = 2 that is the real state. The second general round has the index j, for every j up to n - 2. If it
leaves the same state with j + 1 in place of j, the guess is right for all of them. Then j becomes n - 2, and the last
round is real again.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator, Mapping, Sequence
from itertools import takewhile
from types import FrameType
from typing import Any, NamedTuple

from ...core.checks import branch
from ...core.layout import Layout, dense_strides
from ...core.repeats import Repeat
from ...core.strides import is_dense, memory_order
from ...core.tape import Handle, Node, Value, next_serial
from ...runtime.bytecode_hooks import fills_dict_or_set
from ...runtime.frames import set_variable, variables_of
from ...runtime.liveness import dead_variables
from ...symbolic import Expr, Size, Substitution, Term, symbols_of
from ...symbolic.sizes import of_atom
from .assumptions import TRACED_ROUNDS, RoundIndex
from .induction import Induction, ProvedLoop
from .lists import Run, entries_of, set_entries
from .sequences import SymbolicSequence, is_free_size
from .state import State, TensorEntry

_Entries = Mapping[str, Any]
# Stands before the variables of a function that consumes a generator's items.
_CALLERS = "caller's "


class Driven:
    """A generator of the model's, as a `for` gets it. Any other consumer may hold state that no frame shows."""

    def __init__(self, generator: Iterator[Any]) -> None:
        self._generator = generator

    def __iter__(self) -> Driven:
        return self

    def __next__(self) -> Any:
        return next(self._generator)


def rounds(sequence: SymbolicSequence) -> Iterator[Any]:
    """Yield the items of the rounds that are traced. Only a `for` of hooked code, or of ours, may hold the iterator."""
    induction, count = sequence.induction, sequence.length
    assumptions = induction.assumptions
    if assumptions.varies(count):
        assumptions.give_up("the length of this loop differs from round to round of another")
    if not isinstance(count, Expr) or not branch(count >= TRACED_ROUNDS, prefer=True):
        yield from sequence.one_by_one()
        return
    yield sequence.item(0)
    step = _InductiveStep(induction, count, sys._getframe(1))
    try:
        yield sequence.item(step.index.position - 1)
        step.guess_state(sys._getframe(1))
        yield sequence.item(step.index.position)
        step.verify_state(sys._getframe(1))
    finally:
        step.close()
    yield sequence.item(count - 1)


class _Growth(NamedTuple):
    """What the first general round added to a list that had `old` entries, and the state of that."""

    run: Run
    state: _Entries
    old: int
    is_at_front: bool

    def around(self, entries: Sequence[Any], new: Sequence[Any]) -> list[Any]:
        """The old ones among the entries, with others in place of the rest."""
        return [*new, *entries[len(entries) - self.old :]] if self.is_at_front else [*entries[: self.old], *new]


class _InductiveStep:
    """The two general rounds of one loop. Each method gets the frame of the `for`."""

    def __init__(self, induction: Induction, count: Size, frame: FrameType) -> None:
        self._induction, self._assumptions = induction, induction.assumptions
        # The `id`s of each tracked list's entries before the general rounds, and how some of the lists grow.
        self._lists = {key: list(map(id, entries_of(items))) for key, items in induction.lists.items()}
        self._growths: dict[int, _Growth] = {}
        # The paths of the tensors and the variables that are taken to grow.
        self._grown: set[str] = set()
        # Whether the rounds read values, which `guess_state` finds out.
        self._reads_values = False
        self._state = self._capture(frame, {}).release()
        self.index: RoundIndex = self._assumptions.open_index(count)
        self._serials, self._marks = [next_serial()], [induction.support.mark()]
        self._is_verified = False

    def guess_state(self, frame: FrameType) -> None:
        """Turn the state after round 1 into that before round j: what grew has grown j - 1 times."""
        self._note_boundary()
        self._reads_values = bool(self._readings())
        state = self._capture(frame, {})
        for path, tensor in state.tensors.items():
            before = self._state.get(path)
            if isinstance(before, TensorEntry) and self._may_grow(path) and self._extrapolate(tensor, before.layout):
                self._grown.add(path)
        state.release()
        for depth, running in enumerate(self._frames_of_loop(frame)):
            self._extrapolate_counters(running, _CALLERS * depth)
        self._state = self._capture(frame, {}).release()
        for key, before in self._lists.items():
            entries = self._entries_of(key)
            count = len(entries) - len(before)
            if count > 0:
                is_at_front = bool(before) and list(map(id, entries[count:])) == before != list(
                    map(id, entries[:-count])
                )
                added = entries[:count] if is_at_front else entries[-count:]
                described = self._state_of(added)
                run = Run(added, added, self.index.position - 1, self._is_uniform(described))
                self._growths[key] = growth = _Growth(run, described, len(before), is_at_front)
                set_entries(self._induction.lists[key], growth.around(entries, [run]))
        self.index.is_guessing = False
        if self.index.was_special:
            self._induction.recorder.forget_answers()

    def verify_state(self, frame: FrameType) -> None:
        """Require that round j left the state that was guessed for round j + 1."""
        self._note_boundary()
        for reading in self._readings():
            if any(value.storage.known for value in reading.outputs):
                self._assumptions.give_up("the values that each round reads here follow from the sizes", reading.place)
        shown, proved = {}, {}
        for key, growth in self._growths.items():
            entries, run = self._entries_of(key), growth.run
            # From the old entries outward, the run must come first.
            outer = entries[: len(entries) - growth.old] if growth.is_at_front else entries[growth.old :]
            if not outer or outer.pop(-1 if growth.is_at_front else 0) is not run:
                self._give_up("a list is changed in other ways than by adding at one end")
            self._require_same(growth.state, self._state_of(run.latest), Substitution({}))
            earlier, latest = (outer, run.latest) if growth.is_at_front else (run.latest, outer)
            shown[key] = growth.around(entries, outer)
            proved[key] = growth.around(entries, [Run(earlier, latest, self.index.position, run.is_uniform)])
        following = Substitution({self.index.symbol.name: of_atom(self.index.symbol) + 1})
        self._require_same(self._state, self._capture(frame, shown).release(), following)
        for key, entries in proved.items():
            set_entries(self._induction.lists[key], entries)
        self._assumptions.require_of_all_rounds(self.index)
        start, middle, stop = self._serials
        repeat = Repeat(start, middle, stop, self.index.last, self.index.place)
        self._induction.loops.append(ProvedLoop(self.index, repeat, tuple(self._marks)))
        self._is_verified = True

    def close(self) -> None:
        """End the general rounds. A loop that was left in one of them has really run as far as round 1 or 2."""
        self._growths.clear()
        self._assumptions.close_index(self.index, self._is_verified)

    def _note_boundary(self) -> None:
        if self._assumptions.open[-1] is not self.index:
            self._give_up("two loops take turns")
        self._serials.append(next_serial())
        self._marks.append(self._induction.support.mark())

    def _readings(self) -> list[Node]:
        """The calls of the general rounds that gave a symbol for the values of a tensor."""
        tape = reversed(self._induction.recorder.tape or ())
        in_rounds = takewhile(lambda node: node.serial > self._serials[0], tape)
        return [node for node in in_rounds if self._assumptions.read_in_rounds.intersection(node.call.binds)]

    def _give_up(self, reason: str) -> None:
        self._assumptions.give_up(reason, self.index.place)

    def _entries_of(self, key: int) -> list[Any]:
        items = self._induction.lists.get(key)
        return [] if items is None else entries_of(items)

    def _capture(self, frame: FrameType, shown: Mapping[int, Sequence[Any]]) -> State:
        lists = self._induction.lists
        state = State(self._induction, {id(lists[key]): entries for key, entries in shown.items()})
        for depth, running in enumerate(self._frames_of_loop(frame)):
            variables = variables_of(running)
            if self._reads_values:
                # They hold what follows from this round's values, but the next round cannot see them.
                dead = dead_variables(running)
                variables = {name: item for name, item in variables.items() if name not in dead}
            state.add_frame(running, variables, _CALLERS * depth)
        # A comprehension's list lies on the interpreter's stack, where no variable leads.
        return state.add({f"a list ({number})": lists.get(key) for number, key in enumerate(self._lists)})

    def _frames_of_loop(self, frame: Any) -> Iterator[FrameType]:
        """Yield the frame of the `for`, and if that is a generator's, those of the loops that consume its items."""
        while True:
            if fills_dict_or_set(frame.f_code):
                self._assumptions.give_up("a comprehension fills a dict or a set in this function")
            yield frame
            if not frame.f_code.co_flags & (inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR):
                return
            if frame.f_back is None or frame.f_back.f_code is not Driven.__next__.__code__:
                self._assumptions.give_up("this generator's items go to code that cannot be followed")
            frame = frame.f_back.f_back

    def _state_of(self, added: Sequence[Any]) -> _Entries:
        return State(self._induction).add({"an item of a list": tuple(added)}).release()

    def _is_uniform(self, described: _Entries) -> bool:
        terms = [
            term
            for entry in described.values()
            for term in ((*entry.layout.shape, *entry.layout.strides) if type(entry) is TensorEntry else [entry])
        ]
        return all(self.index.symbol not in symbols_of(self._assumptions.simplify(term)) for term in terms)

    def _may_grow(self, path: str) -> bool:
        return (self.index.place.position, path) not in self._induction.steady

    def _on_line(self, old: Size, new: Size) -> Size:
        """Guess what a size that round 1 changed is before round j. One with the index in it is that already."""
        before: Size = self._assumptions.simplify(old)
        now: Size = self._assumptions.simplify(new)
        return now if self.index.symbol in symbols_of(now) else now + (now - before) * (self.index.position - 2)

    def _extrapolate_counters(self, frame: FrameType, prefix: str) -> None:
        for name, value in variables_of(frame).items():
            old, new = self._state.get(prefix + name, NotImplemented), self._induction.support.term_of(value)
            if is_free_size(old) and is_free_size(new) and self.index.symbol not in symbols_of(new):
                general = self._on_line(old, new)
                if self.index.symbol in symbols_of(general) and self._may_grow(prefix + name):
                    self._grown.add(prefix + name)
                    set_variable(frame, name, self._induction.number(general))

    def _extrapolate(self, tensor: Any, before: Layout) -> bool:
        """Give a tensor whose shape changed in round 1 the layout after j - 1 such changes. False for any other."""
        handle, simplify, on_line = tensor._handle, self._assumptions.simplify, self._on_line
        now, storage = handle.value.layout, handle.value.storage
        if now is before or now.ndim != before.ndim:
            return False
        shape, offset = tuple(map(on_line, before.shape, now.shape)), on_line(before.offset, now.offset)
        if all(new is simplify(old) or (new == old) is True for new, old in zip(shape, now.shape)):
            return False
        is_whole = (now.nbytes == storage.nbytes) is True and is_dense(now)
        if is_whole:
            grown = now.viewed(shape, dense_strides(shape, memory_order(now.shape, [now.strides])), offset)
            storage.nbytes = grown.storage_bytes
        else:
            grown = now.viewed(shape, map(on_line, before.strides, now.strides), offset)
        self._induction.support.rebind(tensor, Handle(Value(grown, storage), handle.owner or handle))
        self._induction.note_made_up([tensor])
        return True

    def _require_same(self, guessed: _Entries, found: _Entries, rewrite: Substitution) -> None:
        changed = [
            path
            for path in {**found, **guessed}
            if path not in guessed or path not in found or not self._is_same(guessed[path], found[path], rewrite)
        ]
        # The next trace tries those as they were after round 1.
        self._induction.steady.update((self.index.place.position, path) for path in self._grown.intersection(changed))
        if changed:
            self._give_up(f"`{changed[0]}` changes from round to round")

    def _is_same(self, guessed: Any, found: Any, rewrite: Substitution) -> bool:
        if type(guessed) is TensorEntry and type(found) is TensorEntry:
            old, new = guessed.layout, found.layout
            kinds = [(layout.dtype, layout.device, layout.ndim, layout.conj, layout.neg) for layout in (old, new)]
            sizes = zip((*old.shape, *old.strides, old.offset), (*new.shape, *new.strides, new.offset))
            is_alike = guessed.storage == found.storage and kinds[0] == kinds[1]
            return is_alike and all(self._is_same(*pair, rewrite) for pair in sizes)
        if not isinstance(guessed, Term) and not isinstance(found, Term):
            return type(guessed) is type(found) and bool(guessed == found)
        guessed = rewrite(guessed)
        are_sizes = all(type(term) is int or isinstance(term, Expr) for term in (guessed, found))
        return guessed is found or (are_sizes and self._assumptions.decide(guessed == found) is True)
