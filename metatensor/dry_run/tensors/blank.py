"""Fake tensors that stand for data which a dry run does not have."""

from __future__ import annotations

import torch

from ...core.registry import operator
from ...torch.engine.fake_tensor import ADAPTER, FakeTensor
from ...tracing.dispatch import current
from .recorder import ScriptRecorder


def blank_tensor(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device | str | int) -> torch.Tensor:
    """A fake tensor of any size on any device, whose values are made up."""
    recorder = current()
    assert isinstance(recorder, ScriptRecorder)
    options = {"dtype": dtype, "device": torch.device(device)}
    blank: FakeTensor = recorder.dispatch(operator("empty.memory_format"), (list(shape),), options, ADAPTER)
    recorder.contents.note_host_data(blank._handle.value, None)
    return blank
