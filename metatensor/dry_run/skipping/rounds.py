"""The rounds of one loop as seen from one point in it: what each adds, and how many can be skipped."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from ...runtime import log
from . import probes
from .conditions import Event, Line, events
from .probes import OperandKey
from .quantities import Count, Items, Length, Quantity
from .survey import Path

_OPERAND = "operand"
# A comparison that changes this often in one run of a loop does not end it, and is followed no further.
_MOST_VISITS = 3
# An iterator that has started again this often, with nothing depending on it, is taken to go round for ever.
_SILENT_RESTARTS = 2


class Skip(NamedTuple):
    """How far a loop can be moved on."""

    # None if nothing is known to come.
    rounds: int | None
    # Whether an iterator or a comparison is known to end the loop.
    has_end: bool
    # The sites of the conditions that hold every so many rounds.
    periodic: list[str]


def operand_counts() -> dict[Path, Quantity]:
    """The operands of the script's conditions, which move on like its variables."""
    known = [(key, value) for key, value in list(probes.operands.items()) if type(value) is int]
    return {(_OPERAND, key): Count(value, partial(probes.operands.__setitem__, key)) for key, value in known}


def _column(path: Path) -> Path:
    """What the path has in common with those of the same field in a collection's other items."""
    return path[0], *[None if type(name) is int else name for name in path[1:]]


def _noisy_columns(moved: Mapping[Path, int]) -> set[Path]:
    """The columns in which several values rose and several fell in one round."""
    risen = Counter(_column(path) for path, step in moved.items() if step > 0)
    fallen = Counter(_column(path) for path, step in moved.items() if step < 0)
    return {column for column, count in (risen & fallen).items() if count > 1}


