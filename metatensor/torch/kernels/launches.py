"""Putting a kernel that is not run on the tape."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ...core.operators import Operator
from ...hardware.fused_kernels import LAUNCH
from ...symbolic import UndecidedError
from ...tracing.dispatch import current
from ..engine.fake_tensor import ADAPTER
from ..engine.symbols import term_of


def stand_in_for(package: str) -> None:
    """State in the trace's assumptions that a model of this package's kernels took their place."""
    recorder = current()
    if not recorder.decider.records:
        raise UndecidedError(f"{package} was imported during a trace, so this is a stand-in that computes no values")
    recorder.memory.assume(f"A model of what {package} allocates and saves stands in for its kernels.")


def record(operator: Operator, *args: Any) -> Any:
    """Call one of the operators that compute no values."""
    recorder = current()
    recorder.memory.lacks_values = recorder.memory.lacks_values or "it calls a kernel that is modelled and not run"
    return recorder.dispatch(operator, args, None, ADAPTER)


def launch(written: Sequence[Tensor | None], read: Sequence[Tensor | None], flops: Any = 0) -> None:
    """Record a kernel that fills some tensors from others. One that it updates belongs among both."""
    outputs, inputs = ([tensor for tensor in tensors if tensor is not None] for tensors in (written, read))
    record(LAUNCH, outputs, inputs, term_of(flops))
