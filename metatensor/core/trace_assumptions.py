"""The decider of a trace, which also looks at the code that asks."""

from __future__ import annotations

import ast
import math
import sys
import time
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from types import CodeType, FrameType
from typing import Any

from ..runtime import log
from ..runtime.call_sites import instruction_key, is_in_try, is_only_exit_of_loop, model_frames, running_expression
from ..runtime.extrema import is_in_builtin_extremum
from ..runtime.locations import (
    BOUNDARY,
    USER,
    Origin,
    SourceLocation,
    classify,
    location_of_frame,
    module_of,
    origin_of_frame,
    user_frame,
)
from ..runtime.shown_text import is_inside_logging, only_shows_text
from ..runtime.spared_branches import spared_branches
from ..symbolic import (
    Assumptions,
    Cond,
    Dim,
    Expr,
    Kind,
    Size,
    Steering,
    Substitution,
    Symbol,
    Term,
    Truth,
    bounds,
    maximum,
    negate,
    symbols_of,
)
from ..symbolic.assumptions import PINNED, within_ranges
from ..symbolic.limits import LimitError, current_limits
from ..symbolic.sizes import of_atom
from ..symbolic.substitution import satisfies
from ..symbolic.witness import NoWitness
from .tape import Value

# How often a loop that only values can end goes round. Three rounds show whether its memory grows.
LOOP_ROUNDS = 3
_MOST_CORNERS = 16
# What a count that becomes a Python number can be steered to, by the side `(site, count)`. Negative ones lie that far
# below its largest value.
OTHER_COUNTS = (-1, 0, 1, 2, -2, 3, -3, 4)


@dataclass
class ValueBranch:
    """A place in the code where the trace had to guess at the values of tensors, perhaps many times."""

    place: SourceLocation
    # The first answer. For a count that becomes a Python number, true stands for its largest value.
    taken: bool
    # The step of the tape at which it was first met.
    step: int
    is_count: bool = False
    # For the test of a loop: the steps of the tape at which it got the same answer in a row, and that answer.
    rounds: list[int] = field(default_factory=list)
    last: bool | None = None
    # The `rounds` of a loop that would have gone on if the trace had not ended it.
    endless_rounds: list[int] | None = None
    # For the test of a loop: the steps of the tape from the first time that it was met to the last.
    span: slice | None = None


