"""Buffers are flat arrays of bytes, and tensors are strided NumPy views of them."""

from __future__ import annotations

import importlib
import os
import pkgutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ...core.layout import Layout
from ..arrays import to_numpy
from ..protocol import Executor, Kernel
from .registry import KERNELS, Array, generator, numpy_dtype


@cache
def load_kernels() -> None:
    """Import each module of this folder, which registers the kernels of one family."""
    for module in pkgutil.iter_modules([os.path.dirname(__file__)]):
        importlib.import_module(f"{__package__}.{module.name}")


@lru_cache(4096)
def view_arguments(layout: Layout) -> tuple[tuple[int, ...], np.dtype[Any], int, tuple[int, ...]]:
    """A layout as `np.ndarray` takes it: the shape, the dtype, and in bytes the offset and the strides."""
    dtype = numpy_dtype(layout.dtype)
    strides = tuple(int(stride) * dtype.itemsize for stride in layout.strides)
    return tuple(map(int, layout.shape)), dtype, int(layout.offset) * dtype.itemsize, strides


class NumpyExecutor(Executor):
    """Runs a program with kernels written in NumPy and SciPy, on the CPU. It needs no PyTorch."""

    name = "numpy"

    def kernel(self, operator: str) -> Kernel | None:
        """The registered kernel of an operator, if there is one."""
        load_kernels()
        return KERNELS.get(operator)

    def allocate(self, nbytes: int, device: str) -> Array:
        """A flat array of bytes in main memory, whatever the device."""
        return np.empty(nbytes, np.uint8)

    def view(self, buffer: Array, layout: Layout) -> Array:
        """An array over a buffer."""
        shape, dtype, offset, strides = view_arguments(layout)
        if 0 in shape:
            return np.empty(shape, dtype)
        # NumPy refuses a layout that reaches outside the buffer.
        return np.ndarray(shape, dtype, buffer, offset, strides)

    def as_array(self, data: Any) -> Array:
        """A NumPy array or a tensor of PyTorch's as a NumPy array. It shares memory if it can."""
        array: Array = data if type(data) is np.ndarray else to_numpy(data)
        return array

    def borrow(self, array: Array, layout: Layout) -> Array | None:
        """The array's own memory as a buffer, if it is laid out as `layout` says."""
        is_plain = not layout.conj and not layout.neg and array.flags.aligned and array.size
        if (
            is_plain
            and array.flags.c_contiguous
            and (array.shape, array.dtype, 0, array.strides) == view_arguments(layout)
        ):
            return array.reshape(-1).view(np.uint8)
        axes = zip(array.shape, array.strides, layout.strides)
        same_strides = all(size == 1 or step == stride * array.itemsize for size, step, stride in axes)
        if not (same_strides and is_plain and layout.offset == 0 and array.dtype == numpy_dtype(layout.dtype)):
            return None
        if layout.storage_bytes != array.nbytes:
            return None
        return as_strided(array.view(f"V{array.itemsize}"), (array.size,), (array.itemsize,)).view(np.uint8)

    def copy(self, target: Array, source: Any) -> None:
        """Fill `target` from `source`, broadcasting and casting. A real target takes the real part."""
        source = np.asarray(source)
        if source.dtype.kind == "c" and not target.dtype.name.startswith(("complex", "bool")):
            source = source.real
        np.copyto(target, source, casting="unsafe")

    def is_writable(self, array: Array) -> bool:
        """Whether a program may write to the array. A broadcast one, for example, is read-only."""
        return bool(array.flags.writeable)

    def flipped(self, array: Array, conj: bool, neg: bool) -> Array:
        """A conjugated or negated copy."""
        array = np.conj(array) if conj else array
        return np.asarray(np.negative(array) if neg else array)

    @contextmanager
    def running(self, seed: int | None) -> Iterator[None]:
        """Gives the run a random generator of its own, and silences NumPy's floating-point warnings."""
        token = generator.set(np.random.default_rng(seed))
        try:
            # Overflow and invalid operations give inf and NaN in silence, as in eager PyTorch.
            with np.errstate(all="ignore"):
                yield
        finally:
            generator.reset(token)


def as_buffer(array: Array, layout: Layout) -> Array:
    """The bytes of a storage that holds `array` at `layout`."""
    executor = NumpyExecutor()
    buffer = executor.borrow(array, layout)
    if buffer is None:
        buffer = np.zeros(int(layout.storage_bytes), np.uint8)
        executor.copy(executor.view(buffer, layout), array)
    return buffer
