"""The manual's examples run, and print what the manual says."""

import re
import runpy
from pathlib import Path

import pytest

from metatensor.core import registry

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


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
    assert not [
        target for target in re.findall(r"\]\(([\w./-]+)", page.read_text()) if not (page.parent / target).exists()
    ]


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
