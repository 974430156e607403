"""Convolutions, and the folding of patches into columns."""

from __future__ import annotations

from ...core.checks import require
from ..adapter import tensor_from
from ..aliases import ShapeLike
from ..tensor import MetaTensor
from .arguments import Layer, option_index, spatial_sizes
from .padding import pad


def _convolve(
    count: int,
    input: MetaTensor,
    weight: MetaTensor,
    bias: MetaTensor | None,
    stride: ShapeLike,
    padding: ShapeLike | str,
    dilation: ShapeLike,
    groups: int,
    transposed: bool = False,
    output_padding: ShapeLike = 0,
) -> MetaTensor:
    require(weight.ndim == count + 2, "conv{}d: the weight must be {}-D, not {}-D", count, count + 2, weight.ndim)
    if input.ndim == count + 1:
        return _convolve(
            count, input[None], weight, bias, stride, padding, dilation, groups, transposed, output_padding
        )[0]
    stride, dilation = spatial_sizes(stride, count), spatial_sizes(dilation, count)
    if isinstance(padding, str):
        option_index("padding", padding, ("valid", "same"))
        is_same = padding == "same"
        require(not is_same or all(step == 1 for step in stride), "conv{}d: 'same' padding needs stride 1", count)
        margins = [spacing * (size - 1) if is_same else 0 for spacing, size in zip(dilation, weight.shape[2:])]
        if any(margin % 2 for margin in margins):
            input = pad(input, [amount for margin in reversed(margins) for amount in (0, margin % 2)])
        padding = [margin // 2 for margin in margins]
    return tensor_from(
        "convolution",
        input,
        weight,
        bias,
        stride,
        spatial_sizes(padding, count),
        dilation,
        transposed,
        spatial_sizes(output_padding, count),
        groups,
    )


def _convolution(count: int) -> Layer:
    def conv(
        input: MetaTensor,
        weight: MetaTensor,
        bias: MetaTensor | None = None,
        stride: ShapeLike = 1,
        padding: ShapeLike | str = 0,
        dilation: ShapeLike = 1,
        groups: int = 1,
    ) -> MetaTensor:
        return _convolve(count, input, weight, bias, stride, padding, dilation, groups)

    conv.__doc__ = (
        f"A {count}-D convolution with a weight of shape (out, in / groups, *kernel).\n\n"
        "The batch axis may be left out, and `padding` may be 'same' or 'valid'."
    )
    return conv


def _transposed_convolution(count: int) -> Layer:
    def conv_transpose(
        input: MetaTensor,
        weight: MetaTensor,
        bias: MetaTensor | None = None,
        stride: ShapeLike = 1,
        padding: ShapeLike = 0,
        output_padding: ShapeLike = 0,
        groups: int = 1,
        dilation: ShapeLike = 1,
    ) -> MetaTensor:
        return _convolve(
            count,
            input,
            weight,
            bias,
            stride,
            padding,
            dilation,
            groups,
            transposed=True,
            output_padding=output_padding,
        )

    conv_transpose.__doc__ = f"The transpose of `conv{count}d`, with a weight of shape (in, out / groups, *kernel)."
    return conv_transpose


conv1d, conv2d, conv3d = (_convolution(count) for count in (1, 2, 3))
conv_transpose1d, conv_transpose2d, conv_transpose3d = (_transposed_convolution(count) for count in (1, 2, 3))


def unfold(
    input: MetaTensor, kernel_size: ShapeLike, dilation: ShapeLike = 1, padding: ShapeLike = 0, stride: ShapeLike = 1
) -> MetaTensor:
    """Each sliding patch of an image as a column: (batch, channels * kernel area, patches)."""
    return tensor_from(
        "im2col", input, *[spatial_sizes(option, 2) for option in (kernel_size, dilation, padding, stride)]
    )


def fold(
    input: MetaTensor,
    output_size: ShapeLike,
    kernel_size: ShapeLike,
    dilation: ShapeLike = 1,
    padding: ShapeLike = 0,
    stride: ShapeLike = 1,
) -> MetaTensor:
    """The image of `output_size` made by putting back the columns of `unfold`, summed where they overlap."""
    return tensor_from(
        "col2im", input, *[spatial_sizes(sizes, 2) for sizes in (output_size, kernel_size, dilation, padding, stride)]
    )
