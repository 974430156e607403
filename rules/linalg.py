"""Decompositions and solvers. LAPACK leaves its matrices column by column."""

from __future__ import annotations

from collections.abc import Sequence

from metatensor.core.axis_flows import all_but_last, axis_flow
from metatensor.core.checks import require
from metatensor.core.devices import CPU
from metatensor.core.dtypes import COMPLEXES, FULL_FLOATS, INTS, DType, int32, int64
from metatensor.core.layout import Layout, Shape, dense_strides
from metatensor.core.operands import (
    broadcast_shapes,
    require_argument,
    require_dtype,
    require_kind,
    require_shape,
    same_device,
    same_dtype,
)
from metatensor.core.promotion import accumulation_type
from metatensor.core.registry import rule
from metatensor.core.strides import fresh, like, packed
from metatensor.core.traits import AxisFlow
from metatensor.symbolic import Size, all_of, maximum, minimum

_LAPACK = FULL_FLOATS | COMPLEXES
Layouts = tuple[Layout, ...]
_MATRIX_AND_STATUS = axis_flow("...__", "...", input="...__")


def _matrices(operand: Layout, name: str = "the input") -> tuple[Shape, Size, Size]:
    require(operand.ndim >= 2, "{} needs 2 axes at least, but has shape {}", name, list(operand.shape))
    require_dtype(operand.dtype, _LAPACK)
    return operand.shape[:-2], operand.shape[-2], operand.shape[-1]


def _squares(operand: Layout, name: str = "the input") -> tuple[Shape, Size]:
    batch, rows, columns = _matrices(operand, name)
    require(rows == columns, "{} must be square, not {} by {}", name, rows, columns)
    return batch, rows


def by_columns(model: Layout, shape: Sequence[Size], dtype: DType | None = None) -> Layout:
    """As `fresh`, but with each matrix laid out column by column."""
    rank = len(shape)
    order = [*range(rank - 2), rank - 1, rank - 2] if rank > 1 else None
    return Layout(shape, dense_strides(shape, order), dtype or model.dtype, model.device)


def _solution_shape(system: Layout, sides: Layout, left: bool = True) -> Shape:
    (batch, order), (others, rows, columns) = (_squares(system, "the matrix"), _matrices(sides, "the right side"))
    require(
        order == (rows if left else columns), "a system of order {} does not go with {} by {}", order, rows, columns
    )
    same_dtype(system, sides)
    same_device(system, sides)
    return (*broadcast_shapes(batch, others), rows, columns)


@rule("linalg_lu_factor_ex", out=True, axes=axis_flow("...__", "..._", "...", input="...__"))
def lu_factor(input: Layout, *, pivot: bool = True, check_errors: bool = False) -> Layouts:
    batch, rows, columns = _matrices(input)
    require_argument(pivot or input.device != CPU, "the CPU cannot factor without pivoting")
    pivots = fresh(input, (*batch, minimum(rows, columns)), int32)
    return by_columns(input, input.shape), pivots, fresh(input, batch, int32)


@rule("linalg_lu", out=True, axes=all_but_last(2))
def lu(input: Layout, *, pivot: bool = True) -> Layouts:
    factors, pivots, _ = lu_factor(input, pivot=pivot)
    return lu_unpack(factors, pivots, True, pivot)


@rule("lu_unpack", out=True)
def lu_unpack(factors: Layout, pivots: Layout, unpack_data: bool = True, unpack_pivots: bool = True) -> Layouts:
    batch, rows, columns = _matrices(factors)
    rank, nothing = minimum(rows, columns), fresh(factors, [0])
    if unpack_pivots:
        require_kind(pivots, [int32], "the pivots")
    triangles = [
        fresh(factors, (*batch, *shape)) if unpack_data else nothing for shape in ((rows, rank), (rank, columns))
    ]
    return fresh(factors, (*batch, rows, rows)) if unpack_pivots else nothing, *triangles


@rule("linalg_lu_solve", out=True)
def lu_solve(factors: Layout, pivots: Layout, sides: Layout, *, left: bool = True, adjoint: bool = False) -> Layout:
    shape = _solution_shape(factors, sides, left)
    require_kind(pivots, [int32], "the pivots")
    require_shape(pivots, factors.shape[:-1], "the pivots")
    return by_columns(sides, shape) if left else fresh(sides, shape)


@rule("_linalg_det", out=True, axes=axis_flow("...", "...__", "..._", input="...__"))
def det(input: Layout) -> Layouts:
    return fresh(input, _squares(input)[0]), *lu_factor(input)[:2]


