"""Fourier transforms. A last axis of 1 holds real numbers, and one of 2 holds real and imaginary parts."""

from __future__ import annotations

from ...core.checks import require
from ...core.dtypes import float64
from ...core.operands import axis_of, require_argument
from ...tensor import fft
from ...tensor.adapter import tensor_from
from ...tensor.arithmetic import where
from ...tensor.creation import arange
from ..dtypes import dtype_of
from .casts import widened
from .registry import Int, Number, Tensor, op


def _numbers_in(x: Tensor) -> Tensor:
    require(x.ndim > 1 and (x.shape[-1] == 1) | (x.shape[-1] == 2), "the last axis must be 1 or 2 in {}", list(x.shape))
    x = widened(x)
    return x.select(-1, 0) if x.shape[-1] == 1 else tensor_from("complex", x.select(-1, 0), x.select(-1, 1))


def _as_parts(x: Tensor, like: Tensor) -> Tensor:
    return (tensor_from("view_as_real", x.resolve_conj()) if x.dtype.is_complex else x.unsqueeze(-1)).to(like.dtype)


@op("DFT", since=20)
def dft(x: Tensor, length: Number | None = None, axis: Int = -2, *, inverse: int = 0, onesided: int = 0) -> Tensor:
    transforms = [fft.fft, fft.ifft, fft.rfft, fft.irfft]
    transform = transforms[bool(inverse) + 2 * bool(onesided)]
    return _as_parts(transform(_numbers_in(x), length, axis_of(axis, x.ndim)), x)


@op("DFT")
def dft_with_axis(
    x: Tensor, length: Number | None = None, *, axis: int = 1, inverse: int = 0, onesided: int = 0
) -> Tensor:
    return dft(x, length, axis, inverse=inverse, onesided=onesided)


@op("STFT")
def stft(
    signal: Tensor, step: Number, window: Tensor | None = None, length: Number | None = None, *, onesided: int = 1
) -> Tensor:
    require_argument(window is not None or length is not None, "a window or a frame length is needed")
    # Exporters leave out the last axis of a real signal, and runtimes take that.
    # In float32 a faint bin can cancel to exactly 0, and exported models divide its parts to get the phase.
    samples = signal.double() if signal.ndim == 2 else _numbers_in(signal.double())
    frames = samples.unfold(1, window.shape[0] if length is None and window is not None else length, step)
    if window is not None:
        require(window.ndim == 1 and window.shape[0] == frames.shape[-1], "the window is not as long as a frame")
        frames = frames * window
    return _as_parts((fft.rfft if onesided else fft.fft)(frames), signal)


@op("MelWeightMatrix")
def mel_weight_matrix(
    bands: Number, length: Number, rate: Number, lowest: Number, highest: Number, *, output_datatype: int = 1
) -> Tensor:
    """A triangle for each band, between bins whose frequencies are evenly spaced in mels."""
    low, high = ((1 + hertz / 700) for hertz in (lowest, highest))
    hertz = 700 * (low * (high / low) ** (arange(bands + 2, dtype=float64) / (bands + 2)) - 1)
    edges = (hertz * (length + 1) / rate).floor()
    left, centre, right = edges[:-2], edges[1:-1], edges[2:]
    bins = arange(length // 2 + 1).unsqueeze(1)
    sides = where(bins < centre, (bins - left) / (centre - left), (right - bins) / (right - centre))
    weights: Tensor = where(bins == centre, 1, sides.clamp_min(0))
    return weights.to(dtype_of(output_datatype))
