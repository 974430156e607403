"""The NumPy kernels by operator name, and what they share."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache
from typing import Any, TypeAlias, TypeVar

import numpy as np

from ...core.devices import CPU
from ...core.layout import contiguous
from ...core.promotion import result_type
from ...runtime.errors import RefusedValuesError
from ..arrays import dtype_of as dtype_of
from ..arrays import numpy_dtype as numpy_dtype

# NumPy's stubs type most operations on arrays of unknown dtype as Any, so nothing is lost.
Array: TypeAlias = Any
KernelT = TypeVar("KernelT", bound=Callable[..., Any])

KERNELS: dict[str, Callable[..., Any]] = {}
# The operators whose kernels can be given any block of the result, with the operands' blocks that broadcast to it.
POINTWISE: set[str] = set()
generator: ContextVar[np.random.Generator] = ContextVar("metatensor_generator")


def kernel(
    *names: str, elementwise: bool = False, pointwise: bool = False, in_place: bool = False
) -> Callable[[KernelT], KernelT]:
    """Register a kernel. With `in_place`, it stays right when `out` is its first argument.

    An elementwise one is both that and pointwise.
    """

    def decorate(function: KernelT) -> KernelT:
        function.elementwise = elementwise or in_place  # type: ignore[attr-defined]
        KERNELS.update(dict.fromkeys(names, function))
        if elementwise or pointwise:
            POINTWISE.update(names)
        return function

    return decorate


def require_values(hold: Array, reason: str) -> None:
    """Refuse values that eager refuses. The interpreter adds the operator and the line."""
    if not np.all(hold):
        raise RefusedValuesError(reason)


def float_info(dtype: np.dtype[Any]) -> Any:
    """`np.finfo`, for the narrow floats that NumPy does not know itself too."""
    is_numpys = dtype.isbuiltin == 1
    return (np if is_numpys else importlib.import_module("ml_dtypes")).finfo(dtype)


@cache
def working_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The dtype to compute in: float32 for floats narrower than 32 bits, as in eager, and else the dtype itself."""
    if dtype.kind in "biu" or dtype.name in ("float32", "float64", "complex64", "complex128"):
        return dtype
    return np.dtype(np.complex64 if dtype.name.startswith("complex") else np.float32)


def widened(array: Array) -> Array:
    return array.astype(working_dtype(array.dtype), copy=False)


def common_dtype(*operands: Any) -> np.dtype[Any]:
    """The dtype in which PyTorch's promotion has these arrays and numbers meet."""
    return working_dtype(numpy_dtype(result_type(*map(_promotion_operand, operands))))


def _promotion_operand(operand: Any) -> Any:
    if not isinstance(operand, np.ndarray):
        return operand
    return contiguous([1] * min(operand.ndim, 1), dtype_of(operand), CPU)


def along(axis: int, ndim: int, vector: Array) -> Array:
    """A vector shaped to broadcast along one axis."""
    return vector.reshape([-1 if at == axis % ndim else 1 for at in range(ndim)])


def scipy_special() -> Any:
    """Import `scipy.special` on first use, since that takes longer than most runs."""
    return importlib.import_module("scipy.special")


def scipy_linalg() -> Any:
    return importlib.import_module("scipy.linalg")
