"""Tasks give the same results wherever they run, and a worker that fails costs only time."""

import multiprocessing
import os
import time
from functools import partial
from pathlib import Path

import pytest

import metatensor as mt
from metatensor.symbolic.limits import current_limits
from metatensor.workloads.plans.workers import run_all

pytestmark = pytest.mark.usefixtures("importable")


@pytest.fixture
def importable(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[3])


def wait_for(file):
    """Keeps the caller busy until a worker has taken the last task."""
    while not file.exists():
        time.sleep(0.01)
    return os.getpid()


def describe(file):
    file.touch()
    print("from a task")
    return os.getpid(), current_limits().paths


def crash_in_a_worker(file):
    file.touch()
    if multiprocessing.parent_process():
        os._exit(1)
    return "redone"


def fail(file):
    file.touch()
    raise mt.SpecError("wrong")


def test_a_worker_has_the_callers_limits_and_keeps_off_its_output(tmp_path, capfd):
    with mt.limits(paths=7):
        caller, (worker, paths) = run_all([partial(task, tmp_path / "taken") for task in (wait_for, describe)], 2)
    assert caller == os.getpid() != worker and paths == 7
    assert not capfd.readouterr().out and not multiprocessing.active_children()


def test_the_caller_does_what_a_crashed_worker_took(tmp_path):
    assert run_all([partial(task, tmp_path / "taken") for task in (wait_for, crash_in_a_worker)], 2)[1] == "redone"


def test_an_error_is_raised_in_the_caller(tmp_path):
    with pytest.raises(mt.SpecError, match="wrong"):
        run_all([partial(task, tmp_path / "taken") for task in (wait_for, fail)], 2)
    assert not multiprocessing.active_children()


def test_a_system_that_allows_no_more_processes_gets_the_results_too(monkeypatch):
    def refuse(process):
        raise BlockingIOError

    monkeypatch.setattr(multiprocessing.get_context("spawn").Process, "start", refuse)
    assert run_all([partial(abs, -1), partial(abs, -2)], 2) == [1, 2]
