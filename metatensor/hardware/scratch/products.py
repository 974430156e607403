"""Scratch of matrix products, inverses and Fourier transforms."""

from __future__ import annotations

from collections.abc import Sequence

from ...core.checks import choose
from ...core.devices import CPU
from ...core.dtypes import int32
from ...core.kernels import blas_takes
from ...core.layout import Layout
from ...core.operands import broadcast_shapes
from ...symbolic import Size, product, total
from .registry import copies, model

# Below this many multiplications a matrix, `bmm` uses a plain loop that takes any strides.
_SMALL_PRODUCT = 400


def _packed_for_blas(*operands: Layout) -> Size:
    """Eager packs one matrix at a time of each operand that BLAS cannot read in place."""
    return total(product(each.shape[-2:]) * each.dtype.itemsize for each in operands if not blas_takes(each))


@model("mm")
def mm(input: Layout, mat2: Layout) -> Size:
    return _packed_for_blas(input, mat2)


@model("addmm", "_addmm_activation")
def addmm(mat1: Layout, mat2: Layout) -> Size:
    return _packed_for_blas(mat1, mat2)


@model("bmm")
def bmm(input: Layout, mat2: Layout) -> Size:
    if blas_takes(input) and blas_takes(mat2):
        return 0
    if input.device != CPU:
        # cuBLAS takes the whole batch at once.
        return copies(*[operand for operand in (input, mat2) if not blas_takes(operand)])
    _, rows, inner = input.shape
    uses_blas = choose(rows * inner * mat2.shape[2] >= _SMALL_PRODUCT, True)
    return _packed_for_blas(input, mat2) if uses_blas else 0


@model("baddbmm")
def baddbmm(batch1: Layout, batch2: Layout) -> Size:
    return bmm(batch1, batch2)


@model("mv", "_weight_int8pack_mm")
def first_matrix(input: Layout) -> Size:
    return _packed_for_blas(input)


@model("addmv")
def addmv(mat: Layout) -> Size:
    return _packed_for_blas(mat)


@model("_int_mm")
def integer_product(input: Layout, mat2: Layout) -> Size:
    return _packed_for_blas(input.replace(dtype=int32), mat2.replace(dtype=int32))


def _with_unit_axes(operand: Layout, added: Sequence[int]) -> list[Size]:
    own = iter(operand.shape)
    return [1 if axis in added else next(own) for axis in range(operand.ndim + len(added))]


@model("_trilinear")
def trilinear(
    i1: Layout,
    i2: Layout,
    expand1: Sequence[int],
    expand2: Sequence[int],
    expand3: Sequence[int],
    sumdim: Sequence[int],
    unroll_dim: int,
) -> Size:
    """For each position of the unrolled axis, the first two operands are multiplied and summed as far as can be."""
    shape = broadcast_shapes(_with_unit_axes(i1, expand1), _with_unit_axes(i2, expand2))
    gone = {unroll_dim, *[axis for axis in sumdim if axis in expand3]}
    return product(size for axis, size in enumerate(shape) if axis not in gone) * i1.dtype.itemsize


@model("linalg_inv_ex")
def inverse(input: Layout) -> Size:
    """The LU factors."""
    return input.nbytes


@model("_fft_c2r")
def complex_to_real(input: Layout, dim: Sequence[int]) -> Size:
    """The other axes go first, and their result is copied to bring the last one innermost."""
    return 2 * input.nbytes if len(dim) > 1 else 0
