"""Kernels of sparse tensors, on the dense tensors that hold their entries.

`indices` has a row for each sparse axis and a column for each entry, and `values` has the entries along its first axis.
Where values decide how many entries come out, a caller that knows gives `count`.
"""

from __future__ import annotations

from typing import Any, NoReturn

from metatensor.core.checks import known, require, value_dependent_size
from metatensor.core.dtypes import int64
from metatensor.core.layout import Layout, contiguous
from metatensor.core.operands import axes, same_device, same_dtype
from metatensor.core.registry import rule
from metatensor.core.strides import fresh
from metatensor.core.traits import Lookup
from metatensor.runtime.errors import NotSupportedError, UnsupportedOpError
from metatensor.symbolic import Size, maximum, minimum, product


def _entries(indices: Layout, values: Layout, count: Size | None, least: Size, most: Size) -> tuple[Layout, Layout]:
    if count is None:
        count = most if known(least >= most) else value_dependent_size(most, least)
    return fresh(indices, (indices.shape[0], count)), fresh(values, (count, *values.shape[1:]))


@rule("sparse_coalesce")
def coalesce(indices: Layout, values: Layout, count: Size | None = None) -> tuple[Layout, Layout]:
    """Sorted entries, where those at one position are added up."""
    _, entries = axes(indices, 2, "the indices")
    return _entries(indices, values, count, 1 if known(entries >= 1) else 0, entries)


@rule("sparse_merge")
def merge(
    indices: Layout, values: Layout, other_indices: Layout, other_values: Layout, count: Size | None = None
) -> tuple[Layout, Layout]:
    """The sum of two tensors, by going through both lists as though they were sorted."""
    same_dtype(values, other_values)
    same_device(values, other_values)
    own, other = indices.shape[1], other_indices.shape[1]
    return _entries(indices, values, count, maximum(own, other), own + other)


@rule("sparse_lookup")
def lookup(indices: Layout, values: Layout, wanted: Layout) -> Layout:
    """The tensor's elements at the `wanted` positions."""
    return contiguous((wanted.shape[1], *values.shape[1:]), values.dtype, same_device(indices, values, wanted))


@rule("sparse_groups")
def groups(indices: Layout) -> Layout:
    """For each entry, the rank of its position among the distinct ones."""
    return fresh(indices, indices.shape[1:], int64)


def _indexes_both(dense: Layout, height: Size) -> list[Lookup]:
    return [Lookup("rows", height), Lookup("columns", dense.shape[0])]


@rule("sparse_matmul", indexing=_indexes_both, flops=lambda values, dense: 2 * values.numel * dense.shape[1])
def matmul(rows: Layout, columns: Layout, values: Layout, dense: Layout, height: Size) -> Layout:
    """A sparse matrix of `height` rows times a dense one."""
    _, width = axes(dense, 2, "the dense matrix")
    return contiguous((height, width), same_dtype(values, dense), same_device(values, dense))


@rule("sparse_sparse_matmul")
def sparse_product(
    indices: Layout,
    values: Layout,
    other_indices: Layout,
    other_values: Layout,
    height: Size,
    width: Size,
    count: Size | None = None,
) -> tuple[Layout, Layout]:
    """The sorted entries of a product of two sparse matrices."""
    same_dtype(values, other_values)
    same_device(values, other_values)
    most = minimum(product([height, width]), product([values.numel, other_values.numel]))
    return _entries(indices, values, count, 0, most)


@rule("_indices", "_values", "indices", "values", "_sparse_broadcast_to", view=True, copy=True)
@rule("crow_indices", "col_indices", "ccol_indices", "row_indices", view=True, copy=True)
def part_of_dense(input: Layout, *_: Any) -> Layout:
    """Refuse to give a sparse part of a dense tensor. A sparse one never gets here: the front end has its parts."""
    require(False, "this needs a sparse tensor, and the input is dense", error=NotSupportedError)
    return input


@rule("_nested_view_from_buffer", view=True, copy=True)
def nested_view(input: Layout, nested_size: Layout, nested_strides: Layout, offsets: Layout) -> NoReturn:
    raise UnsupportedOpError("nested tensors are modelled in the jagged layout, and not in the strided one")
