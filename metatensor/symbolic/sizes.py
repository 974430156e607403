"""Symbolic sizes: polynomials with integer coefficients over atoms, always in normal form."""

from __future__ import annotations

import builtins
import math
import operator
from collections.abc import Hashable, Iterable
from contextlib import suppress
from functools import lru_cache
from typing import TYPE_CHECKING, Any, overload

from .errors import SpecError
from .limits import require_short
from .term import MEMO_SIZE, Atom, Bound, Symbol, Term, intern, interned, symbol

if TYPE_CHECKING:
    from .conditions import Truth
    from .reals import Real

Monomial = tuple[Atom, ...]
Terms = tuple[tuple[Monomial, int], ...]


class Expr(Term):
    """An integer that depends on named sizes. It computes and compares like an `int`."""

    __slots__ = ("range", "terms")

    terms: Terms
    range: tuple[Bound, Bound] | None

    __hash__ = object.__hash__

    @overload
    def __add__(self, other: Size) -> Size: ...
    @overload
    def __add__(self, other: float) -> Any: ...
    def __add__(self, other: Any) -> Any:
        size = _as_size(other)
        return reals.binary("add", self, other) if size is None else add(self, size)

    @overload
    def __mul__(self, other: Size) -> Size: ...
    @overload
    def __mul__(self, other: float) -> Any: ...
    def __mul__(self, other: Any) -> Any:
        size = _as_size(other)
        return reals.binary("mul", self, other) if size is None else multiply(self, size)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return multiply(self, -1)

    def __pos__(self) -> Size:
        return self

    def __abs__(self) -> Size:
        return division.maximum(self, -self)

    def __sub__(self, other: Size) -> Size:
        size = _as_size(other)
        return reals.binary("sub", self, other) if size is None else add(self, -size)  # type: ignore[return-value]

    def __rsub__(self, other: Size) -> Size:
        size = _as_size(other)
        return reals.binary("sub", other, self) if size is None else add(-self, size)  # type: ignore[return-value]

    def __floordiv__(self, other: Size) -> Size:
        size = _as_size(other)
        return NotImplemented if size is None else division.floordiv(self, _divisor(size))

    def __rfloordiv__(self, other: Size) -> Size:
        size = _as_size(other)
        return NotImplemented if size is None else division.floordiv(size, _divisor(self))

    def __mod__(self, other: Size) -> Size:
        size = _as_size(other)
        return NotImplemented if size is None else division.mod(self, _divisor(size))

    def __rmod__(self, other: Size) -> Size:
        size = _as_size(other)
        return NotImplemented if size is None else division.mod(size, _divisor(self))

    def __divmod__(self, other: Size) -> tuple[Size, Size]:
        return self // other, self % other

    def __truediv__(self, other: Size | float | Real) -> Real:
        return reals.binary("div", self, other)

    def __rtruediv__(self, other: Size | float | Real) -> Real:
        return reals.binary("div", other, self)

    def __pow__(self, other: Size | float) -> Any:
        if isinstance(other, int) and other >= 0:
            return product([self] * other)
        return reals.binary("pow", self, other)

    def __rpow__(self, other: Size | float) -> Any:
        if isinstance(other, int) and self >= 0:
            return math_functions.power(other, self)
        return reals.binary("pow", other, self)

    def __lshift__(self, other: Size) -> Size:
        return NotImplemented if (size := _as_size(other)) is None else math_functions.shifted(self, size, left=True)

    def __rlshift__(self, other: Size) -> Size:
        return NotImplemented if (size := _as_size(other)) is None else math_functions.shifted(size, self, left=True)

    def __rshift__(self, other: Size) -> Size:
        return NotImplemented if (size := _as_size(other)) is None else math_functions.shifted(self, size, left=False)

    def __and__(self, other: Size) -> Size:
        return NotImplemented if (size := _as_size(other)) is None else math_functions.bitwise("and", self, size)

    __rand__ = __and__

    def __invert__(self) -> Size:
        return -1 - self

    def bit_length(self) -> Size:
        """As `int.bit_length`."""
        return math_functions.bit_length(self)

    def __eq__(self, other: object) -> Truth:  # type: ignore[override]
        return True if other is self else _compare("eq", self, other)

    def __ne__(self, other: object) -> Truth:  # type: ignore[override]
        return _compare("ne", self, other)

    def __ge__(self, other: Size | float) -> Truth:
        return _compare("ge", self, other)

    def __gt__(self, other: Size | float) -> Truth:
        return _compare("gt", self, other)

    def __le__(self, other: Size | float) -> Truth:
        return _compare("le", self, other)

    def __lt__(self, other: Size | float) -> Truth:
        return _compare("lt", self, other)

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __index__(self) -> int:
        return int(scope.current().pin(self))

    __int__ = __index__

    def __float__(self) -> float:
        return float(int(self))

    def __floor__(self) -> Size:
        return self

    __ceil__ = __trunc__ = __floor__

    def __round__(self, digits: None = None) -> Size:
        return self


