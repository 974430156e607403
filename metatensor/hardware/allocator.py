"""A model of PyTorch's CUDA caching allocator. It follows c10/cuda/CUDACachingAllocator.cpp."""

from __future__ import annotations

import math
from bisect import bisect_left, insort
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import NamedTuple

from ..core.memory_annotations import AllocatorCall
from .allocator_settings import GRAIN, MIB, AllocatorSettings, round_up

_SMALL_REQUEST, _SMALL_SEGMENT = MIB, 2 * MIB
_MEDIUM_REQUEST, _LARGE_GRAIN = 10 * MIB, 2 * MIB
# An expandable segment is a range of addresses that is larger than any card, of which only some pages are mapped.
_ADDRESS_RANGE = 1 << 200
_DEFAULTS = AllocatorSettings()
# Hears of a pool, an address and bytes, and whether those were taken from the driver or handed back.
OnSegment = Callable[["Pool", int, int, bool], None]


class Allocation(NamedTuple):
    """Bytes that are asked for at the step `born`, and given back before the step `freed`."""

    nbytes: int
    born: int
    freed: int
    # A block that was freed serves only later requests of its own stream.
    stream: int = 0


class AllocatorPeaks(NamedTuple):
    """The peaks that `torch.cuda.max_memory_allocated` and `max_memory_reserved` would report."""

    allocated: int
    reserved: int


class _State(Enum):
    USED = auto()
    CACHED = auto()
    UNMAPPED = auto()


# A search replays millions of requests, and a member of an enum is slow to look up.
_USED, _CACHED, _UNMAPPED = _State


@dataclass(eq=False, slots=True)
class Block:
    """A stretch of a segment, linked to its neighbours there."""

    address: int
    size: int
    state: _State
    pool: Pool
    before: Block | None = None
    after: Block | None = None
    # The pool's count of searches when the block was last cached.
    cached_at: int = 0

    def split(self, size: int) -> Block:
        """Keep `size` bytes, and return the rest as a new block."""
        rest = Block(self.address + size, self.size - size, self.state, self.pool, self, self.after)
        if self.after is not None:
            self.after.before = rest
        self.size, self.after = size, rest
        return rest

    def absorb_next(self) -> None:
        gone = self.after
        assert gone is not None
        self.size, self.after = self.size + gone.size, gone.after
        if gone.after is not None:
            gone.after.before = self


