"""Starting Python processes that work for this one."""

from __future__ import annotations

import importlib.util
import os
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO

_SET_PATH = "import sys; sys.path[:0] = [root for root in sys.argv[1:] if root not in sys.path]"


def python_command(program: str) -> list[str]:
    """Return the command that runs these statements with our own copies of this package and of PyTorch."""
    torch = importlib.util.find_spec("torch")
    assert torch is not None and torch.origin is not None
    roots = Path(__file__).parents[2], Path(torch.origin).parents[1]
    # In a dry run, a child's bytecode would be listed among the files that the script changes.
    flags = ["-P", "-B"] if sys.dont_write_bytecode else ["-P"]
    return [sys.executable, *flags, "-c", f"{_SET_PATH}; {program}", *map(str, roots)]


class WorkerProcess:
    """A process that runs the function `serve` of a module, reads requests from a pipe, and answers into another."""

    def __init__(
        self, module: str, environment: Mapping[str, str], messages: IO[bytes] | None = None, folder: str | None = None
    ) -> None:
        """What it prints goes to `messages`, or nowhere. It works in `folder`."""
        self._parent = os.getpid()
        self._process = subprocess.Popen(
            python_command(f"from {module} import serve; serve()"),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=messages or subprocess.DEVNULL,
            cwd=folder,
            env=environment,
            # Ctrl-C is for the parent, which then ends the worker.
            start_new_session=True,
        )

    @property
    def is_ours(self) -> bool:
        """Whether this process started it. After a fork, it is the parent's."""
        return self._parent == os.getpid()

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def send(self, request: bytes) -> IO[bytes]:
        """Send a request, and return the stream that its answer is read from."""
        assert self._process.stdin is not None and self._process.stdout is not None
        self._process.stdin.write(request)
        self._process.stdin.flush()
        return self._process.stdout

    def end(self) -> None:
        self._process.kill()
        with suppress(OSError), self._process:
            pass


def open_answers() -> IO[bytes]:
    """In a worker, return the pipe for its answers. What libraries print then goes to standard error."""
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    return answers
