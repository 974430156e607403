"""What every quantised format describes: the tensors that it stores, and what its kernels allocate."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from ...core.memory_annotations import NO_MEMORY, PackedOperand
from ...torch.trace.packed_parameters import note_packed_operand, note_unpacking
from ...tracing.dispatch import current


class Stored(NamedTuple):
    """One of the tensors that together hold a matrix."""

    shape: tuple[int, ...]
    dtype: torch.dtype


class Matrix(NamedTuple):
    """A packed weight during a call: its values, and the shape and dtype that it had before it was packed."""

    packed: Tensor
    shape: tuple[int, ...]
    dtype: torch.dtype
    operand: PackedOperand

    def dequantized(self, dtype: torch.dtype, fused_rows: int = 0) -> Tensor:
        """A dense copy. Its values are not computed. A product of at most `fused_rows` rows is timed without it."""
        dense = self.packed.new_empty(self.shape, dtype=dtype)
        note_unpacking(self.packed, dense)
        if fused_rows:
            note_packed_operand(dense, self.operand._replace(most_rows=fused_rows))
        return dense

    def unpacked_in_kernel(self, dtype: torch.dtype) -> Tensor:
        """A dense operand that takes no memory, for a product whose real kernel reads the packed values."""
        operand = self.packed.new_empty(self.shape, dtype=dtype)
        current().label(operand, NO_MEMORY, "")
        # Under autograd, the backward pass would multiply by this operand too.
        if not torch.is_grad_enabled():
            note_packed_operand(operand, self.operand)
        return operand


class Format(ABC):
    """By default, each product dequantises its weight into a copy, in the forward and in the backward pass."""

    # Whether the forward pass makes that copy.
    dequantizes = True
    # Whether the layer holds on to its input until the autograd graph is freed.
    keeps_input = False
    # The bytes of experts that the backward pass dequantises at once, if that is more than one expert.
    expert_chunk_bytes = 0

    @property
    def product_dtype(self) -> str | None:
        """Either "float8" or "int8" if the input is quantised too, and the product runs at that rate."""
        return None

    @abstractmethod
    def stored(self, rows: int, columns: int, dtype: torch.dtype) -> dict[str, Stored]:
        """The tensors for a weight of `rows` outputs and `columns` inputs. `packed` holds the values themselves."""

    def compute_dtype(self, input_dtype: torch.dtype) -> torch.dtype:
        """The dtype to which the layer casts its input. The result is cast back."""
        return input_dtype

    def forward(self, x: Tensor, weight: Matrix, bias: Tensor | None) -> Tensor:
        return linear(x, weight.dequantized(x.dtype), bias)

    def infer(self, x: Tensor, weight: Matrix, bias: Tensor | None) -> Tensor:
        """The forward pass outside training, where a library may have a faster kernel."""
        return self.forward(x, weight, bias)

    def backward(self, gradient: Tensor, weight: Matrix) -> Tensor:
        """The gradient of the input."""
        return gradient @ weight.dequantized(gradient.dtype)


def fused_product(x: Tensor, weight: Matrix, bias: Tensor | None) -> Tensor:
    """A kernel such as Marlin, which expands the weight as it reads. Others make a dense copy, so that is counted."""
    dense = weight.packed.new_empty(weight.shape, dtype=x.dtype)
    note_packed_operand(dense, weight.operand)
    return linear(x, dense, bias)


def low_precision_product(x: Tensor, weight: Matrix, bias: Tensor | None, bits: int, group_size: int | None) -> Tensor:
    """Quantise the input too, with a float32 scale for each group or row, and multiply without a dense weight."""
    *leading, columns = x.shape
    values = x.new_empty((*leading, ceil_div(columns * bits, 8)), dtype=torch.uint8)
    scales = x.new_empty((*leading, ceil_div(columns, group_size or columns)), dtype=torch.float32)
    with torch.autocast(x.device.type, enabled=False):
        result = linear(x, weight.unpacked_in_kernel(x.dtype), bias)
    del values, scales
    return result


def ceil_div(count: int, size: int) -> int:
    """How many groups of `size` hold `count` things."""
    return -(-count // size)
