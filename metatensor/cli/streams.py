"""Standard output and error, which may be full, closed, or unable to show every character."""

from __future__ import annotations

import io
import os
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import TextIO

import click


def escape_what_cannot_be_encoded() -> None:
    """Make standard output escape what its encoding lacks, as in a size's name or a line of source."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def is_standard_output(path: str | None) -> bool:
    """Whether writing to this path writes to standard output, as with /dev/stdout."""
    if path is None or sys.stdout is None or path == os.devnull:
        return False
    try:
        return os.path.samestat(os.stat(path), os.fstat(sys.stdout.fileno()))
    except (OSError, ValueError):
        return False


def standard_output_among(paths: Iterable[str | None]) -> str | None:
    """Return the one of a command's files that is written to standard output, if any is."""
    return next(filter(is_standard_output, paths), None)


def abandon(stream: TextIO) -> None:
    """Send a stream that refused a write to nowhere, or Python would try again at exit, and complain."""
    with suppress(OSError, ValueError), open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


def tell(message: str) -> None:
    """Print to standard error. If that fails, there is nowhere left to say so."""
    try:
        click.echo(message, err=True)
    except OSError:
        abandon(sys.stderr)


@contextmanager
def plain_warnings() -> Iterator[None]:
    """Print warnings without the lines of our source that Python would add."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: tell(f"warning: {message}")
        yield
