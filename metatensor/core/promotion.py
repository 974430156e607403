"""PyTorch's type promotion."""

from __future__ import annotations

import math
from functools import reduce
from typing import TypeAlias

from ..runtime.errors import DTypeError
from ..symbolic import Cond, Expr, Real
from . import dtypes
from .checks import require
from .dtypes import BOOL, COMPLEX, FLOAT, INTEGER, DType, default_dtype
from .layout import Layout

Scalar: TypeAlias = bool | int | float | complex | Expr | Real | Cond
Operand: TypeAlias = Layout | Scalar

_UNPROMOTABLE = (*dtypes.FLOAT8, dtypes.uint16, dtypes.uint32, dtypes.uint64)
_LARGEST = {dtypes.float16: 65504.0, dtypes.bfloat16: 3.3895313892515355e38, dtypes.float32: 3.4028234663852886e38}


def promote_types(left: DType, right: DType) -> DType:
    if left is right:
        return left
    low, high = sorted((left, right), key=lambda dtype: (dtype.category, dtype.itemsize))
    wide_unsigned_meets_float = low.category == INTEGER and high.category == FLOAT and high not in dtypes.FLOAT8
    if (low in _UNPROMOTABLE or high in _UNPROMOTABLE) and not wide_unsigned_meets_float:
        raise DTypeError(f"{left} and {right} have no common type")
    if high.category == COMPLEX and low.category == FLOAT:
        return promote_types(low, high.to_real()).to_complex()
    if low.category == high.category and low.itemsize == high.itemsize:
        return dtypes.float32 if low.category == FLOAT else dtypes.int16
    return high


def scalar_category(value: Scalar) -> int:
    if isinstance(value, bool | Cond):
        return BOOL
    if isinstance(value, int | Expr):
        return INTEGER
    return COMPLEX if isinstance(value, complex) else FLOAT


def scalar_dtype(value: Scalar) -> DType:
    """The dtype of a tensor made from a Python number."""
    category = scalar_category(value)
    if category < FLOAT:
        return dtypes.bool_ if category == BOOL else dtypes.int64
    return default_dtype() if category == FLOAT else default_dtype().to_complex()


def result_type(*operands: Operand) -> DType:
    """The promoted dtype. Tensors with axes decide; 0-d tensors and then Python numbers only raise the category."""
    tiers = (
        [operand.dtype for operand in operands if isinstance(operand, Layout) and operand.shape],
        [operand.dtype for operand in operands if isinstance(operand, Layout) and not operand.shape],
        [scalar_dtype(operand) for operand in operands if not isinstance(operand, Layout)],
    )
    return reduce(_combine, [reduce(promote_types, tier) for tier in reversed(tiers) if tier])


def _combine(weaker: DType, stronger: DType) -> DType:
    if stronger.category == COMPLEX:
        return stronger
    if weaker.category == COMPLEX:
        return stronger.to_complex() if stronger.category == FLOAT else weaker
    if stronger.category == FLOAT:
        return stronger
    return promote_types(stronger, weaker) if stronger.category == BOOL or weaker.category == FLOAT else stronger


def can_cast(source: DType, target: DType) -> bool:
    """Whether a result may be written to a tensor of another dtype."""
    return source.category <= target.category


def to_inexact(dtype: DType) -> DType:
    """The dtype itself if it is a float or complex one, and the default float for integers and bools."""
    return dtype if dtype.is_inexact else default_dtype()


def accumulation_type(dtype: DType) -> DType:
    return dtypes.float32 if dtype in dtypes.HALVES else dtype


def require_fits(value: Scalar | None, dtype: DType) -> None:
    """Refuse a Python number that would overflow in `dtype` or lose its imaginary part."""
    is_size = isinstance(value, Expr) and not any(symbol.from_data for symbol in value.symbols)
    if is_size and dtype.is_integer and dtype.itemsize <= 2:
        # Wider types hold any size that fits in memory.
        most = 2 ** (8 * dtype.itemsize - dtype.is_signed) - 1
        require(value <= most, "{} does not fit in {}", value, dtype, error=DTypeError)
    if not isinstance(value, int | float | complex) or dtype is dtypes.bool_:
        return
    parts = (value.real, value.imag)
    if dtype.is_integer:
        bits = 8 * dtype.itemsize
        high = 2 ** (bits - dtype.is_signed) - 1
        # Negative integers wrap around in an unsigned type.
        low = -high - 1 if dtype.is_signed else -high if isinstance(value, int) else 0
        fits = low <= value.real <= high
    else:
        largest = _LARGEST.get(dtype.to_real(), math.inf)
        fits = not any(largest < abs(part) < math.inf for part in parts)
    if not fits or (value.imag and not dtype.is_complex):
        raise DTypeError(f"{value} does not fit in {dtype}")
