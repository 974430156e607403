"""Indexing and assignment with NumPy's meaning: negative steps, and integers that join advanced indices."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..core.checks import known, require
from ..runtime.errors import ArgumentTypeError, OutOfRangeError
from ..symbolic import Expr
from ..tensor import creation
from ..tensor.adapter import call, tensor_from
from ..tensor.tensor import MetaTensor
from .array import FUNCTIONS, Array, ArrayLike
from .conversion import as_array, as_tensor, common_type, implements


def _entry(item: Any) -> Any:
    if item is None or item is ... or isinstance(item, slice | Expr):
        return item
    if isinstance(item, int | np.integer) and not isinstance(item, bool):
        return int(item)
    tensor = as_tensor(item, np.int64 if isinstance(item, list | tuple) and not np.size(item) else None)
    require(
        not tensor.dtype.is_inexact, "an index must be integers or bools, not {}", tensor.dtype, error=OutOfRangeError
    )
    return tensor if tensor.dtype == "bool" else tensor.long()


def as_number(item: ArrayLike) -> Any:
    """A 0-d array or NumPy scalar as a Python or symbolic number. Anything else stays as it is."""
    return item.item() if isinstance(item, Array | np.generic) else item


def sliced(tensor: MetaTensor, axis: int, part: slice) -> MetaTensor:
    """A view of a slice along one axis. Unlike in PyTorch, the step may be negative."""
    start, stop, step = map(as_number, (part.start, part.stop, 1 if part.step is None else part.step))
    require(step != 0, "a slice's step cannot be 0")
    if step < 0:
        tensor = call("reversed_view", tensor, axis)
        start = None if start is None else -1 - start
        stop = None if stop is None else -1 - stop
        step = -step
    if start is None and stop is None and known(step == 1):
        return tensor
    return tensor_from("slice.Tensor", tensor, axis, start, stop, step)


def _axes_taken(entry: object) -> int:
    if entry is None or entry is ...:
        return 0
    return entry.ndim if isinstance(entry, MetaTensor) and entry.dtype == "bool" else 1


def tensor_indices(tensor: MetaTensor, key: object) -> tuple[MetaTensor, list[MetaTensor | None]]:
    """Split a key into a view for its basic indices, and a list of the advanced ones as `index.Tensor` takes them."""
    entries = list(map(_entry, key if isinstance(key, tuple) else (key,)))
    spare, dots = tensor.ndim - sum(map(_axes_taken, entries)), sum(entry is ... for entry in entries)
    require(spare >= 0 and dots < 2, "too many indices for an array with {} axes", tensor.ndim, error=OutOfRangeError)
    is_advanced = any(isinstance(entry, MetaTensor) for entry in entries)
    places = [at for at, entry in enumerate(entries) if isinstance(entry, MetaTensor | int | Expr)]
    axis = 0
    indices: list[MetaTensor | None] = []
    for entry in entries:
        if entry is ...:
            indices += [None] * spare
            axis += spare
        elif entry is None or isinstance(entry, slice):
            tensor = tensor.unsqueeze(axis) if entry is None else sliced(tensor, axis, entry)
            indices.append(None)
            axis += 1
        elif not isinstance(entry, MetaTensor):
            tensor = tensor.select(axis, entry)
            if is_advanced:
                # Beside an array, an integer is an advanced index too, which decides where the picked axes go.
                tensor = tensor.unsqueeze(axis)
                indices.append(creation.zeros((), dtype="int64"))
                axis += 1
        elif entry.dtype == "bool" and not entry.ndim:
            tensor = tensor.unsqueeze(axis)
            indices.append(entry.view(1))
            axis += 1
        else:
            indices.append(entry)
            axis += _axes_taken(entry)
    if not is_advanced:
        return tensor, []
    if places[-1] - places[0] >= len(places):
        # Even an ellipsis of no axes sets indices apart, which puts their axes first.
        return tensor.unsqueeze(0), [creation.zeros((), dtype="int64"), *indices]
    return tensor, indices


@implements("__getitem__", scalars=False)
def get_item(array: Array, key: object) -> Array | MetaTensor:
    view, indices = tensor_indices(array._tensor, key)
    if indices:
        result = tensor_from("index.Tensor", view, indices)
    elif view is array._tensor:
        result = tensor_from("alias", view)
    else:
        result = view
    is_scalar = not result.ndim and not any(entry is ... for entry in (key if isinstance(key, tuple) else (key,)))
    return Array(result.clone(), is_scalar=True) if is_scalar else result


def _shares_storage(first: MetaTensor, second: MetaTensor) -> bool:
    return first._handle.value.storage is second._handle.value.storage


def copy_if_overlapping(target: MetaTensor, source: MetaTensor) -> MetaTensor:
    """`source`, or a copy if it may overlap the `target` that is about to be written, as NumPy makes one."""
    return source.clone() if _shares_storage(source, target) and source._layout is not target._layout else source


@implements("__setitem__")
def set_item(array: Array, key: object, value: ArrayLike) -> None:
    view, indices = tensor_indices(array._tensor, key)
    source = copy_if_overlapping(
        view, as_tensor(value, array.dtype if indices or not hasattr(value, "dtype") else None)
    )
    if indices:
        call("index_put_", view, indices, source.clone() if _shares_storage(source, view) else source)
    elif source._layout is not view._layout or not _shares_storage(source, view):
        while source.ndim > view.ndim and source.shape[0] == 1:
            source = source[0]
        view.copy_(source)


@implements("copyto")
def copyto(dst: Array, src: Array, casting: Any = "same_kind", where: Any = True) -> None:
    fits = np.can_cast(common_type(src, dst) if not hasattr(src, "dtype") else src.dtype, dst.dtype, casting)
    require(fits, "the source cannot be cast to {} under the rule {!r}", dst.dtype, casting, error=ArgumentTypeError)
    dst[...] = src if where is True else FUNCTIONS["where"](where, as_array(src, dst.dtype), dst)
