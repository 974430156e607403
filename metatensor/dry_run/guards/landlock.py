"""Having Linux refuse writes, where it allows no private mounts.

Landlock needs no privileges, and holds for all descendants. See the kernel's `userspace-api/landlock`.
"""

from __future__ import annotations

import os
import struct
from pathlib import Path

from .libc import call

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_FOR_VERSION, _PATH_BENEATH, _NO_NEW_PRIVILEGES = 1, 1, 38
_WRITE_FILE, _TRUNCATE, _CONNECT_TO_UNIX_SOCKET = 1 << 1, 1 << 14, 1 << 16
# Removing and making entries of any kind, and linking across folders.
_CHANGE_ENTRIES = sum(1 << bit for bit in range(4, 14))
_ABSTRACT_SOCKETS = 1
# Earlier versions cannot refuse to truncate.
_LEAST_VERSION = 3
_VERSION_WITH_SCOPES, _VERSION_WITH_UNIX_SOCKETS = 6, 9
# Writing to these changes no file.
_DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/tty", "/dev/ptmx", "/dev/pts")


def allow_writes_only_in(folder: Path) -> None:
    """Restrict this thread and all that it starts."""
    version = call("syscall", _CREATE_RULESET, None, 0, _ASK_FOR_VERSION, what="asking for Landlock")
    if version < _LEAST_VERSION:
        raise OSError("it needs Linux 6.2 or later")
    rights = _WRITE_FILE | _TRUNCATE | _CHANGE_ENTRIES
    if version >= _VERSION_WITH_UNIX_SOCKETS:
        rights |= _CONNECT_TO_UNIX_SOCKET
    handled = struct.pack("=QQQ", rights, 0, _ABSTRACT_SOCKETS if version >= _VERSION_WITH_SCOPES else 0)
    ruleset = call("syscall", _CREATE_RULESET, handled, len(handled), 0, what="making a ruleset")
    _allow(ruleset, str(folder), rights)
    for device in filter(os.path.exists, _DEVICES):
        _allow(ruleset, device, _WRITE_FILE | _TRUNCATE)
    call("prctl", _NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    call("syscall", _RESTRICT_SELF, ruleset, 0, what="applying the ruleset")
    os.close(ruleset)


def _allow(ruleset: int, path: str, rights: int) -> None:
    opened = os.open(path, os.O_PATH)
    call("syscall", _ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", rights, opened), 0, what=f"allowing {path}")
    os.close(opened)
