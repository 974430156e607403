"""Memory-mapped arrays by their files, so that another process can map them too."""

from __future__ import annotations

import mmap
import os
import platform
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ..runtime.errors import RunError
from .numpy.registry import Array

_COMPARED_BYTES = 1 << 24


class FileIdentity(NamedTuple):
    """What tells a file from one that has taken its name."""

    host: str
    inode: int
    modified: int

    @classmethod
    def of(cls, status: os.stat_result) -> FileIdentity:
        return cls(platform.node(), status.st_ino, status.st_mtime_ns)

    def matches(self, other: FileIdentity) -> bool:
        """Whether both are one file: by inode, or by time on another machine, which may number files its own way."""
        return self.inode == other.inode or (self.host != other.host and self.modified == other.modified)


@dataclass(frozen=True)
class MappedFile:
    """A memory-mapped array by its file. A pickled `np.memmap` would carry the data along."""

    path: str
    identity: FileIdentity
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype[Any]
    # The caller's mapping, which keeps its contents if the file is replaced. Other processes lack it.
    original: Array | None

    def __getitem__(self, region: tuple[slice, ...]) -> Array:
        # Each read has a mapping of its own, so that its pages leave the worker's memory when its task ends.
        with suppress(FileNotFoundError), open(self.path, "rb") as file:
            if self.identity.matches(FileIdentity.of(os.fstat(file.fileno()))):
                data = np.memmap(file, np.uint8, "r")
                return np.ndarray(self.shape, self.dtype, data, self.offset, self.strides)[region]
        if self.original is None:
            raise RunError(f"a worker lacks the file that was mapped as {self.path}; it is gone or replaced")
        return self.original[region]

    def __getstate__(self) -> dict[str, Any]:
        return vars(replace(self, original=None))


def mapped_file(array: Any) -> MappedFile | None:
    """Describe the file behind an array. None unless it is a shared mapping of a file that still has its name."""
    root = array
    while isinstance(root, np.ndarray) and not isinstance(root.base, mmap.mmap):
        root = root.base
    if not isinstance(root, np.memmap) or root.mode == "c" or not root.filename or not array.size:
        return None
    path = os.path.realpath(root.filename)
    try:
        identity = FileIdentity.of(os.stat(path))
        if not _is_mapped_from(root, path):
            return None
    except OSError:
        return None
    offset = root.offset + array.ctypes.data - root.ctypes.data
    return MappedFile(path, identity, offset, array.shape, array.strides, array.dtype, array)


def _is_mapped_from(root: np.memmap[Any, Any], path: str) -> bool:
    """Whether an array maps the file that is now at `path`: by Linux's list of mappings, or else by contents."""
    try:
        with open("/proc/self/maps", "rb") as listing:
            mappings = [line.rstrip(b"\n").split(maxsplit=5) for line in listing]
    except OSError:
        return _has_same_contents(root, path)
    for addresses, *_, name in mappings:
        start, end = (int(address, 16) for address in addresses.split(b"-"))
        if start <= root.ctypes.data < end:
            return name == os.fsencode(path)
    return False


def _has_same_contents(root: np.memmap[Any, Any], path: str) -> bool:
    mapped = np.asarray(root).ravel("K").view(np.uint8)
    with open(path, "rb") as file:
        file.seek(root.offset)
        pieces = (mapped[start : start + _COMPARED_BYTES] for start in range(0, len(mapped), _COMPARED_BYTES))
        return all(file.read(len(piece)) == piece.tobytes() for piece in pieces)
