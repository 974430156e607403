"""What follows from the conditions that a trace has assumed."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Any

from .bounds import Range, bounds, linear_in
from .conditions import Cond, Truth, all_of, any_of, negate
from .division import ceildiv
from .errors import SpecError
from .sizes import Dim, Size, as_atom, atoms_of, declare, of_atom, polynomial, split_constant, terms_of
from .substitution import Substitution, symbols_of
from .term import MEMO_SIZE, Atom, Bound, Symbol, Term


class Facts:
    """Cheap deduction: it narrows symbols' ranges and replaces symbols that equal something else."""

    def __init__(self, rounds_up: bool = False) -> None:
        """With `rounds_up`, `x // c` becomes `ceildiv(x, c) - 1` once `x % c` is known not to be 0.

        Code that pads only if it must then gives formulas that are right for the other sizes too.
        """
        self._rounds_up = rounds_up
        # What some compound atoms equal.
        self._atoms: dict[Term, Size] = {}
        self._truths: dict[Cond, bool] = {}
        self._open: set[Cond] = set()
        self._ranges: dict[Size, Range] = {}
        self._narrowed: dict[str, Size] = {}
        self._declared: dict[str, Size] = {}
        self._refresh()

    @property
    def rewrites_sizes(self) -> bool:
        return bool(self._narrowed or self._atoms)

    def _refresh(self) -> None:
        self._narrow, self._widen = Substitution(self._narrowed), Substitution(self._declared)
        self._rewrite_atoms = Substitution({}, self._atoms)

    def narrowed(self, declared: Symbol) -> Size:
        """The symbol with all that is known of its range, or what it equals."""
        return self._narrowed.get(declared.name, of_atom(declared))

    def simplify(self, term: Any) -> Any:
        """An equal term, as far as the facts go, in the symbols as they were declared."""
        if not isinstance(term, Term):
            return term
        if self._narrowed:
            term = self._widen(self._narrow(term))
        return self._rewrite_atoms(term) if self._atoms else term

    def decide(self, condition: Truth) -> bool | None:
        """The condition's value if the facts settle it, else None."""
        if isinstance(condition, bool):
            return condition
        known = self._truths.get(condition)
        if known is None and condition not in self._open:
            reduced = self.reduce(condition)
            if isinstance(reduced, bool):
                known = self._truths[condition] = reduced
            else:
                self._open.add(condition)
        return known

    def reduce(self, condition: Truth) -> Truth:
        """What is left of a condition once the facts are taken for granted."""
        if isinstance(condition, Cond) and condition in self._truths:
            return self._truths[condition]
        return self._look_up(self.simplify(condition))

    def _look_up(self, condition: Truth) -> Truth:
        if isinstance(condition, bool):
            return condition
        if condition in self._truths:
            return self._truths[condition]
        if condition.kind in ("and", "or"):
            return (all_of if condition.kind == "and" else any_of)(map(self._look_up, condition.args))
        if condition.kind not in ("eq", "ne", "ge"):
            return condition
        if not self._ranges:
            return condition
        body, sign, constant = _body(condition.args[0])
        if body not in self._ranges:
            return condition
        low, high = sorted(sign * end + constant for end in self._ranges[body])
        if condition.kind == "ge":
            if low >= 0:
                return True
            return False if high < 0 else condition
        if low > 0 or high < 0 or low == high:
            is_zero = low == high == 0
            return is_zero if condition.kind == "eq" else not is_zero
        return condition

    def add(self, condition: Truth) -> None:
        """Take a condition for granted from now on."""
        if isinstance(condition, bool):
            return
        self._open.clear()
        reduced = self.reduce(condition)
        for form in (condition, reduced):
            if isinstance(form, Cond):
                self._truths[form] = True
                if isinstance(opposite := negate(form), Cond):
                    self._truths[opposite] = False
        if isinstance(reduced, Cond) and reduced.kind == "and":
            for part in reduced.args:
                self._truths.pop(part, None)
                self.add(part)
        elif isinstance(reduced, Cond) and reduced.kind in ("eq", "ne", "ge"):
            self._learn(reduced.kind, reduced.args[0])

    def _learn(self, kind: str, size: Size) -> None:
        if kind == "eq" and self._solve(size):
            return
        body, sign, constant = _body(size)
        low, high = self._ranges.get(body) or bounds(body)
        edge = -constant * sign
        if kind == "ne":
            if low == edge:
                low += 1
            if high == edge:
                high -= 1
        else:
            if kind == "eq" or sign > 0:
                low = max(low, edge)
            if kind == "eq" or sign < 0:
                high = min(high, edge)
        self._ranges[body] = low, high
        self._narrow_atom(body, low, high)
        if kind == "eq" and not self._rounds_up and len(atoms := atoms_of(size)) == 2:
            self._learn_multiple(size, atoms)

    def _learn_multiple(self, size: Size, atoms: list[Atom]) -> None:
        """`x == 8*(x // 8)` says that `x % 8 == 0`. A skip connection's factor of 2 reads better as it is."""
        for dividend in map(of_atom, atoms):
            for window in [abs(factor) for monomial, factor in terms_of(size) if monomial and abs(factor) > 2]:
                multiple = window * (dividend // window)
                if size is dividend - multiple or size is multiple - dividend:
                    self._rewrite_atom(dividend, multiple)

    def _narrow_atom(self, body: Size, low: Bound, high: Bound) -> None:
        atom = as_atom(body)
        if isinstance(atom, Symbol):
            self._restrict(atom, low, high, 1)
        elif atom is not None and atom.kind in ("floordiv", "mod") and isinstance(bottom := atom.args[1], int):
            top, sign, constant = _body(atom.args[0])
            if isinstance(top, Dim) and atom.kind == "mod" and low == high == constant == 0:
                self._restrict(top.symbol, -math.inf, math.inf, bottom)
            elif atom.kind == "floordiv" and sign > 0:
                self._narrow_atom(top, low * bottom - constant, high * bottom + bottom - 1 - constant)
            elif atom.kind == "mod" and low >= 1 and self._rounds_up:
                dividend = sign * atom.args[0]
                self._rewrite_atom(dividend // bottom, ceildiv(dividend, bottom) - 1)
            elif atom.kind == "mod" and high == 0 and not self._rounds_up:
                # As for a symbol that is a multiple, so that windows of a downsampled side divide it exactly.
                dividend = sign * atom.args[0]
                self._rewrite_atom(dividend, bottom * (dividend // bottom))

    def _rewrite_atom(self, size: Size, equal: Size) -> None:
        """Put `equal` in place of a size from now on, if that is a quotient plus a number and `equal` has merged it."""
        terms, constant = split_constant(size)
        atom = as_atom(polynomial(terms))
        if atom is not None and atom.kind == "floordiv" and getattr(equal, "depth", 0) <= atom.depth:
            rewrite = Substitution({}, {atom: equal - constant})
            self._atoms = {old: rewrite(new) for old, new in self._atoms.items()} | {atom: equal - constant}
            self._refresh()

    def _restrict(self, declared: Symbol, low: Bound, high: Bound, multiple: int) -> None:
        now = self.narrowed(declared)
        if not isinstance(now, Dim) or now.name != declared.name:
            return
        old = now.symbol
        low, high, multiple = max(low, old.low), min(high, old.high), math.lcm(multiple, old.multiple)
        try:
            narrower = declare(old.name, low, high, multiple, old.example, old.from_data, old.origin)
        except SpecError:
            return
        if narrower is not old:
            self._replace(declared, int(narrower.low) if narrower.low == narrower.high else of_atom(narrower))

    def _solve(self, size: Size) -> bool:
        """Replace a symbol that `size == 0` determines. Input sizes never come to depend on values."""
        named = [atom for atom in atoms_of(size) if isinstance(atom, Symbol)]
        reads_data = any(unknown.from_data for unknown in symbols_of(size))
        for unknown in sorted(named, key=lambda each: each.name, reverse=True):
            parts = linear_in(size, unknown)
            if parts is None:
                continue
            slope, rest = parts
            if not isinstance(slope, int) or abs(slope) != 1:
                continue
            value = -slope * rest
            if unknown.from_data != reads_data or any(s.name == unknown.name for s in symbols_of(value)):
                continue
            now = self._narrow(of_atom(unknown))
            # A subtraction in place of a name reads badly and loses the name's lower bound.
            if bounds(value)[0] < min(unknown.low, 1):
                continue
            self._replace(unknown, self._narrow(value))
            if isinstance(now, Dim) and isinstance(value, Dim):
                self._restrict(value.symbol, now.symbol.low, now.symbol.high, now.symbol.multiple)
            return True
        return False

    def _replace(self, declared: Symbol, value: Size) -> None:
        self._declared.setdefault(declared.name, of_atom(declared))
        rewrite = Substitution({declared.name: value})
        self._narrowed = {name: rewrite(size) for name, size in self._narrowed.items()}
        self._narrowed[declared.name] = value
        self._refresh()


@lru_cache(MEMO_SIZE)
def _body(size: Size) -> tuple[Size, int, int]:
    """`size` as `sign * body + constant`, where the body's first coefficient is positive."""
    terms, constant = split_constant(size)
    sign = 1 if not terms or terms[0][1] > 0 else -1
    return sign * polynomial(terms), sign, constant
