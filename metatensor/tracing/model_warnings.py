"""Hearing the warnings that a model or its library gives during a trace, such as for a loss that broadcasts.

`warnings.catch_warnings` will not do, since it changes the filters of every thread.
"""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from ..runtime.locations import SourceLocation, module_of
from ..runtime.patching import Patch, Patcher
from .dispatch import current

# These speak of this machine or of our fake tensors, and not of the model.
_NOT_ABOUT_THE_MODEL = ("metatensor", "torch.amp", "torch.cuda", "torch.distributed", "torch.jit", "torch.library")


class ModelWarning(NamedTuple):
    """A finding that does not change the verdict."""

    summary: str
    place: SourceLocation
    detail: str = ""


class _Listener(NamedTuple):
    heard: list[ModelWarning]
    # `catch_warnings` puts another list in its place, which shows that the model deals with the warning itself.
    filters: object
    packages: tuple[str, ...]


_listener: ContextVar[_Listener | None] = ContextVar("metatensor_warnings", default=None)


@contextmanager
def hearing_warnings(heard: list[ModelWarning], packages: tuple[str, ...] = ("",)) -> Iterator[None]:
    """Within the block, the model's warnings go to the list in place of standard error, if these packages give them."""
    token = _listener.set(_Listener(heard, warnings.filters, packages))
    try:
        with _PATCHER.applied():
            yield
    finally:
        _listener.reset(token)


def _listening(warn: Callable[..., None]) -> Callable[..., None]:
    def listening_warn(message: Any, category: Any = None, stacklevel: int = 1, *args: Any, **kwargs: Any) -> None:
        kind = type(message) if isinstance(message, Warning) else category or UserWarning
        listener, module = _listener.get(), module_of(sys._getframe(1))
        is_finding = listener is not None and module.startswith(listener.packages) and _is_finding(kind, module)
        if listener is not None and listener.filters is warnings.filters and is_finding:
            listener.heard.append(ModelWarning(" ".join(str(message).split()), current().place()))
            if not any(action == "error" for action, *_ in warnings.filters):
                return
        warn(message, category, max(stacklevel, 1) + 1, *args, **kwargs)

    return listening_warn


def _is_finding(kind: type, module: str) -> bool:
    """A deprecation is none."""
    return kind in (UserWarning, RuntimeWarning) and not module.startswith(_NOT_ABOUT_THE_MODEL)


_PATCHER = Patcher([Patch.made_by(warnings, "warn", _listening)])
