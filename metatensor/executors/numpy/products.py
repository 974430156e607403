"""Kernels for products of matrices and vectors."""

from __future__ import annotations

from typing import Any

import numpy as np

from .accumulation import accumulator_dtype, matmul
from .activations import gelu
from .registry import Array, float_info, kernel, widened, working_dtype


def _for_blas(operand: Array) -> Array:
    """Widen an operand, and copy it unless each matrix lies as rows or columns. NumPy would take a slow loop."""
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
    """Return `alpha * product + beta * addend`. With `beta` 0 the addend is not read, so its NaNs do not spread."""
    if beta != 1 or alpha != 1:
        beta, alpha = np.array([beta, alpha]).astype(product.dtype)
    if alpha != 1:
        product *= alpha
    if beta != 0:
        product += widened(addend) if beta == 1 else beta * widened(addend)
    return product


@kernel("mm", "bmm", "mv", "dot")
def product(out: Array, left: Array, right: Array) -> Array:
    result = _accumulator(out)
    matmul(_for_blas(left), _for_blas(right), out=result)
    return result


@kernel("vdot")
def vdot(out: Array, left: Array, right: Array) -> Array:
    return product(out, widened(left).conj(), right)


@kernel("addmm", "baddbmm", "addmv")
def added_product(out: Array, addend: Array, left: Array, right: Array, beta: Any = 1, alpha: Any = 1) -> Array:
    return _scale_and_add(product(out, left, right), addend, beta, alpha)


@kernel("mm.dtype", "bmm.dtype")
def product_as(out: Array, left: Array, right: Array, out_dtype: object) -> Array:
    return product(out, left, right)


@kernel("addmm.dtype", "baddbmm.dtype")
def added_product_as(out: Array, addend: Array, left: Array, right: Array, out_dtype: object, **factors: Any) -> Array:
    # `out` may be the addend itself, as where partial products are summed.
    return added_product(np.empty_like(out), addend, left, right, **factors)


@kernel("_addmm_activation")
def activated_product(
    out: Array, addend: Array, left: Array, right: Array, use_gelu: bool = False, **factors: Any
) -> Array:
    result = added_product(out, addend, left, right, **factors)
    return gelu(result) if use_gelu else np.maximum(result, 0)


@kernel("addbmm")
def summed_products(out: Array, addend: Array, left: Array, right: Array, beta: Any = 1, alpha: Any = 1) -> Array:
    inner = len(left) * left.shape[2]
    left, right = left.swapaxes(0, 1).reshape(left.shape[1], inner), right.reshape(inner, right.shape[2])
    return _scale_and_add(matmul(_for_blas(left), _for_blas(right)), addend, beta, alpha)


@kernel("addr")
def added_outer_product(out: Array, addend: Array, left: Array, right: Array, beta: Any = 1, alpha: Any = 1) -> Array:
    return _scale_and_add(np.outer(widened(left), widened(right)).astype(working_dtype(out.dtype)), addend, beta, alpha)


@kernel("linalg_cross")
def cross(out: Array, left: Array, right: Array, dim: int = -1) -> Array:
    return np.cross(widened(left), widened(right), axis=dim)


@kernel("_trilinear")
def trilinear(out: Array, *arguments: Any) -> Array:
    added, summed = arguments[3:6], arguments[6]
    operands = [operand.astype(accumulator_dtype(operand.dtype)) for operand in arguments[:3]]
    axes = range(operands[0].ndim + len(added[0]))
    labelled = [part for term, gone in zip(operands, added) for part in (term, [a for a in axes if a not in gone])]
    return np.einsum(*labelled, [axis for axis in axes if axis not in summed], optimize=True)


@kernel("_grouped_mm")
def grouped_product(out: Array, left: Array, right: Array, ends: Array | None = None, *_: Any) -> Array:
    left, right = widened(left), widened(right)
    if ends is None:
        return matmul(left, right)
    out[...] = 0
    for group, part in enumerate(map(slice, [0, *ends], ends)):
        if left.ndim == right.ndim:
            out[group] = matmul(left[:, part], right[part])
        elif left.ndim == 2:
            out[part] = matmul(left[part], right[group])
        else:
            out[:, part] = matmul(left[group], right[:, part])
    return out


@kernel("_scaled_mm")
def scaled_product(
    out: Array, left: Array, right: Array, left_scale: Array, right_scale: Array, bias: Array | None = None, *_: Any
) -> Array:
    product = matmul(widened(left) * left_scale, widened(right) * right_scale) + (0 if bias is None else widened(bias))
    if out.dtype.name == "float8_e4m3fn":
        # This type has no infinity. Eager saturates on overflow, where NumPy's cast would give NaN.
        largest = float(float_info(out.dtype).max)
        return np.clip(product, -largest, largest)
    return product


@kernel("_scaled_mm_v2")
def scaled_product_by_recipe(
    out: Array,
    left: Array,
    right: Array,
    left_scales: list[Array],
    left_recipes: list[int],
    left_swizzles: list[int],
    right_scales: list[Array],
    right_recipes: list[int],
    right_swizzles: list[int],
    bias: Array | None,
    *_: Any,
) -> Array:
    # The first two recipes have one scale for the tensor, and one for each row.
    if len(left_scales) != 1 or len(right_scales) != 1 or max(*left_recipes, *right_recipes) > 1:
        raise ValueError("scales for blocks have no NumPy kernel; use the torch executor on a GPU")
    return scaled_product(out, left, right, left_scales[0].reshape(-1, 1), right_scales[0].reshape(1, -1), bias)


kernel("_int_mm")(lambda out, left, right: left.astype(np.int32) @ right.astype(np.int32))
kernel("_weight_int8pack_mm")(
    lambda out, x, weight, scales: matmul(widened(x), weight.T.astype(np.float32)) * widened(scales)
)
