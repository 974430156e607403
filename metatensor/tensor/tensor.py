"""The tensor class. Methods have PyTorch's names, promotion and strides."""

from __future__ import annotations

import builtins
from collections.abc import Iterator, Sequence
from typing import Any, overload

from ..core import strides
from ..core.checks import require
from ..core.devices import Device, as_device
from ..core.dtypes import DType, as_dtype
from ..core.layout import Layout, Shape
from ..core.operands import axis_of, require_argument
from ..core.promotion import Scalar
from ..core.tape import Handle
from ..runtime.errors import ArgumentTypeError
from ..symbolic import Dim, Size, SpecError, UndecidedError
from ..tracing.dispatch import current
from ..values import on_demand
from . import creation, products, shaping
from .adapter import ADAPTER, call, tensor_from, wrap
from .aliases import Axis, DeviceLike, DTypeLike, MemoryFormat, RealArray, ShapeLike, TensorLike
from .methods import Methods

__all__ = ["MetaTensor", "wrap"]


class MetaTensor(Methods):
    """A shape, strides, a dtype and a device, and no data.

    Its methods have PyTorch's names, promotion and strides. Sizes may be symbolic, and there is no autograd.
    """

    __slots__ = ("__weakref__", "_handle")
    _handle: Handle

    @property
    def _layout(self) -> Layout:
        return self._handle.value.layout

    @property
    def shape(self) -> Shape:
        """The sizes as a plain tuple. Each is an int or a symbolic size."""
        return self._layout.shape

    @property
    def ndim(self) -> builtins.int:
        """The number of axes, which is never symbolic."""
        return len(self._layout.shape)

    @property
    def dtype(self) -> DType:
        """The element type. It is a string too, so `x.dtype == "float32"` works."""
        return self._layout.dtype

    @property
    def device(self) -> Device:
        """Where the tensor is modelled to be. It is a string too, such as "cuda:0"."""
        return self._layout.device

    @property
    def nbytes(self) -> Size:
        """The number of elements times the bytes of each, whatever storage lies behind them."""
        return self._layout.nbytes

    @property
    def is_cuda(self) -> builtins.bool:
        """Whether the tensor is modelled to be on a CUDA device."""
        return self.device.type == "cuda"

    @overload
    def size(self, dim: None = None) -> Shape: ...
    @overload
    def size(self, dim: Axis) -> Size: ...
    def size(self, dim: Axis | None = None) -> Shape | Size:
        """The size of one axis, or the whole shape."""
        return self.shape if dim is None else self.shape[axis_of(dim, self.ndim)]  # type: ignore[arg-type]

    @overload
    def stride(self, dim: None = None) -> Shape: ...
    @overload
    def stride(self, dim: builtins.int) -> Size: ...
    def stride(self, dim: builtins.int | None = None) -> Shape | Size:
        """The step between neighbours along one axis, or a tuple for all axes. It counts elements, not bytes."""
        return self._layout.strides if dim is None else self._layout.strides[axis_of(dim, self.ndim)]

    def storage_offset(self) -> Size:
        """How many elements of the storage lie before this tensor's first."""
        return self._layout.offset

    def dim(self) -> builtins.int:
        """The number of axes."""
        return self.ndim

    def numel(self) -> Size:
        """The number of elements, which is symbolic if a size is."""
        return self._layout.numel

    def element_size(self) -> builtins.int:
        """The bytes of one element."""
        return self.dtype.itemsize

    itemsize = property(element_size)
    nelement, ndimension = numel, dim

    def is_contiguous(self, memory_format: MemoryFormat | None = None) -> builtins.bool:
        """Whether the elements lie without gaps in row-major order, or in the order of `memory_format`."""
        return strides.is_contiguous_exactly(self._layout, shaping.format_name(memory_format))

    def is_floating_point(self) -> builtins.bool:
        """Whether the dtype is a real floating-point type."""
        return self.dtype.is_floating_point

    def is_complex(self) -> builtins.bool:
        """Whether the dtype is complex."""
        return self.dtype.is_complex

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._layout})"

    def __len__(self) -> builtins.int:
        if not self.shape:
            raise ArgumentTypeError("a 0-d tensor has no length")
        return builtins.int(self.shape[0])

    def __iter__(self) -> Iterator[MetaTensor]:
        return iter(shaping.unbind(self) if len(self) else ())

    def __deepcopy__(self, memo: dict[builtins.int, object]) -> MetaTensor:
        return shaping.clone(self)

    def item(self) -> Any:
        """The only element: a number if the contents are known, else a symbol that a run binds."""
        return call("_local_scalar_dense", self)

    def tolist(self) -> Any:
        """The elements as nested lists of what `item` gives. Symbolic sizes get pinned."""
        return [row.tolist() for row in self] if self.shape else self.item()

    def __bool__(self) -> builtins.bool:
        return builtins.bool(self.item())

    def __int__(self) -> builtins.int:
        return builtins.int(self.item())

    def __float__(self) -> builtins.float:
        return builtins.float(self.item())

    def __array__(self, dtype: Any = None, copy: builtins.bool | None = None) -> Any:
        known = on_demand.constant_array(self._handle.value, current().decider, ADAPTER.folder)
        if known is None:
            raise UndecidedError(f"{self!r} has no data to make a NumPy array of; Program.run computes values")
        return known.astype(dtype or known.dtype)

    def to(
        self,
        *targets: DTypeLike | DeviceLike | MetaTensor,
        dtype: DTypeLike | None = None,
        device: DeviceLike | None = None,
        copy: builtins.bool = False,
        memory_format: MemoryFormat | None = None,
        non_blocking: builtins.bool = False,
    ) -> MetaTensor:
        """A copy with another dtype, device or memory format, or the tensor itself if nothing changes.

        By position it takes a dtype, a device, both, or a tensor that has them. `non_blocking` has no effect.
        """
        for target in targets:
            if isinstance(target, MetaTensor):
                dtype, device = target.dtype, target.device
                continue
            try:
                device = as_device(target)
            except SpecError:
                dtype = as_dtype(target)
        wanted = creation.options(dtype or self.dtype, self.device if device is None else device)
        memory_format = shaping.format_name(memory_format)
        keeps_format = memory_format in (None, strides.PRESERVE) or strides.is_contiguous(self._layout, memory_format)
        if wanted == {"dtype": self.dtype, "device": self.device} and keeps_format and not copy:
            return self
        return tensor_from("_to_copy", self, **wanted, memory_format=memory_format)

    def type(self, dtype: DTypeLike) -> MetaTensor:
        """`to(dtype)`. Unlike PyTorch's, it needs its argument."""
        return self.to(dtype=dtype)

    def type_as(self, other: MetaTensor) -> MetaTensor:
        """`to(other)`: this tensor with the dtype and device of `other`."""
        return self.to(other)

    def cuda(self, device: DeviceLike | None = None) -> MetaTensor:
        """A copy on a modelled GPU, the first by default, or the tensor itself if it is there."""
        target = as_device("cuda" if device is None else device)
        require_argument(target.type == "cuda", "cuda: {} is no GPU", target)
        return self.to(device=target)

    def cpu(self) -> MetaTensor:
        """A copy on the CPU, or the tensor itself if it is there."""
        return self.to(device="cpu")

    def float(self) -> MetaTensor:
        """A copy as float32, or the tensor itself if it has that dtype."""
        return self.to(dtype="float32")

    def double(self) -> MetaTensor:
        """A copy as float64, or the tensor itself if it has that dtype."""
        return self.to(dtype="float64")

    def half(self) -> MetaTensor:
        """A copy as float16, or the tensor itself if it has that dtype."""
        return self.to(dtype="float16")

    def bfloat16(self) -> MetaTensor:
        """A copy as bfloat16, or the tensor itself if it has that dtype."""
        return self.to(dtype="bfloat16")

    def long(self) -> MetaTensor:
        """A copy as int64, or the tensor itself if it has that dtype."""
        return self.to(dtype="int64")

    def int(self) -> MetaTensor:
        """A copy as int32, or the tensor itself if it has that dtype."""
        return self.to(dtype="int32")

    def short(self) -> MetaTensor:
        """A copy as int16, or the tensor itself if it has that dtype."""
        return self.to(dtype="int16")

    def byte(self) -> MetaTensor:
        """A copy as uint8, or the tensor itself if it has that dtype."""
        return self.to(dtype="uint8")

    def bool(self) -> MetaTensor:
        """A copy as bool, or the tensor itself if it has that dtype."""
        return self.to(dtype="bool")

    def new_empty(
        self, *size: ShapeLike, dtype: DTypeLike | None = None, device: DeviceLike | None = None
    ) -> MetaTensor:
        """An uninitialised tensor of this `size`, by default with this tensor's dtype and device."""
        return tensor_from("new_empty", self, shaping.size_list(size), **creation.options(dtype, device))

    def new_zeros(
        self, *size: ShapeLike, dtype: DTypeLike | None = None, device: DeviceLike | None = None
    ) -> MetaTensor:
        """Zeros of this `size`, by default with this tensor's dtype and device."""
        return tensor_from("new_zeros", self, shaping.size_list(size), **creation.options(dtype, device))

    def new_ones(
        self, *size: ShapeLike, dtype: DTypeLike | None = None, device: DeviceLike | None = None
    ) -> MetaTensor:
        """Ones of this `size`, by default with this tensor's dtype and device."""
        return tensor_from("new_ones", self, shaping.size_list(size), **creation.options(dtype, device))

    def new_full(
        self, size: ShapeLike, fill_value: Scalar, *, dtype: DTypeLike | None = None, device: DeviceLike | None = None
    ) -> MetaTensor:
        """A tensor of this `size` filled with one value, by default with this tensor's dtype and device."""
        return tensor_from("new_full", self, shaping.size_list([size]), fill_value, **creation.options(dtype, device))

    def new_tensor(
        self, data: TensorLike, *, dtype: DTypeLike | None = None, device: DeviceLike | None = None
    ) -> MetaTensor:
        """A constant made from `data`, by default with this tensor's dtype and device."""
        return creation.tensor(data, dtype=dtype or self.dtype, device=self.device if device is None else device)

    @property
    def T(self) -> MetaTensor:
        """A view with all axes in reverse order."""
        return shaping.permute(self, range(self.ndim)[::-1])

    @property
    def mT(self) -> MetaTensor:
        """A view with the last two axes swapped."""
        return shaping.transpose(self, -2, -1)

    @property
    def mH(self) -> MetaTensor:
        """A conjugated view with the last two axes swapped."""
        return self.mT.conj()

    @property
    def real(self) -> MetaTensor:
        """The real parts, or the tensor itself if it is not complex."""
        return tensor_from("view_as_real", self.resolve_conj())[..., 0] if self.dtype.is_complex else self

    @property
    def imag(self) -> MetaTensor:
        """The imaginary parts of a complex tensor."""
        return tensor_from("view_as_real", self.resolve_conj())[..., 1]

    def conj(self) -> MetaTensor:
        """A view whose elements read conjugated, or the tensor itself if it is not complex."""
        return tensor_from("_conj", self) if self.dtype.is_complex else self

    def resolve_conj(self) -> MetaTensor:
        """A copy in which the conjugation of a `conj` view is carried out, or else the tensor itself."""
        return shaping.clone(self) if self._layout.conj else self

    def view_as(self, other: MetaTensor) -> MetaTensor:
        """`view(other.shape)`."""
        return shaping.view(self, other.shape)

    def reshape_as(self, other: MetaTensor) -> MetaTensor:
        """`reshape(other.shape)`."""
        return shaping.reshape(self, other.shape)

    def expand_as(self, other: MetaTensor) -> MetaTensor:
        """`expand(other.shape)`."""
        return shaping.expand(self, other.shape)

    def order(self, *dims: Dim | Sequence[Dim]) -> MetaTensor:
        """Turn named axes back into leading positions. A tuple of Dims becomes one axis."""
        require(not dims, "order: no axis is bound to {}", dims)
        return self

    def __rmatmul__(self, other: RealArray) -> MetaTensor:
        return products.matmul(ADAPTER.lift(other), self)


ADAPTER.tensor_type = MetaTensor
