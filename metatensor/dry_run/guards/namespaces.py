"""Giving the script's process a file system and a network of its own, in Linux's namespaces.

Every real mount becomes read-only. The process then moves into a mirror of them, made of overlays, where any code can
write and read back as usual. See the kernel's `filesystems/overlayfs`, and `user_namespaces(7)`.
"""

from __future__ import annotations

import codecs
import errno
import fcntl
import os
import socket
import stat
import struct
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ..scratch import Scratch
from .libc import call

_NEW_MOUNTS, _NEW_USER, _NEW_NETWORK = 0x00020000, 0x10000000, 0x40000000
_NO_DEVICES, _BIND, _RECURSIVE, _PRIVATE = 0x4, 0x1000, 0x4000, 0x40000
_MOUNT_SETATTR, _AT_WORKING_FOLDER, _AT_RECURSIVE, _READ_ONLY = 442, -100, 0x8000, 1
_SET_INTERFACE_FLAGS, _UP = 0x8914, 1
_ROOT, _DEV = Path("/"), Path("/dev")
_OF_THE_KERNEL = (Path("/proc"), Path("/sys"))
# A device can be written to on a read-only mount, so disks and the like are left out.
_DEVICES = ("null", "zero", "full", "random", "urandom", "tty", "shm", "fd", "stdin", "stdout", "stderr")
# Their automatic mounts hold nothing that a script reads.
_SYSTEM_FOLDERS = ("/proc/", "/sys/", "/boot/", "/efi/")


class PrivateMounts:
    """The mirror that this process lives in. Making one enters it."""

    def __init__(self, scratch: Scratch) -> None:
        self._scratch = scratch
        self._mount_points = _mount_points()
        _enter_namespaces()
        _mount(None, _ROOT, None, _RECURSIVE | _PRIVATE)
        _set_attributes(_ROOT, _AT_RECURSIVE, added=_READ_ONLY)
        for folder in scratch.guard, scratch.writable:
            _bind(folder, folder)
            _set_attributes(folder, 0, removed=_READ_ONLY)
        self._enter_mirror()

    def start_afresh(self) -> None:
        """Move into a new mirror. It is gone with this process, and its parent keeps the old one."""
        working_folder = os.getcwd()
        os.fchdir(self.real_root)
        os.chroot(os.curdir)
        call("unshare", _NEW_MOUNTS)
        os.chdir(working_folder)
        self._enter_mirror()

    def _enter_mirror(self) -> None:
        working_folder, is_writable = os.getcwd(), os.stat(os.curdir).st_uid == os.getuid()
        self._layers = Path(tempfile.mkdtemp(dir=self._scratch.guard))
        self._root = self._layers / "root"
        self._root.mkdir()
        # For each folder under an overlay, the real folder that takes its changes.
        self.uppers: dict[Path, Path] = {}
        self._mirror(_ROOT)
        _bind(self._scratch.writable, self._mirrored(self._scratch.writable))
        _mount("tmpfs", self._mirrored(self._scratch.guard), "tmpfs", 0)
        # A descriptor through which the real files can still be read.
        self.real_root = os.open(_ROOT, os.O_PATH)
        os.chroot(self._root)
        os.chdir(working_folder)
        if is_writable:
            _require_copying_up()

    def _mirrored(self, path: Path) -> Path:
        return self._root / path.relative_to(_ROOT)

    def _mirror(self, path: Path) -> None:
        below = [point for point in self._mount_points if point != path and point.is_relative_to(path)]
        if path in _OF_THE_KERNEL or not path.is_dir():
            _bind(path, self._mirrored(path), _RECURSIVE)
        elif path == _DEV:
            self._mirror_devices()
        elif self._overlay(path, lower=path):
            self._mirror_all([point for point in below if not any(parent in below for parent in point.parents)])
        elif below:
            # In a user namespace, a folder with mounts in it cannot be a layer, as that would show what they hide.
            self._mirror_entries(path, list(path.iterdir()))
        else:
            _bind(path, self._mirrored(path))

    def _mirror_all(self, paths: list[Path]) -> None:
        for path in paths:
            # The script could not enter another user's mount either.
            with suppress(PermissionError, FileNotFoundError):
                self._mirror(path)

    def _mirror_entries(self, folder: Path, entries: list[Path]) -> None:
        """Mirror a folder as an overlay of empty entries, on each of which the real one is then mounted."""
        skeleton, mounted = Path(tempfile.mkdtemp(dir=self._layers)), []
        for entry in entries:
            if entry.is_symlink():
                (skeleton / entry.name).symlink_to(entry.readlink())
            elif os.path.isdir(entry):
                (skeleton / entry.name).mkdir()
                mounted.append(entry)
            elif os.path.isfile(entry) or (folder == _DEV and entry.exists()):
                (skeleton / entry.name).touch()
                mounted.append(entry)
        if not self._overlay(folder, lower=skeleton):
            raise OSError(f"no overlay can be mounted with its changes in {self._scratch.root.parent}")
        self._mirror_all(mounted)

    def _mirror_devices(self) -> None:
        self._mirror_entries(_DEV, [_DEV / name for name in _DEVICES])
        del self.uppers[_DEV]
        devices = self._mirrored(_DEV)
        (devices / "pts").mkdir()
        (devices / "ptmx").symlink_to("pts/ptmx")
        _mount("devpts", devices / "pts", "devpts", 0, "newinstance,ptmxmode=0666")

    def _overlay(self, path: Path, lower: Path) -> bool:
        """Mount a writable view of `lower` at the mirror of `path`. False if the kernel declines."""
        layer = Path(tempfile.mkdtemp(dir=self._layers))
        upper, work = layer / "upper", layer / "work"
        upper.mkdir(stat.S_IMODE(path.stat().st_mode) | stat.S_IRWXU)
        work.mkdir()
        # As descriptors, since a comma or a colon in a path would be misread.
        opened = [os.open(folder, os.O_PATH) for folder in (lower, upper, work)]
        # Unless it is volatile, unmounting waits until the whole disk is written out.
        layers = "lowerdir=/proc/self/fd/{},upperdir=/proc/self/fd/{},workdir=/proc/self/fd/{},volatile".format(*opened)
        try:
            # The first needs real privileges. With it, moving a file or changing its mode copies no data.
            for features in "redirect_dir=on,metacopy=on", "userxattr":
                with suppress(OSError):
                    _mount("overlay", self._mirrored(path), "overlay", _NO_DEVICES, f"{layers},{features}")
                    self.uppers[path] = upper
                    return True
            return False
        finally:
            for descriptor in opened:
                os.close(descriptor)


