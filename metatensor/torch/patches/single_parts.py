"""One part of a split, as in `x.split(4)[0]`. The whole tuple would pin the number of parts, and so the size."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ...core.checks import branch
from ...runtime.call_sites import index_into_result
from ...runtime.patching import Patch, caller_of_patch
from ...symbolic import Size, ceildiv, maximum, minimum
from ..engine.fake_tensor import FakeTensor
from ..engine.symbols import term_of, to_torch


def _split(original: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    if len(args) >= 2 and type(args[0]) is FakeTensor and type(args[1]) is int and args[1] > 0:
        input, length, dim = args[0], args[1], args[2] if len(args) > 2 else options.get("dim", 0)
        if type(dim) is int and -input.ndim <= dim < input.ndim and isinstance(input.shape[dim], torch.SymInt):
            index = index_into_result(caller_of_patch(), "split")
            if index is not None:
                return _only_part(input, length, dim, index)
    return original(*args, **options)


def _only_part(input: FakeTensor, length: int, dim: int, index: int) -> dict[int, torch.Tensor] | tuple[()]:
    """Return what gives the part when it is indexed, or else the `IndexError` of a tuple that is too short."""
    size: Size = term_of(input.shape[dim])
    # An empty axis has one part.
    needed = index + 1 if index >= 0 else -index
    if needed > 1 and not branch(size > (needed - 1) * length, prefer=True):
        return ()
    start = length * (index if index >= 0 else maximum(ceildiv(size, length), 1) + index)
    end = size if index == -1 else minimum(start + length, size)
    # Autograd must see one of several views, since it forbids writes to those.
    _, part, _ = input.split_with_sizes([to_torch(part_size) for part_size in (start, end - start, size - end)], dim)
    return {index: part}


PATCHES = [Patch(owner, "split", _split) for owner in (torch, FakeTensor)]
