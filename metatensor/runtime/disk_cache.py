"""Bytes kept in the user's cache folder. SQLite's transactions make that safe for several processes, and in a crash.

A cache only saves time, so whatever goes wrong with it counts as a miss.
"""

from __future__ import annotations

import hashlib
import os
import sqlite3
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import platformdirs

FOLDER_VARIABLE = "METATENSOR_CACHE_DIR"
# The times have a table of their own, since SQLite rewrites a whole row to change one column.
_SCHEMA = """
    PRAGMA auto_vacuum = FULL;
    CREATE TABLE IF NOT EXISTS entries (key BLOB PRIMARY KEY, checksum BLOB, value BLOB);
    CREATE TABLE IF NOT EXISTS uses (key BLOB PRIMARY KEY, size INTEGER, used REAL);
"""
_SURPLUS = "SELECT key FROM (SELECT key, sum(size) OVER (ORDER BY used DESC, key) AS total FROM uses) WHERE total > ?"
_LOCK_SECONDS = 5
# A dry run replaces it for the script's databases.
_connect = sqlite3.connect


def digest(text: str | bytes) -> bytes:
    """Return a hash to serve as a key or a checksum."""
    return hashlib.sha256(text.encode(errors="surrogateescape") if isinstance(text, str) else text).digest()


@dataclass(frozen=True)
class DiskCache:
    """One file of the cache folder. Beyond `most_bytes` of values, those that were used longest ago make room."""

    name: str
    most_bytes: int
    # Another folder than the user's.
    folder: Path | None = None

    @property
    def file(self) -> Path:
        folder = (
            self.folder or os.environ.get(FOLDER_VARIABLE) or platformdirs.user_cache_dir("metatensor", appauthor=False)
        )
        return Path(folder).expanduser() / f"{self.name}.sqlite"

    def fetch(self, keys: Iterable[bytes]) -> dict[bytes, bytes]:
        """Return those of the entries that are there, and whole."""
        keys, found = list(keys), {}
        with suppress(OSError, sqlite3.Error), self._transaction() as database:
            found = _select(database, keys)
            database.executemany("UPDATE uses SET used = ? WHERE key = ?", [(time.time(), key) for key in found])
        if len(found) < len(keys):
            with suppress(OSError, sqlite3.Error):
                # Only a cache that is lent has this link.
                address = f"{Path(os.readlink(self._link_to_lender)).as_uri()}?mode=ro"
                with closing(_connect(address, timeout=_LOCK_SECONDS, uri=True)) as database:
                    found = _select(database, keys) | found
        return found

    def store(self, values: Mapping[bytes, bytes]) -> None:
        with suppress(OSError, sqlite3.Error), self._transaction() as database:
            for key, value in values.items():
                database.execute("INSERT OR REPLACE INTO entries VALUES (?, ?, ?)", [key, digest(key + value), value])
                database.execute("INSERT OR REPLACE INTO uses VALUES (?, ?, ?)", [key, len(value), time.time()])
            surplus = database.execute(_SURPLUS, [self.most_bytes]).fetchall()
            database.executemany("DELETE FROM entries WHERE key = ?", surplus)
            database.executemany("DELETE FROM uses WHERE key = ?", surplus)

    @contextmanager
    def lent_to(self, folder: Path) -> Iterator[None]:
        """A block in which a process that may write only in `folder` can read this cache. What it adds is kept."""
        private = replace(self, folder=folder)
        with suppress(OSError):
            folder.mkdir(exist_ok=True)
            private._link_to_lender.symlink_to(self.file.absolute())
        yield
        if added := private._keys():
            self.store(private.fetch(added))

    @property
    def _link_to_lender(self) -> Path:
        return self.file.with_suffix(".lender")

    def _keys(self) -> set[bytes]:
        if self.file.is_file() and not self.file.is_symlink():
            with suppress(OSError, sqlite3.Error), self._transaction() as database:
                return {key for (key,) in database.execute("SELECT key FROM uses") if isinstance(key, bytes)}
        return set()

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        file = self.file
        file.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        try:
            with closing(_connect(file, timeout=_LOCK_SECONDS)) as database, database:
                database.executescript(_SCHEMA)
                yield database
        except sqlite3.DatabaseError as error:
            # A file that is locked or cannot be written raises a subclass. This one is damaged, so it starts anew.
            if type(error) is sqlite3.DatabaseError:
                file.unlink(missing_ok=True)
            raise


def _select(database: sqlite3.Connection, keys: Iterable[bytes]) -> dict[bytes, bytes]:
    found = {}
    for key in keys:
        row = database.execute("SELECT value, checksum FROM entries WHERE key = ?", [key]).fetchone()
        # SQLite notices damage to its own structure, but not to a value.
        if row is not None and isinstance(row[0], bytes) and digest(key + row[0]) == row[1]:
            found[key] = row[0]
    return found


def file_stamp(file: str) -> list[int] | None:
    """What changes when a file does. None if there is no such file."""
    try:
        status = os.stat(file)
    except OSError:
        return None
    # The inode tells where a link leads, since a copy may keep both the time and the size.
    return [status.st_mtime_ns, status.st_size, status.st_ino]
