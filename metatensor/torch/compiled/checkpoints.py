"""`torch.utils.checkpoint` inside a region. It only marks calls there, and the partitioner recomputes them."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from torch.utils.checkpoint import CheckpointPolicy, SelectiveCheckpointContext, checkpoint

from ... import torch_private
from ...core.tape import Node
from ...inductor.messages import RECOMPUTE, SAVE
from ...runtime.patching import Patch
from ...tracing.dispatch import current
from .boundaries import BreakInCheckpoint, open_regions

_OWN_OPTIONS = {*inspect.signature(checkpoint).parameters, "preserve_rng_state"} - {"function", "args", "kwargs"}
_SAVING = (True, CheckpointPolicy.MUST_SAVE, CheckpointPolicy.PREFER_SAVE)


def patches() -> list[Patch]:
    """Cover the function behind `checkpoint`, since many modules have imported that by name."""
    return [Patch(*torch_private.checkpoint_location(), _checkpoint)]


class _Policy(torch_private.DispatchMode):
    """Asks the policy of a selective checkpoint about each call."""

    def __init__(self, policy: Callable[..., object], tape: list[Node], saved: set[Node]) -> None:
        super().__init__()
        self._policy, self._tape, self._saved = policy, tape, saved

    def __torch_dispatch__(self, overload: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        start, kwargs = len(self._tape), kwargs or {}
        result = overload(*args, **kwargs)
        if len(self._tape) > start and not overload.is_view:
            context = SelectiveCheckpointContext(is_recompute=False, op_output=result)
            if self._policy(context, overload, *args, **kwargs) in _SAVING:
                self._saved.update(self._tape[start:])
        return result


def _checkpoint(original: Callable[..., Any], function: Any = None, *args: Any, **kwargs: Any) -> Any:
    regions, tape = open_regions(), current().tape
    if regions is None or regions.capture is None or tape is None or function is None:
        return original(function, *args, **kwargs)
    regions.break_if_due(at_checkpoint=True)
    capture, start, saved = regions.capture, len(tape), set[Node]()
    policy = getattr(kwargs["context_fn"]()[0], "policy_fn", None) if "context_fn" in kwargs else None
    regions.open_checkpoints += 1
    try:
        with nullcontext() if policy is None else _Policy(policy, tape, saved):
            result = function(*args, **{name: arg for name, arg in kwargs.items() if name not in _OWN_OPTIONS})
    except BreakInCheckpoint:
        if regions.open_checkpoints > 1:
            raise
    else:
        number = len(capture.checkpoints)
        capture.checkpoints |= {node: (number, SAVE if node in saved else RECOMPUTE) for node in tape[start:]}
        return result
    finally:
        regions.open_checkpoints -= 1
    # A checkpoint's function can be run again by its nature. This time the region ends before it.
    capture.undo_since(start)
    return original(function, *args, **kwargs)
