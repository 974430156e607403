"""Applying `torch.compile` to a step's model: as a whole, or block by block."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ...symbolic import SpecError
from ...tracing.dispatch import current
from .parallel import blocks_of

Function = Callable[..., Any]
MODEL, BLOCKS = "model", "blocks"
_MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")


class Compilation(NamedTuple):
    """What is compiled at once, which is `MODEL`, `BLOCKS` or None for nothing, and in which mode."""

    unit: str | None
    mode: str | None

    @classmethod
    def chosen(cls, compile: bool | str, mode: str | None, by_blocks: bool = False) -> Compilation:
        """From a step's arguments. DDP and FSDP2 break the graph between blocks, so they ask for `by_blocks`."""
        if compile not in (False, True, MODEL, BLOCKS):
            raise SpecError(f"compile is True, {MODEL!r} or {BLOCKS!r}, not {compile!r}")
        if mode is not None and mode not in _MODES:
            raise SpecError(f"the modes of torch.compile are {', '.join(_MODES)}, and not {mode!r}")
        if not compile and mode is None:
            return cls(None, None)
        return cls(BLOCKS if by_blocks or compile == BLOCKS else MODEL, mode)

    def of(self, function: Function, model: torch.nn.Module) -> Function:
        """Compile a function that calls the model. By blocks, this changes the model."""
        if self.unit is None:
            return function
        if self.unit == BLOCKS:
            current().memory.assume("Each block is compiled by itself, and so is what lies before and after them.")
            for block in dict.fromkeys(blocks_of(model)):
                block.forward = _apart(torch.compile(block.forward, mode=self.mode))
        return torch.compile(function, mode=self.mode)


def _apart(compiled: Function) -> Function:
    """Keep a compiled function out of its caller's graph. Applied to it directly, `disable` would undo `compile`."""
    apart: Function = torch.compiler.disable(lambda *args, **kwargs: compiled(*args, **kwargs))
    return apart
