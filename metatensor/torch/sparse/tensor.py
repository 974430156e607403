"""The sparse tensor that models see, and the table of its operators."""

from __future__ import annotations

import copy
from collections.abc import Callable
from contextlib import nullcontext
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor

from ... import torch_private
from ...core.memory_annotations import TEMPORARIES
from ...core.trees import leaves, map_leaves
from ...executors.sparse import as_sparse_array
from ...graph.sparse import COO, SparseArray
from ...runtime.errors import NotSupportedError, UnsupportedOpError
from ...torch_private import OpOverload, WrapperArguments, base_device, make_wrapper
from ...tracing.dispatch import current
from ..engine.fake_tensor import FakeTensor, constant
from ..engine.operators import SPARSE, name_of
from ..engine.overrides import decomposition, is_composite
from ..engine.trace_state import trace_state

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])
# By overload. Each takes and returns a `SparseArray` for a sparse tensor. An in-place one returns the new parts.
OPERATORS: dict[str, Callable[..., Any]] = {}
# Those that optimizers call on a GPU.
_IN_PLACE_ON_LISTS: dict[str, Callable[..., Tensor]] = {
    "_foreach_add_.List": Tensor.add_,
    "_foreach_mul_.Scalar": Tensor.mul_,
    "_foreach_zero_": Tensor.zero_,
}
_scratch: ContextVar[list[Tensor]] = ContextVar("metatensor_sparse_scratch")


def operator(*names: str) -> Callable[[FunctionT], FunctionT]:
    """Register what the named overloads do where an operand or the result is sparse."""

    def decorate(function: FunctionT) -> FunctionT:
        OPERATORS.update(dict.fromkeys(names, function))
        SPARSE.names.update(names)
        return function

    return decorate


def not_modelled(what: str) -> NoReturn:
    """Leave the trace undecided."""
    raise UnsupportedOpError(f"{what} is not modelled")


