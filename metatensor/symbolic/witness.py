"""Finding sizes that satisfy conditions: by a short search near given ones, then by their periods, and last with z3."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from enum import Enum
from itertools import count
from typing import Any

from .conditions import Cond, Truth, all_of, conjuncts
from .facts import Facts
from .limits import current_limits
from .partitions import even_shares, partitions_in
from .sizes import Expr, admits
from .substitution import Substitution, satisfies, symbols_of
from .term import Symbol, Term

Witness = dict[str, Any]
_REPAIR_STEPS = 6


class NoWitness(Enum):
    """Why a search found no sizes."""

    IMPOSSIBLE = "no sizes satisfy the conditions"
    UNKNOWN = "the solver could not settle the conditions within its limit"


class Budget:
    """The work that z3 may still do for some questions, in seconds of a typical core. It is counted, not timed."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds


def default_value(declared: Symbol, taken: Collection[object]) -> int:
    """The example, or else a small size above 1 that no other symbol has."""
    if declared.example is not None and admits(declared, declared.example):
        return declared.example
    step = declared.multiple
    start = int(max(declared.low, math.ceil(2 / step) * step))
    free = next(value for value in count(start, step) if value not in taken)
    return int(min(free, declared.high))


def find_witness(
    conditions: Sequence[Truth],
    symbols: Mapping[str, Symbol],
    near: Mapping[str, Any],
    fixed: Collection[str] = (),
    seconds: float | None = None,
    budget: Budget | None = None,
) -> Witness | NoWitness:
    """Values for `symbols` under which every condition holds.

    `seconds` limits z3's work on this question, and `budget` that on several. With 0 `seconds`, only sizes close to
    `near` are tried.
    """
    parts = conjuncts(all_of(conditions))
    if any(part is False for part in parts):
        return NoWitness.IMPOSSIBLE
    witness = dict(near)
    for name, declared in symbols.items():
        if name not in witness:
            witness[name] = default_value(declared, witness.values())
    movable = {name: declared for name, declared in symbols.items() if name not in fixed}
    if (repaired := _repair(parts, movable, witness)) is not None:
        return repaired
    if (shared := _shared_out(parts, movable, witness)) is not None:
        return shared
    if seconds == 0:
        return NoWitness.UNKNOWN
    from .grid import search_grid

    found = search_grid(parts, movable, witness)
    if found is not NoWitness.UNKNOWN or (budget is not None and budget.seconds <= 0):
        return found
    if (reduced := _given_multiples(parts)) != parts:
        found = search_grid(reduced, movable, witness)
        if found is not NoWitness.UNKNOWN:
            return found
    from .solver import solve

    seconds = min(seconds or current_limits().solver_seconds, math.inf if budget is None else budget.seconds)
    return solve(parts, movable, witness, seconds, budget)


def _given_multiples(conditions: Sequence[Truth]) -> tuple[Truth, ...]:
    """The conditions, rewritten by those like `h % 4 == 0`. Formulas in `(h + 3) // 4` and `h // 4` then are one."""
    facts = Facts()
    given = [test for test in conditions if isinstance(test, Cond) and test.kind == "eq" and len(test.symbols) == 1]
    try:
        for test in given:
            facts.add(test)
        return tuple(test if test in given else facts.reduce(test) for test in conditions)
    except (ArithmeticError, ValueError):
        # A condition divides by a size that the others make 0.
        return tuple(conditions)


def nearest_admitted(declared: Symbol, goal: int) -> int:
    """The goal, rounded up to the symbol's multiple and moved into its range."""
    return int(min(max(goal + -goal % declared.multiple, declared.low), declared.high))


def witness_near(
    conditions: Sequence[Truth],
    symbols: Mapping[str, Symbol],
    start: Mapping[str, Any],
    goal: Mapping[str, int],
    fixed: Collection[str] = (),
) -> Witness | None:
    """Move some of `start` to the goal, and then meet the conditions by a short search among those not `fixed`."""
    moved = {name: nearest_admitted(symbols[name], size) for name, size in goal.items()}
    found = find_witness(conditions, symbols, {**start, **moved}, fixed, seconds=0)
    return None if isinstance(found, NoWitness) else found


def valid_values(
    conditions: Sequence[Truth], varied: Sequence[Symbol], others: Mapping[str, int], candidates: Iterable[int]
) -> Iterator[int]:
    """The candidates that all `varied` symbols can take at once, so that the conditions hold."""
    for value in candidates:
        if all(admits(declared, value) for declared in varied):
            at_value = Substitution({**others, **{declared.name: value for declared in varied}})
            if all(satisfies(at_value, condition) for condition in conditions):
                yield value


def _failing(conditions: Sequence[Truth], witness: Witness) -> list[Truth]:
    values = Substitution(witness)
    return [condition for condition in conditions if not satisfies(values, condition)]


def _repair(conditions: Sequence[Truth], movable: Mapping[str, Symbol], witness: Witness) -> Witness | None:
    """Change one symbol at a time, each time so that fewer conditions fail."""
    failing = _failing(conditions, witness)
    for _ in range(_REPAIR_STEPS):
        if not failing:
            break
        for trial in _neighbours(failing[0], conditions, movable, witness):
            if satisfies(Substitution(trial), failing[0]):
                remaining = _failing(conditions, trial)
                if len(remaining) < len(failing):
                    witness, failing = trial, remaining
                    break
        else:
            return None
    return None if failing else witness


def _shared_out(conditions: Sequence[Truth], movable: Mapping[str, Symbol], witness: Witness) -> Witness | None:
    """Share each total out evenly among the counts that must add up to it, which z3 is slow to do."""
    trial = dict(witness)
    for partition in partitions_in(_failing(conditions, witness)):
        trial |= even_shares(partition.parts, Substitution(witness)(partition.total))
    changed = [name for name in trial if trial[name] != witness[name]]
    if not changed or not all(name in movable and admits(movable[name], trial[name]) for name in changed):
        return None
    return _repair(conditions, movable, trial)


def _neighbours(
    target: Truth, conditions: Sequence[Truth], movable: Mapping[str, Symbol], witness: Witness
) -> Iterator[Witness]:
    names = sorted({unknown.name for unknown in symbols_of(target)} & movable.keys(), reverse=True)
    constants = set(_constants(target))
    for other in conditions:
        if len(constants) < 12 and symbols_of(other) & symbols_of(target):
            constants.update(_constants(other))
    nearby = {constant + step for constant in constants for step in (-1, 0, 1)}
    sizes = {value for value in witness.values() if isinstance(value, int)}
    values = nearby | sizes | {2 * value for value in constants | sizes} | {0, 1, 2, 3, 8, 32, 64, 128, 256}
    # Sizes 0 and 1 come last: they take special paths through most programs.
    for value in sorted(values, key=lambda value: (value < 2, abs(value))):
        for name in names:
            if value != witness[name] and admits(movable[name], value):
                yield {**witness, name: value}


def _constants(term: object) -> Iterator[int]:
    if isinstance(term, Expr):
        for monomial, factor in term.terms:
            yield abs(factor)
            for atom in monomial:
                yield from _constants(atom)
    elif isinstance(term, Term):
        for arg in term.args:
            if isinstance(term, Cond) or term.depth < 8:
                yield from _constants(arg)
    elif isinstance(term, int | float) and math.isfinite(term):
        yield abs(int(term))
