"""`--watch`, in a process of its own, on a model that needs no PyTorch."""

import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from tests.test_docs import ROOT

NET = """import json, pathlib, library, parts
def net(x):
    pathlib.Path("log.txt").write_text(pathlib.Path("log.txt").read_text() + ".")
    return x[: parts.ROWS, : json.loads(pathlib.Path("settings.json").read_text()), : library.DEPTH]
"""
LIBRARY = """DEPTH = 1
def all_but_last(x):
    return x[: int(x.shape[0]) - 1]
"""


def hear_ctrl_c():
    # A shell makes what it starts in the background ignore the signal.
    signal.signal(signal.SIGINT, signal.SIG_DFL)


@pytest.fixture
def watcher(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files = {"net.py": NET, "parts.py": "ROWS = 1", "settings.json": "1", "log.txt": ""}
    files |= {"site/library.py": LIBRARY, "site/library-1.dist-info/RECORD": "library.py,,"}
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    command = [sys.executable, "-m", "metatensor", "check", "net.py:net", "--input", "f32[99,99,99]", "--watch"]
    environment = os.environ | {"PYTHONPATH": f"{ROOT}{os.pathsep}{tmp_path / 'site'}"}
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, preexec_fn=hear_ctrl_c
    ) as child:
        last_stop = threading.Timer(120, child.kill)
        last_stop.start()
        yield child
        last_stop.cancel()
        child.kill()


def read_until(watcher, words="watching for changes"):
    text = ""
    while words not in text:
        line = watcher.stdout.readline()
        assert line, text
        text += line
    return text


def answer_after(watcher, file, text):
    Path("saving").write_text(text)
    os.replace("saving", file)
    return read_until(watcher)


def test_every_edit_is_seen_and_none_ends_it(watcher):
    assert "float32[1, 1, 1]" in read_until(watcher)
    # Edits of one length within a second look alike to Python's cache of bytecode.
    for rows in 2, 3, 4:
        assert f"float32[{rows}, 1, 1]" in answer_after(watcher, "parts.py", f"ROWS = {rows}")
    assert "float32[4, 5, 1]" in answer_after(watcher, "settings.json", "5")
    assert "SyntaxError" in answer_after(watcher, "parts.py", "ROWS = (")
    assert "signal 9" in answer_after(watcher, "parts.py", "import os; os.kill(os.getpid(), 9)")
    Path("parts.py").write_text("print('looping', flush=True)\nwhile True: pass")
    read_until(watcher, "looping")
    assert "No module named 'later'" in answer_after(watcher, "parts.py", "from later import ROWS")
    added = answer_after(watcher, "later.py", "ROWS = 6")
    assert "float32[6, 5, 1]" in added and "a Python file was added" in added
    # The library is loaded by now, and its `int` must still be found and redirected.
    converting = "import library\ndef net(x):\n    return library.all_but_last(x[x[:, 0, 0] > 0])"
    assert "\nok" in answer_after(watcher, "net.py", converting)
    answer_after(watcher, "net.py", NET)
    assert "float32[6, 5, 77]" in answer_after(watcher, "site/library.py", "DEPTH = 77")
    watcher.send_signal(signal.SIGINT)
    assert watcher.wait() == 0 and "Traceback" not in watcher.stdout.read()
