"""Products of matrices and vectors."""

from __future__ import annotations

from metatensor.core import dtypes
from metatensor.core.checks import choose, known, require, scratch
from metatensor.core.dtypes import DType
from metatensor.core.errors import DTypeError
from metatensor.core.layout import Layout, Shape, contiguous
from metatensor.core.operands import require_dtype, require_expandable, same_device, same_dtype
from metatensor.core.operators import rule
from metatensor.core.promotion import Scalar
from metatensor.core.strides import compare_sizes, strides_equal
from metatensor.symbolic import Size

_NO_PRODUCTS = (dtypes.bool_, dtypes.uint16, dtypes.uint32, dtypes.uint64, dtypes.complex32)
NUMBERS = frozenset(dtypes.ALL_DTYPES) - {*_NO_PRODUCTS, *dtypes.FLOAT8}
_MATRIX_NUMBERS = NUMBERS | set(dtypes.FLOAT8[:4])
# Below this many multiplications a matrix, `bmm` uses a plain loop that takes any strides.
_SMALL_PRODUCT = 400


def axes(operand: Layout, count: int, name: str) -> Shape:
    """The shape of an operand that must have `count` axes."""
    require(operand.ndim == count, "{} must be {}-D, but has shape {}", name, count, list(operand.shape))
    return operand.shape


def require_inner(left: Size, right: Size) -> None:
    require(left == right, "inner sizes differ: {} and {}", left, right)


def _result(shape: Shape, supported: frozenset[DType], *operands: Layout) -> Layout:
    dtype = same_dtype(*operands)
    # Eager looks for a kernel only when there is something to multiply.
    if dtype not in supported and not any(known(each.numel == 0) for each in operands):
        require_dtype(dtype, supported)
    return contiguous(shape, dtype, same_device(*operands))


def _require_factors(dtype: DType, *factors: Scalar) -> None:
    for factor in factors:
        fits = dtype.is_complex or not isinstance(factor, complex) or not factor.imag
        require(fits, "the factor {} cannot scale a {} tensor", factor, dtype, error=DTypeError)


def _blas_takes(operand: Layout) -> bool:
    """Whether the last two axes lie as rows or as columns without gaps inside them."""
    sizes, strides = operand.shape[-2:], operand.strides[-2:]
    for inner, outer in (1, 0), (0, 1):
        if known(strides[inner] == 1) and (
            known(strides_equal(strides[outer], sizes[inner]))
            or compare_sizes(strides[outer], sizes[inner]) >= 0
        ):
            return True
    return False


def _copy_for_blas(*operands: Layout) -> None:
    """Eager packs one matrix at a time of each operand that BLAS cannot read in place."""
    for operand in operands:
        if not _blas_takes(operand):
            scratch(operand.shape[-2] * operand.shape[-1] * operand.dtype.itemsize)


def _matrix_product(left: Layout, right: Layout, *addends: Layout) -> Layout:
    (rows, inner), (other, columns) = axes(left, 2, "the first matrix"), axes(right, 2, "the second matrix")
    require_inner(inner, other)
    _copy_for_blas(left, right)
    return _result((rows, columns), _MATRIX_NUMBERS, left, right, *addends)


@rule("mm", out=True)
def mm(input: Layout, mat2: Layout) -> Layout:
    return _matrix_product(input, mat2)


@rule("addmm", inplace=True, out=True)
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


def _batched_product(left: Layout, right: Layout, *addends: Layout) -> Layout:
    shape = _batched_shape(left, right)
    in_place = _blas_takes(left) and _blas_takes(right)
    if not in_place and choose(shape[1] * shape[2] * left.shape[2] >= _SMALL_PRODUCT, True):
        _copy_for_blas(left, right)
    return _result(shape, NUMBERS, left, right, *addends)


@rule("bmm", out=True)
def bmm(input: Layout, mat2: Layout) -> Layout:
    return _batched_product(input, mat2)


@rule("baddbmm", inplace=True, out=True)
def baddbmm(input: Layout, batch1: Layout, batch2: Layout, *, beta: Scalar = 1, alpha: Scalar = 1) -> Layout:
    result = _batched_product(batch1, batch2, input)
    require_expandable(input.shape, result.shape, "the added tensor")
    _require_factors(result.dtype, beta, alpha)
    return result


def _matrix_vector_product(matrix: Layout, vector: Layout, *addends: Layout) -> Layout:
    (rows, inner), (other,) = axes(matrix, 2, "the matrix"), axes(vector, 1, "the vector")
    require_inner(inner, other)
    if not _blas_takes(matrix):
        scratch(matrix)
    return _result((rows,), NUMBERS, matrix, vector, *addends)


@rule("mv", out=True)
def mv(input: Layout, vec: Layout) -> Layout:
    return _matrix_vector_product(input, vec)


@rule("addmv", inplace=True, out=True)
def addmv(input: Layout, mat: Layout, vec: Layout, *, beta: Scalar = 1, alpha: Scalar = 1) -> Layout:
    result = _matrix_vector_product(mat, vec, input)
    require_expandable(input.shape, result.shape, "the added tensor")
    _require_factors(result.dtype, beta, alpha)
    return result


@rule("dot", "vdot", out=True)
def dot(input: Layout, other: Layout) -> Layout:
    require_inner(axes(input, 1, "the first vector")[0], axes(other, 1, "the second vector")[0])
    return contiguous((), require_dtype(same_dtype(input, other), NUMBERS), same_device(input, other))
