"""What dispatch needs to know of a front end's tensors."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from ..core.tape import Call, Handle, TracedTensor
from ..values.on_demand import ConstantFolder


class TensorAdapter:
    """Converts between a front end's tensors and numbers, and the handles and terms that dispatch works with."""

    # Its instances are `TracedTensor`s.
    tensor_type: type[Any]
    # Turn the front end's own sizes, dtypes and the like into what rules take, by exact type.
    converters: Mapping[type, Callable[[Any], Any]]
    wrap: Callable[[Handle], Any]
    # Computes a tensor's contents when the model asks for them.
    folder: ConstantFolder

    def lift(self, value: object) -> Any:
        """An argument of any other type as a tensor of this front end, or as a plain value."""
        raise NotImplementedError

    def is_deterministic(self) -> bool:
        """Whether kernels are refused that may give other results each time."""
        return False

    def require_kernel(self, call: Call, is_deterministic: bool) -> bool:
        """Refuse a call that its rule takes and its device does not. Return whether `is_deterministic` has a say."""
        return False

    def rebind(self, tensor: TracedTensor, handle: Handle) -> None:
        """Give a tensor another layout or storage."""
        tensor._handle = handle

    def number(self, term: object) -> Any:
        """A number, perhaps symbolic, as the user's code should see it."""
        return term
