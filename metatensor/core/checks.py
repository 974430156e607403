"""How a rule asks about sizes. A plain `if` on a size is a branch, which `check` traces both ways."""

from __future__ import annotations

from contextvars import ContextVar
from dataclasses import dataclass, field

from ..runtime.errors import OperatorError, ShapeError
from ..symbolic import Size, Symbol, Truth, total
from ..symbolic.scope import current
from ..symbolic.sizes import of_atom
from .layout import Layout


@dataclass
class RuleEffects:
    """What a rule declares besides its result."""

    scratch: Size | None = None
    writes: bool = True
    binds: list[Symbol] = field(default_factory=list)


effects: ContextVar[RuleEffects] = ContextVar("metatensor_effects")


def require(condition: Truth, reason: str, *parts: object, error: type[OperatorError] = ShapeError) -> None:
    """Refuse the call where the condition fails. `reason` is a format string for `parts`."""
    if condition is True:
        return
    decider = current()
    if decider.decide(condition) is not True and not decider.require(condition, reason.format(*parts)):
        raise error(reason.format(*map(decider.as_computed, parts)))


def known(condition: Truth) -> bool:
    """Whether the condition surely holds. Nothing is recorded."""
    return condition if isinstance(condition, bool) else current().decide(condition) is True


def choose(condition: Truth, default: bool) -> bool:
    """Settle a condition that only strides, copies or scratch depend on. `default` is the general case."""
    return condition if isinstance(condition, bool) else current().choose(condition, default)


def branch(condition: Truth, prefer: bool) -> bool:
    """An `if` that says which side a single trace should follow where the sizes leave it the choice."""
    return condition if isinstance(condition, bool) else current().branch(condition, prefer)


def value_dependent_size(high: Size | None, low: Size = 0) -> Size:
    """A new size that the operands' values decide. It must be a whole axis of one of the results."""
    made = current().new_symbol(low, high)
    effects.get(RuleEffects()).binds.append(made)
    return of_atom(made)


def scratch(*buffers: Layout | Size) -> None:
    """Declare memory that eager's kernel holds beside its results: layouts, or counts of bytes.

    Several declarations in one call add up. This is for plug-ins: built-in operators have theirs in `hardware/`.
    """
    declared = effects.get(RuleEffects())
    nbytes = total(buffer.nbytes if isinstance(buffer, Layout) else buffer for buffer in buffers)
    declared.scratch = nbytes if declared.scratch is None else declared.scratch + nbytes


def writes_nothing() -> None:
    """Declare that this call leaves alone the arguments that its operator may write to."""
    effects.get(RuleEffects()).writes = False
