"""Products of matrices and vectors."""

from __future__ import annotations

from collections.abc import Sequence

from metatensor.core import dtypes
from metatensor.core.axis_flows import across_dim, axis_flow
from metatensor.core.checks import known, require
from metatensor.core.dtypes import NUMBERS, DType
from metatensor.core.kernels import blas_takes
from metatensor.core.layout import Layout, Shape, contiguous
from metatensor.core.operands import (
    axes,
    axis_of,
    broadcast_shapes,
    require_argument,
    require_dtype,
    require_expandable,
    require_kind,
    require_rank,
    same_device,
    same_dtype,
)
from metatensor.core.operators import Family
from metatensor.core.promotion import Scalar, result_type, scalar_category
from metatensor.core.registry import rule
from metatensor.core.strides import elementwise_strides, fresh
from metatensor.core.traits import AxisFlow, Combine
from metatensor.runtime.errors import DTypeError, OutOfRangeError
from metatensor.symbolic import Size, ceildiv, product

_MATRIX_NUMBERS = NUMBERS | set(dtypes.FLOAT8[:4])
_MATRIX_AXES = axis_flow("ij", input="ik", mat2="kj", combine=Combine.SUM)
_BATCHED_AXES = axis_flow("bij", input="bik", mat2="bkj", combine=Combine.SUM)
# With an addend, the products of the parts of the inner axis do not add up to that of the whole.
_ADDMM_AXES = axis_flow("ij", input="ij", mat1="i_", mat2="_j")
_BADDBMM_AXES = axis_flow("bij", input="bij", batch1="bi_", batch2="b_j")


def require_inner(left: Size, right: Size) -> None:
    """Refuse a product whose operands differ on the axis that is summed over."""
    require(left == right, "inner sizes differ: {} and {}", left, right)


def _result(shape: Shape, supported: frozenset[DType], *operands: Layout) -> Layout:
    dtype = same_dtype(*operands)
    # Eager looks for a kernel only when there is something to multiply.
    if dtype not in supported and not any(known(operand.numel == 0) for operand in operands):
        require_dtype(dtype, supported)
    return contiguous(shape, dtype, same_device(*operands))


def _require_factors(dtype: DType, *factors: Scalar) -> None:
    for factor in factors:
        fits = dtype.is_complex or not isinstance(factor, complex) or not factor.imag
        require(fits, "the factor {} cannot scale a {} tensor", factor, dtype, error=DTypeError)


def _flops(input: Layout, mat2: Layout) -> Size:
    """A product's FLOPs: each element of the left operand meets each column of the right one."""
    columns = mat2.shape[-1] if mat2.ndim > 1 else 1
    return 2 * input.numel * columns


def _matrix_product(left: Layout, right: Layout, *addends: Layout) -> Layout:
    (rows, inner), (other, columns) = axes(left, 2, "the first matrix"), axes(right, 2, "the second matrix")
    require_inner(inner, other)
    return _result((rows, columns), _MATRIX_NUMBERS, left, right, *addends)


@rule("mm", out=True, is_product=True, flops=_flops, axes=_MATRIX_AXES)
def mm(input: Layout, mat2: Layout) -> Layout:
    return _matrix_product(input, mat2)


@rule("addmm", inplace=True, out=True, is_product=True, flops=lambda mat1, mat2: _flops(mat1, mat2), axes=_ADDMM_AXES)
def addmm(input: Layout, mat1: Layout, mat2: Layout, *, beta: Scalar = 1, alpha: Scalar = 1) -> Layout:
    result = _matrix_product(mat1, mat2, input)
    require_expandable(input.shape, result.shape, "the added tensor")
    _require_factors(result.dtype, beta, alpha)
    return result


def _batched_shape(left: Layout, right: Layout) -> Shape:
    batch, rows, inner = axes(left, 3, "the first batch of matrices")
    count, other, columns = axes(right, 3, "the second batch of matrices")
    require(batch == count, "batch sizes differ: {} and {}", batch, count)
    require_inner(inner, other)
    return batch, rows, columns


@rule("bmm", out=True, is_product=True, flops=_flops, axes=_BATCHED_AXES)
def bmm(input: Layout, mat2: Layout) -> Layout:
    return _result(_batched_shape(input, mat2), NUMBERS, input, mat2)


