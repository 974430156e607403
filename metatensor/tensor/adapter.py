"""How MetaTensors reach dispatch."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ..core.operators import Operator
from ..core.registry import operator
from ..core.tape import Handle, allocate
from ..executors.arrays import is_ndarray, is_torch_tensor, layout_of, to_numpy
from ..executors.folding import CONSTANT_FOLDER
from ..executors.sources import ArraySource
from ..hardware.refusals import require_cuda_kernel
from ..runtime.errors import ArgumentTypeError
from ..symbolic import Term
from ..symbolic.from_sympy import is_sympy, size_from_sympy
from ..tracing.adapter import TensorAdapter
from ..tracing.dispatch import current

if TYPE_CHECKING:
    from .tensor import MetaTensor


class _Intercepted(Exception):
    """Leaves dispatch when it meets a subclass, so that plain tensors pay nothing for the hook."""


class MetaAdapter(TensorAdapter):
    require_kernel = staticmethod(require_cuda_kernel)

    def __init__(self) -> None:
        self.converters = {}
        self.folder = CONSTANT_FOLDER
        self.wrap = wrap

    def lift(self, value: Any) -> Any:
        if type(value) is self.tensor_type or isinstance(value, Term | str):
            return value
        if isinstance(value, self.tensor_type):
            raise _Intercepted(type(value))
        if is_ndarray(value) or is_torch_tensor(value):
            return constant(to_numpy(value))
        if isinstance(value, list | tuple | range):
            return list(value)
        if hasattr(value, "dtype") and hasattr(value, "item"):
            return value.item()
        if is_sympy(value):
            return size_from_sympy(value)
        raise ArgumentTypeError(f"an argument of type {type(value).__name__} cannot be traced")


def wrap(handle: Handle) -> MetaTensor:
    """The MetaTensor for a handle that dispatch or a trace has made."""
    tensor: Any = object.__new__(ADAPTER.tensor_type)
    tensor._handle = handle
    return tensor  # type: ignore[no-any-return]


def constant(array: Any) -> MetaTensor:
    """A tensor with the contents that a NumPy array has now."""
    layout, frozen = layout_of(array), array.copy(order="K")
    return wrap(allocate(layout, None, ArraySource(frozen, layout, is_literal=True)))


def apply(op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any] | None = None) -> Any:
    try:
        return current().dispatch(op, args, kwargs, ADAPTER)
    except _Intercepted as met:
        (subclass,) = met.args
    return subclass._intercept(op, args, kwargs or {})


def call(name: str, /, *args: Any, **kwargs: Any) -> Any:
    return apply(operator(name), args, kwargs)


def tensor_from(name: str, /, *args: Any, **kwargs: Any) -> MetaTensor:
    """Call an operator that has one result, by its name."""
    result: MetaTensor = apply(operator(name), args, kwargs)
    return result


ADAPTER = MetaAdapter()
