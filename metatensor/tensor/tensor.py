"""The tensor class."""

from __future__ import annotations

from ..core.devices import Device
from ..core.dtypes import DType
from ..core.graph import Handle
from ..core.layout import Shape
from ..symbolic import Size


class MetaTensor:
    __slots__ = ("_handle",)
    _handle: Handle

    @property
    def shape(self) -> Shape:
        return self._handle.value.layout.shape

    @property
    def dtype(self) -> DType:
        return self._handle.value.layout.dtype

    @property
    def device(self) -> Device:
        return self._handle.value.layout.device

    def stride(self) -> Shape:
        return self._handle.value.layout.strides

    def storage_offset(self) -> Size:
        return self._handle.value.layout.offset


def wrap(handle: Handle) -> MetaTensor:
    tensor = object.__new__(MetaTensor)
    tensor._handle = handle
    return tensor
