"""Real tensors on the tape, and conversions between real and fake ones."""

from __future__ import annotations

import ctypes
from dataclasses import dataclass

import numpy as np
import torch

from ... import torch_private
from ...core.memory_annotations import INPUTS, NO_MEMORY, Label
from ...core.registry import operator
from ...core.tape import Handle, Value
from ...runtime.errors import ArgumentError
from ...torch.engine.conversion import TORCH_DTYPES, layout_of
from ...torch.engine.fake_tensor import ADAPTER, FakeTensor, wrap
from .contents import Bytes
from .recorder import ScriptRecorder

# The most bytes of a real tensor that are kept as its fake's values. Branches depend on masks, tokens and labels.
_MOST_KEPT_FLOAT_BYTES, _MOST_KEPT_BYTES = 1 << 20, 64 << 20
_MODELLED_DTYPES = frozenset(TORCH_DTYPES.values())
_TAPE_STORAGE = "_metatensor_tape_storage"


@dataclass(slots=True)
class _TapeStorage:
    """What stands for a real storage on the tape. The storage holds it, so both are freed together."""

    owner: Handle
    # Fake values were written to it, so the real bytes no longer count.
    is_stale: bool = False


def is_real(item: object) -> bool:
    """Whether it is a dense tensor with data."""
    is_plain = isinstance(item, torch.Tensor) and type(item).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    return is_plain and isinstance(item, torch.Tensor) and item.layout is torch.strided and not item.is_nested


def _tape_storage_of(real: torch.Tensor) -> _TapeStorage | None:
    return getattr(real.untyped_storage(), _TAPE_STORAGE, None)


def _bytes_of(storage: torch.UntypedStorage) -> Bytes:
    """A short-lived view of a storage's bytes. Unlike `Tensor.numpy`, it leaves the storage resizable."""
    return np.ctypeslib.as_array((ctypes.c_uint8 * storage.nbytes()).from_address(storage.data_ptr()))


def is_stale(real: torch.Tensor) -> bool:
    """Whether fake values were written to a real tensor."""
    return (taped := _tape_storage_of(real)) is not None and taped.is_stale


class HostTensors:
    """Gives real tensors their place on the tape, so that their memory counts and fake operators can read them."""

    def __init__(self, recorder: ScriptRecorder, least_counted: int) -> None:
        """A storage under `least_counted` bytes counts only once it meets a fake tensor."""
        self._recorder, self._least_counted = recorder, least_counted

    def count(self, real: torch.Tensor) -> None:
        """Count a new tensor's memory from now on."""
        if real.untyped_storage().nbytes() >= self._least_counted:
            self._on_tape(real)

    def count_as_loaded(self, real: torch.Tensor) -> None:
        """Count a tensor that is mapped from a file here, and that a real run would read into memory."""
        self._recorder.memory.labels[self._on_tape(real).owner.value.storage] = Label(INPUTS, "")

    def _on_tape(self, real: torch.Tensor) -> _TapeStorage:
        storage = real.untyped_storage()
        taped = _tape_storage_of(real)
        if taped is None or taped.owner.value.storage.nbytes != storage.nbytes():
            is_whole = real.nbytes == storage.nbytes() and real.dtype in _MODELLED_DTYPES
            shape = list(real.shape) if is_whole else [storage.nbytes()]
            options = {"dtype": real.dtype if is_whole else torch.uint8, "device": real.device}
            blank = self._recorder.dispatch(operator("empty.memory_format"), (shape,), options, ADAPTER)
            # NumPy's memory, a mapped file and what workers share are not PyTorch's allocator's.
            self._recorder.label(blank, INPUTS if storage.resizable() else NO_MEMORY, "")
            taped = _TapeStorage(blank._handle)
            setattr(storage, _TAPE_STORAGE, taped)
        return taped

    def fake_of(self, real: torch.Tensor) -> FakeTensor:
        """A fake tensor over the same memory, with the present values if they are few enough."""
        layout, taped = layout_of(real), self._on_tape(real)
        value = Value(layout, taped.owner.value.storage)
        # The engine's own record of contents is of no use here, and would keep every call's operands.
        value.storage.known = False
        if not taped.is_stale and not real.is_meta:
            data, itemsize = _bytes_of(real.untyped_storage()), layout.dtype.itemsize
            most = _MOST_KEPT_FLOAT_BYTES if layout.dtype.is_inexact else _MOST_KEPT_BYTES
            start, end = int(layout.offset) * itemsize, int(layout.storage_bytes)
            if len(data) <= _MOST_KEPT_FLOAT_BYTES:
                start, end = 0, len(data)
            self._recorder.contents.note_host_data(value, data[start:end] if end - start <= most else None, start)
            is_batch = real.dtype is torch.float32 and real.nbytes == len(data) and not real.requires_grad
            if is_batch and most < len(data) <= _MOST_KEPT_BYTES:
                with torch_private.no_modes():
                    self._recorder.contents.note_extremes(value, *map(float, real.aminmax()))
        return wrap(Handle(value, taped.owner))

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

    def mark_stale(self, real: torch.Tensor) -> None:
        """Note that a fake operator has written to a real tensor."""
        self._on_tape(real).is_stale = True
