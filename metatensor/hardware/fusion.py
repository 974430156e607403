"""Fused kernels: those that CUDA runs where the CPU runs several, and those that `torch.compile` generates."""

from __future__ import annotations

from ..core.devices import Device
from ..core.dtypes import DType, float16, float32
from ..core.layout import Layout, Shape, contiguous, dense_strides
from ..core.operators import Family, Operator
from ..core.strides import like
from ..symbolic import product
from . import releases

# What CUDA graphs allocate lies in a pool of its own, as what a stream allocates does. So they count as this stream.
GRAPH_STREAM = -1


def _allocation(shape: Shape, strides: Shape, dtype: DType, device: Device) -> Layout:
    return Layout(shape, strides, dtype, device)


def _fused_kernel(moved: list[Layout]) -> None:
    """Each operand has as many bytes as the kernel reads or writes of its buffer."""


def _collective(received: Layout, sent: list[Layout]) -> None:
    """Other ranks fill a tensor. Inductor must neither look into that nor drop what this rank sends."""


def _flex_attention(
    query: Layout, key: Layout, value: Layout, others: list[Layout], share: float
) -> tuple[Layout, ...]:
    """The result, and each row's log-sum-exp and largest score. The kernel computes this `share` of all scores."""
    shape, rows = (*query.shape[:-1], value.shape[-1]), contiguous(query.shape[:-1], float32, query.device)
    order = sorted(range(query.ndim), key=lambda axis: (axis == query.ndim - 1, -int(query.strides[axis])))
    return Layout(shape, dense_strides(shape, order), query.dtype, query.device), rows, rows


def _flex_attention_backward(
    query: Layout, key: Layout, value: Layout, others: list[Layout], share: float, trained: list[Layout]
) -> tuple[Layout, ...]:
    return tuple(map(like, (query, key, value, *trained)))


def _flex_flops(query: Layout, key: Layout, value: Layout, share: float) -> int:
    scores = int(product(query.shape[:-1]) * key.shape[-2])
    return round(2 * scores * share) * int(query.shape[-1] + value.shape[-1])


def _flex_backward_flops(query: Layout, key: Layout, value: Layout, share: float) -> int:
    """Five products, where the forward pass has two: the scores are computed again."""
    return 5 * _flex_flops(query, key, value, share) // 2


# They compute no values, so they are not among the registered operators.
ALLOCATION = Operator("inductor::buffer", _allocation, uninitialized=True)
FUSED_KERNEL = Operator("inductor::fused_kernel", _fused_kernel)
FLEX_ATTENTION = Operator("inductor::flex_attention", _flex_attention, flops=_flex_flops, family=Family.ATTENTION)
FLEX_ATTENTION_BACKWARD = Operator(
    "inductor::flex_attention_backward", _flex_attention_backward, flops=_flex_backward_flops, family=Family.ATTENTION
)
COLLECTIVE = Operator("inductor::collective", _collective, mutates=("received",), random=True)
COMPILED_OPERATORS = ALLOCATION, FUSED_KERNEL, COLLECTIVE, FLEX_ATTENTION, FLEX_ATTENTION_BACKWARD


def fuses_dropout(probability: float, is_training: bool) -> bool:
    """Whether dropout keeps a mask of bools, and not noise in the input's dtype."""
    return bool(is_training and 0 < probability < 1)


def fuses_rms_norm(input: Layout, weight: Layout | None) -> bool:
    """Whether RMS norm is one kernel, and not a chain of pointwise operators and a mean."""
    return releases.torch_release() >= (2, 9) and (weight is None or weight.dtype == input.dtype)


def fuses_softmax_cast(input: Layout, dtype: DType | None) -> bool:
    """Whether a softmax or log-softmax into `dtype` widens its input as it reads it, and not in a copy first."""
    return input.dtype == float16 and dtype == float32