class Pool:
    """The segments for small or for large requests. Each is taken from the driver whole, and handed back whole."""

    is_expandable = False

    def __init__(self, is_small: bool, settings: AllocatorSettings, stream: int, on_segment: OnSegment) -> None:
        self.stream, self._on_segment = stream, on_segment
        self.reserved = self.searches = 0
        self.is_small, self.settings = is_small, settings
        self.page = _SMALL_SEGMENT if is_small else settings.large_segment
        self._least_spare = GRAIN if is_small else _SMALL_REQUEST + 1
        self._splits_all = is_small
        # Sorted by size and address.
        self._cached: list[tuple[int, int, Block]] = []
        self._next_address = 0

    def take_best_fit(self, size: int) -> Block | None:
        """The smallest cached block that is large enough, which is then in use."""
        self.searches += 1
        position = bisect_left(self._cached, (size,))
        if position == len(self._cached):
            return None
        return self._take(position, size) if self.settings.max_split is None else self._take_if_near(position, size)

    def _take_if_near(self, position: int, size: int) -> Block | None:
        """A block that is too large to split serves only a request of nearly its size."""
        found, least = self._cached[position][0], self.settings.max_split
        if least is not None and found >= least and (size < least or found >= size + self.settings.max_rounding):
            return None
        return self._take(position, size)

    def growth_for(self, size: int) -> int:
        """The bytes that `grow` would ask of the driver."""
        return round_up(size, self.page if size < _MEDIUM_REQUEST else _LARGE_GRAIN)

    def grow(self, size: int) -> Block:
        """A new cached block of at least this size."""
        block = Block(self._next_address, self.growth_for(size), _CACHED, self)
        self._next_address += block.size
        self.reserved += block.size
        self._on_segment(self, block.address, block.size, True)
        return self.cache(block)

    def use(self, block: Block, size: int) -> None:
        """Take this cached block."""
        self._take(bisect_left(self._cached, (block.size, block.address)), size)

    def _take(self, position: int, size: int) -> Block:
        """It is split if enough would be left over."""
        block = self._cached.pop(position)[2]
        if block.size - size >= self._least_spare:
            least_whole = self.settings.max_split
            if least_whole is None or size < least_whole or self._splits_all:
                self._list(block.split(size))
        block.state = _USED
        return block

    def cache(self, block: Block) -> Block:
        """Keep a block for later requests, joined with its cached neighbours."""
        if block.after is not None and block.after.state is _CACHED:
            self._unlist(block.after)
            block.absorb_next()
        if block.before is not None and block.before.state is _CACHED:
            block = block.before
            self._unlist(block)
            block.absorb_next()
        block.state = _CACHED
        self._list(block)
        return block

    def unused_segments(self) -> list[Block]:
        """Those of which no part is in use, from the smallest."""
        return [block for _, _, block in self._cached if block.before is None and block.after is None]

    def hand_back(self, segment: Block) -> None:
        self._unlist(segment)
        self.reserved -= segment.size
        self._on_segment(self, segment.address, segment.size, False)

    def release(self) -> None:
        """Hand back all that can be."""
        for segment in self.unused_segments():
            self.hand_back(segment)

    def release_oversized(self, size: int) -> None:
        """Hand back one segment that is too large to split and makes room for this size, or else several."""
        if (least := self.settings.max_split) is None:
            return
        missing = max(size, least)
        oversized = [segment for segment in self.unused_segments() if segment.size >= least]
        for segment in [segment for segment in oversized if segment.size >= missing][:1] or reversed(oversized):
            if missing > 0:
                self.hand_back(segment)
                missing -= segment.size

    def _list(self, block: Block) -> None:
        block.cached_at = self.searches
        insort(self._cached, (block.size, block.address, block))

    def _unlist(self, block: Block) -> None:
        del self._cached[bisect_left(self._cached, (block.size, block.address))]


class _ExpandablePool(Pool):
    """One segment, whose pages are mapped and unmapped one by one."""

    is_expandable = True

    def __init__(self, is_small: bool, settings: AllocatorSettings, stream: int, on_segment: OnSegment) -> None:
        super().__init__(is_small, settings, stream, on_segment)
        self._least_spare, self._splits_all = GRAIN, True
        # By address. The last has no end.
        self._unmapped = [Block(0, _ADDRESS_RANGE, _UNMAPPED, self)]

    def take_best_fit(self, size: int) -> Block | None:
        """A block counts with the unmapped pages after it, so that one that can grow is used last."""
        position = bisect_left(self._cached, (size,))
        last = len(self._cached) - 1
        while position < last and _reach(self._cached[position + 1][2]) < _reach(self._cached[position][2]):
            position += 1
        return self._take_if_near(position, size) if position <= last else None

    def growth_for(self, size: int) -> int:
        return sum(nbytes for _, nbytes in self._stretch_for(size)[1])

    def grow(self, size: int) -> Block:
        block, pages = self._stretch_for(size)
        for gap, nbytes in pages:
            position = self._unmapped.index(gap)
            self._unmapped[position : position + 1] = [gap.split(nbytes)] if nbytes < gap.size else []
            self.reserved += nbytes
            self._on_segment(self, gap.address, nbytes, True)
            block = self.cache(gap)
        return block

    def _stretch_for(self, size: int) -> tuple[Block, list[tuple[Block, int]]]:
        """The first stretch of addresses that no block in use breaks: its start, and the bytes to map in each gap."""
        for gap in self._unmapped:
            start = gap.before if gap.before is not None and gap.before.state is _CACHED else gap
            block: Block | None = start
            missing, pages = size, []
            while block is not None and block.state is not _USED and missing > 0:
                if block.state is _UNMAPPED:
                    pages.append((block, min(block.size, round_up(missing, self.page))))
                missing, block = missing - block.size, block.after
            if missing <= 0:
                return start, pages
        raise AssertionError("the last gap has no end")

    def release(self) -> None:
        """Unmap the pages of which no part is in use."""
        for _, _, block in list(self._cached):
            start, end = round_up(block.address, self.page), (block.address + block.size) // self.page * self.page
            if start >= end:
                continue
            self._unlist(block)
            if start > block.address:
                head, block = block, block.split(start - block.address)
                self._list(head)
            if end < block.address + block.size:
                self._list(block.split(end - start))
            self.reserved -= block.size
            self._on_segment(self, block.address, block.size, False)
            self._unmap(block)

    def _unmap(self, block: Block) -> None:
        block.state = _UNMAPPED
        if block.after is not None and block.after.state is _UNMAPPED:
            self._unmapped.remove(block.after)
            block.absorb_next()
        if block.before is not None and block.before.state is _UNMAPPED:
            block.before.absorb_next()
        else:
            insort(self._unmapped, block, key=lambda each: each.address)


