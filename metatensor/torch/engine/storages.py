"""What `untyped_storage()` gives for a fake tensor. PyTorch's own would not be shared between views."""

from __future__ import annotations

import torch

from ...core.memory_annotations import PARAMETERS, TEMPORARIES, Label
from ...core.registry import operator
from ...core.tape import Storage
from ...torch_private import StorageLookalike
from ...tracing.adapter import TensorAdapter
from ...tracing.dispatch import current
from .symbols import to_torch
from .trace_state import trace_state


def address_of(storage: Storage) -> int:
    """A number that stands for a storage's address."""
    return id(storage) << 16


class FakeStorage(StorageLookalike):
    """The methods of `torch.UntypedStorage` that need no data. FSDP frees and regains memory through `resize_`."""

    def __init__(self, tensor: torch.Tensor, storage: Storage, adapter: TensorAdapter) -> None:
        super().__init__(id(storage))
        self._tensor, self._storage, self._adapter = tensor, storage, adapter
        self.device = tensor.device

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FakeStorage) and other._storage is self._storage

    def __hash__(self) -> int:
        return id(self._storage)

    def nbytes(self) -> int:
        """A `SymInt` if the size is symbolic, as PyTorch's own gives."""
        nbytes: int = to_torch(trace_state().resized.get(self._storage, self._storage.nbytes))
        return nbytes

    size = nbytes

    def __len__(self) -> int:
        return int(self.nbytes())

    def element_size(self) -> int:
        return 1

    def data_ptr(self) -> int:
        return address_of(self._storage)

    def as_tensor(self, dtype: torch.dtype) -> torch.Tensor:
        """All of it, on one axis."""
        return self._tensor.detach().as_strided([self.nbytes() // self._tensor.element_size()], [1], 0).view(dtype)

    def resize_(self, nbytes: int) -> FakeStorage:
        trace_state().resized[self._storage] = nbytes
        labels = current().memory.labels
        if self._storage in labels and labels[self._storage].kind == PARAMETERS:
            # A parameter whose memory comes and goes is a gathered copy of the one that a rank keeps.
            labels[self._storage] = Label(TEMPORARIES, "")
        current().dispatch(operator("_resize_storage"), (self._tensor, nbytes), None, self._adapter)
        return self
