"""Leading the connections of Python's sockets to the relay. The guard refuses whatever goes past this.

A socket keeps its Python object, and a Unix socket takes the place of its descriptor. So every client library works as
it is, with threads or with asyncio.
"""

from __future__ import annotations

import _socket
import errno
import ipaddress
import json
import os
import socket
import ssl
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...runtime.patching import replace
from ..guards import Enforced, Guard
from ..scratch import Scratch, socket_address
from .requests import Handling, note_withheld

_Function = Callable[..., Any]
_INTERNET = (socket.AF_INET, socket.AF_INET6)
_LOOPBACK = "127.0.0.1"
# Names cannot be looked up under the guard. Each gets an address from the block that is reserved for benchmarks.
_FIRST_MADE_UP_ADDRESS = ipaddress.IPv4Address("198.18.0.1")
_PRIVATE_PORTS = range(49152, 65536)
_SECONDS_FOR_THE_RELAY = 60


class Sockets:
    """The script's view of the network."""

    def __init__(self, scratch: Scratch, enforced: Enforced | None, on_connect: Callable[[], None]) -> None:
        self._scratch, self._on_connect = scratch, on_connect
        self._has_own_loopback = enforced is not None and enforced.guard is Guard.NAMESPACES
        self._covers_unix_sockets = enforced is not None and enforced.covers_unix_sockets
        self._addresses: dict[str, str] = {}
        self._trusting: weakref.WeakSet[ssl.SSLContext] = weakref.WeakSet()

    def install(self) -> None:
        replace(socket, "getaddrinfo", self._look_up)
        replace(socket, "gethostbyname", lambda original, host: self._address_of(host))
        replace(socket.socket, "__init__", _create)
        replace(socket.socket, "connect", self._connect)
        replace(socket.socket, "connect_ex", _connect_without_raising)
        replace(socket.socket, "bind", self._bind)
        replace(socket.socket, "sendto", self._send_datagram)
        replace(socket.socket, "setsockopt", _set_option)
        for name in "getsockname", "getpeername":
            replace(socket.socket, name, _internet_address)
        for connection in ssl.SSLSocket, ssl.SSLObject:
            replace(connection, "do_handshake", self._shake_hands)

    def _address_of(self, host: str) -> str:
        if host in ("localhost", socket.gethostname()):
            return _LOOPBACK
        try:
            ipaddress.ip_address(host)
        except ValueError:
            return self._addresses.setdefault(host, str(_FIRST_MADE_UP_ADDRESS + len(self._addresses)))
        return host

    def _look_up(self, original: _Function, host: Any, port: Any, *args: Any, **options: Any) -> Any:
        options |= dict(zip(("family", "type", "proto", "flags"), args))
        # Under the guard no address is configured, so this flag would leave none.
        options["flags"] = options.get("flags", 0) & ~socket.AI_ADDRCONFIG
        return original(host and self._address_of(os.fsdecode(host)), port, **options)

    def _host_of(self, address: str) -> str:
        return next((host for host, made_up in list(self._addresses.items()) if made_up == address), address)

    def _own_server(self, port: int) -> Path:
        return self._scratch.writable / f"port-{port}"

    def _connect(self, original: _Function, client: socket.socket, address: Any) -> None:
        if client.family not in _INTERNET:
            self._require_own(address)
            original(client, address)
            return
        if client.type != socket.SOCK_STREAM:
            # Scripts connect such a socket to learn their own address.
            if not _is_replaced(client):
                original(client, (_LOOPBACK if client.family == socket.AF_INET else "::1", address[1]))
            return
        host, port = self._host_of(address[0]), address[1]
        if host in ("", "localhost", "0.0.0.0", "::", "::1", _LOOPBACK) and self._connect_within_run(client, port):
            return
        self._on_connect()
        relay = _connected(self._scratch.relay)
        relay.sendall(f"{json.dumps([host, port])}\n".encode())
        (obstacle,) = relay.recv(1)
        if obstacle:
            relay.close()
            raise OSError(obstacle, f"{os.strerror(obstacle)}: {host}")
        _put_in_place(relay, client)

    def _require_own(self, address: Any) -> None:
        is_path = isinstance(address, str | os.PathLike) and os.fspath(address)[:1] != "\0"
        if is_path and not self._covers_unix_sockets and not Path(address).resolve().is_relative_to(self._scratch.root):
            note_withheld(self._scratch, Handling.REFUSED, f"a connection to {address}")
            raise ConnectionRefusedError(errno.ECONNREFUSED, f"a dry run does not connect to {address}")

    def _connect_within_run(self, client: socket.socket, port: int) -> bool:
        """Connect to a server of the script's own, if it has one at this port."""
        try:
            server = _connected(port if self._has_own_loopback else self._own_server(port))
        except (ConnectionRefusedError, FileNotFoundError):
            return False
        _put_in_place(server, client)
        return True

    def _bind(self, original: _Function, server: socket.socket, address: Any) -> None:
        """Without a loopback interface of the run's own, a server listens on a Unix socket named after its port."""
        if server.family not in _INTERNET or self._has_own_loopback:
            original(server, address)
            return
        path = self._own_server(address[1] or _PRIVATE_PORTS[time.monotonic_ns() % len(_PRIVATE_PORTS)])
        path.unlink(missing_ok=True)
        local = _socket.socket(socket.AF_UNIX, server.type)
        with socket_address(path) as spelled:
            local.bind(spelled)
        _put_in_place(local, server)

    def _send_datagram(self, original: _Function, client: socket.socket, data: bytes, *args: Any) -> Any:
        if client.family not in _INTERNET:
            return original(client, data, *args)
        host, port = args[-1][:2]
        note_withheld(self._scratch, Handling.REFUSED, f"a datagram to {self._host_of(host)}:{port}")
        return len(data)

    def _shake_hands(self, original: _Function, connection: ssl.SSLSocket, *args: Any, **options: Any) -> None:
        if connection.context not in self._trusting and self._scratch.authority.exists():
            connection.context.load_verify_locations(cadata=self._scratch.authority.read_text())
            self._trusting.add(connection.context)
        original(connection, *args, **options)


