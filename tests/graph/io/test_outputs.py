"""No output replaces an input, other data or another format, and an interrupted write leaves nothing behind."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import dask.array as da
import numpy as np
import pytest
import zarr
from safetensors.numpy import save_file

import metatensor as mt
from metatensor.executors import zarr_stores

X = np.ones((20, 4), "float32")
TARGET = "net.py:f --input f32[batch,4]"
OVER = "run p.mtp --over batch"


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file() and path.suffix != ".pyc"}


@pytest.fixture
def program(cli):
    """Its folder has every kind of input, and links to them."""
    Path("net.py").write_text("def f(x):\n    return x * 2\n")
    Path("config.json").write_text("{}")
    np.save("x.npy", X)
    np.savez("w.npz", w=X)
    os.mkdir("shards")
    save_file({"w": X}, "shards/model.safetensors")
    zarr.create_group("data.zarr").create_array("x", data=X)
    zarr.create_array("x.zarr", data=X)
    made = mt.trace(lambda x: {"y": x * 2}, mt.spec("float32[batch, 4]"))
    made.save("p.mtp")
    for source, name in ("x.npy", "x.npy"), ("w.npz", "w.npz"), ("net.py", "net.mtp"), ("config.json", "page.html"):
        os.symlink(source, f"soft_{name}")
        os.link(source, f"hard_{name}")
    os.symlink("shards/model.safetensors", "shard.npz")
    return made


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        *[(f"run p.mtp --input x.npy -o {link}x.npy", "overwrite the input") for link in ("", "soft_", "hard_")],
        *[(f"run p.mtp --input x.npy --weights w.npz -o {link}w.npz", "overwrite the input") for link in ("", "hard_")],
        ("run p.mtp --input x.npy --weights shards -o shard.npz", "not an archive"),
        ("run p.mtp --input x.npy -o p.mtp", "not a .mtp file"),
        ("run p.mtp --input x.npy -o out.csv", "end the name with .npz"),
        (f"{OVER} --input data.zarr/x -o data.zarr", "would be lost"),
        (f"{OVER} --input x.npy -o data.zarr", "would be lost"),
        (f"{OVER} --input x.npy -o x.zarr", "would be lost"),
        (f"{OVER} --input x.zarr -o x.zarr/out.zarr", "overwrite the input"),
        ("trace p.mtp -o p.mtp", "overwrite the input"),
        *[(f"trace {TARGET} -o {name}", "end the name with .mtp") for name in ("net.py", "m.onnx", "config.json")],
        *[(f"trace {TARGET} -o {link}net.mtp", "not a saved program") for link in ("soft_", "hard_")],
        (f"memory {TARGET} --set batch=2 --html net.py", "end the name with .html"),
        (f"memory {TARGET} --set batch=2 --html soft_page.html", "not an HTML page"),
        (f"plan {TARGET} --set batch=2 --html hard_page.html", "not an HTML page"),
    ],
)
def test_a_command_refuses_an_output_that_would_lose_a_file(cli, program, line, reason):
    before = contents()
    result = cli(*line.split())
    assert result.exit_code == 2 and reason in result.stderr
    assert contents() == before


@pytest.mark.parametrize("name", ["", ".bin", "-3.1"])
def test_an_earlier_output_is_replaced(cli, program, name):
    for line in [f"trace {TARGET} -o model{name}", "run p.mtp --input x.npy -o out", f"{OVER} --input x.npy -o o.zarr"]:
        assert [cli(*line.split()).exit_code for _ in range(2)] == [0, 0]


@pytest.mark.parametrize(
    "add",
    [
        lambda: zarr.open_group("o.zarr").create_array("labels", data=X),
        lambda: zarr.open_group("o.zarr").attrs.update(note="mine"),
        lambda: Path("o.zarr/y/notes.txt").write_text("mine"),
    ],
)
def test_a_store_of_results_is_kept_if_it_is_an_input_or_has_gained_data(cli, program, add):
    assert cli(*f"{OVER} --input x.npy -o o.zarr".split()).exit_code == 0
    assert "overwrite the input" in cli(*f"{OVER} --input o.zarr/y -o o.zarr".split()).stderr
    add()
    before = contents()
    assert "would be lost" in cli(*f"{OVER} --input x.npy -o o.zarr".split()).stderr and contents() == before


def test_the_api_refuses_the_same(program):
    before = contents()
    for name in "m.onnx", "soft_net.mtp":
        with pytest.raises(mt.FormatError):
            program.save(name)
    for source in zarr.open_array("data.zarr/x"), da.from_zarr("data.zarr/x"):
        result = program.map(source)["y"]
        for place in ["data.zarr"], ["data.zarr", "x"], [zarr.open_array("data.zarr/x")]:
            with pytest.raises(mt.FormatError, match="overwrite the input"):
                result.to_zarr(*place, overwrite=True)
            with pytest.raises(mt.FormatError, match="overwrite the input"):
                da.to_zarr(result * 2, *place, overwrite=True)
    assert contents() == before
    result.to_zarr("data.zarr", "y")
    np.testing.assert_array_equal(da.from_zarr("data.zarr/y") + result, 4 * X)


def test_a_task_that_outlives_a_failed_run_leaves_no_folder(tmp_path):
    target = zarr_stores._Target(zarr.create_array(tmp_path / "gone", shape=[2], dtype="int8"), str(tmp_path / "gone"))
    os.rename(tmp_path / "gone", tmp_path / "discarded")
    with pytest.raises(mt.FormatError):
        target[:] = 1
    assert os.listdir(tmp_path) == ["discarded"]


INTERRUPTED = """
import signal, sys
from metatensor.graph.io.outputs import HTML_PAGE, replacing, replacing_folder
with replacing("out.html", HTML_PAGE) as file, replacing_folder("out", lambda path: None) as folder:
    file.write(b"new")
    open(folder + "/new", "w").close()
    signal.raise_signal(int(sys.argv[1]))
"""


@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP", "SIGINT"])
def test_a_signal_ends_the_process_and_leaves_the_earlier_output(tmp_path, name):
    (tmp_path / "out").mkdir()
    for earlier in "out.html", "out/old":
        (tmp_path / earlier).write_text("old")
    number = getattr(signal, name)
    done = subprocess.run(
        [sys.executable, "-c", INTERRUPTED, str(int(number))],
        cwd=tmp_path,
        capture_output=True,
        preexec_fn=lambda: signal.signal(number, signal.SIG_DFL),
    )
    assert done.returncode == -number
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["old", "out", "out.html"]
    assert (tmp_path / "out.html").read_text() == "old"
