"""The methods of tensors that do not reach dispatch, as a script needs them: with values, and able to move."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch.nn.parameter import UninitializedTensorMixin, is_lazy  # type: ignore[attr-defined]

from ... import torch_private
from ...executors.arrays import numpy_dtype
from ...runtime.errors import ArgumentError, ArgumentTypeError
from ...runtime.patching import replace
from ...torch.engine.fake_tensor import FakeTensor
from .arrays import blank_array, is_to_be_blank
from .blank import blank_tensor
from .host import HostTensors, is_real, is_stale
from .recorder import ScriptRecorder

# A fake tensor with no more elements than this keeps its values when it is pickled.
_MOST_PICKLED = 1 << 12
_LAZY_DEVICE = "_metatensor_device"
_Method = Callable[..., Any]
# Gives the device that a fake tensor is unpickled on, from the one that it was saved on.
device_of_unpickled: ContextVar[Callable[[str], Any]] = ContextVar("device_of_unpickled", default=str)


def _unpickled(data: torch.Tensor | tuple[int, ...], dtype: torch.dtype, device: str, is_parameter: bool) -> Any:
    device = device_of_unpickled.get()(device)
    tensor = data.to(device) if isinstance(data, torch.Tensor) else blank_tensor(data, dtype, device)
    return torch.nn.Parameter(tensor, tensor.is_floating_point()) if is_parameter else tensor


class TensorMethods:
    """Replaces them on fake and on real tensors."""

    def __init__(self, recorder: ScriptRecorder, host: HostTensors) -> None:
        self._recorder, self._host = recorder, host

    def install(self) -> None:
        for owner in FakeTensor, torch.Tensor:
            replace(owner, "tolist", self._with_values)
            replace(owner, "__repr__", self._text)
            replace(owner, "pin_memory", _pinned)
        replace(FakeTensor, "numpy", self._numpy)
        replace(FakeTensor, "__format__", self._formatted)
        replace(FakeTensor, "__reduce_ex__", self._pickled)
        replace(FakeTensor, "share_memory_", lambda original, tensor: tensor)
        replace(FakeTensor, "is_shared", lambda original, tensor: tensor.is_cuda)
        replace(FakeTensor, "storage", lambda original, tensor: _TypedStorage(tensor))
        if torch_private.RELEASE < (2, 7):
            # Its checks look like any branch, so made-up probabilities would fail them.
            torch.distributions.Distribution.set_default_validate_args(False)
        replace(FakeTensor, "set_", _set)
        replace(torch.Tensor, "numpy", self._with_values)
        replace(torch.Tensor, "is_pinned", lambda original, tensor, *_: getattr(tensor, "was_pinned", False))
        replace(torch.Tensor, "__deepcopy__", self._deep_copy)
        replace(torch.Tensor, "to", _real_to)
        replace(torch.Tensor, "type", _real_type)
        replace(torch.Tensor, "cuda", lambda original, *args, **kwargs: FakeTensor.cuda(*args, **kwargs))
        replace(UninitializedTensorMixin, "materialize", _materialize)
        UninitializedTensorMixin.device = property(_lazy_device)
        replace(*torch_private.PACK_SEQUENCE, self._pack)
        torch.Tensor.data = property(torch.Tensor.data.__get__, self._set_data)  # type: ignore[attr-defined,assignment]
        torch.serialization.add_safe_globals([_unpickled])
        # In a worker, PyTorch's own would stack into shared memory.
        torch_private.collate_functions()[FakeTensor] = lambda batch, **_: torch.stack(batch)

    def _lacks_data(self, tensor: torch.Tensor) -> bool:
        return isinstance(tensor, FakeTensor) or (is_real(tensor) and is_stale(tensor))

    def _with_values(self, original: _Method, tensor: torch.Tensor, /, **options: Any) -> Any:
        if not self._lacks_data(tensor):
            return original(tensor, **options)
        with torch_private.no_modes():
            return getattr(self._host.real(tensor), original.__name__)(**options)

    def _numpy(self, original: _Method, tensor: FakeTensor, *, force: bool = False) -> Any:
        if tensor.is_cuda and not force:
            raise ArgumentTypeError(f"a tensor on {tensor.device} must be moved to the CPU to become a NumPy array")
        if tensor.requires_grad and torch.is_grad_enabled() and not force:
            raise ArgumentError("a tensor that requires gradients must be detached to become a NumPy array")
        # The array would share the tensor's memory, so it keeps that alive.
        on_host, shape, dtype = tensor.detach().cpu(), tuple(tensor.shape), numpy_dtype(tensor._handle.value.dtype)
        if is_to_be_blank(shape, dtype):
            return blank_array(shape, dtype, on_host)
        array = self._with_values(original, tensor)
        weakref.finalize(array, lambda kept: None, on_host)
        return array

    def _text(self, original: _Method, tensor: torch.Tensor, **options: Any) -> str:
        if not self._lacks_data(tensor) or tensor.is_meta or (isinstance(tensor, FakeTensor) and tensor.numel() > 1000):
            with torch_private.no_modes():
                return str(original(tensor, **options))
        text = repr(self._host.real(tensor))
        return f"{text[:-1]}, device='{tensor.device}')" if tensor.is_cuda else text

    def _formatted(self, original: _Method, tensor: FakeTensor, spec: str) -> str:
        if tensor.ndim == 0 and not tensor.is_meta:
            return format(tensor.item(), spec)
        return object.__format__(tensor, spec)

    def _pickled(self, original: _Method, tensor: FakeTensor, protocol: int) -> tuple[Any, ...]:
        keeps_values = tensor.numel() <= _MOST_PICKLED and not tensor.is_meta
        if tensor.is_cuda and not keeps_values:
            # PyTorch writes one storage at a time, from a copy on the host.
            blank_tensor((tensor.untyped_storage().nbytes(),), torch.uint8, "cpu")
        data = self._host.real(tensor) if keeps_values else tuple(tensor.shape)
        return _unpickled, (data, tensor.dtype, str(tensor.device), isinstance(tensor, torch.nn.Parameter))

    def _deep_copy(self, original: _Method, tensor: torch.Tensor, memo: dict[int, Any]) -> Any:
        if not self._lacks_data(tensor):
            return original(tensor, memo)
        return copy.deepcopy(self._host.fake_of(tensor).requires_grad_(tensor.requires_grad), memo)

    def _set_data(self, tensor: torch.Tensor, other: torch.Tensor) -> None:
        """A real tensor that is given fake data, as in `buffer.data = buffer.data.cuda()`, becomes a fake one."""
        if is_real(tensor) and isinstance(other, FakeTensor):
            replacement: Any = other.detach().requires_grad_(tensor.requires_grad)
            if isinstance(tensor, torch.nn.Parameter):
                replacement = torch.nn.Parameter(replacement, tensor.requires_grad)
            attributes = vars(tensor) | vars(replacement)
            torch_private.swap_contents(tensor, replacement)
            tensor.__class__, tensor.__dict__ = FakeTensor, attributes
        else:
            torch_private.base_set_data(tensor, other)

    def _pack(self, original: _Method, input: torch.Tensor, lengths: torch.Tensor, batch_first: bool) -> Any:
        """The patch of a trace expects fake lengths."""
        self._recorder.memory.assume("Packed sequences count as if they were padded. A real run needs less.")
        return original(input, self._host.fake_of(lengths) if is_real(lengths) else lengths, batch_first)


def _set(original: _Method, tensor: FakeTensor, /, *args: Any, **kwargs: Any) -> Any:
    """A lazy loader describes each of a checkpoint's tensors by one over an empty storage of the meta device."""
    if len(args) == 4 and isinstance(args[0], torch.UntypedStorage) and args[0].device.type == "meta":
        _, offset, sizes, strides = args
        extent = offset + 1 + sum(max(size - 1, 0) * stride for size, stride in zip(sizes, strides))
        args = (blank_tensor((extent,), tensor.dtype, "meta").as_strided(sizes, strides, offset),)
    return original(tensor, *args, **kwargs)


