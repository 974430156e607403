"""What oneDNN's convolutions hold on the CPU, as the profiler shows it with one thread and AVX2.

A pass has two stages. It reorders its operands into blocks of channels and computes a result in blocks, and then it
copies that result into PyTorch's layout. Where it has no kernel for blocks, it unfolds patches and multiplies matrices.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ...core.checks import choose, known
from ...core.layout import Layout
from ...symbolic import Size, ceildiv, maximum, product

_BLOCK = 8
_WIDEST_WINDOW = 13
# The kernel that spreads strided features over an image takes this much at any size.
_SPREADING_BYTES = 36_888


class Blocked(NamedTuple):
    """A convolution from `image` to `features`. A transposed one goes the other way, with the same weight."""

    image: Layout
    weight: Layout
    features: Layout
    stride: Sequence[Size]
    padding: Sequence[Size]
    dilation: Sequence[Size]
    groups: Size

    def forward(self, transposed: bool) -> Size:
        """The scratch beside the result."""
        if transposed:
            return maximum(*self._to_image()) - self.image.nbytes
        return maximum(*self._to_features()) - self.features.nbytes

    def backward(self, transposed: bool, wants_input: bool, wants_weight: bool) -> Size:
        """The scratch beside both gradients. That of the input comes first."""
        stages: list[Size] = []
        results: Size = 0
        if wants_input:
            stages += self._to_features() if transposed else self._to_image()
            results = self.features.nbytes if transposed else self.image.nbytes
        if wants_weight:
            stages += [results + each for each in self._to_weight()]
            results += self.weight.nbytes
        return maximum(results, *stages) - results

    def _to_features(self) -> list[Size]:
        if self._is_depthwise and self.image.ndim == 5:
            # This kernel works channels-last, and its result is copied twice.
            return [self.image.nbytes + self._weight_bytes() + self.features.nbytes, 3 * self.features.nbytes]
        if not self._has_whole_blocks:
            return [self.features.nbytes + self._patch_bytes, 2 * self.features.nbytes]
        features = _in_blocks(self.features)
        if self._is_plain and known(self.image.shape[1] < _BLOCK) and not self._is_pointwise:
            # An image's few channels are read as they lie.
            operands = self._weight_bytes(pads_image=False)
        else:
            operands = _in_blocks(self.image) + self._weight_bytes() + self._gathered_bytes
        return [operands + features, features + self.features.nbytes]

    def _to_image(self) -> list[Size]:
        image = self.image.nbytes
        if not self._is_depthwise and not _are_ones(self.stride):
            # This kernel works channels-last, and its result is copied twice.
            weight = self._weight_bytes(pads_features=False)
            return [self.features.nbytes + weight + image + _SPREADING_BYTES, 3 * image]
        if not self._has_whole_blocks:
            return [image + self._patch_bytes, 2 * image]
        blocked = _in_blocks(self.image)
        return [_in_blocks(self.features) + self._weight_bytes() + blocked, blocked + image]

    def _to_weight(self) -> list[Size]:
        is_rgb = self._is_plain and known(self.image.shape[1] == 3) and not self._is_pointwise
        if not self._has_kernel_for_weight:
            # Matrix products leave room for four partial sums.
            return [5 * self.weight.nbytes + self._patch_bytes]
        weight = self._weight_bytes(pads_image=not is_rgb)
        image = 0 if is_rgb else _in_blocks(self.image) + self._gathered_bytes
        return [_in_blocks(self.features) + image + weight, weight + self.weight.nbytes]

    @property
    def _is_plain(self) -> bool:
        return known(self.groups == 1)

    @property
    def _is_depthwise(self) -> bool:
        return not self._is_plain and known(self.weight.shape[1] == 1) and known(self.weight.shape[0] == self.groups)

    @property
    def _is_pointwise(self) -> bool:
        return _are_ones(self.weight.shape[2:])

    @property
    def _has_whole_blocks(self) -> bool:
        """Whether no block of channels would straddle two groups."""
        if self._is_plain or (self._is_depthwise and self.image.ndim < 5):
            return True
        return all(known(each.shape[1] % (self.groups * _BLOCK) == 0) for each in (self.image, self.features))

    @property
    def _has_kernel_for_weight(self) -> bool:
        """Whether the weight's gradient is computed in blocks."""
        window, sizes = self.weight.shape[2:], self.image.shape[2:]
        pads_depth = self.image.ndim == 5 and not known(self.padding[0] == 0)
        if not self._has_whole_blocks or not _are_ones(self.dilation) or pads_depth:
            return False
        if self._is_depthwise:
            return all(known(size <= 3) for size in window)
        # The last layers of a deep network may have fewer rows than their window.
        is_taller = any(choose(each > size, default=False) for each, size in zip(window[:-1], sizes))
        return not is_taller and known(window[-1] <= _WIDEST_WINDOW)

    @property
    def _patch_bytes(self) -> Size:
        """Of one sample's patches for one group. Of a volume, one slice is unfolded at a time."""
        if self._is_pointwise and _are_ones(self.stride):
            return 0
        return product([*self.weight.shape[1:], *self.features.shape[2:][-2:], self.image.dtype.itemsize])

    @property
    def _gathered_bytes(self) -> Size:
        """A strided 1x1 convolution first gathers the pixels that it reads, for one sample."""
        if not self._is_pointwise or _are_ones(self.stride) or self._is_depthwise or self.image.ndim == 5:
            return 0
        return product([_padded(self.weight.shape[1]), *self.features.shape[2:], self.image.dtype.itemsize])

    def _weight_bytes(self, pads_image: bool = True, pads_features: bool = True) -> Size:
        outputs, inputs, *window = self.weight.shape
        if pads_image and not self._is_depthwise:
            inputs = _padded(inputs)
        return product([_padded(outputs) if pads_features else outputs, inputs, *window, self.weight.dtype.itemsize])


def _are_ones(sizes: Sequence[Size]) -> bool:
    return all(known(size == 1) for size in sizes)


def _padded(channels: Size) -> Size:
    return ceildiv(channels, _BLOCK) * _BLOCK


def _in_blocks(operand: Layout) -> Size:
    batch, channels, *sizes = operand.shape
    return product([batch, _padded(channels), *sizes, operand.dtype.itemsize])
