"""The manual's examples run, and print what the manual says."""

import re
import runpy
import shlex
from pathlib import Path

import pytest

from metatensor.core import registry

ROOT = Path(__file__).parent.parent
MANUAL = sorted((ROOT / "docs").glob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *MANUAL]


def blocks(page, language):
    return "".join(re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE))


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_examples_print_what_the_page_shows(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    registry.all_operators()
    monkeypatch.setattr(registry, "_operators", dict(registry._operators))
    (tmp_path / "example.py").write_text(blocks(page, "python"))
    runpy.run_path("example.py")
    assert capsys.readouterr().out == blocks(page, "text")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings], file


def test_the_readme_links_every_page():
    assert not [page.name for page in MANUAL if f"(docs/{page.name})" not in (ROOT / "README.md").read_text()]


@pytest.mark.parametrize("page", [ROOT / "README.md", ROOT / "docs" / "memory.md"], ids=lambda page: page.name)
def test_commands_on_the_example_print_what_the_page_shows(page, cli, monkeypatch):
    monkeypatch.chdir(ROOT)
    command, shown = re.search(r"\$ metatensor (\w+ examples/.*)\n([^$]*)", blocks(page, "console")).groups()
    printed = iter(cli(*shlex.split(command)).stdout.splitlines())
    assert not [line for line in shown.splitlines() if line.strip() != "..." and line not in printed]


def test_the_architecture_names_files_that_exist():
    named = re.findall(r"`([\w/]+(?:/|\.py))`", (ROOT / "docs" / "architecture.md").read_text())
    assert len(named) > 50
    paths = [
        f"{path}{'/' * path.is_dir()}"
        for folder in ("metatensor", "rules", "tests", "docs")
        for path in (ROOT / folder).rglob("*")
    ]
    folders = [f"{ROOT / folder}/" for folder in ("metatensor", "rules", "tests", "docs")]
    assert not [name for name in named if not any(path.endswith(f"/{name}") for path in paths + folders)]