class Rounds:
    """Compares each round's quantities with those of the round before."""

    def __init__(self) -> None:
        self._values: dict[Path, int] = {}
        self._runs: dict[Path, int | None] = {}
        # What rounds have added in which no iterator started again.
        self._between_restarts: dict[Path, int] = {}
        self._silent_restarts: Counter[Path] = Counter()
        # What the last round added, unless it followed a skip, and what two rounds in a row have added.
        self._last_steps: dict[Path, int] = {}
        self._known_steps: dict[Path, int] = {}
        # Those that left their line while the loop went on as usual, as a pointer into a ring buffer does.
        self._erratic: set[Path] = set()
        self._newly_erratic: set[Path] = set()
        # Among many values that wander, such as predictions, some move by the same amount twice by chance.
        self._noisy: set[Path] = set()
        # An operand that is seldom evaluated, with the counter that it follows and its distance from that.
        self._followers: dict[OperandKey, tuple[Path, int]] = {}
        self._new_operands: set[Path] = set()
        self._visits: Counter[str] = Counter()
        self._periodic_visited: set[str] = set()
        self._has_just_skipped = False
        # What the last round added to the quantities that lie on a line.
        self.steps: dict[Path, int] = {}
        # The lists and tensors that got longer, but not twice by the same amount.
        self.unsettled: set[Path] = set()
        self._reached: list[Event] = []
        # The iterators, lists and tensors that have moved in earlier rounds.
        self._expected: set[Path] = set()
        # For a loop in which any event may be the optimizer's step.
        self.keeps_all_events = False
        # Since the last skip.
        self.usual_in_a_row = 0

    @property
    def lacks_any(self) -> bool:
        """Whether something that has moved with each round did not in the last, as a list that was just cleared."""
        return not self._expected <= self.steps.keys()

    @property
    def has_new_conditions(self) -> bool:
        """Whether the last round was the first to come to a condition, as in `step > 0 and step % 100 == 0`."""
        return bool(self._new_operands)

    def forget_last_round(self) -> None:
        if self.keeps_all_events:
            # A counter may start again in the pass that ends with a step, as accelerate's does at an epoch's end.
            self._erratic -= self._newly_erratic
        self._values, self._last_steps = {}, {}

    def observe(self, now: Mapping[Path, Quantity]) -> bool:
        """Take in a round. Return whether it was like earlier ones, so that more of its kind can be skipped."""
        before, moved = self._values, self._moved(now)
        restarted = {path for path in moved if now[path].run != self._runs.get(path)}
        self._note_restarts(now, moved, restarted)
        off_line = self._erratic | restarted
        self._runs = {path: quantity.run for path, quantity in now.items() if quantity.drives_loop}
        steps = {
            path: step
            for path, step in moved.items()
            if step in (self._known_steps.get(path), self._last_steps.get(path)) and path not in off_line
        }
        # A condition that stands after this point has been evaluated once less than the counters have moved.
        usual = set(steps.values())
        steps |= {path: step for path, step in moved.items() if path in self._new_operands and step in usual}
        self._new_operands = {path for path in now.keys() - before.keys() if path[0] == _OPERAND}
        irregular = {path: step for path, step in moved.items() if now[path].drives_loop and path not in steps}
        is_usual = bool(steps) and not irregular and not any(map(self._has_started_over, moved.items()))
        if irregular and self._last_steps:
            log.debug(__name__, "a round is unlike the last, as these iterators moved by: %s", irregular)
        if is_usual:
            counters = [path for path in moved if isinstance(now[path], Count) and path[0] != _OPERAND]
            self._newly_erratic = {path for path in counters if moved[path] * self._known_steps.get(path, 0) < 0}
            self._newly_erratic -= self._erratic
            self._erratic |= self._newly_erratic
            self._known_steps |= steps
            self._expected.update(path for path in steps if not isinstance(now[path], Count))
            self._match_followers(now, steps)
        else:
            self._newly_erratic = set()
            self._visits.clear()
        self._values = {path: quantity.value for path, quantity in now.items()}
        self._last_steps = {} if self._has_just_skipped else moved
        self._has_just_skipped = False
        self.steps = steps
        self.usual_in_a_row = self.usual_in_a_row + 1 if is_usual else 0
        others = [path for path, step in moved.items() if step > 0 and path not in steps]
        self.unsettled = {path for path in others if isinstance(now[path], Length | Items)}
        return is_usual

    def _has_started_over(self, move: tuple[Path, int]) -> bool:
        """Whether a count that is compared with a bound has jumped back, as it does when a `while` loop runs again."""
        path, step = move
        usual = self._known_steps.get(path, 0)
        is_bounded = path[0] == _OPERAND and path[1][1] in "<>"  # type: ignore[index]
        return is_bounded and step * usual < 0 and abs(step) > abs(usual)

    def _moved(self, now: Mapping[Path, Quantity]) -> dict[Path, int]:
        """What the round has added to each quantity that is followed."""
        moved = {path: now[path].value - value for path, value in self._values.items() if path in now}
        moved = {path: step for path, step in moved.items() if step and now[path].is_carried}
        self._noisy |= _noisy_columns(moved)
        return {
            path: step
            for path, step in moved.items()
            if self._silent_restarts[path] < _SILENT_RESTARTS
            and (now[path].drives_loop or _column(path) not in self._noisy)
        }

    def _note_restarts(self, now: Mapping[Path, Quantity], moved: Mapping[Path, int], restarted: set[Path]) -> None:
        """Steps may draw from a loader that is read again and again. Its end is no event if nothing depends on it."""
        if not restarted:
            self._between_restarts |= moved
            return
        usual = self._between_restarts
        # What moves only at its end: an outer loop, a condition on the epoch, or a list of the epochs' results.
        others = moved.keys() - usual.keys() - restarted
        if any(path[0] == _OPERAND or now[path].drives_loop or isinstance(now[path], Items) for path in others):
            self._silent_restarts -= Counter(restarted)
        else:
            reset = {path for path, step in moved.items() if step * usual.get(path, 0) < 0}
            self._silent_restarts.update(restarted | {path for path in reset if isinstance(now[path], Count)})

    def _match_followers(self, now: Mapping[Path, Quantity], steps: Mapping[Path, int]) -> None:
        """A condition inside a periodic one, as `step % 1000` inside `step % 100`, is too seldom met for a line."""
        counters = [path for path, step in steps.items() if step > 0 and isinstance(now[path], Count)]
        for path, quantity in now.items():
            if path[0] != _OPERAND or path in steps or quantity.value == self._values.get(path):
                continue
            key: OperandKey = path[1]  # type: ignore[assignment]
            near = [counter for counter in counters if abs(now[counter].value - quantity.value) <= steps[counter]]
            if near and key[2] == 0 and quantity.value > 2 * steps[near[0]] + 2:
                self._followers[key] = near[0], quantity.value - now[near[0]].value

    def plan(self, now: Mapping[Path, Quantity], is_at_start: bool, keeps_periods: bool) -> Skip:
        """Find the next round that has to be run.

        Args:
            is_at_start: The whole of the present round is still to come, so it can be the last.
            keeps_periods: No periodic event is skipped, not even one that was seen before.
        """
        lines: dict[OperandKey, Line] = {
            key: Line(now[counter].value + distance, self.steps[counter])
            for key, (counter, distance) in self._followers.items()
            if counter in self.steps
        }
        lines |= {path[1]: Line(now[path].value, step) for path, step in self.steps.items() if path[0] == _OPERAND}  # type: ignore[misc]
        every = list(events(lines))
        if self.keeps_all_events and any(event.holds for event in every):
            # The script may have decided before its backward pass that this round ends with a step.
            return Skip(0, True, [])
        coming = [event for event in every if (event.is_periodic and keeps_periods) or self._is_due(event)]
        ends = [now[path].rounds_left(step, is_at_start) for path, step in self.steps.items()]
        limits = [rounds for rounds in ends if rounds is not None]
        has_end = bool(limits) or not all(event.is_periodic for event in coming)
        rounds = min([*limits, *[event.round - 1 for event in coming]], default=None)
        self._reached = [event for event in coming if event.round - 1 == rounds]
        if rounds and any(isinstance(now[path], Length) for path in self.steps):
            # What is computed from a longer tensor is as large as it should be only a round later.
            rounds -= 1
        return Skip(rounds, has_end, [event.site for event in every if event.is_periodic])

    def shorten(self, skip: Skip, most: int) -> Skip:
        """Make a planned skip end after at most so many rounds, and so before its event."""
        if skip.rounds is None or skip.rounds <= most:
            return skip
        self._reached = []
        return skip._replace(rounds=most)

    def _is_due(self, event: Event) -> bool:
        if self.keeps_all_events:
            return True
        if event.is_periodic:
            return not event.was_seen and event.site not in self._periodic_visited
        return self._visits[event.site] < _MOST_VISITS

    def skip(self, now: Mapping[Path, Quantity], rounds: int) -> None:
        """Move the script on by as many `rounds` as `plan` has allowed."""
        for event in self._reached:
            if event.is_periodic:
                self._periodic_visited.add(event.site)
            else:
                self._visits[event.site] += 1
        for path, step in self.steps.items():
            now[path].advance(step, rounds)
            self._values[path] += step * rounds
        self._has_just_skipped, self.usual_in_a_row = True, 0
        self._expected &= self.steps.keys()
