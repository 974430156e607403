"""Real tensors beside fake ones. The data pipeline computes for real, and the model does not."""

from __future__ import annotations

import ctypes
import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch

from ... import torch_private
from ...core.memory_annotations import INPUTS, NO_MEMORY, Label
from ...core.registry import operator
from ...core.tape import Handle, Value
from ...runtime import log
from ...runtime.errors import ArgumentError, OperatorError, UnsupportedOpError
from ...runtime.frames import variables_of
from ...symbolic import UndecidedError
from ...torch.engine.conversion import TORCH_DTYPES, layout_of
from ...torch.engine.fake_tensor import ADAPTER, FakeTensor, Interception, handle_call, wrap
from ...torch_private import OpOverload
from .contents import Bytes
from .recorder import ScriptRecorder

# The largest new tensors that are real: in the model's own work, in a module's constructor, and anywhere else.
_MOST_IN_MODEL, _MOST_IN_CONSTRUCTOR, _MOST_DATA = 1 << 12, 1 << 18, 1 << 26
# The most bytes of a real tensor that are kept as its fake's values. Branches depend on masks, tokens and labels.
_MOST_KEPT_FLOAT_BYTES, _MOST_KEPT_BYTES = 1 << 20, 64 << 20
_MODELLED_DTYPES = frozenset(TORCH_DTYPES.values())
_MOST_RETURNED = 1 << 16
_SHADOW = "_metatensor_shadow"


@dataclass(slots=True)
class _Shadow:
    """What stands for a real storage on the tape. The storage holds it, so both are freed together."""

    owner: Handle
    # Fake values were written to it, so the real bytes no longer count.
    is_stale: bool = False


@dataclass(frozen=True)
class _Signature:
    """What an overload's schema says of its arguments."""

    # The positions and names of those that it writes to.
    written: tuple[tuple[int, str], ...]
    size_position: int | None
    only_views: bool
    takes_generator: bool


@cache
def _signature_of(overload: OpOverload) -> _Signature:
    arguments = torch_private.schema_of(overload).arguments
    names = [each.name for each in arguments]
    return _Signature(
        tuple((at, each.name) for at, each in enumerate(arguments) if each.alias_info and each.alias_info.is_write),
        names.index("size") if "size" in names and not overload.is_view else None,
        overload.is_view or torch.Tag.inplace_view in overload.tags,
        "generator" in names,
    )


def _leaves(items: Any) -> Iterator[Any]:
    for item in items:
        if isinstance(item, list | tuple):
            yield from _leaves(item)
        else:
            yield item


def is_real(item: object) -> bool:
    """Whether it is a dense tensor with data."""
    is_plain = isinstance(item, torch.Tensor) and type(item).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    return is_plain and isinstance(item, torch.Tensor) and item.layout is torch.strided and not item.is_nested


def _shadow_of(real: torch.Tensor) -> _Shadow | None:
    return getattr(real.untyped_storage(), _SHADOW, None)


def _bytes_of(storage: torch.UntypedStorage) -> Bytes:
    """For a moment's use. After `Tensor.numpy`, the storage could never be resized again."""
    return np.ctypeslib.as_array((ctypes.c_uint8 * storage.nbytes()).from_address(storage.data_ptr()))


def is_stale(real: torch.Tensor) -> bool:
    """Whether fake values were written to a real tensor."""
    return (shadow := _shadow_of(real)) is not None and shadow.is_stale


