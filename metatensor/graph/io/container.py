"""The envelope of a saved program: a fixed preamble, compressed JSON, and raw bytes. See docs/file-format.md."""

from __future__ import annotations

import hashlib
import json
import os
import struct
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import IO, Any

from ...runtime.errors import FormatError
from .outputs import FileError, FileFormat, FilePath, require_not_output, starts_with

MAGIC = b"\x89MTP\r\n\x1a\n"
VERSION = 2
MAX_JSON_BYTES = 256 << 20
MAX_DATA_BYTES = 16 << 30
# The magic, the version, and the lengths of the compressed JSON and of the data. A SHA-256 follows.
_PREAMBLE = struct.Struct("<8sIQQ")
_DIGEST_BYTES = 32
PROGRAM_FILE = FileFormat("a saved program", (".mtp",), starts_with(MAGIC), allows_unknown_suffix=True)
Chunk = bytes | memoryview


def pack(document: Mapping[str, object], chunks: Sequence[Chunk]) -> list[Chunk]:
    """The parts of a file, in order. They are not joined, since the data may be large."""
    text = json.dumps(document, separators=(",", ":"), allow_nan=False).encode()
    data_bytes = sum(map(len, chunks))
    if len(text) > MAX_JSON_BYTES or data_bytes > MAX_DATA_BYTES:
        raise FormatError(
            f"the program is too large to save: {len(text):,} bytes of graph, {data_bytes:,} of constants"
        )
    packed = zlib.compress(text, 1)
    preamble = _PREAMBLE.pack(MAGIC, VERSION, len(packed), data_bytes)
    digest = hashlib.sha256(preamble)
    for part in (packed, *chunks):
        digest.update(part)
    return [preamble, digest.digest(), packed, *chunks]


def is_program_file(path: FilePath) -> bool:
    with suppress(OSError), open(path, "rb") as file:
        return file.read(len(MAGIC)) == MAGIC
    return False


def read(path: FilePath) -> tuple[Any, memoryview]:
    """A file's graph as JSON data, and the bytes of its constants."""
    require_not_output(path)
    try:
        with open(path, "rb") as file:
            return unpack(file, os.fstat(file.fileno()).st_size, path)
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror or error}") from error


def unpack(file: IO[bytes], file_bytes: int, path: FilePath) -> tuple[Any, memoryview]:
    """As `read`, from an open file of this length. `path` names it in errors."""
    start = file.read(_PREAMBLE.size + _DIGEST_BYTES)
    packed, data = file.read(_checked_lengths(path, start, file_bytes)), file.read()
    digest = hashlib.sha256(start[: _PREAMBLE.size] + packed)
    digest.update(data)
    if digest.digest() != start[_PREAMBLE.size :]:
        raise FormatError(f"{path} is damaged: its checksum does not match")
    try:
        text = zlib.decompressobj().decompress(packed, MAX_JSON_BYTES + 1)
        if len(text) <= MAX_JSON_BYTES:
            return json.loads(text), memoryview(data)
    except (zlib.error, ValueError, RecursionError) as error:
        raise FormatError(f"{path} is damaged: its graph cannot be decoded ({type(error).__name__})") from error
    raise FormatError(f"{path} is too large: its graph exceeds {MAX_JSON_BYTES:,} bytes")


def _checked_lengths(path: FilePath, start: bytes, file_bytes: int) -> int:
    if not start or not MAGIC.startswith(start[: len(MAGIC)]):
        raise FormatError(f"{path} is {'not a saved metatensor program' if start else 'empty'}")
    if len(start) < _PREAMBLE.size + _DIGEST_BYTES:
        raise FormatError(f"{path} is truncated: it ends inside its preamble")
    _, version, packed_bytes, data_bytes = _PREAMBLE.unpack_from(start)
    if not 1 <= version <= VERSION:
        advice = "a newer release wrote it, so upgrade metatensor" if version > VERSION else "it is damaged"
        raise FormatError(f"{path} has format version {version}, and this release reads up to {VERSION}; {advice}")
    if packed_bytes > MAX_JSON_BYTES or data_bytes > MAX_DATA_BYTES:
        raise FormatError(f"{path} is too large or damaged: it declares {packed_bytes + data_bytes:,} bytes")
    if (expected := len(start) + packed_bytes + data_bytes) != file_bytes:
        raise FormatError(
            f"{path} is {'truncated' if file_bytes < expected else 'damaged'}: it "
            f"has {file_bytes:,} bytes, not {expected:,}"
        )
    return int(packed_bytes)
