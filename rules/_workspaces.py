"""The scratch memory of the CPU's convolutions, as the profiler shows it with one thread and AVX2."""

from __future__ import annotations

from collections.abc import Sequence

from metatensor.core.checks import known, scratch
from metatensor.core.devices import CPU
from metatensor.core.layout import Layout
from metatensor.core.strides import CONTIGUOUS
from metatensor.symbolic import Size, ceildiv, maximum, product

# oneDNN reorders its operands into blocks of this many channels.
_BLOCK = 8


def _padded(channels: Size) -> Size:
    return ceildiv(channels, _BLOCK) * _BLOCK


def _blocked(operand: Layout) -> Size:
    return product([operand.shape[0], _padded(operand.shape[1]), *operand.shape[2:], operand.dtype.itemsize])


def convolution_workspace(
    input: Layout,
    weight: Layout,
    output: Layout,
    groups: Size,
    onednn: bool,
    memory_format: str,
    stride: Sequence[Size],
    padding: Sequence[Size],
    transposed: bool,
    gradients: Sequence[bool] | None = None,
) -> None:
    """`gradients` says which of them a backward pass computes."""
    if input.device != CPU:
        return
    patches = product([*weight.shape[1:], *(input if transposed else output).shape[2:], input.dtype.itemsize])
    is_depthwise = known(weight.shape[1] == 1) and known(weight.shape[0] == groups)
    has_whole_blocks = (
        known(groups == 1)
        or is_depthwise
        or all(known(each.shape[1] % (groups * _BLOCK) == 0) for each in (input, output))
    )
    if not onednn:
        is_plain = all(known(each == 1) for each in (*weight.shape[2:], *stride)) and all(
            known(each == 0) for each in padding
        )
        scratch(0 if is_plain else patches * input.shape[0], 0 if known(groups == 1) else output.nbytes)
    elif memory_format != CONTIGUOUS:
        scratch(2 * weight.nbytes)
    elif not has_whole_blocks:
        scratch(maximum(patches, output.nbytes if gradients is None else weight.nbytes))
    else:
        # An image's few channels are read as they lie.
        image, features = (output, input) if transposed else (input, output)
        is_read_in_place = known(groups == 1) and known(image.shape[1] < _BLOCK)
        reordered = (0 if is_read_in_place else _blocked(image)) + _blocked(features)
        if gradients is None and transposed:
            written = output.nbytes if is_read_in_place else _blocked(output)
            scratch(maximum(_blocked(input) + weight.nbytes + written - output.nbytes, written + output.nbytes))
        elif gradients is None:
            scratch(maximum(reordered + weight.nbytes - output.nbytes, _blocked(output)))
        elif is_depthwise and not all(known(each <= 3) for each in weight.shape[2:]):
            # oneDNN has no blocked kernel for the weight's gradient then.
            scratch(maximum(reordered - input.nbytes, _blocked(input)) if gradients[0] else patches)
        else:
            scratch(
                maximum(reordered, weight.nbytes)
                if gradients[1]
                else maximum(reordered + weight.nbytes - input.nbytes, _blocked(input))
            )
