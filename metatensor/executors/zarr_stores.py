"""Streaming lazy arrays into a Zarr store, which takes the place of an earlier one only once it is whole."""

from __future__ import annotations

import json
import os
import shutil
import sys
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import dask.array as da
import zarr
from dask.base import compute, persist
from dask.diagnostics.progress import ProgressBar
from distributed import Client, progress

from ..graph.io.outputs import FileError, FilePath, replacing_folder
from .dask import current_workers

_METADATA, _CHUNKS = "zarr.json", "c"
# The attribute in which a store lists the arrays that a run wrote to it.
_OUTPUTS = "metatensor_outputs"


def require_replaceable(path: FilePath) -> None:
    """Refuse a folder that holds more than the results of an earlier run, since replacing it deletes everything."""
    root = Path(path)
    if not root.exists() or (root.is_dir() and not any(root.iterdir())):
        return
    if not any((root / name).is_file() for name in (_METADATA, ".zarray", ".zgroup")):
        raise FileError(f"cannot write {path}: it exists, and is no Zarr store")
    if (other := _other_data(root)) is not None:
        raise FileError(f"cannot write {path}: the store holds {other}, which would be lost; name another output")


def _other_data(root: Path) -> str | None:
    """What a store holds beside the results that it lists."""
    try:
        attributes = json.loads((root / _METADATA).read_bytes())["attributes"]
        arrays = [root / name for name in attributes.pop(_OUTPUTS)]
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return "data that is not marked as the result of a run"
    if attributes:
        return f"the attribute {next(iter(attributes))}"
    nodes = {root, *arrays, *[group for array in arrays for group in array.parents if group.is_relative_to(root)]}
    own = nodes | {node / _METADATA for node in nodes} | {array / _CHUNKS for array in arrays}
    others = [entry for node in nodes if node.is_dir() for entry in node.iterdir() if entry not in own]
    return str(min(others).relative_to(root)) if others else None


@dataclass(frozen=True)
class _Target:
    """An array of a store that is being written."""

    array: Any
    folder: str

    def __setitem__(self, region: Any, values: Any) -> None:
        try:
            self.array[region] = values
        finally:
            # A cluster's task may outlive a run that failed, and its write then makes the deleted folder again.
            if not os.path.exists(os.path.join(self.folder, _METADATA)):
                shutil.rmtree(self.folder, ignore_errors=True)
                raise FileError(f"cannot write {self.folder}: it is gone, or not on a file system that workers share")


def store(arrays: Mapping[str, da.Array], path: str, client: Client | None) -> None:
    """Compute the arrays into a group, by their names. The name "" makes the store that one array."""
    with replacing_folder(path, require_replaceable) as folder:
        marked: dict[str, Any] = {"attributes": {_OUTPUTS: list(arrays)}, "zarr_format": 3}
        root = None if "" in arrays else zarr.create_group(folder, **marked)
        sources = []
        targets: list[Any] = []
        for name, array in arrays.items():
            # Each task writes whole chunks of the store, so that no two write to one file.
            chunks = tuple(max(int(size), 1) for size in array.chunksize)
            sources.append(array.rechunk(array.chunksize) if array.size else array)
            if root is None:
                created = zarr.create_array(folder, shape=array.shape, dtype=array.dtype, chunks=chunks, **marked)
            else:
                created = root.create_array(name, shape=array.shape, dtype=array.dtype, chunks=chunks)
            targets.append(_Target(created, folder))
        _compute(da.store(sources, targets, lock=False, compute=False), client)


def _compute(writes: object, client: Client | None) -> None:
    """Compute the writes, with a progress bar on standard error. No thread of ours is left writing afterwards."""
    if client is None:
        with ProgressBar(out=sys.stderr), ThreadPoolExecutor(current_workers().threads) as pool:
            compute(writes, scheduler="threads", pool=pool)
        return
    futures = client.futures_of(pending := persist(writes))
    try:
        progress(futures, notebook=False)
        print(file=sys.stderr)
        compute(pending)
    finally:
        client.cancel(futures)
