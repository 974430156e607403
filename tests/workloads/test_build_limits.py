"""Building a model stops at the limits, and absurd counts are refused before it starts."""

import json
import signal
import threading
from pathlib import Path

import pytest
import torch

INPUT = "--input", "float32[2, 4]"
ENDLESS = {
    "loop": "while True:\n    pass",
    "sleep": "import time\ntime.sleep(1000)",
    "caught": "while True:\n    try:\n        sum(range(100))\n    except Exception:\n        pass",
    "layers": "from torch import nn\ndef net():\n    return nn.Sequential(*[nn.Linear(4, 4) for _ in range(10**9)])",
}


@pytest.mark.parametrize("name", ENDLESS)
def test_a_file_that_never_finishes_building_is_undecided(cli, name):
    Path(f"endless_{name}.py").write_text(ENDLESS[name])
    before = threading.active_count(), signal.getsignal(signal.SIGURG)
    result = cli("check", f"endless_{name}.py:net", *INPUT, "--limit", "seconds=1")
    assert (result.exit_code, "building the model took more than 1 seconds" in result.stderr) == (3, True)
    assert (threading.active_count(), signal.getsignal(signal.SIGURG)) == before
    assert type(torch.zeros(1)) is torch.Tensor


def test_importing_a_library_does_not_count(cli, monkeypatch):
    Path("site-packages/slow-1.dist-info").mkdir(parents=True)
    Path("site-packages/slow-1.dist-info/RECORD").write_text("slow_library.py,,")
    Path("site-packages/slow_library.py").write_text("import time\ntime.sleep(1.5)")
    monkeypatch.syspath_prepend(Path("site-packages").resolve())
    Path("patient.py").write_text("import slow_library\ndef net(x):\n    return x")
    assert cli("memory", "patient.py:net", *INPUT, "--limit", "seconds=1").exit_code == 0


def test_building_stops_before_memory_is_gone(cli):
    Path("hoard.py").write_text("kept = []\nwhile True:\n    kept.append([sum(range(100))])")
    result = cli("memory", "hoard.py:net", *INPUT, "--limit", "objects=100000")
    assert (result.exit_code, "--limit objects=" in result.stderr) == (3, True)


@pytest.mark.parametrize(
    ("settings", "words", "limit"),
    [
        ({"num_hidden_layers": 32_000_000}, "", "layers"),
        ({"model_type": "llava", "text_config": {"num_hidden_layers": 10**9}}, "", "layers"),
        ({}, "--config num_hidden_layers=32000000", "layers"),
        ({"num_labels": 10**9}, "", "labels"),
        ({}, "--config num_labels=1000000000", "labels"),
        ({}, "--train --world-size 1000000000", "ranks"),
        ({}, "--tensor-parallel 1000000000", "ranks"),
    ],
)
def test_absurd_counts_are_refused(cli, settings, words, limit):
    Path("config.json").write_text(json.dumps({"model_type": "llama", "num_hidden_layers": 1} | settings))
    result = cli("memory", "hf:.", *words.split())
    assert (result.exit_code, f"--limit {limit}=" in result.stderr) == (3, True)
