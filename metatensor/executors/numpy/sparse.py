"""Kernels of sparse tensors, on the dense arrays that hold their entries."""

from __future__ import annotations

import importlib
from typing import Any

import numpy as np

from .accumulation import accumulator_dtype
from .registry import Array, kernel, require_values, widened


@kernel("sparse_groups")
def groups(out: Array | None, indices: Array) -> Array:
    if not indices.size:
        return np.zeros(indices.shape[1], np.int64)
    order = np.lexsort(indices[::-1])
    is_new = np.diff(indices[:, order]).any(0)
    ranks = np.empty(len(order), np.int64)
    ranks[order] = np.concatenate([[0], np.cumsum(is_new)])
    return ranks


def _sums(ranks: Array, values: Array, count: int) -> Array:
    values = values.astype(accumulator_dtype(values.dtype))
    sums = np.zeros((count, *values.shape[1:]), values.dtype)
    np.add.at(sums, ranks, values)
    return sums


def _gathered(ranks: Array, indices: Array, values: Array) -> tuple[Array, Array]:
    """Add up the entries of equal rank, and return one position and one sum for each rank."""
    count = ranks.max(initial=-1) + 1
    positions = np.empty((len(indices), count), indices.dtype)
    positions[:, ranks] = indices
    return positions, _sums(ranks, values, count)


@kernel("sparse_coalesce")
def coalesce(out: Any, indices: Array, values: Array, count: int | None = None) -> tuple[Array, Array]:
    return _gathered(groups(None, indices), indices, values)


@kernel("sparse_merge")
def merge(
    out: Any, indices: Array, values: Array, other_indices: Array, other_values: Array, count: int | None = None
) -> tuple[Array, Array]:
    both = np.concatenate([indices, other_indices], 1)
    ranks = groups(None, both)
    first, second = np.split(ranks, [len(values)])
    if (np.diff(first) <= 0).any() or (np.diff(second) <= 0).any():
        ranks = _places_in_merge(first.tolist(), second.tolist())
    return _gathered(ranks, both, np.concatenate([values, other_values]))


def _places_in_merge(first: list[int], second: list[int]) -> Array:
    """Where each item of both lists ends up, if the smaller head always goes next and equal heads go together."""
    places, own, other, place = np.empty(len(first) + len(second), np.int64), 0, 0, 0
    while own < len(first) or other < len(second):
        head = min(first[own : own + 1] + second[other : other + 1])
        if first[own : own + 1] == [head]:
            places[own] = place
            own += 1
        if second[other : other + 1] == [head]:
            places[len(first) + other] = place
            other += 1
        place += 1
    return places


@kernel("sparse_lookup")
def lookup(out: Array, indices: Array, values: Array, wanted: Array) -> Array:
    ranks = groups(None, np.concatenate([indices, wanted], 1))
    return _sums(ranks[: len(values)], values, len(ranks))[ranks[len(values) :]]


def _matrix(rows: Array, columns: Array, values: Array, height: int, width: int) -> Any:
    require_values((rows >= 0) & (rows < height), f"a row index lies outside the {height} rows")
    require_values((columns >= 0) & (columns < width), f"a column index lies outside the {width} columns")
    values = values.astype(accumulator_dtype(values.dtype, np.bincount(rows).max(initial=0)), copy=False)
    return importlib.import_module("scipy.sparse").csr_array((values, (rows, columns)), (height, width))


@kernel("sparse_matmul")
def matmul(out: Array, rows: Array, columns: Array, values: Array, dense: Array, height: int) -> Array:
    return _matrix(rows, columns, values, height, len(dense)) @ widened(dense)


@kernel("sparse_sparse_matmul")
def sparse_product(
    out: Any,
    indices: Array,
    values: Array,
    other_indices: Array,
    other_values: Array,
    height: int,
    width: int,
    count: int | None = None,
) -> tuple[Array, Array]:
    inner = max(indices[1].max(initial=0), other_indices[0].max(initial=0)) + 1

    def product(own: Array, other: Array) -> Array:
        return _matrix(indices[0], indices[1], own, height, inner) @ _matrix(
            other_indices[0], other_indices[1], other, inner, width
        )

    # SciPy drops the entries that come out as zero, and eager keeps them.
    pattern = product(np.ones(len(values)), np.ones(len(other_values))).sorted_indices().tocoo()
    positions, found = np.array(pattern.coords, np.int64), product(values, other_values).tocoo()
    return positions, lookup(None, np.array(found.coords, np.int64), found.data, positions)
