"""Real arrays, of NumPy or PyTorch, as layouts and as the contents of storages. Neither library is loaded for this."""

from __future__ import annotations

import sys
from functools import cache
from typing import TYPE_CHECKING, Any, TypeGuard

from ..core.devices import CPU
from ..core.dtypes import DType, as_dtype
from ..core.layout import Layout, contiguous

if TYPE_CHECKING:
    import numpy
    import torch
    from numpy.typing import NDArray


def is_ndarray(item: object) -> TypeGuard[NDArray[Any]]:
    """Whether this is a NumPy array. None can exist before NumPy is imported."""
    return isinstance(item, getattr(sys.modules.get("numpy"), "ndarray", ()))


def is_torch_tensor(item: object) -> TypeGuard[torch.Tensor]:
    """Whether this is a tensor of PyTorch's, real or fake."""
    return isinstance(item, getattr(sys.modules.get("torch"), "Tensor", ()))


@cache
def numpy_dtype(dtype: DType) -> numpy.dtype[Any]:
    """NumPy's dtype of the same name."""
    import numpy

    if dtype.name not in numpy.sctypeDict:
        # This teaches NumPy bfloat16 and the float8 types. It takes a second, so only those who need them wait.
        import ml_dtypes  # noqa: F401

    return numpy.dtype(dtype.name)


def dtype_of(array: Any) -> DType:
    """The dtype of an array of any library."""
    return (
        _numpy_dtype_as_ours(array.dtype) if is_ndarray(array) else as_dtype(getattr(array.dtype, "name", array.dtype))
    )


@cache
def _numpy_dtype_as_ours(dtype: numpy.dtype[Any]) -> DType:
    # NumPy works a dtype's name out in Python, each time.
    return as_dtype(dtype.name)


def to_numpy(data: object) -> NDArray[Any]:
    """Any real array as a NumPy one, without a copy where its memory allows."""
    import numpy

    return _tensor_to_numpy(data) if is_torch_tensor(data) else numpy.asarray(data)


def _tensor_to_numpy(tensor: torch.Tensor) -> NDArray[Any]:
    import torch

    from ..torch_private import no_python_dispatch

    # A trace may be running, whose mode would turn these calls into fake ones.
    with no_python_dispatch():
        plain = tensor.detach().cpu().resolve_conj().resolve_neg()
        dtype = as_dtype(plain.dtype)
        if dtype.is_inexact and dtype.to_real().itemsize < 4:
            # PyTorch hands over no narrow floats but float16, so they travel as integers.
            same_size = {1: torch.uint8, 2: torch.int16, 4: torch.int32}[dtype.itemsize]
            return plain.view(same_size).numpy().view(numpy_dtype(dtype))
        return plain.numpy(force=True)


def layout_of(array: NDArray[Any]) -> Layout:
    """The array's shape and dtype, with its order of axes but without gaps."""
    dtype = as_dtype(array.dtype.newbyteorder("="))
    if array.flags.c_contiguous or not array.flags.f_contiguous:
        return contiguous(array.shape, dtype, CPU)
    return Layout(array.shape, [step // dtype.itemsize for step in array.strides], dtype, CPU)
