"""What the rest of a dry run asks of the script's files, whoever keeps the private copy."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol


class FileChange(NamedTuple):
    """What a real run would have done to a file: `create`, `overwrite` or `delete`."""

    action: str
    path: str


class Files(Protocol):
    """The script's view of the files."""

    def install(self) -> None:
        """Make this process see it."""

    def start_afresh(self) -> None:
        """Forget all changes, for another run in a fork."""

    def changes(self) -> list[FileChange]:
        """What differs from the real files by now."""

    def really(self) -> AbstractContextManager[object]:
        """A block in which this thread's file functions are Python's own."""

    def located(self, path: Any, writes: bool = False, keeps_contents: bool = True) -> Any:
        """The path to give compiled code in place of the script's. Anything but a path is returned as it is."""

    def seen_as(self, path: str) -> str:
        """The script's name for a path that the system was given."""

    def is_untouched(self, path: str) -> bool:
        """Whether the script sees the real file there, which a write would first have to copy."""
