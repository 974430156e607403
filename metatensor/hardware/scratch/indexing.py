"""Scratch of indexing and embeddings."""

from __future__ import annotations

from collections.abc import Sequence

from ...core.checks import known
from ...core.devices import CPU
from ...core.dtypes import INDICES, int64
from ...core.kernels import BAG_MAX, length_beside_masks
from ...core.layout import Layout
from ...core.operands import broadcast_shapes
from ...core.promotion import accumulation_type
from ...symbolic import Size, ceildiv, minimum, product, where
from ..cards import current_card
from ..occupancy import multiprocessors
from .registry import casts, copies, model

_MOST_UNSORTED_INDICES = 3072
_ROWS_IN_A_GROUP = 10
_BLOCKS_PER_MULTIPROCESSOR = 4


@model("index.Tensor", "_unsafe_index.Tensor", "_unsafe_masked_index")
def index(indices: Sequence[Layout | None], decided: Sequence[Size]) -> Size:
    """A mask is turned into the positions that it selects, with one index for each of its axes."""
    mask_axes = sum(index.ndim for index in indices if index is not None and index.dtype not in INDICES)
    selected = decided[0] if decided else length_beside_masks(indices)
    return 0 if selected is None else selected * mask_axes * int64.itemsize


@model("index_put")
def index_put(input: Layout, indices: Sequence[Layout | None], values: Layout, accumulate: bool) -> Size:
    """To add at indices that may repeat, as the backward pass of indexing does, a GPU sorts them first."""
    positions = [each for each in indices if each is not None]
    if input.device == CPU or not accumulate or not positions or any(each.dtype not in INDICES for each in positions):
        return 0
    count = product(broadcast_shapes(*[position.shape for position in positions]))
    # One flat index and its place, each before and after the sort, and the sort's own copy of both.
    return copies(input, values) + 6 * count * int64.itemsize


@model("embedding_dense_backward")
def embedding_backward(grad_output: Layout, indices: Layout, result: Layout) -> Size:
    """A GPU adds a few rows up directly. More are sorted, and summed in groups first."""
    if grad_output.device == CPU:
        return copies(grad_output)
    grouped = _partial_sums(indices, result, can_add_atomically=True)
    return copies(grad_output, indices) + where(indices.numel > _MOST_UNSORTED_INDICES, grouped, 0)


def _partial_sums(indices: Layout, table: Layout, can_add_atomically: bool) -> Size:
    """From cuda/EmbeddingBackwardKernel.cu: a row in at least float32 for each group of up to ten equal indices.

    It has room for as many groups as there could be, whatever the indices are.
    """
    count, (rows, width) = indices.numel, table.shape
    distinct = minimum(count, rows)
    groups = count // _ROWS_IN_A_GROUP + distinct
    # The sorted indices with their places, and where each run and each group of them starts.
    bookkeeping = (3 * count + 2 * distinct + groups) * indices.dtype.itemsize
    sums = groups * width * accumulation_type(table.dtype).itemsize
    if not (can_add_atomically and isinstance(rows, int) and isinstance(width, int)):
        return bookkeeping + sums
    # A table too small to keep the card busy takes atomic additions instead, in float32 if it is narrower.
    blocks = ceildiv(rows * ceildiv(width, 32) * 32, min(ceildiv(max(width, 1), 32) * 32, 1024))
    if not known(blocks < _BLOCKS_PER_MULTIPROCESSOR * multiprocessors(current_card())):
        return bookkeeping + sums
    return bookkeeping + where(groups > 4 * blocks, casts(accumulation_type(table.dtype), table), sums)


@model("_embedding_bag", "_embedding_bag_forward_only")
def embedding_bag(weight: Layout, result: tuple[Layout, ...]) -> Size:
    """Where the CPU finds each index's bag, it does so with a running sum of the same size."""
    _, offset2bag, _, _ = result
    return offset2bag.nbytes if weight.device == CPU else 0


@model("_embedding_bag_backward")
def embedding_bag_backward(grad: Layout, indices: Layout, offset2bag: Layout, mode: int, result: Layout) -> Size:
    nbytes = copies(grad)
    if grad.device != CPU and mode != BAG_MAX:
        nbytes += _partial_sums(indices, result, can_add_atomically=False)
    if grad.device == CPU and mode != BAG_MAX:
        # The indices are sorted, and their bags with them.
        nbytes += 3 * indices.nbytes
        if known(offset2bag.numel == 0):
            # The forward pass did without the bags.
            nbytes += indices.nbytes
    return nbytes