@rule(
    "baddbmm",
    inplace=True,
    out=True,
    is_product=True,
    flops=lambda batch1, batch2: _flops(batch1, batch2),
    axes=_BADDBMM_AXES,
)
def baddbmm(input: Layout, batch1: Layout, batch2: Layout, *, beta: Scalar = 1, alpha: Scalar = 1) -> Layout:
    result = _result(_batched_shape(batch1, batch2), NUMBERS, batch1, batch2, input)
    require_expandable(input.shape, result.shape, "the added tensor")
    _require_factors(result.dtype, beta, alpha)
    return result


def _accumulated_as(result: Layout, out_dtype: DType, *addends: Layout) -> Layout:
    """A product with `out_dtype`, which lets cuBLAS keep the float32 sums of half-precision operands."""
    device = same_device(result, *addends)
    require_argument(device != "cpu", "out_dtype needs operands on a GPU")
    widens = out_dtype is dtypes.float32 and result.dtype in (dtypes.float16, dtypes.bfloat16)
    is_allowed = widens or out_dtype is result.dtype
    require(is_allowed, "a product of {} cannot be given as {}", result.dtype, out_dtype, error=DTypeError)
    for addend in addends:
        require_kind(addend, [result.dtype, out_dtype], "the added tensor")
        require_expandable(addend.shape, result.shape, "the added tensor")
    return contiguous(result.shape, out_dtype, device)


@rule("mm.dtype", is_product=True, flops=_flops, axes=_MATRIX_AXES)
def mm_as(input: Layout, mat2: Layout, out_dtype: DType) -> Layout:
    return _accumulated_as(mm(input, mat2), out_dtype)


@rule("bmm.dtype", is_product=True, flops=_flops, axes=_BATCHED_AXES)
def bmm_as(input: Layout, mat2: Layout, out_dtype: DType) -> Layout:
    return _accumulated_as(bmm(input, mat2), out_dtype)


@rule("addmm.dtype", is_product=True, flops=lambda mat1, mat2: _flops(mat1, mat2), axes=_ADDMM_AXES)
def addmm_as(
    input: Layout, mat1: Layout, mat2: Layout, out_dtype: DType, *, beta: Scalar = 1, alpha: Scalar = 1
) -> Layout:
    return _accumulated_as(mm(mat1, mat2), out_dtype, input)


@rule("baddbmm.dtype", is_product=True, flops=lambda batch1, batch2: _flops(batch1, batch2), axes=_BADDBMM_AXES)
def baddbmm_as(
    input: Layout, batch1: Layout, batch2: Layout, out_dtype: DType, *, beta: Scalar = 1, alpha: Scalar = 1
) -> Layout:
    return _accumulated_as(bmm(batch1, batch2), out_dtype, input)


def _matrix_vector_product(matrix: Layout, vector: Layout, *addends: Layout) -> Layout:
    (rows, inner), (other,) = axes(matrix, 2, "the matrix"), axes(vector, 1, "the vector")
    require_inner(inner, other)
    return _result((rows,), NUMBERS, matrix, vector, *addends)


@rule(
    "mv",
    out=True,
    is_product=True,
    flops=lambda input, vec: _flops(input, vec),
    axes=axis_flow("i", input="ik", vec="k", combine=Combine.SUM),
)
def mv(input: Layout, vec: Layout) -> Layout:
    return _matrix_vector_product(input, vec)


@rule(
    "addmv",
    inplace=True,
    out=True,
    is_product=True,
    flops=lambda mat, vec: _flops(mat, vec),
    axes=axis_flow("i", input="i", mat="i_"),
)
def addmv(input: Layout, mat: Layout, vec: Layout, *, beta: Scalar = 1, alpha: Scalar = 1) -> Layout:
    result = _matrix_vector_product(mat, vec, input)
    require_expandable(input.shape, result.shape, "the added tensor")
    _require_factors(result.dtype, beta, alpha)
    return result


@rule(
    "dot",
    "vdot",
    out=True,
    is_product=True,
    flops=lambda input, other: _flops(input, other),
    axes=axis_flow("", others="k", combine=Combine.SUM),
)
def dot(input: Layout, other: Layout) -> Layout:
    require_inner(axes(input, 1, "the first vector")[0], axes(other, 1, "the second vector")[0])
    return contiguous((), require_dtype(same_dtype(input, other), NUMBERS), same_device(input, other))


@rule(
    "_addmm_activation", family=Family.PRODUCT, out=True, flops=lambda mat1, mat2: _flops(mat1, mat2), axes=_ADDMM_AXES
)
def addmm_activation(input: Layout, mat1: Layout, mat2: Layout, *, use_gelu: bool = False, **factors: Scalar) -> Layout:
    return addmm(input, mat1, mat2, **factors)


