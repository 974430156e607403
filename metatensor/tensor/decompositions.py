"""Functions that more than one front end builds from simpler operators, each written once.

They use only the methods in `SupportsTensorOps`, so on PyTorch's tensors autograd sees every step. Where the front ends
record different operators for a step, the step is a parameter. Checking the arguments is left to each front end.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, Self, TypeVar

from ..core.layout import Shape
from ..core.operands import broadcast_shapes, with_size
from ..symbolic import Size


class SupportsReshape(Protocol):
    """What a MetaTensor, a `torch.Tensor` and a traced NumPy array have in common.

    Sizes and dtypes are `Any`, since each has classes of its own for them.
    """

    @property
    def ndim(self) -> int: ...
    @property
    def shape(self) -> tuple[Any, ...]: ...
    def reshape(self, shape: Sequence[Any], /) -> Self: ...
    def __mul__(self, other: Self, /) -> Self: ...


class SupportsTensorOps(SupportsReshape, Protocol):
    """What a MetaTensor and a `torch.Tensor` have in common."""

    @property
    def real(self) -> Self: ...
    def __getitem__(self, key: Any, /) -> Self: ...
    def __sub__(self, other: Self, /) -> Self: ...
    def __truediv__(self, other: Self, /) -> Self: ...
    def amax(self, dim: int, /) -> Self: ...
    def amin(self, dim: int, /) -> Self: ...
    def diagonal(self) -> Self: ...
    def item(self) -> Any: ...
    def max(self) -> Self: ...
    def movedim(self, source: tuple[int, ...], destination: tuple[int, ...], /) -> Self: ...
    def new_zeros(self, size: Sequence[Any], /) -> Self: ...
    def scatter(self, dim: int, index: Self, value: int, /) -> Self: ...
    def scatter_(self, dim: int, index: Self, value: int, /) -> Self: ...
    def sqrt(self) -> Self: ...
    def squeeze(self, dim: int, /) -> Self: ...
    def sum(self, dim: int, /) -> Self: ...
    def to(self, dtype: Any, /) -> Self: ...
    def unsqueeze(self, dim: int, /) -> Self: ...
    def view(self, *shape: int) -> Self: ...


ArrayT = TypeVar("ArrayT", bound=SupportsReshape)
TensorT = TypeVar("TensorT", bound=SupportsTensorOps)

# For each of pooling's per-axis arguments, the value that leaves an axis of size 1 as it is.
_NEUTRAL = {"kernel_size": 1, "stride": 1, "padding": 0, "dilation": 1, "output_size": 1}


def pool(
    call: Callable[..., TensorT | tuple[TensorT, ...]],
    name: str,
    spatial_rank: int,
    input: TensorT,
    per_axis: Mapping[str, Sequence[object] | None],
    *flags: bool | int | None,
) -> tuple[TensorT, ...]:
    """The results of a pooling operator, such as "avg_pool{}d", which `call` runs by name.

    ATen has no 1-D pooling, so one axis is pooled as two. `per_axis` is in the order of the operator's parameters.
    None there is passed as an empty list, which for a stride means the kernel's size.
    """
    arguments = [sizes or [] for sizes in per_axis.values()]
    if spatial_rank == 1:
        arguments = [[] if sizes is None else [_NEUTRAL[role], *sizes] for role, sizes in per_axis.items()]
        input = input.unsqueeze(-2)
    result = call(name.format(max(spatial_rank, 2)), input, *arguments, *flags)
    results = result if isinstance(result, tuple) else (result,)
    return tuple(result.squeeze(-2) for result in results) if spatial_rank == 1 else results


def one_hot(indices: TensorT, num_classes: object, *, in_place: bool) -> TensorT:
    """A new last axis with a 1 at each index. With -1 classes, the largest index decides their number."""
    count = indices.max().item() + 1 if num_classes == -1 else num_classes
    zeros = indices.new_zeros([*indices.shape, count])
    scatter = zeros.scatter_ if in_place else zeros.scatter
    return scatter(-1, indices[..., None], 1)


def diff(call: Callable[..., TensorT], input: TensorT, dim: int, *, bool_operator: str | None) -> TensorT:
    """The first differences along an axis. Bools cannot be subtracted, so for them an operator is named instead."""
    later, earlier = call("slice.Tensor", input, dim, 1, None), call("slice.Tensor", input, dim, 0, -1)
    return later - earlier if bool_operator is None else call(bool_operator, later, earlier)


def matrix_norm(
    input: TensorT,
    ord: float | str,
    dim: Sequence[int],
    keepdim: bool,
    *,
    singular_values: Callable[[TensorT], TensorT],
    absolute_sums: Callable[[TensorT, int], TensorT],
    dtype: object = None,
) -> TensorT:
    """The nuclear norm, or the largest or smallest of the singular values, row sums or column sums."""
    matrices = input.movedim(tuple(dim), (-2, -1))
    if dtype is not None:
        matrices = matrices.to(dtype)
    if ord in ("nuc", 2, -2):
        magnitudes = singular_values(matrices)
    else:
        magnitudes = absolute_sums(matrices, -1 if abs(ord) == math.inf else -2)  # type: ignore[arg-type]
    if isinstance(ord, str):
        result = magnitudes.sum(-1)
    elif ord > 0:
        result = magnitudes.amax(-1)
    else:
        result = magnitudes.amin(-1)
    return result[..., None, None].movedim((-2, -1), tuple(dim)) if keepdim else result


def kron(left: ArrayT, right: ArrayT) -> ArrayT:
    """The Kronecker product: interleave the axes of both, multiply, and merge each pair of axes."""
    rank = max(left.ndim, right.ndim)
    left_shape, right_shape = ((1,) * (rank - operand.ndim) + tuple(operand.shape) for operand in (left, right))
    outer = [part for size in left_shape for part in (size, 1)]
    inner = [part for size in right_shape for part in (1, size)]
    blocks = left.reshape(outer) * right.reshape(inner)
    return blocks.reshape([a * b for a, b in zip(left_shape, right_shape)])


def correlation(covariance: TensorT) -> TensorT:
    """Correlation coefficients from a covariance matrix, or from one variance."""
    if not covariance.ndim:
        return covariance / covariance
    deviations = covariance.diagonal().real.sqrt()
    return covariance / deviations[:, None] / deviations


def along_channels(vector: TensorT, ndim: int) -> TensorT:
    """One number for each channel or class, as a view that broadcasts along axis 1 of a tensor with `ndim` axes."""
    return vector.view(-1, *[1] * (ndim - 2))


def take_along_shape(shape: Sequence[Size], index_shape: Sequence[Size], axis: int) -> Shape:
    """What `take_along_dim` expands both operands to: their broadcast shape, and -1 to keep each one's `axis`."""
    return with_size(broadcast_shapes(with_size(shape, axis, 1), with_size(index_shape, axis, 1)), axis, -1)


def scaled_sizes(sizes: Sequence[Size], scales: Sequence[float]) -> list[Size]:
    """The spatial sizes after interpolation by `scales`."""
    return [math.floor(size * scale) for size, scale in zip(sizes, scales)]


def rot90_flips(turns: int, axes: Sequence[int]) -> list[int]:
    """The axes to flip for so many quarter turns. An odd number of turns swaps the two axes afterwards."""
    if turns % 4 == 0:
        return []
    if turns % 4 == 2:
        return list(axes)
    return [axes[1]] if turns % 4 == 1 else [axes[0]]