class SparseTensor(torch_private.CountsEntries, Tensor):
    """A sparse tensor without data. The methods below do not reach dispatch, or would pin the number of entries."""

    array: SparseArray

    __torch_function__ = torch_private.no_torch_function
    to, cuda = FakeTensor.to, FakeTensor.cuda

    @classmethod
    def __torch_dispatch__(cls, overload: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if overload is torch.ops.prim.layout.default:
            return getattr(torch, args[0].array.layout)
        return call(overload, *args, **(kwargs or {}))

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"SparseTensor({self.array.layout}, {self.dtype}{list(self.shape)}, nnz={self.array.nnz})"

    def __format__(self, spec: str) -> str:
        return repr(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        duplicate = memo[id(self)] = self.detach().clone().requires_grad_(self.requires_grad)
        vars(duplicate).update(
            copy.deepcopy({name: item for name, item in vars(self).items() if name != "array"}, memo)
        )
        return duplicate

    def count_entries(self) -> Any:
        return self.array.nnz

    def is_coalesced(self) -> bool:
        """Whether the tensor is marked as coalesced, or has fewer than two entries, which eager marks too."""
        return super().is_coalesced() or bool(self.array.nnz < 2)

    @property
    def data(self) -> Tensor:
        return super().data

    @data.setter
    def data(self, other: Tensor) -> None:
        duplicate = wrap_sparse(_array_of(other)).requires_grad_(self.requires_grad)
        torch_private.swap_contents(self, duplicate)
        self.array = _array_of(duplicate)

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        device: torch.device = self.array.values.device
        return device

    @property
    def is_cuda(self) -> bool:  # type: ignore[override]
        return self.device.type == "cuda"

    @property
    def is_meta(self) -> bool:  # type: ignore[override]
        return self.device.type == "meta"

    def new(self, *args: Any, **kwargs: Any) -> Tensor:  # type: ignore[override]
        """Make a tensor as `Tensor.new` does. PyTorch's own would lose the device's index, by which we know a GPU."""
        if len(args) == 3 and all(isinstance(arg, Tensor) for arg in args[:2]):
            return torch.sparse_coo_tensor(*args)
        return super().new(*args, **kwargs)


def wrap_sparse(array: SparseArray) -> SparseTensor:
    """A new tensor over these parts."""
    arguments = WrapperArguments(
        SparseTensor,
        size=array.shape,
        strides=(0,) * len(array.shape),
        dtype=array.dtype,
        layout=getattr(torch, array.layout),
        device=base_device(array.values),
        # C++ can tell that a wrapper is compressed, but not in which way.
        dispatch_layout=array.layout != COO,
    )
    tensor: SparseTensor = make_wrapper(*arguments)
    tensor.array = array
    if current().tape is not None:
        current().memory.assume("The scratch of sparse kernels is approximate, and follows the CPU's on any device.")
    return tensor


def parts_of(tensor: Tensor) -> SparseArray | None:
    """The parts of a sparse tensor, fake or real, as they are. None if it has another layout."""
    return tensor.array if isinstance(tensor, SparseTensor) else as_sparse_array(tensor)


def with_parts(array: SparseArray, convert: Callable[[Tensor, str], Any]) -> SparseArray:
    """The same array with `convert(part, name)` in place of each part."""
    return replace(array, **{name: convert(part, name) for name, part in array.parts.items()})


def _array_of(item: Any) -> Any:
    """An argument as the operators take it: with fake tensors only."""
    if isinstance(item, SparseTensor):
        return item.array
    if not isinstance(item, Tensor) or isinstance(item, FakeTensor):
        return item
    if (array := as_sparse_array(item)) is None:
        return constant(item)
    if (observer := trace_state().observer) is not None:
        observer.on_real_tensor(item)
    return with_parts(array, lambda part, _: constant(part))


def call(overload: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    """Carry out an overload whose operands or result are sparse."""
    name, first = name_of(overload), args[0] if args else None
    if name not in OPERATORS and is_composite(overload):
        return decomposition(name, overload)(*args, **kwargs)
    if name in _IN_PLACE_ON_LISTS:
        # As in eager, lists with sparse members are gone through one by one.
        for index, member in enumerate(args[0]):
            others = [arg[index] if isinstance(arg, list) else arg for arg in args[1:]]
            _IN_PLACE_ON_LISTS[name](member, *others, **kwargs)
        return None
    own_args, own_kwargs = map_leaves(_array_of, (args, kwargs))
    operands = [leaf for leaf in leaves((own_args, own_kwargs)) if isinstance(leaf, SparseArray)]
    _require_kernel(overload, operands)
    if name not in OPERATORS:
        not_modelled(f"{name} of a sparse tensor")
    is_in_place = name.partition(".")[0].endswith("_")
    if is_in_place and isinstance(own_args[0], SparseArray) and not isinstance(first, SparseTensor):
        not_modelled(f"{name} of a real sparse tensor that is neither an argument nor a module's")
    # A view shares its base's version counter, so it is an inference tensor only if its base is.
    is_view = overload.is_view and torch.is_inference_mode_enabled() and isinstance(first, Tensor)
    with torch.inference_mode(args[0].is_inference()) if is_view else nullcontext():
        try:
            result = _as_one_kernel(OPERATORS[name], *own_args, **own_kwargs)
        except (TypeError, AttributeError) as error:
            # PyTorch has checked the types, so this is a mix of sparse and dense operands that we did not foresee.
            raise UnsupportedOpError(f"{name} of these sparse and dense operands is not modelled") from error
        if not is_in_place:
            return map_leaves(lambda leaf: wrap_sparse(leaf) if isinstance(leaf, SparseArray) else leaf, result)
    if isinstance(first, SparseTensor):
        first.array = result
    return first


def _as_one_kernel(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call an operator's function. Of what it makes, only its results and its `scratch` take memory."""
    token = _scratch.set([])
    try:
        with current().fused():
            return function(*args, **kwargs)
    finally:
        _scratch.reset(token)


def scratch(like: Tensor, nbytes: Any) -> None:
    """Declare memory on a tensor's device that eager's kernel holds beside its results."""
    buffer = like.new_empty(nbytes, dtype=torch.uint8)
    current().label(buffer, TEMPORARIES, "")
    _scratch.get().append(buffer)


def _require_kernel(overload: OpOverload, operands: list[SparseArray]) -> None:
    """Refuse a call for which PyTorch's table has no CPU kernel. A build without CUDA cannot tell that of a GPU."""
    if not operands or any(operand.values.is_cuda for operand in operands):
        return
    layout = max(operand.layout for operand in operands)
    key = "SparseCPU" if layout == COO else "SparseCsrCPU"
    if not torch_private.reaches_kernel(overload.name(), key):
        error = NotSupportedError(
            f"PyTorch has no kernel of {name_of(overload)} for the {layout} layout; call to_dense()"
        )
        error.place = current().place()
        raise error


SPARSE.caller = lambda overload: partial(call, overload)