@rule(
    "addbmm",
    family=Family.PRODUCT,
    inplace=True,
    out=True,
    flops=lambda batch1, batch2: _flops(batch1, batch2),
    axes=axis_flow("ij", input="ij", batch1="_i_", batch2="__j"),
)
def addbmm(input: Layout, batch1: Layout, batch2: Layout, *, beta: Scalar = 1, alpha: Scalar = 1) -> Layout:
    result = _result(_batched_shape(batch1, batch2)[1:], NUMBERS, input, batch1, batch2)
    require_expandable(input.shape, result.shape, "the added tensor")
    _require_factors(result.dtype, beta, alpha)
    return result


@rule("addr", inplace=True, out=True, casts=True, axes=axis_flow("ij", input="ij", vec1="i", vec2="j"))
def addr(input: Layout, vec1: Layout, vec2: Layout, *, beta: Scalar = 1, alpha: Scalar = 1) -> Layout:
    shape = (*axes(vec1, 1, "the first vector"), *axes(vec2, 1, "the second vector"))
    require_expandable(input.shape, shape, "the added tensor")
    dtype = require_dtype(result_type(input, vec1, vec2), dtypes.STANDARD)
    for factor in beta, alpha:
        category = scalar_category(factor)
        fits = dtype is dtypes.bool_ if category == dtypes.BOOL else category == dtypes.INTEGER or dtype.is_inexact
        require(fits, "the factor {} cannot scale a {} tensor", factor, dtype, error=DTypeError)
    column = vec1.viewed((shape[0], 1), (vec1.strides[0], 1))
    return Layout(shape, elementwise_strides(shape, [input, column, vec2]), dtype, same_device(input, vec1, vec2))


@rule("linalg_cross", out=True, axes=across_dim)
def cross(input: Layout, other: Layout, *, dim: int = -1) -> Layout:
    require(input.ndim == other.ndim, "the operands have {} and {} axes", input.ndim, other.ndim)
    for operand in input, other:
        require(operand.ndim > 0, "a 0-d tensor is no vector", error=OutOfRangeError)
        size = operand.shape[axis_of(dim, operand.ndim)]
        require(size == 3, "a cross product needs vectors of 3 elements, not {}", size)
    return _result(broadcast_shapes(input.shape, other.shape), NUMBERS, input, other)


def _unsqueezed(operand: Layout, added: Sequence[int]) -> list[Size]:
    own = iter(operand.shape)
    return [1 if axis in added else next(own) for axis in range(operand.ndim + len(added))]


def _trilinear_flops(
    i1: Layout,
    i2: Layout,
    i3: Layout,
    expand1: Sequence[int],
    expand2: Sequence[int],
    expand3: Sequence[int],
    sumdim: Sequence[int],
) -> Size:
    """The FLOPs of two products: the first two operands, summed where the third has no axis, and then the third."""
    first = broadcast_shapes(_unsqueezed(i1, expand1), _unsqueezed(i2, expand2))
    summed = [1 if axis in sumdim and axis in expand3 else size for axis, size in enumerate(first)]
    return 2 * product(first) + 2 * product(broadcast_shapes(summed, _unsqueezed(i3, expand3)))


def _trilinear_axes(
    i1: Layout, expand1: Sequence[int], expand2: Sequence[int], expand3: Sequence[int], sumdim: Sequence[int]
) -> AxisFlow:
    def without(absent: Sequence[int]) -> list[int]:
        return [axis for axis in range(i1.ndim + len(expand1)) if axis not in absent]

    operands = {"i1": without(expand1), "i2": without(expand2), "i3": without(expand3)}
    return AxisFlow(operands, [without(sumdim)], combine=[Combine.SUM])


@rule("_trilinear", family=Family.PRODUCT, flops=_trilinear_flops, axes=_trilinear_axes)
def trilinear(
    i1: Layout,
    i2: Layout,
    i3: Layout,
    expand1: Sequence[int],
    expand2: Sequence[int],
    expand3: Sequence[int],
    sumdim: Sequence[int],
    unroll_dim: int = 1,
) -> Layout:
    """The product of three tensors, each with axes of size 1 added, summed over `sumdim`."""
    rank, shapes = i1.ndim + len(expand1), []
    for operand, added in (i1, expand1), (i2, expand2), (i3, expand3):
        require(operand.ndim + len(added) == rank, "the operands do not come to the same number of axes")
        shapes.append(_unsqueezed(operand, added))
    shape = tuple(size for axis, size in enumerate(broadcast_shapes(*shapes)) if axis not in sumdim)
    return _result(shape, NUMBERS, i1, i2, i3)


