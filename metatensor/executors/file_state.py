"""Telling, without reading it, whether a checkpoint on disk is still what it was."""

from __future__ import annotations

import os
import time
from contextlib import suppress
from pathlib import Path

from ..graph.io.outputs import require_not_output
from .checkpoints import SUFFIXES_IN_FOLDER, shards_of

# A write leaves a file's times as they were if the last one came in the same tick of the file system's clock. That is
# a few milliseconds where times have fractions, and up to two seconds where they have none.
_FINE_TICK, _COARSE_TICK = 50_000_000, 2_500_000_000
# Here a write through a mapping may never change a file's times.
_IN_MEMORY = ("tmpfs", "ramfs", "hugetlbfs")

Status = dict[Path, tuple[int, ...]]


class FileState:
    """The files of a checkpoint at one moment. Make it before they are read."""

    def __init__(self, source: str | os.PathLike[str]) -> None:
        self._path = Path(source).absolute()
        self._status: Status | None = None
        # Whether the files' times show every write, once the last one is a tick old.
        self.shows_writes = False
        # What cannot be looked at cannot be read either, and the reader says why.
        with suppress(OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
            self._shards = _shards_named_by(self._path)
            now, status = time.time_ns(), self._look()
            self.shows_writes = all(map(_flush, status))
            changes = [changed for *_, changed in status.values()]
            if self.shows_writes and all(now - at > (_FINE_TICK if at % 10**9 else _COARSE_TICK) for at in changes):
                self._status = status

    def is_current(self, source: str | os.PathLike[str]) -> bool:
        """Whether `source` surely has the contents that this checkpoint had."""
        if self._status is None or Path(source).absolute() != self._path:
            return False
        for file in self._status:
            require_not_output(file)
        try:
            return self._look() == self._status
        except OSError:
            return False

    def _look(self) -> Status:
        """Identity, size and times of each file that bears on what is read. No program can set the last time back."""
        folder = self._path if self._path.is_dir() else self._path.parent
        files = [self._path]
        if folder == self._path:
            files = [file for file in folder.iterdir() if file.suffix in SUFFIXES_IN_FOLDER]
        files += [*self._shards, *filter(Path.exists, [folder / "config.json"])]
        return {file: _status_of(file) for file in files}


def _status_of(file: Path) -> tuple[int, ...]:
    # A network file system asks its server when a file is opened, and may answer a plain `stat` from its cache.
    descriptor = os.open(file, os.O_RDONLY | getattr(os, "O_NONBLOCK", 0))
    try:
        status = os.fstat(descriptor)
    finally:
        os.close(descriptor)
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _shards_named_by(path: Path) -> list[Path]:
    indices = path.glob("*.index*.json") if path.is_dir() else [path] * (path.suffix == ".json")
    return [shard for index in indices for shard in shards_of(index) if shard.exists()]


def _flush(file: Path) -> bool:
    """See to it that the next write to a file changes its times. False where that cannot be done."""
    # On Windows the time that nobody can set back is that of the file's creation.
    if os.name != "posix" or not file.is_file() or _is_in_memory(file):
        return False
    # Through a mapping, only the first write to a page since it was last flushed changes the times.
    with open(file, "rb") as opened:
        if not os.fstatvfs(opened.fileno()).f_flag & os.ST_RDONLY:
            os.fsync(opened.fileno())
    return True


def _is_in_memory(file: Path) -> bool:
    import psutil

    mounts = [mount for mount in psutil.disk_partitions(all=True) if file.resolve().is_relative_to(mount.mountpoint)]
    return bool(mounts) and max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype in _IN_MEMORY
