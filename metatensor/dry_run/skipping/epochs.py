"""A pass over a DataLoader whose batches can be skipped, and that then gives the largest batch and the last one."""

from __future__ import annotations

import itertools
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

from torch.utils.data import BatchSampler, DataLoader, IterableDataset, SequentialSampler

from ... import torch_private
from ..unseen import own_place
from . import probes
from .quantities import Quantity, elements_in

_SAMPLES_PROBED = 32
# The work of looking for the largest samples. Samples that seem alike are all read only if that is little work.
_MOST_SAMPLES, _MOST_ELEMENTS, _MOST_ELEMENTS_IF_ALIKE = 20_000, 1 << 28, 1 << 24
_LAST_STOP_SECONDS = 30
_MOST_SAMPLES_LISTED = 1_000_000
Indices = list[Any]


class SideLoader(DataLoader[Any]):
    """A loader of our own over the script's data set."""


class SampleSizes:
    """The sizes of a map-style data set's samples, by index, as far as they were read."""

    def __init__(self, loader: DataLoader[Any], count: int) -> None:
        self.count, self.by_index, self.place = count, dict[int, int](), own_place(sys._getframe())
        # The first sample that could not be read.
        self.broken: int | None = None
        self._read(loader, range(0, count, max(count // _SAMPLES_PROBED, 1)))
        sizes = self.by_index.values()
        mean = max(sum(sizes) // max(len(sizes), 1), 1)
        if self.differ or (count <= _MOST_SAMPLES and count * mean <= _MOST_ELEMENTS_IF_ALIKE):
            affordable = min(_MOST_SAMPLES, max(_MOST_ELEMENTS // mean, 1))
            self._read(loader, range(0, count, -(-count // affordable)))

    @property
    def differ(self) -> bool:
        return len(set(self.by_index.values())) > 1

    def _read(self, loader: DataLoader[Any], indices: Sequence[int]) -> None:
        end, done = time.monotonic() + _LAST_STOP_SECONDS, 0
        chunks = [list(indices[start : start + _SAMPLES_PROBED]) for start in range(0, len(indices), _SAMPLES_PROBED)]
        with torch_private.no_modes():
            try:
                for sizes in _loader_like(loader, chunks, _sizes_of):
                    self.by_index.update(zip(chunks[done], sizes))
                    if time.monotonic() > end or (done := done + 1) == len(chunks):
                        return
            except Exception:
                # The script gets the same sample, and so meets the error at its own line.
                self.broken = next((index for index in chunks[done] if not _can_be_read(loader, index)), None)


def _sizes_of(samples: list[Any]) -> list[int]:
    return list(map(elements_in, samples))


def _can_be_read(loader: DataLoader[Any], index: int) -> bool:
    with suppress(Exception):
        return bool(list(_loader_like(loader, [[index]], _sizes_of)))
    return False


def _loader_like(loader: DataLoader[Any], batches: Iterable[Indices], collate: Callable[[Any], Any]) -> Iterator[Any]:
    """Load other batches of the same data set, with a worker if the script has any."""
    other = SideLoader(
        loader.dataset,
        batch_sampler=batches,
        collate_fn=collate,
        num_workers=min(loader.num_workers, 1),
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
    )
    return iter(other)


sample_sizes: WeakKeyDictionary[DataLoader[Any], SampleSizes] = WeakKeyDictionary()


class Epoch:
    """Takes the place of a DataLoader's iterator. Skipping only counts: the real iterator goes on where it was."""

    def __init__(self, loader: DataLoader[Any], batches: Iterator[Any], name: int) -> None:
        """`name` is the same for each pass over one loader."""
        self.name, self.taken, self.run = name, 0, next(probes.runs)
        self._loader, self._batches = loader, batches
        self.length: int | None = None
        with suppress(TypeError, NotImplementedError):
            # A subclass may give the length of an epoch, and yet repeat its samples without end.
            self.length = DataLoader.__len__(loader)
        # The batches that the script must see next, and last, in place of the real iterator's.
        self._next: list[Indices] | None = None
        self._last: Indices | None = None
        self._has_skipped = False

    def __iter__(self) -> Epoch:
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._batches, name)

    def __next__(self) -> Any:
        if self._has_skipped and self.length is not None and self.taken >= self.length:
            raise StopIteration
        if self._has_skipped and self._last is not None and self.taken + 1 == self.length:
            batch = self._load(self._last)
        else:
            batch = self._load(self._next.pop()) if self._has_skipped and self._next else next(self._batches)
        self.taken += 1
        return batch

    def _load(self, indices: Indices) -> Any:
        (batch,) = _loader_like(self._loader, [indices], self._loader.collate_fn)
        return batch

    def position(self) -> Quantity:
        return EpochPosition(self)

    def skip(self, batches: int) -> None:
        self.taken, self._has_skipped = self.taken + batches, True

    def end_now(self) -> None:
        """End a stream whose length is unknown."""
        self.length, self._has_skipped = self.taken, True

    def batches_to_keep(self) -> int:
        """How many must be left after a skip, to hold those that have to be seen."""
        if self._next is None:
            self._next, self._last = self._special_batches()
        return len(self._next) + 1

    def _special_batches(self) -> tuple[list[Indices], Indices | None]:
        loader, sampler = self._loader, self._loader.batch_sampler
        if isinstance(loader.dataset, IterableDataset) or sampler is None or not isinstance(loader.dataset, Sized):
            return [], None
        first = list(next(iter(sampler)))
        if isinstance(first[0], int) and loader not in sample_sizes:
            sample_sizes[loader] = SampleSizes(loader, len(loader.dataset))
        sizes = sample_sizes.get(loader)
        special = [] if sizes is None or sizes.broken is None else [[sizes.broken, *first[1:]]]
        is_plain = type(sampler) is BatchSampler and isinstance(sampler.sampler, Sized)
        if is_plain and not (sizes and sizes.differ):
            # Listing the batches of a large data set would take seconds.
            return special, _last_batch(sampler, first)  # type: ignore[arg-type]
        batches = [list(batch) for batch in itertools.islice(sampler, _MOST_SAMPLES_LISTED // len(first) + 1)]
        largest = _largest_batch(sampler, batches, {} if sizes is None else sizes.by_index)
        return [*special, largest], batches[-1]


def _last_batch(sampler: BatchSampler, first: Indices) -> Indices:
    """The true one of a loader that does not shuffle, and else as many samples of the first."""
    count = len(sampler.sampler)  # type: ignore[arg-type]
    start = (len(sampler) - 1) * len(first)
    indices = range(start, min(start + len(first), count))
    return list(indices) if type(sampler.sampler) is SequentialSampler else first[: len(indices)]


def _largest_batch(sampler: object, batches: list[Indices], sizes: dict[int, int]) -> Indices:
    """Of a loader that shuffles, the largest samples together. Of any other, the batch that is largest when padded."""
    if not sizes:
        return max(batches, key=len)
    if type(sampler) is BatchSampler and type(sampler.sampler) is not SequentialSampler:
        drawn = {index for batch in batches for index in batch}
        largest = sorted(drawn, key=lambda index: sizes.get(index, 0), reverse=True)
        return list(itertools.islice(itertools.cycle(largest), len(batches[0])))
    return max(batches, key=lambda batch: len(batch) * max(sizes.get(index, 1) for index in batch))


class EpochPosition(Quantity):
    drives_loop = True

    def __init__(self, epoch: Epoch) -> None:
        self.value, self.epoch, self.run = epoch.taken, epoch, epoch.run

    def advance(self, step: int, rounds: int) -> None:
        self.epoch.skip(step * rounds)

    def rounds_left(self, step: int, is_at_start: bool) -> int | None:
        length = self.epoch.length
        if length is None:
            return None
        # Looking for the largest batch is not worth it where nothing could be skipped anyway.
        if length - self.value <= 2 * step:
            return 0
        return max((length - self.value - self.epoch.batches_to_keep()) // step, 0)
