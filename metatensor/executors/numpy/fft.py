"""Fourier transforms. A normalisation of 0, 1 or 2 divides by 1, the root of the length, or the length."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from .registry import Array, kernel, widened

_FORWARD: Any = ("backward", "ortho", "forward")
_INVERSE: Any = _FORWARD[::-1]


@kernel("_fft_c2c")
def complex_to_complex(out: Array, x: Array, dim: Sequence[int], normalization: int, forward: bool) -> Array:
    if forward:
        return np.fft.fftn(widened(x), axes=dim, norm=_FORWARD[normalization])
    return np.fft.ifftn(widened(x), axes=dim, norm=_INVERSE[normalization])


@kernel("_fft_r2c")
def real_to_complex(out: Array, x: Array, dim: Sequence[int], normalization: int, onesided: bool) -> Array:
    return (np.fft.rfftn if onesided else np.fft.fftn)(widened(x), axes=dim, norm=_FORWARD[normalization])


@kernel("_fft_c2r")
def complex_to_real(out: Array, x: Array, dim: Sequence[int], normalization: int, last_dim_size: int) -> Array:
    return np.fft.irfftn(widened(x), [out.shape[axis] for axis in dim], dim, _INVERSE[normalization])
