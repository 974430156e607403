"""Composites that resample and transform."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...core.checks import require
from ...runtime.errors import DTypeError
from ...tensor.decompositions import scaled_sizes
from ...torch_private import has_symbolic_sizes
from ..engine.overrides import composite, overload_named
from ..engine.symbols import term_of

aten = torch.ops.aten


def _upsampler(name: str) -> None:
    @composite(f"{name}.vec")
    def upsample(input: Tensor, output_size: Sequence[int] | None, *options: Any) -> Any:
        *corners, scales = options
        if (output_size is None) == (scales is None) or len(output_size or scales) != input.ndim - 2:
            return NotImplemented
        sizes = output_size or scaled_sizes(input.shape[2:], scales)
        return overload_named(name)(input, sizes, *corners, *(scales or ()))


for _name in (
    *[f"{stem}{count}d" for stem in ("upsample_nearest", "_upsample_nearest_exact") for count in (1, 2, 3)],
    *("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d"),
    *("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa", "_upsample_lanczos2d_aa"),
):
    _upsampler(_name)


def _window(window: Tensor | None, n_fft: int, length: int, like: Tensor) -> Tensor:
    require(0 < length <= n_fft, "a window of {} does not suit transforms of {}", length, n_fft)
    window = like.new_ones(length) if window is None else window
    require(window.ndim == 1 and term_of(window.shape[0] == length), "the window must have {} elements", length)
    margin = n_fft - length
    return torch.constant_pad_nd(window, [margin // 2, margin - margin // 2]) if margin else window


@composite("stft")
def stft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> Any:
    is_complex = input.is_complex() or (window is not None and window.is_complex())
    if (
        align_to_window
        or input.ndim not in (1, 2)
        or (is_complex and onesided)
        or (return_complex is None and not is_complex)
    ):
        return NotImplemented
    frames = input.unfold(-1, n_fft, n_fft // 4 if hop_length is None else hop_length)
    frames = frames * _window(window, n_fft, win_length or n_fft, input)
    transform = torch.fft.fft if is_complex or onesided is False else torch.fft.rfft
    spectrum = transform(frames, norm="ortho" if normalized else None).mT
    return torch.view_as_real(spectrum) if return_complex is False else spectrum


@composite("istft")
def istft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: int | None = None,
    return_complex: bool = False,
) -> Any:
    """The inverse of `stft` by overlap and add, so that the number of frames and `length` stay symbolic."""
    if not input.is_complex() or input.ndim not in (2, 3):
        return NotImplemented
    if onesided is None:
        onesided = bool(input.shape[-2] != n_fft)
    hop = hop_length or n_fft // 4
    bins = n_fft // 2 + 1 if onesided else n_fft
    require(term_of(input.shape[-2] == bins), "istft: the input must have {} frequencies", bins)
    norm = "ortho" if normalized else None
    spectra = input.mT
    frames = (
        torch.fft.ifft(spectra, norm=norm)
        if return_complex
        else torch.fft.irfft(spectra[..., : n_fft // 2 + 1], n_fft, norm=norm)
    )
    weights = _window(window, n_fft, win_length or n_fft, input.real)
    whole = n_fft + hop * (input.shape[-1] - 1)

    def overlapped(pieces: Tensor) -> Any:
        return aten.unfold_backward(pieces, [*pieces.shape[:-2], whole], pieces.ndim - 2, n_fft, hop)

    start = n_fft // 2 if center else 0
    end = whole - start if length is None else start + length
    require(term_of(end > start), "istft: no sample is left")
    signal = (overlapped(frames * weights) / overlapped(weights.square().expand(frames.shape[-2:])))[..., start:end]
    return torch.constant_pad_nd(signal, [0, end - start - signal.shape[-1]])


@composite("max_pool1d", always=True)
def max_pool1d(input: Tensor, *options: object) -> Any:
    """Pool with free sizes, and refuse integers on the CPU as eager's kernel does, which a subclass never gets."""
    is_taken = input.is_floating_point() or input.device.type != "cpu"
    require(is_taken, "max_pool1d: the CPU has no kernel for {}", input.dtype, error=DTypeError)
    if not has_symbolic_sizes(input):
        return NotImplemented
    values, _ = aten.max_pool1d_with_indices(input, *options)
    return values
