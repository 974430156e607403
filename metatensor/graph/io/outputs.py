"""Writing a result to a file or a folder without losing anything.

An output is checked before the work starts (`reserving`), each of our readers refuses a file that it would replace
(`require_not_output`), and it takes its place only once it is whole (`replacing`, `replacing_folder`). Files that the
user's own code reads, such as its source, are safe because an output never replaces a file of another format.
"""

from __future__ import annotations

import io
import os
import shutil
import signal
import stat
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from ...runtime.errors import FormatError

FilePath = str | os.PathLike[str]
_DESCRIPTORS = ("/dev/stdout", "/dev/stderr", "/dev/fd/", "/proc/self/fd/")
_STOP_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
# Formats of models, data and settings that Python's table of media types lacks.
_OTHER_SUFFIXES = """.arrow .ckpt .engine .ggml .gguf .gz .hdf5 .ipynb .joblib .jsonl .keras .md .mlir .mlmodel
    .mlpackage .msgpack .npy .npz .onnx .ort .parquet .pb .pickle .pkl .plan .pt .pt2 .pte .pth .safetensors .tflite
    .toml .torchscript .trt .ts .yaml .yml .zarr"""

_reserved: ContextVar[tuple[FilePath, ...]] = ContextVar("metatensor_outputs", default=())


class FileError(FormatError, OSError):
    """A file cannot be read or written."""


@dataclass(frozen=True)
class FileFormat:
    """What an output holds. `recognizes` tells by an open file's contents whether it is of this format."""

    description: str
    suffixes: tuple[str, ...]
    recognizes: Callable[[IO[bytes]], bool]
    # Whether its suffix is only a convention, so that any will do which is not that of another format.
    allows_unknown_suffix: bool = False
    # Whether files of other formats have its suffixes too, so that only the contents tell.
    shares_suffixes: bool = False

    def fits_name(self, path: FilePath) -> bool:
        """A name without a suffix promises nothing. Nor does the end of one such as `llama-3.1`."""
        suffix = Path(path).suffix.lower()
        if suffix in self.suffixes or not suffix[1:].isalnum() or suffix[1:].isdigit():
            return True
        return self.allows_unknown_suffix and not _names_a_format(suffix)

    def require_replaceable(self, path: FilePath) -> None:
        """Refuse a name that promises another format, and a file that holds one."""
        if not self.fits_name(path):
            raise FileError(
                f"cannot write {path}: the output is {self.description}, not a {Path(path).suffix} file; "
                f"end the name with {self.suffixes[0]}"
            )
        if _is_stream(path) or not os.path.exists(path) or not os.path.getsize(path):
            return
        # A damaged output is known by its name, unless the file has another name too.
        has_own_suffix = Path(path).resolve().suffix.lower() in self.suffixes and not self.shares_suffixes
        if has_own_suffix and os.stat(path).st_nlink == 1:
            return
        with open(path, "rb") as file:
            if not self.recognizes(file):
                raise FileError(f"cannot write {path}: it would replace a file that is not {self.description}")


def starts_with(signature: bytes) -> Callable[[IO[bytes]], bool]:
    """Recognizes a format by its first bytes."""
    return lambda file: file.read(len(signature)) == signature


HTML_PAGE = FileFormat("an HTML page", (".html", ".htm"), starts_with(b"<!doctype html"))
# A protocol buffer whose first field is the version of the format.
ONNX_MODEL = FileFormat("an ONNX model", (".onnx",), starts_with(b"\x08"))
# A pickled dictionary whose first key is `segments`.
MEMORY_SNAPSHOT = FileFormat(
    "a memory snapshot",
    (".pickle", ".pkl"),
    lambda file: b"}\x94(\x8c\x08segments" in file.read(24),
    shares_suffixes=True,
)


def _names_a_format(suffix: str) -> bool:
    import mimetypes

    media_type, _ = mimetypes.MimeTypes().guess_type(f"file{suffix}")
    return suffix in _OTHER_SUFFIXES.split() or media_type not in (None, "application/octet-stream")


@contextmanager
def reserving(path: FilePath | None, require_replaceable: Callable[[FilePath], None]) -> Iterator[None]:
    """Check an output before any work is done. While this lasts, it is refused as an input."""
    if path is not None:
        with _explained(path):
            require_replaceable(path)
        if os.path.realpath(path) in map(os.path.realpath, _reserved.get()):
            raise FileError(f"cannot write two outputs to {path}")
    token = _reserved.set(_reserved.get() if path is None else (*_reserved.get(), path))
    try:
        yield
    finally:
        _reserved.reset(token)


