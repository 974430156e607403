"""Where `chunk` and `tensor_split` cut an axis."""

from __future__ import annotations

from ..symbolic import Size, ceildiv, minimum
from .checks import branch


def chunk_lengths(size: Size, chunks: int) -> list[Size]:
    length = ceildiv(size, chunks)
    # Only small sizes give fewer chunks than were asked for.
    count = next(
        (count for count in range(chunks, 1, -1) if branch((length * (count - 1) < size) | (size == 0), True)), 1
    )
    return [*[length] * (count - 1), size - length * (count - 1)]


def section_starts(size: Size, sections: int) -> list[Size]:
    """The index at which each section but the first starts, when an axis is split as evenly as it can be."""
    return [part * (size // sections) + minimum(part, size % sections) for part in range(1, sections)]
