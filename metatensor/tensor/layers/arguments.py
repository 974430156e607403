"""What the layers' arguments have in common."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ...core.errors import ArgumentValueError
from ...symbolic import Size
from ..shaping import listed
from ..tensor import MetaTensor

Layer = Callable[..., MetaTensor]
Maybe = MetaTensor | None


def choice(name: str, value: Any, options: Sequence[Any]) -> int:
    if value not in options:
        raise ArgumentValueError(f"{name} is one of {', '.join(map(str, options))}, not {value!r}")
    return options.index(value)


def spatial(value: Any, count: int) -> list[Size]:
    sizes = listed([value])
    return sizes * count if len(sizes) == 1 else sizes
