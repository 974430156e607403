"""Tensors that hold other tensors: quantised, sparse, logged and the like."""

from __future__ import annotations

import copy
from typing import Any

from ..core.devices import as_device
from ..core.dtypes import as_dtype
from ..core.layout import Layout, contiguous
from ..core.operators import Operator
from ..core.trees import leaves, map_leaves
from ..runtime.errors import ArgumentTypeError
from ..symbolic import Size, total
from .aliases import DeviceLike, DTypeLike, ShapeLike
from .operators import Op
from .shaping import as_sizes
from .tensor import MetaTensor

_METADATA = ("shape", "ndim", "dtype", "device", "nbytes", "size", "stride", "storage_offset", "dim", "numel")


class Wrapper(MetaTensor):
    """A base for tensors that look like `shape` and `dtype` from outside, and consist of inner tensors.

    The inner tensors are passed by keyword and become attributes. Every operator goes to `dispatch`.
    """

    _holds_tensors = True

    def __init__(self, shape: ShapeLike, dtype: DTypeLike, device: DeviceLike = "cpu", **inner: MetaTensor) -> None:
        self._outer = as_sizes(shape), as_dtype(dtype), as_device(device)
        self._inner_names = tuple(inner)
        for name, tensor in inner.items():
            if name in _METADATA:
                raise ArgumentTypeError(f"an inner tensor cannot be named {name}")
            vars(self)[name] = tensor

    def __init_subclass__(cls) -> None:
        for name in _METADATA:
            if getattr(cls, name) is not getattr(Wrapper, name):
                raise ArgumentTypeError(
                    f"{cls.__name__} overrides {name}, which rules would not see; declare it in super().__init__"
                )

    @property
    def _layout(self) -> Layout:
        return contiguous(*self._outer)

    @property
    def inner(self) -> dict[str, MetaTensor]:
        """The inner tensors, by the keywords under which they were passed."""
        return {name: vars(self)[name] for name in self._inner_names}

    @property
    def nbytes(self) -> Size:
        """The bytes of the inner tensors."""
        return total(tensor.nbytes for tensor in self.inner.values())

    def __deepcopy__(self, memo: dict[int, object]) -> Wrapper:
        duplicate = memo[id(self)] = object.__new__(type(self))
        vars(duplicate).update(copy.deepcopy(vars(self), memo))
        return duplicate

    def unwrap(self) -> MetaTensor:
        """The tensor that this one stands for. By default, the only inner tensor."""
        if len(self._inner_names) != 1:
            raise ArgumentTypeError(f"{type(self).__name__} has several inner tensors, so it must define unwrap")
        only: MetaTensor = vars(self)[self._inner_names[0]]
        return only

    def rewrap(self, result: MetaTensor) -> MetaTensor:
        """A result as this class. By default it stays plain if the class defines `unwrap`."""
        if type(self).unwrap is not Wrapper.unwrap:
            return result
        duplicate = object.__new__(type(self))
        vars(duplicate).update(vars(self))
        Wrapper.__init__(duplicate, result.shape, result.dtype, result.device, **{self._inner_names[0]: result})
        return duplicate

    @classmethod
    def dispatch(cls, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Handle an operator on this class. By default, unwrap its tensors, call `op` and rewrap the results."""
        own = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, cls)]
        unwrapped = {id(wrapper): wrapper.unwrap() for wrapper in own}
        plain_args, plain_kwargs = map_leaves(lambda leaf: unwrapped.get(id(leaf), leaf), (args, kwargs))
        result = op(*plain_args, **plain_kwargs)
        for wrapper in own:
            # An in-place operator returns its argument.
            if result is unwrapped[id(wrapper)]:
                if not any(result is inner for inner in wrapper.inner.values()):
                    raise ArgumentTypeError(f"{op} would write to a copy of a {cls.__name__}; handle it in dispatch")
                wrapper._outer = result.shape, result.dtype, result.device
                return wrapper
        return map_leaves(lambda leaf: own[0].rewrap(leaf) if isinstance(leaf, MetaTensor) else leaf, result)

    @classmethod
    def _intercept(cls, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return cls.dispatch(Op(op.name, is_exact=True), args, kwargs)
