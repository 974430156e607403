"""`reduce`, `accumulate`, `reduceat` and `at` of any of NumPy's ufuncs, which the run leaves to NumPy itself."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..core.checks import require
from ..runtime.errors import ArgumentTypeError, ArgumentValueError, UnsupportedOpError
from ..tensor import creation
from ..tensor.adapter import tensor_from
from ..tensor.tensor import MetaTensor
from .array import Array, ArrayLike
from .conversion import Axes, as_array, as_tensor, exclude_from_memory, implements, normalize_axes, normalize_axis
from .dtypes import DTypeLike, from_numpy_dtype


def _name_of(ufunc: np.ufunc) -> str:
    if getattr(np, ufunc.__name__, None) is not ufunc:
        raise UnsupportedOpError(f"the methods of the ufunc {ufunc.__name__} cannot be traced")
    return str(ufunc.__name__)


def _one_element(tensor: MetaTensor) -> Any:
    """A real array of one element, on which NumPy shows the dtype of a result or refuses the call."""
    return np.ones([1] * tensor.ndim, tensor.dtype.name)


@implements("ufunc.reduce")
def reduce(
    ufunc: np.ufunc,
    array: ArrayLike,
    axis: Axes | None = 0,
    dtype: DTypeLike = None,
    keepdims: bool = False,
    initial: ArrayLike | None = None,
    where: ArrayLike = True,
) -> MetaTensor:
    tensor = as_tensor(array)
    axes = normalize_axes(axis, tensor.ndim) if tensor.ndim else []
    dtype = ufunc.reduce(_one_element(tensor), tuple(axes), dtype).dtype
    if initial is None and ufunc.identity is None:
        require(where is True, "`where` needs `initial` for {}", ufunc.__name__, error=ArgumentValueError)
        for dim in axes:
            require(tensor.shape[dim] > 0, "axis {} is empty, and needs `initial`", dim, error=ArgumentValueError)
    start = None if initial is None else as_tensor(initial, dtype)
    mask = None if where is True else as_tensor(where, bool)
    name = _name_of(ufunc)
    return tensor_from("_numpy_reduce", name, tensor, axes, bool(keepdims), from_numpy_dtype(dtype), start, mask)


@implements("ufunc.accumulate")
def accumulate(ufunc: np.ufunc, array: ArrayLike, axis: int = 0, dtype: DTypeLike = None) -> MetaTensor:
    tensor = as_tensor(array)
    along = normalize_axis(axis, tensor.ndim)
    dtype = ufunc.accumulate(_one_element(tensor), along, dtype).dtype
    return tensor_from("_numpy_accumulate", _name_of(ufunc), tensor, along, from_numpy_dtype(dtype))


@implements("ufunc.reduceat")
def reduceat(ufunc: np.ufunc, array: ArrayLike, indices: Any, axis: int = 0, dtype: DTypeLike = None) -> MetaTensor:
    tensor = as_tensor(array)
    along = normalize_axis(axis, tensor.ndim)
    dtype = ufunc.reduceat(_one_element(tensor), [0], along, dtype).dtype
    is_whole = not hasattr(indices, "dtype") or np.can_cast(indices.dtype, np.intp)
    require(is_whole, "the indices must be integers", error=ArgumentTypeError)
    starts = as_tensor(indices, np.int64)
    require(starts.ndim == 1, "the indices must be 1-D", error=ArgumentValueError)
    # Picking them out of all positions lets `check` say what sizes they need.
    positions = exclude_from_memory(creation.arange(tensor.shape[along]))
    starts = exclude_from_memory(positions.index_select(0, starts))
    return tensor_from("_numpy_reduceat", _name_of(ufunc), tensor, starts, along, from_numpy_dtype(dtype))


def apply_at(ufunc: np.ufunc, target: Array, key: object, values: ArrayLike | None) -> None:
    """`ufunc.at`, in which an element that is picked twice is changed twice."""
    positions = as_array(exclude_from_memory(creation.arange(target.size)).view(target.shape))[key]
    others = [] if values is None else [as_tensor(np.broadcast_to(as_array(values), positions.shape)).flatten()]
    ufunc.at(np.ones(1, target.dtype), [0], *[_one_element(operand) for operand in others])
    changed = tensor_from("_numpy_at", _name_of(ufunc), target._tensor, as_tensor(positions).flatten(), others)
    target[...] = exclude_from_memory(changed)
