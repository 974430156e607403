"""NumPy's ufuncs on symbolic sizes, as in `np.int64(2) * n` or `np.sqrt(n)`."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ..core.tape import has_handle
from .ufuncs import apply_ufunc

_PYTHON_OPERATORS: dict[str, Callable[[Any, Any], object]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "equal": operator.eq,
    "not_equal": operator.ne,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
}


def apply_to_sizes(ufunc: np.ufunc, method: str, *inputs: object, **options: object) -> object:
    """Apply a ufunc to sizes. Arithmetic with NumPy's scalars stays a size, and the rest becomes a look-alike."""
    has_arrays = any(getattr(operand, "ndim", 0) or has_handle(operand) for operand in inputs)
    if has_arrays or options or method != "__call__" or ufunc.__name__ not in _PYTHON_OPERATORS:
        return apply_ufunc(ufunc, method, *inputs, **options)
    numbers = [operand.item() if hasattr(operand, "item") else operand for operand in inputs]
    return _PYTHON_OPERATORS[ufunc.__name__](*numbers)
