"""Small tensors whose elements are known, as numbers or as formulas in the sizes.

Exported models compute their shapes in such tensors: `Shape`, then `Gather`, `Mul`, `Concat` and `Reshape`. That
arithmetic is done during the walk and leaves nothing on the tape. An `Elements` becomes a MetaTensor only when an
operator needs one.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ..core.dtypes import BOOLS, FULL_FLOATS, INTS, DType, float16, int64
from ..core.layout import Shape
from ..executors.arrays import numpy_dtype
from ..runtime.errors import ArgumentTypeError, UnsupportedOpError
from ..symbolic import Cond, Size, Term, product, where
from ..symbolic.scope import current as current_decider
from ..tensor.adapter import ADAPTER, constant
from ..tensor.creation import full
from ..tensor.shaping import stack
from ..tensor.tensor import MetaTensor
from ..values.on_demand import constant_array

MOST_ELEMENTS = 64
_MOST_READ = 1 << 14
KEPT_DTYPES = INTS | BOOLS | FULL_FLOATS | {float16}


class Elements:
    """A NumPy array of Python numbers, sizes and conditions, with the dtype that they have in the model.

    It has the few methods of MetaTensor that only move elements, so that an operator is written once for both.
    """

    __slots__ = ("_constant", "array", "dtype")

    def __init__(self, array: NDArray[np.object_], dtype: DType) -> None:
        self.array, self.dtype = array, dtype
        self._constant: MetaTensor | None = None

    @classmethod
    def of(cls, items: Iterable[Any], shape: Sequence[Size] | None = None, dtype: DType = int64) -> Elements:
        """The items in row-major order. Without a shape they make a vector."""
        flat = np.fromiter(items, object)
        return cls(flat if shape is None else flat.reshape(tuple(map(int, shape))), dtype)

    @property
    def shape(self) -> Shape:
        return self.array.shape

    @property
    def ndim(self) -> int:
        return self.array.ndim

    @property
    def items(self) -> list[Any]:
        """The elements in row-major order, simplified by what the trace has assumed."""
        items, decider = self.array.ravel().tolist(), current_decider()
        return list(map(decider.simplify, items)) if decider.rewrites_sizes else items

    def numel(self) -> int:
        return self.array.size

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"

    def tensor(self) -> MetaTensor:
        """The MetaTensor with these contents. One with formulas in it is computed by the program."""
        if self._constant is not None:
            return self._constant
        items = self.array.ravel().tolist()
        if not any(isinstance(item, Term) for item in items):
            self._constant = constant(self.array.astype(numpy_dtype(self.dtype)))
            return self._constant
        numbers = [where(item, 1, 0) if isinstance(item, Cond) else item for item in items]
        if all(number is numbers[0] for number in numbers):
            return full(self.shape, numbers[0], dtype=self.dtype)
        return stack([full((), number, dtype=self.dtype) for number in numbers]).reshape(self.shape)

    def reshape(self, shape: Sequence[Size]) -> Shaped:
        if all(type(size) is int and size >= -1 for size in shape):
            try:
                return Elements(self.array.reshape(shape), self.dtype)
            except ValueError:
                pass  # The rule says why.
        return self.tensor().reshape(shape)

    def unsqueeze(self, axis: int) -> Elements:
        return Elements(np.expand_dims(self.array, axis), self.dtype)

    def permute(self, axes: Sequence[int]) -> Elements:
        return Elements(self.array.transpose(axes), self.dtype)

    def expand(self, shape: Sequence[Size]) -> Shaped:
        if not is_small(shape):
            return self.tensor().expand(shape)
        return Elements(np.broadcast_to(self.array, tuple(map(int, shape))), self.dtype)


Shaped: TypeAlias = MetaTensor | Elements


def is_small(shape: Sequence[Size], most: int = MOST_ELEMENTS) -> bool:
    """Whether the sizes are plain numbers, and make few elements."""
    return all(type(size) is int and 0 <= size <= most for size in shape) and int(product(shape)) <= most


def as_shaped(value: object) -> Shaped:
    """The value, if it is a tensor of either kind and no sequence."""
    if not isinstance(value, MetaTensor | Elements):
        raise ArgumentTypeError(f"a tensor is needed, not {'nothing' if value is None else 'a sequence'}")
    return value


def as_tensor(value: object) -> MetaTensor:
    """A tensor of either kind as a MetaTensor."""
    shaped = as_shaped(value)
    return shaped.tensor() if isinstance(shaped, Elements) else shaped


def as_elements(value: object) -> Elements:
    """Read a tensor's elements. Each that the data decide becomes a symbol, the same one at every reading."""
    tensor = as_shaped(value)
    if isinstance(tensor, Elements):
        return tensor
    shape = [int(size) for size in tensor.shape]
    if math.prod(shape) > _MOST_READ:
        raise UnsupportedOpError(f"{math.prod(shape):,} numbers are too many to read as sizes")
    known = constant_array(tensor._handle.value, current_decider(), ADAPTER.folder)
    if known is not None:
        return Elements.of(known.ravel().tolist(), shape, tensor.dtype)
    if math.prod(shape) == 1:
        return Elements.of([tensor.item()], shape, tensor.dtype)
    flat = tensor.reshape(-1)
    return Elements.of([flat[index].item() for index in range(math.prod(shape))], shape, tensor.dtype)