def _mount_points() -> set[Path]:
    points = set()
    for point, kind in _mounts():
        if kind == "autofs" and not f"{point}/".startswith(_SYSTEM_FOLDERS):
            raise OSError(f"{point} is mounted on demand, which a private mount would not follow")
        points.add(Path(point))
    return points


def _mounts() -> Iterator[tuple[str, str]]:
    for line in Path("/proc/self/mounts").read_bytes().splitlines():
        _, point, kind, *_ = line.split(b" ")
        yield os.fsdecode(codecs.decode(point, "unicode_escape").encode("latin-1")), kind.decode()


def _enter_namespaces() -> None:
    user, group = os.geteuid(), os.getegid()
    try:
        call("unshare", _NEW_MOUNTS | _NEW_NETWORK)
    except PermissionError:
        call("unshare", _NEW_USER | _NEW_MOUNTS | _NEW_NETWORK)
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    # The script's own processes may talk to each other.
    with socket.socket() as control:
        fcntl.ioctl(control, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))


def _require_copying_up() -> None:
    """A user namespace cannot copy a folder of another owner or group, and so cannot write below one."""
    try:
        tempfile.TemporaryFile(dir=os.curdir).close()
    except OSError as error:
        if error.errno == errno.EOVERFLOW:
            raise OSError("the working folder lies in one of another user or group") from None


def _mount(source: object, target: Path, kind: str | None, flags: int, options: str = "") -> None:
    arguments = [None if part is None else os.fsencode(str(part)) for part in (source, target, kind)]
    call("mount", *arguments, flags, options.encode(), what=f"mounting {target}")


def _bind(source: Path, target: Path, flags: int = 0) -> None:
    _mount(source, target, None, _BIND | flags)


def _set_attributes(point: Path, flags: int, added: int = 0, removed: int = 0) -> None:
    attributes = struct.pack("=4Q", added, removed, 0, 0)
    arguments = _AT_WORKING_FOLDER, os.fsencode(point), flags, attributes, len(attributes)
    call("syscall", _MOUNT_SETATTR, *arguments, what="making mounts read-only")
