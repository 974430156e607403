"""The recorder for real cards, on its path for the CPU, and the comparison with what it writes."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.cuda import __main__ as comparison
from benchmarks.cuda import record


def test_the_file_alone_records_the_cpu_and_our_peak_agrees(tmp_path, capsys):
    copy, file = shutil.copy(record.__file__, tmp_path), tmp_path / "cpu.json"
    assert "metatensor" not in Path(copy).read_text().partition("\nimport argparse")[2]
    subprocess.run([sys.executable, "-I", copy, file, "--device", "cpu", "--steps", "mlp-fused-adamw"], check=True)
    real = json.loads(file.read_text())["steps"]["mlp-fused-adamw"]
    assert comparison.estimate("mlp-fused-adamw", "cpu")["allocated"] == pytest.approx(real["allocated"], rel=0.01)
    assert comparison.main([str(file)]) == 0 and "allocated: median error 0." in capsys.readouterr().out


@pytest.mark.parametrize("name", [name for name, step in record.STEPS.items() if isinstance(step, record.Call)])
def test_the_cpu_refuses_what_we_say_it_does(name):
    assert record.measure(name, "cpu").keys() == comparison.estimate(name, "cpu").keys()


def test_a_cards_file_is_compared_in_each_figure_and_refusal(tmp_path, capsys):
    made_up = {"allocated": 1 << 30, "reserved": 1 << 30, "total": 2 << 30, "seconds": 0.01}
    steps = {"mlp": made_up, "integer-product": {}, "half-fft": {"refused": "no"}, "compiled-mlp": {"failed": "no cc"}}
    file = tmp_path / "card.json"
    file.write_text(json.dumps(record.machine("cpu") | {"device": "cuda", "card": "Tesla T4", "steps": steps}))
    assert comparison.main([str(file)]) == 1
    printed = capsys.readouterr().out
    assert all(f"{figure}: median error" in printed for figure in made_up)
    assert "WRONG, refused only here" in printed and "left out, there: no cc" in printed and "2 of 3 steps" in printed


@pytest.mark.parametrize("command", [record.main, comparison.main])
def test_another_file_is_refused_and_kept(command, tmp_path):
    (file := tmp_path / "notes.json").write_text("[]")
    with pytest.raises(SystemExit, match="2"):
        command([str(file), *["--device", "cpu"] * (command is record.main)])
    assert file.read_text() == "[]"
