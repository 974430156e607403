"""The executor that calls PyTorch's own kernels, on any of its devices."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

from ..core.devices import Device
from ..core.dtypes import DType, as_dtype
from ..core.layout import Layout
from ..core.operators import Returns
from ..core.registry import find
from ..core.trees import map_leaves
from ..graph.sparse import COO, JaggedArray, SparseArray
from ..runtime.errors import RunError
from ..torch_messages import Message
from ..torch_private import OpOverload
from .arrays import numpy_dtype, to_numpy
from .aten import aten_arguments, find_overload
from .numpy.executor import NumpyExecutor
from .protocol import Executor, Kernel

# Each of these has a kernel for either the CPU or a GPU.
_DEVICE_BOUND = "_scaled_dot_product", "_fused_rms_norm"


def _generator_of(device: torch.device) -> torch.Generator:
    if device.type == "cpu":
        return torch.default_generator
    module = torch.get_device_module(device)
    found: torch.Generator = module.default_generators[
        module.current_device() if device.index is None else device.index
    ]
    return found


def _get_random_state(device: torch.device, out: torch.Tensor) -> None:
    state = _generator_of(device).get_state()
    out.zero_()[: len(state)] = state


def _set_random_state(device: torch.device, out: None, state: torch.Tensor, traced_device: Device) -> None:
    generator = _generator_of(device)
    generator.set_state(state[: len(generator.get_state())].cpu().clone())


def _manual_seed(device: torch.device, out: None, seed: int, traced_device: Device) -> None:
    _generator_of(device).manual_seed(seed)


_RANDOM_STATE: dict[str, Kernel] = {
    "_get_random_state": _get_random_state,
    "_set_random_state": _set_random_state,
    "_manual_seed": _manual_seed,
}


class TorchExecutor(Executor):
    """Runs a program with PyTorch's kernels. Every tensor lives on `device`, whatever device it was traced for.

    An operator that PyTorch lacks, or has only for another device, falls back on its NumPy kernel.
    """

    name = "torch"

    def __init__(self, device: torch.device | str | int = "cpu") -> None:
        self.device, self._numpy = torch.device(device), NumpyExecutor()

    def kernel(self, operator: str) -> Kernel | None:
        """PyTorch's overload of this name, or else the NumPy kernel. None for a form that runs as its base."""
        if operator in _RANDOM_STATE:
            return partial(_RANDOM_STATE[operator], self.device)
        known = find(operator)
        if known is not None and known.base is not None and known.returns is not Returns.SELF:
            return None
        overload = find_overload(operator)
        if overload is not None:
            return partial(self._call, overload)
        return None if self._numpy.kernel(operator) is None else partial(self._through_numpy, operator)

    def _call(self, overload: OpOverload, out: Any, *args: Any, **kwargs: Any) -> Any:
        name = overload.name().removeprefix("aten::")
        if name.startswith(_DEVICE_BOUND) and (self.device.type == "cpu") != ("cpu" in name):
            return self._through_numpy(name, out, *args, **kwargs)
        own_args, own_kwargs = map_leaves(self._argument, (args, dict(kwargs)))
        own_args, own_kwargs = aten_arguments(overload, own_args, own_kwargs, self.device, getattr(out, "dtype", None))
        try:
            result = overload(*own_args, **own_kwargs)
        except RuntimeError as error:
            # A rule may take more than ATen's schema does, such as several axes for `prod`.
            if Message.SCHEMA_REFUSES_CALL.search(error) and self._numpy.kernel(name) is not None:
                return self._through_numpy(name, out, *args, **kwargs)
            raise ValueError(error) from error
        return torch.as_tensor(result, dtype=out.dtype) if isinstance(result, int | float | complex) else result

    def _argument(self, leaf: object) -> object:
        if isinstance(leaf, DType):
            return getattr(torch, leaf)
        return self.device if isinstance(leaf, Device) else leaf

    def _through_numpy(self, operator: str, *args: Any, **kwargs: Any) -> Any:
        kernel = self._numpy.kernel(operator)
        assert kernel is not None
        (out, *rest), named = map_leaves(
            lambda leaf: to_numpy(leaf) if isinstance(leaf, torch.Tensor) else leaf, (args, kwargs)
        )
        returned = kernel(out, *rest, **named)
        return out if returned is None else returned

    def allocate(self, nbytes: int, device: str) -> torch.Tensor:
        """A flat tensor of bytes on this executor's own device."""
        return torch.empty(nbytes, dtype=torch.uint8, device=self.device)

    def view(self, buffer: torch.Tensor, layout: Layout) -> torch.Tensor:
        """A tensor over a buffer. `RunError` for negative strides, which PyTorch does not have."""
        shape, strides = [int(size) for size in layout.shape], [int(size) for size in layout.strides]
        if min(strides, default=0) < 0:
            raise RunError("PyTorch has no views with negative strides; use the numpy executor")
        elements = buffer[: len(buffer) - len(buffer) % layout.dtype.itemsize]
        if 0 in shape:
            return torch.empty(shape, dtype=getattr(torch, layout.dtype), device=self.device)
        typed = elements.view(getattr(torch, layout.dtype))
        return typed.as_strided(shape, strides, int(typed.storage_offset()) + int(layout.offset))

    def as_array(self, data: object) -> torch.Tensor:
        """A tensor or a NumPy array as a tensor outside autograd. It shares memory if it can."""
        if isinstance(data, torch.Tensor):
            return data.detach()
        array = np.asarray(data)
        dtype = as_dtype(array.dtype.name)
        if (
            not array.flags.writeable
            or not array.flags.aligned
            or not array.dtype.isnative
            or min(array.strides, default=0) < 0
        ):
            array = np.array(array, numpy_dtype(dtype))
        bits = array if array.dtype.kind in "biufc" and dtype.itemsize > 1 else array.view(f"u{dtype.itemsize}")
        return torch.from_numpy(bits).view(getattr(torch, dtype))

    def borrow(self, array: torch.Tensor, layout: Layout) -> torch.Tensor | None:
        """The tensor's own memory as a buffer, if it is on the device and laid out as `layout` says."""
        axes = zip(array.shape, array.stride(), layout.strides)
        is_plain = not (layout.offset or layout.conj or layout.neg or array.is_conj() or array.is_neg())
        is_alike = (
            array.device == self.device
            and array.dtype == getattr(torch, layout.dtype)
            and array.nbytes == layout.storage_bytes
        )
        if not (
            is_plain and is_alike and array.numel() and all(size == 1 or own == wanted for size, own, wanted in axes)
        ):
            return None
        return array.as_strided([array.numel()], [1]).view(torch.uint8)

    def copy(self, target: torch.Tensor, source: object) -> None:
        """Fill `target` from `source`, broadcasting and casting."""
        source = self.as_array(source)
        # Kernels of different devices disagree on whether unused results are empty.
        if source.numel() and target.numel():
            target.copy_(source)

    def flipped(self, array: object, conj: bool, neg: bool) -> torch.Tensor:
        """A conjugated or negated copy."""
        result = self.as_array(array).conj_physical() if conj else self.as_array(array)
        return -result if neg else result

    def sparse(self, array: SparseArray) -> torch.Tensor:
        """A sparse tensor of PyTorch's over the parts."""
        if array.layout == COO:
            parts = array.indices, array.values, array.shape
            return torch.sparse_coo_tensor(*parts, is_coalesced=array.is_coalesced, check_invariants=False)
        compressed, layout = (array.offsets, array.indices, array.values, array.shape), getattr(torch, array.layout)
        return torch.sparse_compressed_tensor(*compressed, layout=layout, check_invariants=False)

    def jagged(self, array: JaggedArray) -> torch.Tensor:
        """A nested tensor of PyTorch's over the parts."""
        return torch.nested.nested_tensor_from_jagged(array.values, array.offsets, array.lengths, array.axis)

    @contextmanager
    def running(self, seed: int | None) -> Iterator[None]:
        """Turn gradients and autocast off for a run. With a seed, the caller's random state is left as it was."""
        devices = [] if self.device.type == "cpu" else [self.device]
        seeded = torch.random.fork_rng(devices, enabled=seed is not None)
        with torch.no_grad(), self._numpy.running(seed), torch.autocast(self.device.type, enabled=False), seeded:
            if seed is not None and devices:
                torch.manual_seed(seed)
            elif seed is not None:
                torch.default_generator.manual_seed(seed)
            yield
