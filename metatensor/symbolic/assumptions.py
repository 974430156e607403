"""The conditions that one trace assumes, and the witness that it follows through branches."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from itertools import count
from typing import Any

from .bounds import bounds
from .conditions import Cond, Truth, negate
from .division import minimum
from .errors import UndecidedError
from .facts import Facts
from .limits import LimitError, current_limits
from .scope import Decider, numeric_range
from .sizes import Size, admits, merge_symbols, of_atom
from .substitution import Substitution, satisfies, symbols_of
from .term import Formula, Symbol, Term, symbol
from .witness import NoWitness, Witness, default_value, find_witness

# The reason of a pin. On values its kind is `VALUE`, so only this tells it from a branch.
PINNED = "becomes a Python number"


class Kind(Enum):
    """Why a trace assumed a condition.

    A REQUIREMENT is one without which the program fails. A BRANCH is an `if` on sizes, and a VALUE is one on the
    contents of tensors. A PIN is a size that Python needed as a plain number.
    """

    REQUIREMENT = "requirement"
    BRANCH = "size branch"
    PIN = "pinned size"
    VALUE = "value branch"


@dataclass(frozen=True, eq=False)
class Condition:
    """Something that a trace took to be true. `place` is whatever the tracer says of where it happened."""

    kind: Kind
    test: Cond
    place: Any = None
    reason: str = ""

    @property
    def reads_values(self) -> bool:
        """Whether the condition involves the contents of a tensor, and not only the sizes of inputs."""
        return any(unknown.from_data for unknown in self.test.symbols)


@dataclass(frozen=True)
class Steering:
    """Where a trace should go: the sizes to start from, and conditions that its witness must keep."""

    witness: Mapping[str, Any] = field(default_factory=dict)
    conditions: Sequence[Cond] = ()
    # Sizes that settle the layout choices, in place of the general case.
    layouts_at: Mapping[str, int] = field(default_factory=dict)
    # What the tensors' values turned out to be, by the name of the symbol that stands for each.
    values: Mapping[str, float] = field(default_factory=dict)
    # The answer to give at some branches on values, each time that they are met, by the tracer's key for the branch.
    sides: Mapping[Hashable, bool] = field(default_factory=dict)
    # Whether every branch follows the witness, and the trace notes its states there so that paths can be joined.
    notes_states: bool = False


class Assumptions(Decider):
    """The decider inside a trace: it answers undecided conditions from a witness, and records each answer once.

    The witness is one value for each symbol, under which every condition recorded so far holds.
    """

    records = True

    def __init__(self, locate: Callable[[], object], steering: Steering | None = None) -> None:
        super().__init__()
        self.conditions: list[Condition] = []
        self.layout_choices: dict[Cond, None] = {}
        self.symbols: dict[str, Symbol] = {}
        self.value_ranges: dict[str, tuple[Size | None, Size | None]] = {}
        self.steering = steering or Steering()
        self.facts = Facts(rounds_up=self.steering.notes_states)
        self.witness: Witness = {}
        # Symbols whose value was given or computed. Only a requirement may move them.
        self.anchored: set[str] = set()
        self.computed: set[str] = set()
        # For a front end that has work to do once sizes are symbolic.
        self.on_symbol: Callable[[], None] = lambda: None
        self._locate = locate
        self._at_layouts = Substitution(self.steering.layouts_at)
        self._value_names = (f"u{index}" for index in count())
        self._at_witness = Substitution(self.witness)

    def declare(self, symbols: Iterable[Symbol], examples: Mapping[str, int] | None = None) -> None:
        """Make symbols known, and give each a value at the witness: the steering's, an example, or a small size."""
        for name, declared in merge_symbols(symbols).items():
            if name in self.symbols:
                continue
            self.symbols[name] = declared
            self.on_symbol()
            example = (examples or {}).get(name, declared.example)
            if example is not None and admits(declared, example):
                self.anchored.add(name)
            else:
                example = default_value(declared, self.witness.values())
            self.witness[name] = self.steering.witness.get(name, example)

    def evaluate(self, term: Formula) -> Any:
        """The value of a term at the witness."""
        self._meet(term)
        return self._at_witness(term)

    @property
    def rewrites_sizes(self) -> bool:
        """Whether some symbol has been narrowed or replaced, so that `simplify` can change a term."""
        return self.facts.rewrites_sizes

    def decide(self, condition: Truth) -> bool | None:
        """The condition's value if the recorded conditions settle it, else None. Nothing is recorded."""
        return self.facts.decide(condition)

    def simplify(self, term: Any) -> Any:
        """An equal term under the recorded conditions: after `n == 4`, `2 * n` is 8."""
        return self.facts.simplify(term)

    def as_computed(self, term: Any) -> Any:
        """`term` with the computed values put in. Guessed ones stay symbols."""
        if not isinstance(term, Term):
            return term
        return Substitution({name: self.witness[name] for name in self.computed})(term)

    def require(self, condition: Truth, reason: str) -> bool:
        """Record a condition without which the program fails, and move the witness to meet it.

        Returns False if no sizes on this path can.
        """
        test = self.facts.reduce(condition)
        if isinstance(test, bool):
            return test
        self._meet(test)
        if not satisfies(self._at_witness, test):
            outcome = self._move(test, self.anchored, seconds=0)
            if isinstance(outcome, NoWitness):
                outcome = self._move(test, (), None)
            if outcome is NoWitness.UNKNOWN:
                raise UndecidedError(f"could not find sizes with `{test}`: {outcome.value}")
            if outcome is NoWitness.IMPOSSIBLE:
                # Only the steering may be in the way, so the sizes that do meet it are another path.
                self.assume(Kind.BRANCH, negate(test), reason)
                return False
        self.assume(Kind.REQUIREMENT, condition, reason)
        if self.steering.notes_states and test.kind == "or":
            # Each case of `min(h, w) == 7` makes the window a plain number, and what follows periodic.
            any(self.branch(case) for case in test.args if case.kind == "and")
        return True

    def branch(self, condition: Truth, prefer: bool | None = None) -> bool:
        """Take one side of a condition, and record it.

        The steering decides; else `prefer`, if the witness can move that way; else the witness.
        """
        known = self.facts.decide(condition)
        if known is not None:
            return known
        test = self.facts.reduce(condition)
        assert isinstance(test, Cond)
        self._meet(test)
        taken = satisfies(self._at_witness, test)
        if test in self.steering.conditions or negate(test) in self.steering.conditions:
            steered = test in self.steering.conditions
            if steered != taken:
                self._move(test if steered else negate(test), (), None)
            taken = steered
        elif not self.steering.notes_states:
            # An equality that holds at the witness is a coincidence more often than the general case.
            wanted = {"eq": False, "ne": True}.get(test.kind, taken) if prefer is None else prefer
            if wanted != taken:
                seconds = None if prefer is not None else 0
                moved = self._move(test if wanted else negate(test), self.anchored, seconds)
                taken = taken if isinstance(moved, NoWitness) else wanted
        self.assume(Kind.BRANCH, condition if taken else negate(condition))
        return taken

    def choose(self, condition: Truth, default: bool) -> bool:
        """Settle a condition that only strides and copies depend on.

        It goes into `layout_choices`, and does not limit the sizes for which the trace holds.
        """
        known = self.facts.decide(condition)
        if known is not None:
            return known
        chosen = default
        if self.steering.layouts_at and satisfies(self._at_layouts, negate(condition) if default else condition):
            chosen = not default
        assumed = condition if chosen else negate(condition)
        if isinstance(assumed, Cond):
            self.layout_choices[assumed] = None
        return chosen

    def pin(self, term: Any) -> int | float:
        """The term's value at the witness, recorded as the only one for which the trace holds."""
        guesses = [unknown for unknown in term.symbols if unknown.from_data and unknown.name not in self.anchored]
        if guesses and guesses[0].low == -math.inf:
            # Python gets some number, and all that follows is undecided. 1 serves as an index and as a count.
            self._move(of_atom(guesses[0]) == 1, self.anchored, seconds=0)
        value: int | float = self.evaluate(term)
        self.assume(Kind.PIN, term == value, PINNED)
        return value

    def new_symbol(self, low: Size | None, high: Size | None) -> Symbol:
        """A symbol that tensor values decide, such as a count of nonzeros. None leaves that end open."""
        name = next(name for name in self._value_names if name not in self.symbols)
        made = self.symbols[name] = symbol(name, *numeric_range(low, high), from_data=True)
        self.value_ranges[name] = low, high
        self.on_symbol()
        guess = default_value(made, self.witness.values())
        if high is not None:
            guess = min(guess, self.evaluate(high))
            self.facts.add(of_atom(made) <= high)
        if low is not None:
            guess = max(guess, self.evaluate(low))
            self.facts.add(of_atom(made) >= low)
        self.witness[name] = guess
        return made

    def limit(self, made: Symbol, most: Size) -> None:
        """Lower the upper end of a symbol that `new_symbol` has just made."""
        low, high = self.value_ranges[made.name]
        self.value_ranges[made.name] = low, most if high is None else minimum(high, most)
        self.facts.add(of_atom(made) <= most)
        self.witness[made.name] = min(self.witness[made.name], self.evaluate(most))
        self._at_witness = Substitution(self.witness)

    def equate(self, made: Symbol, size: Size) -> None:
        """Note that a symbol that `new_symbol` has just made equals a size in earlier symbols."""
        self.value_ranges[made.name] = size, size
        self.facts.add(of_atom(made) == size)
        self.witness[made.name] = self.evaluate(size)
        self._at_witness = Substitution(self.witness)

    def observe(self, name: str, value: float, computed: bool) -> None:
        """Set a new symbol's value at the witness: what was computed, or else a guess."""
        self.witness[name] = value
        self._at_witness = Substitution(self.witness)
        self.anchored.add(name)
        if computed:
            self.computed.add(name)

    def assume(self, kind: Kind, condition: Truth, reason: str = "", place: object = None) -> None:
        """Record a condition unless it follows already. The caller makes sure that the witness meets it."""
        test = self.facts.reduce(condition)
        if isinstance(test, Cond):
            if len(self.conditions) >= (most := current_limits().conditions):
                raise LimitError.of(f"the trace assumed {most:,} conditions, as an endless loop would", "conditions")
            on_values = kind is not Kind.REQUIREMENT and any(unknown.from_data for unknown in test.symbols)
            self.conditions.append(Condition(Kind.VALUE if on_values else kind, test, place or self._locate(), reason))
            self.facts.add(condition)

    def lasting_limits(self) -> list[Truth]:
        """The range of each symbol, if the trace has put an upper limit on one. Formulas collapse in such ranges."""
        ranges = {declared: bounds(self.facts.narrowed(declared)) for declared in self.symbols.values()}
        if all(high == declared.high for declared, (_, high) in ranges.items()):
            return []
        limits = [of_atom(declared) >= int(low) for declared, (low, _) in ranges.items() if low > declared.low]
        return limits + [
            of_atom(declared) <= int(high) for declared, (_, high) in ranges.items() if high < declared.high
        ]

    def forget_facts(self, kept: Iterable[Truth]) -> None:
        """Deduce nothing more from the conditions so far, apart from these. They stay recorded."""
        self.facts = Facts(rounds_up=True)
        for fact in kept:
            self.facts.add(fact)

    def _meet(self, term: object) -> None:
        """Declare the symbols that no input has, such as a size that the function closes over."""
        unseen = [unknown for unknown in symbols_of(term) if unknown.name not in self.symbols]
        self.declare(sorted(unseen, key=lambda each: each.name))

    def _move(self, goal: Truth, fixed: Iterable[str], seconds: float | None) -> Witness | NoWitness:
        """Look for a witness that meets `goal` and every condition so far, without changing the `fixed` symbols."""
        kept = [condition.test for condition in self.conditions]
        kept += [
            test for test in self.steering.conditions if all(unknown.name in self.symbols for unknown in test.symbols)
        ]
        related = _connected(goal, [*kept, *within_ranges(self.symbols, self.value_ranges)])
        found = find_witness([goal, *related], self.symbols, self.witness, set(fixed), seconds)
        if not isinstance(found, NoWitness):
            self.witness = found
            self._at_witness = Substitution(found)
        return found


def within_ranges(
    symbols: Mapping[str, Symbol], ranges: Mapping[str, tuple[Size | None, Size | None]]
) -> Iterable[Truth]:
    """The conditions that keep each value-dependent symbol between its ends, which may be symbolic."""
    for name, (low, high) in ranges.items():
        value = of_atom(symbols[name])
        yield low is None or value >= low
        yield high is None or value <= high


def _connected(goal: Truth, conditions: Sequence[Truth]) -> list[Truth]:
    """The conditions that share symbols with the goal, directly or through each other."""
    names = {unknown.name for unknown in symbols_of(goal)}
    waiting = [(test, {unknown.name for unknown in symbols_of(test)}) for test in conditions]
    related: list[Truth] = []
    while touching := [(test, own) for test, own in waiting if own & names]:
        waiting = [(test, own) for test, own in waiting if not own & names]
        related += [test for test, _ in touching]
        names = names.union(*[own for _, own in touching])
    return related
