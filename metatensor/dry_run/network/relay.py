"""The script's only way to the network. It runs outside the guard, and sends on only requests that read.

A client first says where it wants to go, as a line of JSON, and gets an error number back. Then it speaks as it would
to that server. The relay ends TLS with a certificate of its own, which only this run's processes trust, so that it sees
what a request does. No server is contacted before that is known. Each connection carries one request.
"""

from __future__ import annotations

import errno
import http.client
import ipaddress
import json
import os
import re
import shutil
import socket
import socketserver
import ssl
import threading
from contextlib import ExitStack, suppress
from functools import cached_property
from io import BufferedIOBase
from typing import TYPE_CHECKING, Any

from ..scratch import Scratch, socket_address
from . import weights
from .requests import Handling, HttpRequest, note_withheld

if TYPE_CHECKING:
    import trustme

_TLS_HANDSHAKE = b"\x16"
# A client that stays silent waits for a greeting, as one of SMTP, FTP or MySQL does.
_SECONDS_FOR_A_REQUEST = 10
_SECONDS_FOR_THE_SERVER = 120
_BYTES_TO_TELL_A_FORMAT = 512
_BLOCK = 1 << 20
_RANGE_FROM_THE_START = re.compile(r"bytes=[08]-(\d+)")
_TOKEN = re.compile(r"/[^/.]*[A-Za-z0-9]{20}[^/.]*(?=/|$)")
_DEFAULT_PORTS = (80, 443)


class Relay(socketserver.ThreadingUnixStreamServer):
    """Serves each connection that `handle_request` accepts in a thread of its own."""

    daemon_threads = True
    request_queue_size = socket.SOMAXCONN

    def __init__(self, scratch: Scratch) -> None:
        self.scratch, self.names = scratch, weights.FileNames()
        self._lock = threading.Lock()
        self._authority: trustme.CA | None = None
        with socket_address(scratch.relay) as address:
            super().__init__(address, _Exchange)

    def handle_error(self, request: Any, client_address: Any) -> None:
        """The client sees its connection close, and reports that in its own way."""

    def authority(self) -> trustme.CA:
        """The signer of our certificates. Most runs need none, and its import is slow."""
        with self._lock:
            if self._authority is None:
                import trustme

                self._authority = trustme.CA()
                self._authority.cert_pem.write_to_path(self.scratch.authority)
            return self._authority

    @cached_property
    def trust(self) -> ssl.SSLContext:
        """The authorities by which real servers are checked: the system's, and those that Python's clients use."""
        import certifi

        context = ssl.create_default_context()
        for bundle in certifi.where(), os.environ.get("REQUESTS_CA_BUNDLE"), os.environ.get("CURL_CA_BUNDLE"):
            if bundle and os.path.isfile(bundle):
                context.load_verify_locations(bundle)
        return context