Size = int | Expr
"""A size, stride or offset: a plain `int`, or an `Expr` if it depends on named sizes."""


class Dim(Expr):
    """A named size: any integer from `min` to `max` that is a multiple of `multiple_of`.

    One name is one size. Where two declarations of a name meet, both hold. A trace follows `example`
    through branches.
    """

    __slots__ = ()

    def __new__(
        cls, name: str, min: int = 1, max: int | None = None, multiple_of: int = 1, example: int | None = None
    ) -> Dim:
        if not isinstance(name, str) or not name.isidentifier():
            raise SpecError(f"a size's name is a word such as 'batch', not {name!r}")
        for label, number in ("min", min), ("max", max), ("multiple_of", multiple_of), ("example", example):
            if number is not None and not isinstance(_as_size(number), int):
                raise SpecError(f"{label} of {name} must be an integer, not {number!r}")
        if min < 0 or multiple_of < 1:
            raise SpecError(f"{name} needs min >= 0 and multiple_of >= 1")
        high = math.inf if max is None else int(max)
        declared = declare(name, int(min), high, int(multiple_of), None if example is None else int(example))
        if example is not None and not admits(declared, example):
            raise SpecError(f"the example {example} lies outside what is declared for {name}")
        made = of_atom(declared)
        assert isinstance(made, Dim)
        return made

    @property
    def symbol(self) -> Symbol:
        """The unknown behind this size, which holds its declared range, multiple and example."""
        (only,) = self.symbols
        return only

    @property
    def name(self) -> str:
        """The name by which results, messages and saved programs refer to this size."""
        return self.symbol.name


def dims(names: str) -> Any:
    """A `Dim` for each name in a string such as "batch seq": a tuple, or the `Dim` itself for one name."""
    made = tuple(Dim(name) for name in names.replace(",", " ").split())
    if not made:
        raise SpecError("dims needs at least one name, as in dims('batch seq')")
    return made[0] if len(made) == 1 else made


def declare(
    name: str,
    low: Bound,
    high: Bound,
    multiple: int = 1,
    example: int | None = None,
    from_data: bool = False,
    origin: Hashable | None = None,
) -> Symbol:
    """A symbol whose range ends on multiples."""
    low = low + -low % multiple if isinstance(low, int) else low
    high = high - high % multiple if isinstance(high, int) else high
    if low > high:
        raise SpecError(f"no integer meets what is declared for {name}")
    return symbol(name, low, high, multiple, example, from_data, origin)


def admits(declared: Symbol, value: int) -> bool:
    """Whether a value lies in a symbol's range and is a multiple as declared."""
    return declared.low <= value <= declared.high and value % declared.multiple == 0


def merge_symbols(symbols: Iterable[Symbol]) -> dict[str, Symbol]:
    """One symbol for each name, with everything that was declared under that name."""
    merged: dict[str, Symbol] = {}
    for new in symbols:
        old = merged.setdefault(new.name, new)
        if old is not new:
            examples = [example for example in (old.example, new.example) if example is not None]
            merged[new.name] = declare(
                new.name,
                max(old.low, new.low),
                min(old.high, new.high),
                math.lcm(old.multiple, new.multiple),
                min(examples, default=None),
                old.from_data,
                new.origin if old.origin is None else old.origin,
            )
    return merged


def _as_size(value: object) -> Size | None:
    if type(value) is int or isinstance(value, Expr):
        return value
    if isinstance(value, int) or getattr(getattr(value, "dtype", None), "kind", None) in ("i", "u"):
        return None if getattr(value, "ndim", 0) else operator.index(value)  # type: ignore[arg-type]
    return None


def _divisor(size: Size) -> Size:
    if not scope.current().require(size != 0, "division by zero"):
        raise ZeroDivisionError("integer division or modulo by zero")
    return size


def _compare(kind: str, left: Expr, right: object) -> Truth:
    size = _as_size(right)
    if size is None and from_sympy.is_sympy(right):
        with suppress(SpecError):
            size = from_sympy.size_from_sympy(right)
    if size is None:
        return reals.compare(kind, left, right)
    return conditions.compare(kind, left, size)


