"""Sorting, searching and counting. Several results have sizes that depend on values."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from metatensor.core.axis_flows import across_dim, axis_flow, reducing
from metatensor.core.checks import known, require, value_dependent_size
from metatensor.core.devices import CPU
from metatensor.core.dtypes import (
    FLOATS,
    FULL_FLOATS,
    INDICES,
    INTS,
    ORDERED,
    REALS,
    WIDE_UNSIGNED,
    bool_,
    float32,
    float64,
    int32,
    int64,
)
from metatensor.core.layout import Layout, contiguous, dense_strides
from metatensor.core.operands import (
    axes,
    axis_of,
    require_argument,
    require_dtype,
    require_kind,
    require_rank,
    require_shape,
    same_device,
    same_dtype,
    size_at,
    valid_shape,
    with_size,
)
from metatensor.core.operators import Family
from metatensor.core.promotion import Operand, result_type
from metatensor.core.registry import rule
from metatensor.core.strides import fresh, like, packed
from metatensor.core.traits import AxisFlow
from metatensor.runtime.errors import DTypeError, OutOfRangeError
from metatensor.symbolic import Size, all_of
from metatensor.values import transfers

from .reductions import extremum_and_index


def count_up_to(limit: Size) -> Size:
    """How many distinct things there are among `limit`."""
    if known(limit <= 1):
        return limit
    return value_dependent_size(limit, low=1 if known(limit >= 1) else 0)


@rule("sort", "sort.stable", family=Family.SORT, out=True, axes=across_dim, values=transfers.ordered)
def sort(
    input: Layout, dim: int = -1, descending: bool = False, *, stable: bool | None = None
) -> tuple[Layout, Layout]:
    axis_of(dim, input.ndim)
    require(not input.dtype.is_complex, "complex numbers have no order", error=DTypeError)
    return like(input), like(input, int64)


@rule("topk", out=True, axes=across_dim, values=transfers.selected_with_index)
def topk(input: Layout, k: Size, dim: int = -1, largest: bool = True, sorted: bool = True) -> tuple[Layout, Layout]:
    axis = axis_of(dim, input.ndim)
    require(all_of([k >= 0, k <= size_at(input, axis)]), "cannot take {} of {} elements", k, size_at(input, axis))
    result = fresh(input, with_size(input.shape, axis, k), require_dtype(input.dtype, REALS))
    return result, packed(result, int64)


@rule("kthvalue", out=True, needs_separate_target=True, axes=reducing(None), values=transfers.selected_with_index)
def kthvalue(input: Layout, k: Size, dim: int = -1, keepdim: bool = False) -> tuple[Layout, Layout]:
    result, size = extremum_and_index(input, dim, keepdim), size_at(input, axis_of(dim, input.ndim))
    require(all_of([k >= 1, k <= size]), "there is no element number {} among {}", k, size)
    require_dtype(input.dtype, REALS)
    return result


def _searched_axes(sorted_sequence: Layout) -> AxisFlow:
    return axis_flow("...v", input="...v", others="..._") if sorted_sequence.ndim > 1 else axis_flow("...", input="...")


@rule("searchsorted.Tensor", "searchsorted.Scalar", out=True, axes=_searched_axes, values=transfers.insertion_points)
def searchsorted(
    sorted_sequence: Layout,
    input: Operand,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Layout | None = None,
) -> Layout:
    require_argument(side in (None, "left", "right"), "side is left or right, not {!r}", side)
    require_argument(not (right and side == "left"), "side and right contradict each other")
    require(sorted_sequence.ndim > 0, "the sorted sequence cannot be 0-d")
    shape = input.shape if isinstance(input, Layout) else ()
    if sorted_sequence.ndim > 1:
        require(len(shape) > 0, "a single value needs a 1-D sequence")
        require_shape(sorted_sequence, (*shape[:-1], sorted_sequence.shape[-1]), "the sorted sequence")
    if sorter is not None:
        require_shape(sorter, sorted_sequence.shape, "the sorter")
        require_kind(sorter, [int64], "the sorter")
    require_dtype(result_type(sorted_sequence, input), REALS)
    return contiguous(shape, int32 if out_int32 else int64, same_device(sorted_sequence, input, sorter))


@rule(
    "bucketize.Tensor",
    "bucketize.Scalar",
    out=True,
    axes=axis_flow("...", input="..."),
    values=transfers.insertion_points,
)
def bucketize(input: Operand, boundaries: Layout, **options: Any) -> Layout:
    axes(boundaries, 1, "the boundaries")
    return searchsorted(boundaries, input, **options)


@rule(
    "isin.Tensor_Tensor",
    "isin.Tensor_Scalar",
    "isin.Scalar_Tensor",
    out=True,
    axes=axis_flow("...", elements="..."),
    values=transfers.membership,
)
def isin(elements: Operand, test_elements: Operand, **_: Any) -> Layout:
    for operand in elements, test_elements:
        require_dtype(result_type(operand), REALS)
    return contiguous(getattr(elements, "shape", ()), bool_, same_device(elements, test_elements))


@rule("nonzero", family=Family.NONZERO, out=True, values=transfers.coordinates)
def nonzero(input: Layout) -> Layout:
    count = 0 if known(input.numel == 0) else value_dependent_size(input.numel)
    shape = (count, input.ndim)
    return Layout(shape, dense_strides(shape, (1, 0)), int64, input.device)


@rule("nonzero_static", out=True)
def nonzero_static(input: Layout, *, size: Size, fill_value: int = -1) -> Layout:
    return fresh(input, valid_shape((size, input.ndim)), int64)


def _unique(input: Layout, dim: int | None, inverse: bool, counts: bool) -> tuple[Layout, Layout, Layout]:
    """The distinct values, each element's position among them, and their counts. Those not asked for are empty."""
    require_dtype(input.dtype, ORDERED | WIDE_UNSIGNED)
    if dim is None:
        count = count_up_to(input.numel)
        values, positions = fresh(input, [count]), input.shape
    else:
        require(input.ndim > 0, "a 0-d tensor has no axis", error=OutOfRangeError)
        axis = axis_of(dim, input.ndim)
        count, positions = count_up_to(input.shape[axis]), (input.shape[axis],)
        shape = with_size(input.shape, axis, count)
        order = [axis, *[other for other in range(input.ndim) if other != axis]]
        values = Layout(shape, dense_strides(shape, order), input.dtype, input.device)
        inverse = counts = True
    return (values, fresh(input, positions if inverse else [0], int64), fresh(input, [count if counts else 0], int64))


