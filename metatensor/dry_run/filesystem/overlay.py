"""A copy-on-write view of the file system. The script sees its own changes, and the real files never get them."""

from __future__ import annotations

import errno
import filecmp
import os
import shutil
from collections.abc import Iterator

from .view import FileChange

# How a link begins that stands for a real file which was moved, as opposed to one that the script has made.
_REFERENCE = "/./"
_MOST_LINKS = 40


def _error(number: int, path: str) -> OSError:
    return OSError(number, os.strerror(number), path)


def _lineage(path: str) -> Iterator[str]:
    """The path and the folders above it."""
    while path != os.sep:
        yield path
        path = os.path.dirname(path)


class Overlay:
    """Changed files lie under `root`, each at its whole path. Methods take absolute paths, and use the real `os`."""

    def __init__(self, root: str) -> None:
        self.root = root
        # Real files and folders that the script has removed or moved away.
        self._removed: set[str] = set()
        # Those that were copied to be written to, which the script may yet only read.
        self._copied: set[str] = set()
        # Another program may have been meant to make a folder, and was not allowed to.
        self.makes_missing_folders = False

    def seen_as(self, path: str) -> str:
        """The script's name for a path that may lie under the root."""
        is_ours = path == self.root or path.startswith(self.root + os.sep)
        return path.removeprefix(self.root) or os.sep if is_ours else path

    def resolved(self, path: str, follows_last: bool) -> str:
        """The path without `..` and without links, be they real ones or the script's."""
        found, parts, links = os.sep, path.split(os.sep)[::-1], 0
        while parts:
            found = os.path.normpath(os.path.join(found, parts.pop()))
            present = self.for_reading(found)
            if not (parts or follows_last) or not os.path.islink(present):
                continue
            target = os.readlink(present)
            if target.startswith(_REFERENCE):
                continue
            if (links := links + 1) > _MOST_LINKS:
                raise _error(errno.ELOOP, path)
            found = os.sep if os.path.isabs(target) else os.path.dirname(found)
            parts += target.split(os.sep)[::-1]
        return found

    def refer_to(self, real: str, own: str) -> None:
        """Make `own` stand for a real file, which may be too large to copy."""
        os.symlink(_REFERENCE + real.lstrip(os.sep), own)

    def _is_hidden(self, path: str) -> bool:
        return bool(self._removed) and not self._removed.isdisjoint(_lineage(path))

    def for_reading(self, path: str) -> str:
        """Where the contents are."""
        own = self.root + path
        if self._is_hidden(path):
            return own
        # A folder of ours that only holds changed files does not take the real one's place.
        return own if os.path.lexists(own) and not os.path.isdir(path) else path

    def for_writing(self, path: str, keeps_contents: bool) -> str:
        """A file of ours that may be changed."""
        own, present = self._with_folder(path), self.for_reading(path)
        if os.path.isdir(present):
            raise _error(errno.EISDIR, path)
        if os.path.islink(own):
            present = os.path.realpath(own)
            os.unlink(own)
        if present != own and os.path.exists(present):
            if keeps_contents:
                shutil.copyfile(present, own)
                self._copied.add(path)
            else:
                open(own, "wb").close()
        return own

    def for_new_entry(self, path: str) -> str:
        """Where to make a folder, a link or a file that must not exist yet."""
        if os.path.lexists(self.for_reading(path)):
            raise _error(errno.EEXIST, path)
        return self._with_folder(path)

    def _with_folder(self, path: str) -> str:
        folder = os.path.dirname(path)
        if not os.path.isdir(self.for_reading(folder)) and not self.makes_missing_folders:
            raise _error(errno.ENOENT, path)
        os.makedirs(self.root + folder, exist_ok=True)
        return self.root + path

    def is_changed(self, folder: str) -> bool:
        """Whether a listing of the folder may differ from the real one."""
        return os.path.lexists(self.root + folder) or self._is_hidden(folder)

    def names_in(self, folder: str) -> list[str]:
        names = os.listdir(self.for_reading(folder))
        if os.path.isdir(self.root + folder):
            names += os.listdir(self.root + folder)
        return [name for name in dict.fromkeys(names) if os.path.lexists(self.for_reading(os.path.join(folder, name)))]

    def remove(self, path: str, is_folder: bool) -> None:
        present = self.for_reading(path)
        if not os.path.lexists(present):
            raise _error(errno.ENOENT, path)
        if is_folder != (os.path.isdir(present) and not os.path.islink(present)):
            raise _error(errno.ENOTDIR if is_folder else errno.EISDIR, path)
        if is_folder and self.names_in(path):
            raise _error(errno.ENOTEMPTY, path)
        self._drop(path)

    def _drop(self, path: str) -> None:
        own = self._with_folder(path)
        if os.path.isdir(own) and not os.path.islink(own):
            shutil.rmtree(own)
        elif os.path.lexists(own):
            os.unlink(own)
        if os.path.lexists(path):
            self._removed.add(path)

    def move(self, source: str, target: str) -> None:
        if not os.path.lexists(self.for_reading(source)):
            raise _error(errno.ENOENT, source)
        if source == target:
            return
        if os.path.isdir(self.for_reading(target)) and self.names_in(target):
            raise _error(errno.ENOTEMPTY, target)
        self._drop(target)
        self._carry(source, self.root + target)
        self._drop(source)

    def _carry(self, source: str, own: str) -> None:
        present = self.for_reading(source)
        if os.path.isdir(present) and not os.path.islink(present):
            os.mkdir(own)
            for name in self.names_in(source):
                self._carry(os.path.join(source, name), os.path.join(own, name))
        elif present != source:
            os.rename(present, own)
        elif os.path.islink(source):
            os.symlink(os.readlink(source), own)
        else:
            self.refer_to(source, own)

    def _is_as_copied(self, path: str) -> bool:
        return path in self._copied and os.path.isfile(path) and filecmp.cmp(path, self.root + path, shallow=False)

    def changes(self) -> list[FileChange]:
        """What differs from the real files by now."""
        files = [os.path.join(folder, name) for folder, _, names in os.walk(self.root) for name in names]
        written = sorted(path for path in map(self.seen_as, files) if not self._is_as_copied(path))
        gone = [path for path in self._removed if not os.path.lexists(self.root + path)]
        return [
            *[FileChange("overwrite" if os.path.lexists(path) else "create", path) for path in written],
            *[FileChange("delete", path) for path in sorted(gone) if os.path.dirname(path) not in gone],
        ]
