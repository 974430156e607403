"""NumPy's routines whose values no ATen operator gives. The NumPy front end has settled their dtypes."""

from __future__ import annotations

from collections.abc import Sequence

from metatensor.core.axis_flows import ELEMENTWISE
from metatensor.core.dtypes import DType, int64
from metatensor.core.layout import Layout
from metatensor.core.operands import broadcast_shapes, require_expandable, same_device, valid_shape, with_size
from metatensor.core.registry import rule
from metatensor.core.strides import elementwise_strides, fresh, packed
from metatensor.symbolic import Size
from metatensor.values import transfers

from .sorting import count_up_to


@rule("_numpy_ufunc", axes=ELEMENTWISE)
def ufunc(name: str, operands: Sequence[Layout], dtypes: Sequence[DType]) -> list[Layout]:
    """An element-wise ufunc of NumPy's or of `scipy.special` by its name, with a result of each dtype."""
    shape = broadcast_shapes(*[operand.shape for operand in operands])
    return [Layout(shape, elementwise_strides(shape, operands), dtype, same_device(*operands)) for dtype in dtypes]


@rule("_numpy_reduce")
def reduce(
    name: str,
    input: Layout,
    dim: Sequence[int],
    keepdim: bool,
    dtype: DType,
    initial: Layout | None,
    where: Layout | None,
) -> Layout:
    """A ufunc's `reduce` over these axes, which may be none."""
    if where is not None:
        require_expandable(where.shape, input.shape, "where")
    shape = [1 if axis in dim else size for axis, size in enumerate(input.shape) if keepdim or axis not in dim]
    return fresh(input, shape, dtype)


@rule("_numpy_accumulate")
def accumulate(name: str, input: Layout, dim: int, dtype: DType) -> Layout:
    return packed(input, dtype)


@rule("_numpy_reduceat")
def reduceat(name: str, input: Layout, indices: Layout, dim: int, dtype: DType) -> Layout:
    """One reduction from each index to the next."""
    return fresh(input, with_size(input.shape, dim, indices.numel), dtype)


@rule("_numpy_at")
def at(name: str, input: Layout, positions: Layout, others: Sequence[Layout]) -> Layout:
    """A copy to which a ufunc's `at` was applied, at positions that count the elements by rows."""
    return packed(input)


@rule("_numpy_unique", values=transfers.distinct)
def unique(input: Layout, equal_nan: bool) -> tuple[Layout, Layout, Layout]:
    """The distinct values, each element's position among them, and their counts. NaN may count as one value."""
    count = count_up_to(input.numel)
    return fresh(input, [count]), packed(input, int64), fresh(input, [count], int64)


@rule("_numpy_draw")
def draw(
    state: Layout, distribution: str, parameters: Sequence[Layout], size: Sequence[Size], dtype: DType
) -> tuple[Layout, Layout]:
    """What a `RandomState` in this state draws, and its next state."""
    shape = valid_shape(size)
    for parameter in parameters:
        require_expandable(parameter.shape, shape, "a parameter")
    return fresh(state, shape, dtype), packed(state)
