"""The tensors that a file holds: initializers, and the values of `Constant` nodes."""

from __future__ import annotations

from functools import cached_property

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from ..core.devices import CPU
from ..core.dtypes import SUB_BYTE, uint8
from ..core.layout import Layout, contiguous
from ..core.tape import Source
from ..runtime.errors import FormatError, UnsupportedOpError
from ..runtime.foreign_text import printable
from ..symbolic import Size, product
from ..tensor.creation import arange
from ..tensor.tensor import MetaTensor
from .dtypes import dtype_of
from .elements import KEPT_DTYPES, MOST_ELEMENTS, Elements, as_tensor, is_small
from .files import ExternalData

_MOST_BYTES = 2**62
_INDICES_AND_MASKS = (ir.DataType.INT64, ir.DataType.INT32, ir.DataType.BOOL)


class Weight(Source):
    """One stored tensor. Its bytes are read when they are first needed."""

    def __init__(self, name: str, stored: ir.TensorProtocol, external: ExternalData) -> None:
        self.name, self._stored, self._external = name, stored, external
        self.shape: tuple[int, ...] = tuple(stored.shape.dims)  # type: ignore[arg-type]
        self.is_external = isinstance(stored, ir.ExternalTensor)
        if min(self.shape, default=0) < 0 or int(product(self.shape)) > _MOST_BYTES:
            raise FormatError(f"the weight {printable(name)} has the impossible shape {list(self.shape)[:8]}")
        self.code = stored.dtype
        if isinstance(stored, ir.ExternalTensor):
            external.check(stored)
        self.is_learned = self.code not in _INDICES_AND_MASKS and self.shape not in ((), (1,))
        # What follows from a literal is a constant, and it takes no memory.
        self.is_literal = is_small(self.shape) and not self.is_learned

    @property
    def layout(self) -> Layout:
        """That of the storage. Elements of fewer than 8 bits lie packed in bytes."""
        dtype = dtype_of(self.code)
        return (
            contiguous([self._stored.nbytes], uint8, CPU) if dtype in SUB_BYTE else contiguous(self.shape, dtype, CPU)
        )

    @property
    def is_small(self) -> bool:
        """Whether the walk can compute with the elements themselves."""
        return is_small(self.shape, MOST_ELEMENTS) and dtype_of(self.code) in KEPT_DTYPES

    @cached_property
    def elements(self) -> Elements:
        return Elements.of(self.read().view(self.code.numpy()).tolist(), self.shape, dtype_of(self.code))

    def read(self) -> NDArray[np.uint8]:
        return self._bytes

    @cached_property
    def _bytes(self) -> NDArray[np.uint8]:
        if isinstance(self._stored, ir.ExternalTensor):
            return self._external.bytes_of(self._stored)
        try:
            data = np.frombuffer(self._stored.tobytes(), np.uint8)
        except (ValueError, TypeError, OverflowError, AssertionError) as error:
            raise FormatError(f"the weight {printable(self.name)} is damaged: {error}") from None
        if len(data) != self._stored.nbytes:
            raise FormatError(
                f"the weight {printable(self.name)} needs {self._stored.nbytes} bytes, and has {len(data)}"
            )
        return data

    def unpacked(self, storage: MetaTensor) -> MetaTensor:
        """The weight with its own dtype and shape, from a tensor with its `layout`."""
        dtype = dtype_of(self.code)
        if dtype not in SUB_BYTE:
            return storage
        if 8 % self.code.bitwidth:
            raise UnsupportedOpError(f"weights of {dtype} are not supported")
        return unpack_bits(storage, self.code.bitwidth, product(self.shape)).view(dtype).reshape(self.shape)


def unpack_bits(packed: MetaTensor, bits: int, count: Size) -> MetaTensor:
    """The first `count` codes of `bits` bits along the last axis of bytes, the lowest bits first."""
    codes = packed.unsqueeze(-1).bitwise_right_shift(arange(0, 8, bits, dtype=uint8)) & (2**bits - 1)
    return as_tensor(codes.flatten(-2).narrow(-1, 0, count))
