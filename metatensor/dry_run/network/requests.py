"""What an HTTP request does, and the list of those that were not sent."""

from __future__ import annotations

import http.client
import re
from dataclasses import dataclass
from email.message import Message
from enum import Enum
from io import BufferedIOBase
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from ..scratch import Scratch

# The safe methods of RFC 9110, and WebDAV's listing.
_READING_METHODS = ("GET", "HEAD", "OPTIONS", "PROPFIND")
# The Hugging Face Hub describes a repository's files in answer to a POST, as their names may be many.
_READING_POST = re.compile(r"/api/(models|datasets|spaces)/([^/]+/){1,2}paths-info/[^/]+")
_REQUEST_LINE = re.compile(r"([A-Z]+) (\S+) HTTP/1\.[01]\r?\n")
_LONGEST_LINE = 1 << 16


class Handling(Enum):
    """What became of a request that was not sent."""

    ANSWERED = "answered locally"
    REFUSED = "refused"
    WEIGHTS = "weights, not downloaded"


class Withheld(NamedTuple):
    """A request that a real run would have sent."""

    handling: str
    request: str


def note_withheld(scratch: Scratch, handling: Handling, request: str) -> None:
    scratch.withheld.add([handling.value, request])


def withheld(scratch: Scratch) -> list[Withheld]:
    return [Withheld(*entry) for entry in scratch.withheld.entries()]


@dataclass(frozen=True)
class HttpRequest:
    """The head of a request. Its `target` is a path, or for a proxy a whole URL."""

    method: str
    target: str
    headers: Message

    @classmethod
    def read(cls, stream: BufferedIOBase) -> HttpRequest | None:
        """The next request, or None if the client does not speak HTTP/1."""
        line = _REQUEST_LINE.fullmatch(stream.readline(_LONGEST_LINE).decode("latin-1"))
        return line and cls(line[1], line[2], http.client.parse_headers(stream))

    @property
    def path(self) -> str:
        return unquote(urlsplit(self.target).path)

    @property
    def only_reads(self) -> bool:
        # After an upgrade, as to a WebSocket, anything could follow.
        if "Upgrade" in self.headers:
            return False
        if any(name.lower().endswith("method-override") for name in self.headers):
            return False
        return self.method in _READING_METHODS or (self.method == "POST" and bool(_READING_POST.fullmatch(self.path)))

    def head(self, **changed: str) -> bytes:
        """The head to send on, with the `changed` headers."""
        replaced = {name.lower() for name in changed}
        kept = [(name, value) for name, value in self.headers.items() if name.lower() not in replaced]
        lines = [f"{self.method} {self.target} HTTP/1.1", *map(": ".join, [*kept, *changed.items()]), "", ""]
        return "\r\n".join(lines).encode("latin-1")
