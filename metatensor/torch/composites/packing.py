"""Packed sequences. PyTorch's C++ reads their lengths from memory, so these are written with masks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...core.checks import require
from ...runtime.patching import Patch
from ...torch_private import PACK_SEQUENCE, PAD_SEQUENCE
from ..engine.fake_tensor import FakeTensor
from ..engine.symbols import term_of


class _BatchSizes(FakeTensor):
    """The sequences that reach each step. All reach the first, so that element is a size and not a value."""

    batch: int | torch.SymInt

    def __getitem__(self, index: Any) -> Any:
        return self.batch if type(index) is int and index == 0 else super().__getitem__(index)


def steps_taken(batch_sizes: Tensor) -> Tensor:
    """Whether each sequence reaches each step, as `[steps, batch]`."""
    batch: Any = batch_sizes[0]
    return torch.arange(batch.item() if isinstance(batch, Tensor) else batch) < batch_sizes[:, None]


def places_of(data: Tensor, taken: Tensor) -> tuple[Tensor, ...]:
    """The step and the sequence of each packed row."""
    return torch.nonzero_static(taken, size=data.shape[0]).to(data.device).unbind(1)


def _pack(original: object, input: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    padded = input.transpose(0, 1) if batch_first else input
    steps, batch = padded.shape[:2]
    require(lengths.ndim == 1 and lengths.device.type == "cpu", "the lengths must be a vector on the CPU")
    require(term_of(lengths.shape[0] == batch), "{} lengths do not go with a batch of {}", lengths.shape[0], batch)
    taken = torch.arange(steps)[:, None] < lengths
    counts = taken.sum(1)
    batch_sizes: Any = counts[counts > 0]
    batch_sizes.__class__, batch_sizes.batch = _BatchSizes, batch
    return padded[taken], batch_sizes


def _pad(
    original: object, data: Tensor, batch_sizes: Tensor, batch_first: bool, value: float, steps: int
) -> tuple[Tensor, Tensor]:
    taken = steps_taken(batch_sizes)
    padded = data.new_full((steps, taken.shape[1], *data.shape[1:]), value).index_put_(places_of(data, taken), data)
    return padded.transpose(0, 1) if batch_first else padded, taken.sum(0)


def _expected_state(
    original: Callable[..., Any], module: torch.nn.RNNBase, input: Tensor, batch_sizes: Tensor | None
) -> Any:
    """The shape of the hidden state for a packed batch. PyTorch's own would pin the batch."""
    if not isinstance(batch_sizes, _BatchSizes):
        return original(module, input, batch_sizes)
    layers, _, width = original(module, input, [0])
    return layers, batch_sizes.batch, width


PATCHES = [
    Patch(*PACK_SEQUENCE, _pack),
    Patch(*PAD_SEQUENCE, _pad),
    Patch(torch.nn.RNNBase, "get_expected_hidden_size", _expected_state),
    Patch(torch.nn.LSTM, "get_expected_cell_size", _expected_state),
]