def _pinned(original: _Method, tensor: torch.Tensor, device: object = None) -> torch.Tensor:
    if not torch.cuda.is_available() or tensor.is_cuda:
        raise ArgumentError("only a tensor on the host of a machine with a GPU can be pinned")
    return tensor if tensor.is_pinned() else marked_as_pinned(tensor.clone())


def marked_as_pinned(tensor: torch.Tensor) -> torch.Tensor:
    vars(tensor)["was_pinned"] = True
    return tensor


class _TypedStorage:
    """What `Tensor.storage` gives, which counts in elements."""

    def __init__(self, tensor: FakeTensor) -> None:
        self._bytes, self.dtype = tensor.untyped_storage(), tensor.dtype

    def size(self) -> int:
        return int(self._bytes.nbytes()) // self.dtype.itemsize

    def element_size(self) -> int:
        return self.dtype.itemsize

    def __getattr__(self, name: str) -> Any:
        return getattr(self._bytes, name)


def _real_to(original: _Method, tensor: torch.Tensor, /, *args: Any, **kwargs: Any) -> torch.Tensor:
    if not is_lazy(tensor):
        return FakeTensor.to(tensor, *args, **kwargs)  # type: ignore[arg-type]
    # A lazy module's weight has nothing to move yet, so it only remembers where it belongs.
    moved = torch.empty(0, dtype=tensor.dtype, device=tensor.device).to(*args, **kwargs)
    vars(tensor)[_LAZY_DEVICE], tensor.data = moved.device, torch.empty(0, dtype=moved.dtype, device="cpu")
    return tensor


def _lazy_device(lazy: torch.Tensor) -> torch.device:
    return vars(lazy).get(_LAZY_DEVICE) or torch_private.base_device(lazy)


def _materialize(original: _Method, lazy: Any, shape: tuple[int, ...], device: Any = None, dtype: Any = None) -> None:
    blank = blank_tensor(shape, dtype or lazy.dtype, device or lazy.device)
    lazy.__class__ = lazy.cls_to_become
    lazy.data = blank


def _real_type(original: _Method, tensor: torch.Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
    name = dtype if isinstance(dtype, str) else f"{getattr(dtype, '__module__', '')}.{getattr(dtype, '__name__', '')}"
    if name.startswith("torch.cuda."):
        return tensor.to("cuda", getattr(torch, name.rpartition(".")[2]).dtype)
    return original(tensor, dtype, *args, **kwargs)
