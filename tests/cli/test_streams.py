"""Writing to pipes and devices, and a standard output that is full, closed or narrow."""

import io
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import metatensor as mt
from metatensor.cli.outcomes import progress_line

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it needs /dev/full and FIFOs")
TARGET = "net.py:double", "--input", "f32[n]"


@pytest.fixture(autouse=True)
def files(cli):
    Path("net.py").write_text("def double(x): return x * 2\n")


def command(*arguments, stdout=subprocess.PIPE, before=None, **variables):
    return subprocess.run(
        [sys.executable, "-m", "metatensor", *arguments],
        stdout=stdout,
        stderr=subprocess.PIPE,
        preexec_fn=before,
        env=os.environ | variables,
    )


@pytest.mark.parametrize(
    ("arguments", "start"),
    [(["trace", *TARGET, "-o"], b"\x89MTP"), (["memory", *TARGET, "--set", "n=2", "--html"], b"<!")],
)
def test_a_fifo_is_written_to_and_stays(cli, arguments, start):
    os.mkfifo("pipe")
    reader = os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)
    assert cli(*arguments, "pipe").exit_code == 0
    assert os.read(reader, len(start)) == start
    assert Path("pipe").is_fifo()
    os.close(reader)


def test_a_file_on_standard_output_is_not_mixed_with_the_summary():
    with open("copy.mtp", "wb") as file:
        command("trace", *TARGET, "-o", "/dev/stdout", stdout=file)
    assert mt.load("copy.mtp").name == "double"
    np.save("x.npy", np.ones(2, "f4"))
    done = command("run", "copy.mtp", "--input", "x.npy", "-o", "/dev/stdout")
    assert np.load(io.BytesIO(done.stdout))["output"].tolist() == [2, 2]
    assert b"float32[2]" in done.stderr


@pytest.mark.parametrize("arguments", [["check", *TARGET], ["--help"]])
def test_a_full_standard_output_is_an_error(arguments):
    with open("/dev/full", "w") as full:
        done = command(*arguments, stdout=full)
    assert (done.returncode, done.stderr) == (2, b"error: cannot write the output: No space left on device\n")


def test_the_status_is_the_verdict_when_nobody_reads():
    reader, writer = os.pipe()
    os.close(reader)
    unread = command("check", *TARGET, stdout=writer)
    os.close(writer)
    closed = command("check", *TARGET, before=lambda: os.closerange(1, 3))
    assert (unread.returncode, unread.stderr, closed.returncode) == (0, b"", 0)


def test_characters_that_the_encoding_lacks_are_escaped():
    done = command("check", "net.py:double", "--input", "f32[批]", PYTHONIOENCODING="cp1252")
    assert (done.returncode, rb"float32[\u6279]" in done.stdout) == (0, True)


def test_text_on_a_terminal_is_not_markup(monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setenv("TERM", "xterm")
    with progress_line() as say:
        say("looking for the largest [/n]")
        print("loading [/data] [bold] :smile:", end="", flush=True)
    assert "loading [/data] [bold] :smile:" in terminal.getvalue() and "largest [/n]" in terminal.getvalue()
