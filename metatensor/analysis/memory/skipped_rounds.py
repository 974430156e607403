"""The memory that the skipped rounds of an abridged graph keep.

What the first general round makes and still holds after the second, each skipped round holds too. One buffer stands for
all those copies. Between the two general rounds the live bytes change in a line, so the peak lies in a traced round.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

from ...graph.graph import Graph
from ...symbolic import Size
from ...tracing.loops.assumptions import NotProvedError
from .lifetimes import Buffer

# The positions at which the two general rounds begin, and at which the second ends.
_Span = tuple[int, int, int]


def with_skipped_rounds(graph: Graph, buffers: list[Buffer]) -> list[Buffer]:
    """The buffers, and those of the skipped rounds. Raises `NotProvedError` if the general rounds are not alike."""
    loops = [(repeat.positions(graph.nodes), repeat) for repeat in graph.repeats]
    # Inner loops first, since a round of the outer one keeps what they do.
    loops.sort(key=lambda loop: loop[0][2] - loop[0][0])
    spans, buffers = [span for span, _ in loops], list(buffers)
    for (start, middle, stop), repeat in loops:
        first, second = (_made_in(buffers, *ends) for ends in ((start, middle), (middle, stop)))
        if list(map(_origin, first)) != list(map(_origin, second)):
            raise NotProvedError("the rounds of this loop allocate in different ways", place=repeat.place)
        buffers += [
            _copies(buffer, repeat.skipped, middle, _end_of_copies(buffer, twin, spans))
            for buffer, twin in _kept(buffers, first, second, (start, middle, stop))
        ]
    return buffers


def _made_in(buffers: Sequence[Buffer], start: int, stop: int) -> list[Buffer]:
    made = [buffer for buffer in buffers if start <= buffer.born < stop and buffer.node is not None]
    return sorted(made, key=lambda buffer: buffer.born)


def _origin(buffer: Buffer) -> Hashable:
    node = buffer.node
    return None if node is None else (buffer.place, node.call.operator, buffer.is_scratch)


def _kept(
    buffers: Sequence[Buffer], first: Sequence[Buffer], second: Sequence[Buffer], span: _Span
) -> Iterator[tuple[Buffer, Buffer]]:
    """Yield the first round's buffers that pile up, each with the second's."""
    start, middle, stop = span
    # A state that is handed on for two rounds outlives the second one too, but then takes an older one's place.
    replaced = Counter(_origin(buffer) for buffer in buffers if buffer.born < start and middle < buffer.freed <= stop)
    for buffer, twin in zip(first, second):
        if buffer.freed > stop:
            replaced[_origin(buffer)] -= 1
            if replaced[_origin(buffer)] < 0:
                yield buffer, twin


def _end_of_copies(buffer: Buffer, twin: Buffer, spans: Sequence[_Span]) -> int:
    """When the copies are freed: in the skipped rounds of a later loop, such as the backward pass, or all at once."""
    earlier, later = sorted((buffer.freed, twin.freed))
    for start, middle, stop in reversed(spans):
        in_one_round = start < earlier <= later <= middle or middle < earlier <= later <= stop
        if not in_one_round and (start < earlier <= stop or start < later <= stop):
            return middle
    return later


def _copies(buffer: Buffer, count: Size, born: int, freed: int) -> Buffer:
    layout = buffer.layout and buffer.layout.viewed((count, *buffer.layout.shape), (0, *buffer.layout.strides))
    return replace(buffer, nbytes=count * buffer.nbytes, born=born, freed=freed, layout=layout, is_lumped=True)
