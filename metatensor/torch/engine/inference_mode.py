"""What a call under `torch.inference_mode` needs, since it reaches dispatch without passing the autograd keys."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch.overrides import enable_reentrant_dispatch

from ...core.operators import Operator, Returns
from .autocast import has_cast


@contextmanager
def inference_call(operator: Operator | None, args: Sequence[object]) -> Iterator[None]:
    """A block in which dispatch handles one such call. `operator` is None for a composite."""
    first = args[0] if args else None
    if operator is not None and operator.returns is Returns.VIEW and isinstance(first, torch.Tensor):
        # A view shares its base's version counter, so it is an inference tensor only if its base is.
        with torch.inference_mode(first.is_inference()):
            yield
        return
    # PyTorch turns autocast off on the way here, as if it had acted. On a modelled GPU that is left to us.
    was_enabled = torch.is_autocast_enabled("cuda")
    with enable_reentrant_dispatch():
        # These are the settings of the outermost call, also for the parts of a composite.
        is_callers_enabled = torch.is_autocast_enabled("cuda")
    torch.set_autocast_enabled("cuda", is_callers_enabled and not has_cast.get())
    try:
        yield
    finally:
        torch.set_autocast_enabled("cuda", was_enabled)
