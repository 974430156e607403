"""Who answers when a condition on sizes is neither always true nor always false."""

from __future__ import annotations

import math
from contextvars import ContextVar
from itertools import count
from types import FrameType
from typing import TYPE_CHECKING, Any

from .errors import UndecidedError
from .term import Bound, symbol

if TYPE_CHECKING:
    from .conditions import Truth
    from .sizes import Size
    from .term import Symbol, Term

_ADVICE = "inside mt.trace or mt.check the choice is recorded"


class Decider:
    """The answers outside a trace, where no choice can be recorded.

    A requirement passes unless it fails for every size, since the result is right wherever the operator
    works. A branch has no such answer, so it raises.
    """

    records = False
    _serial = count()

    def __init__(self) -> None:
        # Front ends keep answers here that hold as long as this decider's assumptions do.
        self.memo: dict[Any, Any] = {}

    @property
    def rewrites_sizes(self) -> bool:
        """Whether `simplify` can change anything."""
        return False

    def decide(self, condition: Truth) -> bool | None:
        """The condition's value if what is assumed so far settles it."""
        return condition if isinstance(condition, bool) else None

    def simplify(self, term: Any) -> Any:
        """`term` under what is assumed so far."""
        return term

    def as_computed(self, term: Any) -> Any:
        """`term` for a message, with numbers in place of the symbols whose values were computed."""
        return term

    def require(self, condition: Truth, reason: str) -> bool:
        """Assume a condition without which the program fails. False if it cannot hold."""
        return condition is not False

    def branch(self, condition: Truth, prefer: bool | None = None) -> bool:
        """Take one side of a condition on which the program's path depends."""
        if isinstance(condition, bool):
            return condition
        raise UndecidedError(f"`{condition}` holds for some sizes and not for others; {_ADVICE}")

    def choose(self, condition: Truth, default: bool) -> bool:
        """Settle a condition that only strides and copies depend on. The default is right for every size."""
        known = self.decide(condition)
        return default if known is None else known

    def pin(self, term: Term) -> int | float:
        """Turn a symbolic number into a Python one."""
        raise UndecidedError(f"`{term}` is symbolic and has no single value; {_ADVICE}")

    def reveal(self, term: Term, caller: FrameType) -> int | float | None:
        """The number to use where `caller` hashes a term or turns it into text. None leaves it a formula."""
        return None

    def new_symbol(self, low: Size | None, high: Size | None) -> Symbol:
        """A symbol that tensor values decide."""
        return symbol(f"_u{next(self._serial)}", *numeric_range(low, high), from_data=True)


def numeric_range(low: Size | None, high: Size | None) -> tuple[Bound, Bound]:
    """Plain numbers that enclose a range whose ends may be symbolic, or None if they are open."""
    from .bounds import bounds

    return -math.inf if low is None else bounds(low)[0], math.inf if high is None else bounds(high)[1]


OUTSIDE = Decider()
active: ContextVar[Decider] = ContextVar("metatensor_decider", default=OUTSIDE)
current = active.get
