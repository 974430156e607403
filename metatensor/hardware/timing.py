"""How long one call takes on a card: a roofline, from its FLOPs and the bytes that it moves."""

from __future__ import annotations

import os
from collections.abc import Collection
from typing import NamedTuple

from ..core.cards import Card
from ..core.memory_annotations import CUBLAS, CUDNN
from ..core.operators import Family, Returns
from ..core.tape import Call
from ..core.trees import layouts_in
from . import efficiencies, work
from .efficiencies import Architecture
from .occupancy import multiprocessors

# What Python and the dispatcher take to make a view, and the shortest kernel.
_VIEW_SECONDS, _SHORTEST_KERNEL_SECONDS = 1.5e-6, 2e-6
# The host: bytes a second in its own memory, and FLOPs a second.
_HOST_MEMORY_RATE, _HOST_FLOP_RATE = 50e9, 500e9
# What a copy of pinned memory reaches over 16 lanes of PCIe 3, in bytes a second. Each generation doubles it.
_PCIE_3_RATE = 12e9
# The share of a link's stated rate that NCCL reaches, and its delay from one rank to the next.
_LINK_SHARE, _HOP_SECONDS = 0.75, 2e-6
# From Hopper on, cuDNN's attention and FlashAttention 3 use instructions that others do not. A guess at the gain.
_HOPPER_ATTENTION_GAIN = 1.6


class CallTime(NamedTuple):
    """The seconds for which a call keeps the host busy, and then the card. The host does not wait for the card."""

    host: float
    device: float = 0.0


def has_rates(card: Card) -> bool:
    """Whether enough is known of the card to give times. A user's may have only its memory."""
    return card.bandwidth is not None and "float32" in card.flops


def call_time(call: Call, flops: int, card: Card, tf32: Collection[str] = (CUDNN,)) -> CallTime:
    """For a call whose sizes are plain numbers. `tf32` has the libraries that may use TF32."""
    operator, tensors = call.operator, work.tensors_of(call)
    only_allocates = operator.uninitialized and operator.name != "_unpack"
    if operator.returns is Returns.VIEW or only_allocates or not tensors:
        return CallTime(_VIEW_SECONDS)
    if all(layout.device.type != "cuda" for layout in tensors):
        return CallTime(_VIEW_SECONDS + max(work.bytes_moved(call) / _HOST_MEMORY_RATE, flops / _HOST_FLOP_RATE))
    launch = efficiencies.KERNELS.launch * 1e-6
    if on_host := sum(work.span(layout) for layout in tensors if layout.ndim and layout.device.type != "cuda"):
        return CallTime(launch, on_host / _pcie_rate(card))
    return CallTime(launch, max(_Roofline(card, tf32).seconds(call, flops), _SHORTEST_KERNEL_SECONDS))


def transfer_seconds(nbytes: int, ranks: int, card: Card) -> float:
    """A collective that passes so many bytes around a ring. Each rank has its own share of them already."""
    return (ranks - 1) * (_HOP_SECONDS + nbytes / ranks / link_rate(card))


def link_rate(card: Card) -> float:
    """The bytes a second that NCCL sends to another card."""
    return _pcie_rate(card) if card.link_bandwidth is None else card.link_bandwidth * _LINK_SHARE


def _pcie_rate(card: Card) -> float:
    """Ampere and Ada have PCIe 4."""
    major, _ = card.capability
    return _PCIE_3_RATE * (1 if major < 8 else 2 if major == 8 else 4)


def _library_of(call: Call) -> str | None:
    """None for a call with FLOPs to which no setting for TF32 applies."""
    if call.operator.family in (Family.CONVOLUTION, Family.RECURRENT):
        return CUDNN
    return None if call.operator.family in (Family.ATTENTION, Family.FFT) else CUBLAS


class _Roofline:
    """The time of a call's kernels on one card."""

    def __init__(self, card: Card, tf32: Collection[str]) -> None:
        assert card.bandwidth is not None
        self._card, self._tf32, self._kernels = card, tf32, efficiencies.KERNELS
        self._shares: Architecture = efficiencies.ARCHITECTURES[efficiencies.architecture_of(card)]
        self._bandwidth = card.bandwidth * self._shares.memory
        self._multiprocessors = multiprocessors(card)

    def seconds(self, call: Call, flops: int) -> float:
        moving = work.bytes_moved(call) / self._bandwidth
        if not flops:
            return max(moving, self._addressing(work.addressed_elements(call)))
        if call.operator.family is Family.CONVOLUTION:
            return self._convolution(call, flops, moving)
        if call.operator.family is Family.ATTENTION:
            rate = self._product_rate(self._dtype(call)) * self._shares.attention
            if work.uses_hopper_instructions(call) and self._card.capability >= (9, 0):
                rate *= _HOPPER_ATTENTION_GAIN
            return max(moving, flops * work.attended_share(call) / rate)
        rate = self._product_rate(self._dtype(call))
        if elements := work.unaligned_loads(call):
            rate = min(rate, elements * self._kernels.unaligned * 1e12 * self._multiprocessors)
        return max(moving, flops / rate)

    def _addressing(self, elements: int) -> float:
        return elements / (self._shares.addressing * 1e9 * self._multiprocessors)

    def _dtype(self, call: Call) -> str:
        """The key of the card's rate for the call."""
        dtype = str(layouts_in(call.args)[0].dtype)
        # That variable is read by cuBLAS and cuDNN themselves, and overrules PyTorch's settings.
        if dtype == "float32" and _library_of(call) in self._tf32 and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0":
            dtype = "tf32"
        dtype = "float8" if dtype.startswith("float8") else dtype
        return dtype if dtype in self._card.flops else "float32"

    def _product_rate(self, dtype: str) -> float:
        is_plain = dtype in ("float32", "float64")
        return self._card.flops[dtype] * (self._shares.plain_products if is_plain else self._shares.products)

    def _convolution(self, call: Call, flops: int, moving: float) -> float:
        dtype, kernels = self._dtype(call), self._kernels
        gradients = call.arguments.get("output_mask")
        if gradients is not None:
            # The gradients of the input and of the weight are two kernels, and both read that of the output.
            moving += all(gradients[:2]) * work.span(call.argument("grad_output")) / self._bandwidth
        if work.channels_in_a_group(call)[0] == 1:
            share = kernels.depthwise * (1 if gradients is None else kernels.depthwise_backward)
            share *= kernels.depthwise_channels_last if work.is_channels_last(call) else 1
            seconds = max(moving, flops / (self._card.flops["float32"] * share))
        elif dtype in ("float32", "float64"):
            seconds = max(moving, flops / (self._product_rate(dtype) * kernels.convolution))
        else:
            seconds = max(moving, flops * work.tile_padding(call) / (self._product_rate(dtype) * kernels.convolution))
            seconds += moving * kernels.transposing if work.needs_transposing(call) else 0
        # cuDNN leaves the bias to a kernel of PyTorch's.
        if gradients is None and call.argument("bias") is not None:
            output = call.layouts[0]
            seconds += max(2 * work.span(output) / self._bandwidth, self._addressing(int(output.numel)))
        elif gradients is not None and gradients[2]:
            seconds += work.span(call.argument("grad_output")) / self._bandwidth
        return seconds
