"""All that keeps a script from the real files and the network, as its own Python sees it."""

from __future__ import annotations

import errno
import multiprocessing.spawn
import os
import socket
import ssl
import subprocess
import sys
import traceback
from collections.abc import Callable, Collection
from dataclasses import dataclass
from types import FrameType
from typing import Any

from ..runtime.locations import is_our_frame, is_own_file, module_of
from ..runtime.patching import replace
from ..runtime.tracebacks import with_causes
from .filesystem.large_files import LargeFiles
from .filesystem.mirrored import MirroredFiles
from .filesystem.redirected import RedirectedFiles
from .filesystem.view import FileChange, Files
from .guards import Enforced, Guard
from .guards.namespaces import PrivateMounts
from .network import services
from .network.requests import Handling, Withheld, withheld
from .network.sockets import Sockets
from .scratch import Scratch

_STARTS_A_PROGRAM = frozenset(["os.system", "subprocess.Popen", "os.posix_spawn"])
_REFUSALS = (errno.EACCES, errno.EPERM, errno.EROFS, errno.EXDEV, errno.EOVERFLOW, errno.EBUSY, errno.ENOSPC)
_UNREACHABLE = (errno.ENETUNREACH, errno.EHOSTUNREACH, errno.ENOTCONN)
# Compiled libraries give only the words for such an error, or their own.
_REFUSAL_TEXTS = (*map(os.strerror, _REFUSALS), "unable to open database", "readonly database")
_UNREACHABLE_TEXTS = (*map(os.strerror, _UNREACHABLE), "failure in name resolution", "resolve host")


@dataclass(frozen=True)
class Effects:
    """What a real run would have done to the world by now, and what kept this one from it."""

    # None if the script ran without a guard.
    enforced: Enforced | None
    files: list[FileChange]
    requests: list[Withheld]
    has_started_programs: bool


class Isolation:
    """The private copy of the files and the way to the relay, in a process that is under its guard, if any."""

    def __init__(
        self, scratch: Scratch, enforced: Enforced | None, mounts: PrivateMounts | None, written: Collection[str]
    ) -> None:
        """`written` has the large files that the script is known to write to."""
        self.scratch, self._enforced, self._written = scratch, enforced, written
        self.files: Files = RedirectedFiles(scratch) if mounts is None else MirroredFiles(scratch, mounts)
        self._has_started_programs = False
        # Called whenever the script turns to a server.
        self.on_request: Callable[[], None] = lambda: None

    def install(self) -> None:
        self.files.install()
        self.large_files = LargeFiles(self.scratch, self.files, self._written)
        self.large_files.install()
        if self._enforced is not None and self._enforced.guard is Guard.LANDLOCK:
            from .filesystem import shared_memory

            shared_memory.install()
        Sockets(self.scratch, self._enforced, lambda: self.on_request()).install()
        services.install(self.scratch, lambda: self.on_request())
        sys.addaudithook(self._notice_programs)
        # What a spawned worker unpickles before it imports the script.
        replace(
            multiprocessing.spawn, "get_preparation_data", lambda original, name: original(name) | {"dry-run": self}
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return _install_in_spawned_process, (self.scratch, self._enforced, self._written, self.files)

    def _notice_programs(self, event: str, _: object) -> None:
        if event in _STARTS_A_PROGRAM and _is_called_by_users_code(sys._getframe(1)):
            self._has_started_programs = True
            if isinstance(self.files, RedirectedFiles):
                self.files.make_missing_folders()

    def effects(self) -> Effects:
        with self.files.really():
            return Effects(self._enforced, self.files.changes(), withheld(self.scratch), self._has_started_programs)

    def needs_copies(self, error: Exception) -> bool:
        """Whether the script should be run again, with the large files that it opened made writable."""
        return any(map(self.large_files.may_have_caused, with_causes(error)))

    def part_in(self, follows_a_request: bool, error: Exception) -> str | None:
        """Why the isolation may have caused an error of the script's. None if nothing points to that."""
        errors, requests = with_causes(error), withheld(self.scratch)
        text = " ".join(map(str, errors))
        if tracker := services.switched_off_in(traceback.walk_tb(error.__traceback__)):
            return f"a dry run keeps {tracker} away from its server"
        if requests and follows_a_request:
            handling, request = requests[-1]
            if handling == Handling.WEIGHTS.value:
                return f"a dry run does not download weights; if this is data, download it first: {request}"
            return f"the script stopped after a request that was {handling}: {request}"
        is_connection = any(isinstance(cause, ConnectionError | ssl.SSLError | socket.gaierror) for cause in errors)
        if is_connection or any(words in text for words in _UNREACHABLE_TEXTS):
            return "a server could not be reached; in a dry run, only Python's own HTTP requests that read are sent"
        if any(words in text for words in _REFUSAL_TEXTS):
            return "the private copy of the files, which a dry run writes to, may have refused this"
        has_failed = any(isinstance(cause, subprocess.CalledProcessError | FileNotFoundError) for cause in errors)
        if has_failed and self._has_started_programs and self._enforced is not None:
            return "the script started a program, which in a dry run has no network and changes no real file"
        return None


def _install_in_spawned_process(
    scratch: Scratch, enforced: Enforced | None, written: Collection[str], files: Files
) -> None:
    isolation = Isolation(scratch, enforced, None, written)
    isolation.files = files
    isolation.install()


def _is_called_by_users_code(frame: FrameType | None) -> bool:
    """Whether the user's code starts a program. Libraries start `uname` and the like, which is no news."""
    while frame is not None and (module_of(frame) in ("os", "subprocess") or is_our_frame(frame)):
        frame = frame.f_back
    return frame is not None and is_own_file(frame.f_code.co_filename)
