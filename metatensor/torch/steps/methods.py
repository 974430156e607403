"""A method such as `encode` in the place of `forward`, so that steps and options serve it too."""

from __future__ import annotations

import functools
import re
from types import MethodType
from typing import Any

import torch

from ...runtime import log
from ...tracing.dispatch import current
from ...tracing.target import TraceAgain
from .ranks import RankGrid
from .steps import Step, bound_step, inferring

# In PyTorch's errors for `backward`, `grad`, `register_hook` and `retain_grad` on a tensor without gradients.
_LACKS_GRADIENTS = re.compile(r"requires?[ _]grad")


def entered_by(model: torch.nn.Module, name: str) -> torch.nn.Module:
    """Change the model so that calling it calls this method. Within the method, `forward` is the model's own."""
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


def method_step(model: torch.nn.Module) -> Step:
    """An inference step, until a trace shows that the method takes gradients itself. Then the model runs as it is."""
    takes_gradients = False

    def step(model: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        nonlocal takes_gradients
        if takes_gradients:
            return model(*args, **kwargs)
        try:
            with inferring(model, None, RankGrid()):
                result = model(*args, **kwargs)
            if not current().context.phase:
                return result
        except RuntimeError as error:
            if not _LACKS_GRADIENTS.search(str(error)):
                raise
        takes_gradients = True
        log.debug(__name__, "restart: the method takes gradients, so they are turned on")
        raise TraceAgain("the method takes gradients")

    return bound_step(step, model)