class TraceAssumptions(Assumptions):
    """Adds what depends on the model's code: `try` blocks, loops on values, and numbers that Python insists on."""

    def __init__(
        self, locate: Callable[[], SourceLocation], tape: Collection[object], steering: Steering | None
    ) -> None:
        super().__init__(locate, steering)
        self.value_branches: dict[Hashable, ValueBranch] = {}
        # The model's functions that were running when a size or a value was pinned, by `id`.
        self.pinning_code: dict[int, CodeType] = {}
        self.pinning_globals: dict[CodeType, dict[str, Any]] = {}
        # The model's functions that branched inside `min` or `max`, by `id`.
        self.extremum_code: dict[int, CodeType] = {}
        # Lines of installed code that made text or a key of a formula, where eager has a number.
        self.unpinned_at: dict[SourceLocation, None] = {}
        # Lines, as `position`s, at which the model is known to catch an operator's refusal.
        self.caught_at: Collection[str] = ()
        # In a trace for one run's inputs: the true outputs of the last call on the tape, if they can be had.
        self.real_results: Callable[[], list[Any] | None] = lambda: None
        # Is given each branch's condition and the frame that asks, before the side is taken.
        self.on_branch: Callable[[Cond, FrameType], None] | None = None
        # The symbols whose values examples give, the same at all sizes, and whether the sizes must fit those values.
        self.from_examples: set[str] = set()
        self.holds_examples = False
        self._place, self._tape = locate, tape
        self._seconds = current_limits().seconds
        self._deadline = time.thread_time() + self._seconds

    def adopt(self, outer: TraceAssumptions) -> None:
        """Start from all that another trace has assumed."""
        self.symbols |= outer.symbols
        self.value_ranges |= outer.value_ranges
        self.witness |= outer.witness
        self.conditions += outer.conditions
        for test in (*within_ranges(self.symbols, self.value_ranges), *[known.test for known in self.conditions]):
            self.facts.add(test)

    def allow_seconds(self, seconds: float) -> None:
        """Keep time that was not spent on tracing from counting toward the limit."""
        self._deadline += seconds

    def require_time(self) -> None:
        """Stop a trace that has used up the `seconds` of the limits. Only the time in which it computes counts."""
        if time.thread_time() > self._deadline:
            raise LimitError.of(f"one trace took more than {self._seconds:g} seconds", "seconds")

    def require(self, condition: Truth, reason: str) -> bool:
        """Record a requirement, or a branch where the model would catch the refusal and so has two paths."""
        self._hold_examples_in(condition)
        test = self.facts.reduce(condition)
        if isinstance(test, bool):
            return test
        if self.is_in_try():
            return self._branch(condition, prefer=True, is_refusal=True)
        return super().require(condition, reason)

    def branch(self, condition: Truth, prefer: bool | None = None) -> bool:
        if self.on_branch is not None and isinstance(condition, Cond):
            self.on_branch(condition, sys._getframe(1))
        return self._branch(condition, prefer, is_refusal=False)

    def _hold_examples_in(self, condition: Truth) -> None:
        """Pin the values from examples that a condition ties to free sizes, so that it becomes one on the sizes."""
        if not self.holds_examples or not self.from_examples:
            return
        symbols = sorted(symbols_of(self.facts.reduce(condition)), key=lambda symbol: symbol.name)
        if not all(symbol.from_data for symbol in symbols):
            for symbol in [symbol for symbol in symbols if symbol.name in self.from_examples]:
                self.assume(Kind.PIN, of_atom(symbol) == self.witness[symbol.name], PINNED)

    def _branch(self, condition: Truth, prefer: bool | None, is_refusal: bool) -> bool:
        self._hold_examples_in(condition)
        if (known := self.facts.decide(condition)) is not None:
            return known
        self.require_time()
        test = self.facts.reduce(condition)
        assert isinstance(test, Cond)
        if (asking := user_frame(sys._getframe(1))) is not None and is_in_builtin_extremum(asking):
            self.extremum_code[id(asking.f_code)] = asking.f_code
        if not self._is_guess(test):
            return super().branch(condition, prefer)
        site, is_loop = _site(sys._getframe(1))
        # One operator may ask several questions: whether it refuses, whether two sizes are equal, and which one is 1.
        site = site, self._place().node, is_refusal, _question_of_rule(sys._getframe(1))
        met = self.value_branches.get(site)
        wanted = self.steering.sides.get(site)
        if met is not None and len(met.rounds) >= LOOP_ROUNDS:
            log.debug(__name__, "guess: the loop on values at %s ends after %d rounds", met.place, LOOP_ROUNDS)
            met.endless_rounds, wanted = met.rounds, not met.last
        if wanted is not None and test not in self.steering.conditions and negate(test) not in self.steering.conditions:
            self._move_guesses(test if wanted else negate(test))
            prefer = wanted
        taken = super().branch(condition, prefer)
        if met is None:
            met = self.value_branches[site] = ValueBranch(self._place(), taken, len(self._tape))
            log.debug(__name__, "guess: the branch on values at %s is %s", met.place, taken)
        if is_loop:
            met.rounds = [*met.rounds, len(self._tape)] if taken == met.last else [len(self._tape)]
            met.last = taken
            met.span = slice(len(self._tape) if met.span is None else met.span.start, len(self._tape))
        return taken

    def pin(self, term: Any) -> int | float:
        frames = list(islice(model_frames(sys._getframe(1)), 3))
        if isinstance(term, Expr) and frames and _formats_a_message(frames[0]):
            number: int = self.evaluate(term)
            return number
        self.pinning_code.update({id(frame.f_code): frame.f_code for frame in frames})
        self.pinning_globals.update({frame.f_code: frame.f_globals for frame in frames})
        # In `range(min(n, 4))`, each side of the branch leaves few values to try.
        for spared in [spared for spared in spared_branches(self) if spared.symbols <= symbols_of(term)]:
            self.branch(spared)
        if self._is_guess(term) and isinstance(self.simplify(term), Term):
            if not isinstance(term, Expr) and frames and only_shows_text(frames[0]):
                # As in `print("%.3f" % loss)`. No later operator can get this number.
                return math.nan
            if isinstance(term, Expr):
                self._steer_count(term)
        return super().pin(term)

    def reveal(self, term: Term, caller: FrameType) -> int | float | None:
        """Pin a term whose text or key the user's code uses. In installed code, only note the line."""
        # Python's library, such as `string.Template`, works for its caller.
        while (origin := origin_of_frame(caller)) is Origin.PYTHON and caller.f_back is not None:
            caller = caller.f_back
        if origin is Origin.TRACER or classify(caller) != USER or is_inside_logging(caller):
            return None
        if origin is Origin.INSTALLED:
            self.unpinned_at[location_of_frame(caller, None)] = None
            return None
        if only_shows_text(caller):
            return None
        return bool(term) if isinstance(term, Cond) else self.pin(term)

    def new_symbol(self, low: Size | None, high: Size | None) -> Symbol:
        made = super().new_symbol(low, high)
        self._restate_steering(made)
        steered = self.steering.witness.get(made.name)
        if isinstance(steered, int) and self._is_in_range(steered, low, high):
            self.witness[made.name] = steered
        if (value := self.steering.values.get(made.name)) is not None:
            self.observe(made.name, value, computed=True)
            if isinstance(value, int):
                self.facts.add(of_atom(made) == value)
        return made

    def observe(self, name: str, value: float, computed: bool) -> None:
        is_given = name in self.steering.values
        super().observe(name, self.steering.values.get(name, value), computed or is_given)

    def _is_in_range(self, value: int, low: Size | None, high: Size | None) -> bool:
        return (low is None or self.evaluate(low) <= value) and (high is None or value <= self.evaluate(high))

    def _restate_steering(self, made: Symbol) -> None:
        """Rewrite the steering's conditions for a new symbol, whose range may differ from the earlier trace's."""
        tests = self.steering.conditions
        if any(symbol.name == made.name and symbol is not made for test in tests for symbol in test.symbols):
            restated = map(Substitution({made.name: of_atom(made)}), tests)
            self.steering = replace(self.steering, conditions=[test for test in restated if isinstance(test, Cond)])

    def _is_guess(self, term: Term) -> bool:
        return any(symbol.from_data and symbol.name not in self.computed for symbol in symbols_of(term))

    def _move_guesses(self, goal: Truth) -> None:
        if not satisfies(self._at_witness, goal):
            self._move(goal, self.computed, None)

    def _steer_count(self, term: Expr) -> None:
        """Treat a count that becomes a Python number as a branch, whose worst side is taken to be its largest value."""
        most = self._upper_limit(term)
        if most is None:
            return
        site = _site(sys._getframe(1))[0], self._place().node
        sides = self.steering.sides
        self.value_branches.setdefault(site, ValueBranch(self._place(), sides.get(site, False), len(self._tape), True))
        wanted = next((count for count in OTHER_COUNTS if sides.get((site, count))), None)
        if wanted is not None and wanted >= 0:
            self._move_guesses(term == wanted)
        elif wanted or sides.get(site):
            self._raise_count(term, int(super().pin(most)) if isinstance(most, Expr) else most)
            if wanted:
                self._move_guesses(term == self.evaluate(term) + wanted)

    def _upper_limit(self, count: Expr) -> Size | None:
        """The largest value of a count in terms of the free sizes, or None.

        One such as `n - start` is highest at an end of each value's range, which earlier values may decide in turn.
        """
        most: Size | None = count
        if isinstance(count, Dim) and count.name in self.value_ranges:
            most = self.value_ranges[count.name][1]
        if most is None or not any(symbol.from_data for symbol in symbols_of(most)):
            return most
        if (limit := bounds(most)[1]) != math.inf:
            return int(limit)
        corners: list[Size] = [most]
        for name, (low, high) in reversed(self.value_ranges.items()):
            if not any(symbol.name == name for corner in corners for symbol in symbols_of(corner)):
                continue
            if low is None or high is None or len(corners) > _MOST_CORNERS:
                return None
            corners = list({Substitution({name: end})(corner): None for corner in corners for end in (low, high)})
        return maximum(*corners)

    def _raise_count(self, count: Expr, most: int) -> None:
        """Move the guesses so that the count is as high as the earlier branches let it be, by bisection."""
        self._move_guesses(count == most)
        fixed = self.computed | {name for name, symbol in self.symbols.items() if not symbol.from_data}
        while (reached := self.evaluate(count)) < most:
            goal = (reached + most + 1) // 2
            if isinstance(self._move(count >= goal, fixed, None), NoWitness):
                most = goal - 1

    def note_contents_read(self, values: Sequence[Value]) -> None:
        """Hear that the model is about to get the values of these tensors."""

    def is_in_try(self) -> bool:
        """Whether the model would catch a refusal here. A package's `try` counts only once it was seen to catch one."""
        for frame in model_frames(sys._getframe(1)):
            if origin_of_frame(frame) is Origin.USER and is_in_try(frame.f_code, frame.f_lasti):
                return True
        return bool(self.caught_at) and self._place().position in self.caught_at


