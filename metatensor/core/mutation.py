"""The parts of in-place and `out=` calls that depend on storages, which rules do not see."""

from __future__ import annotations

from collections.abc import Sequence

from ..runtime.errors import ArgumentError, ShapeError
from ..symbolic import Truth, UndecidedError, all_of, any_of, negate
from .checks import branch, known, require
from .forms import require_writable
from .layout import Layout
from .operators import Family, Returns
from .strides import is_dense
from .tape import Call, Handle, OwningHandle, Storage, Value


def check_overlap(call: Call, inputs: Sequence[Value]) -> None:
    """Refuse to write to a tensor that partly overlaps an input. Like eager, look at dense tensors only."""
    if not call.targets:
        return
    operator = call.operator
    kept_apart: list[Value] = []
    if operator.needs_separate_target:
        kept_apart = [value for index, value in enumerate(inputs) if index not in call.targets]
        if operator.out_may_be_first and operator.returns is Returns.OUT:
            del kept_apart[0]
    for target in [inputs[index] for index in call.targets]:
        for other in kept_apart:
            is_same = other.storage is target.storage and other.layout is target.layout
            require(not is_same, "an input is the tensor that is written to; clone it first", error=ArgumentError)
        if operator.family is Family.ASSIGNMENT and any(value.storage is not target.storage for value in inputs):
            require_writable(target.layout)
        if operator.name == "fill_.Tensor" and len({value.device for value in inputs}) == 1:
            # Eager does it by a copy.
            require_writable(target.layout)
        for other in inputs:
            if other.storage is target.storage and other.layout is not target.layout:
                reason = "an input partly overlaps the tensor that is written to; clone it first"
                require(passes_overlap_test(target.layout, other.layout), reason, error=ArgumentError)
            if other is not target and other.storage is target.storage:
                _require_known_strides(target.layout)


def _require_known_strides(target: Layout) -> None:
    """Expanding an axis to a size of 1 leaves its stride, and eager's test of overlap then compares that stride."""
    for size, stride in zip(target.shape, target.strides):
        if not isinstance(size, int) and known(stride == 0) and branch(size == 1, prefer=False):
            raise UndecidedError(f"whether eager takes this write for an overlap is not modelled where {size} is 1")


def passes_overlap_test(target: Layout, other: Layout) -> Truth:
    """The condition under which eager lets a call write to `target` and read `other`, in the same storage."""
    if not (is_dense(target) and is_dense(other)):
        return True
    start, other_start = target.offset * target.dtype.itemsize, other.offset * other.dtype.itemsize
    end, other_end = start + target.nbytes, other_start + other.nbytes
    same_order = target.ndim == other.ndim and all_of(a == b for a, b in zip(target.strides, other.strides))
    identical = all_of([start == other_start, end == other_end, same_order])
    crossing = all_of([start < other_end, other_start < end, end > start, other_end > other_start])
    return any_of([identical, negate(crossing)])


def returned_handles(call: Call, handles: Sequence[Handle]) -> list[Handle]:
    """The handles of the arguments that a call returns, after any change of layout or storage."""
    returned = []
    for index, layout in zip(call.targets, call.layouts):
        handle = handles[-1] if call.operator.returns is Returns.REBOUND else handles[index]
        old, storage = handle.value.layout, handle.value.storage
        if layout is old or (call.operator.base and call.operator.returns is Returns.SELF):
            returned.append(handle)
        elif (
            call.operator.unchecked_layout
            or known(layout.storage_bytes <= old.storage_bytes)
            or (not call.binds and layout.storage_bytes <= storage.nbytes)
        ):
            returned.append(Handle(Value(layout, storage), handle.owner or handle))
        else:
            # Growing moves the tensor to a new storage, which starts with the old one's bytes.
            returned.append(OwningHandle(Value(layout, Storage(layout.storage_bytes, storage.tape)), None))
    return returned


def check_inside_storage(call: Call, inputs: Sequence[Value]) -> None:
    """Refuse a layout of the caller's choice, as `as_strided` takes, that reaches past the end of its storage."""
    source = inputs[-1] if call.operator.returns is Returns.REBOUND else inputs[0]
    storage = source.storage
    is_copy_form = call.operator.returns is Returns.NEW and call.computed is not None
    views = [call.computed] if is_copy_form else call.layouts
    for layout in views:
        needed = layout.storage_bytes
        reason = "the view reaches {} bytes into a storage of {}"
        require(needed <= storage.nbytes, reason, needed, storage.nbytes, error=ShapeError)