@rule("_linalg_slogdet", out=True, axes=axis_flow("...", "...", "...__", "..._", input="...__"))
def slogdet(input: Layout) -> Layouts:
    sign, *factors = det(input)
    return sign, packed(sign, sign.dtype.to_real()), *factors


def _is_vectors(system: Layout, sides: Layout) -> bool:
    if sides.ndim == 1:
        return True
    return sides.ndim == system.ndim - 1 and bool(all_of(a == b for a, b in zip(sides.shape, system.shape)))


def _solved_axes(system: Layout, sides: Layout, result: Layouts) -> AxisFlow:
    own = "..._" if result[0].ndim < max(system.ndim, sides.ndim) else "...__"
    return axis_flow(own, "...__", "..._", "...", system="...__", sides=own)


@rule("_linalg_solve_ex", out=True, axes=_solved_axes)
def solve(system: Layout, sides: Layout, *, left: bool = True, check_errors: bool = False) -> Layouts:
    _squares(system, "the matrix")
    if _is_vectors(system, sides):
        require_argument(left, "vectors can only stand to the right of the matrix")
        result = by_columns(sides, _solution_shape(system, fresh(sides, (*sides.shape, 1)))[:-1])
    else:
        shape = _solution_shape(system, sides, left)
        result = by_columns(sides, shape) if left else fresh(sides, shape)
    return result, *lu_factor(system)


