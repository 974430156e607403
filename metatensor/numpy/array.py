"""The look-alike of `ndarray`."""

from __future__ import annotations

import dis
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt

from ..core.tape import Handle
from ..executors.folding import CONSTANT_FOLDER
from ..runtime.errors import ArgumentTypeError, UnsupportedOpError
from ..symbolic import Size, Term, UndecidedError
from ..tensor.adapter import wrap
from ..tensor.tensor import MetaTensor
from ..tracing.dispatch import current
from ..values import on_demand
from .dtypes import DTypeLike
from .errors import with_numpy_errors
from .ordering import Flags, in_order

ArrayLike: TypeAlias = "Array | MetaTensor | Term | npt.ArrayLike | Sequence[ArrayLike]"
# What `conversion.implements` has registered, by the name under which NumPy has it, such as "sum" or "linalg.solve".
FUNCTIONS: dict[str, Callable[..., Any]] = {}


def registered_name(function: Callable[..., object]) -> str:
    """The key in `FUNCTIONS` for one of NumPy's own. `np.emath.sqrt` and `np.strings.add` have namesakes."""
    for submodule in "linalg", "fft", "scimath", "strings", "char", "polynomial":
        if submodule in function.__module__:
            return f"{submodule}.{function.__name__}"
    return function.__name__


def _method(name: str) -> Callable[..., Any]:
    """A method that is the NumPy function of this name."""
    return lambda self, *args, **kwargs: FUNCTIONS[name](self, *args, **kwargs)


def _references(left: object, right: object) -> tuple[int, int]:
    return sys.getrefcount(left), sys.getrefcount(right)


class _Probe:
    def __add__(self, other: object) -> tuple[int, int]:
        return _references(self, other)


# The reference counts that an operator sees for temporaries. NumPy computes into those instead of allocating.
_TEMPORARY_LEFT, _TEMPORARY_RIGHT = _Probe() + _Probe()


def _is_borrowed(operand: object) -> bool:
    """Whether an operand may be held without a counted reference, as by a variable or `sum` from Python 3.14 on."""
    if sys.version_info < (3, 14):
        return False
    caller = sys._getframe(2)
    is_operator = dis.opname[caller.f_code.co_code[caller.f_lasti]].startswith(("BINARY_OP", "UNARY_"))
    return not is_operator or any(variable is operand for variable in caller.f_locals.values())


class _Operators(NamedTuple):
    """The three methods of one Python operator, such as `__add__`, `__radd__` and `__iadd__`."""

    forward: Callable[[Array, ArrayLike], Array]
    reflected: Callable[[Array, ArrayLike], Array]
    in_place: Callable[[Array, ArrayLike], Array]


def _operators(ufunc: np.ufunc, reuses: bool = False) -> _Operators:
    """Make a ufunc's operator methods. With `reuses`, the result may take a temporary's memory, as in `a * b + c`."""
    commutes = ufunc in (np.add, np.multiply, np.bitwise_and, np.bitwise_or, np.bitwise_xor)

    def forward(self: Array, other: ArrayLike) -> Array:
        own_count, other_count = _references(self, other)
        spare: ArrayLike | None = None
        if reuses and own_count <= _TEMPORARY_LEFT and not _is_borrowed(self):
            spare = self
        elif reuses and commutes and other_count <= _TEMPORARY_RIGHT and not _is_borrowed(other):
            spare = other
        return _apply_operator(ufunc, self, other, spare)

    def reflected(self: Array, other: ArrayLike) -> Array:
        own_count, _ = _references(self, other)
        is_spare = reuses and commutes and own_count <= _TEMPORARY_LEFT and not _is_borrowed(self)
        return _apply_operator(ufunc, other, self, self if is_spare else None)

    def in_place(self: Array, other: ArrayLike) -> Any:
        return ufunc(self, other) if self._is_scalar else ufunc(self, other, out=self)

    return _Operators(forward, reflected, in_place)