def _reach(block: Block) -> int:
    """The size that a block can grow to."""
    if block.after is not None and block.after.state is _UNMAPPED:
        return block.size + block.after.size
    return block.size


class Allocator:
    """The allocator of one card, with the figures that `torch.cuda` reports of it.

    Before it would reserve more than its `limit`, it hands back what it has cached. If that is not enough, the real
    one fails. This one calls `on_full` with the request's bytes, and unless that raises, it goes on.
    """

    def __init__(self, settings: AllocatorSettings = _DEFAULTS, room: float = math.inf, card_bytes: int = 0) -> None:
        """`room` is what the card has left for the allocator, and a memory fraction is one of `card_bytes`."""
        self.settings, self.room, self._card_bytes = settings, room, card_bytes
        self.on_full: Callable[[int], None] = lambda nbytes: None
        self.on_segment: OnSegment = lambda pool, address, nbytes, is_new: None
        self.allocated = self.reserved = self.most_allocated = self.most_reserved = self.retries = 0
        # The limit that was first passed, or else the one under which the most was reserved.
        self.binding_limit, self.has_run_out = self.limit, False
        # By stream, whether they are for small requests, and whether they are expandable.
        self._pools: dict[tuple[int, bool, bool], Pool] = {}
        # The block's size and its pool, by a request's bytes and stream.
        self._routes: dict[tuple[int, int], tuple[int, Pool]] = {}

    @property
    def limit(self) -> float:
        """The most that it may reserve."""
        fraction = self.settings.fraction
        return self.room if fraction == 1 else min(self.room, int(fraction * self._card_bytes))

    def allocate(self, nbytes: int, stream: int = 0) -> Block:
        """A block for a request of at least one byte."""
        size, pool = self._routes.get((nbytes, stream)) or self._route(nbytes, stream)
        block = pool.take_best_fit(size) or self._new_block(size, pool)
        allocated = self.allocated = self.allocated + block.size
        if allocated > self.most_allocated:
            self.most_allocated = allocated
        return block

    def free(self, block: Block) -> None:
        self.allocated -= block.size
        block.pool.cache(block)

    def empty_cache(self) -> None:
        for pool in self._pools.values():
            pool.release()
        self._count_reserved()

    def reset_peaks(self) -> None:
        self.most_allocated, self.most_reserved = self.allocated, self.reserved

    def apply(self, call: AllocatorCall) -> None:
        """Do what the traced code has told the allocator."""
        if call.fraction is not None:
            self.configure(replace(self.settings, fraction=call.fraction))
        elif call.settings is not None:
            # A fraction among the settings is read only when CUDA starts.
            self.configure(replace(self.settings.updated(call.settings), fraction=self.settings.fraction))
        else:
            self.empty_cache()

    def configure(self, settings: AllocatorSettings) -> None:
        """The blocks that there are stay."""
        self.settings = settings
        self._routes.clear()
        for pool in self._pools.values():
            pool.settings = settings

    def _route(self, nbytes: int, stream: int) -> tuple[int, Pool]:
        size, is_expandable = self.settings.rounded(nbytes), self.settings.expandable_segments
        key = stream, size <= _SMALL_REQUEST, is_expandable
        if key not in self._pools:
            kind = _ExpandablePool if is_expandable else Pool
            self._pools[key] = kind(size <= _SMALL_REQUEST, self.settings, stream, self.on_segment)
        route = self._routes[nbytes, stream] = size, self._pools[key]
        return route

    def _new_block(self, size: int, pool: Pool) -> Block:
        limit = self.limit
        if self.settings.collection_threshold and self.settings.fraction < 1:
            self._collect_garbage()
        if self.reserved + pool.growth_for(size) > limit:
            self._make_room(size, pool)
        others = self.reserved - pool.reserved
        block = pool.grow(size)
        pool.use(block, size)
        reserved = self.reserved = others + pool.reserved
        if not self.has_run_out and (reserved > limit or reserved > self.most_reserved):
            self.binding_limit, self.has_run_out = limit, reserved > limit
        if reserved > self.most_reserved:
            self.most_reserved = reserved
        return block

    def _make_room(self, size: int, pool: Pool) -> None:
        pool.release_oversized(size)
        self._count_reserved()
        if self.reserved + pool.growth_for(size) > self.limit:
            self.retries += 1
            self.empty_cache()
        if self.reserved + pool.growth_for(size) > self.limit:
            self.on_full(size)

    def _collect_garbage(self) -> None:
        """Hand back the large segments that have lain unused for at least the mean time, until few enough are left."""
        threshold = self.settings.collection_threshold * self.settings.fraction * self._card_bytes
        pools = [pool for pool in self._pools.values() if not pool.is_small]
        while self.reserved > threshold:
            ages = {block: pool.searches - block.cached_at for pool in pools for block in pool.unused_segments()}
            if not ages:
                return
            mean = sum(ages.values()) / len(ages)
            for segment in [segment for segment, age in ages.items() if age >= mean]:
                segment.pool.hand_back(segment)
            self._count_reserved()

    def _count_reserved(self) -> None:
        self.reserved = sum(pool.reserved for pool in self._pools.values())


