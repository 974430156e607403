"""Files that one rank writes and another reads.

Each rank has its own private copy of the files. A later rank finds what an earlier one has written from the collective
on that followed the writing, as it would in a real run, and no sooner: a checkpoint that was there from the start would
make it resume.
"""

from __future__ import annotations

import errno
import os
import shutil
import sys
import tempfile
from contextlib import suppress
from typing import Any

from ..isolation import Isolation
from .history import WrittenPath

_CHANGING = frozenset(["os.mkdir", "os.rename", "os.symlink", "os.link", "os.system", "subprocess.Popen"])
# A larger file is linked to its one copy.
_MOST_COPIED_BYTES = 1 << 20


class SharedFiles:
    """Keeps copies of what this rank writes, and puts in place what earlier ones have written."""

    def __init__(self, isolation: Isolation) -> None:
        self._files, self._scratch = isolation.files, isolation.scratch
        self._has_written = False
        self._folders: list[str] = []
        # The size and the time of each file when it was last kept.
        self._kept: dict[str, tuple[int, int]] = {}

    def install(self) -> None:
        sys.addaudithook(self._notice)

    def _notice(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event in _CHANGING or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)):
            self._has_written = True
            if event == "os.mkdir":
                # The list of changes has no empty folders.
                self._folders.append(os.path.abspath(os.fsdecode(arguments[0])))

    def written(self, is_barrier: bool) -> list[WrittenPath]:
        """What is new since the last call. Compiled code writes unnoticed, so a barrier always has a look."""
        if not (self._has_written or is_barrier):
            return []
        folders = [self._files.seen_as(folder) for folder in self._folders]
        found = [WrittenPath(folder, None) for folder in folders if os.path.isdir(folder)]
        for change in self._files.changes():
            # A file may be gone by now, or the disk full. A rank that misses it is not blamed.
            with suppress(OSError):
                status = os.lstat(change.path)
                if self._kept.get(change.path) != (status.st_size, status.st_mtime_ns):
                    self._kept[change.path] = status.st_size, status.st_mtime_ns
                    found.append(self._keep(change.path))
        self._has_written, self._folders = False, []
        return found

    def _keep(self, path: str) -> WrittenPath:
        if os.path.islink(path):
            return WrittenPath(path, os.readlink(path), is_link=True)
        if not os.path.isfile(path):
            raise FileNotFoundError(path)
        descriptor, copy = tempfile.mkstemp(dir=self._scratch.temporary)
        with open(path, "rb", buffering=0) as source, open(descriptor, "wb", buffering=0) as target:
            _copy_without_holes(source.fileno(), target.fileno())
        return WrittenPath(path, copy, is_link=os.path.getsize(copy) > _MOST_COPIED_BYTES)


def put_in_place(written: list[WrittenPath]) -> None:
    """Make an earlier rank's files and folders in this one's private copy."""
    for path, contents, is_link in written:
        with suppress(OSError):
            os.makedirs(path if contents is None else os.path.dirname(path), exist_ok=True)
            if contents is None:
                continue
            if os.path.lexists(path):
                os.unlink(path)
            (os.symlink if is_link else shutil.copyfile)(contents, path)


def _copy_without_holes(source: int, target: int) -> None:
    """A checkpoint of fake weights is one large hole, which must not be written out."""
    size, start = os.fstat(source).st_size, 0
    os.ftruncate(target, size)
    while start < size:
        try:
            start = os.lseek(source, start, os.SEEK_DATA)
        except OSError as error:
            if error.errno == errno.ENXIO:
                return
            raise
        block = os.pread(source, _MOST_COPIED_BYTES, start)
        start += os.pwrite(target, block, start) or size
