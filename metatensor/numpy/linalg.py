"""`np.linalg`, on top of the functions for MetaTensors."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from ..core.checks import branch, require
from ..core.strides import is_contiguous
from ..runtime.errors import ArgumentTypeError, ArgumentValueError
from ..tensor import linalg
from ..tensor.adapter import call
from ..tensor.tensor import MetaTensor
from .array import Array, ArrayLike
from .conversion import Axes, as_array, as_tensor, exclude_from_memory, implements, normalize_axes, promote_tensors
from .ufuncs import apply_ufunc


def _for_lapack(*items: ArrayLike) -> list[MetaTensor]:
    """Integers are computed in float64, and float16 is refused."""
    tensors = [as_tensor(item) for item in items]
    require(
        all(tensor.dtype != "float16" for tensor in tensors),
        "float16 is not supported in linalg",
        error=ArgumentTypeError,
    )
    return promote_tensors(*[tensor if tensor.dtype.is_inexact else tensor.double() for tensor in tensors])


def _by_rows(result: Any) -> Any:
    """Results in row-major order, as NumPy returns them. ATen's are by columns."""
    if isinstance(result, MetaTensor):
        return result if is_contiguous(result._layout) else exclude_from_memory(result).contiguous()
    return type(result)(*map(_by_rows, result))


def _of_one_matrix(function: Callable[..., Any], a: ArrayLike, *args: object, **kwargs: object) -> Any:
    return _by_rows(function(*_for_lapack(a), *args, **kwargs))


for _name in "cholesky", "det", "eigh", "eigvalsh", "inv", "slogdet", "svdvals":
    implements(f"linalg.{_name}")(partial(_of_one_matrix, getattr(linalg, _name)))
# The array API standard has these complex, whatever their values.
implements("linalg.complex_eig")(partial(_of_one_matrix, linalg.eig))
implements("linalg.complex_eigvals")(partial(_of_one_matrix, linalg.eigvals))


@implements("linalg.matrix_rank")
def matrix_rank(A: Array, tol: ArrayLike | None = None, *, rtol: ArrayLike | None = None) -> Any:
    """A tolerance may be an array, with one for each matrix."""
    if np.ndim(A) < 2:
        return A.any().astype(int)
    if tol is None and rtol is None:
        return _of_one_matrix(linalg.matrix_rank, A)
    require(tol is None or rtol is None, "give either tol or rtol", error=ArgumentValueError)
    values: Any = as_array(_of_one_matrix(linalg.svdvals, A))
    given: Any = rtol if tol is None else tol
    limit: Any = as_array(given)[..., None]
    return (values > (limit * values[..., :1] if tol is None else limit)).sum(-1)


implements("linalg.multi_dot")(lambda arrays: reduce(operator.matmul, map(as_array, arrays)))
implements("linalg.matmul")(lambda x1, x2: np.matmul(x1, x2))
implements("linalg.vecdot")(lambda x1, x2, axis=-1: apply_ufunc(np.vecdot, "__call__", x1, x2, axis=axis))


def _comes_out_real(a: ArrayLike, eigenvalues: MetaTensor) -> bool:
    """A branch on values, in the releases of NumPy that drop imaginary parts which are all 0."""
    drops_zeros = np.linalg.eigvals(np.eye(1)).dtype.kind == "f"
    return drops_zeros and not as_tensor(a).dtype.is_complex and bool((eigenvalues.imag == 0).all())


@implements("linalg.eig")
def eig(a: ArrayLike) -> Any:
    result = _of_one_matrix(linalg.eig, a)
    return result._make(part.real for part in result) if _comes_out_real(a, result.eigenvalues) else result


@implements("linalg.eigvals")
def eigvals(a: ArrayLike) -> Any:
    values = _of_one_matrix(linalg.eigvals, a)
    return values.real if _comes_out_real(a, values) else values


@implements("linalg.pinv")
def pinv(
    a: ArrayLike, rcond: ArrayLike | None = None, hermitian: bool = False, *, rtol: ArrayLike | None = None
) -> Any:
    """The tolerance may be an array, with one element for each matrix."""
    given = next(tolerance for tolerance in (rtol, rcond, 1e-15) if tolerance is not None)
    inverse = partial(call, "linalg_pinv.atol_rtol_tensor", rtol=as_tensor(given, float), hermitian=hermitian)
    return _of_one_matrix(inverse, a)


@implements("linalg.svd")
def svd(a: ArrayLike, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False) -> Any:
    return _of_one_matrix(linalg.svd, a, full_matrices) if compute_uv else _of_one_matrix(linalg.svdvals, a)


@implements("linalg.qr")
def qr(a: ArrayLike, mode: str = "reduced") -> Any:
    factors = _of_one_matrix(linalg.qr, a, mode)
    return factors.R if mode == "r" else factors


@implements("linalg.cond")
def cond(x: ArrayLike) -> Any:
    values = svd(x, compute_uv=False)
    largest, smallest = as_array(values[..., 0]), as_array(values[..., -1])
    return as_tensor(np.where(smallest == 0, np.inf, largest / smallest))


@implements("linalg.matrix_power")
def matrix_power(a: Array, n: int) -> MetaTensor:
    require(a.ndim >= 2 and a.shape[-1] == a.shape[-2], "the matrix must be square")
    return linalg.matrix_power(_for_lapack(a)[0] if n < 0 else as_tensor(a), n)


@implements("linalg.solve")
def solve(a: ArrayLike, b: ArrayLike) -> MetaTensor:
    system, sides = _for_lapack(a, b)
    # Only a 1-D right side is a vector, so any other gets as many axes as the matrix.
    return linalg.solve(system, sides if sides.ndim < 2 else sides[(None,) * (system.ndim - sides.ndim)]).contiguous()


@implements("linalg.lstsq")
def lstsq(a: ArrayLike, b: ArrayLike, rcond: float | None = None) -> Any:
    system, sides = _for_lapack(a, b)
    require(system.ndim == 2, "the matrix must be 2-D")
    branch(system.shape[0] > system.shape[1], prefer=True)
    solution, residuals, rank, values = linalg.lstsq(system, sides, rcond, driver="gelsd")
    return solution.contiguous(), residuals, rank.int(), values


def as_inexact(x: ArrayLike) -> MetaTensor:
    tensor = as_tensor(x)
    return tensor if tensor.dtype.is_inexact else as_tensor(tensor, float)


@implements("linalg.norm")
def norm(x: Array, ord: float | str | None = None, axis: Axes | None = None, keepdims: bool = False) -> MetaTensor:
    tensor = as_inexact(x)
    axes = normalize_axes(axis, tensor.ndim)
    require((ord is None and axis is None) or len(axes) in (1, 2), "a norm takes one or two axes, not {}", len(axes))
    allowed = (
        ord in (None, "fro", "nuc", 1, -1, 2, -2, math.inf, -math.inf) if len(axes) == 2 else not isinstance(ord, str)
    )
    require(allowed, "there is no norm of order {!r} over {} axes", ord, len(axes))
    return linalg.norm(tensor, ord, axes, keepdims)


implements("linalg.vector_norm")(
    lambda x, axis=None, keepdims=False, ord=2: linalg.vector_norm(
        as_inexact(x), ord, normalize_axes(axis, x.ndim), keepdims
    )
)
implements("linalg.matrix_norm")(lambda x, keepdims=False, ord="fro": norm(x, ord, (-2, -1), keepdims))
