"""What a call's kernels read, write and compute. Its sizes are plain numbers."""

from __future__ import annotations

from math import gcd, prod

from ..core.layout import Layout
from ..core.operators import Family
from ..core.tape import Call
from ..core.trees import layouts_in
from .fused_kernels import FLASH, FLASH_BACKWARD, LAUNCH

# Kernels that read their first operands twice, for their statistics and then for the result: how many operands.
_READ_TWICE = {
    "native_batch_norm_backward": 2,
    "native_group_norm": 1,
    "native_group_norm_backward": 2,
    "native_layer_norm_backward": 2,
}
# Backward kernels that need only the shape of the forward pass's input, which is their second operand.
_SHAPE_ONLY = ("nll_loss", "avg_pool", "_adaptive_avg_pool", "max_pool")
# A softmax goes over a row several times, and a row longer than this is no longer in the cache by then.
_CACHED_ROW_BYTES = 48 << 10
_VECTOR_BYTES = 16
_COPIES = (Family.CLONE, Family.CONVERSION, Family.ASSIGNMENT)
# ATen's position of `is_causal` among each attention kernel's arguments.
_IS_CAUSAL = {
    "_scaled_dot_product_flash_attention": 4,
    "_scaled_dot_product_flash_attention_backward": 11,
    "_scaled_dot_product_efficient_attention": 6,
    "_scaled_dot_product_efficient_attention_backward": 11,
    "_scaled_dot_product_cudnn_attention": 6,
    "_scaled_dot_product_cudnn_attention_backward": 14,
}
# A kernel computes whole tiles, of about this many keys or channels.
_KEY_TILE, _INPUT_CHANNEL_TILE, _OUTPUT_CHANNEL_TILE = 128, 8, 32


def tensors_of(call: Call) -> list[Layout]:
    """The operands and the results."""
    return [*layouts_in((call.args, call.kwargs)), *call.layouts]


def span(layout: Layout) -> int:
    """The bytes of a tensor. An expanded axis is read once."""
    elements = prod(int(size) for size, stride in zip(layout.shape, layout.strides) if stride != 0 or size == 0)
    return elements * layout.dtype.itemsize


def bytes_moved(call: Call) -> int:
    """What the call reads and writes."""
    name, inputs = call.operator.name, layouts_in((call.args, call.kwargs))
    if call.operator in (LAUNCH, FLASH_BACKWARD):
        return sum(map(span, inputs))
    read = list(map(span, inputs[1:] if call.operator.ignores_first else inputs))
    written = sum(map(span, [inputs[index] for index in call.written] or call.layouts))
    if name.startswith(_SHAPE_ONLY) and "backward" in name:
        del read[1]
    elif call.operator is FLASH:
        # Of a cache, only the keys within reach are read.
        (batch, length, *_), (pages, positions, *_) = inputs[0].shape, inputs[1].shape
        share = min(1.0, int(batch * (length + call.argument("keys_seen"))) / max(int(pages * positions), 1))
        read[1:] = [int(nbytes * share) for nbytes in read[1:]]
    elif call.operator.family is Family.GROUPED_PRODUCT and (inputs[0].ndim, inputs[1].ndim) == (2, 3):
        # Each row meets one expert, so a few rows leave most of the experts' weights unread.
        rows, experts = int(inputs[0].shape[0]), int(inputs[1].shape[0])
        read[1] = read[1] * min(rows, experts) // max(experts, 1)
    elif call.operator.indexing is not None and len(read) > 1:
        # Only the elements that the indices name are touched.
        if call.written:
            read[0] = written = min(written, sum(read[1:]))
        else:
            read[0] = min(read[0], written)
    return sum(read) + written + _moved_again(call, inputs)


def _moved_again(call: Call, inputs: list[Layout]) -> int:
    """For kernels that take several passes."""
    name = call.operator.name
    if name in ("_softmax", "_log_softmax"):
        return 2 * span(inputs[0]) if _has_long_rows(call, inputs[0]) else 0
    if name in ("_softmax_backward_data", "_log_softmax_backward_data"):
        # A softmax multiplies the gradient by its output first, in a kernel of its own.
        product = 3 if name == "_softmax_backward_data" else 0
        return (product + _has_long_rows(call, inputs[0])) * span(inputs[0])
    if name.startswith("sort"):
        # A radix sort reads and writes the keys and their positions once for each byte of a key and of a row's number.
        return 2 * (inputs[0].dtype.itemsize + 2) * sum(map(span, call.layouts))
    if "batch_norm" in name and call.arguments.get("training"):
        return span(inputs[0])
    return sum(map(span, inputs[: _READ_TWICE.get(name, 0)]))


