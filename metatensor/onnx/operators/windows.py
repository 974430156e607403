"""The window that convolutions and pools slide over the spatial axes, which are those after the first two."""

from __future__ import annotations

from dataclasses import dataclass

from ...core.checks import require
from ...core.operands import require_argument
from ...symbolic import Size, ceildiv, maximum, minimum
from ..elements import as_tensor
from .registry import Ints, Number, Numbers, Tensor, supported
from .shaping import padded


@dataclass(frozen=True)
class Window:
    """The window along one axis of `size`, with the padding before and after it."""

    size: Size
    kernel: Size
    stride: int
    dilation: int
    before: Size
    after: Size

    @property
    def reach(self) -> Size:
        return (self.kernel - 1) * self.dilation + 1

    def count(self, ceil_mode: int = 0) -> Size:
        """How many positions it takes. With `ceil_mode` the last may stick out, but must start before the padding."""
        room = self.size + self.before + self.after - self.reach + (self.stride - 1 if ceil_mode else 0)
        require(room >= 0, "a window of {} does not fit in {}", self.reach, self.size + self.before + self.after)
        count = room // self.stride + 1
        return minimum(count, ceildiv(self.size + self.before, self.stride)) if ceil_mode else count

    def slide(self, x: Tensor, axis: int, fill: Number, ceil_mode: int = 0) -> Tensor:
        """The padded tensor with the window's positions along `axis`, and its elements along a new last axis."""
        count = self.count(ceil_mode)
        after = (count - 1) * self.stride + self.reach - self.size - self.before if ceil_mode else self.after
        windows = padded(x, {axis: (self.before, after)}, fill).unfold(axis, self.reach, self.stride)
        return as_tensor(windows if self.dilation == 1 else windows[..., :: self.dilation])


def windows_over(
    sizes: Numbers,
    kernel_shape: Numbers,
    strides: Ints | None = None,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    auto_pad: str = "NOTSET",
) -> list[Window]:
    """The window along each axis, from a node's attributes."""
    rank = len(kernel_shape)
    require(len(sizes) == rank, "a {}-D window needs an input of {} axes, not {}", rank, rank + 2, len(sizes) + 2)
    strides, dilations, pads = strides or [1] * rank, dilations or [1] * rank, pads or [0] * (2 * rank)
    require_argument(len(strides) == len(dilations) == len(pads) / 2 == rank, "the attributes are not {}-D", rank)
    require_argument(min(*strides, *dilations) > 0, "strides and dilations must be positive")
    supported(auto_pad in ("NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER"), f"the auto_pad {auto_pad!r}")
    windows = []
    for size, kernel, stride, dilation, before, after in zip(
        sizes, kernel_shape, strides, dilations, pads, pads[rank:]
    ):
        if auto_pad.startswith("SAME"):
            missing = maximum((ceildiv(size, stride) - 1) * stride + (kernel - 1) * dilation + 1 - size, 0)
            before, after = shared_out(missing, auto_pad)
        windows.append(Window(size, kernel, stride, dilation, *((0, 0) if auto_pad == "VALID" else (before, after))))
    return windows


def shared_out(padding: Size, auto_pad: str) -> tuple[Size, Size]:
    """The padding before and after an axis. `SAME_UPPER` has an odd element go after it."""
    half = padding // 2
    return (half, padding - half) if auto_pad == "SAME_UPPER" else (padding - half, half)
