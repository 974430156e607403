"""Linear algebra on MetaTensors, with the arguments of `torch.linalg`."""

from __future__ import annotations

from functools import reduce
from typing import NamedTuple

from ..symbolic import maximum
from . import creation, decompositions
from .adapter import call, tensor_from
from .aliases import Axes, DTypeLike
from .products import matmul
from .shaping import size_list
from .tensor import MetaTensor


class SVD(NamedTuple):
    U: MetaTensor
    S: MetaTensor
    Vh: MetaTensor


class QR(NamedTuple):
    Q: MetaTensor
    R: MetaTensor


class Eigen(NamedTuple):
    eigenvalues: MetaTensor
    eigenvectors: MetaTensor


class SignedLog(NamedTuple):
    sign: MetaTensor
    logabsdet: MetaTensor


def _first(name: str, *args: object, **kwargs: object) -> MetaTensor:
    """The first result of an operator whose others are status codes or by-products."""
    result: MetaTensor = call(name, *args, **kwargs)[0]
    return result


def _checked(function: str, name: str, A: MetaTensor, *args: object, **kwargs: object) -> MetaTensor:
    """The first result of an operator whose last is a status code, which a run then checks."""
    results: tuple[MetaTensor, ...] = call(name, A, *args, **kwargs)
    call("_linalg_check_errors", results[-1], function, is_matrix=A.ndim == 2)
    return results[0]


def vector_norm(
    x: MetaTensor, ord: float = 2, dim: Axes | None = None, keepdim: bool = False, *, dtype: DTypeLike | None = None
) -> MetaTensor:
    """The norm of order `ord` of the elements along `dim`, or of all, taken as one vector."""
    return x.norm(ord, dim, keepdim, dtype)


def matrix_norm(A: MetaTensor, ord: float | str = "fro", dim: Axes = (-2, -1), keepdim: bool = False) -> MetaTensor:
    """A norm of the matrices in the two axes `dim`, of order "fro", "nuc", or plus or minus 1, 2 or infinity."""
    if ord == "fro":
        return A.norm(2, dim, keepdim)
    return decompositions.matrix_norm(
        A,
        ord,
        size_list([dim]),
        keepdim,
        singular_values=svdvals,
        absolute_sums=lambda matrix, axis: matrix.abs().sum(axis),
    )


def norm(A: MetaTensor, ord: float | str | None = None, dim: Axes | None = None, keepdim: bool = False) -> MetaTensor:
    """`vector_norm` over one axis or without `ord`, and `matrix_norm` over two axes."""
    count = A.ndim if dim is None else len(size_list([dim]))
    if ord is None or count == 1:
        return A.norm(ord, dim, keepdim)
    return matrix_norm(A, ord, dim or (-2, -1), keepdim)


def svd(A: MetaTensor, full_matrices: bool = True) -> SVD:
    """`U`, `S` and `Vh` with `A = U @ diag(S) @ Vh`. With `full_matrices`, `U` and `Vh` are square."""
    return SVD(*call("_linalg_svd", A, full_matrices))


def svdvals(A: MetaTensor) -> MetaTensor:
    """The singular values of each matrix, from the largest down."""
    full_matrices = compute_uv = False
    return SVD(*call("_linalg_svd", A, full_matrices, compute_uv)).S


def qr(A: MetaTensor, mode: str = "reduced") -> QR:
    """An orthonormal `Q` and an upper triangular `R` with `A = Q @ R`. The modes are "reduced", "complete" and "r"."""
    return QR(*call("linalg_qr", A, mode))


def eigh(A: MetaTensor, UPLO: str = "L") -> Eigen:
    """The `eigenvalues`, ascending, and `eigenvectors` of a Hermitian matrix, read from its triangle `UPLO`."""
    return Eigen(*call("_linalg_eigh", A, UPLO))


def eigvalsh(A: MetaTensor, UPLO: str = "L") -> MetaTensor:
    """The eigenvalues of a Hermitian matrix, ascending, read from its triangle `UPLO`."""
    return _first("_linalg_eigh", A, UPLO, False)


def eig(A: MetaTensor) -> Eigen:
    """The `eigenvalues` and `eigenvectors` of a square matrix. Both are complex, whatever the input."""
    return Eigen(*call("linalg_eig", A))


def eigvals(A: MetaTensor) -> MetaTensor:
    """The eigenvalues of a square matrix. They are complex, whatever the input."""
    return tensor_from("linalg_eigvals", A)


def cholesky(A: MetaTensor, *, upper: bool = False) -> MetaTensor:
    """The lower triangular L with `A = L @ L.mH`, or with `upper`, `L.mH`. `A` must be positive definite."""
    return _checked("linalg.cholesky", "linalg_cholesky_ex", A, upper=upper)


def inv(A: MetaTensor) -> MetaTensor:
    """The inverse of each square matrix. A run raises if there is none."""
    return _checked("linalg.inv", "linalg_inv_ex", A)


