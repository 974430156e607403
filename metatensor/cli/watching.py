"""`--watch`: answering again whenever a file that the last answer read is saved.

Each answer comes from a fork, so nothing of the user's code stays behind, and a crash ends only the fork. The watching
process imports the libraries that a fork needed, so that the next one finds them loaded.
"""

from __future__ import annotations

import importlib
import importlib.util
import multiprocessing
import os
import sys
import time
import warnings
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import click

from ..runtime.collector import skip_young_collections
from ..runtime.disk_cache import file_stamp
from ..runtime.locations import Origin, is_own_file, origin_of, short_path
from ..workloads.kept_guesses import KeptGuesses, kept_guesses
from .streams import tell

_POLL_SECONDS = 0.01
# Libraries have thousands of files, and seldom change.
_POLLS_FOR_LIBRARIES = 100


def watch(answer: Callable[[], None], target: str | None) -> None:
    """Call `answer`, which prints and exits, in a fork, and again after each change. Only Ctrl-C ends it."""
    if not hasattr(os, "fork"):
        raise click.UsageError("--watch needs a system that can fork, such as Linux, macOS or WSL")
    # The target's file may not be there yet.
    folder = os.path.dirname((target or "").partition(":")[0])
    with suppress(KeyboardInterrupt):
        _Watcher(answer, os.path.join(os.path.abspath(folder), "")).run()


def _stamp(path: str) -> object:
    """What tells a change of a file. Of a folder, only its Python files count, and not an editor's own."""
    with suppress(OSError):
        if path.endswith(os.sep):
            return sorted(name for name in os.listdir(path) if name.endswith(".py") and not name.startswith("."))
    return file_stamp(path)


class _Watcher:
    """The process that forks, hears what each fork reads, and waits for one of those files to change."""

    def __init__(self, answer: Callable[[], None], folder: str) -> None:
        self._answer = answer
        self._own_files = {folder: _stamp(folder)}
        self._library_files: dict[str, object] = {}
        # What a fork writes is no edit.
        self._written: set[str] = set()
        self._libraries: list[str] = []
        self._environment = self._first_environment = dict(os.environ)
        self._polls = 0
        self._guesses: dict[Hashable, Any] = {}

    def run(self) -> NoReturn:
        while True:
            changed = self._answer_in_fork()
            while changed is None:
                time.sleep(_POLL_SECONDS)
                changed = self._changed_file()
            # An editor may empty a file before it writes it.
            while self._changed_file() is not None:
                time.sleep(_POLL_SECONDS)
            if sys.stdout.isatty():
                click.clear()
            is_folder = changed.endswith(os.sep)
            tell("== a Python file was added or removed" if is_folder else f"== {short_path(changed)} changed")
            if changed in self._library_files:
                self._restart()

    def _answer_in_fork(self) -> str | None:
        """Wait for an answer. If a file changes first, as after an endless loop, give up and return that file."""
        start, context = time.monotonic(), multiprocessing.get_context("fork")
        reader, writer = context.Pipe(duplex=False)
        fork = context.Process(target=_answer_and_report, args=(self._answer, KeptGuesses(self._guesses), writer))
        with reader, writer, warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            fork.start()
            try:
                while not self._hear(reader) and (fork.is_alive() or reader.poll()):
                    if (changed := self._changed_file()) is not None:
                        return changed
                    reader.poll(_POLL_SECONDS)
                seconds = time.monotonic() - start
                if (fork.exitcode or 0) < 0:
                    tell(f"error: the model's code ended the process with signal {-(fork.exitcode or 0)}")
            finally:
                fork.kill()
                fork.join()
        self._load_libraries()
        tell(f"\nanswered in {seconds:.2f} s; watching for changes, until Ctrl-C")
        return None

    def _hear(self, reader: Connection) -> bool:
        """Take in what the fork has reported. True if it is done."""
        while reader.poll():
            kind, *details = reader.recv()
            if kind == "done":
                self._libraries, self._environment, guesses = details
                self._guesses |= guesses
                return True
            path, stamp = details
            if kind == "written":
                self._written.add(path)
                self._own_files.pop(path, None)
            else:
                self._add(path, stamp)
        return False

    def _add(self, path: str, stamp: object) -> None:
        is_source = path.endswith(".py")
        if path in self._written:
            return
        if is_own_file(path):
            self._own_files.setdefault(path, stamp)
            if is_source:
                # A module that is missing may be added beside it.
                folder = os.path.join(os.path.dirname(path), "")
                self._own_files.setdefault(folder, _stamp(folder))
        elif is_source:
            self._library_files.setdefault(path, stamp)

    def _changed_file(self) -> str | None:
        self._polls += 1
        tables = [self._own_files] if self._polls % _POLLS_FOR_LIBRARIES else [self._library_files, self._own_files]
        for stamps in tables:
            changes = {path: now for path, stamp in stamps.items() if (now := _stamp(path)) != stamp}
            if changes:
                stamps.update(changes)
                return next(iter(changes))
        return None

    def _load_libraries(self) -> None:
        """Import what the fork did, under its environment: a file may set a variable that steers a library."""
        if _is_changed(os.environ, self._first_environment, self._environment):
            tell("== a variable that may steer a library changed")
            self._restart()
        missing = [name for name in self._libraries if name not in sys.modules]
        if missing:
            os.environ.update(self._environment)
        for name in missing:
            # Some exist only as a side effect of others. The next fork imports whatever is left.
            with suppress(Exception), warnings.catch_warnings(action="ignore"):
                importlib.import_module(name)
        # A fork's collector then leaves them alone.
        skip_young_collections()

    def _restart(self) -> NoReturn:
        """Start afresh, since a library cannot be unloaded."""
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], self._first_environment)


def _is_changed(loaded_under: Mapping[str, str], first: Mapping[str, str], latest: Mapping[str, str]) -> bool:
    """Whether the latest fork gave a new value to a variable that an earlier one had set."""
    return any(latest.get(name, value) != value for name, value in loaded_under.items() if first.get(name) != value)


def _answer_and_report(answer: Callable[[], None], guesses: KeptGuesses, watcher: Connection) -> None:
    """In a fork: print the answer, and tell the watcher of each file before it is read."""
    # Python tells a source from its bytecode by the size and the second of the save, which two quick edits can share.
    sys.dont_write_bytecode = True
    sys.addaudithook(partial(_report_file, watcher))
    kept_guesses.set(guesses)
    with suppress(SystemExit, KeyboardInterrupt):
        answer()
    libraries = [name for name in list(sys.modules) if origin_of(name) is not Origin.USER]
    sys.stdout.flush()
    sys.stderr.flush()
    watcher.send(("done", libraries, dict(os.environ), guesses.found))


def _report_file(watcher: Connection, event: str, arguments: tuple[Any, ...]) -> None:
    """An audit hook. It reports source files, and the other files in the working folder, such as settings."""
    if event == "os.rename":
        watcher.send(("written", os.path.abspath(os.fsdecode(arguments[1])), None))
    if event != "open" or isinstance(arguments[0], int):
        return
    path = os.path.abspath(os.fsdecode(arguments[0]))
    with suppress(ValueError):
        path = importlib.util.source_from_cache(path) if path.endswith(".pyc") else path
    if arguments[2] & (os.O_WRONLY | os.O_RDWR):
        watcher.send(("written", path, None))
    elif path.endswith(".py") or (path.startswith(os.path.join(os.getcwd(), "")) and not os.path.isdir(path)):
        watcher.send(("read", path, _stamp(path)))
