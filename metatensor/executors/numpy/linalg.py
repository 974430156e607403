"""Decompositions and solvers, through NumPy's and SciPy's LAPACK."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from ...runtime.errors import RefusedValuesError
from .accumulation import summed
from .registry import Array, kernel, scipy_linalg, widened


def _lapack(name: str, *arrays: Array, **options: Any) -> Any:
    return scipy_linalg().get_lapack_funcs(name, arrays[:1])(*arrays, **options)


def _adjoint(x: Array) -> Array:
    return np.conj(x.mT)


def _each(
    outs: Sequence[Array], batch: Sequence[int], function: Callable[..., Any], *operands: tuple[Array, int]
) -> None:
    """Apply a function to each matrix of a batch. An operand comes with the number of its own axes."""
    if not any(target.size for target in outs):
        return
    arrays = [np.broadcast_to(x, (*batch, *x.shape[x.ndim - own :])) for x, own in operands]
    for position in np.ndindex(*batch):
        for out, result in zip(outs, function(*[x[position] for x in arrays])):
            out[position] = result


def require_success(status: Array, function: str) -> None:
    """Refuse a batch in which LAPACK could not factorise a matrix, as a status other than 0 shows."""
    failed = np.flatnonzero(status)
    if failed.size:
        which = f"matrix {failed[0]} of the batch" if status.ndim else "the matrix"
        defect = "not positive definite" if "cholesky" in function else "singular"
        raise RefusedValuesError(f"{function}: {which} is {defect}")


def _require_pivots(pivots: Array, factors: Array) -> None:
    """Refuse pivots that are out of range, which LAPACK would follow outside the matrix."""
    if pivots.size and not 1 <= pivots.min() <= pivots.max() <= factors.shape[-2]:
        raise IndexError(f"pivots must be from 1 to {factors.shape[-2]}")


def _factor(x: Array) -> Any:
    if not x.size:
        return x, 0, 0
    factors, pivots, info = _lapack("getrf", x)
    return factors, pivots + 1, info


@kernel("linalg_lu_factor_ex")
def lu_factor(out: Any, x: Array, check_errors: bool = False, **_: bool) -> None:
    _each(out, x.shape[:-2], _factor, (x, 2))
    if check_errors:
        require_success(out[-1], "linalg.lu_factor_ex")


def _permutation(pivots: Array, size: int) -> Array:
    order = np.arange(size)
    for row, pivot in enumerate(pivots - 1):
        order[[row, pivot]] = order[[pivot, row]]
    return np.eye(size)[:, order]


@kernel("lu_unpack")
def lu_unpack(out: Any, factors: Array, pivots: Array, *_: bool) -> None:
    rows, rank = factors.shape[-2], min(factors.shape[-2:])
    if out[0].size:
        _each(out[:1], factors.shape[:-2], lambda swaps: [_permutation(swaps, rows)], (pivots, 1))
    if out[1].size:
        out[1][...], out[2][...] = (
            np.tril(factors[..., :rank], -1) + np.eye(rows, rank),
            np.triu(factors[..., :rank, :]),
        )


def _factors_of(x: Array) -> Any:
    parts = (np.empty_like(x), np.empty((*x.shape[:-2], min(x.shape[-2:])), np.int32), np.empty(x.shape[:-2], np.int32))
    lu_factor(parts, x)
    return parts


def _determinant_factors(x: Array) -> Any:
    """The LU factors and pivots as autograd expects them: of the transpose if the matrix is real and contiguous."""
    return _factors_of(x.mT if x.flags.c_contiguous and x.dtype.kind != "c" else x)[:2]


kernel("linalg_lu")(lambda out, x, **_: lu_unpack(out, *_factors_of(x)[:2]))
kernel("_linalg_det")(lambda out, x: (np.linalg.det(x), *_determinant_factors(x)))
kernel("_linalg_slogdet")(lambda out, x: (*np.linalg.slogdet(x), *_determinant_factors(x)))


@kernel("linalg_lu_solve")
def lu_solve(out: Array, factors: Array, pivots: Array, sides: Array, left: bool = True, adjoint: bool = False) -> None:
    _require_pivots(pivots, factors)

    def solve_one(factors: Array, pivots: Array, sides: Array) -> Any:
        solved = _lapack("getrs", factors, pivots - 1, sides if left else _adjoint(sides), trans=2 * (adjoint == left))[
            0
        ]
        return [solved if left else _adjoint(solved)]

    _each([out], out.shape[:-2], solve_one, (factors, 2), (pivots, 1), (sides, 2))


@kernel("_linalg_solve_ex")
def solve(out: Any, system: Array, sides: Array, left: bool = True, check_errors: bool = False) -> None:
    lu_factor(out[1:], system, check_errors)
    is_vectors = sides.ndim == 1 or sides.shape == system.shape[:-1]
    if out[0].size:
        lu_solve(
            out[0][..., None] if is_vectors else out[0], out[1], out[2], sides[..., None] if is_vectors else sides, left
        )


@kernel("linalg_inv_ex")
def inverse(out: Any, x: Array, check_errors: bool = False) -> None:
    factors, pivots, out[1][...] = _factors_of(x)
    if check_errors:
        require_success(out[1], "linalg.inv_ex")
    if x.size:
        lu_solve(out[0], factors, pivots, np.eye(x.shape[-1], dtype=x.dtype))


@kernel("linalg_solve_triangular")
def solve_triangular(
    out: Array, system: Array, sides: Array, upper: bool, left: bool = True, unitriangular: bool = False
) -> None:
    if not left:
        out, system, sides, upper = out.mT, system.mT, sides.mT, not upper
    solve_one = partial(_lapack, "trtrs", lower=not upper, unitdiag=unitriangular)
    _each([out], out.shape[:-2], solve_one, (system, 2), (sides, 2))


@kernel("triangular_solve")
def triangular_solve(
    out: Any, sides: Array, system: Array, upper: bool = True, transpose: bool = False, unit: bool = False
) -> None:
    out[1][...] = system
    if out[0].size:
        solve_triangular(out[0], system.mT if transpose else system, sides, upper != transpose, True, unit)


def _cholesky(x: Array, upper: bool) -> Any:
    if not x.size:
        return x, 0
    factor, status = _lapack("potrf", x, lower=not upper)
    # Not every LAPACK stops at a NaN, as eager's does.
    (undefined,) = np.nonzero(np.isnan(np.diagonal(factor)))
    return factor, undefined[0] + 1 if undefined.size and not status else status


@kernel("linalg_cholesky_ex")
def cholesky_with_status(out: Any, x: Array, upper: bool = False, check_errors: bool = False) -> None:
    _each(out, x.shape[:-2], partial(_cholesky, upper=upper), (x, 2))
    if check_errors:
        require_success(out[-1], "linalg.cholesky_ex")


kernel("cholesky")(lambda out, x, upper=False: np.linalg.cholesky(x, upper=upper))


@kernel("cholesky_solve")
def cholesky_solve(out: Array, sides: Array, factor: Array, upper: bool = False) -> None:
    _each([out], out.shape[:-2], partial(_lapack, "potrs", lower=not upper), (factor, 2), (sides, 2))


@kernel("cholesky_inverse")
def cholesky_inverse(out: Array, x: Array, upper: bool = False) -> None:
    require_success(np.any(np.linalg.diagonal(x) == 0, -1), "the inverse of a factor")
    cholesky_solve(out, np.eye(x.shape[-1], dtype=x.dtype), x, upper)


def _symmetric_routine(x: Array, hermitian: bool) -> str:
    return "he" if hermitian and x.dtype.kind == "c" else "sy"


@kernel("linalg_ldl_factor_ex")
def ldl_factor(out: Any, x: Array, hermitian: bool = False, check_errors: bool = False) -> None:
    routine = partial(_lapack, f"{_symmetric_routine(x, hermitian)}trf", lower=True)
    _each(out, x.shape[:-2], lambda matrix: routine(np.tril(matrix)) if matrix.size else (matrix, 0, 0), (x, 2))
    if check_errors:
        require_success(out[-1], "linalg.ldl_factor_ex")


@kernel("linalg_ldl_solve")
def ldl_solve(out: Array, factors: Array, pivots: Array, sides: Array, hermitian: bool = False) -> None:
    _require_pivots(np.abs(pivots), factors)
    routine = partial(_lapack, f"{_symmetric_routine(factors, hermitian)}trs", lower=True)
    _each([out], out.shape[:-2], routine, (factors, 2), (pivots, 1), (sides, 2))


@kernel("_linalg_eigh")
def eigh(out: Any, x: Array, triangle: Any = "L", compute_v: bool = True) -> Any:
    return np.linalg.eigh(x, triangle) if compute_v else (np.linalg.eigvalsh(x, triangle), 0)


@kernel("_linalg_svd")
def svd(out: Any, x: Array, full_matrices: bool = False, compute_uv: bool = True, driver: str | None = None) -> Any:
    return np.linalg.svd(x, full_matrices) if compute_uv else (0, np.linalg.svdvals(x), 0)


@kernel("linalg_matrix_sqrth")
def hermitian_root(out: Array, x: Array) -> Any:
    values, vectors = np.linalg.eigh(x)
    return vectors * np.sqrt(np.maximum(values, 0))[..., None, :] @ _adjoint(vectors)


@kernel("linalg_polar")
def polar(out: Any, x: Array) -> Any:
    left, values, right = np.linalg.svd(x, full_matrices=False)
    return left @ right, _adjoint(right) * values[..., None, :] @ right


kernel("linalg_eig")(lambda out, x: np.linalg.eig(x))
kernel("linalg_eigvals", "_linalg_eigvals")(lambda out, x: np.linalg.eigvals(x))
kernel("linalg_qr")(lambda out, x, mode="reduced": (0, np.linalg.qr(x, mode)) if mode == "r" else np.linalg.qr(x, mode))
kernel("linalg_matrix_exp")(lambda out, x: scipy_linalg().expm(widened(x)))
kernel("geqrf")(lambda out, x: _each(out, x.shape[:-2], partial(_lapack, "geqrf"), (x, 2)))


def _reflections(reflectors: Array, tau: Array) -> Array:
    size = reflectors.shape[-2]
    vectors = np.tril(reflectors, -1) + np.eye(*reflectors.shape[-2:])
    product = np.broadcast_to(np.eye(size), (*reflectors.shape[:-2], size, size))
    for column in range(tau.shape[-1]):
        vector = vectors[..., column : column + 1]
        product = product - tau[..., column, None, None] * (product @ vector) @ _adjoint(vector)
    return product


kernel("linalg_householder_product")(lambda out, x, tau: _reflections(x, tau)[..., : x.shape[-1]])


@kernel("ormqr")
def ormqr(out: Array, x: Array, tau: Array, other: Array, left: bool = True, transpose: bool = False) -> Array:
    product = _adjoint(_reflections(x, tau)) if transpose else _reflections(x, tau)
    return product @ other if left else other @ product


@kernel("linalg_pinv.atol_rtol_tensor")
def pinv(out: Array, x: Array, atol: Array | None = None, rtol: Array | None = None, hermitian: bool = False) -> Array:
    left, values, right = np.linalg.svd(x, False, hermitian=hermitian)
    absolute = np.asarray(0 if atol is None else atol)
    relative = np.where(absolute > 0, 0, np.finfo(values.dtype).eps * max(x.shape[-2:])) if rtol is None else rtol
    cutoff = np.maximum(absolute, relative * values[..., 0])[..., None]
    return _adjoint(right) * np.where(values > cutoff, 1 / values, 0)[..., None, :] @ _adjoint(left)


@kernel("linalg_lstsq")
def lstsq(out: Any, system: Array, sides: Array, rcond: Any = None, driver: str | None = None) -> Any:
    is_vectors = out[0].ndim < system.ndim
    sides = sides[..., None] if is_vectors else sides
    solution = np.linalg.pinv(system, rtol=rcond) @ sides
    residuals = summed(np.abs(system @ solution - sides) ** 2, -2)
    extras = (residuals, np.linalg.matrix_rank(system, rtol=rcond) if system.size else 0, np.linalg.svdvals(system))
    return solution[..., 0] if is_vectors else solution, *[
        extra if wanted.size else 0 for extra, wanted in zip(extras, out[1:])
    ]
