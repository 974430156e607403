"""DataLoaders: how far each was read, and their worker processes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sized
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.utils.data import BatchSampler

from ... import torch_private
from ...runtime.patching import replace


class ShortBatch(NamedTuple):
    """The last batch of an epoch, which the run did not reach."""

    # Counted from 1.
    number: int
    size: int
    usual_size: int


@dataclass
class _Epoch:
    samples: int
    batch_size: int


class Loaders:
    """Notes the epochs that end in a shorter batch, where scripts often have a bug."""

    def __init__(self) -> None:
        self._epochs: list[_Epoch] = []

    def install(self) -> None:
        replace(BatchSampler, "__iter__", self._batches)
        # A forked worker only prepares data, and what it records would be lost.
        replace(*torch_private.loader_worker(), _without_interception)

    def _batches(self, original: Callable[[BatchSampler], Iterator[list[int]]], sampler: BatchSampler) -> Any:
        if isinstance(sampler.sampler, Sized) and not sampler.drop_last:
            self._epochs.append(_Epoch(len(sampler.sampler), sampler.batch_size))
        return original(sampler)

    def short_batch(self, seen_sizes: set[int]) -> ShortBatch | None:
        """That of the longest epoch, unless a model has had a batch of its size."""
        epoch = max(self._epochs, key=lambda epoch: epoch.samples, default=None)
        if epoch is None:
            return None
        whole, rest = divmod(epoch.samples, epoch.batch_size)
        return ShortBatch(whole + 1, rest, epoch.batch_size) if whole and rest and rest not in seen_sizes else None


def _without_interception(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    with torch_private.no_modes():
        original(*args, **kwargs)
