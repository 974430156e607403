"""Scratch of a GPU's fused attention kernels.

Flash attention's is from ATen's flash_api.cpp, the memory-efficient kernel's from attention_backward.cu and
kernel_backward.h, and that of cuDNN's from the workspace that cudnn-frontend lays out.
"""

from __future__ import annotations

from ...core.checks import choose, known
from ...core.dtypes import HALVES, float32
from ...core.layout import Layout
from ...core.strides import strides_equal
from ...symbolic import Size, all_of, any_of, ceildiv, maximum, minimum
from ..cards import current_card
from ..occupancy import multiprocessors
from .attention import by_position
from .registry import copies, model

_FLOAT = float32.itemsize
# The memory-efficient kernel sums heads up to this wide in registers.
_IN_REGISTERS = 128


def _rounded(size: Size, multiple: int) -> Size:
    return ceildiv(size, multiple) * multiple


def _flash_width(width: Size) -> Size:
    return _rounded(width, 32 if choose(width <= 128, True) else 64)


def _ungrouped_gradients(query: Layout, key: Layout, value: Layout) -> Size:
    """Keys and values that several heads share first get a gradient for each of those heads."""
    if choose(query.shape[1] == key.shape[1], False):
        return 0
    batch, heads, _, _ = query.shape
    return batch * heads * key.shape[2] * (key.shape[3] + value.shape[3]) * key.dtype.itemsize


@model("_scaled_dot_product_flash_attention")
def flash_attention(query: Layout, key: Layout, dropout_p: float) -> Size:
    """With too few queries to keep the card busy, the keys are split, and each part gets a result in float32.

    The count of parts is the least that fills 85% of the card. PyTorch's own search may find a few more.
    """
    batch, heads, length, width = query.shape
    if dropout_p or not isinstance(width, int):
        return 0
    slots = 2 * multiprocessors(current_card())
    blocks = batch * heads * ceildiv(length, 64)
    keys_in_block = 256 if width <= 64 else 128 if width <= 128 else 64
    if choose(any_of([5 * blocks >= 4 * slots, key.shape[2] <= keys_in_block]), True):
        return 0
    parts = minimum(ceildiv(85 * slots, 100 * maximum(blocks, 1)), ceildiv(key.shape[2], keys_in_block), 128)
    return _FLOAT * parts * batch * heads * length * (_flash_width(width) + 1)


@model("_scaled_dot_product_flash_attention_backward")
def flash_attention_backward(grad_out: Layout, query: Layout, key: Layout, value: Layout, output: Layout) -> Size:
    """The queries' gradient and one more number for each are summed in float32, over rows padded to 128."""
    batch, heads, length, width = query.shape
    sums = _FLOAT * batch * heads * _rounded(length, 128) * (_flash_width(width) + 1)
    return sums + _ungrouped_gradients(query, key, value) + copies(by_position(grad_out), by_position(output))


@model("_scaled_dot_product_cudnn_attention_backward")
def cudnn_attention_backward(grad_out: Layout, query: Layout, key: Layout, value: Layout, output: Layout) -> Size:
    """As for flash attention, without padding. The gradient is copied unless it lies as the result does."""
    batch, heads, length, width = query.shape
    axes = zip(output.shape, output.strides, grad_out.strides)
    lies_alike = choose(all_of(any_of([size == 1, strides_equal(own, other)]) for size, own, other in axes), False)
    sums = _FLOAT * batch * heads * length * (width + 1)
    return sums + _ungrouped_gradients(query, key, value) + (0 if lies_alike else grad_out.nbytes)


@model("_scaled_dot_product_efficient_attention")
def efficient_attention(result: tuple[Layout, ...]) -> Size:
    """Wide heads of a narrow dtype are summed in float32 first."""
    output, *_ = result
    is_summed_apart = output.dtype in HALVES and not choose(output.shape[3] <= _IN_REGISTERS, True)
    return _FLOAT * output.numel if is_summed_apart else 0


@model("_scaled_dot_product_efficient_attention_backward")
def efficient_attention_backward(grad_out: Layout, query: Layout, key: Layout, value: Layout) -> Size:
    """The queries' gradient is summed in tiles of float32, and so are those of wide keys and values."""
    batch, heads, length, width = query.shape
    widest, is_half = maximum(width, value.shape[3]), query.dtype in HALVES
    is_wide = not choose(widest <= _IN_REGISTERS, True)
    tiles = _rounded(length, 64 if known(widest <= 64) else 128) * _rounded(width, 64)
    if is_half and is_wide:
        parts = maximum(1, minimum(ceildiv(key.shape[2], 64), 200 // maximum(batch * heads, 1)))
        tiles += parts * 64 * (_rounded(width, 128) + _rounded(value.shape[3], 128))
    workspace = _FLOAT * batch * heads * tiles
    # Each row's product of the result and its gradient. Where no kernel computes that, it is a full-size temporary
    # in float32, which is gone before the workspace comes.
    if not is_half:
        workspace = maximum(workspace, grad_out.nbytes)
    elif is_wide and current_card().capability == (7, 0):
        workspace = maximum(workspace, 3 * _FLOAT * grad_out.numel)
    sums = _FLOAT * batch * heads * length
    return workspace + sums + _ungrouped_gradients(query, key, value) + copies(by_position(grad_out))