def require_not_output(source: FilePath) -> None:
    """Refuse to read what a reserved output would replace or change."""
    for output in _reserved.get():
        require_apart(output, source)


def require_apart(output: FilePath, source: FilePath) -> None:
    """Refuse an output that is the input, holds it or lies in it, under whatever name."""
    if _lies_in(source, output) or _lies_in(output, source):
        raise FileError(f"cannot write {output}: that would overwrite the input {source}; name another output")


def _lies_in(inner: FilePath, outer: FilePath) -> bool:
    if not os.path.isfile(outer) and not os.path.isdir(outer):
        return False
    real = Path(os.path.realpath(inner))
    return any(os.path.exists(place) and os.path.samefile(place, outer) for place in (real, *real.parents))


@contextmanager
def replacing(path: FilePath, file_format: FileFormat) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` only once it is whole. A pipe or a device is written to instead."""
    with _explained(path):
        file_format.require_replaceable(path)
        with _into_stream(path) if _is_stream(path) else _into_new_file(path) as file:
            yield file


@contextmanager
def replacing_folder(path: FilePath, require_replaceable: Callable[[FilePath], None]) -> Iterator[str]:
    """An empty folder that takes the place of `path` only once it is whole."""
    target = os.path.realpath(path)
    partial, discarded = _beside(target, "partial"), _beside(target, "discarded")
    with _explained(path), _cleaning_up_before_termination():
        try:
            os.mkdir(partial)
            yield partial
            require_replaceable(path)
            # A folder cannot be renamed onto one that has files, so the earlier one steps aside first.
            if os.path.exists(target):
                os.rename(target, discarded)
            os.rename(partial, target)
        finally:
            with _signals_put_off():
                if os.path.exists(partial):
                    if os.path.exists(discarded):
                        os.rename(discarded, target)
                    # In one step, so that a writer in another process sees that its folder is gone.
                    os.rename(partial, discarded)
                shutil.rmtree(discarded, ignore_errors=True)


def _is_stream(path: FilePath) -> bool:
    # An open descriptor may lead to a plain file, which its owner would lose if it were replaced.
    if os.path.abspath(path).startswith(_DESCRIPTORS):
        return True
    try:
        return not stat.S_ISREG(os.stat(path).st_mode)
    except OSError:
        return False


@contextmanager
def _into_stream(path: FilePath) -> Iterator[IO[bytes]]:
    """By way of memory, since writers seek, and a reader must not get half a file."""
    whole = io.BytesIO()
    yield whole
    with open(path, "ab" if os.path.isfile(path) else "wb") as stream:
        stream.write(whole.getbuffer())


@contextmanager
def _into_new_file(path: FilePath) -> Iterator[IO[bytes]]:
    target = os.path.realpath(path)
    partial = _beside(target, "partial")
    with _cleaning_up_before_termination():
        try:
            with open(partial, "xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            with suppress(FileNotFoundError):
                os.chmod(partial, os.stat(target).st_mode)
            os.replace(partial, target)
        finally:
            with suppress(OSError):
                os.unlink(partial)


def _beside(target: str, suffix: str) -> str:
    return f"{target}.{os.urandom(4).hex()}.{suffix}"


@contextmanager
def _explained(path: FilePath) -> Iterator[None]:
    try:
        yield
    except FileError:
        raise
    except OSError as error:
        raise FileError(f"cannot write {path}: {error.strerror or error}") from error


@contextmanager
def _cleaning_up_before_termination() -> Iterator[None]:
    """A signal that would end the process at once lets `finally` blocks run first."""
    with _catching([number for number in _STOP_SIGNALS if signal.getsignal(number) is signal.SIG_DFL], unwinds=True):
        yield


@contextmanager
def _signals_put_off() -> Iterator[None]:
    """Ctrl-C and the like wait until the block is done."""
    with _catching([number for number in (signal.SIGINT, *_STOP_SIGNALS) if callable(signal.getsignal(number))]):
        yield


@contextmanager
def _catching(numbers: list[int], unwinds: bool = False) -> Iterator[None]:
    """Deliver the first of these signals only after the block. With `unwinds`, it also ends the block."""
    caught: list[int] = []

    def catch(number: int, _: object) -> None:
        caught.append(number)
        if unwinds and len(caught) == 1:
            raise SystemExit(128 + number)

    is_main = threading.current_thread() is threading.main_thread()
    handlers = {number: signal.signal(number, catch) for number in numbers if is_main}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if caught:
            signal.raise_signal(caught[0])
