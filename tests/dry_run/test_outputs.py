"""Several cards, and the files that `dry-run` and `memory` write."""

import json
import pickle
from itertools import accumulate
from pathlib import Path

import pytest
from torch.cuda import _memory_viz

TRAIN = """
import torch
print("SEES", torch.cuda.get_device_name())
model = torch.nn.Linear(4096, 4096).cuda()
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(3):
    model(torch.zeros(64, 4096, device="cuda")).sum().backward()
    optimizer.step()
torch.cuda.empty_cache()
with torch.no_grad():
    model(torch.zeros(2**19 * (1 + (torch.cuda.get_device_capability() >= (9, 0))), 4096, device="cuda"))
"""


def test_cards_are_compared_and_the_script_sees_each(dry_run):
    found = dry_run(TRAIN, "--gpu", "t4,h100")
    t4, h100 = found["cards"]
    assert (found["status"], t4["status"], h100["status"], t4["gpu"]) == (1, 1, 0, "t4")
    assert h100["report"]["peak"] - t4["report"]["peak"] == 2**34
    header, first, second, *rest = dry_run(TRAIN, "--gpu", "l4,t4", as_json=False).stdout.splitlines()
    assert header.split() == ["card", "needs", "has", "share", "step", "answer"]
    assert (first[:2], first[-4:], second[:2], second[-12:], rest[1]) == ("l4", "fits", "t4", "does not fit", "on t4:")


def read_snapshot(path, peak_allocated, peak_reserved):
    """PyTorch's own readers take it, and its events add up to its segments and to the report's peaks."""
    snapshot = pickle.loads(Path(path).read_bytes())
    assert "total_reserved" in _memory_viz.segsum(snapshot)
    assert "MEM[" not in _memory_viz.trace(snapshot) or snapshot["segments"][0]["is_expandable"]
    assert _memory_viz.trace_plot(snapshot)

    def running(signs):
        return list(accumulate(signs.get(event["action"], 0) * event["size"] for event in snapshot["device_traces"][0]))

    live = running({"alloc": 1, "free_completed": -1})
    reserved = running({"segment_alloc": 1, "segment_map": 1, "segment_free": -1, "segment_unmap": -1})
    assert max(live) == pytest.approx(peak_allocated, rel=0.01)
    assert (max(reserved), reserved[-1]) == (peak_reserved, sum(part["total_size"] for part in snapshot["segments"]))
    assert live[-1] == sum(part["requested_size"] for part in snapshot["segments"]) > 0
    return snapshot


@pytest.mark.parametrize("options", [[], ["--expandable-segments"]])
def test_a_run_that_does_not_fit_has_its_page_and_snapshot(dry_run, options):
    found = dry_run(TRAIN, "--gpu", "t4", "--html", "run.html", "--snapshot", "run.pickle", *options)
    snapshot = read_snapshot("run.pickle", found["cuda"]["allocated"], found["cuda"]["reserved"])
    largest = max(
        (event for event in snapshot["device_traces"][0] if event["action"] == "alloc"), key=lambda event: event["size"]
    )
    assert (Path(largest["frames"][0]["filename"]).name, largest["frames"][0]["line"]) == ("train.py", 10)
    page = Path("run.html").read_text()
    assert "does not fit in" in page
    for phase in found["phases"]:
        assert f"<title>{phase['name']}</title></rect>" in page and f">{phase['name']}</td>" in page


def test_memory_writes_a_snapshot_and_replaces_only_its_like(cli):
    Path("net.py").write_text("from torch import nn\nnet = nn.Linear(2048, 2048)")
    call = "memory", "net.py:net", "--input", "float32[64, 2048]", "--train", "--no-cache", "--json", "--snapshot"
    for _ in range(2):
        found = json.loads(cli(*call, "net.pickle", "--gpu", "t4").stdout)
        read_snapshot("net.pickle", found["cuda"]["allocated"], found["cuda"]["reserved"])
    assert cli(*call, "cpu.pickle", "--device", "cpu", "--no-measure").exit_code == 2
    assert not Path("cpu.pickle").exists()


@pytest.mark.parametrize(
    "options",
    [
        ["--html", "train.py"],
        ["--html", "link.html"],
        ["--html", "input.html"],
        ["--snapshot", "data.pkl"],
        ["--html", "both", "--snapshot", "both"],
        ["--gpu", "t4,l4", "--html", "both"],
        ["--gpu", "t4,nothing"],
    ],
)
def test_no_output_replaces_an_input(dry_run, options):
    inputs = {"data.pkl": pickle.dumps({"rows": [1]}), "input.html": b"<!doctype html>"}
    for name, contents in inputs.items():
        Path(name).write_bytes(contents)
    Path("link.html").symlink_to("train.py")
    found = dry_run(TRAIN, *options, arguments=["--text=input.html"])
    assert (found["status"], found["printed"]) == (2, "")
    assert {name: Path(name).read_bytes() for name in inputs} == inputs
    assert Path("train.py").read_text() == TRAIN.lstrip() and not Path("both").exists()


def test_the_page_says_which_ranks_ran(dry_run):
    source = "import torch\ntorch.distributed.init_process_group('gloo')\ntorch.nn.Linear(4, 4)(torch.ones(4))"
    assert dry_run(source, "--device", "cpu", "--world-size", "4", "--html", "run.html")["status"] == 0
    assert "ranks 0, 1 and 3 of 4 were run" in Path("run.html").read_text()


def test_a_run_that_stops_at_its_steps_has_no_phase_after_training_and_says_what_it_did_not_see(dry_run):
    source = """
import torch
model = torch.nn.Linear(4, 4).cuda()
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(5):
    model(torch.zeros(8, 4, device="cuda")).sum().backward()
    optimizer.step()
"""
    cells = [{"cell_type": "code", "source": text} for text in ("!python other.py", source)]
    Path("train.ipynb").write_text(json.dumps({"cells": cells}))
    options = "--steps", "2", "--gpu", "t4,l4"
    shown = dry_run("", *options, command=["train.ipynb"], as_json=False).stdout
    assert "fits; not seen: a program that the notebook starts" in shown.splitlines()[1]
    assert "\n  training" in shown and "after training" not in shown
