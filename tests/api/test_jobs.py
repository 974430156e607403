"""`Program.map` on a real cluster: two worker processes on loopback, in which PyTorch cannot be imported."""

import os
import signal
import sys
import time
import uuid

import dask
import numpy as np
import psutil
import pytest
import torch
import transformers as hf
import zarr
from distributed import Client, LocalCluster, wait
from safetensors.torch import save_file

import metatensor as mt

LIMIT = 320 << 20
# Each worker runs this first. It notes every opening of a checkpoint's header and every decoding of a program.
PRELOAD = """
import builtins, sys
sys.modules["torch"] = None
import metatensor.api.jobs as jobs
def noting(function):
    return lambda *arguments: (builtins.loads.append(function.__name__), function(*arguments))[1]
if not hasattr(builtins, "loads"):
    builtins.loads = []
    jobs.decode_paths, jobs.Checkpoint = noting(jobs.decode_paths), noting(jobs.Checkpoint)
"""


@pytest.fixture(scope="module")
def cluster():
    # Without a dashboard the scheduler still serves its health checks, by default on a fixed port.
    options = dict(host="127.0.0.1", dashboard_address=None, scheduler_kwargs={"dashboard_address": "127.0.0.1:0"})
    with LocalCluster(n_workers=2, threads_per_worker=1, memory_limit=LIMIT, preload=[PRELOAD], **options) as started:
        yield started


@pytest.fixture
def client(cluster):
    with Client(cluster) as connected:
        connected.wait_for_workers(2)
        yield connected


def executed(client):
    return client.run(lambda dask_worker: dask_worker.state.executed_count)


@torch.no_grad()
def test_workers_without_pytorch_embed_a_corpus_and_load_the_model_once(client, tmp_path):
    sizes = dict(hidden_size=16, intermediate_size=32, num_attention_heads=2, num_hidden_layers=2)
    model = hf.BertModel(hf.BertConfig(vocab_size=50, **sizes)).eval()
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    corpus = {"input_ids": torch.randint(50, (61, 9)), "attention_mask": torch.ones(61, 9, dtype=torch.long)}
    corpus["attention_mask"][40:, 5:] = 0
    expected = model(**corpus)
    program = mt.trace(model, **{name: mt.spec("int64[batch, seq]") for name in corpus})
    for weights, loads in (tmp_path / "model.safetensors", ["Checkpoint", "decode_paths"]), (None, ["decode_paths"]):
        result = program.map(**corpus, weights=weights, memory="16KiB")
        assert result.pooler_output.numblocks[0] > 10
        before = executed(client)
        client.run(lambda: __import__("builtins").loads.clear())
        np.testing.assert_allclose(result.pooler_output.compute(), expected.pooler_output, atol=1e-5)
        np.testing.assert_allclose(result.last_hidden_state.compute(), expected.last_hidden_state, atol=1e-5)
        assert all(count > before[worker] for worker, count in executed(client).items())
        # A worker may have loaded the model already, to settle the branch on the mask.
        for each in client.run(lambda: __import__("builtins").loads).values():
            assert sorted(each) in ([], loads)
    assert set(client.run(lambda: sys.modules["torch"] is None).values()) == {True}


def peak_of(pid):
    with open(f"/proc/{pid}/status") as status:
        return next(int(line.split()[1]) << 10 for line in status if line.startswith("VmHWM"))


@pytest.mark.skipif(sys.platform != "linux", reason="reads a process's peak from /proc")
def test_an_input_ten_times_a_workers_memory_goes_through(client, cli, cluster):
    width = 4096
    rows = 10 * LIMIT // (4 * width)
    # A sparse file, with a mark in every 1000th row.
    mapped = np.lib.format.open_memmap("x.npy", "w+", "float32", (rows, width))
    mapped[::1000, 7] = np.arange(0, rows, 1000)
    mapped.flush()
    mt.trace(lambda x: {"rows": x.amax(1) + 1, "total": x[:, 7].sum()}, mt.spec(f"float32[batch, {width}]")).save(
        "m.mtp"
    )
    pids = client.run(os.getpid)
    result = cli(
        "run", "m.mtp", "--over", "batch", "--input", "x.npy", "-o", "o.zarr", "--scheduler", cluster.scheduler_address
    )
    os.unlink("x.npy")
    assert result.exit_code == 0, result.stderr
    assert "100%" in result.stderr
    expected = np.where(np.arange(rows) % 1000, 0, np.arange(rows))
    np.testing.assert_array_equal(zarr.open_group("o.zarr")["rows"][:], expected + 1)
    assert zarr.open_group("o.zarr")["total"][()] == pytest.approx(expected.sum())
    assert client.run(os.getpid) == pids, "a worker was restarted"
    assert max(map(peak_of, pids.values())) < LIMIT


def test_a_failure_on_a_worker_is_reported_and_leaves_no_store(client, cli, cluster):
    mt.trace(lambda ids: mt.ones(4)[ids], mt.spec("int64[batch]")).save("m.mtp")
    np.save("x.npy", np.array([0, 1, 9, 2]))
    result = cli(
        "run", "m.mtp", "--over", "batch", "--input", "x.npy", "-o", "o.zarr", "--scheduler", cluster.scheduler_address
    )
    assert result.exit_code == 2 and "test_jobs.py" in result.stderr
    assert not os.path.exists("o.zarr")


def has_results(keys):
    return any(isinstance(key, tuple) and key[0].startswith("metatensor_") for key in keys)


def test_killing_a_worker_in_mid_run_changes_nothing(client, tmp_path):
    x = np.random.default_rng(0).standard_normal((400, 8), dtype="float32")
    gate = tmp_path / "open"

    def held_back(block):
        # Half of the blocks go through, in whichever order Dask takes them.
        while len(list(tmp_path.iterdir())) >= 20 and not gate.exists():
            time.sleep(0.05)
        (tmp_path / uuid.uuid4().hex).touch()
        return block

    program = mt.trace(lambda x: (x + mt.randn(*x.shape), x.exp().sum(0)), mt.spec("float32[batch, 8]"))
    options = dict(memory=1000, seed=3)
    expected = dask.compute(*program.map(x, **options), scheduler="sync")
    lazy = program.map(dask.array.from_array(x, (10, 8)).map_blocks(held_back, meta=x), **options)
    pids, futures, deadline = client.run(os.getpid), client.compute(list(lazy)), time.monotonic() + 120
    try:
        # The victim has results that nobody else has.
        while not (busy := [each for each, keys in client.has_what().items() if has_results(keys)]):
            assert time.monotonic() < deadline
            time.sleep(0.1)
        victim = psutil.Process(pids[busy[0]])
        assert victim in psutil.Process().children(recursive=True) and not any(each.done() for each in futures)
        victim.send_signal(signal.SIGKILL)
    finally:
        gate.touch()
    wait(futures, timeout=120)
    for got, wanted in zip(client.gather(futures), expected):
        np.testing.assert_array_equal(got, wanted)
    assert victim.pid not in client.run(os.getpid).values()
