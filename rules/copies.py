"""Copies, conversions, and reading a single value."""

from __future__ import annotations

from metatensor.core.axis_flows import ELEMENTWISE
from metatensor.core.checks import require
from metatensor.core.devices import Device
from metatensor.core.dtypes import DType
from metatensor.core.forms import require_writable
from metatensor.core.layout import Layout, contiguous
from metatensor.core.operands import require_expandable
from metatensor.core.operators import Family, Returns
from metatensor.core.registry import rule
from metatensor.core.strides import like
from metatensor.runtime.errors import NotSupportedError
from metatensor.values import transfers


@rule("clone", "_lazy_clone", family=Family.CLONE, out=True, axes=ELEMENTWISE, values=transfers.same)
def clone(input: Layout, *, memory_format: str | None = None) -> Layout:
    return like(input, memory_format=memory_format)


@rule("lift_fresh_copy", axes=ELEMENTWISE, values=transfers.same)
def lift_fresh_copy(input: Layout) -> Layout:
    return contiguous(input.shape, input.dtype, input.device)


@rule("_to_copy", family=Family.CONVERSION, axes=ELEMENTWISE, values=transfers.same)
def to_copy(
    input: Layout,
    *,
    dtype: DType | None = None,
    layout: str | None = None,
    device: Device | None = None,
    pin_memory: bool | None = None,
    non_blocking: bool = False,
    memory_format: str | None = None,
) -> Layout:
    require(layout in (None, "strided"), "cannot convert to the {} layout", layout, error=NotSupportedError)
    return like(input, dtype, memory_format).replace(device=device or input.device)


@rule(
    "copy_",
    family=Family.ASSIGNMENT,
    returns=Returns.SELF,
    mutates=("input",),
    ignores_first=True,
    axes=ELEMENTWISE,
    values=transfers.rearranged,
)
def copy_(input: Layout, src: Layout, non_blocking: bool = False) -> Layout:
    require_expandable(src.shape, input.shape, "the source", spares_branches=True)
    # A tensor that is copied to itself is not written to. Dispatch, which sees storages, refuses its aliases.
    if src is not input:
        require_writable(input)
    return input


@rule("_local_scalar_dense", returns=Returns.NUMBER, values=transfers.same)
def item(input: Layout) -> Layout:
    require(input.numel == 1, "only a tensor with one element is a number, and this has {}", input.numel)
    return contiguous((), input.dtype, input.device)


@rule("copy", family=Family.ASSIGNMENT, axes=ELEMENTWISE)
def copy(input: Layout, src: Layout, non_blocking: bool = False) -> Layout:
    require_expandable(src.shape, input.shape, "the source")
    return like(input)
