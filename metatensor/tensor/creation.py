"""Making MetaTensors. The arguments are PyTorch's."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any

from ..core.devices import CPU, as_device
from ..core.dtypes import as_dtype, default_dtype
from ..core.promotion import Scalar
from ..executors.arrays import to_numpy
from ..symbolic import Size
from .adapter import ADAPTER, constant, tensor_from
from .aliases import DeviceLike, DTypeLike, ShapeLike, TensorLike
from .shaping import as_sizes, size_list

if TYPE_CHECKING:
    from .tensor import MetaTensor


def options(dtype: DTypeLike | None = None, device: DeviceLike | None = None) -> dict[str, str | None]:
    """The keywords `dtype` and `device` as a factory operator takes them."""
    register_with_einops()
    return {
        "dtype": None if dtype is None else as_dtype(dtype),
        "device": None if device is None else as_device(device),
    }


@cache
def register_with_einops() -> None:
    """Register MetaTensor with einops, if installed. It has no hook for new types, so this must precede its calls."""
    if importlib.util.find_spec("einops") is not None:
        from . import einops_backend  # noqa: F401


def empty(
    *shape: ShapeLike | DTypeLike | DeviceLike,
    dtype: DTypeLike = "float32",
    device: DeviceLike = "cpu",
    stride: ShapeLike | None = None,
) -> MetaTensor:
    """A tensor without data.

    The shape is one sequence, or the sizes one by one; after a sequence, `dtype`, `device` and `stride` may follow by
    position. It is contiguous unless `stride` is given, in elements.
    """
    if 1 < len(shape) < 5 and isinstance(shape[0], list | tuple):
        by_position: dict[str, Any] = dict(zip(("dtype", "device", "stride"), shape[1:]))
        return empty(shape[0], **{"dtype": dtype, "device": device, "stride": stride, **by_position})
    if stride is None:
        return tensor_from("empty.memory_format", size_list(shape), **options(dtype, device))
    return tensor_from("empty_strided", size_list(shape), list(as_sizes(stride, "a stride")), **options(dtype, device))


def _sized(name: str, contents: str) -> Callable[..., MetaTensor]:
    def make(*shape: ShapeLike, dtype: DTypeLike | None = None, device: DeviceLike | None = None) -> MetaTensor:
        return tensor_from(name, size_list(shape), **options(dtype, device))

    make.__doc__ = f"A tensor of {contents}. The shape is one sequence, or the sizes one by one."
    return make


def _like(name: str, contents: str) -> Callable[..., MetaTensor]:
    def make(
        input: MetaTensor, *arguments: Scalar, dtype: DTypeLike | None = None, device: DeviceLike | None = None
    ) -> MetaTensor:
        return tensor_from(name, input, *arguments, **options(dtype, device))

    make.__doc__ = f"A tensor of {contents}, with the shape of `input` and by default its dtype and device."
    return make


zeros = _sized("zeros", "zeros")
ones = _sized("ones", "ones")
rand = _sized("rand", "uniform random numbers from 0 up to 1")
randn = _sized("randn", "standard normal random numbers")
empty_like = _like("empty_like", "uninitialised elements")
zeros_like = _like("zeros_like", "zeros")
ones_like = _like("ones_like", "ones")
full_like = _like("full_like", "one value, given as the second argument")
rand_like = _like("rand_like", "uniform random numbers from 0 up to 1")
randn_like = _like("randn_like", "standard normal random numbers")


def full(
    size: ShapeLike, fill_value: Scalar, *, dtype: DTypeLike | None = None, device: DeviceLike | None = None
) -> MetaTensor:
    """A tensor filled with one value, whose kind sets the default dtype."""
    return tensor_from("full", size_list([size]), fill_value, **options(dtype, device))


def arange(
    start: Scalar,
    end: Scalar | None = None,
    step: Scalar = 1,
    *,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
) -> MetaTensor:
    """The numbers from `start` up to but not including `end`. With one argument, from 0 up to that."""
    ends = (0, start) if end is None else (start, end)
    return tensor_from("arange.start_step", *ends, step, **options(dtype, device))


def linspace(
    start: Scalar, end: Scalar, steps: Size, *, dtype: DTypeLike | None = None, device: DeviceLike | None = None
) -> MetaTensor:
    """`steps` evenly spaced numbers from `start` to `end`, both included."""
    return tensor_from("linspace", start, end, steps, **options(dtype, device))


def logspace(
    start: Scalar,
    end: Scalar,
    steps: Size,
    base: float = 10.0,
    *,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
) -> MetaTensor:
    """`base` to the powers `linspace(start, end, steps)`."""
    return tensor_from("logspace", start, end, steps, base, **options(dtype, device))


def eye(
    n: Size, m: Size | None = None, *, dtype: DTypeLike | None = None, device: DeviceLike | None = None
) -> MetaTensor:
    """A matrix of `n` rows and `m` columns, square by default, with ones on its diagonal and zeros elsewhere."""
    return tensor_from("eye.m", n, n if m is None else m, **options(dtype, device))


def randint(
    *arguments: ShapeLike,
    size: ShapeLike | None = None,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
) -> MetaTensor:
    """Uniform random integers below `high`: `randint(high, size)` or `randint(low, high, size)`."""
    *ends, shape = arguments if size is None else (*arguments, size)
    if len(ends) < 2:
        ends.insert(0, 0)
    return tensor_from("randint.low", *ends[-2:], size_list([shape]), **options(dtype, device))


def randperm(n: Size, *, dtype: DTypeLike | None = None, device: DeviceLike | None = None) -> MetaTensor:
    """The integers below `n` in random order."""
    return tensor_from("randperm", n, **options(dtype, device))


def tensor(data: TensorLike, *, dtype: DTypeLike | None = None, device: DeviceLike | None = None) -> MetaTensor:
    """A constant from numbers, nested lists or a real array. Unlike `torch.as_tensor`, it always copies."""
    if not isinstance(data, ADAPTER.tensor_type):
        array = to_numpy(data)
        if dtype is None and not hasattr(data, "dtype") and array.dtype.kind in "fc":
            dtype = default_dtype() if array.dtype.kind == "f" else default_dtype().to_complex()
        data, device = constant(array), CPU if device is None else device
    return tensor_from("_to_copy", data, **options(dtype, device))
