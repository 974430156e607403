"""Reading a `.pt2` file as data. `torch.export.load` would unpickle parts of it, and evaluate its formulas."""

from __future__ import annotations

import json
import mmap
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ...graph.io.outputs import require_not_output
from ...runtime.errors import FormatError
from ...symbolic import MetaTensorError

Document = dict[str, Any]
# The second is its name before PyTorch 2.8.
_PROGRAMS = ("models/model.json", "serialized_exported_program.json")
_TENSOR_FOLDERS = ("data/weights/model_weights_config.json", "data/constants/model_constants_config.json")
_MOST_JSON_BYTES = 1 << 30
# Where a zip entry's header gives the lengths of its name and its extra field, which the contents follow.
_HEADER = struct.Struct("<26xHH")
# By their numbers in the format's schema.
_DTYPES = {
    **dict(enumerate(["uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"], 1)),
    **dict(enumerate(["complex32", "complex64", "complex128", "bool", "bfloat16"], 9)),
    **dict(enumerate([f"float8_{kind}" for kind in ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz", "e8m0fnu")], 29)),
    **{28: "uint16", 34: "uint32", 35: "uint64"},
}
_DAMAGE = (
    LookupError,
    TypeError,
    ValueError,
    AttributeError,
    RuntimeError,
    struct.error,
    zipfile.BadZipFile,
    zlib.error,
)


@contextmanager
def reading(path: str) -> Iterator[None]:
    """Report what goes wrong with the file's contents as a `FormatError`."""
    try:
        yield
    except MetaTensorError:
        raise
    except OSError as error:
        raise FormatError(f"cannot read {path}: {error.strerror or error}") from error
    except _DAMAGE as error:
        raise FormatError(f"{path} is not a whole program of torch.export.save: {error!r}") from error


def dtype_of(number: int) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, _DTYPES[number])
    return dtype


def device_of(device: Document) -> torch.device:
    return (
        torch.device(device["type"]) if device.get("index") is None else torch.device(device["type"], device["index"])
    )


class Archive:
    """A program's document, and its tensors, which are mapped and not read."""

    def __init__(self, path: str) -> None:
        require_not_output(path)
        with zipfile.ZipFile(path) as zipped, open(path, "rb") as file:
            self._bytes = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
            self._entries = {entry.filename.split("/", 1)[-1]: entry for entry in zipped.infolist()}
            program = next((name for name in _PROGRAMS if name in self._entries), None)
            if program is None:
                raise FormatError(f"{path} holds no exported program; a package of AOTInductor's has only its binary")
            self.document = self._json(zipped, program)
            self._stored = {
                name: (f"{listing.rpartition('/')[0]}/{tensor['path_name']}", tensor)
                for listing in _TENSOR_FOLDERS
                if listing in self._entries
                for name, tensor in self._json(zipped, listing)["config"].items()
            }
        self._tensors: dict[str, torch.Tensor] = {}

    def _json(self, zipped: zipfile.ZipFile, name: str) -> Document:
        if self._entries[name].file_size > _MOST_JSON_BYTES:
            raise ValueError(f"{name} is too large")
        return dict(json.loads(zipped.read(self._entries[name])))

    def tensor(self, name: str) -> torch.Tensor | None:
        """A weight or a constant, on the CPU. Tied ones are one tensor. None if only a pickle holds its values."""
        place, stored = self._stored.get(name, ("", {"use_pickle": True}))
        if stored["use_pickle"] or (entry := self._entries[place]).compress_type or not entry.file_size:
            return None
        meta, key = stored["tensor_meta"], repr((place, stored["tensor_meta"]))
        if key not in self._tensors:
            start = entry.header_offset + _HEADER.size + sum(_HEADER.unpack_from(self._bytes, entry.header_offset))
            dtype = dtype_of(meta["dtype"])
            flat = torch.frombuffer(self._bytes, dtype=dtype, count=entry.file_size // dtype.itemsize, offset=start)
            sizes, strides = ([size["as_int"] for size in meta[part]] for part in ("sizes", "strides"))
            self._tensors[key] = flat.as_strided(sizes, strides, meta["storage_offset"]["as_int"])
        return self._tensors[key]
