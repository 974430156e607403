"""The entries of pyproject.toml, and the formats for editors and pull requests."""

import json
import re
import sys
from pathlib import Path

import pytest
import torch
import yaml

import metatensor as mt
from tests.test_docs import ROOT, blocks

PAGE = ROOT / "docs" / "projects.md"
ENTRY = '[[tool.metatensor.check]]\ntarget = "net.py:Net(8)"\n'


@pytest.fixture(autouse=True)
def project(cli, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.delenv("GITHUB_WORKSPACE", raising=False)
    Path("pyproject.toml").write_text(blocks(PAGE, "toml"))
    Path("net.py").write_text(blocks(PAGE, "python"))


def edit(old, new):
    Path("net.py").write_text(Path("net.py").read_text().replace(old, new))


def test_the_manuals_project_passes_until_a_change_breaks_it(cli):
    assert [cli(command).exit_code for command in ("check", "memory")] == [0, 0]
    _, broken, *_, outgrown = [line.removesuffix("...") for line in blocks(PAGE, "console").splitlines()]
    edit("32", "64")
    result = cli("check", "--format", "line")
    assert result.exit_code == 1 and result.stdout.startswith(broken)
    assert all(re.fullmatch(r"net\.py:\d+: (error|note): .+", line) for line in result.stdout.splitlines())
    edit("64", "32")
    edit("super().__init__()", "super().__init__(); width *= 8")
    result = cli("memory", "--format", "line")
    assert result.exit_code == 1 and result.stdout.startswith(outgrown)


def test_the_hooks_run_the_entries(cli):
    hooks = yaml.safe_load((ROOT / ".pre-commit-hooks.yaml").read_text())
    assert [cli(*hook["entry"].split()[1:]).exit_code for hook in hooks] == [0, 0]


def test_a_flag_replaces_the_key_and_paths_start_at_the_project(cli, monkeypatch):
    Path("below").mkdir()
    monkeypatch.chdir("below")
    (entry,) = json.loads(cli("memory", "--json", "--gpu", "t4").stdout)
    assert (entry["target"], entry["cuda"]["gpu"], entry["sizes"]) == ("net.py:Net(64)", "t4", {"batch": 16})
    assert cli("check", "--format", "line").stdout.startswith("../net.py:5: note: ok")


def test_a_budget_replaces_the_card_and_a_size_keeps_the_others(cli):
    entries = Path("pyproject.toml").read_text().replace("512, 512", "h, h").replace("batch = 16", "batch = 16, h = 64")
    Path("pyproject.toml").write_text(entries)
    (entry,) = json.loads(cli("memory", "--json", "--budget", "1TiB", "--set", "batch=2", "--no-measure").stdout)
    assert (entry["sizes"], entry["fits"]) == ({"batch": 2, "h": 64}, True)


def test_entries_do_not_see_each_others_modules_or_defaults(cli):
    entries = ""
    for width, start in (3, "torch.set_default_dtype(torch.float64)"), (5, ""):
        Path(f"m{width}").mkdir()
        Path(f"m{width}/widths.py").write_text(f"WIDTH = {width}")
        Path(f"m{width}/net.py").write_text(f"import torch, widths\n{start}\nf = lambda x: torch.ones(widths.WIDTH)")
        entries += f'[[tool.metatensor.check]]\ntarget = "m{width}/net.py:f"\ninput = "f32[n]"\n'
    # As Notepad saves it.
    Path("pyproject.toml").write_text(entries + ENTRY.replace("net.py", "gone.py"), "utf-8-sig", newline="\r\n")
    result = cli("check", "--json")
    first, second, third = json.loads(result.stdout)
    assert (first["outputs"], second["outputs"]) == ({"output": "float64[3]"}, {"output": "float32[5]"})
    assert (result.exit_code, third["error"]) == (2, "error: there is no file gone.py")
    assert "2 of 3 entries passed" in cli("check").stdout and torch.get_default_dtype() is torch.float32


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (ENTRY + 'inputs = ["f32[n]"]', "entry 1 of [[tool.metatensor.check]] has the unknown key 'inputs'; did you"),
        (ENTRY + 'train = "yes"', "train must be true or false"),
        (ENTRY + "lora = 2.5", "'2.5' is not a valid integer"),
        (ENTRY + "input = [[1]]", "input must be text or a number"),
        (ENTRY + "watch = true", "give --watch on the command line"),
        (ENTRY.replace("check", "checks"), "unknown key 'checks'; did you mean 'check'?"),
        ("[[tool.metatensor.check]]\nstrict = true", "needs a target"),
        ("[[tool.metatensor]]", "must be a table"),
        ("[tool.metatensor]\ncheck = 3", "start each entry"),
        ("[project]", "name a TARGET"),
        ("target = ", "cannot read"),
    ],
)
def test_a_wrong_file_is_named(cli, text, message):
    Path("pyproject.toml").write_text(text)
    result = cli("check")
    assert result.exit_code == 2 and message in result.stderr and "pyproject.toml" in result.stderr


def test_a_models_text_stays_in_its_annotation(cli):
    Path("a,b.py").write_text("def f(x):\n    raise ValueError('100% wrong\\n::stop-commands::x')")
    (line,) = cli("check", "a,b.py:f", "--input", "f32[n]", "--format", "github").stdout.splitlines()
    assert line.startswith("::error file=a%2Cb.py,line=2,title=a%2Cb.py%3Af::ValueError: 100%25 wrong")
    assert "%0A::stop-commands::x" in line


def test_a_file_that_cannot_be_imported_is_marked_at_its_line(cli):
    edit("return x +", "return x + +* ")
    result = cli("check", "--format", "line")
    assert result.exit_code == 2 and result.stdout.startswith("net.py:14: error: net.py cannot be imported: Syntax")


def test_version_and_completion(cli):
    from click.shell_completion import ShellComplete

    from metatensor.cli import main

    assert cli("--version").stdout == f"metatensor {mt.__version__}\n"
    shell = ShellComplete(main, {}, "metatensor", "_METATENSOR_COMPLETE")
    assert "h100" in [item.value for item in shell.get_completions(["memory", "--gpu"], "h1")]
    assert "t4,l4" in [item.value for item in shell.get_completions(["dry-run", "--gpu"], "t4,l")]


@pytest.mark.parametrize(("text", "line"), [(ENTRY + "train = yes\n", 3), (ENTRY + "trian = true\n", 1)])
def test_a_wrong_project_is_marked_in_its_own_file(cli, text, line):
    Path("pyproject.toml").write_text(text)
    assert cli("check", "--format", "line").stdout.startswith(f"pyproject.toml:{line}: error: ")
    assert cli("check", "--format", "github").stdout.startswith("::error file=")


def test_entries_with_and_without_a_card_import_their_modules_apart(cli):
    Path("chosen_device.py").write_text("import torch\ndevice = 'cuda' if torch.cuda.is_available() else 'cpu'")
    Path("shifted.py").write_text(
        "import torch\nfrom chosen_device import device\ndef f(x): return x + torch.ones(2, device=device)"
    )
    entry = '[[tool.metatensor.check]]\ntarget = "shifted.py:f"\ninput = "f32[n, 2]"\n'
    Path("pyproject.toml").write_text(f'{entry}gpu = "t4"\n{entry}')
    assert "2 of 2 entries passed" in cli("check").stdout