# The order of what happens at one step.
FREE, CALL, BIRTH = range(3)


class Schedule:
    """The order in which requests are made and given back. It is the same at all sizes, so it is sorted once."""

    def __init__(self, requests: Sequence[Allocation], calls: Sequence[tuple[int, AllocatorCall]] = ()) -> None:
        """Each call comes with the step before which it is made."""
        events = [
            (step, kind, position)
            for position, request in enumerate(requests)
            if request.born < request.freed
            for step, kind in ((request.born, BIRTH), (request.freed, FREE))
        ]
        events += [(step, CALL, position) for position, (step, _) in enumerate(calls)]
        self.events = [(kind, position) for _, kind, position in sorted(events)]
        self._streams, self.calls = [request.stream for request in requests], [call for _, call in calls]

    def replay(self, nbytes: Sequence[int], allocator: Allocator) -> None:
        """Have a new allocator serve the requests, with these bytes for each."""
        blocks: list[Block | None] = [None] * len(nbytes)
        allocate, free, streams = allocator.allocate, allocator.free, self._streams
        for kind, position in self.events:
            if kind == FREE:
                if (block := blocks[position]) is not None:
                    free(block)
            elif kind == CALL:
                allocator.apply(self.calls[position])
            elif nbytes[position]:
                blocks[position] = allocate(nbytes[position], streams[position])
