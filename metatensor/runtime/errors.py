"""Errors. Each also derives from the built-in that eager code raises in its place."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..symbolic import MetaTensorError, UndecidedError
from ..symbolic.errors import note_refusal

if TYPE_CHECKING:
    from .locations import SourceLocation


@dataclass(frozen=True)
class Operand:
    name: str
    spec: str
    origin: str = ""


class OperatorError(MetaTensorError):
    """An operator refused its arguments. A rule gives the reason; dispatch adds the rest."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason
        self.operator: str | None = None
        self.operands: tuple[Operand, ...] = ()
        self.place: SourceLocation | None = None

    def __str__(self) -> str:
        lines = [f"{self.operator}: {self.reason}" if self.operator else self.reason]
        if self.place is not None and (where := self.place.with_source()):
            lines.append(f"  {where}")
        name_width = max([len(operand.name) for operand in self.operands], default=0)
        spec_width = max([len(operand.spec) for operand in self.operands], default=0)
        for operand in self.operands:
            lines.append(f"  {operand.name:{name_width}}  {operand.spec:{spec_width}}    {operand.origin}".rstrip())
        return "\n".join(lines)


class ShapeError(OperatorError, RuntimeError):
    """Sizes or strides do not fit the operator."""


class DTypeError(OperatorError, RuntimeError):
    """Element types do not fit the operator or each other."""


class UnsupportedDTypeError(DTypeError, NotImplementedError):
    """The operator has no kernel for this element type."""


class DeviceError(OperatorError, RuntimeError):
    """Operands lie on different devices."""


class ArgumentError(OperatorError, RuntimeError):
    """An argument other than a tensor is out of bounds, or tensors overlap."""


class NotSupportedError(ArgumentError, NotImplementedError):
    """Eager PyTorch does not implement this combination of arguments."""


class OutOfRangeError(OperatorError, IndexError):
    """An axis or an index does not exist."""


class ArgumentValueError(OperatorError, ValueError):
    """An argument is wrong where eager code raises `ValueError`."""


class ArgumentTypeError(OperatorError, TypeError):
    """An argument is wrong where eager code raises `TypeError`."""


class UnsupportedOpError(OperatorError, NotImplementedError):
    """No rule is registered for an operator. This says nothing against the model."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        note_refusal(self)

    @classmethod
    def of(cls, name: str) -> UnsupportedOpError:
        """Return the error for an operator of this name, which says how to add a rule."""
        return cls(
            f"there is no rule for the operator {name}. Add one with the decorator "
            f'@metatensor.rule("{name}"); docs/adding-operators.md shows how'
        )


class NotDenseError(UnsupportedOpError):
    """An operand or the result has a layout that no rule takes. A front end may know what to do instead."""


class InternalError(UndecidedError):
    """A bug in this package. It says nothing against the model."""

    @classmethod
    def of(cls, cause: BaseException) -> InternalError:
        """Make the error for an exception that our own code did not mean to raise."""
        return cls(f"metatensor itself failed here, which says nothing against the model ({summary_of(cause)})")


def summary_of(error: BaseException) -> str:
    """Return the error's class and the start of its message, on one line."""
    return f"{type(error).__name__}: {error}".partition("\n")[0][:200]


@contextmanager
def own_work() -> Iterator[None]:
    """Take any error in the block as our failure, since eager code would not run it, as when a patch is applied."""
    try:
        yield
    except (UndecidedError, UnsupportedOpError):
        raise
    except Exception as error:
        raise InternalError.of(error) from error


class NeedsNumbersError(UndecidedError):
    """This path can be followed only with some sizes as plain numbers. The tracer tries again with them."""

    def __init__(self, sizes: dict[str, int], pins: bool = False) -> None:
        super().__init__("some code on this path needs plain numbers where it got symbolic ones")
        self.sizes = sizes
        # Whether other sizes would take the same path, if only they could be followed.
        self.pins = pins


class RunError(MetaTensorError, RuntimeError):
    """A program cannot run on these inputs, weights or executor."""


class RefusedValuesError(ValueError):
    """A kernel got values that eager refuses. The interpreter makes a `RunError` of it."""


class SizeError(MetaTensorError, ValueError):
    """The sizes asked about are missing, unknown, or outside what a trace covers."""


class FailsAtSizesError(SizeError):
    """The sizes asked about are ones at which the model does not work."""


class FormatError(MetaTensorError, ValueError):
    """A saved program or a file of weights cannot be read or written."""
