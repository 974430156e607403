"""The decider of a trace with general rounds. What it says of a round's index holds for every value of that index."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple, NoReturn

from ...core.tape import Storage, Value, next_serial
from ...core.trace_assumptions import TraceAssumptions
from ...runtime.call_sites import model_frames
from ...runtime.locations import SourceLocation
from ...symbolic import (
    Cond,
    Expr,
    Kind,
    Size,
    Steering,
    Substitution,
    Symbol,
    Term,
    Truth,
    UndecidedError,
    all_of,
    any_of,
    negate,
    product,
    symbols_of,
    total,
)
from ...symbolic.bounds import extremum_parts, linear_in
from ...symbolic.limits import current_limits
from ...symbolic.sizes import atoms_of, of_atom, terms_of
from ...symbolic.substitution import rebuild
from ...symbolic.term import Atom, Formula, symbol
from ...symbolic.witness import NoWitness, find_witness

# The rounds that are traced: the first, two general ones, and the last. A shorter loop is traced in full.
TRACED_ROUNDS = 4
# The reason of a branch on a number of rounds that values decide. One line takes several, and each has its other side.
COUNTS_ROUNDS = "decides the number of rounds"


class NotProvedError(UndecidedError):
    """The induction over a loop does not go through. That says nothing about the model."""


class Need(NamedTuple):
    """A requirement with indices in it."""

    test: Truth
    indices: Sequence[RoundIndex]
    reason: str
    place: SourceLocation


@dataclass(eq=False)
class RoundIndex:
    """The number of rounds that a loop has skipped before its general ones, from 0 up to `last`."""

    symbol: Symbol
    last: Size
    place: SourceLocation
    # The first general round only yields a guess at the state in any round. It must be right for round 1 alone.
    is_guessing: bool = True
    # Whether an answer was given that holds for round 1 alone.
    was_special: bool = False
    # What operators need of the second general round, where this is the outermost index in that.
    needs: list[Need] = field(default_factory=list)

    @property
    def position(self) -> Size:
        """That of the second general round. It is no bare symbol, which as an index would name an axis."""
        return of_atom(self.symbol) + 2

    @property
    def within_range(self) -> Truth:
        return of_atom(self.symbol) <= self.last


def holds_in_every_round(
    test: Truth, indices: Sequence[RoundIndex], given: Sequence[Truth], near: Mapping[str, Any]
) -> bool:
    """Whether the solver shows that a test follows from the `given` conditions, for all values of the indices."""
    ranges = [index.within_range for index in indices if index.symbol in symbols_of(test)]
    wanted = [negate(test), *ranges]
    names = {unknown for part in wanted for unknown in symbols_of(part)}
    wanted += [condition for condition in given if names & symbols_of(condition)]
    unknowns = {unknown.name: unknown for part in wanted for unknown in symbols_of(part)}
    start = {name: near[name] for name in unknowns if name in near}
    return find_witness(wanted, dict(sorted(unknowns.items())), start) is NoWitness.IMPOSSIBLE


class InductiveAssumptions(TraceAssumptions):
    """No index ever gets into the recorded conditions or the witness.

    While its loop runs, an index is open. Afterwards it is replaced by its last value wherever it turns up.
    """

    def __init__(
        self,
        locate: Callable[[], SourceLocation],
        tape: Collection[object],
        steering: Steering | None,
        follows_values: bool,
    ) -> None:
        """With `follows_values`, values may decide the number of rounds, and a round may read some.

        The result may then hold a list of all rounds too. Such a trace tells layouts, but not memory.
        """
        super().__init__(locate, tape, steering)
        self.follows_values = follows_values
        # The symbols of values that decide a number of rounds, and of those that general rounds have read.
        self.counts: set[Symbol] = set()
        self.read_in_rounds: set[Symbol] = set()
        self.indices: dict[Symbol, RoundIndex] = {}
        self.open: list[RoundIndex] = []
        self.final_values: dict[str, Size] = {}
        # The first reason why the trace proves nothing.
        self.failure: NotProvedError | None = None
        # The reason why it proves nothing unless it ends in an error.
        self.must_fail: NotProvedError | None = None
        # The storages whose contents the model read, each with the serial number of the time.
        self.contents_read: list[tuple[int, Storage]] = []
        self._closed = Substitution(self.final_values)
        self._place_of_need: SourceLocation | None = None
        self._simplified: dict[Term, Any] = {}
        # For a test with its indices renamed: True if it is proved, or else how many conditions failed to prove it.
        self._proofs: dict[tuple[object, ...], int | bool] = {}

    def give_up(self, reason: str, place: SourceLocation | None = None) -> NoReturn:
        """End the induction. The code that is running may only lack its hooks, so it is noted."""
        frames = islice(model_frames(sys._getframe(1)), 3)
        self.pinning_code.update({id(frame.f_code): frame.f_code for frame in frames})
        error = NotProvedError(reason, place=place or self._place())
        self.failure = self.failure or error
        raise error

    def admits_length(self, length: object) -> bool:
        """Whether a loop may take this integer or formula for its length. A count with few values is pinned instead."""
        if not isinstance(length, Expr):
            return type(length) is int
        unknowns = {unknown for unknown in length.symbols if unknown.from_data}
        if not unknowns:
            return True
        is_guess = self.computed.isdisjoint(unknown.name for unknown in unknowns)
        if not self.follows_values or not is_guess or self.decide(length <= current_limits().paths):
            return False
        self.counts |= unknowns
        return True

    def open_index(self, rounds: Size) -> RoundIndex:
        """Make the index for a loop of that many rounds."""
        made = symbol(f"round#{len(self.indices) + 1}", 0, math.inf)
        index = self.indices[made] = RoundIndex(made, rounds - TRACED_ROUNDS, self._place())
        self.open.append(index)
        return index

    def close_index(self, index: RoundIndex, is_finished: bool) -> None:
        """Fix an index at its last value, or at its least if the loop was left in a general round."""
        if index not in self.open:
            return
        self.open.remove(index)
        self.final_values[index.symbol.name] = index.last if is_finished else 0
        self._closed = Substitution(self.final_values)
        self._simplified.clear()

    def varies(self, term: object) -> bool:
        """Whether a term depends on the round of a loop that is running."""
        return any(index.symbol in symbols_of(term) for index in self.open)

    def in_traced_round(self, term: Formula) -> Any:
        """The term with the values that the open indices will be left with, as in the rounds that the tape shows."""
        values = {index.symbol.name: 0 if index.is_guessing else index.last for index in self.open}
        return Substitution(values)(self._settled(term))

    def _settled(self, term: Any) -> Any:
        return (
            self._closed(term) if self.final_values and not self.indices.keys().isdisjoint(symbols_of(term)) else term
        )

    def _at_least_indices(self, term: Any, indices: Iterable[RoundIndex]) -> Any:
        return Substitution({index.symbol.name: 0 for index in indices})(term)

    def _in_round_one(self, test: Truth) -> Truth:
        """The test in round 1 of the loops that are guessing their state."""
        guessing = [index for index in self.open if index.is_guessing and index.symbol in symbols_of(test)]
        for index in guessing:
            index.was_special = True
        return self._reduced(self._at_least_indices(test, guessing))

    @property
    def rewrites_sizes(self) -> bool:
        return bool(self.indices) or super().rewrites_sizes

    def simplify(self, term: Any) -> Any:
        term = self._settled(term)
        if isinstance(term, Expr) and self.varies(term):
            if term not in self._simplified:
                self._simplified[term] = self._without_settled_cases(super().simplify(term))
            term = self._simplified[term]
        return super().simplify(term)

    def _without_settled_cases(self, size: Size) -> Size:
        """Drop the `min` and `max` that come out alike in every round, as those of a slice that fits do."""
        if not self.varies(size):
            return size
        return total(factor * product(map(self._settled_atom, monomial)) for monomial, factor in terms_of(size))

    def _settled_atom(self, atom: Atom) -> Size:
        if not atom.args or not self.varies(atom):
            return of_atom(atom)
        if (extremum := extremum_parts(atom)) is not None:
            kind, cases = extremum[0], list(map(self._without_settled_cases, extremum[1]))
            for case in cases:
                if all(self._is_proved(case <= other if kind == "min" else case >= other) for other in cases):
                    return case
        parts: list[Any] = [self._without_settled_cases(arg) if isinstance(arg, Expr) else arg for arg in atom.args]
        if atom.kind == "where":
            parts[0] = self._reduced(parts[0])
        size: Size = rebuild("atom", atom.kind, parts)
        return size

    def _reduced(self, condition: Truth) -> Truth:
        """What is left of a condition once the parts are taken out that come out alike in every round."""
        test: Truth = self._settled(condition)
        if not isinstance(test, Cond) or not self.varies(test):
            return test
        if test.kind in ("and", "or"):
            test = (all_of if test.kind == "and" else any_of)(map(self._reduced, test.args))
            if not self.varies(test):
                return test
        return self._is_proved(test) or (not self._is_proved(negate(test)) and test)

    def _is_proved(self, test: Truth) -> bool:
        """Whether a test holds in every round of the open loops."""
        if not isinstance(test, Cond):
            return test
        if not self.varies(test) and (known := super().decide(test)) is not None:
            return known
        # Each layer of a model runs the same loop with an index of its own.
        names = {
            index.symbol.name: of_atom(symbol(f"round#-{depth}", 0, math.inf)) for depth, index in enumerate(self.open)
        }
        key = Substitution(names)(test), *[index.last for index in self.open]
        earlier = self._proofs.get(key, -1)
        if earlier is not True and earlier < len(self.conditions):
            self._proofs[key] = self._prove(test) or len(self.conditions)
        return self._proofs[key] is True

    def _prove(self, test: Cond) -> bool:
        index = next((index for index in reversed(self.open) if index.symbol in test.symbols), None)
        if index is not None and test.kind == "and":
            return all(map(self._is_proved, test.args))
        if index is not None and test.kind in ("ge", "ne") and _is_linear(test.args[0], index.symbol):
            size = test.args[0]
            signs = [test] if test.kind == "ge" else [size > 0, size < 0]
            # What is linear is least at an end.
            if any(all(map(self._is_proved, _at_ends(sign, index))) for sign in signs):
                return True
            if test.kind == "ge":
                return False
        return self._is_proved_by_solver(test, self.open)

    def _is_proved_by_solver(self, test: Truth, indices: Sequence[RoundIndex]) -> bool:
        given = [condition.test for condition in self.conditions if not condition.reads_values]
        return holds_in_every_round(test, indices, given, self.witness)

    def decide(self, condition: Truth) -> bool | None:
        test = self._reduced(condition)
        return None if self.varies(test) else super().decide(test)

    def require(self, condition: Truth, reason: str) -> bool:
        """Require a test of the first of the general rounds. Of the others that waits until they are known to come."""
        test = self._reduced(condition)
        if self.varies(test):
            test = self._in_round_one(test)
        if self.varies(test):
            if self.is_in_try():
                self.give_up("an operator may refuse some rounds inside a `try`")
            if self.read_in_rounds & symbols_of(test):
                self.give_up("what this line needs of values differs from round to round")
            indices = [index for index in self.open if index.symbol in symbols_of(test)]
            indices[0].needs.append(Need(test, indices, reason, self._place()))
            test = self._at_least_indices(test, indices)
        return super().require(test, reason)

    def require_of_all_rounds(self, index: RoundIndex) -> None:
        """Require what a loop's general round needs at the ends of the indices. That must do for those between."""
        for test, indices, reason, self._place_of_need in index.needs:
            ends = [test]
            for involved in indices:
                ends = list(dict.fromkeys(end for part in ends for end in _at_ends(part, involved)))
            if not all(self.require(end, reason) for end in ends):
                self.must_fail = NotProvedError("a skipped round fails here", place=self._place_of_need)
            elif not (self._is_proved(test) if len(indices) == 1 else self._is_proved_by_solver(test, indices)):
                self.give_up("what this line needs differs from round to round", self._place_of_need)
        self._place_of_need = None

    def branch(self, condition: Truth, prefer: bool | None = None) -> bool:
        test = self._reduced(condition)
        if self.varies(test):
            test = self._in_round_one(test)
        if self.varies(test):
            self.give_up("rounds take different sides of a branch here")
        return super().branch(test, prefer)

    def choose(self, condition: Truth, default: bool) -> bool:
        test = self._reduced(condition)
        if not self.varies(test):
            return super().choose(test, default)
        if not all(index.is_guessing for index in self.open if index.symbol in symbols_of(test)):
            self.give_up("some rounds make a copy here, and others do not")
        self._in_round_one(test)
        return default

    def pin(self, term: Any) -> int | float:
        term = self.simplify(term)
        if self.varies(term):
            self.give_up("the number of the round becomes a Python number here")
        return super().pin(term) if isinstance(term, Term) else term

    def assume(self, kind: Kind, condition: Truth, reason: str = "", place: object = None) -> None:
        if self.varies(test := self._reduced(condition)):
            self.give_up("what this line assumes differs from round to round")
        unknowns = {unknown for unknown in symbols_of(test) if unknown.from_data}
        if kind is Kind.REQUIREMENT and unknowns & self.counts:
            self.give_up("this line works only for some numbers of rounds", self._place_of_need)
        if kind is not Kind.REQUIREMENT and self.open and unknowns & self.read_in_rounds:
            self.give_up("the values of a tensor decide what each round does here")
        if kind is Kind.BRANCH and unknowns & self.counts:
            reason = reason or COUNTS_ROUNDS
        super().assume(kind, test, reason, place or self._place_of_need)

    def new_symbol(self, low: Size | None, high: Size | None) -> Symbol:
        if self.open and not self.follows_values:
            self.give_up("each round reads the values of a tensor here")
        made = super().new_symbol(self._steady(low), self._steady(high))
        if self.open:
            self.read_in_rounds.add(made)
        return made

    def limit(self, made: Symbol, most: Size) -> None:
        super().limit(made, self._steady(most))

    def equate(self, made: Symbol, size: Size) -> None:
        super().equate(made, self._steady(size))

    def _steady(self, end: Size | None) -> Any:
        """An end of the range of a value, which must be the same in every round."""
        if self.varies(end := self._settled(end)):
            self.give_up("the range of the values that are read here differs from round to round")
        return end

    def declare(self, symbols: Iterable[Symbol], examples: Mapping[str, int] | None = None) -> None:
        super().declare([unknown for unknown in symbols if unknown not in self.indices], examples)

    def evaluate(self, term: Formula) -> Any:
        return super().evaluate(self._at_least_indices(self._settled(term), self.open))

    def note_contents_read(self, values: Sequence[Value]) -> None:
        serial = next_serial()
        self.contents_read += [(serial, value.storage) for value in values]


def _is_linear(size: Size, unknown: Symbol) -> bool:
    is_bare = all(atom is unknown or unknown not in atom.symbols for atom in atoms_of(size))
    return is_bare and linear_in(size, unknown) is not None


def _at_ends(test: Truth, index: RoundIndex) -> list[Truth]:
    return [Substitution({index.symbol.name: end})(test) for end in (0, index.last)]
