"""Making tensors, and filling them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

from metatensor.core import dtypes
from metatensor.core.axis_flows import ELEMENTWISE, FILLED
from metatensor.core.checks import known, require, value_dependent_size
from metatensor.core.devices import CPU, Device
from metatensor.core.dtypes import HALVES, INDICES, INEXACT, NUMBERS, REALS, DType, default_dtype, int64
from metatensor.core.layout import Layout, contiguous, dense_strides
from metatensor.core.operands import axes, require_argument, require_dtype, same_device, valid_shape
from metatensor.core.operators import Family, Returns
from metatensor.core.promotion import Operand, Scalar, require_fits, result_type, scalar_category, scalar_dtype
from metatensor.core.registry import rule
from metatensor.core.strides import format_order, like
from metatensor.runtime.errors import ArgumentValueError, DTypeError, NotDenseError
from metatensor.symbolic import Size, maximum
from metatensor.values import transfers


def made(
    size: Iterable[Size],
    usual: DType | None = None,
    *,
    dtype: DType | None = None,
    device: Device | None = None,
    layout: str | None = None,
    pin_memory: bool | None = None,
    memory_format: str | None = None,
    generator: None = None,
) -> Layout:
    """A new tensor with the options that every factory takes."""
    if layout not in (None, "strided"):
        raise NotDenseError(f"only dense tensors are modelled, not {layout}")
    shape = valid_shape(size)
    strides = dense_strides(shape, format_order(len(shape), memory_format))
    return Layout(shape, strides, dtype or usual or default_dtype(), device or CPU)


def made_like(input: Layout, *, memory_format: str | None = None, **options: Any) -> Layout:
    """A new tensor like `input`, but for what the options say."""
    target = new(input, (), **options)
    return like(input, target.dtype, memory_format).replace(device=target.device)


@rule("empty.memory_format", uninitialized=True, out="empty.out", axes=FILLED)
@rule("ones", out=True, axes=FILLED, values=transfers.ones)
@rule("zeros", "_efficientzerotensor", out=True, axes=FILLED, values=transfers.filled)
def blank(size: Sequence[Size], **options: Any) -> Layout:
    return made(size, **options)


@rule("new_empty", uninitialized=True, ignores_first=True, axes=FILLED)
@rule("new_ones", ignores_first=True, axes=FILLED, values=transfers.ones)
@rule("new_zeros", ignores_first=True, axes=FILLED, values=transfers.filled)
def new(input: Layout, size: Sequence[Size], *, device: Device | None = None, **options: Any) -> Layout:
    return made(size, input.dtype, device=device or input.device, **options)


rule("empty_like", uninitialized=True, ignores_first=True, axes=ELEMENTWISE)(made_like)
rule("ones_like", ignores_first=True, axes=ELEMENTWISE, values=transfers.ones)(made_like)
rule("zeros_like", ignores_first=True, axes=ELEMENTWISE, values=transfers.filled)(made_like)


def _holding(result: Layout, value: Scalar) -> Layout:
    # A single element on the CPU is stored by a plain cast.
    if not (result.dtype in HALVES and known(result.numel == 1)):
        require_fits(value, result.dtype)
    return result


@rule("full", out=True, axes=FILLED, values=transfers.filled)
def full(size: Sequence[Size], fill_value: Scalar, **options: Any) -> Layout:
    return _holding(made(size, scalar_dtype(fill_value), **options), fill_value)


@rule("new_full", ignores_first=True, axes=FILLED, values=transfers.filled)
def new_full(input: Layout, size: Sequence[Size], fill_value: Scalar, **options: Any) -> Layout:
    return _holding(new(input, size, **options), fill_value)


@rule("full_like", ignores_first=True, axes=ELEMENTWISE, values=transfers.filled)
def full_like(input: Layout, fill_value: Scalar, **options: Any) -> Layout:
    return _holding(made_like(input, **options), fill_value)


@rule("scalar_tensor", values=transfers.filled)
def scalar_tensor(value: Scalar, **options: Any) -> Layout:
    return _holding(made((), **options), value)


@rule("fill.Scalar", "fill.Tensor", "zero", ignores_first=True, axes=ELEMENTWISE, values=transfers.filled)
def fill(input: Layout, value: Operand = 0) -> Layout:
    return like(fill_(input, value))


@rule(
    "fill_.Scalar",
    "fill_.Tensor",
    "zero_",
    returns=Returns.SELF,
    mutates=("input",),
    ignores_first=True,
    axes=ELEMENTWISE,
    values=transfers.filled,
)
def fill_(input: Layout, value: Operand = 0) -> Layout:
    """Fill a tensor with one value. Unlike other writes, this one accepts elements that share memory."""
    if isinstance(value, Layout):
        axes(value, 0, "the value")
        return input
    return _holding(input, value)


def _with_strides(result: Layout, stride: Sequence[Size]) -> Layout:
    require(len(stride) == result.ndim, "{} sizes do not go with {} strides", result.ndim, len(stride))
    for step in stride:
        require_argument(step >= 0, "a stride cannot be negative: {}", step)
    return result.viewed(result.shape, stride)


@rule("empty_strided", uninitialized=True)
def empty_strided(size: Sequence[Size], stride: Sequence[Size], **options: Any) -> Layout:
    return _with_strides(made(size, **options), stride)


@rule("new_empty_strided", uninitialized=True, ignores_first=True)
def new_empty_strided(input: Layout, size: Sequence[Size], stride: Sequence[Size], **options: Any) -> Layout:
    return _with_strides(new(input, size, **options), stride)


@rule("empty_permuted", uninitialized=True)
def empty_permuted(size: Sequence[Size], order: Sequence[int], **options: Any) -> Layout:
    require_argument(sorted(order) == list(range(len(size))), "{} is no order of {} axes", order, len(size))
    return _with_strides(made(size, **options), dense_strides(size, order))


@rule("arange", family=Family.RANGE, out=True, values=transfers.counted)
def arange_from_zero(end: Any, **options: Any) -> Layout:
    return arange(0, end, **options)


@rule("arange.start", family=Family.RANGE, values=transfers.counted)
@rule("arange.start_step", family=Family.RANGE, out="arange.start_out", values=transfers.counted)
def arange(start: Any, end: Any, step: Any = 1, **options: Any) -> Layout:
    is_integral = all(scalar_category(limit) <= dtypes.INTEGER for limit in (start, end, step))
    dtype = require_dtype(made((), int64 if is_integral else None, **options).dtype, REALS)
    for edge in start, end:
        require_argument(not isinstance(edge, float) or math.isfinite(edge), "a range cannot reach {}", edge)
    require_argument(step != 0, "the step cannot be 0")
    ascends = bool(step > 0)
    require_argument(
        end >= start if ascends else end <= start, "steps of {} never lead from {} to {}", step, start, end
    )
    if dtype is int64 and not is_integral:
        require(math.trunc(step) != 0, "a step of {} is 0 as an integer", step, error=ArgumentValueError)
        start, end, step, is_integral = math.trunc(start), math.trunc(end), math.trunc(step), True
    count = -((start - end) // step) if is_integral else math.ceil((end - start) / step)
    require_argument(not isinstance(count, int) or count < 2**63, "the range has too many elements")
    return made([count], dtype, **options)


_KINDS_OF_ENDS = "", ".Tensor_Tensor", ".Tensor_Scalar", ".Scalar_Tensor"


@rule(*[f"linspace{kinds}" for kinds in _KINDS_OF_ENDS], out=True, values=transfers.between)
@rule(*[f"logspace{kinds}" for kinds in _KINDS_OF_ENDS], out=True)
def linspace(start: Operand, end: Operand, steps: Size, base: float = 10.0, **options: Any) -> Layout:
    for edge in start, end:
        if isinstance(edge, Layout):
            axes(edge, 0, "an end of the range")
    is_complex = any(result_type(bound).is_complex for bound in (start, end))
    result = made([steps], default_dtype().to_complex() if is_complex else None, **options)
    require(result.dtype.is_complex or not is_complex, "complex ends need a complex dtype", error=DTypeError)
    if not known(steps <= 1):
        require_dtype(result.dtype, NUMBERS)
    return result


@rule("eye", "eye.m", out=True, values=transfers.identity_matrix)
def eye(n: Size, m: Size | None = None, **options: Any) -> Layout:
    return made((n, n if m is None else m), **options)


def _lower_triangle(rows: Size, columns: Size, offset: Size) -> Size:
    """The elements on or below a diagonal: a triangle, less the corners that stick out of the matrix."""

    def triangle(side: Size) -> Size:
        side = maximum(side, 0)
        return side * (side + 1) // 2

    return triangle(rows + offset) - triangle(offset) - triangle(rows + offset - columns) + triangle(offset - columns)


@rule("tril_indices", values=transfers.in_matrix)
def tril_indices(row: Size, col: Size, offset: Size = 0, **options: Any) -> Layout:
    valid_shape((row, col))
    result = made((2, _lower_triangle(row, col, offset)), int64, **options)
    require_dtype(result.dtype, INDICES)
    return result


@rule("triu_indices", values=transfers.in_matrix)
def triu_indices(row: Size, col: Size, offset: Size = 0, **options: Any) -> Layout:
    return tril_indices(col, row, -offset, **options)


@rule(
    "hann_window",
    "hann_window.periodic",
    "hamming_window",
    "hamming_window.periodic",
    "hamming_window.periodic_alpha",
    "hamming_window.periodic_alpha_beta",
    "bartlett_window",
    "bartlett_window.periodic",
    "blackman_window",
    "blackman_window.periodic",
    "kaiser_window",
    "kaiser_window.periodic",
    "kaiser_window.beta",
    "fft_fftfreq",
)
def window(length: Size, *_: Any, **options: Any) -> Layout:
    result = made([length], **options)
    require_dtype(result.dtype, INEXACT)
    return result


@rule("fft_rfftfreq")
def one_sided_frequencies(length: Size, d: float = 1.0, **options: Any) -> Layout:
    return window(length // 2 + 1, **options)


@rule("range", "range.step", out=True)
def closed_range(start: Any, end: Any, step: Any = 1, **options: Any) -> Layout:
    """`torch.range`, which includes its end."""
    arange(start, end, step)
    return made([math.floor((end - start) / step) + 1], **options)


@rule("_opaque", random=True)
def opaque(operands: Sequence[Layout], size: Sequence[Size | None], dtype: DType) -> Layout:
    """The result of work on the operands that a trace does not spell out. Values decide each size that is None."""
    shape = [value_dependent_size(None) if length is None else length for length in size]
    return contiguous(valid_shape(shape), dtype, same_device(*operands))
