"""Counting the memory that skipped rounds would have kept."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import torch

from ...analysis.memory.lifetimes import Buffer
from ...core.tape import Storage
from ..tensors.blank import blank_tensor
from ..tensors.recorder import ScriptRecorder
from ..tensors.usage import Usage, counted_bytes, site_of

# For one skip.
_MOST_BLANK_TENSORS = 2048


class Pattern(NamedTuple):
    """The tensors that each round keeps from one site, and one of them."""

    site: object
    kept: Storage
    buffer: Buffer
    tensors: int
    nbytes: int


class Growth:
    """Where a line has more tensors alive with each round, blank tensors stand for those of the skipped rounds."""

    def __init__(self, recorder: ScriptRecorder, usage: Usage) -> None:
        self._recorder, self._usage = recorder, usage
        # The site and the number of the tensors that each blank one stands for.
        self._stands_for: dict[Storage, tuple[object, int]] = {}

    def _by_site(self) -> dict[object, list[tuple[Storage, Buffer, int]]]:
        """The live buffers, each with the number of tensors that it counts for."""
        found = defaultdict(list)
        if self._recorder.companions:
            self._recorder.release_companions()
        for storage, buffer in self._usage.alive().items():
            site, count = self._stands_for.get(storage) or (site_of(buffer), 1)
            found[site].append((storage, buffer, count))
        return found

    def census(self) -> Counter[object]:
        """How many tensors are alive, by the site that made them."""
        return Counter({site: sum(count for *_, count in members) for site, members in self._by_site().items()})

    def patterns(self, added: Mapping[object, int], since: int) -> list[Pattern]:
        """Each round adds so many tensors from each site. Those made from the position `since` on show their size."""
        found = []
        for site, members in self._by_site().items():
            recent = [member for member in members if member[1].born >= since]
            if site in added and recent:
                mean = sum(counted_bytes(buffer) for _, buffer, _ in recent) / sum(count for *_, count in recent)
                # The newest may be about to be freed, but the oldest has outlived its round.
                kept, buffer, _ = min(recent, key=lambda member: member[1].born)
                found.append(Pattern(site, kept, buffer, added[site], round(mean * added[site])))
        return found

    def carry(self, patterns: list[Pattern], rounds: int) -> None:
        """Allocate what that many rounds would have kept."""
        for pattern in patterns:
            count = pattern.tensors * rounds
            # As far as that is affordable, one by one, so that the allocator can use its free blocks for them.
            parts = min(count, max(_MOST_BLANK_TENSORS // len(patterns), 1))
            for part in range(parts):
                share = count // parts + (part < count % parts)
                self._add_blank(pattern, share)

    def _add_blank(self, pattern: Pattern, count: int) -> None:
        maker = pattern.buffer.node
        assert maker is not None
        blank = blank_tensor((pattern.nbytes * count // pattern.tensors,), torch.uint8, str(pattern.buffer.device))
        node = self._recorder.tape[-1]
        node.code, node.offset, node.scope = maker.code, maker.offset, maker.scope
        self._stands_for[node.outputs[0].storage] = pattern.site, count
        self._recorder.companions.setdefault(pattern.kept, []).append(blank)
