"""The `torch.Tensor` subclass that models see, and how one is made from a handle or a real tensor.

PyTorch's own `FakeTensorMode` is not used: it costs several times as much for each operator, and cannot run a backward
pass or autocast for a GPU that is not there. Libraries such as transformers also skip their checks of values when they
meet its tensors. With ours they take the path that eager code takes, which is the one whose memory we want.
"""

from __future__ import annotations

import copy
import operator
import sys
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, ClassVar, NoReturn, cast

import torch

from ... import torch_private
from ...core import strides
from ...core.layout import Layout
from ...core.tape import Handle, Storage, TracedTensor, Value, has_handle
from ...executors.folding import CONSTANT_FOLDER
from ...hardware.refusals import require_cuda_kernel
from ...runtime.errors import ArgumentError, ArgumentTypeError
from ...runtime.locations import Origin, origin_of_frame
from ...symbolic import Term, UndecidedError
from ...torch_private import OpOverload, WrapperArguments, base_device, base_to, make_wrapper
from ...tracing.adapter import TensorAdapter
from ...tracing.dispatch import OUTSIDE, current
from ...values import on_demand
from . import escaped_tensors
from .conversion import TORCH_DTYPES, StorageSource, device_of, dtype_of, layout_of
from .indexing import copies_window, is_basic, without_pins
from .modelled_device import carrier_of
from .shared_memory import SharedMemory, lend
from .storages import FakeStorage, address_of
from .symbolic_wrappers import SymbolicWrappers
from .symbols import SYMBOLIC_TYPES, to_torch
from .trace_state import trace_state

DeviceLike = torch.device | str | int
# Larger tensors from outside are mostly mapped checkpoints, which would take long to read through.
_MOST_WATCHED_BYTES = 1 << 20


