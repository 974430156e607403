"""Reading and writing an ONNX file, and the files beside it that hold its weights."""

from __future__ import annotations

import mmap
import os
import stat
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from ..graph.io.outputs import ONNX_MODEL, FileError, replacing, require_not_output
from ..runtime.errors import FormatError

_LFS_POINTER = b"version https://git-lfs"


def read_model(path: str) -> ir.Model:
    """Parse a file. Weights in other files stay there."""
    require_not_output(path)
    proto = onnx.ModelProto()
    with _mapped(path) as data:
        if data[: len(_LFS_POINTER)] == _LFS_POINTER:
            raise FormatError(f"{path} is a Git LFS pointer, and not the model; fetch it with `git lfs pull`")
        try:
            with memoryview(data) as view:
                proto.ParseFromString(view)
        except Exception as error:
            raise FormatError(f"{path} is no ONNX model, or is damaged or nested too deeply: {error}") from None
    if not proto.graph.output or not proto.opset_import:
        lacking = "names no opset" if proto.graph.output else "has no graph with outputs"
        raise FormatError(f"{path} is no ONNX model, or is damaged: it {lacking}")
    if proto.graph.sparse_initializer:
        raise FormatError(f"{path} has sparse initializers, which are not supported")
    try:
        return ir.serde.deserialize_model(proto)
    except Exception as error:
        raise FormatError(f"{path} is damaged: {_first_cause(error)}") from None


def write_model(model: ir.Model, path: str) -> None:
    """Write a model. Its weights in other files stay where they are."""
    try:
        data = ir.serde.serialize_model(model).SerializeToString()
    except Exception as error:
        raise FormatError(f"cannot write {path}, since the model is damaged: {_first_cause(error)}") from None
    with replacing(path, ONNX_MODEL) as file:
        file.write(data)


def _first_cause(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    return str(error)[:300]


def _mapped(path: str) -> mmap.mmap:
    try:
        status = os.stat(path)
        # Opening a pipe would wait for ever.
        if not stat.S_ISREG(status.st_mode) or not status.st_size:
            raise FormatError(f"{path} is {'empty' if stat.S_ISREG(status.st_mode) else 'no plain file'}")
        with open(path, "rb") as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror or error}") from None


class ExternalData:
    """The files of weights beside one model. Each is mapped once, when a tensor in it is first read."""

    def __init__(self, model_path: str) -> None:
        self.folder = os.path.realpath(os.path.dirname(os.path.abspath(model_path)))
        # In a model hub's cache the model is a link into a folder of blobs, and so are its weights.
        self._allowed = {self.folder, os.path.dirname(os.path.realpath(model_path))}
        self._lengths: dict[str, int | None] = {}
        self._maps: dict[str, mmap.mmap] = {}

    @property
    def locations(self) -> list[str]:
        """The files of the tensors that were checked, as the model names them."""
        return list(self._lengths)

    def check(self, tensor: ir.ExternalTensor) -> None:
        """Refuse a tensor that lies outside the folder or its file. A missing file matters only once it is read."""
        location = os.fspath(tensor.location)
        if location not in self._lengths:
            path = self._resolved(location)
            self._lengths[location] = os.path.getsize(path) if os.path.exists(path) else None
        self._require_inside(tensor, self._lengths[location])

    def bytes_of(self, tensor: ir.ExternalTensor) -> NDArray[np.uint8]:
        """A tensor's bytes, as a read-only array over the mapped file."""
        location = os.fspath(tensor.location)
        if not tensor.nbytes:
            return np.empty(0, np.uint8)
        if location not in self._maps:
            self._maps[location] = _mapped(self._resolved(location))
        self._require_inside(tensor, len(self._maps[location]))
        data: Any = self._maps[location]
        return np.frombuffer(data, np.uint8, tensor.nbytes, tensor.offset or 0)

    def _resolved(self, location: str) -> str:
        refusal = f"the weights in {location!r} must lie in the model's folder"
        if "\0" in location or os.path.isabs(location) or os.path.normpath(location).split(os.sep)[0] == os.pardir:
            raise FormatError(refusal)
        path = os.path.realpath(os.path.join(self.folder, location))
        if not any(path.startswith(os.path.join(folder, "")) for folder in self._allowed):
            raise FormatError(f"{refusal}, but that leads to {path}")
        if os.path.isfile(path) and os.stat(path).st_nlink > 1:
            raise FormatError(f"{refusal}, but that is a hard link, which may stand for any file; copy it there")
        require_not_output(path)
        return path

    @staticmethod
    def _require_inside(tensor: ir.ExternalTensor, file_length: int | None) -> None:
        start, name = tensor.offset or 0, f"the weight {tensor.name!r}"
        if start < 0 or tensor.length not in (None, tensor.nbytes):
            raise FormatError(f"{name} has {tensor.nbytes} bytes, but {tensor.length} from {start} on are stated")
        if file_length is not None and start + tensor.nbytes > file_length:
            raise FormatError(f"{name} ends at byte {start + tensor.nbytes}, but {tensor.location!r} has {file_length}")
