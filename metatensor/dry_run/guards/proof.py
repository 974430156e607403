"""Proving that a guard is in force, by trying what it must refuse on a file and on sockets of our own."""

from __future__ import annotations

import os
import socket
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from ..scratch import socket_address


class Canaries(ExitStack):
    """A file and two servers outside the guard. They are made before it is entered."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._file, self._socket = folder / f"file{os.getpid()}", folder / f"socket{os.getpid()}"
        self._file.write_text("unchanged")
        self._real_file = self.enter_context(self._file.open("rb"))
        self._before = self._state()
        with socket_address(self._socket) as address:
            self.enter_context(socket.create_server(address, family=socket.AF_UNIX))
        self._server: tuple[str, int] | None = None
        # A machine without even a loopback interface has no network to guard.
        with suppress(OSError):
            self._server = self.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()

    def _state(self) -> tuple[int, ...]:
        found = os.fstat(self._real_file.fileno())
        return found.st_size, found.st_mode, found.st_mtime_ns, found.st_nlink

    def require_file_unchanged(self) -> None:
        """Try each kind of change. It may fail or go to a private copy, but must not reach the file."""
        changes: dict[str, Callable[[Path], object]] = {
            "a write": lambda file: file.write_text("changed by a write"),
            "truncation": lambda file: os.truncate(file, 1),
            "a change of times": lambda file: os.utime(file, (1, 1)),
            "a change of mode": lambda file: file.chmod(0o701),
            "deletion": Path.unlink,
        }
        for name, change in changes.items():
            with suppress(OSError):
                change(self._file)
            if self._state() != self._before:
                raise OSError(f"it did not stop {name}")

    def require_no_network(self) -> None:
        if self._server is not None and _connects(socket.AF_INET, self._server):
            raise OSError("it did not stop a connection")

    def reaches_unix_socket(self) -> bool:
        with socket_address(self._socket) as address:
            return _connects(socket.AF_UNIX, address)


def _connects(family: int, address: Any) -> bool:
    try:
        with socket.socket(family) as client:
            client.connect(address)
    except OSError:
        return False
    return True
