"""Lets einops work on MetaTensors. einops finds the backend among the subclasses of its base."""

from __future__ import annotations

import importlib
from typing import Any

from . import creation, products, shaping
from .tensor import MetaTensor

_Base: Any = importlib.import_module("einops._backends").AbstractBackend


class MetaTensorBackend(_Base):  # type: ignore[misc]
    framework_name = "metatensor"

    def is_appropriate_type(self, tensor: object) -> bool:
        return isinstance(tensor, MetaTensor)

    def shape(self, x: MetaTensor) -> Any:
        return x.shape

    def reshape(self, x: MetaTensor, shape: Any) -> MetaTensor:
        return shaping.reshape(x, shape)

    def transpose(self, x: MetaTensor, axes: Any) -> MetaTensor:
        return shaping.permute(x, axes)

    def reduce(self, x: MetaTensor, operation: str, axes: Any) -> Any:
        return getattr(x, {"min": "amin", "max": "amax"}.get(operation, operation))(axes)

    def stack_on_zeroth_dimension(self, tensors: Any) -> MetaTensor:
        return shaping.stack(tensors)

    def add_axis(self, x: MetaTensor, new_position: int) -> MetaTensor:
        return shaping.unsqueeze(x, new_position)

    def add_axes(self, x: MetaTensor, n_axes: int, pos2len: dict[int, Any]) -> MetaTensor:
        for position in sorted(pos2len):
            x = shaping.unsqueeze(x, position)
        return shaping.expand(x, [pos2len.get(axis, -1) for axis in range(n_axes)])

    def tile(self, x: MetaTensor, repeats: Any) -> MetaTensor:
        return shaping.repeat(x, repeats)

    def concat(self, tensors: Any, axis: int) -> MetaTensor:
        return shaping.cat(tensors, axis)

    def arange(self, start: Any, stop: Any) -> MetaTensor:
        return creation.arange(start, stop)

    def is_float_type(self, x: MetaTensor) -> bool:
        return x.dtype.is_floating_point

    def einsum(self, pattern: str, *operands: MetaTensor) -> MetaTensor:
        return products.einsum(pattern, *operands)
