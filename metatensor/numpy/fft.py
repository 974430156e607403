"""`np.fft`, on top of the functions for MetaTensors."""

from __future__ import annotations

from functools import partial
from typing import Any

from ..core.checks import known, require
from ..core.operands import with_size
from ..runtime.errors import ArgumentTypeError
from ..symbolic import Size
from ..tensor import fft
from ..tensor.aliases import ShapeLike
from ..tensor.tensor import MetaTensor
from .array import ArrayLike
from .conversion import Axes, as_array, as_tensor, implements, normalize_axis
from .linalg import as_inexact


def _signal(name: str, a: ArrayLike) -> MetaTensor:
    tensor = as_tensor(a)
    require(
        not (tensor.dtype.is_complex and name.startswith(("rfft", "ihfft"))),
        "this transform takes real numbers",
        error=ArgumentTypeError,
    )
    return tensor.float() if tensor.dtype == "float16" else as_inexact(as_array(tensor))


def _along_one(name: str, a: ArrayLike, n: Size | None = None, axis: int = -1, norm: str | None = None) -> Any:
    signal = _signal(name, a)
    if signal.ndim > 1 and known(signal.numel() == 0) and not known(signal.size(axis) == 0):
        # ATen refuses an empty batch, so one signal stands in for the length and dtype.
        one = _along_one(name, signal.new_zeros(signal.size(axis)), n, -1, norm)
        return one.new_zeros(with_size(signal.shape, normalize_axis(axis, signal.ndim), one.shape[0]))
    return getattr(fft, name)(signal, n, axis, norm)


def _along_many(
    name: str,
    usual_axes: Axes | None,
    a: ArrayLike,
    s: ShapeLike | None = None,
    axes: Axes | None = None,
    norm: str | None = None,
) -> Any:
    return getattr(fft, name)(_signal(name, a), s, usual_axes if axes is None else axes, norm)


for _name in "fft", "ifft", "rfft", "irfft", "hfft", "ihfft":
    implements(f"fft.{_name}")(partial(_along_one, _name))
for _name in "fft", "ifft", "rfft", "irfft":
    implements(f"fft.{_name}2")(partial(_along_many, f"{_name}2", (-2, -1)))
    implements(f"fft.{_name}n")(partial(_along_many, f"{_name}n", None))
implements("fft.fftshift")(lambda x, axes=None: fft.fftshift(as_tensor(x), axes))
implements("fft.ifftshift")(lambda x, axes=None: fft.ifftshift(as_tensor(x), axes))
