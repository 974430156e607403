"""An array as the contents of a traced storage."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ..core.layout import Layout
from ..core.tape import Source
from .arrays import to_numpy

if TYPE_CHECKING:
    import numpy
    from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class ArraySource(Source):
    """The bytes of a storage that holds `array` at `layout`."""

    array: NDArray[Any]
    layout: Layout
    is_literal: bool = False
    sizes: Mapping[str, int] = field(default_factory=dict)

    def read(self) -> NDArray[numpy.uint8]:
        from .numpy.executor import as_buffer

        buffer: NDArray[numpy.uint8] = as_buffer(to_numpy(self.array), self.layout)
        return buffer
