"""Operators that change a tensor's storage, and checks that return nothing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from metatensor.core.axis_flows import ELEMENTWISE
from metatensor.core.checks import known, require
from metatensor.core.devices import Device
from metatensor.core.dtypes import DType
from metatensor.core.layout import Layout, dense_strides
from metatensor.core.operands import same_device, same_dtype, valid_shape
from metatensor.core.operators import Returns
from metatensor.core.registry import rule
from metatensor.core.strides import PRESERVE, format_order, fresh, suggest_format
from metatensor.runtime.errors import ArgumentError, DeviceError, DTypeError
from metatensor.symbolic import Cond, Size, Truth, all_of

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


@rule("_assert_scalar", uninitialized=True)
def assert_scalar(condition: Truth | Size, assert_msg: str) -> None:
    holds = condition if isinstance(condition, bool | Cond) else condition != 0
    require(holds, "{}", assert_msg, error=ArgumentError)


@rule("sym_constrain_range", uninitialized=True)
def constrain_range(size: Size, *, min: int | None = None, max: int | None = None) -> None:
    if min is not None:
        require(size >= min, "{} must be at least {}", size, min, error=ArgumentError)
    if max is not None:
        require(size <= max, "{} must be at most {}", size, max, error=ArgumentError)


@rule("sym_constrain_range_for_size", uninitialized=True)
def constrain_range_for_size(size: Size, *, min: int | None = None, max: int | None = None) -> None:
    require(max is None or max > 2, "the upper limit of a size must be over 2, and is {}", max, error=ArgumentError)
    constrain_range(size, min=0 if min is None else min, max=max)


@rule("_assert_tensor_metadata", uninitialized=True)
def assert_metadata(
    input: Layout,
    size: Sequence[Size] | None = None,
    stride: Sequence[Size] | None = None,
    dtype: DType | None = None,
    *,
    device: Device | None = None,
    layout: str | None = None,
) -> None:
    for what, expected, actual in ("shape", size, input.shape), ("strides", stride, input.strides):
        if expected is not None:
            is_same = len(expected) == len(actual) and all_of(a == b for a, b in zip(expected, actual))
            require(is_same, "the {} must be {}, not {}", what, list(expected), list(actual))
    require(dtype in (None, input.dtype), "the dtype must be {}, not {}", dtype, input.dtype, error=DTypeError)
    if device is not None and device.type != input.device.type:
        raise DeviceError(f"the tensor must be on {device}, and is on {input.device}")


@rule("_assert_async", "_assert_async.msg", "_linalg_check_errors", checks_values=True)
def check_of_values(*_: Any, **__: Any) -> None:
    """An operator with no result, which checks values. Only a run has them to look at."""


@rule("_pin_memory", axes=ELEMENTWISE)
def pin_memory(input: Layout, device: Device | None = None) -> Layout:
    if input.device.type != "cpu":
        raise DeviceError(f"only host memory can be pinned, and this tensor is on {input.device}")
    return input.viewed(input.shape, input.strides, 0).replace(conj=False, neg=False)


@rule("_resize_storage", uninitialized=True)
def resize_storage(input: Layout, nbytes: Size) -> None:
    """`untyped_storage().resize_`, which ATen has no operator for. Only memory estimates look at it."""


@rule("_unpack", uninitialized=True)
def unpack(packed: Layout, dense: Layout) -> None:
    """A quantisation library's kernel, which reads a packed weight and fills a dense one. Only times look at it."""
