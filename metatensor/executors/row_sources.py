"""The inputs of `Program.map` as tasks get them: each task reads its own rows, and nothing is loaded before."""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass
from types import EllipsisType
from typing import Any

import numpy as np

from .arrays import is_torch_tensor, to_numpy
from .mapped_files import mapped_file
from .numpy.registry import Array

Region = tuple[slice, ...]


@dataclass(frozen=True)
class Unread:
    """A region of an array that lies in a file or a store."""

    array: Any
    region: Region


def as_source(array: Any) -> Any:
    """Convert an input to what chunks are sliced from. A mapping that is private to this process stays an array."""
    if is_torch_tensor(array) or isinstance(array, np.generic):
        return to_numpy(array)
    return mapped_file(array) or array


def local_path(place: Any) -> str | None:
    """Where a path, a Zarr store or a Zarr array lies on this machine, if it does."""
    if isinstance(place, str | os.PathLike):
        return os.fspath(place).removeprefix("file://")
    if (zarr := sys.modules.get("zarr")) is None:
        return None
    if isinstance(place, zarr.Array):
        store = local_path(place.store)
        return store and os.path.join(store, place.path)
    if isinstance(place, zarr.storage.FsspecStore) and "file" in place.fs.protocol:
        return str(place.path)
    return str(place.root) if isinstance(place, zarr.storage.LocalStore) else None


def files_behind(array: Any) -> list[str]:
    """The files and stores that an input is read from."""
    if hasattr(array, "dask"):
        # `from_zarr` and `from_array` keep their source in a layer of its own.
        layers = [layer for name, layer in array.dask.layers.items() if name.startswith("original-")]
        return [path for layer in layers for source in layer.values() for path in files_behind(source)]
    path = file.path if (file := mapped_file(array)) is not None else local_path(array)
    return [] if path is None else [os.path.abspath(path)]


def region_of(source: Any, region: Region) -> Array | Unread:
    """Slice an array in memory now, so that only its own rows travel with a task. Others are read in the task."""
    if not isinstance(source, np.ndarray):
        return Unread(source, region)
    # The ellipsis keeps an array of no axes from becoming a scalar.
    index: tuple[slice | EllipsisType, ...] = (*region, ...)
    return source[index]


def read(part: Array | Unread) -> Array:
    """The elements of what `region_of` gave, or of a Dask array's block."""
    return np.asarray(part.array[part.region] if isinstance(part, Unread) else part)
