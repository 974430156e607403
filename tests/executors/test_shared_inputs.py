"""Inputs that share memory, and mapped files that are replaced."""

import os
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import metatensor as mt
from metatensor.executors import mapped_files
from metatensor.torch import function

SPEC = mt.spec("float32[n, n]")
VIEWS = st.sampled_from(
    [
        lambda x: x[:9].reshape(3, 3),
        lambda x: x[:9].reshape(3, 3).T,
        lambda x: x[2:11].reshape(3, 3),
        lambda x: x.reshape(6, 6)[::2, ::2],
        lambda x: x.reshape(6, 6)[::2, 1::2],
        lambda x: x.reshape(6, 6)[2::-1, :3],
    ]
)


def writes_in_turn(a, b, c):
    a += 1
    first = b * 2
    b *= 3
    if (a + c).sum() > 150:
        a[0] = 0
    return first + a + c


@given(VIEWS, VIEWS, VIEWS)
def test_a_write_to_one_input_shows_in_the_others(first, second, third):
    program = mt.trace(writes_in_turn, SPEC, SPEC, SPEC)
    ours, numpys = np.arange(36, dtype="float32"), np.arange(36, dtype="float32")
    got = program.run(first(ours), second(ours), third(ours))
    np.testing.assert_array_equal(got, writes_in_turn(first(numpys), second(numpys), third(numpys)))
    np.testing.assert_array_equal(ours, numpys)


def bump(a, b):
    a += 1
    return b * 2


@pytest.mark.parametrize("executor", ["numpy", "torch"])
@pytest.mark.parametrize("side", [3, 600])
def test_tensors_share_memory_as_in_eager(executor, side):
    program = mt.trace(bump, SPEC, SPEC)
    for _ in range(2):
        ours, eagers = (torch.arange(side**2.0).view(side, side) for _ in range(2))
        np.testing.assert_array_equal(program.run(ours.T, ours, executor=executor), bump(eagers.T, eagers))
        np.testing.assert_array_equal(ours, eagers)


def test_two_mappings_of_one_file_share_memory(tmp_path):
    np.save(tmp_path / "x.npy", np.ones((3, 3), "float32"))
    a, b = (np.load(tmp_path / "x.npy", mmap_mode="r+") for _ in range(2))
    assert (mt.trace(bump, SPEC, SPEC).run(a.T, b) == 4).all()


def test_what_cannot_be_passed_on_is_refused():
    x = np.ones((3, 3), "float32", "F")
    with pytest.raises(mt.RunError, match="one call writes to"):
        mt.trace(function(lambda a, b: torch._foreach_add_([a, b], 1)), SPEC, SPEC).run(x, x)
    rows = mt.spec("float32[batch, 3]")
    with pytest.raises(mt.RunError, match="share memory"):
        mt.trace(bump, rows, rows).map(x, x)
    assert (x == 1).all()


@pytest.fixture
def mapped(tmp_path):
    """A mapped file of ones, and a function that puts zeros in its place."""
    np.save(tmp_path / "x.npy", np.ones((100, 4), "float32"))
    np.save(tmp_path / "new.npy", np.zeros((100, 4), "float32"))
    return np.load(tmp_path / "x.npy", mmap_mode="r"), lambda: os.replace(tmp_path / "new.npy", tmp_path / "x.npy")


def test_map_reads_the_file_that_was_mapped(mapped):
    array, replace = mapped
    program = mt.trace(lambda x: x * 2, mt.spec("float32[batch, 4]"))
    before = program.map(array)
    replace()
    assert (before.compute() == 2).all() and (program.map(array).compute() == 2).all()


def test_a_worker_refuses_a_file_that_was_replaced(mapped):
    array, replace = mapped
    sent = pickle.dumps(mapped_files.mapped_file(array))
    assert len(sent) < array.nbytes and pickle.loads(sent)[:2,].all()
    assert mapped_files._has_same_contents(array, array.filename)
    replace()
    assert not mapped_files._has_same_contents(array, array.filename)
    with pytest.raises(mt.RunError, match="replaced"):
        pickle.loads(sent)[:2,]


@pytest.mark.parametrize(
    ("call", "depends"),
    [
        (lambda x: x.reshape(-1)[1:].mul_(2).sum() + x, True),
        (lambda x: x.t().reshape(-1).mul_(2).sum() + x, True),
        (lambda x: x.contiguous().mul_(2).sum() + x, True),
        (lambda x: (x.flatten(), x.mul_(2))[0], True),
        (lambda x: x.as_strided([2], [1]), True),
        (lambda x: x.add_(x.reshape(-1).sum()), False),
        (lambda x: x.contiguous().reshape(-1) * 2, False),
    ],
)
def test_other_strides_are_refused_only_where_they_change_eagers_values(call, depends, tmp_path):
    mt.trace(function(call), mt.spec("float32[2, 3]")).save(tmp_path / "p.mtp")
    program, rows = mt.load(tmp_path / "p.mtp"), np.arange(6, dtype="float32").reshape(2, 3)
    by_rows, by_columns = (call(torch.from_numpy(rows.copy(order))) for order in "CF")
    assert torch.equal(by_rows, by_columns) != depends
    np.testing.assert_array_equal(program.run(rows.copy()), by_rows)
    if depends:
        with pytest.raises(mt.RunError, match="depends on the strides of x"):
            program.run(rows.copy("F"))
        program = mt.trace(function(call), torch.from_numpy(rows.copy("F")))
    np.testing.assert_array_equal(program.run(rows.copy("F")), by_columns)