class FakeTensor(torch.Tensor):
    """A tensor with a layout and no data. Autograd treats it as any other.

    The methods below are those that do not reach dispatch, or that would show the carrier of a modelled GPU.
    """

    _handle: Handle
    # `interception.handle_call`. That module needs this class, and so sets it.
    _handle_call: ClassVar[Callable[..., Any]]

    __torch_function__ = torch_private.no_torch_function

    def __new__(cls, data: torch.Tensor, requires_grad: bool = True, **_: object) -> Any:
        """Make a parameter, since libraries copy one as `type(parameter)(data, ...)`. `wrap` makes other fakes."""
        return torch.nn.Parameter(data, requires_grad)

    def __init__(self, *_: object, **__: object) -> None:
        pass

    @classmethod
    def __torch_dispatch__(cls, overload: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if current() is OUTSIDE and escaped_tensors.all_escaped((args, kwargs)):
            args, kwargs = escaped_tensors.with_real_tensors((args, kwargs or {}))
            return overload(*args, **kwargs)
        return cls._handle_call(None, overload, types, args, kwargs)

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        suffix = ", requires_grad=True" if self.requires_grad else ""
        return f"FakeTensor({self._handle.value.layout}{suffix})"

    def __format__(self, spec: str) -> str:
        return repr(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> FakeTensor:
        if not self.is_leaf:
            raise RuntimeError("only a leaf of the autograd graph can be deep-copied")
        with torch.no_grad():
            duplicate: FakeTensor = self.clone().requires_grad_(self.requires_grad)  # type: ignore[assignment]
        memo[id(self)] = duplicate
        duplicate.grad = copy.deepcopy(self.grad, memo)
        vars(duplicate).update(
            copy.deepcopy({name: item for name, item in vars(self).items() if name != "_handle"}, memo)
        )
        _note_if_parameter(duplicate)
        return duplicate

    @property
    def data(self) -> torch.Tensor:
        return super().data

    @data.setter
    def data(self, other: torch.Tensor) -> None:
        if not isinstance(other, torch.Tensor):
            raise ArgumentTypeError(f"a tensor's data must be a tensor, not a {type(other).__name__}")
        # `Module.to` swaps a parameter's contents this way, past dispatch.
        replacement = other if isinstance(other, FakeTensor) else constant(other)
        if base_device(self) == base_device(replacement):
            torch_private.base_set_data(self, replacement)
        else:
            duplicate = wrap(replacement._handle).requires_grad_(self.requires_grad)
            # `Module.to` expects to find the gradient again, and C++ takes none that is on another device.
            duplicate.grad = None if self.grad is None else self.grad.to(duplicate)
            torch_private.swap_contents(self, duplicate)
        self._handle = replacement._handle
        _note_if_parameter(self)

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return _torch_device(self._handle.value.layout.device)

    @property
    def is_cuda(self) -> bool:  # type: ignore[override]
        return self._handle.value.layout.device.startswith("cuda")

    @property
    def is_meta(self) -> bool:  # type: ignore[override]
        return self._handle.value.layout.device == "meta"

    def is_contiguous(self, memory_format: torch.memory_format = torch.contiguous_format) -> bool:
        """Answer exactly for a model, which may branch on it. PyTorch's own code only chooses whether to copy."""
        layout = self._handle.value.layout
        if not layout.symbols or origin_of_frame(sys._getframe(1)) in (Origin.FRAMEWORK, Origin.TRACER):
            return super().is_contiguous(memory_format=memory_format)
        return strides.is_contiguous_exactly(layout, str(memory_format).removeprefix("torch."))

    def contiguous(self, memory_format: torch.memory_format = torch.contiguous_format) -> torch.Tensor:
        if (result := super().contiguous(memory_format=memory_format)) is self:
            current().note_contiguous(self._handle)
        return result

    def get_device(self) -> int:
        return self.device.index if self.is_cuda else -1

    def to(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        if args and isinstance(args[0], DeviceLike):
            args = _carrier_for(args[0]), *args[1:]
        elif kwargs.get("device") is not None:
            kwargs["device"] = _carrier_for(kwargs["device"])
        return base_to(self, *args, **kwargs)

    def cuda(
        self,
        device: DeviceLike | None = None,
        non_blocking: bool = False,
        memory_format: torch.memory_format = torch.preserve_format,
    ) -> torch.Tensor:
        return self.to("cuda" if device is None else device, memory_format=memory_format)

    def new_tensor(self, data: Any, *, dtype: Any = None, device: Any = None, **options: Any) -> torch.Tensor:  # type: ignore[override]
        target = self.device if device is None else _device_named(device)
        return torch.tensor(data, dtype=dtype or self.dtype, device=target, **options)

    def new(self, *args: Any, **kwargs: Any) -> torch.Tensor:  # type: ignore[override]
        """Make a tensor on this device. PyTorch's method would lose the index of the device, by which we know a GPU."""
        if args and all(isinstance(size, int | torch.SymInt) for size in args):
            return self.new_empty(args)
        if len(args) == 1 and isinstance(args[0], torch.Size | list):
            return self.new_tensor(args[0]) if isinstance(args[0], list) else self.new_empty(args[0])
        return super().new(*args, **kwargs) if args or kwargs else self.new_empty(0)

    def type(self, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
        if dtype is None:
            return super().type().replace(".meta.", ".cuda." if self.is_cuda else ".meta.")
        name = (
            dtype if isinstance(dtype, str) else f"{getattr(dtype, '__module__', '')}.{getattr(dtype, '__name__', '')}"
        )
        if name.startswith("torch.cuda."):
            return self.to(self.device if self.is_cuda else "cuda", getattr(torch, name.rpartition(".")[2]).dtype)
        return super().type(dtype, *args, **kwargs)

    def pin_memory(self, device: Any = None) -> torch.Tensor:
        pinned: torch.Tensor = torch_private.pin_memory(self)
        return pinned

    def untyped_storage(self) -> Any:
        return FakeStorage(self, self._handle.value.storage, ADAPTER)

    def set_(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        if args and isinstance(args[0], FakeStorage):
            args = args[0].as_tensor(self.dtype), *args[1:]
        return super().set_(*args, **kwargs)

    def transpose_(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        return self._relaid("transpose", *args, **kwargs)

    def t_(self) -> torch.Tensor:
        return self._relaid("t")

    def squeeze_(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        return self._relaid("squeeze", *args, **kwargs)

    def unsqueeze_(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        return self._relaid("unsqueeze", *args, **kwargs)

    def _relaid(self, name: str, *args: Any, **kwargs: Any) -> torch.Tensor:
        """Change the layout in place, by swapping in a view where gradients are recorded.

        Autograd replays the calls that made a subclass's view, and misses changes of it or its base in place.
        """
        if not torch.is_grad_enabled() or self.grad_fn is None:
            changed: torch.Tensor = getattr(super(), f"{name}_")(*args, **kwargs)
            return changed
        view = getattr(self, name)(*args, **kwargs)
        torch_private.swap_contents(self, view)
        self._handle, view._handle = view._handle, self._handle
        torch.autograd.graph.increment_version(self)
        return self

    def __bool__(self) -> bool:
        """Test for zero. PyTorch would ask for the number's plain value."""
        layout = self._handle.value.layout
        is_number = layout.dtype.is_integer or layout.dtype.is_floating_point
        return bool(self.item() != 0) if is_number and (layout.numel == 1) is True else super().__bool__()

    def __getitem__(self, index: Any) -> torch.Tensor:
        if is_basic(index):
            return _get_item(self, index)
        return _get_item(*without_pins(self, _as_tensors(index)))

    def __setitem__(self, index: Any, value: Any) -> None:
        tensor, rest = without_pins(self, _as_tensors(index))
        if copies_window(tensor, rest, value):
            _get_item(tensor, rest).copy_(value)
        else:
            _set_item(tensor, rest, value)

    def tolist(self) -> Any:
        known = on_demand.constant_array(self._handle.value, current().decider, CONSTANT_FOLDER)
        if known is not None:
            return known.tolist()
        return [row.tolist() for row in self.detach().unbind()] if self.ndim else self.item()

    def numpy(self, *, force: bool = False) -> Any:
        if self.is_cuda and not force:
            raise ArgumentTypeError(f"{self!r} must be moved to the CPU before it can be a NumPy array")
        known = on_demand.constant_array(self._handle.value, current().decider, CONSTANT_FOLDER)
        if known is None:
            return (self.detach() if force else self)._as_look_alike()  # type: ignore[attr-defined]
        recorder = current()
        if recorder.tape is None or self.is_cuda:
            return known.copy()
        array, shared = lend(known, recorder.own(self._handle).value.storage, recorder.place())
        trace_state(recorder).shared.append(shared)
        return array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        array = self.numpy()
        if has_handle(array):
            raise UndecidedError(f"the model asks for the data of {self!r} as a NumPy array, and it has none")
        return array if dtype is None else array.astype(dtype, copy=False)

    def apply_(self, *_: Any, **__: Any) -> NoReturn:
        """Refuse, where PyTorch's method would read memory that is not there, and crash."""
        raise UndecidedError("apply_ and map_ call a function for each element, and a trace has no elements")

    map_ = map2_ = apply_

    def _as_look_alike(self) -> object:
        """Make the NumPy front end's array over the same storage, which shares writes and lifetimes as in eager."""
        from ...numpy.array import Array
        from ...tensor import adapter

        if self.requires_grad and torch.is_grad_enabled():
            raise ArgumentError(f"{self!r} must be detached before it can be a NumPy array")
        return Array(adapter.wrap(self.cpu()._handle))  # type: ignore[attr-defined]

    def data_ptr(self) -> int:
        """Not an address, but equal where the addresses would be. Libraries find tied weights by it."""
        value = self._handle.value
        return address_of(value.storage) + hash(value.layout.offset) * value.layout.dtype.itemsize


_get_item, _set_item = torch.Tensor.__getitem__, torch.Tensor.__setitem__


def _as_tensors(index: Any) -> Any:
    """Turn what `numpy()` gave into a tensor in an index, where PyTorch would take it for a list."""
    if type(index) is tuple:
        return tuple([_as_tensors(part) for part in index])
    if isinstance(index, int | slice | torch.Tensor) or not has_handle(index):
        return index
    return wrap(index._handle)


def _note_if_parameter(tensor: FakeTensor) -> None:
    if isinstance(tensor, torch.nn.Parameter) and (observer := trace_state().observer) is not None:
        observer.on_parameter(tensor)


@lru_cache(256)
def _torch_device(device: str) -> torch.device:
    return torch.device(device)


def _device_named(device: DeviceLike) -> torch.device:
    return torch.device("cuda", device) if isinstance(device, int) else torch.device(device)


def _carrier_for(device: DeviceLike) -> torch.device:
    return carrier_of(device_of(_device_named(device)))


def wrap(handle: Handle) -> FakeTensor:
    """Make a fake tensor for a handle."""
    layout = handle.value.layout
    tensor: FakeTensor = (layout.memo or _wrapper_maker(layout))()
    tensor._handle = handle
    if layout.conj or layout.neg:
        torch_private.set_conj(tensor, layout.conj)
        torch_private.set_neg(tensor, layout.neg)
    return tensor


def _wrapper_arguments(layout: Layout) -> WrapperArguments:
    return WrapperArguments(
        FakeTensor,
        size=tuple(map(to_torch, layout.shape)),
        strides=tuple(map(to_torch, layout.strides)),
        storage_offset=to_torch(layout.offset),
        dtype=TORCH_DTYPES[layout.dtype],
        device=carrier_of(layout.device),
        # Asked about symbolic strides, C++ would call back a hundred times and branch on sizes of 1.
        dispatch_sizes_strides_policy="strides" if layout.symbols else None,
        # Left to itself, PyTorch works the storage's size out at several times the cost of the rest.
        storage_size=to_torch(layout.storage_bytes),
    )


def _wrapper_maker(layout: Layout) -> Callable[[], FakeTensor]:
    """Keep on a layout the function that makes its wrappers, and return it."""
    arguments = _wrapper_arguments(layout)
    maker = layout.memo = SymbolicWrappers(arguments).make if layout.symbols else partial(make_wrapper, *arguments)
    return maker


def real_handle(real: torch.Tensor, is_literal: bool = False) -> Handle:
    """Make a handle from outside any trace, over a storage that has the real tensor's bytes."""
    layout, storage, recorder = layout_of(real), real.untyped_storage(), current()
    seen, identity = trace_state(recorder).real_storages, torch_private.storage_id(storage)
    owner = seen.get(identity)
    if owner is None or is_literal:
        source = None if real.is_meta else StorageSource(real, is_literal)
        owner = Handle(Value(layout, Storage(storage.nbytes(), None, source)), None)
        if recorder.tape is not None and source is not None:
            seen[identity] = owner
    return Handle(Value(layout, owner.value.storage), owner)


def constant(real: torch.Tensor) -> FakeTensor:
    """Make the fake tensor for a real one that an operator met."""
    state = trace_state()
    if state.fake_of is not None:
        return cast(FakeTensor, state.fake_of(real))
    met_before = len(state.real_storages)
    if state.observer is not None:
        state.observer.on_real_tensor(real)
    made = wrap(real_handle(real))
    is_new = len(state.real_storages) > met_before
    if is_new and real.untyped_storage().nbytes() <= _MOST_WATCHED_BYTES and (shared := watch_if_borrowed(real, made)):
        # A tensor from before the trace may be written to, as weights are. Its array may not.
        shared.end = shared.start
    return made


class TorchAdapter(TensorAdapter):
    """Tells dispatch about fake tensors, and about PyTorch's types of other arguments."""

    def __init__(self) -> None:
        self.tensor_type = FakeTensor
        self.wrap = wrap
        self.folder = CONSTANT_FOLDER
        self.converters = {
            # A `SymInt` cannot be hashed, so a call's cache key holds the term inside it.
            **dict.fromkeys(SYMBOLIC_TYPES, operator.attrgetter("node.term")),
            torch.dtype: dtype_of,
            torch.device: device_of,
            torch.layout: lambda layout: str(layout).removeprefix("torch."),
            torch.memory_format: lambda order: str(order).removeprefix("torch."),
            # Calls around a draw give the run's generator this one's state.
            torch.Generator: lambda _: None,
            # All streams are one to a trace.
            torch.Stream: lambda _: None,
        }

    def lift(self, value: object) -> Any:
        if isinstance(value, FakeTensor | Term):
            return value
        if isinstance(value, torch.Tensor):
            return constant(value)
        if isinstance(value, SYMBOLIC_TYPES):
            return value.node.term
        if isinstance(value, list | tuple):
            return list(value)
        raise ArgumentTypeError(f"an argument of type {type(value).__name__} cannot be traced")

    def is_deterministic(self) -> bool:
        is_on = torch.are_deterministic_algorithms_enabled()
        return is_on and not torch.is_deterministic_algorithms_warn_only_enabled()

    require_kernel = staticmethod(require_cuda_kernel)

    def rebind(self, tensor: TracedTensor, handle: Handle) -> None:
        assert isinstance(tensor, FakeTensor)
        tensor._handle = handle
        _update_wrapper(tensor, handle.value.layout)

    def number(self, term: object) -> Any:
        return to_torch(term)


def _update_wrapper(tensor: FakeTensor, layout: Layout) -> None:
    """Bring what PyTorch's C++ knows of a wrapper in line with its new layout, as after `transpose_` or `resize_`."""
    new = _wrapper_arguments(layout)
    with torch_private.no_python_dispatch(), torch_private.below_autograd(), torch_private.keys_preserved():
        # The meta kernel touches no data, but it does need a storage that is large enough.
        torch_private.set_key_included(torch_private.META_KEY, True)
        donor = WrapperArguments(
            FakeTensor,
            size=(0,),
            strides=(1,),
            dtype=tensor.dtype,
            device=base_device(tensor),
            storage_size=new.storage_size,
        )
        storage = torch_private.base_storage(make_wrapper(*donor))
        torch.ops.aten.set_.source_Storage_storage_offset(tensor, storage, new.storage_offset, new.size, new.strides)


ADAPTER = TorchAdapter()


def watch_if_borrowed(real: torch.Tensor, fake: FakeTensor) -> SharedMemory | None:
    """Watch for writes to a real tensor that shares a NumPy array's memory.

    A storage cannot be resized if its memory is another's, as after `from_numpy`.
    """
    recorder = current()
    if recorder.tape is None or real.is_meta or real.untyped_storage().resizable():
        return None
    storage = recorder.own(fake._handle).value.storage
    shared = SharedMemory(StorageSource(real).read(), storage, recorder.place(), start=len(recorder.tape))
    trace_state(recorder).shared.append(shared)
    return shared
