"""Dry runs for tests. Importing PyTorch is most of their time, so each is forked from a process that has it."""

import ctypes
import json
import multiprocessing
import os
import struct
import sys
import tempfile
import textwrap
from pathlib import Path

import pytest

from benchmarks.dry_run import MOST_SECONDS, environments_of_ranks, profile_script
from metatensor.dry_run import guards
from metatensor.dry_run.process import launch, supervisor
from metatensor.dry_run.process.environment import environment_for

IMPORTED_ONCE = ["torch._dynamo", "metatensor.cli", "metatensor.dry_run.run", "metatensor.report.scripts"]


def without_the_right_to_mount():
    """As any user but root, who has to enter a user namespace first."""
    libc, header, sets = ctypes.CDLL(None), struct.pack("Ii", 0x20080522, 0), (ctypes.c_uint32 * 6)()
    assert libc.capget(header, sets) == 0
    sets[0] &= ~(1 << 21)
    assert libc.capset(header, sets) == 0


def refuse(*_):
    raise OSError("switched off")


def become(system):
    """Make this process see a system that has only some of the guards, hollow ones, or no patience."""
    if system == "user namespaces":
        without_the_right_to_mount()
    if system in ("Landlock", "bare", "hollow files", "hollow filter"):
        guards.PrivateMounts = refuse
    if system == "bare":
        guards.landlock.allow_writes_only_in = refuse
    if system == "hollow files":
        guards.landlock.allow_writes_only_in = lambda folder: guards.landlock.call("prctl", 38, 1, 0, 0, 0)
    if system == "hollow filter":
        guards.seccomp.filter_system_calls = lambda: None
    if system == "impatient":
        supervisor._SECONDS_OF_GRACE = 0.2


@pytest.fixture
def system():
    """Which guards the machine seems to have. Tests parametrize it."""
    return "as it is"


def start_anew(folder, environment):
    os.chdir(folder)
    os.environ.update(environment)
    # A new process would have none of these from its parent.
    tempfile.tempdir = None
    multiprocessing.current_process()._config.pop("tempdir", None)
    multiprocessing.set_start_method("fork", force=True)


def be_the_supervisor(scratch, environment, folder, system):
    become(system)
    os.setsid()
    start_anew(folder, environment)
    # The command starts its supervisor with -B.
    sys.dont_write_bytecode = True
    with open(scratch.root / "printed", "w") as printed:
        os.dup2(printed.fileno(), 1)
        os.dup2(printed.fileno(), 2)
    supervisor.main(scratch, os.pipe()[0])


@pytest.fixture
def context():
    forking = multiprocessing.get_context("forkserver")
    forking.set_forkserver_preload([*IMPORTED_ONCE, __name__])
    return forking


def be_a_real_rank(folder, environment, output, arguments):
    start_anew(folder, environment)
    profile_script(output, "train.py", *arguments)


@pytest.fixture
def real_peak(context, tmp_path):
    """Really runs the `train.py` that `dry_run` has written, and gives the peak of its fullest rank."""

    def run(*arguments, world_size=None):
        environments = environments_of_ranks(world_size)
        outputs = [tmp_path / f"peak{rank}" for rank in range(len(environments))]
        ranks = [
            context.Process(target=be_a_real_rank, args=(tmp_path, environment, output, arguments))
            for environment, output in zip(environments, outputs)
        ]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join(MOST_SECONDS)
            rank.kill()
        assert [rank.exitcode for rank in ranks] == [0] * len(ranks)
        return max(int(output.read_text()) for output in outputs)

    return run


@pytest.fixture
def dry_run(cli, monkeypatch, system, context):
    """Writes `train.py` and runs it. Gives the JSON with `status` and `printed`, or with `as_json=False` the result."""
    printed = []

    def run_supervisor(request, scratch):
        process = context.Process(
            target=be_the_supervisor, args=(scratch, environment_for(request, scratch), Path.cwd(), system)
        )
        process.start()
        process.join()
        printed.append((scratch.root / "printed").read_text())
        return process.exitcode

    def run(source, *options, arguments=(), as_json=True, command=("train.py",)):
        Path("train.py").write_text(textwrap.dedent(source).lstrip("\n"))
        result = cli("dry-run", *options, *["--json"] * as_json, *command, *arguments)
        if not as_json:
            return result
        return json.loads(result.stdout) | {"status": result.exit_code, "printed": "".join(printed[-1:])}

    monkeypatch.setattr(launch, "_run_supervisor", run_supervisor)
    return run
