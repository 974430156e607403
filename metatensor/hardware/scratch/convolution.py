"""Scratch of convolutions.

The CPU's workspaces are as the profiler shows them with one thread and AVX2. cuDNN's are a model, since the library
picks among algorithms whose needs it does not publish.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ...core.checks import known
from ...core.devices import CPU
from ...core.dtypes import bfloat16, float16, float32
from ...core.kernels import convolution_format, uses_onednn
from ...core.layout import Layout
from ...core.operands import per_axis
from ...core.strides import CONTIGUOUS, fresh
from ...symbolic import Size, ceildiv, maximum, product, total
from ..cards import current_card
from .onednn import Blocked
from .registry import copies, model

# cuDNN pads the channels of its copies to this.
_CUDNN_ALIGNMENT_BYTES = 16


class _Convolution(NamedTuple):
    """What a forward pass and its backward pass have in common."""

    input: Layout
    weight: Layout
    output: Layout
    stride: Sequence[Size]
    padding: Sequence[Size]
    dilation: Sequence[Size]
    transposed: bool
    output_padding: Sequence[Size]
    groups: Size

    @property
    def memory_format(self) -> str:
        return convolution_format(self.input, self.weight, self.stride, self.dilation, self.output_padding, self.groups)

    @property
    def uses_onednn(self) -> bool:
        return uses_onednn(self.input, self.weight, self.stride, self.dilation, self.output_padding, self.groups)

    @property
    def image(self) -> Layout:
        """The side that patches are taken from."""
        return self.output if self.transposed else self.input

    @property
    def features(self) -> Layout:
        """The side that has one position for each patch."""
        return self.input if self.transposed else self.output

    @property
    def patch_bytes(self) -> Size:
        """Of one sample's patches, unfolded into a matrix."""
        return product([*self.weight.shape[1:], *self.features.shape[2:], self.input.dtype.itemsize])

    @property
    def is_depthwise(self) -> bool:
        return known(self.weight.shape[1] == 1) and known(self.weight.shape[0] == self.groups)

    @property
    def blocked(self) -> Blocked:
        return Blocked(self.image, self.weight, self.features, self.stride, self.padding, self.dilation, self.groups)


def _blocked(operand: Layout, block: int) -> Size:
    batch, channels, *sizes = operand.shape
    return product([batch, ceildiv(channels, block) * block, *sizes, operand.dtype.itemsize])


def _unfolding_workspace(conv: _Convolution) -> Size:
    """Without oneDNN, the CPU multiplies the weight with all patches, and joins the results of the groups."""
    has_unit_window = all(known(size == 1) for size in (*conv.weight.shape[2:], *conv.stride))
    nbytes: Size = 0
    if not (has_unit_window and all(known(padding == 0) for padding in conv.padding)):
        nbytes += conv.patch_bytes * conv.input.shape[0]
    if not known(conv.groups == 1):
        nbytes += conv.output.nbytes
    return nbytes


def _gpu_workspace(conv: _Convolution) -> Size:
    """Tensor cores read channels-last, so cuDNN copies operands of the other format: both sides and the weight."""
    dtype, capability = conv.input.dtype, current_card().capability
    if conv.is_depthwise and not known(conv.groups == 1):
        return 0
    if dtype is bfloat16 and capability < (8, 0):
        # PyTorch does without cuDNN here, and unfolds one sample at a time.
        return conv.patch_bytes
    # By default, convolutions in float32 use tensor cores too, as TF32.
    least_capability = {float16: (7, 0), bfloat16: (8, 0), float32: (8, 0)}.get(dtype)
    if least_capability is None or capability < least_capability or conv.memory_format != CONTIGUOUS:
        return 0
    multiple = _CUDNN_ALIGNMENT_BYTES // dtype.itemsize
    return total(_blocked(layout, multiple) for layout in (conv.input, conv.weight, conv.output))


def _workspace(conv: _Convolution, in_blocks: Callable[[Blocked], Size]) -> Size:
    """The two passes differ only where oneDNN is given contiguous operands, which `in_blocks` models."""
    if conv.input.device != CPU:
        return _gpu_workspace(conv)
    if not conv.uses_onednn:
        return _unfolding_workspace(conv)
    if conv.memory_format != CONTIGUOUS:
        return 2 * conv.weight.nbytes
    return in_blocks(conv.blocked)


@model("convolution", "_convolution")
def convolution(
    input: Layout,
    weight: Layout,
    stride: Sequence[Size],
    padding: Sequence[Size],
    dilation: Sequence[Size],
    transposed: bool,
    output_padding: Sequence[Size],
    groups: Size,
    result: Layout,
) -> Size:
    count = weight.ndim - 2
    stride, output_padding = per_axis(stride, count, "stride"), per_axis(output_padding, count, "output_padding")
    conv = _Convolution(input, weight, result, stride, padding, dilation, transposed, output_padding, groups)
    return copies(input, weight, memory_format=conv.memory_format) + _workspace(
        conv, lambda each: each.forward(transposed)
    )


@model("convolution_backward")
def convolution_backward(
    grad_output: Layout,
    input: Layout,
    weight: Layout,
    stride: Sequence[Size],
    padding: Sequence[Size],
    dilation: Sequence[Size],
    transposed: bool,
    output_padding: Sequence[Size],
    groups: Size,
    output_mask: Sequence[bool],
) -> Size:
    wants_input, wants_weight, _ = output_mask
    conv = _Convolution(input, weight, grad_output, stride, padding, dilation, transposed, output_padding, groups)
    copied = copies(grad_output, input, weight, memory_format=conv.memory_format)
    return copied + _workspace(conv, lambda each: each.backward(transposed, wants_input, wants_weight))


@model("slow_conv_transpose2d")
def slow_conv_transpose2d(
    input: Layout,
    weight: Layout,
    stride: Sequence[Size],
    padding: Sequence[Size],
    output_padding: Sequence[Size],
    dilation: Sequence[Size],
    result: Layout,
) -> Size:
    if input.ndim == 3:
        input, result = fresh(input, (1, *input.shape)), fresh(result, (1, *result.shape))
    return convolution(
        input,
        weight,
        stride,
        padding,
        dilation,
        transposed=True,
        output_padding=output_padding,
        groups=1,
        result=result,
    )


@model("im2col")
def im2col(input: Layout) -> Size:
    """The result starts out as large as the input, and is then resized."""
    return copies(input) + input.nbytes


@model("col2im")
def col2im(input: Layout, result: Layout) -> Size:
    """The result starts out as large as the input, and keeps that storage if it shrinks."""
    return copies(input) + maximum(input.nbytes - result.nbytes, 0)