@rule("_grouped_mm", family=Family.GROUPED_PRODUCT, flops=_flops)
def grouped_mm(
    input: Layout, mat2: Layout, offs: Layout | None = None, bias: Layout | None = None, out_dtype: DType | None = None
) -> Layout:
    """One product for each group. A 2-D operand holds its groups end to end, cut at `offs`."""
    for name, operand in ("the first operand", input), ("the second operand", mat2):
        require_rank(operand, (2, 3), name)
        require_kind(operand, dtypes.HALVES | {dtypes.float32}, name)
        rows, columns = operand.strides[-2:]
        require(blas_takes(operand), "{} must lie as rows or as columns", name)
        pitch = columns if known(rows == 1) and not known(columns == 1) else rows
        require(pitch * operand.dtype.itemsize % 16 == 0, "the rows of {} must be a multiple of 16 bytes apart", name)
    is_ragged = 2 in (input.ndim, mat2.ndim)
    require_argument((offs is not None) == is_ragged, "offsets go with 2-D operands, and only with those")
    require_argument(bias is None, "a grouped product takes no bias")
    require_argument(out_dtype in (None, input.dtype), "the result must have the operands' dtype")
    if 3 in (input.ndim, mat2.ndim):
        require_inner(input.shape[-1], mat2.shape[-2])
    counts = [operand.shape[0] for operand in (input, mat2) if operand.ndim == 3]
    if offs is not None:
        require_kind(offs, [dtypes.int32], "the offsets")
        counts += axes(offs, 1, "the offsets")
    require(counts[0] == counts[-1], "the numbers of groups differ: {} and {}", counts[0], counts[-1])
    shape: Shape = (input.shape[-2], mat2.shape[-1])
    if input.ndim == mat2.ndim:
        shape = (counts[0], *shape)
    alignment = 16 // input.dtype.itemsize
    padded = fresh(input, (*shape[:-1], ceildiv(shape[-1], alignment) * alignment), same_dtype(input, mat2))
    return padded.viewed(shape, padded.strides)


def _scaled_product(left: Layout, right: Layout, bias: Layout | None, dtype: DType | None) -> Layout:
    (rows, inner), (other, columns) = axes(left, 2, "the first matrix"), axes(right, 2, "the second matrix")
    require_inner(inner, other)
    for operand in left, right:
        require_kind(operand, dtypes.FLOAT8, "a scaled matrix")
    require(bias is None or bias.numel == columns, "the bias must have {} elements", columns)
    return contiguous((rows, columns), dtype or left.dtype, same_device(left, right, bias))


@rule("_scaled_mm", family=Family.PRODUCT, flops=_flops)
def scaled_mm(
    input: Layout,
    mat2: Layout,
    scale_a: Layout,
    scale_b: Layout,
    bias: Layout | None = None,
    scale_result: Layout | None = None,
    out_dtype: DType | None = None,
    use_fast_accum: bool = False,
) -> Layout:
    return _scaled_product(input, mat2, bias, out_dtype)


@rule("_scaled_mm_v2", family=Family.PRODUCT, flops=_flops)
def scaled_mm_by_recipe(
    input: Layout,
    mat2: Layout,
    scale_a: Sequence[Layout],
    recipe_a: Sequence[int],
    swizzle_a: Sequence[int],
    scale_b: Sequence[Layout],
    recipe_b: Sequence[int],
    swizzle_b: Sequence[int],
    bias: Layout | None,
    out_dtype: DType | None,
    contraction_dim: Sequence[int] = (),
    use_fast_accum: bool = False,
) -> Layout:
    return _scaled_product(input, mat2, bias, out_dtype)


@rule("_int_mm", family=Family.PRODUCT, out=True, flops=_flops, axes=_MATRIX_AXES)
def integer_product(input: Layout, mat2: Layout) -> Layout:
    require_kind(input, (dtypes.int8, dtypes.uint8), "the first matrix")
    require_kind(mat2, [dtypes.int8], "the second matrix")
    return mm(*[operand.replace(dtype=dtypes.int32) for operand in (input, mat2)])


@rule(
    "_weight_int8pack_mm",
    flops=lambda input, weight: 2 * input.numel * weight.shape[0],
    axes=axis_flow("i_", input="i_"),
)
def quantised_product(input: Layout, weight: Layout, scales: Layout) -> Layout:
    rows, inner = axes(weight, 2, "the weight")
    require_kind(weight, [dtypes.int8], "the weight")
    require(scales.numel == rows, "there must be one scale for each of the {} rows", rows)
    return mm(input, fresh(weight, (inner, rows), input.dtype))
