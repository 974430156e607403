"""The files and the cluster of `metatensor run --over`."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from ..executors.numpy.registry import working_dtype
from ..graph.io.outputs import require_not_output, reserving
from ..graph.structure import instances
from ..runtime.errors import FormatError, RunError
from ..symbolic import SpecError
from .arrays import map_array

try:
    import dask.array as da
    import zarr
    from distributed import Client, KilledWorker

    from ..executors.zarr_stores import require_replaceable, store
except ModuleNotFoundError as error:
    message = f"--over needs {error.name}; install metatensor with its extra [dask]"
    raise ModuleNotFoundError(message, name=error.name) from None


def open_array(path: str) -> Any:
    """A Zarr array or a mapped .npy file, by its full path, since the workers open it too. Nothing is read yet."""
    if not os.path.isdir(path):
        return map_array(path)
    require_not_output(path)
    try:
        return zarr.open_array(os.path.abspath(path), mode="r")
    except Exception as error:
        raise FormatError(f"cannot read {path} as a Zarr array: {error}") from error


@contextmanager
def reserving_store(path: str | None) -> Iterator[str]:
    """Refuse an output that cannot be written, before any work is done."""
    if path is None or not path.rstrip("/").lower().endswith(".zarr"):
        raise SpecError("--over streams its results into a Zarr store; name one, as in -o out.zarr")
    with reserving(path, require_replaceable):
        yield path


@contextmanager
def cluster_at(address: str | None) -> Iterator[Client | None]:
    """Connect to a Dask scheduler for the length of the block. With no address, yield None: threads do the work."""
    if address is None:
        yield None
        return
    try:
        client = Client(address)
    except (OSError, ValueError) as error:
        raise RunError(f"cannot reach a Dask scheduler at {address}: {error}") from error
    with client:
        try:
            yield client
        except KilledWorker as error:
            raise RunError(f"workers died on one chunk; if they ran out of memory, lower --memory ({error})") from error


def stream_arrays(result: Any, path: str, client: Client | None) -> dict[str, str]:
    """Write the result's lazy arrays to a Zarr store, and describe them. One bare array becomes the store's root."""
    arrays = {}
    for name, array in instances(da.Array, result).items():
        arrays[name] = array if array.dtype.isbuiltin == 1 else array.astype(working_dtype(np.dtype(array.dtype)))
    store(arrays, path, client)
    return {name or "output": f"{array.dtype}{list(array.shape)}" for name, array in arrays.items()}
