"""The NumPy kernels by operator name, and what they share."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar

import ml_dtypes  # noqa: F401  (teaches NumPy the names of bfloat16 and the float8 types)
import numpy as np
from numpy.typing import NDArray

from ...core.dtypes import DType, as_dtype

Array = NDArray[Any]
KernelT = TypeVar("KernelT", bound=Callable[..., Any])

KERNELS: dict[str, Callable[..., Any]] = {}
generator: ContextVar[np.random.Generator] = ContextVar("metatensor_generator")


def kernel(*names: str, elementwise: bool = False) -> Callable[[KernelT], KernelT]:
    """Register a kernel. An elementwise one stays right when `out` is its first argument."""

    def decorate(function: KernelT) -> KernelT:
        function.elementwise = elementwise  # type: ignore[attr-defined]
        KERNELS.update(dict.fromkeys(names, function))
        return function

    return decorate


def numpy_dtype(dtype: DType) -> np.dtype[Any]:
    return np.dtype(dtype.name)


def dtype_of(array: Array) -> DType:
    return as_dtype(array.dtype.name)


def working_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Floats narrower than 32 bits are computed in float32, as eager does."""
    if dtype.kind in "biu" or dtype.name in ("float32", "float64", "complex64", "complex128"):
        return dtype
    return np.dtype(np.complex64 if dtype.name.startswith("complex") else np.float32)


def widened(array: Array) -> Array:
    return array.astype(working_dtype(array.dtype), copy=False)