def _apply_operator(ufunc: np.ufunc, left: ArrayLike, right: ArrayLike, spare: ArrayLike | None) -> Array:
    from .ufuncs import apply_operator

    result: Array = apply_operator(ufunc, left, right, spare)
    return result


def _unary(ufunc: np.ufunc) -> Callable[[Any], Any]:
    def apply(self: Array) -> Any:
        count, _ = _references(self, None)
        is_spare = count <= _TEMPORARY_LEFT and self._owns_data and self.dtype.kind in "if" and not _is_borrowed(self)
        return ufunc(self, out=self) if is_spare else ufunc(self)

    return apply


class Array:
    """An array without data. `_is_scalar` marks what would be a NumPy scalar, which nothing changes in place."""

    __slots__ = ("_is_scalar", "_tensor")
    device = "cpu"

    def __init__(self, tensor: MetaTensor, is_scalar: bool = False) -> None:
        self._tensor, self._is_scalar = tensor, is_scalar

    @property
    def _handle(self) -> Handle:
        return self._tensor._handle

    @property
    def _owns_data(self) -> bool:
        """Whether it is the only tensor over a storage that the trace made."""
        is_shared = sys.getrefcount(self._tensor._handle) > 2 or sys.getrefcount(self._tensor) > 2
        return (
            self._handle.owner is None
            and bool(self.shape)
            and not is_shared
            and self._handle.value.storage.tape is not None
        )

    @property
    def shape(self) -> tuple[Size, ...]:
        return self._tensor.shape

    @shape.setter
    def shape(self, shape: Any) -> None:
        self._tensor = self.reshape(shape, copy=False)._tensor

    @property
    def ndim(self) -> int:
        return self._tensor.ndim

    @property
    def size(self) -> Size:
        return self._tensor.numel()

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(self._tensor.dtype.name)

    @property
    def itemsize(self) -> int:
        return self._tensor.dtype.itemsize

    @property
    def nbytes(self) -> Size:
        return self._tensor.nbytes

    @property
    def strides(self) -> tuple[Size, ...]:
        return tuple(step * self.itemsize for step in self._tensor.stride())

    @property
    def base(self) -> Array | None:
        owner = self._handle.owner
        return None if owner is None else Array(wrap(owner))

    @property
    def flags(self) -> Flags:
        return Flags(self._tensor)

    T = property(_method("transpose"))
    mT = property(_method("matrix_transpose"))
    real = property(_method("real"))
    imag = property(_method("imag"))
    flat = property(lambda self: _Flat(self), lambda self, value: _Flat(self).__setitem__(..., value))

    def __getattr__(self, name: str) -> Any:
        # NumPy probes for its protocols, such as `__array_interface__`, and expects an AttributeError.
        if not name.startswith("_") or name in ("__dlpack__", "__dlpack_device__"):
            real = self.dtype.type if self._is_scalar else np.ndarray
            if hasattr(real, name):
                raise UnsupportedOpError(f"{real.__name__}.{name} cannot be traced")
        raise AttributeError(f"an array has no attribute {name!r}")

    def __repr__(self) -> str:
        return f"Array({self._tensor._layout})"

    def __format__(self, spec: str) -> str:
        return repr(self)

    def __hash__(self) -> int:
        if not self._is_scalar:
            raise TypeError("an array cannot be a key or the member of a set")
        return hash(complex(self) if self.dtype.kind in "fc" else int(self))

    def __len__(self) -> int:
        return len(self._tensor)

    def __iter__(self) -> Iterator[Array]:
        if not self.ndim:
            raise ArgumentTypeError("a 0-d array has nothing to iterate over")
        return self._rows()

    def _rows(self) -> Iterator[Array]:
        """Yield the rows. It is a generator, so that `np.iterable` pins no size."""
        for row in range(len(self)):
            yield self[row]

    def __contains__(self, item: ArrayLike) -> bool:
        return bool(np.any(self == item))

    def __round__(self, ndigits: int | None = None) -> Any:
        if not self._is_scalar:
            raise ArgumentTypeError("`round` takes a scalar; an array has the method `round`")
        return round(self.item()) if ndigits is None else self.round(ndigits)

    def __trunc__(self) -> Any:
        return math.trunc(self.item())

    def __floor__(self) -> Any:
        return math.floor(self.item())

    def __ceil__(self) -> Any:
        return math.ceil(self.item())

    def __copy__(self, memo: object = None) -> Any:
        return self.copy("K")

    __deepcopy__ = __copy__

    @with_numpy_errors
    def item(self, *index: Any) -> Any:
        if len(index) == 1 and isinstance(index[0], tuple):
            return self.item(*index[0])
        if len(index) == 1:
            return self.ravel()[index]._tensor.item()
        return (self[index] if index else self)._tensor.item()

    def tolist(self) -> Any:
        return self._tensor.tolist()

    def __bool__(self) -> bool:
        return bool((self != 0 if self.dtype.kind == "c" else self).item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __complex__(self) -> complex:
        return complex(float(self.real), float(self.imag) if self.dtype.kind == "c" else 0.0)

    def __index__(self) -> int:
        if self.shape or self.dtype.kind not in "iu":
            raise ArgumentTypeError(f"{self!r} is no single integer")
        return int(self.item())

    def __array__(self, dtype: DTypeLike = None, copy: bool | None = None) -> Any:
        known = on_demand.constant_array(self._handle.value, current().decider, CONSTANT_FOLDER)
        if known is None:
            raise UndecidedError(f"this code needs the data of {self!r}, and a trace has none", place=current().place())
        return known.astype(dtype or known.dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        from .ufuncs import apply_ufunc

        return apply_ufunc(ufunc, method, *inputs, **kwargs)

    def __array_function__(
        self, function: Callable[..., object], types: object, args: Sequence[object], kwargs: dict[str, object]
    ) -> Any:
        if (name := registered_name(function)) not in FUNCTIONS:
            raise UnsupportedOpError(f"np.{name} cannot be traced")
        return FUNCTIONS[name](*args, **kwargs)

    def __array_namespace__(self, /, *, api_version: str | None = None) -> ModuleType:
        from . import array_api
        from .real_arrays import note_namespace_request

        note_namespace_request(sys._getframe(1))
        return array_api

    def to_device(self, device: object, /, *, stream: object = None) -> Array:
        return self

    def reshape(self, *shape: Any, **options: Any) -> Any:
        return FUNCTIONS["reshape"](self, shape[0] if len(shape) == 1 else shape, **options)

    def transpose(self, *axes: Any) -> Any:
        return FUNCTIONS["transpose"](self, axes[0] if len(axes) == 1 else axes or None)

    def flatten(self, order: str = "C") -> Any:
        return Array(in_order(self._tensor, order)).copy().reshape(-1)

    def copy(self, order: str = "C") -> Any:
        return FUNCTIONS["copy"](self, order)

    def view(self, dtype: DTypeLike = None, type: type | None = None) -> Any:
        return FUNCTIONS["ndarray.view"](self, *[candidate for candidate in (dtype, type) if candidate is not None])

    def is_integer(self) -> bool:
        if not self._is_scalar or self.dtype.kind not in "iuf":
            raise AttributeError("only a real scalar has the method 'is_integer'")
        return self.dtype.kind != "f" or bool(self % 1 == 0)

    def fill(self, value: ArrayLike) -> None:
        self[...] = value

    def sort(self, axis: int = -1, *args: Any, **options: Any) -> None:
        self[...] = np.sort(self, axis, *args, **options)

    def partition(self, kth: ArrayLike, axis: int = -1, *args: Any, **options: Any) -> None:
        self[...] = FUNCTIONS["partition"](self, kth, axis, *args, **options)

    def put(self, indices: ArrayLike, values: ArrayLike, mode: str = "raise") -> None:
        if mode != "raise":
            raise UnsupportedOpError(f"ndarray.put cannot be traced in the mode {mode!r}")
        self.flat[indices] = values

    def compress(self, condition: ArrayLike, *args: Any, **options: Any) -> Any:
        return FUNCTIONS["compress"](condition, self, *args, **options)

    __getitem__ = _method("__getitem__")
    __setitem__ = _method("__setitem__")
    conj = conjugate = lambda self: np.conjugate(self) if self.dtype.kind == "c" else self
    all = _method("all")
    any = _method("any")
    argmax = _method("argmax")
    argmin = _method("argmin")
    argsort = _method("argsort")
    astype = _method("astype")
    argpartition = _method("argpartition")
    choose = _method("choose")
    clip = _method("clip")
    cumprod = _method("cumprod")
    cumsum = _method("cumsum")
    diagonal = _method("diagonal")
    dot = _method("dot")
    max = _method("max")
    mean = _method("mean")
    min = _method("min")
    nonzero = _method("nonzero")
    prod = _method("prod")
    ravel = _method("ravel")
    repeat = _method("repeat")
    round = _method("round")
    searchsorted = _method("searchsorted")
    squeeze = _method("squeeze")
    std = _method("std")
    sum = _method("sum")
    swapaxes = _method("swapaxes")
    take = _method("take")
    trace = _method("trace")
    var = _method("var")

    __add__, __radd__, __iadd__ = _operators(np.add, reuses=True)
    __sub__, __rsub__, __isub__ = _operators(np.subtract, reuses=True)
    __mul__, __rmul__, __imul__ = _operators(np.multiply, reuses=True)
    __truediv__, __rtruediv__, __itruediv__ = _operators(np.divide, reuses=True)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators(np.floor_divide, reuses=True)
    __pow__, __rpow__, __ipow__ = _operators(np.power, reuses=True)
    __and__, __rand__, __iand__ = _operators(np.bitwise_and, reuses=True)
    __or__, __ror__, __ior__ = _operators(np.bitwise_or, reuses=True)
    __xor__, __rxor__, __ixor__ = _operators(np.bitwise_xor, reuses=True)
    __mod__, __rmod__, __imod__ = _operators(np.remainder)
    __lshift__, __rlshift__, __ilshift__ = _operators(np.left_shift)
    __rshift__, __rrshift__, __irshift__ = _operators(np.right_shift)
    __matmul__, __rmatmul__, __imatmul__ = _operators(np.matmul)
    __divmod__ = _operators(np.divmod).forward
    __rdivmod__ = _operators(np.divmod).reflected
    __eq__ = _operators(np.equal).forward  # type: ignore[assignment]
    __ne__ = _operators(np.not_equal).forward  # type: ignore[assignment]
    __lt__ = _operators(np.less).forward
    __le__ = _operators(np.less_equal).forward
    __gt__ = _operators(np.greater).forward
    __ge__ = _operators(np.greater_equal).forward
    __neg__ = _unary(np.negative)
    __pos__ = _unary(np.positive)
    __abs__ = _unary(np.absolute)
    __invert__ = _unary(np.invert)


class _Flat:
    """The elements in a row. Unlike `ravel`, it is written through whatever the strides are."""

    def __init__(self, array: Array) -> None:
        self._array = array

    def __len__(self) -> int:
        return int(self._array.size)

    def __iter__(self) -> Iterator[Array]:
        return iter(self._array.flatten())  # type: ignore[no-any-return]

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and hasattr(np.flatiter, name):
            raise UnsupportedOpError(f"flatiter.{name} cannot be traced")
        raise AttributeError(f"a flat iterator has no attribute {name!r}")

    def __array__(self, dtype: DTypeLike = None, copy: bool | None = None) -> Any:
        return self._array.flatten().__array__(dtype)

    def __getitem__(self, key: Any) -> Any:
        return self._array.ravel()[key].copy()[()]

    def __setitem__(self, key: object, value: Any) -> None:
        from .conversion import as_array

        elements = self._array.flatten()
        # Values that are too few are repeated.
        elements[key] = FUNCTIONS["resize"](as_array(value), elements[key].shape) if np.ndim(value) else value
        self._array[...] = elements.reshape(self._array.shape)
