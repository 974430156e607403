"""The array files of `metatensor run`."""

from __future__ import annotations

import zipfile
from collections.abc import Callable, Sequence
from typing import IO, Any

import numpy as np

from ..api.program import Program, graph_of
from ..executors.arrays import is_torch_tensor, to_numpy
from ..executors.binding import match_inputs
from ..executors.numpy.registry import widened
from ..executors.sparse import as_jagged_array, as_sparse_array
from ..graph.io.outputs import FileFormat, replacing, require_not_output, starts_with
from ..graph.structure import KEEP, Rebuilder
from ..runtime.errors import FormatError, RunError
from ..symbolic import SpecError
from ..workloads.inputs import split_name


def _is_archive(file: IO[bytes]) -> bool:
    """Whether a file is an .npz archive, and not another zip file such as a checkpoint of PyTorch's."""
    return zipfile.is_zipfile(file) and all(name.endswith(".npy") for name in zipfile.ZipFile(file).namelist())


_ARRAY = FileFormat("a NumPy array", (".npy",), starts_with(np.lib.format.MAGIC_PREFIX))
_ARCHIVE = FileFormat("an archive of NumPy arrays", (".npz",), _is_archive)


def array_format(path: str | None) -> FileFormat:
    """The format in which results are written to this path."""
    return _ARRAY if path is not None and path.lower().endswith(".npy") else _ARCHIVE


def inputs_in_order(program: Program, inputs: Sequence[str], read: Callable[[str], Any]) -> list[Any]:
    """The arrays of the `--input` options. All go by position, since an input may have the name of an option."""
    # An ONNX model's inputs may have any names, as `input:0`.
    names = {given.name for given in program.inputs}
    pairs = [
        text.split("=", 1) if text.partition("=")[0] in names and "=" in text else split_name(text) for text in inputs
    ]
    given = [(name, read(str(path))) for name, path in pairs]
    named = {name: array for name, array in given if name}
    if len(named) < sum(name is not None for name, _ in given):
        raise SpecError("two inputs have the same name")
    matched = match_inputs(graph_of(program), [array for name, array in given if not name], named)
    return [matched[given] for given in program.inputs]


def read_array(path: str) -> Any:
    # Mapping finds a header that promises more than the file holds before anything is allocated.
    return np.array(map_array(path))


def map_array(path: str) -> Any:
    require_not_output(path)
    try:
        return np.lib.format.open_memmap(path, "r")  # type: ignore[no-untyped-call,unused-ignore]
    except Exception as error:
        raise FormatError(f"cannot read {path} as a .npy file: {getattr(error, 'strerror', None) or error}") from error


def write_arrays(result: Any, path: str | None) -> dict[str, str]:
    """Write the result's arrays, and describe them. Types that .npy lacks become float32.

    A path that ends in .npy gets the one array. Any other gets an .npz archive of them, by their paths in the result.
    """
    arrays = {}

    def collect(item: Any, name: str) -> Any:
        if (sparse := as_sparse_array(item)) is not None:
            for key, part in (sparse.parts | {"shape": np.array(sparse.shape)}).items():
                collect(part, f"{name or 'output'}.{key}")
            return item
        if (jagged := as_jagged_array(item)) is not None:
            for key, part in jagged.parts.items():
                collect(part, f"{name or 'output'}.{key}")
            return item
        if not isinstance(item, np.ndarray | np.generic | int | float | complex) and not is_torch_tensor(item):
            return KEEP
        array = to_numpy(item)
        arrays[name or "output"] = array if array.dtype.isbuiltin == 1 else widened(array)
        return item

    Rebuilder(collect)(result)
    if path is not None and array_format(path) is _ARRAY:
        if len(arrays) != 1:
            found = f"{len(arrays)} ({', '.join(arrays)})" if arrays else "none"
            raise RunError(f"a .npy file holds one array, and the result has {found}; write to an .npz file")
        (only,) = arrays.values()
        with replacing(path, _ARRAY) as file:
            np.save(file, only)
    elif path is not None:
        with replacing(path, _ARCHIVE) as file, zipfile.ZipFile(file, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)
    return {name: f"{array.dtype}{list(array.shape)}" for name, array in arrays.items()}