def pinv(A: MetaTensor, *, atol: float | None = None, rtol: float | None = None, hermitian: bool = False) -> MetaTensor:
    """The pseudo-inverse. Singular values below `atol`, or below `rtol` times the largest, count as 0."""
    absolute, relative = (
        None if tolerance is None else creation.full((), tolerance, dtype="float64") for tolerance in (atol, rtol)
    )
    return tensor_from("linalg_pinv.atol_rtol_tensor", A, atol=absolute, rtol=relative, hermitian=hermitian)


def det(A: MetaTensor) -> MetaTensor:
    """The determinant of each square matrix."""
    return _first("_linalg_det", A)


def slogdet(A: MetaTensor) -> SignedLog:
    """The `sign` of each determinant and the logarithm of its magnitude, `logabsdet`."""
    return SignedLog(*call("_linalg_slogdet", A)[:2])


def solve(A: MetaTensor, B: MetaTensor, *, left: bool = True) -> MetaTensor:
    """X with `A @ X = B`, or unless `left`, with `X @ A = B`. A run raises if `A` is singular."""
    return _checked("linalg.solve", "_linalg_solve_ex", A, B, left=left)


def solve_triangular(
    A: MetaTensor, B: MetaTensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> MetaTensor:
    """`solve` for an `A` of which only one triangle is read. With `unitriangular`, its diagonal counts as ones."""
    return tensor_from("linalg_solve_triangular", A, B, upper=upper, left=left, unitriangular=unitriangular)


class LeastSquares(NamedTuple):
    solution: MetaTensor
    residuals: MetaTensor
    rank: MetaTensor
    singular_values: MetaTensor


def lstsq(A: MetaTensor, B: MetaTensor, rcond: float | None = None, *, driver: str | None = None) -> LeastSquares:
    """The `solution` X that minimises the norm of `A @ X - B`.

    Depending on `driver`, `residuals`, `rank` and `singular_values` are filled in or empty.
    """
    return LeastSquares(*call("linalg_lstsq", A, B, rcond, driver=driver))


def lu(A: MetaTensor) -> tuple[MetaTensor, ...]:
    """A plain tuple of a permutation matrix P and triangular L and U with `A = P @ L @ U`."""
    return tuple(call("linalg_lu", A))


def lu_factor(A: MetaTensor) -> tuple[MetaTensor, ...]:
    """A plain tuple of L and U packed into one matrix, and the pivots, as `lu_solve` takes them."""
    return tuple(call("linalg_lu_factor_ex", A)[:2])


def lu_solve(
    LU: MetaTensor, pivots: MetaTensor, B: MetaTensor, *, left: bool = True, adjoint: bool = False
) -> MetaTensor:
    """`solve` from the results of `lu_factor`. With `adjoint`, for the matrix's conjugate transpose."""
    return tensor_from("linalg_lu_solve", LU, pivots, B, left=left, adjoint=adjoint)


def matrix_rank(A: MetaTensor, *, atol: float = 0.0, rtol: float | None = None) -> MetaTensor:
    """How many singular values exceed both `atol`, and `rtol` times the largest one."""
    values = svdvals(A)
    precision = 2.0 ** (-23 if values.dtype == "float32" else -52)
    if rtol is None:
        rtol = 0.0 if atol else precision * maximum(*A.shape[-2:])
    return (values > (values[..., :1] * rtol).clamp_min(atol)).sum(-1)  # type: ignore[no-any-return]


def matrix_power(A: MetaTensor, n: int) -> MetaTensor:
    """The product of `n` copies of a square matrix, or for a negative `n`, of its inverse."""
    if n < 0:
        return matrix_power(inv(A), -n)
    if n == 0:
        return creation.eye(A.shape[-1], dtype=A.dtype, device=A.device).expand(A.shape).clone()
    if n == 1:
        return A.clone()
    half = matrix_power(A @ A, n // 2)
    return half @ A if n % 2 else half


def matrix_exp(A: MetaTensor) -> MetaTensor:
    """The exponential of each square matrix, as a matrix and not element by element."""
    return tensor_from("linalg_matrix_exp", A)


def cross(input: MetaTensor, other: MetaTensor, *, dim: int = -1) -> MetaTensor:
    """The cross products of the vectors of 3 elements along `dim`."""
    return tensor_from("linalg_cross", input, other, dim=dim)


def vecdot(x: MetaTensor, y: MetaTensor, *, dim: int = -1) -> MetaTensor:
    """The dot products of the vectors along `dim`, with `x` conjugated."""
    return (x.conj() * y).sum(dim)


def multi_dot(tensors: list[MetaTensor]) -> MetaTensor:
    """The product of a chain of matrices. Unlike PyTorch's, it always goes from left to right."""
    return reduce(matmul, tensors)