def loop_test(condition: object) -> bool:
    """The truth of what alone ends a loop that a library runs for the model."""
    return bool(condition)


def _formats_a_message(frame: FrameType) -> bool:
    """Whether the frame is formatting text that is only shown, as in `ValueError("%d rows" % n)`."""
    running = running_expression(frame)
    is_formatting = isinstance(running, ast.BinOp) and isinstance(getattr(running.left, "value", None), str)
    return is_formatting and only_shows_text(frame)


def _site(frame: FrameType | None) -> tuple[Hashable, bool]:
    """A key for the branch that is being asked about, equal in all traces, and whether it alone ends a loop.

    One line of the model's, such as `scaler.step(optimizer)`, may reach several branches inside a library.
    """
    instructions: list[Hashable] = []
    is_loop = False
    while frame is not None:
        code, is_users = frame.f_code, classify(frame) == USER
        is_loop = is_loop or code is loop_test.__code__
        if is_users and is_only_exit_of_loop(frame):
            # Python compiles the test of a `while` twice, before the body and after it.
            return (code.co_filename, getattr(running_expression(frame), "lineno", None)), True
        if origin_of_frame(frame) is not Origin.TRACER:
            instructions.append(instruction_key(code, frame.f_lasti))
        if is_users or classify(frame) == BOUNDARY:
            break
        frame = frame.f_back
    return tuple(instructions), is_loop


def _question_of_rule(frame: FrameType | None) -> Hashable:
    """A key for the line of ours that asks, if that is a rule or one of its helpers."""
    while frame is not None and (module := module_of(frame)).startswith("metatensor."):
        if module.startswith(("metatensor.rules.", "metatensor.core.operands", "metatensor.core.reshaping")):
            return module, frame.f_lineno
        frame = frame.f_back
    return None
