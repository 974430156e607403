"""The benchmark of published compiled runs. Scheduling them takes minutes, so none is estimated here."""

import json

import pytest

from benchmarks.compiled_runs import __main__ as command
from benchmarks.compiled_runs.dry_runs import DRY_RUNS, script_of
from benchmarks.compiled_runs.runs import load_runs
from benchmarks.published.estimates import COUNTERS
from metatensor.hardware.cards import find_card

RUNS = load_runs()


def test_each_run_has_a_name_of_its_own_and_fits_its_card():
    assert len({run.name for run in RUNS}) == len(RUNS) >= 30
    for run in RUNS:
        assert (run.function is None) == (run.needs in DRY_RUNS) and run.counter in COUNTERS
        assert (run.nbytes or 0) < find_card(run.card_name).usable_bytes


def test_a_script_is_cut_from_its_log():
    rule = "=" * 100
    for start in "", f"{rule}\n":
        assert script_of(f"{start}print('=' * 100)\n{rule}\nstep:1\n") == "print('=' * 100)\n"


@pytest.mark.parametrize(("peak", "time", "status"), [(1.04, 0.9, 0), (0.94, 1, 1), (1, 1.2, 1), (None, None, 1)])
def test_saved_rows_are_judged_by_both_aims(tmp_path, peak, time, status):
    run, rows = RUNS[-1], tmp_path / "rows.jsonl"
    rows.write_text(json.dumps([run.name, peak and peak * run.nbytes, time and time * run.seconds, ""]))
    assert command.main(["--rows", str(rows), run.name]) == status
