"""The script's files where the kernel's overlays keep the private copy."""

from __future__ import annotations

import errno
import os
import shutil
import stat
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import Any

from ...runtime.patching import replace
from ..guards.namespaces import PrivateMounts
from ..scratch import Scratch
from .view import FileChange

# The semaphores and batches that the script's processes share.
_BETWEEN_PROCESSES = ("/dev/shm/sem.", "/dev/shm/torch_", "/dev/shm/psm_", "/dev/shm/__KMP_REGISTERED_LIB_")


class MirroredFiles:
    """All code sees the private copy by itself. This only finds out what has changed."""

    def __init__(self, scratch: Scratch, mounts: PrivateMounts) -> None:
        self._mounts, self._ours = mounts, (f"{scratch.root}/", *_BETWEEN_PROCESSES)

    def install(self) -> None:
        for name in "rename", "replace":
            replace(os, name, _rename)

    def start_afresh(self) -> None:
        self._mounts.start_afresh()

    def really(self) -> AbstractContextManager[object]:
        return nullcontext()

    def located(self, path: Any, writes: bool = False, keeps_contents: bool = True) -> Any:
        return path

    def seen_as(self, path: str) -> str:
        return path

    def is_untouched(self, path: str) -> bool:
        whole = Path(os.path.realpath(path))
        folder = next((parent for parent in whole.parents if parent in self._mounts.uppers), None)
        if folder is None or f"{whole}".startswith(self._ours):
            return False
        return self._real_status(self._mounts.uppers[folder] / whole.relative_to(folder)) is None

    def _real_status(self, path: Path) -> os.stat_result | None:
        try:
            return os.lstat(f".{path}", dir_fd=self._mounts.real_root)
        except OSError:
            return None

    def _real_names(self, folder: Path) -> list[str]:
        with suppress(OSError):
            opened = os.open(f".{folder}", os.O_RDONLY | os.O_DIRECTORY, dir_fd=self._mounts.real_root)
            try:
                return os.listdir(opened)
            finally:
                os.close(opened)
        return []

    def changes(self) -> list[FileChange]:
        found = {change for folder, upper in self._mounts.uppers.items() for change in self._changes_in(folder, upper)}
        kept = [change for change in found if not change.path.startswith(self._ours)]
        return sorted(kept, key=lambda change: (change.action == "delete", change.path))

    def _changes_in(self, folder: Path, upper: Path) -> Iterator[FileChange]:
        """An overlay's upper layer has an entry for each file that was touched, and for the folders above it."""
        touched = self._real_names(upper)
        if not touched:
            return
        for path in [folder / name for name in self._real_names(folder) if not os.path.lexists(folder / name)]:
            # A socket or a device is not mirrored in the first place.
            if (real := self._real_status(path)) and stat.S_IFMT(real.st_mode) in (
                stat.S_IFREG,
                stat.S_IFDIR,
                stat.S_IFLNK,
            ):
                yield FileChange("delete", str(path))
        for path in [folder / name for name in touched if os.path.lexists(folder / name)]:
            seen, real = path.lstat(), self._real_status(path)
            if stat.S_ISDIR(seen.st_mode):
                yield from self._changes_in(path, upper / path.name)
            elif real is None:
                yield FileChange("create", str(path))
            elif (seen.st_size, seen.st_mtime_ns) != (real.st_size, real.st_mtime_ns):
                yield FileChange("overwrite", str(path))


def _rename(original: Callable[..., None], src: Any, dst: Any, **folders: int | None) -> None:
    """Two overlays count as two devices, and one in a user namespace cannot rename a real folder."""
    try:
        original(src, dst, **folders)
    except OSError as error:
        if error.errno != errno.EXDEV or folders:
            raise
        beside = f"{os.fsdecode(dst)}.moving"
        if os.path.isdir(src) and not os.path.islink(src):
            shutil.copytree(os.fsdecode(src), beside, symlinks=True)
            shutil.rmtree(src)
        else:
            shutil.copy2(os.fsdecode(src), beside, follow_symlinks=False)
            os.unlink(src)
        original(beside, dst)
