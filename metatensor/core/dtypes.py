"""Element types. Each is a string too, so `x.dtype == "float32"` works."""

from __future__ import annotations

import sys
from typing import Any

from ..symbolic import SpecError

BOOL, INTEGER, FLOAT, COMPLEX = range(4)
_BY_NAME: dict[str, DType] = {}


class DType(str):
    """`category` orders types for promotion: bool, integer, float, complex."""

    itemsize: int
    category: int

    def __new__(cls, name: str, itemsize: int, category: int) -> DType:
        made = super().__new__(cls, name)
        made.itemsize, made.category = itemsize, category
        return _BY_NAME.setdefault(name, made)

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return as_dtype, (self.name,)

    @property
    def name(self) -> str:
        return str.__str__(self)

    @property
    def is_floating_point(self) -> bool:
        return self.category == FLOAT

    @property
    def is_complex(self) -> bool:
        return self.category == COMPLEX

    @property
    def is_integer(self) -> bool:
        """Whether this is an integer type other than bool."""
        return self.category == INTEGER

    @property
    def is_inexact(self) -> bool:
        """Whether this is a float or complex type."""
        return self.category >= FLOAT

    @property
    def is_signed(self) -> bool:
        return self.category != BOOL and not self.startswith("uint") and self != "float8_e8m0fnu"

    def to_real(self) -> DType:
        return _BY_NAME[f"float{self.itemsize * 4}"] if self.is_complex else self

    def to_complex(self) -> DType:
        return complex64 if self is bfloat16 else _BY_NAME[f"complex{self.to_real().itemsize * 16}"]


bool_ = DType("bool", 1, BOOL)
uint8, uint16, uint32, uint64 = (DType(f"uint{8 * size}", size, INTEGER) for size in (1, 2, 4, 8))
int8, int16, int32, int64 = (DType(f"int{8 * size}", size, INTEGER) for size in (1, 2, 4, 8))
float16, float32, float64 = (DType(f"float{8 * size}", size, FLOAT) for size in (2, 4, 8))
bfloat16 = DType("bfloat16", 2, FLOAT)
complex32, complex64, complex128 = (DType(f"complex{8 * size}", size, COMPLEX) for size in (4, 8, 16))
FLOAT8 = tuple(DType(f"float8_{kind}", 1, FLOAT) for kind in ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz", "e8m0fnu"))
ALL_DTYPES = tuple(_BY_NAME.values())
# ONNX's types of fewer than 8 bits, which are only cast. Each element takes a byte here, as in NumPy.
SUB_BYTE = frozenset(
    [DType(name, 1, INTEGER) for name in ("int2", "uint2", "int4", "uint4")]
    + [DType(name, 1, FLOAT) for name in ("float4_e2m1fn", "float6_e2m3fn", "float6_e3m2fn")]
)

# The groups for which eager PyTorch usually has kernels.
BOOLS = frozenset([bool_])
INTS = frozenset([uint8, int8, int16, int32, int64])
WIDE_UNSIGNED = frozenset([uint16, uint32, uint64])
INDICES = frozenset([int32, int64])
HALVES = frozenset([float16, bfloat16])
FULL_FLOATS = frozenset([float32, float64])
FLOATS = HALVES | FULL_FLOATS
COMPLEXES = frozenset([complex64, complex128])
REALS = INTS | FLOATS
INEXACT = FLOATS | COMPLEXES
NUMBERS = REALS | COMPLEXES
ORDERED = REALS | BOOLS
STANDARD = NUMBERS | BOOLS
ANY_DTYPE = frozenset(ALL_DTYPES)

_SHORT_PREFIXES = {"float": "f", "int": "i", "uint": "u", "complex": "c", "bfloat": "bf"}
_ALIASES = {
    **{
        short + dtype.removeprefix(prefix): dtype
        for prefix, short in [*_SHORT_PREFIXES.items(), ("float", "fp")]
        for dtype in ALL_DTYPES
        if dtype.startswith(prefix)
    },
    "float": float32,
    "double": float64,
    "half": float16,
    "long": int64,
    "int": int32,
    "short": int16,
    "byte": uint8,
    "bool_": bool_,
    "cfloat": complex64,
    "cdouble": complex128,
    "chalf": complex32,
}
_PYTHON_TYPES = {bool: bool_, int: int64, float: float64, complex: complex128}


def as_dtype(value: object) -> DType:
    """A dtype from its name or a usual short form, or from a PyTorch, NumPy or Python type."""
    if isinstance(value, DType):
        return value
    if isinstance(value, type) and value in _PYTHON_TYPES:
        return _PYTHON_TYPES[value]
    name = value.__name__ if isinstance(value, type) else str(value)
    name = name.strip().lower().removeprefix("torch.").removeprefix("numpy.").removeprefix("np.")
    found = _BY_NAME.get(name) or _ALIASES.get(name)
    if found is None:
        import difflib

        close = difflib.get_close_matches(name, _BY_NAME, n=1)
        advice = f"did you mean {close[0]}?" if close else "try float32, bfloat16, int64 or bool"
        raise SpecError(f"unknown dtype {value!r}; {advice}")
    return found


def default_dtype() -> DType:
    """The type of a Python float in a tensor: PyTorch's setting where it is loaded, else float32."""
    setting = getattr(sys.modules.get("torch"), "get_default_dtype", None)
    return float32 if setting is None else as_dtype(setting())
