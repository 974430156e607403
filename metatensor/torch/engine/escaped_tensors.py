"""Fake tensors that outlive their trace, as in a cache that the model filled, and then meet real code."""

from __future__ import annotations

from typing import Any

import torch

from ...core.tape import TracedTensor, has_handle
from ...executors.folding import CONSTANT_FOLDER
from ...symbolic import UndecidedError
from ...torch_private import tree_leaves, tree_map
from ...values import on_demand
from .conversion import TORCH_DTYPES

# The attribute in which a fake tensor keeps its real counterpart.
_REAL_TENSOR = "_metatensor_real"


def all_escaped(arguments: object) -> bool:
    """Whether there are fake tensors among the arguments, and all of them come from traces."""
    fakes = [each for each in tree_leaves(arguments) if has_handle(each)]
    return bool(fakes) and all(each._handle.value.storage.tape is not None for each in fakes)


def with_real_tensors(arguments: object) -> Any:
    """The arguments with each fake tensor computed. `UndecidedError` if one depends on data or on symbolic sizes."""
    return tree_map(lambda each: _real(each) if has_handle(each) else each, arguments)


def _real(fake: TracedTensor) -> torch.Tensor:
    """It is made once, so that writes to it last."""
    layout, storage = fake._handle.value.layout, fake._handle.value.storage
    real: torch.Tensor | None = vars(fake).get(_REAL_TENSOR)
    if real is None:
        source = None if layout.symbols else on_demand.source_of(storage, CONSTANT_FOLDER)
        if source is None:
            raise UndecidedError(f"{fake!r} is left over from a trace and has no data; clear the cache that kept it")
        data = torch.tensor(source.read()).view(TORCH_DTYPES[layout.dtype])
        shape, strides = [int(size) for size in layout.shape], [int(stride) for stride in layout.strides]
        real = vars(fake)[_REAL_TENSOR] = data.as_strided(shape, strides, int(layout.offset))
    return real
