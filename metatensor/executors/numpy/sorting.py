"""Sorting, searching and counting."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from .reductions import chosen
from .registry import Array, kernel, require_values, widened


@kernel("sort", "sort.stable")
def sort(out: Any, x: Array, dim: int = -1, descending: bool = False, stable: bool | None = None) -> Any:
    x = np.atleast_1d(widened(x))
    if descending:
        # Reversed twice, so that equal elements keep their order.
        order = x.shape[dim] - 1 - np.flip(np.argsort(np.flip(x, dim), dim, kind="stable"), dim)
    else:
        order = np.argsort(x, dim, kind="stable")
    order = order.take(np.arange(np.atleast_1d(out[0]).shape[dim]), dim)
    return np.take_along_axis(x, order, dim).reshape(out[0].shape), order.reshape(out[0].shape)


@kernel("topk")
def topk(out: Any, x: Array, k: int, dim: int = -1, largest: bool = True, *_: bool) -> Any:
    return sort(out, x, dim, largest)


@kernel("kthvalue")
def kthvalue(out: Any, x: Array, k: int, dim: int = -1, keepdim: bool = False) -> Any:
    return chosen(lambda rows: np.argsort(rows, -1, kind="stable")[..., k - 1], out, x, dim)


@kernel("searchsorted.Tensor", "searchsorted.Scalar")
def searchsorted(
    out: Array,
    ordered: Array,
    wanted: Any,
    right: bool = False,
    side: str | None = None,
    sorter: Array | None = None,
    **_: Any,
) -> None:
    ordered = widened(ordered if sorter is None else np.take_along_axis(ordered, sorter, -1))
    for batch in np.ndindex(ordered.shape[:-1]):
        out[batch] = np.searchsorted(
            ordered[batch], widened(np.asarray(wanted))[batch], "right" if right or side == "right" else "left"
        )


@kernel("bucketize.Tensor", "bucketize.Scalar")
def bucketize(out: Array, wanted: Any, boundaries: Array, **options: Any) -> None:
    searchsorted(out, boundaries, wanted, **options)


@kernel("isin.Tensor_Tensor", "isin.Tensor_Scalar", "isin.Scalar_Tensor")
def isin(out: Array, elements: Any, tests: Any, assume_unique: bool = False, invert: bool = False) -> Array:
    return np.isin(widened(np.asarray(elements)), widened(np.asarray(tests)), invert=invert)


kernel("nonzero")(lambda out, x: np.argwhere(widened(x) != 0))


@kernel("repeat_interleave.Tensor")
def repeat_interleave(out: None, repeats: Array, **_: object) -> Array:
    require_values(repeats >= 0, "a count of repeats is negative")
    return np.repeat(np.arange(len(repeats)), repeats)


@kernel("bincount")
def bincount(out: None, x: Array, weights: Array | None = None, minlength: int = 0) -> Array:
    require_values(x >= 0, "there is no bin for a negative number")
    return np.bincount(x, None if weights is None else weights.astype(float), minlength)


kernel("_convert_indices_from_coo_to_csr")(
    lambda out, rows, size, **_: np.searchsorted(rows.ravel(), np.arange(size + 1))
)


@kernel("nonzero_static")
def nonzero_static(out: Array, x: Array, size: int, fill_value: int = -1) -> None:
    found = np.argwhere(widened(x) != 0)[:size]
    out[: len(found)], out[len(found) :] = found, fill_value


@kernel("_convert_indices_from_csr_to_coo")
def expand_rows(out: Array, starts: Array, columns: Array, out_int32: bool = False, transpose: bool = False) -> Array:
    counts = np.diff(starts)
    *batch, rows = np.unravel_index(np.repeat(np.arange(counts.size), counts.ravel()), counts.shape)
    return np.stack([*batch, *[rows, columns.ravel()][:: -1 if transpose else 1]])


def _unique(x: Array, dim: int | None, consecutive: bool, inverse: bool, counts: bool) -> Any:
    items = widened(x).ravel() if dim is None else np.moveaxis(widened(x), dim, 0)
    rows = items.reshape(len(items), math.prod(items.shape[1:]))
    order = np.arange(len(rows)) if consecutive or not rows.size else np.lexsort(rows.T[::-1])
    starts = np.ones(len(rows), bool)
    starts[1:] = (rows[order[1:]] != rows[order[:-1]]).any(-1)
    positions = np.empty(len(rows), np.int64)
    positions[order] = np.cumsum(starts) - 1
    values, nothing = items[order[starts]], np.empty(0, np.int64)
    if dim is not None:
        return np.moveaxis(values, 0, dim), positions, np.bincount(positions)
    return (values, positions.reshape(x.shape) if inverse else nothing, np.bincount(positions) if counts else nothing)


kernel("_unique2")(lambda out, x, _=True, inverse=False, counts=False: _unique(x, None, False, inverse, counts))
kernel("_unique")(lambda out, x, _=True, inverse=False: _unique(x, None, False, inverse, False)[:2])
kernel("unique_dim")(lambda out, x, dim, *_: _unique(x, dim, False, True, True))
kernel("unique_dim_consecutive")(lambda out, x, dim, *_: _unique(x, dim, True, True, True))


@kernel("unique_consecutive")
def unique_consecutive(out: Any, x: Array, inverse: bool = False, counts: bool = False, dim: int | None = None) -> Any:
    return _unique(x, None if dim == 0 and x.ndim == 1 else dim, True, inverse, counts)


@kernel("histc")
def histc(out: Array, x: Array, bins: int = 100, low: float = 0, high: float = 0) -> Array:
    x = widened(x)
    if low == high and x.size:
        low, high = x.min(), x.max()
    return np.histogram(x, bins, (low - 1, high + 1) if low == high else (low, high))[0]


@kernel("histogram.bin_ct", "histogram.bins_tensor")
def histogram(
    out: Any, x: Array, bins: Any = 100, range: Any = None, weight: Array | None = None, density: bool = False
) -> Any:
    return np.histogram(x.ravel(), bins, range, density, None if weight is None else weight.ravel().astype(float))


@kernel("_histogramdd_bin_edges")
def bin_edges(out: Any, x: Array, bins: Any, range: Any = None, **_: Any) -> list[Array]:
    points = x.reshape(-1, len(bins))
    ends = [None] * len(bins) if range is None else np.reshape(range, (-1, 2))
    return [np.histogram_bin_edges(*arguments) for arguments in zip(points.T, bins, ends)]


@kernel("_histogramdd_from_bin_cts", "_histogramdd_from_bin_tensors")
def histogramdd(
    out: Array, x: Array, bins: Any, range: Any = None, weight: Array | None = None, density: bool = False
) -> Array:
    edges = bins if isinstance(bins[0], np.ndarray) else bin_edges(None, x, bins, range)
    weights = None if weight is None else weight.ravel()
    return np.histogramdd(x.reshape(-1, len(bins)), edges, density=density, weights=weights)[0]
