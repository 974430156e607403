"""Products of matrices."""

from __future__ import annotations

from typing import Any

from ...core.operands import axes, require_expandable
from ...tensor.adapter import call
from ...tensor.products import einsum as contract
from .registry import Tensor, op


@op("MatMul")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    return a @ b


@op("Gemm")
def gemm_of_matrices(a: Tensor, b: Tensor, c: Tensor | None = None, **options: Any) -> Tensor:
    axes(a._layout, 2, "A")
    return gemm(a, b, c, **options)


@op("Gemm", since=29)
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    axes(b._layout, 2, "B")
    result = (a.mT if transA and a.ndim > 1 else a) @ (b.t() if transB else b)
    if alpha != 1:
        result = result * alpha
    if c is not None and beta:
        require_expandable(c.shape, result.shape, "C")
        result = result + (c if beta == 1 else c * beta)
    return result.to(a.dtype)


@op("Einsum")
def einsum(*operands: Tensor, equation: str) -> Tensor:
    return contract(equation.replace(" ", ""), *operands).to(operands[0].dtype)


@op("Det")
def det(x: Tensor) -> Tensor:
    result: Tensor = call("_linalg_det", x)[0]
    return result
