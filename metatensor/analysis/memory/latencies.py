"""A server's time to the first token and between tokens, from the kernels that its trace lists."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping

from ...core.cards import Card
from ...core.servers import Server
from ...hardware import efficiencies
from ...hardware.server_timing import Batch, decoding_flops, kernel_seconds
from ...hardware.servers import largest_graph
from ...symbolic import Substitution
from .cost import StepTime

_LAUNCHES = "(waiting for launches)"
# A chunk's time grows smoothly with its position, so this many stand for all those of a longer prompt.
_MOST_TIMED_CHUNKS = 64


class ServerSteps:
    """The steps of a server at given sizes."""

    def __init__(self, server: Server, sizes: Mapping[str, int], card: Card) -> None:
        at_sizes = Substitution(sizes)
        self._settings, self._kernels, self._card = server.settings, Counter(server.kernels), card
        self._eager_launches = server.eager_launches
        self._sequences, self._length = int(at_sizes(server.sequences)), max(int(at_sizes(server.length)), 1)

    @property
    def sequences(self) -> int:
        return self._sequences

    @property
    def decoding_flops(self) -> int:
        """Those of the last token of each sequence."""
        batch = Batch(self._sequences, 1, self._length - 1)
        return sum(decoding_flops(kernel, batch) * count for kernel, count in self._kernels.items())

    def between_tokens(self) -> StepTime:
        """The time for the last token of each sequence. That takes several steps if not all can be sampled at once."""
        most = min(self._settings.sampled, self._settings.chunk)
        full_steps, rest = divmod(self._sequences, most)
        by_module: dict[str, float] = defaultdict(float)
        for sequences, steps in (most, full_steps), (rest, 1):
            if sequences and steps:
                for module, seconds in self._step(Batch(sequences, 1, self._length - 1)).items():
                    by_module[module] += seconds * steps
        return StepTime(sum(by_module.values()), dict(sorted(by_module.items(), key=lambda item: -item[1])))

    def between_eager_tokens(self) -> float:
        """A lower bound for the model's own code, which is no faster than these kernels or than its own launches."""
        return max(self.between_tokens().seconds, self._eager_launches * efficiencies.KERNELS.launch * 1e-6)

    def to_first_token(self) -> float:
        """The seconds in which an idle server reads one prompt of the full length."""
        chunk = self._settings.chunk
        full_chunks, rest = divmod(self._length, chunk)
        seconds = sum(self._step(Batch(1, rest, self._length - rest)).values()) if rest else 0.0
        timed = min(full_chunks, _MOST_TIMED_CHUNKS)
        for index in range(timed):
            cached = chunk * ((2 * index + 1) * full_chunks // (2 * timed))
            seconds += sum(self._step(Batch(1, chunk, cached)).values()) * full_chunks / timed
        return seconds

    def _step(self, batch: Batch) -> dict[str, float]:
        """The seconds of one step, by module."""
        by_module: dict[str, float] = defaultdict(float)
        for kernel, count in self._kernels.items():
            by_module[kernel.module] += kernel_seconds(kernel, batch, self._card) * count
        if batch.sequences * batch.new > largest_graph(self._card, self._settings):
            waiting = self._kernels.total() * efficiencies.KERNELS.launch * 1e-6 - sum(by_module.values())
            if waiting > 0:
                by_module[_LAUNCHES] = waiting
        return by_module
