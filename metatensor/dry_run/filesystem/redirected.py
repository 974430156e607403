"""Sending Python's file functions, and the best-known compiled ones, through the overlay."""

from __future__ import annotations

import io
import os
import stat
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from urllib.parse import parse_qs, quote, unquote, urlsplit

from ...runtime.patching import replace
from ..hooks import replace_builtins, when_imported
from ..scratch import Scratch
from .large_files import replace_sqlite_connect
from .overlay import Overlay
from .view import FileChange

_Function = Callable[..., Any]
_WRITING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_READERS = ("stat", "lstat", "access", "readlink", "chdir", "statvfs", "listxattr", "getxattr")
_METADATA_WRITERS = ("chmod", "chown", "lchown", "utime", "setxattr", "removexattr")


class _Entry:
    """An `os.DirEntry` of a folder that the script has changed."""

    def __init__(self, folder: str, name: str) -> None:
        self.name, self.path = name, os.path.join(folder, name)

    def __fspath__(self) -> str:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self.path, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return os.lstat(self.path).st_ino

    def is_symlink(self) -> bool:
        return os.path.islink(self.path)

    def is_junction(self) -> bool:
        return False

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isdir(self.path) and (follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isfile(self.path) and (follow_symlinks or not self.is_symlink())


class _Listing:
    """What `os.scandir` returns for such a folder."""

    def __init__(self, entries: list[_Entry]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> _Listing:
        return self

    def __next__(self) -> _Entry:
        return next(self._entries)

    def __enter__(self) -> _Listing:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def close(self) -> None:
        pass


class RedirectedFiles:
    """The script's view of the files. Only the run's own temporary folder is really written to."""

    def __init__(self, scratch: Scratch, overlay: Overlay | None = None) -> None:
        self._scratch = scratch
        self._overlay = overlay or self._new_overlay()
        self._thread = threading.local()
        # The folders that were opened, by descriptor, since `shutil.rmtree` names files relative to those.
        self._folders: dict[int, str] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return RedirectedFiles, (self._scratch, self._overlay)

    def _new_overlay(self) -> Overlay:
        return Overlay(tempfile.mkdtemp(dir=self._scratch.writable))

    def install(self) -> None:
        self._replace_pythons_functions()
        self._replace_compiled_functions()

    def start_afresh(self) -> None:
        with self.really():
            self._overlay = self._new_overlay()

    def make_missing_folders(self) -> None:
        """Let a write succeed without its folder, which another program may have been meant to make."""
        self._overlay.makes_missing_folders = True

    def seen_as(self, path: str) -> str:
        return self._overlay.seen_as(path)

    def is_untouched(self, path: str) -> bool:
        return not self.located(path).startswith(str(self._scratch.root))

    def changes(self) -> list[FileChange]:
        with self.really():
            return self._overlay.changes()

    @contextmanager
    def really(self) -> Iterator[None]:
        outer, self._thread.is_real = getattr(self._thread, "is_real", False), True
        try:
            yield
        finally:
            self._thread.is_real = outer

    def located(self, path: Any, writes: bool = False, keeps_contents: bool = True) -> Any:
        with self.really():
            if (whole := self._redirected(path)) is None:
                return path
            return self._overlay.for_writing(whole, keeps_contents) if writes else self._overlay.for_reading(whole)

    def _redirected(self, path: Any, dir_fd: int | None = None, follows: bool = True) -> str | None:
        """The absolute path without links, or None for what the overlay leaves alone.

        Unless it `follows`, a link at the path's end stands for itself.
        """
        if not isinstance(path, str | bytes | os.PathLike) or not (name := os.fsdecode(path)):
            return None
        if dir_fd is not None and not os.path.isabs(name):
            name = os.path.join(self._folders.get(dir_fd) or os.readlink(f"/proc/self/fd/{dir_fd}"), name)
        if not os.path.isabs(name):
            name = os.path.join(self._overlay.seen_as(os.getcwd()), name)
        if name.startswith(("/dev/", "/proc/")) and not name.startswith("/dev/shm/"):
            return None
        whole = self._overlay.resolved(self._overlay.seen_as(name), follows)
        return None if f"{whole}/".startswith(f"{self._scratch.writable}/") else whole

    def _replace_pythons_functions(self) -> None:
        handlers: dict[str, _Function] = {
            **{name: self._read for name in _READERS if hasattr(os, name)},
            **{name: self._change_metadata for name in _METADATA_WRITERS if hasattr(os, name)},
            **dict.fromkeys(("mkdir", "mkfifo"), self._make),
            **dict.fromkeys(("remove", "unlink", "rmdir"), self._remove),
            **dict.fromkeys(("rename", "replace"), self._move),
            **dict.fromkeys(("link", "symlink"), self._link),
            "open": self._open_descriptor,
            "truncate": lambda original, path, length: original(self.located(path, writes=True), length),
            "listdir": self._list,
            "scandir": self._scan,
            "getcwd": lambda original: self._overlay.seen_as(original()),
        }
        pairs = [(getattr(os, name), handler) for name, handler in handlers.items()] + [(io.open, self._open)]
        replace_builtins([(original, partial(self._redirecting, handler)) for original, handler in pairs])

    def _redirecting(self, handler: _Function, original: _Function, /, *args: Any, **kwargs: Any) -> Any:
        if getattr(self._thread, "is_real", False):
            return original(*args, **kwargs)
        self._thread.is_real = True
        try:
            return handler(original, *args, **kwargs)
        except OSError as error:
            if isinstance(error.filename, str):
                error.filename = self._overlay.seen_as(error.filename)
            raise
        finally:
            self._thread.is_real = False

    def _read(self, original: _Function, /, path: Any, *args: Any, **options: Any) -> Any:
        follows = options.get("follow_symlinks", original.__name__ not in ("lstat", "readlink"))
        whole = self._redirected(path, options.get("dir_fd"), follows)
        return original(path if whole is None else self._overlay.for_reading(whole), *args, **options)

    def _change_metadata(self, original: _Function, /, path: Any, *args: Any, **options: Any) -> None:
        whole = self._redirected(path, options.get("dir_fd"))
        present = path if whole is None else self._overlay.for_reading(whole)
        if whole is None or (present != whole and not os.path.islink(present)):
            original(present, *args, **options)
        else:
            os.lstat(present)

    def _make(self, original: _Function, /, path: Any, *args: Any, **options: Any) -> None:
        whole = self._redirected(path, options.get("dir_fd"), follows=False)
        original(path if whole is None else self._overlay.for_new_entry(whole), *args, **options)

    def _remove(self, original: _Function, /, path: Any, *, dir_fd: int | None = None) -> None:
        if (whole := self._redirected(path, dir_fd, follows=False)) is None:
            original(path, dir_fd=dir_fd)
        else:
            self._overlay.remove(whole, is_folder=original.__name__ == "rmdir")

    def _move(self, original: _Function, /, src: Any, dst: Any, **folders: int | None) -> None:
        source = self._redirected(src, folders.get("src_dir_fd"), follows=False)
        target = self._redirected(dst, folders.get("dst_dir_fd"), follows=False)
        if source is None and target is None:
            original(src, dst, **folders)
        elif source is not None and target is not None:
            self._overlay.move(source, target)
        elif target is not None:
            if os.path.isdir(src):
                original(src, self._overlay.for_new_entry(target))
            else:
                original(src, self._overlay.for_writing(target, keeps_contents=False))
        else:
            assert source is not None
            # By way of a name in the overlay, so that a real file stays where it is.
            self._overlay.move(source, f"{source}.moved")
            original(self._overlay.root + f"{source}.moved", dst)

    def _link(self, original: _Function, /, src: Any, dst: Any, *args: Any, **options: Any) -> None:
        whole = self._redirected(dst, options.get("dir_fd") or options.get("dst_dir_fd"), follows=False)
        target = dst if whole is None else self._overlay.for_new_entry(whole)
        if original.__name__ == "symlink":
            original(src, target, *args, **options)
        elif self.is_untouched(os.fsdecode(src)):
            # A hard link would let a write through to the real file.
            os.stat(self.located(src))
            self._overlay.refer_to(self.located(src), target)
        else:
            original(self.located(src), target)

    def _open(self, original: _Function, /, file: Any, mode: str = "r", *args: Any, **options: Any) -> Any:
        whole = self._redirected(file)
        if whole is None or options.get("opener") is not None:
            # An opener calls `os.open`, which is redirected in its turn.
            self._thread.is_real = False
            return original(file, mode, *args, **options)
        if "x" in mode:
            present = self._overlay.for_new_entry(whole)
        elif any(letter in mode for letter in "wa+"):
            present = self._overlay.for_writing(whole, keeps_contents="w" not in mode)
        else:
            present = self._overlay.for_reading(whole)
        opened = original(present, mode, *args, **options)
        buffer = getattr(opened, "buffer", opened)
        raw: Any = getattr(buffer, "raw", buffer)
        raw.name = os.fspath(file)
        return opened

    def _open_descriptor(self, original: _Function, /, path: Any, flags: int, *args: Any, **options: Any) -> int:
        whole = self._redirected(path, options.get("dir_fd"))
        if whole is None:
            present = path
        elif flags & os.O_EXCL and flags & os.O_CREAT:
            present = self._overlay.for_new_entry(whole)
        elif flags & _WRITING_FLAGS:
            present = self._overlay.for_writing(whole, keeps_contents=not flags & os.O_TRUNC)
        else:
            present = self._overlay.for_reading(whole)
        descriptor: int = original(present, flags, *args, **options)
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            relative_to = self._folders.get(options.get("dir_fd", -1), "")
            self._folders[descriptor] = whole or os.path.abspath(os.path.join(relative_to, os.fsdecode(path)))
        return descriptor

    def _changed_folder(self, path: Any) -> str | None:
        whole = self._redirected(self._folders.get(path) if isinstance(path, int) else path)
        return whole if whole is not None and self._overlay.is_changed(whole) else None

    def _list(self, original: _Function, /, path: Any = None) -> Any:
        folder = self._changed_folder(path or os.curdir)
        return original(path) if folder is None else self._overlay.names_in(folder)

    def _scan(self, original: _Function, /, path: Any = None) -> Any:
        if (folder := self._changed_folder(path or os.curdir)) is None:
            return original(path)
        spelled = folder if isinstance(path, int) else os.fsdecode(path or os.curdir)
        return _Listing([_Entry(spelled, name) for name in self._overlay.names_in(folder)])

    def _replace_compiled_functions(self) -> None:
        """Those that open a path themselves. PyTorch's and safetensors' are in `checkpoints.py`."""

        def reading(original: _Function, path: Any, *args: Any, **options: Any) -> Any:
            return original(self.located(path), *args, **options)

        def writing(original: _Function, path: Any, *args: Any, **options: Any) -> Any:
            return original(self.located(path, writes=True, keeps_contents=False), *args, **options)

        def by_mode(original: _Function, path: Any, mode: str = "r", *args: Any, **options: Any) -> Any:
            return original(self.located(path, mode not in ("r", "rb"), "w" not in mode), mode, *args, **options)

        def method(handler: _Function) -> _Function:
            return lambda original, owner, *args, **options: handler(partial(original, owner), *args, **options)

        def connect(original: _Function, database: Any, *args: Any, **options: Any) -> Any:
            if not options.get("uri"):
                return original(
                    database if database == ":memory:" else self._database(database, True), *args, **options
                )
            url = urlsplit(os.fsdecode(database))
            mode = parse_qs(url.query).get("mode", ["rw"])[0]
            if url.path not in ("", ":memory:") and mode != "memory":
                path = self._database(unquote(url.path), mode != "ro")
                # Otherwise SQLite would make a log beside the real file.
                database = f"file:{quote(path)}?{url.query}{'&immutable=1' if self.is_untouched(path) else ''}"
            return original(database, *args, **options)

        def tokenizers(module: Any) -> None:
            replace(module.Tokenizer, "save", method(writing))
            replace(module.Tokenizer, "from_file", reading)

        when_imported("tokenizers", tokenizers)
        replace_sqlite_connect(connect)
        when_imported("pyarrow", lambda module: replace(module, "memory_map", by_mode))
        when_imported("h5py", lambda module: replace(module.File, "__init__", method(by_mode)))
        when_imported("cv2", lambda module: replace(module, "imwrite", writing))

    def _database(self, path: Any, writes: bool) -> Any:
        """Where SQLite should open a database. One that has a log is copied with it, even to be read."""
        for suffix in "-wal", "-journal":
            if os.path.exists(log := os.fsdecode(path) + suffix):
                self.located(log, writes=True)
                writes = True
        return self.located(path, writes)
