"""Embeddings and embedding bags."""

from __future__ import annotations

from typing import Any

from metatensor.core.axis_flows import axis_flow
from metatensor.core.checks import known, require
from metatensor.core.devices import CPU
from metatensor.core.dtypes import FLOATS, INDICES, float64
from metatensor.core.kernels import BAG_MAX, BAG_SUM
from metatensor.core.layout import Layout, Shape, contiguous
from metatensor.core.operands import (
    axes,
    require_argument,
    require_kind,
    require_rank,
    require_shape,
    same_device,
    same_dtype,
)
from metatensor.core.operators import Family, Returns
from metatensor.core.promotion import promote_types
from metatensor.core.registry import rule
from metatensor.core.strides import fresh
from metatensor.core.traits import Lookup
from metatensor.runtime.errors import DTypeError, NotDenseError
from metatensor.symbolic import Size, any_of


def _indexes_rows(weight: Layout) -> list[Lookup]:
    return [Lookup("indices", weight.shape[0])]


@rule("embedding", family=Family.EMBEDDING, indexing=_indexes_rows, axes=axis_flow("...w", weight="_w", indices="..."))
def embedding(weight: Layout, indices: Layout, *_: Any) -> Layout:
    rows, width = axes(weight, 2, "the weight")
    require_kind(indices, INDICES, "the indices")
    require(any_of([rows > 0, indices.numel == 0]), "an empty table cannot be indexed")
    return contiguous((*indices.shape, width), weight.dtype, same_device(weight, indices))


@rule("embedding_dense_backward")
def embedding_backward(grad_output: Layout, indices: Layout, num_weights: Size, *_: Any) -> Layout:
    return fresh(grad_output, (num_weights, grad_output.shape[-1]))


@rule("embedding_renorm_", returns=Returns.SELF, mutates=("weight",))
def embedding_renorm(weight: Layout, indices: Layout, max_norm: float, norm_type: float) -> Layout:
    embedding(weight, indices)
    return weight


def _register_bag(name: str, for_backward: bool) -> None:
    @rule(name, indexing=_indexes_rows)
    def embedding_bag(
        weight: Layout,
        indices: Layout,
        offsets: Layout,
        scale_grad_by_freq: bool = False,
        mode: int = BAG_SUM,
        sparse: bool = False,
        per_sample_weights: Layout | None = None,
        include_last_offset: bool = False,
        padding_idx: int = -1,
    ) -> tuple[Layout, ...]:
        """The bags, each index's bag, each bag's size, and where the maxima are."""
        _, width = axes(weight, 2, "the weight")
        require_rank(indices, (1, 2), "the indices")
        (starts,), count = axes(offsets, 1, "the offsets"), indices.shape[0]
        dtype = promote_types(indices.dtype, offsets.dtype)
        require(dtype in INDICES, "indices and offsets must be int32 or int64, not {}", dtype, error=DTypeError)
        require_kind(weight, FLOATS, "the weight")
        same_device(weight, indices, offsets, per_sample_weights)
        if per_sample_weights is not None:
            require_argument(mode == BAG_SUM, "only sums take a weight for each sample")
            same_dtype(weight, per_sample_weights)
            require_shape(per_sample_weights, [indices.numel], "per_sample_weights")
        ends = 1 if include_last_offset else 0
        require(starts >= ends, "the last offset is missing")
        bags = starts - ends
        output = fresh(weight, (bags, width))
        if weight.device != CPU:
            shapes: list[Shape] = [(count,), (starts,), (bags, width) if mode == BAG_MAX else (0,)]
        else:
            sums_quickly = (
                mode == BAG_SUM and weight.dtype is not float64 and padding_idx < 0 and known(weight.strides[1] == 1)
            )
            sums_quickly &= per_sample_weights is None or known(per_sample_weights.strides[0] == 1)
            sizes = bags if for_backward or mode != BAG_SUM else starts
            shapes = [(0 if sums_quickly else count,), (sizes,), (bags, width) if mode == BAG_MAX else (sizes,)]
        return output, *[fresh(weight, shape, dtype) for shape in shapes]


_register_bag("_embedding_bag", for_backward=True)
_register_bag("_embedding_bag_forward_only", for_backward=False)


@rule("_embedding_bag_backward")
def embedding_bag_backward(
    grad: Layout,
    indices: Layout,
    offsets: Layout,
    offset2bag: Layout,
    bag_size: Layout,
    maximum_indices: Layout,
    num_weights: Size,
    scale_grad_by_freq: bool,
    mode: int,
    sparse: bool,
    *_: Any,
) -> Layout:
    if sparse:
        raise NotDenseError("only dense tensors are modelled, and this gradient is sparse")
    return fresh(grad, (num_weights, grad.shape[1]))


@rule("_embedding_bag_per_sample_weights_backward")
def sample_weights_backward(grad: Layout, weight: Layout, indices: Layout, *_: Any) -> Layout:
    return fresh(grad, indices.shape)
