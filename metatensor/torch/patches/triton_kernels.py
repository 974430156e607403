"""Launches of Triton kernels, which are recorded and not run.

A kernel allocates nothing and decides no shape: it fills tensors that its caller has made.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch

from ...core.layout import Layout
from ...core.operators import Operator
from ...core.trees import leaves
from ...runtime.patching import Patch
from ...tracing.dispatch import current
from ...values import transfers
from ..engine.fake_tensor import ADAPTER, FakeTensor

LIBRARY = "triton.runtime"
_FILLS = (transfers.filled, transfers.ones)


def _rule(written: list[Layout], read: list[Layout]) -> None:
    """A launch has no result."""


# It counts as random so that no value is ever computed from what the tensors held before.
_LAUNCH = Operator("triton::launch", _rule, mutates=("written",), random=True)


def patches() -> list[Patch]:
    """Patch the launch of a plain kernel, and of one that would first time its configurations."""
    runtime = sys.modules[LIBRARY]
    return [Patch(runtime.JITFunction, "run", _launch), Patch(runtime.Autotuner, "run", _launch)]


def _launch(original: Callable[..., Any], kernel: object, /, *args: Any, **kwargs: Any) -> None:
    record_launch(*args, **kwargs)


def record_launch(*args: Any, **kwargs: Any) -> None:
    """Put a launch with these arguments on the tape."""
    recorder = current()
    recorder.memory.assume(
        "Triton kernels were not run or checked. Each is taken to fill the tensors that it is given."
    )
    recorder.memory.lacks_values = "it launches a Triton kernel"
    tensors = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, FakeTensor)]
    written = [tensor for tensor in tensors if _may_be_written(tensor)]
    read = [tensor for tensor in tensors if not _may_be_written(tensor)]
    if tensors:
        recorder.dispatch(_LAUNCH, (written, read), None, ADAPTER)


def _may_be_written(tensor: FakeTensor) -> bool:
    """Whether a kernel may fill it. Weights are only read, as are integers with a meaning, such as labels."""
    if tensor.is_floating_point():
        return not isinstance(tensor, torch.nn.Parameter)
    storage = tensor._handle.value.storage
    is_blank = storage.known is None
    return is_blank or any(node.call.operator.values in _FILLS for node in storage.history[-1:])