class _Exchange(socketserver.BaseRequestHandler):
    """One connection of the script's."""

    server: Relay

    def setup(self) -> None:
        self._open = ExitStack()
        self._client: socket.socket = self.request
        # The request that makes the user's proxy open a tunnel, and whether TLS is spoken.
        self._tunnel: HttpRequest | None = None
        self._is_secure = False

    def finish(self) -> None:
        self._open.close()

    def handle(self) -> None:
        self._host, self._port = self._address = tuple(json.loads(self._client.makefile("rb").readline()))
        self.server.authority()
        obstacle = _obstacle(self._host, self._port)
        self._client.sendall(bytes([obstacle]))
        if obstacle:
            return
        request = self._next_request()
        if request is not None and request.method == "CONNECT":
            host, _, port = request.target.rpartition(":")
            self._tunnel, self._host, self._port = request, host.strip("[]"), int(port)
            self._client.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            request = self._next_request()
        if request is None:
            return
        if not request.only_reads:
            self._answer_locally(request)
        elif request.method == "GET" and self.server.names.is_weights(request.path) and not _asks_for_header(request):
            self._answer_without_weights(request, self.server.names.first_asked(request.path).endswith(".safetensors"))
        else:
            self._forward(request)

    def _next_request(self) -> HttpRequest | None:
        """None if the client has left, or speaks another protocol. That is refused, as it may change anything."""
        self._client.settimeout(_SECONDS_FOR_A_REQUEST)
        with suppress(TimeoutError):
            if not (first := self._client.recv(1, socket.MSG_PEEK)):
                return None
            if first == _TLS_HANDSHAKE:
                context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
                context.sni_callback = self._show_certificate
                self._client = self._open.enter_context(context.wrap_socket(self._client, server_side=True))
                self._is_secure = True
            self._stream = self._open.enter_context(self._client.makefile("rb"))
            if self._stream.peek(1)[:1].isupper() and (request := HttpRequest.read(self._stream)):
                self._client.settimeout(None)
                return request
        note_withheld(self.server.scratch, Handling.REFUSED, f"a connection to {self._host}:{self._port}, not HTTP")
        return None

    def _show_certificate(self, connection: ssl.SSLSocket | ssl.SSLObject, name: str | None, _: object) -> None:
        """Issue one for the name that the client expects, by which the real server is then checked."""
        self._host, context = name or self._host, ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.server.authority().issue_cert(self._host).configure_cert(context)
        connection.context = context

    def _described(self, request: HttpRequest, path: str) -> str:
        """The request for the report, without what may be a key: the query, and a token in the path."""
        host = request.headers.get("Host") or self._host + ("" if self._port in _DEFAULT_PORTS else f":{self._port}")
        return f"{request.method} {'https' if self._is_secure else 'http'}://{host}{_TOKEN.sub('/…', path)}"

    def _reply(self, status: str, body: bytes, kind: str) -> None:
        head = f"HTTP/1.1 {status}\r\nContent-Type: {kind}\r\nContent-Length: {len(body)}\r\nConnection: close\r\n\r\n"
        self._client.sendall(head.encode() + body)
        # Closing while the client still sends would reset the connection before it has read this.
        while self._client.recv(_BLOCK):
            pass

    def _answer_locally(self, request: HttpRequest) -> None:
        note_withheld(self.server.scratch, Handling.ANSWERED, self._described(request, request.path))
        self._reply("200 OK", b"{}", "application/json")

    def _ask(self, request: HttpRequest, body: bytes = b"", **headers: str) -> http.client.HTTPResponse:
        """Send a request to the real server."""
        server = self._open.enter_context(socket.create_connection(self._address, _SECONDS_FOR_THE_SERVER))
        if self._tunnel is not None:
            server.sendall(self._tunnel.head())
            http.client.HTTPResponse(server, method="CONNECT").begin()
        if self._is_secure:
            server = self._open.enter_context(self.server.trust.wrap_socket(server, server_hostname=self._host))
        server.sendall(request.head(Connection="close", **headers) + body)
        response = self._open.enter_context(http.client.HTTPResponse(server, method=request.method))
        response.begin()
        if location := response.headers.get("Location"):
            self.server.names.note_redirection(request.path, location)
        return response

    def _forward(self, request: HttpRequest) -> None:
        try:
            response = self._ask(request, self._stream.read(int(request.headers.get("Content-Length", 0))))
        except (OSError, http.client.HTTPException) as error:
            note_withheld(self.server.scratch, Handling.REFUSED, f"{self._described(request, request.path)} ({error})")
            self._reply("502 Bad Gateway", str(error).encode(), "text/plain")
            return
        start = response.read(_BYTES_TO_TELL_A_FORMAT)
        if (
            response.status == 200
            and weights.begins_like_weights(start)
            and not self.server.names.is_data(request.path)
        ):
            self._send_in_place_of_weights(request, _without_weights(start, response))
        else:
            self._pass_on(response, start)

    def _pass_on(self, response: http.client.HTTPResponse, start: bytes = b"") -> None:
        """Send the server's answer to the client. The body ends where the connection does."""
        lines = [f"HTTP/1.1 {response.status} {response.reason}", "Connection: close"]
        lines += [f"{name}: {value}" for name, value in response.getheaders() if not _is_for_one_hop(name)]
        self._client.sendall("\r\n".join([*lines, "", ""]).encode("latin-1") + start)
        with self._client.makefile("wb") as client:
            shutil.copyfileobj(response, client, _BLOCK)

    def _answer_without_weights(self, request: HttpRequest, has_header: bool) -> None:
        """Only a safetensors file's header is asked for, which gives the shapes."""
        if not has_header:
            self._send_in_place_of_weights(request, weights.PLACEHOLDER)
            return
        prefix = weights.SAFETENSORS_PREFIX
        response = self._ask(request, Range=f"bytes=0-{prefix.size + 1}")
        if response.status >= 300:
            self._pass_on(response)
            return
        start = response.read(prefix.size + 2)
        if response.status == 206 and weights.is_safetensors(start):
            response = self._ask(request, Range=f"bytes={len(start)}-{prefix.size + prefix.unpack_from(start)[0] - 1}")
        self._send_in_place_of_weights(request, _without_weights(start, response))

    def _send_in_place_of_weights(self, request: HttpRequest, contents: bytes) -> None:
        path = self.server.names.first_asked(request.path)
        note_withheld(self.server.scratch, Handling.WEIGHTS, self._described(request, path))
        self._reply("200 OK", contents, "application/octet-stream")


def _without_weights(start: bytes, rest: BufferedIOBase) -> bytes:
    """A safetensors file up to the end of its header, or else the placeholder."""
    if not weights.is_safetensors(start):
        return weights.PLACEHOLDER
    end: int = weights.SAFETENSORS_PREFIX.size + weights.SAFETENSORS_PREFIX.unpack_from(start)[0]
    return (start + rest.read(max(end - len(start), 0)))[:end]


def _asks_for_header(request: HttpRequest) -> bool:
    """Whether the script itself wants only the start of a file, as `get_safetensors_metadata` does."""
    asked = _RANGE_FROM_THE_START.fullmatch(request.headers.get("Range", ""))
    return asked is not None and int(asked[1]) <= _BLOCK


def _is_for_one_hop(header: str) -> bool:
    return header.lower() in ("connection", "keep-alive", "transfer-encoding")


def _obstacle(host: str, port: int) -> int:
    """The error number with which a connection is sure to fail, or 0. This contacts no server."""
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return errno.EHOSTUNREACH
    is_closed = all(
        ipaddress.ip_address(address[0]).is_loopback and _is_free(family, address) for family, *_, address in found
    )
    return errno.ECONNREFUSED if is_closed else 0


def _is_free(family: socket.AddressFamily, address: Any) -> bool:
    try:
        with socket.socket(family) as probe:
            probe.bind(address)
    except OSError as error:
        return error.errno not in (errno.EADDRINUSE, errno.EACCES)
    return True
