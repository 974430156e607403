"""Operators that make tensors from numbers, or at random."""

from __future__ import annotations

import math

from ...core.checks import known, require
from ...core.dtypes import DType, float32, float64, int64
from ...core.operands import require_argument, valid_shape
from ...symbolic import ceildiv, maximum, reals
from ...tensor.adapter import tensor_from
from ...tensor.creation import arange, full, rand, randn
from ..dtypes import dtype_of
from ..elements import Elements, as_tensor, is_small
from .casts import widened
from .indexing import positions_along
from .registry import Ints, Item, Number, Numbers, Shaped, Tensor, only_element, op, supported


@op("Constant")
def constant(
    *,
    value: Item = None,
    value_int: int | None = None,
    value_ints: Ints | None = None,
    value_float: float | None = None,
    value_floats: Numbers | None = None,
) -> Shaped:
    """One whose value is an attribute of a function's call. All others are among the model's weights."""
    if value_int is not None or value_float is not None:
        return Elements.of([value_int], ()) if value_float is None else Elements.of([value_float], (), float32)
    if value_ints is not None or value_floats is not None:
        return Elements.of(value_ints or ()) if value_floats is None else Elements.of(value_floats, None, float32)
    require_argument(value is not None, "a constant needs a value")
    tensor: Shaped = value
    return tensor


@op("ConstantOfShape")
def constant_of_shape(shape: Numbers, *, value: Item = None) -> Shaped:
    sizes = valid_shape(shape)
    fill: Shaped = Elements.of([0.0], (), float32) if value is None else value.reshape(())
    if isinstance(fill, Elements) and not is_small(sizes):
        return full(sizes, fill.items[0], dtype=fill.dtype)
    return fill.expand(sizes)


def _whole(number: Number) -> Number:
    """The size that a number is, or None if it is no whole one."""
    top, bottom = reals.as_ratio(number) or (None, None)
    return top if bottom is not None and known(bottom == 1) else None


@op("Range", folds=True)
def range_(start: Shaped, limit: Shaped, delta: Shaped, *, stash_type: int = 1) -> Shaped:
    dtype = start.dtype
    first, end, step = numbers = [only_element(operand) for operand in (start, limit, delta)]
    require_argument(step != 0, "the step cannot be 0")
    if any(_whole(number) is None for number in numbers):
        count = maximum(math.ceil((end - first) / step), 0)
        return as_tensor((arange(count, dtype=float64) * step + first).to(dtype))
    first, end, step = map(_whole, numbers)
    # The formula must have a value for every step, since analyses try those that are refused too.
    distance, stride = (end - first, step) if step > 0 else (first - end, -step)
    count = maximum(ceildiv(distance, maximum(stride, 1)), 0)
    if is_small([count]) and dtype.is_integer:
        return Elements.of([first + position * step for position in range(count)], None, dtype)
    if not isinstance(step, int):
        return as_tensor((arange(count) * step + first).to(dtype))
    return arange(first, first + count * step, step, dtype=int64).to(dtype)


def _dtype_or(code: int | None, like: Shaped) -> DType:
    return like.dtype if code is None else dtype_of(code)


@op("EyeLike")
def eye_like(x: Tensor, *, dtype: int | None = None, k: int = 0) -> Tensor:
    require(x.ndim == 2, "the input must be 2-D, but has shape {}", list(x.shape))
    return as_tensor((positions_along(x, 0) + k == positions_along(x, 1)).to(_dtype_or(dtype, x)))


# A node's own `seed` is passed over: no two runtimes draw the same numbers from it. `run` takes a seed for all.
@op("RandomNormal")
def random_normal(*, shape: Numbers, dtype: int = 1, mean: float = 0.0, scale: float = 1.0, seed: float = 0) -> Tensor:
    return randn(shape, dtype=dtype_of(dtype)) * scale + mean


@op("RandomUniform")
def random_uniform(*, shape: Numbers, dtype: int = 1, low: float = 0.0, high: float = 1.0, seed: float = 0) -> Tensor:
    return rand(shape, dtype=dtype_of(dtype)) * (high - low) + low


@op("RandomNormalLike")
def random_normal_like(
    x: Shaped, *, dtype: int | None = None, mean: float = 0.0, scale: float = 1.0, seed: float = 0
) -> Tensor:
    return randn(x.shape, dtype=_dtype_or(dtype, x)) * scale + mean


@op("RandomUniformLike")
def random_uniform_like(
    x: Shaped, *, dtype: int | None = None, low: float = 0.0, high: float = 1.0, seed: float = 0
) -> Tensor:
    return rand(x.shape, dtype=_dtype_or(dtype, x)) * (high - low) + low


@op("Bernoulli")
def bernoulli(x: Tensor, *, dtype: int | None = None, seed: float = 0) -> Tensor:
    return (rand(x.shape, dtype=widened(x).dtype) < x).to(_dtype_or(dtype, x))


@op("Multinomial")
def multinomial(x: Tensor, *, dtype: int = 6, sample_size: int = 1, seed: float = 0) -> Tensor:
    return tensor_from("multinomial", widened(x).softmax(-1), sample_size, True).to(dtype_of(dtype))


@op("Dropout")
def dropout(
    data: Tensor, ratio: Item = None, training_mode: Number = False, *, seed: int = 0, outputs: int
) -> tuple[Tensor, ...]:
    supported(not training_mode, "training mode")
    return (data,) if outputs == 1 else (data, full(data.shape, True, dtype="bool"))
