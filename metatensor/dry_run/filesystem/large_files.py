"""Not copying a large file that the script opens for writing, but only reads.

`np.memmap`, SQLite and LMDB all open for writing by default, and a private copy is made at that moment. So such a file
is opened read-only. If the script then fails as a write would, it is run again, and gets a copy.
"""

from __future__ import annotations

import fcntl
import io
import mmap
import os
import re
import sqlite3
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from ...runtime.patching import replace
from ..hooks import replace_builtins, when_imported
from ..scratch import Scratch
from .view import Files

_Function = Callable[..., Any]
_LEAST_BYTES = 1 << 20
# How Python, NumPy, SQLite, LMDB, HDF5 and a DataLoader say that something was not opened for writing.
_NOT_WRITABLE = re.compile(
    r"read-?only|not write?able|write intent|bad file descriptor|UnsupportedOperation|segmentation fault", re.I
)


class LargeFiles:
    """Opens large real files read-only, except for the `written` ones, which an earlier try has shown to need more."""

    def __init__(self, scratch: Scratch, files: Files, written: Collection[str]) -> None:
        self._opened, self._files, self._written = scratch.opened_read_only, files, written
        self._inodes: set[int] = set()

    def install(self) -> None:
        replace_builtins([(io.open, self._open), (os.open, self._open_descriptor)])
        mmap.mmap = _mapping_what_is_open(self._is_read_only)  # type: ignore[misc]
        replace_sqlite_connect(self._connect)
        when_imported("h5py", lambda module: replace(module.File, "__init__", self._open_hdf5))
        when_imported("lmdb", self._in_lmdb)

    @property
    def has_spared_any(self) -> bool:
        """Whether another try would give the script a writable file that this one did not."""
        return any(path not in self._written for path in self._opened.entries())

    def may_have_caused(self, error: BaseException) -> bool:
        """Whether the script may have failed only because a file was not opened for writing."""
        return self.has_spared_any and _NOT_WRITABLE.search(f"{type(error).__name__}: {error}") is not None

    def _spares(self, path: Any) -> bool:
        """Decide whether to open `path` read-only, and remember it if so."""
        if not isinstance(path, str | bytes | os.PathLike) or not os.path.isfile(path):
            return False
        whole, status = os.path.realpath(os.fsdecode(path)), os.stat(path)
        if status.st_size < _LEAST_BYTES or whole in self._written or not self._files.is_untouched(whole):
            return False
        self._opened.add(whole)
        self._inodes.add(status.st_ino)
        return True

    def _is_read_only(self, descriptor: int) -> bool:
        if descriptor < 0 or os.fstat(descriptor).st_ino not in self._inodes:
            return False
        return fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY

    def _open(self, original: _Function, /, file: Any, mode: str = "r", *args: Any, **options: Any) -> Any:
        if "+" in mode and "r" in mode and self._spares(file):
            mode = mode.replace("+", "")
        return original(file, mode, *args, **options)

    def _open_descriptor(self, original: _Function, /, path: Any, flags: int, *args: Any, **options: Any) -> Any:
        is_update = flags & (os.O_ACCMODE | os.O_TRUNC | os.O_APPEND | os.O_EXCL) == os.O_RDWR
        if is_update and options.get("dir_fd") is None and self._spares(path):
            flags &= ~(os.O_RDWR | os.O_CREAT)
        return original(path, flags, *args, **options)

    def _connect(self, original: _Function, /, database: Any, *args: Any, **options: Any) -> Any:
        if not options.get("uri") and self._spares(database):
            database, options["uri"] = f"{Path(os.fsdecode(database)).resolve().as_uri()}?mode=ro", True
        return original(database, *args, **options)

    def _open_hdf5(
        self, original: _Function, file: Any, /, name: Any, mode: str = "r", *args: Any, **options: Any
    ) -> None:
        original(file, name, "r" if mode in ("r+", "a") and self._spares(name) else mode, *args, **options)

    def _in_lmdb(self, module: Any) -> None:
        def open_environment(original: _Function, /, path: Any, *args: Any, **options: Any) -> Any:
            data = os.path.join(os.fsdecode(path), "data.mdb") if options.get("subdir", True) else path
            if self._spares(data):
                options |= {"readonly": True, "lock": False, "create": False}
            return original(path, *args, **options)

        replace(module, "open", open_environment)


def _mapping_what_is_open(is_read_only: Callable[[int], bool]) -> type[mmap.mmap]:
    """A class for `mmap.mmap` that maps our read-only descriptors for reading, where the script asks to write."""
    real = mmap.mmap

    class Mapping(real):  # type: ignore[valid-type, misc]
        def __new__(cls, fileno: int, length: int, *args: Any, **options: Any) -> Any:
            if is_read_only(fileno) and options.get("access") != mmap.ACCESS_COPY:
                args, options = (), {"access": mmap.ACCESS_READ, "offset": options.get("offset", 0)}
            return super().__new__(cls, fileno, length, *args, **options)

    return Mapping


def replace_sqlite_connect(replacement: Callable[..., Any]) -> None:
    """Replace `connect` under both of its names. The package may be imported already, with a copy of the name."""
    for module in sqlite3, sqlite3.dbapi2:
        replace(module, "connect", replacement)
