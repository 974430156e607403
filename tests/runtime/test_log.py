"""Debug messages: who gets them, and that they name the cause of a restart or a guess."""

import logging
import os
import subprocess
import sys

import pytest
from click.testing import CliRunner

import metatensor as mt
from metatensor.cli import main

CHECK = "mt.check(lambda x: x * 2 if x.shape[0] > 8 else x, mt.spec('f32[n]'))"
OTHER_SIDE = "tracing the other side of `n"


def python(*arguments, level="", cwd=None):
    variables = {**os.environ, "METATENSOR_LOG": level}
    return subprocess.run([sys.executable, *arguments], env=variables, cwd=cwd, capture_output=True, text=True)


def test_nothing_is_printed_or_imported_without_the_variable():
    code = f"import sys, metatensor as mt; print('logging' in sys.modules); {CHECK}"
    ended = python("-c", code)
    assert (ended.returncode, ended.stdout, ended.stderr) == (0, "False\n", "")


def test_the_variable_prints_each_message_once_whatever_the_program_sets_up():
    own_setup = "logging.config.dictConfig({'version': 1}); logging.basicConfig()"
    ended = python("-c", f"import logging.config, metatensor as mt; {CHECK}; {own_setup}; {CHECK}", level="DEBUG")
    assert ended.stdout == ""
    assert ended.stderr.count(f"metatensor.analysis.paths.search: {OTHER_SIDE}") == 2
    assert ended.stderr.count(OTHER_SIDE) == 2


def test_a_programs_own_handler_learns_of_restarts_and_guesses(caplog):
    def scaled(x):
        return x * float(x.shape[0]) if x.sum() > 0 else x

    with caplog.at_level(logging.DEBUG, "metatensor"):
        assert mt.check(scaled, mt.spec("f32[n]")).ok
    assert any(text.startswith("guess: the branch on values at") and "test_log.py" in text for text in caplog.messages)
    assert any(text.startswith("restart:") and "scaled" in text for text in caplog.messages)
    assert not any(record.args or record.filename == "log.py" for record in caplog.records)


def test_a_bad_value_is_a_wrong_call(monkeypatch):
    monkeypatch.setenv("METATENSOR_LOG", "loud")
    with pytest.raises(mt.SpecError, match="METATENSOR_LOG must be `debug` or empty, not 'loud'"):
        mt.trace(abs, mt.empty(2))
    assert CliRunner().invoke(main, ["ops"]).exit_code == 2
    ended = python("-m", "metatensor", "ops", level="loud")
    assert (ended.returncode, ended.stderr) == (2, "error: METATENSOR_LOG must be `debug` or empty, not 'loud'\n")


def test_a_dry_runs_processes_print_too(tmp_path):
    (tmp_path / "train.py").write_text("import torch\ntorch.nn.Linear(1024, 1024)(torch.ones(1024))\n")
    ended = python("-m", "metatensor", "dry-run", "--device", "cpu", "train.py", level="debug", cwd=tmp_path)
    assert "starting the script with the guard" in ended.stderr
    assert "on 1048576 elements is fake" in ended.stderr
    assert "metatensor.dry_run" not in ended.stdout
