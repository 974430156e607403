"""What the operating system does to keep a dry run from changing a file or reaching the network.

A guard holds for compiled code and for every program that the script starts. None is trusted before `proof.py` has
seen it refuse.
"""

from __future__ import annotations

import sys
from enum import Enum
from typing import NamedTuple

from ..scratch import Scratch
from . import landlock, macos, seccomp
from .namespaces import PrivateMounts
from .proof import Canaries


class Guard(Enum):
    """The values are the names in reports."""

    NAMESPACES = "namespaces"
    LANDLOCK = "Landlock"
    MACOS_SANDBOX = "macOS sandbox"


class Enforced(NamedTuple):
    """A guard that was seen to keep files as they are, and to refuse connections."""

    guard: Guard
    # Whether it also refused the Unix sockets of this machine's services, such as Docker's or a database's.
    covers_unix_sockets: bool


def guards_to_try() -> list[Guard]:
    """The guards that this kind of system may have, the best first."""
    return {"linux": [Guard.NAMESPACES, Guard.LANDLOCK], "darwin": [Guard.MACOS_SANDBOX]}.get(sys.platform, [])


def enter(guard: Guard, scratch: Scratch) -> tuple[Enforced, PrivateMounts | None]:
    """Put this process, which must have one thread, under a guard, and prove that it holds.

    Raises `OSError` if the system does not allow it. The process is then fit only to exit.
    """
    mounts = None
    with Canaries(scratch.canary) as canaries:
        if guard is Guard.NAMESPACES:
            mounts = PrivateMounts(scratch)
        elif guard is Guard.LANDLOCK:
            landlock.allow_writes_only_in(scratch.writable)
            seccomp.filter_system_calls()
        else:
            macos.allow_writes_only_in(scratch.writable)
        canaries.require_file_unchanged()
        canaries.require_no_network()
        return Enforced(guard, covers_unix_sockets=not canaries.reaches_unix_socket()), mounts
