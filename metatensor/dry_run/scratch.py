"""The temporary folder of one dry run, through which its processes tell each other what happened."""

from __future__ import annotations

import json
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

# The room for a path in a socket's address is 104 bytes on macOS, and 108 on Linux.
_LONGEST_SOCKET_PATH = 100


class Journal:
    """A list in a file, to which any process of the run may add."""

    def __init__(self, file: Path) -> None:
        self._file = file

    def add(self, entry: object) -> None:
        descriptor = os.open(self._file, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        try:
            os.write(descriptor, f"{json.dumps(entry)}\n".encode())
        finally:
            os.close(descriptor)

    def clear(self) -> None:
        self._file.unlink(missing_ok=True)

    def entries(self) -> list[Any]:
        try:
            # The last line is empty, or is still being written.
            return [json.loads(line) for line in self._file.read_bytes().split(b"\n")[:-1]]
        except FileNotFoundError:
            return []


class Scratch:
    """The places in that folder. The script's process may really write only below `writable`."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.request = root / "request"
        # What a guard must keep the script's process from changing, and the guard's own files.
        self.canary, self.guard = root / "canary", root / "guard"
        self.writable = root / "run"
        self.temporary = self.writable / "tmp"
        self.cache = self.writable / "cache"
        self.answer = self.writable / "answer"
        self.relay, self.authority = self.writable / "relay", self.writable / "authority.pem"
        self.withheld = Journal(self.writable / "withheld")
        self.opened_read_only = Journal(self.writable / "read-only")
        self.guard_failures = Journal(self.writable / "no-guard")
        self.handovers = Journal(self.writable / "handovers")
        # The processes that were killed at the time limit.
        self.killed = Journal(self.writable / "killed")

    def create(self) -> None:
        for folder in self.canary, self.guard, self.writable, self.temporary:
            folder.mkdir()

    def remove(self) -> None:
        remove_tree(self.root)


def remove_tree(root: Path) -> None:
    """Remove a folder of ours, with any folder in it that the script or an overlay has made read-only."""
    for folder, names, _ in os.walk(root):
        for path in [os.path.join(folder, name) for name in names]:
            if not os.path.islink(path):
                with suppress(OSError):
                    os.chmod(path, 0o700)
    shutil.rmtree(root, ignore_errors=True)


@contextmanager
def socket_address(path: Path) -> Iterator[str]:
    """Yields a spelling of `path` that is short enough for a Unix socket, however long TMPDIR is."""
    if len(os.fsencode(path)) <= _LONGEST_SOCKET_PATH or sys.platform != "linux":
        yield str(path)
        return
    folder = os.open(path.parent, os.O_PATH)
    try:
        yield f"/proc/self/fd/{folder}/{path.name}"
    finally:
        os.close(folder)
