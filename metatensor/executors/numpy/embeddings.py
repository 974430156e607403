"""Embeddings and embedding bags."""

from __future__ import annotations

from typing import Any

import numpy as np

from ...core.kernels import BAG_MAX, BAG_MEAN, BAG_SUM
from .accumulation import add_at, averaged, summed
from .indexing import from_zero
from .reductions import norm
from .registry import Array, kernel, require_values, widened, working_dtype

kernel("embedding")(lambda out, weight, indices, *_: weight[from_zero(indices)])


@kernel("embedding_dense_backward")
def embedding_backward(
    out: Array, grad: Array, indices: Array, rows: int, padding_idx: int, by_frequency: bool
) -> Array:
    indices, total = indices.ravel(), np.zeros(out.shape, working_dtype(out.dtype))
    most_uses = np.unique_counts(indices).counts.max(initial=0)
    add_at(total, indices, widened(grad).reshape(len(indices), out.shape[1]), most_uses)
    if padding_idx >= 0:
        total[padding_idx] = 0
    return total / np.maximum(np.bincount(indices, minlength=rows), 1)[:, None] if by_frequency else total


@kernel("embedding_renorm_")
def embedding_renorm(out: Array, weight: Array, indices: Array, max_norm: float, order: float) -> None:
    used = np.unique(indices)
    sizes = norm(weight[used], order, -1, keepdims=True)
    out[used] = weight[used] * np.where(sizes > max_norm, max_norm / (sizes + 1e-7), 1)


def _bag_of(indices: Array, offsets: Array) -> Array:
    return np.searchsorted(offsets, np.arange(len(indices)), "right") - 1


@kernel("_embedding_bag", "_embedding_bag_forward_only")
def embedding_bag(
    out: Any,
    weight: Array,
    indices: Array,
    offsets: Array,
    by_frequency: bool = False,
    mode: int = BAG_SUM,
    sparse: bool = False,
    sample_weights: Array | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> None:
    output, owners, sizes, winners = out
    from_zero(indices)
    require_values(offsets[:1] == 0, "the first bag must start at 0")
    require_values(offsets <= len(indices), "a bag starts past the last index")
    bags = _bag_of(indices, offsets)
    for result in out:
        result[...] = 0
    owners[...] = bags[: len(owners)]
    ends = [*offsets[1:], len(indices)]
    for bag in range(len(output)):
        members = np.arange(offsets[bag], ends[bag])
        members = members[indices[members] != padding_idx]
        rows, sizes[bag] = widened(weight[indices[members]]), len(members)
        if len(members) and mode == BAG_MAX:
            output[bag], winners[bag] = rows.max(0), indices[members][rows.argmax(0)]
        elif len(members):
            rows = rows if sample_weights is None else rows * sample_weights[members, None]
            output[bag] = summed(rows, 0) if mode == BAG_SUM else averaged(rows, 0)


@kernel("_embedding_bag_backward")
def embedding_bag_backward(
    out: Array,
    grad: Array,
    indices: Array,
    offsets: Array,
    owners: Array,
    sizes: Array,
    winners: Array,
    rows: int,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    sample_weights: Array | None,
    padding_idx: int = -1,
) -> Array:
    grad, sizes = widened(grad), sizes[: len(grad)]
    if mode == BAG_MAX:
        total = np.zeros(out.shape, grad.dtype)
        add_at(total, (winners[sizes > 0], np.arange(out.shape[1])), grad[sizes > 0])
        return total
    shares = (grad / np.maximum(sizes, 1)[:, None] if mode == BAG_MEAN else grad)[_bag_of(indices, offsets)]
    shares = shares if sample_weights is None else shares * sample_weights[:, None]
    return embedding_backward(out, shares, indices, rows, padding_idx, by_frequency)


@kernel("_embedding_bag_per_sample_weights_backward")
def sample_weights_backward(
    out: Array,
    grad: Array,
    weight: Array,
    indices: Array,
    offsets: Array,
    owners: Array,
    mode: int,
    padding_idx: int = -1,
) -> Array:
    return summed(widened(grad)[_bag_of(indices, offsets)] * weight[indices], -1) * (indices != padding_idx)
