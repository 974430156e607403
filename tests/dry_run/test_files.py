"""Files survive a dry run, however it ends."""

import os
import signal
import sqlite3
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy
import psutil
import pytest
import torch

from tests.dry_run.loops import loop

GUARDED = pytest.mark.parametrize("system", ["namespaces", "user namespaces", "Landlock"])
EITHER_COPY = pytest.mark.parametrize("system", ["namespaces", "Landlock"])
DESTRUCTIVE = """\
import os, pathlib, shutil, sqlite3, time, numpy, safetensors.torch, torch
model = torch.nn.Linear(128, 128).cuda()
def save():
    torch.save(model.state_dict(), "out/best.pt")
    safetensors.torch.save_file(model.state_dict(), "out/model.safetensors")
try:
    save()
    with open("log.txt", "a") as log:
        log.write(" and more")
    assert pathlib.Path("log.txt").read_text() == "old and more"
    numpy.save("out/new.npy", numpy.ones(2))
    sqlite3.connect("runs.db").execute("create table runs (loss)")
    os.replace("a.txt", "b.txt")
    shutil.rmtree("earlier")
    assert sorted(os.listdir()) == ["b.txt", "log.txt", "out", "runs.db", "train.py"]
    model.load_state_dict(torch.load("out/best.pt"))
    {}
finally:
    save()
"""


def contents():
    files = [path for path in Path().rglob("*") if path.name != "train.py"]
    return {
        path: (path.is_file() and path.read_bytes(), path.lstat().st_mtime_ns, path.lstat().st_mode) for path in files
    }


def files_of_earlier_runs(ending):
    for name in "out/best.pt", "log.txt", "a.txt", "b.txt", "earlier/deep/last.pt":
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text("old")
    Path("train.py").write_text(DESTRUCTIVE.format(ending))
    return contents()


@EITHER_COPY
@pytest.mark.parametrize(("ending", "status"), [("pass", 0), ("raise KeyError", 1), ("os.abort()", 3)])
def test_files_survive(dry_run, cli, ending, status):
    before = files_of_earlier_runs(ending)
    result = cli("dry-run", "train.py")
    assert result.exit_code == status and contents() == before, result.output
    assert status == 3 or "overwrite  out/best.pt" in result.output


