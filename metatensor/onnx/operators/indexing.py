"""Operators that pick or replace elements by their indices. A negative index counts from the end."""

from __future__ import annotations

from ...core.checks import known, require
from ...core.dtypes import bool_, int64
from ...core.operands import axis_of, require_shape, with_size
from ...symbolic import Size, product
from ...symbolic.scope import current as current_decider
from ...tensor.adapter import tensor_from
from ...tensor.arithmetic import where
from ...tensor.creation import arange
from ..elements import Elements, as_tensor, is_small
from .registry import Number, Shaped, Tensor, op, supported

_REDUCTIONS = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin", "mean": "mean"}


def positions_along(x: Tensor, axis: int, ndim: int | None = None) -> Tensor:
    """The positions of one axis, shaped to broadcast with the tensor, or with its first axes in one of `ndim`."""
    return arange(x.shape[axis]).reshape(with_size([1] * (ndim or x.ndim), axis, x.shape[axis]))


def _from_front(given: Shaped, size: Size) -> Tensor:
    if isinstance(given, Elements) and all(type(index) is int for index in given.items):
        return Elements.of([index + size if index < 0 else index for index in given.items], given.shape).tensor()
    indices = as_tensor(given).to(int64)
    return as_tensor(where(indices < 0, indices + size, indices))


@op("Gather")
def gather(data: Shaped, indices: Shaped, *, axis: int = 0) -> Shaped:
    require(data.ndim > 0, "a 0-d tensor cannot be indexed")
    axis = axis_of(axis, data.ndim)
    if isinstance(indices, Elements):
        items, size = indices.items, data.shape[axis]
        shape = (*data.shape[:axis], *indices.shape, *data.shape[axis + 1 :])
        if (
            isinstance(data, Elements)
            and is_small(shape)
            and all(type(at) is int and -size <= at < size for at in items)
        ):
            return Elements.of(data.array.take(items, axis).ravel() if items else (), shape, data.dtype)
        if len(items) == 1:
            return as_tensor(data).select(axis, items[0]).reshape(shape)
    return tensor_from("index.Tensor", as_tensor(data), [*[None] * axis, as_tensor(indices)])


@op("GatherElements")
def gather_elements(data: Tensor, indices: Shaped, *, axis: int = 0) -> Tensor:
    return as_tensor(data.gather(axis, _from_front(indices, data.shape[axis_of(axis, data.ndim)])))


def _coordinates(indices: Tensor, most: int) -> list[Tensor]:
    """One tensor of indices for each axis that the last axis of `indices` speaks of."""
    require(indices.ndim > 0, "the indices need an axis")
    depth = int(indices.shape[-1])
    require(depth <= most, "an index of {} numbers is too long for {} axes", depth, most)
    return [indices.select(-1, axis) for axis in range(depth)]


@op("GatherND")
def gather_nd(data: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    coordinates = _coordinates(indices, data.ndim - batch_dims)
    require_shape(indices._layout, [*data.shape[:batch_dims], *indices.shape[batch_dims:]], "the indices")
    if not coordinates:
        outer, inner = indices.shape[:-1], data.shape[batch_dims:]
        return data.reshape(*outer[:batch_dims], *[1] * (len(outer) - batch_dims), *inner).expand(*outer, *inner)
    batches = [positions_along(data, axis, indices.ndim - 1) for axis in range(batch_dims)]
    return tensor_from("index.Tensor", data, [*batches, *coordinates])


@op("Scatter", "ScatterElements")
def scatter_elements(
    data: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> Tensor:
    require_shape(updates._layout, indices.shape, "the updates")
    indices = _from_front(indices, data.shape[axis_of(axis, data.ndim)])
    if reduction == "none":
        return tensor_from("scatter.src", data, axis, indices, updates)
    supported(reduction in _REDUCTIONS, f"the reduction {reduction!r}")
    return tensor_from("scatter_reduce.two", data, axis, indices, updates, _REDUCTIONS[reduction])


@op("ScatterND")
def scatter_nd(data: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    coordinates = _coordinates(indices, data.ndim)
    indexed, inner = data.shape[: len(coordinates)], data.shape[len(coordinates) :]
    require_shape(updates._layout, [*indices.shape[:-1], *inner], "the updates")
    if coordinates and reduction in ("none", "add"):
        return tensor_from("index_put", data, coordinates, updates, reduction == "add")
    rows = arange(product(indexed)).reshape(indexed)
    rows = tensor_from("index.Tensor", rows, coordinates) if coordinates else rows.expand(indices.shape[:-1])
    flat = updates.reshape(rows.numel(), product(inner))
    targets = rows.reshape(rows.numel(), 1).expand(flat.shape)
    table = data.reshape(product(indexed), product(inner))
    return scatter_elements(table, targets, flat, reduction=reduction).reshape(data.shape)


@op("TensorScatter")
def tensor_scatter(
    cache: Tensor, update: Tensor, write_indices: Tensor | None = None, *, axis: int = -2, mode: str = "linear"
) -> Tensor:
    axis = axis_of(axis, cache.ndim)
    require_shape(update._layout, with_size(cache.shape, axis, update.shape[axis]), "the update")
    positions = positions_along(update, axis)
    if write_indices is not None:
        positions = positions + write_indices.reshape(cache.shape[0], *[1] * (cache.ndim - 1))
    if mode == "circular":
        positions = positions % cache.shape[axis]
    return tensor_from("scatter.src", cache, axis, positions.expand(update.shape), update)


def nonzero(x: Tensor) -> Tensor:
    """The coordinates of the elements that are not zero, in rows. The same tensor gets the same count each time."""
    counts, value = current_decider().memo, x._handle.value
    key = nonzero, value.storage, value.layout
    if key in counts:
        return tensor_from("nonzero_static", x, size=counts[key])
    found = tensor_from("nonzero", x)
    counts[key] = found.shape[0]
    return found


@op("NonZero")
def non_zero(x: Tensor) -> Tensor:
    return nonzero(x).t()


@op("Compress")
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    require(condition.ndim == 1, "the condition must be 1-D, but has shape {}", list(condition.shape))
    if axis is None:
        x, axis = x.reshape(x.numel()), 0
    size = x.shape[axis_of(axis, x.ndim)]
    kept = condition if known(condition.shape[0] <= size) else condition[:size]
    return as_tensor(x.index_select(axis, nonzero(kept.to(bool_)).select(1, 0)))


@op("OneHot")
def one_hot(indices: Tensor, depth: Number, values: Tensor, *, axis: int = -1) -> Tensor:
    count = depth.__trunc__()
    require(count > 0, "the depth must be positive, not {}", count)
    require_shape(values._layout, [2], "the values")
    axis = axis_of(axis, indices.ndim + 1)
    classes = arange(count).reshape(with_size([1] * (indices.ndim + 1), axis, count))
    return as_tensor(where(_from_front(indices, count).unsqueeze(axis) == classes, values[1], values[0]))


@op("ReverseSequence")
def reverse_sequence(x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0) -> Tensor:
    require_shape(lengths._layout, [x.shape[batch_axis]], "the lengths")
    steps, ends = positions_along(x, time_axis), lengths.reshape(with_size([1] * x.ndim, batch_axis, -1))
    return as_tensor(x.gather(time_axis, where(steps < ends, ends - 1 - steps, steps).expand(x.shape)))
