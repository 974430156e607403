"""ONNX's element types as ours, and back."""

from __future__ import annotations

from functools import cache

import onnx_ir as ir

from ..core.dtypes import DType, as_dtype
from ..runtime.errors import UnsupportedOpError

_WITHOUT_NUMBERS = (ir.DataType.UNDEFINED, ir.DataType.STRING)


@cache
def dtype_of(code: int) -> DType:
    """The dtype for a number of `TensorProto.DataType`. Raises `UnsupportedOpError` for strings."""
    if code not in list(ir.DataType) or code in _WITHOUT_NUMBERS:
        what = "strings" if code == ir.DataType.STRING else f"the element type {int(code)}"
        raise UnsupportedOpError(f"tensors of {what} are not supported")
    return as_dtype(ir.DataType(code).numpy().name)


@cache
def code_of(dtype: DType) -> ir.DataType:
    """The member of `TensorProto.DataType` for a dtype."""
    return next(code for code in ir.DataType if code not in _WITHOUT_NUMBERS and code.numpy().name == dtype)
