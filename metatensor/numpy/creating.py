"""Making arrays. Inside a trace these take the place of NumPy's own."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from enum import Enum
from functools import partial
from typing import Any

import numpy as np

from ..core.checks import require
from ..core.strides import is_contiguous
from ..runtime.errors import ArgumentTypeError
from ..symbolic import Expr, Size, maximum, minimum
from ..tensor import creation, shaping
from ..tensor.adapter import call, tensor_from
from ..tensor.aliases import ShapeLike
from ..tensor.layers.arguments import option_index
from ..tensor.tensor import MetaTensor
from ..tracing.dispatch import current
from .array import FUNCTIONS, Array, ArrayLike
from .conversion import as_array, as_tensor, check_in_run, common_type, implements
from .dtypes import DTypeLike, from_numpy_dtype
from .indexing import as_number
from .ordering import checked_order, is_by_columns

creates = partial(implements, scalars=False)


def sizes_of(shape: ArrayLike) -> list[Size]:
    """A shape as a list of sizes, from one size or a sequence. A size may be an element of an array."""
    is_sequence = isinstance(shape, Sequence) or bool(getattr(shape, "shape", ()))
    items: Any = shape if is_sequence else [shape]
    return list(shaping.as_sizes([as_number(size) for size in items]))


def _ordered(make: Callable[[list[Size]], MetaTensor], shape: ShapeLike, order: str) -> MetaTensor:
    sizes = sizes_of(shape)
    return make(sizes[::-1]).T if checked_order(order, allowed="CF") == "F" else make(sizes)


def _filled(name: str, make: Callable[..., MetaTensor], make_like: Callable[..., MetaTensor]) -> None:
    @creates(name)
    def new(shape: ShapeLike, dtype: DTypeLike = None, order: str = "C") -> MetaTensor:
        return _ordered(partial(make, dtype=from_numpy_dtype(dtype)), shape, order)

    @creates(f"{name}_like")
    def like(a: ArrayLike, dtype: DTypeLike = None, order: str = "K", shape: ShapeLike | None = None) -> MetaTensor:
        model = as_tensor(a)
        dtype = model.dtype.name if dtype is None else dtype
        order = checked_order(order, default="K")
        if shape is None and order == "K":
            return make_like(model, dtype=from_numpy_dtype(dtype))
        return new(model.shape if shape is None else shape, dtype, "F" if is_by_columns(model, order) else "C")


_filled("zeros", creation.zeros, creation.zeros_like)
_filled("ones", creation.ones, creation.ones_like)
_filled("empty", creation.empty, creation.empty_like)


@creates("full")
def full(shape: ShapeLike, fill_value: ArrayLike, dtype: DTypeLike = None, order: str = "C") -> Any:
    value = as_tensor(fill_value, dtype)
    return as_tensor(FUNCTIONS["empty"](shape, value.dtype.name, order)).copy_(value)


@creates("full_like")
def full_like(
    a: ArrayLike, fill_value: ArrayLike, dtype: DTypeLike = None, order: str = "K", shape: ShapeLike | None = None
) -> Any:
    return as_tensor(FUNCTIONS["empty_like"](a, dtype, order, shape)).copy_(as_tensor(fill_value))


@creates("arange")
def arange(start: Any = 0, stop: Any = None, step: Any = 1, dtype: Any = None) -> MetaTensor:
    step = 1 if step is None else step
    start, stop, step = map(as_number, (0, start, step) if stop is None else (start, stop, step))
    dtype = from_numpy_dtype(common_type(start, stop, step, weak=False) if dtype is None else dtype)
    are_whole = all(isinstance(limit, int | Expr) for limit in (start, stop, step))
    if are_whole:
        stop = maximum(start, stop) if step > 0 else minimum(start, stop)
        direct = dtype.is_signed and not dtype.is_complex
        return creation.arange(start, stop, step, dtype=dtype if direct else None).to(dtype)
    count = maximum(math.ceil((stop - start) / step), 0)
    # NumPy rounds the first two points to the dtype, and goes on in steps of their difference. Halves count in float32.
    working = "float32" if dtype == "float16" else dtype
    first, second = (as_tensor(as_array(point, float)).to(dtype).to(working) for point in (start, start + step))
    points: MetaTensor = creation.arange(count).to(working) * (second - first) + first
    points[1:2] = second
    return points.to(dtype)


def _set_end(points: Any, stop: ArrayLike) -> None:
    """Set the last point to exactly `stop`, which sums of steps only come near. A single point stays the start."""
    points[1:][-1:] = stop


@creates("linspace")
def linspace(
    start: Any, stop: Any, num: Size = 50, endpoint: bool = True, retstep: bool = False, dtype: DTypeLike = None
) -> Any:
    first, last = (as_array(end, common_type(start, stop, 1.0)) for end in (start, stop))
    intervals = as_number(num) - 1 if endpoint else as_number(num)
    step = (last - first) / maximum(intervals, 1)
    counts = as_array(creation.arange(as_number(num), dtype=from_numpy_dtype(first.real.dtype)))
    points = counts.reshape(-1, *[1] * step.ndim) * step + first
    if endpoint:
        _set_end(points, last)
    if dtype is not None:
        points = (np.floor(points) if np.dtype(dtype).kind in "iu" else points).astype(dtype)
    # Without two points there is no step.
    return (points, step if intervals > 0 else math.nan) if retstep else points


@creates("logspace")
def logspace(
    start: ArrayLike,
    stop: ArrayLike,
    num: Size = 50,
    endpoint: bool = True,
    base: float = 10.0,
    dtype: DTypeLike = None,
) -> MetaTensor:
    return as_tensor(base ** linspace(start, stop, num, endpoint), dtype)


@creates("geomspace")
def geomspace(start: Any, stop: Any, num: Size = 50, endpoint: bool = True, dtype: DTypeLike = None) -> MetaTensor:
    first, last = (as_array(end, common_type(start, stop, 1.0)) for end in (start, stop))
    check_in_run((first != 0) & (last != 0), "a geometric sequence cannot include 0")
    sign = np.sign(first)
    points = 10.0 ** linspace(np.log10(first / sign), np.log10(last / sign), num, endpoint) * sign
    points[:1] = first
    if endpoint:
        _set_end(points, last)
    return as_tensor(points, dtype)


@creates("eye")
def eye(N: Size, M: Size | None = None, k: int = 0, dtype: DTypeLike = float) -> MetaTensor:
    result = creation.zeros(sizes_of([N, N if M is None else M]), dtype=from_numpy_dtype(dtype))
    result.diagonal(k).fill_(1)
    return result


creates("identity")(lambda n, dtype=None: eye(n, dtype=dtype))


@creates("tri")
def tri(N: Size, M: Size | None = None, k: int = 0, dtype: DTypeLike = float) -> MetaTensor:
    return creation.ones(sizes_of([N, N if M is None else M]), dtype="bool").tril_(k).to(from_numpy_dtype(dtype))  # type: ignore[no-any-return]


@creates("tril_indices")
def tril_indices(n: Size, k: int = 0, m: Size | None = None) -> Any:
    return call("tril_indices", n, n if m is None else m, k).unbind()


@creates("triu_indices")
def triu_indices(n: Size, k: int = 0, m: Size | None = None) -> Any:
    return call("triu_indices", n, n if m is None else m, k).unbind()


@creates("indices")
def indices(dimensions: Sequence[Size], dtype: DTypeLike = int) -> MetaTensor:
    return shaping.stack(shaping.meshgrid(*[arange(size, dtype=dtype) for size in dimensions]))


@creates("meshgrid")
def meshgrid(*xi: ArrayLike, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> Any:
    option_index("indexing", indexing, ("xy", "ij"))
    axes = [1, 0, *range(2, len(xi))] if indexing == "xy" and len(xi) > 1 else range(len(xi))
    lines = [
        as_tensor(array).reshape([-1 if axis == own else 1 for axis in range(len(xi))]) for own, array in zip(axes, xi)
    ]
    return tuple(
        tensor.clone(memory_format="contiguous_format") if copy else tensor
        for tensor in (lines if sparse else shaping.broadcast_tensors(*lines))
    )


@creates("copy")
def copy(a: ArrayLike, order: str = "K") -> MetaTensor:
    tensor, order = as_tensor(a), checked_order(order, default="K")
    if is_by_columns(tensor, order):
        return copy(tensor.T, "C").T
    return tensor.clone(memory_format=None if order == "K" else "contiguous_format")


@creates("array")
def array(
    object: ArrayLike,
    dtype: DTypeLike = None,
    *,
    copy: bool | Enum | None = True,
    order: str | None = "K",
    ndmin: int = 0,
) -> Any:
    tensor = as_tensor(object, dtype)
    # Libraries that serve NumPy 1 as well pass a member of its enum.
    copy = {"ALWAYS": True, "NEVER": False}.get(copy.name) if isinstance(copy, Enum) else copy
    is_same = isinstance(object, Array) and tensor is object._tensor
    is_misordered = (order == "C" and not is_contiguous(tensor._layout)) or (
        order == "F" and not is_contiguous(tensor.T._layout)
    )
    if order in ("C", "F") and not (is_misordered or copy):
        current().note_contiguous(tensor._handle)
    # A constant is copied too, since the program may write to it.
    if is_misordered or (is_same and copy) or not isinstance(object, Array):
        tensor = as_tensor(FUNCTIONS["copy"](tensor, order or "K"))
    elif is_same and tensor.ndim >= ndmin:
        return object
    return tensor.view(*[1] * (ndmin - tensor.ndim), *tensor.shape) if tensor.ndim < ndmin else tensor


@creates("asarray", "asanyarray")
def asarray(a: ArrayLike, dtype: DTypeLike = None, order: str | None = None, *, copy: bool | None = None) -> Any:
    return array(a, dtype, copy=copy, order=order)


creates("ascontiguousarray")(lambda a, dtype=None: array(a, dtype, copy=None, order="C", ndmin=1))
creates("asfortranarray")(lambda a, dtype=None: array(a, dtype, copy=None, order="F", ndmin=1))


@creates("astype")
def astype(x: Array, dtype: DTypeLike, order: str = "K", casting: Any = "unsafe", copy: bool = True) -> Any:
    fits = np.can_cast(x.dtype, np.dtype(dtype), casting)
    require(fits, "{} cannot be cast to {} under the rule {!r}", x.dtype, dtype, casting, error=ArgumentTypeError)
    return array(x, dtype, copy=copy, order=order)


def _window(name: str, M: Size) -> MetaTensor:
    periodic = False
    return tensor_from(f"{name}_window.periodic", M, periodic, dtype=from_numpy_dtype(float))


creates("hanning")(partial(_window, "hann"))
creates("hamming")(partial(_window, "hamming"))
creates("blackman")(partial(_window, "blackman"))
creates("bartlett")(partial(_window, "bartlett"))
creates("kaiser")(lambda M, beta: call("kaiser_window.beta", M, False, beta, dtype=from_numpy_dtype(float)))
creates("fft.fftfreq")(lambda n, d=1.0, dtype=None: call("fft_fftfreq", n, d, dtype=from_numpy_dtype(dtype)))
creates("fft.rfftfreq")(lambda n, d=1.0, dtype=None: call("fft_rfftfreq", n, d, dtype=from_numpy_dtype(dtype)))
