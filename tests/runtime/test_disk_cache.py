"""A cache only saves time, so no state of its file may change an answer."""

import subprocess
import sys

import pytest

from metatensor.runtime.disk_cache import FOLDER_VARIABLE, DiskCache

CACHE = DiskCache("test", most_bytes=1000)
ENTRY = {b"key": b"123456"}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv(FOLDER_VARIABLE, str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_what_is_stored_comes_back():
    CACHE.store(ENTRY)
    assert CACHE.fetch([*ENTRY, b"other"]) == ENTRY


def test_a_borrower_reads_without_a_copy_and_what_it_adds_is_kept(tmp_path):
    CACHE.store(ENTRY)
    borrowed, added = DiskCache("test", 1000, tmp_path / "run"), {b"new": b"789"}
    with CACHE.lent_to(borrowed.folder):
        before = CACHE.file.read_bytes()
        borrowed.store(added)
        assert borrowed.fetch([*ENTRY, *added, b"other"]) == ENTRY | added
        assert CACHE.file.read_bytes() == before and ENTRY[b"key"] not in borrowed.file.read_bytes()
    assert CACHE.fetch([*ENTRY, *added]) == ENTRY | added


@pytest.mark.parametrize(
    "damage", [lambda data: b"text" * 500, lambda data: data[:5000], lambda data: data.replace(b"123456", b"654321")]
)
def test_a_damaged_file_is_a_miss_and_is_mended(damage):
    CACHE.store(ENTRY)
    CACHE.file.write_bytes(damage(CACHE.file.read_bytes()))
    assert CACHE.fetch(ENTRY) == {}
    CACHE.store(ENTRY)
    assert CACHE.fetch(ENTRY) == ENTRY


def test_a_folder_that_cannot_be_made_is_a_miss(folder):
    folder.write_text("a file of the user's")
    CACHE.store(ENTRY)
    assert CACHE.fetch(ENTRY) == {}
    assert folder.read_text() == "a file of the user's"


def test_the_entries_that_were_used_longest_ago_make_room():
    CACHE.store({b"first": bytes(400)})
    CACHE.store({b"second": bytes(400)})
    CACHE.fetch([b"first"])
    CACHE.store({b"third": bytes(400)})
    assert CACHE.fetch([b"first", b"second", b"third"]).keys() == {b"first", b"third"}


WRITER = """
import sys
from metatensor.runtime.disk_cache import DiskCache
cache, value = DiskCache("test", 10**7), sys.argv[1].encode() * 10**6
print(flush=True)
while True:
    cache.store({b"key": value})
"""


def test_a_reader_sees_whole_values_while_two_processes_write_and_after_they_are_killed():
    writers = [subprocess.Popen([sys.executable, "-c", WRITER, each], stdout=subprocess.PIPE) for each in "ab"]
    seen = []
    try:
        for each in writers:
            each.stdout.readline()
        while len(seen) < 5:
            seen += CACHE.fetch([b"key"]).values()
    finally:
        for each in writers:
            each.kill()
            each.communicate()
    assert {*seen, CACHE.fetch([b"key"])[b"key"]} <= {b"a" * 10**6, b"b" * 10**6}
