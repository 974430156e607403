"""Users' own `__torch_dispatch__` subclasses, rebuilt around fake tensors."""

from __future__ import annotations

from collections.abc import Callable

import torch

from ...graph.structure import state_of
from ...torch_private import make_wrapper
from .fake_tensor import FakeTensor


def is_wrapper_subclass(tensor: torch.Tensor) -> bool:
    """Whether a tensor handles operators itself, as a quantised weight does, and is not one of ours."""
    return not isinstance(tensor, FakeTensor) and type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def inner_tensors(tensor: torch.Tensor) -> dict[str, torch.Tensor]:
    """The tensors that a wrapper holds, by attribute."""
    return {name: each for name, each in state_of(tensor).items() if isinstance(each, torch.Tensor)}


def rebuilt_subclass(tensor: torch.Tensor, convert: Callable[[torch.Tensor, str], torch.Tensor]) -> torch.Tensor:
    """A wrapper like this one, with `convert(inner, attribute)` in place of each tensor that it holds."""
    made: torch.Tensor = make_wrapper(
        type(tensor),
        tensor.shape,
        tensor.stride(),
        tensor.storage_offset(),
        dtype=tensor.dtype,
        device=tensor.device,
        requires_grad=tensor.requires_grad,
    )
    for name, each in state_of(tensor).items():
        setattr(made, name, convert(each, name) if isinstance(each, torch.Tensor) else each)
    return made