@rule("_unique2", values=transfers.distinct)
def unique(
    input: Layout, sorted: bool = True, return_inverse: bool = False, return_counts: bool = False
) -> tuple[Layout, ...]:
    return _unique(input, None, return_inverse, return_counts)


@rule("_unique", values=transfers.distinct)
def unique_without_counts(input: Layout, sorted: bool = True, return_inverse: bool = False) -> tuple[Layout, ...]:
    return _unique(input, None, return_inverse, False)[:2]


@rule("unique_dim", "unique_dim_consecutive")
def unique_along(input: Layout, dim: int, *_: bool) -> tuple[Layout, ...]:
    return _unique(input, dim, True, True)


@rule("unique_consecutive")
def unique_consecutive(
    input: Layout, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> tuple[Layout, ...]:
    return _unique(input, None if dim == 0 and input.ndim == 1 else dim, return_inverse, return_counts)


@rule("repeat_interleave.Tensor", values=transfers.repeated_positions)
def repeat_interleave(repeats: Layout, *, output_size: Size | None = None) -> Layout:
    (count,) = axes(repeats, 1, "the repeats")
    require_kind(repeats, INDICES, "the repeats")
    if known(count == 0):
        return packed(repeats)
    return fresh(repeats, valid_shape([value_dependent_size(None) if output_size is None else output_size]))


@rule("bincount", values=transfers.bin_counts)
def bincount(input: Layout, weights: Layout | None = None, minlength: Size = 0) -> Layout:
    (count,) = axes(input, 1, "the input")
    require_dtype(input.dtype, INTS)
    require_argument(minlength >= 0, "minlength cannot be negative: {}", minlength)
    if known(count == 0):
        return fresh(input, [minlength], int64)
    dtype = int64
    if weights is not None:
        require_shape(weights, [count], "the weights")
        dtype = float32 if weights.dtype is float32 else float64
    return fresh(input, [value_dependent_size(None, minlength)], dtype)


@rule("histc", family=Family.HISTOGRAM, out=True)
def histc(input: Layout, bins: Size = 100, min: Any = 0, max: Any = 0) -> Layout:
    require_argument(bins > 0, "the number of bins must be positive, not {}", bins)
    require_argument(min <= max, "min {} exceeds max {}", min, max)
    return fresh(input, [bins], require_dtype(input.dtype, FLOATS if input.device == CPU else REALS))


@rule("histogram.bin_ct", "histogram.bins_tensor", out=True)
def histogram(
    input: Layout, bins: Layout | Size = 100, *, range: Any = None, weight: Layout | None = None, **_: Any
) -> tuple[Layout, Layout]:
    if weight is not None:
        require(weight.numel == input.numel, "there must be one weight for each element")
    weight = weight and fresh(weight, [weight.numel])
    counts = _histogram(fresh(input, (input.numel, 1)), [bins], range=range, weight=weight)
    return counts, fresh(input, [counts.shape[0] + 1])


@rule("_histogramdd_from_bin_cts", "_histogramdd_from_bin_tensors")
def _histogram(
    input: Layout, bins: Sequence[Layout | Size], *, range: Any = None, weight: Layout | None = None, **_: Any
) -> Layout:
    require(input.ndim >= 2, "the points need 2 axes at least, not {}", input.ndim)
    require(input.shape[-1] == len(bins), "points of {} coordinates need as many sets of bins", input.shape[-1])
    counts = [axes(edges, 1, "the edges")[0] - 1 if isinstance(edges, Layout) else edges for edges in bins]
    for count in counts:
        require_argument(count > 0, "the number of bins must be positive, not {}", count)
    if weight is not None:
        require_shape(weight, input.shape[:-1], "the weights")
    dtype = same_dtype(input, weight, *[edges for edges in bins if isinstance(edges, Layout)])
    # Only the search for the outer edges has no kernel for halves.
    has_edges = range is not None or all(isinstance(edges, Layout) for edges in bins)
    return fresh(input, counts, require_dtype(dtype, FLOATS if has_edges else FULL_FLOATS))


@rule("_histogramdd_bin_edges")
def bin_edges(input: Layout, bins: Sequence[Size], **options: Any) -> list[Layout]:
    return [fresh(input, [count + 1]) for count in _histogram(input, bins, **options).shape]


@rule("_convert_indices_from_coo_to_csr")
def compress_rows(input: Layout, size: Size, *, out_int32: bool = False) -> Layout:
    require_rank(input, (0, 1))
    require_dtype(input.dtype, INTS)
    return fresh(input, [size + 1], int32 if out_int32 else int64)


@rule("_convert_indices_from_csr_to_coo")
def expand_rows(
    crow_indices: Layout, col_indices: Layout, *, out_int32: bool = False, transpose: bool = False
) -> Layout:
    require(crow_indices.ndim == col_indices.ndim, "row and column indices must have the same number of axes")
    return fresh(col_indices, (col_indices.ndim + 1, col_indices.numel), int32 if out_int32 else int64)
