"""Taking a tensor apart into its handle and the rest, so that no fake tensor stays alive, and putting it together."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from ...core.tape import Handle
from ...graph.structure import state_of
from ...torch_private import base_device, make_wrapper
from ..engine.fake_tensor import FakeTensor, wrap
from ..engine.subclasses import inner_tensors, is_wrapper_subclass

# Makes a tensor over a handle: a fake tensor, or a subclass around one.
Wrap = Callable[[Handle], Tensor]


def fake_within(tensor: Tensor) -> FakeTensor | None:
    """The tensor itself, or the one fake tensor that a subclass holds, as DTensor does its shard."""
    if isinstance(tensor, FakeTensor):
        return tensor
    inner = list(inner_tensors(tensor).values()) if is_wrapper_subclass(tensor) else []
    return fake_within(inner[0]) if len(inner) == 1 else None


def handle_within(tensor: Tensor) -> Handle:
    """The handle of a tensor that has a `fake_within`."""
    fake = fake_within(tensor)
    assert fake is not None
    return fake._handle


def wrap_like(tensor: Tensor) -> Wrap:
    """How to make a tensor of this one's kind. It has a `fake_within`."""
    if isinstance(tensor, FakeTensor):
        return wrap
    ((name, inner),) = inner_tensors(tensor).items()
    layout = type(tensor), tensor.shape, tensor.stride(), tensor.storage_offset()
    shell = partial(make_wrapper, *layout, dtype=tensor.dtype, device=base_device(tensor))
    state = {key: item for key, item in state_of(tensor).items() if key != name}
    return partial(_wrapped, shell, state, name, wrap_like(inner))


def _wrapped(shell: Callable[[], Tensor], state: dict[str, Any], name: str, wrap_inner: Wrap, handle: Handle) -> Tensor:
    made = shell()
    for key, item in (state | {name: wrap_inner(handle)}).items():
        setattr(made, key, item)
    return made
