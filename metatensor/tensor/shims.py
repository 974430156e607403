"""What Python's builtins say about MetaTensors and about the sizes that the model gets from them."""

from __future__ import annotations

import sys
from typing import Any

from ..runtime.locations import USER, file_kinds
from ..runtime.patching import Patch, Patcher
from ..runtime.redirection import Shims
from ..symbolic import Expr, Term
from ..symbolic.scope import current
from .tensor import MetaTensor


class MetaShims(Shims):
    def length(self, item: object) -> object | None:
        return item.shape[0] if isinstance(item, MetaTensor) and item.shape else None

    def number(self, item: object, kind: type[int] | type[float]) -> object | None:
        if not isinstance(item, MetaTensor):
            return super().number(item, kind)
        value: Any = item.item()
        return super().number(value, kind) if isinstance(value, Term) else kind(value)


def _hash(size: Expr) -> int:
    """Hash a size as its integer for the model's sets and dicts, and by identity for our own tables."""
    caller = sys._getframe(1)
    if (
        file_kinds.get(caller.f_code.co_filename, USER) == USER
        and (number := current().reveal(size, caller)) is not None
    ):
        return hash(number)
    return object.__hash__(size)


# Only for the length of a trace, since a method in Python makes every look-up of a size slower.
HASH_PINS = Patcher([Patch.fixed(Expr, "__hash__", _hash)])
