"""Operators that check a size, a layout or values, and return nothing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from metatensor.core.checks import require
from metatensor.core.devices import Device
from metatensor.core.dtypes import DType
from metatensor.core.layout import Layout
from metatensor.core.registry import rule
from metatensor.runtime.errors import ArgumentError, DeviceError, DTypeError
from metatensor.symbolic import Cond, Size, Truth, all_of


@rule("_assert_scalar", uninitialized=True)
def assert_scalar(condition: Truth | Size, assert_msg: str) -> None:
    holds = condition if isinstance(condition, bool | Cond) else condition != 0
    require(holds, "{}", assert_msg, error=ArgumentError)


@rule("sym_constrain_range", uninitialized=True)
def constrain_range(size: Size, *, min: int | None = None, max: int | None = None) -> None:
    if min is not None:
        require(size >= min, "{} must be at least {}", size, min, error=ArgumentError)
    if max is not None:
        require(size <= max, "{} must be at most {}", size, max, error=ArgumentError)


@rule("sym_constrain_range_for_size", uninitialized=True)
def constrain_range_for_size(size: Size, *, min: int | None = None, max: int | None = None) -> None:
    require(max is None or max > 2, "the upper limit of a size must be over 2, and is {}", max, error=ArgumentError)
    constrain_range(size, min=0 if min is None else min, max=max)


@rule("_assert_tensor_metadata", uninitialized=True)
def assert_metadata(
    input: Layout,
    size: Sequence[Size] | None = None,
    stride: Sequence[Size] | None = None,
    dtype: DType | None = None,
    *,
    device: Device | None = None,
    layout: str | None = None,
) -> None:
    for what, expected, actual in ("shape", size, input.shape), ("strides", stride, input.strides):
        if expected is not None:
            is_same = len(expected) == len(actual) and all_of(a == b for a, b in zip(expected, actual))
            require(is_same, "the {} must be {}, not {}", what, list(expected), list(actual))
    require(dtype in (None, input.dtype), "the dtype must be {}, not {}", dtype, input.dtype, error=DTypeError)
    if device is not None and device.type != input.device.type:
        raise DeviceError(f"the tensor must be on {device}, and is on {input.device}")


@rule("_assert_async", "_assert_async.msg", "_linalg_check_errors", checks_values=True)
def check_of_values(*_: Any, **__: Any) -> None:
    """An operator with no result, which checks values. Only a run has them to look at."""
