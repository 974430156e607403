"""Telling a download of weights from one of data, and what the script gets in its place."""

from __future__ import annotations

import io
import json
import os
import re
import struct
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote, urlsplit

# What a file holds whose weights were not downloaded. One in the safetensors format has its real header instead.
PLACEHOLDER = b"A dry run does not download weights.\n"
SAFETENSORS_PREFIX = struct.Struct("<Q")
# The format's own limit.
_LONGEST_HEADER = 100_000_000
_ONLY_FOR_WEIGHTS = (".safetensors", ".pt", ".pth", ".pth.tar", ".ckpt", ".gguf", ".onnx", ".onnx_data")
# In a model's repository, these hold weights too.
WEIGHT_SUFFIXES = (*_ONLY_FOR_WEIGHTS, ".bin", ".h5", ".msgpack", ".ot", ".nemo", ".tflite")
_FILE_OF_REPOSITORY = re.compile(r"/(resolve|resolve-cache)/")
_FILE_OF_DATA_SET = re.compile(r"/datasets/([^/]+/){1,2}resolve/|/resolve-cache/datasets/")
# The first bytes of PyTorch's archives, of its older pickles, and of GGUF.
_MAGIC = re.compile(rb"PK\x03\x04.{26}[^/]*/data\.pkl|\x80.{1,10}\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19|GGUF", re.DOTALL)


def is_safetensors(start: bytes) -> bool:
    size = SAFETENSORS_PREFIX.size
    return start[size : size + 2] == b'{"' and SAFETENSORS_PREFIX.unpack_from(start)[0] <= _LONGEST_HEADER


def begins_like_weights(start: bytes) -> bool:
    """Whether a file with these first bytes is a checkpoint, whatever it is called."""
    return is_safetensors(start) or _MAGIC.match(start) is not None


def is_placeholder(file: object) -> bool:
    """Whether a path or a buffer holds what the relay sends in place of weights."""
    if isinstance(file, str | os.PathLike):
        return os.path.getsize(file) == len(PLACEHOLDER) and Path(file).read_bytes() == PLACEHOLDER
    return isinstance(file, io.BytesIO) and file.getbuffer() == PLACEHOLDER


def missing_bytes(path: str) -> int:
    """The bytes of the tensors of a safetensors file that ends after its header. For any other file, 0."""
    with suppress(OSError, ValueError, LookupError, TypeError, struct.error), open(path, "rb") as file:
        (length,) = SAFETENSORS_PREFIX.unpack(file.read(SAFETENSORS_PREFIX.size))
        if os.path.getsize(path) == SAFETENSORS_PREFIX.size + length:
            header = json.load(file)
            return int(max(entry["data_offsets"][1] for name, entry in header.items() if name != "__metadata__"))
    return 0


class FileNames:
    """Follows redirections, since a repository's file is served under a path that says nothing."""

    def __init__(self) -> None:
        self._first_asked: dict[str, str] = {}

    def note_redirection(self, path: str, location: str) -> None:
        self._first_asked[unquote(urlsplit(location).path)] = self.first_asked(path)

    def first_asked(self, path: str) -> str:
        return self._first_asked.get(path, path)

    def is_data(self, path: str) -> bool:
        return _FILE_OF_DATA_SET.search(self.first_asked(path)) is not None

    def is_weights(self, path: str) -> bool:
        name = self.first_asked(path)
        suffixes = WEIGHT_SUFFIXES if _FILE_OF_REPOSITORY.search(name) else _ONLY_FOR_WEIGHTS
        return not self.is_data(path) and (name.endswith(suffixes) or path.endswith(suffixes))
