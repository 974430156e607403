"""Fourier transforms of MetaTensors, with the arguments of `torch.fft`."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ..core.checks import known, require
from ..core.operands import axes_of
from ..core.promotion import to_inexact
from ..runtime.errors import OutOfRangeError
from ..symbolic import Size
from . import creation
from .adapter import tensor_from
from .aliases import Axes, DeviceLike, DTypeLike
from .layers.arguments import option_index
from .layers.padding import pad
from .shaping import size_list
from .tensor import MetaTensor

Transform = Callable[..., MetaTensor]


def _resized(x: MetaTensor, axis: int, length: Size) -> MetaTensor:
    """Cut an axis to `length`, or pad its end with zeros."""
    if known(x.shape[axis] == length):
        return x
    if known(x.shape[axis] >= length):
        return x.narrow(axis, 0, length)
    later_axes: list[Size] = [0, 0] * (x.ndim - 1 - axis)
    return pad(x, [*later_axes, 0, length - x.shape[axis]])


def _transform(
    kind: str, forward: bool, x: MetaTensor, lengths: Sequence[Size | None] | None, dim: Axes | None, norm: str | None
) -> MetaTensor:
    """Apply a Fourier transform. `kind` is ATen's: "c2c", "r2c" or "c2r", for complex or real input and output."""
    dims = range(x.ndim - len(x.shape if lengths is None else lengths), x.ndim) if dim is None else size_list([dim])
    axes = axes_of(dims, x.ndim)
    require(x.ndim > 0, "a 0-d tensor has no axis to transform", error=OutOfRangeError)
    wanted = [None if length is None or known(length == -1) else length for length in lengths or [None] * len(axes)]
    require(len(wanted) == len(axes), "{} lengths do not go with {} axes", len(wanted), len(axes))
    sizes = [x.shape[axis] if length is None else length for axis, length in zip(axes, wanted)]
    last = 2 * (sizes[-1] - 1) if kind == "c2r" and wanted[-1] is None else sizes[-1]
    for size in (*sizes, last):
        require(size >= 1, "a transform needs one point at least, not {}", size)
    for axis, size in zip(axes, [*sizes[:-1], last // 2 + 1] if kind == "c2r" else sizes):
        x = _resized(x, axis, size)
    scaling = option_index("norm", norm or "backward", ("backward", "ortho", "forward"))
    dtype = to_inexact(x.dtype)
    x = x.to(dtype if kind == "r2c" else dtype.to_complex())
    if not forward:
        # ATen's code says how much to scale, so the meanings of "backward" and "forward" swap for an inverse.
        scaling = 2 - scaling
    if kind == "c2c":
        return tensor_from("_fft_c2c", x, axes, scaling, forward)
    if kind == "r2c":
        onesided = True
        return tensor_from("_fft_r2c", x, axes, scaling, onesided)
    return tensor_from("_fft_c2r", x, axes, scaling, last)


def _family(kind: str, forward: bool, what: str, note: str = "") -> tuple[Transform, Transform, Transform]:
    def one(input: MetaTensor, n: Size | None = None, dim: int = -1, norm: str | None = None) -> MetaTensor:
        return _transform(kind, forward, input, [n], dim, norm)

    def two(
        input: MetaTensor, s: Sequence[Size] | None = None, dim: Axes | None = (-2, -1), norm: str | None = None
    ) -> MetaTensor:
        return _transform(kind, forward, input, s, dim, norm)

    def many(
        input: MetaTensor, s: Sequence[Size] | None = None, dim: Axes | None = None, norm: str | None = None
    ) -> MetaTensor:
        return _transform(kind, forward, input, s, dim, norm)

    one.__doc__ = f"{what} along one axis, for a signal of length `n`.{note}"
    two.__doc__ = f"{what} along two axes, for a signal of sizes `s`.{note}"
    many.__doc__ = f"{what} along `dim` or all axes, for a signal of sizes `s`.{note}"
    return one, two, many


fft, fft2, fftn = _family("c2c", forward=True, what="The discrete Fourier transform")
ifft, ifft2, ifftn = _family("c2c", forward=False, what="The inverse Fourier transform")
rfft, rfft2, rfftn = _family(
    "r2c",
    forward=True,
    what="The Fourier transform of real numbers",
    note="\n\nOf the last axis's n frequencies, the `n // 2 + 1` that are not negative are kept.",
)
irfft, irfft2, irfftn = _family(
    "c2r",
    forward=False,
    what="The real inverse of a half spectrum",
    note="\n\nBy default, m frequencies along the last axis give `2 * (m - 1)` samples.",
)


def hfft(input: MetaTensor, n: Size | None = None, dim: int = -1, norm: str | None = None) -> MetaTensor:
    """The real spectrum, of length `n`, of a signal with Hermitian symmetry of which `input` is the first half."""
    return _transform("c2r", True, input.conj(), [n], dim, norm)


def ihfft(input: MetaTensor, n: Size | None = None, dim: int = -1, norm: str | None = None) -> MetaTensor:
    """The inverse of `hfft`: from a real spectrum of length `n`, the first `n // 2 + 1` samples of its signal."""
    return tensor_from("conj_physical", _transform("r2c", False, input, [n], dim, norm))


def fftshift(input: MetaTensor, dim: Axes | None = None) -> MetaTensor:
    """Roll `dim`, or all axes, so that frequency 0 stands in the middle."""
    dims = list(range(input.ndim)) if dim is None else size_list([dim])
    return input.roll([input.size(axis) // 2 for axis in dims], dims)


def ifftshift(input: MetaTensor, dim: Axes | None = None) -> MetaTensor:
    """Undo `fftshift`, so that frequency 0 comes first."""
    dims = list(range(input.ndim)) if dim is None else size_list([dim])
    return input.roll([-(input.size(axis) // 2) for axis in dims], dims)


def fftfreq(n: Size, d: float = 1.0, *, dtype: DTypeLike | None = None, device: DeviceLike | None = None) -> MetaTensor:
    """The `n` frequencies of `fft`, in its order, for samples that are `d` apart."""
    return tensor_from("fft_fftfreq", n, d, **creation.options(dtype, device))


def rfftfreq(
    n: Size, d: float = 1.0, *, dtype: DTypeLike | None = None, device: DeviceLike | None = None
) -> MetaTensor:
    """The `n // 2 + 1` frequencies of `rfft`, for samples that are `d` apart."""
    return tensor_from("fft_rfftfreq", n, d, **creation.options(dtype, device))
