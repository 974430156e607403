"""A method such as `encode` in the place of `forward`, so that steps and options serve it too."""

from __future__ import annotations

import functools
from types import MethodType
from typing import Any

import torch


def entered_by(model: torch.nn.Module, name: str) -> torch.nn.Module:
    """Changes the model so that calling it calls this method. Within the method, `forward` is the model's own."""
    kind = type(model)
    method = getattr(kind, name)

    @functools.wraps(method)
    def forward(self: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        vars(self)["forward"] = MethodType(kind.forward, self)
        try:
            return method(self, *args, **kwargs)
        finally:
            del vars(self)["forward"]

    model.__class__ = type(kind.__name__, (kind,), {"forward": forward, "__module__": kind.__module__})
    return model
