"""Semaphores and shared memory without /dev/shm, for DataLoader workers under Landlock.

Landlock cannot allow new files in a folder and protect the old ones, and people stage data sets in /dev/shm.
"""

from __future__ import annotations

import _multiprocessing
import ctypes
import mmap
import multiprocessing.synchronize
import os
import tempfile
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from ...runtime.patching import replace
from ..guards.libc import call
from ..hooks import when_imported

# Room for a `sem_t`, which has 32 bytes in glibc and up to 128 in musl.
_SEMAPHORE_BYTES = 128


def install() -> None:
    """Keep both in temporary files."""
    vars(multiprocessing.synchronize)["_multiprocessing"] = SimpleNamespace(SemLock=_Semaphores())
    replace(multiprocessing.synchronize.SemLock, "__getstate__", _with_file_name)
    when_imported("_posixshmem", _in_python)
    when_imported("torch", _in_pytorch)


# By a semaphore's address: its file, and the mapping, which must stay.
_mapped: dict[int, tuple[str, mmap.mmap]] = {}


class _Semaphores:
    """Makes multiprocessing's own semaphore objects, around a `sem_t` that lies in a mapped file."""

    def __call__(self, kind: int, value: int, most: int, name: str, unlink: bool) -> Any:
        with tempfile.NamedTemporaryFile(prefix="semaphore", delete=False) as file:
            file.truncate(_SEMAPHORE_BYTES)
        semaphore = self._rebuild(0, kind, most, file.name)
        call("sem_init", semaphore.handle, 1, value)
        return semaphore

    def _rebuild(self, handle: int, kind: int, most: int, name: str) -> Any:
        with open(name, "r+b") as file:
            memory = mmap.mmap(file.fileno(), _SEMAPHORE_BYTES)
        address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        _mapped[address] = name, memory
        return _multiprocessing.SemLock._rebuild(address, kind, most, None)


def _with_file_name(original: Callable[[Any], tuple[Any, ...]], lock: object) -> tuple[Any, ...]:
    """The state that a spawned process rebuilds a semaphore from."""
    address, kind, most, _ = original(lock)
    return address, kind, most, _mapped[address][0]


def _in_python(module: Any) -> None:
    def path_of(name: str) -> str:
        return os.path.join(tempfile.gettempdir(), name.lstrip("/"))

    module.shm_open = lambda name, flags, mode=0o777: os.open(path_of(name), flags, mode)
    module.shm_unlink = lambda name: os.unlink(path_of(name))


def _in_pytorch(torch: Any) -> None:
    from ... import torch_private

    def new_shared(nbytes: int) -> Any:
        descriptor = os.memfd_create("batch")
        try:
            os.ftruncate(descriptor, max(nbytes, 1))
            return torch_private.map_shared_storage(descriptor, nbytes)
        finally:
            os.close(descriptor)

    def share(original: Callable[[Any], Any], storage: Any) -> Any:
        if not storage.is_shared():
            # The copy lives as long as the storage, since its descriptor is handed on later.
            storage.shared_copy = storage = new_shared(storage.nbytes()).copy_(storage)
        return original(storage)

    allocate, move = torch_private.shared_storage_functions()
    replace(*allocate, lambda original, nbytes: new_shared(nbytes))
    replace(*move, share)
    # The other strategy needs named files in /dev/shm.
    torch.multiprocessing.set_sharing_strategy = lambda strategy: None