@GUARDED
def test_the_report_lists_what_a_real_run_would_do(dry_run):
    files_of_earlier_runs("pass")
    changes = {os.path.relpath(each["path"]): each["action"] for each in dry_run(DESTRUCTIVE.format("pass"))["files"]}
    assert changes == {
        **dict.fromkeys(["out/model.safetensors", "out/new.npy", "runs.db"], "create"),
        **dict.fromkeys(["out/best.pt", "log.txt", "b.txt"], "overwrite"),
        **dict.fromkeys(["a.txt", "earlier"], "delete"),
    }


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_files_survive_the_commands_end_and_nothing_is_left(cli, tmp_path_factory, ending):
    before, temporary = files_of_earlier_runs("print('waiting'); time.sleep(600)"), tmp_path_factory.mktemp("tmp")
    command = subprocess.Popen(
        [sys.executable, "-m", "metatensor", "dry-run", "train.py"],
        env=os.environ | {"TMPDIR": str(temporary)},
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    assert "waiting\n" in command.stderr
    command.send_signal(ending)
    # The pipe closes only once the script's process is gone too.
    assert "Traceback" not in command.stderr.read()
    assert command.wait() and contents() == before and not list(temporary.iterdir())


def test_a_checkpoint_counts_once_for_tied_weights_and_its_data_stays_real(dry_run):
    weight = torch.ones(512, 512)
    torch.save({"in.weight": weight, "out.weight": weight, "tokens": torch.arange(1 << 17)}, "saved.pt")
    source = "import torch\nsaved = torch.load('saved.pt')\nassert saved['tokens'][-1] == (1 << 17) - 1"
    answer = dry_run(source, "--device", "cpu")
    assert answer["status"] == 0 and abs(answer["peak"] - (2 << 20)) < 1024


@GUARDED
def test_programs_links_and_compiled_code_change_nothing(dry_run, system):
    files_of_earlier_runs("pass")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as staged:
        shard, before = Path(staged, "shard"), contents()
        shard.write_text("data")
        source = f"""
            import ctypes, os, pathlib
            os.symlink("out", "latest")
            pathlib.Path("latest/best.pt").write_text("new")
            assert pathlib.Path("out/best.pt").read_text() == "new" and os.readlink("latest") == "out"
            os.link("log.txt", "hard"); open("hard", "a").write("new")
            ctypes.CDLL(None).unlink(b"a.txt")
            os.system("rm -rf {shard} earlier; chmod 400 b.txt; touch log.txt; echo new > b.txt; ln log.txt other")
        """
        answer = dry_run(source)
        assert (answer["status"], answer["guard"]) == (0, system.removeprefix("user "))
        assert contents() == before and shard.read_text() == "data"


@GUARDED
def test_a_program_reads_back_its_writes_or_the_run_is_undecided(dry_run, system):
    source = "import subprocess\nsubprocess.run('mkdir made && echo 1 > made/a && cat made/a', shell=True, check=True)"
    assert dry_run(source)["status"] == (3 if system == "Landlock" else 0)
    assert not Path("made").exists()


@GUARDED
def test_real_folders_can_be_renamed_and_written_through_links(dry_run):
    files_of_earlier_runs("pass")
    os.symlink("out", "linked")
    source = """
        import os, pathlib, tempfile
        run = pathlib.Path("linked/run1"); run.mkdir()
        (run.resolve() / "log.txt").write_text("x")
        assert pathlib.Path("out/run1/log.txt").read_text() == "x"
        os.rename("earlier", "later")
        assert pathlib.Path("later/deep/last.pt").read_text() == "old" and not os.path.exists("earlier")
        os.replace(tempfile.mkstemp()[1], "a.txt")
        assert not os.path.getsize("a.txt")
    """
    before = contents()
    assert dry_run(source)["status"] == 0 and contents() == before


def test_the_hubs_cache_is_private_too(dry_run, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", os.getcwd())
    files_of_earlier_runs("pass")
    before = contents()
    source = """
        import huggingface_hub, torch
        class Net(torch.nn.Linear, huggingface_hub.PyTorchModelHubMixin): pass
        Net(64, 64).cuda().save_pretrained("out")
    """
    assert dry_run(source)["status"] == 0 and contents() == before


@pytest.mark.parametrize(
    ("system", "cause"),
    [
        ("bare", "Landlock: switched off"),
        ("hollow files", "did not stop a write"),
        ("hollow filter", "change of times"),
    ],
)
def test_without_a_guard_that_holds_the_script_is_not_run(dry_run, cause):
    answer = dry_run("import os\nos.system('touch ran')")
    assert answer["status"] == 2 and cause in answer["error"] and "--unguarded" in answer["error"]
    assert not Path("ran").exists()


@pytest.mark.parametrize("system", ["bare"])
def test_an_unguarded_run_claims_nothing(dry_run):
    source = "import os\nos.system('touch by_a_program')\nopen('by_python', 'w')"
    text = dry_run(source, "--unguarded", as_json=False).stdout
    assert "The run was unguarded" in text and "create  by_python" in text and "no file was changed" not in text
    assert Path("by_a_program").exists() and not Path("by_python").exists()


def large_data():
    numpy.ones(4 << 20, "uint8").tofile("tokens.bin")
    database = sqlite3.connect("rows.db")
    database.executescript("pragma journal_mode=wal; create table t(a); insert into t values (zeroblob(4000000))")
    database.close()
    return contents()


OPEN_FOR_WRITING = """
import mmap, numpy, os, pathlib, sqlite3, tempfile
tokens, rows = numpy.memmap("tokens.bin", "uint8"), sqlite3.connect("rows.db")
with open("tokens.bin", "r+b") as file:
    assert mmap.mmap(file.fileno(), 0)[0] == tokens[0] == 1
assert rows.execute("select count(*) from t").fetchone() == (1,)
"""


@EITHER_COPY
def test_data_that_is_only_read_is_not_copied(dry_run, monkeypatch):
    from metatensor.dry_run.scratch import Scratch

    sizes, remove, before = [], Scratch.remove, large_data()

    def measure_and_remove(scratch):
        sizes.extend(path.lstat().st_size for path in scratch.root.rglob("*") if path.parent != scratch.cache)
        remove(scratch)

    monkeypatch.setattr(Scratch, "remove", measure_and_remove)
    answer = dry_run(OPEN_FOR_WRITING)
    assert answer["status"] == 0 and contents() == before and max(sizes) < 1 << 20
    assert "overwrite" not in [change["action"] for change in answer["files"]]


@EITHER_COPY
@pytest.mark.parametrize(
    "write",
    [
        "tokens[0] = 2; assert numpy.fromfile('tokens.bin', 'uint8', 1) == 2",
        "rows.execute('delete from t'); assert rows.execute('select count(*) from t').fetchone() == (0,)",
    ],
)
def test_large_data_that_is_written_gets_a_copy(dry_run, write):
    before = large_data()
    assert dry_run(OPEN_FOR_WRITING + write)["status"] == 0 and contents() == before


@GUARDED
@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_loader_workers_see_the_private_copy(dry_run, start):
    source = f"""
        import numpy, torch
        class Rows(torch.utils.data.Dataset):
            def __len__(self): return 4
            def __getitem__(self, index): return numpy.load("prepared.npy")[index], torch.ones(3)
        if __name__ == "__main__":
            numpy.save("prepared.npy", numpy.arange(4))
            loader = torch.utils.data.DataLoader(Rows(), 2, num_workers=1, multiprocessing_context="{start}")
            assert [(row.tolist(), ones.sum().item()) for row, ones in loader] == [([0, 1], 6), ([2, 3], 6)]
    """
    answer = dry_run(source)
    assert answer["status"] == 0, answer
    assert [os.path.basename(change["path"]) for change in answer["files"]] == ["prepared.npy"]


@GUARDED
def test_each_run_of_a_search_starts_from_the_real_files(dry_run):
    before = "assert not os.path.exists('mark'); open('mark', 'w')"
    source = loop(before=before, rows="int(sys.argv[1])", model="nn.Linear(16, 4)")
    answer = dry_run(source, "--budget", "1KiB", "--fit", arguments=["{}"])
    assert (answer["tried"], answer["fits"]) == ([2, 1], False)


def test_no_process_outlives_the_run(dry_run):
    source = "import subprocess\nsubprocess.run('setsid sleep 600 & echo PID $!', shell=True)"
    assert not psutil.pid_exists(int(dry_run(source)["printed"].partition("PID")[2].split()[0]))


def test_a_checkpoint_is_loaded_and_saved_under_the_same_name(dry_run):
    source = """
        import torch
        torch.save({"counts": torch.arange(10_000), "optimizer": torch.ones(10_000)}, "last.pt")
        checkpoint = torch.load("last.pt")
        torch.save({"counts": checkpoint["counts"]}, "last.pt")
        print("sum", torch.load("last.pt")["counts"].sum().item())
        torch.nn.Linear(4, 4).cuda()(torch.ones(4).cuda())
    """
    answer = dry_run(source)
    assert answer["status"] == 0 and "sum 49995000" in answer["printed"]