class HostTensors:
    """Gives real tensors their place on the tape, so that their memory counts and fake operators can read them."""

    def __init__(self, recorder: ScriptRecorder, least_counted: int) -> None:
        """A storage under `least_counted` bytes counts only once it meets a fake tensor."""
        self._recorder, self._least_counted = recorder, least_counted

    def count(self, real: torch.Tensor) -> None:
        """Count a new tensor's memory from now on."""
        if real.untyped_storage().nbytes() >= self._least_counted:
            self._shadow(real)

    def count_as_loaded(self, real: torch.Tensor) -> None:
        """Count a tensor that is mapped from a file here, and that a real run would read into memory."""
        self._recorder.memory.labels[self._shadow(real).owner.value.storage] = Label(INPUTS, "")

    def _shadow(self, real: torch.Tensor) -> _Shadow:
        storage = real.untyped_storage()
        shadow = _shadow_of(real)
        if shadow is None or shadow.owner.value.storage.nbytes != storage.nbytes():
            is_whole = real.nbytes == storage.nbytes() and real.dtype in _MODELLED_DTYPES
            shape = list(real.shape) if is_whole else [storage.nbytes()]
            options = {"dtype": real.dtype if is_whole else torch.uint8, "device": real.device}
            blank = self._recorder.dispatch(operator("empty.memory_format"), (shape,), options, ADAPTER)
            # NumPy's memory, a mapped file and what workers share are not PyTorch's allocator's.
            self._recorder.label(blank, INPUTS if storage.resizable() else NO_MEMORY, "")
            shadow = _Shadow(blank._handle)
            setattr(storage, _SHADOW, shadow)
        return shadow

    def fake_of(self, real: torch.Tensor) -> FakeTensor:
        """A fake tensor over the same memory, with the present values if they are few enough."""
        layout, shadow = layout_of(real), self._shadow(real)
        value = Value(layout, shadow.owner.value.storage)
        # The engine's own record of contents is of no use here, and would keep every call's operands.
        value.storage.known = False
        if not shadow.is_stale and not real.is_meta:
            data, itemsize = _bytes_of(real.untyped_storage()), layout.dtype.itemsize
            most = _MOST_KEPT_FLOAT_BYTES if layout.dtype.is_inexact else _MOST_KEPT_BYTES
            start, end = int(layout.offset) * itemsize, int(layout.storage_bytes)
            if len(data) <= _MOST_KEPT_FLOAT_BYTES:
                start, end = 0, len(data)
            self._recorder.contents.note_host_data(value, data[start:end] if end - start <= most else None, start)
        return wrap(Handle(value, shadow.owner))

    def real(self, tensor: torch.Tensor) -> torch.Tensor:
        """A real tensor on the host with a fake one's values."""
        fake = tensor if isinstance(tensor, FakeTensor) else self.fake_of(tensor)
        if fake.is_meta:
            raise ArgumentError("a tensor on the meta device has no values")
        array = self._recorder.read(fake._handle.value)
        with torch_private.no_modes(), torch.device("cpu"):
            if not array.size:
                return torch.empty(array.shape, dtype=fake.dtype)
            data = np.require(array.reshape(-1), requirements=["C"] if array.nbytes > 64 << 20 else ["C", "O"])
            return torch.from_numpy(data.view(np.uint8)).view(fake.dtype).view(array.shape)

    def spoil(self, real: torch.Tensor) -> None:
        """Note that a fake operator has written to a real tensor."""
        self._shadow(real).is_stale = True


