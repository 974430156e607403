"""Large NumPy arrays that are made from fake tensors. Their memory counts on the host, and none is allocated."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import DTypeLike, NDArray

from ...symbolic import UndecidedError
from .blank import blank_tensor

# A smaller array is real, and has the tensor's values.
_LEAST_BLANK_BYTES = 64 << 20
# The most that is allocated for a function which is not known here.
_MOST_REAL_BYTES = 1 << 30
# They only move elements, so they give their result's shape on arrays whose elements have no bytes.
_JOINING = (np.concatenate, np.stack, np.vstack, np.hstack, np.append)
_VIEWING = (np.atleast_1d, np.atleast_2d, np.expand_dims, np.moveaxis, np.split, np.array_split)
_LIKE = (np.empty_like, np.zeros_like, np.ones_like, np.full_like)
_NO_BYTES = np.dtype([])


# The dtypes and widths of the blank arrays so far.
_blank_kinds: set[tuple[object, ...]] = set()


def is_to_be_blank(shape: tuple[int, ...], dtype: DTypeLike) -> bool:
    """A large array is. So is a small one like it, such as a last batch, as libraries insist on one type for both."""
    kind = np.dtype(dtype), len(shape), shape[-1:]
    if math.prod(shape) * np.dtype(dtype).itemsize >= _LEAST_BLANK_BYTES:
        _blank_kinds.add(kind)
    return kind in _blank_kinds


def blank_array(shape: tuple[int, ...], dtype: DTypeLike, memory: torch.Tensor | None = None) -> NDArray[Any]:
    """An array of zeros. A blank one takes no memory, and holds `memory` or a new fake tensor in its place."""
    if not is_to_be_blank(shape, dtype):
        return np.zeros(shape, dtype)
    array = np.broadcast_to(np.zeros((), dtype), shape).view(BlankArray)
    array.memory = blank_tensor((array.nbytes,), torch.uint8, "cpu") if memory is None else memory
    return array


def _without_bytes(item: Any) -> Any:
    if isinstance(item, list | tuple):
        return [_without_bytes(part) for part in item]
    return np.empty(item.shape, _NO_BYTES) if isinstance(item, np.ndarray) else item


class BlankArray(np.ndarray[Any, Any]):
    """All its strides are 0. What is computed from it is blank too, and writes to it are dropped."""

    memory: torch.Tensor | None

    def __array_finalize__(self, base: object) -> None:
        self.memory = getattr(base, "memory", None)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        if (targets := options.pop("out", None)) is not None:
            return targets[0]
        if method == "__call__":
            shape = np.broadcast_shapes(*map(np.shape, inputs))
        elif method == "reduce":
            shape = self._reduced(options.get("axis", 0), options.get("keepdims", False))
        else:
            return getattr(ufunc, method)(*map(_real, inputs), **options)
        small = [np.ones(1, item.dtype) if isinstance(item, np.ndarray) else item for item in inputs]
        dtype = np.asarray(getattr(ufunc, method)(*small, dtype=options.get("dtype"))).dtype
        return blank_array(shape, dtype)[()]

    def __array_function__(self, function: Callable[..., Any], types: Any, args: Any, kwargs: Any) -> Any:
        if function in _JOINING:
            return blank_array(function(*_without_bytes(args), **kwargs).shape, self.dtype)
        if function in _LIKE:
            return blank_array(tuple(kwargs.get("shape") or self.shape), kwargs.get("dtype") or self.dtype)
        if function in _VIEWING or hasattr(np.ndarray, function.__name__):
            return super().__array_function__(function, types, args, kwargs)
        return function(*map(_real, args), **{name: _real(value) for name, value in kwargs.items()})

    def _reduced(self, axis: Any, keepdims: bool) -> tuple[int, ...]:
        axes = range(self.ndim) if axis is None else normalize_axis_tuple(axis, self.ndim)
        sizes = [1 if index in axes else size for index, size in enumerate(self.shape)]
        return tuple(size for index, size in enumerate(sizes) if keepdims or index not in axes)

    def argmax(self, axis: Any = None, out: Any = None, *, keepdims: bool = False) -> Any:
        return blank_array(self._reduced(axis, keepdims), np.intp)[()]

    argmin = argmax

    def astype(self, dtype: Any, *_: Any, **__: Any) -> Any:
        return blank_array(self.shape, dtype)

    def copy(self, *_: Any, **__: Any) -> Any:
        return blank_array(self.shape, self.dtype)

    def flatten(self, *_: Any, **__: Any) -> Any:
        return blank_array((self.size,), self.dtype)

    def ravel(self, *_: Any, **__: Any) -> Any:
        return self.reshape(-1)

    def __getitem__(self, index: Any) -> Any:
        parts = index if isinstance(index, tuple) else (index,)
        if any(isinstance(part, np.ndarray | list) for part in parts):
            return blank_array(_without_bytes(self)[index].shape, self.dtype)
        part = super().__getitem__(index)
        return part if is_to_be_blank(part.shape, part.dtype) else np.zeros(part.shape, part.dtype)[()]

    def __setitem__(self, index: Any, value: Any) -> None:
        pass


def _real(item: Any) -> Any:
    if isinstance(item, list | tuple):
        return type(item)(map(_real, item))
    if not isinstance(item, BlankArray):
        return item
    if item.nbytes > _MOST_REAL_BYTES:
        raise UndecidedError(f"NumPy would have to compute on {item.nbytes >> 20:,} MiB of made-up values")
    return np.zeros(item.shape, item.dtype)
