"""What PyTorch's DTensor and device meshes need in order to work on fake tensors, a modelled GPU and symbolic sizes."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ... import torch_private
from ...runtime.patching import Patch
from ...symbolic import Substitution
from ...torch_private import local_shard
from ...tracing.dispatch import Recorder, current
from ..engine.conversion import device_of
from ..engine.fake_tensor import FakeTensor
from ..engine.interception import Interception
from ..engine.modelled_device import carrier_of
from ..engine.symbols import term_of
from ..engine.trace_state import trace_state

_SMALL, _LARGE = 2, 1 << 16
# The value that every symbolic size has while DTensor works out costs.
_size_for_costs: ContextVar[int | None] = ContextVar("metatensor_size_for_costs", default=None)


def with_real_ranks(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a method of a mesh. It keeps the numbers of its ranks in a tensor, which has to have data."""

    def real(item: object) -> object:
        if not isinstance(item, FakeTensor):
            return item
        ranks = item.tolist()
        with torch_private.no_modes():
            return torch.tensor(ranks, dtype=item.dtype, device="cpu")

    args, kwargs = tuple(map(real, args)), {name: real(value) for name, value in kwargs.items()}
    with torch_private.no_modes():
        return original(*args, **kwargs)


def _of_the_shard(name: str) -> Callable[[Any], property]:
    """Answer from the local shard, since a DTensor's device comes from C++, which sees no modelled GPU."""

    def wrap(original: Any) -> property:
        def get(tensor: Tensor) -> object:
            shard = local_shard(tensor)
            return getattr(shard, name) if isinstance(shard, FakeTensor) else original.__get__(tensor)

        return property(get)

    return wrap


def _as_for_fake_tensors(method: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def call(original: Callable[..., Tensor], tensor: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
        return (method if isinstance(local_shard(tensor), FakeTensor) else original)(tensor, *args, **kwargs)

    return call


def _on_carrier(original: Callable[..., Tensor], cls: type, /, *args: Any, **options: Any) -> Tensor:
    """Give a new DTensor the device that C++ sees for its shard. Autograd would abort on a CUDA device."""
    if cls.__name__ == "DTensor" and options["device"].type == "cuda":
        options["device"] = carrier_of(device_of(options["device"]))
    return original(cls, *args, **options)


def _key_of(item: Any) -> Hashable:
    """An argument of a call on DTensors as a key. A `SymInt` has no hash, and its term has."""
    if isinstance(item, list | tuple):
        return tuple(map(_key_of, item))
    if hasattr(item, "tensor_meta"):
        return item.mesh, item.placements, getattr(item, "shard_order", None), _key_of(item.tensor_meta)
    key: tuple[object, object] = type(item), term_of(item)
    return key


def _sharding_once(original: Callable[[object, Any], object], propagator: object, call: Any) -> object:
    """Cache how a call is sharded. DTensor takes milliseconds for that, and keeps no answer while traced."""
    key = call.op, _key_of(call.args_schema), _key_of(list(call.kwargs_schema.items()))
    known = trace_state().shardings
    if key not in known:
        known[key] = _cheapest(partial(original, propagator, call))
    return known[key]


def _cheapest(choose: Callable[[], Any]) -> object:
    """Choose the cheapest strategy. DTensor compares costs, and with symbolic sizes each comparison is a branch.

    Nearly every choice is the same at all sizes. So costs are symbolic only where small and large sizes disagree.
    """

    def at_size(size: int) -> Any:
        token = _size_for_costs.set(size)
        try:
            return choose()
        finally:
            _size_for_costs.reset(token)

    def operands(sharding: Any) -> Hashable:
        return _key_of(sharding.redistribute_schema.args_schema) if sharding.needs_redistribute else None

    small = at_size(_SMALL)
    if not small.needs_redistribute or operands(small) == operands(at_size(_LARGE)):
        return small
    return choose()


def _bytes_for_costs(original: Callable[[object], object], spec: object) -> object:
    nbytes, size = original(spec), _size_for_costs.get()
    if size is None or not isinstance(nbytes, torch.SymInt):
        return nbytes
    term = term_of(nbytes)
    return Substitution({unknown.name: size for unknown in term.symbols})(term)


def _whole_results(original: Callable[[object, Any], object], propagator: object, call: Any) -> object:
    """The layouts of a call's results if nothing were sharded. PyTorch's own fake tensors cannot take our sizes."""
    # Without a tape, the whole tensors take no memory.
    with Recorder(None, current().decider).activated(), Interception().resumed(), torch.no_grad():
        results = call.op(*call.gen_fake_args(), **call.gen_fake_kwargs())

    def described(item: object) -> object:
        return torch_private.tensor_meta(item.shape, item.stride(), item.dtype) if isinstance(item, Tensor) else None

    return type(results)(map(described, results)) if isinstance(results, list | tuple) else described(results)


def patches() -> list[Patch]:
    """List the patches for DTensor. This imports it, which is slow, so it waits until a trace has a mesh."""
    from torch.distributed.tensor import DTensor

    choice, whole_results, operand_bytes = torch_private.sharding_propagation()
    for_release = [Patch(*torch_private.MAKE_WRAPPER, _on_carrier)] if torch_private.RELEASE < (2, 11) else []
    if torch_private.RELEASE < (2, 7):
        # The random state needs a real card, and would outlive the trace.
        for_release.append(Patch(sys.modules[torch_private.DTENSOR_MODULE], "is_rng_supported_mesh", lambda *_: False))
    return [
        *for_release,
        *[Patch.made_by(DTensor, name, _of_the_shard(name)) for name in ("device", "is_cuda", "is_meta")],
        Patch(DTensor, "to", _TO),
        Patch(DTensor, "cuda", _CUDA),
        Patch(*choice, _sharding_once),
        Patch(*whole_results, _whole_results),
        Patch(*operand_bytes, _bytes_for_costs),
    ]


_TO, _CUDA = _as_for_fake_tensors(FakeTensor.to), _as_for_fake_tensors(FakeTensor.cuda)
