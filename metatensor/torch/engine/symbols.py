"""Our symbolic numbers inside `torch.SymInt`, `SymFloat` and `SymBool`, with no `ShapeEnv` behind them.

These types take any object with the methods of PyTorch's `SymNode`, whose C++ side is declared in its header
`python_symnode.h`. Sizes also turn into floats, as in `seq ** -0.5`, so a node has the operations of both.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import lru_cache
from itertools import repeat
from typing import Any, TypeVar

import torch

from ...core.checks import require
from ...core.tape import next_serial
from ...runtime.errors import NeedsNumbersError
from ...runtime.spared_branches import spared_branches
from ...symbolic import Assumptions, Cond, Expr, Real, Term, all_of, any_of, maximum, minimum, negate, reals, where
from ...symbolic.math_functions import bitwise, shifted
from ...symbolic.scope import current
from ...symbolic.term import MEMO_SIZE
from ...torch_private import ShapeEnvBase, SymNodeBase, is_python_operator

T = TypeVar("T")
TorchNumber = int | float | torch.SymInt | torch.SymFloat | torch.SymBool

# Special cases that the running composite operator was told to pass over, and the serial number at the time.
# If it then insists on something, that may follow only from having passed them over.
_passed_over: ContextVar[tuple[int, tuple[Any, ...]]] = ContextVar("metatensor_passed_over", default=(-2, ()))


def _special_cases(*more: Any) -> tuple[Any, ...]:
    """Those since the last dispatched call, which is when the serial number last skipped."""
    (then, cases), now = _passed_over.get(), next_serial()
    cases = (*cases[-8:], *more) if now == then + 1 else more
    _passed_over.set((now, cases))
    return cases


class _Environment(ShapeEnvBase):
    """The little that PyTorch's Python helpers ask of a node's `shape_env`."""

    def evaluate_sym_node(
        self, node: TermNode, size_oblivious: bool = False, fallback_value: bool | None = None
    ) -> bool:
        return node.bool_() if fallback_value is None else node.guard_or(fallback_value)


@lru_cache(MEMO_SIZE, typed=True)
def node_of(term: Term | float) -> TermNode:
    """The one node of a term or a plain number."""
    return TermNode(term)


def _returning(answer: T) -> Callable[[], T]:
    """Make a builtin function that always returns `answer`."""
    return repeat(answer).__next__


def _of_float(function: str) -> Callable[[TermNode], TermNode]:
    """Make the method that applies a function of `math` to a node."""
    return lambda node: node_of(reals.apply(function, node.term))


class TermNode(SymNodeBase):
    """One of our terms as a `SymNode` of PyTorch's. There is one node for each term, so operations are memoised."""

    __slots__ = ("clone", "is_bool", "is_int", "kind", "maybe_as_int", "term")
    shape_env = _Environment()
    hint = fx_node = None

    def __init__(self, term: Any) -> None:
        self.term = term
        self.kind: type = float
        if isinstance(term, bool | Cond):
            self.kind = bool
        elif isinstance(term, int | Expr):
            self.kind = int
        # C++ asks these some twenty times for each operator. Their answers are fixed, and need no Python frame.
        self.is_int = _returning(self.kind is int)
        self.is_bool = _returning(self.kind is bool)
        self.maybe_as_int = _returning(term if type(term) is int else None)
        self.clone = _returning(self)

    def __reduce__(self) -> tuple[object, ...]:
        return node_of, (self.term,)

    def __deepcopy__(self, memo: object) -> TermNode:
        return self

    @property
    def expr(self) -> Any:
        from ...symbolic.export import to_sympy

        return to_sympy(self.term)

    @property
    def constant(self) -> Any:
        return None if isinstance(self.term, Term) else self.term

    def is_float(self) -> bool:
        return self.kind is float

    def is_nested_int(self) -> bool:
        return False

    def is_constant(self) -> bool:
        return not isinstance(self.term, Term)

    def is_symbolic(self) -> bool:
        return isinstance(self.term, Term)

    def has_hint(self) -> bool:
        # Given hints, PyTorch's C++ branches on sizes where it would otherwise take the general side.
        return False

    def constant_int(self) -> int:
        return int(self.term)

    wrap_int = wrap_float = wrap_bool = staticmethod(node_of)

    def __repr__(self) -> Any:
        return repr(self.term)

    def int_(self, file: object = "", line: int = 0) -> int:
        return int(self.term)

    def guard_float(self, file: object = "", line: int = 0) -> float:
        return float(self.term)

    def bool_(self, file: object = "", line: int = 0) -> bool:
        return bool(self.term)

    guard_int = int_
    guard_bool = guard_size_oblivious = bool_

    def statically_known_true(self, file: object = "", line: int = 0) -> bool:
        return current().decide(self.term) is True

    def guard_or_false(self, file: object = "", line: int = 0) -> bool:
        return self.guard_or(False)

    def guard_or_true(self, file: object = "", line: int = 0) -> bool:
        return self.guard_or(True)

    def guard_or(self, default: bool) -> bool:
        """The condition's value if it is settled, and otherwise `default`, as a choice of layout."""
        condition = self.term
        if condition is True or condition is False:
            return condition
        decider = current()
        if (known := decider.decide(condition)) is not None:
            return known
        if condition in spared_branches(decider):
            # Autograd asks whether the source of a copy was stretched.
            return decider.branch(condition, prefer=default)
        _special_cases(negate(condition) if default else condition)
        return decider.choose(condition, default)

    def expect_true(self, file: object = "", line: int = 0) -> bool:
        condition = self.term
        if condition is True or (decider := current()).decide(condition) is True:
            return True
        cases = [each for each in _special_cases() if not any(one.from_data for one in each.symbols)]
        if not cases or not isinstance(decider, Assumptions):
            return decider.require(condition, f"PyTorch needs {condition}")
        if decider.branch(condition, prefer=True):
            return True
        for case in cases:
            if decider.branch(case, prefer=False):
                raise NeedsNumbersError({each.name: decider.witness[each.name] for each in case.symbols})
        return False

    @lru_cache(MEMO_SIZE)  # noqa: B019
    def add(self, other: TermNode) -> TermNode:
        return node_of(self.term + other.term)

    @lru_cache(MEMO_SIZE)  # noqa: B019
    def mul(self, other: TermNode) -> TermNode:
        return node_of(self.term * other.term)

    @lru_cache(MEMO_SIZE)  # noqa: B019
    def eq(self, other: TermNode) -> TermNode:
        if other.is_nested_int():
            # The size of a jagged tensor's ragged axis equals no number.
            return node_of(False)
        if self.kind is int and type(other.term) is int and other.term == sys.maxsize and self.is_symbolic():
            # PyTorch 2.6 asks whether an axis is as long as the open end of a slice.
            return node_of(False)
        if self.kind is bool:
            both = all_of([self.term, other.term])
            return node_of(any_of([both, negate(any_of([self.term, other.term]))]))
        return node_of(self.term == other.term)

    @lru_cache(MEMO_SIZE)  # noqa: B019
    def ne(self, other: TermNode) -> TermNode:
        return node_of(negate(self.eq(other).term))

    @lru_cache(MEMO_SIZE)  # noqa: B019
    def ge(self, other: TermNode) -> TermNode:
        # Indexing asks whether `x[:]` reaches to the end, and then spares a slice and its gradient's buffer.
        return node_of((type(self.term) is int and self.term >= sys.maxsize) or self.term >= other.term)

    @lru_cache(MEMO_SIZE)  # noqa: B019
    def gt(self, other: TermNode) -> TermNode:
        return node_of(self.term > other.term)

    def le(self, other: TermNode) -> TermNode:
        return other.ge(self)

    def lt(self, other: TermNode) -> TermNode:
        return other.gt(self)

    def sub(self, other: TermNode) -> TermNode:
        return node_of(self.term - other.term)

    def floordiv(self, other: TermNode) -> TermNode:
        return node_of(self.term // other.term)

    def truediv(self, other: TermNode) -> TermNode:
        """C++ calls this one, and may divide by zero."""
        return node_of(reals.apply("div", self.term, other.term))

    def float_truediv(self, other: TermNode) -> TermNode:
        return node_of(self.term / other.term)

    def mod(self, other: TermNode) -> TermNode:
        if self.kind is int and not is_python_operator(sys._getframe(1)):
            # Not Python's `%`, but C++, which fills in a -1 before it checks the other sizes. Eager refuses a 0 there.
            require(other.term != 0, "the -1 in a shape could be any size, since another size is 0")
        return node_of(self.term % other.term if self.kind is int else reals.apply("mod", self.term, other.term))

    def pow(self, other: TermNode) -> TermNode:
        return node_of(self.term**other.term)

    int_floordiv = floordiv
    int_truediv = float_truediv
    float_pow = pow_by_natural = pow

    def lshift(self, other: TermNode) -> TermNode:
        return node_of(shifted(self.term, other.term, left=True))

    def rshift(self, other: TermNode) -> TermNode:
        return node_of(shifted(self.term, other.term, left=False))

    def bitwise_and(self, other: TermNode) -> TermNode:
        return node_of(bitwise("and", self.term, other.term))

    def bitwise_or(self, other: TermNode) -> TermNode:
        return node_of(bitwise("or", self.term, other.term))

    def bitwise_xor(self, other: TermNode) -> TermNode:
        return node_of(bitwise("xor", self.term, other.term))

    def sym_min(self, other: TermNode) -> TermNode:
        return node_of(
            minimum(self.term, other.term) if self.kind is int else reals.apply("min", self.term, other.term)
        )

    def sym_max(self, other: TermNode) -> TermNode:
        return node_of(
            maximum(self.term, other.term) if self.kind is int else reals.apply("max", self.term, other.term)
        )

    def sym_sum(self, others: Sequence[TermNode]) -> TermNode:
        return node_of(sum(each.term for each in others))

    def sym_and(self, other: TermNode) -> TermNode:
        return node_of(all_of([self.term, other.term]))

    def sym_or(self, other: TermNode) -> TermNode:
        return node_of(any_of([self.term, other.term]))

    and_, or_ = sym_and, sym_or

    def sym_not(self) -> TermNode:
        return node_of(negate(self.term))

    def sym_ite(self, then: TermNode, otherwise: TermNode) -> TermNode:
        if then.kind is int:
            return node_of(where(self.term, then.term, otherwise.term))
        return then if self.term else otherwise

    def neg(self) -> TermNode:
        return node_of(-self.term)

    def pos(self) -> TermNode:
        return self

    def abs(self) -> TermNode:
        return node_of(abs(self.term))

    def floor(self) -> TermNode:
        return node_of(reals.rounded("floor", self.term))

    def ceil(self) -> TermNode:
        return node_of(reals.rounded("ceil", self.term))

    def trunc(self) -> TermNode:
        return node_of(reals.rounded("trunc", self.term))

    def round(self, digits: int | None = None) -> TermNode:
        return node_of(round(self.term, digits))

    def is_integer(self) -> TermNode:
        return node_of(self.term == reals.rounded("floor", self.term))

    def sym_float(self) -> TermNode:
        return node_of(reals.apply("float", where(self.term, 1, 0) if self.kind is bool else self.term))

    sym_sqrt, sym_log2 = map(_of_float, ("sqrt", "log2"))
    sym_sin, sym_cos, sym_tan = map(_of_float, ("sin", "cos", "tan"))
    sym_sinh, sym_cosh, sym_tanh = map(_of_float, ("sinh", "cosh", "tanh"))
    sym_asin, sym_acos, sym_atan = map(_of_float, ("asin", "acos", "atan"))

    str = __repr__


def to_torch(term: object) -> Any:
    """A number as PyTorch code should see it."""
    if isinstance(term, Expr):
        return torch.SymInt(node_of(term))
    if isinstance(term, Real):
        return torch.SymFloat(node_of(term))
    return torch.SymBool(node_of(term)) if isinstance(term, Cond) else term


SYMBOLIC_TYPES = (torch.SymInt, torch.SymFloat, torch.SymBool)


def term_of(number: object) -> Any:
    """The reverse of `to_torch`."""
    return number.node.term if isinstance(number, SYMBOLIC_TYPES) else number