def _connected(server: Path | int) -> _socket.socket:
    """A plain socket to a Unix server, or to a port on the loopback interface."""
    client = _socket.socket(socket.AF_INET if isinstance(server, int) else socket.AF_UNIX)
    client.settimeout(_SECONDS_FOR_THE_RELAY)
    try:
        if isinstance(server, int):
            client.connect((_LOOPBACK, server))
        else:
            with socket_address(server) as address:
                client.connect(address)
    except OSError:
        client.close()
        raise
    return client


def _put_in_place(real: _socket.socket, seen: socket.socket) -> None:
    os.dup2(real.fileno(), seen.fileno(), inheritable=False)
    real.close()
    # Whether it blocks belongs to the descriptor.
    seen.settimeout(seen.gettimeout())


def _is_replaced(seen: socket.socket) -> bool:
    """Whether the script takes a Unix socket for one of the internet."""
    return seen.family in _INTERNET and not isinstance(_socket.socket.getsockname(seen), tuple)


def _create(original: _Function, seen: socket.socket, *args: Any, **options: Any) -> None:
    """Under Landlock, the process cannot even make a socket for the internet."""
    try:
        original(seen, *args, **options)
    except PermissionError:
        options = {"family": socket.AF_INET, "type": socket.SOCK_STREAM} | dict(zip(("family", "type"), args)) | options
        local = _socket.socket(socket.AF_UNIX, options["type"])
        original(seen, options["family"], options["type"], 0, local.detach())


def _connect_without_raising(original: _Function, client: socket.socket, address: Any) -> int:
    try:
        socket.socket.connect(client, address)
    except OSError as error:
        return error.errno or errno.ECONNREFUSED
    return 0


def _set_option(original: _Function, seen: socket.socket, level: int, *args: Any) -> None:
    if not _is_replaced(seen):
        original(seen, level, *args)


def _internet_address(original: _Function, seen: socket.socket) -> Any:
    address = original(seen)
    if seen.family not in _INTERNET or isinstance(address, tuple):
        return address
    # The script's object has room only for an internet address, and has cut the path short.
    local = _socket.socket(fileno=os.dup(seen.fileno()))
    port = os.fsdecode(getattr(local, original.__name__)()).rpartition("/port-")[2]
    local.close()
    return _LOOPBACK, int(port) if port.isdigit() else 0
