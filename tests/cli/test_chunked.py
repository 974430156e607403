"""`metatensor run --over` on local threads, and what `check` says of the rows."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import zarr

import metatensor as mt

X = np.random.default_rng(0).standard_normal((50, 4), dtype="float32")
IDS = np.arange(50) % 4
RUN = "run", "model.mtp", "--over", "batch", "--memory", "256"


def save(function, spec="float32[batch, 4]"):
    mt.trace(function, mt.spec(spec)).save("model.mtp")


@pytest.mark.parametrize("name", ["x.npy", "x.zarr"])
def test_results_stream_into_a_store_that_replaces_the_earlier_one(cli, name):
    np.save("x.npy", X)
    zarr.create_array("x.zarr", data=X, chunks=(9, 3))
    save(lambda x: {"rows": (x * 2).T.reshape(-1), "total": x.sum(), "narrow": x.to("bfloat16")})
    result = cli(*RUN, "--input", name, "-o", "out.zarr", "--json")
    assert json.loads(result.stdout)["outputs"]["rows"] == "float32[200]" and "100%" in result.stderr
    group = zarr.open_group("out.zarr")
    np.testing.assert_array_equal(group["rows"][:], 2 * X.T.reshape(-1))
    np.testing.assert_allclose(group["narrow"][:], X, rtol=2**-8)
    assert group["total"][()] == pytest.approx(X.sum(), abs=1e-4)
    save(lambda x: -x)
    assert cli(*RUN, "--input", name, "-o", "out.zarr/").exit_code == 0
    np.testing.assert_array_equal(zarr.open_array("out.zarr")[:], -X)
    assert sorted(os.listdir()) == ["model.mtp", "out.zarr", "x.npy", "x.zarr"]


def test_a_failed_run_leaves_nothing_and_spares_the_earlier_output(cli):
    save(lambda ids: mt.ones(4, 3)[ids] * ids[:, None], "int64[batch]")
    np.save("good.npy", IDS)
    np.save("bad.npy", np.where(np.arange(50) == 30, 9, IDS))
    failed = cli(*RUN, "--input", "bad.npy", "-o", "out.zarr")
    assert failed.exit_code == 2 and "test_chunked.py" in failed.stderr
    assert sorted(os.listdir()) == ["bad.npy", "good.npy", "model.mtp"]
    assert cli(*RUN, "--input", "good.npy", "-o", "out.zarr").exit_code == 0
    assert cli(*RUN, "--input", "bad.npy", "-o", "out.zarr").exit_code == 2
    np.testing.assert_array_equal(zarr.open_array("out.zarr")[:, 0], IDS)
    assert sorted(os.listdir()) == ["bad.npy", "good.npy", "model.mtp", "out.zarr"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--over batch --input x.npy", "name one, as in -o out.zarr"),
        ("--over batch --input x.npy -o out.npz", "name one, as in -o out.zarr"),
        ("--over batch --input x.npy -o mine.zarr", "mine.zarr: it exists, and is no Zarr store"),
        ("--over batch --input x.npy -o missing/out.zarr", "cannot write missing/out.zarr"),
        ("--over batch --input mine.zarr -o out.zarr", "cannot read mine.zarr as a Zarr array"),
        ("--over batch --input none.npy -o out.zarr", "cannot read none.npy"),
        ("--over rows --input x.npy -o out.zarr", "no size named 'rows'"),
        ("--over batch --input x.npy -o out.zarr --memory 8", "one row takes"),
        ("--over batch --input x.npy -o out.zarr --executor torch", "numpy executor only"),
        ("--input x.npy --memory 1GiB", "go with --over"),
        ("--input x.npy -o mine.zarr", "needs --over"),
    ],
)
def test_a_wrong_call_names_its_cause_and_loses_nothing(cli, arguments, message):
    save(lambda x: -x)
    np.save("x.npy", X)
    os.mkdir("mine.zarr")
    Path("mine.zarr/notes.txt").write_text("keep")
    result = cli("run", "model.mtp", *arguments.split())
    assert result.exit_code == 2 and message in result.stderr
    assert sorted(os.listdir()) == ["mine.zarr", "model.mtp", "x.npy"] and os.listdir("mine.zarr") == ["notes.txt"]


LEAKY = """\
def pooled(x):
    return x.mean(1)

def leaky(x):
    batch, seq, width = x.shape
    return x.reshape(seq, batch, width).cumsum(0)

def branching(x):
    return x * 2 if x.max() > 1 else x

def on_one_path(x):
    return x.flip(0) if x.shape[1] > 100 else x

def unknown(x):
    return x[x > 0]
"""


@pytest.mark.parametrize(
    ("name", "lines", "independent"),
    [
        ("pooled", "over batch\nrows are independent over seq, and reduced in output\n", ["batch", "seq"]),
        ("leaky", "rows mix over batch, seq: view cuts across the rows, so that elements of one land in another", []),
        ("branching", "over batch, seq; all of them decide the branch at nets.py:9\n", ["batch", "seq"]),
        ("on_one_path", "rows mix over batch: flip works across the rows, at nets.py:12\n", ["seq"]),
        ("unknown", "not proved independent over batch, seq: index gives a size that the rows' values decide", []),
    ],
)
def test_check_says_which_sizes_are_independent(cli, name, lines, independent):
    Path("nets.py").write_text(LEAKY)
    arguments = "check", f"nets.py:{name}", "--input", "float32[batch, seq, 4]", "--frontend", "torch"
    result = cli(*arguments, "--verbose")
    assert result.exit_code == 0 and lines in result.stdout
    brief = cli(*arguments).stdout
    assert ("rows " in brief) == ("rows mix over batch:" in brief) == ("mix over batch" in lines)
    data = json.loads(cli(*arguments, "--json").stdout)
    assert data["independent"] == independent
    if name == "leaky":
        found = data["independence"]["batch"]
        assert (found["verdict"], found["operator"], found["line"]) == ("mixed", "view", 6)


def test_the_report_claims_nothing_for_sizes_that_were_not_covered():
    report = mt.check(lambda x: sum(x * step for step in range(x.shape[1]) if step % 7), mt.spec("float32[batch, seq]"))
    assert (report.verdict, report.independent, report.independence["batch"].verdict) == ("undecided", [], "undecided")
