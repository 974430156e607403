"""Our errors as subclasses of those that NumPy raises for the same mistake."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

import numpy as np

from ..runtime import errors
from ..runtime.locations import SourceLocation
from ..symbolic import UndecidedError

P = ParamSpec("P")
ResultT = TypeVar("ResultT")


class ShapeError(errors.ShapeError, np.linalg.LinAlgError):
    """Also a `ValueError`, as NumPy's is."""


class ArgumentError(errors.ArgumentError, ValueError):
    """Also a `ValueError`, as NumPy's is."""


class DTypeError(errors.DTypeError, TypeError):
    """Also a `TypeError`, as NumPy's is."""


class AxisError(errors.OutOfRangeError, ValueError):
    """An axis that the array does not have. Both an `IndexError` and a `ValueError`, as NumPy's is."""


class RealArrayWriteError(UndecidedError):
    """A real array would have to hold traced values."""

    def __init__(self, what: str, place: SourceLocation | None = None) -> None:
        super().__init__(f"{what}; make that array inside the function, or pass it as an argument", place=place)


_AS_NUMPY_RAISES = {
    errors.ShapeError: ShapeError,
    errors.ArgumentError: ArgumentError,
    errors.DTypeError: DTypeError,
    errors.UnsupportedDTypeError: DTypeError,
}


def with_numpy_errors(function: Callable[P, ResultT]) -> Callable[P, ResultT]:
    """Make a function raise this module's errors, so that the user's `except ValueError` works as with real arrays."""

    @wraps(function)
    def call_it(*args: P.args, **kwargs: P.kwargs) -> ResultT:
        try:
            return function(*args, **kwargs)
        except errors.OperatorError as error:
            if type(error) not in _AS_NUMPY_RAISES:
                raise
            converted = _AS_NUMPY_RAISES[type(error)](error.reason)
            vars(converted).update(vars(error))
            raise converted.with_traceback(error.__traceback__) from None

    return call_it
