"""Parameters that hold quantised values or their scales, and so stand for another number of weights than they have."""

from __future__ import annotations

import torch

from ...core.memory_annotations import PackedOperand
from ...core.registry import operator
from ...tracing.dispatch import Recorder, current
from ..engine.fake_tensor import ADAPTER, FakeTensor

# An attribute of the tensor, so that it follows the parameter into a trace and to another device.
_LOGICAL_COUNT = "_metatensor_logical_count"


def packed_parameter(data: torch.Tensor, logical_count: int) -> torch.nn.Parameter:
    """A frozen parameter that counts as this many of the model's weights: none, for a scale."""
    parameter = torch.nn.Parameter(data, requires_grad=False)
    setattr(parameter, _LOGICAL_COUNT, logical_count)
    note_if_packed(parameter, current())
    return parameter


def is_packed(parameter: torch.Tensor) -> bool:
    """Whether `packed_parameter` made this parameter."""
    return _LOGICAL_COUNT in vars(parameter)


def note_if_packed(parameter: torch.Tensor, recorder: Recorder) -> None:
    """Tell a trace what the parameter's present storage stands for."""
    if is_packed(parameter) and isinstance(parameter, FakeTensor) and recorder.tape is not None:
        memory = recorder.memory
        memory.logical_counts[recorder.own(parameter._handle).value.storage] = getattr(parameter, _LOGICAL_COUNT)
        memory.lacks_values = "quantised layers are modelled by their memory alone, and compute no real values"


def note_packed_operand(dense: torch.Tensor, operand: PackedOperand) -> None:
    """Have products with this tensor timed as kernels that read the packed weight for which it stands."""
    recorder = current()
    if isinstance(dense, FakeTensor) and recorder.tape is not None:
        recorder.memory.packed_operands[recorder.own(dense._handle).value.storage] = operand


def note_unpacking(packed: torch.Tensor, dense: torch.Tensor) -> None:
    """Record the kernel that fills a dense weight from its packed values, so that the step's time has it."""
    current().dispatch(operator("_unpack"), (packed, dense), None, ADAPTER)