def _has_long_rows(call: Call, rows: Layout) -> bool:
    return rows.ndim > 0 and int(rows.shape[call.argument("dim")]) * rows.dtype.itemsize > _CACHED_ROW_BYTES


def addressed_elements(call: Call) -> int:
    """The elements of an elementwise call that cannot use vector loads, as for a broadcast, a cast or a transpose."""
    if call.operator.promotion is None and call.operator.family not in _COPIES:
        return 0
    tensors = [layout for layout in tensors_of(call) if layout.ndim]
    axes = {tuple(axis for axis in zip(layout.shape, layout.strides) if axis[0] != 1) for layout in tensors}
    casts = len({layout.dtype for layout in tensors if layout.dtype.is_inexact}) > 1
    return max(int(layout.numel) for layout in tensors) if len(axes) > 1 or casts else 0


def unaligned_loads(call: Call) -> int | None:
    """How many elements a product can load at once, if its matrices' rows do not start at multiples of 16 bytes."""
    matrices = [layout for layout in tensors_of(call) if layout.ndim > 1 and 1 not in layout.shape[-2:]]
    if not call.operator.is_product or not matrices:
        return None
    widest = max(_VECTOR_BYTES // matrices[0].dtype.itemsize, 1)
    elements = gcd(widest, *(int(stride) for layout in matrices for stride in layout.strides[-2:] if stride != 1))
    return elements if elements < widest else None


def attended_share(call: Call) -> float:
    """The share of all scores that fused attention computes. A causal kernel skips the tiles above the diagonal."""
    if call.operator in (FLASH, FLASH_BACKWARD):
        hidden, seen, longest = (max(int(call.argument(name)), 1) for name in ("hidden", "keys_seen", "longest"))
        return min(1.0, 1 - hidden / longest / 2 + _KEY_TILE / seen / 2)
    position = _IS_CAUSAL.get(call.operator.name, len(call.args))
    if not (call.args[position] if position < len(call.args) else call.kwargs.get("is_causal")):
        return 1.0
    queries, keys = (int(call.argument(name).shape[2]) for name in ("query", "key"))
    diagonal = min(queries, keys)
    return min(1.0, (queries * keys - diagonal * (keys - diagonal / 2) + diagonal * _KEY_TILE / 2) / (queries * keys))


def uses_hopper_instructions(call: Call) -> bool:
    """Whether fused attention does, where the card has them: cuDNN's and FlashAttention 3, but not PyTorch's own."""
    return "cudnn" in call.operator.name or (call.operator in (FLASH, FLASH_BACKWARD) and call.argument("version") > 2)


def channels_in_a_group(call: Call) -> tuple[int, int]:
    """A convolution's input channels and its output channels."""
    first, second = map(int, call.argument("weight").shape[:2])
    first //= int(call.argument("groups"))
    return (first, second) if call.argument("transposed") else (second, first)


def tile_padding(call: Call) -> float:
    """How many times its FLOPs a convolution does on tensor cores, with its channels padded to whole tiles."""
    tiles = _INPUT_CHANNEL_TILE, _OUTPUT_CHANNEL_TILE
    return prod(-(-count // tile) * tile / count for count, tile in zip(channels_in_a_group(call), tiles))


def is_channels_last(call: Call) -> bool:
    """Whether a convolution's images are, which either its input or its weight brings about."""
    operands = call.argument("input"), call.argument("weight")
    return any(layout.ndim > 3 and layout.strides[1] == 1 and layout.strides[-1] != 1 for layout in operands)


def needs_transposing(call: Call) -> bool:
    """Tensor cores convolve channels-last images. A convolution of single pixels is a product in either layout."""
    window = *call.argument("weight").shape[2:], *call.argument("stride"), call.argument("groups")
    return any(size != 1 for size in window) and not is_channels_last(call)