@rule("linalg_solve_triangular", out=True, axes=all_but_last(2))
def solve_triangular(
    system: Layout, sides: Layout, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Layout:
    return by_columns(sides, _solution_shape(system, sides, left))


@rule("cholesky_solve", out=True, copies_into_out=True, axes=all_but_last(2))
def cholesky_solve(sides: Layout, factor: Layout, upper: bool = False) -> Layout:
    return by_columns(sides, _solution_shape(factor, sides))


@rule("triangular_solve", out=True)
def triangular_solve(sides: Layout, system: Layout, *_: bool) -> Layouts:
    result = cholesky_solve(sides, system)
    return result, by_columns(system, (*result.shape[:-2], *system.shape[-2:]))


@rule("linalg_cholesky_ex", "linalg_inv_ex", out=True, axes=_MATRIX_AND_STATUS)
def square_with_status(input: Layout, **_: bool) -> Layouts:
    """A matrix as large as the input, and LAPACK's status for each member of the batch."""
    batch, _order = _squares(input)
    return by_columns(input, input.shape), fresh(input, batch, int32)


@rule("cholesky", "cholesky_inverse", out=True, axes=all_but_last(2))
def cholesky(input: Layout, upper: bool = False) -> Layout:
    return square_with_status(input)[0]


@rule("linalg_ldl_factor_ex", out=True)
def ldl_factor(input: Layout, **_: bool) -> Layouts:
    _squares(input)
    return lu_factor(input)


@rule("linalg_ldl_solve", out=True)
def ldl_solve(factors: Layout, pivots: Layout, sides: Layout, *, hermitian: bool = False) -> Layout:
    require_shape(pivots, factors.shape[:-1], "the pivots")
    require_kind(pivots, INTS, "the pivots")
    return cholesky_solve(sides, factors)


@rule("_linalg_eigh", out=True, axes=axis_flow("..._", "...__", input="...__"))
def eigh(input: Layout, triangle: str = "L", compute_v: bool = True) -> Layouts:
    _squares(input)
    require_argument(triangle.upper() in ("L", "U"), "UPLO is L or U, not {!r}", triangle)
    values = fresh(input, input.shape[:-1], input.dtype.to_real())
    return values, by_columns(input, input.shape if compute_v else [0])


@rule("linalg_eig", out=True, axes=axis_flow("..._", "...__", input="...__"))
def eig(input: Layout) -> Layouts:
    values = eigvals(input)
    return values, by_columns(values, input.shape)


@rule("_linalg_eigvals", "linalg_eigvals", out=True, axes=axis_flow("..._", input="...__"))
def eigvals(input: Layout) -> Layout:
    _squares(input)
    return fresh(input, input.shape[:-1], input.dtype.to_complex())


@rule("_linalg_svd", out=True, axes=axis_flow("...__", "..._", "...__", input="...__"))
def svd(input: Layout, full_matrices: bool = False, compute_uv: bool = True, *, driver: str | None = None) -> Layouts:
    batch, rows, columns = _matrices(input)
    require_argument(driver is None or input.device != CPU, "the CPU has no choice of driver")
    rank = minimum(rows, columns)
    values = fresh(input, (*batch, rank), input.dtype.to_real())
    if not compute_uv:
        return fresh(input, [0]), values, fresh(input, [0])
    left = by_columns(input, (*batch, rows, rows if full_matrices else rank))
    right_shape = (*batch, columns if full_matrices else rank, columns)
    return left, values, by_columns(input, right_shape) if input.device == CPU else fresh(input, right_shape)


@rule("linalg_qr", out=True, axes=all_but_last(2))
def qr(input: Layout, mode: str = "reduced") -> Layouts:
    batch, rows, columns = _matrices(input)
    require_argument(mode in ("reduced", "complete", "r"), "mode is reduced, complete or r, not {!r}", mode)
    inner = rows if mode == "complete" else minimum(rows, columns)
    return by_columns(input, [0] if mode == "r" else (*batch, rows, inner)), by_columns(input, (*batch, inner, columns))


@rule("geqrf", out=True)
def geqrf(input: Layout) -> Layouts:
    batch, rows, columns = _matrices(input)
    return by_columns(input, input.shape), fresh(input, (*batch, minimum(rows, columns)))


def _require_reflectors(input: Layout, tau: Layout, most: Size) -> None:
    require(tau.ndim == input.ndim - 1, "tau must have one axis less than the reflectors")
    require_shape(tau, (*input.shape[:-2], tau.shape[-1]), "tau")
    require(tau.shape[-1] <= most, "there can be {} reflectors at most, not {}", most, tau.shape[-1])
    same_dtype(input, tau)


@rule("linalg_householder_product", out=True)
def householder_product(input: Layout, tau: Layout) -> Layout:
    _, rows, columns = _matrices(input)
    require(rows >= columns, "the input cannot be wider than tall, as {} by {} is", rows, columns)
    _require_reflectors(input, tau, columns)
    return by_columns(input, input.shape)


@rule("ormqr", out=True)
def ormqr(input: Layout, tau: Layout, other: Layout, left: bool = True, transpose: bool = False) -> Layout:
    batch, rows, columns = _matrices(input)
    _, other_rows, other_columns = _matrices(other, "the other matrix")
    require_shape(other, (*batch, rows, other_columns) if left else (*batch, other_rows, rows), "the other matrix")
    _require_reflectors(input, tau, minimum(rows, columns))
    return by_columns(other, other.shape, same_dtype(input, other))


@rule("linalg_pinv.atol_rtol_tensor", out=True, casts=True, axes=axis_flow("...__", input="...__"))
def pinv(input: Layout, *, hermitian: bool = False, **_: Layout | None) -> Layout:
    batch, rows, columns = _matrices(input)
    if hermitian:
        _squares(input)
    return fresh(input, (*batch, columns, rows))


@rule("linalg_matrix_exp", axes=all_but_last(2))
def matrix_exp(input: Layout) -> Layout:
    _squares(like(input, accumulation_type(input.dtype)))
    return packed(input)


@rule("linalg_matrix_sqrth", out=True)
def hermitian_root(input: Layout) -> Layout:
    _squares(input)
    return packed(input)


@rule("linalg_polar", out=True)
def polar(input: Layout) -> Layouts:
    batch, rows, columns = _matrices(input)
    require(rows >= columns, "a matrix of {} by {} is wider than it is tall", rows, columns)
    return packed(input), fresh(input, (*batch, columns, columns))


@rule("linalg_lstsq", out=True)
def lstsq(system: Layout, sides: Layout, rcond: float | None = None, *, driver: str | None = None) -> Layouts:
    """The solution, the residuals, the rank and the singular values. Those that the driver skips are empty."""
    own_batch, rows, columns = _matrices(system)
    driver = (driver or ("gelsy" if system.device == CPU else "gels")).lower()
    require_argument(driver in ("gels", "gelsy", "gelsd", "gelss"), "there is no driver {!r}", driver)
    require(system.ndim - sides.ndim in (0, 1), "the right side must have the matrix's axes, or one less")
    is_vectors = _is_vectors(system, sides)
    others, height, count = _matrices(fresh(sides, (*sides.shape, 1)) if is_vectors else sides, "the right side")
    require(height == rows, "the matrix has {} rows, the right side {}", rows, height)
    batch, real = broadcast_shapes(own_batch, others), same_dtype(system, sides).to_real()
    # The solution is cut out of the buffer that held the right side.
    buffer = by_columns(system, (*batch, maximum(rows, columns), count))
    if is_vectors:
        solution = buffer.viewed((*batch, columns), buffer.strides[:-1])
    else:
        solution = buffer.viewed((*batch, columns, count), buffer.strides)
    has_residuals = driver != "gelsy" and bool(rows > columns)
    return (
        solution,
        fresh(system, (*batch, count) if has_residuals else [0], real),
        fresh(system, [0] if driver == "gels" else own_batch, int64),
        fresh(system, (*own_batch, minimum(rows, columns)) if driver in ("gelsd", "gelss") else [0], real),
    )