def terms_of(size: Size) -> Terms:
    """A size as (monomial, coefficient) pairs, from the highest degree down. A constant's monomial is empty."""
    if isinstance(size, Expr):
        return size.terms
    return (((), size),) if size else ()


def split_constant(size: Size) -> tuple[Terms, int]:
    """The terms that hold atoms, and the constant term."""
    terms = terms_of(size)
    return (terms[:-1], terms[-1][1]) if terms and not terms[-1][0] else (terms, 0)


def atoms_of(size: Size) -> list[Atom]:
    """The distinct factors of a size's terms, without looking into compound ones."""
    return list(dict.fromkeys(atom for monomial, _ in terms_of(size) for atom in monomial))


def as_atom(size: Size) -> Atom | None:
    """The atom that `size` consists of, if it is nothing more."""
    terms = terms_of(size)
    if len(terms) != 1:
        return None
    monomial, coefficient = terms[0]
    return monomial[0] if coefficient == 1 and len(monomial) == 1 else None


def of_atom(atom: Atom) -> Size:
    """The size that consists of one atom. For a symbol, that is its `Dim`."""
    return polynomial([((atom,), 1)])


_atom_order = operator.attrgetter("order")


def _term_order(term: tuple[Monomial, int]) -> tuple[int, list[tuple[int, str, int]]]:
    return -len(term[0]), [atom.order for atom in term[0]]


def polynomial(terms: Iterable[tuple[Monomial, int]]) -> Size:
    """The sum of terms whose monomials are sorted. A constant collapses to an `int`."""
    summed: dict[Monomial, int] = {}
    for monomial, coefficient in terms:
        summed[monomial] = summed.get(monomial, 0) + coefficient
    nonzero = [term for term in summed.items() if term[1]]
    kept = tuple(sorted(nonzero, key=_term_order) if len(nonzero) > 1 else nonzero)
    if not kept:
        return 0
    leading, coefficient = kept[0]
    if not leading:
        return coefficient
    if (existing := interned.get(kept)) is not None:
        return existing  # type: ignore[no-any-return]
    symbols = frozenset().union(*[atom.symbols for monomial, _ in kept for atom in monomial])
    if len({unknown.name for unknown in symbols}) < len(symbols):
        return _merged(kept, symbols)
    return intern(kept, lambda: _build(kept, symbols))


def _merged(terms: Terms, symbols: frozenset[Symbol]) -> Size:
    merged = {name: of_atom(unknown) for name, unknown in merge_symbols(symbols).items()}
    rewrite = substitution.Substitution(merged)
    return total(factor * product(rewrite(atom) for atom in monomial) for monomial, factor in terms)


def _build(terms: Terms, symbols: frozenset[Symbol]) -> Expr:
    if (weight := sum(len(monomial) for monomial, _ in terms)) > 64:
        require_short(weight)
    (first, coefficient), *others = terms
    is_named = not others and coefficient == 1 and len(first) == 1 and isinstance(first[0], Symbol)
    made: Expr = object.__new__(Dim if is_named else Expr)
    made.kind, made.args, made.terms, made.range = "polynomial", (), terms, None
    made.symbols = symbols
    made.depth = builtins.max(atom.depth for monomial, _ in terms for atom in monomial)
    if made.depth > 32:
        require_short(weight, made.depth)
    made.digest = hash(tuple((factor, *[atom.digest for atom in monomial]) for monomial, factor in terms))
    return made


@lru_cache(MEMO_SIZE)
def add(left: Size, right: Size) -> Size:
    return division.without_needless_remainders(polynomial(terms_of(left) + terms_of(right)))


@lru_cache(MEMO_SIZE)
def multiply(left: Size, right: Size) -> Size:
    if (count := len(terms_of(left)) * len(terms_of(right))) > 64:
        require_short(count)
    return polynomial(
        (tuple(sorted(first + second, key=_atom_order)) if first and second else first or second, a * b)
        for first, a in terms_of(left)
        for second, b in terms_of(right)
    )


def total(sizes: Iterable[Size]) -> Size:
    """The sum of the sizes. Unlike `sum`, it normalises once, so it stays fast for thousands of them."""
    return division.without_needless_remainders(polynomial(term for size in sizes for term in terms_of(size)))


def product(sizes: Iterable[Size]) -> Size:
    """The product of the sizes, which is 1 if there are none."""
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


# These modules build on `Expr`, and its operators call them.
from . import conditions, division, from_sympy, math_functions, reals, scope, substitution  # noqa: E402
