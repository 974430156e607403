"""A run's allocations as the file that PyTorch's memory viewer opens.

The format is described at `torch.cuda.memory._snapshot`.
"""

from __future__ import annotations

import pickle
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from ...hardware.allocator import BIRTH, CALL, Allocator, Block, Pool
from ...symbolic import SpecError
from .breakdown import MemoryAtSizes
from .lifetimes import Buffer

_Entry = dict[str, Any]
# Each pool counts its addresses from 0. The viewer's numbers are exact up to 2**53.
_ADDRESSES_OF_POOL = 1 << 44
# The viewer has a reader of its own for this protocol.
_PICKLE_PROTOCOL = 4


def snapshot_of(at: MemoryAtSizes, expandable_segments: bool) -> bytes:
    """Return every event of the fullest GPU's allocator, and its segments at the end."""
    if not at.device.startswith("cuda"):
        raise SpecError(f"a snapshot shows CUDA's allocator, and the tensors are on the {at.device}")
    history = _History(at.new_allocator(at.device, expandable_segments))
    sized, own = list(at.sized_buffers()), at.device_buffers
    requests = [(nbytes, buffer.stream, buffer.freed, _frames(buffer)) for buffer, nbytes in sized]
    requests += [(space.nbytes, space.stream, space.freed, [_frame("cuBLAS workspace")]) for space in own.workspaces]
    blocks: dict[int, Block] = {}
    for kind, position in own.schedule.events:
        if kind == CALL:
            history.allocator.apply(own.schedule.calls[position])
            continue
        nbytes, stream, freed, frames = requests[position]
        if kind == BIRTH and nbytes:
            blocks[position] = history.allocate(nbytes, stream, frames)
        elif nbytes and freed < len(at.timeline):
            history.free(blocks.pop(position))
    return pickle.dumps({"segments": list(history.segments()), "device_traces": [history.events]}, _PICKLE_PROTOCOL)


def _frame(name: str, file: str | None = None, line: int | None = None) -> _Entry:
    return {"filename": file or "", "line": line or 0, "name": name}


def _frames(buffer: Buffer) -> list[_Entry]:
    """The viewer shows a stack. Ours has what the buffer is, at its line, and then the module and the kind."""
    place, maker = buffer.place, buffer.name or (buffer.node.operator if buffer.node else "")
    names = [f"scratch of {maker}" if buffer.is_scratch else maker, buffer.module, buffer.kind]
    return [_frame(name, place.file, place.line) for name in names if name]


class _History:
    """An allocator, and a record of all that it does."""

    def __init__(self, allocator: Allocator) -> None:
        self.allocator, self.events = allocator, list[_Entry]()
        allocator.on_segment = self._note_segment
        self._bases: dict[Pool, int] = {}
        # The `alloc` event of each block in use.
        self._in_use: dict[Block, _Entry] = {}
        # The lengths of what each pool holds, by address.
        self._reserved: defaultdict[Pool, dict[int, int]] = defaultdict(dict)
        self._frames: list[_Entry] = []

    def _add(self, action: str, pool: Pool, address: int, nbytes: int, frames: list[_Entry]) -> _Entry:
        base = self._bases.setdefault(pool, (len(self._bases) + 1) * _ADDRESSES_OF_POOL)
        event = {"action": action, "addr": base + address, "size": nbytes, "stream": pool.stream, "frames": frames}
        self.events.append(event | {"time_us": len(self.events)})
        return event

    def allocate(self, nbytes: int, stream: int, frames: list[_Entry]) -> Block:
        self._frames = frames
        block = self.allocator.allocate(nbytes, stream)
        self._in_use[block] = self._add("alloc", block.pool, block.address, nbytes, frames)
        return block

    def free(self, block: Block) -> None:
        event = self._in_use.pop(block)
        for action in "free_requested", "free_completed":
            self._add(action, block.pool, block.address, event["size"], event["frames"])
        self.allocator.free(block)

    def _note_segment(self, pool: Pool, address: int, nbytes: int, is_new: bool) -> None:
        """An expandable segment gains and loses pages, so its stretches are kept by the page."""
        actions = ("segment_unmap", "segment_map") if pool.is_expandable else ("segment_free", "segment_alloc")
        self._add(actions[is_new], pool, address, nbytes, self._frames)
        length = pool.page if pool.is_expandable else nbytes
        for start in range(address, address + nbytes, length):
            if is_new:
                self._reserved[pool][start] = length
            else:
                del self._reserved[pool][start]

    def segments(self) -> Iterator[_Entry]:
        for pool, reserved in self._reserved.items():
            spans: list[list[int]] = []
            for start, length in sorted(reserved.items()):
                if pool.is_expandable and spans and spans[-1][1] == start:
                    spans[-1][1] += length
                else:
                    spans.append([start, start + length])
            used = sorted((block for block in self._in_use if block.pool is pool), key=lambda block: -block.address)
            for start, end in spans:
                own = []
                while used and used[-1].address < end:
                    own.append(used.pop())
                yield self._segment(pool, start, end, own)

    def _segment(self, pool: Pool, start: int, end: int, used: list[Block]) -> _Entry:
        base, blocks, position = self._bases[pool], list[_Entry](), start

        def add(size: int, state: str, requested: int, frames: list[_Entry]) -> None:
            nonlocal position
            if size:
                sizes = {"size": size, "requested_size": requested}
                blocks.append({"address": base + position, **sizes, "state": state, "frames": frames})
            position += size

        for block in used:
            add(block.address - position, "inactive", 0, [])
            add(block.size, "active_allocated", self._in_use[block]["size"], self._in_use[block]["frames"])
        add(end - position, "inactive", 0, [])
        allocated = sum(block.size for block in used)
        return {
            "device": 0,
            "address": base + start,
            "total_size": end - start,
            "allocated_size": allocated,
            "active_size": allocated,
            "requested_size": sum(block["requested_size"] for block in blocks),
            "stream": pool.stream,
            "segment_type": "small" if pool.is_small else "large",
            "segment_pool_id": (0, 0),
            "is_expandable": pool.is_expandable,
            "frames": [],
            "blocks": blocks,
        }
