"""What rules and `hardware/` both need to know of eager's kernels.

A choice of kernel belongs here only if a result's layout, or a refusal, depends on it.
"""

from __future__ import annotations

from collections.abc import Sequence

from ..symbolic import Size, Truth, all_of, any_of, negate, product
from .checks import choose, known
from .devices import CPU
from .dtypes import INDICES, float32
from .layout import Layout
from .strides import CHANNELS_LAST, CHANNELS_LAST_3D, CONTIGUOUS, compare_sizes, strides_equal, suggest_format

# The values of ATen's `reduction` argument, and of an embedding bag's `mode`.
REDUCE_NONE, REDUCE_MEAN, REDUCE_SUM = range(3)
BAG_SUM, BAG_MEAN, BAG_MAX = range(3)
# A recurrent layer's weights have this many rows for each hidden unit.
GATES = {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}


def blas_takes(operand: Layout) -> bool:
    """Whether BLAS can read the matrices in place: the last two axes lie as rows or columns without gaps."""
    sizes, strides = operand.shape[-2:], operand.strides[-2:]
    for inner, outer in (1, 0), (0, 1):
        if not known(strides[inner] == 1):
            continue
        if known(strides_equal(strides[outer], sizes[inner])) or compare_sizes(strides[outer], sizes[inner]) >= 0:
            return True
    return False


def length_beside_masks(indices: Sequence[Layout | None]) -> Size | None:
    """How many elements a mask must select to broadcast with the integer indices beside it. None if any number does."""
    for index in indices:
        if index is not None and index.dtype in INDICES and index.shape and not known(index.shape[-1] == 1):
            return index.shape[-1]
    return None


def uses_onednn(
    input: Layout,
    weight: Layout,
    stride: Sequence[Size],
    dilation: Sequence[Size],
    output_padding: Sequence[Size],
    groups: Size,
) -> bool:
    """Whether the CPU convolves with oneDNN rather than its own matrix products, with one thread and AVX2."""
    return choose(onednn_condition(input, weight, stride, dilation, output_padding, groups), True)


def onednn_condition(
    input: Layout,
    weight: Layout,
    stride: Sequence[Size],
    dilation: Sequence[Size],
    output_padding: Sequence[Size],
    groups: Size,
) -> Truth:
    """The sizes for which `uses_onednn` holds."""
    if input.device != CPU or input.dtype is not float32:
        return False
    if not all(known(extra < step) for extra, step in zip(output_padding, stride)):
        return False
    batch, kernel = input.shape[0], (1, *weight.shape[2:])[-2:]
    is_pointwise = all_of(step == 1 for step in (*stride, *dilation, *kernel))
    is_large = any_of([groups > 1, all_of(size > 3 for size in kernel), batch > 1, product(input.shape[:4]) > 20480])
    return all_of([any_of([negate(is_pointwise), batch >= 16]), is_large])


def convolution_format(
    input: Layout,
    weight: Layout,
    stride: Sequence[Size],
    dilation: Sequence[Size],
    output_padding: Sequence[Size],
    groups: Size,
) -> str:
    """The memory format that a convolution works in: channels-last if either operand is, and a kernel takes it."""
    if input.ndim == 4:
        wanted = CHANNELS_LAST
    elif input.ndim == 5 and (
        input.device != CPU or uses_onednn(input, weight, stride, dilation, output_padding, groups)
    ):
        wanted = CHANNELS_LAST_3D
    else:
        return CONTIGUOUS
    return wanted if suggest_format(input) == wanted or suggest_format(weight) == wanted else CONTIGUOUS
