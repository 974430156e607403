"""Indices that PyTorch would turn into plain integers, as in `x[n - 1]`, `w[expert]` or `x[:, :lengths.max()]`."""

from __future__ import annotations

from typing import Any

import torch

from ...core.operands import is_decided_by_values
from ...core.tape import has_handle

_BOUNDS = (type(None), int, torch.SymInt)


def without_pins(tensor: torch.Tensor, index: Any) -> tuple[torch.Tensor, Any]:
    """A tensor and an index that give the same, where symbols and the values of tensors stay general."""
    if _is_one_truth(index):
        # PyTorch would branch on the one truth value. As a mask of length 1, it only decides a count.
        return tensor.unsqueeze(0), index.unsqueeze(0)
    parts = index if type(index) is tuple else (index,)
    if not any(map(_would_pin, parts)):
        return tensor, index
    parts = tuple(map(_with_numbers, parts))
    spare = tensor.ndim - sum(map(_axes_taken, parts))
    if spare < 0:
        return tensor, index
    axis, rest = 0, []
    for part in parts:
        if type(part) is torch.SymInt:
            tensor = tensor.select(axis, part)
        else:
            axis += spare if part is ... else _axes_taken(part)
            rest.append(part)
    return tensor, tuple(rest) or ...


def copies_window(tensor: torch.Tensor, index: Any, value: Any) -> bool:
    """Whether `tensor[index] = value` is a plain copy into slices, of a shape that values decide.

    PyTorch would first branch on whether the shapes are equal.
    """
    if not isinstance(value, torch.Tensor) or not has_handle(value):
        return False
    shape = value._handle.value.shape
    if not any(map(is_decided_by_values, shape)):
        return False
    parts = index if type(index) is tuple else (index,)
    is_window = all(type(part) in (slice, int) or part is ... for part in parts)
    return is_window and len(shape) <= tensor.ndim - sum(type(part) is int for part in parts)


def is_basic(index: Any) -> bool:
    """Whether an index has only plain integers, slices without tensors, None and `...`, so PyTorch can have it."""
    for part in index if type(index) is tuple else (index,):
        if type(part) is slice:
            if type(part.start) not in _BOUNDS or type(part.stop) not in _BOUNDS:
                return False
        elif part is not None and part is not ... and type(part) is not int:
            return False
    return True


def _is_integer(item: Any) -> bool:
    return has_handle(item) and item._handle.value.dtype.is_integer


def _is_one_index(item: Any) -> bool:
    """A uint8 tensor is a mask."""
    return _is_integer(item) and not item.ndim and item.dtype is not torch.uint8


def _is_one_truth(item: Any) -> bool:
    return isinstance(item, torch.Tensor) and item.dtype is torch.bool and not item.ndim and has_handle(item)


def _would_pin(part: Any) -> bool:
    if type(part) is slice:
        return _is_integer(part.start) or _is_integer(part.stop)
    return type(part) is torch.SymInt or _is_one_index(part)


def _with_numbers(part: Any) -> Any:
    if type(part) is slice:
        start, stop = (each.item() if _is_integer(each) else each for each in (part.start, part.stop))
        return slice(start, stop, part.step)
    return part.item() if _is_one_index(part) else part


def _axes_taken(part: Any) -> int:
    if part is None or part is ... or isinstance(part, bool):
        return 0
    is_mask = str(getattr(part, "dtype", "")).endswith(("bool", "uint8"))
    return int(part.ndim) if is_mask else 1
