"""Filtering the system calls that Landlock leaves alone: those for the network, and for files' modes, owners and times.

The filter is a program in classic BPF. See the kernel's `userspace-api/seccomp_filter`.
"""

from __future__ import annotations

import ctypes
import errno
import platform
import socket
import struct
from typing import NamedTuple

from .libc import call


class _Architecture(NamedTuple):
    """The numbers of system calls, from the kernel's `unistd.h`."""

    audit_number: int
    socket: int
    # The families of chmod, chown, utime, setxattr and removexattr.
    change_metadata: tuple[int, ...]


_ARCHITECTURES = {
    "x86_64": _Architecture(
        0xC000003E, 41, (*range(90, 95), 132, 188, 189, 190, 197, 198, 199, 235, 260, 261, 268, 280)
    ),
    "aarch64": _Architecture(0xC00000B7, 198, (5, 6, 7, 14, 15, 16, 52, 53, 54, 55, 88)),
}
# Newer calls have one number everywhere: fchmodat2, setxattrat, removexattrat and file_setattr.
_CHANGE_METADATA = (452, 463, 466, 469)
# A ring's operations would go past the filter.
_IO_URING_SETUP = 425
_LOAD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_NUMBER, _ARCHITECTURE, _FIRST_ARGUMENT = 0, 4, 16
_ALLOW, _FAIL_WITH = 0x7FFF0000, 0x00050000
_SET_SECCOMP, _FILTER_MODE = 22, 2

_Instruction = tuple[int, int, int, int]


def filter_system_calls() -> None:
    """Refuse all sockets but local ones. Changes of metadata succeed and do nothing, since `cp` and `tar` insist."""
    numbers = _ARCHITECTURES.get(platform.machine())
    if numbers is None:
        raise OSError(f"there is no filter of system calls for {platform.machine()}")
    program: list[_Instruction] = [
        (_LOAD, 0, 0, _ARCHITECTURE),
        (_JUMP_IF_EQUAL, 1, 0, numbers.audit_number),
        (_RETURN, 0, 0, _FAIL_WITH | errno.ENOSYS),
        (_LOAD, 0, 0, _NUMBER),
        *_return_if(_IO_URING_SETUP, _FAIL_WITH | errno.ENOSYS),
    ]
    for number in numbers.change_metadata + _CHANGE_METADATA:
        program += _return_if(number, _FAIL_WITH | 0)
    program += [
        (_JUMP_IF_EQUAL, 1, 0, numbers.socket),
        (_RETURN, 0, 0, _ALLOW),
        (_LOAD, 0, 0, _FIRST_ARGUMENT),
        *_return_if(socket.AF_UNIX, _ALLOW),
        # The C library lists the machine's interfaces through it.
        *_return_if(socket.AF_NETLINK, _ALLOW),
        (_RETURN, 0, 0, _FAIL_WITH | errno.EACCES),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("=HBBI", *instruction) for instruction in program))
    call("prctl", _SET_SECCOMP, _FILTER_MODE, struct.pack("HP", len(program), ctypes.addressof(code)), 0, 0)


def _return_if(loaded: int, action: int) -> list[_Instruction]:
    return [(_JUMP_IF_EQUAL, 0, 1, loaded), (_RETURN, 0, 0, action)]