class ScriptInterception(Interception):
    """Runs an operator for real if it belongs to the data pipeline, and sends it to the recorder otherwise."""

    def __init__(self, recorder: ScriptRecorder, host: HostTensors) -> None:
        super().__init__()
        self._recorder, self._host = recorder, host
        self.is_optimizing = False

    def __torch_dispatch__(self, overload: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if not isinstance(overload, OpOverload):
            return handle_call(self, overload, types, args, kwargs)
        signature = _signature_of(overload)
        if FakeTensor not in types and self._is_for_real(overload, signature, args, kwargs):
            try:
                return self._for_real(overload, args, kwargs)
            except (RuntimeError, IndexError) as error:
                raise self._in_our_words(error, overload, types, args, kwargs) from None
        return self._for_fake(overload, types, args, kwargs)

    def _in_our_words(self, error: Exception, *call: Any) -> Exception:
        """A rule's refusal shows the operands. A script that catches PyTorch's class must still catch ours."""
        try:
            self._for_fake(*call)
        except (UnsupportedOpError, UndecidedError):
            return error
        except OperatorError as refusal:
            return refusal if isinstance(refusal, type(error)) else error
        return error

    def _for_fake(self, overload: OpOverload, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        signature = _signature_of(overload)
        if signature.takes_generator:
            # Fake operators draw nothing.
            args = tuple(None if isinstance(each, torch.Generator) else each for each in args)
            kwargs.pop("generator", None)
        targets = [args[at] if at < len(args) else kwargs.get(name) for at, name in signature.written]
        tape, start = self._recorder.tape, len(self._recorder.tape)
        result = handle_call(self, overload, types, args, kwargs)
        if result is NotImplemented:
            return result
        is_new = len(tape) > start
        if is_new and tape[-1].call.operator.indexing is not None and not self._recorder.in_backward:
            self._recorder.require_indices_in_range(tape[-1])
        if is_new and tape[-1].operator == "_to_copy" and self._is_data_on_the_host(result):
            real = self._host.real(result)
            self._host.count(real)
            return real
        for target in filter(is_real, _leaves(targets)):
            self._host.spoil(target)
        return targets[0] if len(targets) == 1 and is_real(targets[0]) and isinstance(result, FakeTensor) else result

    def _is_data_on_the_host(self, tensor: torch.Tensor) -> bool:
        """Known integers that come back from the card become real, since compiled code may read them, as a seed."""
        if not isinstance(tensor, FakeTensor) or tensor.device.type != "cpu" or self._recorder.scope is not None:
            return False
        value = tensor._handle.value
        is_small = value.dtype.is_integer and tensor.numel() <= _MOST_RETURNED
        return is_small and tensor.is_contiguous() and self._recorder.contents.is_exact(value)

    def _for_real(self, overload: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        with torch_private.no_python_dispatch():
            result = overload(*args, **kwargs)
        if not _signature_of(overload).only_views or overload is torch.ops.aten.lift_fresh.default:
            for tensor in filter(is_real, _leaves([result])):
                self._host.count(tensor)
        return result

    def _is_for_real(self, overload: OpOverload, signature: _Signature, args: Any, kwargs: dict[str, Any]) -> bool:
        if overload.namespace == "c10d" or overload.namespace in torch_private.FUNCTIONAL_COLLECTIVES:
            return False
        largest, has_gradients = 0, False
        for item in _leaves([*args, *kwargs.values()]):
            if isinstance(item, torch.device) and item.type != "cpu":
                return False
            if isinstance(item, torch.UntypedStorage):
                # A tensor is pointed at real memory, as when it is copied deeply or unpickled.
                return True
            if isinstance(item, torch.Tensor):
                if type(item).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
                    return False
                if is_real(item) and is_stale(item) and not signature.only_views:
                    return False
                largest, has_gradients = max(largest, item.numel()), has_gradients or item.requires_grad
        if signature.only_views or torch_private.in_pytorchs_fake_mode():
            return True
        position = signature.size_position
        made = math.prod(args[position]) if position is not None and position < len(args) else 0
        # A model need not be a module. Whatever autograd follows belongs to one.
        is_in_model = self._recorder.scope is not None or (has_gradients and torch.is_grad_enabled())
        if is_in_model or self.is_optimizing or torch_private.backward_task_id() >= 0:
            # A blank tensor is there for the model's values, as FSDP's gathered weights are.
            is_blank = made > 0 and overload is torch.ops.aten.empty.memory_format
            elements, limit = max(largest, made), 0 if is_blank else _MOST_IN_MODEL
        else:
            is_weight = made > _MOST_IN_CONSTRUCTOR and _is_building_a_module()
            elements, limit = made, _MOST_IN_CONSTRUCTOR if is_weight else _MOST_DATA
        if elements > limit:
            log.debug(__name__, "%s on %d elements is fake: up to %d are real here", overload, elements, limit)
        return elements <= limit


def _is_building_a_module() -> bool:
    frame: Any = sys._getframe()
    while frame is not None:
        if frame.f_code.co_name == "__init__" and isinstance(variables_of(frame).get("self"), torch.nn.Module):
            return True
        frame = frame.f_back
    return False
