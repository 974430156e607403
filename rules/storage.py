"""Operators that change a tensor's storage, or tell how it is used."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from metatensor.core.axis_flows import ELEMENTWISE
from metatensor.core.checks import known
from metatensor.core.devices import Device
from metatensor.core.layout import Layout, dense_strides
from metatensor.core.operands import same_device, same_dtype, valid_shape
from metatensor.core.operators import Returns
from metatensor.core.registry import rule
from metatensor.core.strides import PRESERVE, format_order, fresh, suggest_format
from metatensor.runtime.errors import DeviceError
from metatensor.symbolic import Size

from .views import as_strided


@rule("resize_", returns=Returns.SELF)
def resize(input: Layout, size: Sequence[Size], *, memory_format: str | None = None) -> Layout:
    shape = valid_shape(size)
    if memory_format is None and len(shape) == input.ndim and all(known(a == b) for a, b in zip(shape, input.shape)):
        return input
    return input.viewed(shape, dense_strides(shape, format_order(len(shape), memory_format)))


@rule("resize_as_", returns=Returns.SELF)
def resize_as(input: Layout, template: Layout, *, memory_format: str | None = None) -> Layout:
    if memory_format == PRESERVE:
        memory_format = suggest_format(template)
    return resize(input, template.shape, memory_format=memory_format)


@rule("set_.source_Tensor", returns=Returns.REBOUND)
def set_to_tensor(input: Layout, source: Layout) -> Layout:
    same_dtype(input, source)
    same_device(input, source)
    return source


@rule("set_.source_Tensor_storage_offset", returns=Returns.REBOUND, unchecked_layout=True)
def set_to_part(
    input: Layout, source: Layout, offset: Size, size: Sequence[Size], stride: Sequence[Size] = ()
) -> Layout:
    return as_strided(set_to_tensor(input, source), size, stride or dense_strides(size), source.offset + offset)


@rule("set_", returns=Returns.SELF)
def set_to_nothing(input: Layout) -> Layout:
    return fresh(input, [0])


@rule("record_stream", uninitialized=True)
def record_stream(*_: Any, **__: Any) -> None:
    """An operator with no result, which allocates nothing and does not look at values."""


@rule("_pin_memory", axes=ELEMENTWISE)
def pin_memory(input: Layout, device: Device | None = None) -> Layout:
    if input.device.type != "cpu":
        raise DeviceError(f"only host memory can be pinned, and this tensor is on {input.device}")
    return input.viewed(input.shape, input.strides, 0).replace(conj=False, neg=False)


@rule("_resize_storage", resizes_storage=True, uninitialized=True)
def resize_storage(input: Layout, nbytes: Size) -> None:
    """`untyped_storage().resize_`, which ATen has no operator for. Only memory estimates look at it."""


@rule("_unpack", uninitialized=True)
def unpack(packed: Layout, dense: Layout) -> None:
    """A quantisation library's kernel, which reads a packed weight and fills a dense one. Only times look at it."""
