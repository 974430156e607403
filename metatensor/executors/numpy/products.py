"""Kernels for products of matrices and vectors."""

from __future__ import annotations

from typing import Any

import numpy as np

from .registry import Array, kernel, widened, working_dtype


def _for_blas(operand: Array) -> Array:
    """NumPy falls back on a slow loop unless each matrix lies as rows or as columns."""
    operand = widened(operand)
    if operand.ndim < 2:
        return operand if operand.strides[0] > 0 else np.ascontiguousarray(operand)
    (rows, columns), (down, across), step = operand.shape[-2:], operand.strides[-2:], operand.itemsize
    takes = (across == step and down >= columns * step) or (down == step and across >= rows * step)
    return operand if takes else np.ascontiguousarray(operand)


def _accumulator(out: Array) -> Array:
    dtype = working_dtype(out.dtype)
    return out if dtype == out.dtype else np.empty(out.shape, dtype)


def _scale_and_add(product: Array, addend: Array, beta: Any, alpha: Any) -> Array:
    """With `beta` 0 the addend is not read, so its NaNs do not spread."""
    beta, alpha = np.array([beta, alpha]).astype(product.dtype)
    if alpha != 1:
        product *= alpha
    if beta != 0:
        product += widened(addend) if beta == 1 else beta * widened(addend)
    return product


@kernel("mm", "bmm", "mv", "dot")
def product(out: Array, left: Array, right: Array) -> Array:
    result = _accumulator(out)
    np.matmul(_for_blas(left), _for_blas(right), out=result)
    return result


@kernel("vdot")
def vdot(out: Array, left: Array, right: Array) -> Array:
    return np.asarray(np.vdot(widened(left), widened(right)))


@kernel("addmm", "baddbmm", "addmv")
def added_product(
    out: Array, addend: Array, left: Array, right: Array, beta: Any = 1, alpha: Any = 1
) -> Array:
    return _scale_and_add(product(out, left, right), addend, beta, alpha)
