"""The line that the user would type."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

TRAIN = """
import json, os, sys
import torch
names = "WORLD_SIZE", "LOCAL_WORLD_SIZE", "FLAVOUR", "ACCELERATE_MIXED_PRECISION", "ACCELERATE_USE_FSDP"
if os.environ.get("RANK", "0") == "0":
    print("SEEN", json.dumps({"argv": sys.argv[1:], **{name: os.environ.get(name) for name in names}}))
model = torch.nn.Linear(256, 256).cuda(int(os.environ.get("LOCAL_RANK", 0)))
model(torch.zeros(int(sys.argv[-1]), 256, device=model.weight.device)).sum().backward()
"""
CONFIG = "compute_environment: LOCAL_MACHINE\ndistributed_type: {}\nnum_processes: {}\nmixed_precision: bf16\n"


def seen(found):
    assert found["status"] == 0, found
    return json.loads(found["printed"].partition("SEEN")[2].splitlines()[0])


@pytest.fixture(autouse=True)
def this_python(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"])
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("FLAVOUR=a=b python -uB -W ignore -X utf8 train.py -m 4", {"argv": ["-m", "4"], "FLAVOUR": "a=b"}),
        ("python -uc 'import sys, train; assert sys.argv[0] == \"-c\"' -m 4", {"argv": ["-m", "4"]}),
        ("env python3 -um train 4", {"argv": ["4"], "WORLD_SIZE": None}),
        ("torchrun --nnodes 2 --nproc-per-node=2 train.py 4", {"WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "2"}),
        (
            "CUDA_VISIBLE_DEVICES=4,5 python -m torch.distributed.run --nproc_per_node gpu -m train 4",
            {"WORLD_SIZE": "2"},
        ),
        ("python -m torch.distributed.launch train.py 4", {"argv": ["--local-rank=0", "4"], "WORLD_SIZE": "1"}),
        ("deepspeed --include localhost:1,3 train.py 4", {"argv": ["--local_rank=0", "4"], "WORLD_SIZE": "2"}),
        ("deepspeed -H hosts -e b --no_local_rank --module train 4", {"argv": ["4"], "WORLD_SIZE": "2"}),
        (
            "accelerate launch --config_file fsdp.yaml train.py 4",
            {"WORLD_SIZE": "2", "ACCELERATE_USE_FSDP": "true", "ACCELERATE_MIXED_PRECISION": "bf16"},
        ),
    ],
)
def test_the_script_gets_what_the_command_would_give_it(dry_run, line, expected):
    Path("hosts").write_text("a slots=2\nb slots=2\n")
    Path("fsdp.yaml").write_text(CONFIG.format("FSDP", 2))
    assert seen(dry_run(TRAIN, command=shlex.split(line))).items() >= expected.items()


def test_accelerate_reads_its_default_config(dry_run):
    Path("hf/accelerate").mkdir(parents=True)
    Path("hf/accelerate/default_config.yaml").write_text(CONFIG.format("'NO'", 1))
    found = seen(dry_run(TRAIN, command=["accelerate", "launch", "train.py", "4"]))
    assert (found["ACCELERATE_MIXED_PRECISION"], found["WORLD_SIZE"]) == ("bf16", None)


def test_the_search_goes_through_a_program_that_starts_a_launcher(dry_run):
    Path("launch.py").write_text("import subprocess, sys\nsubprocess.run(['torchrun', 'train.py', *sys.argv[1:]])")
    options = "--fit", "--budget", "600KiB"
    launched = dry_run(TRAIN, *options, command=["launch.py", "2", "{}"])
    assert launched["fit"] == dry_run(TRAIN, *options, arguments=["{}"])["fit"]
    assert launched["fit"]["{}"] > 8
    assert "launch.py" in launched["not_seen"][0]["what"]


def test_an_installed_command_is_run(dry_run):
    Path("tool-1.dist-info").mkdir()
    Path("tool-1.dist-info/METADATA").write_text("Name: tool\nVersion: 1\n")
    Path("tool-1.dist-info/entry_points.txt").write_text("[console_scripts]\nsome-tool = tool:main\n")
    Path("tool.py").write_text("def main():\n    import train\n")
    assert seen(dry_run(TRAIN, command=["PYTHONPATH=.", "some-tool", "train", "4"]))["argv"] == ["train", "4"]


def test_lightning_gets_the_devices_that_it_asks_for(dry_run):
    source = """
    import lightning, torch
    trainer = lightning.Trainer(accelerator="gpu", devices=2, strategy="ddp", logger=False)
    print("SEEN", trainer.world_size)
    torch.nn.Linear(2, 2)(torch.zeros(2))
    """
    assert seen(dry_run(source)) == 2


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run.sh", "shell script"),
        ("bash run.sh", "not Python"),
        ("other/bin/python train.py", "another environment"),
        ("other/bin/tool", "another environment"),
        ("python -c", "no code after"),
        ("python -", "put the code in a file"),
        ("python -u", "no script"),
        ("A=1", "no program"),
        ("nowhere train", "no script nowhere"),
        ("deepspeed --num_gpus x train.py", "--num_gpus"),
        ("torchrun missing.py", "no script missing.py"),
        ("torchrun --nproc-per-node many train.py", "torchrun refused"),
        ("--world-size 4 deepspeed --num_gpus 2 train.py", "--world-size says 4"),
        ("broken.ipynb", "not a notebook"),
    ],
)
def test_a_command_that_cannot_be_run_is_a_wrong_call(dry_run, line, message):
    Path("run.sh").write_text("python train.py\n")
    Path("broken.ipynb").write_text("{")
    if "other" in line:
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", "other"], check=True)
        Path("other/bin/tool").write_text(f"#!{Path.cwd()}/other/bin/python\n")
    found = dry_run(TRAIN, command=shlex.split(line))
    assert found["status"] == 2
    assert message in found["error"]


def notebook(*sources):
    cells = [{"cell_type": "markdown", "source": "# Title"}]
    cells += [{"cell_type": "code", "source": source.splitlines(keepends=True)} for source in sources]
    Path("train.ipynb").write_text(json.dumps({"cells": cells, "nbformat": 4}))
    return ["train.ipynb"]


def test_a_notebook_runs_to_its_end_without_its_magics(dry_run):
    command = notebook(
        "!pip install \\\n  it's\n%matplotlib inline\n%env WIDTH=8\nimport os, torch\nfiles = !ls",
        "%%bash\nrm -r .\n\ntorchrun other.py",
        "width = (int(os.environ['WIDTH'])\n% 5)\n%time model = torch.nn.Linear(width, 2).cuda()",
        "%%time\noptimizer = torch.optim.SGD(model.parameters())\nfor step in range(5000):\n"
        "    model(torch.zeros(3).cuda()).sum().backward()\n    optimizer.step()",
        "if files == []:\n    !python evaluate.py",
    )
    found = dry_run("", command=command)
    assert (found["status"], found["steps_of_run"]) == (0, 5000)
    assert [line.split()[1:3] for line in found["warnings"][0].splitlines()[1:]] == [
        ["train.ipynb[cell", place] for place in ("2]:1", "2]:3", "2]:6", "3]:1", "6]:2")
    ]
    assert [part["line"] for part in found["not_seen"]] == [4, 2]


def test_a_fault_in_a_notebook_names_its_cell(dry_run):
    command = notebook(
        "%%writefile net.py\nimport torch\nmodel = torch.nn.Linear(4, 2)",
        "%load_ext x\nfrom net import *\nmodel(torch.zeros(3))",
    )
    found = dry_run("", "--steps", "2", command=command)
    assert found["status"] == 1
    assert "train.ipynb[cell 3]:3    model(torch.zeros(3))" in found["error"]


def test_a_fault_in_the_code_of_dash_c_has_its_line(dry_run):
    found = dry_run("", command=["python", "-c", "import torch\ntorch.ones(2, 3).cuda() @ torch.ones(2, 3).cuda()"])
    assert (found["status"], found["file"], found["line"]) == (1, "-c", 2)
