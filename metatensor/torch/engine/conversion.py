"""Between PyTorch's dtypes, devices and tensors and ours."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TypeGuard

import numpy as np
import torch
from numpy.typing import NDArray

from ...core.devices import CPU, Device, as_device
from ...core.dtypes import ALL_DTYPES, DType
from ...core.layout import Layout
from ...core.tape import Source, has_handle
from ...runtime.errors import NotDenseError, UnsupportedOpError
from ...torch_private import local_shard, no_python_dispatch
from .trace_state import trace_state

TORCH_DTYPES: dict[DType, torch.dtype] = {dtype: getattr(torch, dtype) for dtype in ALL_DTYPES if hasattr(torch, dtype)}
_CPU = torch.device("cpu")
_OUR_DTYPES = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}


def dtype_of(dtype: torch.dtype) -> DType:
    """Our dtype for one of PyTorch's."""
    if dtype not in _OUR_DTYPES:
        raise UnsupportedOpError(f"{dtype} is not modelled")
    return _OUR_DTYPES[dtype]


def device_of(device: torch.device) -> Device:
    """Our device for one of PyTorch's. The meta device with an index carries a modelled GPU."""
    if device == _CPU:
        # Reading a device's type, or printing it, is slow.
        return CPU
    if device.index is not None:
        return as_device(f"cuda:{device.index}" if device.type == "meta" else device)
    if device.type == "cuda" and (machine := trace_state().machine) is not None:
        return as_device(machine.current_gpu)
    return as_device(device)


def is_on_modelled_gpu(item: object) -> TypeGuard[torch.Tensor]:
    """Whether this is a fake tensor on a CUDA device, or a DTensor over one."""
    if isinstance(item, torch.Tensor) and not has_handle(item):
        if item.layout is not torch.strided:
            return item.is_cuda
        item = local_shard(item)
    return has_handle(item) and item._handle.value.layout.device.startswith("cuda")


def traced_layout(tensor: torch.Tensor) -> Layout:
    """The layout that rules see for a tensor, fake or real. For a DTensor it is the shard's."""
    shard = local_shard(tensor)
    return shard._handle.value.layout if has_handle(shard) else layout_of(shard)


def layout_of(tensor: torch.Tensor) -> Layout:
    """The layout of a real tensor."""
    if tensor.layout != torch.strided or tensor.is_nested:
        kind = "nested" if tensor.is_nested else str(tensor.layout).removeprefix("torch.")
        raise NotDenseError(f"a {kind} tensor is not modelled here")
    dtype, device = dtype_of(tensor.dtype), device_of(tensor.device)
    return Layout(
        tensor.shape, tensor.stride(), dtype, device, int(tensor.storage_offset()), tensor.is_conj(), tensor.is_neg()
    )


@dataclass(frozen=True, eq=False)
class StorageSource(Source):
    """The bytes behind a real tensor, read when they are needed."""

    tensor: torch.Tensor
    is_literal: bool = False
    # The last view of the tensor's own memory, by its address. It shows later writes, and is quick to hand out again.
    _view: dict[int, NDArray[np.uint8]] = field(default_factory=dict)

    def read(self) -> NDArray[np.uint8]:
        if (view := self._view.get(self.tensor.data_ptr())) is not None:
            return view
        with no_python_dispatch():
            storage = self.tensor.untyped_storage()
            view = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).cpu().numpy()
        self._view.clear()
        if self.tensor.is_cpu:
            self._view[self.tensor.data_ptr()] = view
        return view
