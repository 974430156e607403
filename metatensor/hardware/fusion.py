"""When CUDA runs as one kernel what the CPU runs as several. Each fused kernel keeps less for the backward pass."""

from __future__ import annotations

from ..core.dtypes import DType, float16, float32
from ..core.layout import Layout
from . import releases


def fuses_dropout(probability: float, is_training: bool) -> bool:
    """Whether dropout keeps a mask of bools, and not noise in the input's dtype."""
    return bool(is_training and 0 < probability < 1)


def fuses_rms_norm(input: Layout, weight: Layout | None) -> bool:
    """Whether RMS norm is one kernel, and not a chain of pointwise operators and a mean."""
    return releases.torch_release() >= (2, 9) and (weight is None or weight.dtype == input.dtype)


def fuses_softmax_cast(input: Layout, dtype: DType | None) -> bool:
    """Whether a softmax or log-softmax into `dtype` widens its input as it reads it, and not in a copy first."""
    return input.dtype == float16 and dtype == float32
