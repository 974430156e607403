"""Changes of dtype."""

from __future__ import annotations

import ml_dtypes

from ...core.dtypes import FLOAT8, SUB_BYTE, DType, float32, float64, int32
from ...core.operands import require_argument
from ...executors.arrays import numpy_dtype
from ...tensor.adapter import call
from ...tensor.arithmetic import where
from .. import folding
from ..dtypes import code_of, dtype_of
from ..elements import Elements, as_tensor
from .registry import Shaped, Tensor, op, supported

_E8M0_LIMIT = 127


def widened(x: Tensor) -> Tensor:
    """Floats of fewer than 32 bits as float32, and integers of fewer than 8 as int32. Others stay."""
    if x.dtype.is_floating_point:
        return x.to(float32) if x.dtype.itemsize < 4 else x
    return x.to(int32) if x.dtype in SUB_BYTE else x


def converted(x: Tensor, dtype: DType, saturate: int = 1, round_mode: str = "up") -> Tensor:
    """The tensor in another dtype. With `saturate`, a float8 takes its largest number for one that is too large."""
    if x.dtype is dtype:
        return x
    if x.dtype in FLOAT8 or x.dtype in SUB_BYTE or dtype in SUB_BYTE:
        x = widened(x)
    if dtype == "float8_e8m0fnu":
        return _as_power_of_two(x.to(float64), saturate, round_mode).to(float32).to(dtype)
    if dtype in FLOAT8 and saturate:
        largest = float(ml_dtypes.finfo(numpy_dtype(dtype)).max)
        x = widened(x if x.dtype.is_floating_point else x.to(float32)).clamp(-largest, largest)
    return x.to(dtype)


def _as_power_of_two(x: Tensor, saturate: int, round_mode: str) -> Tensor:
    supported(round_mode in ("up", "down", "nearest"), f"the round_mode {round_mode!r}")
    least, most = 2.0**-_E8M0_LIMIT, 2.0**_E8M0_LIMIT
    inside = x.abs().clamp(least, most)
    # The fraction lies from 0.5 up to 1.
    fraction, _ = call("frexp.Tensor", inside)
    below = inside / (2 * fraction)
    rounded = (
        below
        if round_mode == "down"
        else where(fraction > 0.5 if round_mode == "up" else fraction >= 0.75, 2 * below, below)
    )
    result: Tensor = rounded if saturate else where(inside == x.abs(), rounded, float("nan"))
    return result


@op("Cast", folds=True)
def cast(x: Shaped, *, to: int, saturate: int = 1, round_mode: str = "up") -> Shaped:
    dtype = dtype_of(to)
    if x.dtype is dtype:
        return x
    known = folding.convert(x, dtype) if isinstance(x, Elements) else None
    return known or converted(as_tensor(x), dtype, saturate, round_mode)


@op("CastLike")
def cast_like(x: Shaped, like: Shaped, *, saturate: int = 1, round_mode: str = "up") -> Shaped:
    return cast(x, to=code_of(like.dtype), saturate=saturate, round_mode=round_mode)


@op("BitCast")
def bit_cast(x: Tensor, *, to: int) -> Tensor:
    dtype = dtype_of(to)
    is_as_wide = code_of(dtype).bitwidth == code_of(x.dtype).bitwidth
    require_argument(is_as_wide, "{} and {} differ in width", x.dtype, dtype)
    return x.view(dtype)
