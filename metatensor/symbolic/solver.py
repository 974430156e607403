"""Asking z3 for sizes that satisfy conditions. The only importer of z3; it loads on first use."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from itertools import pairwise
from typing import Any

import z3

from .bounds import atom_bounds, bounds
from .conditions import Cond, Truth
from .limits import current_limits
from .reals import ROUNDINGS, as_ratio, radicand
from .roundings import divided_by, exponent_of_two, near_ratio, steps_of
from .sizes import Expr
from .substitution import Substitution, satisfies
from .term import Atom, Symbol, Term
from .witness import Budget, NoWitness, Witness

# Small models are asked for first: they read better and keep values on demand cheap.
_CEILINGS = (64, 4096, 1 << 20)
# Logarithms and powers of 2 are tabulated up to so many bits, for sizes up to the second number.
_MOST_BITS, _LARGEST_SIZE = 96, 1 << 40
# z3 counts its steps, and takes about this many in a second. Setting a question up costs the same as some more.
_STEPS_IN_A_SECOND = 2_000_000
_STEPS_TO_SET_UP = 10_000
_MOST_STEPS = 2**32 - 1
_RELATIONS: dict[str, Callable[[Any, Any], Any]] = {"eq": operator.eq, "ne": operator.ne, "ge": operator.ge}


def solve(
    conditions: Sequence[Truth],
    movable: Mapping[str, Symbol],
    start: Witness,
    seconds: float,
    budget: Budget | None = None,
) -> Witness | NoWitness:
    """Values that satisfy the conditions, small ones if possible. Only the `movable` symbols differ from `start`.

    `seconds` stands for a number of z3's steps, so a busy machine gets the same answer. They are taken off `budget`.
    """
    allowed, taken = seconds * _STEPS_IN_A_SECOND, 0
    translate = _Translation(movable, start)
    formulas = [translate(condition) for condition in conditions]
    variables = translate.variables

    def model_within(extra: list[Any], share: float) -> Any:
        nonlocal taken
        solver = z3.SimpleSolver(ctx=translate.context)
        solver.set("rlimit", int(min(max(1, share * (allowed - taken)), _MOST_STEPS)))
        # The last stop, for work on huge numbers that z3 does not count.
        solver.set("timeout", int(min(1000 * max(seconds, current_limits().seconds / 4), _MOST_STEPS)))
        # Z3 would take Ctrl-C for itself, and only give up on this one question.
        solver.set("ctrl_c", False)
        solver.add(*formulas, *translate.declarations, *extra)
        answer = solver.check()
        # The count is the context's, so it includes the earlier solvers.
        before, taken = taken, solver.statistics().get_key_value("rlimit count")
        if budget is not None:
            budget.seconds -= (taken - before + _STEPS_TO_SET_UP) / _STEPS_IN_A_SECOND
        return solver.model() if answer == z3.sat else answer == z3.unsat

    def witness_of(model: Any) -> Witness | NoWitness:
        found = {name: model.eval(variable, model_completion=True).as_long() for name, variable in variables.items()}
        values = Substitution({**start, **found})
        # Floats are left open in the translation, so a model may still miss a condition on them.
        return (
            {**start, **found} if all(satisfies(values, condition) for condition in conditions) else NoWitness.UNKNOWN
        )

    unlimited = model_within([], 0.5)
    if unlimited is True:
        return NoWitness.IMPOSSIBLE
    for floor in (2, None):
        for ceiling in _CEILINGS:
            box = [variable <= max(ceiling, 2 * movable[name].low) for name, variable in variables.items()]
            box += [variable >= min(floor, movable[name].high) for name, variable in variables.items() if floor]
            if not isinstance(model := model_within(box, 0.4), bool):
                return witness_of(model)
    return NoWitness.UNKNOWN if unlimited is False else witness_of(unlimited)


class _Translation:
    def __init__(self, movable: Mapping[str, Symbol], fixed: Witness) -> None:
        # A context of its own, since z3's default one is not safe across threads.
        self.context = z3.Context()
        self.variables: dict[str, Any] = {}
        self.declarations: list[Any] = []
        self._movable, self._fixed = movable, fixed
        self._done: dict[Term, Any] = {}

    def __call__(self, term: Any) -> Any:
        if not isinstance(term, Term):
            return (z3.BoolVal if isinstance(term, bool) else z3.IntVal)(term, self.context)
        if term not in self._done:
            self._done[term] = self._translate(term)
        return self._done[term]

    def _variable(self, name: str) -> Any:
        if name not in self._movable:
            return self(int(self._fixed[name]))
        if name not in self.variables:
            declared = self._movable[name]
            variable = self.variables[name] = z3.Int(name, self.context)
            self._enclose(variable, declared.low, declared.high)
            if declared.multiple > 1:
                self.declarations.append(variable % declared.multiple == 0)
        return self.variables[name]

    def _enclose(self, variable: Any, low: float, high: float) -> None:
        if low != -math.inf:
            self.declarations.append(variable >= low)
        if high != math.inf:
            self.declarations.append(variable <= high)

    def _translate(self, term: Term) -> Any:
        if isinstance(term, Symbol):
            return self._variable(term.name)
        if isinstance(term, Expr):
            parts = [reduce(operator.mul, map(self, monomial), self(factor)) for monomial, factor in term.terms]
            return z3.Sum(parts)
        if isinstance(term, Cond):
            return self._condition(term)
        assert isinstance(term, Atom)
        if term.kind in ROUNDINGS:
            return self._rounded(term)
        args = [self(arg) for arg in term.args]
        if term.kind in ("floordiv", "mod"):
            top, bottom = args
            # z3 rounds towards minus infinity only for a positive divisor.
            is_positive = bounds(term.args[1])[0] >= 0
            quotient = top / bottom if is_positive else z3.If(bottom > 0, top / bottom, -top / -bottom)
            if term.kind == "floordiv":
                return quotient
            return top % bottom if is_positive else top - bottom * quotient
        if term.kind == "where":
            return z3.If(*args)
        wins = operator.le if term.kind == "min" else operator.ge
        cases = [*args, self(1)] if term.kind == "extent" else args
        return reduce(lambda left, right: z3.If(wins(left, right), left, right), cases)

    def _rounded(self, atom: Atom) -> Any:
        """A rounded float, as in `int(n ** 0.5)`, with as much as integers can say about it. The rest is left open."""
        result, (value,) = z3.FreshInt(ctx=self.context), atom.args
        self._enclose(result, *atom_bounds(atom))
        rounds_down = atom.kind == "floor" or (atom.kind == "trunc" and value.is_nonnegative())
        if (ratio := as_ratio(value)) is not None:
            top, bottom = map(self, ratio)
            # How far the result lies above the ratio, in units of 1 / bottom.
            excess = result * bottom - top
            if atom.kind == "round":
                is_tie = z3.Abs(2 * excess) == bottom
                self.declarations.append(z3.Or(z3.Abs(2 * excess) < bottom, z3.And(is_tie, result % 2 == 0)))
            else:
                self.declarations += [z3.Abs(excess) < bottom, z3.If(top >= 0, excess <= 0, excess >= 0)]
        elif (square := radicand(value)) is not None and rounds_down:
            self.declarations += [result * result <= self(square), self(square) < (result + 1) * (result + 1)]
        elif (square := radicand(value)) is not None and atom.kind == "ceil":
            below = result - 1
            self.declarations += [result * result >= self(square), z3.Or(result == 0, below * below < self(square))]
        elif multiples := divided_by(atom):
            # That it is the greatest of the divisors is left open.
            self.declarations += [self(size) == result * (self(size) / result) for size in multiples]
            self.declarations += [z3.And(self(size) % result == 0, result <= self(size)) for size in multiples]
        elif (exponent := exponent_of_two(atom)) is not None:
            self._declare_power(result, self(exponent))
        elif (near := near_ratio(value)) is not None:
            # The float may have been rounded to the next integer, from either side.
            least, most, bottom = map(self, near)
            below, above = {"ceil": (2, 0), "round": (1, 1)}.get(atom.kind, (0, 2))
            ends = (2 * result - below) * bottom <= 2 * most, 2 * least <= (2 * result + above) * bottom
            self.declarations.append(z3.Or(bottom == 0, z3.And(*ends)))
        else:
            self._declare_steps(result, atom)
        return result

    def _declare_power(self, power: Any, exponent: Any) -> None:
        self.declarations += [(exponent >= bits) == (power >= 1 << bits) for bits in range(_MOST_BITS)]
        self.declarations += [z3.Implies(exponent <= bits, power <= 1 << bits) for bits in range(_MOST_BITS)]

    def _declare_steps(self, result: Any, atom: Atom) -> None:
        """Tabulate a rounded logarithm. The table ends, so its sizes are kept to those that a machine may hold."""
        if (found := steps_of(atom, 1 << _MOST_BITS)) is None:
            return
        size, steps = self(found[0]), found[1]
        table = [(size >= start) == (result >= value) for start, value in steps]
        table += [z3.Implies(size < start, result <= value) for (_, value), (start, _) in pairwise(steps)]
        self.declarations.append(z3.Implies(size >= 1, z3.And(*table)))
        free = [symbol for symbol in atom.symbols if not symbol.from_data and symbol.name in self._movable]
        for symbol in sorted(free, key=operator.attrgetter("name")):
            self.declarations.append(self(symbol) <= max(_LARGEST_SIZE, 2 * self._movable[symbol.name].low))

    def _condition(self, condition: Cond) -> Any:
        kind, args = condition.kind, condition.args
        if kind in _RELATIONS:
            return _RELATIONS[kind](self(args[0]), 0)
        if kind.startswith("real_"):
            return z3.FreshBool(ctx=self.context)
        return {"and": z3.And, "or": z3.Or, "not": z3.Not}[kind](*map(self, args))
