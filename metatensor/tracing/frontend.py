"""A front end as one object, and the mark by which a function asks for one."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from .builder import GraphBuilder

# Enters the modes that a library was in at some time, such as `torch.no_grad()`.
Modes = Callable[[], AbstractContextManager[object]]
_MARK = "__metatensor_mark__"


def _no_modes() -> Modes:
    return nullcontext


@dataclass(frozen=True)
class Frontend:
    """All that the layers below need in order to trace one library's code."""

    name: str
    builder: type[GraphBuilder]
    # Notes the library's present modes, so that later traces of a function repeat those of the first.
    capture_modes: Callable[[], Modes] = _no_modes
    # Whether the model is a file of nodes with its weights. No Python of the model's runs, so no trace needs an audit,
    # and nothing is written in place, so strides never change a result.
    walks_file: bool = False

    def mark(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """The same function, with a note that this front end traces it."""

        @functools.wraps(function, updated=())
        def same(*args: Any, **kwargs: Any) -> Any:
            return function(*args, **kwargs)

        vars(same)[_MARK] = _Mark(self, function)
        return same


class _Mark(NamedTuple):
    frontend: Frontend
    function: Callable[..., Any]


def marked_frontend(function: object) -> Frontend | None:
    """The front end that a function was marked for, if any."""
    mark = getattr(function, _MARK, None)
    return mark.frontend if isinstance(mark, _Mark) else None


def unmarked(function: Callable[..., Any]) -> Callable[..., Any]:
    """The user's own function, whether it was marked or not."""
    mark = getattr(function, _MARK, None)
    return mark.function if isinstance(mark, _Mark) else function
