"""Kernels that make and fill tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from .registry import Array, kernel


def _filling(names: str, value: Callable[..., Any]) -> None:
    kernel(*names.split(), elementwise=True)(lambda out, *args, **_: np.asarray(value(*args)))


_filling("zeros zeros_like new_zeros zero zero_ _efficientzerotensor", lambda *_: 0)
_filling("ones ones_like new_ones", lambda *_: 1)
_filling(
    "full full_like new_full scalar_tensor fill.Scalar fill.Tensor fill_.Scalar fill_.Tensor", lambda *args: args[-1]
)


@kernel("arange", "arange.start", "arange.start_step", "range", "range.step")
def arange(out: Array, *ends: Any, **_: Any) -> Array:
    start, step = ends[0] if len(ends) > 1 else 0, ends[2] if len(ends) > 2 else 1
    if out.dtype.kind in "iu":
        start, step = int(start), int(step)
    return start + step * np.arange(out.size)


_ENDS = ("", ".Tensor_Tensor", ".Tensor_Scalar", ".Scalar_Tensor")


def _float32_points(start: float, end: float, steps: int) -> Array:
    """PyTorch's points to the last bit, since they often decide an index: a rounded step, taken from the nearer end."""
    first, last = np.float32(start), np.float32(end)
    step, counts = float((last - first) / np.float32(steps - 1)), np.arange(steps)
    return np.where(counts < steps // 2, float(first) + step * counts, float(last) - step * counts[::-1])


@kernel(*[f"linspace{ends}" for ends in _ENDS])
def linspace(out: Array, start: Any, end: Any, steps: int, **_: Any) -> Array:
    start, end = np.asarray(start).item(), np.asarray(end).item()
    if out.dtype == np.float32 and steps > 1:
        return _float32_points(start, end, steps)
    return np.linspace(int(start), int(end), steps) if out.dtype.kind in "iu" else np.linspace(start, end, steps)


@kernel(*[f"logspace{ends}" for ends in _ENDS])
def logspace(out: Array, start: Any, end: Any, steps: int, base: float = 10.0, **_: Any) -> Array:
    return base ** linspace(out, start, end, steps)


kernel("eye", "eye.m")(lambda out, *_, **__: np.eye(*out.shape))
kernel("tril_indices")(lambda out, rows, columns, offset=0, **_: np.array(np.tril_indices(rows, offset, columns)))
kernel("triu_indices")(lambda out, rows, columns, offset=0, **_: np.array(np.triu_indices(rows, offset, columns)))
kernel("fft_fftfreq")(lambda out, n, d=1.0, **_: np.fft.fftfreq(n, d))
kernel("fft_rfftfreq")(lambda out, n, d=1.0, **_: np.fft.rfftfreq(n, d))


def _window(names: str, shape: Callable[..., Array]) -> None:
    def compute(out: Array, length: int, periodic: bool = True, *parameters: float, **_: Any) -> Array:
        return np.ones(1) if length == 1 else shape(length + periodic, *parameters)[:length]

    stem, *overloads = names.split()
    kernel(stem, *[f"{stem}.{overload}" for overload in ("periodic", *overloads)])(compute)


_window("hann_window", np.hanning)
_window("bartlett_window", np.bartlett)
_window("blackman_window", np.blackman)
_window("kaiser_window beta", lambda length, beta=12.0: np.kaiser(length, beta))
_window(
    "hamming_window periodic_alpha periodic_alpha_beta",
    lambda length, alpha=0.54, beta=0.46: alpha - beta * np.cos(np.linspace(0, 2 * np.pi, length)),
)
