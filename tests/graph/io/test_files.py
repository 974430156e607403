"""Saved programs: old samples, damage, and fuzzing."""

import copy
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import metatensor as mt
from metatensor.graph.io import container

SAMPLES = Path(__file__).parents[2] / "released" / "samples"
TABLE = np.arange(24, dtype="f4").reshape(8, 3)


def sample(x):
    """The function behind each file in samples/."""
    rows = x + mt.functional.embedding(mt.arange(x.shape[0]), mt.as_tensor(TABLE))
    rows[:, 0].mul_(x.shape[0] ** -0.5)
    return {"kept": rows[rows > 4], "total": rows.sum(0) if x.shape[0] > 2 else rows[0]}


def assert_is_the_sample(program):
    for count in 1, 5:
        rows = 1 + TABLE[:count]
        rows[:, 0] *= count**-0.5
        result = program.run(np.ones((count, 3), "f4"))
        np.testing.assert_allclose(result["kept"], rows[rows > 4], rtol=1e-6)
        np.testing.assert_allclose(result["total"], rows.sum(0), rtol=1e-6)
    assert [mt.check(program).holds(n=n) for n in (1, 8, 9)] == [True, True, False]
    assert mt.estimate_memory(program).at(n=8).peak == mt.estimate_memory(sample, mt.spec("f32[n, 3]")).at(n=8).peak


@pytest.fixture
def saved(tmp_path):
    mt.check(sample, mt.spec("f32[n, 3]")).all_paths().save(tmp_path / "sample.mtp")
    return tmp_path / "sample.mtp"


@pytest.mark.parametrize("version", range(1, container.VERSION + 1))
def test_a_sample_of_every_version_opens(version):
    assert_is_the_sample(mt.load(SAMPLES / f"version{version}.mtp"))


def test_a_loaded_program_can_be_saved_again(saved):
    mt.load(saved).save(saved)
    assert_is_the_sample(mt.load(saved))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "empty"),
        (lambda data: b"PK" + data, "not a saved metatensor program"),
        (lambda data: data[:20], "truncated"),
        (lambda data: data[:-1], "truncated"),
        (lambda data: data + b"\0", "damaged"),
        (lambda data: data[:-1] + b"\xff", "checksum"),
        (lambda data: data[:8] + b"\x09" + data[9:], "version 9.*upgrade"),
        (lambda data: data[:19] + b"\x01" + data[20:], "too large"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(saved, damage, message):
    saved.write_bytes(damage(saved.read_bytes()))
    with pytest.raises(mt.FormatError, match=message):
        mt.load(saved)


def test_a_layout_cannot_reach_outside_its_buffer(saved):
    document, data = container.read(saved)
    for offset in -1, 10**6:
        document["layouts"][0][2] = offset
        saved.write_bytes(b"".join(container.pack(document, [data])))
        with pytest.raises(mt.FormatError, match="outside its buffer"):
            mt.load(saved)


def test_a_failed_save_leaves_the_old_file(saved, monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    before = saved.read_bytes()
    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(mt.FormatError, match="No space left"):
        mt.trace(lambda x: x, mt.empty(2)).save(saved)
    assert saved.read_bytes() == before and list(saved.parent.iterdir()) == [saved]


def mutated(document, draw):
    document = place = copy.deepcopy(document)
    while True:
        key = draw.choice(list(place) if isinstance(place, dict) else range(len(place)))
        if not (place[key] and isinstance(place[key], list | dict)) or draw.random() < 0.15:
            place[key] = draw.choice(
                [None, -1, 0, 1, 3, 2**70, 1.5, "x", [], {}, [[]], {"term": 0}, {"layout": 0}, True]
            )
            return document
        place = place[key]


def fuzz(path, rounds):
    """Flipped bytes must be refused. Edits with a valid checksum must be refused, or load and run cleanly."""
    draw, original, (document, data), refused = (random.Random(0), Path(path).read_bytes(), container.read(path), 0)
    for _ in range(rounds):
        flipped = bytearray(original)
        flipped[draw.randrange(len(flipped))] ^= 1 << draw.randrange(8)
        Path(path).write_bytes(flipped)
        with pytest.raises(mt.FormatError):
            mt.load(path)
        Path(path).write_bytes(b"".join(container.pack(mutated(document, draw), [data])))
        try:
            program = mt.load(path)
            program.run(np.ones((5, 3), "f4"))
            mt.estimate_memory(program).at(n=5).by_kind  # noqa: B018
        except mt.MetaTensorError:
            refused += 1
    return refused


def test_fuzzing_the_loader_under_a_cap_on_memory_and_time(saved):
    code = (
        "import resource, sys; resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))\n"
        "from tests.graph.io.test_files import fuzz; print(fuzz(sys.argv[1], 1500))"
    )
    done = subprocess.run(
        [sys.executable, "-c", code, saved], capture_output=True, text=True, timeout=240, cwd=Path(__file__).parents[3]
    )
    assert done.returncode == 0, done.stderr[-3000:]
    assert int(done.stdout) > 750
