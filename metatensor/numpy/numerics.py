"""Element-wise functions that are no ufuncs, differences, products and convolution."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from functools import partial, reduce
from typing import Any

import numpy as np

from ..core.checks import branch, require
from ..core.operands import with_size
from ..runtime.errors import ArgumentTypeError, UnsupportedOpError
from ..symbolic import Size
from ..tensor import creation, decompositions, products, shaping
from ..tensor.adapter import call
from ..tensor.layers import padding
from ..tensor.products import contract, parse_equation
from ..tensor.tensor import MetaTensor
from .array import FUNCTIONS, Array, ArrayLike
from .conversion import (
    Axes,
    as_array,
    as_tensor,
    common_type,
    implements,
    normalize_axes,
    normalize_axis,
    promote_tensors,
)
from .dtypes import DTypeLike
from .indexing import sliced
from .shaping import at_least, concatenate, flip
from .ufuncs import buffered_cast


def _floats(item: ArrayLike) -> MetaTensor:
    return as_tensor(item, common_type(as_tensor(item), 1.0))


implements("real", scalars=False)(lambda val: call("alias", as_tensor(val).real))
implements("imag", scalars=False)(
    lambda val: as_tensor(val).imag if val.dtype.kind == "c" else creation.zeros_like(as_tensor(val))
)
implements("isreal")(lambda x: x.imag == 0)
implements("iscomplex")(lambda x: x.imag != 0)
implements("angle")(
    lambda z, deg=False: np.arctan2(z.imag if z.dtype.kind == "c" else 0, z.real) * (180 / math.pi if deg else 1)
)
implements("sinc")(lambda x: _floats(x).sinc())
implements("i0")(lambda x: call("i0", _floats(x)))
implements("fix")(lambda x: np.trunc(x))
implements("isposinf")(lambda x: np.isinf(x) & ~np.signbit(x))
implements("isneginf")(lambda x: np.isinf(x) & np.signbit(x))


@implements("nan_to_num")
def nan_to_num(
    x: ArrayLike, copy: bool = True, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Any:
    tensor = as_tensor(x)
    if tensor.dtype.is_complex:
        clean = call("complex", *[nan_to_num(part, True, nan, posinf, neginf) for part in (tensor.real, tensor.imag)])
        return clean if copy else tensor.copy_(clean)
    if not tensor.dtype.is_inexact:
        return tensor.clone() if copy else tensor
    return call("nan_to_num" if copy else "nan_to_num_", tensor, nan, posinf, neginf)


@implements("clip")
def clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    low = min if a_min is None else a_min
    high = max if a_max is None else a_max
    result = as_array(as_tensor(a).clone()) if low is None else np.maximum(as_array(a), low)
    return result if high is None else np.minimum(result, high)


@implements("round", "around")
def round_(a: Array, decimals: int = 0) -> Any:
    if decimals < 0:
        # A negative power of ten is no exact float, so this divides by the positive one.
        return (np.rint(a / 10.0**-decimals) * 10.0**-decimals).astype(a.dtype, copy=False)
    if a.dtype.kind in "iu":
        return a.copy()
    return np.rint(a) if not decimals else np.rint(a * 10.0**decimals) / 10.0**decimals


@implements("isclose")
def isclose(a: ArrayLike, b: ArrayLike, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> MetaTensor:
    left, right, _ = promote_tensors(a, b, 1.0)
    if isinstance(rtol, int | float) and isinstance(atol, int | float):
        close = left.isclose(right, rtol, atol)
    else:
        x, y = as_array(left), as_array(right)
        close = as_tensor((abs(x - y) <= atol + rtol * abs(y)) & np.isfinite(y) | (x == y))
    return close | (left.isnan() & right.isnan()) if equal_nan else close


implements("allclose")(
    lambda a, b, rtol=1e-5, atol=1e-8, equal_nan=False: bool(isclose(a, b, rtol, atol, equal_nan).all())
)


@implements("array_equal")
def array_equal(a1: ArrayLike, a2: ArrayLike, equal_nan: bool = False) -> bool:
    left, right = as_array(a1), as_array(a2)
    if equal_nan and left.shape == right.shape:
        return bool(((left == right) | np.isnan(left) & np.isnan(right)).all())
    return left.shape == right.shape and bool((left == right).all())


@implements("diff")
def diff(
    a: ArrayLike, n: int = 1, axis: int = -1, prepend: ArrayLike | None = None, append: ArrayLike | None = None
) -> MetaTensor:
    tensor = as_tensor(a)
    along = normalize_axis(axis, tensor.ndim)
    if prepend is not None or append is not None:
        parts = [as_tensor(part) for part in (prepend, tensor, append) if part is not None]
        tensor = concatenate(
            [part if part.ndim else part.expand(with_size(tensor.shape, along, 1)) for part in parts], along
        )
    for _ in range(n):
        later, earlier = (as_array(sliced(tensor, along, part)) for part in (slice(1, None), slice(-1)))
        tensor = as_tensor(later != earlier if tensor.dtype == "bool" else later - earlier)
    return tensor


@implements("gradient")
def gradient(f: ArrayLike, *varargs: float, axis: Axes | None = None) -> Any:
    tensor = _floats(f)
    axes, results = normalize_axes(axis, tensor.ndim), []
    reason = "{} spacings do not go with {} axes"
    require(len(varargs) in (0, 1, len(axes)), reason, len(varargs), len(axes), error=ArgumentTypeError)
    for along, spacing in zip(axes, list(varargs or [1.0]) * len(axes)):
        require(np.ndim(spacing) == 0, "only even spacing can be traced", error=UnsupportedOpError)
        require(tensor.shape[along] >= 2, "a gradient needs two points on axis {}", along)
        steps = diff(tensor, axis=along) / spacing
        first, earlier, later, last = (
            sliced(steps, along, part) for part in (slice(1), slice(-1), slice(1, None), slice(-1, None))
        )
        results.append(shaping.cat([first, (earlier + later) / 2, last], along))
    return results[0] if len(results) == 1 else tuple(results)


@implements("trapezoid")
def trapezoid(y: ArrayLike, x: Any = None, dx: float = 1.0, axis: int = -1) -> Any:
    heights = np.moveaxis(as_array(y), axis, -1)
    widths = dx if x is None else np.diff(as_array(x) if np.ndim(x) == 1 else np.moveaxis(as_array(x), axis, -1))
    return (widths * (heights[..., 1:] + heights[..., :-1]) / 2.0).sum(-1)


@implements("polyval")
def polyval(p: ArrayLike, x: ArrayLike) -> Any:
    return reduce(lambda value, coefficient: value * x + coefficient, as_array(p), np.zeros_like(as_array(x)))


@implements("vander")
def vander(x: ArrayLike, N: Size | None = None, increasing: bool = False) -> Any:
    points = as_array(x, common_type(x, np.int64(0)))
    require(points.ndim == 1, "the points must be 1-D")
    powers = FUNCTIONS["arange"](points.shape[0] if N is None else N)
    return points[:, None] ** (powers if increasing else powers[::-1])


@implements("interp")
def interp(x: ArrayLike, xp: ArrayLike, fp: ArrayLike, left: Any = None, right: Any = None) -> Any:
    if left is not None:
        return np.where(as_array(x) < as_array(xp)[0], left, interp(x, xp, fp, None, right))[()]
    if right is not None:
        return np.where(as_array(x) > as_array(xp)[-1], right, interp(x, xp, fp))[()]
    knots, heights = as_array(xp, float), as_array(fp, common_type(fp, np.float64(0)))
    at = np.clip(as_array(x, float), knots[0], knots[-1])
    after = np.searchsorted(knots, at, "right").clip(None, knots.shape[0] - 1)
    before = (after - 1).clip(0)
    start, end, low, high = knots[before], knots[after], heights[before], heights[after]
    between = low + (high - low) * (at - start) / (end - start)
    # A point on a knot takes its height, even if the next is infinite or lies on the same knot.
    return np.where(at == end, high, np.where(at == start, low, between))[()]


def _multiplying(function: Callable[..., MetaTensor], *items: ArrayLike) -> MetaTensor:
    """Apply a product to promoted operands, by way of int64 for bools and unsigned integers, which ATen may refuse."""
    tensors = promote_tensors(*items, weak=False)
    dtype = tensors[0].dtype
    return function(*[tensor if dtype.is_signed else buffered_cast(tensor, np.int64) for tensor in tensors]).to(dtype)


@implements("tensordot", "linalg.tensordot")
def tensordot(a: ArrayLike, b: ArrayLike, axes: Any = 2) -> MetaTensor:
    def contracted(left: MetaTensor, right: MetaTensor) -> MetaTensor:
        pairs = (range(-axes, 0), range(axes)) if isinstance(axes, int) else axes
        own, others = (
            normalize_axes(list(pair) if isinstance(pair, Iterable) else [pair], side.ndim)
            for pair, side in zip(pairs, (left, right))
        )
        for first, second in zip(own, others):
            require(
                left.shape[first] == right.shape[second],
                "inner sizes differ: {} and {}",
                left.shape[first],
                right.shape[second],
            )
        return products.tensordot(left, right, (own, others))

    return _multiplying(contracted, a, b)


def _dot(last_of_second: bool, a: ArrayLike, b: ArrayLike) -> Any:
    left, right = as_array(a), as_array(b)
    if not left.ndim or not right.ndim:
        return left * right
    return tensordot(left, right, (-1, -1 if last_of_second or right.ndim == 1 else -2))


implements("dot")(partial(_dot, False))
implements("inner")(partial(_dot, True))
implements("vdot")(lambda a, b: _dot(True, as_array(a).conj().ravel(), as_array(b).ravel()))
implements("outer", "linalg.outer")(lambda a, b: as_array(a).ravel()[:, None] * as_array(b).ravel())


@implements("einsum")
def einsum(subscripts: str, *operands: ArrayLike, optimize: object = False, dtype: DTypeLike = None) -> MetaTensor:
    require(isinstance(subscripts, str), "only subscripts in text can be traced", error=UnsupportedOpError)
    tensors = [as_tensor(operand, dtype) for operand in operands]
    labels, wanted = parse_equation(subscripts, [tensor.ndim for tensor in tensors])
    return _multiplying(lambda *parts: contract(parts, labels, wanted), *tensors)


@implements("kron")
def kron(a: ArrayLike, b: ArrayLike) -> Any:
    return decompositions.kron(as_array(a), as_array(b))


@implements("cross", "linalg.cross")
def cross(a: ArrayLike, b: ArrayLike, *, axis: int = -1) -> MetaTensor:
    vectors = [as_tensor(operand).movedim(normalize_axis(axis, operand.ndim), -1) for operand in map(as_array, (a, b))]
    for operand in vectors:
        require(operand.shape[-1] == 3, "a cross product needs vectors of 3 elements, not {}", operand.shape[-1])
    return _multiplying(lambda *parts: call("linalg_cross", *shaping.broadcast_tensors(*parts)), *vectors).movedim(
        -1, axis
    )


def _slide(mode: str, signal: MetaTensor, taps: MetaTensor) -> MetaTensor:
    """Convolve a signal with taps that are no longer than it."""
    width = taps.shape[0]
    margins = {"full": (width - 1, width - 1), "same": (width // 2, (width - 1) // 2), "valid": (0, 0)}
    require(mode in margins, "mode is full, same or valid, not {!r}", mode)
    return padding.pad(signal, margins[mode]).unfold(0, width, 1) @ taps.flip(0)  # type: ignore[no-any-return]


@implements("convolve")
def convolve(a: ArrayLike, v: ArrayLike, mode: str = "full") -> MetaTensor:
    signal, taps = at_least(1, a), at_least(1, v)
    require(signal.ndim == taps.ndim == 1, "both arrays must be 1-D")
    require((signal.shape[0] > 0) & (taps.shape[0] > 0), "neither array may be empty")
    is_swapped = mode != "full" and not branch(signal.shape[0] >= taps.shape[0], prefer=True)
    return _multiplying(partial(_slide, mode), *([taps, signal] if is_swapped else [signal, taps]))


@implements("correlate")
def correlate(a: ArrayLike, v: ArrayLike, mode: str = "valid") -> MetaTensor:
    signal, taps = as_array(a), as_array(v)
    require(signal.ndim == taps.ndim == 1, "both arrays must be 1-D")
    if mode == "same" and signal.shape[0] < taps.shape[0]:
        return flip(convolve(taps.conj(), signal[::-1], mode))
    return convolve(signal, taps.conj()[::-1], mode)
