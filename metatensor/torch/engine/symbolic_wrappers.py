"""Making wrappers with symbolic sizes as copies of a template.

PyTorch's C++ calls Python five times for each symbolic number that it is given, and not at all to copy them from
another tensor. The copies share the template's storage in C++. That holds no data, and tells as little about aliases
as one storage for each wrapper would: `FakeStorage` and `QUERIES` answer such questions.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import is_inference_mode_enabled

from ...torch_private import (
    WrapperArguments,
    base_set_data,
    has_function_mode,
    make_wrapper,
    no_python_dispatch,
    no_torch_function,
)


class _Template(torch.Tensor):
    """Holds sizes and strides, and is never an operand. Code that searches the heap does not take it for a fake."""

    __torch_function__ = no_torch_function

    @classmethod
    def __torch_dispatch__(cls, *_: object, **__: object) -> Any:
        return NotImplemented


class SymbolicWrappers:
    """Makes the wrappers of one layout."""

    __slots__ = ("_arguments", "_scalar", "_templates")

    def __init__(self, arguments: WrapperArguments) -> None:
        self._arguments = arguments
        self._scalar = tuple(arguments._replace(size=(), strides=(), storage_offset=0, storage_size=0))
        # A copy is an inference tensor if its template is one, so there is a template for each side of that mode.
        self._templates: dict[bool, torch.Tensor] = {}

    def make(self) -> Any:
        """Return a new wrapper."""
        if has_function_mode():
            # The model's mode would see the copy as a call.
            return make_wrapper(*self._arguments)
        is_inference = is_inference_mode_enabled()
        template = self._templates.get(is_inference)
        if template is None:
            template = self._templates[is_inference] = make_wrapper(*self._arguments._replace(cls=_Template))
        wrapper = make_wrapper(*self._scalar)
        with no_python_dispatch():
            base_set_data(wrapper, template)
        return wrapper
