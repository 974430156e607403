"""What the layers' arguments have in common."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ...runtime.errors import ArgumentValueError
from ...symbolic import Size
from ..aliases import ShapeLike
from ..shaping import size_list
from ..tensor import MetaTensor

Layer = Callable[..., MetaTensor]


def option_index(name: str, value: object, options: Sequence[object]) -> int:
    """The position of `value` among `options`, which is how ATen encodes such an argument."""
    if value not in options:
        raise ArgumentValueError(f"{name} is one of {', '.join(map(str, options))}, not {value!r}")
    return options.index(value)


def spatial_sizes(value: ShapeLike, count: int) -> list[Size]:
    """One size for each of `count` spatial axes, from one for all or from a sequence."""
    sizes = size_list([value])
    return sizes * count if len(sizes) == 1 else sizes
