"""Random generators on the modelled card."""

from __future__ import annotations

import copy
import weakref
from typing import Any

import torch

from ... import torch_private

_RealGenerator = torch.Generator
_on_card: weakref.WeakValueDictionary[int, Generator] = weakref.WeakValueDictionary()


class _AnyGenerator(type(_RealGenerator)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, _RealGenerator)


class Generator(_RealGenerator, metaclass=_AnyGenerator):
    """A generator that may say that it is on the GPU. Fake operators draw nothing from it."""

    modelled_device: torch.device
    _offset = 0

    def __new__(cls, device: torch.device | str | int = "cpu") -> Any:
        if torch.device(device).type != "cuda":
            return _RealGenerator(device)
        made = _RealGenerator.__new__(cls)
        made.modelled_device = torch.device(device)
        _on_card[torch_private.generator_id(made)] = made
        return made

    def __init__(self, device: torch.device | str | int = "cpu") -> None:
        super().__init__()

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self.modelled_device

    @staticmethod
    def is_on_card(generator: torch.Generator) -> bool:
        """Dispatch hands over a plain object in place of one of these, so it is known by its identity in C++."""
        return torch_private.generator_id(generator) in _on_card

    def clone_state(self) -> torch.Generator:
        return copy.copy(self)

    def __reduce__(self) -> tuple[Any, ...]:
        """PyTorch's own would make the copy on the host."""
        return Generator, (self.modelled_device,), super().__reduce__()[2]

    def get_offset(self) -> int:
        return self._offset

    def set_offset(self, offset: int) -> Generator:
        self._offset = offset
        return self
